"""For a stand-in that picks, by the types of its arguments, which function to call."""

from collections.abc import Sequence
from typing import Any

from numba import types
from numba.core import cgutils


class Callee:
    """A function, resolved for arguments of some kinds."""

    def __init__(self, typing: Any, function: Any, kinds: Sequence[Any]) -> None:
        self._target = typing.resolve_value_type(function)
        self._signature = typing.resolve_function_type(self._target, tuple(kinds), {})
        self.result = self._signature.return_type

    def emit(self, context: Any, builder: Any, values: Sequence[Any], kinds: Sequence[Any]) -> Any:
        *plain, last = self._signature.args
        starred = isinstance(last, types.StarArgTuple | types.StarArgUniTuple)
        wanted = [*plain, *last] if starred else [*plain, last]
        arguments = [
            context.cast(builder, *each) for each in zip(values, kinds, wanted, strict=False)
        ]
        arguments += [context.get_dummy_value() for _ in wanted[len(values) :]]  # left out
        if starred:
            arguments[len(plain) :] = [context.make_tuple(builder, last, arguments[len(plain) :])]
        return context.get_function(self._target, self._signature)(builder, arguments)


def forward(
    typing: Any, function: Any, kinds: Sequence[Any], as_kinds: Sequence[Any] | None = None
) -> Any:
    """What an ``intrinsic`` of ``*kinds`` returns in order to call ``function``.

    Unlike an ``overload`` it compiles no function of its own.
    """
    callee = Callee(typing, function, as_kinds or kinds)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return callee.emit(context, builder, cgutils.unpack_tuple(builder, arguments[0]), kinds)

    return callee.result(types.StarArgTuple.from_types(kinds)), generate
