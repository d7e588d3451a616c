"""Sums of a user's kernel k(target - source) between scattered points, by a tree of boxes."""

import math

import numpy as np

from fastcmv._compiler.frame import Frame, Shape, Slot, TileLoop
from fastcmv._compiler.function import UserFunction
from fastcmv._compiler.loops import tile_loop
from fastcmv._kernels.rows import all_finite
from fastcmv._measure.planner import TermPlanner
from fastcmv._measure.term import raise_not_finite
from fastcmv._numba.arrays import Floats, Floats1, Floats2, Floats3, Integers1, Integers2
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Struct

TILE = 512
_MOST_BEND = 0.04  # of k's range, within one cell: a Gaussian of two cells' deviation has 0.03


class Lags(Frame):
    """The lags go into ``local``, a row for each axis."""

    loop: TileLoop
    results: Floats2
    label: Integers1


def new_lags(planner: TermPlanner, k: UserFunction, shape: Shape) -> tuple[Lags, Shape]:
    """For lags of this shape. Also gives the shape of k's result."""
    r = Slot("local", shape)
    bound = planner.bind(k, r=r, m=planner.whole_cloud_terms())
    local = planner.zeros(r.size, TILE)
    results = planner.zeros(bound.size, TILE)
    lags = Lags(local=local, results=results, loop=tile_loop((bound,), TILE))
    lags.label = planner.label_codes()
    return lags, bound.shape


@kernel
def evaluate_lags(lags: Lags, count: int) -> None:
    lags.lanes = count
    lags.loop(lags, lags.results)
    for i in range(len(lags.results)):
        if not all_finite(lags.results[i, :count]):
            raise_not_finite(lags.label)


@kernel
def bends_within(lags: Lags, spacing: Floats, side: int) -> bool:
    """Whether k is far from straight across a cell beside zero. A jump at zero does not count."""
    count = 0
    cells = 2.0**-40
    while cells < side:  # nearly zero, and then half a cell, one, two, four... on either side
        for axis in range(spacing.size):
            lags.local[axis, count] = cells * spacing[axis]
            lags.local[axis, count + 1] = -cells * spacing[axis]
        count = count + 2
        cells = max(2 * cells, 0.5)
    evaluate_lags(lags, count)
    for i in range(len(lags.results)):
        k = lags.results[i, :count]
        low = high = k[0]
        for value in k:
            low = min(low, value)
            high = max(high, value)
        bend = max(abs(k[2] - (k[0] + k[4]) / 2), abs(k[3] - (k[1] + k[5]) / 2))
        if bend > _MOST_BEND * (high - low) + 1e-12 * abs(high):
            return True
    return False


_SEPARATION = 2.0  # the gap between two boxes, in sizes of the larger
_DEEPEST = 2 * 2 * 2100  # halvings of two boxes on two axes, over the whole range of floats
_START, _STOP, _CHILD, _PROXY = range(4)


class Tree(Struct):
    """Proxies follow the points, in the same arrays."""

    lags: Lags
    leaf: int  # the most points in a box that needs no proxies
    chebyshev: Floats1  # on [-1, 1]
    lagrange: Floats2  # the coefficients of their polynomials, highest power first
    basis: Floats2  # those polynomials at one point, by axis
    places: Floats2  # (axes, points)
    masses: Floats1
    sums: Floats2  # (points, results of k)
    names: Integers1  # the caller's, since the points are reordered
    used: int  # points and proxies
    boxes: Integers2
    bounds: Floats3  # (boxes, axes, 2)
    n_boxes: int
    stack: Integers2
    pairs: Integers2  # targets and sources whose lags await k
    n_pairs: int


