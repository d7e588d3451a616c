"""The term that sums a kernel of x - other: exactly for few particles, else on a grid."""

import math
import numbers
from collections.abc import Callable
from typing import Any

from fastcmv._compiler.frame import Slot
from fastcmv._errors import ModelError
from fastcmv._kernels.rows import copy, fill
from fastcmv._measure.columns import (
    Columns,
    Weights,
    evaluate,
    flat_columns,
    flat_weights,
    share_scope,
)
from fastcmv._measure.fourier import convolve, fill_twiddles, transform
from fastcmv._measure.grid import (
    MOST_EXACT,
    BinGrid,
    bin_cloud,
    cover,
    find_bulk,
    interpolate,
    locate,
    new_grid,
)
from fastcmv._measure.pairs import (
    TILE,
    Lags,
    Tree,
    add_point,
    bends_within,
    evaluate_lags,
    new_lags,
    new_tree,
    sum_across,
)
from fastcmv._measure.particles import Particles, select_tile
from fastcmv._measure.planner import TermPlanner
from fastcmv._measure.term import Pass, Term
from fastcmv._numba.arrays import Floats, Floats2, Floats3
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.threads import chunk_range, parallel_for


class Binning(Pass):
    """What the kernels on one grid share. Padding keeps the convolution from wrapping round."""

    grid: BinGrid
    padded_side: int
    spectrum: Floats2  # of the masses
    twiddles: Floats2


class ConvolutionPass(Pass):
    probe: Callable[["ConvolutionPass", Particles], None]
    points: Columns
    weights: Weights
    lags: Lags
    row: int  # the first of `particles.local`
    binning: Binning
    may_refuse: bool  # a grid that is too coarse for k, since the user did not choose it
    tree: Tree
    signals: Floats3  # one for each result of k
    fields: Floats2  # the term at the nodes


def new_binning(planner: TermPlanner, points: Columns, bins: int) -> Binning:
    padded_side = 2 ** (2 * bins - 1).bit_length()
    size = padded_side ** len(points.values)
    return planner.schedule(
        Binning,
        _run_binning,
        padded_side=padded_side,
        spectrum=planner.zeros(2, size),
        grid=new_grid(planner, points, bins, 1),
        twiddles=fill_twiddles(planner.zeros(2, size)),
    )


@kernel
def _run_binning(task: Binning) -> None:
    grid = task.grid
    for axis in range(grid.low.size):
        low, high = find_bulk(grid, axis)
        cover(grid, axis, low, high)
    bin_cloud(grid, grid.points.values[:0])
    transform_masses(task)


