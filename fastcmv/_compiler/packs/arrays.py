"""NumPy's functions that make, reduce or rearrange arrays, for arrays of packs."""

import functools
import math
import operator
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload_method

from fastcmv import logpdf
from fastcmv._compiler.packs.branches import give_up_if_any
from fastcmv._compiler.packs.kinds import (
    FLAGS,
    FLOATS,
    WHOLES,
    WIDTH,
    Pack,
    PackArray,
    allocate,
    is_whole,
    repeated,
)
from fastcmv._compiler.packs.lifting import lifted, pack_jit, with_packs
from fastcmv._compiler.stand_ins import REAL, forward
from fastcmv._kernels.matrices import cholesky
from fastcmv._numba.compat import cpu_features, value_of
from fastcmv._numba.jit import INLINE, OPTIONS
from fastcmv._numba.structs import WORD

_ROWS = 6  # of a matrix at a time: more reuse each load, until the sums outgrow the registers
_FUSE = list(OPTIONS["fastmath"])

_unchecked = functools.partial(pack_jit, boundscheck=False, fastmath=OPTIONS["fastmath"])
_root = lifted(math.sqrt)


@functools.cache
def empty_of(item: Pack) -> Any:
    """``np.empty(shape)``, for packs of this kind."""

    @intrinsic
    def empty(_: Any, shape: Any) -> Any:
        lengths = list(shape) if isinstance(shape, types.BaseTuple) else [shape]
        if not (lengths and all(isinstance(length, types.Integer) for length in lengths)):
            return None
        kind = PackArray(item, len(lengths))

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            given = cgutils.unpack_tuple(builder, *arguments) if lengths != [shape] else arguments
            pairs = zip(given, lengths, strict=True)
            words = [context.cast(builder, *each, types.int64) for each in pairs]
            return value_of(allocate(context, builder, kind, words))

        return kind(shape), generate

    return empty


_empty = empty_of(FLOATS)


def _flattened(builder: Any, kind: Any, value: Any) -> list[tuple[Any, Any]]:
    if not isinstance(kind, types.BaseTuple):
        return [(value, kind)]
    items = zip(kind, cgutils.unpack_tuple(builder, value), strict=True)
    return [leaf for each in items for leaf in _flattened(builder, *each)]


def _nested_shape(kind: Any) -> Any:
    """The shape of nested tuples of numbers and packs, or None if they are anything else."""
    if not isinstance(kind, types.BaseTuple):
        return () if isinstance(kind, REAL) or kind in (FLOATS, WHOLES) else None
    rows = set(map(_nested_shape, kind))
    return (len(kind), *rows.pop()) if len(rows) == 1 and None not in rows else None


def _are_whole(kind: Any) -> bool:
    return all(map(_are_whole, kind)) if isinstance(kind, types.BaseTuple) else is_whole(kind)


@intrinsic
def _array(_: Any, items: Any) -> Any:
    if not (shape := _nested_shape(items)):
        return None
    kind = PackArray(WHOLES if _are_whole(items) else FLOATS, len(shape))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = allocate(context, builder, kind, [*map(WORD, shape)])
        for i, leaf in enumerate(_flattened(builder, items, arguments[0])):
            pack = context.cast(builder, *leaf, FLOATS)
            context.pack_value(builder, FLOATS, pack, builder.gep(array.data, [WORD(i)]))
        return value_of(array)

    return kind(items), generate


@_unchecked
def _zeros(shape: Any) -> Any:
    array = _empty(shape)
    array[...] = 0.0
    return array


@_unchecked
def _sum(vector: Any) -> Any:
    total = 0.0
    for i in range(len(vector)):
        total = total + vector[i]
    return total


@_unchecked
def _mean(vector: Any) -> Any:
    return _sum(vector) / len(vector)


def _extreme(pick: Any) -> Any:
    def reduce(vector: Any) -> Any:
        best = vector[0]
        for i in range(1, len(vector)):
            best = pick(best, vector[i])
        return best

    return pack_jit(reduce)


@_unchecked
def _roll(vector: Any, shift: int) -> Any:
    n = len(vector)
    out = _empty(n)
    at = shift % n
    for i in range(n):
        out[at] = vector[i]
        at = 0 if at + 1 == n else at + 1
    return out


