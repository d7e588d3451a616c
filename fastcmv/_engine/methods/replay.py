"""Cross the run's current gap again, from other states and with other normals.

The model's own engine does that on a second cloud, so guiding knows nothing of Euler steps,
transitions, paths or schemes. Measure terms are lent by the run, whose plain cloud crosses the gap
alongside: they are those of the law before the row's data, which no proposal may change.
"""

import dataclasses
import functools
import math
from typing import TYPE_CHECKING

import numpy as np

from fastcmv._data.schedule import Schedule
from fastcmv._engine.methods.columns import columns_of, row_normals, write_columns
from fastcmv._engine.methods.restart import RestartPoint, restore
from fastcmv._engine.noise import draw_normals
from fastcmv._engine.parts import RunParts
from fastcmv._engine.run import Run
from fastcmv._engine.step import is_between_rows, lend_terms, move_and_weigh, run_tasks, step
from fastcmv._errors import FilterError, ModelError
from fastcmv._kernels.random import Purpose
from fastcmv._kernels.rows import add_scaled, fill
from fastcmv._measure.particles import Particles, Worker, select_tile
from fastcmv._measure.sums import Sums
from fastcmv._numba.arrays import Floats, Floats2, Integers, Integers1
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Struct
from fastcmv._numba.threads import chunk_range, parallel_for

if TYPE_CHECKING:
    from fastcmv._engine.engine import Engine

_FEWEST_LANES = 8192  # of the second cloud, so that a small filter tries many points in one pass
_OTHER_NOISE = 0x5DEECE66D  # changes the key: a proposal must not have seen the noise that it uses
NUDGE = 1e-3  # of one normal, for derivatives


class _Crossing(Struct):
    """The gap's normals are z = ξ + basis shifts, with ξ the particle's own noise, or zero."""

    run: Run
    point: RestartPoint
    first_segment: int
    sources: int  # normals in a step
    has_noise: bool
    basis: Floats2  # a row for each normal, step after step
    shifts: Floats2
    nudged: Integers1  # for each particle, a normal to which it adds `NUDGE`; or empty
    borrows_terms: bool
    only_weighs: bool  # the states are those at the gap's end
    failed: bool


