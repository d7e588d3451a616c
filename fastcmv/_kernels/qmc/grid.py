"""A grid of cells over a cloud, and a path through them on which neighbours stay close.

Each axis is squashed onto (0, 1) by s / (1 + |s|), where s is the distance from the centre in
widths. So the cells are finest where the particles are, and heavy tails need no special care.
"""

import functools
from typing import Any

import numpy as np

from fastcmv._kernels.maths.arithmetic import clamp
from fastcmv._kernels.qmc.lattice import Places
from fastcmv._kernels.random import F32, I32, U32
from fastcmv._numba.arrays import Floats
from fastcmv._numba.intrinsics import where
from fastcmv._numba.jit import inlined, kernel

_FARTHEST = 1e6  # widths; from here on, float32 would round the squashed value to 0 or 1


def hilbert_curve(axes: int, bits: int) -> Places:
    """The cells of a grid with 2^bits on each axis, in the order of Hilbert's curve.

    A cell's number has the last axis in its lowest bits. The method is Skilling's (2004).
    """
    index = np.arange(1 << (axes * bits), dtype=np.uint32)
    gray = index ^ (index >> 1)
    coordinates: list[Any] = [
        sum(((gray >> (bit * axes + axes - 1 - axis)) & 1) << bit for bit in range(bits))
        for axis in range(axes)
    ]
    for bit in range(1, bits):
        lower = np.uint32((1 << bit) - 1)
        for axis in reversed(range(axes)):
            reflects = (coordinates[axis] >> bit) & 1
            exchanged = (coordinates[0] ^ coordinates[axis]) & lower * (1 - reflects)
            coordinates[0] ^= exchanged | lower * reflects
            coordinates[axis] ^= exchanged
    return functools.reduce(lambda cell, coordinate: (cell << bits) | coordinate, coordinates)


@kernel
def centre_and_width(sample: Floats, work: Floats) -> tuple[float, float]:
    """The sample's median, and a positive width: where it can, that of its middle three quarters.

    ``work`` gets the sample in order. Counting ranks takes more steps than a sort, but no branch.
    """
    size = sample.size
    for i in range(size):
        work[i] = -np.inf
    for i in range(size):
        rank = 0
        for j in range(size):
            rank += sample[j] < sample[i]
        work[rank] = sample[i]
    for i in range(1, size):  # tied values have filled only the first of their places
        work[i] = max(work[i], work[i - 1])
    width = work[size - 1 - size // 8] - work[size // 8]
    width = width or work[size - 1] - work[0]
    return work[size // 2], width if 1e-300 < width < 1e300 else 1.0


@inlined
def scrambled(index: Any, key: Any) -> Any:
    """32 bits that look unrelated for neighbouring indexes. Far cheaper than Philox."""
    word = U32(U32(U32(index) + U32(key)) * U32(0x9E3779B1))
    word = U32(U32(word ^ (word >> U32(15))) * U32(0x85EBCA6B))
    return U32(U32(word ^ (word >> U32(13))) * U32(0xC2B2AE35))


@inlined
def _coordinate(value: float, centre: float, per_width: float, side: int) -> Any:
    """From 0 to ``side``, in float32. NaN goes to 0, so a failing run stays within its memory."""
    s = F32(clamp((value - centre) * per_width, -_FARTHEST, _FARTHEST))
    position = F32(side) * (F32(0.5) + F32(0.5) * s / (F32(1) + abs(s)))
    return where(position > F32(0), position, F32(0))


@kernel
def add_axis(cells: Places, values: Floats, centre: float, width: float, side: int) -> None:
    """Append each value's coordinate, on an axis of ``side`` cells, to its cell's number."""
    per_width = 1 / width
    for i in range(cells.size):
        coordinate = I32(_coordinate(values[i], centre, per_width, side))
        cells[i] = U32(cells[i] * U32(side)) + U32(coordinate)


@kernel
def toss_coins(cells: Places, first: int, key: Any) -> None:
    """Start each cell's number as a random bit, for particles ``first``, ``first + 1``, ..."""
    for i in range(cells.size):
        cells[i] = scrambled(first + i, key) >> U32(31)
