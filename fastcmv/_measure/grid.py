"""A regular grid in one or two dimensions: linear binning onto it, and interpolation from it.

Particles beyond the grid are listed as outliers. Blocks of particles are binned apart and added in
order, and their number depends only on N, so the bits do not depend on the threads.
"""

import math

import numpy as np

from fastcmv._kernels.maths import where
from fastcmv._kernels.order.sorting import insertion_sort
from fastcmv._kernels.order.workspace import MAX_BLOCKS, Positions
from fastcmv._kernels.rows import add_scaled, fill
from fastcmv._measure.columns import Columns, Weights, flat_weights
from fastcmv._measure.particles import Particles, Worker, select_tile
from fastcmv._measure.planner import TermPlanner
from fastcmv._numba.arrays import Floats, Floats1, Floats2, Floats3, Integers1
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Struct
from fastcmv._numba.threads import chunk_range, parallel_for

MOST_EXACT = 256  # for so few particles, the sum over all pairs is faster than a grid
CELL = 0
FRACTION = 1
SPARE = 3

_SAMPLE = 256
_FEWEST = 32  # distinct values that can set a scale; with fewer, the bulk is one point
_GOLDEN = (math.sqrt(5) - 1) / 2  # strides by it fall in step with no period of the data
_DENSEST = 0.3  # of the sample: the shortest interval that holds this share sets the scale
_REACH = 20.0  # of the grid, in lengths of that interval
_MARGIN = 0.04  # times log N and the sample's range: a normal cloud then seldom has an outlier
_NARROWEST = 1e-290


class BinGrid(Struct):
    """Node (i, j) is number i + side j. Outliers fall into a cell past the last node."""

    particles: Particles
    points: Columns
    weights: Weights
    side: int
    nodes: int
    low: Floats1  # by axis
    high: Floats1
    spacing: Floats1  # 0 if the bulk is one point
    blocks: Floats3  # (blocks, channels, nodes); the first ends up with the sum of all
    found: Integers1  # the number of outliers, by block
    outliers: Integers1
    n_outliers: int
    sample: Floats1
    sample_order: Positions


