"""Weighted quantiles in O(N): only the buckets that hold one are sorted."""

import math

from fastcmv._kernels.order.buckets import gather, make_room, sample_scale, tally
from fastcmv._kernels.order.masses import TOTAL_MASS, weigh
from fastcmv._kernels.order.sorting import buckets_of, first_at_least, sort_bucket
from fastcmv._kernels.order.workspace import Workspace, lay_out
from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.threads import parallel_for

ROUNDING = 2.0**-50  # of q and of the weights, as the caller wrote them


@inlined
def _locate(s: Workspace, q: float) -> tuple[int, int]:
    """The bucket in which the distribution function reaches q, and the mass it takes there.

    A step that falls short of q by no more than rounding reaches it: 0.1 + 0.7 < 0.8 in floats.
    """
    below = s.below[0]
    slack = ROUNDING + 2 * s.labels.size / TOTAL_MASS
    target = max(math.ceil(q * (1 - slack) * below[s.buckets]), 1)
    bucket = first_at_least(below[1 : s.buckets], target)
    return bucket, target - below[bucket]


@kernel
def _accumulate(part: int, parts: int, s: Workspace) -> None:
    """Sort the gathered items in place, each with the running sum of its bucket's masses."""
    first, last, at = buckets_of(s, part, parts)
    for bucket in range(first, last):
        if s.chosen[bucket]:
            keys, order = sort_bucket(s, part, bucket, at)
            start = 2 * s.starts[bucket]
            values, masses = s.item_values[start:], s.item_masses[start + 1 :]
            for i in range(keys.size):  # a mass came from a float, so `keys` holds it exactly
                values[2 * i], keys[i] = keys[i], masses[2 * order[i]]
            total = 0
            for i in range(keys.size):
                total += int(keys[i])
                masses[2 * i] = total


@inlined
def _look_up(s: Workspace, q: float) -> float:
    bucket, mass = _locate(s, q)
    if not s.chosen[bucket]:
        return s.low[bucket]
    start, last = 2 * s.starts[bucket], 2 * (s.starts[bucket + 1] - 1)
    return s.item_values[start + 2 * first_at_least(s.item_masses[start + 1 : last : 2], mass)]


@inlined
def end_of_support(values: Floats, weights: Floats, direction: float) -> float:
    """The furthest value with any weight, even one too small to have a mass."""
    furthest = -math.inf
    for i in range(values.size):
        if direction * values[i] > furthest and (not weights.size or weights[i] > 0):
            furthest = direction * values[i]
    return direction * furthest


@kernel
def quantiles(
    values: Floats, weights: Floats, q: Floats, out: Floats, work: Floats, threads: int
) -> None:
    """For each q, in any order, the smallest value whose distribution function reaches it."""
    s = lay_out(work, values.size, 1, threads)
    cloud = weigh(values, weights, s.partial_sums, s.parts)
    tally(s, 0, cloud, sample_scale(s, values, values[:0]))
    for level in q:
        if 0 < level < 1:
            s.chosen[_locate(s, level)[0]] = True
    make_room(s)
    gather(s, 0, cloud)
    parallel_for(_accumulate, s.parts, (s,))
    for k, level in enumerate(q):
        if 0 < level < 1:
            out[k] = _look_up(s, level)
        else:
            out[k] = end_of_support(values, weights, 1.0 if level > 0 else -1.0)
