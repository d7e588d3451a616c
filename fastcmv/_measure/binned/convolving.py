"""A convolution on a grid: by FFT for the bulk of the cloud, by a tree for outliers."""

from collections.abc import Callable

from fastcmv._kernels.rows import copy, fill
from fastcmv._measure.binned.fourier import convolve, fill_twiddles, transform
from fastcmv._measure.binned.grid import (
    Grid,
    bin_cloud,
    cover,
    find_bulk,
    interpolate,
    locate,
    new_grid,
)
from fastcmv._measure.binned.lags import TILE, Lags, bends_within, evaluate_lags
from fastcmv._measure.binned.tree import Tree, add_point, sum_across
from fastcmv._measure.columns import Columns, Weights, attach
from fastcmv._measure.particles import Particles, select_tile
from fastcmv._measure.planner import TermPlanner
from fastcmv._measure.term import Pass
from fastcmv._numba.arrays import Floats2, Floats3
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.threads import chunk_range, parallel_for


class Binning(Pass):
    """What the kernels on one grid share. Padding keeps the convolution from wrapping round."""

    grid: Grid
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
    grid, side = task.grid, task.grid.side
    for i in range(2):
        fill(task.spectrum[i], 0.0)
    for line in range(grid.nodes // side):
        start = line * task.padded_side
        copy(task.spectrum[0, start : start + side], grid.blocks[0, 0, line * side :])
    transform(task.spectrum, task.twiddles)


@kernel
def _tabulate(task: ConvolutionPass) -> None:
    """k at every lag between nodes. Padded lines, laid end to end, convolve as one signal."""
    grid, lags, signals = task.binning.grid, task.lags, task.signals
    lines, wrap = grid.nodes // grid.side, signals.shape[2] - 1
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
def sum_outliers(task: ConvolutionPass, grid: Grid, everyone: bool) -> int:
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
    particles, worker, grid = task.particles, task.particles.workers[part], task.binning.grid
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
    binning, grid = task.binning, task.binning.grid
    attach(task.lags, task.particles)
    _tabulate(task)
    for i in range(len(task.fields)):
        convolve(task.signals[i], binning.spectrum, binning.twiddles)
        for line in range(grid.nodes // grid.side):
            field = task.fields[i, line * grid.side : (line + 1) * grid.side]
            copy(field, task.signals[i, 0, line * binning.padded_side :])
    return task.may_refuse and bends_within(task.lags, grid.spacing, grid.side)


@kernel
def run_binned(task: ConvolutionPass) -> None:
    particles, grid, tree = task.particles, task.binning.grid, task.tree
    everyone = convolve_bulk(task)
    outliers = sum_outliers(task, grid, everyone) if everyone or grid.n_outliers else 0
    read_fields(task)
    for point in range(grid.nodes, grid.nodes + outliers):
        tile, lane = divmod(tree.names[point], particles.x.shape[2])
        for i in range(len(task.fields)):
            particles.local[tile, task.row + i, lane] = tree.sums[point, i]
