"""``y`` and ``c`` for the terms that name them: the data at the time of the cloud they describe.

The move reads those of the step's start from the scope, in the same sweep. So the terms get copies
among the scope's values, and are taken in passes after it.
"""

import functools
import math

from fastcmv._engine.parts import RunParts
from fastcmv._engine.run import Run
from fastcmv._kernels.rows import copy
from fastcmv._numba.jit import kernel
from fastcmv._numba.structs import Struct


class _Copies(Struct):
    first: int  # among the scope's values: y, and then the inputs


def add_term_data(parts: RunParts, first: int) -> None:
    parts.after_merge.append(functools.partial(_copy_data, _Copies(first=first)))
    if parts.bound.inputs.slots:
        parts.before_terms.append(_expect_new_inputs)


@kernel
def _copy_data(copies: _Copies, run: Run) -> None:
    latest = run.particles.scope.latest
    values = run.particles.scope.values[copies.first :]
    for channel in range(latest.size):
        is_new = run.ends_row and not math.isnan(run.levels[run.row, channel])
        values[channel] = run.levels[run.row, channel] if is_new else latest[channel]
    copy(values[latest.size :][: run.inputs.shape[1]], run.inputs[run.segment])


@kernel
def _expect_new_inputs(run: Run) -> None:
    """A piece of data may bring other inputs for the time at which the last one ended."""
    run.stale |= run.row == 0 and run.segment == 0 and run.substep == 0
