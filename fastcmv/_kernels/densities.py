"""The compiled log-densities behind ``fastcmv.logpdf``.

They have no branch that depends on a particle, so that a loop over particles vectorises.
"""

import functools
import math
import sys
from typing import Any

import numpy as np
from numba import TypingError, types
from numba.extending import overload

from fastcmv._kernels.maths.arithmetic import unfused
from fastcmv._kernels.maths.coefficients import ATANH
from fastcmv._kernels.maths.exponential import log, log1p
from fastcmv._kernels.maths.special import LOG_ROOT_TWO_PI, stirling_error
from fastcmv._numba.compat import reference_counting
from fastcmv._numba.intrinsics import (
    cast_to_floats,
    fma,
    horner,
    multiply_add,
    stack_floats,
    unrolled_sum,
    where,
)
from fastcmv._numba.jit import OPTIONS, inlined, kernel

MISMATCH = "logpdf: each parameter must be one number, or one number for each channel of y"
NOT_SQUARE = "logpdf.multivariate_normal: cov must be k rows of k numbers, for the k channels of y"

_READS_LISTS = OPTIONS | {"forceinline": True}  # which needs reference counts
INLINED = _READS_LISTS | reference_counting(False)

# One channel. The counts use the saddle-point form of Loader (2000): no two large terms cancel.

_AS_INFINITE = 1e100  # a df or a size at which the limiting law holds to the last bit
_ATANH_RANGE = 0.17  # of the polynomial


@unfused
def _checked(y: float, valid: bool, possible: bool, log_density: float) -> float:
    """0 for a missing y, NaN unless the parameters are valid, and -inf unless y is possible."""
    log_density = where(possible, log_density, -math.inf)
    return where(math.isnan(y), 0.0, where(valid, log_density, math.nan))


@unfused
def _is_count(y: float) -> bool:
    return (y >= 0.0) & (y < math.inf) & (np.floor(y) == y)


@unfused
def _saddle_point(y: float, mean: float, excess: float) -> float:
    """log(mean^y exp(-mean) / y!) for a real y >= 0. ``excess`` is mean - y, found accurately.

    It is its value at mean = y, plus y log(mean / y) - excess. Where those two terms nearly cancel,
    the series of log(mean / y) = 2 atanh s gives their difference.
    """
    s = excess / (mean + y)
    near = s * multiply_add(2.0 * y * s * s, horner(s * s, ATANH), -excess)
    far = multiply_add(y, log(mean) - log(y), -excess)
    at_mode = -stirling_error(y) - multiply_add(0.5, log(y), LOG_ROOT_TWO_PI)
    return where(y == 0.0, -mean, where(abs(s) < _ATANH_RANGE, near, far) + at_mode)


@unfused
def normal(y: float, mean: float, sd: float) -> float:
    z = (y - mean) * (1.0 / sd)
    return _checked(y, sd > 0.0, True, multiply_add(-0.5 * z, z, -LOG_ROOT_TWO_PI - log(sd)))


@unfused
def student_t(y: float, df: float, mean: float, scale: float) -> float:
    half = 0.5 * where(df > _AS_INFINITE, _AS_INFINITE, df)
    # log Γ(half + 1/2) - log Γ(half) - log √half, with the large terms cancelled on paper.
    peak = stirling_error(half + 0.5) - stirling_error(half)
    peak += multiply_add(half, log1p(0.5 / half), -0.5)
    z = (y - mean) * (1.0 / scale)
    decay = (half + 0.5) * log1p(z * z * (0.5 / half))
    valid = (df > 0.0) & (scale > 0.0)
    return _checked(y, valid, True, peak - LOG_ROOT_TWO_PI - log(scale) - decay)


@unfused
def poisson(y: float, mean: float) -> float:
    possible = _is_count(y) & (mean < math.inf)
    return _checked(y, mean >= 0.0, possible, _saddle_point(y, mean, mean - y))


