"""Resampling in parallel, with the same result on any number of threads.

Each method is ``method(weights, size, key, step, threads)``. In place, it turns unnormalised
weights into *ends*: the number of children of all the particles up to and including each one.
`find_ancestors` then reads off the parents of any stretch of children. Douc, Cappé and Moulines
(2005) describe and compare the four methods.

A kernel whose arguments begin with ``part, parts`` does one thread's blocks of a `parallel_for`.
"""

import numpy as np

from fastcmv._kernels.draws.counts import one_binomial
from fastcmv._kernels.random import Purpose, random_words, unit_interval
from fastcmv._numba.arrays import Floats, Integers
from fastcmv._numba.intrinsics import where
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.threads import chunk_range, parallel_for

BLOCK = 1024  # weights: a block stays in the L1 cache, and the serial pass over the blocks is short
_ROUND_UP = 1 + 1e-12  # N w is a whole number for equal weights, but may round to just below it


@inlined
def _count_blocks(weights: Floats) -> int:
    return (weights.size + BLOCK - 1) // BLOCK


@inlined
def _uniform(key: int, step: int, index: int) -> float:
    return unit_interval(random_words(key, Purpose.RESAMPLE.value, step, index, 0)[0])


@kernel
def cumulate(part: int, parts: int, weights: Floats, offsets: Floats) -> None:
    """Turn each block b into its running sums, and write its total to ``offsets[b + 1]``."""
    start, stop = chunk_range(part, parts, offsets.size - 1)
    for b in range(start, stop):
        block = weights[b * BLOCK : (b + 1) * BLOCK]
        total = 0.0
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
    part: int,
    parts: int,
    ends: Floats,
    offsets: Floats,
    size: int,
    key: int,
    step: int,
    one_draw: bool,
) -> None:
    """Turn the running sums of `cumulate` into ends.

    ``offsets`` has the weight before each block, and last the total. The strata share ``one_draw``,
    or else each has its own.
    """
    start, stop = chunk_range(part, parts, offsets.size - 1)
    total = offsets[-1]
    shared = _uniform(key, step, 0)
    for b in range(start, stop):
        block = ends[b * BLOCK : (b + 1) * BLOCK]
        offset = offsets[b]
        if one_draw:
            for i in range(block.size):
                block[i] = points_below(offset + block[i], total, size, shared)
        else:
            for i in range(block.size):
                level = offset + block[i]
                stratum = int(level * (size / total))
                block[i] = points_below(level, total, size, _uniform(key, step, stratum))


@kernel(allocates=True, forceinline=True)
def _by_strata(
    weights: Floats, size: int, key: int, step: int, threads: int, one_draw: bool
) -> None:
    offsets = np.zeros(_count_blocks(weights) + 1)
    parallel_for(cumulate, threads, (weights, offsets))
    for b in range(1, offsets.size):
        offsets[b] += offsets[b - 1]
    parallel_for(count_strata, threads, (weights, offsets, size, key, step, one_draw))


@kernel
def systematic(weights: Floats, size: int, key: int, step: int, threads: int) -> None:
    """Evenly spaced points, shifted by one uniform draw."""
    _by_strata(weights, size, key, step, threads, np.bool_(True))  # a literal would compile anew


@kernel
def stratified(weights: Floats, size: int, key: int, step: int, threads: int) -> None:
    """One uniform point in each of ``size`` equal strata."""
    _by_strata(weights, size, key, step, threads, np.bool_(False))


@inlined
def _split(weight: float, unit: float) -> tuple[float, float]:
    """The children that a weight is sure of at one per ``unit``, and the weight left over."""
    sure = np.floor(weight * _ROUND_UP / unit)
    return sure, max(weight - sure * unit, 0.0) if sure > 0 else weight


@kernel(sums=True)
def split_blocks(
    part: int, parts: int, weights: Floats, unit: float, sure: Floats, left: Floats
) -> None:
    """Write each block's ``sure`` children, and its weight that is ``left`` over. See `_split`."""
    start, stop = chunk_range(part, parts, sure.size)
    for b in range(start, stop):
        block = weights[b * BLOCK : (b + 1) * BLOCK]
        children = rest = 0.0
        for i in range(block.size):
            certain, remainder = _split(block[i], unit)
            children += certain
            rest += remainder
        sure[b] = children
        left[b] = rest


