"""The ordinary engine on one rank's share, with an exchange wherever it reads the whole cloud."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fastcmv._engine.engine import Engine
from fastcmv._engine.run import Run
from fastcmv._errors import ModelError
from fastcmv._measure.columns import Columns, Weights
from fastcmv._measure.conditional import ConditionalMean, RegressionPass, RulePass
from fastcmv._measure.convolution import Binning, Convolution, ConvolutionPass
from fastcmv._measure.grid import MOST_EXACT
from fastcmv._measure.moments import Covariance, Mean, Variance
from fastcmv._measure.order import Quantile, QuantilePass
from fastcmv._measure.particles import Particles
from fastcmv._measure.sums import SumsPass
from fastcmv._measure.term import Term
from fastcmv._mpi import binned, quantiles
from fastcmv._mpi.callback import InPython, TaskFailed, _call_python
from fastcmv._mpi.ranks import Ranks
from fastcmv._mpi.resampling import Resampling, weigh
from fastcmv._mpi.sums import (
    PooledSums,
    PooledSumsPass,
    PooledWeights,
    Pooling,
    fields_of,
    merge_and_pool,
)
from fastcmv._numba.arrays import Integers
from fastcmv._numba.structs import address_of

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
        if isinstance(term, _BINNED) and n <= MOST_EXACT:
            raise ModelError(f"{what} needs more than {MOST_EXACT} particles with comm=")


class RankEngine(Engine):
    def join(self, ranks: Ranks, edges: Integers) -> None:
        """Become a share of the cloud. ``edges`` says where each begins, and ends with N."""
        run, self._errors = self.run, list[BaseException]()
        in_python = functools.partial(InPython, errors=self._errors)
        pooled = functools.cache(functools.partial(self._pooled, ranks))
        self.scope.origin = edges[ranks.rank]
        for stage in (run.each_step, run.each_row):
            pooling = in_python(Pooling(ranks, stage.sums, self.particles))
            stage.sums = PooledSums(**fields_of(stage.sums), merge=run.merge, pooling=pooling)
            stage.passes = [pooled(task) for task in stage.passes]
        run.merge = address_of(merge_and_pool, PooledSums._numba_type_, Particles._numba_type_)
        jitters: Any = run.after_resampling
        for jitter in jitters:
            jitter.moments = pooled(jitter.moments)
        if run.resample and (method := self.builder.options.resample):
            run.resample = address_of(weigh, Run._numba_type_)
            run.after_resampling = [in_python(Resampling(ranks, run, method, edges)), *jitters]

    def _pooled(self, ranks: Ranks, procedure: Any) -> Any:
        (task,) = procedure.args
        if isinstance(task, Columns):
            return procedure
        twins: dict[type, Callable[..., Any]] = {
            SumsPass: PooledSumsPass,
            Weights: PooledWeights,
            QuantilePass: quantiles.PooledQuantiles,
            RulePass: quantiles.PooledBandwidth,
            Binning: binned.PooledBinning,
            ConvolutionPass: functools.partial(
                binned.PooledConvolution, planner=self.builder.planner
            ),
            RegressionPass: binned.PooledRegression,
        }
        return functools.partial(
            _call_python, InPython(twins[type(task)](ranks, task), self._errors)
        )

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        with super().explaining():
            try:
                yield
            except TaskFailed:  # with no error, ctypes swallowed a Ctrl-C as the task began
                raise self._errors.pop() if self._errors else KeyboardInterrupt from None