@unfused
def _split_in_two(a: float, b: float, mean_a: float, mean_b: float, excess_a: float) -> float:
    """The binomial law, as that of two Poisson counts a and b given their sum."""
    joint = _saddle_point(a, mean_a, excess_a) + _saddle_point(b, mean_b, -excess_a)
    return joint - _saddle_point(a + b, a + b, 0.0)


@unfused
def binomial(y: float, n: float, p: float) -> float:
    log_mass = _split_in_two(y, n - y, n * p, n * (1.0 - p), fma(n, p, -y))
    valid = _is_count(n) & (p >= 0.0) & (p <= 1.0)
    return _checked(y, valid, _is_count(y) & (y <= n), log_mass)


@unfused
def negative_binomial(y: float, mean: float, size: float) -> float:
    """size / n times the binomial probability of y successes in n = y + size trials."""
    size = where(size > _AS_INFINITE, _AS_INFINITE, size)
    n = y + size
    p = mean / (mean + size)
    q = size / (mean + size)
    log_mass = _split_in_two(y, size, n * p, n * q, (mean - y) * q) + log(size / n)
    valid = (mean >= 0.0) & (size > 0.0)
    return _checked(y, valid, _is_count(y) & (mean < math.inf), log_mass)


# Several channels. An argument is one number, or one for each channel in a tuple, list or array.


def _is_number(kind: Any) -> bool:
    return isinstance(kind, types.Number | types.Boolean)


def _fixed_length(y: Any, *others: Any) -> int | None:
    """The number of channels, if the types of the arguments tell it."""
    tuples = (len(kind) for kind in (y, *others) if isinstance(kind, types.BaseTuple))
    return 1 if _is_number(y) else next(tuples, None)


def _channel(value: Any, i: int) -> Any:
    """Item i of a sequence as a float, or the number itself. Compiled code only."""


@overload(_channel, jit_options=_READS_LISTS, strict=False)
def _compiled_channel(value: Any, i: Any) -> Any:
    if _is_number(value):
        return lambda value, i: cast_to_floats(value)
    if isinstance(value, types.Array) and value.ndim != 1:
        raise TypingError(MISMATCH)
    return lambda value, i: cast_to_floats(cast_to_floats(value)[i])


def _length(value: Any, of_number: int) -> Any:
    """The length of a sequence, or ``of_number``. Compiled code only."""


@overload(_length, jit_options=_READS_LISTS, strict=False)
def _compiled_length(value: Any, of_number: Any) -> Any:
    if _is_number(value):
        return lambda value, of_number: of_number
    return lambda value, of_number: len(value)


@functools.cache
def sum_over_channels(density: Any) -> Any:
    """An intrinsic that adds ``density`` over the channels of a tuple (y, *parameters)."""
    return unrolled_sum(density, _channel, _length, _fixed_length, MISMATCH)


# The multivariate normal, by cov = L D Lᵀ with a unit lower triangular L. ``work`` has k + 2 rows
# of k floats, flat: the matrix, then y - mean, then the variances.

_MOST_ON_STACK = 16  # channels; with more, an allocation costs little beside the factorisation
_STACK_FLOATS = _MOST_ON_STACK * (_MOST_ON_STACK + 2)
_ASYMMETRY = 1e-5  # allows for the rounding of a float32 matrix
# For each channel. A lower bound would pass some singular matrices for their rounding errors, and
# a higher one refuse some whose density still has a few right digits.
_SINGULAR = 16 * sys.float_info.epsilon


@inlined
def _check_shapes(y: Any, mean: Any, cov: Any, k: int) -> None:
    if _length(y, 1) != k or _length(mean, k) != k:
        raise ValueError(MISMATCH)
    if len(cov) != k:
        raise ValueError(NOT_SQUARE)
    for i in range(k):
        if len(cov[i]) != k:
            raise ValueError(NOT_SQUARE)


