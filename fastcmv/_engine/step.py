"""The step of the filter, and the loop that walks a schedule. Neither knows any model.

A step takes the terms, moves, weighs, and at a row records and resamples. The mathematics of the
move and of the weights is in `euler`.
"""

import math
from typing import Any

from fastcmv._engine.coefficients import refresh
from fastcmv._engine.euler import require_finite
from fastcmv._engine.run import (
    DEGENERATE,
    ESS,
    GUIDED,
    JITTERED,
    LOG_LIKELIHOOD,
    LOG_MASS,
    RESAMPLED,
    VALUES,
    Run,
)
from fastcmv._errors import FilterError
from fastcmv._kernels.rows import add, add_scaled, all_finite, any_number, copy, fill
from fastcmv._measure.particles import select_tile
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.threads import chunk_range, parallel_for

# Log-weights are brought back to zero from this far. Further would cost them digits, and nearer
# would add a pass to more steps.
_LARGEST_LOG_TOTAL = 64.0


@kernel
def advance(run: Run, steps: int) -> int:
    """Take at most so many steps, and return the number of rows that are left."""
    for _ in range(steps):
        if run.row == len(run.data):
            break
        step(run)
    return len(run.data) - run.row


@kernel
def step(run: Run) -> None:
    """Move once, if the next row is not reached yet; and if it then is, finish the row."""
    move_and_weigh(run)
    if run.ends_row:
        record_row(run)
        run_tasks(run.at_row, run)
        _leave_row(run)
    run_tasks(run.after_step, run)


@inlined
def move_and_weigh(run: Run) -> None:
    """A step, as far as the new cloud and its terms."""
    moves = is_between_rows(run)
    run_tasks(run.before_terms, run)
    if moves or run.finishes_rows_apart:
        refresh_terms(run)
    if moves:
        if run.choose_steps and is_at_start_of_gap(run):
            run.choose_steps(run)
        begin_move(run)
    _choose_phases(run, moves)
    run_tasks(run.before_step, run)
    run.sweep(run)  # move, weigh, and take the new cloud's terms
    run.particles.scope.step += moves


@kernel
def _sweep_tiles(part: int, parts: int, run: Run) -> None:
    """A tile does everything while it is in the cache."""
    particles = run.particles
    worker = particles.workers[part]
    for tile in range(*chunk_range(part, parts, len(particles.x))):
        select_tile(worker, particles, tile)
        if run.shift:
            add(worker.log_weights, run.shift)
        if run.moves:
            for i in range(len(run.before_move)):
                run.before_move[i](run, worker)
            run.move(run, worker)
            for i in range(len(run.after_move)):
                run.after_move[i](run, worker)
            if run.update_weights:
                run.update_weights(run, worker)
            if run.finish_move:
                run.finish_move(run, worker)
            if run.checks_states:
                require_finite(worker)
        for i in range(len(run.before_weighing)):
            run.before_weighing[i](run, worker)
        if run.weighs_sample and run.log_density:
            run.log_density(worker, worker.scratch)
            add_scaled(worker.log_weights, 1.0, worker.scratch[0])
        if run.takes_sums:
            run.sum_tile(run.stage.sums, particles, worker)


@kernel
def sweep(run: Run) -> None:
    """One pass over the tiles, and then the likelihood and the terms of the new cloud."""
    particles = run.particles
    run.takes_sums = run.ends_row or run.weights_change or run.has_measure
    run.stage = run.each_row if run.ends_row else run.each_step
    run.checks_states = not (run.ends_row or run.sums_whole_state)
    recentres = run.weights_change and abs(particles.log_total) > _LARGEST_LOG_TOTAL
    run.shift = -particles.log_total if recentres else 0.0
    log_total_before = particles.log_total + run.shift
    particles.equal &= not run.weights_change

    parallel_for(_sweep_tiles, particles.threads, (run,))
    run.stale = False
    if not run.takes_sums:
        return

    run.merge(run.stage.sums, particles)
    run_tasks(run.after_merge, run)
    if not math.isfinite(particles.log_total):
        raise FilterError("the weights turned NaN or infinite, or are all zero")
    if run.weights_change:
        run.log_mass += particles.log_total - log_total_before
        run.log_likelihood += particles.log_total - log_total_before
    values = particles.scope.values
    mean_and_variance = values[run.n_measured :][: 2 * particles.x.shape[1]]
    if run.ends_row and not all_finite(mean_and_variance):
        raise FilterError("a state turned NaN or infinite")
    for i in range(len(run.stage.passes)):
        run.stage.passes[i]()
    if not all_finite(values[: run.n_measured]):
        raise FilterError("a measure term turned NaN or infinite")


@inlined
def run_tasks(tasks: Any, run: Run) -> None:
    for i in range(len(tasks)):
        tasks[i](run)


