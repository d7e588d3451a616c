"""From near the maximum to the maximum, by one fitted surface after another."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastcmv.inference.likelihood import Likelihood
from fastcmv.inference.parameters import Box
from fastcmv.inference.surface import Region, Surface
from fastcmv.kernels.arrays import Floats

_ROUNDS = 30
_REPEATS = 12  # runs at one point, to measure the noise
_FINAL_RUNS = 500  # give the standard errors to a few percent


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
    usual, near = 7 * Surface.unknowns(d), False
    covariance, side = np.full((d, d), np.nan), np.zeros(d, np.int64)
    for _ in range(_ROUNDS):
        noise = float(repeats.std()) if len(repeats) > 1 else 1.0
        # In standard errors squared: wide enough for the fall to stand clear of the noise.
        variance = min(max(2 * noise, 0.2), max(2.0, noise))
        wanted = (d + 2) * variance
        count = max(usual, int(near * _FINAL_RUNS * min(2.0, 2 * noise / variance) ** 2))
        count *= 2 if side.any() else 1  # half a region shows less
        points = region.draw(count, box, rng)
        values = likelihood.at_each(points, rng)
        kept = _usable(values)
        if kept.sum() < max(count / 4, 2 * Surface.unknowns(d)):
            region = Region(region.centre, region.width / 3, region.shape, region.skew / 3)
            continue
        surface = Surface(region, points[kept], values[kept], noise)
        peak = surface.peak(box, wanted)
        share, point, repeats = _approach(likelihood, region.centre, peak.point, repeats, rng)
        # The filter may fail on a bound itself, as it does for a noise of zero.
        arrived = share >= (0.99 if peak.side.any() else 1)
        covariance, side = surface.covariance(peak, wanted), peak.side * arrived
        region, change = surface.next_region(peak._replace(point=point), box, wanted)
        if near and arrived and peak.distance < 0.4 and change < 1.6:
            return Summit(point, covariance, side, repeats, True)
        near = arrived and peak.distance < 0.6 and change < 1.8
    return Summit(region.centre, covariance, side, repeats, False)


def _repeat(likelihood: Likelihood, point: Floats, rng: np.random.Generator) -> Floats:
    """The values of those runs that work, or a lone minus infinity."""
    values = likelihood.at_each(np.tile(point, (_REPEATS, 1)), rng)
    return values[np.isfinite(values)] if np.isfinite(values).any() else values[:1]


def _approach(
    likelihood: Likelihood, old: Floats, new: Floats, before: Floats, rng: np.random.Generator
) -> tuple[float, Floats, Floats]:
    """The share of the way that can be gone before any cliff, the point there and its values."""
    for share in (1.0, 0.99, 0.5, 0.2):
        point = new if share == 1 else old + share * (new - old)
        values = _repeat(likelihood, point, rng)
        if values.max() > before.min() - 2:
            return share, point, values
    return 0.0, old, before


def _usable(values: Floats) -> NDArray[np.bool_]:
    """Leave out failures, and the cliffs beside them, which no quadratic can follow."""
    finite = values[np.isfinite(values)]
    middle, high = np.quantile(finite, [0.5, 0.95]) if finite.size else (math.inf, math.inf)
    return values >= middle - 5 * (high - middle) - 0.5
