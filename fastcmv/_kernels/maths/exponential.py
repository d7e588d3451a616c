"""Exponentials and logarithms, and the powers and hyperbolic functions that are made of them."""

import math

import numpy as np

from fastcmv._kernels.maths.arithmetic import (
    BIAS,
    ROUNDER,
    add_exactly,
    clamp,
    multiply_exactly,
    split_exponent,
    unfused,
)
from fastcmv._kernels.maths.coefficients import ATANH, ATANH_TAIL, EXP_WEIGHT, EXPM1, SINH
from fastcmv._numba.intrinsics import bits, fma, from_bits, horner, multiply_add, where

_LN2 = 0.6931471805599453
_LN2_LOW = 2.3190468138462996e-17
_LOG2_E = 1.4426950408889634
_LOG10_E = 0.4342944819032518
_LOG10_E_LOW = 1.098319650216765e-17
_THIRD = 0.3333333333333333
_THIRD_LOW = 1.850371707708594e-17

# Added to k, these leave in the lowest bits the exponent field of 2^k, or the sum of two such.
_ONE_BIAS = ROUNDER + BIAS
_TWO_BIASES = ROUNDER + 2 * BIAS
_SATURATED = 750.0  # beyond ± this, exp is infinite or zero
_LARGE = 2.0**28  # beyond it asinh x and acosh x are log 2x, and x² may overflow

# Exponentials: x = k log 2 + r with |r| <= log(2) / 2, so that exp x = 2^k exp r.


@unfused
def _reduce(x: float, rounder: float) -> tuple[float, float]:
    """k + rounder, and r."""
    rounded = multiply_add(x, _LOG2_E, rounder)
    k = rounded - rounder
    return rounded, multiply_add(k, -_LN2_LOW, fma(k, -_LN2, x))


@unfused
def _exp_reduced(r: float) -> float:
    return multiply_add(multiply_add(horner(r, EXPM1), r, 1.0), r, 1.0)


@unfused
def _scale(x: float, rounded: float) -> float:
    """2^k x, given k + _TWO_BIASES. In two factors, 2^k reaches the subnormals and infinity."""
    half = bits(rounded) >> 1
    return x * from_bits(half << 52) * from_bits((bits(rounded) - half) << 52)


@unfused
def exp(x: float) -> float:
    rounded, r = _reduce(clamp(x, -_SATURATED, _SATURATED), _TWO_BIASES)
    return _scale(_exp_reduced(r), rounded)


@unfused
def _half_exp(x: float) -> float:
    """exp(x) / 2, which overflows later than exp x."""
    rounded, r = _reduce(clamp(x, -_SATURATED, _SATURATED), _TWO_BIASES - 1)
    return _scale(_exp_reduced(r), rounded)


@unfused
def exp_weight(x: float) -> float:
    """A quicker exp x for x <= 0. It is 0 below -350, so no square of it is a slow subnormal."""
    x = where(x < -350.0, -709.0, x)  # at -709 the exponent field of 2^k is 0
    rounded, r = _reduce(x, _ONE_BIAS)
    return horner(r, EXP_WEIGHT) * from_bits(bits(rounded) << 52)


@unfused
def exp2(x: float) -> float:
    x = clamp(x, -1080.0, 1080.0)  # there the result is zero or infinite already
    rounded = x + _TWO_BIASES
    k = rounded - _TWO_BIASES
    return _scale(_exp_reduced((x - k) * _LN2), rounded)


@unfused
def expm1(x: float) -> float:
    """2^k (exp r - 1) + (2^k - 1), found at half its size since 2^k itself can overflow."""
    rounded, r = _reduce(clamp(x, -40.0, 710.0), _ONE_BIAS - 1)
    half_scale = from_bits(bits(rounded) << 52)
    reduced = multiply_add(r * r, horner(r, EXPM1), r)
    half = multiply_add(half_scale, reduced, half_scale - 0.5)
    return where(abs(x) < 2.0**-54, x, half + half)


