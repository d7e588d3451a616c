"""Sums of k(target - source) between scattered points, by a tree of boxes that checks itself.

It is the black-box fast multipole method (Fong and Darve, 2009). A box with many points has
*proxies*: a few Chebyshev nodes that stand for them. Masses go up the tree to the proxies, pairs of
boxes interact through them, and the sums come down again by interpolation.

Nothing is assumed of k. Two boxes use their proxies only if k, tried at lags between them, is
interpolated well; otherwise the larger is halved, down to exact sums. A survey of k on every scale
first finds what such trials could miss. The result is compared with exact sums at some probe
points. If it fails it is made again with stricter trials, and at last with no proxies at all.
"""

import math
from collections.abc import Callable

import numpy as np

from fastcmv._kernels.order.sorting import insertion_sort
from fastcmv._kernels.order.workspace import Positions
from fastcmv._kernels.rows import fill
from fastcmv._measure.pairs import TILE, Lags, Span, add_pairs, evaluate_lags
from fastcmv._measure.planner import TermPlanner
from fastcmv._measure.term import unfused_kernel
from fastcmv._numba.arrays import Floats, Floats1, Floats2, Floats3, Integers1, Integers2
from fastcmv._numba.structs import Struct
from fastcmv._numba.threads import parallel_for

# By the number of axes. A higher order lets larger boxes pass, but each pair costs order^(2 axes).
_ORDER = {1: 8, 2: 5}
_LEAF = {1: 24, 2: 48}  # the most points in a box without proxies: two or three times their number
_PAIR_TOLERANCE = {1: 1e-5, 2: 1e-3}  # of interpolation, relative to how much k varies across a box
_STRICTER = 0.01  # times that tolerance, for the second attempt

# A feature of k is thin if a box of _THIN times its distance from zero fails _SURVEY_TOLERANCE.
# Boxes at that distance are then at most _THIN_BOX times it. Smaller is safer, but slower.
_THIN = 1 / 8
_THIN_BOX = 1 / 32
_SURVEY_TOLERANCE = 1e-2
_OCTAVES = 2100  # in the range of floats
_OCTAVE_OF_ONE = 1075

_PROBES = 64  # each costs one evaluation of k for every point
_PROBE_TOLERANCE = 3e-3  # rms, relative to the sums; a third of what `Convolution` promises
_ROUNDING = 1e-13  # of k, relative to its value
_MOST_EXACT = (512, 2048)  # points in 1-D and 2-D, for which exact sums are as fast as the tree
_FEW = 64  # loose points, for which exact sums cost less than the probes alone
_TASKS = 64  # subtrees of targets: more share out better, but forgo the proxies of larger boxes
_DEEPEST = 2 * 2 * _OCTAVES  # halvings of two boxes on two axes

# The columns of `Tree.boxes`.
_START = 0  # of its points
_STOP = 1
_CHILD = 2  # the first of its two, or 0
_PROXY = 3  # the first of its proxies, or 0


class Tree(Struct):
    """The points are the *fixed* ones, whose sums among themselves are known, then the *loose*.

    Proxies follow the points, in the same arrays. Box 0 holds the fixed points, box 1 the loose.
    """

    sum_loose_pairs: Callable[["Tree", int], None]  # a field, so that no caller compiles it again
    lags: list[Lags]  # by thread
    places: Floats2  # (axes, points)
    masses: Floats1
    sums: Floats2  # (results of k, points)
    names: Integers1  # the caller's, since the points are reordered
    n_fixed: int
    n_points: int
    n_used: int  # points and proxies
    units: Floats1  # by axis, lengths that count as equal when boxes are measured
    leaf: int
    boxes: Integers2
    bounds: Floats3  # (boxes, axes, 2)
    n_boxes: int
    tasks: Integers1  # boxes that hold each target once
    n_tasks: int
    stacks: Integers2  # by thread, the pairs of boxes that await a decision
    chebyshev: Floats1  # the nodes, from 0 to 1 across a box
    lagrange: Floats2  # the coefficients of their polynomials on [-1, 1], highest power first
    basis: Floats2  # those polynomials at one point, by axis
    trials: Floats2  # (axes, trials): where k is tried, from 0 to 1 across a range of lags
    trial_basis: Floats3  # (axes, trials, order): the polynomials there
    first_tolerance: float
    tolerance: float  # of this attempt; 0 for exact sums
    n_trials: int  # of this attempt
    smooth_length: float  # in `units`, of the largest boxes that may use proxies when they touch
    size_limits: Floats1  # in `units`, for two boxes with some lag in each octave of distance
    ridge_octave: int  # from which on those limits are small enough to interpolate a thin feature
    diameter: float  # in `units`, of all the points
    typical: Floats1  # the median size of the probes' sums, by result
    least_variation: float  # times `typical`: a trial counts no variation of k as smaller
    probes: Integers1
    probe_places: Floats2
    probe_sums: Floats2
    probe_sizes: Floats1  # working memory
    probe_order: Positions  # working memory


