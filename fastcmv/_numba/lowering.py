"""What the package asks of LLVM beyond Numba's defaults: wide vectors, and several at a time."""

import functools
from typing import Any

from llvmlite import ir
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import register_pass

from fastcmv._numba.compat import Lower, NativeLowering, add_string_attribute


def interleave_loop(back_branch: Any, count: int, *labels: str) -> None:
    """Have a loop work on ``count`` vectors a turn, and give it ``labels`` to be found by.

    Left alone, LLVM takes one vector of a long body at a time, which then waits on its own results.
    """
    module = back_branch.module
    hints: list[list[Any]] = [[label] for label in labels]
    hints.append(["llvm.loop.interleave.count", ir.IntType(32)(count)])
    # LLVM wants the first operand of a loop's metadata to be that metadata itself.
    loop = module.add_metadata([f"loop {len(module.metadata)}"])  # equal nodes would be shared
    loop.operands = (loop, *map(module.add_metadata, hints))
    back_branch.set_metadata("llvm.loop", loop)


def set_loop_width(back_branch: Any, lanes: int) -> None:
    """After `interleave_loop`: have the loop take one vector of so many lanes a turn instead."""
    loop = back_branch.metadata["llvm.loop"]
    hints = [["llvm.loop.interleave.count", 1], ["llvm.loop.vectorize.width", lanes]]
    nodes = [back_branch.module.add_metadata([name, ir.IntType(32)(n)]) for name, n in hints]
    loop.operands = (*loop.operands[:-1], *nodes)


class WideLower(Lower):
    """Turns Numba's representation of a function into LLVM's, for the CPU's widest vectors."""

    interleave = 0  # vectors a turn in every loop; 0 leaves the choice to LLVM

    def pre_lower(self) -> None:
        super().pre_lower()
        # On Intel CPUs LLVM otherwise leaves half of each AVX-512 register idle.
        add_string_attribute(self.function, "prefer-vector-width", "512")

    def lower_block(self, block: Any) -> None:
        super().lower_block(block)
        branch = self.builder.block.terminator
        # A branch to a block that is already finished goes back, so it closes a loop.
        if self.interleave and branch.opname == "br" and branch.operands[-1].is_terminated:
            interleave_loop(branch, self.interleave)


@functools.cache
def compiler_lowering_with(lower: type[WideLower]) -> Any:
    """Numba's usual pipeline, with ``lower`` in place of its own class."""

    @register_pass(mutates_CFG=True, analysis_only=False)
    class Lowering(NativeLowering):
        _name = f"fastcmv_{lower.__name__}"
        lowering_class = lower

    class Compiler(CompilerBase):
        def define_pipelines(self) -> list[Any]:
            pipeline = DefaultPassBuilder.define_nopython_pipeline(self.state)
            pipeline.passes = [
                (Lowering if step is NativeLowering else step, description)
                for step, description in pipeline.passes
            ]
            pipeline.finalize()
            return [pipeline]

    return Compiler


@functools.cache
def wide_compiler(interleave: int) -> Any:
    """The pipeline of kernels whose loops take ``interleave`` vectors a turn."""
    lower = type(f"WideLower{interleave}", (WideLower,), {"interleave": interleave})
    return compiler_lowering_with(lower)
