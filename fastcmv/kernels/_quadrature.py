"""Integrals of a distribution function, over many intervals in each call of it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastcmv._numba.arrays import Floats

Curve = Callable[[Any], Any]

_TOLERANCE = 1e-13  # of each piece, relative to the law's width or to the piece's own area
_MAX_PIECES = 100_000  # more than this are chasing the noise of an inexact function
_NEGLIGIBLE = 1e-100  # the probability at which a tail is cut, and continued as a power law
_NOISE = 1e-14  # a tail computed as 1 - cdf stops falling below this
_INNER_NODES = 0.5 + math.sqrt(3 / 28) * np.array([[-1.0], [0.0], [1.0]])  # of Lobatto's rule


def integrate_between(cdf: Curve, cuts: Floats, width: float) -> Floats:
    """The integral from each cut to the next, by Lobatto's five points checked against Simpson."""
    areas, heights = np.zeros(cuts.size - 1), cdf(cuts)
    owner, ends = np.arange(areas.size), np.array([cuts[:-1], cuts[1:], heights[:-1], heights[1:]])
    while owner.size:
        left, right, low, high = ends
        nodes = left + (right - left) * _INNER_NODES
        early, middle, late = cdf(nodes)
        area = (right - left) * (9 * (low + high) + 49 * (early + late) + 64 * middle) / 180
        error = np.abs(area - (right - left) * (low + high + 4 * middle) / 6)
        rough = error > _TOLERANCE * (width + area) + np.abs(np.spacing(nodes[1]) * (high - low))
        rough &= rough.sum() < _MAX_PIECES
        areas += np.bincount(owner[~rough], area[~rough], areas.size)
        halves = np.array([[left, nodes[1], low, middle], [nodes[1], right, middle, high]])
        owner, ends = np.tile(owner[rough], 2), np.hstack(list(halves[..., rough]))
    return areas


def lower_tail(cdf: Curve, centre: float, width: float) -> tuple[Floats, float]:
    """Cuts at doubling distances below the centre, and the integral of what lies below them all.

    No interval between the cuts is so long that the rule could overlook the tail within it.
    """
    distances, height = [width], float(cdf(centre - width))
    heights = []
    while height > 0:
        heights.append(height)
        distances.append(2 * distances[-1])
        before, height = height, float(cdf(centre - distances[-1]))
        if before <= height < _NOISE:
            break
        if 0 < height < _NEGLIGIBLE or (height > 0 and distances[-1] > 1e300):
            excess = math.log2(before / height) - 1  # of the power law's exponent over Cauchy's
            rest = height * distances[-1] / excess if excess > 1e-9 else math.inf
            return centre - np.array(distances), rest
    return centre - np.array(distances), math.inf if _lost_heavy_tail(np.array(heights)) else 0.0


def _lost_heavy_tail(heights: Floats) -> bool:
    """Whether a tail fell no faster than Cauchy's until rounding ended it."""
    clear = heights[(heights > 100 * _NOISE) & (heights < 1e6 * _NOISE)]
    exponents = -np.diff(np.log2(clear))
    steady = exponents.size > 8 and exponents.min() > 0.1 and exponents.max() < 1.001
    return bool(steady and heights[-1] < _NOISE)
