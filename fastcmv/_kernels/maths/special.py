"""The error function and the logarithm of the gamma function.

`coefficients` gives the formula that each polynomial stands in.
"""

import math

import numpy as np

from fastcmv._kernels.maths.arithmetic import clamp, multiply_exactly, unfused
from fastcmv._kernels.maths.coefficients import ERF, ERFC, LGAMMA, LOG_ERFC, STIRLING
from fastcmv._kernels.maths.exponential import exp_of_sum, exp_weight, log
from fastcmv._kernels.maths.trigonometric import sin
from fastcmv._numba.intrinsics import fma, horner, multiply_add, where

LOG_ROOT_TWO_PI = 0.5 * math.log(2.0 * math.pi)
_STIRLING_FROM = 7.5  # a lower start needs a longer series, and a higher one more factors below it


@unfused
def erf(x: float) -> float:
    size = clamp(abs(x), 0.0, 6.0)  # erf 6 rounds to 1
    near = multiply_add(size, horner(x * x, ERF), size)
    far = 1.0 - exp_weight(horner(size - 1.0, LOG_ERFC))
    return math.copysign(where(size < 1.0, near, far), x)


@unfused
def erfc(x: float) -> float:
    """exp(-x²) (1 + excess) / (1 + 2x), the form of Shepherd and Laframboise (1981)."""
    size = clamp(abs(x), 0.0, 28.0)  # erfc 28 rounds to 0
    exponent, exponent_low = multiply_exactly(-size, size)
    gaussian = exp_of_sum(exponent, exponent_low)
    excess = horner(size / (size + 4.0) - 0.5, ERFC)
    inverse = 1.0 / multiply_add(2.0, size, 1.0)
    tail = multiply_add(gaussian, excess, gaussian) * inverse
    residual = fma(gaussian, excess, fma(-2.0 * size, tail, gaussian) - tail)  # of the division
    tail = multiply_add(residual, inverse, tail)
    return where(x < 0.0, 2.0 - tail, where(x == 0.0, 1.0, tail))


@unfused
def _stirling_series(x: float) -> float:
    inverse = 1.0 / x
    return inverse * horner(inverse * inverse, STIRLING)


@unfused
def _factor(x: float) -> float:
    """One factor of Γ(x + 1) = x Γ(x), or 1 once the argument has come down far enough."""
    return where(x >= 1.5, x, 1.0)


@unfused
def lgamma_positive(x: float) -> float:
    """log Γ(x) for x >= 0.

    A large x takes Stirling's series. Any other is shifted by a whole number into [0.75, 2.5),
    where the zeros at 1 and 2 are factored out, so that the relative error stays small near them.
    """
    small = x < 0.75
    large = x >= _STIRLING_FROM
    product = _factor(x - 1) * _factor(x - 2) * _factor(x - 3) * _factor(x - 4) * _factor(x - 5)
    logarithm = log(where(small | large, x, product))
    shift = where(small, -1.0, where(x < 2.5, 0.0, np.floor(x - 1.5)))
    zeros = (x - (shift + 1.0)) * (x - (shift + 2.0))
    near = fma(zeros, horner(x - (shift + 1.625), LGAMMA), where(small, -logarithm, logarithm))
    far = multiply_add(x - 0.5, logarithm - 1.0, _stirling_series(x) + (LOG_ROOT_TWO_PI - 0.5))
    return where(large, far, near)


@unfused
def lgamma(x: float) -> float:
    """log |Γ(x)|. Below 0 it uses Γ(x) Γ(1 - x) = π / sin πx, as Python's `math.lgamma` does."""
    offset = abs(x - np.rint(x))
    sine = where(offset < 1e-9, offset, sin(math.pi * offset) * (1 / math.pi))  # |sin πx| / π
    positive = lgamma_positive(where(x < 0, 1 - x, abs(x)))
    return where(x < 0, where(offset > 0, -log(sine) - positive, math.inf), positive)


@unfused
def stirling_error(x: float) -> float:
    """log Γ(x) - (x - 1/2) log x + x - log √2π for x > 0, with no cancellation at a large x."""
    difference = lgamma_positive(x) - multiply_add(x - 0.5, log(x), LOG_ROOT_TWO_PI - x)
    return where(x >= _STIRLING_FROM, _stirling_series(x), difference)
