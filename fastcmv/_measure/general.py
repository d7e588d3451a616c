"""The terms that assume no structure: any kernel of two particles, any function of the cloud."""

from collections.abc import Callable
from typing import Any

from numpy.typing import ArrayLike

from fastcmv._compiler.frame import Bundle, Frame, Slot, TileLoop
from fastcmv._compiler.loops import tile_loop
from fastcmv._kernels.rows import add_scaled, all_finite, copy, fill
from fastcmv._measure.columns import Weights, flat_weights, share_scope
from fastcmv._measure.fixed_points import Points, TermOfEachParticle
from fastcmv._measure.particles import Particles, select_tile
from fastcmv._measure.planner import TermPlanner
from fastcmv._measure.term import TERM_ARGUMENTS, Pass, Term, raise_not_finite, require_finite
from fastcmv._numba.arrays import Floats2
from fastcmv._numba.jit import kernel
from fastcmv._numba.threads import chunk_range, parallel_for

_PAIRS_PER_STEP = 4  # pairs that take as long as moving one particle; it sets the number of threads


class _InteractionPass(Pass):
    probe: Callable[["_InteractionPass", Particles], None]
    weights: Weights
    loop: TileLoop
    row: int  # the first of `particles.local`
    rows: int


@kernel
def _sum_pairs(part: int, parts: int, task: _InteractionPass, targets: Particles) -> None:
    """Write Σ w k(x, other) into the term's rows of ``local``, for this part's tiles of targets.

    A tile of targets stays in the cache while every particle of the cloud passes by as ``other``.
    """
    worker = task.particles.workers[part]
    sources = task.particles.x
    weights = task.weights.values
    size = sources.shape[2]
    for tile in range(*chunk_range(part, parts, len(targets.x))):
        select_tile(worker, targets, tile)
        sums = worker.local[task.row : task.row + task.rows]
        lanes = worker.lanes
        for i in range(len(sums)):
            fill(sums[i, :lanes], 0.0)
        for other in range(weights.size):
            if weights[other]:
                for component in range(sources.shape[1]):
                    worker.point[component] = sources[other // size, component, other % size]
                task.loop(worker, worker.scratch)
                for i in range(len(sums)):
                    add_scaled(sums[i, :lanes], weights[other], worker.scratch[i])
        require_finite(sums, worker, task.label)


@kernel
def _probe(task: _InteractionPass, others: Particles) -> None:
    parallel_for(_sum_pairs, task.particles.threads, (task, others))


@kernel
def _run_interaction(task: _InteractionPass) -> None:
    task.probe(task, task.particles)


class Interaction(TermOfEachParticle):
    """Σ w k(x, other) over all particles ``other``, this one included. ``k`` may return a tuple.

    It is exact, in O(N²) time and O(N) memory. If k depends only on x - other, `Convolution` is
    far faster. With ``at``, it is taken at those states.
    """

    def __init__(self, k: Callable[..., Any], *, at: ArrayLike | None = None) -> None:
        self.k = self._required("k", k, (*TERM_ARGUMENTS, "other"))
        self._set_points(at)

    def build(self, planner: TermPlanner) -> Slot:
        particles = planner.particles

        def example(slot: Slot) -> Any:
            return planner.example(slot._replace(field="x") if slot.field == "point" else slot)

        m = Bundle.of(planner.measure) if self.at is None else planner.whole_cloud_terms()
        k = planner.bind(self.k, example=example, other=Slot("point", particles.shape), m=m)
        planner.need_scratch(k.size)
        planner.point_size = max(planner.point_size, particles.components)
        fields: dict[str, Any] = {
            "weights": flat_weights(planner),
            "loop": tile_loop((k,), particles.tile_size),
            "rows": k.size,
        }
        if self.at is not None:
            points = Points(planner, self.at, particles.shape)
            return points.schedule(_InteractionPass, _probe, k.shape, **fields)
        slot = planner.reserve_local(k.shape)
        planner.work_per_particle += planner.sources / _PAIRS_PER_STEP
        planner.schedule(
            _InteractionPass, _run_interaction, probe=_probe, row=slot.offset, **fields
        )
        return slot


class _FunctionalPass(Pass):
    weights: Weights
    n: int  # the particles that g sees: any others are only there to read the terms
    frame: Frame  # its point holds the weights, and then a row for each particle
    loop: TileLoop
    result: Floats2
    target: int  # the first of `scope.values`


@kernel
def _lay_out_cloud(part: int, parts: int, task: _FunctionalPass) -> None:
    """Copy this part's weights and states into ``frame.point``, as g expects them."""
    x = task.particles.x
    n = task.n
    point = task.frame.point
    _, components, size = x.shape
    for tile in range(*chunk_range(part, parts, -(-n // size))):
        first = tile * size
        stop = min((tile + 1) * size, n)
        copy(point[first:stop], task.weights.values[first:])
        states = point[n + first * components :]
        for component in range(components):
            for lane in range(stop - first):
                states[lane * components + component] = x[tile, component, lane]


@kernel
def _run_functional(task: _FunctionalPass) -> None:
    """Call g once, and write its result into the scope's values."""
    particles = task.particles
    parallel_for(_lay_out_cloud, particles.threads, (task,))
    share_scope(task.frame, particles)
    task.loop(task.frame, task.result)
    values = particles.scope.values[task.target : task.target + len(task.result)]
    for i in range(values.size):
        values[i] = task.result[i, 0]
    if not all_finite(values):
        raise_not_finite(task.label)


class Functional(Term):
    """Whatever ``g(x, w)`` makes of the whole cloud: a number, a tuple or an array.

    ``x`` has shape (N,) or (N, d), and ``w`` holds N weights that sum to one. Both are read-only.
    """

    def __init__(self, g: Callable[..., Any]) -> None:
        self.g = self._required("g", g, (*TERM_ARGUMENTS, "w"))

    def build(self, planner: TermPlanner) -> Slot:
        particles = planner.particles
        n = planner.sources
        w = Slot("point", (n,))
        x = Slot("point", (n, *particles.shape), n)
        point = planner.zeros(w.size + x.size)

        def example(slot: Slot) -> Any:
            if slot == x:
                return particles.states(copy=False)[:n]
            return 1 / n if slot == w else planner.example(slot)

        g = planner.bind(self.g, example=example, x=x, w=w, m=planner.whole_cloud_terms())
        slot = planner.reserve(g.shape)
        planner.schedule(
            _FunctionalPass,
            _run_functional,
            weights=flat_weights(planner),
            n=n,
            frame=Frame(point=point),
            loop=tile_loop((g,), 1),
            result=planner.zeros(g.size, 1),
            target=slot.offset,
        )
        return slot
