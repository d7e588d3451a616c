"""Terms that depend on the order of the particles: quantiles, ranks and Wasserstein distances."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastcmv._cloud import Cloud
from fastcmv._compiler.frame import Slot
from fastcmv._data.numbers import as_floats
from fastcmv._errors import ModelError
from fastcmv._kernels.maths import where
from fastcmv._kernels.order.quantiles import quantiles, ranks
from fastcmv._kernels.order.wasserstein import wasserstein
from fastcmv._kernels.order.workspace import workspace_size
from fastcmv._kernels.rows import copy
from fastcmv._measure.columns import (
    Columns,
    Weights,
    as_row,
    evaluate,
    flat_columns,
    flat_weights,
    one_column,
    unequal_weights,
)
from fastcmv._measure.fixed_points import Points, TermOfEachParticle
from fastcmv._measure.particles import Particles, select_tile
from fastcmv._measure.planner import TermPlanner
from fastcmv._measure.term import Pass, Term
from fastcmv._numba.arrays import Floats, Floats1, Floats2, Integers2
from fastcmv._numba.jit import kernel
from fastcmv._numba.structs import Struct
from fastcmv._numba.threads import chunk_range, parallel_for


class OrderWorkspace(Struct):
    """The one workspace of a run's order statistics."""

    memory: Floats1


def shared_workspace(planner: TermPlanner, items: int) -> OrderWorkspace:
    """The run's workspace, enlarged if need be to order so many items."""
    work = planner.once(OrderWorkspace, lambda: OrderWorkspace(memory=np.empty(0)))
    if work.memory.size < workspace_size(items):
        work.memory = planner.zeros(workspace_size(items))
    return work


class _OrderPass(Pass):
    columns: Columns
    weights: Weights
    work: OrderWorkspace


def _inputs(planner: TermPlanner, columns: Columns, more_items: int = 0) -> dict[str, Any]:
    """The fields of an `_OrderPass`, with room to order the cloud and ``more_items``."""
    work = shared_workspace(planner, planner.particles.n + more_items)
    return {"columns": columns, "weights": flat_weights(planner), "work": work}


class QuantilePass(_OrderPass):
    levels: Floats1
    found: Floats1  # the quantiles of one column
    targets: Integers2  # among the scope's values, by level and column


@kernel
def _run_quantiles(task: QuantilePass) -> None:
    """Write every level of every column into the scope's values."""
    particles = task.particles
    columns = task.columns.values
    weights = unequal_weights(task.weights)
    for i in range(len(columns)):
        quantiles(columns[i], weights, task.levels, task.found, task.work.memory, particles.threads)
        for level in range(task.found.size):
            particles.scope.values[task.targets[level, i]] = task.found[level]


class Quantile(Term):
    """The smallest value whose weighted distribution function reaches ``q``.

    It is taken of each number that ``of`` returns, or of x. A sequence ``q`` adds a first axis:
    ``fc.Quantile([0.05, 0.95])`` gives a band.
    """

    def __init__(self, q: ArrayLike, of: Callable[..., Any] | None = None) -> None:
        self.q = as_floats(q, "q").copy()
        self.of = self._function(of)
        if self.q.ndim > 1 or not self.q.size or not ((self.q >= 0) & (self.q <= 1)).all():
            raise ModelError(f"q must be a number from 0 to 1, or a sequence of them, not {q!r}")

    @property
    def state_axes(self) -> int:
        return 0 if self.of else 1

    def build(self, planner: TermPlanner) -> Slot:
        columns, shape = flat_columns(planner, self.of)
        slot = planner.reserve(self.q.shape + shape)
        width = len(columns.values)

        def make() -> QuantilePass:
            return planner.schedule(
                QuantilePass,
                _run_quantiles,
                levels=np.empty(0),
                targets=np.empty((0, width), np.int64),
                **_inputs(planner, columns),
            )

        task = planner.once((Quantile, columns), make)  # one binning serves every level
        task.levels = np.append(task.levels, self.q)
        task.found = np.empty_like(task.levels)
        targets = slot.offset + np.arange(slot.size).reshape(-1, width)
        task.targets = np.vstack([task.targets, targets])
        return slot


class _RankPass(_OrderPass):
    probe: Callable[["_RankPass", Particles], None]
    row: int  # the first of `particles.local`
    flat: Floats2  # one row of ranks, before it is cut into tiles


