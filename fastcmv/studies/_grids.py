"""Coarse and fine schedules that can share one Brownian path, and the refusal of all others."""

from typing import Any, NamedTuple

import numpy as np

from fastcmv._data.observations import Observations
from fastcmv._data.schedule import Schedule
from fastcmv._engine.engine import ScheduledData, schedule_data
from fastcmv._engine.options import Options
from fastcmv._engine.run import Run
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats

_ROUNDING = 1e-3  # of a fine step; times may have been float32
_UNSHARED = "so runs with different steps cannot share their noise"


class StepGrid(NamedTuple):
    """A cloud's schedule, and how it lies on its twin's."""

    plan: ScheduledData
    stride: int = 1  # the twin's rows for each of these
    refinement: int = 1  # and its steps


def plan_steps(model: Model, observations: Observations, dt: Any, inputs: Any) -> ScheduledData:
    return schedule_data(model, observations, Options.checked(model, 1, dt), inputs)


def longest_step_of(schedule: Schedule) -> float:
    return float(np.max(np.diff(schedule.edges) / schedule.steps, initial=0.0))


def _step_ends(schedule: Schedule) -> Floats:
    taken = np.concatenate([[0], np.cumsum(schedule.steps)])
    return np.interp(np.arange(taken[-1] + 1), taken, schedule.edges)


def coarse_grid(
    model: Model, observations: Observations, fine: ScheduledData, dt: float, inputs: Any, name: str
) -> StepGrid:
    """Steps of ``dt``, each made of equally many of ``fine``'s. ``name`` is for messages."""
    step, ends = longest_step_of(fine.schedule), _step_ends(fine.schedule)
    count, on_path = round(dt / step), observations.kind == "path"
    fits = count >= 2 and abs(dt / step - count) < _ROUNDING and (len(ends) - 1) % count == 0
    if fits:
        coarse = observations.coarsen(count) if on_path else observations
        plan = plan_steps(model, coarse, None if on_path else dt, inputs)
        edges = _step_ends(plan.schedule)
        cut = np.interp(np.arange(len(ends)) / count, np.arange(len(edges)), edges)
        whole = (len(edges) - 1) * count == len(ends) - 1
        single = not on_path or len(edges) == len(coarse)  # inputs may break a gap into steps
        if whole and single and np.abs(cut - ends).max() < _ROUNDING * step:
            return StepGrid(plan, count if on_path else 1, count)
    raise ValueError(
        f"{name} gives a step of {dt:g}, which must be 2 or more equal steps of the finest run "
        f"({len(ends) - 1} steps of {step:g}), and must divide "
        f"{'the whole path' if on_path else 'every gap between samples'}. Inputs may change only "
        "where a step ends"
    )


def require_refinable(model: Model, observations: Observations) -> None:
    """Only the normals of the move are sums of finer ones."""
    if model.discrete:
        raise ValueError("the model is a map in discrete time, so it has no step to refine")
    for part, names in (("transition", ("rng",)), ("after_step", ("rng", "z"))):
        if model.names(part, *names):
            raise ValueError(
                f"{part} draws from {' or '.join(names)}, {_UNSHARED}; use fc.studies.advise"
            )
    if observations.kind == "path" and np.isnan(observations.rows).any():
        row = np.argwhere(np.isnan(observations.rows))[0, 0]
        raise ValueError(
            f"observations are missing in row {row}, {_UNSHARED}; use a complete part of the path"
        )


def require_seen_noise(model: Model, run: Run) -> None:
    if not model.has("common_diffusion") or model.cells is not None:
        return
    _, channels, sources = run.path.gain.shape
    if sources > channels:
        raise ValueError(
            f"sensor_noise has more sources than channels, {_UNSHARED}; move the part of "
            "common_diffusion that is not observed into diffusion"
        )
