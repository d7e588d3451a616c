"""Compile a user's function for the arguments of one run, and learn the shape of its result."""

import functools
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types

from fastcmv._compiler.frame import Argument, Bundle, Generator, Shape, Slot
from fastcmv._compiler.function import UserFunction
from fastcmv._compiler.names import by_name, names_class, vector_class
from fastcmv._compiler.reading import names_read
from fastcmv._compiler.rng.calls import example_draws
from fastcmv._compiler.vectorize import vectorized
from fastcmv._errors import ModelError
from fastcmv._numba.compat import global_compiler_lock

Arguments = tuple[tuple[str, Argument], ...]
Example = Callable[[Slot], Any]  # gives a plausible value for an argument

_UNTOUCHED = 5e-324  # no function is likely to write this
_LONGEST_TUPLE = 32  # a longer vector is always an array, since long tuples are slow to compile

# The forms in which (y, every other vector) is passed, tried in this order. A sample is fastest as
# a tuple, whose length the densities can see, and `*x` needs a tuple. "other" passes a number as a
# vector of one, and the reverse: one channel may be read as y or y[0], however the data came.
_FORMS = [("tuple", "array"), ("array", "array"), ("tuple", "tuple"), ("other", "array")]

# What to do, by Numba's words for the failure.
_HINTS = {
    "Cannot determine Numba type": "Compiled code reads no Python objects: put values in params",
    "getitem(float64": "A number has no components; a state has them if initial is a sequence",
    "object has no attribute 'args'": "Arguments and globals are read-only: write a = a + b",
    "tuple(readonly array": "Write out the components: * takes only a whole vector of up to 32",
    "AssertionError": "If it builds nested lists, write tuples in their place",
}


class Bound(NamedTuple):
    """A compiled function, the source of each argument, and the shape of its result."""

    function: UserFunction
    arguments: Arguments  # those left out take their defaults
    kinds: tuple[Any, ...]  # the Numba type of every argument
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def out_shape(self) -> Shape:
        """That of the array passed as ``out``. A function that never reads it gets one number."""
        return self.shape if self.shape and self.function.fills_out else (1,)

    @property
    def varies(self) -> bool:
        """Whether the result may differ between particles."""
        return any(argument.varies for _, argument in self.arguments)

    @property
    def compiled(self) -> Any:
        return vectorized(self.function).dispatcher.overloads[self.kinds]

    @property
    def returns(self) -> bool:
        """Whether the result is what the function returns, and not what it leaves in ``out``."""
        return self.compiled.signature.return_type != types.none


def bind(
    function: UserFunction,
    available: Mapping[str, Argument],
    example: Example,
    out_shapes: Sequence[Shape] = (),
) -> Bound:
    """Compile ``function`` for the arguments ``available``.

    Where types do not tell the result's shape, it is called once on ``example`` values. If it fills
    ``out``, it gets the first of ``out_shapes`` that it can fill.
    """
    arguments = tuple(
        (name, available[name])
        for name in function.arguments
        if name in available and name in function.allowed
        # In a model without parameters, say, `p=2.0` is an argument of the user's own.
        if not (name in function.defaults and available[name] == Bundle((), ()))
    )
    if function.fills_out:
        return _bind_out(function, arguments, example, out_shapes)
    bound = Bound(function, arguments, _compile(function, arguments, 1), ())
    if function.names("out") and not bound.returns:
        raise ModelError(f"{function.name} returns nothing and never fills out, as out[0] = x does")
    return bound._replace(shape=_returned_shape(bound, example))


def _returned_shape(bound: Bound, example: Example) -> Shape:
    name = bound.function.name
    shape = _static_shape(name, bound.compiled.signature.return_type)
    return _shape_of(name, evaluate_at(bound, example)) if shape is None else shape


def _require_one_result(bound: Bound, example: Example) -> None:
    """For a function that uses ``out``: it only fills it, or returns something of its shape."""
    function = bound.function
    kind = bound.compiled.signature.return_type
    if not bound.returns:
        if function.replaces_out:
            raise ModelError(f"{function.name} assigns to the name out: write out[:] = to fill it")
    elif not (isinstance(kind, types.Array) or "out" in function.defaults):
        raise ModelError(f"{function.name} both fills out and returns {kind}: do one or the other")
    elif (shape := _returned_shape(bound, example)) not in (bound.shape, bound.shape or (1,)):
        raise ModelError(f"{function.name} must give shape {bound.shape}, but gives shape {shape}")


def _bind_out(
    function: UserFunction, arguments: Arguments, example: Example, shapes: Sequence[Shape]
) -> Bound:
    """Bind with the first of ``shapes`` that the function can fill."""
    failures = []
    for ndim in dict.fromkeys(max(len(shape), 1) for shape in shapes):
        try:
            kinds = _compile(function, arguments, ndim)
        except ModelError as error:
            failures.append(error)
            continue
        for shape in (shape for shape in shapes if max(len(shape), 1) == ndim):
            bound = Bound(function, arguments, kinds, shape)
            try:
                if len(shapes) > 1:
                    _call(bound, example, np.zeros(shape or 1))
                _require_one_result(bound, example)
                return bound
            except ModelError as error:
                failures.append(error)
    # An exception that the function raised says more than a failure to compile.
    raise next((each for each in failures if each.__cause__), failures[0])


def fills_any_length(bound: Bound, example: Example) -> bool:
    """Whether a function would also write to a longer ``out``, so that it implies no length."""
    if not bound.function.fills_out:
        return False
    longer = np.full(bound.size + 1, _UNTOUCHED)
    try:
        _call(bound, example, longer)
    except ModelError:
        return False
    return bool(longer[-1] != _UNTOUCHED)


