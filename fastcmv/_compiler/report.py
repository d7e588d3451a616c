"""Say whether a function's loop vectorised and, if not, which of the user's lines stopped it.

LLVM's code shows what is in the way: a call, an allocation or a loop. The function's own statements
are then searched for those that can have put it there.
"""

import collections
import linecache
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from numba import types
from numba.core import ir

from fastcmv._compiler.binding import Bound
from fastcmv._compiler.frame import Slot
from fastcmv._compiler.hoisting import invariants_of, split
from fastcmv._compiler.inspection import (
    builds_arrays,
    calls_libm,
    has_loop,
    lanes_vectorised,
    slow_calls,
)
from fastcmv._compiler.invariants import called
from fastcmv._compiler.loops import LOOP_TYPES, compiled_loop, runs_on_packs
from fastcmv._compiler.passes import Typed, is_users, typed_form
from fastcmv._numba.compat import compute_cfg_from_blocks, function_llvm
from fastcmv._numba.structs import StructType

_MANGLED = re.compile(r"(\d+)(\w+)")

_ARRAY = "builds an array or a list for each particle. Use numbers and tuples"
_LOOP = "has a loop that was not unrolled. Give it a short, fixed length, with no break"
_BRANCH = (
    "branches on the particle, in a function that uses arrays or loops, which is slow wherever "
    "particles take different branches. Write np.where"
)
_CALL = "calls {}, which takes one particle at a time. {}"
_UNEXPLAINED = "LLVM found vectors no faster here, as it may for a table or an integer division"
_INSTEAD = {"gamma": "Write exp(lgamma(x)) for a positive x"}
# These give one number from an array, by a loop or a call that does not bear their name.
_SEARCHES = ("searchsorted", "digitize", "median", "quantile", "percentile", "det", "dot")
_OTHERWISE = "Write it out in arithmetic, or tabulate it and use np.interp"


class Verdict(NamedTuple):
    vectorised: bool
    reason: str


class _Obstacles(NamedTuple):
    """What LLVM's code of a function holds."""

    calls: list[str]
    allocates: bool
    loops: bool


def verdict(bound: Bound, tile: int) -> Verdict:
    if not bound.varies:
        return Verdict(True, "the same for all particles, so it is evaluated once")
    if runs_on_packs(bound):
        return _verdict_on_packs(bound)
    parts = split(bound)
    compiled = parts.body if parts else bound.compiled
    code = function_llvm(compiled)
    loop = compiled_loop((bound,), tile, False).overloads[LOOP_TYPES]
    if lanes_vectorised(loop) and not calls_libm(code):
        return Verdict(True, "in a vector loop")

    # A call may be on a path that disappears once the arrays' lengths are known.
    remaining = [name for name in slow_calls(code) if name in slow_calls(function_llvm(loop))]
    obstacles = _Obstacles([*map(_readable, remaining)], builds_arrays(code), has_loop(code))
    causes = list(_causes(typed_form(compiled), obstacles, set()))
    if any(cause in (_ARRAY, _LOOP) for _, cause in causes):
        causes = [*_branches(bound), *causes]
    start = typed_form(compiled).state.func_ir.loc
    causes = causes or [(start, _call(name)) for name in obstacles.calls[:1]]
    return _slow(causes or [(start, _UNEXPLAINED)])


def _slow(causes: list[tuple[Any, str]]) -> Verdict:
    """From pairs of a place and a cause."""
    places = collections.defaultdict(list)
    for place, cause in causes:
        places[cause].append((place.filename, place.line))
    return Verdict(False, "\n".join(at(cause, each) for cause, each in places.items()))


def _verdict_on_packs(bound: Bound) -> Verdict:
    from fastcmv._compiler.packs.functions import branches_on_packs  # slow to import

    if not branches_on_packs(bound):
        return Verdict(True, "64 particles at a time")
    causes = list(_branches(bound)) or [(typed_form(bound.compiled).state.func_ir.loc, _BRANCH)]
    return _slow(causes)


