"""The error function and its complement."""

import math

from fastcmv._kernels.maths.bits import clamp, fma, horner, multiply_exactly, unfused, where
from fastcmv._kernels.maths.coefficients import ERF, ERFC, LOG_ERFC
from fastcmv._kernels.maths.exponential import exp_of_sum, exp_weight


@unfused
def erf(x: float) -> float:
    size = clamp(abs(x), 0.0, 6.0)
    far = 1.0 - exp_weight(horner(size - 1.0, LOG_ERFC))
    return math.copysign(where(size < 1.0, fma(size, horner(x * x, ERF), size), far), x)


@unfused
def erfc(x: float) -> float:
    size = clamp(abs(x), 0.0, 28.0)
    exponent, low = multiply_exactly(-size, size)
    bell = exp_of_sum(exponent, low)
    excess = horner(size / (size + 4.0) - 0.5, ERFC)
    inverse = 1.0 / fma(2.0, size, 1.0)
    tail = fma(bell, excess, bell) * inverse
    residual = fma(bell, excess, fma(-2.0 * size, tail, bell) - tail)  # of the division
    tail = fma(residual, inverse, tail)
    return where(x < 0.0, 2.0 - tail, where(x == 0.0, 1.0, tail))
