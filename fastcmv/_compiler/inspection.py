"""Read what LLVM made of a function."""

import graphlib
import re
from collections.abc import Iterable
from typing import Any

from fastcmv._numba.lowering import interleave_loop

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


def mark_lane_loop(back_branch: Any, functions: Iterable[Any]) -> None:
    """Name the loop over particles, to tell it from the user's own, and interleave it."""
    lines = sum(llvm_of(compiled).count(" = ") for compiled in functions)
    interleave_loop(back_branch, 4 if lines < 600 else 2 if lines < 1000 else 1, _LANES)


def lanes_vectorised(compiled: Any) -> bool:
    code = compiled.library.get_llvm_str()
    nodes = dict(re.findall(r'^(!\d+) = !\{!"([\w.]+)"', code, re.MULTILINE))
    loops = re.findall(r"^!\d+ = distinct !\{(.*)\}", code, re.MULTILINE)
    wanted = {_LANES, "llvm.loop.isvectorized"}
    in_vectors = bool(re.search(r"<(vscale x )?\d+ x double>", code))  # not merely interleaved
    return in_vectors and any(wanted <= set(map(nodes.get, each.split(", "))) for each in loops)