@kernel
def _cut_into_tiles(part: int, parts: int, task: _RankPass, row: int) -> None:
    """Copy this part of ``task.flat`` into one row of ``particles.local``."""
    local = task.particles.local
    size = task.particles.local.shape[2]
    for tile in range(*chunk_range(part, parts, len(local))):
        piece = task.flat[0, tile * size : (tile + 1) * size]
        copy(local[tile, row, : piece.size], piece)


@kernel
def _run_ranks(task: _RankPass) -> None:
    """Write the ranks of each column into the term's rows of ``particles.local``."""
    particles = task.particles
    columns = task.columns.values
    in_place = particles.local.shape[1] == 1  # tiles of a single row are one flat array
    out = as_row(particles.local, particles.n) if in_place else task.flat
    for i in range(len(columns)):
        ranks(
            columns[i], unequal_weights(task.weights), out[0], task.work.memory, particles.threads
        )
        if not in_place:
            parallel_for(_cut_into_tiles, particles.threads, (task, task.row + i))


@kernel(sums=True)
def _share_up_to(limit: float, values: Floats, weights: Floats) -> float:
    """The share of the weight whose values are at most ``limit``."""
    below = above = 0.0
    for i in range(values.size):
        below += where(values[i] <= limit, weights[i], 0.0)
        above += where(values[i] <= limit, 0.0, weights[i])
    return below / (below + above)


@kernel
def _probe_ranks(task: _RankPass, others: Particles) -> None:
    """Write the others' ranks in the cloud into their ``local``, in O(N) for each."""
    worker = task.particles.workers[0]
    columns = task.columns.values
    for tile in range(len(others.x)):
        select_tile(worker, others, tile)
        rows = evaluate(task.columns, worker)
        for i in range(len(rows)):
            for lane in range(worker.lanes):
                rank = _share_up_to(rows[i, lane], columns[i], task.weights.values)
                worker.local[task.row + i, lane] = rank


class Rank(TermOfEachParticle):
    """The weight of all the particles at or below this one, itself and its ties included.

    It is taken of each number that ``of`` returns, or of x. With ``at``, values of that, it is the
    distribution function there.
    """

    def __init__(
        self, of: Callable[..., Any] | None = None, *, at: ArrayLike | None = None
    ) -> None:
        self.of = self._function(of)
        self._set_points(at)

    def build(self, planner: TermPlanner) -> Slot:
        columns, shape = flat_columns(planner, self.of)
        if self.at is not None:
            points = Points(planner, self.at, shape, columns, self.of)
            inputs = {"columns": points.columns, "weights": flat_weights(planner)}
            return points.schedule(_RankPass, _probe_ranks, shape, **inputs)

        def make() -> Slot:
            slot = planner.reserve_local(shape)
            flat = planner.zeros(1, planner.particles.n)
            fields = {"row": slot.offset, "flat": flat, **_inputs(planner, columns)}
            planner.schedule(_RankPass, _run_ranks, probe=_probe_ranks, **fields)
            return slot

        return planner.once((Rank, columns), make)


class _WassersteinPass(_OrderPass):
    to: Floats2  # its points and its weights
    target: int  # among the scope's values


@kernel
def _run_wasserstein(task: _WassersteinPass) -> None:
    """Write the distance from the column's law to ``task.to`` into the scope's values."""
    particles = task.particles
    values = task.columns.values[0]
    weights = unequal_weights(task.weights)
    particles.scope.values[task.target] = wasserstein(
        values, task.to[0], weights, task.to[1], task.work.memory, particles.threads
    )


class Wasserstein(Term):
    """The exact distance W1 = ∫ |F - G| from the law of ``of``, or of x, to the Cloud ``to``."""

    def __init__(self, to: Cloud, of: Callable[..., Any] | None = None) -> None:
        if not isinstance(to, Cloud) or to.x.size != len(to):
            raise ModelError(f"to must be an fc.Cloud of one number for each point, not {to!r}")
        self.points = to.x.ravel()
        self.weights = to.weights
        self.of = self._function(of)

    def build(self, planner: TermPlanner) -> Slot:
        inputs = _inputs(planner, one_column(planner, self.of, "of"), self.points.size)
        slot = planner.reserve(())
        to = planner.zeros(2, self.points.size)
        to[0] = self.points
        to[1] = self.weights
        planner.schedule(_WassersteinPass, _run_wasserstein, to=to, target=slot.offset, **inputs)
        return slot
