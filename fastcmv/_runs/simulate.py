"""Simulate a model's true state and the data that it gives rise to."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fastcmv._compiler.frame import Shape
from fastcmv._data.inputs import Inputs
from fastcmv._data.numbers import as_float, as_floats
from fastcmv._data.observations import Observations
from fastcmv._data.schedule import Schedule, count_steps, plan
from fastcmv._engine.bound_model import DataLayout
from fastcmv._engine.diagnosis import kind_of_data, warn_of_collapse
from fastcmv._engine.engine import Engine
from fastcmv._engine.options import Options, whole_number
from fastcmv._engine.progress import Progress, check_progress
from fastcmv._errors import FilterError, ModelError
from fastcmv._kernels.memory import room_for
from fastcmv._kernels.seeds import Stream, settle_seed
from fastcmv._measure.term import Term
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats, Integers
from fastcmv._result import Result
from fastcmv._runs.truth import Emitter, TruthAndFilter, advance_together, finish_rows_apart

_DOUBLES_A_STEP = 24.0  # about: the schedules, the tables and the data of a one-dimensional model


@dataclasses.dataclass(eq=False, repr=False)
class Simulation:
    """The true state ``signal`` at each of ``times``, and the ``observations`` of it."""

    times: Floats
    signal: Floats
    observations: Observations
    seed: int
    _law: Result | Callable[[], Result]

    @property
    def law(self) -> Result:
        """The filter of these observations. Unless the truth needed it, it is run on first use."""
        if not isinstance(self._law, Result):
            self._law = self._law()
        return self._law

    def plot(self, *args: Any, **kwargs: Any) -> Any:
        """Draw the signal and its observations: see `fastcmv.plot.simulation`."""
        from fastcmv import plot

        return plot.simulation(self, *args, **kwargs)

    def __repr__(self) -> str:
        return (
            f"Simulation({len(self.times)} rows from t = {self.times[0]:g} to {self.times[-1]:g})"
        )


def simulate(
    model: Model,
    t_end: float | None = None,
    dt: float | None = None,
    *,
    times: Any = None,
    t0: float = 0.0,
    n_particles: int = 10_000,
    seed: int | None = None,
    resample: str | None = "systematic",
    ess_threshold: float = 0.5,
    record: Mapping[str, Term] | None = None,
    method: str = "auto",
    kind: str | None = None,
    inputs: Any = None,
    channels: int | None = None,
    progress: Progress = "auto",
) -> Simulation:
    """Draw the true state and its observations from ``t0`` to ``t_end``, in steps of at most dt.

    The truth's ``m`` comes from a filter of ``n_particles`` that runs beside it on the same data.

    Args:
        times: when to observe; by default after every step. A path is made on all the steps and
            then kept at ``t0`` and these times.
        kind: "samples" makes samples of a ``sensor``, which by default makes a "path".
        channels: the length of ``out`` in ``sensor`` or ``sample``, if the model leaves it open.

    The other options are `run_filter`'s.
    """
    check_progress(progress)
    options = Options.checked(
        model, n_particles, dt, resample, ess_threshold, record, method=method
    )
    kind = kind_of_data(model, kind)
    if dt is None and not model.discrete:
        raise ValueError("simulate needs dt, the longest step")
    if model.has("log_density") and not model.has("sample"):
        raise ModelError("to simulate samples, give the model sample=, which draws y given x")
    t0 = as_float(t0, "t0")
    seed = settle_seed(seed)
    all_times, kept = _times(model, kind, t0, t_end, options.dt or 1.0, times)
    schedule, kept, shapes = _blank_schedule(model, kind, all_times, kept, t0, options, inputs)
    observed = None if channels is None else (whole_number(channels, "channels"),)
    layout = DataLayout(kind, observed, shapes)
    signal, data, law = _Simulator(model, options, seed, kept, progress).run(layout, schedule)
    if kind == "samples":
        observations = Observations.from_samples(data, all_times, t0=t0)
    else:
        increments = np.add.reduceat(data, kept[:-1] + 1)
        observations = Observations.from_increments(increments, schedule.times[kept])
    return Simulation(observations.times, signal, observations, seed, law)


def _times(
    model: Model, kind: str, t0: float, t_end: Any, dt: float, given: Any
) -> tuple[Floats, Integers]:
    """The times of the run's rows, and which of them to keep."""
    end = math.inf if t_end is None else as_float(t_end, "t_end")
    if given is None:
        if not t0 < end < math.inf:
            raise ValueError(f"t_end must be a finite time after t0 = {t0}, not {t_end}")
        marks = np.array([t0, end])
    else:
        marks = np.atleast_1d(as_floats(given, "times"))
        ordered = marks.ndim == 1 and marks.size and (np.diff(marks) >= 0).all()
        if not (ordered and t0 <= marks[0] and marks[-1] <= end + 1e-9 * (end - t0)):
            raise ValueError(f"times must be in order, from t0 = {t0} to t_end = {t_end}")
        if kind == "samples":
            return marks, np.arange(marks.size)
        marks = np.union1d(t0, marks)
        if marks.size < 2:
            raise ValueError(f"times must go beyond t0 = {t0}")
    steps = count_steps(marks[:-1], marks[1:], dt)
    kept = np.concatenate([[0], np.cumsum(steps)])
    with room_for(_DOUBLES_A_STEP * kept[-1], f"a simulation of {kept[-1]} steps"):
        times = np.interp(np.arange(kept[-1] + 1), kept, marks)
    if given is not None:
        return times, kept
    times = times[1:] if model.reset else times  # at t0 nothing has been counted
    return times, np.arange(times.size)


