"""What regression must know of a particle: all that its future depends on, at two rows in turn."""

import functools
from collections.abc import Collection

import numpy as np

from fastcmv._engine.parts import RunParts
from fastcmv._engine.population.choice import MEMBERS
from fastcmv._engine.run import JITTERED, Run
from fastcmv._engine.step import is_at_start_of_gap
from fastcmv._kernels.rows import copy
from fastcmv._measure.particles import Particles, Worker, select_tile
from fastcmv._numba.arrays import Floats, Integers1
from fastcmv._numba.jit import kernel, viewing
from fastcmv._numba.structs import Struct


class MarkovState(Struct):
    """Its rows are those of x, of what it owes in a hole of Y, and of the terms of its own crowd.

    The terms stand in for the crowd's members, which are too many to keep.
    """

    particles: Particles
    attached_rows: Integers1
    local_rows: Integers1
    size: int

    # Only after `follow_parents`.
    parents_row: int  # the first of the attached rows that hold the parent's; else -1
    inflation_at: int  # in the run's memory, with method="kalman"; else -1
    damping: float  # of the step back from this row

    def __init__(self, parts: RunParts) -> None:
        bound = parts.bound
        owed = bound.attached.get("owed")
        crowd = bound.model.population if MEMBERS in bound.attached else ()
        terms = [bound.terms.measure[name] for name in crowd]
        super().__init__(
            particles=bound.particles,
            attached_rows=np.arange(owed.size) + owed.offset if owed else np.zeros(0, np.int64),
            local_rows=np.array([t.offset + i for t in terms for i in range(t.size)], np.int64),
            parents_row=-1,
            inflation_at=-1,
            damping=1.0,
        )
        self.size = bound.particles.components + self.attached_rows.size + self.local_rows.size

    def follow_parents(self, parts: RunParts) -> None:
        """Have each particle carry its rows as they were at the row before, after any jitter.

        Kalman's analysis conditions those along with the state. A task at a row that reads them
        must have joined the run before this call.
        """
        self.parents_row = parts.bound.attach("parent", (self.size,)).offset
        parts.at_row.append(functools.partial(_become_parents, self))
        parts.before_terms.append(functools.partial(_follow_jitter, self))
        parts.on_moved_starts.append(
            functools.partial(self._follow_guiding, parts.bound.model.reset)
        )
        if parts.options.method == "kalman":
            self.inflation_at = parts.bound.remember("inflation", ()).offset

    def _follow_guiding(self, reset: Collection[int], row: int, starts: Floats) -> None:
        attached = self.particles.current_attached()
        for component in set(range(len(starts))) - {each % len(starts) for each in reset}:
            attached[:, self.parents_row + component].flat[: self.particles.n] = starts[component]


@viewing
def _row(state: MarkovState, worker: Worker, i: int) -> Floats:
    if i < len(worker.x):
        return worker.x[i]
    i -= len(worker.x)
    if i < state.attached_rows.size:
        return worker.attached[state.attached_rows[i]]
    return worker.local[state.local_rows[i - state.attached_rows.size]]


@kernel
def keep_state(cloud: Floats, state: MarkovState, worker: Worker) -> None:
    """Copy a tile's rows to their place in a cloud."""
    for i in range(state.size):
        copy(cloud[i, worker.first : worker.first + worker.lanes], _row(state, worker, i))


@kernel
def _become_parents(state: MarkovState, run: Run) -> None:
    """Write the parents' rows and ``damping``.

    Inflation makes up for sampling error, which a regression on few members fits as if it were
    real. Going back, it would then grow by the inflation at each row. So a step back gives that up:
    all of it where the members are at most twice the components, and none as they grow in number.
    """
    for i in range(state.size):
        _copy_to_parents(state, i)
    if state.inflation_at >= 0:
        inflation = max(run.memory[state.inflation_at], 1.0)
        state.damping = inflation ** -min(2 * state.size / run.particles.whole, 1.0)
        run.memory[state.inflation_at] = 1.0  # for a row without data


@kernel
def _follow_jitter(state: MarkovState, run: Run) -> None:
    """When a gap opens. The components that have been reset keep their values from before."""
    if run.row and run.table[JITTERED, run.row - 1] and is_at_start_of_gap(run):
        for component in range(run.particles.x.shape[1]):
            if component not in run.accumulators:
                _copy_to_parents(state, component)


@kernel
def _copy_to_parents(state: MarkovState, i: int) -> None:
    particles = state.particles
    worker = particles.workers[0]
    for tile in range(len(particles.x)):
        select_tile(worker, particles, tile)
        copy(worker.attached[state.parents_row + i], _row(state, worker, i))
