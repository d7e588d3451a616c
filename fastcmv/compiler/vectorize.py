"""Compile a user's function so that it inlines into a vector loop.

One call of libm would stop the loop from vectorising, so ``np.sin``, ``math.exp``, ``**`` and the
like are swapped for the package's own branch-free versions.
"""

import functools
import math
import operator
from collections.abc import Hashable
from types import FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import ir
from numba.core.ir_utils import find_const, get_definition, guard
from numba.core.typed_passes import NopythonTypeInference
from numba.core.untyped_passes import ReconstructSSA
from numba.extending import intrinsic, overload

from fastcmv.compiler.forwarding import forward
from fastcmv.compiler.function import UserFunction, read_signature
from fastcmv.compiler.names import is_vector
from fastcmv.compiler.passes import assign_before, call_before, call_in_place_of, compiler_with
from fastcmv.compiler.rebuild import Rebuilder, module_with
from fastcmv.compiler.special import for_special, is_special
from fastcmv.kernels import maths
from fastcmv.kernels.jit import INLINE, OPTIONS, inlined
from fastcmv.kernels.maths.gamma import lgamma

_REAL = (types.Float, types.Integer, types.Boolean)
_POWERS = (operator.pow, operator.ipow)
_KEEPS_INTEGERS = (maths.pow, maths.remainder, maths.fmod)


@inlined
def _log_to_base(x: float, base: float) -> float:
    return maths.log(x) / maths.log(base)


def _stand_in(original: Any, scalar: Any) -> Any:
    """Calls ``scalar`` on real numbers, and ``original`` on arrays and complex numbers."""
    arity = scalar.py_func.__code__.co_argcount
    on_integers = scalar not in _KEEPS_INTEGERS or original in (math.pow, math.fmod)

    def stand_in(typing: Any, *kinds: Any) -> Any:
        if original is math.log and len(kinds) == 2:
            return forward(typing, _log_to_base, kinds, [types.float64] * 2)
        real = len(kinds) == arity and all(isinstance(kind, _REAL) for kind in kinds)
        real = real and (on_integers or any(isinstance(kind, types.Float) for kind in kinds))
        if real:
            return forward(typing, scalar, kinds, [types.float64] * arity)
        return forward(typing, original, kinds)

    stand_in.__name__ = original.__name__
    return intrinsic(stand_in)


def _where(condition: Any, x: Any, y: Any) -> Any:
    """On numbers, Numba's own allocates an array."""
    return np.where(condition, x, y)


@overload(_where, jit_options=INLINE, strict=False)
def _choose_where(condition: Any, x: Any, y: Any) -> Any:
    if all(isinstance(kind, _REAL) for kind in (condition, x, y)):
        return lambda condition, x, y: maths.where(bool(condition), x, y)
    return _where


def _clip(a: Any, a_min: Any, a_max: Any) -> Any:
    """Numba's own takes no numbers."""
    return np.clip(a, a_min, a_max)


@overload(_clip, jit_options=INLINE, strict=False)
def _choose_clip(a: Any, a_min: Any, a_max: Any) -> Any:
    if not isinstance(a, _REAL):
        return _clip
    if a_min == types.none:
        return lambda a, a_min, a_max: np.minimum(a, a_max)
    if a_max == types.none:
        return lambda a, a_min, a_max: np.maximum(a, a_min)
    return lambda a, a_min, a_max: np.minimum(np.maximum(a, a_min), a_max)


def _clip_by_name(
    a: Any, a_min: Any = None, a_max: Any = None, min: Any = None, max: Any = None
) -> Any:
    """Either bound may be left out, and each has two names."""


@overload(_clip_by_name, jit_options=INLINE, strict=False)
def _choose_names(
    a: Any, a_min: Any = None, a_max: Any = None, min: Any = None, max: Any = None
) -> Any:
    absent = [each in (None, types.none, types.Omitted(None)) for each in (a_min, a_max, min, max)]
    if all(absent[2:]):
        return lambda a, a_min=None, a_max=None, min=None, max=None: _clip(a, a_min, a_max)
    if all(absent[:2]):
        return lambda a, a_min=None, a_max=None, min=None, max=None: _clip(a, min, max)
    return None


