"""Say whether a function's loop vectorised and, if not, what stopped it."""

import re
from typing import NamedTuple

from fastcmv._compiler.binding import Bound
from fastcmv._compiler.emitter import Emitter
from fastcmv._compiler.inspection import builds_arrays, calls, has_loop, lanes_vectorised
from fastcmv._compiler.loops import LOOP_TYPES, compiled_loop, emitter_for
from fastcmv._numba.compat import function_llvm

_MANGLED = re.compile(r"(\d+)(\w+)")
# Instructions, and the calls that Numba makes only to count references or to raise.
_HARMLESS = re.compile(r"llvm\.|sqrt$|NRT_|_ZN5numba7cpython|numba_(?:unpickle|do_raise)")
# These look like instructions, but become calls of libm.
_LIBM = re.compile(r"llvm\.(sin|cos|tan|exp2?|log(?:2|10)?|pow)\.")


class Verdict(NamedTuple):
    vectorised: bool
    reason: str


def verdict(bound: Bound, tile: int) -> Verdict:
    if not bound.varies:
        return Verdict(True, "the same for all particles, so it is evaluated once")
    if emitter_for(bound).width > 1:
        return Verdict(True, "64 particles at a time")
    loop = compiled_loop((bound,), tile, False).overloads[LOOP_TYPES]
    code = function_llvm(loop)
    names = [name for name in calls(code) if _LIBM.match(name) or not _HARMLESS.match(name)]
    causes = [f"calls {_readable(name)}" for name in names]
    if builds_arrays(code):
        causes.append("builds an array or a list for each particle")
    if not causes and lanes_vectorised(loop):
        return Verdict(True, "in a vector loop")
    if has_loop(function_llvm(bound.compiled)):
        causes.append("has a loop that was not unrolled")
    unexplained = "LLVM found vectors no faster here, as it may for a table or an integer division"
    return Verdict(False, "; ".join(dict.fromkeys(causes)) or unexplained)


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
