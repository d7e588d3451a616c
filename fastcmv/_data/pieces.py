"""Joining a piece of observations to those that a filter has already seen."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from fastcmv._data.clock import Clock
from fastcmv._data.observations import Observations, running_sum
from fastcmv._data.times import RegularTimes, Timing, require_sorted, same_time
from fastcmv._numba.arrays import Floats


class Placement(NamedTuple):
    """Where the rows of a piece fall on a filter's clock."""

    times: Floats  # a new array
    grid: RegularTimes | None  # which the next piece may continue
    dates: Floats | None = None  # of each row, counted as `Clock.date` is; None if not known


def channel_order(observations: Observations, clock: Clock) -> slice | list[int]:
    """The index that puts the piece's channels in the order of the first piece."""
    if observations.kind != clock.kind:
        raise ValueError(
            f"observations are of kind {observations.kind!r}, but this Filter began with "
            f"{clock.kind!r}; all pieces must be of one kind"
        )
    if observations.n_channels != clock.n_channels:
        raise ValueError(
            f"observations have {observations.n_channels} channels, but this Filter began with "
            f"{clock.n_channels}; write one row as [[a, b, ...]], and NaN for a missing channel"
        )
    if observations.columns is None or clock.columns is None:
        return slice(None)
    columns = tuple(map(str, observations.columns))
    if columns == clock.columns:
        return slice(None)
    positions = {column: position for position, column in enumerate(columns)}
    if len(positions) < len(columns) or positions.keys() != set(clock.columns):
        raise ValueError(
            f"observations have the columns {columns}, but this Filter began with "
            f"{clock.columns}; rename them to match"
        )
    return [positions[column] for column in clock.columns]


def place(observations: Observations, clock: Clock) -> Placement:
    """The times of the piece's rows on this clock."""
    timing = observations.timing
    calendar = clock.calendar
    if timing.calendar != calendar:
        timing = _on_calendar(timing, clock)
    dates = _label_dates(observations, timing, clock) if timing.by_row else None
    grid = None
    if timing.times is None or (timing.numbered and _only_numbers_rows(observations, clock)):
        if dates is not None and observations.form == "path" and dates[0] == clock.date:
            timing = timing._replace(t0=clock.time)  # the piece repeats the last row seen
        grid = _grid(observations.form, timing, clock)
        times = grid.times(len(observations))
        grid = RegularTimes(grid.origin, grid.spacing, grid.used + len(times))
    elif len(timing.times) == len(observations):
        times = timing.times.copy()
    else:  # increments that came with their ends alone
        times = np.concatenate([[clock.time if timing.t0 is None else timing.t0], timing.times])
    if calendar is not None and calendar.rounds_days:
        dates = times.copy()
        if timing.dates is not None:
            times = calendar.to_whole_days(times)
            require_sorted(times, None, "the days of a daily map", ties=clock.kind == "samples")
    return Placement(times, grid, dates)


def new_rows(
    observations: Observations, rows: Floats, times: Floats, clock: Clock
) -> tuple[Floats, Floats, Floats]:
    """A schedule's ``times``, ``data`` and ``levels``: all but a row that was seen before."""
    if observations.form == "samples":
        if times[0] < clock.time:
            raise _goes_back(times[0], clock)
        return times, rows.copy(), rows.copy()
    if not clock.last:  # the first piece, whose first row has no increment
        data = np.full((len(times), clock.n_channels), np.nan)
        if observations.form == "increments":
            data[1:] = rows
            return times, data, running_sum(0.0, rows)
        np.subtract(rows[1:], last_seen(rows[0], rows[1:])[:-1], out=data[1:])
        return times, data, rows.copy()
    if observations.form == "increments":
        return _later_increments(rows, times, clock)
    if _overlaps(observations.timing, rows, times[0], clock):
        rows = rows[1:]
        times = times[1:]
    return times, rows - last_seen(clock.last_seen or clock.last, rows)[:-1], rows.copy()


def last_seen(before: Any, rows: Floats) -> Floats:
    """``before`` and then the rows, with each missing Y replaced by its channel's last one."""
    levels = np.concatenate([[before], rows])
    missing = np.isnan(levels)
    if not missing.any():
        return levels
    latest_row = np.maximum.accumulate(np.where(missing, 0, np.arange(len(levels))[:, None]))
    return np.take_along_axis(levels, latest_row, axis=0)


