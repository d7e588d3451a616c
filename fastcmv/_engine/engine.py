"""One cloud with its compiled model: load a schedule, walk it, and read the results."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from fastcmv._cloud import Cloud
from fastcmv._compiler.frame import Shape, Slot
from fastcmv._compiler.loops import naming_the_function
from fastcmv._data.clock import Clock
from fastcmv._data.observations import Observations
from fastcmv._data.schedule import Schedule
from fastcmv._engine.build import Builder, flat_params
from fastcmv._engine.cloud import draw_particles, set_log_weights
from fastcmv._engine.diagnosis import explain
from fastcmv._engine.options import Options
from fastcmv._engine.progress import Progress, in_slices
from fastcmv._engine.run import ESS, LOG_LIKELIHOOD, LOG_MASS, RESAMPLED, VALUES, Run
from fastcmv._engine.step import advance
from fastcmv._errors import FilterError, ModelError
from fastcmv._kernels.memory import room_for
from fastcmv._kernels.seeds import Stream, stream_key
from fastcmv._measure.particles import Particles
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats
from fastcmv._numba.threads import WORK_PER_THREAD, reserve_threads
from fastcmv._result import Result


class Snapshot(NamedTuple):
    """All that a run carries from one row to the next, apart from its `Clock`."""

    x: Floats
    log_weights: Floats | None  # not normalised; None if they are equal
    log_total: float
    log_mass: float = 0.0
    log_likelihood: float = 0.0
    step: int = 0
    row: int = 0
    latest: Floats | None = None
    dt: float = 0.0  # of the last step

    @classmethod
    def of(cls, particles: Particles, *counters: Any, copy: bool) -> "Snapshot":
        log_weights = None if particles.equal else np.array(particles.log_weights, copy=copy)
        return cls(particles.states(copy=copy), log_weights, particles.log_total, *counters)

    def cloud(self) -> Cloud:
        return Cloud._adopt(self.x, self.log_weights)

    def particles(self, whole: int) -> Particles:
        """In new memory, as all or part of a cloud of so many."""
        particles = Particles(len(self.x), self.x.shape[1:])
        particles.whole = whole
        self.put_into(particles)
        return particles

    def put_into(self, particles: Particles) -> None:
        particles.write(0, self.x)
        particles.equal = False  # a failed step may have left anything there
        set_log_weights(particles, self.log_weights, self.log_total)


def require_pairing(model: Model, observations: Observations) -> None:
    """Refuse data that the model cannot use."""
    on_samples = observations.kind == "samples"
    if on_samples and not model.has("log_density"):
        has = [name for name in ("sensor", "common_diffusion") if model.has(name)]
        raise ModelError(
            "samples need a model with a log_density. "
            f"{has[0] if has else 'A model without one'} needs a path: use "
            "fc.Observations.from_path or from_increments"
        )
    if not on_samples and (model.has("log_density") or model.reset):
        raise ModelError(
            f"{'log_density' if model.has('log_density') else 'reset'} needs samples, but the "
            "observations are a path: use fc.Observations.from_samples, or give the model a sensor"
        )
    if model.reset and not observations.explicit_t0:
        raise ModelError("reset needs an explicit t0 in the observations: when counting begins")


class Engine:
    def __init__(
        self,
        builder: Builder,
        kind: str,
        observed: Shape,
        key: int,
        seed: int,
        run_class: type[Run] = Run,
    ) -> None:
        self.builder, self.seed = builder, seed
        self.columns: tuple[str, ...] | None = None
        self.run = builder.run(kind, observed, run_class)
        self.particles, self.scope = self.run.particles, self.run.particles.scope
        self.scope.key, self.run.stale = key, True

    @classmethod
    def of(
        cls, model: Model, particles: Particles, options: Options, clock: Clock, key: int, seed: int
    ) -> Self:
        """For the data that ``clock`` has seen."""
        builder = Builder(model, particles, options, clock.input_shapes)
        engine = cls(builder, clock.kind, () if clock.flat else (clock.n_channels,), key, seed)
        engine.columns = clock.columns
        return engine

    def set_params(self, model: Model) -> None:
        """Take the values of a model that differs in nothing else."""
        self.scope.params[:] = flat_params(model)
        self.builder.model, self.run.stale = model, True

    def restart(self, model: Model, seed: int) -> None:
        """Begin again from the initial law. ``model`` may differ in its values only."""
        self.seed, self.scope.key = seed, stream_key(seed, Stream.FILTER)
        self.particles.equal = False  # a failed run may have left anything there
        draw_particles(model, self.particles.n, self.scope.key, self.particles)
        self.set_params(model)
        self.set_counters()

    def snapshot(self, *, copy: bool) -> Snapshot:
        run, scope = self.run, self.scope
        counters = run.log_mass, run.log_likelihood, scope.step, scope.row, scope.latest.copy()
        return Snapshot.of(self.particles, *counters, scope.dt, copy=copy)

    def restore(self, snapshot: Snapshot) -> None:
        snapshot.put_into(self.particles)
        self.set_counters(*snapshot[3:])

    def set_counters(
        self,
        log_mass: float = 0.0,
        log_likelihood: float = 0.0,
        step: int = 0,
        row: int = 0,
        latest: Floats | None = None,
        dt: float = 0.0,
    ) -> None:
        """By default, to those of a new run."""
        run, scope = self.run, self.scope
        run.log_mass, run.log_likelihood, run.stale = log_mass, log_likelihood, True
        scope.step, scope.row, scope.dt = step, row, dt
        scope.latest[:] = 0.0 if latest is None else latest

    def load(self, schedule: Schedule) -> None:
        run, rows, self.schedule = self.run, len(schedule.times), schedule
        run.data, run.levels, run.inputs = schedule.data, schedule.levels, schedule.inputs
        run.edges, run.steps, run.segments = schedule.edges, schedule.steps, schedule.segments
        run.row = run.segment = run.substep = 0
        self.scope.now, self._log_likelihood_before = schedule.edges[0], run.log_likelihood
        lines = VALUES + self.builder.reported
        with room_for(lines * rows, f"a result of {rows} rows"):
            run.table = np.empty((lines, rows))
        run.path.load(schedule, self.particles)

    def walk(
        self, progress: Progress, loop: Callable[[int], int] | None = None, *, threaded: bool = True
    ) -> None:
        """Go through the schedule by ``loop(steps)``, which is by default the driver's own."""
        before = self.scope.step

        def status() -> tuple[int, int]:
            return self.scope.step - before, int(self.schedule.steps.sum())

        alone = not threaded or self.work < 2 * WORK_PER_THREAD  # a stream cannot spare the time
        try:
            with contextlib.nullcontext() if alone else self.threads():
                in_slices(loop or functools.partial(advance, self.run), status, progress)
        except Exception:
            with self.explaining():
                raise

    @functools.cached_property
    def work(self) -> float:
        """Of one step, in plain particle-steps."""
        extra = self.run.path.cost + self.builder.planner.work_per_particle - 1
        return self.particles.n * (self.particles.components + extra)

    @contextlib.contextmanager
    def threads(self) -> Iterator[None]:
        """Let the steps use as many threads as their work is worth."""
        particles = self.particles
        with reserve_threads(self.work) as threads:
            particles.threads = min(threads, len(particles.workers))
            try:
                yield
            finally:
                particles.threads = 1

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Give the errors of compiled code their time, their cause and the rows so far."""
        try:
            with naming_the_function(self.particles.workers):
                yield
        except FilterError as error:
            if error.time is not None:
                raise
            cause = explain(self.run, self.builder.model, self.builder.planner.measure) or error
            explained = FilterError(f"at t = {self.scope.now:.9g}, {cause}")
            explained.time, explained.partial = self.scope.now, self.result(None)
            raise explained from None

    def result(self, final: Cloud | None) -> Result:
        """The rows of the schedule that are done."""
        builder, schedule, rows = self.builder, self.schedule, self.run.row
        table = self.run.table[:, :rows]

        def column(slot: Slot) -> Floats:
            first = VALUES + slot.offset - builder.measured
            if not slot.shape:
                return table[first]
            return table[first : first + slot.size].T.reshape(rows, *slot.shape).copy()

        return Result(
            times=schedule.times[:rows],
            mean=column(builder.mean),
            var=column(builder.var),
            ess=table[ESS],
            resampled=table[RESAMPLED].astype(bool),
            log_mass=table[LOG_MASS],
            log_likelihood=table.item(LOG_LIKELIHOOD, -1) if rows else self._log_likelihood_before,
            records={name: column(slot) for name, slot in builder.records.items()},
            final=final,
            seed=self.seed,
            index=None if schedule.index is None else schedule.index[:rows],
            columns=self.columns,
        )
