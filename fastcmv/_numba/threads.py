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
from numba.extending import intrinsic

from fastcmv._numba.compat import (
    DefaultCompiler,
    emit_status_call,
    errcode_t,
    excinfo_ptr_t,
    global_compiler_lock,
)
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.procedures import WORD, address_of, emit_call

_MAX_PARTS = 256  # each has a place for its exception on the caller's stack
MAX_THREADS = min(numba.config.NUMBA_NUM_THREADS, _MAX_PARTS)
WORK_PER_THREAD = 4096  # particle-steps; fewer take less time than waking a thread
_PART = ir.FunctionType(ir.VoidType(), [WORD] * 3)  # of the shared block, part and parts
_LAUNCH_TYPES = (types.int64,) * 3
_PROCESS_POOLS = ("joblib.externals.loky", "loky", "concurrent.futures.process")

_launcher = ctypes.c_int64(0)  # the address of `_launch`, or 0 while threads may not be used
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
    # for any compilation to end.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )
    # The fork may have come before this import. A spawned worker's threads are its own.
    if multiprocessing.parent_process() and "fork" in multiprocessing.get_start_method():
        _after_fork()


def _may_collide() -> bool:
    """Whether the user's own ``prange`` may run beside ours on ``workqueue``, which would abort.

    Daemon threads do not count, since notebooks and progress bars always have some. Nor do those
    that manage a pool of processes, which joblib leaves running.
    """
    return numba.threading_layer() == "workqueue" and any(
        not (thread.daemon or type(thread).__module__.startswith(_PROCESS_POOLS))
        for thread in threading.enumerate()
        if thread is not threading.current_thread()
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
def _run_part(_: Any, address: Any, shared: Any, part: Any, parts: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.call(builder.inttoptr(arguments[0], _PART.as_pointer()), arguments[1:])

    return types.none(*(types.int64,) * 4), generate


@kernel(allocates=True, parallel=True, pipeline_class=DefaultCompiler)
def _launch(address: int, shared: int, parts: int) -> None:
    for part in numba.prange(parts):
        _run_part(address, shared, part, parts)


def _define_part(context: Any, module: Any, compiled: Any, given: Any, block_type: Any) -> Any:
    """Emit ``part(shared, part, parts)``, and give it with the status of the call that it makes.

    It reads the task's arguments from the shared block, and writes its own outcome there.
    """
    function = ir.Function(module, _PART, module.get_unique_name("part"))
    function.linkage = "internal"
    function.attributes.add("noinline")  # one copy of the code gives one set of bits
    builder = ir.IRBuilder(function.append_basic_block())
    address, part, parts = function.args
    shared = builder.inttoptr(address, block_type.as_pointer())
    values = cgutils.unpack_tuple(builder, builder.load(cgutils.gep(builder, shared, 0, 0)))
    wanted = compiled.signature.args[2:]
    values = [context.cast(builder, *each) for each in zip(values, given, wanted, strict=True)]
    status, _ = emit_status_call(context, builder, compiled, [part, parts, *values])
    code = builder.select(status.is_error, status.code, errcode_t(0))
    for field, value in enumerate((code, status.excinfoptr)):
        builder.store(value, cgutils.gep(builder, shared, 0, 1, part, field))
    builder.ret_void()
    return function, status


def _run_parts(context: Any, builder: Any, part: Any, shared: Any, threads: Any) -> Any:
    """Emit the calls of ``part``, side by side if threads may be used. Gives their number."""
    module = builder.module
    name = "fastcmv_launcher"
    launcher = builder.load(module.globals.get(name) or ir.GlobalVariable(module, WORD, name))
    several = builder.icmp_signed(">", threads, WORD(1))
    several = builder.and_(several, cgutils.is_not_null(builder, launcher))
    parts = builder.select(several, threads, WORD(1))
    address = builder.ptrtoint(shared, WORD)
    with builder.if_else(several) as (parallel, serial):
        with parallel:
            launch = [builder.ptrtoint(part, WORD), address, parts]
            emit_call(context, builder, launcher, _LAUNCH_TYPES, launch)
        with serial:
            builder.call(part, [address, WORD(0), WORD(1)])
    return parts


@intrinsic
def parallel_for(typing_context: Any, task: Any, threads: Any, arguments: Any) -> Any:
    """``parallel_for(task, threads, (a, b))`` runs ``task(part, threads, a, b)`` for every part.

    ``threads`` is 1, or comes from `reserve_threads`. The first part that fails gives the error.
    """
    given = tuple(arguments)
    signature = task.get_call_type(typing_context, (types.int64, types.int64, *given), {})
    compiled = task.dispatcher.overloads[signature.args]

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        _, thread_count, task_arguments = values
        # The parts share one block: the arguments, and then an outcome for each part.
        outcomes = ir.ArrayType(ir.LiteralStructType([errcode_t, excinfo_ptr_t]), _MAX_PARTS)
        block_type = ir.LiteralStructType([task_arguments.type, outcomes])
        with builder.goto_entry_block():  # cgutils.alloca_once would also spend time zeroing it
            builder.position_at_start(builder.block)
            shared = builder.alloca(block_type)
        builder.store(task_arguments, cgutils.gep(builder, shared, 0, 0))
        part, status = _define_part(context, builder.module, compiled, given, block_type)
        parts = _run_parts(context, builder, part, shared, thread_count)

        with cgutils.for_range(builder, parts) as loop:
            outcome = builder.load(cgutils.gep(builder, shared, 0, 1, loop.index))
            code, exception = cgutils.unpack_tuple(builder, outcome, 2)
            with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, code)):
                failure = status._replace(code=code, excinfoptr=exception)
                context.call_conv.return_status_propagate(builder, failure)

    return types.none(task, types.int64, arguments), generate
