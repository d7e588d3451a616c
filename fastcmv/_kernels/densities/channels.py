"""Arguments that are one number, or a number for each channel in a tuple, a list or an array."""

import functools
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.imputils import impl_ret_borrowed
from numba.extending import intrinsic, overload

from fastcmv._numba.jit import OPTIONS

_READS_LISTS = {**OPTIONS, "forceinline": True}  # which needs reference counts
INLINED = {**_READS_LISTS, "_nrt": False}
MISMATCH = "logpdf: each parameter must be one number, or one number for each channel of y"


def _is_number(kind: Any) -> bool:
    return isinstance(kind, types.Number | types.Boolean)


def fixed_length(y: Any, *others: Any) -> int | None:
    """The number of channels, if the types tell it."""
    tuples = (len(kind) for kind in (y, *others) if isinstance(kind, types.BaseTuple))
    return 1 if _is_number(y) else next(tuples, None)


def _with_floats(kind: Any) -> Any:
    if isinstance(kind, types.BaseTuple):
        return types.Tuple([_with_floats(item) for item in kind])
    return types.float64 if _is_number(kind) else kind


@intrinsic
def as_floats(_: Any, value: Any) -> Any:
    """Numbers and nested tuples in float64: a tuple that mixes types cannot be indexed."""
    floats = _with_floats(value)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return impl_ret_borrowed(context, builder, floats, args[0])

    return floats(floats), generate


def channel(value: Any, i: int) -> Any:
    """Item i of a sequence as a float, or the number itself. Compiled code only."""


def length(value: Any, of_number: int) -> Any:
    """The length of a sequence, or ``of_number``. Compiled code only."""


@overload(channel, jit_options=_READS_LISTS, strict=False)
def _channel(value: Any, i: Any) -> Any:
    if _is_number(value):
        return lambda value, i: as_floats(value)
    if isinstance(value, types.Array) and value.ndim != 1:
        raise TypingError(MISMATCH)
    return lambda value, i: as_floats(as_floats(value)[i])


@overload(length, jit_options=_READS_LISTS, strict=False)
def _length(value: Any, of_number: Any) -> Any:
    if _is_number(value):
        return lambda value, of_number: of_number
    return lambda value, of_number: len(value)


def _emit_call(context: Any, builder: Any, function: Any, kinds: Any, values: Any) -> Any:
    callee = context.typing_context.resolve_value_type(function)
    signature = context.typing_context.resolve_function_type(callee, kinds, {})
    return context.get_function(callee, signature)(builder, values)


@functools.cache
def summed(density: Any) -> Any:
    """An intrinsic that adds ``density`` over the channels of a tuple (y, *parameters).

    A length that the types tell is unrolled here. LLVM would leave so long a body in a loop, and
    it vectorises no loop over particles that holds another loop.
    """

    @intrinsic
    def total(_: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            call = functools.partial(_emit_call, context, builder)
            pairs = list(zip(arguments, cgutils.unpack_tuple(builder, args[0]), strict=True))

            def each(function: Any, integer: Any) -> list[Any]:
                return [call(function, (kind, types.intp), (v, integer)) for kind, v in pairs]

            def add_channel(i: Any) -> None:
                term = call(density, (types.float64,) * len(pairs), each(channel, i))
                builder.store(builder.fadd(builder.load(result), term), result)

            result = cgutils.alloca_once_value(builder, context.get_constant(types.float64, -0.0))
            fixed = fixed_length(*arguments)
            count = each(length, cgutils.intp_t(1))[0]
            for found in each(length, count):
                with cgutils.if_unlikely(builder, builder.icmp_signed("!=", found, count)):
                    context.call_conv.return_user_exc(builder, ValueError, (MISMATCH,))
            if fixed is None:
                with cgutils.for_range(builder, count) as loop:
                    add_channel(loop.index)
            for i in range(fixed or 0):
                add_channel(cgutils.intp_t(i))
            return builder.load(result)

        return types.float64(arguments), generate

    return total