def new_grid(planner: TermPlanner, points: Columns, side: int, channels: int) -> BinGrid:
    axes = len(points.values)
    n = planner.particles.n
    nodes = side**axes
    blocks = min(max(n // (8 * nodes), 1), MAX_BLOCKS, planner.particles.tiles)
    planner.need_scratch(SPARE + 1)
    return BinGrid(
        particles=planner.particles,
        points=points,
        weights=flat_weights(planner),
        side=side,
        nodes=nodes,
        **{name: np.zeros(axes) for name in ("low", "high", "spacing")},
        blocks=planner.zeros(blocks, channels, nodes + (side + 2 if axes == 2 else 2)),
        found=np.zeros(blocks, np.int64),
        outliers=planner.zeros(n, dtype=np.int64),
        sample=np.zeros(_SAMPLE),
        sample_order=np.zeros(_SAMPLE, np.uint32),
    )


@inlined
def sampled(k: int, n: int) -> int:
    """The particle that is number k of the sample."""
    return int(k * _GOLDEN % 1 * n)


@inlined
def find_bulk(grid: BinGrid, axis: int) -> tuple[float, float]:
    values = grid.points.values[axis]
    for k in range(grid.sample.size):
        grid.sample[k] = values[sampled(k, values.size)]
    return bulk_of_sample(grid)


@kernel
def bulk_of_sample(grid: BinGrid) -> tuple[float, float]:
    """An interval around the densest part of the cloud, from the distinct values of the sample."""
    sample = grid.sample
    insertion_sort(sample, grid.sample_order)
    count = 1
    median = sample[sample.size // 2]
    for k in range(1, sample.size):
        if sample[k] > sample[count - 1]:
            sample[count] = sample[k]
            count += 1
    if count < _FEWEST:
        return median, median
    span = math.ceil(_DENSEST * (count - 1))
    centre = sample[0]
    length = math.inf
    for k in range(count - span):
        if sample[k + span] - sample[k] < length:
            centre = sample[k + span // 2]
            length = sample[k + span] - sample[k]
    margin = _MARGIN * math.log(grid.particles.whole) * (sample[count - 1] - sample[0])
    low = max(centre - _REACH * length, sample[0] - margin)
    high = min(centre + _REACH * length, sample[count - 1] + margin)
    return (low, high) if _NARROWEST < high - low < math.inf else (centre, centre)


@inlined
def cover(grid: BinGrid, axis: int, low: float, high: float) -> None:
    grid.low[axis] = low
    grid.high[axis] = high
    grid.spacing[axis] = (high - low) / (grid.side - 1)


@kernel(interleave=2)
def locate(grid: BinGrid, worker: Worker) -> None:
    """Put each lane's cell, and how far across it the particle lies, into scratch."""
    cells = worker.scratch[CELL, : worker.lanes]
    beyond = float(grid.nodes)
    last = grid.side - 2.0
    fill(cells, 0.0)
    for axis in range(grid.low.size):
        values = grid.points.values[axis, worker.first :]
        fractions = worker.scratch[FRACTION + axis]
        low = grid.low[axis]
        high = grid.high[axis]
        stride = float(grid.side if axis else 1)
        density = 1 / grid.spacing[axis] if grid.spacing[axis] else 0.0
        for lane in range(cells.size):
            inside = (low <= values[lane]) & (values[lane] <= high)
            place = where(inside, (values[lane] - low) * density, 0.0)
            cell = where(place < last, np.floor(place), last)
            fractions[lane] = where(place - cell < 1, place - cell, 1.0)
            number = cells[lane] + stride * cell
            cells[lane] = where(inside & (number < beyond), number, beyond)


@inlined
def _node(cell: float) -> int:
    return np.uint64(np.int64(cell))  # type: ignore[return-value]


@kernel
def _scatter(grid: BinGrid, worker: Worker, amounts: Floats, masses: Floats) -> None:
    cells = worker.scratch[CELL, : worker.lanes]
    across = worker.scratch[FRACTION]
    up = worker.scratch[FRACTION + 1]
    right = masses[1:]
    if grid.low.size == 1:
        for lane in range(cells.size):
            at = _node(cells[lane])
            part = amounts[lane] * across[lane]
            masses[at] += amounts[lane] - part
            right[at] += part
        return
    above = masses[grid.side :]
    diagonal = right[grid.side :]
    for lane in range(cells.size):
        at = _node(cells[lane])
        upper = amounts[lane] * up[lane]
        lower = amounts[lane] - upper
        masses[at] += lower * (1 - across[lane])
        right[at] += lower * across[lane]
        above[at] += upper * (1 - across[lane])
        diagonal[at] += upper * across[lane]


@kernel
def interpolate(grid: BinGrid, worker: Worker, field: Floats, out: Floats) -> None:
    """The field at the lanes that `locate` has placed. It is as long as a row of ``blocks``."""
    cells = worker.scratch[CELL, : worker.lanes]
    across = worker.scratch[FRACTION]
    up = worker.scratch[FRACTION + 1]
    right = field[1:]
    if grid.low.size == 1:
        for lane in range(cells.size):
            at = _node(cells[lane])
            out[lane] = field[at] + across[lane] * (right[at] - field[at])
        return
    above = field[grid.side :]
    diagonal = right[grid.side :]
    for lane in range(cells.size):
        at = _node(cells[lane])
        lower = field[at] + across[lane] * (right[at] - field[at])
        upper = above[at] + across[lane] * (diagonal[at] - above[at])
        out[lane] = lower + up[lane] * (upper - lower)


@kernel
def _list_outliers(grid: BinGrid, worker: Worker, listed: Integers1) -> int:
    cells = worker.scratch[CELL, : worker.lanes]
    beyond = float(grid.nodes)
    count = 0
    some = False
    for lane in range(cells.size):
        some |= cells[lane] == beyond
    for lane in range(cells.size * some):
        if cells[lane] == beyond:
            listed[count] = worker.first + lane
            count += 1
    return count


@inlined
def _tiles_of(grid: BinGrid, block: int) -> tuple[int, int]:
    return chunk_range(block, len(grid.blocks), len(grid.particles.x))


@kernel
def _bin_blocks(part: int, parts: int, grid: BinGrid, factors: Floats2) -> None:
    particles = grid.particles
    worker = grid.particles.workers[part]
    for block in range(*chunk_range(part, parts, len(grid.blocks))):
        masses = grid.blocks[block]
        start, stop = _tiles_of(grid, block)
        found = 0
        listed = grid.outliers[start * particles.x.shape[2] :]
        for channel in range(len(masses)):
            fill(masses[channel], 0.0)
        for tile in range(start, stop):
            select_tile(worker, particles, tile)
            locate(grid, worker)
            found += _list_outliers(grid, worker, listed[found:])
            first = 0 if grid.weights.equal else worker.first  # equal ones then stay in the cache
            weights = grid.weights.values[first:]
            amounts = worker.scratch[SPARE]
            _scatter(grid, worker, weights, masses[0])
            for channel in range(1, len(masses)):
                values = factors[channel - 1, worker.first :]
                for lane in range(worker.lanes):
                    amounts[lane] = weights[lane] * values[lane]
                _scatter(grid, worker, amounts, masses[channel])
        grid.found[block] = found


@kernel
def bin_cloud(grid: BinGrid, factors: Floats2) -> None:
    """Channel 0 gets the weights, and each later one the weights times a row of ``factors``."""
    parallel_for(_bin_blocks, grid.particles.threads, (grid, factors))
    count = grid.found[0]
    for block in range(1, len(grid.blocks)):
        for channel in range(grid.blocks.shape[1]):
            add_scaled(grid.blocks[0, channel], 1.0, grid.blocks[block, channel])
        first = _tiles_of(grid, block)[0] * grid.particles.x.shape[2]
        for i in range(grid.found[block]):
            grid.outliers[count + i] = grid.outliers[first + i]
        count += grid.found[block]
    grid.n_outliers = count
