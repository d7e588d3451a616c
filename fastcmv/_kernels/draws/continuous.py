"""Laws of real numbers, in their standard forms. Each is a kernel of a `Batch`."""

import math
from typing import Any

import numpy as np

from fastcmv._kernels.draws.batch import Batch, address, first_index, words_at
from fastcmv._kernels.draws.rejection import (
    REJECTED,
    VALUE,
    A,
    law,
    new_list,
    new_row,
    pad,
    place_of,
    put,
    settle,
    unfused,
)
from fastcmv._kernels.maths import exp, log, log1p, where
from fastcmv._kernels.matrices import cholesky
from fastcmv._kernels.qmc.lattice import normal_quantile, open_unit_interval, to_normals
from fastcmv._kernels.random import fill_normals
from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import inlined, kernel

# The streams of a draw. Particles share calls of Philox in the first two, so no other law may.
NORMALS, UNIFORMS, OWN, ATTEMPTS = range(4)
_SECOND_ATTEMPTS = 2**32  # for a draw that needs two gammas

_ALWAYS_ACCEPTED = 1e16  # from this shape on, rejections are rarer than rounding could make them
_SINGULAR = 1e-13  # a component that others explain but for this share of its variance is theirs
_COVARIANCE_ROUNDING = 1e-6  # above the root of that, and above float32's rounding


@inlined
def _drop_first(batch: Batch, count: int) -> None:
    """Remove from ``out`` the draws of particles that come before the batch."""
    out = batch.out
    for i in range(batch.size if count else 0):
        out[i] = out[i + count]


@law
def uniform(batch: Batch) -> None:
    """Between 0 and 1, and never either. A call of Philox serves two particles."""
    if batch.quasi_uniforms:
        batch.quasi_uniforms(batch)
        return
    first_call, before = divmod(first_index(batch), 2)
    shared = address(batch, UNIFORMS)
    out = batch.out
    for i in range((before + batch.size + 1) // 2):
        high, low = words_at(shared, first_call + i)
        out[2 * i] = open_unit_interval(high)
        out[2 * i + 1] = open_unit_interval(low)
    _drop_first(batch, before)


@law
def normal(batch: Batch) -> None:
    """The same kind as ``z``. A call of Philox serves four particles."""
    if batch.quasi_uniforms:
        batch.quasi_uniforms(batch)
        to_normals(batch.out[: batch.size])
        return
    before = first_index(batch) % 4
    out = batch.out[: (before + batch.size + 3) & -4]
    key, purpose, step, number = address(batch, NORMALS)
    fill_normals(out, new_row(), key, purpose, step, first_index(batch) - before, number)
    _drop_first(batch, before)


@law
def exponential(batch: Batch) -> None:
    uniform(batch)
    out = batch.out
    for i in range(batch.size):
        out[i] = -log(out[i])


@unfused
def _gamma_attempt(shape: float, for_normal: Any, for_test: Any) -> float:
    """A cubed normal, for a shape of 1 or more (Marsaglia and Tsang, 2000). Over 95% pass."""
    d = shape - 1 / 3
    z = normal_quantile(open_unit_interval(for_normal))
    w = z / (3 * math.sqrt(d))
    u = open_unit_interval(for_test)
    value = d * (1 + w) * (1 + w) * (1 + w)
    if (u < 1 - 0.0331 * (z * z) * (z * z)) | (d > _ALWAYS_ACCEPTED):
        return value
    # With v = (1 + w)³ this is z²/2 + d (1 - v + log v), which would cancel at a large d.
    bound = 0.5 * z * z + d * (3 * log1p(w) - w * (3 + w * (3 + w)))
    return where(log(u) < bound, value, REJECTED)  # the bound is NaN if v is negative


@law
def _raised_gammas(out: Floats, batch: Batch, shapes: Floats, stream: int) -> bool:
    """Gamma draws, with each shape below 1 raised by 1. Says whether there was any such shape.

    Gamma(a) has the law of Gamma(a + 1) U^(1/a). That factor may underflow, so callers apply it.
    """
    pending = new_list()
    wanted = batch.wanted
    count = 0
    raised = False
    for i in range(batch.size):
        is_wanted = wanted >> i & 1
        put(pending, np.uint64(count), i, shapes[i], 0.0)
        count += is_wanted
        raised |= bool(is_wanted) & (shapes[i] < 1)
    first = first_index(batch)
    while count:
        shared = address(batch, stream)
        for i in range(pad(pending, count)):
            high, low = words_at(shared, first + place_of(pending, i))
            shape = pending[A, i]
            pending[VALUE, i] = _gamma_attempt(where(shape < 1, shape + 1, shape), high, low)
        count = settle(out, pending, count)
        stream += 1
    return raised


@unfused
def _log_factor(shape: float, word: Any, unit: float) -> float:
    """``unit`` times the logarithm of the factor that `_raised_gammas` leaves out."""
    return where(shape < 1, log(open_unit_interval(word)) * (unit / abs(shape)), 0.0)


@law
def gamma(batch: Batch) -> None:
    """Of the shape ``a``."""
    shapes = batch.a
    out = batch.out
    if _raised_gammas(out, batch, shapes, np.int64(ATTEMPTS)):
        shared = address(batch, OWN)
        first = first_index(batch)
        for i in range(batch.size):
            out[i] *= exp(_log_factor(shapes[i], words_at(shared, first + i)[0], 1.0))


@law
def beta(batch: Batch) -> None:
    """X / (X + Y), for gammas of the shapes ``a`` and ``b``."""
    a = batch.a
    b = batch.b
    x = batch.out
    y = new_row()
    raised = _raised_gammas(x, batch, a, np.int64(ATTEMPTS))
    raised |= _raised_gammas(y, batch, b, np.int64(_SECOND_ATTEMPTS))
    shared = address(batch, OWN)
    first = first_index(batch)
    for i in range(batch.size if raised else 0):
        high, low = words_at(shared, first + i)
        unit = min(a[i], b[i])  # keeps both terms finite
        y[i] *= exp((_log_factor(b[i], low, unit) - _log_factor(a[i], high, unit)) / unit)
    for i in range(batch.size):
        x[i] = 1 / (1 + y[i] / x[i])


@law
def student(batch: Batch) -> None:
    """Student's t, where ``a`` is half the degrees of freedom: a normal over √(Gamma(a) / a)."""
    a = batch.a
    out = batch.out
    raised = _raised_gammas(out, batch, a, np.int64(ATTEMPTS))
    shared = address(batch, OWN)
    first = first_index(batch)
    for i in range(batch.size):
        z = normal_quantile(open_unit_interval(words_at(shared, first + i)[0]))
        out[i] = z * math.sqrt(a[i] / out[i])
    for i in range(batch.size if raised else 0):
        out[i] *= exp(_log_factor(a[i], words_at(shared, first + i)[1], -0.5))


@kernel
def factor_covariance(factor: Floats, covariance: Floats) -> tuple[bool, float]:
    """Fill in the Cholesky factor. Gives whether it fits, and if not, an entry that it misses."""
    cholesky(factor, covariance, _SINGULAR)
    for i in range(len(factor)):
        for j in range(i + 1):
            product = 0.0
            for k in range(j + 1):
                product += factor[i, k] * factor[j, k]
            scale = math.sqrt(covariance[i, i]) * math.sqrt(covariance[j, j])
            for entry in (covariance[i, j], covariance[j, i]):
                if not abs(entry - product) <= _COVARIANCE_ROUNDING * scale:
                    return False, entry
    return True, 0.0
