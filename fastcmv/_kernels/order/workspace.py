"""The working memory of the order statistics, cut out of one flat array that the caller reuses."""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from fastcmv._numba.arrays import Floats, Floats1, Floats2, Integers1, Integers2
from fastcmv._numba.intrinsics import CARVING_SLACK, carve, struct_view
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Struct

ITEMS_PER_BUCKET = 768  # on average: the fullest are then sorted in about the L1 cache
MIN_ITEMS_TO_BIN = 512  # fewer go into one bucket, since fitting a scale would cost more
MIN_BUCKETS = 32  # fewer would rule out too little of the cloud
MAX_BUCKETS = 4096  # each is a stream of writes while gathering, and more overflow the cache
CELLS_PER_ITEM = 2  # within a bucket: most items are then alone in their cell
MAX_CELLS = 32768  # labels have 16 bits
ITEMS_PER_BLOCK = 4096  # a smaller block is not worth a thread
MAX_BLOCKS = 64  # and so the most threads that one call uses, each with tallies of its own
MAX_SCALES = 8  # each resolves one more tight cluster, and labels every value once more
MAX_ITEMS = 2**32 - 1  # positions have 32 bits
TOO_MANY = "order statistics take fewer than 2**32 values: thin the cloud"

Labels = Annotated[NDArray[np.uint16], np.uint16, 1]
Positions = Annotated[NDArray[np.uint32], np.uint32, 1]
Positions2 = Annotated[NDArray[np.uint32], np.uint32, 2]


class Workspace(Struct):
    """Views of the caller's array, stored at its start.

    An item is a value with its weight. A side is a cloud's number: 0, or 1 for the second of two.
    """

    buckets: int
    sides: int
    parts: int  # the threads that share the work
    partial_sums: Floats1  # by block

    # A value's bucket is the sum of its bins on several scales. By scale:
    n_scales: int
    spans: Floats2  # the low, centre, high and width that it is fitted to
    bins: Integers1
    labels: Labels  # each item's bucket, those of side 0 first

    # Each thread's tallies, by [side * parts + part, bucket].
    counts: Integers2  # from `allot_places` on, the place where the next item is gathered
    masses: Integers2
    lows: Floats2
    highs: Floats2

    # By bucket.
    low: Floats1  # the least value, which is above `high` if the bucket is empty
    high: Floats1
    below: Integers2  # by side: the mass of all earlier buckets, and at the end the total
    chosen: Labels  # whether to gather and sort it
    sign: Floats1  # of F - G, in the Wasserstein distance
    starts: Integers1  # its first place among the gathered items, and at the end their number

    # Two views of one memory: gathered item i has its value at 2i and its mass at 2i + 1.
    item_values: Floats1
    item_masses: Integers1

    # For sorting. Each thread reuses one stretch, so most of it is never touched.
    keys: Floats1  # a bucket's values
    order: Positions  # each key's position in its bucket
    spare: Positions
    cell_labels: Labels
    cells: Positions2  # by part: each cell's count, and later its end


_as_workspace = struct_view(Workspace)
_HEADER_WORDS = Workspace._numba_type_.words
_SLACK_WORDS = _HEADER_WORDS + CARVING_SLACK * len(Workspace._numba_type_.fields)


@inlined
def block_count(items: int) -> int:
    """Floats are summed over blocks that depend only on the number of items."""
    return min(max(items // ITEMS_PER_BLOCK, 1), MAX_BLOCKS)


@inlined
def cell_count(items: int) -> int:
    return min(CELLS_PER_ITEM * items + 4, MAX_CELLS)  # a scale needs at least four


@inlined
def _bucket_count(items: int) -> int:
    if items < MIN_ITEMS_TO_BIN:
        return 1
    return min(max(items // ITEMS_PER_BUCKET, MIN_BUCKETS), MAX_BUCKETS)


@kernel
def workspace_size(items: int) -> int:
    """The length of ``work`` for up to ``items`` values, both clouds together.

    That is 36 bytes an item and at most 26 MB of tables. A call usually touches 2 to 18 of the 36.
    """
    if items > MAX_ITEMS:
        raise ValueError(TOO_MANY)
    buckets = _bucket_count(items)
    # A partial sum, four tallies for each of two sides, and cells of half a word.
    for_each_part = 1 + 8 * buckets + (cell_count(items) + 1) // 2
    for_buckets = 7 * buckets
    for_items = (9 * items + 1) // 2
    for_scales = 5 * MAX_SCALES
    return _SLACK_WORDS + for_scales + block_count(items) * for_each_part + for_buckets + for_items


@kernel
def lay_out(work: Floats, items: int, sides: int, threads: int) -> Workspace:
    """Cut up ``work`` for ``items`` values in all, from ``sides`` clouds."""
    if work.size < workspace_size(items):
        raise ValueError("work is shorter than workspace_size() asks")
    buckets = _bucket_count(items)
    blocks = block_count(items)
    space = _as_workspace(work)
    space.buckets = buckets
    space.sides = sides
    space.parts = min(threads, blocks)
    tallies = (sides * space.parts, buckets)
    space.partial_sums, free = carve(space, _HEADER_WORDS, space.partial_sums, (blocks,))
    space.spans, free = carve(space, free, space.spans, (MAX_SCALES, 4))
    space.bins, free = carve(space, free, space.bins, (MAX_SCALES,))
    space.counts, free = carve(space, free, space.counts, tallies)
    space.masses, free = carve(space, free, space.masses, tallies)
    space.lows, free = carve(space, free, space.lows, tallies)
    space.highs, free = carve(space, free, space.highs, tallies)
    space.low, free = carve(space, free, space.low, (buckets,))
    space.high, free = carve(space, free, space.high, (buckets,))
    space.below, free = carve(space, free, space.below, (sides, buckets + 1))
    space.chosen, free = carve(space, free, space.chosen, (buckets,))
    space.sign, free = carve(space, free, space.sign, (buckets,))
    space.starts, free = carve(space, free, space.starts, (buckets + 1,))
    space.cells, free = carve(space, free, space.cells, (space.parts, cell_count(items)))
    space.labels, free = carve(space, free, space.labels, (items,))
    space.item_values, _ = carve(space, free, space.item_values, (2 * items,))
    space.item_masses, free = carve(space, free, space.item_masses, (2 * items,))
    space.keys, free = carve(space, free, space.keys, (items,))
    space.order, free = carve(space, free, space.order, (items,))
    space.spare, free = carve(space, free, space.spare, (items,))
    space.cell_labels, free = carve(space, free, space.cell_labels, (items,))
    return space
