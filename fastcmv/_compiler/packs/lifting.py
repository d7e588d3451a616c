"""Lift functions and operators of numbers to packs, and to arrays of packs, as a ufunc would."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, ir as numba_ir
from numba.extending import intrinsic

from fastcmv._compiler.checks import Checks, Operand
from fastcmv._compiler.packs.branches import PackLower
from fastcmv._compiler.packs.kinds import (
    FLAGS,
    FLOATS,
    VECTOR,
    WHOLES,
    WIDTH,
    Pack,
    PackArray,
    allocate,
    holds_packs,
    is_whole,
)
from fastcmv._compiler.passes import (
    call_in_place_of,
    compiler_with,
    jit_as_users,
    return_last_argument,
)
from fastcmv._compiler.stand_ins import REAL, Callee, forward, integer, original_of, standing_for
from fastcmv._compiler.vectorize import (
    MAY_OVERFLOW,
    scalar_operator,
    swap_constructor,
    unshare_operand,
)
from fastcmv._numba.compat import definition_of, value_of
from fastcmv._numba.structs import WORD

_NOT_ELEMENTWISE = (operator.is_, operator.is_not, operator.contains, operator.not_)
_MENDED = (*MAY_OVERFLOW, operator.neg)
_KEEP_WHOLE = (
    operator.add,
    operator.sub,
    operator.mul,
    operator.neg,
    operator.floordiv,
    operator.mod,
    abs,
    min,
    max,
)
_OTHER_ON_INTEGERS = (operator.pow, pow, np.power, np.reciprocal, np.floor_divide, np.mod, np.fmod)
_INSTRUCTIONS = {
    operator.add: "fadd",
    operator.sub: "fsub",
    operator.mul: "fmul",
    operator.truediv: "fdiv",
    operator.neg: "fneg",
}


class Lifted:
    """``function`` for given kinds of packs and numbers."""

    def __init__(self, typing: Any, function: Any, kinds: list[Any]) -> None:
        self._function = function
        self._kinds = kinds
        self._scalars = tuple(
            types.float64 if kind == WHOLES else getattr(kind, "scalar", kind) for kind in kinds
        )
        self._callee = Callee(typing, function, self._scalars)
        self.result: Any = {types.float64: FLOATS, types.boolean: FLAGS}.get(self._callee.result)
        if WHOLES in kinds and all(map(is_whole, kinds)) and self.result == FLOATS:
            if original_of(function) in _KEEP_WHOLE:
                self.result = WHOLES
            elif original_of(function) in _OTHER_ON_INTEGERS:
                self.result = None

    def emit(self, context: Any, builder: Any, values: list[Any]) -> Any:
        """Emit one vector instruction if there is one, and else a loop over the lanes."""
        given = list(zip(values, self._kinds, strict=True))
        if self._function in _INSTRUCTIONS and self.result in (FLOATS, WHOLES):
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
        """Emit a loop over the items of the vectors among ``values``, into a new array."""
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
            operands = [*map(Operand, self._kinds, items)]
            Checks(context, builder).operands(original_of(self._function), operands, self.result)
            result = self.emit(context, builder, items)
            context.pack_value(builder, self.result, result, builder.gep(out.data, [loop.index]))
        return value_of(out)


def _spill(builder: Any, pack: Any) -> Any:
    """Put a pack on the stack, where a loop can index its lanes."""
    return builder.bitcast(cgutils.alloca_once_value(builder, pack), ir.DoubleType().as_pointer())


def _broadcast(context: Any, builder: Any, arrays: dict[int, Any], stretches: bool) -> Any:
    """The common length, and each array's stride: zero for a length of one that stretches."""
    lengths = {i: array.nitems for i, array in arrays.items()}
    singles = {
        i: builder.icmp_signed("==", n, WORD(1 if stretches else -1)) for i, n in lengths.items()
    }
    length = WORD(1)
    strides = {}
    for i in arrays:
        length = builder.select(singles[i], length, lengths[i])
    for i, array in arrays.items():
        fits = builder.or_(singles[i], builder.icmp_signed("==", lengths[i], length))
        with cgutils.if_unlikely(builder, builder.not_(fits)):
            context.call_conv.return_user_exc(builder, ValueError, ("arrays differ in length",))
        strides[i] = builder.select(singles[i], WORD(0), builder.extract_value(array.strides, 0))
    return length, strides


def _on_unusual_integers(kinds: tuple[Any, ...]) -> bool:
    """Arithmetic on arrays of booleans or narrow integers is mended only for single particles."""
    if any(isinstance(getattr(kind, "dtype", kind), types.Float) for kind in kinds):
        return False
    return any(isinstance(kind, types.Array) and kind.dtype != types.int64 for kind in kinds)


