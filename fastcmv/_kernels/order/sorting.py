"""Sorting one gathered bucket within the cache.

A counting sort puts the items into cells, crowded cells are split again, and an insertion sort
ends the job. Few items share a cell, so there is hardly a branch to mispredict.
"""

import numpy as np

from fastcmv._kernels.order.scale import fit_scale, label
from fastcmv._kernels.order.workspace import Positions, Workspace, cell_count
from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.threads import chunk_range

CROWDED = 24  # more items than this are split into cells before the insertion sort
_NONE = 0xFFFFFFFF
_ONE = np.uint64(1)  # unsigned indexes spare the test for negative ones


@kernel
def insertion_sort(keys: Floats, order: Positions) -> None:
    """Sort ``keys``, and move ``order`` with them."""
    for i in range(1, keys.size):
        hole = np.uint64(i)
        key = keys[hole]
        if keys[hole - _ONE] > key:
            position = order[hole]
            while hole and keys[hole - _ONE] > key:
                keys[hole], order[hole] = keys[hole - _ONE], order[hole - _ONE]
                hole -= _ONE
            keys[hole], order[hole] = key, position


@inlined
def _median_of_three(keys: Floats) -> float:
    a, b, c = keys[keys.size // 4], keys[keys.size // 2], keys[3 * keys.size // 4]
    return max(min(a, b), min(max(a, b), c))


@inlined
def _extremes(keys: Floats) -> tuple[float, float]:
    low = high = keys[0]
    for i in range(keys.size):
        low, high = min(low, keys[i]), max(high, keys[i])
    return low, high


@inlined
def _split(
    s: Workspace, part: int, values: Floats, start: int, stop: int, low: float, high: float
) -> tuple[Positions, int, int]:
    """Order a stretch by cell. Gives each cell's end, the centre's cell, and the largest count."""
    keys, order, spare = s.keys[start:stop], s.order[start:stop], s.spare[start:stop]
    labels, cells = s.cell_labels[start:stop], s.cells[part, : cell_count(stop - start)]
    scale = fit_scale(low, _median_of_three(keys), high, 2 * (high - low), cells.size)
    label(keys, scale, labels)
    for cell in range(cells.size):
        cells[cell] = 0
    for i in range(order.size):
        spare[i] = order[i]
    for i in range(labels.size):
        cells[labels[i]] += 1
    filled = fullest = 0
    for cell in range(cells.size):
        count = cells[cell]
        cells[cell] = filled
        filled, fullest = filled + count, max(fullest, count)
    for i in range(labels.size):
        cell, position = labels[i], spare[i]
        place = cells[cell]
        cells[cell] = place + 1
        keys[place], order[place] = values[2 * np.int64(position)], position
    return cells, scale[3], fullest


@kernel
def sort_bucket(s: Workspace, part: int, bucket: int, at: int) -> tuple[Floats, Positions]:
    """A bucket's values in order, and their positions in it, in the stretch that starts ``at``."""
    values = s.item_values[2 * s.starts[bucket] : 2 * s.starts[bucket + 1]]
    end = at + values.size // 2
    keys, order = s.keys[at:end], s.order[at:end]
    for i in range(keys.size):
        keys[i], order[i] = values[2 * i], i
    start, stop, low, high = at, end, s.low[bucket], s.high[bucket]
    waiting = _NONE  # crowded cells form a linked list in their own stretches of `spare`
    while keys.size > CROWDED:
        if low < high:
            cells, centre, fullest = _split(s, part, values, start, stop, low, high)
            first = start
            for cell in range(cells.size if fullest > CROWDED else 0):
                last = start + cells[cell]
                if last - first > CROWDED and cell != centre:
                    s.spare[first], s.spare[first + 1], waiting = last, waiting, first
                first = last
        if waiting == _NONE:
            break
        start, stop, waiting = waiting, s.spare[waiting], s.spare[waiting + 1]
        low, high = _extremes(s.keys[start:stop])
    insertion_sort(keys, order)
    return keys, order


@inlined
def first_at_least(rising: np.ndarray, target: float) -> int:
    """The first index whose entry reaches ``target``, or the length."""
    low, high = 0, rising.size
    while low < high:
        middle = (low + high) // 2
        if rising[middle] < target:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def buckets_of(s: Workspace, part: int, parts: int) -> tuple[int, int, int]:
    """A range of buckets with a fair share of the gathered items, and where to sort them."""
    start, stop = chunk_range(part, parts, s.starts[s.buckets])
    first = first_at_least(s.starts, start)
    return first, first_at_least(s.starts, stop), s.starts[first]
