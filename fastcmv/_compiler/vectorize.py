"""Rewrite a user's function so that it inlines into a vector loop, and means what it did.

One call of libm would stop the loop from vectorising, so ``np.sin``, ``math.exp``, ``**`` and the
like are swapped for the package's own branch-free versions. Functions are swapped in a copy of the
globals, and operators by a compiler pass.
"""

import functools
import math
import operator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.core import ir
from numba.extending import intrinsic

from fastcmv._compiler.checks import CheckingLower, MemoryCheckingLower
from fastcmv._compiler.copying import FunctionCopier, module_with, with_code
from fastcmv._compiler.function import UserFunction, read_signature
from fastcmv._compiler.names import is_vector
from fastcmv._compiler.passes import (
    assign_before,
    call_before,
    call_in_place_of,
    compiler_with,
    jit_as_users,
    operands_of,
    return_last_argument,
    typed_call_in_place_of,
)
from fastcmv._compiler.stand_ins import (
    REAL,
    absolute,
    integer,
    is_special,
    original_of,
    power_with,
    product_for,
    real,
    stand_in_for,
    swapped,
    whole_power,
)
from fastcmv._kernels import maths
from fastcmv._numba.compat import constant_of, definition_of
from fastcmv._numba.jit import OPTIONS, inlined
from fastcmv._numba.lowering import interleave_loop

_POWERS = (operator.pow, operator.ipow)
MAY_OVERFLOW = (operator.add, operator.sub, operator.mul, operator.pow, operator.lshift)


@inlined
def _real_power(base: Any, exponent: Any) -> Any:
    return (base * 1.0) ** exponent


@inlined
def _reciprocal_power(base: Any, exponent: int) -> Any:
    """Numba's own raises at zero, which the unused end of a pack may hold."""
    return 1.0 / (base * 1.0) ** -exponent


_OPERATORS = {
    **{each: power_with(whole_power, stand_in_for(each, maths.pow)) for each in _POWERS},
    **{each: stand_in_for(each, maths.remainder) for each in (operator.mod, operator.imod)},
    operator.matmul: product_for(operator.matmul),
}
_NEGATIVE_POWERS = {each: power_with(_real_power, _OPERATORS[each]) for each in _POWERS}
_RECIPROCALS = {each: power_with(_reciprocal_power, each, REAL) for each in _POWERS}


def scalar_operator(function_ir: Any, operation: Any, right: Any) -> Any:
    """The stand-in for a binary operator, or None if Numba's own vectorises.

    LLVM turns a constant whole power into products, and a half into a square root.
    """
    exponent = constant_of(function_ir, right) if operation in _POWERS else None
    source = definition_of(function_ir, right)
    if operation in _POWERS and getattr(source, "op", "") == "unary" and source.fn is operator.neg:
        return _NEGATIVE_POWERS[operation]
    if isinstance(exponent, int) and exponent < 0:
        return _RECIPROCALS[operation]
    cheap = isinstance(exponent, int) or (isinstance(exponent, float) and exponent in (0.5, 2))
    return None if cheap else _OPERATORS.get(operation)


@intrinsic
def _tuple(_: Any, items: Any) -> Any:
    """Numba's own leaves a vector a vector, which ``(a, *x)`` could then not join."""
    if not isinstance(items, types.BaseTuple):
        return None
    return types.BaseTuple.from_types(list(items))(items), return_last_argument


@intrinsic
def _unshared(_: Any, target: Any, other: Any) -> Any:
    """``other``, or a copy if it might overlap ``target``, as in ``a += a[::-1]``."""
    # Arrays of packs are a subclass. Their operators finish reading before they write.
    if not all(type(kind) is types.Array and kind.mutable for kind in (target, other)):
        return other(target, other), return_last_argument
    copy = other.copy(layout="C")

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.get_function("array.copy", copy(other))(builder, arguments[1:])

    return copy(target, other), generate


def _may_be_a_view(function_ir: Any, variable: Any) -> bool:
    source = definition_of(function_ir, variable)
    return not (isinstance(source, ir.Const) or getattr(source, "op", "") in ("binop", "unary"))


