"""The law of the state at later times, given the data so far.

If the model's moves never read the data to come, the cloud is carried forward with no data. Else
`futures` simulates those data.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import fastcmv
from fastcmv._data.clock import Clock, HeldInput
from fastcmv._data.inputs import Inputs
from fastcmv._data.observations import Observations
from fastcmv._data.schedule import Schedule, blank
from fastcmv._engine.bound_model import DataLayout
from fastcmv._engine.cloud import Snapshot
from fastcmv._engine.engine import schedule_data
from fastcmv._engine.options import Options
from fastcmv._engine.population.choice import MEMBERS, own_cloud_serves
from fastcmv._engine.progress import Progress
from fastcmv._kernels.seeds import Stream
from fastcmv._model import MOVERS, Model
from fastcmv._numba.arrays import Floats
from fastcmv._result import Result
from fastcmv._runs.backend import Backend


@dataclasses.dataclass(eq=False, repr=False)
class Forecast(Result):
    """A `Result` for later times, with draws of the observations to come."""

    _y: Floats | Callable[[], Floats] | None = None

    @property
    def y(self) -> Floats | None:
        """(n_paths, rows) or (n_paths, rows, k): the samples, or the path Y, in each future.

        Unless the forecast needed them, they are drawn on first use. A model with a ``log_density``
        but no ``sample`` cannot make them, and gives None.
        """
        if callable(self._y):
            self._y = self._y()
        return self._y

    def take(self, rows: Any) -> "Forecast":
        """The same forecast with only these rows."""
        y = self.y
        return dataclasses.replace(super().take(rows), _y=None if y is None else y[:, rows])  # type: ignore[call-arg, return-value]


class Outlook(NamedTuple):
    """What is to be forecast, and from where."""

    model: Model
    options: Options  # the filter's, with the forecast's step and records
    seed: int
    clock: Clock
    snapshot: Snapshot
    rows: Observations  # wholly missing, at the times asked for
    inputs: Inputs | None
    n_paths: int
    progress: Progress

    @classmethod
    def of(
        cls, *, options: Options, times: Any, quantiles: Any, dt: Any, inputs: Any, **rest: Any
    ) -> "Outlook":
        model = rest["model"]
        snapshot = rest["snapshot"]
        if dt is None:
            dt = options.dt or (None if model.discrete else snapshot.dt)
        if dt == 0 and not snapshot.step:
            raise ValueError("a forecast needs dt=, since the filter has taken no step yet")
        record = dict(options.record)
        if quantiles is not None:
            record["quantiles"] = fastcmv.Quantile(quantiles)
        dt = Options.checked(model, 1, dt, None).dt
        options = dataclasses.replace(options, dt=dt, record=record, scheme="euler")
        rows = blank(rest["clock"], times)
        return cls(options=options, rows=rows, inputs=Inputs.of(inputs), **rest)

    @property
    def layout(self) -> DataLayout:
        return DataLayout.of(self.clock)._replace(hides_noise=MEMBERS in self.snapshot.attached)

    def schedule(self, options: Options) -> Schedule:
        return schedule_data(self.model, self.rows, options, self.inputs, self.clock).schedule


def run_forecast(backend: Backend, outlook: Outlook) -> Forecast:
    model = outlook.model
    schedule = outlook.schedule(outlook.options)
    backend.agree_on(model, outlook.options, schedule)
    _require_future_inputs(outlook, schedule)
    if _reads_future_data(outlook):
        from fastcmv._runs import futures

        if futures.have_data_before_the_end(outlook):
            result, y = futures.average(
                outlook._replace(snapshot=backend.gathered(outlook.snapshot))
            )
            return Forecast(**vars(result), _y=y)
    result = _carry_forward(backend, outlook, schedule)
    if model.has("log_density") and not model.has("sample"):
        return Forecast(**vars(result))
    return Forecast(**vars(result), _y=functools.partial(_draw_observations, backend, outlook))


def _reads_future_data(outlook: Outlook) -> bool:
    model = outlook.model
    terms = [*model.terms.values(), *outlook.options.record.values()]

    def reads(argument: str) -> bool:
        in_moves = any(model.names(part, argument) for part in MOVERS)
        return in_moves or any(term.names(argument) for term in terms)

    reveals_noise = outlook.clock.kind == "path" and model.has("common_diffusion")
    filter_learns = model.measure and (model.has("sensor", "log_density") or reveals_noise)
    is_the_filter = model.population and own_cloud_serves(model, outlook.options, outlook.layout)
    return reads("y") or (reads("m") and bool(filter_learns or (is_the_filter and reveals_noise)))


def _carry_forward(backend: Backend, outlook: Outlook, schedule: Schedule) -> Result:
    """Filter wholly missing observations, from a copy of the cloud."""
    model = outlook.model
    snapshot = outlook.snapshot
    options = dataclasses.replace(outlook.options, resample=None, jitter=None, method="bootstrap")
    engine = backend.engine(
        model,
        options,
        outlook.layout._replace(hides_noise=True),
        outlook.seed,
        stream=Stream.FORECAST,
        particles=snapshot.particles(options.n_particles),
    )
    engine.restore(snapshot)
    if MEMBERS in engine.bound.attached and MEMBERS not in snapshot.attached:
        engine.population.start(engine, backend.gathered(snapshot).cloud())
    engine.load(schedule)
    engine.walk(outlook.progress)
    return engine.result(backend.cloud(engine.snapshot(copy=False)))


def _draw_observations(backend: Backend, outlook: Outlook) -> Floats:
    from fastcmv._runs import futures

    with backend.together():
        snapshot = backend.gathered(outlook.snapshot)
    options = dataclasses.replace(outlook.options, record={})
    return futures.average(outlook._replace(snapshot=snapshot, options=options))[1]


def _require_future_inputs(outlook: Outlook, schedule: Schedule) -> None:
    """An input that has varied must be given anew, unless it is known up to the last step."""
    given = outlook.inputs.by_name if outlook.inputs else {}
    model = outlook.model
    terms = [*model.terms.values(), *outlook.options.record.values()]
    is_read = any(model.names(part, "c") for part in model.parts)
    if not schedule.steps.size or not (is_read or any(term.names("c") for term in terms)):
        return
    last_length = (schedule.edges[-1] - schedule.edges[-2]) / schedule.steps[-1]
    needed_until = schedule.edges[-1] - 1.001 * last_length
    for held in outlook.clock.inputs:
        if held.varies and held.name not in given and held.times[-1] < needed_until:
            raise ValueError(
                f"inputs[{held.name!r}] varies, but has no values after t = {held.times[-1]:.9g}. "
                f"Give forecast its future values, or hold the last one with "
                f"inputs={{{held.name!r}: {_holding(held, outlook.clock)}}}"
            )


def _holding(held: HeldInput, clock: Clock) -> Any:
    """The value for ``inputs=`` that keeps an input at its last value."""
    if held.values.ndim == 1 and held.times[-1] <= clock.time:
        return held.values.item(-1)
    return np.maximum(held.times[-1:], clock.time).tolist(), held.values[-1:].tolist()
