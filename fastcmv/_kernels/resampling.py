"""Resampling in parallel, with the same result on any number of threads.

Each method is ``method(weights, size, key, step, threads)``. In place, it turns unnormalised
weights into *ends*: the number of children of all the particles up to and including each one.
`find_ancestors` then reads off the parents of any stretch of children.
"""

import numpy as np

from fastcmv._kernels.draws import binomial, new_draws
from fastcmv._kernels.maths.bits import where
from fastcmv._kernels.random import Purpose, random_words, unit_interval
from fastcmv._numba.arrays import Floats, Integers
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.threads import chunk_range, parallel_for

BLOCK = 1024
_GENEROUS = 1 + 1e-12  # N w is a whole number for equal weights, but may round to just below it


@inlined
def _count_blocks(weights: Floats) -> int:
    return (weights.size + BLOCK - 1) // BLOCK


@inlined
def _uniform(key: int, step: int, index: int, draw: int) -> float:
    return unit_interval(random_words(key, Purpose.RESAMPLE.value, step, index, draw)[0])


@kernel
def cumulate(part: int, parts: int, weights: Floats, offsets: Floats) -> None:
    start, stop = chunk_range(part, parts, offsets.size - 1)
    for b in range(start, stop):
        block, total = weights[b * BLOCK : (b + 1) * BLOCK], 0.0
        for i in range(block.size):
            total += block[i]
            block[i] = total
        offsets[b + 1] = total


@inlined
def points_below(level: float, total: float, size: int, u: float) -> float:
    """How many of the points (j + u) total / size lie below ``level``.

    Equal levels give equal counts, so a zero weight has no child; the total gives all of them.
    """
    position = level * (size / total)
    stratum = np.floor(position)
    return size if level >= total else min(stratum + (u < position - stratum), size)


@kernel
def count_strata(
    part: int, parts: int, ends: Floats, offsets: Floats, size: int, key: int, step: int, one: bool
) -> None:
    start, stop = chunk_range(part, parts, offsets.size - 1)
    total, shared = offsets[-1], _uniform(key, step, 0, 0)
    for b in range(start, stop):
        block, offset = ends[b * BLOCK : (b + 1) * BLOCK], offsets[b]
        if one:
            for i in range(block.size):
                block[i] = points_below(offset + block[i], total, size, shared)
        else:
            for i in range(block.size):
                level = offset + block[i]
                u = _uniform(key, step, int(level * (size / total)), 0)
                block[i] = points_below(level, total, size, u)


@kernel(allocates=True, forceinline=True)
def _by_strata(weights: Floats, size: int, key: int, step: int, threads: int, one: bool) -> None:
    offsets = np.zeros(_count_blocks(weights) + 1)
    parallel_for(cumulate, threads, (weights, offsets))
    for b in range(1, offsets.size):
        offsets[b] += offsets[b - 1]
    parallel_for(count_strata, threads, (weights, offsets, size, key, step, one))


@kernel
def systematic(weights: Floats, size: int, key: int, step: int, threads: int) -> None:
    """Evenly spaced points, shifted by one uniform draw."""
    _by_strata(weights, size, key, step, threads, np.bool_(True))


@kernel
def stratified(weights: Floats, size: int, key: int, step: int, threads: int) -> None:
    """One uniform point in each of ``size`` equal strata."""
    _by_strata(weights, size, key, step, threads, np.bool_(False))


@inlined
def _split(weight: float, unit: float) -> tuple[float, float]:
    """The children that a weight is sure of at one per ``unit``, and the weight left over."""
    sure = np.floor(weight * _GENEROUS / unit)
    return sure, max(weight - sure * unit, 0.0) if sure > 0 else weight


@kernel(sums=True)
def split_blocks(
    part: int, parts: int, weights: Floats, unit: float, sure: Floats, left: Floats
) -> None:
    start, stop = chunk_range(part, parts, sure.size)
    for b in range(start, stop):
        block, children, rest = weights[b * BLOCK : (b + 1) * BLOCK], 0.0, 0.0
        for i in range(block.size):
            certain, remainder = _split(block[i], unit)
            children, rest = children + certain, rest + remainder
        sure[b], left[b] = children, rest


