"""Log-densities of one channel, with no branch, so that a loop over particles vectorises.

The counts use Loader's saddle-point form (2000), in which no two large terms cancel.
"""

import math

import numpy as np

from fastcmv._kernels.maths.bits import fma, horner, unfused, where
from fastcmv._kernels.maths.coefficients import ATANH
from fastcmv._kernels.maths.gamma import LOG_ROOT_TWO_PI, stirling_error
from fastcmv._kernels.maths.logarithm import log, log1p

_AS_INFINITE = 1e100  # a df or a size at which the limiting law holds to the last bit


@unfused
def _checked(y: float, valid: bool, possible: bool, log_density: float) -> float:
    return where(
        math.isnan(y), 0.0, where(valid, where(possible, log_density, -math.inf), math.nan)
    )


@unfused
def _is_count(y: float) -> bool:
    return (y >= 0.0) & (y < math.inf) & (np.floor(y) == y)


@unfused
def _saddle_point(y: float, mean: float, excess: float) -> float:
    """log(mean^y exp(-mean) / y!) for a real y >= 0. ``excess`` is mean - y, found accurately."""
    s = excess / (mean + y)
    near = s * fma(2.0 * y * s * s, horner(s * s, ATANH), -excess)
    far = fma(y, log(mean) - log(y), -excess)
    at_mode = -stirling_error(y) - fma(0.5, log(y), LOG_ROOT_TWO_PI)
    return where(y == 0.0, -mean, where(abs(s) < 0.17, near, far) + at_mode)


@unfused
def normal(y: float, mean: float, sd: float) -> float:
    z = (y - mean) * (1.0 / sd)
    return _checked(y, sd > 0.0, True, fma(-0.5 * z, z, -LOG_ROOT_TWO_PI - log(sd)))


@unfused
def student_t(y: float, df: float, mean: float, scale: float) -> float:
    half = 0.5 * where(df > _AS_INFINITE, _AS_INFINITE, df)
    peak = stirling_error(half + 0.5) - stirling_error(half) + fma(half, log1p(0.5 / half), -0.5)
    z = (y - mean) * (1.0 / scale)
    decay = (half + 0.5) * log1p(z * z * (0.5 / half))
    return _checked(
        y, (df > 0.0) & (scale > 0.0), True, peak - LOG_ROOT_TWO_PI - log(scale) - decay
    )


@unfused
def poisson(y: float, mean: float) -> float:
    possible = _is_count(y) & (mean < math.inf)
    return _checked(y, mean >= 0.0, possible, _saddle_point(y, mean, mean - y))


@unfused
def _split_in_two(a: float, b: float, mean_a: float, mean_b: float, excess_a: float) -> float:
    """The binomial law, as that of two Poisson counts given their sum."""
    joint = _saddle_point(a, mean_a, excess_a) + _saddle_point(b, mean_b, -excess_a)
    return joint - _saddle_point(a + b, a + b, 0.0)


@unfused
def binomial(y: float, n: float, p: float) -> float:
    log_mass = _split_in_two(y, n - y, n * p, n * (1.0 - p), fma(n, p, -y))
    return _checked(y, _is_count(n) & (p >= 0.0) & (p <= 1.0), _is_count(y) & (y <= n), log_mass)


@unfused
def negative_binomial(y: float, mean: float, size: float) -> float:
    size = where(size > _AS_INFINITE, _AS_INFINITE, size)
    n, p, q = y + size, mean / (mean + size), size / (mean + size)
    log_mass = _split_in_two(y, size, n * p, n * q, (mean - y) * q) + log(size / n)
    return _checked(y, (mean >= 0.0) & (size > 0.0), _is_count(y) & (mean < math.inf), log_mass)
