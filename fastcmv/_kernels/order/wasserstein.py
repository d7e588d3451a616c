"""The exact Wasserstein distance on the line: W1 = ∫ |F - G| dx.

F and G are the distribution functions of the clouds u (side 0) and v (side 1).
"""

import math

import numpy as np

from fastcmv._kernels.order.buckets import allot_places, fit_scales, gather, part_of, tally
from fastcmv._kernels.order.masses import Weighted, add_up, mass_of, mass_per_weight, total_weight
from fastcmv._kernels.order.sorting import buckets_to_sort, first_at_least, sort_bucket
from fastcmv._kernels.order.workspace import Workspace, block_count, lay_out
from fastcmv._numba.arrays import Floats, Integers
from fastcmv._numba.intrinsics import where
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.threads import chunk_range, parallel_for

# A bucket is sorted unless |F - G| stays above this share of its mass. Its area in closed form is
# a difference, so a smaller margin sorts less but loses more digits: here at most 6 bits.
MARGIN = 1 / 64

_Pair = tuple[Weighted, Weighted]


@inlined
def _matching_factors(
    u: Floats, v: Floats, u_weights: Floats, v_weights: Floats, partial_sums: Floats, threads: int
) -> tuple[float, float]:
    """The masses per weight that give the two clouds the same total, but for rounding."""
    u_total = total_weight(u, u_weights, partial_sums, threads)
    v_total = total_weight(v, v_weights, partial_sums, threads)
    factor = mass_per_weight(u_total)
    return factor, factor * u_total / v_total


@inlined
def _difference(u_mass: int, v_mass: int, totals: tuple[int, int]) -> float:
    """F - G, from the masses at or below a point.

    It is exactly 0 beyond both ends and keeps its digits in both tails, where one far outlier
    would multiply any rounding error.
    """
    u_total, v_total = totals
    return ((u_mass - v_mass) - (u_total - v_total) * (v_mass / v_total)) * (1 / u_total)


@inlined
def _rectangle(height: float, left: float, right: float) -> float:
    """Its area, which is 0 without height even if it is infinitely wide."""
    return abs(height) * (right - left) if height != 0 else 0.0


@inlined
def _totals(space: Workspace) -> tuple[int, int]:
    return space.below[0, space.buckets], space.below[1, space.buckets]


@kernel
def _choose_buckets(space: Workspace) -> tuple[float, bool]:
    """Write the ``sign`` of F - G in each bucket where it cannot change, and choose the others.

    Gives the part of the integral that the tallies alone settle, and whether any bucket has a sign.
    """
    u_below = space.below[0]
    v_below = space.below[1]
    totals = _totals(space)
    area = 0.0
    previous_high = 0.0
    any_signed = False
    for bucket in range(space.buckets):
        low = space.low[bucket]
        high = space.high[bucket]
        space.sign[bucket] = 0.0
        if low > high:  # empty
            continue
        height = _difference(u_below[bucket], v_below[bucket], totals)
        area += _rectangle(height, previous_high, low)
        previous_high = high
        # F - G is least if all of v's items in the bucket come first, and most if all of u's do.
        least = _difference(u_below[bucket], v_below[bucket + 1], totals)
        most = _difference(u_below[bucket + 1], v_below[bucket], totals)
        if max(least, -most) > MARGIN * (most - least) and 0 < high - low < math.inf:
            space.sign[bucket] = math.copysign(1.0, height)
            any_signed = True
            area += _rectangle(height, low, high)
        else:
            space.chosen[bucket] = True
    return area, any_signed


@inlined
def _item_area(sign: float, mass: int, unit: float, value: float, high: float) -> float:
    """An item changes F - G by its weight, from its value up to the ``high`` of its bucket.

    This stands apart from the sum, whose freedom to reorder would undo the subtraction.
    """
    return sign * (mass * unit) * where(sign != 0, high - value, 0.0)


@kernel(sums=True)
def _sum_item_areas(part: int, parts: int, space: Workspace, side: int, cloud: Weighted) -> None:
    """Write each block's sum to ``partial_sums``."""
    blocks = space.partial_sums.size
    signs = space.sign
    highs = space.high
    unit = 1 / space.below[side, space.buckets]
    for block in range(*chunk_range(part, parts, blocks)):
        (values, weights, factor), labels = part_of(space, block, blocks, side, cloud)
        area = 0.0
        for i in range(labels.size):
            sign = signs[labels[i]]
            area += _item_area(sign, mass_of(weights, factor, i), unit, values[i], highs[labels[i]])
        space.partial_sums[block] = area


@kernel
def _signed_area(space: Workspace, side: int, cloud: Weighted) -> float:
    """What one cloud's items add within the buckets that have a sign."""
    parallel_for(_sum_item_areas, space.parts, (space, side, cloud))
    return add_up(space.partial_sums)


@kernel
def _integrate_chosen(part: int, parts: int, space: Workspace, areas: Floats) -> None:
    """Sort each chosen bucket, and write the integral across it to ``areas``."""
    first, last, scratch = buckets_to_sort(space, part, parts)
    totals = _totals(space)
    for bucket in range(first, last):
        if space.chosen[bucket]:
            keys, order = sort_bucket(space, part, bucket, scratch)
            masses = space.item_masses[2 * space.starts[bucket] + 1 :]
            u_mass = space.below[0, bucket]
            v_mass = space.below[1, bucket]
            area = 0.0
            for i in range(keys.size - 1):
                mass = masses[2 * order[i]]  # negative if the item is v's
                u_mass += max(mass, 0)
                v_mass -= min(mass, 0)
                area += _rectangle(_difference(u_mass, v_mass, totals), keys[i], keys[i + 1])
            areas[bucket] = area


