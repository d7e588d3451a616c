"""Mutable records that Python and compiled code share.

A phase of the engine takes one pointer in place of dozens of arrays, so it compiles quickly and
costs about a microsecond to call from Python.
"""

import collections.abc
import functools
import typing
from struct import Struct as Layout
from typing import Any, ClassVar

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import (
    NativeValue,
    infer_getattr,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    unbox,
)

from fastcmv._numba.arrays import data_address
from fastcmv._numba.compat import AttributeTemplate, value_of
from fastcmv._numba.procedures import WORD, ProcedureType

_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean}
_CACHE_LINE = 8  # words


class StructType(types.Type):
    """A pointer to 8-byte words: one for a scalar, the address and the shape for an array."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.bases: tuple[StructType, ...] = ()
        self.fields: dict[str, Any] = {}
        self.offsets: dict[str, int] = {}
        self.words = 0

    def lay_out(self, base: "StructType", own_fields: dict[str, Any]) -> None:
        self.bases = (base, *base.bases)
        self.fields = base.fields | own_fields
        self.words = 0
        for field, kind in self.fields.items():
            self.offsets[field] = self.words
            self.words += 2 if isinstance(kind, ProcedureType) else 1 + getattr(kind, "ndim", 0)

    def __reduce__(self) -> Any:
        """By name, since a struct's procedures may take the struct. Numba interns its types."""
        return StructType, (self.name,)


def _numba_type(hint: Any, owner: type["Struct"]) -> Any:
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if origin is typing.Annotated:
        dtype, ndim = hint.__metadata__
        return types.Array(numba.from_dtype(np.dtype(dtype)), ndim, "C")
    if origin is list:
        return types.Array(_numba_type(arguments[0], owner), 1, "C")
    if origin is collections.abc.Callable:
        return ProcedureType(tuple(_numba_type(each, owner) for each in arguments[0]))
    if _is_optional(hint):
        return _numba_type(arguments[0], owner)
    if hint == owner.__name__:
        return owner._numba_type_
    return _SCALARS.get(hint) or hint._numba_type_


def _is_optional(hint: Any) -> bool:
    return type(None) in typing.get_args(hint)


class Struct:
    """Base of a record whose annotated fields are read and written alike on both sides.

    A field is an int, float or bool, an array (``Floats2`` and so on), another Struct, a procedure
    (see `procedures`), or a list of Structs or of procedures. Fields start as zeros and empty
    arrays, but a procedure must be given unless it is annotated with ``| None``.

    The Python object owns the arrays: compiled code only borrows them, and Python does not see an
    array field that compiled code points elsewhere. A subclass begins with the fields of its base,
    so it may stand in a field of the base's type.
    """

    _numba_type_: ClassVar[StructType] = StructType("Struct")
    _required: ClassVar[frozenset[str]] = frozenset()

    def __init_subclass__(cls) -> None:
        base = cls._numba_type_
        cls._numba_type_ = StructType(f"{cls.__module__}.{cls.__qualname__}")
        hints = cls.__annotations__
        own = {name: _numba_type(hint, cls) for name, hint in hints.items()}
        if repeated := own.keys() & base.fields.keys():
            raise TypeError(f"{cls.__name__} declares {repeated} again, which its base has")
        cls._numba_type_.lay_out(base, own)
        for name, kind in own.items():
            if isinstance(kind, ProcedureType) and not _is_optional(hints[name]):
                cls._required |= {name}
            setattr(cls, name, _python_field(name, kind, cls._numba_type_.offsets[name]))

    def __init__(self, **values: Any) -> None:
        if not self._required <= values.keys():
            missing = ", ".join(sorted(self._required - values.keys()))
            raise TypeError(f"a {type(self).__name__} needs its procedures: {missing}")
        memory = np.zeros(self._numba_type_.words + _CACHE_LINE, np.int64)  # no line is shared
        self._address: int = data_address(memory)
        self._integers: Any = memory.data
        self._floats: Any = memory.view(np.float64).data
        self._held: dict[str, Any] = {}
        for name, value in values.items():
            getattr(type(self), name).fset(self, value)

    def __reduce__(self) -> Any:
        raise TypeError(f"a {type(self).__name__} holds addresses, so it cannot be copied")


