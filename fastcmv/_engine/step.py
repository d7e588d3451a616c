"""The step, and the loop that walks a schedule. Neither knows any model."""

import math
from typing import Any

from fastcmv._engine.coefficients import refresh
from fastcmv._engine.run import ESS, LOG_LIKELIHOOD, LOG_MASS, RESAMPLED, VALUES, Run
from fastcmv._errors import FilterError
from fastcmv._kernels.rows import add, add_scaled, all_finite, fill
from fastcmv._measure.particles import select_tile
from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import call
from fastcmv._numba.threads import chunk_range, parallel_for

_DRIFTED = 64.0  # log-weights are brought back to zero from this far, to keep their precision


@inlined
def run_tasks(tasks: Any) -> None:
    for i in range(len(tasks)):
        call(tasks[i].procedure, tasks[i])


@kernel
def _sweep_tiles(part: int, parts: int, run: Run) -> None:
    """A tile does everything while it is in the cache."""
    particles = run.particles
    worker, (start, stop) = particles.workers[part], chunk_range(part, parts, len(particles.x))
    for tile in range(start, stop):
        select_tile(worker, particles, tile)
        if run.shift:
            add(worker.log_weights, run.shift)
        if run.moves:
            call(run.move_tile, run, worker)
        if run.scores:
            call(run.log_density, worker, worker.scratch)
            add_scaled(worker.log_weights, 1.0, worker.scratch[0])
        if run.sums:
            call(run.sum_tile, run.stage.sums, particles, worker)


@kernel
def sweep(run: Run) -> None:
    """One pass over the tiles, and then the terms of the cloud that it leaves."""
    weighs, ends_row = run.weighs, run.ends_row
    particles, values = run.particles, run.particles.scope.values
    run.sums = ends_row or weighs or run.has_measure
    run.stage = run.each_row if ends_row else run.each_step
    run.checks = not (ends_row or run.sums_state)
    run.shift = -particles.log_total if weighs and abs(particles.log_total) > _DRIFTED else 0.0
    before = particles.log_total + run.shift
    particles.equal &= not weighs
    parallel_for(_sweep_tiles, particles.threads, (run,))
    run.stale = False
    if not run.sums:
        return

    call(run.merge, run.stage.sums, particles)
    if not math.isfinite(particles.log_total):
        raise FilterError("the weights turned NaN or infinite, or are all zero")
    if weighs:
        run.log_mass += particles.log_total - before
        run.log_likelihood += particles.log_total - before
    moments = values[run.measured : run.measured + 2 * particles.x.shape[1] * ends_row]
    if not all_finite(moments):
        raise FilterError("a state turned NaN or infinite")
    for i in range(len(run.stage.passes)):
        run.stage.passes[i]()
    if not all_finite(values[: run.measured]):
        raise FilterError("a measure term turned NaN or infinite")


@inlined
def _any_seen(data: Floats) -> bool:
    for value in data:  # noqa: SIM110 - Numba compiles no generator expression
        if not math.isnan(value):
            return True
    return False


@inlined
def is_between_rows(run: Run) -> bool:
    """Whether the next row is still some steps away."""
    return run.segment < run.segments[run.row + 1]


@inlined
def begin_move(run: Run) -> None:
    """Set the clock to the end of the next step, and evaluate what the particles share."""
    scope, segment = run.particles.scope, run.segment
    steps, edge = run.steps[segment], run.edges[segment]
    scope.start, scope.dt = scope.now, (run.edges[segment + 1] - edge) / steps
    scope.inputs = run.inputs[segment]
    run.opens_gap = run.substep == 0 and segment == run.segments[run.row]
    run.substep += 1
    ends_segment = run.substep == steps
    run.closes_gap = ends_segment and segment + 1 == run.segments[run.row + 1]
    scope.now = run.edges[segment + 1] if ends_segment else edge + run.substep * scope.dt

    refresh(run.motion.drift, run.particles.workers[0])
    refresh(run.motion.diffusion, run.particles.workers[0])
    if run.path.prepare:
        run.path.increment = run.data[run.row]
        call(run.path.prepare, run)
    if ends_segment:
        run.segment, run.substep = segment + 1, 0


@kernel
def _reset(part: int, parts: int, run: Run) -> None:
    start, stop = chunk_range(part, parts, len(run.particles.x))
    for tile in range(start, stop):
        for i in range(run.reset.size):
            fill(run.particles.x[tile, run.reset[i]], 0.0)


@inlined
def _finish_row(run: Run) -> None:
    particles, scope, table, row = run.particles, run.particles.scope, run.table, run.row
    resamples = run.resample != 0 and particles.ess < run.least_ess
    table[ESS, row], table[RESAMPLED, row] = particles.ess, resamples
    table[LOG_MASS, row], table[LOG_LIKELIHOOD, row] = run.log_mass, run.log_likelihood
    for i in range(len(table) - VALUES):
        table[VALUES + i, row] = scope.values[run.measured + i]
    for channel in range(scope.latest.size):
        if not math.isnan(run.levels[row, channel]):
            scope.latest[channel] = run.levels[row, channel]
    run_tasks(run.at_row)
    if resamples:
        call(run.resample, run)
        run_tasks(run.after_resampling)
    if run.reset.size:
        parallel_for(_reset, particles.threads, (run,))
    run.stale = resamples or run.reset.size > 0
    run.row += 1
    scope.row += 1


@inlined
def update_measure(run: Run) -> None:
    if run.stale and run.has_measure:
        run.moves = run.scores = run.weighs = run.ends_row = False
        call(run.sweep, run)


@kernel
def step(run: Run) -> None:
    """Move once, if the next row is not reached yet; and if it then is, finish the row."""
    scope, moves = run.particles.scope, is_between_rows(run)
    if moves or run.separate:
        update_measure(run)
    if moves:
        begin_move(run)
    scope.inputs_now, scope.sample = run.inputs[run.segment], run.data[run.row]
    seen = _any_seen(scope.sample)
    run.moves = moves
    run.ends_row = not is_between_rows(run) and not (moves and run.separate)
    run.scores = run.ends_row and seen and run.log_density != 0
    run.weighs = run.scores or (moves and run.closes_gap and seen and run.path.sensor.rows > 0)
    call(run.sweep, run)
    scope.step += moves
    if run.ends_row:
        _finish_row(run)


@kernel
def advance(run: Run, steps: int) -> int:
    """Take at most so many steps, and return the number of rows that are left."""
    for _ in range(steps):
        if run.row == len(run.data):
            break
        call(run.step, run)
    return len(run.data) - run.row
