"""The buckets of a whole cloud: fit them to a sample, tally them, and gather the chosen ones."""

import math

import numpy as np

from fastcmv._kernels.order.masses import Weighted, mass_of, slice_of
from fastcmv._kernels.order.sorting import add_to_labels, fit_scale, insertion_sort, label
from fastcmv._kernels.order.workspace import MAX_SCALES, Labels, Workspace
from fastcmv._numba.arrays import Floats
from fastcmv._numba.intrinsics import where
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.threads import chunk_range, parallel_for

# The values that the scales are fitted to. More fit the tails better, but are sorted in O(n²).
MIN_SAMPLE = 16
MAX_SAMPLE = 128
# How far a scale reaches past the sample's second most extreme values. A longer reach leaves
# buckets empty, and a shorter one crowds the two at the ends. Discrete values need few buckets, so
# for them it reaches far: if no bucket holds two values, nothing is gathered.
REACH = 1.4
DISCRETE_REACH = 8.0
# A cluster is a run of CLUSTER sample values or more, CROWDING times denser in the buckets than the
# average. With lower numbers, chance alone would add scales to a plain bell curve.
CLUSTER = 8
CROWDING = 16
MIN_BUCKETS_TO_REFINE = 128  # a smaller cloud fits in the cache, even if one bucket holds it all
CHUNK = 1024  # values that are labelled, and then tallied while still in the L1 cache
_GOLDEN = (math.sqrt(5) - 1) / 2  # strides by it fall in step with no period of the data


@kernel
def _label_buckets(space: Workspace, values: Floats, labels: Labels) -> None:
    """Write each value's bucket to ``labels``."""
    if not space.n_scales:  # there is one bucket
        for i in range(labels.size):
            labels[i] = 0
    for k in range(space.n_scales):
        span = space.spans[k]
        scale = fit_scale(span[0], span[1], span[2], span[3], space.bins[k])
        if k == 0:
            label(values, scale, labels)
        else:
            add_to_labels(values, scale, labels)


@inlined
def _is_discrete(sample: Floats) -> bool:
    """Whether seven in eight values of a sorted sample are tied with another."""
    single = 0
    for i in range(1, sample.size - 1):
        single += sample[i - 1] < sample[i] < sample[i + 1]
    return 8 * single < sample.size


@kernel
def _add_scale(space: Workspace, sample: Floats, reach: float) -> float:
    """Append the span of a sorted sample to ``spans``, and give its centre."""
    size = sample.size
    centre = sample[size // 2]
    low = centre - reach * (centre - sample[1])
    high = centre + reach * (sample[size - 2] - centre)
    width = sample[3 * size // 4] - sample[size // 4]
    span = space.spans[space.n_scales]
    span[0] = low
    span[1] = centre
    span[2] = high
    span[3] = width if width > 0 else high - low
    space.n_scales += 1
    return centre


@inlined
def _longest_cluster(labels: Labels, most_buckets: int) -> tuple[int, int]:
    """The longest run in which every CLUSTER + 1 labels in a row span at most so many buckets."""
    best_start = best_stop = start = 0
    for i in range(labels.size - CLUSTER):
        if labels[i + CLUSTER] > labels[i] + most_buckets:
            start = i + 1
        elif i + CLUSTER + 1 - start > best_stop - best_start:
            best_start = start
            best_stop = i + CLUSTER + 1
    return best_start, best_stop


@kernel
def _refine(space: Workspace, sample: Floats, centre: float) -> None:
    """Add a scale for each cluster of the sorted sample that the scales so far do not resolve.

    Far-apart modes, a spike, or a tie beside other values would else fill one bucket, which one
    thread would have to sort outside the cache. ``centre`` is the first scale's.
    """
    size = sample.size
    owners = space.order[:size]  # the last scale that was fitted to each value
    for i in range(size):
        owners[i] = 0
    while True:
        # The newest centre has a bucket of its own, so its ties crowd nothing.
        kept = 0
        for i in range(size):
            if sample[i] != centre:
                sample[kept] = sample[i]
                owners[kept] = owners[i]
                kept += 1
        size = kept

        # The scales share the buckets as they share the sample, after the four that each needs.
        spare = space.buckets - 4 * space.n_scales
        for k in range(space.n_scales):
            owned = 0
            for i in range(size):
                owned += owners[i] == k
            space.bins[k] = 4 + spare * owned // max(size, 1)

        labels = space.cell_labels[:size]
        _label_buckets(space, sample[:size], labels)
        start, stop = _longest_cluster(labels, CLUSTER * space.buckets // (CROWDING * sample.size))
        if start == stop or space.n_scales == MAX_SCALES:
            return
        for i in range(start, stop):
            owners[i] = space.n_scales
        centre = _add_scale(space, sample[start:stop], REACH)


@kernel
def fit_scales(space: Workspace, u: Floats, v: Floats) -> None:
    """Write ``spans`` and ``bins`` from a sample of two clouds, of which ``v`` may be empty."""
    space.n_scales = 0
    if space.buckets == 1:
        return
    size = min(max(space.buckets // 2, MIN_SAMPLE), MAX_SAMPLE)
    sample = space.keys[:size]
    for k in range(size):
        turns = k * _GOLDEN
        i = int((turns - int(turns)) * (u.size + v.size))
        sample[k] = u[i] if i < u.size else v[i - u.size]
    insertion_sort(sample, space.order)
    discrete = _is_discrete(sample)
    centre = _add_scale(space, sample, DISCRETE_REACH if discrete else REACH)
    space.bins[0] = space.buckets
    if space.buckets >= MIN_BUCKETS_TO_REFINE and not discrete:
        _refine(space, sample, centre)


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
def _tally(part: int, parts: int, space: Workspace, side: int, cloud: Weighted) -> None:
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
        _label_buckets(space, values, labels)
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
def tally(space: Workspace, side: int, cloud: Weighted) -> None:
    """Label a cloud's items, and add them to ``low``, ``high`` and ``below``.

    Side 0 must come first: it empties the buckets, and leaves none of them chosen.
    """
    parallel_for(_tally, space.parts, (space, side, cloud))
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