def new_tree(planner: TermPlanner, lags: Lags, points: int) -> Tree:
    axes = len(lags.local)
    order, leaf = (6, 16) if axes == 1 else (4, 32)
    boxes = 6 * points // leaf + 1024
    with_proxies = boxes // 2 + points // leaf  # those that were halved, and those that could be
    room = points + with_proxies * order**axes
    chebyshev = np.cos(np.pi * (np.arange(order) + 0.5) / order)
    return Tree(
        lags=lags,
        leaf=leaf,
        chebyshev=chebyshev,
        lagrange=np.linalg.inv(np.vander(chebyshev)).T.copy(),
        basis=np.ones((2, order)),
        places=planner.zeros(axes, room),
        masses=planner.zeros(room),
        sums=planner.zeros(room, len(lags.results)),
        names=planner.zeros(points, dtype=np.int64),
        boxes=planner.zeros(boxes, 4, dtype=np.int64),
        bounds=planner.zeros(boxes, axes, 2),
        stack=planner.zeros(_DEEPEST, 2, dtype=np.int64),
        pairs=planner.zeros(2, TILE, dtype=np.int64),
    )


@inlined
def add_point(tree: Tree, mass: float) -> int:
    """The caller sets its place."""
    point = tree.used
    tree.masses[point] = mass
    tree.used = point + 1
    for i in range(tree.sums.shape[1]):
        tree.sums[point, i] = 0.0
    return point


@kernel
def _add_box(tree: Tree, start: int, stop: int) -> None:
    box = tree.boxes[tree.n_boxes]
    bounds = tree.bounds[tree.n_boxes]
    box[_START] = start
    box[_STOP] = stop
    box[_CHILD] = 0
    box[_PROXY] = 0
    tree.n_boxes += 1
    for axis in range(len(bounds)):
        low = math.inf
        high = -math.inf
        for place in tree.places[axis, start:stop]:
            low = min(low, place)
            high = max(high, place)
        bounds[axis, 0] = low
        bounds[axis, 1] = high


@inlined
def _side(tree: Tree, box: int, axis: int) -> float:
    return tree.bounds[box, axis, 1] - tree.bounds[box, axis, 0]


@kernel
def _halve(tree: Tree, box: int) -> None:
    places = tree.places
    masses = tree.masses
    names = tree.names
    last = len(tree.places) - 1
    axis = last if _side(tree, box, last) > _side(tree, box, 0) else 0
    low = tree.bounds[box, axis, 0]
    high = tree.bounds[box, axis, 1]
    middle = low / 2 + high / 2
    middle = middle if low <= middle < high else low
    start = tree.boxes[box, _START]
    stop = tree.boxes[box, _STOP]
    cut = start
    for i in range(start, stop):
        if places[axis, i] <= middle:
            for each in range(len(places)):
                places[each, i], places[each, cut] = places[each, cut], places[each, i]
            masses[i], masses[cut] = masses[cut], masses[i]
            names[i], names[cut] = names[cut], names[i]
            cut += 1
    tree.boxes[box, _CHILD] = tree.n_boxes
    _add_box(tree, start, cut)
    _add_box(tree, cut, stop)


@inlined
def _is_exact(tree: Tree, box: int) -> bool:
    """Whether a box acts through its own points: it is small, or there is no room to do better."""
    start = tree.boxes[box, _START]
    stop = tree.boxes[box, _STOP]
    child = tree.boxes[box, _CHILD]
    full = tree.n_boxes + 2 > len(tree.boxes)
    return stop - start <= tree.leaf or (full and not child)


@inlined
def _size(tree: Tree, box: int) -> float:
    longest = max(_side(tree, box, 0), _side(tree, box, len(tree.places) - 1))
    return 0.0 if _is_exact(tree, box) else longest


@inlined
def _proxy_count(tree: Tree) -> int:
    return tree.chebyshev.size * (tree.chebyshev.size if len(tree.places) == 2 else 1)


