"""Working memory for one call. Fresh pages cost more than the kernels that use them."""

import threading
from typing import Any

import numpy as np

from fastcmv._numba.arrays import Floats
from fastcmv.kernels._dual import compiled_form

_MOST_KEPT = 2**24  # doubles, by each Python thread
_kept = threading.local()


def working_memory(size: int) -> Floats:
    """Dirty memory, which is this thread's until it asks again."""
    if size > _MOST_KEPT:
        return np.empty(size)
    if len(getattr(_kept, "memory", ())) < size:
        _kept.memory = np.empty(size)
    return _kept.memory[:size]


@compiled_form(working_memory)
def _working_memory(size: Any) -> Any:
    return lambda size: np.empty(size)