@inlined
def _load(y: Any, mean: Any, cov: Any, k: int, work: Any) -> None:
    """Fill ``work``. A missing channel becomes an independent standard normal at its mean."""
    for i in range(k):
        row_missing = math.isnan(_channel(y, i))
        for j in range(k):
            missing = row_missing | math.isnan(_channel(y, j))
            work[k * i + j] = where(missing, where(i == j, 1.0, 0.0), _channel(cov[i], j))
        work[k * k + i] = where(row_missing, 0.0, _channel(y, i) - _channel(mean, i))
        work[k * (k + 1) + i] = work[k * i + i]


@inlined
def _is_symmetric(k: int, work: Any) -> bool:
    symmetric = True
    for i in range(k):
        for j in range(i):
            gap = work[k * i + j] - work[k * j + i]
            symmetric &= gap * (gap / work[k * i + i]) <= _ASYMMETRY**2 * work[k * j + j]
    return symmetric


@inlined
def _eliminate(k: int, work: Any) -> None:
    """Regress each channel on the earlier ones, in place.

    The diagonal becomes D, the variances that are left, and y - mean becomes the residuals. Above
    the diagonal, column j becomes row j of L⁻¹: how much of each earlier channel residual j holds.
    """
    for pivot in range(k):
        inverse = 1.0 / work[k * pivot + pivot]
        for j in range(pivot + 1, k):
            slope = work[k * j + pivot] * inverse
            work[k * pivot + j] = -slope
            for i in range(j, k + 1):
                work[k * i + j] -= slope * work[k * i + pivot]
    for pivot in range(k):  # within the loops above, this would be too much for LLVM to unroll
        for j in range(pivot + 1, k):
            for i in range(pivot):
                work[k * i + j] += work[k * pivot + j] * work[k * i + pivot]


@inlined
def _is_definite(k: int, work: Any) -> bool:
    """Whether every variance in D is above its own rounding error, after `_eliminate`.

    That error is in proportion to the variances of the terms that cancel in the residual. They far
    exceed the channel's own if the earlier channels are nearly dependent. The ratio of the two is a
    Rayleigh quotient of the correlation matrix, so the channels' units play no part.
    """
    variances = k * (k + 1)
    definite = True
    for j in range(k):
        cancelled = abs(work[variances + j])
        for i in range(j):
            cancelled += work[k * i + j] * (work[k * i + j] * work[variances + i])
        definite &= work[k * j + j] > _SINGULAR * k * cancelled
    return definite


@inlined
def _joint_normal(y: Any, mean: Any, cov: Any, k: int, work: Any) -> float:
    _check_shapes(y, mean, cov, k)
    _load(y, mean, cov, k, work)
    symmetric = _is_symmetric(k, work)
    _eliminate(k, work)
    total = 0.0
    for i in range(k):
        residual = work[k * k + i]
        variance = work[k * i + i]
        term = -0.5 * (residual * residual * (1.0 / variance) + log(variance)) - LOG_ROOT_TWO_PI
        total += where(math.isnan(_channel(y, i)), 0.0, term)
    return where(symmetric & _is_definite(k, work), total, math.nan)


@kernel(allocates=True)
def _joint_normal_on_heap(y: Any, mean: Any, cov: Any, k: int) -> float:
    return _joint_normal(y, mean, cov, k, np.empty(k * (k + 2)))


@kernel
def multivariate_normal(y: Any, mean: Any, cov: Any) -> float:
    """For any number of channels."""
    k = len(y)
    if k > _MOST_ON_STACK:
        return _joint_normal_on_heap(y, mean, cov, k)
    return _joint_normal(y, mean, cov, k, stack_floats(_STACK_FLOATS))


def multivariate_normal_for(*kinds: Any) -> Any:
    """The form for arguments of these types. If they tell k, LLVM can unroll, and so vectorise."""
    k = _fixed_length(*kinds)
    if k is None:
        return lambda y, mean, cov: multivariate_normal(y, mean, cov)
    size = k * (k + 2)
    return lambda y, mean, cov: _joint_normal(y, mean, cast_to_floats(cov), k, stack_floats(size))
