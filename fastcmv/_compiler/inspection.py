"""Read what LLVM made of a function."""

import graphlib
import re
from collections.abc import Iterable
from typing import Any

from fastcmv._numba.compat import function_llvm, module_llvm
from fastcmv._numba.lowering import interleave_loop

LANES = "fastcmv.lanes"  # the label of a loop over particles
_CALL = re.compile(r'\b(?:call|invoke)\b[^@\n]*@"?([\w.$]+)')
# Instructions, draws, and the calls that Numba makes only to count references or to raise.
_HARMLESS = re.compile(
    r"llvm\.|sqrt$|fastcmv\.draw\.|NRT_(?:in|de)cref|numba_(?:unpickle|do_raise)"
)
# These look like instructions, but become calls of libm.
_LIBM = re.compile(r"llvm\.(sin|cos|tan|exp2?|log(?:2|10)?|pow)\.")


def calls(code: str) -> list[str]:
    """The symbols that some LLVM code calls, each once."""
    return list(dict.fromkeys(_CALL.findall(code)))


def slow_calls(code: str) -> list[str]:
    """Those that no vector loop can hold."""
    return [name for name in calls(code) if _LIBM.match(name) or not _HARMLESS.match(name)]


def calls_libm(code: str) -> bool:
    """LLVM makes such a call once for each lane, and still counts the loop as vectorised."""
    return any(map(_LIBM.match, calls(code)))


def builds_arrays(code: str) -> bool:
    return any(re.match("NRT_MemInfo_(alloc|new)", name) for name in calls(code))


def has_loop(code: str) -> bool:
    """Whether the blocks of a function form a cycle. LLVM prints each one's predecessors."""
    blocks = re.findall(r'^"?([\w.$-]+)"?: *; preds = (.*)', code, re.MULTILINE)
    graph = {label: re.findall(r'%"?([\w.$-]+)', before) for label, before in blocks}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError:
        return True
    return False


def is_straight(code: str) -> bool:
    """Whether it has no loop, makes no array, and calls no function that computes."""
    return not (has_loop(code) or slow_calls(code))


def mark_lane_loop(back_branch: Any, functions: Iterable[Any], label: str) -> None:
    """Name the loop over particles, to tell it from the user's own, and interleave it."""
    instructions = sum(function_llvm(compiled).count(" = ") for compiled in functions)
    # More vectors a turn hide more latency, until a long body runs out of registers.
    vectors = 4 if instructions < 600 else 2 if instructions < 1000 else 1
    interleave_loop(back_branch, vectors, label)


def lanes_vectorised(compiled: Any) -> bool:
    """Whether LLVM vectorised the loop labelled `LANES`, or made it a plain copy.

    It may have made several versions, such as one for invalid parameters, and all must count.
    """
    if not has_loop(function_llvm(compiled)):
        return True
    code = module_llvm(compiled)
    nodes = dict(re.findall(r'^(!\d+) = !\{!"([\w.]+)"', code, re.MULTILINE))
    loops = re.findall(r"^!\d+ = distinct !\{(.*)\}", code, re.MULTILINE)
    labels = [set(map(nodes.get, each.split(", "))) for each in loops]
    versions = ["llvm.loop.isvectorized" in each for each in labels if LANES in each]
    in_vectors = bool(re.search(r"<(vscale x )?\d+ x double>", code))  # not merely interleaved
    return in_vectors and bool(versions) and all(versions)
