"""What a filter remembers of the data so far, in order to place the next piece."""

import json
import math
from typing import Any, NamedTuple

import numpy as np

from fastcmv._data.dates import Calendar
from fastcmv._data.numbers import read_only
from fastcmv._data.observations import Observations
from fastcmv._data.timing import Grid
from fastcmv._numba.arrays import Floats


class Held(NamedTuple):
    """The value of one input that is in force, and those already known for later times."""

    name: str
    times: Floats
    values: Floats
    precision: float
    per_gap: bool  # it was given with one row for each gap of a path


class Clock(NamedTuple):
    """Where a filter stands in its data."""

    # Fixed by the first piece.
    kind: str
    n_channels: int
    columns: tuple[str, ...] | None
    flat: bool  # the data was one-dimensional
    start: float
    explicit_t0: bool
    calendar: Calendar | None  # the origin and the unit of dates
    # Moved by each piece.
    time: float
    precision: float
    n_steps: int = 0
    last: tuple[float, ...] = ()  # the last row of `levels`; empty before the first piece
    grid: Grid | None = None
    inputs: tuple[Held, ...] = ()

    @classmethod
    def before(cls, observations: Observations, map_dt: float | None) -> "Clock":
        """The clock before a first piece. ``map_dt`` is the step of a map in discrete time."""
        timing, start = observations.timing, observations.t0
        if math.isnan(start):
            missing = "times= or dt=" if timing.times is None else "t0=, where the first begins,"
            raise ValueError(
                f"observations of {'a path' if observations.form == 'path' else 'increments'} "
                f"need {missing} unless they continue a Filter"
            )
        calendar = timing.calendar
        if calendar is not None and map_dt is not None:
            calendar = calendar.for_map(map_dt)
            if start and observations.index is not None and observations.kind == "path":
                start = float(calendar.elapsed(observations.index[:1], "observations")[0])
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
            restored: dict[str, Any] = {
                "columns": saved["columns"] and tuple(saved["columns"]),
                "calendar": saved["calendar"] and Calendar(*saved["calendar"]),
                "last": tuple(saved["last"]),
                "grid": saved["grid"] and Grid(*saved["grid"]),
                "inputs": tuple(
                    Held(name, np.array(times, float), read_only(np.array(values, float)), *rest)
                    for name, times, values, *rest in saved["inputs"]
                ),
            }
            return cls(**{field: saved[field] for field in cls._fields} | restored)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"the saved clock is damaged: {error!r}") from None
