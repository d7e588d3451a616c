"""The tangent estimator's compiled part. Each tangent (V, Λ) is kept as a twin of the cloud.

A twin stands at x + ε V and carries ε Λ. It takes the engine's own move with its particle's noise,
so their difference follows the linearised flow, and no derivative of a coefficient is needed.
"""

import math

import numpy as np

from fastcmv._compiler.frame import Scope
from fastcmv._engine.coefficients import add_column, add_value
from fastcmv._engine.path import Path
from fastcmv._engine.path_noise import gap_length, noise_factor
from fastcmv._engine.run import Run
from fastcmv._kernels.draws import new_draws, normal
from fastcmv._kernels.rows import add_product, add_scaled, copy, fill
from fastcmv._measure.particles import Worker, select_tile
from fastcmv._numba.arrays import Floats, Floats2, Floats3, Floats4
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import call
from fastcmv._numba.threads import chunk_range, parallel_for

EPSILON = 2.0**-10  # ε, in steps: a twin shows this share of the error
_PROBE = 2.0**-10  # of a gap: the time over which the sensor's change is measured


class TangentRun(Run):
    own_sweep: int  # the engine's procedures, which those below wrap
    own_resample: int
    unobserved: Run  # moves a tile and weighs nothing
    sensor: int
    later: Scope  # a moment after the step's start
    twins: Floats4  # (tiles, twins, components and then ε Λ, tile size)
    spare_twins: Floats4
    work: Floats3  # for each worker a state, and four values of the sensor
    dz: Floats2  # for each row; NaN is unknown
    twin_dz: Floats2  # for each twin, in this gap
    dz_key: int


@kernel
def copy_rows(to: Floats, source: Floats, lanes: int) -> None:
    for i in range(len(to)):
        copy(to[i, :lanes], source[i])


@kernel
def _add_inner(
    out: Floats, scale: float, path: Path, left: Floats, seen: Floats, time: float, h: Floats
) -> None:
    """out += scale leftᵀ precision (seen - time h), which leaves out the missing channels."""
    blocks, height, _ = path.precision.shape
    for block in range(blocks):
        for i in range(height):
            for j in range(height):
                factor = scale * path.precision[block, i, j]
                if factor:
                    row, right = left[block * height + i], block * height + j
                    add_scaled(out, factor * seen[right], row)
                    add_product(out, -factor * time, row, h[right])


@kernel
def _sense_ahead(
    run: TangentRun, worker: Worker, work: Floats, column: int, sign: float, out: Floats
) -> None:
    """The sensor a moment τ later, after one source of noise has given ±√τ.

    Each source takes an equal share of the drift and of the time, so that the second differences
    add up to the generator.
    """
    x, scope, motion = worker.x, worker.scope, run.motion
    worker.x, worker.scope = work[: len(x)], run.later
    copy_rows(worker.x, x, worker.lanes)
    for i in range(motion.drift.rows):
        add_value(worker.x[i, : worker.lanes], run.later.dt, motion.drift, i, worker)
    if motion.diffusion.columns:
        fill(worker.z[0, : worker.lanes], sign)
        add_column(
            math.sqrt(_PROBE * gap_length(run)), motion.diffusion, column, worker.z[0], worker
        )
    call(run.sensor, worker, out)
    worker.x, worker.scope = x, scope


