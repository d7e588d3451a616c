"""Exponentials: x = k log 2 + r with |r| <= log(2) / 2, so that exp x = 2^k exp r."""

from fastcmv.kernels.maths.bits import ROUNDER, bits, clamp, fma, from_bits, horner, unfused, where
from fastcmv.kernels.maths.coefficients import EXP_WEIGHT, EXPM1

LN2, LN2_LOW = 0.6931471805599453, 2.3190468138462996e-17
LOG2_E = 1.4426950408889634
_ONE_BIAS, _TWO_BIASES = ROUNDER + 1023, ROUNDER + 2046


@unfused
def _reduce(x: float, rounder: float) -> tuple[float, float]:
    """k + rounder, and r."""
    rounded = fma(x, LOG2_E, rounder)
    k = rounded - rounder
    return rounded, fma(k, -LN2_LOW, fma(k, -LN2, x))


@unfused
def _scaled_exp(rounded: float, r: float) -> float:
    """2^k exp r, for k + _TWO_BIASES. In two factors, 2^k reaches the subnormals and infinity."""
    half = bits(rounded) >> 1
    growth = fma(fma(horner(r, EXPM1), r, 1.0), r, 1.0)
    return growth * from_bits(half << 52) * from_bits((bits(rounded) - half) << 52)


@unfused
def exp(x: float) -> float:
    rounded, r = _reduce(clamp(x, -750.0, 750.0), _TWO_BIASES)
    return _scaled_exp(rounded, r)


@unfused
def exp_weight(x: float) -> float:
    """exp x for x <= 0, in 17 operations. It is 0 below -350, so no square of it is subnormal."""
    rounded, r = _reduce(x, _ONE_BIAS)
    return where(x < -350.0, 0.0, horner(r, EXP_WEIGHT) * from_bits(bits(rounded) << 52))
