"""The components that a model's ``reset`` zeroes after each sample time.

Samples that share a time must all see them, and a filter cannot know whether the next piece begins
with one more. So each particle keeps what it had before the reset, for such a sample to put back.
"""

import functools

import numpy as np

from fastcmv._engine.parts import RunParts
from fastcmv._engine.run import Run
from fastcmv._errors import ModelError
from fastcmv._kernels.rows import copy, fill
from fastcmv._numba.arrays import Integers
from fastcmv._numba.jit import kernel
from fastcmv._numba.structs import Struct
from fastcmv._numba.threads import chunk_range, parallel_for


class _Kept(Struct):
    first_row: int  # of the attached rows
    restores: bool  # else the pass keeps and zeroes


def add_accumulators(parts: RunParts) -> Integers:
    """Returns their components, for `Run.accumulators`."""
    d = parts.bound.particles.components
    reset = parts.bound.model.reset
    if not all(-d <= component < d for component in reset):
        raise ModelError(f"reset is {reset}, but the state has {d} components")
    components = sorted({component % d for component in reset})
    if components:
        kept = _Kept(first_row=parts.bound.attach("before reset", (len(components),)).offset)
        parts.before_terms.append(functools.partial(_restore, kept))
        parts.after_step.append(functools.partial(_reset, kept))
    return np.array(components, np.int64)


@kernel
def _reset(kept: _Kept, run: Run) -> None:
    if run.ends_row:
        kept.restores = False
        _exchange(kept, run)


@kernel
def _restore(kept: _Kept, run: Run) -> None:
    shares_a_time = run.segments[run.row] == run.segments[run.row + 1]
    if shares_a_time and run.particles.scope.row:
        kept.restores = True
        _exchange(kept, run)


@kernel
def _exchange(kept: _Kept, run: Run) -> None:
    parallel_for(_exchange_tiles, run.particles.threads, (kept, run))
    run.stale = True


@kernel
def _exchange_tiles(part: int, parts: int, kept: _Kept, run: Run) -> None:
    particles = run.particles
    for tile in range(*chunk_range(part, parts, len(particles.x))):
        for i in range(run.accumulators.size):
            state = particles.x[tile, run.accumulators[i]]
            before_reset = particles.attached[tile, kept.first_row + i]
            if kept.restores:
                copy(state, before_reset)
            else:
                copy(before_reset, state)
                fill(state, 0.0)
