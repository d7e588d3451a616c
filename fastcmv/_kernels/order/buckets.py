"""The passes over a whole cloud: tally every bucket, then gather the chosen ones."""

import math

import numpy as np

from fastcmv._kernels.order.masses import Weighted, mass_of, slice_of
from fastcmv._kernels.order.sorting import Scale, fit_scale, insertion_sort, label
from fastcmv._kernels.order.workspace import Labels, Workspace
from fastcmv._numba.arrays import Floats
from fastcmv._numba.intrinsics import where
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.threads import chunk_range, parallel_for

# The values that a scale is fitted to. More fit the tails better, but are sorted in O(n²).
MIN_SAMPLE = 16
MAX_SAMPLE = 128
# How far the scale reaches past the sample's second most extreme values. A longer reach leaves
# buckets empty, and a shorter one crowds the two at the ends.
REACH = 1.4
CHUNK = 1024  # values that are labelled, and then tallied while still in the L1 cache
_GOLDEN = (math.sqrt(5) - 1) / 2  # strides by it fall in step with no period of the data


@kernel
def sample_scale(space: Workspace, u: Floats, v: Floats) -> Scale:
    """Fit a scale to the values of two clouds, of which ``v`` may be empty."""
    if space.buckets == 1:
        return 0.0, 1.0, 0.0, 0, 0
    size = min(max(space.buckets // 2, MIN_SAMPLE), MAX_SAMPLE)
    sample = space.keys[:size]
    for k in range(size):
        turns = k * _GOLDEN
        i = int((turns - int(turns)) * (u.size + v.size))
        sample[k] = u[i] if i < u.size else v[i - u.size]
    insertion_sort(sample, space.order)
    centre = sample[size // 2]
    low = centre - REACH * (centre - sample[1])
    high = centre + REACH * (sample[size - 2] - centre)
    width = sample[3 * size // 4] - sample[size // 4]
    return fit_scale(low, centre, high, width if width > 0 else high - low, space.buckets)


@inlined
def part_of(
    space: Workspace, part: int, parts: int, side: int, cloud: Weighted
) -> tuple[Weighted, Labels]:
    """One of ``parts`` equal parts of a cloud, and its labels."""
    size = cloud[0].size
    start, stop = chunk_range(part, parts, size)
    first = space.labels.size - size if side else 0
    return slice_of(cloud, start, stop), space.labels[first + start : first + stop]


@kernel
def _tally(
    part: int, parts: int, space: Workspace, side: int, cloud: Weighted, scale: Scale
) -> None:
    """Write this part's ``labels``, and its row of each of the four tallies."""
    if part == 0:
        space.parts = parts  # `parallel_for` may have fewer threads than were asked for
    row = side * parts + part
    counts = space.counts[row]
    masses = space.masses[row]
    lows = space.lows[row]
    highs = space.highs[row]
    for bucket in range(counts.size):
        counts[bucket] = 0
        masses[bucket] = 0
        lows[bucket] = math.inf
        highs[bucket] = -math.inf

    cloud, all_labels = part_of(space, part, parts, side, cloud)
    for start in range(0, all_labels.size, CHUNK):
        values, weights, factor = slice_of(cloud, start, start + CHUNK)
        labels = all_labels[start : start + CHUNK]
        label(values, scale, labels)
        for i in range(labels.size):
            # All the loads come first, since LLVM cannot move one above a store that may alias it.
            bucket = labels[i]
            value = values[i]
            mass = mass_of(weights, factor, i)
            low = lows[bucket]
            high = highs[bucket]
            counts[bucket] += 1
            masses[bucket] += mass
            lows[bucket] = where(low < value, low, value)
            highs[bucket] = where(high > value, high, value)


@kernel
def tally(space: Workspace, side: int, cloud: Weighted, scale: Scale) -> None:
    """Label a cloud's items, and add them to ``low``, ``high`` and ``below``.

    Side 0 must come first: it empties the buckets, and leaves none of them chosen.
    """
    parallel_for(_tally, space.parts, (space, side, cloud, scale))
    low = space.low
    high = space.high
    below = space.below[side]
    below[0] = 0
    for bucket in range(space.buckets):
        if side == 0:
            low[bucket] = math.inf
            high[bucket] = -math.inf
            space.chosen[bucket] = False
        total = below[bucket]
        for row in range(side * space.parts, (side + 1) * space.parts):
            total += space.masses[row, bucket]
            # Adding 0 drops the sign of a zero, which would depend on the order of the rows.
            low[bucket] = min(low[bucket], space.lows[row, bucket] + 0.0)
            high[bucket] = max(high[bucket], space.highs[row, bucket] + 0.0)
        below[bucket + 1] = total


@kernel
def allot_places(space: Workspace) -> None:
    """Write ``starts``, and turn the chosen buckets' ``counts`` into each thread's first place.

    A bucket whose values are all equal needs no sorting, and is no longer chosen.
    """
    place = 0
    for bucket in range(space.buckets):
        space.starts[bucket] = place
        space.chosen[bucket] = space.chosen[bucket] and space.low[bucket] < space.high[bucket]
        if space.chosen[bucket]:
            for row in range(space.sides * space.parts):
                count = space.counts[row, bucket]
                space.counts[row, bucket] = place
                place += count
    space.starts[space.buckets] = place


@kernel
def _gather(part: int, parts: int, space: Workspace, side: int, cloud: Weighted) -> None:
    (values, weights, factor), labels = part_of(space, part, parts, side, cloud)
    chosen = space.chosen
    places = space.counts[side * parts + part]
    item_values = space.item_values
    item_masses = space.item_masses
    for i in range(labels.size):
        bucket = labels[i]
        if chosen[bucket]:
            place = places[bucket]
            value = values[i]
            mass = mass_of(weights, factor, i)
            places[bucket] = place + 1
            item_values[np.uint64(2 * place)] = value
            item_masses[np.uint64(2 * place + 1)] = -mass if side else mass


@kernel
def gather(space: Workspace, side: int, cloud: Weighted) -> None:
    """Copy the items of the chosen buckets to their places. Masses of side 1 turn negative.

    A bucket's items keep the order that they have in the cloud, on any number of threads.
    """
    if space.starts[space.buckets]:
        parallel_for(_gather, space.parts, (space, side, cloud))
