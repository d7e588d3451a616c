"""Functions that take the place of NumPy's, SciPy's and Python's own in a user's code.

A stand-in vectorises where the original would call libm or allocate, or it accepts arguments that
Numba's version of the original does not.
"""

import functools
import math
import operator
import sys
from collections.abc import Hashable, Sequence
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from fastcmv._kernels import maths
from fastcmv._numba.jit import INLINE, OPTIONS, inlined

REAL = (types.Float, types.Integer, types.Boolean)
_LONGEST_UNROLLED = 16  # a longer inner product is left to BLAS, whose call stops a vector loop
_KEEPS_INTEGERS = (maths.pow, maths.remainder, maths.fmod)  # the originals give integers for them


class Callee:
    """A function, resolved for arguments of some kinds."""

    def __init__(self, typing: Any, function: Any, kinds: Sequence[Any]) -> None:
        self._target = typing.resolve_value_type(function)
        self._signature = typing.resolve_function_type(self._target, tuple(kinds), {})
        self.result = self._signature.return_type

    def emit(self, context: Any, builder: Any, values: Sequence[Any], kinds: Sequence[Any]) -> Any:
        """Emit the call, on ``values`` of these ``kinds``."""
        *plain, last = self._signature.args
        starred = isinstance(last, types.StarArgTuple | types.StarArgUniTuple)
        wanted = [*plain, *last] if starred else [*plain, last]
        arguments = [
            context.cast(builder, *each) for each in zip(values, kinds, wanted, strict=False)
        ]
        arguments += [context.get_dummy_value() for _ in wanted[len(values) :]]  # defaults
        if starred:
            arguments[len(plain) :] = [context.make_tuple(builder, last, arguments[len(plain) :])]
        return context.get_function(self._target, self._signature)(builder, arguments)


def forward(
    typing: Any, function: Any, kinds: Sequence[Any], as_kinds: Sequence[Any] | None = None
) -> Any:
    """What an ``intrinsic`` of ``*kinds`` returns in order to call ``function``.

    Unlike an ``overload`` it compiles no function of its own.
    """
    callee = Callee(typing, function, as_kinds or kinds)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return callee.emit(context, builder, cgutils.unpack_tuple(builder, arguments[0]), kinds)

    return callee.result(types.StarArgTuple.from_types(kinds)), generate


def standing_for(original: Any, choose: Any) -> Any:
    """An intrinsic that remembers what the user wrote, so that it gets the same checks."""
    original = original_of(original)
    choose.__name__ = getattr(original, "__name__", choose.__name__)  # for messages
    stand_in = intrinsic(choose)
    stand_in.original = original
    return stand_in


def original_of(function: Any) -> Any:
    return getattr(function, "original", function)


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
        numbers = len(kinds) == arity and all(isinstance(kind, REAL) for kind in kinds)
        if numbers and (on_integers or any(isinstance(kind, types.Float) for kind in kinds)):
            return forward(typing, scalar, kinds, [types.float64] * arity)
        return forward(typing, original, kinds)

    return standing_for(original, stand_in)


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


