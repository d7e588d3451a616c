"""Compile a user's function so that it inlines into a vector loop.

One call of libm would stop the loop from vectorising, so ``np.sin``, ``math.exp``, ``**`` and the
like are swapped for the package's own branch-free versions.
"""

import functools
import math
import operator
from collections.abc import Hashable
from types import FunctionType
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core.ir_utils import find_const, guard
from numba.core.typed_passes import NopythonTypeInference
from numba.core.untyped_passes import ReconstructSSA
from numba.extending import intrinsic, overload

from fastcmv.compiler.forwarding import forward
from fastcmv.compiler.function import UserFunction, read_signature
from fastcmv.compiler.names import is_vector
from fastcmv.compiler.passes import call_in_place_of, compiler_with
from fastcmv.compiler.rebuild import Rebuilder, module_with
from fastcmv.kernels import maths
from fastcmv.kernels.jit import INLINE, OPTIONS
from fastcmv.kernels.maths.gamma import lgamma

_REAL = (types.Float, types.Integer, types.Boolean)
_POWERS = (operator.pow, operator.ipow)
_KEEPS_INTEGERS = (maths.pow, maths.remainder, maths.fmod)


def _stand_in(original: Any, scalar: Any) -> Any:
    """Calls ``scalar`` on real numbers, and ``original`` on arrays and complex numbers."""
    arity = scalar.py_func.__code__.co_argcount
    on_integers = scalar not in _KEEPS_INTEGERS or original in (math.pow, math.fmod)

    def stand_in(typing: Any, *kinds: Any) -> Any:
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


@intrinsic
def _abs(typing: Any, *kinds: Any) -> Any:
    """Numba's own takes no arrays."""
    return forward(typing, np.abs if isinstance(kinds[0], types.Array) else abs, kinds)


_SWAPS: dict[Any, Any] = {
    original: _stand_in(original, scalar)
    for original, scalar in (maths.UNARY | maths.BINARY | {math.lgamma: lgamma}).items()
} | {np.where: _where, np.clip: _clip}
_OPERATORS = {
    **{each: _stand_in(each, maths.pow) for each in _POWERS},
    **{each: _stand_in(each, maths.remainder) for each in (operator.mod, operator.imod)},
}


def swapped(value: Any) -> Any:
    return _SWAPS.get(value, value) if callable(value) and isinstance(value, Hashable) else value


@functools.cache
def _with_vector_maths(module: Any) -> Any:
    swaps = {name: new for name, old in vars(module).items() if (new := swapped(old)) is not old}
    return module_with(module, {**swaps, "random": None})  # also by any other name for numpy


def scalar_operator(function_ir: Any, operation: Any, right: Any) -> Any:
    """The stand-in for a binary operator, or None if Numba's own vectorises.

    LLVM turns a constant whole power into products, and a half into a square root.
    """
    exponent = guard(find_const, function_ir, right) if operation in _POWERS else None
    cheap = isinstance(exponent, int) or (isinstance(exponent, float) and exponent in (0.5, 2))
    return None if cheap else _OPERATORS.get(operation)


def _swap_operator(state: Any, block: Any, assignment: Any) -> None:
    old = assignment.value
    if old.op.endswith("binop") and (new := scalar_operator(state.func_ir, old.fn, old.rhs)):
        call_in_place_of(block, assignment, new, [old.lhs, old.rhs])


def _refuse_tuple_arithmetic(state: Any, block: Any, assignment: Any) -> None:
    """Tuples concatenate and compare as wholes, so a vector used that way must be an array."""
    value, result = assignment.value, state.typemap[assignment.target.name]
    slices = value.op.endswith("getitem") and isinstance(result, types.BaseTuple)
    operands = (state.typemap[each.name] for each in value.list_vars())
    if (slices or value.op.endswith("binop")) and any(map(is_vector, operands)):
        raise TypeError("a vector that is unpacked with * cannot be used as an array")


_VectorCompiler = compiler_with(
    {ReconstructSSA: _swap_operator, NopythonTypeInference: _refuse_tuple_arithmetic}
)


def _jit(function: FunctionType) -> Any:
    function.__globals__.setdefault("abs", _abs)
    options = OPTIONS | INLINE | {"boundscheck": True, "pipeline_class": _VectorCompiler}
    return numba.njit(**options)(function)


def _on_value(value: Any) -> Any:
    return _with_vector_maths(value) if value is np or value is math else swapped(value)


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
