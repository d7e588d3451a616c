"""Which parts of an argument a function reads: the names of ``p``, or the components of ``z``."""

import functools
import inspect
from typing import Any

from numba.core import ir

from fastcmv._compiler.copying import python_function
from fastcmv._compiler.function import UserFunction
from fastcmv._compiler.passes import operands_of
from fastcmv._numba.compat import (
    constant_of,
    definition_of,
    global_compiler_lock,
    has_own_overload,
    run_frontend,
)

_UNKNOWN = None  # among keys: a use that may read any part


def names_read(function: UserFunction, argument: str, names: tuple[str, ...]) -> tuple[str, ...]:
    """Those of ``names`` that it may read, as in ``p.rate`` or ``p["rate"]``."""
    keys = _keys(function, argument)
    return tuple(name for name in names if name in keys) if keys <= set(names) else names


def components_read(function: UserFunction, argument: str, size: int) -> list[int]:
    """Those of a vector of ``size`` that it may read, in order."""
    keys = _keys(function, argument) if function.names(argument) else set()
    if all(type(key) is int and -size <= key < size for key in keys):
        return sorted({key % size for key in keys})
    return list(range(size))


@functools.cache
@global_compiler_lock
def _keys(function: UserFunction, argument: str) -> set[Any]:
    try:
        return _keys_in(function.python, argument, ())
    except Exception:  # Numba cannot read the function, and compiling it will say why
        return {_UNKNOWN}


def _keys_in(function: Any, argument: str, callers: tuple[Any, ...]) -> set[Any]:
    """The attributes and constant indexes that are taken of an argument, in helpers too."""
    if function in callers:
        return {_UNKNOWN}
    function_ir = run_frontend(function)
    keys = set()
    for block in function_ir.blocks.values():
        for statement in block.body:
            if any(each.name == argument for each in operands_of(statement)):
                value = statement.value if isinstance(statement, ir.Assign) else statement
                keys |= _keys_of_use(function_ir, value, argument, (*callers, function))
    return keys


def _keys_of_use(function_ir: Any, use: Any, argument: str, callers: tuple[Any, ...]) -> set[Any]:
    operation = use.op if isinstance(use, ir.Expr) else ""
    if operation == "getattr":
        return {use.attr}
    if operation == "getitem" and use.value.name == argument:
        index = constant_of(function_ir, use.index)
        return {index if type(index) in (int, str) else _UNKNOWN}
    if operation != "call" or use.vararg or use.varkwarg:
        return {_UNKNOWN}
    callee = definition_of(function_ir, use.func)
    helper = isinstance(callee, ir.Global | ir.FreeVar) and python_function(callee.value)
    if not helper or has_own_overload(callee.value):
        return {_UNKNOWN}
    given = inspect.signature(helper).bind(*use.args, **dict(use.kws)).arguments
    if not all(isinstance(each, ir.Var) for each in given.values()):  # it takes *arguments
        return {_UNKNOWN}
    inside = (name for name, each in given.items() if each.name == argument)
    return set().union(*(_keys_in(helper, name, callers) for name in inside))
