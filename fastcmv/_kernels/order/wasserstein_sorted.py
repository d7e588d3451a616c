"""The Wasserstein distance between clouds already in order: one merge, cut into fixed blocks."""

import numpy as np

from fastcmv._kernels.maths.bits import where
from fastcmv._kernels.order.masses import Side, add_up, difference, mass_of, matching_factors, strip
from fastcmv._kernels.order.sorting import first_at_least
from fastcmv._kernels.order.workspace import block_count
from fastcmv._numba.arrays import Floats, Integers
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.threads import chunk_range, parallel_for


@kernel
def _weigh_blocks(
    part: int, parts: int, clouds: tuple[Side, Side], cuts: Integers, below: Integers
) -> None:
    for block in range(*chunk_range(part, parts, len(cuts) - 1)):
        for side in range(2):
            _, weights, factor = clouds[side]
            mass = 0
            for i in range(cuts[block, side], cuts[block + 1, side]):
                mass += mass_of(weights, factor, i)
            below[block + 1, side] = mass


@inlined
def _next(u: Floats, v: Floats, i: int, j: int) -> tuple[bool, float, int, int]:
    """Whether u comes next in the merge, the next value, and i and j held within their arrays."""
    at_u, at_v = min(i, u.size - 1), min(j, v.size - 1)
    a, b = u[np.uint64(at_u)], v[np.uint64(at_v)]
    from_u = (j != at_v) | ((i == at_u) & (a <= b))
    return from_u, where(from_u, a, b), at_u, at_v


@kernel
def _merge_blocks(
    part: int, parts: int, clouds: tuple[Side, Side], cuts: Integers, below: Integers, areas: Floats
) -> None:
    (u, u_weights, u_factor), (v, v_weights, v_factor) = clouds
    totals = below[areas.size, 0], below[areas.size, 1]
    for block in range(*chunk_range(part, parts, areas.size)):
        i, j, u_mass, v_mass = cuts[block, 0], cuts[block, 1], below[block, 0], below[block, 1]
        from_u, value, at_u, at_v = _next(u, v, i, j)
        area = 0.0
        for _ in range(cuts[block + 1, 0] + cuts[block + 1, 1] - i - j):
            u_mass += from_u * mass_of(u_weights, u_factor, at_u)
            v_mass += (not from_u) * mass_of(v_weights, v_factor, at_v)
            i, j, left = i + from_u, j + (not from_u), value
            from_u, value, at_u, at_v = _next(u, v, i, j)
            area += strip(difference(u_mass, v_mass, totals), left, value)
        areas[block] = area


@kernel(allocates=True)
def wasserstein_sorted(
    u: Floats, v: Floats, u_weights: Floats, v_weights: Floats, threads: int
) -> float:
    """W1 between two clouds whose values never decrease. It needs no workspace."""
    blocks = block_count(u.size + v.size)
    areas = np.empty(blocks)
    cuts, below = np.empty((blocks + 1, 2), np.int64), np.empty((blocks + 1, 2), np.int64)
    u_factor, v_factor = matching_factors(u, v, u_weights, v_weights, areas, threads)
    clouds = (u, u_weights, u_factor), (v, v_weights, v_factor)
    longer = u if u.size > v.size else v
    for side in range(2):
        values = clouds[side][0]
        cuts[0, side], cuts[blocks, side], below[0, side] = 0, values.size, 0
        for block in range(1, blocks):
            cuts[block, side] = first_at_least(values, longer[block * longer.size // blocks])
    parallel_for(_weigh_blocks, threads, (clouds, cuts, below))
    for block in range(blocks):
        for side in range(2):
            below[block + 1, side] += below[block, side]
    parallel_for(_merge_blocks, threads, (clouds, cuts, below, areas))
    return add_up(areas)