def _on_calendar(timing: Timing, clock: Clock) -> Timing:
    """The timing with its dates counted as the first piece counted them."""
    if timing.calendar is not None and clock.calendar is not None:
        if timing.by_row != clock.calendar.by_row:
            first = 'time_unit="row"' if clock.calendar.by_row else "a length of time as time_unit"
            raise ValueError(f"this Filter began with {first}; give each piece the same")
        return timing.recounted(clock.calendar)
    if timing.calendar is None and timing.t0 is None and (timing.times is None or timing.numbered):
        return timing._replace(times=None)
    now, before = ("numbers", "dates") if clock.calendar else ("dates", "numbers")
    raise ValueError(
        f"the times of these observations are {now}, but this Filter began with {before}; "
        "give all times in one form"
    )


def _label_dates(observations: Observations, timing: Timing, clock: Clock) -> Floats | None:
    """The dates that label the rows, which must not go back although ``t`` does not count them."""
    if timing.dates is None or clock.calendar is None or clock.date is None:
        return None
    dates = clock.calendar.elapsed(timing.dates, "observations")
    if len(dates) < len(observations):  # increments that came with their ends alone
        dates = np.append(clock.date, dates)
    if dates[0] < clock.date or (observations.form == "increments" and dates[1] <= clock.date):
        raise ValueError(
            f"observations go back in time: the Filter has passed {timing.dates[0]}; "
            "give only the rows that it has not seen"
        )
    return dates


def _only_numbers_rows(observations: Observations, clock: Clock) -> bool:
    """Whether a slice of pandas' row numbers follows rows whose times were not their numbers."""
    grid = clock.grid
    return grid is not None and (not grid.counts_rows or observations.form == "increments")


def _grid(form: str, timing: Timing, clock: Clock) -> RegularTimes:
    """The grid whose next time is that of the piece's first row."""
    grid = clock.grid
    if timing.spacing is not None and (grid is None or grid.spacing != timing.spacing):
        grid = RegularTimes(clock.time, timing.spacing, used=1)
    if grid is None:
        raise ValueError(
            "observations need times= or dt=, because the Filter's last piece had no regular "
            "spacing to continue"
        )
    if not clock.last:
        return grid
    if timing.t0 is None or (form == "samples" and timing.spacing is None):
        # The first time of increments is their start, which is the last time seen.
        return grid._replace(used=grid.used - 1) if form == "increments" else grid
    # A t0 at the next time or at the last one keeps the grid, and so the bits of a whole run.
    for used in (grid.used, grid.used - 1):
        time = grid.origin + grid.spacing * used
        if same_time(timing.t0, time, clock.precision, grid.spacing * used):
            return grid._replace(used=used)
    return RegularTimes(timing.t0, grid.spacing)


def _at_clock(time: float, clock: Clock) -> bool:
    return same_time(time, clock.time, clock.precision, clock.time - clock.start)


def _goes_back(time: float, clock: Clock) -> ValueError:
    return ValueError(
        f"observations go back in time: they have t = {time}, but the Filter is at "
        f"t = {clock.time}; give only the rows that it has not seen"
    )


def _later_increments(rows: Floats, times: Floats, clock: Clock) -> tuple[Floats, Floats, Floats]:
    """As `new_rows`, for increments that continue a path."""
    if times[1] <= clock.time:
        raise _goes_back(times[1], clock)
    if not _at_clock(times[0], clock):
        raise ValueError(
            f"the increments start at t = {times[0]}, but the Filter is at t = {clock.time}; "
            "start them there, with NaN for a gap that was not observed"
        )
    if np.isnan(clock.last).any():
        raise ValueError(
            "the increments cannot be added to the last Y, which is missing; "
            "continue with from_path"
        )
    return times[1:], rows.copy(), running_sum(clock.last, rows)[1:]


def _overlaps(timing: Timing, rows: Floats, time: float, clock: Clock) -> bool:
    """Whether the first row of a later piece of a path is the last row seen."""
    if timing.times is None and timing.t0 is None and not timing.by_row:
        if len(rows) > 1 and tuple(rows[0]) == clock.last:
            warnings.warn(
                "this piece has no times and starts with the last Y seen, which is taken as a new "
                f"row; if it is that same row, drop it or give t0={clock.time}",
                stacklevel=5,
            )
        return False
    if not _at_clock(time, clock):
        if time < clock.time:
            raise _goes_back(time, clock)
        return False
    # The tolerance forgives a Y that was summed in another order, or written as text.
    agrees = np.allclose(rows[0], clock.last, rtol=1e-9, atol=0.0, equal_nan=True)
    if not agrees and time <= clock.time:
        raise ValueError(
            f"row 0 of the observations is at the Filter's time, t = {clock.time}, but has "
            f"Y = {rows[0]} where the last Y seen was {np.array(clock.last)}; "
            "continue the same path, or use from_increments"
        )
    return agrees
