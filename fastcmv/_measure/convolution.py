"""The term that sums a kernel of x - other, and its choice of a method at each step.

Few particles are summed exactly (`pairs`). Otherwise the bulk of the cloud is convolved on a grid
(`mesh`), and every pair with an outlier in it goes through a tree (`tree`). The grid's error is
estimated, and the grid is moved, refined or given up until that is small. Every step starts afresh,
so the result depends on the cloud alone.
"""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastcmv._compiler.frame import Slot
from fastcmv._errors import ModelError
from fastcmv._kernels.rows import copy, fill
from fastcmv._measure.columns import Columns, Weights, evaluate, flat_columns, flat_weights
from fastcmv._measure.fixed_points import Points, TermOfEachParticle
from fastcmv._measure.grid import (
    LEAST_WIDTH,
    MOST_EXACT,
    BinGrid,
    bin_cloud,
    cover,
    draw_sample,
    find_bulk,
    full_range,
    interpolate,
    locate,
)
from fastcmv._measure.mesh import (
    Binning,
    Mesh,
    binning_fields,
    new_mesh,
    padded,
    transform_masses,
)
from fastcmv._measure.pairs import Lags, add_pairs, new_lags
from fastcmv._measure.particles import Particles, select_tile
from fastcmv._measure.planner import TermPlanner
from fastcmv._measure.term import TERM_ARGUMENTS, Pass, unfused_kernel
from fastcmv._measure.tree import Tree, new_tree
from fastcmv._numba.arrays import Floats1
from fastcmv._numba.structs import Struct
from fastcmv._numba.threads import chunk_range, parallel_for

# Estimated rms errors, relative to the term. The promise is 1%, and the estimate errs high.
_TOLERANCE = 5e-3
_AIM = 1.5e-3  # of a new grid, on each axis: low enough that it seldom fails in its turn

_MOST_GRIDS = 6  # tried in one step, before the tree takes every particle
_MOST_REFINEMENT = 32.0  # at once: the error of a grid that misses k says little of what k needs
_MOST_COARSENING = 1024.0
_LEAST_SIDE = 8  # fewer nodes would try k at too few lags
_MOST_SIZE = 2**22  # of a signal, at 16 bytes an entry: 1024 x 1024 nodes, or 2 million in 1-D
_SIZE_PER_PARTICLE = 16  # entries of a signal; with many more, the tree is usually the faster

# Rough costs, in evaluations of k. They choose between methods, and never affect the tolerance.
_ENTRY_COST = 40.0  # of an entry of a signal
_TREE_COSTS = (300.0, 3000.0)  # of a point in the tree, in 1-D and 2-D, unless k is rough far out


class Factors(Struct):
    """For ``weight=``: each of its numbers in turn scales the weights, on one and the same grid."""

    columns: Columns
    weights: Weights
    scaled: Weights  # what the convolution takes for the weights


class ConvolutionPass(Pass):
    probe: Callable[["ConvolutionPass", Particles], None]
    points: Columns
    weights: Weights
    lags: list[Lags]  # by thread
    row: int  # the first of `particles.local`
    n_factors: int  # the numbers that ``weight`` gives, if there is one
    factors: Factors
    # The rest is set only if the cloud is binned.
    mesh: Mesh
    tree: Tree
    adapts: bool  # False if the user chose the grid
    wanted: Floats1  # by axis, the spacing that k seems to need


@unfused_kernel
def share_scopes(task: ConvolutionPass) -> None:
    """Let each thread's frame read the run's scope, and report a failure as its worker does."""
    for part in range(len(task.lags)):
        task.lags[part].scope = task.particles.scope
        task.lags[part].failure = task.particles.workers[part].failure


@unfused_kernel
def _scale_part(part: int, parts: int, factors: Factors, factor: int) -> None:
    start, stop = chunk_range(part, parts, factors.scaled.values.size)
    scaled = factors.scaled.values[start:stop]
    copy(scaled, factors.weights.values[start:])
    if factor >= 0:
        values = factors.columns.values[factor, start:]
        for i in range(scaled.size):
            scaled[i] *= values[i]


