"""Weighted moments of the state and of functions of it, summed tile by tile."""

import math

import numpy as np

from fastcmv._compiler.binding import Bound
from fastcmv._compiler.frame import TileLoop
from fastcmv._compiler.loops import tile_loop
from fastcmv._kernels.moments import (
    FIRST,
    PEAK,
    SQUARES,
    TOTAL,
    centred_product,
    heavy_particle,
    mean_and_spread,
    merge_summaries,
)
from fastcmv._kernels.rows import fill
from fastcmv._kernels.weights import exponentiate, peak_of, total_and_squares
from fastcmv._measure.particles import Particles, Worker, select_tile
from fastcmv._measure.term import Pass
from fastcmv._numba.arrays import Floats, Floats1, Floats2, Integers1, Integers2
from fastcmv._numba.jit import kernel, viewing
from fastcmv._numba.structs import Struct
from fastcmv._numba.threads import chunk_range, parallel_for


class Sums(Struct):
    weighted: bool
    loops: list[TileLoop]
    loop_rows: Integers1  # the first row of scratch that each fills
    sources: Integers1  # for each variable a row of x, or past those a row of scratch
    pairs: Integers2  # of variables, for covariances
    targets: Integers2  # a place in the summary, and its place among the scope's values
    tiles: Floats2  # a summary of each
    summary: Floats1


class SumsBuilder:
    """Collects the moments that one pass computes. Each variable is summed only once."""

    def __init__(self, particles: Particles, weighted: bool = True) -> None:
        self._particles, self._weighted = particles, weighted
        self._rows: dict[Bound, int] = {}
        self._loops: list[TileLoop | None] = []
        self._loop_rows: list[int] = []
        self._new: list[Bound] = []
        self._variables: dict[int, int] = {}
        self._moments: list[tuple[int, int]] = []
        self._products: list[tuple[tuple[int, int], int]] = []
        self.scratch_rows = 0

    def variables(self, function: Bound | None) -> list[int]:
        """The variables that hold the results of a function, or the state."""
        d = self._particles.components
        if function is not None and function not in self._rows:
            self._rows[function] = self.scratch_rows
            self._new.append(function)
            self.scratch_rows += function.size
        first, count = (0, d) if function is None else (d + self._rows[function], function.size)
        found = self._variables
        return [found.setdefault(row, len(found)) for row in range(first, first + count)]

    def add(self, moment: tuple[int, ...], target: int) -> None:
        """The mean of one variable, or the covariance of two."""
        if min(moment) == max(moment):
            self._moments.append((FIRST + 2 * moment[0] + len(moment) - 1, target))
        else:
            self._products.append(((min(moment), max(moment)), target))

    def reads_whole_state(self) -> bool:
        return all(row in self._variables for row in range(self._particles.components))

    def finish(self) -> Sums:
        """The sums so far. More may follow, in a loop of their own that leaves these bits alone."""
        if self._new:
            loop = tile_loop(tuple(self._new), self._particles.tile_size, True)
            self._loops.append(loop)
            self._loop_rows.append(self._rows[self._new[0]])
            self._new = []
        after = FIRST + 2 * len(self._variables)
        places = {pair: at for at, pair in enumerate(dict(self._products), after)}
        targets = self._moments + [(places[pair], target) for pair, target in self._products]
        return Sums(
            weighted=self._weighted,
            loops=self._loops,
            loop_rows=np.array(self._loop_rows, np.int64),
            sources=np.array(list(self._variables), np.int64),
            pairs=_pairs(list(places)),
            targets=_pairs(targets),
            tiles=np.zeros((self._particles.tiles, after + len(places))),
            summary=np.zeros(after + len(places)),
        )


def _pairs(pairs: list[tuple[int, int]]) -> np.ndarray:
    return np.array(pairs, np.int64).reshape(-1, 2)


@viewing
def _row(worker: Worker, source: int) -> Floats:
    x = worker.x
    return x[source] if source < len(x) else worker.scratch[source - len(x)]


@kernel
def sum_tile(sums: Sums, particles: Particles, worker: Worker) -> None:
    summary, weights = sums.tiles[worker.tile], worker.z[0, : worker.lanes]
    if particles.equal or not sums.weighted:
        fill(weights, 1.0)
        peak, total, squares = 0.0, float(weights.size), float(weights.size)
    else:
        peak = peak_of(worker.log_weights)
        exponentiate(weights, worker.log_weights, peak)
        total, squares = total_and_squares(weights)
    summary[PEAK], summary[TOTAL], summary[SQUARES] = peak, total, squares

    for i in range(len(sums.loops)):
        sums.loops[i](worker, worker.scratch[sums.loop_rows[i] :])
    heavy, sources = heavy_particle(weights), sums.sources
    for i in range(sources.size):
        values = _row(worker, sources[i])
        mean, spread = mean_and_spread(weights, total, values, values[heavy])
        if not math.isfinite(spread) and sources[i] >= len(worker.x):
            # A function need not be defined where the weight is zero.
            for lane in range(weights.size):
                values[lane] = values[lane] if weights[lane] else 0.0
            mean, spread = mean_and_spread(weights, total, values, values[heavy])
        summary[FIRST + 2 * i], summary[FIRST + 2 * i + 1] = mean, spread
    for i in range(len(sums.pairs)):
        a, b = sums.pairs[i, 0], sums.pairs[i, 1]
        summary[FIRST + 2 * sources.size + i] = centred_product(
            weights,
            _row(worker, sources[a]),
            summary[FIRST + 2 * a],
            _row(worker, sources[b]),
            summary[FIRST + 2 * b],
        )


@kernel
def merge(sums: Sums, particles: Particles) -> None:
    """Add up the tiles, and hand each term its value."""
    summary, values, targets = sums.summary, particles.scope.values, sums.targets
    merge_summaries(sums.tiles, sums.sources.size, sums.pairs, summary)
    for i in range(len(targets)):
        values[targets[i, 1]] = summary[targets[i, 0]]
    if sums.weighted:
        particles.log_total = summary[PEAK] + math.log(summary[TOTAL])
        particles.ess = summary[TOTAL] * (summary[TOTAL] / summary[SQUARES])


class SumsPass(Pass):
    """Sums that cannot ride along with the move."""

    sums: Sums


@kernel
def _sum_tiles(part: int, parts: int, task: SumsPass) -> None:
    particles = task.particles
    worker, (start, stop) = particles.workers[part], chunk_range(part, parts, len(particles.x))
    for tile in range(start, stop):
        select_tile(worker, particles, tile)
        sum_tile(task.sums, particles, worker)


@kernel
def run_sums_pass(task: SumsPass) -> None:
    parallel_for(_sum_tiles, task.particles.threads, (task,))
    merge(task.sums, task.particles)