def new_tree(planner: TermPlanner, lags: list[Lags], most_points: int) -> Tree:
    axes = len(lags[0].local)
    results = len(lags[0].results)
    order = _ORDER[axes]
    boxes = 6 * most_points // _LEAF[axes] + 256  # if they run out, the last ones are not halved
    room = most_points + (boxes // 2 + most_points // _LEAF[axes]) * order**axes
    chebyshev = np.cos(np.pi * (np.arange(order) + 0.5) / order)
    lagrange = np.linalg.inv(np.vander(chebyshev)).T.copy()
    # The corners come first, since interpolation is worst there. The rest are spread evenly.
    strides = np.array([[0.6180339887], [0.4142135624]])[:axes]
    trials = strides * np.arange(TILE // (1 + axes * order)) % 1
    trials[:, : 2**axes] = np.indices((2,) * axes).reshape(axes, -1)
    powers = (2 * trials[..., None] - 1) ** np.arange(order)[::-1]
    return Tree(
        sum_loose_pairs=_sum_loose_pairs,
        lags=lags,
        places=planner.lazy_zeros(axes, room),
        masses=planner.lazy_zeros(room),
        sums=planner.lazy_zeros(results, room),
        names=planner.lazy_zeros(most_points, dtype=np.int64),
        units=np.ones(axes),
        leaf=_LEAF[axes],
        boxes=planner.lazy_zeros(boxes, 4, dtype=np.int64),
        bounds=planner.lazy_zeros(boxes, axes, 2),
        tasks=planner.lazy_zeros(boxes, dtype=np.int64),
        stacks=planner.lazy_zeros(len(lags), 2 * _DEEPEST, dtype=np.int64),
        chebyshev=(1 + chebyshev) / 2,
        lagrange=lagrange,
        basis=np.ones((2, order)),
        trials=trials,
        trial_basis=powers @ lagrange.T,
        first_tolerance=_PAIR_TOLERANCE[axes],
        size_limits=np.zeros(_OCTAVES),
        typical=np.zeros(results),
        probes=np.zeros(_PROBES, np.int64),
        probe_places=np.zeros((axes, _PROBES)),
        probe_sums=np.zeros((results, _PROBES)),
        probe_sizes=np.zeros(_PROBES),
        probe_order=np.zeros(_PROBES, np.uint32),
    )


@unfused_kernel(forceinline=True)
def _side(tree: Tree, box: int, axis: int) -> float:
    return tree.bounds[box, axis, 1] - tree.bounds[box, axis, 0]


@unfused_kernel(forceinline=True)
def _proxy_side(tree: Tree, box: int, axis: int) -> float:
    """The length over which k is interpolated: none, for a box that acts through its points."""
    return _side(tree, box, axis) if tree.boxes[box, _PROXY] else 0.0


@unfused_kernel(forceinline=True)
def _size(tree: Tree, box: int) -> float:
    last = tree.units.size - 1
    width = _proxy_side(tree, box, np.int64(0)) / tree.units[0]
    return max(width, _proxy_side(tree, box, last) / tree.units[last])


@unfused_kernel(forceinline=True)
def _points(tree: Tree, box: int) -> Span:
    return tree.boxes[box, _START], tree.boxes[box, _STOP]


@unfused_kernel(forceinline=True)
def _members(tree: Tree, box: int) -> Span:
    """The proxies through which a box acts or, if it has none, its points."""
    first = tree.boxes[box, _PROXY]
    order = tree.chebyshev.size
    count = order * order if tree.units.size == 2 else order
    return (first, first + count) if first else _points(tree, box)


@unfused_kernel
def _add_box(tree: Tree, start: int, stop: int) -> None:
    """Append the smallest box around these points."""
    box = tree.n_boxes
    tree.n_boxes += 1
    tree.boxes[box, _START] = start
    tree.boxes[box, _STOP] = stop
    tree.boxes[box, _CHILD] = 0
    tree.boxes[box, _PROXY] = 0
    for axis in range(len(tree.places)):
        low = math.inf
        high = -math.inf
        for place in tree.places[axis, start:stop]:
            low = min(low, place)
            high = max(high, place)
        tree.bounds[box, axis, 0] = low
        tree.bounds[box, axis, 1] = high


@unfused_kernel
def _halve(tree: Tree, box: int, axis: int) -> None:
    """Reorder a box's points about the middle of an axis, and append a child for each half."""
    places = tree.places
    masses = tree.masses
    names = tree.names
    low = tree.bounds[box, axis, 0]
    high = tree.bounds[box, axis, 1]
    middle = low / 2 + high / 2
    if not low <= middle < high:  # they are neighbouring floats
        middle = low
    start, stop = _points(tree, box)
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


@unfused_kernel
def _add_proxies(tree: Tree, box: int) -> None:
    """Append a box's proxies, as yet without mass."""
    order = tree.chebyshev.size
    tree.boxes[box, _PROXY] = tree.n_used
    start, stop = _members(tree, box)
    tree.n_used = stop
    for k in range(stop - start):
        tree.masses[start + k] = 0.0
        for axis in range(len(tree.places)):
            offset = tree.chebyshev[k // order if axis else k % order] * _side(tree, box, axis)
            tree.places[axis, start + k] = tree.bounds[box, axis, 0] + offset


@unfused_kernel
def _build(tree: Tree) -> None:
    """Write the boxes, parents before children, with their proxies' places and the tasks."""
    last = tree.units.size - 1
    largest_task = max(tree.n_points // _TASKS, TILE)
    tree.n_used = tree.n_points
    tree.n_boxes = 0
    tree.n_tasks = 0
    _add_box(tree, np.int64(0), tree.n_fixed)
    _add_box(tree, tree.n_fixed, tree.n_points)
    tree.diameter = 0.0
    for axis in range(tree.units.size):
        low = min(tree.bounds[0, axis, 0], tree.bounds[1, axis, 0])
        high = max(tree.bounds[0, axis, 1], tree.bounds[1, axis, 1])
        tree.diameter = max(tree.diameter, (high - low) / tree.units[axis])
    box = np.int64(0)
    while box < tree.n_boxes:
        start, stop = _points(tree, box)
        width = _side(tree, box, np.int64(0))
        height = _side(tree, box, last)
        if stop - start > tree.leaf:
            if width == height == 0:
                _add_proxies(tree, box)
            elif tree.n_boxes + 2 <= len(tree.boxes):
                is_wide = width > 0 and width / tree.units[0] >= height / tree.units[last]
                _add_proxies(tree, box)
                _halve(tree, box, 0 if is_wide else last)
        box += 1
    stack = tree.stacks[0]
    stack[0] = 0
    stack[1] = 1
    depth = 2
    while depth:
        depth -= 1
        box = stack[depth]
        start, stop = _points(tree, box)
        if stop - start > largest_task and tree.boxes[box, _CHILD]:
            stack[depth] = tree.boxes[box, _CHILD]
            stack[depth + 1] = tree.boxes[box, _CHILD] + 1
            depth += 2
        elif stop > start:
            tree.tasks[tree.n_tasks] = box
            tree.n_tasks += 1


@unfused_kernel
def _write_basis(tree: Tree, box: int, point: int) -> None:
    """Write ``tree.basis``: the share of a point that each of the box's nodes takes, by axis."""
    order = tree.chebyshev.size
    for axis in range(len(tree.places)):
        side = _side(tree, box, axis)
        u = (tree.places[axis, point] - tree.bounds[box, axis, 0]) / side if side else 0.5
        u = 2 * min(max(u, 0.0), 1.0) - 1  # a child's proxy may lie outside by a rounding
        for k in range(order):
            value = 0.0
            for power in range(order):
                value = value * u + tree.lagrange[k, power]
            tree.basis[axis, k] = value


@unfused_kernel
def _transfer(tree: Tree, upwards: bool) -> None:
    """Share the masses among the proxies above them, or hand the proxies' sums down."""
    order = tree.chebyshev.size
    lines = order if tree.units.size == 2 else 1
    basis = tree.basis
    for step in range(tree.n_boxes):
        box = tree.n_boxes - 1 - step if upwards else step
        first = tree.boxes[box, _PROXY]
        child = tree.boxes[box, _CHILD]
        if not first:
            continue
        for half in range(2 if child else 1):
            for point in range(*(_members(tree, child + half) if child else _points(tree, box))):
                _write_basis(tree, box, point)
                if upwards:
                    for j in range(lines):
                        masses = tree.masses[first + j * order :]
                        mass = basis[1, j] * tree.masses[point]
                        for k in range(order):
                            masses[k] += basis[0, k] * mass
                    continue
                for i in range(len(tree.sums)):
                    total = 0.0
                    for j in range(lines):
                        sums = tree.sums[i, first + j * order :]
                        along = 0.0
                        for k in range(order):
                            along += basis[0, k] * sums[k]
                        total += basis[1, j] * along
                    tree.sums[i, point] += total


Range = tuple[float, float, float]  # on one axis: the least and greatest lag, and a box's side


@unfused_kernel
def _interpolates(tree: Tree, lags: Lags, ranges: tuple[Range, Range]) -> bool:
    """Whether k is interpolated well across a box, at every trial lag in these ranges.

    A trial takes k at one lag, and at the Chebyshev nodes of a line through it along each axis.
    """
    axes = tree.units.size
    order = tree.chebyshev.size
    stride = 1 + axes * order
    for axis in range(axes):
        low, high, side = ranges[axis]
        for trial in range(tree.n_trials):
            u = tree.trials[axis, trial]
            lag = (1 - u) * low + u * high
            if trial == tree.n_trials - 1 and low <= 0 <= high:  # where most kernels peak
                lag = 0.0
            row = lags.local[axis, trial * stride :]
            for k in range(stride):
                row[k] = lag
            for k in range(order):
                row[1 + axis * order + k] = lag + (tree.chebyshev[k] - u) * side
    evaluate_lags(lags, tree.n_trials * stride)
    for i in range(len(lags.results)):
        for trial in range(tree.n_trials):
            values = lags.results[i, trial * stride :]
            error = 0.0
            variation = tree.least_variation * tree.typical[i]
            for axis in range(axes):
                miss = 0.0
                for k in range(order):
                    change = values[1 + axis * order + k] - values[0]
                    miss += tree.trial_basis[axis, trial, k] * change
                    variation = max(variation, abs(change))
                error += abs(miss)
            if not error <= tree.tolerance * variation + _ROUNDING * abs(values[0]):
                return False
    return True


@unfused_kernel
def _smallest_size(tree: Tree) -> float:
    """Of the boxes whose proxies are spread out; infinite if there are none."""
    smallest = math.inf
    for box in range(tree.n_boxes):
        if _size(tree, box):
            smallest = min(smallest, _size(tree, box))
    return smallest


@unfused_kernel(forceinline=True)
def _range_in_units(tree: Tree, axis: int, low: float, high: float, size: float) -> Range:
    return low * tree.units[axis], high * tree.units[axis], size * tree.units[axis]


@unfused_kernel
def _find_smooth_length(tree: Tree) -> None:
    """Write ``smooth_length``, by trying k about zero on ever larger scales.

    A large box could not be trusted to find a narrow peak by its own few trials.
    """
    last = tree.units.size - 1
    tree.smooth_length = 0.0
    size = _smallest_size(tree) * 2.0**-24  # a peak far narrower than any box may meet close pairs
    while 0 < size < tree.diameter:
        across = _range_in_units(tree, np.int64(0), -2 * size, 2 * size, size)
        up = _range_in_units(tree, last, -2 * size, 2 * size, size)
        if not _interpolates(tree, tree.lags[0], (across, up)):
            return
        tree.smooth_length = size
        size *= 2


@unfused_kernel(forceinline=True)
def _octave(distance: float) -> int:
    """Octave n holds the distances from 2^(n - _OCTAVE_OF_ONE) to twice that."""
    return math.frexp(min(max(distance, 5e-324), 1e308))[1] + _OCTAVE_OF_ONE - 1


@unfused_kernel
def _has_thin_feature(tree: Tree, radius: float) -> bool:
    """Whether k is rough somewhere from ``radius`` to twice that, on a far smaller scale."""
    last = tree.units.size - 1
    for axis in range(tree.units.size):
        for low in (-2 * radius, radius):
            outwards = _range_in_units(tree, axis, low, low + radius, _THIN * radius)
            along = _range_in_units(tree, last - axis, -2 * radius, 2 * radius, _THIN * radius)
            ranges = (along, outwards) if axis else (outwards, along)
            if not _interpolates(tree, tree.lags[0], ranges):
                return True
    return False


@unfused_kernel
def _survey(tree: Tree) -> None:
    """Write ``size_limits`` and ``ridge_octave``, by trying k densely in each octave of distance.

    A thin ring or ridge would pass between the few trials of a large box, and may touch too few
    points for the probes to notice. So where there is one, only small boxes use their proxies.
    """
    tree.tolerance = _SURVEY_TOLERANCE
    tree.n_trials = tree.trials.shape[1]
    tree.least_variation = 1.0
    tree.ridge_octave = _OCTAVES
    fill(tree.size_limits, math.inf)
    first = _octave(max(_smallest_size(tree) / 64, 1e-300))  # a ridge shows best close to zero
    run = 0  # of consecutive octaves with a thin feature
    for octave in range(first, _octave(min(tree.diameter, 1e300)) + 1):
        radius = 2.0 ** float(octave - _OCTAVE_OF_ONE)
        run = run + 1 if _has_thin_feature(tree, radius) else 0
        if run:
            tree.size_limits[octave] = _THIN_BOX * radius
        if run == 3:
            # No ring is so wide. It is a ridge or a wave, which stays as thin further out, where it
            # is too thin to be found. The size that passed in the octave before the run suits it.
            tree.ridge_octave = octave - 2
            fill(tree.size_limits[tree.ridge_octave :], _THIN * radius / 8)
            return


@unfused_kernel(forceinline=True)
def _lag_range(tree: Tree, target: int, source: int, axis: int) -> Range:
    low = tree.bounds[target, axis, 0] - tree.bounds[source, axis, 1]
    high = tree.bounds[target, axis, 1] - tree.bounds[source, axis, 0]
    return low, high, max(_proxy_side(tree, target, axis), _proxy_side(tree, source, axis))


@unfused_kernel
def _may_interact(tree: Tree, lags: Lags, target: int, source: int) -> bool:
    """Whether two boxes may act on each other through their members."""
    if not (tree.boxes[target, _CHILD] or tree.boxes[source, _CHILD]):
        return True  # each acts through its own points, or is a single place
    last = tree.units.size - 1
    ranges = (_lag_range(tree, target, source, np.int64(0)), _lag_range(tree, target, source, last))
    gap = 0.0
    reach = 0.0
    extent = 0.0
    for axis in range(tree.units.size):
        low, high, _ = ranges[axis]
        gap = max(gap, max(low, -high) / tree.units[axis])
        extent = max(extent, (high - low) / tree.units[axis])
        reach = max(reach, max(high, -low) / tree.units[axis])
    size = max(_size(tree, target), _size(tree, source))
    if size > max(gap, tree.smooth_length):
        return False
    for octave in range(_octave(max(gap, size / 1024)), _octave(reach) + 1):
        # The trials must find a ring for themselves, so their whole range has to be small.
        if (size if octave >= tree.ridge_octave else extent / 2) > tree.size_limits[octave]:
            return False
    return _interpolates(tree, lags, ranges)


@unfused_kernel
def _add_span(tree: Tree, lags: Lags, to: Span, of: Span) -> None:
    add_pairs(lags, tree.places, to, tree.places, tree.masses, of, tree.sums)


@unfused_kernel(forceinline=True)
def _sources_of(tree: Tree, point: int) -> Span:
    return tree.n_fixed if point < tree.n_fixed else 0, tree.n_points


@unfused_kernel
def _interact(part: int, parts: int, tree: Tree) -> None:
    """Add to the sums of the points and proxies in this part's tasks."""
    lags = tree.lags[part]
    stack = tree.stacks[part]
    for task in tree.tasks[part : tree.n_tasks : parts]:
        start, stop = _points(tree, task)
        if not tree.tolerance:
            _add_span(tree, lags, (start, stop), _sources_of(tree, start))
            continue
        depth = 0
        for root in range(0 if 0 < tree.n_fixed <= start else 1, 2):
            stack[depth] = task
            stack[depth + 1] = root
            depth += 2
        while depth:
            depth -= 2
            target = stack[depth]
            source = stack[depth + 1]
            if _may_interact(tree, lags, target, source):
                _add_span(tree, lags, _members(tree, target), _members(tree, source))
                continue
            halve_source = not tree.boxes[target, _CHILD] or (
                tree.boxes[source, _CHILD] > 0 and _size(tree, source) > _size(tree, target)
            )
            for half in range(2):
                stack[depth] = target if halve_source else tree.boxes[target, _CHILD] + half
                stack[depth + 1] = tree.boxes[source, _CHILD] + half if halve_source else source
                depth += 2


@unfused_kernel
def _sum_probes(tree: Tree) -> None:
    """Choose the probes, and write their exact sums and, from those, ``typical``."""
    fixed_probes = _PROBES // 4 if tree.n_fixed else 0
    for i in range(len(tree.sums)):
        fill(tree.probe_sums[i], 0.0)
    for k in range(_PROBES):
        # The points are in the order of their boxes, so even steps visit every part of the cloud.
        if k < fixed_probes:
            point = int((k + 0.5) / fixed_probes * tree.n_fixed)
        else:
            share = (k - fixed_probes + 0.5) / (_PROBES - fixed_probes)
            point = tree.n_fixed + int(share * (tree.n_points - tree.n_fixed))
        tree.probes[k] = point
        for axis in range(len(tree.places)):
            tree.probe_places[axis, k] = tree.places[axis, point]
        to = (k, k + 1)
        of = _sources_of(tree, point)
        add_pairs(
            tree.lags[0], tree.probe_places, to, tree.places, tree.masses, of, tree.probe_sums
        )
    for i in range(len(tree.sums)):
        for k in range(_PROBES):
            tree.probe_sizes[k] = abs(tree.probe_sums[i, k])
        insertion_sort(tree.probe_sizes, tree.probe_order)
        tree.typical[i] = tree.probe_sizes[_PROBES // 2]


@unfused_kernel
def largest_size(values: Floats) -> float:
    """The largest magnitude, or 1 if all are zero: a unit in which squares cannot overflow."""
    largest = 0.0
    for value in values:
        largest = max(largest, abs(value))
    return largest if largest else 1.0


@unfused_kernel
def _probes_agree(tree: Tree) -> bool:
    for i in range(len(tree.sums)):
        exact = tree.probe_sums[i]
        unit = largest_size(exact)
        errors = 0.0
        squares = 0.0
        for k in range(_PROBES):
            errors += ((tree.sums[i, tree.probes[k]] - exact[k]) / unit) ** 2
            squares += (exact[k] / unit) ** 2
        if not errors <= _PROBE_TOLERANCE**2 * squares:
            return False
    return True


@unfused_kernel
def _clear_sums(tree: Tree, count: int) -> None:
    for i in range(len(tree.sums)):
        fill(tree.sums[i, :count], 0.0)


@unfused_kernel
def _sum_loose_pairs(tree: Tree, threads: int) -> None:
    """Write each point's sum over the pairs that have a loose point in them.

    Reads the places, masses and names of ``n_points`` points, and reorders each kind of them.
    """
    loose = (tree.n_fixed, tree.n_points)
    if tree.n_points - tree.n_fixed <= _FEW or tree.n_points <= _MOST_EXACT[tree.units.size - 1]:
        _clear_sums(tree, tree.n_points)
        _add_span(tree, tree.lags[0], (np.int64(0), tree.n_fixed), loose)
        _add_span(tree, tree.lags[0], loose, (np.int64(0), tree.n_points))
        return
    _build(tree)
    _sum_probes(tree)
    _transfer(tree, np.bool_(True))
    _survey(tree)
    tree.least_variation = 1 / tree.n_points  # one point's part is all that an isolated point has
    for attempt in range(2):
        tree.tolerance = tree.first_tolerance * (_STRICTER if attempt else 1.0)
        tree.n_trials = tree.trials.shape[1] if attempt else 4 * tree.units.size
        _find_smooth_length(tree)
        _clear_sums(tree, tree.n_used)
        parallel_for(_interact, threads, (tree,))
        _transfer(tree, np.bool_(False))
        if _probes_agree(tree):
            return
    tree.tolerance = 0.0
    _clear_sums(tree, tree.n_points)
    parallel_for(_interact, threads, (tree,))
