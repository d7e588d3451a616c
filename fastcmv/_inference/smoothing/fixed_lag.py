"""Fixed-lag smoothing: today's weights on the particles' ancestors of ``lag`` rows ago.

Tracing ancestors would cost N lag a row. So they are traced only once in ``lag`` rows, from a base
row, and in between each particle remembers its ancestor in that row.
"""

import numpy as np

from fastcmv._engine.engine import Engine
from fastcmv._inference.smoothing.history import (
    History,
    Indices2,
    finish_moments,
    keep,
    take,
    take_rows,
    was_resampled,
)
from fastcmv._kernels.memory import room_for
from fastcmv._measure.particles import Worker, select_tile
from fastcmv._numba.arrays import Floats3, aligned_zeros
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import call
from fastcmv._numba.threads import chunk_range, parallel_for


class Window(History):
    """Row r is kept at r % len(states)."""

    parents: Indices2  # in the row before, if that was resampled
    lineage: Indices2  # the ancestors of the base row's particles
    origins: Indices2  # each particle's ancestor in the base row: two lines, used in turn
    line: int
    base: int
    work: Floats3

    def __init__(self, engine: Engine, lag: int) -> None:
        particles, kept = engine.particles, min(lag + 1, len(engine.run.data))
        n, d = particles.n, particles.components
        with room_for(n * (kept * (d + 1.0) + 2 * d + 3), f"lag = {lag} with {n} particles"):
            super().__init__(_watch, engine, kept, weighted=True)
            self.parents, self.lineage = np.empty((2, kept, n), np.int32)
            self.origins, self.base = np.zeros((2, n), np.int32), -1
        self.work = aligned_zeros(len(particles.workers), d + 1, particles.tile_size)


@inlined
def _trace(window: Window, worker: Worker) -> None:
    run, kept = window.run, len(window.states)
    first, stop = worker.first, worker.first + worker.lanes
    origins, later = window.origins[window.line, first:stop], window.lineage[run.row % kept]
    for i in range(origins.size):
        origins[i] = later[first + i] = first + i
    for row in range(run.row - 1, max(run.row - kept, -1), -1):
        earlier, later = (
            window.lineage[row % kept, first:],
            window.lineage[(row + 1) % kept, first:],
        )
        if was_resampled(run, row):
            take(earlier, window.parents[(row + 1) % kept], later[: worker.lanes])
        else:
            for i in range(worker.lanes):
                earlier[i] = later[i]


@kernel
def _keep_tiles(part: int, parts: int, window: Window) -> None:
    run, slot = window.run, window.run.row % len(window.states)
    worker, (start, stop) = (
        run.particles.workers[part],
        chunk_range(part, parts, len(run.particles.x)),
    )
    for tile in range(start, stop):
        select_tile(worker, run.particles, tile)
        keep(window.states[slot], worker.x, worker)
        if run.row and was_resampled(run, run.row - 1):
            first = worker.first
            parents, ancestors = window.parents[slot, first:][: worker.lanes], run.ancestors[first:]
            for i in range(parents.size):
                parents[i] = ancestors[i]
            take(window.origins[window.line, first:], window.origins[1 - window.line], parents)
        if window.base == run.row:
            _trace(window, worker)


@kernel
def _sum_tiles(part: int, parts: int, window: Window, slot: int) -> None:
    particles, work = window.run.particles, window.work[part]
    worker, (start, stop) = particles.workers[part], chunk_range(part, parts, len(particles.x))
    for tile in range(start, stop):
        select_tile(worker, particles, tile)
        ancestors = work[-1].view(np.int32)[: worker.lanes]
        origins = window.origins[window.line, worker.first :][: worker.lanes]
        take(ancestors, window.lineage[slot], origins)
        worker.x = work[:-1]
        take_rows(worker.x, window.states[slot], ancestors)
        call(window.run.sum_tile, window.sums, particles, worker)


@kernel
def _watch(window: Window) -> None:
    run, kept = window.run, len(window.states)
    due, last = run.row + 1 - kept, run.row + 1 == len(run.data)
    if run.row and was_resampled(run, run.row - 1):
        window.line = 1 - window.line
    if due > window.base or last:
        window.base = run.row
    parallel_for(_keep_tiles, run.particles.threads, (window,))
    for row in range(max(due, 0), (run.row if last else due) + 1):
        parallel_for(_sum_tiles, run.particles.threads, (window, row % kept))
        finish_moments(window.sums, window.moments[row])
