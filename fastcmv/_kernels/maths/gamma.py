"""The logarithm of the gamma function."""

import math

import numpy as np

from fastcmv._kernels.maths.bits import fma, horner, unfused, where
from fastcmv._kernels.maths.coefficients import LGAMMA, STIRLING
from fastcmv._kernels.maths.logarithm import log
from fastcmv._kernels.maths.trigonometric import sin

LOG_ROOT_TWO_PI = 0.5 * math.log(2.0 * math.pi)
_LARGE = 7.5


@unfused
def _stirling_series(x: float) -> float:
    inverse = 1.0 / x
    return inverse * horner(inverse * inverse, STIRLING)


@unfused
def _factor(x: float) -> float:
    return where(x >= 1.5, x, 1.0)


@unfused
def lgamma_positive(x: float) -> float:
    """log Γ(x) for x >= 0. Γ(x + 1) = x Γ(x) moves a small x into [0.75, 2.5)."""
    small, large = x < 0.75, x >= _LARGE
    product = _factor(x - 1) * _factor(x - 2) * _factor(x - 3) * _factor(x - 4) * _factor(x - 5)
    logarithm = log(where(small | large, x, product))
    shift = where(small, -1.0, where(x < 2.5, 0.0, np.floor(x - 1.5)))
    zeros = (x - (shift + 1.0)) * (x - (shift + 2.0))
    near = fma(zeros, horner(x - (shift + 1.625), LGAMMA), where(small, -logarithm, logarithm))
    far = fma(x - 0.5, logarithm - 1.0, _stirling_series(x) + (LOG_ROOT_TWO_PI - 0.5))
    return where(large, far, near)


@unfused
def lgamma(x: float) -> float:
    """log |Γ(x)|. Below 0 it reflects, so near a zero there only the absolute error is small."""
    offset = abs(x - np.rint(x))
    sine = where(offset < 1e-9, offset, sin(math.pi * offset) * (1 / math.pi))
    positive = lgamma_positive(where(x < 0, 1 - x, abs(x)))
    return where(x < 0, where(offset > 0, -log(sine) - positive, math.inf), positive)


@unfused
def stirling_error(x: float) -> float:
    """log Γ(x) - (x - 1/2) log x + x - log √2π for x > 0, with no cancellation at a large x."""
    difference = lgamma_positive(x) - fma(x - 0.5, log(x), LOG_ROOT_TWO_PI - x)
    return where(x >= _LARGE, _stirling_series(x), difference)
