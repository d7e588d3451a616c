"""The ordinary engine on one rank's share, with an exchange wherever it reads the whole cloud."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fastcmv._engine.bound_model import DataLayout
from fastcmv._engine.engine import Engine
from fastcmv._engine.options import Options
from fastcmv._engine.parts import RunParts
from fastcmv._engine.population.choice import own_cloud_serves
from fastcmv._engine.run import Run
from fastcmv._errors import ModelError
from fastcmv._kernels.moments import FIRST, TOTAL
from fastcmv._measure.columns import Columns, Weights, fill_weights
from fastcmv._measure.conditional import ConditionalMean, RegressionPass, RulePass
from fastcmv._measure.convolution import Convolution, ConvolutionPass
from fastcmv._measure.grid import MOST_EXACT
from fastcmv._measure.mesh import Binning
from fastcmv._measure.moments import Covariance, Mean, Variance
from fastcmv._measure.order import Quantile, QuantilePass
from fastcmv._measure.particles import Particles
from fastcmv._measure.planner import TermPlanner
from fastcmv._measure.sums import Sums, SumsPass, merge, run_sums_pass
from fastcmv._measure.term import Pass, Term
from fastcmv._model import Model
from fastcmv._mpi import binned, quantiles
from fastcmv._mpi.ranks import Ranks
from fastcmv._mpi.resampling import Resampling
from fastcmv._numba import callbacks
from fastcmv._numba.arrays import Integers
from fastcmv._numba.jit import kernel
from fastcmv._numba.structs import Struct
from fastcmv._numba.threads import parallel_for

_BINNED = Convolution, ConditionalMean
_TERMS = Mean, Variance, Covariance, Quantile, *_BINNED


def require_poolable(argument: str, terms: Mapping[str, Term], n: int) -> None:
    for name, term in terms.items():
        what = f"{argument}[{name!r}] is fc.{type(term).__name__}, which"
        if not isinstance(term, _TERMS):
            raise ModelError(
                f"{what} needs all the particles in one process. With comm= the terms are "
                + ", ".join(kind.__name__ for kind in _TERMS)
            )
        if isinstance(term, _BINNED) and term.at is not None:
            raise ModelError(f"{what} takes at= only with all the particles in one process")
        if isinstance(term, _BINNED) and n <= MOST_EXACT:
            raise ModelError(f"{what} needs more than {MOST_EXACT} particles with comm=")


def require_poolable_population(model: Model, options: Options) -> None:
    """Members need no other rank: crowds follow their particles, and a shared cloud is on all."""
    if own_cloud_serves(model, options, DataLayout("path", (), {})) and not model.has(
        "log_density"
    ):
        require_poolable("population", model.population, options.n_particles)
    elif model.population and any(term.per_particle for term in model.measure.values()):
        raise ModelError(
            "with comm=, a population's members cannot read a term of measure that has a value "
            "for each particle, since that needs all the particles in one process"
        )


class RankEngine(Engine):
    """``edges`` says where each rank's share begins, and ends with N."""

    def __init__(self, ranks: Ranks, edges: Integers, *arguments: Any, **options: Any) -> None:
        join = functools.partial(_join_ranks, ranks, edges)
        super().__init__(*arguments, **options, plugins=[join])


def _join_ranks(ranks: Ranks, edges: Integers, parts: RunParts) -> None:
    """The plugin: all that reads the whole cloud gets a twin that asks the other ranks."""
    bound = parts.bound
    particles = bound.particles
    particles.scope.origin = edges[ranks.rank]
    parts.stack_ranks = ranks.stack
    errors = parts.errors

    def in_python(work: Callable[[], None]) -> Callable[[], None]:
        return callbacks.in_python(work, errors)

    @functools.cache  # the two stages share passes
    def pooled(procedure: Any) -> Callable[[], None]:
        (task,) = procedure.args
        if isinstance(task, Columns) or not isinstance(task, Pass):
            return procedure  # it reads this rank's particles alone
        return in_python(_pooled_pass(ranks, task, bound.terms))

    for stage in (bound.each_step, bound.each_row):
        stage.passes = [pooled(procedure) for procedure in stage.passes]
    parts.after_resampling = [pooled(procedure) for procedure in parts.after_resampling]
    pooling = _SweepPooling(
        each_step=in_python(_PooledSums(ranks, bound.each_step.sums, particles)),
        each_row=in_python(_PooledSums(ranks, bound.each_row.sums, particles)),
    )
    parts.after_merge.append(functools.partial(_pool_sweep, pooling))
    parts.pooled_sum = lambda array: in_python(functools.partial(ranks.add_up, array))
    largest = parts.largest_of_ranks = np.zeros(1)
    parts.agree_on_largest = in_python(lambda: largest.fill(ranks.stack(largest).max()))
    if parts.resample:
        parts.resample = in_python(Resampling(ranks, parts, edges))


def _pooled_pass(ranks: Ranks, task: Pass, terms: TermPlanner) -> Callable[[], None]:
    twins: dict[type, Callable[..., Any]] = {
        SumsPass: _PooledSumsPass,
        Weights: _PooledWeights,
        QuantilePass: quantiles.PooledQuantiles,
        RulePass: quantiles.PooledBandwidth,
        Binning: binned.PooledBinning,
        ConvolutionPass: functools.partial(binned.PooledConvolution, planner=terms),
        RegressionPass: binned.PooledRegression,
    }
    return twins[type(task)](ranks, task)


# Moments and weights of the whole cloud


class _SweepPooling(Struct):
    each_step: Callable[[], None]
    each_row: Callable[[], None]


@kernel
def _pool_sweep(pooling: _SweepPooling, run: Run) -> None:
    if run.ends_row:
        pooling.each_row()
    else:
        pooling.each_step()


class _PooledSums:
    """Turns this rank's merged sums into those of all. A rank's merge like one more tile's."""

    def __init__(self, ranks: Ranks, sums: Sums, particles: Particles) -> None:
        self._ranks = ranks
        self._own = sums
        self._particles = particles
        self._all = sums.for_tiles(ranks.size)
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


class _PooledSumsPass:
    def __init__(self, ranks: Ranks, task: SumsPass) -> None:
        self._task = task
        self._pool = _PooledSums(ranks, task.sums, task.particles)

    def __call__(self) -> None:
        run_sums_pass(self._task)
        self._pool()


@kernel
def _exponentiate(task: Weights) -> None:
    parallel_for(fill_weights, task.particles.threads, (task,))


class _PooledWeights:
    """Flat weights that sum to one over all the ranks."""

    def __init__(self, ranks: Ranks, task: Weights) -> None:
        self._ranks = ranks
        self._task = task

    def __call__(self) -> None:
        task = self._task
        particles = task.particles
        if not particles.equal:
            _exponentiate(task)
            task.values[:] *= 1 / self._ranks.stack(task.totals.sum()).sum()
        elif not task.equal:
            task.values[:] = 1 / particles.whole
        task.equal = particles.equal
