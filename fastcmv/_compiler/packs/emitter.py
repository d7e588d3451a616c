"""A tile loop that takes 64 particles at a time. The last pack may run past the live lanes."""

from typing import Any

from numba import types
from numba.core import cgutils

from fastcmv._compiler.binding import Bound
from fastcmv._compiler.emitter import Emitter
from fastcmv._compiler.frame import Argument, Shape, Slot
from fastcmv._compiler.packs.functions import on_packs
from fastcmv._compiler.packs.kinds import FLOATS, VECTOR, WIDTH, PackArray, view_of
from fastcmv._numba.structs import WORD


class PackEmitter(Emitter):
    width = WIDTH

    def _compiled(self, bound: Bound) -> Any:
        return on_packs(bound)

    def _rows(self, kind: PackArray, data: Any, row: Any, shape: Shape) -> Any:
        """The tile's own rows serve as the array, with no copy."""
        first, lengths = self._cell(data, row), [*map(WORD, shape or (1,))]
        return view_of(self._context, self._builder, kind, first, lengths, self._tile)._getvalue()

    def _argument(self, argument: Argument, kind: Any) -> Any:
        if not (isinstance(argument, Slot) and argument.varies):
            return super()._argument(argument, kind)
        data, row = self._field(argument.field), WORD(argument.offset)
        if argument.shape:
            return self._rows(kind, data, row, argument.shape)
        place = self._builder.bitcast(self._cell(data, row), VECTOR.as_pointer())
        return self._builder.load(place, align=8)

    def _open_out(self, bound: Bound, kind: Any, row: Any) -> Any:
        with cgutils.for_range(self._builder, WORD(bound.size)) as loop:
            zero = self._context.get_constant(types.float64, 0.0)
            self._store_number(zero, types.float64, self._builder.add(row, loop.index))
        return self._rows(kind, self._out, row, bound.shape)

    def _close_out(self, bound: Bound, kind: Any, out: Any, row: Any) -> None:
        """It was written in place."""

    def _store_number(self, value: Any, kind: Any, row: Any) -> None:
        place = self._builder.bitcast(self._cell(self._out, row), VECTOR.as_pointer())
        self._builder.store(self._context.cast(self._builder, value, kind, FLOATS), place, align=8)
