"""Weights as integers that total about 2**62, whose sums are exact in any order."""

import numpy as np

from fastcmv._kernels.maths.bits import bits, from_bits
from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.threads import chunk_range, parallel_for

TOTAL_MASS = 2.0**62
_EXPONENT = np.uint64(0x7FF << 52)

Side = tuple[Floats, Floats, float]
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
    weight = weights[np.uint64(i)] if weights.size else 1.0
    return np.int64(weight * factor + 0.5)  # type: ignore[return-value]


@inlined
def piece(side: Side, start: int, stop: int) -> Side:
    return side[0][start:stop], side[1][start:stop], side[2]


@inlined
def add_up(partial_sums: Floats) -> float:
    total = 0.0
    for term in partial_sums:
        total += term
    return total


@kernel(sums=True)
def _sum_blocks(part: int, parts: int, weights: Floats, partial_sums: Floats) -> None:
    for block in range(*chunk_range(part, parts, partial_sums.size)):
        start, stop = chunk_range(block, partial_sums.size, weights.size)
        terms, total = weights[start:stop], 0.0
        for i in range(terms.size):
            total += terms[i]
        partial_sums[block] = total


@kernel
def total_weight(values: Floats, weights: Floats, partial_sums: Floats, threads: int) -> float:
    if not weights.size:
        return float(values.size)
    parallel_for(_sum_blocks, threads, (weights, partial_sums))
    return add_up(partial_sums)


@inlined
def weigh(values: Floats, weights: Floats, partial_sums: Floats, threads: int) -> Side:
    return values, weights, mass_per_weight(total_weight(values, weights, partial_sums, threads))


@inlined
def matching_factors(
    u: Floats, v: Floats, u_weights: Floats, v_weights: Floats, partial_sums: Floats, threads: int
) -> tuple[float, float]:
    """Masses per weight that give two clouds the same total, but for rounding."""
    u_total = total_weight(u, u_weights, partial_sums, threads)
    v_total = total_weight(v, v_weights, partial_sums, threads)
    factor = mass_per_weight(u_total)
    return factor, factor * u_total / v_total


@inlined
def difference(u_mass: int, v_mass: int, totals: tuple[int, int]) -> float:
    """F - G, from the masses at or below a point.

    It is exactly 0 beyond both ends and keeps its digits in both tails, where one far outlier
    would multiply any rounding error.
    """
    u_total, v_total = totals
    return ((u_mass - v_mass) - (u_total - v_total) * (v_mass / v_total)) * (1 / u_total)


@inlined
def strip(height: float, left: float, right: float) -> float:
    """The area of a rectangle, which is 0 without height even if it is infinitely wide."""
    return abs(height) * (right - left) if height != 0 else 0.0
