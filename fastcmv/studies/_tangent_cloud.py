"""A Picard filter whose particles carry tangents, and the sums that turn those into errors."""

import numpy as np

from fastcmv._compiler.binding import Bound
from fastcmv._compiler.frame import Scope
from fastcmv._engine.build import Builder
from fastcmv._engine.cloud import draw_particles
from fastcmv._engine.coefficients import loop_address
from fastcmv._engine.engine import Engine
from fastcmv._engine.options import Options
from fastcmv._engine.path import Path
from fastcmv._engine.progress import Progress
from fastcmv._engine.run import Run
from fastcmv._kernels.memory import room_for
from fastcmv._kernels.moments import centred_product
from fastcmv._kernels.rows import add_scaled, fill
from fastcmv._kernels.weights import exponentiate
from fastcmv._measure.moments import Mean
from fastcmv._measure.particles import Worker, select_tile
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats, Floats3, aligned_zeros
from fastcmv._numba.jit import kernel
from fastcmv._numba.structs import Task, address_of, call
from fastcmv._numba.threads import chunk_range, parallel_for
from fastcmv._runs.replay import Plan
from fastcmv.studies._tangents import (
    EPSILON,
    TangentRun,
    copy_rows,
    resample_with_twins,
    sweep_with_twins,
)


class _Reading(Task):
    run: TangentRun
    f: int  # a loop, or 0 for the state itself
    mean_at: int  # of f, among the scope's values
    work: Floats3  # for each worker: ones, f at the particles, and f at a twin
    tiles: Floats3
    table: Floats3  # (rows, twins, ε U of the log-mass and then of each mean)


@kernel
def _evaluate(task: _Reading, worker: Worker, out: Floats) -> None:
    if task.f:
        call(task.f, worker, out)
    else:
        copy_rows(out, worker.x, worker.lanes)


@kernel
def _read_tiles(part: int, parts: int, task: _Reading) -> None:
    """Σ w Λ, and Σ w ((f - π(f)) Λ + ∇f·V)."""
    particles, work, size = task.run.particles, task.work[part], task.tiles.shape[2] - 1
    ones, own, moved = work[0], work[1 : 1 + size], work[1 + size :]
    worker, (start, stop) = particles.workers[part], chunk_range(part, parts, len(particles.x))
    means, zero = particles.scope.values[task.mean_at :], np.float64(0.0)
    for tile in range(start, stop):
        select_tile(worker, particles, tile)
        weights = worker.z[0, : worker.lanes]
        exponentiate(weights, worker.log_weights, particles.log_total)
        _evaluate(task, worker, own)
        for twin in range(task.tiles.shape[1]):
            rows, sums = task.run.twins[tile, twin], task.tiles[tile, twin]
            worker.x = rows[:-1]
            _evaluate(task, worker, moved)
            sums[0] = centred_product(weights, rows[-1], zero, ones, zero)
            for i in range(size):
                add_scaled(moved[i, : worker.lanes], -1.0, own[i])
                sums[1 + i] = centred_product(weights, rows[-1], zero, own[i], means[i])
                sums[1 + i] += centred_product(weights, moved[i], zero, ones, zero)


@kernel
def _read_row(task: _Reading) -> None:
    parallel_for(_read_tiles, task.run.particles.threads, (task,))
    for twin in range(task.tiles.shape[1]):
        total = task.table[task.run.row, twin]
        fill(total, 0.0)
        for tile in range(len(task.tiles)):
            add_scaled(total, 1.0, task.tiles[tile, twin])


class TangentCloud:
    """Compiles and allocates once, for many runs. ``options`` record the test function as "f"."""

    def __init__(self, model: Model, plan: Plan, options: Options, twins: int) -> None:
        self._model, (self._schedule, clock) = model, plan
        particles = draw_particles(model, options.n_particles, 0)
        builder = Builder(model, particles, options, clock.input_shapes)
        observed = () if clock.flat else (clock.n_channels,)
        self.engine = Engine(builder, "path", observed, 0, 0, TangentRun)
        assert isinstance(self.engine.run, TangentRun)
        self._run, self.shape = self.engine.run, builder.records["f"].shape
        sensor = builder.parts(observed).sensor(clock.n_channels)
        assert isinstance(sensor, Bound)
        self._run.sensor = loop_address((sensor,), particles.tile_size)
        size = 2.0 * twins * (particles.components + 1) * particles.n
        with room_for(size, f"the tangents of {particles.n} particles"):
            self._add_twins(twins, clock.n_channels)
            self._add_reading(twins)

    def _add_twins(self, twins: int, channels: int) -> None:
        run, particles, schedule = self._run, self.engine.particles, self._schedule
        d, size = particles.components, particles.tile_size
        self._twins = aligned_zeros(2, particles.tiles, twins, d + 1, size)
        run.work = aligned_zeros(len(particles.workers), d + 4 * channels, size)
        run.twin_dz = np.zeros((twins, channels))
        run.dz = np.array(schedule.integrals.dz if schedule.integrals else schedule.data * np.nan)
        run.later = Scope(params=particles.scope.params, explains=True)
        run.unobserved = Run(particles=particles, motion=run.motion, path=Path())
        kind = TangentRun._numba_type_
        run.own_sweep, run.sweep = run.sweep, address_of(sweep_with_twins, kind)
        if run.resample:
            run.ancestors = np.zeros(particles.n, np.int64)
            run.own_resample, run.resample = run.resample, address_of(resample_with_twins, kind)

    def _add_reading(self, twins: int) -> None:
        builder, particles = self.engine.builder, self.engine.particles
        term, slot = builder.options.record["f"], builder.records["f"]
        assert isinstance(term, Mean)
        functions = (builder.planner.bind(term.f),) if term.f else ()
        self._reading = _Reading(
            _read_row,
            run=self._run,
            f=loop_address(functions, particles.tile_size),
            mean_at=slot.offset,
            work=np.ones((len(particles.workers), 1 + 2 * slot.size, particles.tile_size)),
            tiles=np.zeros((particles.tiles, twins, 1 + slot.size)),
            table=np.zeros((len(self._schedule.times), twins, 1 + slot.size)),
        )

    def errors(self, seed: int, dz_key: int, progress: Progress) -> Floats:
        """Exact - Picard to leading order: (rows, twins, the log-mass and then each mean)."""
        run, engine, particles = self._run, self.engine, self.engine.particles
        engine.restart(self._model, seed)
        engine.load(self._schedule)
        run.twins, run.spare_twins = self._twins
        run.twins[:, :, :-1] = (particles.spare if particles.swapped else particles.x)[:, None]
        run.twins[:, :, -1], run.dz_key = 0.0, dz_key
        run.at_row = [self._reading]
        try:
            engine.walk(progress)
        finally:
            run.at_row = []  # a cycle would keep the clouds alive
        return self._reading.table / EPSILON