@kernel
def _exchange(tree: Tree, box: int, upwards: bool) -> None:
    """Share the points' masses among the proxies, or hand the proxies' sums to the points."""
    basis = tree.basis
    order = tree.chebyshev.size
    lagrange = tree.lagrange
    masses = tree.masses
    sums = tree.sums
    rows = _proxy_count(tree) // order
    for point in range(tree.boxes[box, _START], tree.boxes[box, _STOP]):
        for axis in range(len(tree.places)):
            side = _side(tree, box, axis)
            offset = tree.places[axis, point] - tree.bounds[box, axis, 0]
            u = 2 * offset / side - 1 if side else 0.0
            for k in range(order):
                value = 0.0
                for power in range(order):
                    value = value * u + lagrange[k, power]
                basis[axis, k] = value
        for j in range(rows):
            for k in range(order):
                proxy = tree.boxes[box, _PROXY] + j * order + k
                part = basis[0, k] * basis[1, j]
                if upwards:
                    masses[proxy] += part * masses[point]
                else:
                    for i in range(sums.shape[1]):
                        sums[point, i] += part * sums[proxy, i]


@kernel
def _members(tree: Tree, box: int) -> tuple[int, int]:
    """The points or proxies through which a box acts."""
    count = _proxy_count(tree)
    order = tree.chebyshev.size
    row = tree.boxes[box]
    if _is_exact(tree, box):
        return row[_START], row[_STOP]
    if not row[_PROXY]:
        row[_PROXY] = tree.used
        for k in range(count):
            proxy = add_point(tree, 0.0)
            for axis in range(len(tree.places)):
                share = (1 + tree.chebyshev[k // order if axis else k % order]) / 2
                tree.places[axis, proxy] = tree.bounds[box, axis, 0] + share * _side(
                    tree, box, axis
                )
        _exchange(tree, box, np.bool_(True))
    return row[_PROXY], row[_PROXY] + count


@kernel
def _flush(tree: Tree) -> None:
    lags = tree.lags
    count = tree.n_pairs
    targets = tree.pairs[0]
    sources = tree.pairs[1]
    for axis in range(len(tree.places)):
        places = tree.places[axis]
        row = lags.local[axis]
        for k in range(count):
            row[k] = places[targets[k]] - places[sources[k]]
    evaluate_lags(lags, count)
    masses = tree.masses
    sums = tree.sums
    results = lags.results
    for i in range(len(results)):
        for k in range(count):
            sums[targets[k], i] += masses[sources[k]] * results[i, k]
    tree.n_pairs = 0


@kernel
def _act(tree: Tree, target: int, source: int) -> None:
    start, stop = _members(tree, target)
    pairs = tree.pairs
    for other in range(*_members(tree, source)):
        if tree.masses[other]:
            for point in range(start, stop):
                pairs[0, tree.n_pairs] = point
                pairs[1, tree.n_pairs] = other
                tree.n_pairs += 1
                if tree.n_pairs == TILE:
                    _flush(tree)


@kernel
def sum_across(tree: Tree, split: int) -> None:
    """Sum over every pair of the points added, except those of two points before ``split``."""
    points = tree.used
    stack = tree.stack
    bounds = tree.bounds
    tree.n_boxes = tree.n_pairs = 0
    _add_box(tree, np.int64(0), split)
    _add_box(tree, split, points)
    depth = 3
    for k in range(depth):
        stack[k, 0], stack[k, 1] = divmod(k + 1, 2)
    while depth:
        depth -= 1
        target = stack[depth, 0]
        source = stack[depth, 1]
        gap = 0.0
        for axis in range(len(tree.places)):
            a = bounds[target, axis]
            b = bounds[source, axis]
            gap = max(gap, a[0] - b[1], b[0] - a[1])
        sizes = _size(tree, target), _size(tree, source)
        if _SEPARATION * max(sizes) <= gap:
            _act(tree, target, source)
            continue
        larger = int(sizes[1] > sizes[0])
        box = stack[depth, larger]
        if not tree.boxes[box, _CHILD]:
            _halve(tree, box)
        for child in range(2):
            stack[depth, 0] = target
            stack[depth, 1] = source
            stack[depth, larger] = tree.boxes[box, _CHILD] + child
            depth += 1
    _flush(tree)
    for box in range(tree.n_boxes):
        if tree.boxes[box, _PROXY]:
            _exchange(tree, box, np.bool_(False))
