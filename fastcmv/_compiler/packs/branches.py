"""Branches on a pack, which it can take while all its particles agree.

Guards such as ``if abs(rate) < 1e-9`` nearly always do. Where particles disagree, the function
*gives up*: it ends with the status of a StopIteration, and its tile goes one particle at a time.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from fastcmv._compiler.checks import CheckingLower
from fastcmv._compiler.inspection import calls
from fastcmv._compiler.packs.kinds import FLAGS, VECTOR, holds_packs
from fastcmv._numba.compat import VariablesOnStack, function_llvm
from fastcmv._numba.jit import INLINE
from fastcmv._numba.structs import WORD

# Empty functions. A call of one shows in the optimised code that it may give up, and why.
AT_BRANCH = "fastcmv.give_up.at_branch"
_AT_SPECIAL_CASE = "fastcmv.give_up.at_special_case"


def reasons_to_give_up(compiled: Any) -> set[str]:
    return {AT_BRANCH, _AT_SPECIAL_CASE}.intersection(calls(function_llvm(compiled)))


def _give_up_if(context: Any, builder: Any, condition: Any, reason: str) -> None:
    signature = ir.FunctionType(ir.VoidType(), [])
    marker = cgutils.get_or_insert_function(builder.module, signature, reason)
    if marker.is_declaration:
        marker.linkage = "weak"  # so that LLVM may not assume that it does nothing
        ir.IRBuilder(marker.append_basic_block()).ret_void()
    with cgutils.if_unlikely(builder, condition):
        builder.call(marker, [])
        context.call_conv.return_stop_iteration(builder)


def _true_lanes(builder: Any, flags: Any) -> Any:
    """A word with a bit for each lane."""
    return builder.bitcast(builder.fcmp_ordered("!=", flags, VECTOR(None)), WORD)


@intrinsic
def _agreed(_: Any, flags: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes = _true_lanes(builder, arguments[0])
        some = cgutils.is_not_null(builder, lanes)
        not_all = builder.icmp_signed("!=", lanes, WORD(-1))
        _give_up_if(context, builder, builder.and_(some, not_all), AT_BRANCH)
        return some

    return types.boolean(flags), generate


@intrinsic
def give_up_if_any(_: Any, flags: Any) -> Any:
    """For a case that only the code for single particles handles."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        some = cgutils.is_not_null(builder, _true_lanes(builder, arguments[0]))
        _give_up_if(context, builder, some, _AT_SPECIAL_CASE)
        return context.get_dummy_value()

    return (types.none(flags), generate) if flags == FLAGS else None


@overload(bool, jit_options=INLINE, strict=False)
def _truth(flags: Any) -> Any:
    return (lambda flags: _agreed(flags)) if flags == FLAGS else None


@overload(operator.not_, jit_options=INLINE, strict=False)
def _negation(flags: Any) -> Any:
    return (lambda flags: not _agreed(flags)) if flags == FLAGS else None


class PackLower(VariablesOnStack, CheckingLower):
    """Frees a function's arrays when it gives up. Numba frees none on an exception."""

    def pre_lower(self) -> None:
        super().pre_lower()
        self._exits: list[Any] = []

    def lower_expr(self, kind: Any, expression: Any) -> Any:
        known = len(self.function.blocks)
        value = super().lower_expr(kind, expression)
        if self._may_give_up(expression):
            ends = (block.terminator for block in self.function.blocks[known:])
            self._exits += [end for end in ends if isinstance(end, ir.Ret)]
        return value

    def _may_give_up(self, expression: Any) -> bool:
        operation, variables = self._operation(expression)
        if operation in (bool, operator.not_):
            return any(holds_packs(self.typeof(each.name)) for each in variables)
        callee = self.typeof(expression.func.name) if expression.op == "call" else None
        if getattr(getattr(callee, "typing_key", None), "may_give_up", False):
            return True
        helpers = callee.dispatcher.overloads if isinstance(callee, types.Dispatcher) else {}
        on_packs = (each for kinds, each in helpers.items() if any(map(holds_packs, kinds)))
        return any(map(reasons_to_give_up, on_packs))

    def lower_function_body(self) -> Any:
        entry = super().lower_function_body()
        for end in self._exits:
            self.builder.position_before(end)
            for name, place in self.varmap.items():  # one that holds nothing is zero
                self.decref(self.typeof(name), self.builder.load(place))
        return entry
