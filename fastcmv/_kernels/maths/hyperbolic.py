"""The hyperbolic functions and their inverses."""

import math

from fastcmv._kernels.maths.bits import fma, horner, unfused, where
from fastcmv._kernels.maths.coefficients import SINH
from fastcmv._kernels.maths.exponential import LN2, expm1, half_exp
from fastcmv._kernels.maths.logarithm import log1p

_LARGE = 2.0**28  # beyond it asinh x and acosh x are log 2x, and x² may overflow


@unfused
def sinh(x: float) -> float:
    half, z = half_exp(abs(x)), x * x
    near = fma(x * z, horner(z, SINH), x)
    return where(z < 1.0, near, math.copysign(half - 0.25 / half, x))


@unfused
def cosh(x: float) -> float:
    half = half_exp(abs(x))
    return half + 0.25 / half


@unfused
def tanh(x: float) -> float:
    decay = expm1(-2.0 * abs(x))
    return math.copysign(decay / (2.0 + decay), x)


@unfused
def _log_near_or_far(x: float, excess: float) -> float:
    """log(1 + excess), or log 2x for a large x."""
    return log1p(where(x > _LARGE, x - 1.0, excess)) + where(x > _LARGE, LN2, 0.0)


@unfused
def asinh(x: float) -> float:
    size = abs(x)
    excess = fma(size, size / (1.0 + math.sqrt(fma(x, x, 1.0))), size)
    return math.copysign(_log_near_or_far(size, excess), x)


@unfused
def acosh(x: float) -> float:
    excess = (x - 1.0) + math.sqrt(fma(x, x, -1.0))
    return where(x < 1.0, math.nan, _log_near_or_far(x, excess))


@unfused
def atanh(x: float) -> float:
    size = abs(x)
    return math.copysign(0.5 * log1p(2.0 * (size / (1.0 - size))), x)
