"""Find what a function computes that is the same for every particle.

This works on the function's typed statements, in which each variable is assigned in one place. A
variable is *invariant* if it comes from invariant ones alone, and nothing may write into it.
"""

import collections
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import ir

from fastcmv._compiler.passes import Typed, operands_of
from fastcmv._compiler.stand_ins import original_of
from fastcmv._numba.compat import compute_cfg_from_blocks

_LIBRARIES = ("numpy", "scipy", "math", "cmath", "builtins", "_operator", "fastcmv")
_WITHOUT_EFFECTS = (
    *("binop", "inplace_binop", "unary", "getattr", "getitem", "static_getitem"),
    *("build_tuple", "build_list", "exhaust_iter"),
)
_UNCHANGING = (
    *(types.Number, types.Boolean, types.NoneType, types.StringLiteral, types.SliceType),
    *(types.Module, types.Function, types.Dispatcher, types.NumberClass, types.RangeType),
)


class Guard(NamedTuple):
    """A block is reached only if this variable has this truth value."""

    condition: Any
    holds: bool


class Section(NamedTuple):
    """The invariant assignments of one block, and the invariant conditions on reaching it."""

    guards: list[Guard]
    assignments: list[Any]


def called(typed: Typed, call: Any) -> Any:
    """The function that the user wrote in a call, or None for a method or a helper."""
    kind = typed.kinds[call.func.name]
    return original_of(kind.typing_key) if isinstance(kind, types.Function) else None


def library_of(function: Any) -> str:
    module = "numpy" if isinstance(function, np.ufunc) else getattr(function, "__module__", "")
    return (module or "").partition(".")[0]


def _is_mutable(kind: Any) -> bool:
    if isinstance(kind, types.BaseTuple):
        return any(map(_is_mutable, kind))
    if isinstance(kind, types.BoundFunction):
        return _is_mutable(kind.this)
    return kind.mutable if isinstance(kind, types.Array) else not isinstance(kind, _UNCHANGING)


def _only_reads(typed: Typed, assignment: Any) -> bool:
    """Whether a call is of a library's function, and of a form that writes to no argument."""
    call = assignment.value
    callee = typed.kinds[call.func.name]
    function = called(typed, call)
    if isinstance(callee, types.BoundFunction):
        known = not isinstance(callee.this, types.Container)  # a list's methods change it
    else:
        known = isinstance(callee, types.NumberClass) or library_of(function) in _LIBRARIES
    result = typed.kinds[assignment.target.name]
    if not known or result == types.none or function in (next, np.nan_to_num):
        return False
    # One that fills an array also returns it. NumPy takes it by name, or after the inputs.
    may_fill = (
        call.vararg or "out" in dict(call.kws) or len(call.args) > getattr(function, "nin", 2)
    )
    return not (may_fill and _is_mutable(result))


def _written_by(typed: Typed, statement: Any) -> list[Any]:
    """The variables that a statement may write into, if they can be written into at all."""
    if isinstance(statement, ir.SetItem | ir.StaticSetItem):
        copies = isinstance(typed.kinds[statement.target.name], types.Array)
        return [statement.target] if copies else operands_of(statement)
    if not isinstance(statement, ir.Assign):
        return [] if statement.is_terminator else operands_of(statement)
    operation = getattr(statement.value, "op", "") if isinstance(statement.value, ir.Expr) else ""
    if operation == "inplace_binop":
        return [statement.value.lhs]
    if operation == "iternext" or (operation == "call" and not _only_reads(typed, statement)):
        return operands_of(statement)
    return []


def _written(typed: Typed) -> set[str]:
    """The variables whose contents may change, through themselves or through a view."""
    sources: dict[str, list[Any]] = collections.defaultdict(list)
    pending = []
    for statement in typed.statements():
        pending += _written_by(typed, statement)
        if isinstance(statement, ir.Assign):
            is_array = isinstance(typed.kinds[statement.target.name], types.Array)
            is_arithmetic = isinstance(statement.value, ir.Expr) and statement.value.op == "binop"
            if not (is_array and is_arithmetic):  # which gives a new array
                sources[statement.target.name] += operands_of(statement)
    written = set()
    while pending:
        name = pending.pop().name
        if name not in written and _is_mutable(typed.kinds[name]):
            written.add(name)
            pending += sources[name]
    return written


class Invariants:
    """The invariant part of a function, as ``sections`` in an order in which they can be run.

    Args:
        shared: the arguments that all particles share, each by its name. Where they share only
            some of an argument's values, those are given as pairs, such as ``("p", "rate")``.
    """

    def __init__(self, typed: Typed, shared: Collection[Any]) -> None:
        self._typed = typed
        self._shared = shared
        self._graph = compute_cfg_from_blocks(typed.blocks)
        self._dominators = self._graph.dominators()  # the blocks on every path to each block
        self._homes: dict[str, Any] = {}  # the block of each invariant variable
        assignments = [each for each in typed.statements() if isinstance(each, ir.Assign)]
        counts = collections.Counter(each.target.name for each in assignments)
        self._changing = _written(typed) | {name for name in counts if counts[name] > 1}
        self._arguments = {
            each.target.name: each.value.name
            for each in assignments
            if isinstance(each.value, ir.Arg) and counts[each.target.name] == 1
        }
        self.sections = [self._section(label) for label in self._graph.topo_order()]

    def __contains__(self, variable: Any) -> bool:
        return variable.name in self._homes

    def _section(self, label: Any) -> Section:
        guards = []
        start = self._graph.entry_point()  # where the last guard leads
        for each in sorted(self._dominators[label], key=lambda each: len(self._dominators[each])):
            before = [self._typed.blocks[other] for other, _ in self._graph.predecessors(each)]
            jump = before[0].terminator if len(before) == 1 else None
            if isinstance(jump, ir.Branch) and jump.cond in self and jump.truebr != jump.falsebr:
                guards.append(Guard(jump.cond, jump.truebr == each))
                start = each
        certain = label in self._graph.post_dominators()[start]
        assignments = []
        for each in self._typed.blocks[label].find_insts(ir.Assign):
            if each.target.name not in self._changing and self._is_invariant(each, label, certain):
                self._homes[each.target.name] = label
                assignments.append(each)
        return Section(guards, assignments)

    def _is_invariant(self, assignment: Any, label: Any, certain: bool) -> bool:
        """``certain`` says that every particle gets here, if the block's guards hold."""
        value = assignment.value
        if isinstance(value, ir.Arg):
            return value.name in self._shared
        operation = value.op if isinstance(value, ir.Expr) else None
        if operation in ("getattr", "static_getitem"):
            key = value.attr if operation == "getattr" else value.index
            if (
                isinstance(key, str)
                and (self._arguments.get(value.value.name), key) in self._shared
            ):
                return True
        homes = (self._homes.get(each.name) for each in operands_of(assignment))
        if not all(home in self._dominators[label] for home in homes):
            return False
        if operation != "call":
            return operation is None or operation in _WITHOUT_EFFECTS
        if isinstance(self._typed.kinds[value.func.name], types.Dispatcher):
            return certain  # a helper might never return where Python would not have called it
        return _only_reads(self._typed, assignment)
