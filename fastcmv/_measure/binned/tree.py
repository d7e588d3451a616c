"""Sums of k(target - source) between scattered points, by a tree of boxes.

Two boxes that are far apart for their size interact through a few Chebyshev points in each, their
proxies. Otherwise the larger is halved, and small ones use their own points, which is exact.
"""

import math

import numpy as np

from fastcmv._measure.binned.lags import TILE, Lags, evaluate_lags
from fastcmv._measure.planner import TermPlanner
from fastcmv._numba.arrays import Floats1, Floats2, Floats3, Integers1, Integers2
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Struct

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
    tree.masses[point], tree.used = mass, point + 1
    for i in range(tree.sums.shape[1]):
        tree.sums[point, i] = 0.0
    return point


@kernel
def _add_box(tree: Tree, start: int, stop: int) -> None:
    box, bounds = tree.boxes[tree.n_boxes], tree.bounds[tree.n_boxes]
    box[_START], box[_STOP], box[_CHILD], box[_PROXY] = start, stop, 0, 0
    tree.n_boxes += 1
    for axis in range(len(bounds)):
        low, high = math.inf, -math.inf
        for place in tree.places[axis, start:stop]:
            low, high = min(low, place), max(high, place)
        bounds[axis, 0], bounds[axis, 1] = low, high


@inlined
def _side(tree: Tree, box: int, axis: int) -> float:
    return tree.bounds[box, axis, 1] - tree.bounds[box, axis, 0]


@kernel
def _halve(tree: Tree, box: int) -> None:
    places, masses, names, last = tree.places, tree.masses, tree.names, len(tree.places) - 1
    axis = last if _side(tree, box, last) > _side(tree, box, 0) else 0
    low, high = tree.bounds[box, axis, 0], tree.bounds[box, axis, 1]
    middle = low / 2 + high / 2
    middle = middle if low <= middle < high else low
    start, stop = tree.boxes[box, _START], tree.boxes[box, _STOP]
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
    start, stop, child = tree.boxes[box, _START], tree.boxes[box, _STOP], tree.boxes[box, _CHILD]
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
    basis, order, lagrange = tree.basis, tree.chebyshev.size, tree.lagrange
    masses, sums, rows = tree.masses, tree.sums, _proxy_count(tree) // order
    for point in range(tree.boxes[box, _START], tree.boxes[box, _STOP]):
        for axis in range(len(tree.places)):
            side, offset = (
                _side(tree, box, axis),
                tree.places[axis, point] - tree.bounds[box, axis, 0],
            )
            u = 2 * offset / side - 1 if side else 0.0
            for k in range(order):
                value = 0.0
                for power in range(order):
                    value = value * u + lagrange[k, power]
                basis[axis, k] = value
        for j in range(rows):
            for k in range(order):
                proxy, part = tree.boxes[box, _PROXY] + j * order + k, basis[0, k] * basis[1, j]
                if upwards:
                    masses[proxy] += part * masses[point]
                else:
                    for i in range(sums.shape[1]):
                        sums[point, i] += part * sums[proxy, i]


@kernel
def _members(tree: Tree, box: int) -> tuple[int, int]:
    """The points or proxies through which a box acts."""
    count, order, row = _proxy_count(tree), tree.chebyshev.size, tree.boxes[box]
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
    lags, count, targets, sources = tree.lags, tree.n_pairs, tree.pairs[0], tree.pairs[1]
    for axis in range(len(tree.places)):
        places, row = tree.places[axis], lags.local[axis]
        for k in range(count):
            row[k] = places[targets[k]] - places[sources[k]]
    evaluate_lags(lags, count)
    masses, sums, results = tree.masses, tree.sums, lags.results
    for i in range(len(results)):
        for k in range(count):
            sums[targets[k], i] += masses[sources[k]] * results[i, k]
    tree.n_pairs = 0


@kernel
def _act(tree: Tree, target: int, source: int) -> None:
    (start, stop), pairs = _members(tree, target), tree.pairs
    for other in range(*_members(tree, source)):
        if tree.masses[other]:
            for point in range(start, stop):
                pairs[0, tree.n_pairs], pairs[1, tree.n_pairs] = point, other
                tree.n_pairs += 1
                if tree.n_pairs == TILE:
                    _flush(tree)


@kernel
def sum_across(tree: Tree, split: int) -> None:
    """Sum over every pair of the points added, except those of two points before ``split``."""
    points, stack, bounds = tree.used, tree.stack, tree.bounds
    tree.n_boxes = tree.n_pairs = 0
    _add_box(tree, np.int64(0), split)
    _add_box(tree, split, points)
    depth = 3
    for k in range(depth):
        stack[k, 0], stack[k, 1] = divmod(k + 1, 2)
    while depth:
        depth -= 1
        target, source, gap = stack[depth, 0], stack[depth, 1], 0.0
        for axis in range(len(tree.places)):
            a, b = bounds[target, axis], bounds[source, axis]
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
            stack[depth, 0], stack[depth, 1] = target, source
            stack[depth, larger] = tree.boxes[box, _CHILD] + child
            depth += 1
    _flush(tree)
    for box in range(tree.n_boxes):
        if tree.boxes[box, _PROXY]:
            _exchange(tree, box, np.bool_(False))
