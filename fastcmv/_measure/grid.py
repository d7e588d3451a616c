"""A regular grid in one or two dimensions: linear binning onto it, and interpolation from it.

Linear binning shares a particle's weight among the corners of its cell (Wand, 1994). The grid
covers the *bulk* of the cloud, and the particles beyond it are listed as *outliers*. Blocks of
particles are binned apart and added in order, and the number of blocks depends only on N and the
grid, so the bits do not depend on the threads.
"""

import math

import numpy as np

from fastcmv._kernels.maths import where
from fastcmv._kernels.order.sorting import insertion_sort
from fastcmv._kernels.order.workspace import MAX_BLOCKS, Positions
from fastcmv._kernels.rows import add_scaled, copy, fill
from fastcmv._measure.columns import Columns, Weights, flat_weights
from fastcmv._measure.particles import Particles, Worker, select_tile
from fastcmv._measure.planner import TermPlanner
from fastcmv._measure.term import unfused_kernel
from fastcmv._numba.arrays import Floats, Floats1, Floats2, Integers1
from fastcmv._numba.jit import inlined, kernel, viewing
from fastcmv._numba.structs import Struct
from fastcmv._numba.threads import chunk_range, parallel_for

MOST_EXACT = 256  # for so few particles, the sum over all pairs is faster than a grid
LEAST_WIDTH = 1e-290  # of a grid; the inverse of a smaller one's spacing would overflow

# Rows of a worker's scratch.
CELL = 0  # the number of the lowest node of each lane's cell
FRACTION = 1  # how far across its cell each lane lies: a row for each of two axes
SPARE = 3

_SAMPLE = 256  # particles that place the grid: more see further into the tails, but sort slower
_FEWEST = 32  # distinct values that can set a scale; with fewer, the bulk is one point
_GOLDEN = (math.sqrt(5) - 1) / 2  # strides by it fall in step with no period of the data
_DENSEST = 0.3  # of the sample: the shortest interval that holds this share sets the scale
_REACH = 20.0  # of the grid, in lengths of that interval: more means wider cells, fewer outliers
_MARGIN = 0.04  # times log N and the sample's range: a normal cloud then seldom has an outlier
_PARTICLES_PER_NODE = 8  # in a block, at least, so that adding the blocks costs less than binning


class Outliers(Struct):
    """The particles beyond a grid. Under MPI they are those of all the ranks."""

    places: Floats2  # (axes, particles)
    weights: Floats1
    listed: Integers1  # the columns of those two that are outliers
    first_own: int  # where in `listed` this process's begin


class BinGrid(Struct):
    """Node (i, j) is number i + j sides[0]. Outliers fall into a cell past the last node.

    A *channel* is one quantity that is binned: the weights, or the weights times some factor.
    """

    particles: Particles
    points: Columns
    weights: Weights
    least_weight: float  # is added to every weight, if each node that is read must have some mass
    sides: Integers1  # the number of nodes, by axis
    low: Floats1
    high: Floats1
    spacing: Floats1  # 0 if the bulk is one point
    nodes: int
    channels: int
    blocks: int
    row_size: int  # the nodes, and the corners of the outliers' cell
    masses: Floats1  # a row for each block and channel; the first block ends up with the sum of all
    found: Integers1  # the number of outliers, by block
    own_outliers: Integers1
    n_own_outliers: int
    outliers: Outliers
    sample: Floats2  # (axes, particles)
    sorted_sample: Floats2  # each axis by itself
    distinct: Floats1  # working memory
    sample_order: Positions  # working memory


def longest_row(nodes: int) -> int:
    """The largest ``row_size`` of a grid with so many nodes, whatever its sides."""
    return nodes + nodes // 2 + 16


