"""A matrix that all particles share times a vector of packs, in blocks that fit the registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastcmv._compiler.packs.kinds import WIDTH, repeated
from fastcmv._numba.jit import OPTIONS
from fastcmv._numba.structs import WORD

_ROWS = 6  # of the matrix at a time
_FUSE = list(OPTIONS["fastmath"])


@intrinsic
def fill_product(_: Any, *kinds: Any) -> Any:
    """``fill_product(out, matrix, vector, work)``. ``work`` is new, and as long as ``vector``."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values = cgutils.unpack_tuple(builder, arguments[0])
        arrays = zip(kinds, values, strict=True)
        _Product(context, builder, *(_Array(context, builder, *each) for each in arrays)).emit()

    return types.none(types.StarArgTuple.from_types(kinds)), generate


class _Array:
    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        self._context, self._builder, self.kind = context, builder, kind
        self._fields = context.make_array(kind)(context, builder, value)
        self.length = builder.extract_value(self._fields.shape, 0)

    def at(self, *index: Any) -> Any:
        return cgutils.get_item_pointer(
            self._context, self._builder, self.kind, self._fields, index
        )


class _Product:
    def __init__(self, context: Any, builder: Any, *arrays: _Array) -> None:
        self._context, self._builder = context, builder
        self._out, self._matrix, self._vector, self._work = arrays
        # The sums fill 24 of AVX-512's 32 registers, or 12 of AVX2's 16.
        lanes = 32 if "+avx512f" in context.codegen().magic_tuple()[2] else 8
        self._piece = ir.VectorType(ir.DoubleType(), lanes)

    def emit(self) -> None:
        builder, columns = self._builder, self._vector.length
        with cgutils.for_range(builder, WORD(WIDTH // self._piece.count)) as piece:
            with cgutils.for_range(builder, columns) as j:  # a tile's rows share few cache sets
                value = builder.load(self._of(self._vector.at(j.index), piece.index), align=8)
                builder.store(value, self._of(self._work.at(WORD(0)), j.index), align=8)
            rows = cgutils.for_range_slice(builder, WORD(0), self._out.length, WORD(_ROWS))
            with rows as (first, _):
                self._block(first, piece.index)

    def _of(self, pack: Any, piece: Any) -> Any:
        return self._builder.gep(self._builder.bitcast(pack, self._piece.as_pointer()), [piece])

    def _block(self, first: Any, piece: Any) -> None:
        """Rows past the last one repeat it."""
        builder, last = self._builder, self._builder.sub(self._out.length, WORD(1))
        rows = [builder.add(first, WORD(i)) for i in range(_ROWS)]
        rows = [builder.select(builder.icmp_signed("<", row, last), row, last) for row in rows]
        sums = [cgutils.alloca_once(builder, self._piece, zfill=True) for _ in rows]
        with cgutils.for_range(builder, self._vector.length) as j:
            values = builder.load(self._of(self._work.at(WORD(0)), j.index), align=8)
            for row, total in zip(rows, sums, strict=True):
                term = builder.fmul(self._entry(row, j.index), values, flags=_FUSE)
                builder.store(builder.fadd(builder.load(total), term, flags=_FUSE), total)
        for row, total in zip(rows, sums, strict=True):
            builder.store(builder.load(total), self._of(self._out.at(row), piece), align=8)

    def _entry(self, row: Any, column: Any) -> Any:
        context, builder, dtype = self._context, self._builder, self._matrix.kind.dtype
        entry = context.unpack_value(builder, dtype, self._matrix.at(row, column))
        number = context.cast(builder, entry, dtype, types.float64)
        return repeated(builder, number, self._piece.count)