@inlined
def transform_masses(task: Binning) -> None:
    grid = task.grid
    side = task.grid.side
    for i in range(2):
        fill(task.spectrum[i], 0.0)
    for line in range(grid.nodes // side):
        start = line * task.padded_side
        copy(task.spectrum[0, start : start + side], grid.blocks[0, 0, line * side :])
    transform(task.spectrum, task.twiddles)


@kernel
def _tabulate(task: ConvolutionPass) -> None:
    """k at every lag between nodes. Padded lines, laid end to end, convolve as one signal."""
    grid = task.binning.grid
    lags = task.lags
    signals = task.signals
    lines = grid.nodes // grid.side
    wrap = signals.shape[2] - 1
    for i in range(len(signals)):
        fill(signals[i, 0], 0.0)
        fill(signals[i, 1], 0.0)
    for line in range(1 - lines, lines):
        for first in range(1 - grid.side, grid.side, TILE):
            count = min(TILE, grid.side - first)
            fill(lags.local[-1, :count], line * grid.spacing[-1])
            for lane in range(count):
                lags.local[0, lane] = (first + lane) * grid.spacing[0]
            evaluate_lags(lags, count)
            start = first + line * task.binning.padded_side
            for i in range(len(signals)):
                for lane in range(count):
                    signals[i, 0, (start + lane) & wrap] = lags.results[i, lane]


@kernel
def sum_outliers(task: ConvolutionPass, grid: BinGrid, everyone: bool) -> int:
    """Every pair with an outlier in it. The nodes stand for the bulk, and come first."""
    tree = task.tree
    tree.used = 0
    for node in range(grid.nodes):
        tree.names[add_point(tree, 0.0 if everyone else grid.blocks[0, 0, node])] = node
        for axis in range(grid.low.size):
            steps = node // grid.side if axis else node % grid.side
            tree.places[axis, node] = grid.low[axis] + steps * grid.spacing[axis]
    count = grid.weights.values.size if everyone else grid.n_outliers
    for k in range(count):
        particle = k if everyone else grid.outliers[k]
        point = add_point(tree, grid.weights.values[particle])
        tree.names[point] = particle
        for axis in range(grid.low.size):
            tree.places[axis, point] = grid.points.values[axis, particle]
    sum_across(tree, grid.nodes)
    for point in range(grid.nodes):
        for i in range(len(task.fields)):
            task.fields[i, tree.names[point]] += tree.sums[point, i]
    return count


@kernel
def _read_tiles(part: int, parts: int, task: ConvolutionPass) -> None:
    particles = task.particles
    worker = task.particles.workers[part]
    grid = task.binning.grid
    for tile in range(*chunk_range(part, parts, len(particles.x))):
        select_tile(worker, particles, tile)
        locate(grid, worker)
        for i in range(len(task.fields)):
            interpolate(grid, worker, task.fields[i], worker.local[task.row + i])


@inlined
def read_fields(task: ConvolutionPass) -> None:
    parallel_for(_read_tiles, task.particles.threads, (task,))


@inlined
def convolve_bulk(task: ConvolutionPass) -> bool:
    """Fill the fields, and say whether the grid is so coarse that everyone is an outlier."""
    binning = task.binning
    grid = task.binning.grid
    share_scope(task.lags, task.particles)
    _tabulate(task)
    for i in range(len(task.fields)):
        convolve(task.signals[i], binning.spectrum, binning.twiddles)
        for line in range(grid.nodes // grid.side):
            field = task.fields[i, line * grid.side : (line + 1) * grid.side]
            copy(field, task.signals[i, 0, line * binning.padded_side :])
    return task.may_refuse and bends_within(task.lags, grid.spacing, grid.side)


@kernel
def run_binned(task: ConvolutionPass) -> None:
    particles = task.particles
    grid = task.binning.grid
    tree = task.tree
    everyone = convolve_bulk(task)
    outliers = sum_outliers(task, grid, everyone) if everyone or grid.n_outliers else 0
    read_fields(task)
    for point in range(grid.nodes, grid.nodes + outliers):
        tile, lane = divmod(tree.names[point], particles.x.shape[2])
        for i in range(len(task.fields)):
            particles.local[tile, task.row + i, lane] = tree.sums[point, i]


@kernel(sums=True)
def _dot(weights: Floats, values: Floats) -> float:
    total = 0.0
    for i in range(weights.size):
        total += weights[i] * values[i]
    return total


@kernel
def _probe(task: ConvolutionPass, others: Particles) -> None:
    """The exact sum, in O(N) for each of the others."""
    worker = task.particles.workers[0]
    lags = task.lags
    points = task.points.values
    share_scope(lags, task.particles)
    for tile in range(len(others.x)):
        select_tile(worker, others, tile)
        rows = evaluate(task.points, worker)
        sums = worker.local[task.row :]
        for lane in range(worker.lanes):
            for first in range(0, points.shape[1], TILE):
                weights = task.weights.values[first : first + TILE]
                for axis in range(len(rows)):
                    here = rows[axis, lane]
                    there = points[axis, first:]
                    row = lags.local[axis]
                    for j in range(weights.size):
                        row[j] = here - there[j] if weights[j] else 0.0
                evaluate_lags(lags, weights.size)
                for i in range(len(lags.results)):
                    before = sums[i, lane] if first else 0.0
                    sums[i, lane] = before + _dot(weights, lags.results[i])


@kernel
def _run_exact(task: ConvolutionPass) -> None:
    task.probe(task, task.particles)


def _default_bins(n: int, axes: int) -> int:
    if axes == 1:
        return 1024 if n < 50_000 else 4096
    return 128 if n < 500_000 else 256


class Convolution(Term):
    """Σ w k(r) over all particles, this one included, where r = x - other, in 1-D or 2-D.

    ``k`` may return a tuple, and ``of`` picks the one or two numbers that stand for x. The bulk of
    the cloud is binned on ``bins`` nodes an axis, which follow it from step to step. With a spacing
    of h, the error is at most h² max|k''| / 4 for each axis. Outliers do not stretch the grid.
    If the default grid is too coarse for k, a slower sum by a tree takes its place.
    """

    per_particle = True

    def __init__(
        self, k: Callable[..., Any], bins: int | None = None, of: Callable[..., Any] | None = None
    ) -> None:
        if bins is not None and not (isinstance(bins, numbers.Integral) and bins >= 2):
            raise ModelError(f"bins must be a whole number, at least 2, not {bins!r}")
        self.k = self._required("k", k, ("r", "t", "m", "p"))
        self.bins = bins
        self.of = self._function(of)

    def build(self, planner: TermPlanner) -> Slot:
        points, shape = flat_columns(planner, self.of)
        if len(shape) > 1 or math.prod(shape) > 2:
            raise ModelError(
                f"{planner.label} works in one or two dimensions, but has shape {shape}: choose "
                "them, as in of=lambda x: (x[0], x[1]), or use fc.Interaction"
            )
        lags, result = new_lags(planner, self.k, shape)
        slot = planner.reserve_local(result)
        n = planner.particles.whole
        fields: dict[str, Any] = {"points": points, "weights": flat_weights(planner), "lags": lags}
        fields["row"] = slot.offset
        if n <= MOST_EXACT:
            planner.schedule(ConvolutionPass, _run_exact, probe=_probe, **fields)
            return slot
        bins = int(self.bins or _default_bins(n, len(points.values)))
        binning = planner.once((BinGrid, points, bins), lambda: new_binning(planner, points, bins))
        planner.schedule(
            ConvolutionPass,
            run_binned,
            probe=_probe,
            binning=binning,
            may_refuse=self.bins is None,
            tree=new_tree(planner, lags, planner.particles.n + binning.grid.nodes),
            signals=planner.zeros(slot.size, *binning.spectrum.shape),
            fields=planner.zeros(slot.size, binning.grid.blocks.shape[2]),
            **fields,
        )
        return slot
