"""The Numba types of a pack and of an array of packs."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_cast, models, register_model

from fastcmv._compiler.stand_ins import REAL
from fastcmv._kernels.draws.batch import WIDTH
from fastcmv._numba.compat import Conversion
from fastcmv._numba.structs import WORD, borrow_array

VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)
_UNALIGNED = ir.LiteralStructType([VECTOR], packed=True)  # LLVM would assume 512-byte alignment


class Pack(types.Type):
    """A float64, an integer or a boolean for each of 64 particles. All are held as doubles."""

    def __init__(self, scalar: Any) -> None:
        self.scalar = scalar
        super().__init__(f"pack({scalar})")

    def can_convert_from(self, typing: Any, other: Any) -> Any:
        takes_any = self == FLOATS and isinstance(other, (*REAL, Pack))
        return Conversion.safe if takes_any or (self == WHOLES and is_whole(other)) else None

    def unify(self, typing: Any, other: Any) -> Any:
        if self == FLAGS or not (isinstance(other, REAL) or other in (FLOATS, WHOLES)):
            return None
        return WHOLES if is_whole(self) and is_whole(other) else FLOATS


FLOATS = Pack(types.float64)
WHOLES = Pack(types.int64)  # counts that were drawn, and what ``int`` gives
FLAGS = Pack(types.boolean)


def is_whole(kind: Any) -> bool:
    return isinstance(getattr(kind, "scalar", kind), types.Integer)


class PackArray(types.Array):
    """Indexing, slicing, iteration and bounds checks are those of Numba's arrays."""

    def __init__(self, dtype: Pack, ndim: int, readonly: bool = False) -> None:
        name = f"{'readonly ' * readonly}packs({dtype.scalar}, {ndim}d)"
        super().__init__(dtype, ndim, "A", readonly, name)

    def copy(
        self, dtype: Any = None, ndim: Any = None, layout: Any = None, readonly: Any = None
    ) -> "PackArray":
        readonly = not self.mutable if readonly is None else readonly
        return PackArray(dtype or self.dtype, self.ndim if ndim is None else ndim, readonly)

    def unify(self, typing: Any, other: Any) -> Any:
        common = self.copy(readonly=True)
        same = isinstance(other, PackArray) and other.copy(readonly=True) == common
        return common if same else None


register_model(PackArray)(models.ArrayModel)


@register_model(Pack)
class _PackModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Pack) -> None:
        super().__init__(manager, kind, VECTOR)

    def get_data_type(self) -> Any:
        return _UNALIGNED

    def as_data(self, builder: Any, value: Any) -> Any:
        return builder.insert_value(_UNALIGNED(ir.Undefined), value, 0)

    def from_data(self, builder: Any, value: Any) -> Any:
        return builder.extract_value(value, 0)


def holds_packs(kind: Any) -> bool:
    if isinstance(kind, types.BaseTuple):
        return any(map(holds_packs, kind))
    return isinstance(kind, Pack | PackArray)


def repeated(builder: Any, number: Any, count: int) -> Any:
    """Emit a vector of so many copies of a number."""
    index = ir.IntType(32)
    blank = ir.VectorType(number.type, count)(ir.Undefined)
    first = builder.insert_element(blank, number, index(0))
    return builder.shuffle_vector(first, first, ir.VectorType(index, count)(None))


@lower_cast(types.Number, Pack)
@lower_cast(types.Boolean, Pack)
def _repeat(context: Any, builder: Any, given: Any, wanted: Pack, value: Any) -> Any:
    return repeated(builder, context.cast(builder, value, given, types.float64), WIDTH)


@lower_cast(Pack, Pack)
def _same_bits(context: Any, builder: Any, given: Pack, wanted: Pack, value: Any) -> Any:
    return value


def view_of(
    context: Any, builder: Any, kind: PackArray, data: Any, shape: list[Any], spacing: int
) -> Any:
    """Emit an array whose packs lie ``spacing`` doubles apart, as a structure to finish."""
    data = builder.bitcast(data, _UNALIGNED.as_pointer())
    array = context.make_array(kind)(
        context, builder, borrow_array(context, builder, kind, data, shape)
    )
    strides = [WORD(8 * spacing)]
    for length in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], length))
    array.strides = cgutils.pack_array(builder, strides, WORD)
    return array


def allocate(context: Any, builder: Any, kind: PackArray, shape: list[Any]) -> Any:
    """Emit a new array of packs, as a structure to finish. A negative length raises."""
    size = WORD(8 * WIDTH)
    for length in shape:
        with cgutils.if_unlikely(builder, builder.icmp_unsigned(">", length, WORD(2**24))):
            context.call_conv.return_user_exc(builder, ValueError, ("no array has this length",))
        size = builder.mul(size, length)
    memory = context.nrt.meminfo_alloc_aligned(builder, size, 64)
    array = view_of(context, builder, kind, context.nrt.meminfo_data(builder, memory), shape, WIDTH)
    array.meminfo = memory
    return array
