"""What the functions are made of: instructions that Numba does not expose, and exact arithmetic."""

from typing import Any

from numba import types
from numba.extending import intrinsic

from fastcmv._numba.jit import kernel

unfused = kernel(forceinline=True, fastmath=False)
"""As ``inlined``, but only ``fma`` fuses, so that rounding errors can be recovered."""

ROUNDER = 1.5 * 2.0**52
"""Adding this rounds a float to an integer, and leaves the integer in the sum's lowest bits."""


def _bitcast(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.bitcast(args[0], context.get_value_type(signature.return_type))


@intrinsic
def bits(_: Any, x: Any) -> Any:
    """The bits of a float, as an unsigned integer of the same width."""
    return {types.float32: types.uint32, types.float64: types.uint64}[x](x), _bitcast


@intrinsic
def from_bits(_: Any, word: Any) -> Any:
    """The float32 or float64 with the bits of a 32-bit or 64-bit integer."""
    return {32: types.float32, 64: types.float64}[word.bitwidth](word), _bitcast


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """``a * b + c`` with one rounding; in float32 if all three are float32."""
    real = typing.unify_types(a, b, c)
    return real(real, real, real), lambda context, builder, signature, args: builder.fma(*args)


@intrinsic
def where(typing: Any, condition: Any, a: Any, b: Any) -> Any:
    """``a if condition else b``, with no branch."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        chosen = builder.select(*args)
        # In a scalar loop LLVM might otherwise turn it back into a branch.
        chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
        return chosen

    common = typing.unify_types(a, b)
    return common(types.boolean, common, common), generate


@intrinsic
def horner(_: Any, x: Any, coefficients: Any) -> Any:
    """The polynomial with a tuple of coefficients, highest power first, in the precision of x."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total, *rest = (
            context.cast(builder, builder.extract_value(args[1], i), kind, x)
            for i, kind in enumerate(coefficients)
        )
        for coefficient in rest:
            total = builder.fma(total, args[0], coefficient)
        return total

    return x(x, coefficients), generate


@unfused
def clamp(x: float, low: float, high: float) -> float:
    """Keeps NaN."""
    x = where(x < low, low, x)
    return where(x > high, high, x)


@unfused
def add_exactly(large: float, small: float) -> tuple[float, float]:
    """The rounded sum, and what the rounding lost."""
    total = large + small
    return total, (large - total) + small


@unfused
def multiply_exactly(a: float, b: float) -> tuple[float, float]:
    """The rounded product, and what the rounding lost."""
    product = a * b
    return product, fma(a, b, -product)
