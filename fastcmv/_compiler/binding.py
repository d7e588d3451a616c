"""Tie a user's function to its arguments, and learn the shape of its result."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types

from fastcmv._compiler.frame import Argument, Bundle, Generator, Shape, Slot
from fastcmv._compiler.function import UserFunction
from fastcmv._compiler.names import by_name
from fastcmv._compiler.signatures import Arguments, compile_for
from fastcmv._compiler.vectorize import vectorized
from fastcmv._errors import ModelError
from fastcmv._kernels.draws import Draws

Example = Callable[[Slot], Any]
_UNTOUCHED = 5e-324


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
    def varies(self) -> bool:
        """Whether the result may differ between particles."""
        return any(argument.varies for _, argument in self.arguments)

    @property
    def compiled(self) -> Any:
        return vectorized(self.function)[0].overloads[self.kinds]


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
        if not (name in function.defaults and available[name] == Bundle((), ()))
    )
    if function.names("out"):
        return _bind_out(function, arguments, example, out_shapes)
    bound = Bound(function, arguments, compile_for(function, arguments, 0), ())
    shape = _static_shape(function.name, bound.compiled.signature.return_type)
    if shape is None:
        shape = _shape_of(function.name, _try(bound, example))
    return bound._replace(shape=shape)


def _bind_out(
    function: UserFunction, arguments: Arguments, example: Example, shapes: Sequence[Shape]
) -> Bound:
    failures, compiled = [], {}
    for ndim in dict.fromkeys(max(len(shape), 1) for shape in shapes):
        try:
            compiled[ndim] = compile_for(function, arguments, ndim)
        except ModelError as error:
            failures.append(error)
            continue
        for shape in (shape for shape in shapes if max(len(shape), 1) == ndim):
            bound = Bound(function, arguments, compiled[ndim], shape)
            try:
                if len(shapes) > 1:
                    _try(bound, example, np.zeros(shape or 1))
                return bound
            except ModelError as error:
                failures.append(error)
    raise next((each for each in failures if each.__cause__), failures[0])


def fills_any_length(bound: Bound, example: Example) -> bool:
    """Whether a function would also write to a longer ``out``, so that it implies no length."""
    longer = np.full(bound.size + 1, _UNTOUCHED)
    try:
        _try(bound, example, longer)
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
    if isinstance(argument, Generator):
        return Draws()
    if isinstance(argument, Bundle):
        parts = zip(argument.names, argument.slots, kind, strict=True)
        return by_name({name: _python_value(slot, each, example) for name, slot, each in parts})
    value = np.array(np.broadcast_to(example(argument), argument.shape), float, order="C", ndmin=1)
    value.flags.writeable = False
    if isinstance(kind, types.BaseTuple):
        return kind.instance_class(value.tolist())
    return value if isinstance(kind, types.Array) else value.item()


def evaluate_at(bound: Bound, example: Example) -> Any:
    """What the function gives for one particle."""
    out = np.zeros(bound.shape or 1) if bound.function.names("out") else None
    result = _try(bound, example, out)
    return result if out is None else out


def _try(bound: Bound, example: Example, out: Any = None) -> Any:
    given = dict(bound.arguments)
    others = vectorized(bound.function)[1] | ({} if out is None else {"out": out})
    values = [
        _python_value(given[name], kind, example) if name in given else others[name]
        for name, kind in zip(bound.function.arguments, bound.kinds, strict=True)
    ]
    try:
        return bound.compiled.entry_point(*values)
    except Exception as error:
        raise raised_by(bound.function.name, error) from error


def raised_by(name: str, error: BaseException) -> ModelError:
    return ModelError(f"{name} raised {type(error).__name__}: {error}")
