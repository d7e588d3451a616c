"""From near the maximum to the maximum, by one fitted surface after another."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastcmv._inference.fitting.likelihood import Likelihood
from fastcmv._inference.fitting.parameters import Box
from fastcmv._inference.fitting.surface import Region, Surface
from fastcmv._numba.arrays import Floats

_ROUNDS = 30
_REPEATS = 12  # runs at one point, to measure the noise
_FINAL_RUNS = 1200  # at a noise of 1; they give the standard errors to about 10 %


class Summit(NamedTuple):
    point: Floats
    covariance: Floats
    side: NDArray[np.int64]
    repeats: Floats  # log-likelihoods at the point
    settled: bool


def climb(
    likelihood: Likelihood, box: Box, start: Floats, spread: Floats, rng: np.random.Generator
) -> Summit:
    """Move and reshape a region until the peak is in its middle and the surface falls across it.

    Every run has a seed of its own, so the surface averages the filter's noise out.
    """
    d = len(start)
    region = Region.around(start, 2 * np.linalg.cholesky(spread), np.zeros(d), box)
    repeats = _repeat(likelihood, start, rng)
    seen, scores, near = np.empty((0, d)), np.empty(0), False
    covariance, side = np.full((d, d), np.nan), np.zeros(d, np.int64)
    for _ in range(_ROUNDS):
        noise = _noise(repeats)
        wanted, count = _plan(d, noise, near, bool(side.any()))
        points, earlier = region.draw(count, box, rng), region.holds(seen)
        seen, scores = np.r_[seen, points], np.r_[scores, likelihood.at_each(points, rng)]
        rows = np.flatnonzero(np.r_[earlier, np.ones(count, bool)])
        rows = rows[_usable(scores[rows])]
        if len(rows) < max(count / 4, 2 * Surface.unknowns(d)):
            region = region.shrunk(3)
            continue
        surface = Surface(region, seen[rows], scores[rows], noise)
        peak = surface.peak(box, wanted)
        share, point, repeats = _approach(likelihood, region.centre, peak.point, repeats, rng)
        # The filter may fail on a bound itself, as it does for a noise of zero.
        arrived = share >= (0.99 if peak.side.any() else 1)
        covariance, side = surface.covariance(peak, wanted), peak.side * arrived
        region, change = surface.next_region(peak._replace(point=point), box, wanted)
        region = region if share >= 0.99 else region.shrunk(2)
        if near and arrived and peak.distance < 0.4 and change < 1.6:
            return Summit(point, covariance, side, repeats, not _at_edge(scores[-count:], repeats))
        near = arrived and peak.distance < 0.6 and change < 1.8
    return Summit(region.centre, covariance, side, repeats, False)


def _at_edge(around: Floats, repeats: Floats) -> bool:
    """Whether the filter fails far more often around a point than at it, so no surface fits."""
    return np.isfinite(around).mean() < 0.95 * (len(repeats) / _REPEATS) ** 2


def _plan(d: int, noise: float, near: bool, on_bound: bool) -> tuple[float, int]:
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


def _approach(
    likelihood: Likelihood, old: Floats, new: Floats, before: Floats, rng: np.random.Generator
) -> tuple[float, Floats, Floats]:
    """The share of the way that can be gone without going down, the point there and its values."""
    for share in (1.0, 0.99, 0.5, 0.2):
        point = new if share == 1 else old + share * (new - old)
        values = _repeat(likelihood, point, rng)
        if len(values) > 1 and values.mean() > before.mean() - 0.3 - 1.2 * _noise(before):
            return share, point, values
    return 0.0, old, before


def _usable(values: Floats) -> NDArray[np.bool_]:
    """Leave out failures, and the cliffs beside them, which no quadratic can follow."""
    finite = values[np.isfinite(values)]
    middle, high = np.quantile(finite, [0.5, 0.95]) if finite.size else (math.inf, math.inf)
    return values >= middle - 5 * (high - middle) - 0.5
