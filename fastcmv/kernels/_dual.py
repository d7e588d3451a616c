"""One definition for Python and for ``@njit`` code, and the few helpers that differ by side."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
from numba import types
from numba.core.typing.templates import builtin_registry
from numba.extending import overload

from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import OPTIONS
from fastcmv._numba.threads import reserve_threads

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled_form(function: Callable[..., Any]) -> Any:
    return overload(function, jit_options=OPTIONS, strict=False)


def dual(function: Function) -> Function:
    """Leave a function as it is for Python, and let compiled code call the same source."""
    compiled_form(function)(lambda *args, **kwargs: function)
    # ``fc.wasserstein_1d`` may be imported in the middle of a compilation, which has already read
    # Numba's registry. So the function carries its own type.
    registered = reversed(builtin_registry.globals)
    vars(function)["_numba_type_"] = next(kind for key, kind in registered if key is function)
    return function


def threaded(bare_kernel: Any) -> Callable[..., Any]:
    """``f(items, *arguments)``, which runs a kernel on a team from Python, and else serially."""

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
    return array if array.flags.writeable else _unmarked(array)


def _unmarked(array: Floats) -> Floats:
    """Numba would compile every kernel anew for each mix of read-only arguments."""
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
