"""Fixed-lag smoothing: today's weights on the particles' ancestors of ``lag`` rows ago.

Tracing ancestors would cost N lag a row (Kitagawa, 1996). So they are traced only once in ``lag``
rows, from a base row, and in between each particle remembers its ancestor in that row.
Resampling merges those ancestors, so their effective number is counted too.
"""

import functools
import math

import numpy as np

from fastcmv._engine.parts import RunParts
from fastcmv._engine.run import Run
from fastcmv._engine.step import was_resampled
from fastcmv._inference.smoothing.history import (
    History,
    Indices2,
    finish_moments,
    keep,
    keep_ancestors,
    take,
    take_rows,
)
from fastcmv._kernels.memory import room_for
from fastcmv._measure.particles import Particles, Worker, select_tile
from fastcmv._numba.arrays import Floats1, Floats3
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.threads import chunk_range, parallel_for

_COUNTED = 256  # particles, whose common ancestors tell the number of lineages


class LagHistory(History):
    """A ring: row r is kept in slot r % len(states)."""

    parents: Indices2  # in the row before, if that was resampled
    lineage: Indices2  # the ancestors of the base row's particles
    origins: Indices2  # each particle's ancestor in the base row: two lines, used in turn
    line: int
    base: int
    ancestor_states: Floats3  # scratch
    lineages: Floats1  # for each row, the effective number of ancestors behind its moments
    families: Floats1  # zeros, in which to add up the weight of each ancestor's descendants

    def plug_in(self, rows: int, lag: int, parts: RunParts) -> None:
        particles = parts.bound.particles
        n = particles.n
        d = particles.components
        kept = min(lag + 1, rows)
        with room_for(n * (kept * (d + 1.0) + d + 2), f"lag = {lag} with {n} particles"):
            self.allocate(parts, rows, kept, d, weighted=True)
            self.parents, self.lineage = np.empty((2, kept, n), np.int32)
            self.origins = np.zeros((2, n), np.int32)
        self.lineages = np.empty(rows)
        self.families = np.zeros(n)
        self.base = -1
        self.ancestor_states = particles.new_scratch(d)
        parts.at_row.append(functools.partial(_at_row, self))
        moved = self.moved_starts = np.zeros(rows, bool)  # by guiding, for the gap before each row
        parts.on_moved_starts.append(lambda row, _: moved.put(row, True))


@kernel
def _at_row(history: LagHistory, run: Run) -> None:
    """Keep this cloud, and give its moments to the row that is now ``lag`` old, or to all left."""
    kept = len(history.states)
    due = run.row + 1 - kept
    is_last = run.row + 1 == len(run.data)
    if run.row and was_resampled(run, run.row - 1):
        history.line = 1 - history.line
    if due > history.base or is_last:
        history.base = run.row
    parallel_for(_keep_tiles, run.particles.threads, (history, run))
    for row in range(max(due, 0), (run.row if is_last else due) + 1):
        parallel_for(_sum_tiles, run.particles.threads, (history, run, row % kept))
        finish_moments(history, row)
        history.lineages[row] = _count_lineages(history, run.particles, row % kept)


@kernel
def _count_lineages(history: LagHistory, particles: Particles, slot: int) -> float:
    """One over the chance that two draws by weight have the same ancestor in a slot."""
    origins = history.origins[history.line]
    ancestors = history.lineage[slot]
    counted = range(0, particles.n, max(particles.n // _COUNTED, 1))
    total = pairs = related = 0.0
    for i in counted:
        weight = math.exp(particles.log_weights[i] - particles.log_total)
        ancestor = ancestors[origins[i]]
        pairs += weight * total
        related += weight * history.families[ancestor]
        total += weight
        history.families[ancestor] += weight
    for i in counted:
        history.families[ancestors[origins[i]]] = 0.0
    return 1 / (1 / particles.ess + (related / pairs if pairs else 0.0))


@kernel
def _keep_tiles(part: int, parts: int, history: LagHistory, run: Run) -> None:
    particles = run.particles
    worker = particles.workers[part]
    slot = run.row % len(history.states)
    for tile in range(*chunk_range(part, parts, len(particles.x))):
        select_tile(worker, particles, tile)
        keep(history.states[slot], worker.x, worker)
        if run.row and was_resampled(run, run.row - 1):
            keep_ancestors(history.parents[slot], particles, worker)
            parents = history.parents[slot, worker.first :][: worker.lanes]
            origins = history.origins[history.line, worker.first :]
            take(origins, history.origins[1 - history.line], parents)
        if history.base == run.row:
            _trace(history, run, worker)


@inlined
def _trace(history: LagHistory, run: Run, worker: Worker) -> None:
    """Make this row the base: write the tile's ``origins``, and its ``lineage`` in every slot."""
    kept = len(history.states)
    first = worker.first
    origins = history.origins[history.line, first:]
    later = history.lineage[run.row % kept, first:]
    for i in range(worker.lanes):
        origins[i] = later[i] = first + i
    for row in range(run.row - 1, max(run.row - kept, -1), -1):
        earlier = history.lineage[row % kept, first:]
        if was_resampled(run, row):
            take(earlier, history.parents[(row + 1) % kept], later[: worker.lanes])
        else:
            for i in range(worker.lanes):
                earlier[i] = later[i]
        later = earlier


@kernel
def _sum_tiles(part: int, parts: int, history: LagHistory, run: Run, slot: int) -> None:
    """Sum the states of the ancestors in one slot, with their descendants' weights."""
    particles = run.particles
    worker = particles.workers[part]
    for tile in range(*chunk_range(part, parts, len(particles.x))):
        select_tile(worker, particles, tile)
        ancestors = worker.temporary.view(np.int32)[: worker.lanes]
        origins = history.origins[history.line, worker.first :][: worker.lanes]
        take(ancestors, history.lineage[slot], origins)
        worker.x = history.ancestor_states[part]
        take_rows(worker.x, history.states[slot], ancestors)
        run.sum_tile(history.sums, particles, worker)
