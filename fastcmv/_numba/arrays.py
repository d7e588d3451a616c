"""Array types, and memory laid out for vector loops."""

import math
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from fastcmv._numba.compat import memoryview_get_buffer

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

# The fields of a Struct also state their number of dimensions.
Floats1 = Annotated[Floats, np.float64, 1]
Floats2 = Annotated[Floats, np.float64, 2]
Floats3 = Annotated[Floats, np.float64, 3]
Floats4 = Annotated[Floats, np.float64, 4]
Integers1 = Annotated[Integers, np.int64, 1]
Integers2 = Annotated[Integers, np.int64, 2]

_LINE = 8  # doubles in a cache line


def data_address(array: NDArray[Any]) -> int:
    """``array.ctypes.data``, in a tenth of the time: a run asks for about a hundred."""
    return memoryview_get_buffer(array, True)


def aligned_zeros(*shape: int) -> Floats:
    """Zeros on cache lines of their own: no vector straddles two, and no threads share one."""
    size = math.prod(shape)
    block = np.zeros(size + 2 * _LINE)
    start = -(data_address(block) // block.itemsize) % _LINE
    return block[start : start + size].reshape(shape)
