"""A cloud's distribution function F, in O(N): its inverse (quantiles) and its values (ranks)."""

import math

import numpy as np

from fastcmv._kernels.order.buckets import allot_places, fit_scales, gather, tally
from fastcmv._kernels.order.masses import TOTAL_MASS, Weighted, mass_per_weight, total_weight
from fastcmv._kernels.order.sorting import buckets_to_sort, first_at_least, sort_bucket
from fastcmv._kernels.order.workspace import Workspace, lay_out
from fastcmv._numba.arrays import Floats
from fastcmv._numba.intrinsics import where
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.threads import chunk_range, parallel_for

ROUNDING = 2.0**-50  # the relative error of q and of the weights, as the caller wrote them


@inlined
def _tally_cloud(space: Workspace, values: Floats, weights: Floats) -> Weighted:
    total = total_weight(values, weights, space.partial_sums, space.parts)
    cloud = (values, weights, mass_per_weight(total))
    fit_scales(space, values, values[:0])
    tally(space, 0, cloud)
    return cloud


@inlined
def _locate(space: Workspace, q: float) -> tuple[int, int]:
    """The bucket in which F reaches q, and how much of that bucket's mass it takes.

    A step that falls short of q by no more than rounding reaches it: 0.1 + 0.7 < 0.8 in floats.
    """
    below = space.below[0]
    slack = ROUNDING + 2 * space.labels.size / TOTAL_MASS  # each mass was rounded too
    target = max(math.ceil(q * (1 - slack) * below[space.buckets]), 1)
    bucket = first_at_least(below[1 : space.buckets], target)
    return bucket, target - below[bucket]


@kernel
def _sort_and_accumulate(part: int, parts: int, space: Workspace) -> None:
    """Sort the gathered items in place, each with the running sum of its bucket's masses."""
    first, last, scratch = buckets_to_sort(space, part, parts)
    for bucket in range(first, last):
        if space.chosen[bucket]:
            keys, order = sort_bucket(space, part, bucket, scratch)
            start = 2 * space.starts[bucket]
            values = space.item_values[start:]
            masses = space.item_masses[start + 1 :]
            for i in range(keys.size):
                values[2 * i] = keys[i]
                keys[i] = masses[2 * order[i]]  # exact, as the mass came from a float
            total = 0
            for i in range(keys.size):
                total += int(keys[i])
                masses[2 * i] = total


@inlined
def _look_up(space: Workspace, q: float) -> float:
    bucket, mass = _locate(space, q)
    if not space.chosen[bucket]:  # its values are all equal
        return space.low[bucket]
    start = 2 * space.starts[bucket]
    last = 2 * (space.starts[bucket + 1] - 1)
    position = first_at_least(space.item_masses[start + 1 : last : 2], mass)
    return space.item_values[start + 2 * position]


@inlined
def end_of_support(values: Floats, weights: Floats, direction: float) -> float:
    """The furthest value in the direction ±1 with any weight, even one too small to have a mass."""
    furthest = -math.inf
    for i in range(values.size):
        if direction * values[i] > furthest and (not weights.size or weights[i] > 0):
            furthest = direction * values[i]
    return direction * furthest


@kernel
def quantiles(
    values: Floats, weights: Floats, q: Floats, out: Floats, work: Floats, threads: int
) -> None:
    """Write to ``out``, for each q in any order, the smallest value at which F reaches it.

    Only the buckets that hold a quantile are sorted.
    """
    space = lay_out(work, values.size, 1, threads)
    cloud = _tally_cloud(space, values, weights)
    for level in q:
        if 0 < level < 1:
            space.chosen[_locate(space, level)[0]] = True
    allot_places(space)
    gather(space, 0, cloud)
    parallel_for(_sort_and_accumulate, space.parts, (space,))
    for k, level in enumerate(q):
        if 0 < level < 1:
            out[k] = _look_up(space, level)
        else:
            out[k] = end_of_support(values, weights, 1.0 if level > 0 else -1.0)


@kernel
def _rank_buckets(part: int, parts: int, space: Workspace) -> None:
    """Replace each gathered value by its rank."""
    first, last, scratch = buckets_to_sort(space, part, parts)
    total = space.below[0, space.buckets]
    for bucket in range(first, last):
        if space.chosen[bucket]:
            keys, order = sort_bucket(space, part, bucket, scratch)
            start = 2 * space.starts[bucket]
            values = space.item_values[start:]
            masses = space.item_masses[start + 1 :]
            up_to_item = up_to_tie = space.below[0, bucket + 1]
            key_above = keys[keys.size - 1]
            for i in range(keys.size - 1, -1, -1):  # downwards, so that ties share the upper rank
                key = keys[np.uint64(i)]
                slot = 2 * order[np.uint64(i)]
                up_to_tie = where(key == key_above, up_to_tie, up_to_item)
                key_above = key
                up_to_item -= masses[slot]
                values[slot] = up_to_tie / total


@kernel
def _scatter_ranks(part: int, parts: int, space: Workspace, out: Floats) -> None:
    """Run `gather` backwards, so that each thread writes only its own stretch of ``out``."""
    start, stop = chunk_range(part, parts, out.size)
    out = out[start:stop]
    labels = space.labels[start:stop]
    chosen = space.chosen
    places = space.counts[part]
    ranked = space.item_values
    up_to_bucket = space.below[0, 1:]
    total = space.below[0, space.buckets]
    for k in range(out.size - 1, -1, -1):
        i = np.uint64(k)
        bucket = labels[i]
        if chosen[bucket]:
            places[bucket] -= 1
            out[i] = ranked[np.uint64(2 * places[bucket])]
        else:  # one tie fills the bucket
            out[i] = up_to_bucket[bucket] / total


@kernel
def ranks(values: Floats, weights: Floats, out: Floats, work: Floats, threads: int) -> None:
    """Write to ``out``, which may be ``values``, the share of the weight at or below each value."""
    space = lay_out(work, values.size, 1, threads)
    cloud = _tally_cloud(space, values, weights)
    for bucket in range(space.buckets):
        space.chosen[bucket] = True
    allot_places(space)
    gather(space, 0, cloud)
    parallel_for(_rank_buckets, space.parts, (space,))
    parallel_for(_scatter_ranks, space.parts, (space, out))
