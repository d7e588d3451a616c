"""Masses: weights as integers that total about 2**62, whose sums are exact in any order."""

import numpy as np

from fastcmv._numba.arrays import Floats
from fastcmv._numba.intrinsics import bits, from_bits
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.threads import chunk_range, parallel_for

TOTAL_MASS = 2.0**62  # the most; the rest of an int64 is room for rounding up
_EXPONENT = np.uint64(0x7FF << 52)

Weighted = tuple[Floats, Floats, float]
"""A cloud's values, its weights (empty if equal), and the mass of a unit of weight."""


@inlined
def power_of_two_below(x: float) -> float:
    return from_bits(bits(x) & _EXPONENT)


@inlined
def mass_per_weight(total: float) -> float:
    """A power of two, so that whole weights and binary fractions stay exact."""
    return TOTAL_MASS / 2 / power_of_two_below(total)


@inlined
def mass_of(weights: Floats, factor: float, i: int) -> int:
    """The mass of item i, where ``factor`` is the mass of a unit of weight."""
    weight = weights[np.uint64(i)] if weights.size else 1.0
    return np.int64(weight * factor + 0.5)  # type: ignore[return-value]


@inlined
def slice_of(cloud: Weighted, start: int, stop: int) -> Weighted:
    values, weights, factor = cloud
    return values[start:stop], weights[start:stop], factor


@inlined
def add_up(partial_sums: Floats) -> float:
    """The sum from left to right."""
    total = 0.0
    for term in partial_sums:
        total += term
    return total


@kernel(sums=True)
def _sum_blocks(part: int, parts: int, weights: Floats, partial_sums: Floats) -> None:
    """Cut ``weights`` into as many blocks as there are ``partial_sums``, and write their sums."""
    for block in range(*chunk_range(part, parts, partial_sums.size)):
        start, stop = chunk_range(block, partial_sums.size, weights.size)
        terms = weights[start:stop]
        total = 0.0
        for i in range(terms.size):
            total += terms[i]
        partial_sums[block] = total


@kernel
def total_weight(values: Floats, weights: Floats, partial_sums: Floats, threads: int) -> float:
    """The sum of the weights, with the same bits on any threads. ``partial_sums`` is scratch."""
    if not weights.size:
        return float(values.size)
    parallel_for(_sum_blocks, threads, (weights, partial_sums))
    return add_up(partial_sums)
