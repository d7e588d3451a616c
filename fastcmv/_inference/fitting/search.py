"""The search for the maximum of a noisy log-likelihood, in two stages.

`locate` finds the neighbourhood of the maximum from a poor start. `refine` then fits quadratic
surfaces through many runs (response surfaces; Box and Wilson, 1951), which place the maximum and
give the curvature there. Throughout, d is the number of free parameters.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastcmv._inference.fitting.likelihood import Likelihood
from fastcmv._inference.fitting.parameters import Box
from fastcmv._numba.arrays import Floats

_MAX_GENERATIONS = 200  # of `locate`; only a search that never levels off reaches it
_WIDENINGS = 6  # generations that may fail entirely before the model counts as broken
_MAX_STEP = 3.0  # of one coordinate in `locate`: a factor of 20 in a scale parameter
_MAX_ROUNDS = 30  # surfaces that `refine` may fit before it reports no convergence
_REPEATS = 12  # runs at one point; they measure the noise to about 20 %
_FINAL_RUNS = 1200  # at a noise of 1; they give the standard errors to about 10 %
_MAX_SKEW = 2.0  # of a region's axis: more would crowd the points against one end


def locate(likelihood: Likelihood, box: Box, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """A good point at which the filter works, and the covariance of the steps around it.

    This is an evolution strategy with covariance adaptation (CMA-ES; Hansen and Ostermeier, 2001).
    It uses only the ranks of the values, so failures, cliffs and the huge noise far from the
    maximum do it no harm.
    """
    centre, steps = box.first_guess()
    strategy = _EvolutionStrategy(centre, steps)
    levels: list[float] = []  # the median of the better half, for each generation
    window = 3 + len(centre) // 2  # generations over which progress is judged
    best = None
    for generation in range(_MAX_GENERATIONS):
        normals, tried = strategy.propose(rng)
        values = likelihood.at_each(box.point(tried), rng)
        order = np.argsort(-values, kind="stable")[: np.isfinite(values).sum()]
        if not order.size:
            if best is None and generation >= _WIDENINGS:
                raise likelihood.give_up()
            strategy.step *= 1.6 if best is None else 0.5
            continue
        best = tried[order[0]]
        strategy.learn(normals[order])
        levels.append(np.median(values[order[: len(values) // 2]]))
        recent = levels[-window:]
        earlier = levels[-2 * window : -window]
        if len(earlier) == window and abs(np.median(recent) - np.median(earlier)) < 0.5:
            break  # a gain of 0.5 is one standard error, which `refine` covers
        if len(levels) > 4 * window and max(levels[-3 * window :]) < max(levels[: -3 * window]):
            break  # only noise is left
    assert best is not None
    root = box.slope(best)[:, None] * strategy.step * strategy.root
    return box.point(best), root @ root.T + np.diag((1e-5 * box.size) ** 2)


class _EvolutionStrategy:
    """A normal law, centre + step · root · z, that follows its best draws."""

    def __init__(self, centre: Floats, steps: Floats) -> None:
        self.centre = centre
        self.root = np.diag(steps)
        self.step = 1.0
        self._size = 12 + 4 * len(centre)
        self._path = np.zeros(len(centre))

    def propose(self, rng: np.random.Generator) -> tuple[Floats, Floats]:
        normals = rng.standard_normal((self._size, len(self.centre)))
        return normals, self.centre + self.step * normals @ self.root.T

    def learn(self, ranked: Floats) -> None:
        """From the normals of the draws that worked, the best first."""
        chosen = ranked[: self._size // 2]
        d = len(self.centre)
        weights = np.log((len(chosen) + 0.5) / np.arange(1, len(chosen) + 1))
        weights /= weights.sum()
        count = 1 / (weights @ weights)
        shift = weights @ chosen
        self.centre = self.centre + self.step * self.root @ shift
        rate = min(0.5, 2 * count / ((d + 2) ** 2 + count))
        shape = (1 - rate) * np.eye(d) + rate * (chosen.T * weights) @ chosen
        values, vectors = np.linalg.eigh(shape)
        self.root = self.root @ (vectors * np.sqrt(values)) @ vectors.T
        # Shifts that keep to one direction lengthen the step; shifts that cancel shorten it.
        memory = (count + 2) / (d + count + 5)
        self._path = (1 - memory) * self._path + math.sqrt(memory * (2 - memory) * count) * shift
        self.step *= math.exp(min(0.7, memory / 3 * (self._path @ self._path / d - 1)))
        excess = self.step * np.linalg.norm(self.root, axis=1) / _MAX_STEP
        self.root /= np.maximum(1, excess)[:, None]


class Optimum(NamedTuple):
    """The maximum that `refine` found."""

    point: Floats
    covariance: Floats
    side: NDArray[np.int64]  # -1 or 1 for a coordinate on its lower or upper bound, else 0
    repeats: Floats  # log-likelihoods at the point
    converged: bool


def refine(
    likelihood: Likelihood, box: Box, start: Floats, spread: Floats, rng: np.random.Generator
) -> Optimum:
    """Move and reshape a region until the peak is in its middle and the surface falls across it.

    Every run has a seed of its own, so the surface averages the filter's noise out.
    """
    d = len(start)
    region = TrustRegion.around(start, 2 * np.linalg.cholesky(spread), np.zeros(d), box)
    repeats = _repeat(likelihood, start, rng)
    seen = np.empty((0, d))
    scores = np.empty(0)
    near = False
    covariance = np.full((d, d), np.nan)
    side = np.zeros(d, np.int64)
    for _ in range(_MAX_ROUNDS):
        noise = _noise(repeats)
        wanted, count = _plan_round(d, noise, near, bool(side.any()))
        points = region.draw(count, box, rng)
        earlier = region.holds(seen)
        seen = np.r_[seen, points]
        scores = np.r_[scores, likelihood.at_each(points, rng)]
        rows = np.flatnonzero(np.r_[earlier, np.ones(count, bool)])
        rows = rows[_usable(scores[rows])]
        if len(rows) < max(count / 4, 2 * Surface.unknowns(d)):
            region = region.shrunk(3)
            continue
        surface = Surface(region, seen[rows], scores[rows], noise)
        peak = surface.peak(box, wanted)
        fraction, point, repeats = _line_search(likelihood, region.centre, peak.point, repeats, rng)
        # The filter may fail on a bound itself, as it does for a noise of zero.
        arrived = fraction >= (0.99 if peak.side.any() else 1)
        covariance = surface.covariance(peak, wanted)
        side = peak.side * arrived
        region, change = surface.next_region(peak._replace(point=point), box, wanted)
        region = region if fraction >= 0.99 else region.shrunk(2)
        # Two rounds running must put the peak well inside a region that hardly changes size.
        if near and arrived and peak.distance < 0.4 and change < 1.6:
            return Optimum(
                point, covariance, side, repeats, not _fails_nearby(scores[-count:], repeats)
            )
        near = arrived and peak.distance < 0.6 and change < 1.8
    return Optimum(region.centre, covariance, side, repeats, False)


def _fails_nearby(around: Floats, repeats: Floats) -> bool:
    """Whether the filter fails far more often around a point than at it, so no surface fits."""
    return np.isfinite(around).mean() < 0.95 * (len(repeats) / _REPEATS) ** 2


def _plan_round(d: int, noise: float, near: bool, on_bound: bool) -> tuple[float, int]:
    """The curvature to aim at in the region's own coordinates, and the number of runs.

    The fall across a wide region stands clear of the noise, but is not quadratic. So the points
    lie within about one standard error, and more noise is met mostly with more runs.
    """
    variance = max(0.7 * math.sqrt(noise), 0.15)
    count = Surface.unknowns(d) * (7 + 10 * min(noise, 1.0))
    count = max(count, near * _FINAL_RUNS * min(noise, 2.0))
    return (d + 2) * variance, int(count) * (2 if on_bound else 1)  # half a region shows less


def _noise(repeats: Floats) -> float:
    return float(repeats.std()) if len(repeats) > 1 else 1.0


def _repeat(likelihood: Likelihood, point: Floats, rng: np.random.Generator) -> Floats:
    """The values of those runs that work, or a lone minus infinity."""
    values = likelihood.at_each(np.tile(point, (_REPEATS, 1)), rng)
    return values[np.isfinite(values)] if np.isfinite(values).any() else values[:1]


def _line_search(
    likelihood: Likelihood, old: Floats, new: Floats, before: Floats, rng: np.random.Generator
) -> tuple[float, Floats, Floats]:
    """How far towards ``new`` one can go without going down, the point there and its values."""
    for fraction in (1.0, 0.99, 0.5, 0.2):
        point = new if fraction == 1 else old + fraction * (new - old)
        values = _repeat(likelihood, point, rng)
        if len(values) > 1 and values.mean() > before.mean() - 0.3 - 1.2 * _noise(before):
            return fraction, point, values
    return 0.0, old, before


def _usable(values: Floats) -> NDArray[np.bool_]:
    """Leave out failures, and the cliffs beside them, which no quadratic can follow."""
    finite = values[np.isfinite(values)]
    middle, high = np.quantile(finite, [0.5, 0.95]) if finite.size else (math.inf, math.inf)
    return values >= middle - 5 * (high - middle) - 0.5


def _warp(t: Floats, skew: Floats) -> Floats:
    """log(1 + skew t) / skew, which is t for no skew, and infinite beyond its pole."""
    skew = np.where(skew == 0, 1e-100, skew)
    with np.errstate(divide="ignore"):
        return np.log1p(np.maximum(skew * t, -1.0)) / skew


def _unwarp(w: Floats, skew: Floats) -> Floats:
    skew = np.where(skew == 0, 1e-100, skew)
    return np.expm1(skew * w) / skew


@dataclasses.dataclass(frozen=True)
class TrustRegion:
    """The points centre + width · unwarp(shape · z), for z in the unit ball.

    The warp lets each axis be anything from linear to logarithmic. The likelihood of a variance,
    say, is far from quadratic in the variance but close to it in the logarithm.
    """

    centre: Floats
    width: Floats
    shape: Floats  # with rows of length 1
    skew: Floats

    @classmethod
    def around(cls, centre: Floats, root: Floats, bend: Floats, box: Box) -> "TrustRegion":
        """``root`` and ``bend`` are the shape and the skew in the parameters' own units."""
        lengths = np.linalg.norm(root, axis=1)
        width = np.minimum(lengths, (box.upper - box.lower) / 2)
        skew = (bend * width).clip(-_MAX_SKEW, _MAX_SKEW)
        return cls(centre, width, root / lengths[:, None], skew)

    def shrunk(self, factor: float) -> "TrustRegion":
        return TrustRegion(self.centre, self.width / factor, self.shape, self.skew / factor)

    def holds(self, points: Floats) -> NDArray[np.bool_]:
        warped = _warp((points - self.centre) / self.width, self.skew).clip(-2, 2)
        return np.linalg.norm(np.linalg.solve(self.shape, warped.T), axis=0) <= 1

    def draw(self, count: int, box: Box, rng: np.random.Generator) -> Floats:
        """Points spread evenly over the part that is in the box."""
        d = len(self.centre)
        z = rng.standard_normal((8 * count, d + 2))
        z = (z / np.linalg.norm(z, axis=1, keepdims=True))[:, :d]
        points = self.centre + self.width * _unwarp(z @ self.shape.T, self.skew)
        clipped = points.clip(box.lower, box.upper)
        return clipped[np.argsort((clipped != points).any(axis=1), kind="stable")[:count]]


