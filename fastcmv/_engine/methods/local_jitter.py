"""Jitter that keeps the cloud's shape: Liu and West's (2001) move, within clusters.

The cloud is cut into clusters wherever two normal laws fit it clearly better than one, so separate
modes stay apart. In a cluster, let r be what is left of the jittered components after regression on
the others, and L Lᵀ its covariance. With bandwidth h, r becomes √(1 − h²) r + h L z, which keeps
the cluster's mean and covariance, and any linear constraint. Components of whole numbers are never
moved. A component that leans on a bound gets its former quantiles back, and any particle that
would still cross one stays where it is.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from fastcmv._engine.methods.columns import Stack, product, sample_of
from fastcmv._kernels.matrices import cholesky
from fastcmv._numba.arrays import Floats, Integers

_SAMPLE = 2048  # particles that decide the clusters; more would find lighter modes, and take longer
_MOST_CLUSTERS = 32
# The gain in log-likelihood for each particle at which a cluster is cut. Less would cut normal
# clouds by chance, and more would blur modes that are over four standard deviations apart.
_LEAST_GAIN = 0.1
_FLAT = 1e-12  # a direction with so small a part of the variance has none
_STRAY = 7.0  # standard deviations from its cluster, past which a particle is left alone
_LEANING = 0.002  # a component leans on a bound if this share of its moves would cross it
_FEWEST_FOR_QUANTILES = 100
_ROUND_BOUNDS = (-1.0, 0.0, 1.0)
_HARD_EDGE = 3.0  # an initial law that ends within so many standard deviations ends at a bound


class _Cluster(NamedTuple):
    mean: Floats
    to_residual: Floats  # from a centred state to r, with zeros for the components that stay
    root: Floats  # L


class LocalJitter:
    """Fitted to a weighted cloud ``x``, for the components ``wanted``.

    ``initial`` is a sample of the initial law, whose edges may be bounds.
    """

    def __init__(
        self, x: Floats, weights: Floats, wanted: Floats, initial: Floats, stack: Stack, rank: int
    ) -> None:
        whole = int(stack(np.array([x.shape[1]])).sum())  # MPI ranks may differ in their shares
        sample = sample_of(x, weights, min(_SAMPLE, 4 * whole), stack, rank)
        extremes = stack(np.array([x.min(axis=1), x.max(axis=1), (x != np.floor(x)).any(axis=1)]))
        lowest = extremes[:, 0].min(axis=0)
        highest = extremes[:, 1].max(axis=0)
        is_continuous = extremes[:, 2].any(axis=0) & (lowest < highest)
        self._stack = stack
        self.moved = np.flatnonzero(is_continuous & (wanted != 0))
        self._low = -_bound_above(-lowest, -initial)[:, None]
        self._high = _bound_above(highest, initial)[:, None]
        self.labels, count = _label(x, sample)
        self._clusters = [
            self._fit(x[:, members], weights[members], stack)
            for members in (np.flatnonzero(self.labels == label) for label in range(count))
        ]

    def _fit(self, x: Floats, weights: Floats, stack: Stack) -> _Cluster:
        total, *sums = stack(np.r_[weights.sum(), np.einsum("in,n->i", x, weights)]).sum(axis=0)
        mean = np.array(sums) / (total or 1.0)
        centred = x - mean[:, None]
        products = np.einsum("in,jn->ij", centred * weights, centred)
        covariance = stack(products).sum(axis=0) / (total or 1.0)
        scale = np.sqrt(covariance.diagonal())
        scale[scale <= 1e-14 * np.abs(mean)] = math.inf  # a constant, but for rounding
        correlation = covariance / np.outer(scale, scale)
        moved = self.moved
        held = np.setdiff1d(np.arange(len(x)), moved)
        to_residual = np.zeros_like(covariance)
        to_residual[moved, moved] = 1.0
        inverse = np.linalg.pinv(correlation[np.ix_(held, held)], _FLAT, hermitian=True)
        to_residual[np.ix_(moved, held)] = -correlation[np.ix_(moved, held)] @ inverse
        rows = to_residual[moved]
        variances, axes = np.linalg.eigh(rows @ correlation @ rows.T)
        root = np.zeros((len(x), len(moved)))
        root[moved] = axes * np.sqrt(np.where(variances > _FLAT, variances, 0.0))
        unscale = np.where(scale < math.inf, scale, 0.0)[:, None]
        return _Cluster(mean[:, None], unscale * to_residual / scale, unscale * root)

    def spread(self, x: Floats, z: Floats, bandwidth: float, threads: int) -> Floats:
        """New states for the very cloud that was fitted, if its weights are equal."""
        new = self._move(x, self.labels, self._balanced(x, z), bandwidth, threads)
        # Refusals alone would push the mass away from a bound, a little at every resampling.
        crosses = self._crosses(x, new)
        for label, cluster in enumerate(self._clusters):
            members = np.flatnonzero(self.labels == label)
            if members.size < _FEWEST_FOR_QUANTILES or not cluster.root.any(axis=0).all():
                continue  # a linear constraint matters more
            for i in np.flatnonzero(crosses[:, members].mean(axis=1) > _LEANING):
                bounds = self._low[i, 0], self._high[i, 0]
                new[i, members] = _with_quantiles_of(x[i, members], new[i, members], *bounds)
        return np.where(self._crosses(x, new).any(axis=0), x, new)

    def _balanced(self, x: Floats, z: Floats) -> Floats:
        """``z``, changed so that the jitter of each cluster adds no noise to its moments."""
        for label, cluster in enumerate(self._clusters):
            members = np.flatnonzero(self.labels == label)
            z[:, members] = balanced(z[:, members], x[:, members] - cluster.mean, self._stack)
        return z

    def apply(self, x: Floats, labels: Floats, z: Floats, bandwidth: float, threads: int) -> Floats:
        """New states, from a row of normals ``z`` for each component that is moved."""
        new = self._move(x, labels, z, bandwidth, threads)
        return np.where(self._crosses(x, new).any(axis=0), x, new)

    def _move(self, x: Floats, labels: Any, z: Floats, bandwidth: float, threads: int) -> Floats:
        shrinking = math.sqrt(1 - bandwidth**2) - 1
        new = x.copy()
        for label, cluster in enumerate(self._clusters):
            is_member = labels == label
            members = slice(None) if is_member.all() else np.flatnonzero(is_member)
            centred = x[:, members] - cluster.mean
            change = product(shrinking * cluster.to_residual, centred, threads)
            change += product(bandwidth * cluster.root, z[:, members], threads)
            new[:, members] += change
        return new

    def _crosses(self, x: Floats, new: Floats) -> Any:
        return ((new <= self._low) & (new < x)) | ((new >= self._high) & (new > x))


def balanced(z: Floats, centred: Floats, stack: Stack) -> Floats:
    """The normals ``z`` with mean zero, covariance one, and no correlation with ``centred``.

    They are left as they are if there are so few that they would no longer be nearly normal.
    """
    rows = np.r_[np.ones((1, z.shape[1])), centred, z]
    products = stack(np.einsum("in,jn->ij", rows, rows)).sum(axis=0)
    if products[0, 0] <= 10 * len(rows):
        return z
    products /= products[0, 0]
    factor = np.zeros_like(products)
    cholesky(factor, products, _FLAT)
    factor += np.diag(factor.diagonal() == 0)
    return product(np.linalg.inv(factor)[1 + len(centred) :], rows, 1)


def _with_quantiles_of(old: Floats, new: Floats, low: float, high: float) -> Floats:
    """``new``, in its order. Its tails may pass those of ``old``, by up to half way to a bound."""
    levels = special.ndtr(np.linspace(-2.5, 2.5, 21))
    knots = np.quantile(new, levels)
    targets = np.quantile(old, levels)
    lowest = max(targets[0] - (knots[0] - new.min()), (low + old.min()) / 2)
    highest = min(targets[-1] + (new.max() - knots[-1]), (high + old.max()) / 2)
    return np.interp(new, np.r_[new.min(), knots, new.max()], np.r_[lowest, targets, highest])


def _bound_above(highest: Floats, initial: Floats) -> Floats:
    """For each component, the nearest likely bound that no particle has passed."""
    edge = initial.max(axis=1)
    spread = initial.std(axis=1)
    is_hard = edge - initial.mean(axis=1) < _HARD_EDGE * spread
    is_kept = highest <= edge + 0.02 * spread  # a sample falls a little short of the true edge
    bound = np.where(is_hard & is_kept, np.maximum(edge, highest), math.inf)
    for value in _ROUND_BOUNDS:
        bound = np.where(highest <= value, np.minimum(bound, value), bound)
    return bound


def _label(x: Floats, sample: Floats) -> tuple[Integers, int]:
    """Each particle's cluster, or -1 for a stray, and the number of clusters."""
    labels = np.full(x.shape[1], -1)
    distinct = np.unique(np.einsum("i,in->n", np.cos(np.arange(len(x))), sample), True)[1]
    waiting = [(np.arange(x.shape[1]), x, sample[:, distinct])]
    count = 0
    while waiting:
        members, own, points = waiting.pop(0)
        cut = _best_cut(points) if count + len(waiting) + 1 < _MOST_CLUSTERS else None
        if cut is None:
            distance = np.abs(own - points.mean(axis=1)[:, None])
            reach = _STRAY * points.std(axis=1)[:, None] + 1e-12 * np.abs(points[:, :1])
            labels[members[(distance <= reach).all(axis=0)]] = count
            count += 1
            continue
        direction, level = cut
        is_below = np.einsum("i,in->n", direction, own) < level
        points_below = np.einsum("i,in->n", direction, points) < level
        waiting.append((members[is_below], own[:, is_below], points[:, points_below]))
        waiting.append((members[~is_below], own[:, ~is_below], points[:, ~points_below]))
    return labels, count


