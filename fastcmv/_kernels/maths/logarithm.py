"""Logarithms: x = 2^k (1 + f) with 1 + f within a factor √2 of 1, and log(1 + f) = 2 atanh s."""

import math

import numpy as np

from fastcmv._kernels.maths.bits import (
    add_exactly,
    bits,
    fma,
    from_bits,
    horner,
    multiply_exactly,
    unfused,
    where,
)
from fastcmv._kernels.maths.coefficients import ATANH, ATANH_TAIL
from fastcmv._kernels.maths.exponential import LN2, LN2_LOW, LOG2_E, exp

_ROOT_HALF = np.float64(math.sqrt(0.5)).view(np.uint64)
_CARRY = np.float64(1.0).view(np.uint64) - _ROOT_HALF
_FRACTION = np.uint64(2**52 - 1)
_THIRD, _THIRD_LOW = 0.3333333333333333, 1.850371707708594e-17
_LOG10_E, _LOG10_E_LOW = 0.4342944819032518, 1.098319650216765e-17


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
def _with_limits(x: float, logarithm: float) -> float:
    """A logarithm of x, put right where x is not positive and finite."""
    logarithm = where(x < math.inf, logarithm, x)
    return where(x == 0.0, -math.inf, where(x < 0.0, math.nan, logarithm))


@unfused
def log(x: float) -> float:
    k, f = split(x)
    return _with_limits(x, fma(k, LN2, _log1p_reduced(f)))


@unfused
def log2(x: float) -> float:
    k, f = split(x)
    return _with_limits(x, fma(_log1p_reduced(f), LOG2_E, k))


@unfused
def log1p(x: float) -> float:
    whole = 1.0 + x
    k, f = split(whole)
    lost = (x - (whole - 1.0)) / whole
    return where(x == 0.0, x, _with_limits(whole, fma(k, LN2, _log1p_reduced(f) + lost)))


@unfused
def _atanh_in_two_parts(s: float) -> tuple[float, float]:
    z, z_low = multiply_exactly(s, s)
    cube, cube_low = multiply_exactly(s, z)
    series, series_low = add_exactly(_THIRD, z * horner(z, ATANH_TAIL))
    tail, tail_low = multiply_exactly(cube, series)
    tail_low = fma(cube, series_low + _THIRD_LOW, fma(fma(s, z_low, cube_low), series, tail_low))
    total, low = add_exactly(s, tail)
    return total, low + tail_low


@unfused
def log_in_two_parts(x: float) -> tuple[float, float]:
    """Two floats whose sum is log x to about 63 bits."""
    k, f = split(x)
    divisor, divisor_low = add_exactly(2.0, f)
    inverse = 1.0 / divisor
    s = f * inverse
    s_low = fma(-s, divisor_low, fma(-s, divisor, f)) * inverse
    half, half_low = _atanh_in_two_parts(s)
    half_low = fma(s_low, horner(s * s, (1.0, 1.0, 1.0)), half_low)
    octaves, octaves_low = multiply_exactly(k, LN2)
    total, low = add_exactly(octaves, half + half)
    return _with_limits(x, total), fma(2.0, half_low, low) + fma(k, LN2_LOW, octaves_low)


@unfused
def log10(x: float) -> float:
    """Exact at the powers of ten."""
    high, low = log_in_two_parts(x)
    return _with_limits(x, fma(high, _LOG10_E, fma(high, _LOG10_E_LOW, low * _LOG10_E)))


@unfused
def logaddexp(a: float, b: float) -> float:
    """Within 4 ulp of the result or of the larger argument, whichever is greater in size."""
    gap = where(a == b, 0.0, abs(a - b))  # equal infinities have no difference
    return where(a > b, a, b) + log1p(exp(-gap))
