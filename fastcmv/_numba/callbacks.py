"""From compiled code into Python, for work that is rare or that only Python can do."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator

import numpy as np

from fastcmv._numba.arrays import Integers1
from fastcmv._numba.jit import kernel
from fastcmv._numba.procedures import MachineCode
from fastcmv._numba.structs import Struct


class CallbackFailed(RuntimeError):
    """Stands in for an exception on its way through compiled code."""


def in_python(work: Callable[[], None], errors: list[BaseException]) -> Callable[[], None]:
    """A procedure that takes the GIL and calls ``work``.

    An exception from ``work`` goes to ``errors``, and the procedure raises `CallbackFailed`.
    """
    return functools.partial(_call_python, _Callback(work, errors))


@contextlib.contextmanager
def passing_on(errors: list[BaseException]) -> Iterator[None]:
    """Raise the true exception in place of `CallbackFailed`."""
    try:
        yield
    except CallbackFailed:  # with no error, ctypes swallowed a Ctrl-C as the call began
        while errors and isinstance(errors[-1], CallbackFailed):  # of a callback within another
            errors.pop()
        raise errors.pop() if errors else KeyboardInterrupt from None


class _Callback(Struct):
    callback: Callable[[], None]
    done: Integers1

    def __init__(self, work: Callable[[], None], errors: list[BaseException]) -> None:
        done = np.zeros(1, np.int64)  # an array, so that the callback closes no cycle through self

        @ctypes.CFUNCTYPE(ctypes.c_int32)
        def guarded() -> int:
            try:
                work()
                done[0] = 1
            except BaseException as error:
                errors.append(error)
            return 0

        self._guarded = guarded
        address = ctypes.c_void_p.from_buffer(guarded).value or 0
        super().__init__(callback=MachineCode(address), done=done)


@kernel
def _call_python(call: _Callback) -> None:
    call.done[0] = 0
    call.callback()
    if not call.done[0]:
        raise CallbackFailed("the step failed, or was interrupted, in a part that runs in Python")