@kernel
def _open_gap(run: TangentRun, worker: Worker, work: Floats) -> None:
    """Add to each twin what holding the sensor over this gap leaves out."""
    x, twins, path, lanes = worker.x, run.twins[worker.tile], run.path, worker.lanes
    d, k, gap, diffusion = len(x), path.increment.size, gap_length(run), run.motion.diffusion
    h, change = work[d : d + k], work[d + k : d + 2 * k]
    slope, behind = work[d + 2 * k : d + 3 * k], work[d + 3 * k :]
    call(run.sensor, worker, h)
    for twin in range(len(twins)):  # Λ += (∇h·V)(ΔY - h Δ)
        worker.x = twins[twin, :d]
        call(run.sensor, worker, change)
        for c in range(k):
            add_scaled(change[c, :lanes], -1.0, h[c])
        _add_inner(twins[twin, d, :lanes], gap, path, change, path.increment, gap, h)

    # The precision holds 1 / Δ, and a gap's error is in proportion to Δ.
    worker.x, scale, moment = x, EPSILON * gap * gap, _PROBE * gap
    if run.motion.coefficients:
        call(run.motion.coefficients, worker, worker.scratch)
    for column in range(max(diffusion.columns, 1)):
        worker.x = x
        _sense_ahead(run, worker, work, column, np.float64(1.0), slope)
        _sense_ahead(run, worker, work, column, np.float64(-1.0), behind)
        for c in range(k):
            for i in range(lanes):
                up, down = slope[c, i] - h[c, i], behind[c, i] - h[c, i]
                slope[c, i], change[c, i] = up - down, up + down
        for twin in range(len(twins)):  # Λ += (A h) ζ, and V += a ∇h ζ
            dz, kick, gained = run.twin_dz[twin], worker.z[0, :lanes], twins[twin, d, :lanes]
            _add_inner(gained, scale / (2 * moment), path, change, dz, gap / 2, h)
            if diffusion.columns:
                fill(kick, 0.0)
                _add_inner(kick, scale, path, slope, dz, gap / 2, h)
                worker.x = twins[twin, :d]
                add_column(0.5 / math.sqrt(moment), diffusion, column, kick, worker)


@kernel
def _move_twins(part: int, parts: int, run: TangentRun) -> None:
    particles = run.particles
    worker, (start, stop) = particles.workers[part], chunk_range(part, parts, len(particles.x))
    for tile in range(start, stop):
        select_tile(worker, particles, tile)
        if run.opens_gap:
            _open_gap(run, worker, run.work[part])
        for twin in range(run.twins.shape[1]):
            worker.x = run.twins[tile, twin, :-1]
            call(run.move_tile, run.unobserved, worker)


@inlined
def _choose_dz(run: TangentRun) -> None:
    """Where ΔZ is unknown, the first twin takes its mean and each other one a draw."""
    path, rng, sd = run.path, new_draws(), math.sqrt(gap_length(run) / 12)
    blocks, height, width = path.gain.shape
    rng.key, rng.step = run.dz_key, run.row
    for twin in range(len(run.twin_dz)):
        dz = run.twin_dz[twin]
        for c in range(dz.size):
            known = run.dz[run.row, c]
            dz[c] = path.increment[c] / 2 if math.isnan(known) else known
        for source in range(blocks * width if twin else 0):
            (block, j), z = divmod(source, width), normal(rng, 0.0, sd)
            for i in range(height):
                dz[block * height + i] += noise_factor(path, block)[i, j] * z


@kernel
def sweep_with_twins(run: TangentRun) -> None:
    if run.moves:
        if run.opens_gap:
            scope, later = run.particles.scope, run.later
            later.dt = _PROBE * gap_length(run) / max(run.motion.diffusion.columns, 1)
            later.start, later.inputs = scope.start + later.dt, scope.inputs
            _choose_dz(run)
        parallel_for(_move_twins, run.particles.threads, (run,))
    call(run.own_sweep, run)


@kernel
def _inherit(part: int, parts: int, run: TangentRun) -> None:
    tiles, twins, rows, size = run.twins.shape
    start, stop = chunk_range(part, parts, tiles)
    for tile in range(start, stop):
        parents = run.ancestors[tile * size : (tile + 1) * size]
        for lane in range(parents.size):
            home, place = divmod(parents[lane], size)
            for twin in range(twins):
                for i in range(rows):
                    run.spare_twins[tile, twin, i, lane] = run.twins[home, twin, i, place]


@kernel
def resample_with_twins(run: TangentRun) -> None:
    call(run.own_resample, run)
    parallel_for(_inherit, run.particles.threads, (run,))
    run.twins, run.spare_twins = run.spare_twins, run.twins
