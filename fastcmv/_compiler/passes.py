"""Compiler passes over Numba's representation of a user's function, and tools to write them.

A function is a graph of blocks, each a list of statements such as ``name = expression``.
"""

import collections
import copy
import dis
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numba
from numba import types
from numba.core import ir
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.extending import intrinsic, is_jitted

from fastcmv._compiler.copying import Declared, code_objects, declarations
from fastcmv._numba.compat import (
    NopythonTypeInference,
    ReconstructSSA,
    compile_blocks,
    compute_cfg_from_blocks,
    copy_of_expression,
    refresh_definitions,
)
from fastcmv._numba.jit import INLINE, OPTIONS
from fastcmv._numba.lowering import compiler_lowering_with

Visit = Callable[[Any, Any, Any], None]  # of the compiler's state, a block, and an assignment in it


def _assignments(state: Any) -> Iterator[tuple[Any, Any]]:
    """Each assignment after its block. Those that are added meanwhile are left out."""
    for block in state.func_ir.blocks.values():
        for assignment in list(block.find_insts(ir.Assign)):
            yield block, assignment


def _pass_of(name: str, run: Callable[[Any], None]) -> Any:
    class Pass(FunctionPass):
        _name = f"fastcmv_{name}"

        def __init__(self) -> None:
            super().__init__()

        def run_pass(self, state: Any) -> bool:
            run(state)
            refresh_definitions(state.func_ir)
            state.typingctx.refresh()  # it must learn of any function that was just made
            return True

    return register_pass(mutates_CFG=False, analysis_only=False)(Pass)


def _visiting(name: str, visit: Visit) -> Any:
    def run(state: Any) -> None:
        for block, assignment in _assignments(state):
            if isinstance(assignment.value, ir.Expr):
                visit(state, block, assignment)

    return _pass_of(name, run)


def operands_of(statement: Any) -> list[Any]:
    """The variables that a statement reads."""
    value = statement.value if isinstance(statement, ir.Assign) else statement
    if isinstance(value, ir.Var):
        return [value]
    return value.list_vars() if isinstance(value, ir.Inst) else []


class Typed(NamedTuple):
    """A function as it was when its types had just been found."""

    blocks: dict[int, Any]
    kinds: dict[str, Any]  # of its variables
    compiler: Any  # its class
    state: Any  # the compiler's

    def statements(self) -> Iterator[Any]:
        return (each for block in self.blocks.values() for each in block.body)

    def copy(self) -> "Typed":
        """One whose blocks, statements and expressions can be changed."""
        blocks = {label: block.copy() for label, block in self.blocks.items()}
        for block in blocks.values():
            block.body = [*map(copy.copy, block.body)]
            for each in block.find_insts(ir.Assign):
                if isinstance(each.value, ir.Expr):
                    each.value = copy_of_expression(each.value)
        return self._replace(blocks=blocks)

    def further_argument(self) -> Any:
        """Reads the argument that `compile` adds."""
        return ir.Arg("_further", len(self.state.args), self.state.func_ir.loc)

    def compile(self, blocks: dict[int, Any], *further: Any) -> Any:
        """Another function of the same arguments, and perhaps one more of the kind ``further``."""
        names = [*self.state.func_ir.arg_names, *["_further"] * len(further)]
        kinds = [*self.state.args, *further]
        return compile_blocks(self.compiler, self.state, blocks, names, kinds)


def is_users(compiled: Any) -> bool:
    """Whether a pipeline of `compiler_with` compiled it."""
    return "fastcmv_typed" in (compiled.metadata or {})


def typed_form(compiled: Any) -> Typed:
    """Of a function that `is_users`."""
    return compiled.metadata["fastcmv_typed"]


def _keep_typed_form(state: Any) -> None:
    typed = Typed(state.func_ir.blocks, dict(state.typemap), type(state.pipeline), state)
    state.metadata["fastcmv_typed"] = typed.copy()


_KEEP_TYPED_FORM = _pass_of("keep_typed_form", _keep_typed_form)


