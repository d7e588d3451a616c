"""The exact sum of a kernel over all pairs of particles."""

from collections.abc import Callable
from typing import Any

from fastcmv._compiler.frame import Slot, TileLoop
from fastcmv._compiler.loops import tile_loop
from fastcmv._kernels.rows import add_scaled, fill
from fastcmv._measure.columns import Weights, flat_weights
from fastcmv._measure.finite import settle
from fastcmv._measure.particles import Particles, select_tile
from fastcmv._measure.planner import TermPlanner
from fastcmv._measure.term import TERM_ARGUMENTS, Pass, Term
from fastcmv._numba.jit import kernel
from fastcmv._numba.threads import chunk_range, parallel_for

_PAIRS_PER_STEP = 4  # take about as long as moving one particle


class _InteractionPass(Pass):
    probe: Callable[["_InteractionPass", Particles], None]
    weights: Weights
    loop: TileLoop
    row: int  # the first of `particles.local`
    rows: int


@kernel
def _sum_pairs(part: int, parts: int, task: _InteractionPass, targets: Particles) -> None:
    """A tile of targets stays in the cache while every other particle passes by."""
    worker, sources, weights = task.particles.workers[part], task.particles.x, task.weights.values
    size = sources.shape[2]
    for tile in range(*chunk_range(part, parts, len(targets.x))):
        select_tile(worker, targets, tile)
        sums, lanes = worker.local[task.row : task.row + task.rows], worker.lanes
        for i in range(len(sums)):
            fill(sums[i, :lanes], 0.0)
        for other in range(weights.size):
            if weights[other]:
                for component in range(sources.shape[1]):
                    worker.point[component] = sources[other // size, component, other % size]
                task.loop(worker, worker.scratch)
                for i in range(len(sums)):
                    add_scaled(sums[i, :lanes], weights[other], worker.scratch[i])
        settle(sums, worker, task.label)


@kernel
def _probe(task: _InteractionPass, others: Particles) -> None:
    parallel_for(_sum_pairs, task.particles.threads, (task, others))


@kernel
def _run(task: _InteractionPass) -> None:
    task.probe(task, task.particles)


class Interaction(Term):
    """Σ w k(x, other) over all particles ``other``, this one included. ``k`` may return a tuple.

    It is exact, in O(N²) time and O(N) memory. If k depends only on x - other, `Convolution` is
    far faster.
    """

    per_particle = True

    def __init__(self, k: Callable[..., Any]) -> None:
        self.k = self._required("k", k, (*TERM_ARGUMENTS, "other"))

    def build(self, planner: TermPlanner) -> Slot:
        particles = planner.particles

        def example(slot: Slot) -> Any:
            return planner.example(slot._replace(field="x") if slot.field == "point" else slot)

        k = planner.bind(self.k, example=example, other=Slot("point", particles.shape))
        slot = planner.reserve_local(k.shape)
        planner.need_scratch(k.size)
        planner.point_size = max(planner.point_size, particles.components)
        planner.work_per_particle += particles.n / _PAIRS_PER_STEP
        planner.schedule(
            _InteractionPass,
            _run,
            probe=_probe,
            weights=flat_weights(planner),
            loop=tile_loop((k,), particles.tile_size),
            row=slot.offset,
            rows=k.size,
        )
        return slot
