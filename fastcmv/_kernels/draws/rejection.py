"""Rejection sampling in vector loops.

The particles that still lack a draw are listed side by side. All make one attempt in a loop with no
branch, and `settle` then closes the list up. A list is an array with the rows below.
"""

from typing import Any

import numpy as np

from fastcmv._kernels.draws.batch import WIDTH
from fastcmv._numba.arrays import Floats
from fastcmv._numba.intrinsics import bits, from_bits, stack_array
from fastcmv._numba.jit import inlined, kernel

_PLACE, A, B, VALUE = range(4)  # the place in the batch, the two arguments, and the attempt
REJECTED = -1.0  # no law here has negative values
_VECTOR = 8  # doubles in the widest register

unfused = kernel(forceinline=True, fastmath=False)
law = kernel(fastmath=False, interleave=1)  # lists are short, so each turn takes one vector

new_list = stack_array(4, WIDTH)
new_row = stack_array(WIDTH)


@inlined
def put(pending: Floats, at: int, place: int, a: float, b: float) -> None:
    pending[_PLACE, at] = from_bits(place)
    pending[A, at] = a
    pending[B, at] = b


@inlined
def place_of(pending: Floats, at: int) -> Any:
    return np.int64(bits(pending[_PLACE, at]))


@inlined
def pad(pending: Floats, count: int) -> int:
    """Repeat the first entry up to whole vectors, and give that length. One entry is left alone."""
    length = count if count == 1 else (count + _VECTOR - 1) & -_VECTOR
    for at in range(count, length):
        put(pending, at, place_of(pending, 0), pending[A, 0], pending[B, 0])
    return length


@inlined
def settle(out: Floats, pending: Floats, count: int) -> int:
    """Write the attempts to their places in ``out``, keep the rejected ones, and count those."""
    kept = 0
    for at in range(count):
        place = place_of(pending, at)
        value = pending[VALUE, at]
        out[np.uint64(place)] = value
        put(pending, np.uint64(kept), place, pending[A, at], pending[B, at])
        kept += value == REJECTED
    return kept
