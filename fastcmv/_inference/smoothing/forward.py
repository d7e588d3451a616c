"""The forward pass of backward sampling: keep what is needed to choose each parent again.

Only a gap's first step is reconsidered, with the later ones held. That is valid even where a
weight depends on the whole gap, and the memory does not grow with the steps between rows.
"""

import numpy as np

from fastcmv._engine.engine import Engine
from fastcmv._engine.step import is_between_rows, update_measure
from fastcmv._inference.smoothing.history import History, Indices2, keep, was_resampled
from fastcmv._kernels.memory import room_for
from fastcmv._kernels.rows import add_scaled, assign_affine, copy
from fastcmv._measure.particles import select_tile
from fastcmv._numba.arrays import Floats2, Floats3, Integers1
from fastcmv._numba.jit import kernel
from fastcmv._numba.structs import call
from fastcmv._numba.threads import chunk_range, parallel_for

_START, _LANDING, _ROW, _LINKS = range(4)


class Record(History):
    """Arrays are by row. A row's gap starts from the cloud that the row before leaves."""

    gap_steps: Integers1
    links: (
        Indices2  # of the cloud that a row leaves: parents if resampled, else float32 log-weights
    )
    values: Floats2  # the measure terms at the gap's start
    latest: Floats2
    local: Floats3
    # These hold no numbers unless they are needed.
    starts: Floats3  # where reset or jitter has changed the states
    landings: Floats3  # the states after the first of several steps
    increments: Floats3  # of Y, less what the later steps account for

    def __init__(self, engine: Engine, n_paths: int) -> None:
        run, particles, schedule = engine.run, engine.particles, engine.schedule
        n, d, rows = particles.n, particles.components, len(run.data)
        gap_steps = np.diff(np.append(0, np.cumsum(schedule.steps))[schedule.segments])
        several = bool(gap_steps[1:].max(initial=0) > 1)
        heights = {
            "local": particles.local.shape[1],
            "starts": d * bool(run.reset.size or run.after_resampling),
            "landings": d * several,
            "increments": run.data.shape[1] * (several and run.path.take_in != 0),
        }
        size = rows * (n * (d + 0.5 + sum(heights.values())) + n_paths * d)
        with room_for(size, f"without lag=, the history of {n} particles over {rows} rows"):
            super().__init__(_watch, engine, rows, weighted=False)
            for name, height in heights.items():
                setattr(self, name, np.empty((rows, height, n)))
            self.links, self.paths = np.empty((rows, n), np.int32), np.empty((rows, d, n_paths))
        self.gap_steps, self.values = gap_steps, np.zeros((rows, run.measured))
        self.latest = np.zeros((rows, engine.scope.latest.size))


@kernel
def _keep_tiles(part: int, parts: int, record: Record, row: int, stage: int) -> None:
    run, particles = record.run, record.run.particles
    worker, (start, stop) = particles.workers[part], chunk_range(part, parts, len(particles.x))
    channels = record.increments.shape[1] if record.gap_steps[row] > 1 else 0
    for tile in range(start, stop):
        select_tile(worker, particles, tile)
        first, end = worker.first, worker.first + worker.lanes
        if stage == _START:
            keep(record.starts[row], worker.x, worker)
            keep(record.local[row], worker.local, worker)
        elif stage == _LANDING:
            keep(record.landings[row], worker.x, worker)
            for c in range(channels):  # the step's share of the bridge, or else its sensor dt
                kept = record.increments[row, c, first:end]
                assign_affine(kept, run.data[row, c], -1.0, run.path.carry[tile, c])
        elif stage == _ROW:
            keep(record.states[row], worker.x, worker)
            for c in range(0 if run.path.bridges else channels):  # the whole gap's residual
                add_scaled(record.increments[row, c, first:end], 1.0, run.path.carry[tile, c])
        elif was_resampled(run, row):
            parents, ancestors = record.links[row, first:end], run.ancestors[first:]
            for i in range(parents.size):
                parents[i] = ancestors[i]
        else:
            kept32, total = record.links[row, first:end].view(np.float32), particles.log_total
            log_weights = worker.log_weights
            for i in range(kept32.size):
                kept32[i] = log_weights[i] - total


@kernel
def _keep_cloud(record: Record, row: int, stage: int) -> None:
    parallel_for(_keep_tiles, record.run.particles.threads, (record, row, stage))


@kernel
def _watch(record: Record) -> None:
    _keep_cloud(record, record.run.row, np.int64(_ROW))


@kernel
def advance_recording(record: Record, steps: int) -> int:
    """As the driver's `advance`."""
    run, scope = record.run, record.run.particles.scope
    for _ in range(steps):
        row = run.row
        if row == len(run.data):
            break
        opens = is_between_rows(run) and run.segment == run.segments[row] and run.substep == 0
        if opens:
            update_measure(run)
            copy(record.values[row], scope.values)
            copy(record.latest[row], scope.latest)
            if record.starts.size or record.local.size:
                _keep_cloud(record, row, np.int64(_START))
        call(run.step, run)
        if opens and record.gap_steps[row] > 1:
            _keep_cloud(record, row, np.int64(_LANDING))
        if run.row > row:
            _keep_cloud(record, row, np.int64(_LINKS))
    return len(run.data) - run.row