def _python_field(name: str, kind: Any, at: int) -> property:
    """How Python reads and writes the field that begins at word ``at``."""
    if kind == types.float64:
        return property(lambda s: s._floats[at], lambda s, v: s._floats.__setitem__(at, v))
    if kind in _SCALARS.values():
        cast = bool if kind == types.boolean else int
        return property(
            lambda s: cast(s._integers[at]), lambda s, v: s._integers.__setitem__(at, int(v))
        )
    if isinstance(kind, ProcedureType):
        return _procedure_field(name, kind, at)
    if isinstance(kind, StructType):
        return _struct_field(name, kind, at)
    if isinstance(kind.dtype, StructType | ProcedureType):
        return _list_field(name, kind.dtype, at)
    return _array_field(name, kind, at)


def _address_as(kind: StructType, value: Struct) -> int:
    given = value._numba_type_
    if given is not kind and kind not in given.bases:
        raise TypeError(f"a {given} cannot stand for a {kind}")
    return value._address


def _struct_field(name: str, kind: StructType, at: int) -> property:
    def store(struct: Struct, value: Struct) -> None:
        struct._integers[at] = _address_as(kind, value)
        struct._held[name] = value

    return property(lambda struct: struct._held[name], store)


def _procedure_field(name: str, kind: ProcedureType, at: int) -> property:
    def store(struct: Struct, value: Any) -> None:
        if value is None and name in struct._required:
            raise TypeError(f"a {type(struct).__name__} needs its procedures: {name}")
        struct._integers[at], struct._integers[at + 1] = kind.words_of(value)
        struct._held[name] = value

    return property(lambda struct: struct._held.get(name), store)


def _list_field(name: str, item: Any, at: int) -> property:
    """Python reads it as a tuple, since compiled code would not see an item that was appended."""
    words_of = getattr(item, "words_of", functools.partial(_address_as, item))

    def store(struct: Struct, values: Any) -> None:
        words = np.array([words_of(value) for value in values], np.int64)
        struct._integers[at] = data_address(words)
        struct._integers[at + 1] = len(words)
        struct._held[name] = tuple(values), words

    return property(lambda struct: struct._held.get(name, [()])[0], store)


def _array_field(name: str, kind: Any, at: int) -> property:
    dtype = np.dtype(str(kind.dtype))
    pack = Layout(f"{1 + kind.ndim}q").pack_into

    def store(struct: Struct, array: Any) -> None:
        if array.dtype != dtype or array.ndim != kind.ndim or not array.flags.c_contiguous:
            raise TypeError(f"{name} must be a contiguous {kind.ndim}-D array of {dtype}")
        pack(struct._integers, 8 * at, data_address(array), *array.shape)
        struct._held[name] = array

    return property(lambda struct: struct._held[name], store)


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
    array.data = data
    array.itemsize = itemsize
    array.nitems = functools.reduce(builder.mul, shape, WORD(1))
    array.shape = cgutils.pack_array(builder, shape, WORD)
    array.strides = cgutils.pack_array(builder, strides, WORD)
    return value_of(array)


@lower_getattr_generic(StructType)
def load_field(context: Any, builder: Any, kind: StructType, struct: Any, name: str) -> Any:
    """Emit a read of ``struct.name``."""
    field = kind.fields[name]
    at = kind.offsets[name]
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
    field = kind.fields[name]
    at = kind.offsets[name]
    if isinstance(field, types.Array):
        array = context.make_array(field)(context, builder, value)
        words = [array.data, *cgutils.unpack_tuple(builder, array.shape)]
    else:
        words = [builder.zext(value, WORD) if field == types.boolean else value]
    for offset, word in enumerate(words, at):
        builder.store(word, _slot(builder, struct, offset, word.type))


@lower_setattr_generic(StructType)
def _assign(context: Any, builder: Any, signature: Any, arguments: Any, name: str) -> None:
    kind, given = signature.args
    struct, value = arguments
    value = context.cast(builder, value, given, kind.fields[name])
    store_field(context, builder, kind, struct, name, value)


def emit_struct(builder: Any, kind: StructType) -> Any:
    """Emit a zeroed struct that lives until the current function returns."""
    words = cgutils.alloca_once(builder, ir.ArrayType(WORD, kind.words), zfill=True)
    return builder.bitcast(words, WORD.as_pointer())
