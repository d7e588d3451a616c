"""Every private or undocumented name of Numba and llvmlite that the package relies on.

A new release may change any of them without notice. tests/numba/test_compat.py tries each one, and
says what depends on it. The rest of the package uses these wrappers and re-exports, Numba's
documented extension API, and the methods of the contexts that Numba hands to an extension.
"""

import contextlib
import hashlib
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.callconv import RETCODE_USEREXC, errcode_t, excinfo_ptr_t
from numba.core.compiler import Compiler as DefaultCompiler, run_frontend
from numba.core.compiler_lock import global_compiler_lock
from numba.core.ir_utils import (
    build_definitions,
    compute_cfg_from_blocks,
    find_const,
    get_definition,
    guard,
)
from numba.core.lowering import Lower
from numba.core.registry import CPUDispatcher
from numba.core.typeconv import Conversion
from numba.core.typed_passes import NativeLowering, NopythonTypeInference
from numba.core.typing.templates import AttributeTemplate, builtin_registry
from numba.core.untyped_passes import ReconstructSSA
from numba.mviewbuf import memoryview_get_buffer

__all__ = [
    "AttributeTemplate",
    "CPUDispatcher",
    "Conversion",
    "DefaultCompiler",
    "Lower",
    "NativeLowering",
    "NopythonTypeInference",
    "ReconstructSSA",
    "compute_cfg_from_blocks",
    "errcode_t",
    "excinfo_ptr_t",
    "global_compiler_lock",
    "memoryview_get_buffer",
    "run_frontend",
]

# Dispatchers, and the functions that they have compiled.


def reference_counting(enabled: bool) -> dict[str, bool]:
    """The JIT option that turns Numba's counting of references to arrays on or off."""
    return {"_nrt": enabled}


class RedirectingDispatcher(CPUDispatcher):
    """A dispatcher whose compiled callers call another one, its attribute ``callee``."""

    @property
    def _numba_type_(self) -> Any:
        return self.callee._numba_type_


def as_callee(dispatcher: Any) -> Any:
    """The dispatcher that compiled code reaches when it calls this one."""
    return dispatcher._numba_type_.dispatcher


def declared_signatures(dispatcher: Any) -> tuple[Any, ...]:
    """Those given to the decorator, as in ``@njit("int64(float64)")``."""
    return () if dispatcher._can_compile else tuple(dispatcher.nopython_signatures)


def _registered_types(function: Any) -> list[Any]:
    return [kind for known, kind in builtin_registry.globals if known is function]


def has_own_overload(function: Any) -> bool:
    """Whether ``@overload`` gave a function a compiled version that is not its Python body."""
    choosers = [vars(k.templates[0]).get("_overload_func") for k in _registered_types(function)]
    return any("register_jitable" not in repr(chooser) for chooser in choosers)


def attach_overload(function: Any) -> None:
    """Let a compilation that has already read Numba's registry see a function's new overload."""
    vars(function)["_numba_type_"] = _registered_types(function)[-1]


def machine_code_address(compiled: Any) -> int:
    """Where a compiled function begins. ``compiled`` is a value of ``dispatcher.overloads``."""
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)


@global_compiler_lock
def function_llvm(compiled: Any) -> str:
    """The optimised code of one function, with whatever was inlined into it."""
    return str(compiled.library.get_function(compiled.fndesc.llvm_func_name))


@global_compiler_lock
def module_llvm(compiled: Any) -> str:
    """The optimised code of a function's whole module, which includes the metadata of loops."""
    return compiled.library.get_llvm_str()


# Numba's intermediate representation.


def definition_of(function_ir: Any, variable: Any) -> Any:
    """The expression assigned to a variable, or None if there are several."""
    return guard(get_definition, function_ir, variable)


def constant_of(function_ir: Any, variable: Any) -> Any:
    """The value of a variable that holds a literal or a global, and else None."""
    return guard(find_const, function_ir, variable)


