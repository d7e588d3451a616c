"""Lift a function of numbers to packs, and to arrays of packs, as a ufunc would."""

import functools
import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastcmv._compiler.forwarding import Callee, forward
from fastcmv._compiler.packs.kinds import (
    FLAGS,
    FLOATS,
    REAL,
    VECTOR,
    WIDTH,
    Pack,
    PackArray,
    allocate,
    holds_packs,
)
from fastcmv._numba.structs import WORD

_INSTRUCTIONS = {
    operator.add: "fadd",
    operator.sub: "fsub",
    operator.mul: "fmul",
    operator.truediv: "fdiv",
    operator.neg: "fneg",
}


class _Lifted:
    """``function`` for given kinds of packs and numbers."""

    def __init__(self, typing: Any, function: Any, kinds: list[Any]) -> None:
        self._function, self._kinds = function, kinds
        self._scalars = tuple(getattr(kind, "scalar", kind) for kind in kinds)
        self._callee = Callee(typing, function, self._scalars)
        self.result: Any = {types.float64: FLOATS, types.boolean: FLAGS}.get(self._callee.result)

    def emit(self, context: Any, builder: Any, values: list[Any]) -> Any:
        given = list(zip(values, self._kinds, strict=True))
        if self._function in _INSTRUCTIONS and self.result == FLOATS:
            packs = [context.cast(builder, value, kind, FLOATS) for value, kind in given]
            return getattr(builder, _INSTRUCTIONS[self._function])(*packs)
        spilled = {i: _spill(builder, v) for i, (v, k) in enumerate(given) if isinstance(k, Pack)}
        out = _spill(builder, VECTOR(ir.Undefined))
        with cgutils.for_range(builder, WORD(WIDTH)) as loop:  # LLVM vectorises this
            numbers = list(values)
            for i, lanes in spilled.items():
                number = builder.load(builder.gep(lanes, [loop.index]))
                numbers[i] = context.cast(builder, number, types.float64, self._scalars[i])
            result = self._callee.emit(context, builder, numbers, self._scalars)
            result = context.cast(builder, result, self._callee.result, types.float64)
            builder.store(result, builder.gep(out, [loop.index]))
        return builder.load(builder.bitcast(out, VECTOR.as_pointer()))

    def emit_over_arrays(
        self, context: Any, builder: Any, kinds: tuple[Any, ...], values: list[Any], stretches: bool
    ) -> Any:
        arrays = {
            i: context.make_array(kind)(context, builder, values[i])
            for i, kind in enumerate(kinds)
            if isinstance(kind, types.Array)
        }
        length, strides = _broadcast(context, builder, arrays, stretches)
        out = allocate(context, builder, PackArray(self.result, 1), [length])
        with cgutils.for_range(builder, length) as loop:
            items = list(values)
            for i, array in arrays.items():
                place = cgutils.pointer_add(
                    builder, array.data, builder.mul(loop.index, strides[i])
                )
                items[i] = context.unpack_value(builder, kinds[i].dtype, place)
            result = self.emit(context, builder, items)
            context.pack_value(builder, self.result, result, builder.gep(out.data, [loop.index]))
        return out._getvalue()


def _spill(builder: Any, pack: Any) -> Any:
    return builder.bitcast(cgutils.alloca_once_value(builder, pack), ir.DoubleType().as_pointer())


def _broadcast(context: Any, builder: Any, arrays: dict[int, Any], stretches: bool) -> Any:
    """The common length, and each array's stride: zero for a length of one that stretches."""
    lengths = {i: array.nitems for i, array in arrays.items()}
    singles = {
        i: builder.icmp_signed("==", n, WORD(1 if stretches else -1)) for i, n in lengths.items()
    }
    length, strides = WORD(1), {}
    for i in arrays:
        length = builder.select(singles[i], length, lengths[i])
    for i, array in arrays.items():
        fits = builder.or_(singles[i], builder.icmp_signed("==", lengths[i], length))
        with cgutils.if_unlikely(builder, builder.not_(fits)):
            context.call_conv.return_user_exc(builder, ValueError, ("arrays differ in length",))
        strides[i] = builder.select(singles[i], WORD(0), builder.extract_value(array.strides, 0))
    return length, strides


@functools.cache
def lifted(function: Any, over_arrays: bool = True, stretches: bool = True) -> Any:
    """``function`` as it was, and now also for packs."""

    def lift(typing: Any, *kinds: Any) -> Any:
        if not any(map(holds_packs, kinds)):
            return forward(typing, function, kinds)
        vectors = [over_arrays and isinstance(k, types.Array) and k.ndim == 1 for k in kinds]
        items = [
            kind.dtype if vector else kind for kind, vector in zip(kinds, vectors, strict=True)
        ]
        if not all(isinstance(item, (*REAL, Pack, types.NoneType)) for item in items):
            return None
        each = _Lifted(typing, function, items)
        if each.result is None:
            return None

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            values = cgutils.unpack_tuple(builder, arguments[0])
            if any(vectors):
                return each.emit_over_arrays(context, builder, kinds, values, stretches)
            return each.emit(context, builder, values)

        result = PackArray(each.result, 1) if any(vectors) else each.result
        return result(types.StarArgTuple.from_types(kinds)), generate

    return intrinsic(lift)
