"""Arrays of draws, for one particle or for a pack: ``size=``, and arguments that are vectors."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from fastcmv._compiler.packs.arrays import empty_of
from fastcmv._compiler.packs.kinds import FLOATS, WHOLES, holds_packs
from fastcmv._compiler.packs.lifting import pack_jit
from fastcmv._compiler.passes import return_last_argument
from fastcmv._compiler.rng.calls import drawn_kind
from fastcmv._compiler.stand_ins import Callee, forward
from fastcmv._numba.jit import INLINE

_SEQUENCES = (types.Array, types.BaseTuple, types.List)
_overload = lambda function: overload(function, jit_options=INLINE, strict=False)  # noqa: E731


@intrinsic
def indexable(_: Any, items: Any) -> Any:
    """The same items. Those of a tuple that mixes kinds become floats."""
    if isinstance(items, types.BaseTuple) and len(set(map(types.unliteral, items))) > 1:
        items = types.UniTuple(FLOATS if holds_packs(items) else types.float64, len(items))
    elif isinstance(items, types.BaseTuple):
        items = types.UniTuple(types.unliteral(items[0]), len(items))
    return items(items), return_last_argument


def empty(rng: Any, shape: Any, like: Any) -> Any:
    """An array for draws of the same kind as ``like``, a float or an integer."""


@_overload(empty)
def _choose_empty(rng: Any, shape: Any, like: Any) -> Any:
    whole = isinstance(like, types.Integer)
    if drawn_kind(rng) == FLOATS:
        packs = empty_of(WHOLES if whole else FLOATS)
        return lambda rng, shape, like: packs(shape)
    dtype = np.int64 if whole else np.float64
    return lambda rng, shape, like: np.empty(shape, dtype)


def as_shape(size: Any) -> Any:
    """``size`` as a tuple."""


@_overload(as_shape)
def _choose_as_shape(size: Any) -> Any:
    if size == types.none:
        return lambda size: ()
    return (lambda size: (size,)) if isinstance(size, types.Integer) else lambda size: size


def _item(argument: Any, i: int, length: int) -> Any:
    """Item i of an argument that is stretched to ``length``."""


@_overload(_item)
def _choose_item(argument: Any, i: Any, length: Any) -> Any:
    if not isinstance(argument, _SEQUENCES):
        return lambda argument, i, length: argument

    def item(argument: Any, i: int, length: int) -> Any:
        if len(argument) != length and len(argument) != 1:
            raise ValueError("the arguments and the size of a draw differ in length")
        return indexable(argument)[0 if len(argument) == 1 else i]

    return item


def _length(argument: Any) -> Any:
    """1 for a number."""


@_overload(_length)
def _choose_length(argument: Any) -> Any:
    if getattr(argument, "ndim", 1) != 1:
        raise TypeError("the arguments of a draw are numbers or vectors")
    if isinstance(argument, _SEQUENCES):
        return lambda argument: len(argument)
    return lambda argument: 1


def _either(single: Any, several: Any, is_single: Callable[..., bool]) -> Any:
    """``draw(rng, size, a, b)``: either ``single(rng, a, b)`` or ``several(rng, size, a, b)``."""

    @intrinsic
    def draw(typing: Any, *kinds: Any) -> Any:
        if not is_single(*kinds[1:]):
            return forward(typing, several, kinds)
        kept = (kinds[0], *kinds[2:])
        callee = Callee(typing, single, kept)

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            rng, _, *values = cgutils.unpack_tuple(builder, arguments[0])
            return callee.emit(context, builder, [rng, *values], kept)

        return callee.result(types.StarArgTuple.from_types(kinds)), generate

    return draw


def elementwise(like: float) -> Callable[..., Any]:
    """Give a function of ``rng`` and two numbers a ``size``, and let it take vectors.

    Its draws are of the kind of ``like``. As in NumPy, vectors run along the last axis.
    """

    def decorate(function: Any) -> Any:
        one = pack_jit(function)

        @pack_jit
        def sized(rng: Any, size: Any, a: Any, b: Any) -> Any:
            out = empty(rng, size, like)
            length = out.shape[-1]
            for index in np.ndindex(out.shape):
                out[index] = one(rng, _item(a, index[-1], length), _item(b, index[-1], length))
            return out

        @pack_jit
        def stretched(rng: Any, a: Any, b: Any) -> Any:
            return sized(rng, _length(b) if _length(a) == 1 else _length(a), a, b)

        def are_numbers(size: Any, *arguments: Any) -> bool:
            return size == types.none and not any(isinstance(k, _SEQUENCES) for k in arguments)

        of_arrays = _either(stretched, sized, lambda size, *_: size == types.none)
        return _either(one, of_arrays, are_numbers)

    return decorate


def vector_valued(like: float) -> Callable[..., Any]:
    """Give a ``size`` to ``fill(rng, out, a, vector)``, whose ``out`` is as long as ``vector``."""

    def decorate(function: Any) -> Any:
        fill = pack_jit(function)

        @pack_jit
        def one(rng: Any, a: Any, vector: Any) -> Any:
            out = empty(rng, len(vector), like)
            fill(rng, out, a, indexable(vector))
            return out

        @pack_jit
        def sized(rng: Any, size: Any, a: Any, vector: Any) -> Any:
            out = empty(rng, as_shape(size) + (len(vector),), like)  # noqa: RUF005
            for index in np.ndindex(as_shape(size)):
                fill(rng, out[index], a, indexable(vector))
            return out

        return _either(one, sized, lambda size, *_: size == types.none)

    return decorate