def _blank_schedule(
    model: Model, kind: str, times: Floats, kept: Integers, t0: float, options: Options, inputs: Any
) -> tuple[Schedule, Integers, dict[str, Shape]]:
    missing = np.full(times.size, np.nan)
    if kind == "samples":
        blank = Observations.from_samples(missing, times, t0=t0)
    else:
        blank = Observations.from_increments(missing[1:], times)
    parsed = Inputs.of(inputs)
    schedule, clock = plan(blank, None, dt=options.dt, discrete=model.discrete, inputs=parsed)
    if kind == "path":  # a row for each step, also where inputs have broken one
        rows = len(schedule.edges)
        kept = schedule.segments[1:][kept]
        schedule = schedule._replace(times=schedule.edges, segments=np.r_[0, :rows])
        schedule.steps[:] = 1
    return schedule, kept, clock.input_shapes


@dataclasses.dataclass
class _Simulator:
    """Drives the truth, and the filter that gives it its measure."""

    model: Model
    options: Options
    seed: int
    kept: Integers  # the rows of the schedule that the user gets
    progress: Progress

    def run(self, layout: DataLayout, blank: Schedule) -> tuple[Floats, Floats, Any]:
        """The signal at the rows kept, the data of all rows, and the law or a way to get it."""
        lender = self._new_filter(layout, finish_rows_apart) if self.model.measure else None
        emitter = Emitter()
        truth = Engine(
            self.model,
            Options.checked(self.model, 1, self.options.dt, resample=None),
            layout,
            self.seed,
            stream=Stream.TRUTH,
            plugins=[emitter.plug_in],
            lender=lender,
        )
        shape = (len(blank.times), truth.bound.channels)
        with room_for(3.0 * math.prod(shape), f"a simulation of {shape[0]} rows"):
            unseen, data, levels = (np.full(shape, np.nan) for _ in range(3))
        emitter.data = data
        schedule = blank._replace(data=data, levels=levels)
        truth.load(schedule._replace(data=unseen))
        if lender:
            lender.load(schedule)
            self._walk_together(truth, lender)
        else:
            truth.walk(self.progress)

        finite = np.isfinite(data).all(axis=1)
        finite[0] |= layout.kind == "path"  # no increment ends at the first row
        if not finite.all():
            time = blank.times[finite.argmin()]
            raise FilterError(f"at t = {time:.9g}, sample or sensor gave NaN or an infinite value")
        layout = layout._replace(observed=truth.bound.observed)
        law = self._law(lender) if lender else functools.partial(self._filter, layout, schedule)
        return truth.result(None).mean[self.kept], data.reshape(-1, *truth.bound.observed), law

    def _new_filter(self, layout: DataLayout, *plugins: Any) -> Engine:
        if layout.kind == "samples" and not self.model.has("log_density", "sensor"):
            raise ModelError("the law given the samples needs a log_density beside sample")
        return Engine(
            self.model, self.options, layout, self.seed, stream=Stream.LAW, plugins=plugins
        )

    def _walk_together(self, truth: Engine, lender: Engine) -> None:
        both = TruthAndFilter(truth=truth.run, filter=lender.run)

        def loop(steps: int) -> int:
            try:
                return advance_together(both, steps)
            except Exception:
                with truth.explaining() if both.in_truth else contextlib.nullcontext():
                    raise

        lender.walk(self.progress, loop)

    def _filter(self, layout: DataLayout, schedule: Schedule) -> Result:
        engine = self._new_filter(layout)
        engine.load(schedule)
        engine.walk(self.progress)
        return self._law(engine)

    def _law(self, engine: Engine) -> Result:
        result = engine.result(engine.snapshot(copy=False).cloud()).take(self.kept)
        warn_of_collapse(result, self.options)
        return result