@unfused
def exp_of_sum(x: float, x_low: float) -> float:
    """exp(x + x_low), so closely that a result which is a float is met exactly."""
    x_low = where(abs(x) < _SATURATED, x_low, 0.0)
    x = clamp(x, -_SATURATED, _SATURATED)
    rounded = multiply_add(x, _LOG2_E, _TWO_BIASES)
    k = rounded - _TWO_BIASES
    r, r_low = add_exactly(fma(k, -_LN2, x), multiply_add(k, -_LN2_LOW, x_low))
    linear, linear_low = add_exactly(1.0, r)
    rest = multiply_add(r * r, horner(r, EXPM1), multiply_add(r_low, linear, linear_low))
    return _scale(linear + rest, rounded)


# Logarithms: x = 2^k (1 + f), and log(1 + f) = 2 atanh s with s = f / (2 + f).


@unfused
def _log1p_reduced(f: float) -> float:
    s = f / (2.0 + f)
    z = s * s
    return multiply_add(s, multiply_add(z + z, horner(z, ATANH), -f), f)  # as 2 s = f - s f


@unfused
def _with_limits(x: float, logarithm: float) -> float:
    """A logarithm of x, put right where x is not positive and finite."""
    logarithm = where(x < math.inf, logarithm, x)
    return where(x == 0.0, -math.inf, where(x < 0.0, math.nan, logarithm))


@unfused
def log(x: float) -> float:
    k, f = split_exponent(x)
    return _with_limits(x, multiply_add(k, _LN2, _log1p_reduced(f)))


@unfused
def log2(x: float) -> float:
    k, f = split_exponent(x)
    return _with_limits(x, multiply_add(_log1p_reduced(f), _LOG2_E, k))


@unfused
def log1p(x: float) -> float:
    total = 1.0 + x
    k, f = split_exponent(total)
    lost = (x - (total - 1.0)) / total  # what the rounding of 1 + x took from the logarithm
    logarithm = multiply_add(k, _LN2, _log1p_reduced(f) + lost)
    return where(x == 0.0, x, _with_limits(total, logarithm))


@unfused
def _atanh_in_two_parts(s: float) -> tuple[float, float]:
    """s + s³ series, where the series starts with 1/3."""
    z, z_low = multiply_exactly(s, s)
    cube, cube_low = multiply_exactly(s, z)
    cube_low = multiply_add(s, z_low, cube_low)
    series, series_low = add_exactly(_THIRD, z * horner(z, ATANH_TAIL))
    tail, tail_low = multiply_exactly(cube, series)
    tail_low = multiply_add(cube_low, series, tail_low)
    tail_low = multiply_add(cube, series_low + _THIRD_LOW, tail_low)
    total, total_low = add_exactly(s, tail)
    return total, total_low + tail_low


@unfused
def _log_in_two_parts(x: float) -> tuple[float, float]:
    """Two floats whose sum is log x to about 63 bits."""
    k, f = split_exponent(x)
    divisor, divisor_low = add_exactly(2.0, f)
    inverse = 1.0 / divisor
    s = f * inverse
    s_low = multiply_add(-s, divisor_low, fma(-s, divisor, f)) * inverse
    half, half_low = _atanh_in_two_parts(s)
    slope = horner(s * s, (1.0, 1.0, 1.0))  # of atanh: 1 / (1 - s²)
    half_low = multiply_add(s_low, slope, half_low)
    octaves, octaves_low = multiply_exactly(k, _LN2)
    octaves_low = multiply_add(k, _LN2_LOW, octaves_low)
    total, total_low = add_exactly(octaves, half + half)
    return _with_limits(x, total), multiply_add(2.0, half_low, total_low) + octaves_low


@unfused
def log10(x: float) -> float:
    """Exact at the powers of ten."""
    natural, natural_low = _log_in_two_parts(x)
    low = multiply_add(natural, _LOG10_E_LOW, natural_low * _LOG10_E)
    return _with_limits(x, fma(natural, _LOG10_E, low))


