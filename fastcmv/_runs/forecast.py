"""Carry a filter's cloud forward, with no data."""

from typing import Any

import fastcmv
from fastcmv._data.clock import Clock
from fastcmv._data.schedule import blank
from fastcmv._engine.cloud import Snapshot
from fastcmv._engine.engine import schedule_data
from fastcmv._engine.options import Options
from fastcmv._engine.progress import Progress
from fastcmv._kernels.seeds import Stream
from fastcmv._model import Model
from fastcmv._result import Result
from fastcmv._runs.host import Host


def forecast_options(
    model: Model, options: Options, snapshot: Snapshot, quantiles: Any, dt: float | None
) -> Options:
    """From the filter's own ``options``."""
    if dt is None:
        dt = options.dt or (None if model.discrete else snapshot.dt)
    if dt == 0 and not snapshot.step:
        raise ValueError("a forecast needs dt=, since the filter has taken no step yet")
    record = dict(options.record)
    if quantiles is not None:
        record["quantiles"] = fastcmv.Quantile(quantiles)
    return Options.checked(model, options.n_particles, dt, None, record=record, qmc=options.qmc)


def run_forecast(
    host: Host,
    model: Model,
    options: Options,
    seed: int,
    start: tuple[Clock, Snapshot],
    times: Any,
    inputs: Any,
    progress: Progress,
) -> Result:
    """Filter wholly missing observations at ``times``, from a copy of the cloud."""
    clock, snapshot = start
    data = schedule_data(model, blank(clock, times), options, inputs, clock)
    host.agree_on(model, options, data.schedule)
    particles = snapshot.particles(options.n_particles)
    engine = host.engine(
        model, options, data.layout, seed, stream=Stream.FORECAST, particles=particles
    )
    engine.restore(snapshot)
    engine.load(data.schedule)
    engine.walk(progress)
    return engine.result(host.cloud(engine.snapshot(copy=False)))