@unfused_kernel
def scale_weights(factors: Factors, factor: int) -> None:
    """Write ``factors.scaled``. A ``factor`` of -1 leaves the weights as they are."""
    parallel_for(_scale_part, factors.weights.particles.threads, (factors, factor))


@unfused_kernel
def _unscale_weights(factors: Factors) -> None:
    """The grid is chosen for the plain weights, whose error can be estimated."""
    scale_weights(factors, np.int64(-1))


@unfused_kernel
def _probe(task: ConvolutionPass, others: Particles) -> None:
    """Write the exact sum into the others' ``local``, in O(N) for each."""
    worker = task.particles.workers[0]
    lags = task.lags[0]
    everyone = (np.int64(0), task.particles.n)
    share_scopes(task)
    for factor in range(max(task.n_factors, 1)):
        if task.n_factors:
            scale_weights(task.factors, factor)
        for tile in range(len(others.x)):
            select_tile(worker, others, tile)
            places = evaluate(task.points, worker)
            sums = worker.local[task.row + factor * len(lags.results) :]
            for i in range(len(lags.results)):
                fill(sums[i], 0.0)
            lanes = (np.int64(0), worker.lanes)
            add_pairs(lags, places, lanes, task.points.values, task.weights.values, everyone, sums)


@unfused_kernel
def _run_exact(task: ConvolutionPass) -> None:
    task.probe(task, task.particles)


@unfused_kernel
def cover_bulk(binning: Binning) -> None:
    """Place the first grid of a step, from the sample."""
    grid = binning.grid
    for axis in range(grid.sides.size):
        low, high = find_bulk(grid, axis)
        cover(grid, axis, low, high, binning.first_side)
    binning.is_moved = False


@unfused_kernel
def _bin(binning: Binning) -> None:
    bin_cloud(binning.grid, binning.grid.points.values[:0])
    transform_masses(binning)


@unfused_kernel
def _run_binning(binning: Binning) -> None:
    draw_sample(binning.grid.points.values, binning.grid.sample)
    cover_bulk(binning)
    _bin(binning)


@unfused_kernel
def _best_window(grid: BinGrid, axis: int, width: float) -> tuple[float, float, float]:
    """The fullest interval of at most this width, and the share of the cloud that it holds."""
    values = grid.sorted_sample[axis]
    low, high = full_range(grid, axis)
    if high - low <= width:
        return low, high, 1.0
    first = 0
    most = 0
    centre = values[0]
    span = 0.0
    for last in range(values.size):
        while values[last] - values[first] > width:
            first += 1
        if last + 1 - first > most:
            most = last + 1 - first
            centre = values[first] / 2 + values[last] / 2
            span = values[last] - values[first]
    # About one particle's share of the sample lies beyond that span, and thins out in the margins.
    margins = span * ((high - low) / (values[-1] - values[0]) - 1)
    bare = 1 - (width - span) / margins if width - span < margins else 0.0
    return centre - width / 2, centre + width / 2, (most - bare**4) / values.size


@unfused_kernel
def _cost(task: ConvolutionPass, nodes: int, outliers: float) -> float:
    """Of a step on a grid of so many nodes, in evaluations of k."""
    axes = task.wanted.size
    occupied = min(nodes / 2, task.particles.whole - outliers)
    scattered = outliers * (outliers + 2 * occupied)
    if not task.mesh.is_rough_far:
        scattered = min(scattered, (outliers + occupied / 2) * _TREE_COSTS[axes - 1])
    return _ENTRY_COST * nodes * 2**axes + scattered