@kernel
def _bisect(levels: Floats, targets: Floats, found: Integers) -> None:
    """Write to ``found``, for each target, the index of the first level above it, or else the last.

    The searches advance together, so they overlap and have no branch to miss.
    """
    for j in range(targets.size):
        found[j] = 0
    span = levels.size
    while span > 1:
        half = span >> 1
        middles = levels[half - 1 :]
        for j in range(targets.size):
            passed = middles[np.uint64(found[j])] <= targets[j]
            found[j] += half & -np.int64(passed)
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
    """Turn the weights into ends.

    Block b follows ``before[b]`` children. It has its sure ones, and ``draws[b]`` more that are
    drawn from the weight left over.
    """
    levels = np.empty(BLOCK)
    targets = np.empty(BLOCK)
    found = np.empty(BLOCK, np.int64)
    start, stop = chunk_range(part, parts, draws.size)
    for b in range(start, stop):
        block = weights[b * BLOCK : (b + 1) * BLOCK]
        total = 0.0
        last_with_weight = 0
        for i in range(block.size):
            block[i], remainder = _split(block[i], unit)
            total += remainder
            levels[i] = total
            last_with_weight = i if remainder > 0 else last_with_weight

        count = int(draws[b])
        first = int(before[b])
        for done in range(0, count, BLOCK):
            batch = min(BLOCK, count - done)
            for j in range(batch):
                targets[j] = total * _uniform(key, step, first + done + j)
            _bisect(levels[: last_with_weight + 1], targets[:batch], found)
            for j in range(batch):
                block[np.uint64(found[j])] += 1

        children = before[b]
        for i in range(block.size):
            children += block[i]
            block[i] = children


@kernel(allocates=True, forceinline=True)
def _by_draws(
    weights: Floats, size: int, key: int, step: int, threads: int, with_sure: bool
) -> None:
    """Binomial draws deal the children out to the blocks, which then place their own."""
    blocks = _count_blocks(weights)
    sure = np.zeros(blocks)
    left = np.zeros(blocks)
    left_from = np.zeros(blocks)  # in each block and all the later ones
    unit = np.inf
    for _ in range(1 + with_sure):  # the first round finds the total, which fixes the unit
        unit = left_from[0] / size if left_from[0] else unit
        parallel_for(split_blocks, threads, (weights, unit, sure, left))
        total = 0.0
        undecided = float(size)
        for b in range(blocks - 1, -1, -1):
            total += left[b]
            left_from[b] = total
            undecided -= sure[b]

    draws = np.zeros(blocks)
    before = np.zeros(blocks)
    children = 0.0
    for b in range(blocks):
        if left[b]:
            chance = left[b] / left_from[b]
            draws[b] = one_binomial(key, Purpose.RESAMPLE.value, step, b, undecided, chance)
        undecided -= draws[b]
        before[b] = children
        children += sure[b] + draws[b]
    parallel_for(draw_in_blocks, threads, (weights, unit, before, draws, key, step))


@kernel
def multinomial(weights: Floats, size: int, key: int, step: int, threads: int) -> None:
    """Independent draws."""
    _by_draws(weights, size, key, step, threads, np.bool_(False))


@kernel
def residual(weights: Floats, size: int, key: int, step: int, threads: int) -> None:
    """floor(size w) children for sure, and the rest by independent draws."""
    _by_draws(weights, size, key, step, threads, np.bool_(True))


METHODS = {f.__name__: f for f in (systematic, stratified, multinomial, residual)}


@kernel
def find_ancestors(ends: Floats, first: int, ancestors: Integers) -> None:
    """Fill ``ancestors`` with the parents of children ``first``, ``first + 1``, ..."""
    for j in range(ancestors.size):
        ancestors[j] = 0
    low = 0
    high = ends.size - 1
    while low < high:
        middle = (low + high) >> 1
        if ends[middle] <= first:
            low = middle + 1
        else:
            high = middle
    ancestors[0] = low
    # Mark each parent's first child. The childless are overwritten, so no branch tests for them.
    for before in range(ancestors[0], ends.size):
        child = int(ends[np.uint64(before)]) - first
        if child >= ancestors.size:
            break
        ancestors[np.uint64(child)] = before + 1
    # An unmarked child has the parent of the one before it.
    parent = 0
    for j in range(ancestors.size):
        parent = where(ancestors[j], ancestors[j], parent)
        ancestors[j] = parent