class Replay:
    """The gap of the row at which ``engine`` stands, which must have begun at ``point``."""

    def __init__(self, engine: "Engine", point: RestartPoint) -> None:
        self._engine = engine
        self._point = point
        model = engine.model
        run = engine.run
        sources = engine.parts.noise_sources
        self._crossing = _Crossing(run=run, point=point, sources=sources)
        self._capacity = max(engine.particles.n, _FEWEST_LANES)
        particles = Particles(self._capacity, engine.particles.shape)
        write_columns(particles.x, columns_of(engine.particles.current()[:1], 1))  # shows shapes
        options = dataclasses.replace(
            engine.options, resample=None, record={}, jitter=False, method="bootstrap", qmc=False
        )
        self._second = engine.borrower(options, particles, self._plug_in)
        self._second.run.sum_tile = _skip_sums
        self._second.run.merge = _skip_merge
        self._schedule: Schedule | None = None
        self._most_steps = 1
        self._tiles = particles.x
        self._log_weights = particles.log_weights
        self.on_samples = engine.bound.kind == "samples"
        # Whether a particle has noise that is not guided, and so depends on its place in memory.
        self.has_other_noise = (
            model.names("transition", "rng")
            or model.names("after_step", "z", "rng")
            or model.has("common_diffusion")
        )

    def _plug_in(self, parts: RunParts) -> None:
        parts.normals = functools.partial(_shifted_normals, self._crossing)
        parts.automatic_steps = False  # it takes the steps that the run has chosen
        parts.largest_rate_step = self._engine.parts.largest_rate_step
        parts.finishes_rows_apart = self._engine.run.finishes_rows_apart
        parts.before_terms.clear()  # the run itself resets its accumulators

    def open(self, *, only_weighs: bool = False) -> None:
        """Take up the run's row. With ``only_weighs``, the states given are those at its end."""
        run = self._engine.run
        second = self._second
        stop = run.segments[run.row + 1]
        first = stop if only_weighs else run.segments[run.row]
        self.n_steps = int(run.steps[first:stop].sum())
        self.n_normals = self.n_steps * self._crossing.sources
        # The run may have given this gap more steps than its schedule has, which need memory.
        if self._schedule is not self._engine.schedule or self.n_steps > self._most_steps:
            self._schedule = self._engine.schedule
            self._most_steps = max(self.n_steps, 1)
            self._resize(self._capacity, 0)
            second.load(self._schedule._replace(steps=run.steps))
        second.run.steps = run.steps  # a new array, each time that the run loads the schedule
        self._crossing.first_segment = first
        scope = self._second.scope
        scope.params[:] = self._engine.scope.params
        scope.key = self._engine.scope.key ^ _OTHER_NOISE
        scope.row = self._point.rows_before
        scope.latest[:] = self._point.latest
        self._crossing.only_weighs = only_weighs
        self._crossing.borrows_terms = run.has_measure and (
            run.finishes_rows_apart or not only_weighs
        )

    def parents(self) -> Floats:
        """The states from which the gap is crossed, and below them the rows that they carry."""
        engine = self._engine
        n = engine.particles.n
        x = engine.particles.current() if self._crossing.only_weighs else self._point.x
        slots = [engine.bound.attached[name] for name in self._second.bound.attached]
        return np.concatenate(
            [columns_of(x, n), *(columns_of(self._point.attached[:, at.span], n) for at in slots)]
        )

    def log_likelihoods(
        self,
        parents: Floats,
        basis: Floats,
        shifts: Floats,
        *,
        index: int = 0,
        has_noise: bool = False,
        nudged: Integers | None = None,
    ) -> Floats:
        """What the row adds to each log-weight: NaN for all, if the model fails for any.

        ``index`` is that of the first particle, for the address of its noise.
        """
        crossing = self._crossing
        second = self._second
        d = second.particles.components
        particles = self._resize(parents.shape[1], index)
        write_columns(particles.x, parents[:d])
        write_columns(particles.attached, parents[d:])
        particles.log_weights[:] = 0.0
        particles.log_total = 0.0
        for name, slot in second.bound.remembered.items():
            kept = self._engine.bound.remembered[name]
            second.run.memory[slot.span] = self._point.memory[kept.span]
        crossing.has_noise = has_noise
        crossing.basis = np.ascontiguousarray(basis)
        crossing.shifts = np.ascontiguousarray(shifts)
        crossing.nudged = np.zeros(0, np.int64) if nudged is None else nudged
        crossing.failed = False
        try:
            _cross(crossing, second.run)
        except (FilterError, ModelError, ArithmeticError, ValueError, IndexError):
            crossing.failed = True
            _cross(crossing, second.run)  # the run's own cloud must still arrive
            for worker in particles.workers:
                worker.failure[0] = 0
            return np.full(particles.n, math.nan)
        return particles.log_weights.copy()

    @property
    def capacity(self) -> int:
        """The most particles in one crossing."""
        return self._capacity

    def _resize(self, n: int, index: int) -> Particles:
        particles = self._second.particles
        particles.n = n
        particles.x = self._tiles[: -(-n // particles.tile_size)]
        particles.log_weights = self._log_weights[:n]
        particles.threads = min(self._engine.particles.threads, len(particles.x))
        particles.scope.origin = index
        return particles

    def ends(self) -> Floats:
        """The states after the last crossing."""
        return columns_of(self._second.particles.x, self._second.particles.n)

    def carried(self) -> dict[str, Floats]:
        """The tiles of what the particles carry after the last crossing, by name."""
        return {name: self._second.attached(name) for name in self._second.bound.attached}

    def residuals(self) -> Floats:
        """Of the last crossing, if it was of a path in several steps. Else there are no rows."""
        n = self._second.particles.n
        path = self._second.run.path
        if self.on_samples or self.n_steps < 2 or not len(path.carry):
            return np.zeros((0, n))
        return np.nan_to_num(columns_of(path.carry[: len(self._second.particles.x)], n))

    def noise_along(self, basis: Floats, n: int, index: int) -> Floats:
        """basisᵀ ξ for each particle."""
        projections = np.zeros((basis.shape[1], n))
        self._crossing.basis = np.ascontiguousarray(basis)
        self._crossing.shifts = projections
        _project_noise(self._crossing, self._resize(n, index))
        return projections

    def fresh_normals(self, rows: int, n: int, index: int) -> Floats:
        """Normals that are independent of ξ, and of those of any other row of the run."""
        return row_normals(self._resize(n, index), rows)


@kernel
def _skip_sums(sums: Sums, particles: Particles, worker: Worker) -> None:
    """The second cloud needs no moments, and one trial that fails must not stop the others."""


@kernel
def _skip_merge(sums: Sums, particles: Particles) -> None:
    """As `_skip_sums`."""


@kernel
def _shifted_normals(crossing: _Crossing, row: Floats, worker: Worker, source: int) -> None:
    step = worker.scope.step
    normal = (step - crossing.point.step) * crossing.sources + source
    live = row[: worker.lanes]
    if crossing.has_noise:
        draw_normals(row, worker, Purpose.MOVE.value, step, source)
    else:
        fill(live, 0.0)
    for j in range(len(crossing.shifts)):
        if crossing.basis[normal, j]:
            add_scaled(live, crossing.basis[normal, j], crossing.shifts[j, worker.first :])
    nudged = crossing.nudged[worker.first : worker.first + worker.lanes]
    for i in range(nudged.size):
        live[i] += NUDGE if nudged[i] == normal else 0.0


@kernel
def _cross(crossing: _Crossing, second: Run) -> None:
    """Take the second cloud to the row, unless it has failed. The run ends where it began."""
    run = crossing.run
    second.row = crossing.point.row
    second.segment = crossing.first_segment
    second.substep = 0
    second.particles.scope.now = run.edges[second.segment]
    second.particles.scope.step = crossing.point.step
    if not crossing.borrows_terms:
        second.ends_row = crossing.failed
        while not second.ends_row:
            move_and_weigh(second)
        return
    if not crossing.failed:  # else it goes on from the failing step, in time with other MPI ranks
        restore(crossing.point, run)
        run.ends_row = False
    while not run.ends_row:
        if not (crossing.failed or (crossing.only_weighs and is_between_rows(run))):
            lend_terms(run, second)
            move_and_weigh(second)
        _step_within_gap(run)


@inlined
def _step_within_gap(run: Run) -> None:
    move_and_weigh(run)
    if not run.ends_row:
        run_tasks(run.after_step, run)


@kernel
def replay_from(point: RestartPoint, run: Run) -> None:
    """Take the run back to ``point``, and again to where it stands: weighed, at a row."""
    row = run.row
    restore(point, run)
    while run.row < row:
        step(run)
    run.ends_row = False
    while not run.ends_row:
        _step_within_gap(run)


@kernel
def _project_noise(crossing: _Crossing, particles: Particles) -> None:
    parallel_for(_project_tiles, particles.threads, (crossing, particles))


@kernel
def _project_tiles(part: int, parts: int, crossing: _Crossing, particles: Particles) -> None:
    """Add basisᵀ ξ to the shifts."""
    worker = particles.workers[part]
    for tile in range(*chunk_range(part, parts, len(particles.x))):
        select_tile(worker, particles, tile)
        for normal in range(len(crossing.basis)):
            step, source = divmod(normal, crossing.sources)
            draw_normals(
                worker.noise, worker, Purpose.MOVE.value, crossing.point.step + step, source
            )
            for j in range(len(crossing.shifts)):
                if crossing.basis[normal, j]:
                    row = crossing.shifts[j, worker.first : worker.first + worker.lanes]
                    add_scaled(row, crossing.basis[normal, j], worker.noise)
