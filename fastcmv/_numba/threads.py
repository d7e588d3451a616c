"""The package's one ``prange``, and the rules for when it may be entered.

Kernels are serial functions of ``(part, parts, ...)``, and `parallel_for` runs them side by side.
It reaches the ``prange`` through a pointer, so no kernel links to a threading layer: the same code
serves one thread, many threads, and users' own cached or parallel functions.
"""

import contextlib
import ctypes
import multiprocessing
import os
import threading
from collections.abc import Iterator
from typing import Any

import llvmlite.binding
import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.callconv import errcode_t, excinfo_ptr_t
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.procedures import WORD, address_of, emit_call

_MAX_PARTS = 256
MAX_THREADS = min(numba.config.NUMBA_NUM_THREADS, _MAX_PARTS)
WORK_PER_THREAD = 4096  # particle-steps; fewer take less time than waking a thread
_PART = ir.FunctionType(ir.VoidType(), [WORD] * 3)
_LAUNCH_TYPES = (types.int64,) * 3

_launcher = ctypes.c_int64(0)
llvmlite.binding.add_symbol("fastcmv_launcher", ctypes.addressof(_launcher))
_pool = threading.Lock()
_inherited = threading.Event()  # set if Numba's threads were started by a parent process


def _after_fork() -> None:
    # GNU OpenMP aborts in the child of a process that has used it.
    with contextlib.suppress(ValueError):  # raised if no threads have started
        numba.threading_layer()
        _inherited.set()
        _launcher.value = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
    # A child would wait for ever on a lock that another thread held at the fork, so a fork waits
    # for both. The last one registered is taken first, which is the order that Numba keeps.
    for _lock in (llvmlite.binding.ffi.lib._lock._lock, global_compiler_lock._lock):
        os.register_at_fork(
            before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
        )
    if multiprocessing.parent_process():  # the fork may have come before this import
        _after_fork()


def _may_collide() -> bool:
    """Whether the user's own ``prange`` may run beside ours on ``workqueue``, which would abort.

    Daemon threads do not count, since notebooks and progress bars always have some.
    """
    return numba.threading_layer() == "workqueue" and any(
        not (thread.daemon or thread is threading.current_thread())
        for thread in threading.enumerate()
    )


@contextlib.contextmanager
def reserve_threads(work: float) -> Iterator[int]:
    """Reserve Numba's threads for passes over ``work`` items, and give the number to use.

    That is 1 for small jobs, after a fork, and while another Python thread holds the pool.
    """
    wanted = int(min(work // WORK_PER_THREAD, MAX_THREADS))
    if wanted < 2 or _inherited.is_set() or not _pool.acquire(blocking=False):
        yield 1
        return
    try:
        threads = min(wanted, numba.get_num_threads())
        if _may_collide():
            threads = 1
        if threads > 1 and not _launcher.value:
            _launcher.value = address_of(_launch, *_LAUNCH_TYPES)
        yield threads
    finally:
        _pool.release()


@inlined
def chunk_range(part: int, parts: int, count: int) -> tuple[int, int]:
    """The start and stop of one part of ``range(count)``."""
    return part * count // parts, (part + 1) * count // parts


@intrinsic
def _run_part(_: Any, address: Any, packed: Any, part: Any, parts: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.call(builder.inttoptr(arguments[0], _PART.as_pointer()), arguments[1:])

    return types.none(*(types.int64,) * 4), generate


@kernel(allocates=True, parallel=True, pipeline_class=Compiler)
def _launch(address: int, packed: int, parts: int) -> None:
    for part in numba.prange(parts):
        _run_part(address, packed, part, parts)


def _define_part(context: Any, module: Any, compiled: Any, given: Any, pack_type: Any) -> Any:
    """Emit ``part(packed, part, parts)``: unpack the arguments, call, and note any exception."""
    function = ir.Function(module, _PART, module.get_unique_name("part"))
    function.linkage = "internal"
    function.attributes.add("noinline")  # one copy of the code gives one set of bits
    builder = ir.IRBuilder(function.append_basic_block())
    address, part, parts = function.args
    packed = builder.inttoptr(address, pack_type.as_pointer())
    values = cgutils.unpack_tuple(builder, builder.load(cgutils.gep(builder, packed, 0, 0)))
    wanted = compiled.signature.args[2:]
    values = [context.cast(builder, *each) for each in zip(values, given, wanted, strict=True)]
    status, _ = context.call_internal_no_propagate(
        builder, compiled.fndesc, compiled.signature, [part, parts, *values]
    )
    code = builder.select(status.is_error, status.code, errcode_t(0))
    for field, value in enumerate((code, status.excinfoptr)):
        builder.store(value, cgutils.gep(builder, packed, 0, 1, part, field))
    builder.ret_void()
    return function, status


@intrinsic
def parallel_for(typing_context: Any, task: Any, threads: Any, arguments: Any) -> Any:
    """``parallel_for(task, threads, (a, b))`` runs ``task(part, threads, a, b)`` for every part.

    ``threads`` is 1, or comes from `reserve_threads`. The first part that fails gives the error.
    """
    given = tuple(arguments)
    signature = task.get_call_type(typing_context, (types.int64, types.int64, *given), {})
    compiled = task.dispatcher.overloads[signature.args]

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        context.add_linking_libs([compiled.library])
        outcomes = ir.ArrayType(ir.LiteralStructType([errcode_t, excinfo_ptr_t]), _MAX_PARTS)
        pack_type = ir.LiteralStructType([values[2].type, outcomes])
        with builder.goto_entry_block():
            builder.position_at_start(builder.block)
            packed = builder.alloca(pack_type)
        builder.store(values[2], cgutils.gep(builder, packed, 0, 0))
        part, status = _define_part(context, builder.module, compiled, given, pack_type)

        module, name = builder.module, "fastcmv_launcher"
        launcher = builder.load(module.globals.get(name) or ir.GlobalVariable(module, WORD, name))
        several = builder.icmp_signed(">", values[1], WORD(1))
        several = builder.and_(several, cgutils.is_not_null(builder, launcher))
        parts, address = builder.select(several, values[1], WORD(1)), builder.ptrtoint(packed, WORD)
        with builder.if_else(several) as (parallel, serial):
            with parallel:
                launch = [builder.ptrtoint(part, WORD), address, parts]
                emit_call(context, builder, launcher, _LAUNCH_TYPES, launch)
            with serial:
                builder.call(part, [address, WORD(0), WORD(1)])

        with cgutils.for_range(builder, parts) as loop:
            outcome = builder.load(cgutils.gep(builder, packed, 0, 1, loop.index))
            code, exception = cgutils.unpack_tuple(builder, outcome, 2)
            with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, code)):
                failure = status._replace(code=code, excinfoptr=exception)
                context.call_conv.return_status_propagate(builder, failure)

    return types.none(task, types.int64, arguments), generate
