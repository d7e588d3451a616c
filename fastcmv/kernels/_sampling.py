"""Seeded resampling and normals."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastcmv._kernels.checks import checked_count, checked_weights
from fastcmv._kernels.dual import compiled_form, dual, threaded, working_memory
from fastcmv._kernels.random import Purpose, fill_normals, whole_blocks
from fastcmv._kernels.resampling import (
    find_ancestors,
    multinomial,
    residual,
    stratified,
    systematic,
)
from fastcmv._kernels.rows import copy
from fastcmv._kernels.seeds import Stream, settle_seed, stream_key
from fastcmv._numba.arrays import Floats, Integers
from fastcmv._numba.jit import kernel
from fastcmv._numba.threads import chunk_range, parallel_for

CHUNK = 2048  # normals or ancestors that are made within the L1 cache

_systematic = threaded(systematic)
_stratified = threaded(stratified)
_multinomial = threaded(multinomial)
_residual = threaded(residual)


def _key(seed: int | None) -> int:
    """Philox's key. Unlike a run's, it is the seed itself, since compiled code has no hash."""
    seed = settle_seed(seed)
    return seed if seed < 2**63 else stream_key(seed, Stream.KERNEL)


compiled_form(_key)(lambda _: lambda seed: checked_count(seed, "seed"))


@kernel
def _ancestors_part(part: int, parts: int, ends: Floats, ancestors: Integers) -> None:
    start, stop = chunk_range(part, parts, ancestors.size)
    for first in range(start, stop, CHUNK):
        find_ancestors(ends, first, ancestors[first : min(first + CHUNK, stop)])


@threaded
@kernel
def _find_ancestors(ends: Floats, ancestors: Integers, threads: int) -> None:
    parallel_for(_ancestors_part, threads, (ends, ancestors))


@kernel
def _copy_part(part: int, parts: int, to: Floats, source: Floats) -> None:
    start, stop = chunk_range(part, parts, to.size)
    copy(to[start:stop], source[start:])


@threaded
@kernel
def _copy(to: Floats, source: Floats, threads: int) -> None:
    parallel_for(_copy_part, threads, (to, source))


@dual
def _resample(method: Callable[..., None], weights: ArrayLike, seed: Any, size: Any) -> Integers:
    given = checked_weights(weights, "weights")
    key = _key(seed)
    ends = working_memory(given.size)  # the methods work in place
    _copy(given.size, ends, given)
    if size is None:
        ancestors = np.empty(ends.size, np.int64)
    else:
        ancestors = np.empty(checked_count(size, "size"), np.int64)
    if ancestors.size:
        method(ends.size, ends, ancestors.size, key, np.int64(0))
        _find_ancestors(ancestors.size, ends, ancestors)
    return ancestors


@dual
def systematic_resample(weights: ArrayLike, seed: int | None, size: int | None = None) -> Integers:
    """The ancestors of ``size`` children (by default N), in rising order.

    Evenly spaced points share one random shift, so a particle has size·w children, rounded up or
    down. A particle of zero weight has none, with every method.

    ``weights`` need not sum to one. ``seed`` is an integer, or from Python None for a fresh one.
    """
    return _resample(_systematic, weights, seed, size)


@dual
def stratified_resample(weights: ArrayLike, seed: int | None, size: int | None = None) -> Integers:
    """Ancestors, in rising order, from one uniform point in each of ``size`` equal strata.

    ``weights`` need not sum to one. ``seed`` is an integer, or from Python None for a fresh one.
    """
    return _resample(_stratified, weights, seed, size)


@dual
def multinomial_resample(weights: ArrayLike, seed: int | None, size: int | None = None) -> Integers:
    """Ancestors, in rising order, from ``size`` independent draws.

    ``weights`` need not sum to one. ``seed`` is an integer, or from Python None for a fresh one.
    """
    return _resample(_multinomial, weights, seed, size)


@dual
def residual_resample(weights: ArrayLike, seed: int | None, size: int | None = None) -> Integers:
    """Ancestors, in rising order: floor(size·w) children for sure, and the rest drawn.

    ``weights`` need not sum to one. ``seed`` is an integer, or from Python None for a fresh one.
    """
    return _resample(_residual, weights, seed, size)


@kernel(allocates=True)
def _normals_part(part: int, parts: int, out: Floats, key: int) -> None:
    longest = min(CHUNK, whole_blocks(out.size))
    normals = np.empty(longest)  # whole blocks, which the end of `out` may not hold
    work = np.empty(longest // 2)
    for chunk in range(*chunk_range(part, parts, (out.size + CHUNK - 1) // CHUNK)):
        first = chunk * CHUNK
        fill_normals(normals, work, key, Purpose.MOVE.value, 0, first, 0)
        copy(out[first : first + CHUNK], normals)


@threaded
@kernel
def _fill_with_normals(out: Floats, key: int, threads: int) -> None:
    parallel_for(_normals_part, threads, (out, key))


@dual
def standard_normals(size: int, seed: int | None) -> Floats:
    """``size`` standard normals. A draw depends only on the seed and on its index.

    They are made in single precision, and their tails end at 6.7 standard deviations.
    """
    out = np.empty(checked_count(size, "size"))
    _fill_with_normals(out.size, out, _key(seed))
    return out
