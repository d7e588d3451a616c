"""The LLVM code of a tile loop: load each particle's arguments, call, and store the results.

Emitting it directly fixes every shape and stride at compile time, for states of any size, with no
source code built from strings.
"""

import contextlib
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from fastcmv._compiler.binding import Bound
from fastcmv._compiler.frame import Argument, Bundle, Frame, Generator, Scope, Shape, Slot
from fastcmv._compiler.inspection import mark_lane_loop
from fastcmv._compiler.stand_ins import Callee
from fastcmv._compiler.vectorize import vectorized
from fastcmv._errors import ModelError
from fastcmv._kernels.draws import Draws
from fastcmv._numba.compat import emit_status_call
from fastcmv._numba.structs import WORD, borrow_array, emit_struct, load_field, store_field

_DOUBLE = ir.DoubleType()
_UNROLLED = 64  # longer copies stay loops, or compiling would take minutes


class Emitter:
    """Emits the body of ``loop(frame, out)``, whose results go to consecutive rows of ``out``."""

    width = 1  # particles a turn

    def __init__(self, context: Any, builder: Any, frame: Any, out: Any, tile: int) -> None:
        self._context = context
        self._builder = builder
        self._tile = tile
        self._out = out
        self._frame = frame
        self._scope = load_field(context, builder, Frame._numba_type_, frame, "scope")
        self._before_loop = builder.block  # stays open while the loop is emitted
        self._lane: Any = None

    def loop(self, number: int, functions: Sequence[tuple[int, int, Bound]]) -> None:
        """Emit loop ``number``, for triples of a position in the group, a row and a function."""
        builder = self._builder
        start = builder.append_basic_block("tile")
        builder.position_at_end(start)
        lanes = self._field("lanes") if self._tile > 1 else WORD(1)
        # Unless it can see that one row ends before the next begins, LLVM will not interleave.
        most = WORD(self._tile)
        lanes = builder.select(builder.icmp_unsigned("<", lanes, most), lanes, most)
        with cgutils.for_range_slice(builder, WORD(0), lanes, WORD(self.width)) as (self._lane, _):
            for position, row, bound in functions:
                self._failure = (number, position, bound.function.name)
                self._evaluate(bound, WORD(row))
            latch = builder.block
        mark_lane_loop(latch.terminator, (each.compiled for *_, each in functions))
        with builder.goto_block(self._before_loop):
            builder.branch(start)

    def _compiled(self, bound: Bound) -> Any:
        """The function that the loop calls, and its defaults."""
        return bound.compiled, vectorized(bound.function).defaults

    def _field(self, name: str) -> Any:
        """A field of the frame or its scope, read once for the whole loop; an array's data."""
        context = self._context
        builder = self._builder
        owner = Frame._numba_type_
        struct = self._frame
        if name not in owner.fields:
            owner = Scope._numba_type_
            struct = self._scope
        with builder.goto_block(self._before_loop):
            value = load_field(context, builder, owner, struct, name)
            kind = owner.fields[name]
            if isinstance(kind, types.Array):
                value = context.make_array(kind)(context, builder, value).data
        return value

    def _cell(self, data: Any, row: Any) -> Any:
        """This lane's place in one row of a tile."""
        start = self._builder.gep(data, [self._builder.mul(row, WORD(self._tile))], inbounds=True)
        return self._builder.gep(start, [self._lane], inbounds=True)

    def _each(self, count: int) -> Iterator[Any]:
        """The indexes up to ``count``: as constants if they are few, and else as a loop's."""
        if count * self.width <= _UNROLLED:
            yield from map(WORD, range(count))
        else:
            with cgutils.for_range(self._builder, WORD(count)) as loop:
                yield loop.index

    def _number(self, slot: Slot, index: Any) -> Any:
        """Load one number of an argument."""
        builder = self._builder
        data = self._field(slot.field)
        if data.type == _DOUBLE:
            return data
        at = builder.add(WORD(slot.offset), index)
        return builder.load(self._cell(data, at) if slot.varies else builder.gep(data, [at]))

    def _array(self, kind: Any, data: Any, shape: Shape) -> Any:
        return borrow_array(self._context, self._builder, kind, data, [*map(WORD, shape or (1,))])

    def _on_stack(self, size: int) -> Any:
        """Where all indexes are constant, LLVM turns this memory into registers."""
        block = cgutils.alloca_once(self._builder, _DOUBLE, size)
        return self._builder.bitcast(block, _DOUBLE.as_pointer())

    def _argument(self, argument: Argument, kind: Any) -> Any:
        context = self._context
        builder = self._builder
        if isinstance(argument, Generator):
            return self._generator(argument)
        if isinstance(argument, Bundle):
            return context.make_tuple(builder, kind, [*map(self._argument, argument.slots, kind)])
        if isinstance(kind, types.BaseTuple):
            numbers = [self._number(argument, WORD(i)) for i in range(len(kind))]
            return context.make_tuple(builder, kind, numbers)
        if not isinstance(kind, types.Array):
            return self._number(argument, WORD(0))
        if not argument.varies:
            data = builder.gep(self._field(argument.field), [WORD(argument.offset)])
            return self._array(kind, data, argument.shape)
        data = self._on_stack(argument.size)
        for index in self._each(argument.size):
            builder.store(self._number(argument, index), builder.gep(data, [index]))
        return self._array(kind, data, argument.shape)

    def _generator(self, generator: Generator) -> Any:
        """An ``rng`` at the first draw of this particle in this step."""
        rng = emit_struct(self._builder, Draws._numba_type_)
        first = self._builder.add(self._field("origin"), self._field("first"))
        address = {
            "key": self._field("key"),
            "purpose": WORD(int(generator.purpose)),
            "step": self._field(generator.counter),
            "index": self._builder.add(first, self._lane),
        }
        for name, value in address.items():
            store_field(self._context, self._builder, Draws._numba_type_, rng, name, value)
        return rng

    def _evaluate(self, bound: Bound, row: Any) -> None:
        """Emit one call, and the stores of its result to the rows from ``row`` on."""
        context = self._context
        builder = self._builder
        given = dict(bound.arguments)
        compiled, defaults = self._compiled(bound)
        values = []
        filled = None
        for name, kind in zip(bound.function.arguments, compiled.signature.args, strict=True):
            if name in given:
                values.append(self._argument(given[name], kind))
            elif name == "out" and bound.function.names("out"):
                filled = kind, self._open_out(bound, kind, row)
                values.append(filled[1])
            else:
                values.append(context.get_constant_generic(builder, kind, defaults[name]))

        signature = compiled.signature
        status, result = emit_status_call(context, builder, compiled, values)
        with (
            self._failing(status.is_error, "raised an exception, or indexed out of bounds"),
            builder.if_then(self._field("explains")),
        ):
            context.call_conv.return_status_propagate(builder, status)
        if filled is None:
            self._store(result, signature.return_type, bound.shape, row)
        else:
            self._close_out(bound, *filled, row)
        context.nrt.decref(builder, signature.return_type, result)

    def _open_out(self, bound: Bound, kind: Any, row: Any) -> Any:
        data = self._on_stack(bound.size)
        cgutils.memset(self._builder, data, WORD(8 * bound.size), 0)
        return self._array(kind, data, bound.shape)

    def _close_out(self, bound: Bound, kind: Any, out: Any, row: Any) -> None:
        builder = self._builder
        data = self._context.make_array(kind)(self._context, builder, out).data
        for index in self._each(bound.size):
            value = builder.load(builder.gep(data, [index]))
            self._store_number(value, types.float64, builder.add(row, index))

    @contextlib.contextmanager
    def _failing(self, condition: Any, reason: str, length: Any = None) -> Iterator[None]:
        """Emit an exit that notes in the frame which function failed."""
        builder = self._builder
        *where, name = self._failure
        with cgutils.if_unlikely(builder, condition):
            for i, word in enumerate([*map(WORD, where), length or WORD(-1)]):
                builder.store(word, builder.gep(self._field("failure"), [WORD(i)]))
            yield
            self._context.call_conv.return_user_exc(builder, ModelError, (f"{name} {reason}",))

    def _builtin(self, function: Any, kinds: tuple[Any, ...], values: list[Any]) -> tuple[Any, Any]:
        callee = Callee(self._context.typing_context, function, kinds)
        return callee.emit(self._context, self._builder, values, kinds), callee.result

    def _store(self, value: Any, kind: Any, shape: Shape, row: Any) -> None:
        """Flatten nested tuples, lists and arrays to rows of float64."""
        context = self._context
        builder = self._builder
        stride = WORD(math.prod(shape[1:]))
        if isinstance(kind, types.BaseTuple):
            for i, item in enumerate(kind):
                at = builder.add(row, builder.mul(WORD(i), stride))
                self._store(builder.extract_value(value, i), item, shape[1:], at)
        elif isinstance(kind, types.Array) and kind.ndim == 0:
            data = context.make_array(kind)(context, builder, value).data
            self._store(context.unpack_value(builder, kind.dtype, data), kind.dtype, (), row)
        elif shape:
            length = self._builtin(len, (kind,), [value])[0]
            wrong = builder.icmp_signed("!=", length, WORD(shape[0]))
            with self._failing(wrong, "changed the shape of its result", length):
                pass
            for index in self._each(shape[0]):
                item, inner = self._builtin(operator.getitem, (kind, types.intp), [value, index])
                self._store(item, inner, shape[1:], builder.add(row, builder.mul(index, stride)))
                context.nrt.decref(builder, inner, item)
        else:
            self._store_number(value, kind, row)

    def _store_number(self, value: Any, kind: Any, row: Any) -> None:
        number = self._context.cast(self._builder, value, kind, types.float64)
        self._builder.store(number, self._cell(self._out, row))
