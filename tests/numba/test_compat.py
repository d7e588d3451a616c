"""One test for each private name of Numba. Its name and message say what a new release broke."""

import math
import types

import numba
import numpy as np
import pytest
from llvmlite import ir
from numba.extending import intrinsic, overload, register_jitable

from fastcmv._numba import compat
from fastcmv._numba.jit import kernel


@kernel
def doubled(x):
    return 2 * x


def compiled_of(dispatcher):
    (compiled,) = dispatcher.overloads.values()
    return compiled


def test_mviewbuf_gives_the_address_of_an_array():
    array = np.zeros(3)
    assert compat.memoryview_get_buffer(array, True) == array.ctypes.data


def test_the_nrt_option_turns_reference_counting_off():
    with pytest.raises(Exception, match="NRT"):
        numba.njit(**compat.reference_counting(False))(lambda: np.empty(1))()


def test_compiled_callers_follow_numba_type_to_the_copy_of_a_kernel():
    assert numba.njit(lambda: doubled(2.0))() == 4.0
    assert compat.as_callee(doubled) is doubled.callee, "Dispatcher._numba_type_ has changed"
    assert not doubled.overloads, "typeof no longer reads _numba_type_"


def test_can_compile_tells_declared_signatures_from_inferred_ones():
    inferred = numba.njit(lambda x: x)
    inferred(1.0)
    assert compat.declared_signatures(inferred) == ()
    declared = numba.njit("int64(float64)")(lambda x: x)
    assert compat.declared_signatures(declared) == (numba.int64(numba.float64),)


def test_the_registry_tells_an_overload_from_a_jitable_function():
    def stub():
        pass

    overload(stub)(lambda: lambda: 1)
    assert compat.has_own_overload(stub), "builtin_registry.globals has changed"
    assert not compat.has_own_overload(register_jitable(lambda: 1)), "_overload_func has changed"
    compat.attach_overload(stub)
    assert isinstance(numba.typeof(stub), numba.types.Function)


def test_a_compile_result_gives_its_code_and_address():
    root = numba.njit("float64(float64)")(lambda x: math.sqrt(x))
    compiled = compiled_of(root)
    assert "sqrt" in compat.function_llvm(compiled)
    assert "target triple" in compat.module_llvm(compiled)
    assert compat.machine_code_address(compiled), "get_pointer_to_function finds no code"


def test_the_definitions_of_the_intermediate_representation():
    function_ir = numba.core.compiler.run_frontend(lambda x: x + 3)
    (block,) = function_ir.blocks.values()
    (addition,) = block.find_exprs("binop")
    assert compat.constant_of(function_ir, addition.rhs) == 3
    block.find_variable_assignment(addition.rhs.name).value = numba.core.ir.Const(4, block.loc)
    compat.refresh_definitions(function_ir)
    assert compat.definition_of(function_ir, addition.rhs).value == 4, "_definitions is not read"


def test_a_call_gives_its_status_and_a_structure_its_value():
    divide = compiled_of(numba.njit("float64(float64)")(lambda x: 1 / x))

    @intrinsic
    def fails(_, x):
        def generate(context, builder, signature, arguments):
            assert isinstance(compat.cpu_features(context), str), "magic_tuple has changed"
            pair = context.make_complex(builder, numba.complex128)
            assert isinstance(compat.value_of(pair), ir.Value), "_getvalue has changed"
            status, _ = compat.emit_status_call(context, builder, divide, arguments)
            assert status.code.type == compat.errcode_t
            assert status.excinfoptr.type == compat.excinfo_ptr_t
            compat.clear_exception_slot(builder, status)
            assert compat.raising(status, None).code.constant == 1, "RETCODE_USEREXC has changed"
            return status.is_error

        return numba.boolean(x), generate

    assert numba.njit(lambda: (fails(0.0), fails(1.0)))() == (True, False)


def test_llvmlite_prints_a_string_attribute():
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "f")
    compat.add_string_attribute(function, "key", "value")
    assert '"key"="value"' in str(function)


def test_the_cache_classes_save_and_load_without_an_index(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    first, second = (compat.cached_dispatcher(doubled.py_func, {}) for _ in range(2))
    assert first(1.0) == second(1.0) == 2.0
    assert second.stats.cache_hits, "Dispatcher._cache or IndexDataCacheFile has changed"
    assert not list(tmp_path.rglob("*.nbi")), "FunctionCache no longer uses _cache_file"


def test_blocks_compile_as_a_function_of_their_own():
    def add(a, b):
        return a + b

    function_ir = compat.run_frontend(add)
    (block,) = function_ir.blocks.values()
    original = next(block.find_exprs("binop"))
    copy = compat.copy_of_expression(original)
    copy.rhs = copy.lhs
    assert original.rhs.name == "b", "Expr._kws has changed"

    target = numba.core.registry.cpu_target
    flags = numba.core.compiler.Flags()
    like = types.SimpleNamespace(
        func_ir=function_ir,
        flags=flags,
        typingctx=target.typing_context,
        targetctx=target.target_context,
    )
    kinds = (numba.int64, numba.float64)
    with compat.global_compiler_lock:
        compiled = compat.compile_blocks(
            compat.DefaultCompiler, like, function_ir.blocks, "ab", kinds
        )
    assert compiled.signature == numba.float64(*kinds)
