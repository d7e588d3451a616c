"""Functions that take the place of NumPy's and Python's own in a user's code."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic, overload

from fastcmv._compiler.forwarding import forward
from fastcmv._compiler.special import for_special
from fastcmv._kernels import maths
from fastcmv._kernels.maths.gamma import lgamma
from fastcmv._numba.jit import INLINE, inlined

REAL = (types.Float, types.Integer, types.Boolean)
_KEEPS_INTEGERS = (maths.pow, maths.remainder, maths.fmod)


@inlined
def _log_to_base(x: float, base: float) -> float:
    return maths.log(x) / maths.log(base)


def stand_in_for(original: Any, scalar: Any) -> Any:
    """Calls ``scalar`` on real numbers, and ``original`` on arrays and complex numbers."""
    arity = scalar.py_func.__code__.co_argcount
    on_integers = scalar not in _KEEPS_INTEGERS or original in (math.pow, math.fmod)

    def stand_in(typing: Any, *kinds: Any) -> Any:
        if original is math.log and len(kinds) == 2:
            return forward(typing, _log_to_base, kinds, [types.float64] * 2)
        real = len(kinds) == arity and all(isinstance(kind, REAL) for kind in kinds)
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
    if all(isinstance(kind, REAL) for kind in (condition, x, y)):
        return lambda condition, x, y: maths.where(bool(condition), x, y)
    return _where


def _clip(a: Any, a_min: Any, a_max: Any) -> Any:
    """Numba's own takes no numbers."""
    return np.clip(a, a_min, a_max)


@overload(_clip, jit_options=INLINE, strict=False)
def _choose_clip(a: Any, a_min: Any, a_max: Any) -> Any:
    if not isinstance(a, REAL):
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


@intrinsic
def absolute(typing: Any, *kinds: Any) -> Any:
    """Numba's own takes no arrays."""
    return forward(typing, np.abs if isinstance(kinds[0], types.Array) else abs, kinds)


@inlined
def whole_power(base: int, exponent: int) -> int:
    if exponent < 0 and abs(base) != 1:
        raise ValueError("an integer to a negative power: write the base as a float")
    return int(base**exponent)


def power_with(own: Any, otherwise: Any, suited: Any = types.Integer) -> Any:
    """Numba's own gives 0 for an integer to a negative power."""

    def power(typing: Any, *kinds: Any) -> Any:
        suits = all(isinstance(kind, suited) for kind in kinds)
        return forward(typing, own if suits else otherwise, kinds)

    return intrinsic(power)


@inlined(allocates=True)
def _product_of_floats(a: Any, b: Any) -> Any:
    return np.dot(a.astype(np.float64), b.astype(np.float64))


def product_for(original: Any) -> Any:
    """Numba's own takes no integers, and no float32 beside float64."""

    def product(typing: Any, *kinds: Any) -> Any:
        items = [getattr(kind, "dtype", None) for kind in kinds if isinstance(kind, types.Array)]
        real = len(items) == len(kinds) == 2 and all(isinstance(item, REAL) for item in items)
        converts = real and set(items) != {types.float64}
        return forward(typing, _product_of_floats if converts else original, kinds)

    product.__name__ = original.__name__
    return intrinsic(product)


_SWAPS: dict[Any, Any] = {
    original: stand_in_for(original, scalar)
    for original, scalar in (maths.UNARY | maths.BINARY | {math.lgamma: lgamma}).items()
} | {np.where: _where, np.clip: _clip_by_name, np.dot: product_for(np.dot)}
_SWAPS |= {each: power_with(whole_power, _SWAPS.get(each, each)) for each in (pow, np.power)}


def swapped(value: Any) -> Any:
    if not (callable(value) and isinstance(value, Hashable)):
        return value
    return _SWAPS.get(value) or for_special(value)
