"""Typed calls of compiled code through an address.

Numba compiles a callee again inside each of its callers. A phase of the engine is instead a field
of a `Struct`, annotated as ``Callable[[Run, Worker], None]`` and called like a function. Its
caller is compiled without knowing it, and a run loads only the phases that it uses.

Such a field takes a kernel, or ``functools.partial(kernel, struct)`` for one with a state of its
own. The kernel is compiled for the field's types when it is assigned, and each call is checked
against them when the caller is compiled.
"""

import functools
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.typing import signature
from numba.extending import lower_builtin, models, register_model, type_callable

from fastcmv._numba.compat import as_callee, global_compiler_lock, machine_code_address

WORD = ir.IntType(64)


class MachineCode(NamedTuple):
    """A procedure of no arguments that is not a kernel. It returns the C int 0."""

    address: int


class ProcedureType(types.Callable):
    """Two words: where the code begins, and the struct that is its first argument, or 0."""

    def __init__(self, parameters: tuple[Any, ...]) -> None:
        super().__init__(f"procedure({', '.join(map(str, parameters))})")
        self.parameters = parameters

    def get_call_type(self, context: Any, arguments: Any, keywords: Any) -> Any:
        if keywords or len(arguments) != len(self.parameters):
            raise TypingError(f"a {self} cannot be called with {len(arguments)} arguments")
        for given, wanted in zip(arguments, self.parameters, strict=True):
            if types.unliteral(given) != wanted and wanted not in getattr(given, "bases", ()):
                raise TypingError(f"a {self} cannot take {given} in place of {wanted}")
        return signature(types.none, *map(types.unliteral, arguments), recvr=self)

    def get_call_signatures(self) -> tuple[list[Any], bool]:
        return [], True

    def get_impl_key(self, _: Any) -> Any:
        return ProcedureType

    def words_of(self, procedure: Any) -> tuple[int, int]:
        """Compile ``procedure`` for this type."""
        if procedure is None:
            return 0, 0
        if isinstance(procedure, MachineCode) and not self.parameters:
            return procedure.address, 0
        if isinstance(procedure, functools.partial):
            (owner,) = procedure.args
            return address_of(procedure.func, owner._numba_type_, *self.parameters), owner._address
        return address_of(procedure, *self.parameters), 0


@register_model(ProcedureType)
class _Model(models.StructModel):
    def __init__(self, manager: Any, kind: ProcedureType) -> None:
        super().__init__(manager, kind, [("address", types.int64), ("owner", types.int64)])


@functools.cache
@global_compiler_lock  # asking for an address makes LLVM finish whatever it has been given
def address_of(dispatcher: Any, *argument_types: Any) -> int:
    """Compile a function, or load it from the cache, and say where its machine code begins."""
    dispatcher = as_callee(dispatcher)
    if argument_types not in dispatcher.overloads:
        dispatcher.compile(argument_types)
    compiled = dispatcher.overloads[argument_types]
    if compiled.signature.return_type != types.none:
        raise TypeError(f"{dispatcher.__name__} returns a value, so it cannot be a procedure")
    return machine_code_address(compiled)


def emit_call(context: Any, builder: Any, address: Any, kinds: Any, values: Any) -> None:
    """Emit a call of the compiled procedure at ``address``, passing its exceptions on."""
    convention = context.call_conv
    function_type = convention.get_function_type(types.none, kinds)
    function = builder.inttoptr(address, function_type.as_pointer())
    status, _ = convention.call_function(builder, function, types.none, kinds, values)
    with cgutils.if_unlikely(builder, status.is_error):
        convention.return_status_propagate(builder, status)


@lower_builtin(ProcedureType, ProcedureType, types.VarArg(types.Any))
def _call(context: Any, builder: Any, call: Any, arguments: Any) -> Any:
    address, owner = cgutils.unpack_tuple(builder, arguments[0], 2)
    kinds = call.args[1:]
    values = arguments[1:]
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, address)):
        message = "a procedure that is None was called"
        context.call_conv.return_user_exc(builder, TypeError, (message,))
    with builder.if_else(cgutils.is_null(builder, owner)) as (plain, partial):
        with plain:
            emit_call(context, builder, address, kinds, values)
        with partial:
            pointer = builder.inttoptr(owner, cgutils.voidptr_t)
            emit_call(context, builder, address, (types.voidptr, *kinds), [pointer, *values])
    return context.get_dummy_value()


@type_callable(bool)
def _type_truth(_: Any) -> Any:
    return lambda value: types.boolean if isinstance(value, ProcedureType) else None


@lower_builtin(bool, ProcedureType)
def _is_set(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
    return cgutils.is_not_null(builder, builder.extract_value(arguments[0], 0))
