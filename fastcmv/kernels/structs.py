"""Mutable records that Python and compiled code share, and calls through addresses.

A phase of the engine takes one pointer in place of dozens of arrays, so it compiles quickly and
costs about a microsecond to call from Python.
"""

import functools
import typing
from struct import Struct as Layout
from typing import Any, ClassVar

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    NativeValue,
    infer_getattr,
    intrinsic,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    unbox,
)

from fastcmv.kernels.arrays import data_address

WORD = ir.IntType(64)
_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean}


class StructType(types.Type):
    """A pointer to 8-byte words: one for a scalar, the address and the shape for an array."""

    def __init__(self, name: str, fields: dict[str, Any]) -> None:
        super().__init__(name)
        self.fields, self.offsets, self.words = fields, {}, 0
        for field, kind in fields.items():
            self.offsets[field] = self.words
            self.words += 1 + getattr(kind, "ndim", 0)


def _numba_type(hint: Any) -> Any:
    if typing.get_origin(hint) is typing.Annotated:
        dtype, ndim = hint.__metadata__
        return types.Array(numba.from_dtype(np.dtype(dtype)), ndim, "C")
    if typing.get_origin(hint) is list:
        return types.Array(_numba_type(*typing.get_args(hint)), 1, "C")
    return _SCALARS.get(hint) or hint._numba_type_


class Struct:
    """Base of a record whose annotated fields are read and written alike on both sides.

    A field is an int, float or bool, an array (``Floats2`` and so on), another Struct or a list of
    them. Fields start as zeros and empty arrays. The Python object owns the arrays: compiled code
    only borrows them, and Python does not see an array field that compiled code points elsewhere.
    A subclass begins with the fields of its base, so it may stand in a field of the base's type.
    """

    _numba_type_: ClassVar[StructType] = StructType("Struct", {})

    def __init_subclass__(cls) -> None:
        own = {name: _numba_type(hint) for name, hint in cls.__annotations__.items()}
        fields = cls._numba_type_.fields | own
        cls._numba_type_ = StructType(f"{cls.__module__}.{cls.__qualname__}", fields)
        for name, kind in own.items():
            setattr(cls, name, _python_field(name, kind, cls._numba_type_.offsets[name]))

    def __init__(self, **values: Any) -> None:
        memory = np.zeros(self._numba_type_.words + 8, np.int64)  # no cache line is shared
        self._address: int = data_address(memory)
        self._integers: Any = memory.data
        self._floats: Any = memory.view(np.float64).data
        self._held: dict[str, Any] = {}
        for name, value in values.items():
            getattr(type(self), name).fset(self, value)

    def __reduce__(self) -> Any:
        raise TypeError(f"a {type(self).__name__} holds addresses, so it cannot be copied")


def _python_field(name: str, kind: Any, at: int) -> property:
    if kind == types.float64:
        return property(lambda s: s._floats[at], lambda s, v: s._floats.__setitem__(at, v))
    if kind in _SCALARS.values():
        cast = bool if kind == types.boolean else int
        return property(
            lambda s: cast(s._integers[at]), lambda s, v: s._integers.__setitem__(at, int(v))
        )
    of_structs = isinstance(getattr(kind, "dtype", None), StructType)
    dtype = np.dtype(np.int64 if of_structs else str(getattr(kind, "dtype", "int64")))

    pack = Layout(f"{1 + getattr(kind, 'ndim', 0)}q").pack_into

    def link(struct: Struct, value: Struct) -> None:
        struct._held[name], struct._integers[at] = (value,), value._address

    def store(struct: Struct, value: Any) -> None:
        array = np.array([item._address for item in value], dtype) if of_structs else value
        if array.dtype != dtype or array.ndim != kind.ndim or not array.flags.c_contiguous:
            raise TypeError(f"{name} must be a contiguous {kind.ndim}-D array of {dtype}")
        struct._held[name] = value, array
        pack(struct._integers, 8 * at, data_address(array), *array.shape)

    return property(lambda s: s._held[name][0], link if isinstance(kind, StructType) else store)


@register_model(StructType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: StructType) -> None:
        super().__init__(manager, kind, WORD.as_pointer())


@unbox(StructType)
def _unbox(kind: StructType, value: Any, c: Any) -> Any:
    address = c.pyapi.object_getattr_string(value, "_address")
    pointer = c.builder.bitcast(c.pyapi.long_as_voidptr(address), WORD.as_pointer())
    c.pyapi.decref(address)
    return NativeValue(pointer)


