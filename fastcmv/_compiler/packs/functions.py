"""Compile a user's function for packs, if it can be, and emit the tile loop that calls it."""

import functools
import math
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import cgutils

import fastcmv
from fastcmv import logpdf
from fastcmv._compiler.binding import Bound, part_read, tuple_type, type_of
from fastcmv._compiler.copying import module_with
from fastcmv._compiler.emitter import Emitter
from fastcmv._compiler.frame import Argument, Bundle, Generator, Shape, Slot
from fastcmv._compiler.inspection import builds_arrays
from fastcmv._compiler.packs import tables  # noqa: F401  # lets packs index arrays
from fastcmv._compiler.packs.arrays import ARRAY_FUNCTIONS, summed_over_channels
from fastcmv._compiler.packs.branches import AT_BRANCH, reasons_to_give_up
from fastcmv._compiler.packs.kinds import FLOATS, VECTOR, WIDTH, PackArray, view_of
from fastcmv._compiler.packs.lifting import lifted, pack_jit
from fastcmv._compiler.rng.calls import PackDraws
from fastcmv._compiler.stand_ins import is_special, real, swapped
from fastcmv._compiler.vectorize import by_position
from fastcmv._numba.compat import function_llvm, value_of
from fastcmv._numba.structs import WORD

_DENSITIES = (
    logpdf.normal,
    logpdf.student_t,
    logpdf.poisson,
    logpdf.binomial,
    logpdf.negative_binomial,
)
_OF_NUMBERS = (min, max, float, np.isscalar)  # on arrays they are not elementwise


def _for_packs(value: Any) -> Any:
    """What takes the place of a module or a function that the user's code reads."""
    if any(value is module for module in (np, math, np.linalg, logpdf)) or is_special(value):
        return _module_for_packs(value)
    if value is fastcmv:
        return module_with(fastcmv, {"logpdf": _module_for_packs(logpdf)})
    if not (callable(value) and isinstance(value, Hashable)):
        return value
    if value in ARRAY_FUNCTIONS:
        return ARRAY_FUNCTIONS[value]
    if value in _DENSITIES:
        return summed_over_channels(value)
    if value in _OF_NUMBERS:
        return lifted(real if value is float else value, False)
    elementwise = isinstance(value, np.ufunc) and not value.signature
    elementwise |= (
        value in (abs, pow, np.where, np.clip) or getattr(value, "__module__", "") == "math"
    )
    return lifted(swapped(value)) if elementwise else value


@functools.cache
def _module_for_packs(module: Any) -> Any:
    others = {k: v for k, v in vars(module).items() if v is not module and not k.startswith("_")}
    return module_with(module, {name: _for_packs(value) for name, value in others.items()})


def _jit(function: Any) -> Any:
    for builtin in (abs, min, max, sum, float, pow):
        function.__globals__.setdefault(builtin.__name__, _for_packs(builtin))
    return pack_jit(function)


def _pack_type(argument: Argument) -> Any:
    if isinstance(argument, Generator):
        return PackDraws._numba_type_
    if isinstance(argument, Bundle):
        return tuple_type(argument.names, [*map(_pack_type, argument.slots)])
    if not argument.varies:
        return type_of(argument, "array")
    return PackArray(FLOATS, len(argument.shape), readonly=True) if argument.shape else FLOATS


@functools.cache
def on_packs(bound: Bound) -> tuple[Any, dict[str, Any]] | None:
    """The compiled function and its defaults, or None if it does not suit packs."""
    given = dict(bound.arguments)
    function = bound.function
    dispatcher, defaults = by_position(function, _for_packs, _jit)

    def kind(name: str) -> Any:
        if name in given:
            return _pack_type(part_read(function, name, given[name]))
        if name == "out" and function.names("out"):
            return PackArray(FLOATS, len(bound.out_shape))
        return numba.typeof(defaults[name])

    try:
        kinds = tuple(map(kind, function.arguments))
        with warnings.catch_warnings(action="ignore", category=numba.NumbaWarning):
            dispatcher.compile(kinds)
    except Exception:  # it has compiled for single particles, so the fault is not the user's
        return None
    compiled = dispatcher.overloads[kinds]
    result = compiled.signature.return_type
    if AT_BRANCH in reasons_to_give_up(compiled) and not builds_arrays(
        function_llvm(bound.compiled)
    ):
        return None  # single particles are quick enough, and packs might give up every time
    return None if isinstance(result, types.List) else (compiled, defaults)


