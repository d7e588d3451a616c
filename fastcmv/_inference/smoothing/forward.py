"""The forward pass of backward sampling: keep what is needed to choose each parent again.

Only a gap's first step is reconsidered, with the later ones held. That is valid even where a
weight depends on the whole gap, and the memory does not grow with the steps between rows.
"""

import functools

import numpy as np

from fastcmv._data.schedule import Schedule
from fastcmv._engine.euler import known_increment
from fastcmv._engine.parts import RunParts, steps_by_row
from fastcmv._engine.population.choice import MEMBERS
from fastcmv._engine.run import GUIDED, JITTERED, Run
from fastcmv._engine.step import was_resampled
from fastcmv._inference.smoothing.history import History, Indices2, keep, keep_ancestors
from fastcmv._inference.smoothing.markov_state import MarkovState, keep_state
from fastcmv._kernels.memory import room_for
from fastcmv._kernels.rows import add_scaled, assign_affine, copy
from fastcmv._measure.particles import Worker, select_tile
from fastcmv._numba.arrays import Floats, Floats1, Floats2, Floats3, Integers1
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.threads import chunk_range, parallel_for

# The moments of a gap at which something is kept.
_START, _FIRST_STEP, _ROW, _AFTER_ROW = range(4)


class WholeHistory(History):
    """Arrays are by row. A row's gap starts from the cloud that the row before leaves."""

    state: MarkovState  # whose rows ``states`` has
    has_density: bool  # the model's step has one, as far as can be told before the run
    gap_steps: Integers1
    is_plain: Integers1  # the gap's first step has the model's densities, so it can be reconsidered
    moved_starts: Integers1  # guiding has drawn the gap's starts again, so they have no ancestors
    # Of the cloud that a row leaves: its parents if it was resampled, else its float32 log-weights.
    links: Indices2
    # At the gap's start: the measure terms, the last Y, and the per-particle terms.
    values: Floats2
    latest: Floats2
    local: Floats3
    # These hold no numbers unless they are needed.
    starts: Floats3  # where reset, jitter or Kalman's analysis has changed the states
    after_first_step: Floats3  # the states, if the gap has several steps
    increments: Floats3  # of Y, less what the later steps account for
    paths: Floats3  # the backward pass fills them
    dampings: Floats1  # see `MarkovState`

    def plug_in(self, schedule: Schedule, n_paths: int, parts: RunParts) -> None:
        bound = parts.bound
        n = bound.particles.n
        d = bound.particles.components
        rows = len(schedule.times)
        self.gap_steps = steps_by_row(schedule)
        self.is_plain = np.zeros(rows, np.int64)
        self.moved_starts = np.zeros(rows, np.int64)
        state = self.state = MarkovState(parts)
        is_kalman = parts.options.method == "kalman"
        self.has_density = _has_density(parts) and not is_kalman
        has_substeps = self.has_density and (
            parts.automatic_steps or bool(self.gap_steps[1:].max(initial=0) > 1)
        )
        changes_starts = bool(bound.model.reset or parts.options.jitter)
        heights = {
            "local": bound.terms.local_rows * self.has_density,
            "starts": state.size if is_kalman else d * changes_starts,
            "after_first_step": d * has_substeps,
            "increments": bound.channels * (has_substeps and parts.update_weights is not None),
        }
        size = rows * (n * (state.size + 0.5 + sum(heights.values())) + n_paths * d)
        with room_for(size, f"without lag=, the history of {n} particles over {rows} rows"):
            self.allocate(parts, rows, rows, state.size, weighted=False)
            for name, height in heights.items():
                setattr(self, name, np.empty((rows, height, n)))
            if parts.options.method in ("auto", "guided"):  # written only at rows with a remedy
                self.starts = np.empty((rows, d, n))
            self.links = np.empty((rows, n), np.int32)
            self.paths = np.empty((rows, d, n_paths))
        self.dampings = np.ones(rows)
        self.values = np.zeros((rows, bound.n_measured))
        self.latest = np.zeros((rows, bound.channels))
        parts.before_step.append(functools.partial(_before_step, self))
        parts.at_row.append(functools.partial(_at_row, self))
        parts.after_step.append(functools.partial(_after_step, self))
        parts.on_moved_starts.append(self._keep_moved_starts)
        if is_kalman:
            state.follow_parents(parts)

    def _keep_moved_starts(self, row: int, starts: Floats) -> None:
        self.starts[row] = starts
        self.moved_starts[row] = True


def _has_density(parts: RunParts) -> bool:
    model = parts.bound.model
    if model.has("after_step") or model.cells is not None or parts.options.scheme != "euler":
        return False
    if MEMBERS in parts.bound.attached:  # a parent comes with a whole crowd
        return False
    if model.has("transition"):
        return model.has("transition_log_density")
    diffusion = model.parts.get("diffusion", np.zeros(()))
    if not isinstance(diffusion, np.ndarray) or model.has("common_diffusion"):
        return True
    is_matrix = diffusion.ndim == 2
    return bool(
        np.linalg.matrix_rank(diffusion) == len(diffusion) if is_matrix else diffusion.all()
    )


@inlined
def has_own_starts(run: Run, row: int) -> bool:
    """Whether reset or jitter has changed the states from which a row's gap starts."""
    return run.accumulators.size > 0 or (row > 0 and run.table[JITTERED, row - 1] != 0)


@kernel
def _before_step(history: WholeHistory, run: Run) -> None:
    if run.moves and run.opens_gap:
        history.gap_steps[run.row] = run.steps[
            run.segments[run.row] : run.segments[run.row + 1]
        ].sum()
        copy(history.values[run.row], run.particles.scope.values)
        copy(history.latest[run.row], run.particles.scope.latest)
        if has_own_starts(run, run.row) or history.local.size:
            _keep_cloud(history, run, run.row, np.int64(_START))


@kernel
def _at_row(history: WholeHistory, run: Run) -> None:
    _keep_cloud(history, run, run.row, np.int64(_ROW))


@kernel
def _after_step(history: WholeHistory, run: Run) -> None:
    if run.moves and run.opens_gap:
        history.is_plain[run.row - run.ends_row] = run.plain_step and history.has_density
    if run.ends_row:
        history.dampings[run.row - 1] = history.state.damping
        # Guiding has crossed the gap again, and so outdated what was kept of its first step.
        if run.table[GUIDED, run.row - 1] and history.gap_steps[run.row - 1] > 1:
            history.is_plain[run.row - 1] = False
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
            if has_own_starts(run, row):
                keep(history.starts[row, : len(worker.x)], worker.x, worker)
            keep(history.local[row], worker.local, worker)
        elif moment == _FIRST_STEP:
            keep(history.after_first_step[row], worker.x, worker)
            for channel in range(channels):  # the step's part of the bridge, or else its sensor dt
                kept = history.increments[row, channel, first:stop]
                assign_affine(
                    kept, known_increment(run.path, channel), -1.0, run.path.carry[tile, channel]
                )
        elif moment == _ROW:
            keep_state(history.states[row], history.state, worker)
            if history.state.parents_row >= 0:
                keep(history.starts[row], worker.attached[history.state.parents_row :], worker)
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
