"""Exact remainders, with no loop over the bits of the quotient.

For whole numbers a and b of 53 bits, 2^n a mod b follows from 2^n mod b, found by squaring.
"""

import math

import numpy as np

from fastcmv._kernels.maths.bits import fma, multiply_exactly, unfused, where
from fastcmv._kernels.maths.exponential import power_of_two
from fastcmv._kernels.maths.logarithm import split


@unfused
def _as_whole(x: float) -> tuple[float, float]:
    """k, and the whole number 2^(52 - k) x in [2^52, 2^53)."""
    k, f = split(x)
    return where(f < 0.0, k - 1.0, k), (1.0 + f) * where(f < 0.0, 2.0**53, 2.0**52)


@unfused
def _residue(a: float, b: float) -> float:
    """The residue of a nearest to zero, or one a little larger if a / b is near 2^51."""
    return fma(-np.rint(a / b), b, a)


@unfused
def _multiply(u: float, v: float, b: float) -> float:
    """The residue of u v. As |u| and |v| are at most b / 2, the sum stays below 2^53: exact."""
    high, low = multiply_exactly(u, v)
    return _residue(_residue(high, b) + low, b)


@unfused
def _square(u: float, b: float) -> float:
    return _multiply(u, u, b)


@unfused
def fmod(x: float, y: float) -> float:
    """C's fmod, which has the sign of x."""
    (x_exponent, a), (y_exponent, b) = _as_whole(abs(x)), _as_whole(abs(y))
    n = x_exponent - y_exponent
    root = np.floor(n / 32.0)
    power = _residue(power_of_two(root), b)
    power = _square(_square(_square(_square(_square(power, b), b), b), b), b)
    rest = _multiply(power, _residue(a * power_of_two(n - 32.0 * root), b), b)
    rest = where(rest < 0.0, rest + b, rest) * 2.0**-52 * (abs(y) / (b * 2.0**-52))
    defined = (abs(x) < math.inf) & (abs(y) > 0.0)
    return where(abs(x) < abs(y), x, where(defined, math.copysign(rest, x), math.nan))


@unfused
def remainder(x: float, y: float) -> float:
    """Python's ``x % y``, which has the sign of y."""
    rest = fmod(x, y)
    return math.copysign(where((rest != 0.0) & ((rest < 0.0) != (y < 0.0)), rest + y, rest), y)
