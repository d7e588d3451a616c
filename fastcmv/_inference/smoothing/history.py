"""What both smoothers keep of past clouds, and how they read it."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from fastcmv._engine.engine import Engine
from fastcmv._engine.run import RESAMPLED, Run
from fastcmv._kernels.moments import FIRST, merge_summaries
from fastcmv._kernels.rows import copy
from fastcmv._measure.particles import Worker
from fastcmv._measure.sums import Sums, SumsBuilder
from fastcmv._numba.arrays import Floats, Floats2, Floats3
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Task

Indices = NDArray[np.int32]
Indices2 = Annotated[Indices, np.int32, 2]


class History(Task):
    """Watches a run's rows. Its clouds are (components, particles), from before any resampling."""

    run: Run
    states: Floats3
    sums: Sums
    moments: Floats2  # for each row, the mean and the variance of each component in turn

    def __init__(self, procedure: Any, engine: Engine, kept: int, *, weighted: bool) -> None:
        run, particles = engine.run, engine.particles
        if particles.n >= 2**31:
            raise ValueError(f"n_particles must be below 2^31 for smoothing, not {particles.n}")
        sums = SumsBuilder(particles, weighted)
        sums.variables(None)
        super().__init__(procedure, run=run, sums=sums.finish())
        self.states = np.empty((kept, particles.components, particles.n))
        self.moments = np.empty((len(run.data), 2 * particles.components))
        run.ancestors = np.zeros(particles.n if run.resample else 0, np.int64)


@inlined
def was_resampled(run: Run, row: int) -> bool:
    return run.table[RESAMPLED, row] != 0


@kernel
def keep(cloud: Floats, rows: Floats, worker: Worker) -> None:
    """Copy a tile's rows to their place in a cloud."""
    for i in range(len(cloud)):
        copy(cloud[i, worker.first : worker.first + worker.lanes], rows[i])


@kernel
def take(out: Any, source: Any, indices: Indices) -> None:
    """``out`` may be ``indices`` itself."""
    for i in range(indices.size):
        out[i] = source[np.uint32(indices[i])]


@kernel
def take_rows(rows: Floats, cloud: Floats, indices: Indices) -> None:
    for i in range(len(cloud)):
        take(rows[i], cloud[i], indices)


@kernel
def finish_moments(sums: Sums, moments: Floats) -> None:
    merge_summaries(sums.tiles, sums.sources.size, sums.pairs, sums.summary)
    copy(moments, sums.summary[FIRST:])
