"""Logarithms: x = 2^k (1 + f) with 1 + f within a factor √2 of 1, and log(1 + f) = 2 atanh s."""

import math

import numpy as np

from fastcmv.kernels.maths.bits import bits, fma, from_bits, horner, unfused, where
from fastcmv.kernels.maths.coefficients import ATANH
from fastcmv.kernels.maths.exponential import LN2

_ROOT_HALF = np.float64(math.sqrt(0.5)).view(np.uint64)
_CARRY = np.float64(1.0).view(np.uint64) - _ROOT_HALF
_FRACTION = np.uint64(2**52 - 1)


@unfused
def split(x: float) -> tuple[float, float]:
    """k and f, for a positive finite x."""
    subnormal = x < 2.0**-1022
    word = bits(where(subnormal, x * 2.0**54, x)) + _CARRY
    # AVX2 cannot convert a 64-bit integer to a float, so the exponent becomes the end of one.
    biased = from_bits((word >> 52) | bits(2.0**52))
    k = biased - where(subnormal, 2.0**52 + 1023 + 54, 2.0**52 + 1023)
    return k, from_bits((word & _FRACTION) + _ROOT_HALF) - 1.0


@unfused
def _log1p_reduced(f: float) -> float:
    s = f / (2.0 + f)
    z = s * s
    return fma(s, fma(z + z, horner(z, ATANH), -f), f)  # 2 s = f - s f


@unfused
def with_limits(x: float, logarithm: float) -> float:
    """A logarithm of x, put right where x is not positive and finite."""
    logarithm = where(x < math.inf, logarithm, x)
    return where(x == 0.0, -math.inf, where(x < 0.0, math.nan, logarithm))


@unfused
def log(x: float) -> float:
    k, f = split(x)
    return with_limits(x, fma(k, LN2, _log1p_reduced(f)))
