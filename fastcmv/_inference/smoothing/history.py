"""What both smoothers keep of past clouds, and how they read it."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from fastcmv._engine.parts import RunParts
from fastcmv._kernels.moments import FIRST, merge_summaries
from fastcmv._kernels.rows import copy
from fastcmv._measure.particles import Particles, Worker
from fastcmv._measure.sums import Sums, SumsBuilder
from fastcmv._numba.arrays import Floats, Floats2, Floats3
from fastcmv._numba.jit import kernel
from fastcmv._numba.structs import Struct

Indices = NDArray[np.int32]
Indices2 = Annotated[Indices, np.int32, 2]


class History(Struct):
    """Its clouds are (components, particles), from before any resampling."""

    states: Floats3
    sums: Sums
    moments: Floats2  # for each row, the mean and the variance of each component in turn

    def allocate(
        self, parts: RunParts, rows: int, kept: int, height: int, *, weighted: bool
    ) -> None:
        """For the moments of so many ``rows``, and ``kept`` clouds of ``height`` numbers each."""
        particles = parts.bound.particles
        if particles.n >= 2**31:
            raise ValueError(f"n_particles must be below 2^31 for smoothing, not {particles.n}")
        sums = SumsBuilder(particles, weighted)
        sums.variables(None)
        self.sums = sums.finish()
        self.states = np.empty((kept, height, particles.n))
        self.moments = np.empty((rows, 2 * particles.components))
        parts.keeps_ancestors = True


@kernel
def keep(cloud: Floats, rows: Floats, worker: Worker) -> None:
    """Copy a tile's rows to their place in a cloud."""
    for i in range(len(cloud)):
        copy(cloud[i, worker.first : worker.first + worker.lanes], rows[i])


@kernel
def keep_ancestors(parents: Indices, particles: Particles, worker: Worker) -> None:
    """Copy the tile's ancestors in the last resampling to their place in ``parents``."""
    for i in range(worker.first, worker.first + worker.lanes):
        parents[np.uint64(i)] = particles.ancestors[np.uint64(i)]


@kernel
def take(out: Any, source: Any, indices: Indices) -> None:
    """out = source[indices], where ``out`` may be ``indices`` itself."""
    for i in range(indices.size):
        out[i] = source[np.uint32(indices[i])]


@kernel
def take_rows(rows: Floats, cloud: Floats, indices: Indices) -> None:
    for i in range(len(cloud)):
        take(rows[i], cloud[i], indices)


@kernel
def finish_moments(history: History, row: int) -> None:
    """Merge the tiles' sums into this row of ``moments``."""
    sums = history.sums
    merge_summaries(sums.tiles, sums.sources.size, sums.pairs, sums.summary)
    copy(history.moments[row], sums.summary[FIRST:])
