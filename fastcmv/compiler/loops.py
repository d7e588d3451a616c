"""Tile loops: the only code that is compiled for a model.

``call(loop, frame, out)`` evaluates a group of functions for every live particle of the frame's
tile. The functions of a group share one loop, so they share work such as ``sin(x)``.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numba
from numba import types
from numba.extending import intrinsic

from fastcmv.compiler.binding import Bound, raised_by
from fastcmv.compiler.emitter import Emitter
from fastcmv.compiler.frame import Frame
from fastcmv.errors import ModelError
from fastcmv.kernels.jit import OPTIONS
from fastcmv.kernels.structs import address_of

LOOP_TYPES = (Frame._numba_type_, types.Array(types.float64, 2, "C"))
FAILURE_WORDS = 3

# By number: each loop's functions, and the dispatcher that keeps its code alive.
_LOOPS: dict[int, tuple[Sequence[Bound], Any]] = {}
_numbers = itertools.count(1)


@functools.cache
def tile_loop(functions: tuple[Bound, ...], tile: int) -> int:
    """The address of a loop over rows of ``tile`` columns; 0 if there are no functions.

    With ``tile`` 1 it evaluates once, whatever the frame's lanes.
    """
    if not functions:
        return 0
    number = next(_numbers)

    @intrinsic
    def body(_: Any, frame: Any, out: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            builder.function.args[-5].add_attribute(
                "noalias"
            )  # out's data, so loads may be hoisted
            data = context.make_array(out)(context, builder, arguments[1]).data
            Emitter(context, builder, arguments[0], data, tile).loop(number, functions)

        return types.none(frame, out), generate

    def loop(frame: Frame, out: Any) -> None:
        body(frame, out)

    dispatcher = numba.njit(**OPTIONS, no_cpython_wrapper=True)(loop)
    _LOOPS[number] = functions, dispatcher
    return address_of(dispatcher, *LOOP_TYPES)


@contextlib.contextmanager
def naming_the_function(frames: Sequence[Frame]) -> Iterator[None]:
    """Turn an exception from a loop into a ModelError that says whose it was."""
    try:
        yield
    except Exception as error:
        failed = [frame.failure.tolist() for frame in frames if frame.failure[0]]
        if not failed:
            raise
        for frame in frames:
            frame.failure[0] = 0
        number, position, length = failed[0]
        bound = _LOOPS[number][0][position]
        if length >= 0:
            raise ModelError(f"{error} from {bound.shape} to a length of {length}") from None
        raise raised_by(bound.function.name, error) from error