@inlined(fastmath=False)
def _interpolate(x: float, knots: Any, values: Any) -> float:
    """`np.interp` of one number, by a bisection whose length does not depend on the number."""
    if len(knots) != len(values) or len(knots) == 0:
        raise ValueError("np.interp takes as many values as points, and at least one")
    last = len(knots) - 1
    if last == 0:
        return values[0] * 1.0
    left = np.uint64(0)  # unsigned, so that no test for a negative index is made
    intervals = last
    while intervals > 1:
        middle = left + np.uint64(intervals // 2)
        left = middle if knots[middle] <= x else left
        intervals -= intervals // 2
    right = left + np.uint64(1)
    start = np.float64(values[left])
    end = np.float64(values[right])
    slope = (end - start) / (np.float64(knots[right]) - np.float64(knots[left]))
    value = slope * (x - knots[left]) + start
    # Beside an infinite value, NumPy tries from the other end.
    value = maths.where(math.isnan(value), slope * (x - knots[right]) + end, value)
    value = maths.where(math.isnan(value) & (start == end), start, value)
    value = maths.where(x <= knots[left], start, value)
    return maths.where(math.isnan(x), x, maths.where(x >= knots[right], end, value))


def _interp(x: Any, xp: Any, fp: Any) -> Any:
    """Numba's own builds arrays, even for one number."""
    return np.interp(x, xp, fp)


@overload(_interp, jit_options=INLINE, strict=False)
def _choose_interp(x: Any, xp: Any, fp: Any) -> Any:
    tables = (
        isinstance(k, types.Array) and k.ndim == 1 and isinstance(k.dtype, REAL) for k in (xp, fp)
    )
    if isinstance(x, REAL) and all(tables):
        return lambda x, xp, fp: _interpolate(np.float64(x), xp, fp)
    return _interp


def _absolute(typing: Any, *kinds: Any) -> Any:
    """Numba's own takes no arrays."""
    return forward(typing, np.abs if isinstance(kinds[0], types.Array) else abs, kinds)


def _integer(typing: Any, *kinds: Any) -> Any:
    """Numba's own leaves an unsigned integer unsigned."""
    whole = len(kinds) == 1 and isinstance(kinds[0], types.Integer)
    return forward(typing, int, kinds, [types.int64] if whole else kinds)


def _real(typing: Any, *kinds: Any) -> Any:
    """Numba's own takes no boolean."""
    return forward(typing, float, kinds, [types.float64] if kinds == (types.boolean,) else kinds)


absolute = standing_for(abs, _absolute)
integer = standing_for(int, _integer)
real = standing_for(float, _real)


@inlined
def whole_power(base: int, exponent: int) -> int:
    """Numba's own gives 0 for an integer to a negative power."""
    if exponent < 0 and abs(base) != 1:
        raise ValueError("an integer to a negative power: write the base as a float")
    return int(base**exponent)


@inlined(allocates=True)
def _whole_powers(base: Any, exponent: Any) -> Any:
    if np.any(exponent < np.zeros(1)):  # an array, even if the exponent is one number
        raise ValueError("an integer to a negative power: write the base as a float")
    return base**exponent


@inlined(allocates=True)
def _whole_powers_in_place(base: Any, exponent: Any) -> Any:
    base[...] = _whole_powers(base, exponent)
    return base


def _of_integers(kinds: Sequence[Any]) -> bool:
    """Whether they are all integers, or arrays of them."""
    return all(isinstance(getattr(kind, "dtype", kind), types.Integer) for kind in kinds)


def power_with(own: Any, otherwise: Any, suited: Any = types.Integer) -> Any:
    """A power that calls ``own`` if both operands are of the ``suited`` kinds."""

    def power(typing: Any, *kinds: Any) -> Any:
        suits = all(isinstance(kind, suited) for kind in kinds)
        if not suits and _of_integers(kinds):
            in_place = original_of(otherwise) is operator.ipow and isinstance(kinds[0], types.Array)
            return forward(typing, _whole_powers_in_place if in_place else _whole_powers, kinds)
        return forward(typing, own if suits else otherwise, kinds)

    return standing_for(otherwise, power)


@inlined(allocates=True)
def _floor_divide(a: Any, b: Any) -> Any:
    return a // b


@inlined(allocates=True)
def _divmod(a: Any, b: Any) -> Any:
    return a // b, a % b


@inlined(allocates=True)
def _whole_fmod(a: Any, b: Any) -> Any:
    return np.sign(a) * (np.abs(a) % np.abs(b))


def _corrected(original: Any, own: Any, otherwise: Any = None) -> Any:
    """Calls ``own``. If there is an ``otherwise``, then only on integers."""

    def choose(typing: Any, *kinds: Any) -> Any:
        return forward(typing, otherwise if otherwise and not _of_integers(kinds) else own, kinds)

    return standing_for(original, choose)


@inlined(allocates=True)
def _product_of_floats(a: Any, b: Any) -> Any:
    return np.dot(a.astype(np.float64), b.astype(np.float64))


@inlined(allocates=True)
def _product_of_flags(a: Any, b: Any) -> Any:
    return _product_of_floats(a, b) > 0


@inlined(allocates=True)
def _inner_product(a: Any, b: Any) -> float:
    if len(a) != len(b) or len(a) > _LONGEST_UNROLLED:
        return np.dot(np.ascontiguousarray(a), np.ascontiguousarray(b))
    total = 0.0
    for i in range(_LONGEST_UNROLLED):  # LLVM unrolls this, and drops the rest once it knows a
        if i < len(a):
            total += a[i] * b[i]
    return total


def product_for(original: Any) -> Any:
    """Numba's own takes no integers, and no float32 beside float64."""

    def product(typing: Any, *kinds: Any) -> Any:
        items = [getattr(kind, "dtype", None) for kind in kinds if isinstance(kind, types.Array)]
        suits = len(items) == len(kinds) == 2 and all(isinstance(item, REAL) for item in items)
        if suits and set(items) == {types.boolean}:
            return forward(typing, _product_of_flags, kinds)
        if suits and set(items) == {types.float64} and all(kind.ndim == 1 for kind in kinds):
            return forward(typing, _inner_product, kinds)
        converts = suits and set(items) != {types.float64}
        return forward(typing, _product_of_floats if converts else original, kinds)

    return standing_for(original, product)


@functools.cache
def _with_output(function: Any, inputs: int) -> Any:
    """A ufunc or ``np.dot``, whose output array, if it gets one, may overlap its inputs.

    Numba's own writes while it reads, and does not compare the shapes.
    """

    def unary(a: Any, out: Any) -> Any:
        return _fill(out, function(a))

    def binary(a: Any, b: Any, out: Any) -> Any:
        return _fill(out, function(a, b))

    @functools.cache
    def filling() -> Any:
        return numba.njit(**OPTIONS | INLINE)(unary if inputs == 1 else binary)

    def choose(typing: Any, *kinds: Any) -> Any:
        return forward(typing, filling() if len(kinds) > inputs else function, kinds)

    return standing_for(function, choose)


def _fill(out: Any, values: Any) -> Any:
    out[...] = values
    return out


@overload(_fill, jit_options=INLINE, strict=False)
def _choose_fill(out: Any, values: Any) -> Any:
    given = np.dtype(str(getattr(values, "dtype", values)))
    return _fill if np.can_cast(given, str(out.dtype), "same_kind") else None


# The functions of scipy.special that models use most. Numba has none of them.
_SPECIAL = {
    "erf": lambda x: maths.erf(x * 1.0),
    "erfc": lambda x: maths.erfc(x * 1.0),
    "expit": lambda x: 1.0 / (1.0 + maths.exp(-1.0 * x)),
    "gammaln": lambda x: maths.lgamma(x * 1.0),
    "ndtr": lambda x: 0.5 * maths.erfc(-math.sqrt(0.5) * x),
}


def is_special(value: Any) -> bool:
    """Whether this is SciPy's module. Whoever holds it has imported it."""
    return value is not None and value is sys.modules.get("scipy.special")


def _for_special(value: Any) -> Any:
    """The stand-in for one of SciPy's functions, or else ``value``."""
    name = value.__name__ if isinstance(value, np.ufunc) else ""
    theirs = name in _SPECIAL and value is getattr(sys.modules.get("scipy.special"), name, None)
    return _elementwise(name) if theirs else value


@functools.cache
def _elementwise(name: str) -> Any:
    """One of `_SPECIAL`, for numbers and for arrays."""

    def function(x: Any) -> Any:
        out = np.empty(x.shape)
        for index in np.ndindex(x.shape):
            out[index] = function(x[index])
        return out

    @overload(function, jit_options=OPTIONS | INLINE, strict=False)
    def choose(x: Any) -> Any:
        if isinstance(x, types.Float | types.Integer | types.Boolean):
            return _SPECIAL[name]
        return function if isinstance(x, types.Array) else None

    return function


_SWAPS: dict[Any, Any] = {
    original: stand_in_for(original, scalar)
    for original, scalar in (maths.UNARY | maths.BINARY | {math.lgamma: maths.lgamma}).items()
} | {np.where: _where, np.clip: _clip_by_name, np.dot: product_for(np.dot)}
_SWAPS |= {np.logaddexp: stand_in_for(np.logaddexp, maths.logaddexp)}
_SWAPS |= {np.interp: _interp}
_SWAPS |= {each: power_with(whole_power, _SWAPS.get(each, each)) for each in (pow, np.power)}
# Numba's own round a quotient before they floor it, and lose the sign of an integer's remainder.
_SWAPS |= {
    np.floor_divide: _corrected(np.floor_divide, _floor_divide),
    np.divmod: _corrected(np.divmod, _divmod),
    np.fmod: _corrected(np.fmod, _whole_fmod, _SWAPS[np.fmod]),
}


def swapped(value: Any) -> Any:
    """The stand-in for a function, or else ``value`` itself."""
    if not (callable(value) and isinstance(value, Hashable)):
        return value
    function = _SWAPS.get(value) or _for_special(value)
    if value is np.dot:
        return _with_output(function, 2)
    if isinstance(value, np.ufunc) and value.nout == 1 and value.__name__ in vars(np):
        return _with_output(function, value.nin)
    return function
