"""Operations that the kernels need and Numba does not offer, written as LLVM instructions."""

import functools
import math
import platform
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.imputils import impl_ret_borrowed
from numba.extending import intrinsic

from fastcmv._numba.compat import cpu_features
from fastcmv._numba.procedures import WORD
from fastcmv._numba.structs import borrow_array

# Floating point


def _bitcast(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))


@intrinsic
def bits(_: Any, x: Any) -> Any:
    """The bits of a float, as an unsigned integer of the same width."""
    return {types.float32: types.uint32, types.float64: types.uint64}[x](x), _bitcast


@intrinsic
def from_bits(_: Any, word: Any) -> Any:
    """The float32 or float64 with the bits of a 32-bit or 64-bit integer."""
    return {32: types.float32, 64: types.float64}[word.bitwidth](word), _bitcast


@intrinsic
def where(typing: Any, condition: Any, a: Any, b: Any) -> Any:
    """``a if condition else b``, with no branch."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        chosen = builder.select(*arguments)
        # In a scalar loop LLVM might otherwise turn it back into a branch.
        chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
        return chosen

    common = typing.unify_types(a, b)
    return common(types.boolean, common, common), generate


def _has_fma(context: Any) -> bool:
    """Whether the CPU fuses a multiply and an add. If not, LLVM would call libm's slow `fma`."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")  # other 64-bit CPUs always do
    return not is_x86 or "+fma" in cpu_features(context).split(",")


def _emit_multiply_add(context: Any, builder: Any, a: Any, b: Any, c: Any) -> Any:
    """Emit ``a * b + c``: one instruction if the CPU has it, and else two."""
    return builder.fma(a, b, c) if _has_fma(context) else builder.fadd(builder.fmul(a, b), c)


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """``a * b + c`` in the fastest way, for where the product may be rounded or not."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_multiply_add(context, builder, *arguments)

    real = typing.unify_types(a, b, c)
    return real(real, real, real), generate


def _emit_halves(builder: Any, x: Any) -> tuple[Any, Any]:
    """Emit two floats of 26 bits that sum to ``x``. The product of two such is exact."""
    rounded = builder.add(builder.bitcast(x, WORD), WORD(2**26))
    high = builder.bitcast(builder.and_(rounded, WORD(-(2**27))), x.type)
    return high, builder.fsub(x, high)


def _emit_software_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """Emit ``a * b + c`` plus what its two roundings lost, by Dekker's product and Knuth's sum."""
    product = builder.fmul(a, b)
    a_high, a_low = _emit_halves(builder, a)
    b_high, b_low = _emit_halves(builder, b)
    product_lost = builder.fsub(builder.fmul(a_high, b_high), product)
    for factors in ((a_high, b_low), (a_low, b_high), (a_low, b_low)):
        product_lost = builder.fadd(product_lost, builder.fmul(*factors))

    total = builder.fadd(product, c)
    c_kept = builder.fsub(total, product)
    product_kept = builder.fsub(total, c_kept)
    sum_lost = builder.fadd(builder.fsub(product, product_kept), builder.fsub(c, c_kept))

    lost = builder.fadd(sum_lost, product_lost)
    # Adding a zero could change the sign of a zero, and beside an infinity `lost` is NaN.
    matters = builder.fcmp_ordered("!=", lost, lost.type(0))
    return builder.select(matters, builder.fadd(total, lost), total)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """``a * b + c`` in float64, for where the product must not be rounded.

    Without the instruction it takes about 25 others, which vectorise too.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if _has_fma(context):
            return builder.fma(*arguments)
        return _emit_software_fma(builder, *arguments)

    return types.float64(types.float64, types.float64, types.float64), generate


@intrinsic
def horner(_: Any, x: Any, coefficients: Any) -> Any:
    """The polynomial with a tuple of coefficients, highest power first, in the precision of x."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total, *rest = (
            context.cast(builder, builder.extract_value(arguments[1], i), kind, x)
            for i, kind in enumerate(coefficients)
        )
        for coefficient in rest:
            total = _emit_multiply_add(context, builder, total, arguments[0], coefficient)
        return total

    return x(x, coefficients), generate


# Memory

_LINE_WORDS = 8  # in a cache line
CARVING_SLACK = 2 * _LINE_WORDS
"""The most words that `carve` takes beyond the array itself."""


@intrinsic(prefer_literal=True)
def stack_floats(_: Any, size: Any) -> Any:
    """A pointer to a constant number of floats, which live until the calling function returns."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        real = context.get_value_type(types.float64)
        return cgutils.alloca_once(builder, real, size.literal_value)

    return types.CPointer(types.float64)(size), generate


