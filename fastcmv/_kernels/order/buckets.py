"""The passes over a whole cloud: tally every bucket, then gather the chosen ones."""

import math

import numpy as np

from fastcmv._kernels.maths.bits import where
from fastcmv._kernels.order.masses import Side, mass_of, piece
from fastcmv._kernels.order.scale import Scale, fit_scale, label
from fastcmv._kernels.order.sorting import insertion_sort
from fastcmv._kernels.order.workspace import Labels, Workspace
from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.threads import chunk_range, parallel_for

MIN_SAMPLE, MAX_SAMPLE = 16, 128  # values that the scale is fitted to
REACH = 1.4  # of the scale, beyond the sample's second most extreme values
CHUNK = 1024  # values that are labelled, and then tallied while still in the L1 cache
_GOLDEN = (math.sqrt(5) - 1) / 2  # strides by it fall in step with no period of the data


@kernel
def sample_scale(s: Workspace, u: Floats, v: Floats) -> Scale:
    """Fit a scale to the values of two clouds, of which ``v`` may be empty."""
    if s.buckets == 1:
        return 0.0, 1.0, 0.0, 0, 0
    size = min(max(s.buckets // 2, MIN_SAMPLE), MAX_SAMPLE)
    sample, items = s.keys[:size], u.size + v.size
    for k in range(size):
        turns = k * _GOLDEN
        i = int((turns - int(turns)) * items)
        sample[k] = u[i] if i < u.size else v[i - u.size]
    insertion_sort(sample, s.order)
    centre = sample[size // 2]
    low, high = centre - REACH * (centre - sample[1]), centre + REACH * (sample[size - 2] - centre)
    width = sample[3 * size // 4] - sample[size // 4]
    return fit_scale(low, centre, high, width if width > 0 else high - low, s.buckets)


@inlined
def share_of(s: Workspace, part: int, parts: int, side: int, cloud: Side) -> tuple[Side, Labels]:
    """One part of a cloud, and its labels."""
    start, stop = chunk_range(part, parts, cloud[0].size)
    first = s.labels.size - cloud[0].size if side else 0
    return piece(cloud, start, stop), s.labels[first + start : first + stop]


@kernel
def _tally(part: int, parts: int, s: Workspace, side: int, cloud: Side, scale: Scale) -> None:
    if part == 0:
        s.parts = parts  # `parallel_for` may have fewer threads than were asked for
    row = side * parts + part
    counts, masses, lows, highs = s.counts[row], s.masses[row], s.lows[row], s.highs[row]
    for bucket in range(counts.size):
        counts[bucket], masses[bucket], lows[bucket], highs[bucket] = 0, 0, math.inf, -math.inf
    cloud, all_labels = share_of(s, part, parts, side, cloud)
    for start in range(0, all_labels.size, CHUNK):
        values, weights, factor = piece(cloud, start, start + CHUNK)
        labels = all_labels[start : start + CHUNK]
        label(values, scale, labels)
        for i in range(labels.size):
            bucket, value, mass = labels[i], values[i], mass_of(weights, factor, i)
            low, high = lows[bucket], highs[bucket]
            counts[bucket] += 1
            masses[bucket] += mass
            lows[bucket] = where(low < value, low, value)
            highs[bucket] = where(high > value, high, value)


@kernel
def tally(s: Workspace, side: int, cloud: Side, scale: Scale) -> None:
    """Label a cloud's items, add it to ``low``, ``high`` and ``below``, and choose no bucket."""
    parallel_for(_tally, s.parts, (s, side, cloud, scale))
    low, high, below = s.low, s.high, s.below[side]
    below[0] = 0
    for bucket in range(s.buckets):
        if side == 0:
            low[bucket], high[bucket], s.chosen[bucket] = math.inf, -math.inf, False
        total = below[bucket]
        for row in range(side * s.parts, (side + 1) * s.parts):
            total += s.masses[row, bucket]
            # Adding 0 drops the sign of a zero, which would depend on the order of the rows.
            low[bucket] = min(low[bucket], s.lows[row, bucket] + 0.0)
            high[bucket] = max(high[bucket], s.highs[row, bucket] + 0.0)
        below[bucket + 1] = total


@kernel
def make_room(s: Workspace) -> None:
    """Give each chosen bucket its stretch, unless it holds one value only and needs no sorting."""
    place = 0
    for bucket in range(s.buckets):
        s.starts[bucket] = place
        s.chosen[bucket] = s.chosen[bucket] and s.low[bucket] < s.high[bucket]
        if s.chosen[bucket]:
            for row in range(s.sides * s.parts):
                count, s.counts[row, bucket] = s.counts[row, bucket], place
                place += count
    s.starts[s.buckets] = place


@kernel
def _gather(part: int, parts: int, s: Workspace, side: int, cloud: Side) -> None:
    (values, weights, factor), labels = share_of(s, part, parts, side, cloud)
    chosen, places = s.chosen, s.counts[side * parts + part]
    item_values, item_masses = s.item_values, s.item_masses
    for i in range(labels.size):
        bucket = labels[i]
        if chosen[bucket]:
            place, value, mass = places[bucket], values[i], mass_of(weights, factor, i)
            places[bucket] = place + 1
            item_values[np.uint64(2 * place)] = value
            item_masses[np.uint64(2 * place + 1)] = -mass if side else mass


@kernel
def gather(s: Workspace, side: int, cloud: Side) -> None:
    """Copy the items of the chosen buckets, in their order. Masses of side 1 turn negative."""
    if s.starts[s.buckets]:
        parallel_for(_gather, s.parts, (s, side, cloud))
