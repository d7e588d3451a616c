"""Compiler passes that rewrite or check a user's function, one expression at a time."""

from collections.abc import Callable
from typing import Any

from numba.core import ir
from numba.core.compiler_machinery import FunctionPass, register_pass

from fastcmv._numba.compat import refresh_definitions
from fastcmv._numba.lowering import wide_compiler

Visit = Callable[[Any, Any, Any], None]  # of the compiler's state, a block, and an assignment in it


def _pass_of(visit: Visit) -> Any:
    class Visiting(FunctionPass):
        _name = f"fastcmv{visit.__name__}"

        def __init__(self) -> None:
            super().__init__()

        def run_pass(self, state: Any) -> bool:
            for block in state.func_ir.blocks.values():
                for assignment in list(block.find_insts(ir.Assign)):
                    if isinstance(assignment.value, ir.Expr):
                        visit(state, block, assignment)
            refresh_definitions(state.func_ir)
            state.typingctx.refresh()  # it must learn of any function that was just made
            return True

    return register_pass(mutates_CFG=False, analysis_only=False)(Visiting)


def compiler_with(visits: dict[Any, Visit]) -> Any:
    """A pipeline that, after each of these passes of Numba's, visits every expression."""
    passes = {after: _pass_of(visit) for after, visit in visits.items()}

    class Compiler(wide_compiler(0)):  # type: ignore[misc]
        def define_pipelines(self) -> list[Any]:
            (pipeline,) = super().define_pipelines()
            for after, own in passes.items():
                pipeline.add_pass_after(own, after)
            pipeline.finalize()
            return [pipeline]

    return Compiler


def assign_before(block: Any, assignment: Any, value: Any) -> Any:
    """A new variable, which gets ``value`` just before the assignment."""
    name = block.scope.redefine("$added", assignment.loc)
    block.body.insert(block.body.index(assignment), ir.Assign(value, name, assignment.loc))
    return name


def call_before(block: Any, assignment: Any, function: Any, operands: list[Any]) -> Any:
    """A call, to stand in the assignment or just before it."""
    name = assign_before(block, assignment, ir.Global("operator", function, assignment.loc))
    return ir.Expr.call(name, operands, (), assignment.loc)


def call_in_place_of(block: Any, assignment: Any, function: Any, operands: list[Any]) -> None:
    assignment.value = call_before(block, assignment, function, operands)
