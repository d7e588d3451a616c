"""The forward pass of backward sampling: keep what is needed to choose each parent again.

Only a gap's first step is reconsidered, with the later ones held. That is valid even where a
weight depends on the whole gap, and the memory does not grow with the steps between rows.
"""

import functools

import numpy as np

from fastcmv._data.schedule import Schedule
from fastcmv._engine.euler import known_increment
from fastcmv._engine.parts import RunParts, steps_by_row
from fastcmv._engine.run import Run
from fastcmv._engine.step import was_resampled
from fastcmv._inference.smoothing.history import History, Indices2, keep, keep_ancestors
from fastcmv._kernels.memory import room_for
from fastcmv._kernels.rows import add_scaled, assign_affine, copy
from fastcmv._measure.particles import Worker, select_tile
from fastcmv._numba.arrays import Floats2, Floats3, Integers1
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.threads import chunk_range, parallel_for

# The moments of a gap at which something is kept.
_START, _FIRST_STEP, _ROW, _AFTER_ROW = range(4)


class WholeHistory(History):
    """Arrays are by row. A row's gap starts from the cloud that the row before leaves."""

    gap_steps: Integers1
    is_plain: Integers1  # the gap's first step has the model's densities, so it can be reconsidered
    # Of the cloud that a row leaves: its parents if it was resampled, else its float32 log-weights.
    links: Indices2
    # At the gap's start: the measure terms, the last Y, and the per-particle terms.
    values: Floats2
    latest: Floats2
    local: Floats3
    # These hold no numbers unless they are needed.
    starts: Floats3  # where reset or jitter has changed the states
    after_first_step: Floats3  # the states, if the gap has several steps
    increments: Floats3  # of Y, less what the later steps account for
    paths: Floats3  # the backward pass fills them

    def plug_in(self, schedule: Schedule, n_paths: int, parts: RunParts) -> None:
        bound = parts.bound
        n = bound.particles.n
        d = bound.particles.components
        rows = len(schedule.times)
        self.gap_steps = steps_by_row(schedule)
        self.is_plain = np.zeros(rows, np.int64)
        has_substeps = parts.automatic_steps or bool(self.gap_steps[1:].max(initial=0) > 1)
        heights = {
            "local": bound.terms.local_rows,
            "starts": d * bool(bound.model.reset or parts.after_resampling),
            "after_first_step": d * has_substeps,
            "increments": bound.channels * (has_substeps and parts.update_weights is not None),
        }
        size = rows * (n * (d + 0.5 + sum(heights.values())) + n_paths * d)
        with room_for(size, f"without lag=, the history of {n} particles over {rows} rows"):
            self.allocate(parts, rows, rows, weighted=False)
            for name, height in heights.items():
                setattr(self, name, np.empty((rows, height, n)))
            self.links = np.empty((rows, n), np.int32)
            self.paths = np.empty((rows, d, n_paths))
        self.values = np.zeros((rows, bound.n_measured))
        self.latest = np.zeros((rows, bound.channels))
        parts.before_step.append(functools.partial(_before_step, self))
        parts.at_row.append(functools.partial(_at_row, self))
        parts.after_step.append(functools.partial(_after_step, self))


@kernel
def _before_step(history: WholeHistory, run: Run) -> None:
    if run.moves and run.opens_gap:
        history.gap_steps[run.row] = run.steps[
            run.segments[run.row] : run.segments[run.row + 1]
        ].sum()
        copy(history.values[run.row], run.particles.scope.values)
        copy(history.latest[run.row], run.particles.scope.latest)
        if history.starts.size or history.local.size:
            _keep_cloud(history, run, run.row, np.int64(_START))


@kernel
def _at_row(history: WholeHistory, run: Run) -> None:
    _keep_cloud(history, run, run.row, np.int64(_ROW))


@kernel
def _after_step(history: WholeHistory, run: Run) -> None:
    if run.moves and run.opens_gap:
        history.is_plain[run.row - run.ends_row] = run.plain_step
    if run.ends_row:
        _keep_cloud(history, run, run.row - 1, np.int64(_AFTER_ROW))
    elif run.opens_gap and not run.closes_gap:
        _keep_cloud(history, run, run.row, np.int64(_FIRST_STEP))


@kernel
def _keep_cloud(history: WholeHistory, run: Run, row: int, moment: int) -> None:
    parallel_for(_keep_tiles, run.particles.threads, (history, run, row, moment))


@kernel
def _keep_tiles(
    part: int, parts: int, history: WholeHistory, run: Run, row: int, moment: int
) -> None:
    particles = run.particles
    worker = particles.workers[part]
    channels = history.increments.shape[1] if history.gap_steps[row] > 1 else 0
    for tile in range(*chunk_range(part, parts, len(particles.x))):
        select_tile(worker, particles, tile)
        first = worker.first
        stop = first + worker.lanes
        if moment == _START:
            keep(history.starts[row], worker.x, worker)
            keep(history.local[row], worker.local, worker)
        elif moment == _FIRST_STEP:
            keep(history.after_first_step[row], worker.x, worker)
            for channel in range(channels):  # the step's part of the bridge, or else its sensor dt
                kept = history.increments[row, channel, first:stop]
                assign_affine(
                    kept, known_increment(run.path, channel), -1.0, run.path.carry[tile, channel]
                )
        elif moment == _ROW:
            keep(history.states[row], worker.x, worker)
            for channel in range(0 if run.path.bridges else channels):  # the whole gap's residual
                kept = history.increments[row, channel, first:stop]
                add_scaled(kept, 1.0, run.path.carry[tile, channel])
        else:
            _keep_links(history, run, worker, row)


@inlined
def _keep_links(history: WholeHistory, run: Run, worker: Worker, row: int) -> None:
    if was_resampled(run, row):
        keep_ancestors(history.links[row], run.particles, worker)
        return
    kept = history.links[row, worker.first :].view(np.float32)
    log_weights = worker.log_weights
    log_total = run.particles.log_total
    for i in range(log_weights.size):
        kept[i] = log_weights[i] - log_total
