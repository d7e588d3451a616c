"""A smooth surface through noisy log-likelihoods, and the region that it is fitted on."""

import dataclasses
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastcmv._inference.fitting.parameters import Box
from fastcmv._numba.arrays import Floats

_MOST_SKEW = 2.0


def _warp(t: Floats, skew: Floats) -> Floats:
    """log(1 + skew t) / skew, which is t for no skew, and infinite beyond its pole."""
    skew = np.where(skew == 0, 1e-100, skew)
    with np.errstate(divide="ignore"):
        return np.log1p(np.maximum(skew * t, -1.0)) / skew


def _unwarp(w: Floats, skew: Floats) -> Floats:
    skew = np.where(skew == 0, 1e-100, skew)
    return np.expm1(skew * w) / skew


@dataclasses.dataclass(frozen=True)
class Region:
    """The points centre + width · unwarp(shape · z), for z in the unit ball.

    The warp lets each axis be anything from linear to logarithmic. The likelihood of a variance,
    say, is far from quadratic in the variance but close to it in the logarithm.
    """

    centre: Floats
    width: Floats
    shape: Floats  # with rows of length 1
    skew: Floats

    @classmethod
    def around(cls, centre: Floats, root: Floats, bend: Floats, box: Box) -> "Region":
        """``root`` and ``bend`` are the shape and the skew in the parameters' own units."""
        lengths = np.linalg.norm(root, axis=1)
        width = np.minimum(lengths, (box.upper - box.lower) / 2)
        skew = (bend * width).clip(-_MOST_SKEW, _MOST_SKEW)
        return cls(centre, width, root / lengths[:, None], skew)

    def shrunk(self, factor: float) -> "Region":
        return Region(self.centre, self.width / factor, self.shape, self.skew / factor)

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
    firmness: Floats  # the curvature in z, with the pull against the bounds counted in


class Surface:
    """A quadratic in the region's warped coordinates. The skews are fitted with it."""

    def __init__(self, region: Region, points: Floats, values: Floats, noise: float) -> None:
        from scipy.optimize import least_squares

        self.region, d = region, len(region.centre)
        self._to_z, self._pairs = np.linalg.inv(region.shape), np.triu_indices(d)
        t, values = (points - region.centre) / region.width, values - values.max()

        def misfit(skew: Floats) -> Floats:
            # The last entries hold at zero a skew that the values do not show.
            return np.concatenate([self._regress(t, values, skew)[2], (noise + 1e-3) * skew])

        reach = np.maximum([t.max(axis=0), -t.min(axis=0)], 1 / _MOST_SKEW)
        low, high = -0.95 / reach[0], 0.95 / reach[1]
        first = region.skew.clip(0.9 * low, 0.9 * high)
        self.skew = least_squares(misfit, first, bounds=(low, high), ftol=1e-4, max_nfev=20).x
        terms, coefficients, residuals = self._regress(t, values, self.skew)
        upper = np.zeros((d, d))
        upper[self._pairs] = coefficients[d + 1 :]
        self.gradient, self.curvature = coefficients[1 : d + 1], -(upper + upper.T)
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
        """The firmness's principal values in a subspace, their standard errors and directions."""
        values, vectors = np.linalg.eigh(basis.T @ peak.firmness @ basis)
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
        side, z = top.active_mask.astype(np.int64), self._to_z @ top.x
        point = (region.centre + region.width * _unwarp(top.x, self.skew)).clip(
            box.lower, box.upper
        )
        point = np.select([side < 0, side > 0], [box.lower, box.upper], point)
        push = np.abs(side) * (self._to_z.T @ (self.gradient - self.curvature @ z))
        walls = (region.shape.T * (4 * push**2 / wanted)) @ region.shape
        slope = region.width * np.exp(self.skew * top.x)
        return Peak(point, float(np.linalg.norm(z)), side, slope, self.curvature + walls)

    def next_region(self, peak: Peak, box: Box, wanted: float) -> tuple[Region, float]:
        """One around the peak with nearly the wanted curvature, and the factor it changed by."""
        region = self.region
        values, errors, vectors = self._axes(peak, np.eye(len(peak.point)))
        sure = np.abs(values) - 1.5 * errors  # else noise would hold a tiny region at its size
        factors = np.sqrt(wanted / sure.clip(wanted / 9, wanted * 9))
        root = peak.slope[:, None] * (region.shape @ (vectors * factors))
        moved = Region.around(peak.point, root, self.skew / peak.slope, box)
        change = self._to_z @ ((moved.width / peak.slope)[:, None] * moved.shape)
        return moved, float(np.exp(np.abs(np.log(np.linalg.svdvals(change))).max()))

    def covariance(self, peak: Peak, wanted: float) -> Floats:
        """The inverse curvature, with the parameters on a bound held there.

        Those have NaN, and those along which the surface does not clearly fall have infinity.
        """
        shape, held = self.region.shape, peak.side != 0
        along_bounds = np.linalg.svd(shape * held[:, None])[2][held.sum() :].T
        values, errors, vectors = self._axes(peak, along_bounds)
        flat = values < 4 * errors + 1e-6
        moves = peak.slope[:, None] * (shape @ vectors[:, ~flat])
        covariance = (moves / values[~flat]) @ moves.T
        drift = np.linalg.norm(shape @ vectors[:, flat], axis=1)
        loose = drift > drift.max() / 2
        loose |= held & ((shape @ peak.firmness @ shape.T).diagonal() < wanted / 4)
        covariance[loose | held] = covariance[:, loose | held] = np.nan
        covariance[loose, loose] = np.inf
        return covariance