def unshare_operand(state: Any, block: Any, assignment: Any) -> None:
    """NumPy reads all of ``b`` before ``a += b`` writes to ``a``."""
    value = assignment.value
    if value.op == "inplace_binop" and _may_be_a_view(state.func_ir, value.rhs):
        apart = call_before(block, assignment, _unshared, [value.lhs, value.rhs])
        value.rhs = assign_before(block, assignment, apart)


def swap_constructor(state: Any, block: Any, assignment: Any) -> None:
    """``int``, ``float`` and ``tuple`` also name types, so only their calls are swapped.

    ``pow(a, b)`` becomes ``a ** b``.
    """
    value = assignment.value
    if value.op == "call" and len(value.args) == 2 and not (value.kws or value.vararg):
        callee = definition_of(state.func_ir, value.func)
        if isinstance(callee, ir.Global) and original_of(callee.value) is pow:
            assignment.value = ir.Expr.binop(operator.pow, *value.args, value.loc)
    if value.op == "call" and len(value.args) == 1:
        callee = definition_of(state.func_ir, value.func)
        text = constant_of(state.func_ir, value.args[0])
        calls_float = isinstance(callee, ir.Global) and original_of(callee.value) is float
        if calls_float and isinstance(text, str) and text in ("inf", "-inf"):
            number = ir.Const(float(text), value.loc)  # Numba would parse the text each time
            value.args = [assign_before(block, assignment, number)]
        for original, stand_in in ((tuple, _tuple), (int, integer), (float, real)):
            if isinstance(callee, ir.Global) and callee.value is original:
                call_in_place_of(block, assignment, stand_in, list(value.args))


def _global_value(function_ir: Any, variable: Any) -> Any:
    """What a name such as ``np.array`` stands for, or None."""
    source = definition_of(function_ir, variable)
    if isinstance(source, ir.Expr) and source.op == "getattr":
        return getattr(_global_value(function_ir, source.value), source.attr, None)
    return source.value if isinstance(source, ir.Global | ir.FreeVar) else None


def _calls_a_density(function_ir: Any, statement: Any) -> bool:
    call = getattr(statement, "value", None)
    if not (isinstance(call, ir.Expr) and call.op == "call"):
        return False
    return getattr(_global_value(function_ir, call.func), "__module__", "") == "fastcmv.logpdf"


def _spare_an_array(state: Any, assignment: Any) -> None:
    """``np.array([a, b])`` becomes a tuple if only `logpdf` reads it, which takes either."""
    function_ir = state.func_ir
    call = assignment.value
    if not (call.op == "call" and len(call.args) == 1 and not call.kws):
        return
    items = definition_of(function_ir, call.args[0])
    is_list = isinstance(items, ir.Expr) and items.op == "build_list"
    if not (is_list and items.items and _global_value(function_ir, call.func) is np.array):
        return
    if any(
        getattr(definition_of(function_ir, each), "op", "") == "build_list" for each in items.items
    ):
        return  # a matrix, whose rows would stay lists
    statements = [each for block in function_ir.blocks.values() for each in block.body]
    (building,) = (each for each in statements if getattr(each, "value", None) is items)

    def readers(source: Any) -> list[Any]:
        return [each for each in statements if source.target in operands_of(each)]

    only_densities = all(_calls_a_density(function_ir, each) for each in readers(assignment))
    if only_densities and readers(building) == [assignment]:
        building.value = ir.Expr.build_tuple(items.items, items.loc)
        assignment.value = ir.Expr.build_tuple(items.items, items.loc)


def _swap_operator(state: Any, block: Any, assignment: Any) -> None:
    """Before types are known: call stand-ins in place of operators."""
    unshare_operand(state, block, assignment)
    swap_constructor(state, block, assignment)
    _spare_an_array(state, assignment)
    old = assignment.value
    if old.op.endswith("binop") and (new := scalar_operator(state.func_ir, old.fn, old.rhs)):
        call_in_place_of(block, assignment, new, [old.lhs, old.rhs])


def _refuse_tuple_arithmetic(state: Any, block: Any, assignment: Any) -> None:
    """Tuples concatenate and compare as wholes, so a vector used that way must be an array."""
    value = assignment.value
    result = state.typemap[assignment.target.name]
    slices = value.op.endswith("getitem") and isinstance(result, types.BaseTuple)
    operands = (state.typemap[each.name] for each in value.list_vars())
    if (slices or value.op.endswith("binop")) and any(map(is_vector, operands)):
        raise TypeError("a vector that is unpacked with * cannot be used as an array")


