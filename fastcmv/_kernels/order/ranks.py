"""Each particle's weighted rank: the distribution function of the cloud at its own value."""

import numpy as np

from fastcmv._kernels.maths.bits import where
from fastcmv._kernels.order.buckets import gather, make_room, sample_scale, tally
from fastcmv._kernels.order.masses import weigh
from fastcmv._kernels.order.sorting import buckets_of, sort_bucket
from fastcmv._kernels.order.workspace import Workspace, lay_out
from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import kernel
from fastcmv._numba.threads import chunk_range, parallel_for


@kernel
def _rank_buckets(part: int, parts: int, s: Workspace) -> None:
    """Replace each gathered value by its rank."""
    first, last, at = buckets_of(s, part, parts)
    total = s.below[0, s.buckets]
    for bucket in range(first, last):
        if s.chosen[bucket]:
            keys, order = sort_bucket(s, part, bucket, at)
            start = 2 * s.starts[bucket]
            values, masses = s.item_values[start:], s.item_masses[start + 1 :]
            running = shared = s.below[0, bucket + 1]
            above = keys[keys.size - 1]
            for i in range(keys.size - 1, -1, -1):  # downwards, so that ties share the upper value
                key, slot = keys[np.uint64(i)], 2 * order[np.uint64(i)]
                shared, above = where(key == above, shared, running), key
                running -= masses[slot]
                values[slot] = shared / total


@kernel
def _hand_back(part: int, parts: int, s: Workspace, out: Floats) -> None:
    """Undo the gathering. Each thread writes its own stretch of ``out``, and shares no line."""
    start, stop = chunk_range(part, parts, out.size)
    out, labels = out[start:stop], s.labels[start:stop]
    chosen, places, ranked, reached = s.chosen, s.counts[part], s.item_values, s.below[0, 1:]
    total = s.below[0, s.buckets]
    for k in range(out.size - 1, -1, -1):
        i = np.uint64(k)
        bucket = labels[i]
        if chosen[bucket]:
            places[bucket] -= 1
            out[i] = ranked[np.uint64(2 * places[bucket])]
        else:
            out[i] = reached[bucket] / total


@kernel
def ranks(values: Floats, weights: Floats, out: Floats, work: Floats, threads: int) -> None:
    """The share of the weight at or below each value. ``out`` may be ``values`` itself."""
    s = lay_out(work, values.size, 1, threads)
    cloud = weigh(values, weights, s.partial_sums, s.parts)
    tally(s, 0, cloud, sample_scale(s, values, values[:0]))
    for bucket in range(s.buckets):
        s.chosen[bucket] = True
    make_room(s)
    gather(s, 0, cloud)
    parallel_for(_rank_buckets, s.parts, (s,))
    parallel_for(_hand_back, s.parts, (s, out))
