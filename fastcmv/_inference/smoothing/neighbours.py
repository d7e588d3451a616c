"""Find each path a particle near it, with a tree that never lets two separate modes share a leaf.

A leaf is as small as it can be while its particles are still many beside the paths in it. So in one
or two dimensions a path gets a close neighbour, and in ten it gets any particle of its mode.
"""

import math

import numpy as np

from fastcmv._numba.arrays import Floats, Floats1, Floats2, Integers, Integers1, Integers2
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Struct

# Effective particles in a leaf, at the least, and for each component. Smaller leaves follow a
# nonlinear move more closely, and cost more levels.
_LEAF = 16
_LEAF_PER_COMPONENT = 8
_MODE = 3  # effective particles, below which a mode is a stray particle
_SURVEYED = 200  # effective particles that choose a node's cut; more would cost time
# A law has two modes if no more than this part of its variance lies within them. A normal law
# scores 0.5, a uniform one 0.2, and three equal narrow modes 0.125.
_WITHIN_MODES = 0.15


class Neighbours(Struct):
    """A node is a span of ``members`` and a span of ``paths``."""

    cloud: Floats2  # (components, particles)
    weights: Floats1
    points: Floats2  # (components, paths)
    lineages: float  # the effective number of particles that the paths should draw on
    members: Integers1  # the particles that have any weight
    paths: Integers1  # in a random order
    uniforms: Floats1  # one for each leaf

    # To work in.
    nodes: Integers2  # a stack
    spare: Integers1
    variances: Floats1  # of the whole cloud

    # The results.
    anchors: Integers1  # each path's particle
    leaves: Integers1  # each particle's
    relevance: Floats1  # each particle's weight, scaled so that a leaf's add up to its paths

    def __init__(self, components: int, n: int, lineages: float) -> None:
        super().__init__(
            lineages=lineages,
            nodes=np.empty((n + 1, 4), np.int64),
            spare=np.empty(n, np.int64),
            variances=np.empty(components),
            anchors=np.empty(n, np.int64),
            leaves=np.zeros(n, np.int64),
            relevance=np.zeros(n),
        )

    def find(self, cloud: Floats, weights: Floats, points: Floats, rng: np.random.Generator) -> int:
        """Write the results, and return the number of leaves."""
        self.cloud = cloud
        self.weights = weights
        self.points = points
        self.members = np.flatnonzero(weights)
        self.paths = rng.permutation(len(weights))
        self.uniforms = rng.random(len(weights) // _MODE + 1)
        self.leaves[:] = 0
        self.relevance[:] = 0.0
        return _grow(self)


@kernel
def _grow(tree: Neighbours) -> int:
    nodes = tree.nodes
    _set_node(nodes[0], np.int64(0), tree.members.size, np.int64(0), tree.paths.size)
    waiting = 1
    leaves = 0
    while waiting:
        waiting -= 1
        first, stop, first_path, stop_path = nodes[waiting]
        members = tree.members[first:stop]
        paths = tree.paths[first_path:stop_path]
        if not paths.size:
            continue
        total, effective = _mass(tree.weights, members)
        if effective >= 2 * _LEAF:
            below, paths_below = _cut(tree, members, paths, effective)
            if below:
                _set_node(
                    nodes[waiting], first, first + below, first_path, first_path + paths_below
                )
                _set_node(
                    nodes[waiting + 1], first + below, stop, first_path + paths_below, stop_path
                )
                waiting += 2
                continue
        _draw_anchors(tree, members, paths, total, leaves)
        leaves += 1
    return leaves


@inlined
def _set_node(node: Integers, first: int, stop: int, first_path: int, stop_path: int) -> None:
    node[0] = first
    node[1] = stop
    node[2] = first_path
    node[3] = stop_path


@kernel
def _mass(weights: Floats, members: Integers) -> tuple[float, float]:
    """The members' total weight, and their effective number."""
    total = squares = 0.0
    for member in members:
        weight = weights[np.uint64(member)]
        total += weight
        squares += weight * weight
    return total, total * total / squares if squares else 0.0


@kernel
def _cut(tree: Neighbours, members: Integers, paths: Integers, effective: float) -> tuple[int, int]:
    """Cut a node between two modes, or else across its widest component.

    Returns how many members and paths now come first, or zeros if the node should stay whole.
    """
    is_root = members.size == tree.members.size
    stride = 1 if is_root else max(int(effective / _SURVEYED), 1)
    least = float(max(_LEAF, _LEAF_PER_COMPONENT * len(tree.cloud)))
    widest = clearest = -1
    width = centre = valley = 0.0
    clearest_overlap = _WITHIN_MODES
    for component in range(len(tree.cloud)):
        mean, variance, overlap, between = survey(
            tree.cloud[component], tree.weights, members, stride
        )
        if is_root:
            tree.variances[component] = variance
        if overlap < clearest_overlap:
            clearest = component
            clearest_overlap = overlap
            valley = between
        if variance > width * tree.variances[component]:
            widest = component
            width = variance / tree.variances[component]
            centre = mean

    if clearest >= 0:
        cut = _try_cut(tree, members, paths, clearest, valley, float(_MODE), 0.0)
        if cut[0]:
            return cut
    if widest < 0 or effective < 2 * least:
        return 0, 0
    return _try_cut(tree, members, paths, widest, centre, least, tree.lineages / tree.paths.size)


@kernel
def _try_cut(
    tree: Neighbours,
    members: Integers,
    paths: Integers,
    component: int,
    at: float,
    least: float,
    per_path: float,
) -> tuple[int, int]:
    """Each side needs ``least`` effective particles, and ``per_path`` for each of its paths."""
    below = _partition(members, tree.cloud[component], at, tree.spare)
    paths_below = _partition(paths, tree.points[component], at, tree.spare)
    if _mass(tree.weights, members[:below])[1] < max(least, per_path * paths_below):
        return 0, 0
    if _mass(tree.weights, members[below:])[1] < max(least, per_path * (paths.size - paths_below)):
        return 0, 0
    return below, paths_below


@kernel
def _partition(indices: Integers, values: Floats, at: float, spare: Integers) -> int:
    """Put first those whose value is below ``at``, and count them. No branch can mispredict."""
    below = above = 0
    for i in range(indices.size):
        index = indices[i]
        is_below = values[np.uint64(index)] < at
        indices[np.uint64(below)] = spare[np.uint64(above)] = index
        below += is_below
        above += not is_below
    for i in range(above):
        indices[below + i] = spare[i]
    return below


@kernel
def survey(
    values: Floats, weights: Floats, members: Integers, stride: int
) -> tuple[float, float, float, float]:
    """The mean and variance of every ``stride``-th member, and how they look as two modes.

    The last two results are the part of the variance that lies within the modes, and the point
    midway between those. Kurtosis is at least 1 + skewness², and equal to it only for a law of two
    points (Pearson's inequality), so the excess measures the modes' width.
    """
    origin = values[members[0]]  # so that equal values have no variance at all
    total = first = second = third = fourth = 0.0
    for i in range(0, members.size, stride):
        member = np.uint64(members[i])
        weight = weights[member]
        x = values[member] - origin
        square = x * x
        total += weight
        first += weight * x
        second += weight * square
        third += weight * square * x
        fourth += weight * square * square
    mean = first / total
    variance = second / total - mean**2
    if not variance > 0:
        return origin, 0.0, 1.0, origin
    third = third / total - 3 * mean * variance - mean**3
    fourth = fourth / total - 4 * mean * third - 6 * mean**2 * variance - mean**4
    skewness = third / variance**1.5
    overlap = (fourth / variance**2 - 1 - skewness**2) / (skewness**2 + 4)
    return origin + mean, variance, overlap, origin + mean + math.sqrt(variance) * skewness / 2


def sides_of_modes(values: Floats, weights: Floats, members: Integers) -> Integers | None:
    """For each particle 0 or 1, if the values have two separate modes."""
    *_, overlap, between = survey(values, weights, members, 1)
    return (values >= between).astype(np.int64) if overlap < _WITHIN_MODES else None


@kernel
def _draw_anchors(
    tree: Neighbours, members: Integers, paths: Integers, total: float, leaf: int
) -> None:
    """Deal a leaf's particles to its paths by systematic resampling."""
    scale = paths.size / total
    dealt = 0
    reached = -tree.uniforms[leaf]
    for member in members:
        tree.leaves[member] = leaf
        tree.relevance[member] = scale * tree.weights[member]
        reached += tree.relevance[member]
        while dealt < paths.size and (dealt < reached or member == members[-1]):
            tree.anchors[paths[dealt]] = member
            dealt += 1
