"""Read what LLVM made of a function."""

import graphlib
import re
from collections.abc import Iterable
from typing import Any

from llvmlite import ir

_LANES = "fastcmv.lanes"
_CALL = re.compile(r'\b(?:call|invoke)\b[^@\n]*@"?([\w.$]+)')


def llvm_of(compiled: Any) -> str:
    """The optimised code of one function, with whatever was inlined into it."""
    return str(compiled.library.get_function(compiled.fndesc.llvm_func_name))


def calls(code: str) -> list[str]:
    return list(dict.fromkeys(_CALL.findall(code)))


def builds_arrays(code: str) -> bool:
    return any(re.match("NRT_MemInfo_(alloc|new)", name) for name in calls(code))


def has_loop(code: str) -> bool:
    blocks = re.findall(r'^"?([\w.$-]+)"?: *; preds = (.*)', code, re.MULTILINE)
    graph = {label: re.findall(r'%"?([\w.$-]+)', before) for label, before in blocks}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError:
        return True
    return False


def mark_lane_loop(module: Any, back_branch: Any, functions: Iterable[Any]) -> None:
    """Name the loop over particles, to tell it from the user's own, and say how to interleave it.

    Left alone, LLVM works on one vector at a time, and a short body waits on its own results.
    """
    lines = sum(llvm_of(compiled).count(" = ") for compiled in functions)
    count = ir.IntType(32)(4 if lines < 64 else 2 if lines < 160 else 1)
    hints = [_LANES], ["llvm.loop.interleave.count", count]
    identity = module.add_metadata([module.get_unique_name("loop")])
    identity.operands = identity, *map(module.add_metadata, hints)  # LLVM wants it to name itself
    back_branch.set_metadata("llvm.loop", identity)


def lanes_vectorised(compiled: Any) -> bool:
    code = compiled.library.get_llvm_str()
    nodes = dict(re.findall(r'^(!\d+) = !\{!"([\w.]+)"', code, re.MULTILINE))
    loops = re.findall(r"^!\d+ = distinct !\{(.*)\}", code, re.MULTILINE)
    wanted = {_LANES, "llvm.loop.isvectorized"}
    in_vectors = bool(re.search(r"<(vscale x )?\d+ x double>", code))  # not merely interleaved
    return in_vectors and any(wanted <= set(map(nodes.get, each.split(", "))) for each in loops)
