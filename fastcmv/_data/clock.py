"""What a filter remembers of the data so far, in order to place the next piece."""

import json
import math
from typing import Any, NamedTuple

import numpy as np

from fastcmv._data.dates import Calendar
from fastcmv._data.numbers import read_only
from fastcmv._data.observations import Observations
from fastcmv._data.times import RegularTimes
from fastcmv._numba.arrays import Floats


class HeldInput(NamedTuple):
    """The value of one input that is in force, and those already known for later times."""

    name: str
    times: Floats
    values: Floats
    precision: float  # the relative rounding error of `times`
    per_gap: bool  # it was given with one row for each gap of a path
    # Where only the rows to come can tell the `t` of a date (see `Clock.date`), the last values
    # wait with a time of infinity. These are their dates, as the calendar counts them.
    waiting_dates: Floats = np.empty(0)
    varies: bool = False  # it has had more than one value, so a forecast cannot assume the next
    linear: bool = False  # it is interpolated between its times

    @classmethod
    def from_saved(cls, saved: list[Any]) -> "HeldInput":
        """From its fields as JSON gives them back."""
        held = cls(*saved)
        return held._replace(
            times=np.array(held.times, float),
            values=read_only(np.array(held.values, float)),
            waiting_dates=np.array(held.waiting_dates, float),
        )


class Clock(NamedTuple):
    """Where a filter stands in its data. The names of the fields are part of a checkpoint."""

    # Fixed by the first piece.
    kind: str  # "path" or "samples"
    n_channels: int
    columns: tuple[str, ...] | None
    flat: bool  # the data was one-dimensional
    start: float  # when the initial law holds
    explicit_t0: bool
    calendar: Calendar | None  # the origin and the unit of dates
    # Moved by each piece.
    time: float  # of the last row
    precision: float  # the relative rounding error of the coarsest times so far
    n_steps: int = 0
    last: tuple[float, ...] = ()  # the last row of `levels`; empty before the first piece
    grid: RegularTimes | None = None  # which a piece without times continues
    inputs: tuple[HeldInput, ...] = ()
    # The last row's date as the calendar counts it, where that may differ from `time`: if dates
    # only label the rows, or are moved onto whole days.
    date: float | None = None
    has_holes: bool = False  # Y has been missing from a path
    last_seen: tuple[float, ...] = ()  # each channel's last Y, where `last` lacks some

    @classmethod
    def before(cls, observations: Observations, map_dt: float | None) -> "Clock":
        """The clock before a first piece. ``map_dt`` is the step of a map in discrete time."""
        timing = observations.timing
        start = observations.t0
        if math.isnan(start):
            missing = "times= or dt=" if timing.times is None else "t0=, where the first begins,"
            raise ValueError(
                f"observations of {'a path' if observations.form == 'path' else 'increments'} "
                f"need {missing} unless they continue a Filter"
            )
        calendar = timing.calendar
        date = None
        if calendar is not None and calendar.by_row:
            first = observations.index[:1]  # NaT if increments came without the date of their start
            date = float(calendar.elapsed(first, "t0")[0]) if first[0] == first[0] else -math.inf
        elif calendar is not None and map_dt is not None:
            calendar = calendar.for_map(map_dt)
            if start and observations.index is not None and observations.kind == "path":
                starts = calendar.elapsed(observations.index[:1], "observations")
                start = (calendar.to_whole_days(starts) if calendar.rounds_days else starts).item()
        return cls(
            kind=observations.kind,
            n_channels=observations.n_channels,
            columns=observations.columns and tuple(map(str, observations.columns)),
            flat=observations.rows.ndim == 1,
            start=start,
            explicit_t0=observations.explicit_t0,
            calendar=calendar,
            time=start,
            precision=timing.precision,
            grid=observations.grid,
            date=date,
        )

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each input at one time, in the order of their columns in a schedule."""
        return {held.name: held.values.shape[1:] for held in self.inputs}

    def to_json(self) -> str:
        """Text from which ``from_json`` restores the same bits."""
        return json.dumps(self._asdict(), default=np.ndarray.tolist)

    @classmethod
    def from_json(cls, text: str) -> "Clock":
        """The clock that ``to_json`` wrote."""
        try:
            saved = json.loads(text)
            calendar = saved["calendar"] and Calendar(*saved["calendar"])
            restored: dict[str, Any] = {
                "columns": saved["columns"] and tuple(saved["columns"]),
                "calendar": calendar and calendar._replace(holidays=tuple(calendar.holidays)),
                "last": tuple(saved["last"]),
                "last_seen": tuple(saved.get("last_seen", ())),
                "grid": saved["grid"] and RegularTimes(*saved["grid"]),
                "inputs": tuple(map(HeldInput.from_saved, saved["inputs"])),
            }
            return cls(**saved | restored)  # what a checkpoint of version 1 lacks has its default
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"the saved clock is damaged: {error!r}") from None