def _static_shape(name: str, kind: Any) -> Shape | None:
    """The shape that a type implies, or None if it holds arrays or lists."""
    if isinstance(kind, types.Optional):
        raise ModelError(f"{name} returns nothing on one of its branches")
    if isinstance(kind, types.Float | types.Integer | types.Boolean):
        return ()
    if isinstance(kind, types.Array | types.List):
        _static_shape(name, kind.dtype)
        return None
    if not isinstance(kind, types.BaseTuple):
        raise ModelError(f"{name} must return real numbers, but returns {kind}")
    rows = [_static_shape(name, item) for item in kind]
    return None if None in rows else _stacked(name, rows)


def _shape_of(name: str, value: Any) -> Shape:
    if isinstance(value, tuple | list):
        return _stacked(name, [_shape_of(name, item) for item in value])
    return np.shape(value)


def _stacked(name: str, rows: list[Any]) -> Shape:
    if len(set(rows)) != 1:
        raise ModelError(f"{name} must return rows of one shape, but returns shapes {rows}")
    return (len(rows), *rows[0])


def _python_value(argument: Argument, kind: Any, example: Example) -> Any:
    """An example of an argument, as the Python object that Numba takes for ``kind``."""
    if isinstance(argument, Generator):
        return example_draws()
    if isinstance(argument, Bundle):
        parts = zip(kind.fields, argument.slots_of(kind.fields), kind, strict=True)
        return by_name({name: _python_value(slot, each, example) for name, slot, each in parts})
    value = np.array(np.broadcast_to(example(argument), argument.shape), float, order="C", ndmin=1)
    value.flags.writeable = False
    if isinstance(kind, types.BaseTuple):
        return kind.instance_class(value.tolist())
    return value if isinstance(kind, types.Array) else value.item()


def evaluate_at(bound: Bound, example: Example) -> Any:
    """What the function gives for one particle."""
    out = np.zeros(bound.out_shape) if bound.function.names("out") else None
    result = _call(bound, example, out)
    return result if bound.returns else out


def _call(bound: Bound, example: Example, out: Any = None) -> Any:
    """Call the compiled function from Python, on example values.

    They are no particle's, so they may lie outside the function's domain. It then gives NaN.
    """
    given = dict(bound.arguments)
    others = vectorized(bound.function).defaults | ({} if out is None else {"out": out})
    values = [
        _python_value(given[name], kind, example) if name in given else others[name]
        for name, kind in zip(bound.function.arguments, bound.kinds, strict=True)
    ]
    blank = None if out is None else out.copy()
    try:
        try:
            return bound.compiled.entry_point(*values)
        except (ValueError, ArithmeticError, UnboundLocalError):
            if out is not None:
                out[...] = blank
            return _lenient(bound.function, bound.kinds)(*values)
    except Exception as error:
        raise raised_by(bound.function.name, error) from error


@global_compiler_lock
def _lenient(function: UserFunction, kinds: tuple[Any, ...]) -> Any:
    with warnings.catch_warnings(action="ignore", category=numba.NumbaWarning):
        return vectorized(function, lenient=True).dispatcher.compile(kinds)


def raised_by(name: str, error: BaseException) -> ModelError:
    return ModelError(f"{name} raised {type(error).__name__}: {error}")


def tuple_type(fields: tuple[str, ...], kinds: Sequence[Any]) -> Any:
    return types.BaseTuple.from_types(kinds, names_class(fields))


def type_of(argument: Argument, form: str) -> Any:
    """The kind of an argument, with vectors in one of the `_FORMS`."""
    if isinstance(argument, Generator):
        from fastcmv._compiler.rng.methods import KIND  # slow to import

        return KIND
    if isinstance(argument, Bundle):
        return tuple_type(argument.names, [type_of(slot, "array") for slot in argument.slots])
    if form == "other" and argument.size == 1:
        return type_of(Slot("", () if argument.shape else (1,)), "array")
    if not argument.shape:
        return types.float64
    if form == "tuple" and len(argument.shape) == 1 and argument.size <= _LONGEST_TUPLE:
        return types.NamedUniTuple(types.float64, argument.size, vector_class(argument.size))
    return types.Array(types.float64, len(argument.shape), "C", readonly=True)


def part_read(function: UserFunction, name: str, argument: Argument) -> Argument:
    """A bundle without the names that the function ignores, since each takes time to compile."""
    if not isinstance(argument, Bundle):
        return argument
    names = names_read(function, name, argument.names)
    return Bundle(names, argument.slots_of(names))


def _candidates(function: UserFunction, arguments: Arguments, out_ndim: int) -> Iterator[Any]:
    """The kinds of all the arguments, in each form in turn."""
    given = dict(arguments)
    defaults = vectorized(function).defaults

    def kind(name: str, form: str) -> Any:
        if name in given:
            return type_of(part_read(function, name, given[name]), form)
        if name == "out" and function.names("out"):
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
def _compile(function: UserFunction, arguments: Arguments, out_ndim: int) -> tuple[Any, ...]:
    """Compile, and give the type of every argument. ``out``, if any, has ``out_ndim`` axes."""
    reasons = []
    for kinds in dict.fromkeys(_candidates(function, arguments, out_ndim)):
        try:
            with warnings.catch_warnings(action="ignore", category=numba.NumbaWarning):
                vectorized(function).dispatcher.compile(kinds)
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
