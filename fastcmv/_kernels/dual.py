"""Functions that are called alike from Python and from ``@njit`` code, as the public kernels are.

A `dual` function has one source for both. A helper that needs two has a `compiled_form`.
"""

import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
from numba import types
from numba.extending import overload

from fastcmv._numba.arrays import Floats
from fastcmv._numba.compat import attach_overload
from fastcmv._numba.jit import OPTIONS
from fastcmv._numba.threads import reserve_threads

Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_KEPT = 2**24  # doubles of working memory for each Python thread: 128 MiB
_kept = threading.local()


def compiled_form(function: Callable[..., Any]) -> Any:
    """Decorates a function of the arguments' types, which gives the source for compiled callers."""
    return overload(function, jit_options=OPTIONS, strict=False)


def dual(function: Function) -> Function:
    """Leave a function as it is for Python, and let compiled code call the same source."""
    compiled_form(function)(lambda *args, **kwargs: function)
    attach_overload(function)  # a public kernel may be imported in the middle of a compilation
    return function


def threaded(bare_kernel: Any) -> Callable[..., Any]:
    """Turn ``kernel(*arguments, threads)`` into ``f(items, *arguments)``.

    From Python it takes the threads that so many items are worth, and from compiled code one.
    """

    def run(items: int, *arguments: Any) -> Any:
        with reserve_threads(items) as threads:
            return bare_kernel(*arguments, threads)

    def serial(items: int, *arguments: Any) -> Any:
        return bare_kernel(*arguments, 1)

    # Numba tells closures apart by a count that each process keeps, so cached ones could clash.
    serial.__qualname__ += f"_{bare_kernel.__qualname__}"
    compiled_form(run)(lambda *_: serial)
    return run


def floats(data: Any, name: str) -> Floats:
    """A contiguous float64 array that may share the memory of ``data``. Masked values are NaN."""
    try:
        array = np.asarray(data)
        if array.dtype.kind not in "biufO":
            raise TypeError(f"its dtype is {array.dtype}")
        array = np.asarray(array, np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of real numbers: {error}") from None
    if isinstance(data, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(data), np.nan, array)
    if not array.flags.aligned:
        return array.copy()
    return array if array.flags.writeable else _as_writeable(array)


def _as_writeable(array: Floats) -> Floats:
    """A view not marked read-only, or Numba would compile anew for each mix of such arguments."""
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


@compiled_form(floats)
def _floats(data: Any, name: Any) -> Any:
    if not isinstance(data, types.Array):
        return lambda data, name: floats(np.asarray(data), name)
    if data == types.Array(types.float64, data.ndim, "C"):
        return lambda data, name: data

    def convert(data: Any, name: str) -> Floats:
        array = np.empty(data.size)
        for i, value in enumerate(data.flat):
            array[i] = value
        return array.reshape(data.shape)

    return convert


def length_if_array(data: Any) -> int:
    """The length of the first axis, or 0 for anything that has none until it is converted."""
    shape = getattr(data, "shape", ())
    return shape[0] if shape else 0


@compiled_form(length_if_array)
def _length_if_array(data: Any) -> Any:
    if getattr(data, "ndim", 0):
        return lambda data: len(data)
    return lambda data: 0


def shaped_like(numbers: Floats, example: Any) -> Any:
    """The one number if ``example`` is a scalar, else all of them."""
    return numbers if np.ndim(example) else float(numbers[0])


@compiled_form(shaped_like)
def _shaped_like(numbers: Any, example: Any) -> Any:
    if getattr(example, "ndim", 0):
        return lambda numbers, example: numbers
    return lambda numbers, example: numbers[0]


def working_memory(size: int) -> Floats:
    """Uninitialised floats, which are this thread's until it asks again.

    They are kept between calls, since fresh pages cost more than the kernels that use them.
    """
    if size > _MOST_KEPT:
        return np.empty(size)
    if len(getattr(_kept, "memory", ())) < size:
        _kept.memory = np.empty(size)
    return _kept.memory[:size]


@compiled_form(working_memory)
def _working_memory(size: Any) -> Any:
    return lambda size: np.empty(size)
