"""A copy of a run at the start of a gap. Noise has an address, so the run can be taken again."""

import numpy as np

from fastcmv._engine.run import Run
from fastcmv._kernels.memory import room_for
from fastcmv._kernels.rows import copy, copy_rows
from fastcmv._measure.particles import Particles
from fastcmv._numba.arrays import Floats, Floats1, Floats3, aligned_zeros
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Struct
from fastcmv._numba.threads import chunk_range, parallel_for


class RestartPoint(Struct):
    """What a `Snapshot` holds, in the run's own layout, and its place in the schedule."""

    x: Floats3
    attached: Floats3
    log_weights: Floats1  # not written if they are equal
    equal: bool
    log_total: float
    log_mass: float
    log_likelihood: float
    latest: Floats1
    memory: Floats1
    row: int  # of the schedule
    rows_before: int  # of the whole run
    step: int
    now: float
    dt: float

    def allocate(self, run: Run) -> None:
        particles = run.particles
        n_attached = particles.attached.shape[1]
        doubles = particles.n * (particles.components + n_attached + 1.0)
        with room_for(doubles, f"n_particles = {particles.whole}"):
            self.x = particles.new_rows(particles.components)
            self.attached = particles.new_rows(n_attached)
            self.log_weights = aligned_zeros(particles.n)
        self.latest = np.zeros(particles.scope.latest.size)
        self.memory = np.zeros(run.memory.size)


@kernel
def save(point: RestartPoint, run: Run) -> None:
    particles = run.particles
    scope = particles.scope
    point.equal = particles.equal
    parallel_for(_save_tiles, particles.threads, (point, particles))
    point.log_total = particles.log_total
    point.log_mass = run.log_mass
    point.log_likelihood = run.log_likelihood
    copy(point.latest, scope.latest)
    copy(point.memory, run.memory)
    point.row = run.row
    point.rows_before = scope.row
    point.step = scope.step
    point.now = scope.now
    point.dt = scope.dt


@kernel
def restore(point: RestartPoint, run: Run) -> None:
    particles = run.particles
    scope = particles.scope
    parallel_for(_restore_tiles, particles.threads, (point, particles))
    particles.equal = point.equal
    particles.log_total = point.log_total
    run.log_mass = point.log_mass
    run.log_likelihood = point.log_likelihood
    copy(scope.latest, point.latest)
    copy(run.memory, point.memory)
    run.row = point.row
    run.segment = run.segments[point.row]
    run.substep = 0
    run.stale = True
    scope.row = point.rows_before
    scope.step = point.step
    scope.now = point.now
    scope.dt = point.dt


@kernel
def _save_tiles(part: int, parts: int, point: RestartPoint, particles: Particles) -> None:
    _copy_tiles(point.x, particles.x, part, parts)
    _copy_tiles(point.attached, particles.attached, part, parts)
    if not point.equal:
        start, stop = chunk_range(part, parts, particles.n)
        copy(point.log_weights[start:stop], particles.log_weights[start:stop])


@kernel
def _restore_tiles(part: int, parts: int, point: RestartPoint, particles: Particles) -> None:
    _copy_tiles(particles.x, point.x, part, parts)
    _copy_tiles(particles.attached, point.attached, part, parts)
    for i in range(*chunk_range(part, parts, particles.n)):
        particles.log_weights[i] = 0.0 if point.equal else point.log_weights[i]


@inlined
def _copy_tiles(tiles: Floats, source: Floats, part: int, parts: int) -> None:
    for tile in range(*chunk_range(part, parts, len(tiles))):
        copy_rows(tiles[tile], source[tile], tiles.shape[2])