@_unchecked
def _inner(a: Any, b: Any) -> Any:
    if len(a) != len(b):
        raise ValueError("incompatible array sizes for a product")
    total = 0.0
    for i in range(len(a)):
        total = total + a[i] * b[i]
    return total


@_unchecked
def _by_rows(matrix: Any, vector: Any) -> Any:
    out = _empty(len(matrix))
    for i in range(len(matrix)):
        out[i] = _inner(matrix[i], vector)
    return out


@intrinsic
def _fill_product(_: Any, *kinds: Any) -> Any:
    """``_fill_product(out, matrix, vector, work)``. ``work`` is new, and as long as ``vector``."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values = cgutils.unpack_tuple(builder, arguments[0])
        arrays = zip(kinds, values, strict=True)
        _Product(context, builder, *(_Array(context, builder, *each) for each in arrays)).emit()

    return types.none(types.StarArgTuple.from_types(kinds)), generate


class _Array:
    """Emits the addresses of an array's items."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        self._context = context
        self._builder = builder
        self.kind = kind
        self._fields = context.make_array(kind)(context, builder, value)
        self.length = builder.extract_value(self._fields.shape, 0)

    def at(self, *index: Any) -> Any:
        return cgutils.get_item_pointer(
            self._context, self._builder, self.kind, self._fields, index
        )


