"""The trigonometric functions and their inverses.

Sine, cosine and tangent write x = k π/2 + r with a whole k, and then need only a small r. sin x and
cos x differ in their last steps alone, so LLVM shares the rest between them.
"""

import math

from fastcmv._kernels.maths.arithmetic import ROUNDER, clamp, unfused
from fastcmv._kernels.maths.coefficients import ATAN, COS, SIN
from fastcmv._numba.intrinsics import bits, fma, from_bits, horner, multiply_add, where

# π/2 in three parts (Cody and Waite, 1980). All are positive, which keeps the sign of a zero x.
_HALF_PI = 1.5707963267948966
_HALF_PI_LOW = 6.123233995736765e-17
_HALF_PI_LOWEST = 1.082856673921914e-32
_LARGEST_R = 0.85  # more than π/4, since near 1e15 the nearest k is found only roughly

# Lambert's continued fraction, cut at its ninth term: tan r = r + r³ above(r²) / below(r²).
_TAN_ABOVE = (-44.0, 12870.0, -810810.0, 11486475.0)
_TAN_BELOW = (45.0, -13860.0, 945945.0, -16216200.0, 34459425.0)


@unfused
def _reduce(x: float) -> tuple[int, float]:
    """A word whose lowest bits are k, and r."""
    rounded = fma(x, 1.0 / _HALF_PI, ROUNDER)
    k = rounded - ROUNDER
    r = fma(k, -_HALF_PI, x)
    r = fma(k, -_HALF_PI_LOW, r)
    r = multiply_add(k, -_HALF_PI_LOWEST, r)
    return bits(rounded), clamp(r, -_LARGEST_R, _LARGEST_R)


@unfused
def _quadrant(x: float) -> tuple[int, float, float]:
    """k, sin r and cos r."""
    k, r = _reduce(x)
    return k, r * horner(r * r, SIN), horner(r * r, COS)


@unfused
def _negate_in_second_half(quadrant: int, value: float) -> float:
    """Bit 1 of the quadrant, which tells the half of the circle, flips the sign bit."""
    return from_bits(bits(value) ^ (quadrant >> 1 << 63))


@unfused
def sin(x: float) -> float:
    k, sine, cosine = _quadrant(x)
    return _negate_in_second_half(k, where(k & 1, cosine, sine))


@unfused
def cos(x: float) -> float:
    k, sine, cosine = _quadrant(x)
    return _negate_in_second_half(k, where(k & 1, -sine, cosine))


@unfused
def tan(x: float) -> float:
    """tan r = rise / run, and in an odd quadrant tan x = -1 / tan r."""
    k, r = _reduce(x)
    z = r * r
    run = horner(z, _TAN_BELOW)
    rise = multiply_add(r, run, r * z * horner(z, _TAN_ABOVE))
    return where(k & 1, -run, rise) / where(k & 1, rise, run)


@unfused
def atan2(y: float, x: float) -> float:
    """The angle of a slope from 0 to 1, reflected into the octant of (x, y)."""
    rise = abs(y)
    run = abs(x)
    steep = rise > run
    slope = where(steep, run, rise) / where(steep, rise, run)
    slope = where(rise == run, where(run == 0.0, 0.0, 1.0), slope)  # 0 / 0 and inf / inf
    z = slope * slope
    angle = multiply_add(slope * z, horner(z, ATAN), slope)
    angle = where(steep, math.pi / 2 - angle, angle)
    angle = where(math.copysign(1.0, x) < 0.0, math.pi - angle, angle)
    return math.copysign(angle, y)


@unfused
def atan(x: float) -> float:
    return atan2(x, 1.0)


@unfused
def asin(x: float) -> float:
    return atan2(x, math.sqrt(fma(-x, x, 1.0)))


@unfused
def acos(x: float) -> float:
    return atan2(math.sqrt(fma(-x, x, 1.0)), x)