@unfused
def logaddexp(a: float, b: float) -> float:
    """log(exp a + exp b), within 4 ulp of the result or of max(a, b), whichever is larger in size.

    That is NumPy's formula and its accuracy: the two terms cancel where the result is near zero.
    """
    gap = where(a == b, 0.0, abs(a - b))  # equal infinities have no difference
    ratio = exp(-gap)
    # 1 + ratio lies from 1 to 2, so `log1p` needs no more than this of its range reduction.
    halved = ratio > math.sqrt(2.0) - 1.0
    f = where(halved, 0.5 * (ratio - 1.0), ratio)
    return where(a > b, a, b) + (where(halved, _LN2, 0.0) + _log1p_reduced(f))


# Powers and roots


@unfused
def pow(x: float, y: float) -> float:
    """C's pow: NaN, not a complex number, for a negative x and a fractional y.

    exp(y log x) multiplies the error of log x by up to 750, so log x is found in two parts.
    """
    logarithm, logarithm_low = _log_in_two_parts(abs(x))
    exponent, exponent_low = multiply_exactly(y, logarithm)
    size = exp_of_sum(exponent, multiply_add(y, logarithm_low, exponent_low))
    is_one = (y == 0.0) | (x == 1.0) | ((x == -1.0) & (abs(y) == math.inf))
    size = where(is_one, 1.0, size)
    whole = np.floor(y) == y
    odd = whole & (2.0 * np.floor(0.5 * y) != y)
    real = whole | (x >= 0.0) | (x == -math.inf)
    return where(real, where(odd, math.copysign(size, x), size), math.nan)


@unfused
def cbrt(x: float) -> float:
    size = abs(x)
    root = exp(log(size) * (1 / 3))
    root = multiply_add(size / (root * root) - root, 1 / 3, root)  # Newton's step
    return where((size > 0.0) & (size < math.inf), math.copysign(root, x), x)


@unfused
def hypot(x: float, y: float) -> float:
    """√(x² + y²), scaled by a power of two where a square would overflow or vanish."""
    size = abs(x) + abs(y)
    scale = where(size > 2.0**500, 2.0**-600, where(size < 2.0**-500, 2.0**600, 1.0))
    unscale = where(size > 2.0**500, 2.0**600, where(size < 2.0**-500, 2.0**-600, 1.0))
    a = x * scale
    b = y * scale
    infinite = (abs(x) == math.inf) | (abs(y) == math.inf)  # even beside a NaN
    return where(infinite, math.inf, math.sqrt(multiply_add(a, a, b * b)) * unscale)


# Hyperbolic functions


@unfused
def sinh(x: float) -> float:
    half = _half_exp(abs(x))
    z = x * x
    near_zero = multiply_add(x * z, horner(z, SINH), x)  # where the two exponentials would cancel
    return where(z < 1.0, near_zero, math.copysign(half - 0.25 / half, x))


@unfused
def cosh(x: float) -> float:
    half = _half_exp(abs(x))
    return half + 0.25 / half


@unfused
def tanh(x: float) -> float:
    decay = expm1(-2.0 * abs(x))
    return math.copysign(decay / (2.0 + decay), x)


@unfused
def _log_near_or_far(x: float, excess: float) -> float:
    """log(1 + excess), or log 2x for a large x."""
    return log1p(where(x > _LARGE, x - 1.0, excess)) + where(x > _LARGE, _LN2, 0.0)


@unfused
def asinh(x: float) -> float:
    size = abs(x)
    root = math.sqrt(multiply_add(x, x, 1.0))
    excess = multiply_add(size, size / (1.0 + root), size)  # size + root - 1, with no cancellation
    return math.copysign(_log_near_or_far(size, excess), x)


@unfused
def acosh(x: float) -> float:
    excess = (x - 1.0) + math.sqrt(fma(x, x, -1.0))
    return where(x < 1.0, math.nan, _log_near_or_far(x, excess))


@unfused
def atanh(x: float) -> float:
    size = abs(x)
    return math.copysign(0.5 * log1p(2.0 * (size / (1.0 - size))), x)
