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
from fastcmv._compiler.inspection import LANES, builds_arrays, calls, mark_lane_loop
from fastcmv._compiler.rng.calls import Fields, emit_batch, vectorise_draws
from fastcmv._compiler.stand_ins import Callee
from fastcmv._compiler.vectorize import vectorized
from fastcmv._errors import ModelError
from fastcmv._kernels.random import Purpose
from fastcmv._numba.compat import clear_exception_slot, emit_status_call, function_llvm, raising
from fastcmv._numba.structs import WORD, borrow_array, emit_struct, load_field

REFUSAL_AT = 3  # in Frame.failure

_DOUBLE = ir.DoubleType()
_UNROLLED = 64  # longer copies stay loops, or compiling would take minutes
_MOST_ON_STACK = 1024  # doubles in one array: the heap is slower, but a thread's stack may be small


class Emitter:
    """Emits the body of ``loop(frame, out)``, whose results go to consecutive rows of ``out``."""

    width = 1  # particles a turn
    label = LANES

    def __init__(self, context: Any, builder: Any, frame: Any, out: Any, tile: int) -> None:
        self._context = context
        self._builder = builder
        self._tile = tile
        self._out = out
        self._frame = frame
        self._scope = load_field(context, builder, Frame._numba_type_, frame, "scope")
        self._before_loop = builder.block  # stays open while the loop is emitted
        self._lane: Any = None
        self._on_heap: list[Any] = []  # what the current call must free
        self._postponed: list[tuple[Any, Any, Any]] = []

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
        called = [
            self._compiled(each)[0] if self.width == 1 else each.compiled for *_, each in functions
        ]
        mark_lane_loop(latch.terminator, called, self.label)
        if self.width == 1:
            code = "".join(map(function_llvm, called))
            if not builds_arrays(code):  # LLVM would print a remark that it cannot
                vectorise_draws(self._context, latch.terminator, calls(code))
        self._raise_postponed()
        with builder.goto_block(self._before_loop):
            builder.branch(start)

    def _compiled(self, bound: Bound) -> Any:
        """The function that the loop calls, and its defaults."""
        return bound.compiled, vectorized(bound.function).defaults

    def _further_arguments(self, bound: Bound) -> list[Any]:
        """What that function takes after the user's own arguments."""
        return []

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

    def _scratch(self, size: int, zeroed: bool = False) -> Any:
        """Doubles for one call. Where all indexes are constant, LLVM keeps them in registers."""
        builder = self._builder
        if size <= _MOST_ON_STACK:
            block = cgutils.alloca_once(builder, _DOUBLE, size)
        else:
            block = self._context.nrt.allocate(builder, WORD(8 * size))
            self._on_heap.append(block)
        if zeroed:
            cgutils.memset(builder, block, WORD(8 * size), 0)
        return builder.bitcast(block, _DOUBLE.as_pointer())

    def _free_scratch(self) -> None:
        for block in self._on_heap:
            self._context.nrt.free(self._builder, block)

    def _argument(self, argument: Argument, kind: Any) -> Any:
        builder = self._builder
        if isinstance(argument, Generator):
            return self._generator(argument, kind)
        if isinstance(argument, Bundle):
            items = [*map(self._argument, argument.slots_of(kind.fields), kind)]
            return self._context.make_tuple(builder, kind, items)
        if argument.varies:
            return self._copy(argument, kind)
        if isinstance(kind, types.Array) and argument.size * self.width > _UNROLLED:
            data = builder.gep(self._field(argument.field), [WORD(argument.offset)])
            return self._array(kind, data, argument.shape)
        # LLVM will not move a load out of the loop if it comes after a check.
        with builder.goto_block(self._before_loop):
            return self._copy(argument, kind)

    def _copy(self, slot: Slot, kind: Any) -> Any:
        """A slot's numbers as a tuple, a number or an array."""
        builder = self._builder
        if isinstance(kind, types.BaseTuple):
            numbers = [self._number(slot, WORD(i)) for i in range(len(kind))]
            return self._context.make_tuple(builder, kind, numbers)
        if not isinstance(kind, types.Array):
            return self._number(slot, WORD(0))
        data = self._scratch(max(slot.size, 1))
        for index in self._each(slot.size):
            builder.store(self._number(slot, index), builder.gep(data, [index]))
        return self._array(kind, data, slot.shape)

    def _generator(self, generator: Generator, kind: Any) -> Any:
        """An ``rng`` at the first draw of this particle in this step."""
        builder = self._builder
        with builder.goto_block(self._before_loop):
            refusal = builder.gep(self._field("failure"), [WORD(REFUSAL_AT)])
            batch = emit_batch(self._context, builder, refusal)
            batch["purpose"] = WORD(int(generator.purpose))
            batch["step"] = self._field(generator.counter)
            batch["tile_start"] = self._field("first")
            batch["lanes"] = self._field("lanes") if self._tile > 1 else WORD(1)
            for name in ("key", "origin"):
                batch[name] = self._field(name)
            if generator.purpose != Purpose.SAMPLE:
                quasi = self._field("quasi_uniforms")
                plain = self._field("moves_members")
                batch["quasi_uniforms"] = builder.select(plain, quasi.type(None), quasi)
            address = builder.ptrtoint(batch.pointer, WORD)
        rng = Fields(self._context, builder, kind, emit_struct(builder, kind))
        rng["batch"] = address
        rng["lane"] = self._lane
        return rng.pointer

    def _evaluate(self, bound: Bound, row: Any) -> None:
        """Emit one call, and the stores of its result to the rows from ``row`` on."""
        context = self._context
        builder = self._builder
        given = dict(bound.arguments)
        compiled, defaults = self._compiled(bound)
        values = []
        filled = None
        for name, kind in zip(bound.function.arguments, compiled.signature.args, strict=False):
            if name in given:
                values.append(self._argument(given[name], kind))
            elif name == "out" and bound.function.names("out"):
                filled = kind, self._open_out(bound, kind, row)
                values.append(filled[1])
            else:
                values.append(context.get_constant_generic(builder, kind, defaults[name]))
        values += self._further_arguments(bound)

        returned = compiled.signature.return_type
        status, result = emit_status_call(context, builder, compiled, values)
        if self._postpones(compiled):
            self._postpone(status)
        else:
            self._raise_if(status.is_error, status)

        if not bound.returns:
            assert filled is not None
            self._close_out(bound, *filled, row)
        elif context.data_model_manager[returned].contains_nrt_meminfo():
            with builder.if_then(status.is_ok, likely=True):  # a failed call returns no array
                self._store(result, returned, bound.shape, row)
                context.nrt.decref(builder, returned, result)
        else:
            self._store(result, returned, bound.shape, row)
        self._free_scratch()
        self._on_heap = []

    def _postpones(self, compiled: Any) -> bool:
        """A function that allocates would not vectorise anyway, and leaks each time it raises."""
        return not builds_arrays(function_llvm(compiled))

    def _postpone(self, status: Any) -> None:
        """Note an exception and go on, since LLVM vectorises no loop that may end early.

        Numba describes an exception by an address. The loop keeps the largest that it meets, which
        is a reduction like any other, and which disappears if the function cannot raise.
        """
        builder = self._builder
        clear_exception_slot(builder, status)
        self._raise_if(builder.and_(status.is_error, builder.not_(status.is_user_exc)), status)
        with builder.goto_block(self._before_loop):
            largest = cgutils.alloca_once_value(builder, WORD(0))
        address = builder.ptrtoint(status.excinfoptr, WORD)
        address = builder.select(status.is_user_exc, address, WORD(0))
        so_far = builder.load(largest)
        is_larger = builder.icmp_unsigned(">", address, so_far)
        builder.store(builder.select(is_larger, address, so_far), largest)
        self._postponed.append((self._failure, largest, status))

    def _raise_postponed(self) -> None:
        builder = self._builder
        for failure, largest, status in self._postponed:
            self._failure = failure
            exception = builder.inttoptr(builder.load(largest), status.excinfoptr.type)
            self._raise_if(cgutils.is_not_null(builder, exception), raising(status, exception))

    def _raise_if(self, condition: Any, status: Any) -> None:
        with (
            self._failing(condition, "raised an exception, or indexed out of bounds"),
            self._builder.if_then(self._field("explains")),
        ):
            self._context.call_conv.return_status_propagate(self._builder, status)

    def _open_out(self, bound: Bound, kind: Any, row: Any) -> Any:
        data = self._scratch(math.prod(bound.out_shape), zeroed=True)
        return self._array(kind, data, bound.out_shape)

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
            self._free_scratch()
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
        elif not shape and isinstance(kind, types.Array):  # the `out` of one number
            self._store(value, kind, (1,), row)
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