@unfused_kernel
def _cheapest_sides(task: ConvolutionPass) -> tuple[int, int, float]:
    """The sides of the cheapest grid with the wanted spacing, and its cost; 0 for no grid."""
    grid = task.mesh.binning.grid
    planar = grid.sides.size == 2
    n = float(task.particles.whole)
    most_nodes = task.mesh.binning.spectrum.shape[1] // (4 if planar else 2)
    best = (0, 0, _cost(task, np.int64(0), n) / 2)  # a grid must save enough to repay its trial
    lines = _LEAST_SIDE if planar else 1
    while lines * _LEAST_SIDE <= most_nodes:
        tall = _best_window(grid, np.int64(1), (lines - 1) * task.wanted[1])[2] if planar else 1.0
        side = _LEAST_SIDE
        while side * lines <= most_nodes:
            wide = _best_window(grid, np.int64(0), (side - 1) * task.wanted[0])[2]
            cost = _cost(task, side * lines, n * (1 - wide * tall))
            if cost < best[2]:
                best = (side, lines, cost)
            if wide == 1:
                break
            side *= 2
        if tall == 1:
            break
        lines *= 2
    return best


@unfused_kernel
def _choose_spacing(task: ConvolutionPass, may_coarsen: bool) -> None:
    """Write ``task.wanted``, from errors that grow as the square of the spacing."""
    grid = task.mesh.binning.grid
    for axis in range(task.wanted.size):
        error = 0.0
        for i in range(len(task.mesh.errors)):
            error = max(error, task.mesh.errors[i, axis])
        factor = max(math.sqrt(_AIM / error), 1 / _MOST_REFINEMENT)
        factor = min(factor, _MOST_COARSENING if may_coarsen else 1.0)
        # In quarters of an octave, so that a rounding error in the masses does not move the grid.
        wanted = grid.spacing[axis] * 2 ** (np.floor(4 * math.log2(factor)) / 4)
        if not grid.spacing[axis]:  # the bulk was one point, which says nothing of k
            low, high = full_range(grid, axis)
            wanted = (high - low) / task.mesh.binning.first_side
        task.wanted[axis] = wanted if LEAST_WIDTH < wanted < 1 / LEAST_WIDTH else LEAST_WIDTH


@unfused_kernel
def _is_accurate(task: ConvolutionPass, attempt: int) -> bool:
    errors = task.mesh.errors
    # A new grid must come close to its aim. In 1-D, where nodes are cheap, that is the stricter.
    tolerance = min(2 * _AIM * task.wanted.size, _TOLERANCE) if attempt else _TOLERANCE
    accurate = True
    for i in range(len(errors)):
        accurate &= errors[i, 0] + (errors[i, 1] if task.wanted.size == 2 else 0.0) <= tolerance
    return accurate


@unfused_kernel
def try_grid(task: ConvolutionPass, attempt: int) -> bool:
    """Write the fields, and say whether they will do. If not, move the grid for a new binning.

    ``attempt`` counts the grids that were tried before in this step.
    """
    grid = task.mesh.binning.grid
    if grid.low[0] > grid.high[0]:  # it was given up
        return True
    task.mesh.convolve_masses(task.mesh, task.adapts)
    copy(task.wanted, grid.spacing)
    if not task.adapts:
        return True
    task.mesh.estimate_errors(task.mesh)
    accurate = _is_accurate(task, attempt)
    present_cost = _cost(task, grid.nodes, float(grid.outliers.listed.size))
    if accurate and (attempt or present_cost < 2 * _cost(task, grid.nodes, 0.0)):
        return True
    _choose_spacing(task, attempt == 0)
    side, lines, cost = _cheapest_sides(task)
    # An accurate grid is left only for one that takes in enough outliers to repay binning again.
    if accurate and (not side or 2 * (cost + 4 * task.particles.whole) > present_cost):
        return True
    for axis in range(grid.sides.size):
        if side and attempt + 1 < _MOST_GRIDS:
            nodes = lines if axis else side
            low, high, _ = _best_window(grid, axis, (nodes - 1) * task.wanted[axis])
            cover(grid, axis, low, high, nodes)
        else:
            cover(grid, axis, math.inf, -math.inf, np.int64(2))
    task.mesh.binning.is_moved = True
    return False


