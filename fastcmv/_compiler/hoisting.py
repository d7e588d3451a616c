"""Compute once a tile what is the same for all particles, such as ``c.season @ p.rates``.

LLVM moves arithmetic out of a loop by itself, but not calls or new arrays. So a function is split
into a *preamble*, which returns those values, and a *body*, which takes them as its last argument.

The preamble cannot know which branches the particles take, so it may raise where Python would not.
That tile then goes through the function as it was written.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils, ir

from fastcmv._compiler.binding import Bound
from fastcmv._compiler.emitter import Emitter
from fastcmv._compiler.frame import Argument, Bundle
from fastcmv._compiler.invariants import Invariants, Section, called, library_of
from fastcmv._compiler.passes import Typed, assign_before, call_in_place_of, operands_of, typed_form
from fastcmv._compiler.stand_ins import real
from fastcmv._numba.compat import emit_status_call, global_compiler_lock, value_of


class Split(NamedTuple):
    """Two compiled functions."""

    preamble: Any
    body: Any


def invariants_of(bound: Bound) -> Invariants:
    given = dict(bound.arguments)
    shared: set[Any] = {name for name in bound.function.defaults if name not in (*given, "out")}
    for name, argument in given.items():
        if not argument.varies:
            shared.add(name)
        elif isinstance(argument, Bundle):
            shared |= {(name, key) for key, slot in zip(*argument, strict=True) if not slot.varies}
    return Invariants(typed_form(bound.compiled), shared)


@functools.cache
@global_compiler_lock
def split(bound: Bound) -> Split | None:
    """None if there is nothing to gain."""
    typed = typed_form(bound.compiled)
    sections = invariants_of(bound).sections
    invariant = {each.target.name: each for section in sections for each in section.assignments}
    costly = {name for name, each in invariant.items() if _is_costly(typed, each)}

    # The body keeps the cheap statements that lead from costly values to those that vary.
    needed = set()
    varying = (each for each in typed.statements() if _target(each) not in invariant)
    pending = [operand.name for each in varying for operand in operands_of(each)]
    while pending:
        name = pending.pop()
        if name in invariant and name not in needed:
            needed.add(name)
            pending += (
                [] if name in costly else [each.name for each in operands_of(invariant[name])]
            )
    hoisted = [each.target for name, each in invariant.items() if name in needed & costly]
    if not hoisted:
        return None
    preamble = typed.compile(_preamble(typed.copy(), sections, hoisted))
    blocks = _body(typed.copy(), invariant.keys() - needed, [each.name for each in hoisted])
    return Split(preamble, typed.compile(blocks, preamble.signature.return_type))


def _target(statement: Any) -> str | None:
    return statement.target.name if isinstance(statement, ir.Assign) else None


def _holds_numbers(kind: Any) -> bool:
    if isinstance(kind, types.BaseTuple):
        return all(map(_holds_numbers, kind))
    return isinstance(kind, types.Number | types.Boolean | types.Array)


def _is_costly(typed: Typed, assignment: Any) -> bool:
    """Whether it is a call or works on arrays, and gives a value that the body can be handed."""
    value = assignment.value
    result = typed.kinds[assignment.target.name]
    if not (isinstance(value, ir.Expr) and _holds_numbers(result)):
        return False
    if value.op == "getitem":
        return isinstance(typed.kinds[value.index.name], types.Array)
    kinds = [result, *(typed.kinds[each.name] for each in operands_of(assignment))]
    on_arrays = any(isinstance(kind, types.Array | types.List) for kind in kinds)
    if value.op != "call":
        return on_arrays and value.op in ("binop", "inplace_binop", "unary")
    function = called(typed, value)
    # Python's own arithmetic stays, since `checks` must see which numbers are Python's.
    if library_of(function) in ("builtins", "_operator"):
        return on_arrays and function is not len
    return library_of(function) != "math" or result == types.float64


def _preamble(typed: Typed, sections: list[Section], hoisted: list[Any]) -> dict[int, Any]:
    """The blocks of a function that runs each section whose guards hold, and returns ``hoisted``.

    A value whose section is skipped is zero, and the body does not read it.
    """
    own = {_target(each): each for each in typed.statements()}
    entry = typed.blocks[min(typed.blocks)]
    place = entry.loc
    arguments = [each for each in entry.find_insts(ir.Assign) if isinstance(each.value, ir.Arg)]
    bodies = [[*arguments, ir.Jump(1, place)]]
    for guards, assignments in sections:
        after = len(bodies) + len(guards) + 1
        for condition, holds in guards:
            ways = (len(bodies) + 1, after) if holds else (after, len(bodies) + 1)
            bodies.append([ir.Branch(condition, *ways, place)])
        computed = (each for each in assignments if not isinstance(each.value, ir.Arg))
        bodies.append([*(own[each.target.name] for each in computed), ir.Jump(after, place)])
    values = entry.scope.redefine("$hoisted", place)
    result = entry.scope.redefine("$result", place)
    bodies.append(
        [
            ir.Assign(ir.Expr.build_tuple(hoisted, place), values, place),
            ir.Assign(ir.Expr.cast(values, place), result, place),
            ir.Return(result, place),
        ]
    )
    blocks = {label: ir.Block(entry.scope, place) for label in range(len(bodies))}
    for label, body in enumerate(bodies):
        blocks[label].body = body
    return blocks


def _body(typed: Typed, unused: set[str], hoisted: list[str]) -> dict[int, Any]:
    """The blocks of the function, with the ``hoisted`` values read from one more argument."""
    entry = typed.blocks[min(typed.blocks)]
    values = entry.scope.redefine("$hoisted", entry.loc)
    for block in typed.blocks.values():
        block.body = [each for each in block.body if _target(each) not in unused]
        for each in [each for each in block.body if _target(each) in hoisted]:
            of_math = each.value.op == "call" and library_of(called(typed, each.value)) == "math"
            index = hoisted.index(each.target.name)
            each.value = ir.Expr.static_getitem(values, index, None, each.loc)
            if of_math:  # its result is Python's float, by which a division raises
                call_in_place_of(block, each, real, [assign_before(block, each, each.value)])
    entry.prepend(ir.Assign(typed.further_argument(), values, entry.loc))
    return typed.blocks


class HoistingEmitter(Emitter):
    """For functions that have a `split`."""

    def loop(self, number: int, functions: Sequence[tuple[int, int, Bound]]) -> None:
        builder = self._builder
        calls = {bound: self._call_preamble(bound) for *_, bound in functions}
        succeeded = functools.reduce(builder.and_, (each.is_ok for each, _ in calls.values()))
        with builder.if_else(succeeded, likely=True) as (then, otherwise):
            with then:
                self._hoisted = {
                    bound: self._uncounted(value, _hoisted_kind(bound))
                    for bound, (_, value) in calls.items()
                }
                self._before_loop = builder.block
                super().loop(number, functions)
            with otherwise:
                plain = Emitter(self._context, builder, self._frame, self._out, self._tile)
                plain.label = "fastcmv.fallback"  # the report is not about this loop
                plain.loop(number, functions)
        for bound, (status, value) in calls.items():
            with builder.if_then(status.is_ok, likely=True):
                self._context.nrt.decref(builder, _hoisted_kind(bound), value)

    def _call_preamble(self, bound: Bound) -> Any:
        """Its status and result. It gets zeros for whatever belongs to one particle."""
        context = self._context
        given = dict(bound.arguments)
        defaults = super()._compiled(bound)[1]
        values = []
        for name, kind in zip(bound.function.arguments, bound.kinds, strict=True):
            if name == "out" and bound.function.names("out"):
                values.append(context.get_constant_null(kind))
            elif name in given:
                values.append(self._shared_part(given[name], kind))
            else:
                values.append(context.get_constant_generic(self._builder, kind, defaults[name]))
        return emit_status_call(context, self._builder, _parts(bound).preamble, values)

    def _shared_part(self, argument: Argument, kind: Any) -> Any:
        if isinstance(argument, Bundle):
            items = [*map(self._shared_part, argument.slots_of(kind.fields), kind)]
            return self._context.make_tuple(self._builder, kind, items)
        if argument.varies:
            return self._context.get_constant_null(kind)
        return self._argument(argument, kind)

    def _uncounted(self, value: Any, kind: Any) -> Any:
        """The value with arrays that count no references, which a vector loop could not do."""
        context = self._context
        builder = self._builder
        if isinstance(kind, types.BaseTuple):
            items = map(self._uncounted, cgutils.unpack_tuple(builder, value), kind)
            return context.make_tuple(builder, kind, [*items])
        if not isinstance(kind, types.Array):
            return value
        array = context.make_array(kind)(context, builder, value)
        array.meminfo = array.meminfo.type(None)
        return value_of(array)

    def _compiled(self, bound: Bound) -> Any:
        return _parts(bound).body, super()._compiled(bound)[1]

    def _further_arguments(self, bound: Bound) -> list[Any]:
        return [self._hoisted[bound]]


def _parts(bound: Bound) -> Split:
    parts = split(bound)
    assert parts is not None
    return parts


def _hoisted_kind(bound: Bound) -> Any:
    return _parts(bound).preamble.signature.return_type
