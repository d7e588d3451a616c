"""Powers and roots."""

import math

import numpy as np

from fastcmv._kernels.maths.bits import fma, multiply_exactly, unfused, where
from fastcmv._kernels.maths.exponential import exp, exp_of_sum
from fastcmv._kernels.maths.logarithm import log, log_in_two_parts


@unfused
def pow(x: float, y: float) -> float:
    """C's pow: NaN, not a complex number, for a negative x and a fractional y."""
    high, low = log_in_two_parts(abs(x))
    exponent, exponent_low = multiply_exactly(y, high)
    size = exp_of_sum(exponent, fma(y, low, exponent_low))
    size = where((y == 0.0) | (x == 1.0) | ((x == -1.0) & (abs(y) == math.inf)), 1.0, size)
    whole = np.floor(y) == y
    odd = whole & (2.0 * np.floor(0.5 * y) != y)
    real = whole | (x >= 0.0) | (x == -math.inf)
    return where(real, where(odd, math.copysign(size, x), size), math.nan)


@unfused
def cbrt(x: float) -> float:
    size = abs(x)
    root = exp(log(size) * (1 / 3))
    root = fma(size / (root * root) - root, 1 / 3, root)  # Newton's step
    return where((size > 0.0) & (size < math.inf), math.copysign(root, x), x)


@unfused
def hypot(x: float, y: float) -> float:
    size = abs(x) + abs(y)
    scale = where(size > 2.0**500, 2.0**-600, where(size < 2.0**-500, 2.0**600, 1.0))
    unscale = where(size > 2.0**500, 2.0**600, where(size < 2.0**-500, 2.0**-600, 1.0))
    a, b = x * scale, y * scale
    infinite = (abs(x) == math.inf) | (abs(y) == math.inf)  # even beside a NaN
    return where(infinite, math.inf, math.sqrt(fma(a, a, b * b)) * unscale)