class _Product:
    """Emits a matrix that all particles share times a vector of packs.

    It takes `_ROWS` rows and one piece of each pack at a time, so that the sums stay in registers.
    """

    def __init__(self, context: Any, builder: Any, *arrays: _Array) -> None:
        self._context = context
        self._builder = builder
        self._out, self._matrix, self._vector, self._work = arrays
        # The sums fill 24 of AVX-512's 32 registers, or 12 of AVX2's 16.
        lanes = 32 if "+avx512f" in cpu_features(context) else 8
        self._piece = ir.VectorType(ir.DoubleType(), lanes)

    def emit(self) -> None:
        builder = self._builder
        columns = self._vector.length
        with cgutils.for_range(builder, WORD(WIDTH // self._piece.count)) as piece:
            # Copy the pieces side by side, since a tile's rows compete for the same cache sets.
            with cgutils.for_range(builder, columns) as j:
                value = builder.load(self._of(self._vector.at(j.index), piece.index), align=8)
                builder.store(value, self._of(self._work.at(WORD(0)), j.index), align=8)
            rows = cgutils.for_range_slice(builder, WORD(0), self._out.length, WORD(_ROWS))
            with rows as (first, _):
                self._block(first, piece.index)

    def _of(self, pack: Any, piece: Any) -> Any:
        return self._builder.gep(self._builder.bitcast(pack, self._piece.as_pointer()), [piece])

    def _block(self, first: Any, piece: Any) -> None:
        """Emit the rows from ``first`` on. Those past the matrix's end repeat its last row."""
        builder = self._builder
        last = builder.sub(self._out.length, WORD(1))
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
        context = self._context
        builder = self._builder
        dtype = self._matrix.kind.dtype
        entry = context.unpack_value(builder, dtype, self._matrix.at(row, column))
        number = context.cast(builder, entry, dtype, types.float64)
        return repeated(builder, number, self._piece.count)


@_unchecked
def _by_blocks(matrix: Any, vector: Any) -> Any:
    if matrix.shape[1] != len(vector):
        raise ValueError("incompatible array sizes for a product")
    out = _empty(len(matrix))
    _fill_product(out, matrix, vector, _empty(len(vector)))
    return out


@intrinsic
def _transform(typing: Any, *kinds: Any) -> Any:
    shared = not isinstance(kinds[0], PackArray) and isinstance(kinds[1], PackArray)
    return forward(typing, _by_blocks if shared else _by_rows, kinds)


_PRODUCTS: dict[Any, Any] = {
    (1, 1): _inner,
    (2, 1): _transform,
    (1, 2): _unchecked(lambda vector, matrix: _transform(matrix.T, vector)),
}


@intrinsic
def _product(typing: Any, *kinds: Any) -> Any:
    if all(getattr(kind, "dtype", None) in (FLAGS, types.boolean) for kind in kinds):
        return None  # NumPy's product of booleans is a boolean
    product = _PRODUCTS.get(tuple(getattr(kind, "ndim", 0) for kind in kinds))
    return product and forward(typing, product, kinds)


def _of_floats(kind: Any) -> bool:
    return isinstance(kind, PackArray) and kind.dtype == FLOATS


def _is_vector(kind: Any) -> bool:
    return _of_floats(kind) and kind.ndim == 1


_OF_VECTORS = {
    "sum": _sum,
    "mean": _mean,
    "max": _extreme(lifted(np.maximum)),
    "min": _extreme(lifted(np.minimum)),
    "copy": _unchecked(lambda vector: 1.0 * vector),
}


def _add_method(name: str, function: Any) -> None:
    @overload_method(PackArray, name, jit_options=INLINE, strict=False)
    def method(vector: Any) -> Any:
        return (lambda vector: function(vector)) if _is_vector(vector) else None


for _name, _function in _OF_VECTORS.items():
    _add_method(_name, _function)


@functools.cache
def summed_over_channels(density: Any) -> Any:
    """A function of `logpdf`. Unlike a ufunc, it stretches no vector of length one."""
    each = lifted(density, stretches=False)
    by_arity = {
        2: lambda y, a: _sum(each(y[:], a)),
        3: lambda y, a, b: _sum(each(y[:], a, b)),
        4: lambda y, a, b, c: _sum(each(y[:], a, b, c)),
    }
    total = _unchecked(by_arity[density.__code__.co_argcount])
    return with_packs(lifted(density, over_arrays=False), total, _is_vector)


@_unchecked
def _copy_to_packs(array: Any) -> Any:
    out = _empty(array.shape)
    for index in np.ndindex(array.shape):
        out[index] = array[index]
    return out


_plain_copy = numba.njit(**OPTIONS | INLINE)(lambda value: value.copy())


@intrinsic
def copy(typing: Any, *kinds: Any) -> Any:
    """``array.copy()``. Floats are copied in order to be changed, and so become packs."""
    floats = getattr(kinds[0], "dtype", None) == types.float64
    return forward(typing, _copy_to_packs if floats else _plain_copy, kinds)


_isnan = lifted(math.isnan)


@_unchecked
def _joint_normal(y: Any, mean: Any, cov: Any) -> Any:
    """`logpdf.multivariate_normal` for a covariance that all share, which is factored once."""
    errors = y - mean
    k = len(errors)
    if len(y) != len(mean):
        raise ValueError("y and mean differ in length")
    peak = logpdf.multivariate_normal(np.zeros(k), np.zeros(k), cov)  # which checks cov
    factor = np.empty((k, k))
    cholesky(factor, cov, 0.0)
    squares = 0.0
    for i in range(k):
        errors[i] = (errors[i] - _inner(factor[i, :i], errors[:i])) / factor[i, i]
        squares = squares + errors[i] * errors[i]
    density = peak - 0.5 * squares
    give_up_if_any(_isnan(density))  # perhaps a channel is missing
    return density


JOINT_NORMAL = with_packs(logpdf.multivariate_normal, _joint_normal)
JOINT_NORMAL.may_give_up = True
MATMUL = with_packs(operator.matmul, _product)
ARRAY_FUNCTIONS = {
    **{getattr(np, k): with_packs(getattr(np, k), v, _is_vector) for k, v in _OF_VECTORS.items()},
    sum: with_packs(sum, _sum, _is_vector),
    np.roll: with_packs(np.roll, _roll, _is_vector),
    np.linalg.norm: with_packs(
        np.linalg.norm, _unchecked(lambda v: _root(_inner(v, v))), _is_vector
    ),
    logpdf.multivariate_normal: JOINT_NORMAL,
    np.dot: with_packs(np.dot, _product),
    np.array: with_packs(np.array, _array),
    # What a function makes in order to fill it will be filled with packs.
    np.empty: _empty,
    np.zeros: _zeros,
    np.empty_like: with_packs(
        np.empty_like, _unchecked(lambda like: _empty(like.shape)), _of_floats
    ),
    np.zeros_like: with_packs(
        np.zeros_like, _unchecked(lambda like: _zeros(like.shape)), _of_floats
    ),
}