@kernel
def _bisect(levels: Floats, targets: Floats, found: Integers) -> None:
    """For each target the first level above it, or else the last.

    The searches advance together, so they overlap and have no branch to miss.
    """
    for j in range(targets.size):
        found[j] = 0
    span = levels.size
    while span > 1:
        half = span >> 1
        middles = levels[half - 1 :]
        for j in range(targets.size):
            found[j] += half & -np.int64(middles[np.uint64(found[j])] <= targets[j])
        span -= half


@kernel(allocates=True)
def draw_in_blocks(
    part: int,
    parts: int,
    weights: Floats,
    unit: float,
    before: Floats,
    draws: Floats,
    key: int,
    step: int,
) -> None:
    levels, targets, found = np.empty(BLOCK), np.empty(BLOCK), np.empty(BLOCK, np.int64)
    start, stop = chunk_range(part, parts, draws.size)
    for b in range(start, stop):
        block, total, last = weights[b * BLOCK : (b + 1) * BLOCK], 0.0, 0
        for i in range(block.size):
            block[i], remainder = _split(block[i], unit)
            total += remainder
            levels[i], last = total, i if remainder > 0 else last
        live, count, first = levels[: last + 1], int(draws[b]), int(before[b])
        for done in range(0, count, BLOCK):
            batch = min(BLOCK, count - done)
            for j in range(batch):
                targets[j] = total * _uniform(key, step, first + done + j, 0)
            _bisect(live, targets[:batch], found)
            for j in range(batch):
                block[np.uint64(found[j])] += 1
        children = before[b]
        for i in range(block.size):
            children += block[i]
            block[i] = children


@kernel(allocates=True, forceinline=True)
def _by_draws(weights: Floats, size: int, key: int, step: int, threads: int, floor: bool) -> None:
    blocks, unit = _count_blocks(weights), np.inf
    sure, left, later, draws = (
        np.zeros(blocks),
        np.zeros(blocks),
        np.zeros(blocks),
        np.zeros(blocks),
    )
    for _ in range(1 + floor):  # the first round finds the total, which fixes the unit
        unit = later[0] / size if later[0] else unit
        parallel_for(split_blocks, threads, (weights, unit, sure, left))
        total, undecided = 0.0, float(size)
        for b in range(blocks - 1, -1, -1):
            total, undecided = total + left[b], undecided - sure[b]
            later[b] = total

    rng, children = new_draws(), 0.0
    rng.key, rng.purpose, rng.step, rng.count = key, Purpose.RESAMPLE.value, step, 1
    for b in range(blocks):
        draws[b] = binomial(rng, undecided, left[b] / later[b]) if left[b] else 0
        undecided -= draws[b]
        sure[b], children = children, children + sure[b] + draws[b]
    parallel_for(draw_in_blocks, threads, (weights, unit, sure, draws, key, step))


@kernel
def multinomial(weights: Floats, size: int, key: int, step: int, threads: int) -> None:
    """Independent draws: binomials share them among the blocks, which then place their own."""
    _by_draws(weights, size, key, step, threads, np.bool_(False))


@kernel
def residual(weights: Floats, size: int, key: int, step: int, threads: int) -> None:
    """floor(size w) children for sure, and the rest by independent draws."""
    _by_draws(weights, size, key, step, threads, np.bool_(True))


METHODS = {f.__name__: f for f in (systematic, stratified, multinomial, residual)}


@kernel
def find_ancestors(ends: Floats, first: int, ancestors: Integers) -> None:
    """The parents of children ``first``, ``first + 1``, ..."""
    for j in range(ancestors.size):
        ancestors[j] = 0
    low, high = 0, ends.size - 1
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if ends[middle] <= first else (low, middle)
    ancestors[0] = low
    # Mark each parent's first child. The childless are overwritten, so no branch tests for them.
    for before in range(ancestors[0], ends.size):
        child = int(ends[np.uint64(before)]) - first
        if child >= ancestors.size:
            break
        ancestors[np.uint64(child)] = before + 1
    parent = 0
    for j in range(ancestors.size):
        parent = where(ancestors[j], ancestors[j], parent)
        ancestors[j] = parent