@inlined
def is_between_rows(run: Run) -> bool:
    """Whether the next row is still some steps away."""
    return run.segment < run.segments[run.row + 1]


@inlined
def is_at_start_of_gap(run: Run) -> bool:
    return run.substep == 0 and run.segment == run.segments[run.row]


@inlined
def refresh_terms(run: Run) -> None:
    """Take the terms again, by a sweep that does nothing else, if the cloud has changed."""
    if run.stale and run.has_measure:
        run.moves = run.weighs_sample = run.weights_change = run.ends_row = False
        run.sweep(run)


@inlined
def lend_terms(lender: Run, borrower: Run) -> None:
    """Give another cloud the measure terms of this one."""
    run_tasks(lender.before_terms, lender)
    run_tasks(borrower.before_terms, borrower)
    run_tasks(lender.before_terms, lender)
    run_tasks(borrower.before_terms, borrower)
    refresh_terms(lender)
    copy(borrower.particles.scope.values[: lender.n_measured], lender.particles.scope.values)
    for i in range(len(lender.each_step.probes)):
        lender.each_step.probes[i](borrower.particles)


@inlined
def begin_move(run: Run) -> None:
    """Set the clock to the end of the next step, and evaluate what the particles share."""
    scope = run.particles.scope
    segment = run.segment
    steps = run.steps[segment]
    run.opens_gap = is_at_start_of_gap(run)
    run.plain_step = True
    run.substep += 1
    ends_segment = run.substep == steps
    run.closes_gap = ends_segment and segment + 1 == run.segments[run.row + 1]

    edge = run.edges[segment]
    scope.start = scope.now
    scope.dt = (run.edges[segment + 1] - edge) / steps
    scope.now = run.edges[segment + 1] if ends_segment else edge + run.substep * scope.dt
    scope.inputs = run.inputs[segment]

    refresh(run.motion.drift, run.particles.workers[0])
    refresh(run.motion.diffusion, run.particles.workers[0])
    if run.prepare_update:
        run.path.increment = run.data[run.row]
        run.prepare_update(run)
    if ends_segment:
        run.segment += 1
        run.substep = 0


@inlined
def _choose_phases(run: Run, moves: bool) -> None:
    """Say what the coming sweep does."""
    scope = run.particles.scope
    scope.inputs_now = run.inputs[run.segment]
    scope.sample = run.data[run.row]
    has_data = any_number(scope.sample)
    run.moves = moves
    run.ends_row = not is_between_rows(run) and not (moves and run.finishes_rows_apart)
    run.weighs_sample = has_data and run.ends_row and bool(run.log_density)
    weighs_increment = has_data and moves and run.closes_gap and run.path.weighs
    run.weights_change = run.weighs_sample or weighs_increment


@inlined
def record_row(run: Run) -> None:
    scope = run.particles.scope
    column = run.table[:, run.row]
    column[ESS] = run.particles.ess
    column[RESAMPLED] = bool(run.resample) and run.particles.ess < run.least_ess
    column[GUIDED] = column[JITTERED] = False  # until a remedy says otherwise
    column[DEGENERATE] = run.particles.ess < run.degenerate_ess
    column[LOG_MASS] = run.log_mass
    column[LOG_LIKELIHOOD] = run.log_likelihood
    for i in range(len(column) - VALUES):
        column[VALUES + i] = scope.values[run.n_measured + i]
    for channel in range(scope.latest.size):
        if not math.isnan(run.levels[run.row, channel]):
            scope.latest[channel] = run.levels[run.row, channel]


@inlined
def was_resampled(run: Run, row: int) -> bool:
    return run.table[RESAMPLED, row] != 0


@inlined
def _leave_row(run: Run) -> None:
    """Resample, if the row asks for it."""
    if was_resampled(run, run.row) and run.resample:
        run.resample()
        for i in range(len(run.after_resampling)):
            run.after_resampling[i]()
        run.stale = True
    run.row += 1
    run.particles.scope.row += 1


@kernel
def rewind(run: Run) -> None:
    """Stand at the start of the schedule."""
    run.row = run.segment = run.substep = 0
    if run.edges.size:
        run.particles.scope.now = run.edges[0]


@kernel
def reset(run: Run, key: int) -> None:
    """Forget all data, and take the noise of ``key``. The caller sets the states and weights."""
    scope = run.particles.scope
    scope.key = key
    scope.step = scope.row = 0
    scope.dt = run.log_mass = run.log_likelihood = 0.0
    fill(scope.latest, 0.0)
    fill(run.memory, 0.0)
    attached = run.particles.attached
    fill(attached.reshape(attached.size), 0.0)
    run.stale = True
    rewind(run)
