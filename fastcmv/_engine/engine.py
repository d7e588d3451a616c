"""One cloud with its compiled model: load a schedule, walk it, and read the results."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fastcmv._cloud import Cloud
from fastcmv._compiler.frame import Slot
from fastcmv._compiler.loops import naming_the_function
from fastcmv._data.clock import Clock
from fastcmv._data.inputs import Inputs
from fastcmv._data.observations import Observations
from fastcmv._data.schedule import Schedule, plan
from fastcmv._engine.bound_model import BoundModel, DataLayout, flat_params
from fastcmv._engine.build import build_run
from fastcmv._engine.cloud import Snapshot, draw_particles
from fastcmv._engine.diagnosis import explain_failure, require_pairing, warn_of_collapse
from fastcmv._engine.footprint import require_room_for_run
from fastcmv._engine.options import Options
from fastcmv._engine.parts import Plugin
from fastcmv._engine.population.choice import MEMBERS, Population, choose_population
from fastcmv._engine.progress import Progress, in_slices
from fastcmv._engine.run import (
    DEGENERATE,
    ESS,
    GUIDED,
    JITTERED,
    LOG_LIKELIHOOD,
    LOG_MASS,
    RESAMPLED,
    VALUES,
)
from fastcmv._engine.step import advance, reset, rewind
from fastcmv._errors import FilterError
from fastcmv._kernels.memory import Budget, room_for
from fastcmv._kernels.seeds import Stream, stream_key
from fastcmv._measure.particles import Particles, read_tiles, write_tiles
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats
from fastcmv._numba.callbacks import passing_on
from fastcmv._numba.pacing import paced
from fastcmv._numba.threads import WORK_PER_THREAD, reserve_threads
from fastcmv._result import Result


class ScheduledData(NamedTuple):
    """A piece of data, cut into steps, and where a filter stands after it."""

    schedule: Schedule
    clock: Clock

    @property
    def layout(self) -> DataLayout:
        return DataLayout.of(self.clock)

    def start(self, model: Model) -> Model:
        """The model, with the inputs at the start of these data if its ``initial`` reads them."""
        if not model.initial.reads_inputs:
            return model
        values = {}
        row = self.schedule.inputs[0]
        for name, shape in self.clock.input_shapes.items():
            part, row = np.split(row, [math.prod(shape)])
            values[name] = part.reshape(shape)
        return model.starting_with(values)


def schedule_data(
    model: Model,
    observations: Observations,
    options: Options,
    inputs: Any,
    clock: Clock | None = None,
) -> ScheduledData:
    """A later piece comes with the ``clock`` of the one before."""
    if clock is None and isinstance(observations, Observations):
        require_pairing(model, observations)
    parsed = Inputs.of(inputs)
    planned = plan(observations, clock, dt=options.dt, discrete=model.discrete, inputs=parsed)
    return ScheduledData(*planned)


class Engine:
    """Compiles and allocates once, for any number of runs.

    Compiled code holds no GIL, so Python threads can each drive an engine of their own.

    Args:
        stream: which of the seed's independent noises it draws.
        particles: by default they are drawn from the initial law.
        plugins: the features that join the run.
        lender: an engine whose measure terms this one reads, in place of its own.
        varying_params: the parameters of which each particle has a value, in `attached`.
        population: by default the kind that a filter needs, or with a ``lender`` that one's.
    """

    def __init__(
        self,
        model: Model,
        options: Options,
        data: DataLayout,
        seed: int,
        *,
        stream: int = Stream.FILTER,
        particles: Particles | None = None,
        plugins: Iterable[Plugin] = (),
        lender: "Engine | None" = None,
        varying_params: Collection[str] = (),
        population: Population | None = None,
    ) -> None:
        self.model = model
        self.options = options
        self.seed = seed
        self._stream = stream
        self._data = data
        self._varying_params = varying_params
        key = stream_key(seed, stream)
        admit = None if lender else functools.partial(require_room_for_run, model, options, 0)
        lending = lender.bound if lender else None
        if not (population or lender):
            population = choose_population(model, options, data, params_vary=bool(varying_params))
        self.population: Any = population
        with Budget.current() as self.budget:
            self.particles = particles or draw_particles(
                model, options.n_particles, key, admit=admit, qmc=options.qmc
            )
            if population:
                self.particles = population.retiled(self.particles)
            self.bound: BoundModel = BoundModel(
                model, self.particles, data, options.record, lending, varying_params, population
            )
            self.run, parts = build_run(self.bound, options, plugins)
            if parts.watch:
                parts.watch.connect(self, parts)
        self.scope = self.particles.scope
        self.parts = parts
        # Of one step, in moves of one component of one particle.
        extra_work = parts.update_cost + self.bound.terms.work_per_particle - 1
        self.work: float = self.particles.n * (self.particles.components + extra_work)
        if population:
            population.connect(self)
        self._reset()

    def borrower(self, options: Options, particles: Particles, plugin: Plugin) -> "Engine":
        """An engine for the same model and data on another cloud, with this one's terms."""
        return Engine(
            self.model,
            options,
            self._data,
            self.seed,
            particles=particles,
            plugins=[plugin],
            lender=self,
            varying_params=self._varying_params,
        )

    def _reset(self, start: Snapshot | None = None) -> None:
        """The population's members are drawn, unless they are to come from ``start``."""
        reset(self.run, stream_key(self.seed, self._stream))
        is_restored = start and MEMBERS in {*start.attached, *start.memory}
        if self.population and not is_restored:
            self.population.start(self)
        for name in self._varying_params:
            self.attached(f"params.{name}")[:] = np.reshape(self.model.params[name], (-1, 1))

    def attached(self, name: str) -> Floats:
        """The tiles of a value that each particle carries, until the next resampling."""
        return self.particles.current_attached()[:, self.bound.attached[name].span]

    def set_params(self, model: Model) -> None:
        """Take the values of a model that differs in nothing else."""
        self.model = model
        self.scope.params[:] = flat_params(model)
        self.run.stale = True

    def restart(self, model: Model, seed: int) -> None:
        """Begin again from the initial law. ``model`` may differ in its values only."""
        self.seed = seed
        key = stream_key(seed, self._stream)
        draw_particles(model, self.particles.n, key, self.particles, qmc=self.options.qmc)
        self.set_params(model)
        self._reset()

    def snapshot(self, *, copy: bool) -> Snapshot:
        n = self.particles.n
        return Snapshot.of(
            self.particles,
            copy=copy,
            log_mass=self.run.log_mass,
            log_likelihood=self.run.log_likelihood,
            step=self.scope.step,
            row=self.scope.row,
            latest=self.scope.latest.copy(),
            dt=self.scope.dt,
            attached={name: read_tiles(self.attached(name), n) for name in self.bound.attached},
            memory={k: self.run.memory[at.span].copy() for k, at in self.bound.remembered.items()},
        )

    def restore(self, snapshot: Snapshot) -> None:
        self._reset(snapshot)
        snapshot.put_into(self.particles)
        self.run.log_mass = snapshot.log_mass
        self.run.log_likelihood = snapshot.log_likelihood
        self.scope.step = snapshot.step
        self.scope.row = snapshot.row
        self.scope.dt = snapshot.dt
        if snapshot.latest is not None:
            self.scope.latest[:] = snapshot.latest
        for name in self.bound.attached.keys() & snapshot.attached.keys():
            write_tiles(self.attached(name), 0, snapshot.attached[name])
        for name in self.bound.remembered.keys() & snapshot.memory.keys():
            self.run.memory[self.bound.remembered[name].span] = snapshot.memory[name]

    def load(self, schedule: Schedule) -> None:
        """Stand at the start of the next piece of data, with a new table for its rows."""
        run = self.run
        self.schedule = schedule
        self._log_likelihood_before = run.log_likelihood
        self.log_mass_before = run.log_mass
        run.data = schedule.data
        run.levels = schedule.levels
        run.inputs = schedule.inputs
        run.edges = schedule.edges
        run.steps = schedule.steps.copy() if run.choose_steps else schedule.steps
        run.segments = schedule.segments
        rewind(run)
        rows = len(schedule.times)
        lines = VALUES + self.bound.n_reported
        with Budget(self.budget):
            # The table, and the result's copy of it.
            with room_for(2.0 * lines * rows, f"a result of {rows} rows"):
                run.table = np.empty((lines, rows))
            for task in self.parts.on_load:
                task(schedule)

    def walk(
        self, progress: Progress, loop: Callable[[int], int] | None = None, *, threaded: bool = True
    ) -> None:
        """Go through the schedule by ``loop(steps)``, which is by default `advance`."""
        steps_before = self.scope.step

        def status() -> tuple[int, int]:
            return self.scope.step - steps_before, int(self.run.steps.sum())

        # A stream of small updates cannot spare the time to enter a context that does nothing.
        alone = not threaded or self.work < 2 * WORK_PER_THREAD
        loop = loop or functools.partial(advance, self.run)
        try:
            if alone:
                in_slices(loop, status, progress)
            else:
                with paced(loop, self.work, self._use_threads) as paced_loop:
                    in_slices(paced_loop, status, progress)
        except Exception:
            with self.explaining():
                raise

    @contextlib.contextmanager
    def threads(self) -> Iterator[None]:
        """Let the steps use as many threads as their work is worth."""
        with reserve_threads(self.work) as threads:
            self._use_threads(threads)
            try:
                yield
            finally:
                self._use_threads(1)

    def _use_threads(self, threads: int) -> None:
        self.particles.threads = min(threads, self.particles.n_workers)

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Give the errors of compiled code their time, their cause and the rows so far."""
        try:
            with naming_the_function(self.particles.workers), passing_on(self.parts.errors):
                yield
        except FilterError as error:
            if error.time is not None:
                raise
            cause = explain_failure(self.particles, self.model, self.bound.terms.measure) or error
            explained = FilterError(f"at t = {self.scope.now:.9g}, {cause}")
            explained.time = self.scope.now
            explained.partial = self.result(None)
            raise explained from None

    def result(self, final: Cloud | None) -> Result:
        """The rows of the schedule that are done."""
        rows = self.run.row
        table = self.run.table[:, :rows]
        index = self.schedule.index
        names = self.model.state_names

        def column(slot: Slot) -> Floats:
            first = VALUES + slot.offset - self.bound.n_measured
            if not slot.shape:
                return table[first]
            return table[first : first + slot.size].T.reshape(rows, *slot.shape).copy()

        return Result(
            times=self.schedule.times[:rows],
            mean=column(self.bound.mean),
            var=column(self.bound.var),
            ess=table[ESS],
            resampled=table[RESAMPLED].astype(bool),
            guided=table[GUIDED].astype(bool),
            jittered=table[JITTERED].astype(bool),
            degenerate=table[DEGENERATE].astype(bool),
            log_mass=table[LOG_MASS],
            log_likelihood=table.item(LOG_LIKELIHOOD, -1) if rows else self._log_likelihood_before,
            records={name: column(slot) for name, slot in self.bound.records.items()},
            final=final.named(names) if names and isinstance(final, Cloud) else final,
            seed=self.seed,
            index=None if index is None else index[:rows],
            columns=self._data.columns,
            names=names,
            named_axes=self._named_axes if names else {},
        )

    @property
    def _named_axes(self) -> dict[str, int]:
        return {name: term.state_axes for name, term in self.options.record.items()}

    def checked_result(self, final: Cloud | None) -> Result:
        """`result`, with a warning if a row is degenerate."""
        result = self.result(final)
        warn_of_collapse(result, self.options)
        return result