@functools.cache
def lifted(function: Any, over_arrays: bool = True, stretches: bool = True) -> Any:
    """``function`` as it was, and now also for packs.

    With ``over_arrays`` it acts on each item of a vector. With ``stretches`` a vector of length
    one then broadcasts.
    """

    def lift(typing: Any, *kinds: Any) -> Any:
        if not any(map(holds_packs, kinds)):
            if function in _MENDED and _on_unusual_integers(kinds):
                return None
            return forward(typing, function, kinds)
        vectors = [over_arrays and isinstance(k, types.Array) and k.ndim == 1 for k in kinds]
        items = [
            kind.dtype if vector else kind for kind, vector in zip(kinds, vectors, strict=True)
        ]
        if not all(isinstance(item, (*REAL, Pack, types.NoneType)) for item in items):
            return None
        each = Lifted(typing, function, items)
        if each.result is None:
            return None

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            values = cgutils.unpack_tuple(builder, arguments[0])
            if any(vectors):
                return each.emit_over_arrays(context, builder, kinds, values, stretches)
            return each.emit(context, builder, values)

        result = PackArray(each.result, 1) if any(vectors) else each.result
        return result(types.StarArgTuple.from_types(kinds)), generate

    return standing_for(function, lift)


def with_packs(original: Any, replacement: Any, when: Callable[[Any], bool] = holds_packs) -> Any:
    """Calls ``replacement`` if an argument holds packs, and else ``original``."""

    def choose(typing: Any, *kinds: Any) -> Any:
        return forward(typing, replacement if any(map(when, kinds)) else original, kinds)

    return standing_for(original, choose)


@functools.cache
def _in_place(original: Any, plain: Any) -> Any:
    """The operator ``original``, such as ``+=``, given its ``plain`` form for packs."""

    def update(target: Any, other: Any) -> Any:
        target[:] = plain(target, other)
        return target

    updating = pack_jit(update)

    def choose(typing: Any, *kinds: Any) -> Any:
        if isinstance(kinds[0], types.BaseTuple):  # perhaps a list, whose aliases would change
            return None
        if isinstance(kinds[0], PackArray):
            return forward(typing, updating, kinds)
        return forward(typing, original if isinstance(kinds[0], types.Array) else plain, kinds)

    return standing_for(original, choose)


@intrinsic
def as_whole(_: Any, number: Any) -> Any:
    """A float or a pack that is known to be whole, as an integer or a pack of them."""
    if isinstance(number, Pack):
        return WHOLES(number), return_last_argument
    return types.int64(types.int64), return_last_argument


@functools.cache
def _integer() -> Any:
    """``int``, which also takes a pack."""
    truncate = lifted(np.trunc, over_arrays=False)
    return with_packs(integer, pack_jit(lambda number: as_whole(truncate(1.0 * number))))


def _operator(function_ir: Any, expression: Any) -> Any:
    from fastcmv._compiler.packs.arrays import MATMUL  # which imports this module

    if expression.fn is operator.matmul:
        return MATMUL
    if expression.op == "unary":
        return lifted(expression.fn)
    function = expression.immutable_fn if expression.op == "inplace_binop" else expression.fn
    plain = lifted(scalar_operator(function_ir, function, expression.rhs) or function)
    return _in_place(expression.fn, plain) if expression.op == "inplace_binop" else plain


def _swap_copy(state: Any, block: Any, assignment: Any) -> None:
    from fastcmv._compiler.packs.arrays import copy  # which imports this module

    call = assignment.value
    if call.op == "call" and not (call.args or call.kws):
        method = definition_of(state.func_ir, call.func)
        if getattr(method, "op", "") == "getattr" and method.attr == "copy":
            call_in_place_of(block, assignment, copy, [method.value])


def _lift_operator(state: Any, block: Any, assignment: Any) -> None:
    unshare_operand(state, block, assignment)
    if assignment.value.op == "call" and len(assignment.value.args) == 1:
        callee = definition_of(state.func_ir, assignment.value.func)
        if isinstance(callee, numba_ir.Global) and callee.value is int:
            call_in_place_of(block, assignment, _integer(), list(assignment.value.args))
    _swap_copy(state, block, assignment)
    swap_constructor(state, block, assignment)
    old = assignment.value
    if old.op == "build_list" and old.items:  # changing it then fails to type
        assignment.value = numba_ir.Expr.build_tuple(old.items, old.loc)
    elif old.op.endswith(("unary", "binop")) and old.fn not in _NOT_ELEMENTWISE:
        operands = [old.value] if old.op == "unary" else [old.lhs, old.rhs]
        call_in_place_of(block, assignment, _operator(state.func_ir, old), operands)


_PackCompiler = compiler_with(PackLower, _lift_operator)


def pack_jit(function: Any, **options: Any) -> Any:
    """Like ``njit``, but every operator in the function also takes packs."""
    return jit_as_users(function, _PackCompiler, no_cpython_wrapper=True, **options)
