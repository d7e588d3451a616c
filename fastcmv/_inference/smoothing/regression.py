"""Carry paths back over a gap by regression, which needs no density and loses no lineages.

The particles of a row, the *children*, and their parents are a weighted sample of the law of the
gap's two ends. A path that stands at s takes a child near it, its *anchor*, and goes back to

    the anchor's parent + G (s − the anchor),

where G is the slope of parents on children. That is the ensemble form of the smoother of Rauch,
Tung and Striebel (1965). It is exact for a linear-Gaussian model whatever the anchors, and for any
other model as they come close. G is fitted within the leaves of `neighbours`, and within the
parents' modes, so it is the slope inside a mode and never that from one mode to another.
"""

import math

import numpy as np

from fastcmv._inference.smoothing.neighbours import Neighbours, sides_of_modes
from fastcmv._kernels.products import add_combination, add_dot_products, products_of_rows
from fastcmv._kernels.rows import assign_affine, fill
from fastcmv._numba.arrays import Floats, Integers
from fastcmv._numba.jit import kernel

_DEPENDENT = 1e-7  # a row is a combination of others if they leave so small a part of its length
_MOST_MODAL = 4  # components of the parents whose modes are told apart; each halves the groups
# The part of the damped spread that members keep. With few members, none gives a spread of half
# the error on Lorenz-96, and all gives nearly the filter's spread.
_KEPT_SPREAD = 0.25


class ParticleRegression:
    """For weighted particles. Whole numbers stay whole, and no component leaves its range.

    Args:
        states: (rows, components, particles): all that the filter has held.
        lineages: as in `Neighbours`.
    """

    def __init__(self, states: Floats, lineages: float, rng: np.random.Generator) -> None:
        _, components, n = states.shape
        self._tree = Neighbours(components, n, lineages)
        self._rng = rng
        self._lowest = states.min(axis=(0, 2))[:, None]
        self._highest = states.max(axis=(0, 2))[:, None]

    def carry_back(
        self, points: Floats, children: Floats, parents: Floats, weights: Floats
    ) -> tuple[Floats, Integers]:
        """Where the paths stand a row earlier, and their anchors. Clouds are (components, N)."""
        tree = self._tree
        count = tree.find(children, weights, points, self._rng)
        groups = tree.leaves
        modes = (sides_of_modes(values, weights, tree.members) for values in parents)
        for sides in [each for each in modes if each is not None][:_MOST_MODAL]:
            groups = 2 * groups + sides
            count *= 2
        responses = _centred(parents, groups, count, tree.relevance)
        predictors = _centred(children, groups, count, tree.relevance)
        changes = _predict(responses, predictors, points - children.take(tree.anchors, axis=1))

        starts = parents.take(tree.anchors, axis=1)
        points = self._within_range(starts + changes)
        whole = [i for i, values in enumerate(parents) if _is_whole(values)]
        if whole:
            points[whole] = starts[whole] + _round(points[whole] - starts[whole], responses[whole])
        return self._within_range(points), tree.anchors

    def _within_range(self, points: Floats) -> Floats:
        return points.clip(self._lowest, self._highest, out=points)


def carry_members_back(points: Floats, children: Floats, parents: Floats, damping: float) -> Floats:
    """For ``method="kalman"``: each path's anchor is its own member.

    ``damping`` takes inflation out of the correction and the spread: see `MarkovState`.
    """
    mean = parents.mean(axis=1, keepdims=True)
    anomalies = parents - mean
    n = children.shape[1]
    predictors = _centred(children, np.zeros(n, np.int64), 1, np.ones(n))
    changes = _predict(anomalies, predictors, points - children)
    return mean + damping * (anomalies + changes) + _KEPT_SPREAD * (1 - damping) * anomalies


def _round(changes: Floats, anomalies: Floats) -> Floats:
    """To whole numbers that keep any total which the parents keep, such as S + I + R."""
    changes = changes.round()
    unexplained = changes.copy()
    _orthonormalise(anomalies, unexplained)
    return changes - unexplained.round()


@kernel
def _is_whole(values: Floats) -> bool:
    for value in values:  # noqa: SIM110, since Numba has no generator expressions
        if value != np.floor(value):
            return False
    return True


@kernel(allocates=True)
def _centred(cloud: Floats, groups: Integers, count: int, weights: Floats) -> Floats:
    """√weight × each particle's distance from its group's mean: zero if a group is constant."""
    masses = np.zeros(count)
    some_member = np.zeros(count, np.int64)
    for i in range(groups.size):
        if weights[i]:
            masses[groups[i]] += weights[i]
            some_member[groups[i]] = i
    roots = np.sqrt(weights)
    centred = np.empty(cloud.shape)
    for component in range(len(cloud)):
        values = cloud[component]
        row = centred[component]
        means = np.zeros(count)
        for i in range(groups.size):
            group = np.uint64(groups[i])
            row[i] = values[i] - values[np.uint64(some_member[group])]
            means[group] += weights[i] * row[i]
        for j in range(count):
            means[j] = means[j] / masses[j] if masses[j] else 0.0
        for i in range(groups.size):
            row[i] = roots[i] * (row[i] - means[np.uint64(groups[i])])
    return centred


def _predict(responses: Floats, predictors: Floats, offsets: Floats) -> Floats:
    """G offsets, for the least-squares G in responses = G predictors. Overwrites the last two.

    G itself is never formed, so with few particles the cost is linear in the components.
    """
    basis, coordinates = _orthonormalise(predictors, offsets)
    return _combine(products_of_rows(responses, basis), coordinates)


def slopes(responses: Floats, predictors: Floats) -> Floats:
    """G itself. Overwrites the predictors."""
    return _predict(responses, predictors, np.eye(len(predictors)))


@kernel(allocates=True)
def _combine(coefficients: Floats, rows: Floats) -> Floats:
    """coefficients @ rows"""
    combinations = np.zeros((len(coefficients), rows.shape[1]))
    for i in range(len(coefficients)):
        add_combination(combinations[i], 1.0, coefficients[i], rows)
    return combinations


@kernel(allocates=True)
def _orthonormalise(rows: Floats, offsets: Floats) -> tuple[Floats, Floats]:
    """A basis of ``rows`` by Gram and Schmidt's method, and the same combinations of ``offsets``.

    A row of ``offsets`` is left as zero, unless its row depends on earlier ones. It then holds what
    that dependence does not explain.
    """
    components, n = rows.shape
    basis = np.empty((min(components, n), n))
    coordinates = np.empty((len(basis), offsets.shape[1]))
    rank = 0
    for component in range(components):
        row = rows[component]
        offset = offsets[component]
        original = length = _length(row)
        for _ in range(2):  # a second pass mends what cancellation has cost the first
            before = length
            overlaps = np.zeros(rank)
            add_dot_products(overlaps, row, basis)
            add_combination(row, -1.0, overlaps, basis)
            add_combination(offset, -1.0, overlaps, coordinates)
            length = _length(row)
            if length > 0.01 * before:
                break
        if length > _DEPENDENT * original and rank < len(basis):
            assign_affine(basis[rank], 0.0, 1 / length, row)
            assign_affine(coordinates[rank], 0.0, 1 / length, offset)
            fill(offset, 0.0)
            rank += 1
    return basis[:rank], coordinates[:rank]


@kernel(sums=True)
def _length(row: Floats) -> float:
    square = 0.0
    for i in range(row.size):
        square += row[i] * row[i]
    return math.sqrt(square)