def compiler_with(lower: Any, untyped: Visit, typed: Visit = lambda *_: None) -> Any:
    """A pipeline for users' functions. It visits every expression before and after it is typed."""
    name = f"{lower.__name__}{untyped.__name__}"
    before_typing = _visiting(f"{name}_untyped", untyped)
    after_typing = _visiting(f"{name}_typed", typed)

    class Compiler(compiler_lowering_with(lower)):  # type: ignore[misc]
        def define_pipelines(self) -> list[Any]:
            (pipeline,) = super().define_pipelines()
            steps = [step for step, _ in pipeline.passes]
            # ReconstructSSA renames variables, so that each is assigned in one place only.
            pipeline.add_pass_after(_KEEP_MEANING, steps[steps.index(ReconstructSSA) - 1])
            pipeline.add_pass_after(before_typing, ReconstructSSA)
            pipeline.add_pass_after(after_typing, NopythonTypeInference)
            pipeline.add_pass_after(_KEEP_TYPED_FORM, NopythonTypeInference)
            if self.state.func_ir is not None:  # from `Typed.compile`: the earlier passes are done
                steps = [step for step, _ in pipeline.passes]
                del pipeline.passes[: steps.index(NopythonTypeInference)]
            pipeline.finalize()
            return [pipeline]

    return Compiler


def jit_as_users(function: Any, pipeline: Any, **options: Any) -> Any:
    """``njit``, with the options of a user's function unless others are given."""
    # A fused multiply-add rounds once where Python rounds twice, so a * x - a * x would not be 0.
    own = {"boundscheck": True, "fastmath": False, "pipeline_class": pipeline}
    return numba.njit(**OPTIONS | INLINE | own | options)(function)


def assign_before(block: Any, statement: Any, value: Any) -> Any:
    """A new variable, which gets ``value`` just before the statement."""
    name = block.scope.redefine("$added", statement.loc)
    place = next(i for i, each in enumerate(block.body) if each is statement)
    block.body.insert(place, ir.Assign(value, name, statement.loc))
    return name


def call_before(block: Any, statement: Any, function: Any, operands: list[Any]) -> Any:
    """A call, to stand in the statement or just before it."""
    name = assign_before(block, statement, ir.Global("operator", function, statement.loc))
    return ir.Expr.call(name, operands, (), statement.loc)


def call_in_place_of(block: Any, assignment: Any, function: Any, operands: list[Any]) -> None:
    assignment.value = call_before(block, assignment, function, operands)


def typed_call_in_place_of(
    state: Any, block: Any, assignment: Any, function: Any, operands: list[Any]
) -> None:
    """The same, once types are known."""
    call_in_place_of(block, assignment, function, operands)
    callee = state.typingctx.resolve_value_type(function)
    kinds = tuple(state.typemap[each.name] for each in operands)
    state.typemap[assignment.value.func.name] = callee
    state.calltypes[assignment.value] = state.typingctx.resolve_function_type(callee, kinds, {})


# Locals that may be read before they are assigned. Numba reads them as zero.


@intrinsic(prefer_literal=True)
def require_assigned(_: Any, assigned: Any, name: Any) -> Any:
    """Marks the place of a check, which `checks` emits."""
    return types.none(assigned, name), lambda context, *_: context.get_dummy_value()


def _doubtful_reads(function_ir: Any) -> Iterator[tuple[Any, Any, str]]:
    """The block, statement and name of each read that some path reaches with no assignment."""
    blocks = function_ir.blocks
    graph = compute_cfg_from_blocks(blocks)
    assigns = {
        label: {each.target.name for each in block.find_insts(ir.Assign)}
        for label, block in blocks.items()
    }
    # The names that may lack a value at the start of each block, found by iterating to the end.
    lacking: dict[Any, set[str]] = collections.defaultdict(set)
    names = set().union(*assigns.values())
    lacking[graph.entry_point()] = {name for name in names if not name.startswith("$")}
    pending = [graph.entry_point()]
    while pending:
        label = pending.pop()
        for successor, _ in graph.successors(label):
            if new := lacking[label] - assigns[label] - lacking[successor]:
                lacking[successor] |= new
                pending.append(successor)

    for label, block in blocks.items():
        for statement in block.body:
            target = statement.target if isinstance(statement, ir.Assign) else None
            for variable in statement.list_vars():
                if variable is not target and variable.name in lacking[label]:
                    yield block, statement, variable.name
            if target is not None:
                lacking[label].discard(target.name)


