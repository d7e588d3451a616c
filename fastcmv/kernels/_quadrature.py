"""Integrals of a continuous distribution function G: between points, and over a whole tail."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastcmv._numba.arrays import Floats

Curve = Callable[[Any], Any]

_TOLERANCE = 1e-13  # of each piece, relative to the law's width or to the piece's own area
_MAX_PIECES = 100_000  # more than this are chasing the noise of an inexact function
_INNER_NODES = 0.5 + math.sqrt(3 / 28) * np.array([[-1.0], [0.0], [1.0]])  # of Lobatto's rule
_GAUSS_NODES, _GAUSS_WEIGHTS = np.polynomial.legendre.leggauss(24)

# Many of SciPy's tails are computed as 1 - cdf. They are multiples of _ROUNDING, and so lose their
# digits as they fall. From _FEW_DIGITS down the density takes over. If it cannot, a power law is
# read off G at _LAST_DIGITS, and below _NO_DIGITS nothing is left to read.
_ROUNDING = 2.0**-53
_FEW_DIGITS = 1e-6
_LAST_DIGITS = 1e-9
_NO_DIGITS = 1e-14
# An exact tail is followed this many doublings before a power law may continue it: beyond any scale
# of the law's own, yet short of 1e154, where the squares in SciPy's formulas overflow.
_FAR_DOUBLINGS = 256
_FURTHEST = 1e300
_LEAST_HEIGHT = 1e-280


class Law(NamedTuple):
    """A distribution's functions, under SciPy's names, and the ends of its support."""

    cdf: Curve
    sf: Curve
    ppf: Curve
    isf: Curve
    pdf: Curve
    low: float
    high: float

    def mirrored(self) -> "Law":
        """The law of -X."""
        return Law(
            cdf=lambda x: self.sf(-x),
            sf=lambda x: self.cdf(-x),
            ppf=lambda p: -self.isf(p),
            isf=lambda p: -self.ppf(p),
            pdf=lambda x: self.pdf(-x),
            low=-self.high,
            high=-self.low,
        )


def integrate_between(cdf: Curve, cuts: Floats, width: float) -> Floats:
    """The integral from each cut to the next, with all the pieces in each call of ``cdf``.

    A piece is halved until Lobatto's rule of five points agrees with Simpson's.
    """
    areas = np.zeros(cuts.size - 1)
    heights = cdf(cuts)
    interval = np.arange(areas.size)  # that each piece belongs to
    pieces = np.array([cuts[:-1], cuts[1:], heights[:-1], heights[1:]])
    while interval.size:
        left, right, low, high = pieces
        nodes = left + (right - left) * _INNER_NODES
        early, middle, late = cdf(nodes)
        lobatto = (right - left) * (9 * (low + high) + 49 * (early + late) + 64 * middle) / 180
        simpson = (right - left) * (low + high + 4 * middle) / 6
        rounding = np.abs(np.spacing(nodes[1]) * (high - low))  # of the nodes themselves
        rough = np.abs(lobatto - simpson) > _TOLERANCE * (width + lobatto) + rounding
        rough &= rough.sum() < _MAX_PIECES
        areas += np.bincount(interval[~rough], lobatto[~rough], areas.size)
        halves = np.array([[left, nodes[1], low, middle], [nodes[1], right, middle, high]])
        interval = np.tile(interval[rough], 2)
        pieces = np.hstack(list(halves[..., rough]))
    return areas


def lower_tail(law: Law, centre: float, width: float) -> tuple[Floats, float]:
    """Cuts at doubling distances below the centre, and the integral of G below them all.

    No interval between the cuts is so long that the rule could overlook the tail within it.
    """
    distances = [width]
    heights = [float(law.cdf(centre - width))]
    while (rest := _rest_of_tail(law, centre, distances[-1], heights)) is None:
        distances.append(2 * distances[-1])
        heights.append(float(law.cdf(centre - distances[-1])))
    return centre - np.array(distances), rest


def _rest_of_tail(law: Law, centre: float, distance: float, heights: list[float]) -> float | None:
    """The integral of G beyond ``distance``, where it has the last height, or None if too early."""
    height = heights[-1]
    if centre - distance <= law.low or math.isnan(height):
        return 0.0
    rounded = height < _FEW_DIGITS and height % _ROUNDING == 0
    # A density may be singular at the end of its support, and G needs no help so near that end.
    if rounded and centre - 1000 * distance > law.low:
        mass, rest = _from_density(law, centre, distance)
        if abs(mass - height) < 1e-3 * height + _NO_DIGITS:  # it has missed no narrow peak
            return rest
    if height <= 0 or (rounded and height < _NO_DIGITS):
        return 0.0
    if rounded:
        noise = 100 * _ROUNDING / height
        settled = height < _LAST_DIGITS and _is_power_law(heights, noise)
    else:
        noise = 1e-13
        settled = len(heights) > _FAR_DOUBLINGS and _is_power_law(heights, noise)
    if (settled and law.low == -math.inf) or height < _LEAST_HEIGHT or distance > _FURTHEST:
        before = heights[-2] if len(heights) > 1 else 0.5
        excess = math.log2(before / height) - 1  # of the tail's exponent over Cauchy's
        return height * distance / excess if excess > noise else math.inf
    return None


def _is_power_law(terms: list[float], noise: float) -> bool:
    """Whether the last three terms, at doubling distances, keep one ratio.

    A level stretch does not count: it lies between two modes.
    """
    if len(terms) < 3 or not terms[-3] > terms[-2] > 0:
        return False
    return math.isclose(terms[-1] / terms[-2], terms[-2] / terms[-3], rel_tol=noise)


def _from_density(law: Law, centre: float, distance: float) -> tuple[float, float]:
    """G at the point a = centre - distance, and its integral up to a, which is ∫ (a - x) g(x) dx.

    Gauss's rule takes each doubling of the distance, until the terms vanish or turn geometric.
    """
    start = distance
    end = min(centre - law.low, _FURTHEST)
    masses: list[float] = []
    moments: list[float] = []  # about the centre: unlike those about a, they soon turn geometric
    while distance < end:
        half = (min(2 * distance, end) - distance) / 2
        nodes = distance + half * (1 + _GAUSS_NODES)
        terms = half * _GAUSS_WEIGHTS * np.nan_to_num(law.pdf(centre - nodes))
        masses.append(float(terms.sum()))
        moments.append(float(terms @ nodes))
        distance *= 2
        if moments[-1] <= _ROUNDING * sum(moments):
            break
        if law.low == -math.inf and _is_power_law(masses, 1e-13):
            ratio = masses[-1] / masses[-2]
            masses.append(masses[-1] * ratio / (1 - ratio))
            has_mean = 2 * ratio < 1 - 1e-11
            moments.append(moments[-1] * 2 * ratio / (1 - 2 * ratio) if has_mean else math.inf)
            break
    return sum(masses), sum(moments) - start * sum(masses)
