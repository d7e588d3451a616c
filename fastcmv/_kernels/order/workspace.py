"""The working memory of the order statistics, cut out of one flat array that the caller reuses."""

from typing import Annotated, Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from fastcmv._numba.arrays import Floats, Floats1, Floats2, Integers1, Integers2
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import WORD, Struct, borrow_array

ITEMS_PER_BUCKET = 768  # on average: the fullest are then sorted in about the L1 cache
MIN_ITEMS_TO_BIN = 512  # fewer go into one bucket
MIN_BUCKETS = 32
MAX_BUCKETS = 4096  # each is a stream of writes while gathering
CELLS_PER_ITEM = 2  # within a bucket: most items are then alone in their cell
MAX_CELLS = 32768  # labels have 16 bits
ITEMS_PER_BLOCK = 4096
MAX_BLOCKS = 64  # and so the most threads that one call uses
MAX_ITEMS = 2**32 - 1  # positions have 32 bits
TOO_MANY = "order statistics take fewer than 2**32 values: thin the cloud"

Labels = Annotated[NDArray[np.uint16], np.uint16, 1]
Positions = Annotated[NDArray[np.uint32], np.uint32, 1]
Positions2 = Annotated[NDArray[np.uint32], np.uint32, 2]


class Workspace(Struct):
    """Views of the caller's array, stored at its start. A side is one of up to two clouds."""

    buckets: int
    sides: int
    parts: int  # the threads that share the work
    partial_sums: Floats1  # by block
    labels: Labels  # each item's bucket

    # Tallies by [side * parts + part, bucket].
    counts: Integers2  # later the place where the next item is gathered
    masses: Integers2
    lows: Floats2
    highs: Floats2

    # By bucket.
    low: Floats1  # above `high` if the bucket is empty
    high: Floats1
    below: Integers2  # by side: the mass of all earlier buckets, and at the end the total
    chosen: Labels  # whether to gather and sort it
    sign: Floats1  # of F - G, in the Wasserstein distance
    starts: Integers1  # among the gathered items, and at the end their number

    # Two views of one memory: gathered item i has its value at 2i and its mass at 2i + 1.
    item_values: Floats1
    item_masses: Integers1

    # For sorting. Each thread reuses one stretch, so most of it is never touched.
    keys: Floats1
    order: Positions
    spare: Positions
    cell_labels: Labels
    cells: Positions2  # by part


_TYPE = Workspace._numba_type_
_HEADER_WORDS = _TYPE.words
_PADDING = 16  # words for each field: its rounding up, and a cache line to keep threads apart
_SLACK_WORDS = _HEADER_WORDS + _PADDING * len(_TYPE.fields)


@intrinsic
def _header(_: Any, work: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(work)(context, builder, arguments[0]).data
        return builder.bitcast(data, WORD.as_pointer())

    return _TYPE(work), generate


@intrinsic
def _cut(_: Any, space: Any, at: Any, like: Any, shape: Any) -> Any:
    """An array of the type of ``like`` that starts at word ``at``, and the next free word."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        item = context.get_data_type(like.dtype)
        data = builder.bitcast(builder.gep(arguments[0], [arguments[1]]), item.as_pointer())
        sizes = cgutils.unpack_tuple(builder, arguments[3])
        length = WORD(context.get_abi_sizeof(item))
        for size in sizes:
            length = builder.mul(length, size)
        lines = builder.add(builder.lshr(length, WORD(6)), WORD(_PADDING // 8))
        end = builder.add(arguments[1], builder.shl(lines, WORD(3)))
        array = borrow_array(context, builder, like, data, sizes)
        return context.make_tuple(builder, signature.return_type, [array, end])

    return types.Tuple([like, types.int64])(space, types.int64, like, shape), generate


@inlined
def block_count(items: int) -> int:
    """Floats are summed over blocks that depend only on the number of items."""
    return min(max(items // ITEMS_PER_BLOCK, 1), MAX_BLOCKS)


@inlined
def cell_count(items: int) -> int:
    return min(CELLS_PER_ITEM * items + 4, MAX_CELLS)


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
    for_each_part = 1 + 8 * buckets + (cell_count(items) + 1) // 2
    return _SLACK_WORDS + 7 * buckets + block_count(items) * for_each_part + (9 * items + 1) // 2


@kernel
def lay_out(work: Floats, items: int, sides: int, threads: int) -> Workspace:
    """Cut up ``work`` for ``items`` values in all, from ``sides`` clouds."""
    if work.size < workspace_size(items):
        raise ValueError("work is shorter than workspace_size() asks")
    s = _header(work)
    buckets, blocks = _bucket_count(items), block_count(items)
    s.buckets, s.sides, s.parts = buckets, sides, min(threads, blocks)
    tallies = sides * s.parts, buckets
    s.partial_sums, at = _cut(s, _HEADER_WORDS, s.partial_sums, (blocks,))
    s.counts, at = _cut(s, at, s.counts, tallies)
    s.masses, at = _cut(s, at, s.masses, tallies)
    s.lows, at = _cut(s, at, s.lows, tallies)
    s.highs, at = _cut(s, at, s.highs, tallies)
    s.low, at = _cut(s, at, s.low, (buckets,))
    s.high, at = _cut(s, at, s.high, (buckets,))
    s.below, at = _cut(s, at, s.below, (sides, buckets + 1))
    s.chosen, at = _cut(s, at, s.chosen, (buckets,))
    s.sign, at = _cut(s, at, s.sign, (buckets,))
    s.starts, at = _cut(s, at, s.starts, (buckets + 1,))
    s.cells, at = _cut(s, at, s.cells, (s.parts, cell_count(items)))
    s.labels, at = _cut(s, at, s.labels, (items,))
    s.item_values, _ = _cut(s, at, s.item_values, (2 * items,))
    s.item_masses, at = _cut(s, at, s.item_masses, (2 * items,))
    s.keys, at = _cut(s, at, s.keys, (items,))
    s.order, at = _cut(s, at, s.order, (items,))
    s.spare, at = _cut(s, at, s.spare, (items,))
    s.cell_labels, at = _cut(s, at, s.cell_labels, (items,))
    return s