def stack_array(*shape: int) -> Any:
    """An intrinsic that gives an array of floats, alive until the calling function returns."""
    kind = types.Array(types.float64, len(shape), "C")

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = cgutils.alloca_once(builder, context.get_value_type(kind.dtype), math.prod(shape))
        data.align = 8 * _LINE_WORDS
        return borrow_array(context, builder, kind, data, [*map(WORD, shape)])

    return intrinsic(lambda _: (kind(), generate))


def struct_view(struct_class: Any) -> Any:
    """An intrinsic that views the start of an array as a Struct of this class."""

    @intrinsic
    def view(_: Any, array: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            data = context.make_array(array)(context, builder, arguments[0]).data
            return builder.bitcast(data, WORD.as_pointer())

        return struct_class._numba_type_(array), generate

    return view


@intrinsic
def carve(_: Any, struct: Any, start: Any, like: Any, shape: Any) -> Any:
    """An array of the type of ``like``, ``start`` words after a `struct_view`, and the next start.

    More than a cache line is left free after it, so that no two arrays share one.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        base, first_word, _, dimensions = arguments
        item = context.get_data_type(like.dtype)
        data = builder.bitcast(builder.gep(base, [first_word]), item.as_pointer())
        sizes = cgutils.unpack_tuple(builder, dimensions)
        n_bytes = functools.reduce(builder.mul, sizes, WORD(context.get_abi_sizeof(item)))
        whole_lines = builder.udiv(n_bytes, WORD(8 * _LINE_WORDS))
        words = builder.add(builder.mul(whole_lines, WORD(_LINE_WORDS)), WORD(CARVING_SLACK))
        array = borrow_array(context, builder, like, data, sizes)
        end = builder.add(first_word, words)
        return context.make_tuple(builder, signature.return_type, [array, end])

    return types.Tuple([like, types.int64])(struct, types.int64, like, shape), generate


# Types and calls


def _with_floats(kind: Any) -> Any:
    if isinstance(kind, types.BaseTuple):
        return types.Tuple([_with_floats(item) for item in kind])
    return types.float64 if isinstance(kind, types.Number | types.Boolean) else kind


@intrinsic
def cast_to_floats(_: Any, value: Any) -> Any:
    """Numbers and nested tuples in float64: a tuple that mixes types cannot be indexed."""
    floats = _with_floats(value)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return impl_ret_borrowed(context, builder, floats, arguments[0])

    return floats(floats), generate


def _emit_call(context: Any, builder: Any, function: Any, kinds: Any, values: Any) -> Any:
    callee = context.typing_context.resolve_value_type(function)
    signature = context.typing_context.resolve_function_type(callee, kinds, {})
    return context.get_function(callee, signature)(builder, values)


def unrolled_sum(
    term: Any, item: Any, length: Any, fixed_length: Callable[..., int | None], mismatch: str
) -> Any:
    """An intrinsic of a tuple (a, b, ...) that sums term(item(a, i), item(b, i), ...) over i.

    There are n = ``length(a, 1)`` terms, and ``length(b, n)`` must be n too, or it raises
    ``ValueError(mismatch)``. If ``fixed_length`` can tell n from the types, the sum is unrolled:
    LLVM would leave a long term in a loop, and it vectorises no loop that holds another.
    """

    @intrinsic
    def total(_: Any, sequences: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            call = functools.partial(_emit_call, context, builder)
            pairs = list(zip(sequences, cgutils.unpack_tuple(builder, arguments[0]), strict=True))
            result = cgutils.alloca_once_value(builder, context.get_constant(types.float64, -0.0))

            def of_each(function: Any, integer: Any) -> list[Any]:
                return [call(function, (kind, types.intp), (one, integer)) for kind, one in pairs]

            def add_term(i: Any) -> None:
                addend = call(term, (types.float64,) * len(pairs), of_each(item, i))
                builder.store(builder.fadd(builder.load(result), addend), result)

            count = of_each(length, cgutils.intp_t(1))[0]
            for found in of_each(length, count):
                with cgutils.if_unlikely(builder, builder.icmp_signed("!=", found, count)):
                    context.call_conv.return_user_exc(builder, ValueError, (mismatch,))
            fixed = fixed_length(*sequences)
            if fixed is None:
                with cgutils.for_range(builder, count) as loop:
                    add_term(loop.index)
            else:
                for i in range(fixed):
                    add_term(cgutils.intp_t(i))
            return builder.load(result)

        return types.float64(sequences), generate

    return total
