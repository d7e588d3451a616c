"""Conditional expectations, by kernel regression across the cloud."""

import math
from collections.abc import Callable
from typing import Any

from fastcmv._compiler.frame import Slot
from fastcmv._data.numbers import as_float
from fastcmv._errors import ModelError
from fastcmv._kernels.maths.bits import where
from fastcmv._kernels.maths.exponential import exp_weight
from fastcmv._measure.binned.bandwidth import NARROWEST, WIDEST, Bandwidth, by_rule
from fastcmv._measure.binned.grid import (
    MOST_EXACT,
    SPARE,
    Grid,
    bin_cloud,
    find_bulk,
    interpolate,
    locate,
    new_grid,
)
from fastcmv._measure.binned.smoothing import NODES_PER_BANDWIDTH, smooth_grid, smooth_outliers
from fastcmv._measure.columns import (
    Columns,
    Weights,
    evaluate,
    flat_columns,
    flat_weights,
    one_column,
)
from fastcmv._measure.particles import Particles, select_tile
from fastcmv._measure.planner import TermPlanner
from fastcmv._measure.term import Pass, Term
from fastcmv._numba.arrays import Floats, Floats2
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.threads import chunk_range, parallel_for

_LEAST_WEIGHT = 1e-290  # below it a sum loses its digits


class RegressionPass(Pass):
    probe: Callable[["RegressionPass", Particles], None]
    f: Columns
    given: Columns
    weights: Weights
    bandwidth: Bandwidth
    row: int  # the first of `particles.local`
    grid: Grid
    fields: Floats2  # at the nodes: Σ w K, and then Σ w K f
    outlying: Floats2  # the same, a row for each outlier


@inlined
def _ratio(total: float, weight: float, own: float) -> float:
    """A particle with no weight near it, not even its own, keeps its own f."""
    return where(weight > _LEAST_WEIGHT, total / weight, own)


@kernel
def _read_tiles(part: int, parts: int, task: RegressionPass) -> None:
    particles, worker, grid = task.particles, task.particles.workers[part], task.grid
    for tile in range(*chunk_range(part, parts, len(particles.x))):
        select_tile(worker, particles, tile)
        locate(grid, worker)
        weights = worker.scratch[SPARE]
        interpolate(grid, worker, task.fields[0], weights)
        for i in range(len(task.f.values)):
            out, own = worker.local[task.row + i], task.f.values[i, worker.first :]
            interpolate(grid, worker, task.fields[i + 1], out)
            for lane in range(worker.lanes):
                out[lane] = _ratio(out[lane], weights[lane], own[lane])


@inlined
def centre_grid(task: RegressionPass, low: float, high: float) -> None:
    grid = task.grid
    grid.spacing[0] = task.bandwidth.value / NODES_PER_BANDWIDTH
    grid.low[0] = low / 2 + high / 2 - grid.side // 2 * grid.spacing[0]
    grid.high[0] = grid.low[0] + (grid.side - 1) * grid.spacing[0]


@kernel
def _run_binned(task: RegressionPass) -> None:
    grid = task.grid
    low, high = find_bulk(grid, grid.low.size - 1)
    centre_grid(task, low, high)
    bin_cloud(grid, task.f.values)
    smooth_grid(grid, task.fields)
    if grid.n_outliers:
        smooth_outliers(grid, task.f.values, task.fields, task.outlying)
    read_fields(task)


@inlined
def read_fields(task: RegressionPass) -> None:
    particles, grid, f, sums = task.particles, task.grid, task.f.values, task.outlying
    parallel_for(_read_tiles, particles.threads, (task,))
    for k in range(grid.n_outliers):
        tile, lane = divmod(grid.outliers[k], particles.x.shape[2])
        for i in range(len(f)):
            value = _ratio(sums[k, i + 1], sums[k, 0], f[i, grid.outliers[k]])
            particles.local[tile, task.row + i, lane] = value


@kernel
def _nearest(here: float, given: Floats, weights: Floats) -> float:
    least = math.inf
    for j in range(given.size):
        distance = where(weights[j] > 0, abs(given[j] - here), math.inf)
        least = where(distance < least, distance, least)
    return least


@inlined
def _gaussian(distance: float, nearest: float, density: float) -> float:
    """Relative to its value at the nearest particle, so that it never underflows everywhere."""
    exponent = -0.5 * ((distance - nearest) * density) * ((distance + nearest) * density)
    return where(distance > nearest, exp_weight(exponent), 1.0)


@kernel(sums=True)
def _regress(task: RegressionPass, f: Floats, here: float, nearest: float) -> float:
    given, weights, density = task.given.values[0], task.weights.values, 1 / task.bandwidth.value
    total = weight = 0.0
    for j in range(given.size):
        part = weights[j] * _gaussian(abs(given[j] - here), nearest, density)
        weight += part
        total += part * f[j]
    return total / weight


@kernel
def _probe(task: RegressionPass, others: Particles) -> None:
    """The exact estimate, in O(N) for each of the others."""
    worker, f = task.particles.workers[0], task.f.values
    for tile in range(len(others.x)):
        select_tile(worker, others, tile)
        places = evaluate(task.given, worker)[0]
        for lane in range(worker.lanes):
            nearest = _nearest(places[lane], task.given.values[0], task.weights.values)
            for i in range(len(f)):
                worker.local[task.row + i, lane] = _regress(task, f[i], places[lane], nearest)


@kernel
def _run_exact(task: RegressionPass) -> None:
    task.probe(task, task.particles)


class ConditionalMean(Term):
    """E[f | given] at this particle's own value of ``given``: Σ w K f / Σ w K.

    K is a Gaussian in ``given`` whose standard deviation is ``bandwidth``. By default that is
    0.9 min(sd, IQR / 1.349) ESS^(-1/5) of the cloud at each step. ``given`` returns one number, and
    ``f`` may return a tuple. None stands for x.
    """

    per_particle = True

    def __init__(
        self,
        f: Callable[..., Any] | None,
        given: Callable[..., Any] | None,
        bandwidth: float | None = None,
    ) -> None:
        self.f, self.given = self._function(f), self._function(given)
        self.bandwidth = None if bandwidth is None else as_float(bandwidth, "bandwidth")
        if self.bandwidth is not None and not NARROWEST <= self.bandwidth <= WIDEST:
            raise ModelError(f"bandwidth must be positive and finite, or None, not {bandwidth!r}")

    def build(self, planner: TermPlanner) -> Slot:
        (f, shape), given = flat_columns(planner, self.f), one_column(planner, self.given, "given")
        slot, n, fixed = planner.reserve_local(shape), planner.particles.whole, self.bandwidth
        task = planner.schedule(
            RegressionPass,
            _run_exact if n <= MOST_EXACT else _run_binned,
            probe=_probe,
            f=f,
            given=given,
            weights=flat_weights(planner),
            bandwidth=Bandwidth(value=fixed) if fixed else by_rule(planner, given),
            row=slot.offset,
        )
        if n > MOST_EXACT:
            task.grid = new_grid(planner, given, 1024 if n < 20_000 else 4096, 1 + slot.size)
            task.fields = planner.zeros(*task.grid.blocks.shape[1:])
            task.outlying = planner.zeros(planner.particles.n, 1 + slot.size)
        return slot
