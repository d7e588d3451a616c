"""Any compiled function of the whole cloud."""

from collections.abc import Callable
from typing import Any

from fastcmv._compiler.frame import Frame, Slot, TileLoop
from fastcmv._compiler.loops import tile_loop
from fastcmv._kernels.rows import all_finite, copy
from fastcmv._measure.columns import Weights, attach, flat_weights
from fastcmv._measure.finite import fail
from fastcmv._measure.planner import TermPlanner
from fastcmv._measure.term import TERM_ARGUMENTS, Pass, Term
from fastcmv._numba.arrays import Floats2
from fastcmv._numba.jit import kernel
from fastcmv._numba.threads import chunk_range, parallel_for


class _FunctionalPass(Pass):
    weights: Weights
    frame: Frame  # its point holds the weights, and then a row for each particle
    loop: TileLoop
    result: Floats2
    target: int


@kernel
def _lay_out_cloud(part: int, parts: int, task: _FunctionalPass) -> None:
    x, n, point = task.particles.x, task.particles.n, task.frame.point
    tiles, components, size = x.shape
    for tile in range(*chunk_range(part, parts, tiles)):
        first, stop = tile * size, min((tile + 1) * size, n)
        copy(point[first:stop], task.weights.values[first:])
        states = point[n + first * components :]
        for component in range(components):
            for lane in range(stop - first):
                states[lane * components + component] = x[tile, component, lane]


@kernel
def _run(task: _FunctionalPass) -> None:
    particles = task.particles
    parallel_for(_lay_out_cloud, particles.threads, (task,))
    attach(task.frame, particles)
    task.loop(task.frame, task.result)
    values = particles.scope.values[task.target : task.target + len(task.result)]
    for i in range(values.size):
        values[i] = task.result[i, 0]
    if not all_finite(values):
        fail(task.label)


class Functional(Term):
    """Whatever ``g(x, w)`` makes of the whole cloud: a number, a tuple or an array.

    ``x`` has shape (N,) or (N, d), and ``w`` holds N weights that sum to one. Both are read-only.
    """

    def __init__(self, g: Callable[..., Any]) -> None:
        self.g = self._required("g", g, (*TERM_ARGUMENTS, "w"))

    def build(self, planner: TermPlanner) -> Slot:
        particles, n = planner.particles, planner.particles.n
        w, x = Slot("point", (n,)), Slot("point", (n, *particles.shape), n)
        point = planner.zeros(w.size + x.size)

        def example(slot: Slot) -> Any:
            if slot == x:
                return particles.states(copy=False)
            return 1 / n if slot == w else planner.example(slot)

        g = planner.bind(self.g, example=example, x=x, w=w, m=planner.whole_cloud_terms())
        slot = planner.reserve(g.shape)
        planner.schedule(
            _FunctionalPass,
            _run,
            weights=flat_weights(planner),
            frame=Frame(point=point),
            loop=tile_loop((g,), 1),
            result=planner.zeros(g.size, 1),
            target=slot.offset,
        )
        return slot
