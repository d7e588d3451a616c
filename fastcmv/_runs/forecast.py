"""Carry a filter's cloud forward, with no data."""

from typing import Any

import fastcmv
from fastcmv._data.clock import Clock
from fastcmv._data.inputs import Inputs
from fastcmv._data.schedule import Schedule, blank, plan
from fastcmv._engine.engine import Snapshot
from fastcmv._engine.options import Options
from fastcmv._model import Model


def forecast_options(
    model: Model, options: Options, snapshot: Snapshot, quantiles: Any, dt: float | None
) -> Options:
    """From the filter's own ``options``."""
    dt = (options.dt or (None if model.discrete else snapshot.dt)) if dt is None else dt
    if dt == 0 and not snapshot.step:
        raise ValueError("a forecast needs dt=, since the filter has taken no step yet")
    record = dict(options.record)
    if quantiles is not None:
        record["quantiles"] = fastcmv.Quantile(quantiles)
    return Options.checked(model, options.n_particles, dt, None, record=record)


def plan_forecast(
    model: Model, options: Options, clock: Clock, times: Any, inputs: Any
) -> tuple[Schedule, Clock]:
    blanks, parsed = blank(clock, times), Inputs.of(inputs)
    return plan(blanks, clock, dt=options.dt, discrete=model.discrete, inputs=parsed)
