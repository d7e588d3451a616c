"""Compile a user's function so that it inlines into a vector loop.

One call of libm would stop the loop from vectorising, so ``np.sin``, ``math.exp``, ``**`` and the
like are swapped for the package's own branch-free versions.
"""

import functools
import math
from types import FunctionType, ModuleType
from typing import Any

import numba
import numpy as np

from fastcmv._compiler.function import UserFunction, read_signature
from fastcmv._compiler.operators import VectorCompiler
from fastcmv._compiler.rebuild import Rebuilder, module_with
from fastcmv._compiler.special import is_special
from fastcmv._compiler.stand_ins import absolute, swapped
from fastcmv._numba.jit import INLINE, OPTIONS


@functools.cache
def _with_vector_maths(module: Any) -> Any:
    swaps = {name: new for name, old in vars(module).items() if (new := swapped(old)) is not old}
    return module_with(module, {**swaps, "random": None})  # also by any other name for numpy


def _jit(function: FunctionType) -> Any:
    function.__globals__.setdefault("abs", absolute)
    function.__globals__.setdefault("pow", swapped(pow))
    options = OPTIONS | INLINE | {"boundscheck": True, "pipeline_class": VectorCompiler}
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
