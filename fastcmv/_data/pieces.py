"""Joining a piece of observations to those that a filter has already seen."""

import warnings

import numpy as np

from fastcmv._data.clock import Clock
from fastcmv._data.observations import Observations, running_sum
from fastcmv._data.times import same_time
from fastcmv._data.timing import Grid, Timing
from fastcmv._numba.arrays import Floats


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


def place(observations: Observations, clock: Clock) -> tuple[Floats, Grid | None]:
    """A new array of the piece's times on this clock, and the grid that the next may continue."""
    timing = observations.timing
    if timing.calendar != clock.calendar:
        timing = _on_calendar(timing, clock)
    if timing.times is None or (timing.numbered and _only_numbers_rows(observations, clock)):
        grid = _grid(observations.form, timing, clock)
        n = len(observations)
        return grid.times(n), Grid(grid.origin, grid.spacing, grid.used + n)
    if len(timing.times) == len(observations):
        return timing.times.copy(), None
    return np.concatenate([[clock.time if timing.t0 is None else timing.t0], timing.times]), None


def new_rows(
    observations: Observations, rows: Floats, times: Floats, clock: Clock
) -> tuple[Floats, Floats, Floats]:
    """A schedule's ``times``, ``data`` and ``levels``: all but a row that was seen before."""
    if observations.form == "samples":
        if times[0] < clock.time:
            raise _goes_back(times[0], clock)
        return times, rows.copy(), rows.copy()
    if not clock.last:
        data = np.full((len(times), clock.n_channels), np.nan)
        if observations.form == "increments":
            data[1:] = rows
            return times, data, running_sum(0.0, rows)
        np.subtract(rows[1:], rows[:-1], out=data[1:])
        return times, data, rows.copy()
    if observations.form == "increments":
        return _later_increments(rows, times, clock)
    if _overlaps(observations.timing, rows, times[0], clock):
        rows, times = rows[1:], times[1:]
    return times, np.diff(rows, axis=0, prepend=[clock.last]), rows.copy()


def _on_calendar(timing: Timing, clock: Clock) -> Timing:
    if timing.calendar is not None and clock.calendar is not None:
        return timing.recounted(clock.calendar)
    if timing.calendar is None and timing.t0 is None and (timing.times is None or timing.numbered):
        return timing._replace(times=None)
    now, before = ("numbers", "dates") if clock.calendar else ("dates", "numbers")
    raise ValueError(
        f"the times of these observations are {now}, but this Filter began with {before}; "
        "give all times in one form"
    )


def _only_numbers_rows(observations: Observations, clock: Clock) -> bool:
    """Whether a slice of pandas' row numbers follows rows whose times were not their numbers."""
    grid = clock.grid
    return grid is not None and (grid[:2] != (0, 1) or observations.form == "increments")


def _grid(form: str, timing: Timing, clock: Clock) -> Grid:
    """The grid whose next time is that of the piece's first row."""
    grid = clock.grid
    if timing.spacing is not None and (grid is None or grid.spacing != timing.spacing):
        grid = Grid(clock.time, timing.spacing, 1)
    if grid is None:
        raise ValueError(
            "observations need times= or dt=, because the Filter's last piece had no regular "
            "spacing to continue"
        )
    if not clock.last:
        return grid
    if timing.t0 is None or (form == "samples" and timing.spacing is None):
        return grid._replace(used=grid.used - 1) if form == "increments" else grid
    for used in (grid.used, grid.used - 1):
        time = grid.origin + grid.spacing * used
        if same_time(timing.t0, time, clock.precision, grid.spacing * used):
            return grid._replace(used=used)
    return Grid(timing.t0, grid.spacing)


def _at_clock(time: float, clock: Clock) -> bool:
    return same_time(time, clock.time, clock.precision, clock.time - clock.start)


def _goes_back(time: float, clock: Clock) -> ValueError:
    return ValueError(
        f"observations go back in time: they have t = {time}, but the Filter is at "
        f"t = {clock.time}; give only the rows that it has not seen"
    )


def _later_increments(rows: Floats, times: Floats, clock: Clock) -> tuple[Floats, Floats, Floats]:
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
    if timing.times is None and timing.t0 is None:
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
    agrees = np.allclose(rows[0], clock.last, rtol=1e-9, atol=0.0, equal_nan=True)
    if not agrees and time <= clock.time:
        raise ValueError(
            f"row 0 of the observations is at the Filter's time, t = {clock.time}, but has "
            f"Y = {rows[0]} where the last Y seen was {np.array(clock.last)}; "
            "continue the same path, or use from_increments"
        )
    return agrees
