"""A request for one draw by each of some neighbouring particles."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastcmv._kernels.random import random_words
from fastcmv._numba.arrays import Floats1, Floats2, Integers1, Integers2
from fastcmv._numba.intrinsics import bits
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Struct

WIDTH = 64  # particles in a full batch, and in a pack: one for each bit of `Batch.wanted`
ROOM = WIDTH + 8  # the length of a batch's rows, since some laws round a batch outwards
REMEMBERED = 32  # draws of a step that `draw_one` makes ahead. Each takes 0.5 kB of the stack
NOTES = 4  # words that `draw_one` keeps about each
_KEY_STEP = 0x2545F4914F6CDD1D  # any large odd number


class Batch(Struct):
    """A *law* is a kernel that fills ``out``, given ``a`` and ``b`` that are valid where wanted."""

    key: int
    purpose: int
    step: int
    origin: int  # the index of this process's first particle, among those of all MPI ranks
    tile_start: int  # that of the tile's first particle, counted from the origin
    lanes: int  # the tile's live particles
    first: int  # the lane of the batch's first particle
    size: int
    wanted: int  # bit i is set if particle i of the batch draws. Others may get any number
    number: int  # of draws that each has already made in this step
    a: Floats1
    b: Floats1
    out: Floats1
    quasi_uniforms: Callable[["Batch"], None] | None  # with qmc, it stands in for `uniform`
    refusal: Integers1  # see `refuse`
    # For `draw_one`.
    law: Callable[["Batch"], None] | None
    law_number: int  # positive, and another for each law
    notes: Integers2
    ahead: Floats2


@inlined
def first_index(batch: Batch) -> int:
    """The index of the batch's first particle in the whole cloud."""
    return batch.origin + batch.tile_start + batch.first


@inlined
def address(batch: Batch, stream: int) -> tuple[int, int, int, int]:
    """What the batch's particles share of an address.

    A draw may need any number of independent *streams*, such as one for each attempt. Each has a
    key of its own. Stream 0 is that of `fill_normals`.
    """
    return batch.key + stream * _KEY_STEP, batch.purpose, batch.step, batch.number


@inlined
def words_at(shared: tuple[int, int, int, int], index: int) -> tuple[Any, Any]:
    """The 128 random bits of one particle, given an `address`."""
    key, purpose, step, number = shared
    return random_words(key, purpose, step, index, number)


@kernel
def refuse(batch: Batch) -> None:
    """Called like a law, to note a bad argument ``a`` and the number ``b`` of its rule."""
    for i in range(batch.size):
        if batch.wanted >> i & 1:
            batch.refusal[0] = int(batch.b[i])
            batch.refusal[1] = bits(batch.a[i])
            return


@kernel
def _draw_alike(batch: Batch, first: int, size: int, number: int, a: float, b: float) -> None:
    """Draw for ``size`` particles with the same arguments."""
    batch.first = first
    batch.size = size
    batch.wanted = -1
    batch.number = number
    batch.a[:size] = a
    batch.b[:size] = b
    batch.law(batch)  # type: ignore[misc]


@kernel
def draw_one(batch: Batch, lane: int, number: int, a: float, b: float) -> None:
    """Put one particle's draw in ``batch.out[0]``, for a loop that takes particles one at a time.

    Once two in a row ask for the same law with the same arguments, as all do for a standard normal,
    their whole block of 64 is drawn ahead. ``notes`` start as zeros, and hold for each number the
    last request and the end of the block that was drawn for it.
    """
    if number < REMEMBERED:
        note = batch.notes[number]
        place = lane % WIDTH
        request = (batch.law_number, np.int64(bits(a)), np.int64(bits(b)))
        repeats = request == (note[0], note[1], note[2])
        if lane >= note[3]:
            note[0], note[1], note[2] = request
            if repeats:
                first = lane - place
                _draw_alike(batch, first, min(WIDTH, batch.lanes - first), number, a, b)
                note[3] = first + WIDTH
                ahead = batch.ahead[number]
                out = batch.out
                for i in range(WIDTH):
                    ahead[i] = out[i]
        if repeats:
            batch.out[0] = batch.ahead[number, place]
            return
    _draw_alike(batch, lane, 1, number, a, b)
