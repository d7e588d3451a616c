"""A task of the compiled step that runs in Python, where mpi4py is."""

import ctypes
from collections.abc import Callable

from fastcmv._numba.jit import kernel
from fastcmv._numba.structs import Task, call

_PROCEDURE = ctypes.CFUNCTYPE(ctypes.c_int32)  # Numba's take more arguments, and return 0 for done


class TaskFailed(Exception):
    """Stands in for an exception on its way through compiled code."""


class InPython(Task):
    callback: int
    done: bool

    def __init__(self, work: Callable[[], None], errors: list[BaseException]) -> None:
        """An exception from ``work`` goes to ``errors``, and the step raises `TaskFailed`."""
        super().__init__(_call_python)
        words, done = self._integers, self._numba_type_.offsets["done"]  # no cycle through self

        def guarded() -> int:
            try:
                work()
                words[done] = 1
            except BaseException as error:
                errors.append(error)
            return 0

        self._callback = _PROCEDURE(guarded)
        self.callback = ctypes.c_void_p.from_buffer(self._callback).value or 0


@kernel
def _call_python(task: InPython) -> None:
    task.done = False
    call(task.callback, task)
    if not task.done:
        raise TaskFailed