def new_grid(planner: TermPlanner, points: Columns, most_nodes: int, channels: int) -> BinGrid:
    """Before it is used, its axes must be set with `cover`."""
    axes = len(points.values)
    n = planner.particles.n
    nodes_of_all_blocks = min(max(n // _PARTICLES_PER_NODE, most_nodes), MAX_BLOCKS * most_nodes)
    planner.need_scratch(SPARE + 1)
    return BinGrid(
        particles=planner.particles,
        points=points,
        weights=flat_weights(planner),
        sides=np.full(axes, 2),
        low=np.zeros(axes),
        high=np.zeros(axes),
        spacing=np.zeros(axes),
        channels=channels,
        masses=planner.lazy_zeros(channels * longest_row(nodes_of_all_blocks + 16 * MAX_BLOCKS)),
        found=np.zeros(MAX_BLOCKS, np.int64),
        own_outliers=planner.zeros(n, dtype=np.int64),
        outliers=Outliers(),
        sample=np.zeros((axes, _SAMPLE)),
        sorted_sample=np.zeros((axes, _SAMPLE)),
        distinct=np.zeros(_SAMPLE),
        sample_order=np.zeros(_SAMPLE, np.uint32),
    )


@viewing
def masses_of(grid: BinGrid, row: int) -> Floats:
    """After `bin_cloud`, row c holds the masses of channel c."""
    return grid.masses[row * grid.row_size : (row + 1) * grid.row_size]


@unfused_kernel(forceinline=True)
def sampled(k: int, n: int) -> int:
    """Which of ``n`` particles is number ``k`` of a sample."""
    return int(k * _GOLDEN % 1 * n)


@unfused_kernel
def draw_sample(points: Floats, sample: Floats) -> None:
    """Copy some columns into ``sample``: the same each time, so no random numbers are spent."""
    for k in range(sample.shape[1]):
        particle = sampled(k, points.shape[1])
        for axis in range(len(points)):
            sample[axis, k] = points[axis, particle]


@unfused_kernel
def full_range(grid: BinGrid, axis: int) -> tuple[float, float]:
    """The range of the sorted sample, with a margin for the particles that are not in it."""
    values = grid.sorted_sample[axis]
    margin = _MARGIN * math.log(grid.particles.whole) * (values[-1] - values[0])
    return values[0] - margin, values[-1] + margin


@unfused_kernel
def find_bulk(grid: BinGrid, axis: int) -> tuple[float, float]:
    """Write one axis of ``sorted_sample``, and give an interval around its densest part.

    Only distinct values count, or an atom would shrink the interval to nothing.
    """
    values = grid.sorted_sample[axis]
    copy(values, grid.sample[axis])
    insertion_sort(values, grid.sample_order)
    distinct = grid.distinct
    count = 0
    for k in range(values.size):
        if k == 0 or values[k] > values[k - 1]:
            distinct[count] = values[k]
            count += 1
    centre = values[values.size // 2]
    if count < _FEWEST:
        return centre, centre
    span = math.ceil(_DENSEST * (count - 1))
    length = math.inf
    for k in range(count - span):
        if distinct[k + span] - distinct[k] < length:
            centre = distinct[k + span // 2]
            length = distinct[k + span] - distinct[k]
    low, high = full_range(grid, axis)
    low = max(low, centre - _REACH * length)
    high = min(high, centre + _REACH * length)
    return (low, high) if LEAST_WIDTH < high - low < math.inf else (centre, centre)


@unfused_kernel
def cover(grid: BinGrid, axis: int, low: float, high: float, side: int) -> None:
    """Put ``side`` nodes on an axis. If ``low`` exceeds ``high``, every particle is an outlier."""
    grid.low[axis] = low
    grid.high[axis] = high
    grid.sides[axis] = side
    grid.spacing[axis] = max(high - low, 0.0) / (side - 1)
    planar = grid.sides.size == 2
    grid.nodes = grid.sides[0] * (grid.sides[1] if planar else 1)
    used = grid.nodes + (grid.sides[0] if planar else 0) + 2
    grid.row_size = (used + 7) // 8 * 8  # whole cache lines, so that no two threads share one
    blocks = grid.particles.n // (_PARTICLES_PER_NODE * grid.nodes)
    grid.blocks = min(max(blocks, 1), MAX_BLOCKS, len(grid.particles.x))


@unfused_kernel(interleave=2)
def locate(grid: BinGrid, worker: Worker) -> None:
    """Write the rows CELL and FRACTION of the worker's scratch, for its tile."""
    cells = worker.scratch[CELL, : worker.lanes]
    beyond = float(grid.nodes)
    fill(cells, 0.0)
    for axis in range(grid.low.size):
        values = grid.points.values[axis, worker.first :]
        fractions = worker.scratch[FRACTION + axis]
        low = grid.low[axis]
        high = grid.high[axis]
        last = grid.sides[axis] - 2.0
        stride = float(grid.sides[0] if axis else 1)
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
    """Unsigned, which spares each index the test for a negative one."""
    return np.uint64(np.int64(cell))  # type: ignore[return-value]


@kernel
def _scatter(grid: BinGrid, worker: Worker, amounts: Floats, masses: Floats) -> None:
    """Add each lane's amount to the ``masses`` at the corners of the cell that `locate` found."""
    cells = worker.scratch[CELL, : worker.lanes]
    across = worker.scratch[FRACTION]
    least = grid.least_weight
    right = masses[1:]
    if grid.low.size == 1:
        for lane in range(cells.size):
            at = _node(cells[lane])
            amount = amounts[lane] + least
            part = amount * across[lane]
            masses[at] += amount - part
            right[at] += part
        return
    up = worker.scratch[FRACTION + 1]
    above = masses[grid.sides[0] :]
    diagonal = right[grid.sides[0] :]
    for lane in range(cells.size):
        at = _node(cells[lane])
        amount = amounts[lane] + least
        upper = amount * up[lane]
        lower = amount - upper
        masses[at] += lower * (1 - across[lane])
        right[at] += lower * across[lane]
        above[at] += upper * (1 - across[lane])
        diagonal[at] += upper * across[lane]


@kernel
def interpolate(grid: BinGrid, worker: Worker, field: Floats, out: Floats) -> None:
    """Write the ``field`` at the lanes that `locate` has placed. It needs ``row_size`` entries."""
    cells = worker.scratch[CELL, : worker.lanes]
    across = worker.scratch[FRACTION]
    right = field[1:]
    if grid.low.size == 1:
        for lane in range(cells.size):
            at = _node(cells[lane])
            out[lane] = field[at] + across[lane] * (right[at] - field[at])
        return
    up = worker.scratch[FRACTION + 1]
    above = field[grid.sides[0] :]
    diagonal = right[grid.sides[0] :]
    for lane in range(cells.size):
        at = _node(cells[lane])
        lower = field[at] + across[lane] * (right[at] - field[at])
        upper = above[at] + across[lane] * (diagonal[at] - above[at])
        out[lane] = lower + up[lane] * (upper - lower)


@unfused_kernel
def _list_outliers(grid: BinGrid, worker: Worker, listed: Integers1) -> int:
    """Write the tile's outliers into ``listed``, and count them."""
    cells = worker.scratch[CELL, : worker.lanes]
    beyond = float(grid.nodes)
    some = False
    for lane in range(cells.size):  # a vector loop, which is all that most tiles need
        some |= cells[lane] == beyond
    count = 0
    if some:
        for lane in range(cells.size):
            if cells[lane] == beyond:
                listed[count] = worker.first + lane
                count += 1
    return count


@unfused_kernel
def _bin_blocks(part: int, parts: int, grid: BinGrid, factors: Floats2) -> None:
    """Write the masses of this part's blocks. Each lists outliers from its first particle on."""
    particles = grid.particles
    worker = particles.workers[part]
    for block in range(*chunk_range(part, parts, grid.blocks)):
        start, stop = chunk_range(block, grid.blocks, len(particles.x))
        listed = grid.own_outliers[start * particles.x.shape[2] :]
        first_row = block * grid.channels
        found = 0
        for channel in range(grid.channels):
            fill(masses_of(grid, first_row + channel), 0.0)
        for tile in range(start, stop):
            select_tile(worker, particles, tile)
            locate(grid, worker)
            found += _list_outliers(grid, worker, listed[found:])
            first = 0 if grid.weights.equal else worker.first  # equal ones then stay in the cache
            weights = grid.weights.values[first:]
            _scatter(grid, worker, weights, masses_of(grid, first_row))
            for channel in range(1, grid.channels):
                values = factors[channel - 1, worker.first :]
                amounts = worker.scratch[SPARE]
                for lane in range(worker.lanes):
                    amounts[lane] = weights[lane] * values[lane]
                _scatter(grid, worker, amounts, masses_of(grid, first_row + channel))
        grid.found[block] = found


@unfused_kernel
def bin_cloud(grid: BinGrid, factors: Floats2) -> None:
    """Write the masses and the outliers.

    Channel 0 gets the weights, and each later one the weights times a row of ``factors``.
    """
    tiles, _, tile_size = grid.particles.x.shape
    parallel_for(_bin_blocks, grid.particles.threads, (grid, factors))
    count = grid.found[0]
    for block in range(1, grid.blocks):
        for channel in range(grid.channels):
            masses = masses_of(grid, block * grid.channels + channel)
            add_scaled(masses_of(grid, channel), 1.0, masses)
        first = chunk_range(block, grid.blocks, tiles)[0] * tile_size
        for i in range(grid.found[block]):
            grid.own_outliers[count + i] = grid.own_outliers[first + i]
        count += grid.found[block]
    grid.n_own_outliers = count
    grid.outliers.places = grid.points.values
    grid.outliers.weights = grid.weights.values
    grid.outliers.listed = grid.own_outliers[:count]
