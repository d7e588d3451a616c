"""Find argument types for which a user's function compiles, or say briefly why there are none."""

import functools
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numba
from numba import types
from numba.core.compiler_lock import global_compiler_lock

from fastcmv._compiler.frame import Argument, Bundle, Generator, Slot
from fastcmv._compiler.function import UserFunction
from fastcmv._compiler.names import names_class, vector_class
from fastcmv._compiler.vectorize import vectorized
from fastcmv._errors import ModelError
from fastcmv._kernels.draws import Draws

Arguments = tuple[tuple[str, Argument], ...]

_LONGEST_TUPLE = 32
# The forms of y and of other vectors, fastest first. A sample is best a tuple, whose length the
# densities see. `*x` needs a tuple. One channel may be read as y or y[0], however the data came.
_FORMS = [("tuple", "array"), ("array", "array"), ("tuple", "tuple"), ("other", "array")]

# What to do, by Numba's words for the failure.
_HINTS = {
    "Cannot determine Numba type": "Compiled code reads no Python objects: put values in params",
    "getitem(float64": "A number has no components; a state has them if initial is a sequence",
    "object has no attribute 'args'": "Arguments and globals are read-only: write a = a + b",
    "tuple(readonly array": "Write out the components: * takes only a whole vector of up to 32",
    "AssertionError": "If it builds nested lists, write tuples in their place",
}


def tuple_type(fields: tuple[str, ...], kinds: Sequence[Any]) -> Any:
    return types.BaseTuple.from_types(kinds, names_class(fields))


def type_of(argument: Argument, form: str) -> Any:
    if isinstance(argument, Generator):
        return Draws._numba_type_
    if isinstance(argument, Bundle):
        return tuple_type(argument.names, [type_of(slot, "array") for slot in argument.slots])
    if form == "other" and argument.size == 1:
        return type_of(Slot("", () if argument.shape else (1,)), "array")
    if not argument.shape:
        return types.float64
    if form == "tuple" and len(argument.shape) == 1 and argument.size <= _LONGEST_TUPLE:
        return types.NamedUniTuple(types.float64, argument.size, vector_class(argument.size))
    return types.Array(types.float64, len(argument.shape), "C", readonly=True)


def _candidates(function: UserFunction, arguments: Arguments, out_ndim: int) -> Iterator[Any]:
    given, defaults = dict(arguments), vectorized(function)[1]

    def kind(name: str, form: str) -> Any:
        if name in given:
            return type_of(given[name], form)
        if name == "out" and out_ndim:
            return types.Array(types.float64, out_ndim, "C")
        if name not in defaults:
            raise ModelError(f"{function.name} names {name}, which it cannot have here")
        try:
            return numba.typeof(defaults[name])
        except ValueError:
            raise ModelError(f"{function.name} cannot compile its default for {name}") from None

    for y_form, form in _FORMS:
        yield tuple(kind(name, y_form if name == "y" else form) for name in function.arguments)


@functools.cache
@global_compiler_lock  # threads must share one dispatcher, and the warning filters are global
def compile_for(function: UserFunction, arguments: Arguments, out_ndim: int) -> tuple[Any, ...]:
    """Compile, and give the type of every argument. ``out_ndim`` is 0 if there is no ``out``."""
    reasons = []
    for kinds in dict.fromkeys(_candidates(function, arguments, out_ndim)):
        try:
            with warnings.catch_warnings(action="ignore", category=numba.NumbaWarning):
                vectorized(function)[0].compile(kinds)
            return kinds
        except Exception as error:  # Numba raises many kinds, by the pass that fails
            reasons.append(_in_brief(error))
    bundles = [(name, each) for name, each in arguments if isinstance(each, Bundle)]
    known = [f"{name} has: {', '.join(each.names) or 'nothing'}" for name, each in bundles]
    hints = known if "Names(" in reasons[0] else []
    hints += [hint for words, hint in _HINTS.items() if words in reasons[0]]
    raise ModelError("\n".join([f"{function.name} does not compile: {reasons[0]}", *hints]))


def _in_brief(error: Exception) -> str:
    """The cause and the line of source, out of Numba's pages."""
    text = re.sub(r"\x1b\[[\d;]*m", "", str(error))
    text = re.sub(r"No implementation of function .* found for signature", "cannot call", text)
    lines = [line.lstrip(" >").rstrip() for line in text.splitlines()]
    cause = [line for line in lines if line and not line.startswith("Failed in nopython")][:2]
    if cause and not cause[0].endswith(":"):
        del cause[1:]
    places = re.findall(r'File "(.*)", line (\d+):\n(?:.*\n)*?\s*(.*)\n\s*\^', text)
    place = [f"at {file}:{line}: {code}" for file, line, code in places if "/numba/" not in file]
    return "\n".join([" ".join(cause)[:300] or type(error).__name__, *place[:1]])
