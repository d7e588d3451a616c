"""What the package asks of LLVM beyond Numba's defaults: wide vectors, and several at a time."""

import functools
from typing import Any

from llvmlite import ir
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import register_pass
from numba.core.lowering import Lower
from numba.core.typed_passes import NativeLowering


def interleave_loop(back_branch: Any, count: int, *labels: str) -> None:
    """Have a loop work on ``count`` vectors a turn, and give it ``labels`` to be found by.

    Left alone, LLVM takes one vector of a long body at a time, which then waits on its own results.
    """
    module = back_branch.module
    hints = *([label] for label in labels), ["llvm.loop.interleave.count", ir.IntType(32)(count)]
    identity = module.add_metadata([module.get_unique_name("loop")])
    identity.operands = identity, *map(module.add_metadata, hints)  # LLVM wants it to name itself
    back_branch.set_metadata("llvm.loop", identity)


@functools.cache
def wide_compiler(interleave: int) -> Any:
    """Numba's usual pipeline with the CPU's widest vectors, ``interleave`` a turn unless 0."""

    class WideLower(Lower):
        def pre_lower(self) -> None:
            super().pre_lower()
            # On Intel CPUs LLVM otherwise leaves half of each AVX-512 register idle.
            # llvmlite's own `add` accepts no string attributes.
            set.add(self.function.attributes, '"prefer-vector-width"="512"')

        def lower_block(self, block: Any) -> None:
            super().lower_block(block)
            branch = self.builder.block.terminator
            if interleave and branch.opname == "br" and branch.operands[-1].is_terminated:
                interleave_loop(branch, interleave)

    @register_pass(mutates_CFG=True, analysis_only=False)
    class WideLowering(NativeLowering):
        _name = f"fastcmv_wide_lowering_{interleave}"
        lowering_class = WideLower

    class Compiler(CompilerBase):
        def define_pipelines(self) -> list[Any]:
            pipeline = DefaultPassBuilder.define_nopython_pipeline(self.state)
            pipeline.passes = [
                (WideLowering if step is NativeLowering else step, text)
                for step, text in pipeline.passes
            ]
            pipeline.finalize()
            return [pipeline]

    return Compiler


WideCompiler: Any = wide_compiler(0)
