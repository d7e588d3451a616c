"""From observations and inputs to the plain arrays that the compiled loop walks through."""

from typing import Any, NamedTuple

import numpy as np

from fastcmv._data.clock import Clock
from fastcmv._data.inputs import Inputs, break_at_inputs, interpolate_inputs, update_inputs
from fastcmv._data.integrals import Integrals
from fastcmv._data.observations import Observations
from fastcmv._data.pieces import channel_order, last_seen, new_rows, place
from fastcmv._data.steps import count_steps, cut, longest_step
from fastcmv._data.times import Times, Timing, require_sorted
from fastcmv._numba.arrays import Floats, Integers

__all__ = ["Clock", "Schedule", "blank", "count_steps", "plan"]


class Schedule(NamedTuple):
    """R rows of results, reached through S segments of equal steps."""

    times: Floats  # (R,)
    index: Any  # type: ignore[assignment]  # the user's labels for the rows, or None
    data: Floats  # (R, k): the sample, or the change of Y since its last value; NaN is missing
    levels: Floats  # (R, k): the sample, or Y
    edges: Floats  # (S + 1,): segment s runs from edges[s] to edges[s + 1]
    steps: Integers  # (S,)
    segments: Integers  # (R + 1,): row r is reached through segments[r]:segments[r + 1]
    inputs: Floats  # (S + 1, n_input_values): in force at each edge
    integrals: Integrals | None = None  # of the gap that ends at each row; NaN is missing
    image: tuple[int, ...] = ()  # the shape of a row, if the data came as images


def plan(
    observations: Observations,
    clock: Clock | None,
    *,
    dt: float | None,
    discrete: bool,
    inputs: Inputs | None,
) -> tuple[Schedule, Clock]:
    """The schedule of the next piece, and the clock after it. A first piece has no ``clock``.

    ``dt`` is the longest step, and ``discrete`` says that the model is a map that runs once per
    ``dt``. However the observations are cut into pieces, the schedules join to the same bits.
    """
    if not isinstance(observations, Observations):
        raise ValueError(
            f"observations must be fc.Observations, not a {type(observations).__name__}; make "
            "them with fc.Observations.from_samples, from_path or from_increments"
        )
    dt = longest_step(dt, observations.kind, discrete)
    map_dt = dt if discrete else None
    if clock is None:
        clock = Clock.before(observations, map_dt)
    elif observations.timing.precision > clock.precision:
        clock = clock._replace(precision=observations.timing.precision)
    order = channel_order(observations, clock)
    rows = np.ascontiguousarray(observations.rows.reshape(len(observations.rows), -1)[:, order])
    placed = place(observations, clock)
    times, data, levels = new_rows(observations, rows, placed.times, clock)
    precision = clock.precision
    edges, steps, segments, taken = cut(clock.time, times, dt, precision, discrete, clock.n_steps)

    if inputs is None and not clock.inputs:
        held = clock.inputs
        input_values = np.empty((len(edges), 0))
    else:
        if len(times) < len(placed.times):
            placed.times[0] = clock.time  # the overlap, which may have been a rounding away
        known = update_inputs(inputs, clock, placed)
        broken, input_values, held = break_at_inputs(known, clock, edges, steps, map_dt)
        rounding = max(precision, *(each.precision for each in held))
        if len(broken) > len(edges) or rounding > precision:
            segments = np.searchsorted(broken, edges)[segments]
            edges, steps, _, taken = cut(clock.time, broken[1:], dt, rounding, False, clock.n_steps)
        if any(each.linear for each in known):
            edges, input_values = interpolate_inputs(known, edges, steps, input_values)
            segments = np.append(0, np.cumsum(steps))[segments]
            steps = np.ones(len(edges) - 1, np.int64)

    # Row numbers that gave way to a grid are no labels.
    has_labels = placed.grid is None or observations.timing.by_row
    schedule = Schedule(
        times=times,
        index=_last_labels(observations, len(times)) if has_labels else None,
        data=data,
        levels=levels,
        edges=edges,
        steps=steps,
        segments=segments,
        inputs=input_values,
        integrals=observations.integrals and observations.integrals.aligned(len(times), order),
        image=observations.image,
    )
    if observations.form == "path" and np.isnan(levels).any():
        before = clock.last_seen or clock.last or levels[0]
        clock = clock._replace(
            has_holes=True, last_seen=tuple(last_seen(before, levels)[-1].tolist())
        )
    elif clock.last_seen and len(times):
        clock = clock._replace(last_seen=())
    return schedule, clock._replace(
        time=edges.item(-1),
        n_steps=taken,
        last=tuple(levels[-1].tolist()) if len(times) else clock.last,
        grid=placed.grid,
        inputs=held,
        date=clock.date if placed.dates is None else placed.dates.item(-1),
    )


def blank(clock: Clock, times: Any) -> Observations:
    """Wholly missing observations at future ``times``, numbers or dates, for a forecast.

    Where dates only label the rows, each date is one more row.
    """
    given = Times.of(times, "times")
    calendar = clock.calendar
    numbers = given.on(calendar, "times")
    ties = clock.kind == "samples"
    timing = Timing(numbers, given.labels, given.precision, calendar)
    is_past = numbers[0] < clock.time or (numbers[0] == clock.time and not ties)
    if calendar is not None and given.numbers is None:
        calendar.require_business_days(given.labels, "times")
        if calendar.by_row and clock.date is not None:
            timing = timing._replace(times=None)
            is_past = numbers[0] <= clock.date
    require_sorted(numbers, given.labels, "times", ties=ties)
    if is_past:
        first = given.labels[0] if given.numbers is None else f"t = {numbers[0]}"
        raise ValueError(
            f"times must lie after the Filter's time, t = {clock.time}, but start at {first}"
        )
    rows = np.full(len(numbers) if clock.flat else (len(numbers), clock.n_channels), np.nan)
    return Observations(clock.kind, rows, timing, clock.columns)


def _last_labels(observations: Observations, n: int) -> Any:
    """The user's labels for the last ``n`` rows."""
    labels = observations.timing.labels
    if labels is None:
        return None
    return observations.index if n > len(labels) else labels[len(labels) - n :]