def _best_cut(points: Floats) -> tuple[Floats, float] | None:
    """A direction and a level along it, by the criterion of Kittler and Illingworth (1986).

    The directions tried are the components and the principal axes.
    """
    n = points.shape[1]
    scale = points.std(axis=1)
    varies = scale > 1e-10 * np.abs(points[:, 0])
    if n < 8 or not varies.any():
        return None
    to_standard = np.diag(1 / np.where(varies, scale, math.inf))[varies]
    standard = product(to_standard, points - points.mean(axis=1)[:, None], 1)
    variances, axes = np.linalg.eigh(np.einsum("in,jn->ij", standard, standard) / n)
    whitening = (axes / np.sqrt(np.abs(variances))).T[variances > 1e-10]
    directions = np.concatenate([np.eye(len(standard)), whitening])
    values = np.sort(product(directions, standard, 1), axis=1)

    below = np.arange(1, n)
    costs = _side_costs(values) + _side_costs(values[:, ::-1])[:, ::-1]
    costs[np.diff(values, axis=1) < 1e-5] = math.inf  # no cut between equal values
    best, at = np.unravel_index(costs.argmin(), (len(values), below.size))
    if -costs[best, at] < _LEAST_GAIN + 8 / n:
        return None
    direction = directions[best] @ to_standard
    return direction, values[best, at : at + 2].mean() + direction @ points.mean(axis=1)


def _side_costs(values: Floats) -> Floats:
    """p log(σ / p) of the first 1, 2, ... n − 1 values of each row, which have a share p."""
    n = values.shape[1]
    counts = np.arange(1, n)
    means = values[:, :-1].cumsum(axis=1) / counts
    variances = np.square(values[:, :-1]).cumsum(axis=1) / counts - means**2
    variances += 1 / counts**2  # a few points are close together by chance
    return counts / n * (0.5 * np.log(variances) - np.log(counts / n))
