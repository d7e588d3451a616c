"""Exact arithmetic on floats: sums and products in two parts, exponents, and remainders.

Throughout the package a name that ends in ``_low`` holds what rounding took from its namesake, so
that the two together have about twice the digits of one float (Dekker, 1971).
"""

import math

import numpy as np

from fastcmv._numba.intrinsics import bits, fma, from_bits, where
from fastcmv._numba.jit import kernel

unfused = kernel(forceinline=True, fastmath=False)
"""As ``inlined``, but LLVM fuses nothing by itself, so that rounding errors can be recovered."""

ROUNDER = 1.5 * 2.0**52
"""Adding this rounds a float to an integer, and leaves the integer in the sum's lowest bits."""

BIAS = 1023
"""The exponent field of 2^k, which begins at bit 52, holds k + BIAS."""

_ROOT_HALF = np.float64(math.sqrt(0.5)).view(np.uint64)
_CARRY = np.float64(1.0).view(np.uint64) - _ROOT_HALF  # raises the exponent from √2 on, not from 2
_FRACTION = np.uint64(2**52 - 1)


@unfused
def clamp(x: float, low: float, high: float) -> float:
    """The nearest value to x from ``low`` to ``high``. NaN stays NaN."""
    x = where(x < low, low, x)
    return where(x > high, high, x)


@unfused
def add_exactly(large: float, small: float) -> tuple[float, float]:
    """The rounded sum, and what the rounding lost."""
    total = large + small
    return total, (large - total) + small


@unfused
def multiply_exactly(a: float, b: float) -> tuple[float, float]:
    """The rounded product, and what the rounding lost."""
    product = a * b
    return product, fma(a, b, -product)


@unfused
def _power_of_two(k: float) -> float:
    """2^k, for a whole k from -1022 to 1023."""
    return from_bits(bits(k + (ROUNDER + BIAS)) << 52)


@unfused
def split_exponent(x: float) -> tuple[float, float]:
    """k and f such that x = 2^k (1 + f) and √½ <= 1 + f < √2, for a positive finite x."""
    subnormal = x < 2.0**-1022
    word = bits(where(subnormal, x * 2.0**54, x)) + _CARRY
    # AVX2 cannot convert a 64-bit integer to a float, so the exponent becomes the end of one.
    biased = from_bits((word >> 52) | bits(2.0**52))
    k = biased - where(subnormal, 2.0**52 + BIAS + 54, 2.0**52 + BIAS)
    return k, from_bits((word & _FRACTION) + _ROOT_HALF) - 1.0


@unfused
def _as_whole(x: float) -> tuple[float, float]:
    """k, and the whole number 2^(52 - k) x in [2^52, 2^53)."""
    k, f = split_exponent(x)
    return where(f < 0.0, k - 1.0, k), (1.0 + f) * where(f < 0.0, 2.0**53, 2.0**52)


@unfused
def _residue(a: float, b: float) -> float:
    """The residue of a modulo b nearest to zero, or one a little larger if a / b is near 2^51."""
    return fma(-np.rint(a / b), b, a)


@unfused
def _multiply_modulo(u: float, v: float, b: float) -> float:
    """The residue of u v. As |u| and |v| are at most b / 2, the sum stays below 2^53: exact."""
    high, low = multiply_exactly(u, v)
    return _residue(_residue(high, b) + low, b)


@unfused
def _square(u: float, b: float) -> float:
    return _multiply_modulo(u, u, b)


@unfused
def fmod(x: float, y: float) -> float:
    """C's fmod, which has the sign of x. It is exact, with no loop over the quotient's bits.

    In units of y's last bit, |y| is a whole number b and |x| is 2^n a. With n = 32 root + rest,
    2^(32 root) modulo b comes from 2^root by squaring five times.
    """
    x_exponent, a = _as_whole(abs(x))
    y_exponent, b = _as_whole(abs(y))
    n = x_exponent - y_exponent
    root = np.floor(n / 32.0)
    power = _residue(_power_of_two(root), b)
    power = _square(_square(_square(_square(_square(power, b), b), b), b), b)
    residue = _multiply_modulo(power, _residue(a * _power_of_two(n - 32.0 * root), b), b)
    residue = where(residue < 0.0, residue + b, residue)
    size = residue * 2.0**-52 * (abs(y) / (b * 2.0**-52))
    defined = (abs(x) < math.inf) & (abs(y) > 0.0)
    return where(abs(x) < abs(y), x, where(defined, math.copysign(size, x), math.nan))


@unfused
def remainder(x: float, y: float) -> float:
    """Python's ``x % y``, which has the sign of y."""
    rest = fmod(x, y)
    wrong_sign = (rest != 0.0) & ((rest < 0.0) != (y < 0.0))
    return math.copysign(where(wrong_sign, rest + y, rest), y)
