"""The exact Wasserstein distance on the line, the integral of |F - G|, for unsorted clouds.

Where F - G keeps its sign throughout a bucket, the integral is linear in the bucket's items, so
their order does not matter. Only the other buckets are sorted.
"""

import math

from fastcmv._kernels.maths.bits import where
from fastcmv._kernels.order.buckets import gather, make_room, sample_scale, share_of, tally
from fastcmv._kernels.order.masses import Side, add_up, difference, mass_of, matching_factors, strip
from fastcmv._kernels.order.sorting import buckets_of, sort_bucket
from fastcmv._kernels.order.workspace import Workspace, lay_out
from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.threads import chunk_range, parallel_for

# The linear form cancels where F - G is small beside the bucket's mass, so those are sorted too.
MARGIN = 1 / 64


@inlined
def _totals(s: Workspace) -> tuple[int, int]:
    return s.below[0, s.buckets], s.below[1, s.buckets]


@kernel
def _choose(s: Workspace) -> tuple[float, bool]:
    """Mark each bucket with its sign, or for sorting.

    Gives the part of the integral that the tallies alone settle, and whether any bucket has a sign.
    """
    u, v, totals = s.below[0], s.below[1], _totals(s)
    area, edge, signed = 0.0, 0.0, False
    for bucket in range(s.buckets):
        low, high = s.low[bucket], s.high[bucket]
        s.sign[bucket] = 0.0
        if low > high:
            continue
        height = difference(u[bucket], v[bucket], totals)
        area += strip(height, edge, low)
        edge = high
        least = difference(u[bucket], v[bucket + 1], totals)
        most = difference(u[bucket + 1], v[bucket], totals)
        if max(least, -most) > MARGIN * (most - least) and 0 < high - low < math.inf:
            s.sign[bucket], signed = math.copysign(1.0, height), True
            area += strip(height, low, high)
        else:
            s.chosen[bucket] = True
    return area, signed


@kernel(sums=True)
def _sum_signed(part: int, parts: int, s: Workspace, side: int, cloud: Side) -> None:
    """An item changes F - G by its weight, from its value up to the end of its bucket."""
    blocks, signs, highs, unit = s.partial_sums.size, s.sign, s.high, 1 / s.below[side, s.buckets]
    for block in range(*chunk_range(part, parts, blocks)):
        (values, weights, factor), labels = share_of(s, block, blocks, side, cloud)
        area = 0.0
        for i in range(labels.size):
            area += _item_area(
                signs[labels[i]], mass_of(weights, factor, i), unit, values[i], highs[labels[i]]
            )
        s.partial_sums[block] = area


@inlined
def _item_area(sign: float, mass: int, unit: float, value: float, high: float) -> float:
    """Apart from the sum, whose freedom to reorder would undo the subtraction."""
    return sign * (mass * unit) * where(sign != 0, high - value, 0.0)


@kernel
def _signed_area(s: Workspace, side: int, cloud: Side) -> float:
    parallel_for(_sum_signed, s.parts, (s, side, cloud))
    return add_up(s.partial_sums)


@kernel
def _walk_chosen(part: int, parts: int, s: Workspace, areas: Floats) -> None:
    first, last, at = buckets_of(s, part, parts)
    totals = _totals(s)
    for bucket in range(first, last):
        if s.chosen[bucket]:
            keys, order = sort_bucket(s, part, bucket, at)
            masses = s.item_masses[2 * s.starts[bucket] + 1 :]
            u_mass, v_mass, area = s.below[0, bucket], s.below[1, bucket], 0.0
            for i in range(keys.size - 1):
                mass = masses[2 * order[i]]
                u_mass, v_mass = u_mass + max(mass, 0), v_mass - min(mass, 0)
                area += strip(difference(u_mass, v_mass, totals), keys[i], keys[i + 1])
            areas[bucket] = area


@kernel
def wasserstein(
    u: Floats, v: Floats, u_weights: Floats, v_weights: Floats, work: Floats, threads: int
) -> float:
    """W1 between two clouds. ``work`` is sized for both together."""
    s = lay_out(work, u.size + v.size, 2, threads)
    u_factor, v_factor = matching_factors(u, v, u_weights, v_weights, s.partial_sums, s.parts)
    clouds = (u, u_weights, u_factor), (v, v_weights, v_factor)
    scale = sample_scale(s, u, v)
    for side in range(s.sides):
        tally(s, side, clouds[side], scale)
    area, signed = _choose(s)
    make_room(s)
    for side in range(s.sides):
        gather(s, side, clouds[side])
        if signed:
            area += (1 - 2 * side) * _signed_area(s, side, clouds[side])
    areas = s.sign  # no longer needed, and 0 in the chosen buckets
    parallel_for(_walk_chosen, s.parts, (s, areas))
    for bucket in range(s.buckets):
        if s.chosen[bucket]:
            area += areas[bucket]
    return area
