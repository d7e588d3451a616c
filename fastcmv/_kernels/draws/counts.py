"""Laws of whole numbers, which are held as floats. Each is a kernel of a `Batch`."""

import math
from typing import Any

import numpy as np
from numba.extending import intrinsic

from fastcmv._kernels.draws.batch import Batch, address, first_index, words_at
from fastcmv._kernels.draws.continuous import ATTEMPTS, OWN, uniform
from fastcmv._kernels.draws.rejection import (
    REJECTED,
    VALUE,
    A,
    B,
    law,
    new_list,
    new_row,
    pad,
    place_of,
    put,
    settle,
    unfused,
)
from fastcmv._kernels.maths import exp, fma, horner, log, log1p, where
from fastcmv._kernels.qmc.lattice import open_unit_interval
from fastcmv._kernels.random import unit_interval
from fastcmv._numba.arrays import Floats
from fastcmv._numba.structs import emit_struct

_BY_REJECTION = 10.0  # the least mean for which Hörmann's constants hold
_NEGLIGIBLE = 1e-25  # inversion stops at such a mass, should rounding have left the total below 1

# log Γ(x) - (x - 1/2) log x + x - log √2π: a series that is good to 1e-12 from 8 on, and a table.
_STIRLING_SERIES = (1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
_STIRLING_TABLE = tuple(
    math.lgamma(x) - (x - 0.5) * math.log(x) + x - math.log(2 * math.pi) / 2 for x in range(1, 8)
)


@unfused
def _stirling_series(x: float) -> float:
    inverse = 1 / x
    return inverse * horner(inverse * inverse, _STIRLING_SERIES)


@unfused
def _stirling_error(x: float) -> float:
    """For a whole x. It takes no logarithm, unlike that of `maths.special`."""
    error = _stirling_series(x)
    for i in range(len(_STIRLING_TABLE)):
        error = where(x == i + 1, _STIRLING_TABLE[i], error)
    return error


@unfused
def _poisson_attempt(mean: float, high: Any, low: Any) -> float:
    """Transformed rejection: PTRS, with its symbols and constants (Hörmann, 1993)."""
    u = open_unit_interval(high) - 0.5
    v = open_unit_interval(low)
    b = 0.931 + 2.53 * math.sqrt(mean)
    a = -0.059 + 0.02483 * b
    edge = 0.5 - abs(u)
    k = np.floor((2 * a / edge + b) * u + mean + 0.43)
    if (edge >= 0.07) & ((0.9277 - v) * (b - 2) >= 3.6224):  # surely under the mass
        return k
    height = v * (1.1239 + 1.1328 / (b - 3.4)) * edge * edge / (a + b * edge * edge)
    # The logarithm of the mass times √(2π mean), in a form that does not cancel at a huge mean.
    excess = k + 1 - mean
    log_mass = excess - (k + 0.5) * log1p(excess / mean) - _stirling_error(k + 1)
    passes = log(height * math.sqrt(mean) * math.sqrt(2 * math.pi)) <= log_mass
    return where(passes & (k >= 0), k, REJECTED)


@unfused
def _binomial_attempt(n: float, p: float, high: Any, low: Any) -> float:
    """For p <= 1/2: BTRS, with its symbols and constants (Hörmann, 1993)."""
    u = open_unit_interval(high) - 0.5
    v = open_unit_interval(low)
    sd = math.sqrt(n * p * (1 - p))
    b = 1.15 + 2.53 * sd
    a = -0.0873 + 0.0248 * b + 0.01 * p
    edge = 0.5 - abs(u)
    k = np.floor((2 * a / edge + b) * u + n * p + 0.5)
    possible = (k >= 0) & (k <= n)
    if possible & (edge >= 0.07) & ((0.92 - v) * b >= 4.2):  # surely under the mass
        return k
    height = v * (2.83 * b + 5.1) * sd * edge * edge / (b * (a + b * edge * edge))
    # The logarithm of the mass over that at the mode, in a form that does not cancel at a huge n.
    mode = np.floor((n + 1) * p)
    below = mode + 1
    above = n - mode + 1
    log_ratio = (k - mode) * log(p * above / ((1 - p) * below))
    log_ratio -= (k + 0.5) * log1p((k - mode) / below) + (n - k + 0.5) * log1p((mode - k) / above)
    log_ratio += _stirling_series(below) + _stirling_series(above)
    log_ratio -= _stirling_error(k + 1) + _stirling_error(n - k + 1)
    return where(possible & (log(height) <= log_ratio), k, REJECTED)


@law
def _invert(batch: Batch, pending: Floats, count: int, mass: Floats, is_binomial: bool) -> None:
    """Count up from 0 until the masses add up to a uniform, with all who are listed in step.

    ``mass`` starts as that of 0. The mass of k is that of k - 1 times B (A + 1 - k) / k for a
    binomial, and B / k for a Poisson law. All of ``batch.out`` is overwritten.
    """
    length = pad(pending, count)
    uniform(batch)
    out = batch.out
    rest = new_row()
    for i in range(length):
        rest[i] = out[np.uint64(place_of(pending, i))]
        pending[VALUE, i] = 0.0
    k = 0.0
    rising = 1
    while rising:
        k += 1
        inverse = 1 / k
        rising = 0
        for i in range(length):
            rest[i] -= mass[i]
            ratio = pending[B, i] * inverse * where(is_binomial, pending[A, i] + 1 - k, 1.0)
            rises = (rest[i] >= 0) & (mass[i] * ratio > _NEGLIGIBLE)
            mass[i] = where(rises, mass[i] * ratio, 0.0)
            pending[VALUE, i] += where(rises, 1.0, 0.0)
            rising += rises
    settle(out, pending, count)


@unfused
def _list_by_method(
    batch: Batch, small: Floats, large: Floats, sizes: Floats, rates: Floats
) -> tuple[int, int]:
    """List the wanted draws by whether their mean, size times rate, is small. Gives the counts."""
    wanted = batch.wanted
    n_small = 0
    n_large = 0
    for i in range(batch.size):
        size = sizes[i]
        rate = rates[i]
        is_wanted = wanted >> i & 1
        is_large = is_wanted & (size * rate >= _BY_REJECTION)
        put(small, np.uint64(n_small), i, size, rate)
        put(large, np.uint64(n_large), i, size, rate)
        n_large += is_large
        n_small += is_wanted - is_large
    return n_small, n_large


@law
def poisson(batch: Batch) -> None:
    """Of the mean ``a``."""
    small = new_list()
    large = new_list()
    row = new_row()
    row[: batch.size] = 1.0
    n_small, count = _list_by_method(batch, small, large, row, batch.a)
    if n_small:
        for i in range(pad(small, n_small)):
            row[i] = exp(-small[B, i])
        _invert(batch, small, n_small, row, np.bool_(False))
    first = first_index(batch)
    stream = ATTEMPTS
    while count:
        shared = address(batch, stream)
        for i in range(pad(large, count)):
            high, low = words_at(shared, first + place_of(large, i))
            large[VALUE, i] = _poisson_attempt(large[B, i], high, low)
        count = settle(batch.out, large, count)
        stream += 1


@law
def binomial(batch: Batch) -> None:
    """Of ``a`` trials with the chance ``b``. It counts the rarer of successes and failures."""
    trials = batch.a
    chances = batch.b
    out = batch.out
    small = new_list()
    large = new_list()
    row = new_row()
    for i in range(batch.size):
        row[i] = min(chances[i], 1 - chances[i])
    n_small, count = _list_by_method(batch, small, large, trials, row)
    if n_small:
        for i in range(pad(small, n_small)):
            p = small[B, i]
            row[i] = exp(small[A, i] * log1p(-p))
            small[B, i] = p / (1 - p)
        _invert(batch, small, n_small, row, np.bool_(True))
    first = first_index(batch)
    stream = ATTEMPTS
    while count:
        shared = address(batch, stream)
        for i in range(pad(large, count)):
            high, low = words_at(shared, first + place_of(large, i))
            large[VALUE, i] = _binomial_attempt(large[A, i], large[B, i], high, low)
        count = settle(out, large, count)
        stream += 1
    for i in range(batch.size):
        out[i] = where(chances[i] > 0.5, trials[i] - out[i], out[i])


@law
def integers(batch: Batch) -> None:
    """From 0 to ``a`` - 1. A uniform of 104 bits leaves even 2^53 values equally likely."""
    uniform(batch)
    spans = batch.a
    out = batch.out
    shared = address(batch, OWN)
    first = first_index(batch)
    for i in range(batch.size):
        finer = (unit_interval(words_at(shared, first + i)[0]) - 0.5) * 2.0**-52
        scaled = max(fma(out[i], spans[i], finer * spans[i]), 0.0)
        out[i] = min(np.floor(scaled), spans[i] - 1)


@intrinsic
def _new_batch(_: Any) -> Any:
    """A zeroed `Batch` that lives until the calling function returns."""
    kind = Batch._numba_type_
    return kind(), lambda context, builder, signature, arguments: emit_struct(builder, kind)


@law
def one_binomial(key: int, purpose: int, step: int, number: int, n: float, p: float) -> float:
    """A single draw at an address, for the package's own kernels."""
    batch = _new_batch()
    batch.key = key
    batch.purpose = purpose
    batch.step = step
    batch.number = number
    batch.size = batch.wanted = 1
    batch.a = new_row()
    batch.b = new_row()
    batch.out = new_row()
    batch.a[0] = n
    batch.b[0] = p
    binomial(batch)
    return batch.out[0]
