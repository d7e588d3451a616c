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
    """The moments that one sweep over the tiles computes.

    A *variable* is one number for each particle: a component of x, or a result of a function. A
    *summary* holds the peak log-weight, the sums of the weights and of their squares, each
    variable's mean and spread, and then the centred product of each pair.
    """

    weighted: bool
    loops: list[TileLoop]
    loop_rows: Integers1  # the first row of scratch that each fills
    sources: Integers1  # for each variable a row of x, or past those a row of scratch
    pairs: Integers2  # of variables, for covariances
    targets: Integers2  # a place in the summary, and its place among the scope's values
    tiles: Floats2  # a summary of each
    summary: Floats1

    def for_tiles(self, count: int) -> "Sums":
        """The same sums, of another number of tiles."""
        twin = Sums(**{name: getattr(self, name) for name in self._numba_type_.fields})
        twin.tiles = np.zeros((count, self.summary.size))
        return twin


class SumsBuilder:
    """Collects the moments that one pass computes. Each variable is summed only once."""

    def __init__(self, particles: Particles, weighted: bool = True) -> None:
        self._particles = particles
        self._weighted = weighted
        self._rows: dict[Bound, int] = {}  # each function's first row of scratch
        self._loops: list[TileLoop | None] = []
        self._loop_rows: list[int] = []
        self._new: list[Bound] = []  # functions that are in no loop yet
        self._variables: dict[int, int] = {}  # their numbers, by source
        self._moments: list[tuple[int, int]] = []  # as in `Sums.targets`
        self._products: list[tuple[tuple[int, int], int]] = []  # a pair, and its target
        self.scratch_rows = 0

    def variables(self, function: Bound | None) -> list[int]:
        """The variables that hold the results of a function, or the state."""
        d = self._particles.components
        if function is not None and function not in self._rows:
            self._rows[function] = self.scratch_rows
            self._new.append(function)
            self.scratch_rows += function.size
        if function is None:
            sources = range(d)
        else:
            first = d + self._rows[function]
            sources = range(first, first + function.size)
        return [self._variables.setdefault(source, len(self._variables)) for source in sources]

    def add(self, moment: tuple[int, ...], target: int) -> None:
        """The mean of one variable, or the covariance of two."""
        if min(moment) == max(moment):
            mean_at = FIRST + 2 * moment[0]  # the variance follows it in the summary
            self._moments.append((mean_at if len(moment) == 1 else mean_at + 1, target))
        else:
            self._products.append(((min(moment), max(moment)), target))

    def reads_whole_state(self) -> bool:
        """Whether every component of x is a variable."""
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
    """The values of a variable on the worker's tile."""
    x = worker.x
    return x[source] if source < len(x) else worker.scratch[source - len(x)]


@kernel
def sum_tile(sums: Sums, particles: Particles, worker: Worker) -> None:
    """Write the summary of the worker's tile into its row of ``sums.tiles``.

    Reads the tile's states and log-weights. Overwrites the worker's scratch, and its first row of
    ``z``, which holds the weights relative to the tile's largest.
    """
    summary = sums.tiles[worker.tile]
    weights = worker.z[0, : worker.lanes]
    if particles.equal or not sums.weighted:
        fill(weights, 1.0)
        peak = 0.0
        total = float(weights.size)
        squares = float(weights.size)
    else:
        peak = peak_of(worker.log_weights)
        exponentiate(weights, worker.log_weights, peak)
        total, squares = total_and_squares(weights)
    summary[PEAK] = peak
    summary[TOTAL] = total
    summary[SQUARES] = squares

    for i in range(len(sums.loops)):
        sums.loops[i](worker, worker.scratch[sums.loop_rows[i] :])
    heavy = heavy_particle(weights)
    sources = sums.sources
    for i in range(sources.size):
        values = _row(worker, sources[i])
        mean, spread = mean_and_spread(weights, total, values, values[heavy])
        if not math.isfinite(spread) and sources[i] >= len(worker.x):
            # A function need not be defined where the weight is zero.
            for lane in range(weights.size):
                values[lane] = values[lane] if weights[lane] else 0.0
            mean, spread = mean_and_spread(weights, total, values, values[heavy])
        summary[FIRST + 2 * i] = mean
        summary[FIRST + 2 * i + 1] = spread
    for i in range(len(sums.pairs)):
        a = sums.pairs[i, 0]
        b = sums.pairs[i, 1]
        summary[FIRST + 2 * sources.size + i] = centred_product(
            weights,
            _row(worker, sources[a]),
            summary[FIRST + 2 * a],
            _row(worker, sources[b]),
            summary[FIRST + 2 * b],
        )


@kernel
def merge(sums: Sums, particles: Particles) -> None:
    """Merge the tiles' summaries in order, and write each moment into the scope's values.

    Weighted sums also set the cloud's ``log_total`` and ``ess``.
    """
    summary = sums.summary
    values = particles.scope.values
    targets = sums.targets
    merge_summaries(sums.tiles, sums.sources.size, sums.pairs, summary)
    for i in range(len(targets)):
        values[targets[i, 1]] = summary[targets[i, 0]]
    if sums.weighted:
        particles.log_total = summary[PEAK] + math.log(summary[TOTAL])
        particles.ess = summary[TOTAL] * (summary[TOTAL] / summary[SQUARES])


class SumsPass(Pass):
    """Sums in a sweep of their own: they are unweighted, or read terms that must come first."""

    sums: Sums


@kernel
def _sum_tiles(part: int, parts: int, task: SumsPass) -> None:
    particles = task.particles
    worker = particles.workers[part]
    start, stop = chunk_range(part, parts, len(particles.x))
    for tile in range(start, stop):
        select_tile(worker, particles, tile)
        sum_tile(task.sums, particles, worker)


@kernel
def run_sums_pass(task: SumsPass) -> None:
    parallel_for(_sum_tiles, task.particles.threads, (task,))
    merge(task.sums, task.particles)
