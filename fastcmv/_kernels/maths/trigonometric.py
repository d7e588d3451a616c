"""Sine, cosine and tangent: x = k π/2 + r. Accurate for |x| <= 1e15, and only bounded beyond.

sin x and cos x differ in their last steps alone, so LLVM shares the rest between them.
"""

from fastcmv._kernels.maths.bits import ROUNDER, bits, clamp, fma, from_bits, horner, unfused, where
from fastcmv._kernels.maths.coefficients import COS, SIN

# All three parts are positive, which keeps the sign of a zero x.
_HALF_PI, _HALF_PI_LOW, _HALF_PI_LOWEST = (
    1.5707963267948966,
    6.123233995736765e-17,
    1.082856673921914e-32,
)
# Lambert's continued fraction, cut at its ninth term: tan r = r + r³ above(r²) / below(r²).
_TAN_ABOVE = (-44.0, 12870.0, -810810.0, 11486475.0)
_TAN_BELOW = (45.0, -13860.0, 945945.0, -16216200.0, 34459425.0)


@unfused
def _reduce(x: float) -> tuple[int, float]:
    """A word that ends in k, and r."""
    rounded = fma(x, 1.0 / _HALF_PI, ROUNDER)
    k = rounded - ROUNDER
    r = fma(k, -_HALF_PI_LOWEST, fma(k, -_HALF_PI_LOW, fma(k, -_HALF_PI, x)))
    return bits(rounded), clamp(r, -0.85, 0.85)


@unfused
def _quadrant(x: float) -> tuple[int, float, float]:
    k, r = _reduce(x)
    return k, r * horner(r * r, SIN), horner(r * r, COS)


@unfused
def _negate_in_second_half(quadrant: int, value: float) -> float:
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
    k, r = _reduce(x)
    z = r * r
    run = horner(z, _TAN_BELOW)
    rise = fma(r, run, r * z * horner(z, _TAN_ABOVE))
    return where(k & 1, -run, rise) / where(k & 1, rise, run)
