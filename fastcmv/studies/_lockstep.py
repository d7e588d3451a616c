"""The compiled loop of a study: clouds that share their noise with a twin, compared at each row."""

import functools
import math

from fastcmv._engine.noise import draw_normals
from fastcmv._engine.parts import RunParts
from fastcmv._engine.run import Run
from fastcmv._engine.step import step
from fastcmv._kernels.maths import where
from fastcmv._kernels.random import Purpose
from fastcmv._kernels.rows import add_scaled, copy, fill
from fastcmv._kernels.weights import exponentiate
from fastcmv._measure.particles import Particles, Worker, select_tile
from fastcmv._numba.arrays import Floats, Floats2
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Struct
from fastcmv._numba.threads import chunk_range, parallel_for
from fastcmv._runs.truth import lend_terms


class _Refinement(Struct):
    count: int


def refine_noise(count: int, parts: RunParts) -> None:
    """A plugin: each of the run's normals is the scaled sum of so many of a finer run's."""
    parts.normals = functools.partial(_summed_normals, _Refinement(count=count))


@kernel
def _summed_normals(refinement: _Refinement, row: Floats, worker: Worker, source: int) -> None:
    count = refinement.count
    fill(row[: worker.lanes], 0.0)
    for step_number in range(worker.scope.step * count, (worker.scope.step + 1) * count):
        draw_normals(worker.temporary, worker, Purpose.MOVE.value, step_number, source)
        add_scaled(row[: worker.lanes], 1 / math.sqrt(count), worker.temporary)


class Comparison(Struct):
    """A cloud, and how far it has been from its twin. Errors are squares."""

    cloud: Run
    stride: int  # the twin's rows for each of the cloud's
    alpha: float
    beta: float

    gap: float  # the mean over the particles, at the last row
    error: float  # the largest gap
    mean_error: float
    log_mass_error: float
    peaks: Floats2  # each particle's largest gap: times Ψ, and before the stopping time
    degeneracy: float  # A, up to `time`
    rate: float  # its integrand there
    time: float
    stopping_time: float


class Family(Struct):
    twin: Run
    comparisons: list[Comparison]
    moving: int  # 1 for the twin, 2 + i for a cloud, else 0; it stays set after a failure


class Lockstep(Struct):
    """The twins take their measure from ``leader``, or from ``known``, or else keep their own."""

    families: list[Family]
    leader: Run
    led: bool
    known: Floats2  # a row for each time
    threads: int
    rows: int  # stop when so many are done


@kernel(sums=True)
def _weighted_size(particles: Particles) -> float:
    """Σ w² (1 + |x|²)."""
    worker, total = particles.workers[0], 0.0
    for tile in range(len(particles.x)):
        select_tile(worker, particles, tile)
        weights = worker.weights[: worker.lanes]
        exponentiate(weights, worker.log_weights, particles.log_total)
        for component in range(len(worker.x)):
            x, one = worker.x[component], 0.0 if component else 1.0
            for i in range(weights.size):
                total += weights[i] * weights[i] * (one + x[i] * x[i])
    return total


@kernel(sums=True)
def _note_gaps(gaps: Floats, peaks: Floats, factor: float) -> float:
    total = 0.0
    for i in range(gaps.size):
        peaks[i] = where(factor * gaps[i] > peaks[i], factor * gaps[i], peaks[i])
        total += gaps[i]
    return total


@kernel
def _mean_gap(seen: Comparison, twins: Particles) -> float:
    particles, total = seen.cloud.particles, 0.0
    worker = particles.workers[0]
    psi = math.exp(-seen.alpha * seen.degeneracy)
    running = 1.0 if seen.degeneracy <= seen.beta else 0.0
    for tile in range(len(particles.x)):
        select_tile(worker, particles, tile)
        gaps = worker.temporary[: worker.lanes]
        fill(gaps, 0.0)
        for component in range(len(worker.x)):
            x, other = worker.x[component], twins.x[tile, component]
            for i in range(gaps.size):
                gaps[i] += (x[i] - other[i]) * (x[i] - other[i])
        total += _note_gaps(gaps, seen.peaks[0, worker.first :], psi)
        _note_gaps(gaps, seen.peaks[1, worker.first :], running)
    return total / particles.n


@inlined
def _compare(seen: Comparison, twin: Run) -> None:
    cloud = seen.cloud
    particles, scope = cloud.particles, cloud.particles.scope
    seen.degeneracy += seen.rate * (scope.now - seen.time)
    seen.time = scope.now
    seen.rate = 1 + particles.n * (_weighted_size(particles) + _weighted_size(twin.particles))
    if seen.degeneracy > seen.beta:
        seen.stopping_time = min(seen.stopping_time, scope.now)
    seen.gap = _mean_gap(seen, twin.particles)
    seen.error = max(seen.error, seen.gap)
    seen.log_mass_error = max(seen.log_mass_error, (cloud.log_mass - twin.log_mass) ** 2)
    apart = 0.0
    for at in range(cloud.n_measured, cloud.n_measured + particles.x.shape[1]):  # the state's mean
        apart += (scope.values[at] - twin.particles.scope.values[at]) ** 2
    seen.mean_error = max(seen.mean_error, apart)


@inlined
def _step_family(family: Family, known: Floats2) -> None:
    """A twin takes one step. If that ends a row which a cloud also has, the cloud catches up."""
    twin, row, family.moving = family.twin, family.twin.row, 1
    if known.size:
        copy(twin.particles.scope.values[: twin.n_measured], known[max(row - 1, 0)])
    step(twin)
    for i in range(len(family.comparisons) * (twin.row > row)):
        seen = family.comparisons[i]
        if row % seen.stride == 0:
            family.moving = 2 + i
            while seen.cloud.row <= row // seen.stride:
                step(seen.cloud)
            _compare(seen, twin)
    family.moving = 0


@kernel
def _step_families(part: int, parts: int, lockstep: Lockstep, steps: int) -> None:
    for at in range(*chunk_range(part, parts, len(lockstep.families))):
        family = lockstep.families[at]
        for _ in range(steps):
            if family.twin.row == lockstep.rows:
                break
            _step_family(family, lockstep.known)


@kernel
def advance_lockstep(lockstep: Lockstep, steps: int) -> int:
    """Take at most so many steps, and return the number of rows that are left before the stop."""
    first = lockstep.families[0].twin
    together = 1 if lockstep.led else steps  # with no leader to wait for, a family stays in cache
    for _ in range(steps // together):
        if first.row == lockstep.rows:
            break
        for at in range(len(lockstep.families) * lockstep.led):
            lend_terms(lockstep.leader, lockstep.families[at].twin)
        parallel_for(_step_families, lockstep.threads, (lockstep, together))
        if lockstep.led:
            step(lockstep.leader)
    return lockstep.rows - first.row