@infer_getattr
class _Fields(AttributeTemplate):
    key = StructType

    def generic_resolve(self, kind: StructType, name: str) -> Any:
        return kind.fields.get(name)


def _slot(builder: Any, struct: Any, offset: int, holding: Any) -> Any:
    return builder.bitcast(builder.gep(struct, [WORD(offset)]), holding.as_pointer())


def borrow_array(context: Any, builder: Any, kind: Any, data: Any, shape: list[Any]) -> Any:
    """Emit a C-ordered array over memory that something else owns."""
    itemsize = WORD(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
    strides = [functools.reduce(builder.mul, shape[i + 1 :], itemsize) for i in range(kind.ndim)]
    array = context.make_array(kind)(context, builder)
    array.data, array.itemsize = data, itemsize
    array.nitems = functools.reduce(builder.mul, shape, WORD(1))
    array.shape = cgutils.pack_array(builder, shape, WORD)
    array.strides = cgutils.pack_array(builder, strides, WORD)
    return array._getvalue()


@lower_getattr_generic(StructType)
def load_field(context: Any, builder: Any, kind: StructType, struct: Any, name: str) -> Any:
    """Emit a read of ``struct.name``."""
    field, at = kind.fields[name], kind.offsets[name]
    if field == types.boolean:
        return cgutils.is_not_null(builder, builder.load(_slot(builder, struct, at, WORD)))
    if not isinstance(field, types.Array):
        return builder.load(_slot(builder, struct, at, context.get_value_type(field)))
    data = builder.load(_slot(builder, struct, at, context.get_data_type(field.dtype).as_pointer()))
    shape = [builder.load(_slot(builder, struct, at + 1 + i, WORD)) for i in range(field.ndim)]
    return borrow_array(context, builder, field, data, shape)


def store_field(
    context: Any, builder: Any, kind: StructType, struct: Any, name: str, value: Any
) -> None:
    """Emit ``struct.name = value``."""
    field, at = kind.fields[name], kind.offsets[name]
    if isinstance(field, types.Array):
        array = context.make_array(field)(context, builder, value)
        words = [array.data, *cgutils.unpack_tuple(builder, array.shape)]
    else:
        words = [builder.zext(value, WORD) if field == types.boolean else value]
    for offset, word in enumerate(words, at):
        builder.store(word, _slot(builder, struct, offset, word.type))


@lower_setattr_generic(StructType)
def _assign(context: Any, builder: Any, signature: Any, arguments: Any, name: str) -> None:
    (kind, given), (struct, value) = signature.args, arguments
    value = context.cast(builder, value, given, kind.fields[name])
    store_field(context, builder, kind, struct, name, value)


@functools.cache
@global_compiler_lock  # asking for an address makes LLVM finish whatever it has been given
def address_of(dispatcher: Any, *argument_types: Any) -> int:
    """Compile a function, or load it from the cache, and say where its machine code begins."""
    dispatcher = dispatcher._numba_type_.dispatcher  # as a compiled caller would see it
    if argument_types not in dispatcher.overloads:
        dispatcher.compile(argument_types)
    compiled = dispatcher.overloads[argument_types]
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)


def emit_call(context: Any, builder: Any, address: Any, kinds: Any, values: Any) -> None:
    """Emit a call of the compiled procedure at ``address``, passing its exceptions on."""
    convention = context.call_conv
    function_type = convention.get_function_type(types.none, kinds)
    function = builder.inttoptr(address, function_type.as_pointer())
    status, _ = convention.call_function(builder, function, types.none, kinds, values)
    with cgutils.if_unlikely(builder, status.is_error):
        convention.return_status_propagate(builder, status)


@intrinsic
def call(_: Any, address: Any, *kinds: Any) -> Any:
    """``call(address, a, b)`` runs the procedure that `address_of` found for those very types."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values = cgutils.unpack_tuple(builder, arguments[1])
        emit_call(context, builder, arguments[0], tuple(signature.args[1]), values)

    return types.none(types.int64, types.StarArgTuple.from_types(kinds)), generate


def emit_struct(builder: Any, kind: StructType) -> Any:
    """Emit a zeroed struct that lives until the current function returns."""
    words = cgutils.alloca_once(builder, ir.ArrayType(WORD, kind.words), zfill=True)
    return builder.bitcast(words, WORD.as_pointer())


class Task(Struct):
    """A struct that carries its own procedure: ``call(task.procedure, task)`` runs it.

    The caller is compiled without knowing the procedure, and a run loads only those that it uses.
    """

    procedure: int

    def __init__(self, procedure: Any, **values: Any) -> None:
        super().__init__(procedure=address_of(procedure, self._numba_type_), **values)