class Peak(NamedTuple):
    """The top of a surface, within the box and a step of about the region's radius."""

    point: Floats
    distance: float  # from the region's centre, in radii
    side: NDArray[np.int64]  # -1 or 1 for a coordinate on its lower or upper bound, else 0
    slope: Floats  # of each parameter in its warped coordinate
    effective_curvature: Floats  # the curvature in z, with the pull against the bounds counted in


class Surface:
    """A quadratic in the region's warped coordinates. The skews are fitted with it."""

    def __init__(self, region: TrustRegion, points: Floats, values: Floats, noise: float) -> None:
        from scipy.optimize import least_squares

        self.region = region
        d = len(region.centre)
        self._to_z = np.linalg.inv(region.shape)
        self._pairs = np.triu_indices(d)
        t = (points - region.centre) / region.width
        values = values - values.max()

        def misfit(skew: Floats) -> Floats:
            # The last entries hold at zero a skew that the values do not show.
            return np.concatenate([self._regress(t, values, skew)[2], (noise + 1e-3) * skew])

        reach = np.maximum([t.max(axis=0), -t.min(axis=0)], 1 / _MAX_SKEW)
        low = -0.95 / reach[0]
        high = 0.95 / reach[1]
        first = region.skew.clip(0.9 * low, 0.9 * high)
        self.skew = least_squares(misfit, first, bounds=(low, high), ftol=1e-4, max_nfev=20).x
        terms, coefficients, residuals = self._regress(t, values, self.skew)
        upper = np.zeros((d, d))
        upper[self._pairs] = coefficients[d + 1 :]
        self.gradient = coefficients[1 : d + 1]
        self.curvature = -(upper + upper.T)
        scatter = residuals @ residuals / (len(values) - len(coefficients))
        self._quadratic_covariance = scatter * np.linalg.pinv(terms.T @ terms)[d + 1 :, d + 1 :]

    @staticmethod
    def unknowns(d: int) -> int:
        return (d + 1) * (d + 2) // 2 + d

    def _regress(self, t: Floats, values: Floats, skew: Floats) -> tuple[Floats, Floats, Floats]:
        z = _warp(t, skew) @ self._to_z.T
        terms = np.column_stack([np.ones(len(z)), z, z[:, self._pairs[0]] * z[:, self._pairs[1]]])
        coefficients = np.linalg.lstsq(terms, values)[0]
        return terms, coefficients, values - terms @ coefficients

    def _axes(self, peak: Peak, basis: Floats) -> tuple[Floats, Floats, Floats]:
        """The peak's principal curvatures in a subspace, their standard errors and directions."""
        values, vectors = np.linalg.eigh(basis.T @ peak.effective_curvature @ basis)
        vectors = basis @ vectors
        loads = 2 * vectors[self._pairs[0]] * vectors[self._pairs[1]]
        variances = (loads * (self._quadratic_covariance @ loads)).sum(axis=0)
        return values, np.sqrt(np.abs(variances)), vectors

    def peak(self, box: Box, wanted: float) -> Peak:
        """``wanted`` is the curvature in z of a region of the right size."""
        from scipy.optimize import lsq_linear

        region = self.region
        values, vectors = np.linalg.eigh(self.curvature)
        pull = vectors.T @ self.gradient
        roots = np.sqrt(np.maximum(values, np.abs(pull)).clip(0.05 * wanted))  # steps of 1 at most
        ends = _warp((np.array([box.lower, box.upper]) - region.centre) / region.width, self.skew)
        matrix = (vectors * roots).T @ self._to_z
        top = lsq_linear(matrix, pull / roots, tuple(ends), method="bvls")
        side = top.active_mask.astype(np.int64)
        z = self._to_z @ top.x
        point = region.centre + region.width * _unwarp(top.x, self.skew)
        point = point.clip(box.lower, box.upper)
        point = np.select([side < 0, side > 0], [box.lower, box.upper], point)
        push = np.abs(side) * (self._to_z.T @ (self.gradient - self.curvature @ z))
        from_bounds = (region.shape.T * (4 * push**2 / wanted)) @ region.shape
        slope = region.width * np.exp(self.skew * top.x)
        return Peak(point, float(np.linalg.norm(z)), side, slope, self.curvature + from_bounds)

    def next_region(self, peak: Peak, box: Box, wanted: float) -> tuple[TrustRegion, float]:
        """One around the peak with nearly the wanted curvature, and the factor it changed by."""
        region = self.region
        values, errors, vectors = self._axes(peak, np.eye(len(peak.point)))
        sure = np.abs(values) - 1.5 * errors  # else noise would hold a tiny region at its size
        factors = np.sqrt(wanted / sure.clip(wanted / 9, wanted * 9))
        root = peak.slope[:, None] * (region.shape @ (vectors * factors))
        moved = TrustRegion.around(peak.point, root, self.skew / peak.slope, box)
        change = self._to_z @ ((moved.width / peak.slope)[:, None] * moved.shape)
        return moved, float(np.exp(np.abs(np.log(np.linalg.svdvals(change))).max()))

    def covariance(self, peak: Peak, wanted: float) -> Floats:
        """The inverse curvature, with the parameters on a bound held there.

        Those have NaN, and those along which the surface does not clearly fall have infinity.
        """
        shape = self.region.shape
        held = peak.side != 0
        along_bounds = np.linalg.svd(shape * held[:, None])[2][held.sum() :].T
        values, errors, vectors = self._axes(peak, along_bounds)
        flat = values < 4 * errors + 1e-6
        moves = peak.slope[:, None] * (shape @ vectors[:, ~flat])
        covariance = (moves / values[~flat]) @ moves.T
        drift = np.linalg.norm(shape @ vectors[:, flat], axis=1)
        undetermined = drift > drift.max() / 2
        undetermined |= held & (
            (shape @ peak.effective_curvature @ shape.T).diagonal() < wanted / 4
        )
        covariance[undetermined | held] = covariance[:, undetermined | held] = np.nan
        covariance[undetermined, undetermined] = np.inf
        return covariance