def at(cause: str, places: Iterable[tuple[str, int]]) -> str:
    """A cause, and under it the file, number and text of each line."""
    texts = {f"  {file}:{line}": linecache.getline(file, line).strip() for file, line in places}
    lines = (f"{place}: {text}" if text else place for place, text in texts.items())
    return "\n".join([f"{cause}.", *lines])


def _call(name: str) -> str:
    return _CALL.format(name, _INSTEAD.get(name, _OTHERWISE))


def _expressions(typed: Typed) -> Iterator[Any]:
    """The assignments of expressions."""
    assignments = (each for each in typed.statements() if isinstance(each, ir.Assign))
    return (each for each in assignments if isinstance(each.value, ir.Expr))


def _causes(typed: Typed, obstacles: _Obstacles, seen: set[int]) -> Iterator[tuple[Any, str]]:
    """The places, in a function and its helpers, that explain the obstacles."""
    seen.add(id(typed))
    names, allocates, loops = obstacles
    for each in _expressions(typed):
        value = each.value
        callee = typed.kinds[value.func.name] if value.op == "call" else None
        if isinstance(callee, types.Dispatcher):
            for helper in filter(is_users, callee.dispatcher.overloads.values()):
                if id(typed_form(helper)) not in seen:
                    yield from _causes(typed_form(helper), obstacles, seen)
        elif allocates and _is_new_array(typed, each):
            yield each.loc, _ARRAY
        elif callee is not None and not _is_draw(callee):
            name = _name_of(typed, value)
            on_arrays = any(isinstance(typed.kinds[v.name], types.Array) for v in value.args)
            if name in names or (on_arrays and name in _SEARCHES and (names or loops)):
                yield each.loc, _call(name)
    if loops:
        for loop in compute_cfg_from_blocks(typed.blocks).loops().values():
            yield typed.blocks[loop.header].terminator.loc, _LOOP


def _is_new_array(typed: Typed, assignment: Any) -> bool:
    kind = typed.kinds[assignment.target.name]
    makes = assignment.value.op in ("call", "binop", "unary", "build_list")
    return makes and isinstance(kind, types.Array | types.List)


def _is_draw(callee: Any) -> bool:
    return isinstance(callee, types.BoundFunction) and isinstance(callee.this, StructType)


def _name_of(typed: Typed, call: Any) -> str:
    """Of a function or a method, as the user wrote it."""
    sources = (each.value for each in _expressions(typed) if each.target.name == call.func.name)
    attribute = next((each.attr for each in sources if each.op == "getattr"), "")
    return attribute or getattr(called(typed, call), "__name__", "")


def _branches(bound: Bound) -> Iterator[tuple[Any, str]]:
    """Those that keep a function of a vector off packs."""
    if not any(
        isinstance(each, Slot) and each.varies and each.shape for _, each in bound.arguments
    ):
        return
    typed = typed_form(bound.compiled)
    invariants = invariants_of(bound)
    ends_a_for = {
        each.target.name for each in _expressions(typed) if each.value.op == "pair_second"
    }
    for each in typed.statements():
        if isinstance(each, ir.Branch) and not (
            each.cond in invariants or each.cond.name in ends_a_for
        ):
            yield each.loc, _BRANCH


def _readable(symbol: str) -> str:
    """The function's own name, out of Numba's or LLVM's symbol."""
    if not symbol.startswith("_ZN"):
        return re.sub(r"^(llvm\.|numba_)|\.f\d\d$", "", symbol)
    parts = []
    rest = symbol.removeprefix("_ZN")  # then come names, each after its length
    while match := _MANGLED.match(rest):
        length = int(match[1])
        parts.append(match[2][:length])
        rest = match[2][length:]
    return re.sub(r"_[0-9a-f]{12}(_bare)?$", "", parts[-1])
