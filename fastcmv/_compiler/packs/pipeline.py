"""The compiler pipeline in which every operator also takes packs."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numba
from numba import types
from numba.core import ir
from numba.core.untyped_passes import ReconstructSSA
from numba.extending import intrinsic

from fastcmv._compiler.forwarding import forward
from fastcmv._compiler.operators import scalar_operator
from fastcmv._compiler.packs.kinds import PackArray, holds_packs
from fastcmv._compiler.packs.lifting import lifted
from fastcmv._compiler.passes import call_in_place_of, compiler_with
from fastcmv._numba.jit import INLINE, OPTIONS

_NOT_ELEMENTWISE = (operator.is_, operator.is_not, operator.contains, operator.not_)


def with_packs(original: Any, replacement: Any, when: Callable[[Any], bool] = holds_packs) -> Any:
    """Calls ``replacement`` if an argument holds packs, and else ``original``."""

    def choose(typing: Any, *kinds: Any) -> Any:
        return forward(typing, replacement if any(map(when, kinds)) else original, kinds)

    return intrinsic(choose)


@functools.cache
def _in_place(original: Any, plain: Any) -> Any:
    def update(target: Any, other: Any) -> Any:
        target[:] = plain(target, other)
        return target

    updating = pack_jit(update)

    def choose(typing: Any, *kinds: Any) -> Any:
        if isinstance(kinds[0], types.BaseTuple):  # perhaps a list, whose aliases would change
            return None
        if isinstance(kinds[0], PackArray):
            return forward(typing, updating, kinds)
        return forward(typing, original if isinstance(kinds[0], types.Array) else plain, kinds)

    return intrinsic(choose)


def _operator(function_ir: Any, expression: Any) -> Any:
    from fastcmv._compiler.packs.arrays import MATMUL

    if expression.fn is operator.matmul:
        return MATMUL
    if expression.op == "unary":
        return lifted(expression.fn)
    function = expression.immutable_fn if expression.op == "inplace_binop" else expression.fn
    plain = lifted(scalar_operator(function_ir, function, expression.rhs) or function)
    return _in_place(expression.fn, plain) if expression.op == "inplace_binop" else plain


def _lift_operator(state: Any, block: Any, assignment: Any) -> None:
    old = assignment.value
    if old.op == "build_list" and old.items:  # changing it then fails to type
        assignment.value = ir.Expr.build_tuple(old.items, old.loc)
    elif old.op.endswith(("unary", "binop")) and old.fn not in _NOT_ELEMENTWISE:
        operands = [old.value] if old.op == "unary" else [old.lhs, old.rhs]
        call_in_place_of(block, assignment, _operator(state.func_ir, old), operands)


_PackCompiler = compiler_with({ReconstructSSA: _lift_operator})


def pack_jit(function: Any, *, boundscheck: bool = True) -> Any:
    own = {"boundscheck": boundscheck, "pipeline_class": _PackCompiler, "no_cpython_wrapper": True}
    return numba.njit(**OPTIONS | INLINE | own)(function)