@kernel
def wasserstein(
    u: Floats, v: Floats, u_weights: Floats, v_weights: Floats, work: Floats, threads: int
) -> float:
    """W1 between two clouds in any order. ``work`` is sized for both together.

    Where F - G keeps its sign throughout a bucket, the integral is linear in the bucket's items, so
    their order does not matter. Only the other buckets are sorted.
    """
    space = lay_out(work, u.size + v.size, 2, threads)
    factors = _matching_factors(u, v, u_weights, v_weights, space.partial_sums, space.parts)
    clouds = ((u, u_weights, factors[0]), (v, v_weights, factors[1]))
    fit_scales(space, u, v)
    for side in range(space.sides):
        tally(space, side, clouds[side])
    area, any_signed = _choose_buckets(space)
    allot_places(space)
    for side in range(space.sides):
        gather(space, side, clouds[side])
        if any_signed:
            direction = 1 - 2 * side  # u raises F - G, and v lowers it
            area += direction * _signed_area(space, side, clouds[side])
    areas = space.sign  # the signs are no longer needed
    parallel_for(_integrate_chosen, space.parts, (space, areas))
    for bucket in range(space.buckets):
        if space.chosen[bucket]:
            area += areas[bucket]
    return area


# Clouds that are sorted already need one merge. It is cut into blocks: ``cuts[block, side]`` is the
# block's first index in each cloud, and ``below[block, side]`` the mass before that index.


@kernel
def _sum_block_masses(
    part: int, parts: int, clouds: _Pair, cuts: Integers, below: Integers
) -> None:
    """Write each block's own masses to the next row of ``below``."""
    for block in range(*chunk_range(part, parts, len(cuts) - 1)):
        for side in range(2):
            _, weights, factor = clouds[side]
            mass = 0
            for i in range(cuts[block, side], cuts[block + 1, side]):
                mass += mass_of(weights, factor, i)
            below[block + 1, side] = mass


@inlined
def _next_in_merge(u: Floats, v: Floats, i: int, j: int) -> tuple[bool, float, int, int]:
    """Whether u[i] comes before v[j], the earlier value, and i and j held within their arrays."""
    at_u = min(i, u.size - 1)
    at_v = min(j, v.size - 1)
    u_value = u[np.uint64(at_u)]
    v_value = v[np.uint64(at_v)]
    from_u = (j != at_v) | ((i == at_u) & (u_value <= v_value))
    return from_u, where(from_u, u_value, v_value), at_u, at_v


@kernel
def _merge_blocks(
    part: int, parts: int, clouds: _Pair, cuts: Integers, below: Integers, areas: Floats
) -> None:
    """Write to ``areas`` the integral from each block's first value to the next block's."""
    u, u_weights, u_factor = clouds[0]
    v, v_weights, v_factor = clouds[1]
    totals = (below[areas.size, 0], below[areas.size, 1])
    for block in range(*chunk_range(part, parts, areas.size)):
        i = cuts[block, 0]
        j = cuts[block, 1]
        u_mass = below[block, 0]
        v_mass = below[block, 1]
        from_u, value, at_u, at_v = _next_in_merge(u, v, i, j)
        area = 0.0
        for _ in range(cuts[block + 1, 0] + cuts[block + 1, 1] - i - j):
            # Products with `from_u` take the place of a branch that could not be predicted.
            u_mass += from_u * mass_of(u_weights, u_factor, at_u)
            v_mass += (not from_u) * mass_of(v_weights, v_factor, at_v)
            i += from_u
            j += not from_u
            left = value
            from_u, value, at_u, at_v = _next_in_merge(u, v, i, j)
            area += _rectangle(_difference(u_mass, v_mass, totals), left, value)
        areas[block] = area


@kernel(allocates=True)
def wasserstein_sorted(
    u: Floats, v: Floats, u_weights: Floats, v_weights: Floats, threads: int
) -> float:
    """W1 between two clouds whose values never decrease. It needs no workspace."""
    blocks = block_count(u.size + v.size)
    areas = np.empty(blocks)
    cuts = np.empty((blocks + 1, 2), np.int64)
    below = np.empty((blocks + 1, 2), np.int64)
    factors = _matching_factors(u, v, u_weights, v_weights, areas, threads)
    clouds = ((u, u_weights, factors[0]), (v, v_weights, factors[1]))
    longer = u if u.size > v.size else v
    for side in range(2):
        values = clouds[side][0]
        below[0, side] = 0
        cuts[0, side] = 0
        for block in range(1, blocks):
            cuts[block, side] = first_at_least(values, longer[block * longer.size // blocks])
        cuts[blocks, side] = values.size
    parallel_for(_sum_block_masses, threads, (clouds, cuts, below))
    for block in range(blocks):
        for side in range(2):
            below[block + 1, side] += below[block, side]
    parallel_for(_merge_blocks, threads, (clouds, cuts, below, areas))
    return add_up(areas)
