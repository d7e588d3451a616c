"""The term that sums a kernel of x - other: exactly for few particles, else on a grid."""

import math
import numbers
from collections.abc import Callable
from typing import Any

from fastcmv._compiler.frame import Slot
from fastcmv._errors import ModelError
from fastcmv._measure.binned.convolving import ConvolutionPass, new_binning, run_binned
from fastcmv._measure.binned.grid import (
    MOST_EXACT,
    Grid,
)
from fastcmv._measure.binned.lags import TILE, evaluate_lags, new_lags
from fastcmv._measure.binned.tree import new_tree
from fastcmv._measure.columns import attach, evaluate, flat_columns, flat_weights
from fastcmv._measure.particles import Particles, select_tile
from fastcmv._measure.planner import TermPlanner
from fastcmv._measure.term import Term
from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import kernel


@kernel(sums=True)
def _dot(weights: Floats, values: Floats) -> float:
    total = 0.0
    for i in range(weights.size):
        total += weights[i] * values[i]
    return total


@kernel
def _probe(task: ConvolutionPass, others: Particles) -> None:
    """The exact sum, in O(N) for each of the others."""
    worker, lags, points = task.particles.workers[0], task.lags, task.points.values
    attach(lags, task.particles)
    for tile in range(len(others.x)):
        select_tile(worker, others, tile)
        rows, sums = evaluate(task.points, worker), worker.local[task.row :]
        for lane in range(worker.lanes):
            for first in range(0, points.shape[1], TILE):
                weights = task.weights.values[first : first + TILE]
                for axis in range(len(rows)):
                    here, there, row = rows[axis, lane], points[axis, first:], lags.local[axis]
                    for j in range(weights.size):
                        row[j] = here - there[j] if weights[j] else 0.0
                evaluate_lags(lags, weights.size)
                for i in range(len(lags.results)):
                    before = sums[i, lane] if first else 0.0
                    sums[i, lane] = before + _dot(weights, lags.results[i])


@kernel
def _run_exact(task: ConvolutionPass) -> None:
    task.probe(task, task.particles)


def _default_bins(n: int, axes: int) -> int:
    if axes == 1:
        return 1024 if n < 50_000 else 4096
    return 128 if n < 500_000 else 256


class Convolution(Term):
    """Σ w k(r) over all particles, this one included, where r = x - other, in 1-D or 2-D.

    ``k`` may return a tuple, and ``of`` picks the one or two numbers that stand for x. The bulk of
    the cloud is binned on ``bins`` nodes an axis, which follow it from step to step. With a spacing
    of h, the error is at most h² max|k''| / 4 for each axis. Outliers do not stretch the grid.
    If the default grid is too coarse for k, a slower sum by a tree takes its place.
    """

    per_particle = True

    def __init__(
        self, k: Callable[..., Any], bins: int | None = None, of: Callable[..., Any] | None = None
    ) -> None:
        if bins is not None and not (isinstance(bins, numbers.Integral) and bins >= 2):
            raise ModelError(f"bins must be a whole number, at least 2, not {bins!r}")
        self.k = self._required("k", k, ("r", "t", "m", "p"))
        self.bins, self.of = bins, self._function(of)

    def build(self, planner: TermPlanner) -> Slot:
        points, shape = flat_columns(planner, self.of)
        if len(shape) > 1 or math.prod(shape) > 2:
            raise ModelError(
                f"{planner.label} works in one or two dimensions, but has shape {shape}: choose "
                "them, as in of=lambda x: (x[0], x[1]), or use fc.Interaction"
            )
        lags, result = new_lags(planner, self.k, shape)
        slot, n = planner.reserve_local(result), planner.particles.whole
        fields: dict[str, Any] = {"points": points, "weights": flat_weights(planner), "lags": lags}
        fields["row"] = slot.offset
        if n <= MOST_EXACT:
            planner.schedule(ConvolutionPass, _run_exact, probe=_probe, **fields)
            return slot
        bins = int(self.bins or _default_bins(n, len(points.values)))
        binning = planner.once((Grid, points, bins), lambda: new_binning(planner, points, bins))
        planner.schedule(
            ConvolutionPass,
            run_binned,
            probe=_probe,
            binning=binning,
            may_refuse=self.bins is None,
            tree=new_tree(planner, lags, planner.particles.n + binning.grid.nodes),
            signals=planner.zeros(slot.size, *binning.spectrum.shape),
            fields=planner.zeros(slot.size, binning.grid.blocks.shape[2]),
            **fields,
        )
        return slot
