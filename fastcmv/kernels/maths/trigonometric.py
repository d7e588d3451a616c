"""Sine, cosine and tangent: x = k π/2 + r. Accurate for |x| <= 1e15, and only bounded beyond.

The functions differ in their last steps alone, so LLVM shares the rest between sin x and cos x.
"""

from fastcmv.kernels.maths.bits import ROUNDER, bits, clamp, fma, from_bits, horner, unfused, where
from fastcmv.kernels.maths.coefficients import COS, SIN

# All three parts are positive, which keeps the sign of a zero x.
HALF_PI, HALF_PI_LOW, _HALF_PI_LOWEST = (
    1.5707963267948966,
    6.123233995736765e-17,
    1.082856673921914e-32,
)


@unfused
def _quadrant(x: float) -> tuple[int, float, float]:
    """A word that ends in k, then sin r and cos r."""
    rounded = fma(x, 1.0 / HALF_PI, ROUNDER)
    k = rounded - ROUNDER
    r = fma(k, -_HALF_PI_LOWEST, fma(k, -HALF_PI_LOW, fma(k, -HALF_PI, x)))
    r = clamp(r, -0.85, 0.85)
    z = r * r
    return bits(rounded), r * horner(z, SIN), horner(z, COS)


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