def _last_argument(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    context.nrt.incref(builder, signature.args[-1], arguments[-1])
    return arguments[-1]


@intrinsic
def _tuple(_: Any, items: Any) -> Any:
    """Numba's own leaves a vector a vector, which ``(a, *x)`` could then not join."""
    if not isinstance(items, types.BaseTuple):
        return None
    return types.BaseTuple.from_types(list(items))(items), _last_argument


@intrinsic
def _unshared(_: Any, target: Any, other: Any) -> Any:
    """``other``, or a copy if it might overlap ``target``, as in ``a += a[::-1]``."""
    if not all(isinstance(kind, types.Array) and kind.mutable for kind in (target, other)):
        return other(target, other), _last_argument
    copy = other.copy(layout="C")

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.get_function("array.copy", copy(other))(builder, arguments[1:])

    return copy(target, other), generate


@intrinsic
def _abs(typing: Any, *kinds: Any) -> Any:
    """Numba's own takes no arrays."""
    return forward(typing, np.abs if isinstance(kinds[0], types.Array) else abs, kinds)


@inlined
def _whole_power(base: int, exponent: int) -> int:
    if exponent < 0 and abs(base) != 1:
        raise ValueError("an integer to a negative power: write the base as a float")
    return int(base**exponent)


@inlined
def _real_power(base: Any, exponent: Any) -> Any:
    return (base * 1.0) ** exponent


@inlined
def _reciprocal_power(base: Any, exponent: int) -> Any:
    """Numba's own raises at zero, which the unused end of a pack may hold."""
    return 1.0 / (base * 1.0) ** -exponent


def _power_with(own: Any, otherwise: Any, suited: Any = types.Integer) -> Any:
    """Numba's own gives 0 for an integer to a negative power."""

    def power(typing: Any, *kinds: Any) -> Any:
        suits = all(isinstance(kind, suited) for kind in kinds)
        return forward(typing, own if suits else otherwise, kinds)

    return intrinsic(power)


_SWAPS: dict[Any, Any] = {
    original: _stand_in(original, scalar)
    for original, scalar in (maths.UNARY | maths.BINARY | {math.lgamma: lgamma}).items()
} | {np.where: _where, np.clip: _clip_by_name}
_OPERATORS = {
    **{each: _power_with(_whole_power, _stand_in(each, maths.pow)) for each in _POWERS},
    **{each: _stand_in(each, maths.remainder) for each in (operator.mod, operator.imod)},
}
_NEGATIVE_POWERS = {each: _power_with(_real_power, _OPERATORS[each]) for each in _POWERS}
_RECIPROCALS = {each: _power_with(_reciprocal_power, each, _REAL) for each in _POWERS}


def swapped(value: Any) -> Any:
    if not (callable(value) and isinstance(value, Hashable)):
        return value
    return _SWAPS.get(value) or for_special(value)


@functools.cache
def _with_vector_maths(module: Any) -> Any:
    swaps = {name: new for name, old in vars(module).items() if (new := swapped(old)) is not old}
    return module_with(module, {**swaps, "random": None})  # also by any other name for numpy


def scalar_operator(function_ir: Any, operation: Any, right: Any) -> Any:
    """The stand-in for a binary operator, or None if Numba's own vectorises.

    LLVM turns a constant whole power into products, and a half into a square root.
    """
    exponent = guard(find_const, function_ir, right) if operation in _POWERS else None
    source: Any = guard(get_definition, function_ir, right)
    if operation in _POWERS and getattr(source, "op", "") == "unary" and source.fn is operator.neg:
        return _NEGATIVE_POWERS[operation]
    if isinstance(exponent, int) and exponent < 0:
        return _RECIPROCALS[operation]
    cheap = isinstance(exponent, int) or (isinstance(exponent, float) and exponent in (0.5, 2))
    return None if cheap else _OPERATORS.get(operation)


def _may_be_a_view(function_ir: Any, variable: Any) -> bool:
    source = guard(get_definition, function_ir, variable)
    return not (isinstance(source, ir.Const) or getattr(source, "op", "") in ("binop", "unary"))


def _swap_operator(state: Any, block: Any, assignment: Any) -> None:
    old = assignment.value
    if old.op == "inplace_binop" and _may_be_a_view(state.func_ir, old.rhs):
        apart = call_before(block, assignment, _unshared, [old.lhs, old.rhs])
        old.rhs = assign_before(block, assignment, apart)
    if old.op.endswith("binop") and (new := scalar_operator(state.func_ir, old.fn, old.rhs)):
        call_in_place_of(block, assignment, new, [old.lhs, old.rhs])
    elif old.op == "call" and len(old.args) == 1:
        callee = guard(get_definition, state.func_ir, old.func)
        if isinstance(callee, ir.Global) and callee.value is tuple:
            call_in_place_of(block, assignment, _tuple, list(old.args))


def _refuse_tuple_arithmetic(state: Any, block: Any, assignment: Any) -> None:
    """Tuples concatenate and compare as wholes, so a vector used that way must be an array."""
    value, result = assignment.value, state.typemap[assignment.target.name]
    slices = value.op.endswith("getitem") and isinstance(result, types.BaseTuple)
    operands = (state.typemap[each.name] for each in value.list_vars())
    if (slices or value.op.endswith("binop")) and any(map(is_vector, operands)):
        raise TypeError("a vector that is unpacked with * cannot be used as an array")


def _follow_numpy(state: Any, block: Any, assignment: Any) -> None:
    """In NumPy a sum of boolean arrays is their "or". Inside a longer expression Numba counts."""
    _refuse_tuple_arithmetic(state, block, assignment)
    value, result = assignment.value, state.typemap[assignment.target.name]
    of_flags = isinstance(result, types.Array) and result.dtype == types.boolean
    if of_flags and value.op == "binop" and value.fn is operator.add:
        value.fn = operator.or_


_VectorCompiler = compiler_with(
    {ReconstructSSA: _swap_operator, NopythonTypeInference: _follow_numpy}
)


def _jit(function: FunctionType) -> Any:
    function.__globals__.setdefault("abs", _abs)
    options = OPTIONS | INLINE | {"boundscheck": True, "pipeline_class": _VectorCompiler}
    return numba.njit(**options)(function)


def _on_value(value: Any) -> Any:
    if value is np or value is math or is_special(value):
        return _with_vector_maths(value)
    if isinstance(value, ModuleType) and value.__name__ == "scipy" and "special" in vars(value):
        return module_with(value, {"special": _with_vector_maths(value.special)})
    return swapped(value)


def by_position(function: UserFunction, on_value: Any, jit: Any) -> tuple[Any, dict[str, Any]]:
    """A dispatcher that takes every argument by position, and the compiled form of its defaults."""
    top = Rebuilder(on_value, jit).function(function.python).py_func
    count = top.__code__.co_argcount + top.__code__.co_kwonlyargcount
    code = top.__code__.replace(co_argcount=count, co_posonlyargcount=0, co_kwonlyargcount=0)
    defaults = read_signature(function.name, top, function.allowed)[1]
    return jit(FunctionType(code, dict(top.__globals__), closure=top.__closure__)), defaults


@functools.cache
def vectorized(function: UserFunction) -> tuple[Any, dict[str, Any]]:
    return by_position(function, _on_value, _jit)
