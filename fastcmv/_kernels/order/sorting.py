"""Sorting by distribution: the scale that maps values to bins, and the sort of one bucket.

A scale never decreases. It is linear near a centre and logarithmic beyond a width from it, so heavy
tails fill the bins about as evenly as light ones. The centre has a bin of its own: that takes out
the commonest tie at once, and makes every split a step forward, as a pivot does in quicksort.

The bins of a whole cloud are called buckets, and those within a bucket cells. A counting sort puts
a bucket's items into cells, crowded cells are split again, and an insertion sort ends the job. Few
items share a cell, so there is hardly a branch to mispredict.
"""

import numpy as np

from fastcmv._kernels.order.masses import power_of_two_below
from fastcmv._kernels.order.workspace import Labels, Positions, Workspace, cell_count
from fastcmv._numba.arrays import Floats
from fastcmv._numba.intrinsics import bits, where
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.threads import chunk_range

CROWDED = 24  # up to this many items, an insertion sort is quicker than another split
_MAX_WIDTH = 1e300  # an infinite width would give NaN
_END_OF_LIST = 0xFFFFFFFF
_ONE = np.uint64(1)

Scale = tuple[float, float, float, int, int]
"""The centre, the width, bins per unit of `_distance`, the centre's bin and the last bin."""


@inlined
def _distance(value: float, centre: float, width: float) -> float:
    """About 2^20 log2(1 + |value - centre| / width).

    The bits of a float are a piecewise linear logarithm that costs nothing. Only the upper half is
    kept, since AVX2 converts no 64-bit integer to a float.
    """
    steps = bits(abs(value - centre) + width) - bits(width)
    return float(np.int32(steps >> np.uint64(32)) & np.int32(0x7FFFFFFF))


@inlined
def fit_scale(low: float, centre: float, high: float, width: float, bins: int) -> Scale:
    """Spread ``low`` to ``high`` over at least four bins. The end ones take what lies beyond."""
    width = power_of_two_below(width if width < _MAX_WIDTH else _MAX_WIDTH)
    left = _distance(low, centre, width)
    right = _distance(high, centre, width)
    density = (bins - 4) / max(left + right, 1.0)
    return centre, width, density, 1 + int(left * density), bins - 1


@inlined
def _bin_of(value: float, scale: Scale) -> int:
    """NaN joins the centre."""
    centre, width, density, middle, last = scale
    away = 1.0 + np.floor(_distance(value, centre, width) * density)
    index = middle + where(value > centre, away, where(value < centre, -away, 0.0))
    return np.int32(where(index > last, float(last), where(index < 0, 0.0, index)))  # type: ignore[return-value]


@kernel
def label(values: Floats, scale: Scale, labels: Labels) -> None:
    """Write each value's bin to ``labels``."""
    for i in range(values.size):
        labels[i] = _bin_of(values[i], scale)


@kernel
def add_to_labels(values: Floats, scale: Scale, labels: Labels) -> None:
    """Add each value's bin to ``labels``. The sum has a new bin wherever either scale has one."""
    for i in range(values.size):
        labels[i] += _bin_of(values[i], scale)


@kernel
def insertion_sort(keys: Floats, order: Positions) -> None:
    """Sort ``keys`` in place, and move ``order`` with them."""
    for i in range(1, keys.size):
        hole = np.uint64(i)
        key = keys[hole]
        if keys[hole - _ONE] > key:
            position = order[hole]
            while hole and keys[hole - _ONE] > key:
                keys[hole] = keys[hole - _ONE]
                order[hole] = order[hole - _ONE]
                hole -= _ONE
            keys[hole] = key
            order[hole] = position


@inlined
def _median_of_three(keys: Floats) -> float:
    a = keys[keys.size // 4]
    b = keys[keys.size // 2]
    c = keys[3 * keys.size // 4]
    return max(min(a, b), min(max(a, b), c))


@inlined
def _extremes(keys: Floats) -> tuple[float, float]:
    low = high = keys[0]
    for i in range(keys.size):
        low = min(low, keys[i])
        high = max(high, keys[i])
    return low, high


@inlined
def _sort_into_cells(
    space: Workspace, part: int, values: Floats, start: int, stop: int, low: float, high: float
) -> tuple[Positions, int, int]:
    """A counting sort of ``keys`` and ``order`` from ``start`` to ``stop``, by cell.

    ``values`` are the bucket's gathered items, and the keys lie from ``low`` to ``high``. Gives
    each cell's end, the centre's cell, and the count of the fullest cell.
    """
    keys = space.keys[start:stop]
    order = space.order[start:stop]
    old_order = space.spare[start:stop]
    labels = space.cell_labels[start:stop]
    cells = space.cells[part, : cell_count(stop - start)]
    # A width beyond the range makes the scale linear.
    scale = fit_scale(low, _median_of_three(keys), high, 2 * (high - low), cells.size)
    label(keys, scale, labels)

    for cell in range(cells.size):
        cells[cell] = 0
    for i in range(order.size):
        old_order[i] = order[i]
    for i in range(labels.size):
        cells[labels[i]] += 1
    filled = fullest = 0
    for cell in range(cells.size):
        count = cells[cell]
        cells[cell] = filled
        filled += count
        fullest = max(fullest, count)
    for i in range(labels.size):
        cell = labels[i]
        position = old_order[i]
        place = cells[cell]
        cells[cell] = place + 1
        keys[place] = values[2 * np.int64(position)]
        order[place] = position
    return cells, scale[3], fullest


@kernel
def sort_bucket(space: Workspace, part: int, bucket: int, scratch: int) -> tuple[Floats, Positions]:
    """A gathered bucket's values in order, and the position of each in the bucket.

    They are written to ``keys`` and ``order`` from index ``scratch`` on. The items do not move.
    """
    values = space.item_values[2 * space.starts[bucket] : 2 * space.starts[bucket + 1]]
    start = scratch
    stop = scratch + values.size // 2
    keys = space.keys[start:stop]
    order = space.order[start:stop]
    for i in range(keys.size):
        keys[i] = values[2 * i]
        order[i] = i

    low = space.low[bucket]
    high = space.high[bucket]
    # Crowded cells wait in a linked list. Each keeps its end and the next one's start in `spare`.
    waiting = _END_OF_LIST
    while keys.size > CROWDED:
        if low < high:
            ends, centre, fullest = _sort_into_cells(space, part, values, start, stop, low, high)
            cell_start = start
            for cell in range(ends.size if fullest > CROWDED else 0):
                cell_stop = start + ends[cell]
                if cell_stop - cell_start > CROWDED and cell != centre:
                    space.spare[cell_start] = cell_stop
                    space.spare[cell_start + 1] = waiting
                    waiting = cell_start
                cell_start = cell_stop
        if waiting == _END_OF_LIST:
            break
        start = waiting
        stop = space.spare[start]
        waiting = space.spare[start + 1]
        low, high = _extremes(space.keys[start:stop])
    insertion_sort(keys, order)
    return keys, order


@inlined
def first_at_least(rising: np.ndarray, target: float) -> int:
    """The first index whose entry reaches ``target``, or the length."""
    low = 0
    high = rising.size
    while low < high:
        middle = (low + high) // 2
        if rising[middle] < target:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def buckets_to_sort(space: Workspace, part: int, parts: int) -> tuple[int, int, int]:
    """A range of buckets with one thread's part of the gathered items, and its ``scratch``."""
    start, stop = chunk_range(part, parts, space.starts[space.buckets])
    first = first_at_least(space.starts, start)
    return first, first_at_least(space.starts, stop), space.starts[first]