def refresh_definitions(function_ir: Any) -> None:
    """Make `definition_of` see the assignments that a pass has added or changed."""
    function_ir._definitions = build_definitions(function_ir.blocks)


def copy_of_expression(expression: Any) -> Any:
    """``copy.copy`` would share the fields."""
    return type(expression)(expression.op, expression.loc, **expression._kws)


def compile_blocks(
    compiler: Any, like: Any, blocks: dict[int, Any], names: Sequence[str], kinds: Sequence[Any]
) -> Any:
    """Compile blocks as a new function. ``like`` is the state that another one was compiled in."""
    function_ir = like.func_ir.derive(blocks, len(names), tuple(names))
    function_ir.func_id = function_ir.func_id.derive()  # or the two would have one symbol
    refresh_definitions(function_ir)
    flags = like.flags.copy()
    flags.no_cpython_wrapper = True
    pipeline = compiler(like.typingctx, like.targetctx, None, tuple(kinds), None, flags, {})
    return pipeline.compile_ir(function_ir)


# Emitting LLVM code.


class VariablesOnStack:
    """A mixin for `Lower`, by which its ``varmap`` has the place of every variable."""

    _disable_sroa_like_opt = True


def emit_status_call(context: Any, builder: Any, compiled: Any, values: Sequence[Any]) -> Any:
    """Emit a call that does not pass an exception on. Gives the call's status and its result."""
    context.add_linking_libs([compiled.library])
    return context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, values)


def clear_exception_slot(builder: Any, status: Any) -> None:
    """After a call: empty the variable that received its exception, as Numba does only once.

    In a loop it would otherwise carry a value from turn to turn, which stops vectorisation.
    """
    _, received, _ = status.excinfoptr.operands  # select(is_user_exc, load(slot), undefined)
    builder.store(excinfo_ptr_t(None), received.operands[0])


def raising(status: Any, exception: Any) -> Any:
    """The status of a call that raised the exception which this address describes."""
    return status._replace(code=RETCODE_USEREXC, excinfoptr=exception)


def value_of(structure: Any) -> Any:
    """The LLVM value of a structure, such as an array, whose fields have been assigned."""
    return structure._getvalue()


def add_string_attribute(function: Any, name: str, value: str) -> None:
    """llvmlite's own ``function.attributes.add`` accepts only the attributes that it knows."""
    set.add(function.attributes, f'"{name}"="{value}"')


def cpu_features(context: Any) -> str:
    """Of the CPU that code is compiled for, as in ``"+avx2,-avx512f"``."""
    return context.codegen().magic_tuple()[2]


# The disk cache.

# These change the machine code, but not Numba's key.
_SETTINGS = ("BOUNDSCHECK", "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DEBUGINFO_DEFAULT")


class _FileForEachKey(IndexDataCacheFile):
    """A cache that many processes may fill at once, since a file is named by its contents' key.

    Numba's own numbers a function's variants in a shared index. Two processes that save different
    variants together pick the same number, and one variant then loads the other's code.
    """

    def _name(self, key: Any) -> str:
        versions = [library.__version__ for library in (numba, llvmlite, np)]
        settings = [getattr(numba.config, name) for name in _SETTINGS]
        text = repr((key, self._source_stamp, versions, settings))
        return self._data_name(int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]))

    def save(self, key: Any, data: Any) -> None:
        with contextlib.suppress(OSError):  # a full disk costs only the next start its time
            self._save_data(self._name(key), (key, data))

    def load(self, key: Any) -> Any:
        try:
            saved_key, data = self._load_data(self._name(key))
        except (OSError, EOFError, pickle.UnpicklingError):  # missing or cut short
            return None
        return data if saved_key == key else None


def cached_dispatcher(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    """``njit`` with a disk cache, or with none if no folder is writable."""
    dispatcher = numba.njit(**options)(function)
    with contextlib.suppress(RuntimeError):
        cache = FunctionCache(function)
        cache._cache_file.__class__ = _FileForEachKey
        dispatcher._cache = cache
    return dispatcher