def _guard_unassigned(state: Any) -> None:
    """Give each doubtful local a flag that says whether it has a value, and test that."""
    # From Python 3.12 on, a comprehension saves the old value of its variable, even if it has none.
    codes = code_objects(state.func_id.func.__code__)
    instructions = (each for code in codes for each in dis.get_instructions(code))
    saved = {each.argval for each in instructions if each.opname == "LOAD_FAST_AND_CLEAR"}

    entry = state.func_ir.blocks[min(state.func_ir.blocks)]
    flags = {}
    for block, statement, name in list(_doubtful_reads(state.func_ir)):
        written = name.partition(".")[0]  # Numba numbers the versions of a name
        if written in saved:
            continue
        if name not in flags:
            flags[name] = entry.scope.redefine("$assigned", entry.loc)
            entry.prepend(ir.Assign(ir.Const(False, entry.loc), flags[name], entry.loc))
        text = assign_before(block, statement, ir.Const(written, statement.loc))
        check = call_before(block, statement, require_assigned, [flags[name], text])
        assign_before(block, statement, check)
    for block, assignment in _assignments(state):
        if flag := flags.get(assignment.target.name):
            mark = ir.Assign(ir.Const(True, assignment.loc), flag, assignment.loc)
            block.insert_after(mark, assignment)


# Types that the user declared, as in @njit("int64(float64)"). They convert numbers.


def _converted(declared: Any, given: Any) -> Any:
    """The kind that a value gets from a declaration. An array is passed on as it is."""
    if isinstance(declared, types.BaseTuple) and isinstance(given, types.BaseTuple):
        items = [_converted(*each) for each in zip(declared, given, strict=True)]
        return given if items == list(given) else types.BaseTuple.from_types(items)
    if not isinstance(declared, types.Number | types.Boolean):
        return given
    return given if getattr(given, "scalar", None) == declared else declared  # it may be a pack


def _conversion_to(declared: Any) -> Any:
    def convert(_: Any, value: Any) -> Any:
        kind = _converted(declared, value)
        return kind(kind), return_last_argument

    conversion = intrinsic(convert)
    conversion.original = declared
    return conversion


def return_last_argument(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """The code of an intrinsic that only converts or chooses."""
    context.nrt.incref(builder, signature.args[-1], arguments[-1])
    return arguments[-1]


def _chosen_signature(state: Any, declared: Declared) -> Any:
    """The one that Numba would choose for these arguments, judged by the numbers among them."""
    given = [numba.typeof(k.value) if isinstance(k, types.Omitted) else k for k in state.args]
    given = [getattr(kind, "scalar", kind) for kind in given]
    cases = {
        types.none(*map(_converted, each.args, given)): each
        for each in reversed(declared.signatures)
    }
    chosen = state.typingctx.resolve_overload(state.func_id.func, list(cases), given, {})
    if chosen is None:
        raise TypeError(f"{state.func_id.func_name} is declared for other types than {given}")
    return cases[chosen]


def _convert_as_declared(state: Any) -> None:
    declared = declarations(state.func_id.func)
    signature = _chosen_signature(state, declared) if declared.signatures else None
    for block, assignment in _assignments(state):
        value = assignment.value
        kind = dict(declared.locals).get(assignment.target.name.partition(".")[0])
        if signature and isinstance(value, ir.Arg):
            kind = kind or signature.args[value.index]
        if signature and getattr(value, "op", "") == "cast":  # of the value that is returned
            conversion = _conversion_to(signature.return_type)
            result = call_before(block, assignment, conversion, [value.value])
            value.value = assign_before(block, assignment, result)
        elif kind is not None:
            unconverted = assign_before(block, assignment, value)
            call_in_place_of(block, assignment, _conversion_to(kind), [unconverted])


def _compile_inner_functions_alike(state: Any) -> None:
    """Numba gives its default options to a lambda that is passed on, so it would not be checked."""
    codes = code_objects(state.func_id.func.__code__)
    for _, assignment in _assignments(state):
        inner: Any = assignment.value.value if isinstance(assignment.value, ir.Global) else None
        written_here = is_jitted(inner) and inner.py_func.__code__ in codes
        if written_here and not inner.targetoptions["boundscheck"]:
            assignment.value.value = jit_as_users(inner.py_func, type(state.pipeline))


def _keep_meaning(state: Any) -> None:
    _guard_unassigned(state)
    _convert_as_declared(state)
    _compile_inner_functions_alike(state)


_KEEP_MEANING = _pass_of("keep_meaning", _keep_meaning)
