"""Tile loops: the only code that is compiled for a model.

``loop(frame, out)`` evaluates a group of functions for every live particle of the frame's
tile. The functions of a group share one loop, so they share work such as ``sin(x)``.
"""

import collections
import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numba
from numba import types
from numba.extending import intrinsic

from fastcmv._compiler.binding import Bound, raised_by
from fastcmv._compiler.emitter import REFUSAL_AT, Emitter
from fastcmv._compiler.frame import Frame, Generator, Scope, Slot, TileLoop
from fastcmv._compiler.hoisting import HoistingEmitter, split
from fastcmv._compiler.inspection import builds_arrays, is_straight
from fastcmv._compiler.rng.calls import DrawError
from fastcmv._errors import ModelError
from fastcmv._numba.compat import function_llvm, global_compiler_lock
from fastcmv._numba.jit import OPTIONS

LOOP_TYPES = (Frame._numba_type_, types.Array(types.float64, 2, "C"))
FAILURE_WORDS = REFUSAL_AT + 2  # the length of Frame.failure

_LOOPS: dict[int, Sequence[Bound]] = {}  # each loop's functions, by its number
_PADDED: set[Bound] = set()  # the functions that have been given a padded loop
_numbers = itertools.count(1)


def emitter_for(bound: Bound, padded: bool = True) -> type[Emitter]:
    """The first that leaves nothing to stop vectors: the plain loop, hoisting, or packs."""
    if not bound.varies or is_straight(function_llvm(bound.compiled)):
        return Emitter
    parts = split(bound)
    one_at_a_time = HoistingEmitter if parts else Emitter
    slots = [each for _, each in bound.arguments if isinstance(each, Slot)]
    draws = any(isinstance(each, Generator) for _, each in bound.arguments)
    code = function_llvm(parts.body if parts else bound.compiled)
    has_vectors = draws or builds_arrays(code) or any(slot.varies and slot.shape for slot in slots)
    if not (padded and has_vectors) or is_straight(code):
        return one_at_a_time
    from fastcmv._compiler.packs.functions import PackEmitter, on_packs  # slow to import

    return PackEmitter if on_packs(bound) else one_at_a_time


@functools.cache
@global_compiler_lock  # or threads that start together would each compile the loop
def tile_loop(functions: tuple[Bound, ...], tile: int, padded: bool = False) -> TileLoop | None:
    """A loop over rows of ``tile`` columns, for a Struct's field; None if there are no functions.

    With ``tile`` 1 it evaluates once, whatever the frame's lanes. If the frame's rows are whole
    tiles, it is ``padded``: the loop may then use packs, which reach past the live lanes.
    """
    return compiled_loop(functions, tile, padded) if functions else None


@functools.cache
def compiled_loop(functions: tuple[Bound, ...], tile: int, padded: bool) -> Any:
    """The dispatcher of a `tile_loop`. It has one loop for each emitter that its functions need."""
    number = next(_numbers)
    groups = collections.defaultdict(list)
    row = 0
    for position, bound in enumerate(functions):
        groups[emitter_for(bound, padded)].append((position, row, bound))
        row += bound.size

    @intrinsic
    def body(_: Any, frame: Any, out: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            data = context.make_array(out)(context, builder, arguments[1]).data
            # Loads may leave the loop only if LLVM knows that no store to `out` can change them.
            (parameter,) = (each for each in builder.function.args if each.type == data.type)
            parameter.add_attribute("noalias")
            for emitter, group in groups.items():
                emitter(context, builder, arguments[0], data, tile).loop(number, group)

        return types.none(frame, out), generate

    def loop(frame: Frame, out: Any) -> None:
        body(frame, out)

    dispatcher = numba.njit(**OPTIONS, no_cpython_wrapper=True)(loop)
    dispatcher.compile(LOOP_TYPES)
    _LOOPS[number] = functions
    _PADDED.update(functions if padded else ())
    return dispatcher


def runs_on_packs(bound: Bound) -> bool:
    """Of a function whose loops have been compiled."""
    return emitter_for(bound, bound in _PADDED).width > 1


def _when(name: str, scope: Scope) -> str:
    if name == "sample" or scope.start == scope.now:
        return f"at t = {scope.now:.9g}"
    return f"in the step from t = {scope.start:.9g} to {scope.now:.9g}"


@contextlib.contextmanager
def naming_the_function(frames: Sequence[Frame]) -> Iterator[None]:
    """Turn an exception from a loop into a ModelError that says whose it was."""
    try:
        yield
    except Exception as error:
        failed = [(frame.failure.copy(), frame) for frame in frames if frame.failure[0]]
        if not failed:
            raise
        for frame in frames:
            frame.failure[0] = 0
        failure, frame = failed[0]
        number, position, length = failure[:REFUSAL_AT].tolist()
        bound = _LOOPS[number][position]
        if isinstance(error, DrawError):
            name = bound.function.name
            cause = DrawError.explain(failure[REFUSAL_AT:])
            raise ModelError(f"{name} failed {_when(name, frame.scope)}: {cause}") from error
        if length >= 0:
            raise ModelError(f"{error} from {bound.shape} to a length of {length}") from None
        raise raised_by(bound.function.name, error) from error