@unfused_kernel
def _sum_outliers(task: ConvolutionPass) -> None:
    """Sum every pair with an outlier in it, and add the nodes' sums to the fields.

    The nodes that have mass stand for the bulk. The outliers' sums stay in the tree.
    """
    tree = task.tree
    grid = task.mesh.binning.grid
    outliers = grid.outliers
    axes = grid.sides.size
    point = 0
    for line in range(grid.nodes // grid.sides[0]):
        for column in range(grid.sides[0]):
            node = line * grid.sides[0] + column
            if grid.masses[node]:
                tree.names[point] = node
                tree.masses[point] = grid.masses[node]
                tree.places[axes - 1, point] = grid.low[-1] + line * grid.spacing[-1]
                tree.places[0, point] = grid.low[0] + column * grid.spacing[0]
                point += 1
    tree.n_fixed = point
    tree.n_points = point + outliers.listed.size
    for k in range(outliers.listed.size):
        tree.names[point + k] = k
        tree.masses[point + k] = outliers.weights[outliers.listed[k]]
        for axis in range(axes):
            tree.places[axis, point + k] = outliers.places[axis, outliers.listed[k]]
    fill(tree.units, 1.0)
    if min(task.wanted[0], task.wanted[-1]) > LEAST_WIDTH:
        tree.units[-1] = task.wanted[-1] / task.wanted[0]
    tree.sum_loose_pairs(tree, task.particles.threads)
    for i in range(len(tree.sums)):
        for point in range(tree.n_fixed):
            task.mesh.fields[i, tree.names[point]] += tree.sums[i, point]


@unfused_kernel
def _read_tiles(part: int, parts: int, task: ConvolutionPass, row: int) -> None:
    """Interpolate the fields at this part's particles, into ``local`` from ``row`` on."""
    particles = task.particles
    worker = particles.workers[part]
    grid = task.mesh.binning.grid
    for tile in range(*chunk_range(part, parts, len(particles.x))):
        select_tile(worker, particles, tile)
        locate(grid, worker)
        for i in range(len(task.mesh.fields)):
            interpolate(grid, worker, task.mesh.fields[i], worker.local[row + i])


@unfused_kernel
def write_values(task: ConvolutionPass, factor: int) -> None:
    """Write every particle's value into ``local``, once `try_grid` has accepted a grid.

    With factors, the weights scaled by this one must have been binned on it.
    """
    row = task.row + factor * len(task.mesh.fields)
    particles = task.particles
    grid = task.mesh.binning.grid
    tree = task.tree
    if task.n_factors and grid.low[0] <= grid.high[0]:
        task.mesh.convolve_masses(task.mesh, False)
    tree.n_fixed = 0
    tree.n_points = 0
    if grid.outliers.listed.size:
        _sum_outliers(task)
    parallel_for(_read_tiles, particles.threads, (task, row))
    for point in range(tree.n_fixed, tree.n_points):
        own = tree.names[point] - grid.outliers.first_own
        if 0 <= own < grid.n_own_outliers:
            tile, lane = divmod(grid.own_outliers[own], particles.x.shape[2])
            for i in range(len(tree.sums)):
                particles.local[tile, row + i, lane] = tree.sums[i, point]


@unfused_kernel
def _run_binned(task: ConvolutionPass) -> None:
    binning = task.mesh.binning
    share_scopes(task)
    if binning.is_moved:
        cover_bulk(binning)
        _bin(binning)
    attempt = np.int64(0)
    while not try_grid(task, attempt):
        _bin(binning)
        attempt += 1
    for factor in range(max(task.n_factors, 1)):
        if task.n_factors:
            scale_weights(task.factors, factor)
            _bin(binning)
        write_values(task, factor)


def _first_side(n: int, axes: int) -> int:
    """Nodes on an axis: as many as cost about as much as binning, and serve most kernels."""
    if axes == 1:
        return 1024 if n < 50_000 else 4096
    return 128 if n < 500_000 else 256


def _new_factors(planner: TermPlanner, columns: Columns) -> Factors:
    scaled = Weights(values=planner.zeros(planner.particles.n))
    factors = Factors(columns=columns, weights=flat_weights(planner), scaled=scaled)
    planner.add_pass(functools.partial(_unscale_weights, factors))
    return factors


def _new_binning(
    planner: TermPlanner, points: Columns, weights: Weights, bins: int | None
) -> Binning:
    n = planner.particles.whole
    axes = len(points.values)
    side = bins or _first_side(n, axes)
    most_size = padded.py_func(side) ** axes
    if bins is None:
        most_size = max(most_size, min(2 ** (_SIZE_PER_PARTICLE * n).bit_length(), _MOST_SIZE))
    fields = binning_fields(planner, points, most_size)
    fields["grid"].weights = weights
    return planner.schedule(Binning, _run_binning, first_side=side, **fields)


class Convolution(TermOfEachParticle):
    """Σ w k(r) over all particles, this one included, where r = x - other, in 1-D or 2-D.

    ``k`` may return a tuple, and ``of`` picks the one or two numbers that stand for x. For a smooth
    k the result is within 1% rms of the exact sum: each step estimates its error, and refines its
    grid or takes a slower method until that is so. ``bins`` fixes the nodes on each axis instead,
    and leaves their error unchecked.

    ``weight`` is a function of ``other``, and makes the sum Σ w weight(other) k(r). If it returns a
    tuple, the result has a first axis for that. With ``at``, values of ``of``, the exact sum is
    taken there.
    """

    def __init__(
        self,
        k: Callable[..., Any],
        bins: int | None = None,
        of: Callable[..., Any] | None = None,
        *,
        weight: Callable[..., Any] | None = None,
        at: ArrayLike | None = None,
    ) -> None:
        if bins is not None and not (isinstance(bins, numbers.Integral) and bins >= 2):
            raise ModelError(f"bins must be a whole number, at least 2, not {bins!r}")
        self.k = self._required("k", k, ("r", "t", "m", "p", "c", "y"))
        self.bins = bins
        self.of = self._function(of)
        self.weight = self._function(weight, (*TERM_ARGUMENTS, "other"))
        self._set_points(at)

    def build(self, planner: TermPlanner) -> Slot:
        points, shape = flat_columns(planner, self.of)
        if len(shape) > 1 or math.prod(shape) > 2:
            raise ModelError(
                f"{planner.label} works in one or two dimensions, but has shape {shape}: choose "
                "them, as in of=lambda x: (x[0], x[1]), or use fc.Interaction"
            )
        lags, result = new_lags(planner, self.k, shape)
        weights = flat_weights(planner)
        fields: dict[str, Any] = {"lags": lags}
        if self.weight:
            columns, weight_shape = flat_columns(planner, self.weight)
            result = weight_shape + result
            fields |= {"factors": _new_factors(planner, columns), "n_factors": len(columns.values)}
            weights = fields["factors"].scaled
        fields["weights"] = weights
        if self.at is not None:
            fixed = Points(planner, self.at, shape, points, self.of)
            return fixed.schedule(ConvolutionPass, _probe, result, points=fixed.columns, **fields)
        slot = planner.reserve_local(result)
        n = planner.particles.n
        axes = len(points.values)
        fields |= {"probe": _probe, "points": points, "row": slot.offset}
        if planner.particles.whole <= MOST_EXACT:
            planner.schedule(ConvolutionPass, _run_exact, **fields)
            return slot
        bins = None if self.bins is None else int(self.bins)
        binning = planner.once(
            (Binning, points, weights, bins), lambda: _new_binning(planner, points, weights, bins)
        )
        most_nodes = binning.spectrum.shape[1] // 2**axes
        planner.schedule(
            ConvolutionPass,
            _run_binned,
            mesh=new_mesh(planner, binning, lags[0]),
            # A particle is either a point of the tree, or gives mass to the corners of one cell.
            tree=new_tree(planner, lags, min(n + most_nodes, 2**axes * n)),
            adapts=bins is None,
            wanted=np.zeros(axes),
            **fields,
        )
        return slot
