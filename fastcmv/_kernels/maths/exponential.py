"""Exponentials: x = k log 2 + r with |r| <= log(2) / 2, so that exp x = 2^k exp r."""

from fastcmv._kernels.maths.bits import (
    ROUNDER,
    add_exactly,
    bits,
    clamp,
    fma,
    from_bits,
    horner,
    unfused,
    where,
)
from fastcmv._kernels.maths.coefficients import EXP_WEIGHT, EXPM1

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
def _exp_reduced(r: float) -> float:
    return fma(fma(horner(r, EXPM1), r, 1.0), r, 1.0)


@unfused
def _scale(x: float, rounded: float) -> float:
    """2^k x, given k + _TWO_BIASES. In two factors, 2^k reaches the subnormals and infinity."""
    half = bits(rounded) >> 1
    return x * from_bits(half << 52) * from_bits((bits(rounded) - half) << 52)


@unfused
def power_of_two(k: float) -> float:
    """For a whole k from -1022 to 1023."""
    return from_bits(bits(k + _ONE_BIAS) << 52)


@unfused
def exp(x: float) -> float:
    rounded, r = _reduce(clamp(x, -750.0, 750.0), _TWO_BIASES)
    return _scale(_exp_reduced(r), rounded)


@unfused
def half_exp(x: float) -> float:
    """exp(x) / 2, which overflows later than exp x."""
    rounded, r = _reduce(clamp(x, -750.0, 750.0), _TWO_BIASES - 1)
    return _scale(_exp_reduced(r), rounded)


@unfused
def exp_weight(x: float) -> float:
    """exp x for x <= 0, in 17 operations. It is 0 below -350, so no square of it is subnormal."""
    rounded, r = _reduce(where(x < -350.0, -709.0, x), _ONE_BIAS)  # there the bits of 2^k are 0
    return horner(r, EXP_WEIGHT) * from_bits(bits(rounded) << 52)


@unfused
def exp2(x: float) -> float:
    x = clamp(x, -1080.0, 1080.0)
    rounded = x + _TWO_BIASES
    return _scale(_exp_reduced((x - (rounded - _TWO_BIASES)) * LN2), rounded)


@unfused
def expm1(x: float) -> float:
    rounded, r = _reduce(clamp(x, -40.0, 710.0), _ONE_BIAS - 1)
    half_scale = from_bits(bits(rounded) << 52)  # 2^k itself can overflow
    half = fma(half_scale, fma(r * r, horner(r, EXPM1), r), half_scale - 0.5)
    return where(abs(x) < 2.0**-54, x, half + half)


@unfused
def exp_of_sum(x: float, low: float) -> float:
    """exp(x + low) for a tiny ``low``, so closely that a result which is a float is met exactly."""
    low = where(abs(x) < 750.0, low, 0.0)
    x = clamp(x, -750.0, 750.0)
    rounded = fma(x, LOG2_E, _TWO_BIASES)
    k = rounded - _TWO_BIASES
    r, r_low = add_exactly(fma(k, -LN2, x), fma(k, -LN2_LOW, low))
    linear, linear_low = add_exactly(1.0, r)
    return _scale(linear + fma(r * r, horner(r, EXPM1), fma(r_low, linear, linear_low)), rounded)
