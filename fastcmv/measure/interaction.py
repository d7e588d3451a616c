"""The exact sum of a kernel over all pairs of particles."""

from collections.abc import Callable
from typing import Any

from fastcmv.compiler.frame import Slot
from fastcmv.compiler.loops import tile_loop
from fastcmv.kernels.jit import kernel
from fastcmv.kernels.rows import add_scaled, fill
from fastcmv.kernels.structs import call
from fastcmv.kernels.threads import share, spread
from fastcmv.measure.columns import Weights, flat_weights
from fastcmv.measure.finite import settle
from fastcmv.measure.particles import Particles, focus
from fastcmv.measure.planner import Planner
from fastcmv.measure.term import TERM_ARGUMENTS, Pass, Term

_PAIRS_PER_STEP = 4  # take about as long as moving one particle


class _InteractionPass(Pass):
    weights: Weights
    loop: int
    row: int  # the first of `particles.local`
    rows: int


@kernel
def _sum_pairs(part: int, parts: int, task: _InteractionPass, targets: Particles) -> None:
    """A tile of targets stays in the cache while every other particle passes by."""
    worker, sources, weights = task.particles.workers[part], task.particles.x, task.weights.values
    size = sources.shape[2]
    for tile in range(*share(part, parts, len(targets.x))):
        focus(worker, targets, tile)
        sums, lanes = worker.local[task.row : task.row + task.rows], worker.lanes
        for i in range(len(sums)):
            fill(sums[i, :lanes], 0.0)
        for other in range(weights.size):
            if weights[other]:
                for component in range(sources.shape[1]):
                    worker.point[component] = sources[other // size, component, other % size]
                call(task.loop, worker, worker.scratch)
                for i in range(len(sums)):
                    add_scaled(sums[i, :lanes], weights[other], worker.scratch[i])
        settle(sums, worker, task.label)


@kernel
def _probe(task: _InteractionPass, others: Particles) -> None:
    spread(_sum_pairs, task.particles.threads, (task, others))


@kernel
def _run(task: _InteractionPass) -> None:
    call(task.probe, task, task.particles)


class Interaction(Term):
    """Σ w k(x, other) over all particles ``other``, this one included. ``k`` may return a tuple.

    It is exact, in O(N²) time and O(N) memory. If k depends only on x - other, `Convolution` is
    far faster.
    """

    per_particle = True

    def __init__(self, k: Callable[..., Any]) -> None:
        self.k = self._required("k", k, (*TERM_ARGUMENTS, "other"))

    def build(self, planner: Planner) -> Slot:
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
            _probe,
            weights=flat_weights(planner),
            loop=tile_loop((k,), particles.tile_size),
            row=slot.offset,
            rows=k.size,
        )
        return slot
