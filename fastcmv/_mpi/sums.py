"""Moments and weights of the whole cloud. A rank's summary merges like one more tile's."""

from typing import Any

import numpy as np

from fastcmv._kernels.moments import FIRST, TOTAL
from fastcmv._measure.columns import Weights, fill_weights
from fastcmv._measure.particles import Particles
from fastcmv._measure.sums import Sums, SumsPass, merge, run_sums_pass
from fastcmv._mpi.callback import InPython
from fastcmv._mpi.ranks import Ranks
from fastcmv._numba.jit import kernel
from fastcmv._numba.structs import call
from fastcmv._numba.threads import parallel_for


class PooledSums(Sums):
    """The sums of a sweep, with what follows the merge of this rank's tiles."""

    merge: int
    pooling: InPython


@kernel
def merge_and_pool(sums: PooledSums, particles: Particles) -> None:
    call(sums.merge, sums, particles)
    call(sums.pooling.procedure, sums.pooling)


def fields_of(sums: Sums) -> dict[str, Any]:
    return {name: getattr(sums, name) for name in Sums._numba_type_.fields}


class Pooling:
    """Turns the merged sums of this rank into those of all, in the same order on each."""

    def __init__(self, ranks: Ranks, sums: Sums, particles: Particles) -> None:
        self._ranks, self._own, self._particles = ranks, sums, particles
        self._all = Sums(**fields_of(sums))
        self._all.tiles = np.zeros((ranks.size, sums.summary.size))
        products = FIRST + 2 * sums.sources.size
        self._centred = np.r_[FIRST + 1 : products : 2, products : sums.summary.size]

    def __call__(self) -> None:
        summary = self._own.summary
        if summary[TOTAL] == 0:  # its moments are 0 / 0, but only a tile's own NaN is a fault
            summary[FIRST:] = np.where(np.isfinite(self._own.tiles[:, FIRST:]).all(0), 0, np.nan)
        with np.errstate(all="ignore"):
            summary[self._centred] *= summary[TOTAL]
        self._all.tiles[:] = self._ranks.stack(summary)
        merge(self._all, self._particles)


class PooledSumsPass:
    def __init__(self, ranks: Ranks, task: SumsPass) -> None:
        self._task, self._pool = task, Pooling(ranks, task.sums, task.particles)

    def __call__(self) -> None:
        run_sums_pass(self._task)
        self._pool()


@kernel
def _exponentiate(task: Weights) -> None:
    parallel_for(fill_weights, task.particles.threads, (task,))


class PooledWeights:
    """Flat weights that sum to one over all the ranks."""

    def __init__(self, ranks: Ranks, task: Weights) -> None:
        self._ranks, self._task = ranks, task

    def __call__(self) -> None:
        task, particles = self._task, self._task.particles
        if not particles.equal:
            _exponentiate(task)
            task.values[:] *= 1 / self._ranks.stack(task.totals.sum()).sum()
        elif not task.equal:
            task.values[:] = 1 / particles.whole
        task.equal = particles.equal