def _within_range_of(kind: Any, operation: Any) -> Any:
    """An operator on arrays that raises where NumPy's narrow integers would wrap around."""
    lowest = kind.minval
    highest = kind.maxval

    def checked(a: Any, b: Any) -> Any:
        result = operation(a, b)
        if np.any((result < lowest) | (result > highest)):
            raise OverflowError("an array of narrow or unsigned integers overflows: use floats")
        return result

    return numba.njit(**OPTIONS)(checked)


def _follow_numpy(state: Any, block: Any, assignment: Any) -> None:
    """Once types are known: mend arithmetic on arrays of booleans and of narrow integers."""
    _refuse_tuple_arithmetic(state, block, assignment)
    value = assignment.value
    result = state.typemap[assignment.target.name]
    if not (value.op in ("binop", "unary") and isinstance(result, types.Array)):
        return
    kinds = [state.typemap[each.name] for each in value.list_vars()]
    if all(getattr(kind, "dtype", kind) == types.boolean for kind in kinds):
        if value.fn in (operator.sub, operator.neg):
            raise TypeError("NumPy does not subtract or negate booleans: multiply them by 1.0")
        if value.fn is operator.add:  # in a longer expression Numba would count
            value.fn = operator.or_
    arrays = [kind.dtype for kind in kinds if isinstance(kind, types.Array)]
    narrow = len(arrays) == 1 and isinstance(arrays[0], types.Integer) and arrays[0] != types.int64
    if narrow and isinstance(result.dtype, types.Integer) and value.fn in MAY_OVERFLOW:
        checked = _within_range_of(arrays[0], value.fn)
        typed_call_in_place_of(state, block, assignment, checked, [value.lhs, value.rhs])


@functools.cache
def _pipeline(lower: Any) -> Any:
    class Unrollable(lower):
        """Keeps each loop whole until it is inlined, and its length, say ``len(p.v)``, is known.

        LLVM would else split it into a part that takes several items a turn and a remainder, and
        then never unroll either in full.
        """

        def lower_block(self, block: Any) -> None:
            super().lower_block(block)
            branch = self.builder.block.terminator
            if branch.opname == "br" and branch.operands[-1].is_terminated:  # it goes back
                interleave_loop(branch, 0, "llvm.loop.unroll.runtime.disable")

    Unrollable.__name__ += lower.__name__  # which names its passes
    return compiler_with(Unrollable, _swap_operator, _follow_numpy)


@functools.cache
def _with_vector_maths(module: Any) -> Any:
    swaps = {name: new for name, old in vars(module).items() if (new := swapped(old)) is not old}
    return module_with(module, {**swaps, "random": None})  # however np.random is reached


def _jit(lower: Any, function: FunctionType) -> Any:
    function.__globals__.setdefault("abs", absolute)
    function.__globals__.setdefault("pow", swapped(pow))
    return jit_as_users(function, _pipeline(lower))


def _on_value(value: Any) -> Any:
    if value is np or value is math or is_special(value):
        return _with_vector_maths(value)
    if isinstance(value, ModuleType) and value.__name__ == "scipy" and "special" in vars(value):
        return module_with(value, {"special": _with_vector_maths(value.special)})
    return swapped(value)


class Jitted(NamedTuple):
    """A user's function, ready to be compiled."""

    dispatcher: Any  # takes every argument by position
    defaults: dict[str, Any]  # with helpers among them jitted too


def by_position(function: UserFunction, on_value: Any, jit: Any) -> Jitted:
    """Apply ``jit`` to a function and its helpers, and ``on_value`` to all else that they read."""
    top = FunctionCopier(on_value, jit).function(function.python).py_func
    count = top.__code__.co_argcount + top.__code__.co_kwonlyargcount
    code = top.__code__.replace(co_argcount=count, co_posonlyargcount=0, co_kwonlyargcount=0)
    defaults = read_signature(function.name, top, function.allowed)[1]
    return Jitted(jit(with_code(top, code)), defaults)


@functools.cache
def vectorized(function: UserFunction, lenient: bool = False) -> Jitted:
    """The function for one particle at a time. If ``lenient``, only its indexes are checked."""
    lower = MemoryCheckingLower if lenient else CheckingLower
    return by_position(function, _on_value, functools.partial(_jit, lower))