def branches_on_packs(bound: Bound) -> bool:
    """Whether it keeps to packs only while its particles take the same branches."""
    compiled = on_packs(bound)
    return compiled is not None and AT_BRANCH in reasons_to_give_up(compiled[0])


class PackEmitter(Emitter):
    """Takes 64 particles a turn. The last pack may run past the live lanes."""

    width = WIDTH

    def loop(self, number: int, functions: Sequence[tuple[int, int, Bound]]) -> None:
        arguments = (each for *_, bound in functions for _, each in bound.arguments)
        slots = (slot for each in arguments for slot in getattr(each, "slots", [each]))
        for slot in dict.fromkeys(slots):
            if isinstance(slot, Slot) and slot.varies:
                self._fill_last_pack(slot)
                self._before_loop = self._builder.block
        builder = self._builder
        self._given_up = None
        if any(reasons_to_give_up(self._compiled(bound)[0]) for *_, bound in functions):
            self._given_up = builder.append_basic_block("given_up")
        super().loop(number, functions)
        if self._given_up:
            done = builder.append_basic_block("done")
            builder.branch(done)
            builder.position_at_end(self._given_up)
            Emitter(self._context, builder, self._frame, self._out, self._tile).loop(
                number, functions
            )
            builder.branch(done)
            builder.position_at_end(done)

    def _raise_if(self, condition: Any, status: Any) -> None:
        if self._given_up:
            with cgutils.if_unlikely(self._builder, status.is_stop_iteration):
                self._free_scratch()
                self._builder.branch(self._given_up)
        super()._raise_if(condition, status)

    def _fill_last_pack(self, slot: Slot) -> None:
        """Copy the last particle to the unused lanes, where a stale value might raise."""
        builder = self._builder
        data = self._field(slot.field)
        lanes = self._field("lanes")
        unused = builder.and_(builder.neg(lanes), WORD(WIDTH - 1))
        with (
            builder.if_then(cgutils.is_not_null(builder, unused)),
            cgutils.for_range(builder, WORD(slot.size)) as component,
        ):
            row = builder.add(WORD(slot.offset), component.index)
            end = builder.gep(data, [builder.add(builder.mul(row, WORD(self._tile)), lanes)])
            last = builder.load(builder.gep(end, [WORD(-1)]))
            with cgutils.for_range(builder, unused) as lane:
                builder.store(last, builder.gep(end, [lane.index]))

    def _compiled(self, bound: Bound) -> Any:
        return on_packs(bound)

    def _rows(self, kind: PackArray, data: Any, row: Any, shape: Shape) -> Any:
        """The tile's own rows serve as the array, with no copy."""
        first = self._cell(data, row)
        lengths = [*map(WORD, shape or (1,))]
        return value_of(view_of(self._context, self._builder, kind, first, lengths, self._tile))

    def _argument(self, argument: Argument, kind: Any) -> Any:
        if not (isinstance(argument, Slot) and argument.varies):
            return super()._argument(argument, kind)
        data = self._field(argument.field)
        row = WORD(argument.offset)
        if argument.shape:
            return self._rows(kind, data, row, argument.shape)
        place = self._builder.bitcast(self._cell(data, row), VECTOR.as_pointer())
        return self._builder.load(place, align=8)

    def _open_out(self, bound: Bound, kind: Any, row: Any) -> Any:
        if bound.returns:  # perhaps a view of `out`, which cannot then be the tile's own rows
            lengths = [*map(WORD, bound.out_shape)]
            data = self._scratch(math.prod(bound.out_shape) * WIDTH, zeroed=True)
            return value_of(view_of(self._context, self._builder, kind, data, lengths, WIDTH))
        with cgutils.for_range(self._builder, WORD(bound.size)) as loop:
            zero = self._context.get_constant(types.float64, 0.0)
            self._store_number(zero, types.float64, self._builder.add(row, loop.index))
        return self._rows(kind, self._out, row, bound.shape)

    def _postpones(self, compiled: Any) -> bool:
        return False  # the vectors are explicit, so an early exit costs nothing

    def _close_out(self, bound: Bound, kind: Any, out: Any, row: Any) -> None:
        """It was written in place."""

    def _store_number(self, value: Any, kind: Any, row: Any) -> None:
        place = self._builder.bitcast(self._cell(self._out, row), VECTOR.as_pointer())
        self._builder.store(self._context.cast(self._builder, value, kind, FLOATS), place, align=8)
