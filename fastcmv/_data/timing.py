"""What the arguments ``times``, ``dt``, ``t0`` and ``time_unit`` say about when rows fall."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastcmv._data.dates import Calendar, period_starts
from fastcmv._data.numbers import as_float
from fastcmv._data.times import DOUBLE, Times, numbers_rows, read_t0, require_sorted, same_time
from fastcmv._numba.arrays import Floats


class Grid(NamedTuple):
    """Regular times ``origin + spacing * k``, of which the first ``used`` are past."""

    origin: float
    spacing: float
    used: int = 0

    def times(self, n: int) -> Floats:
        """The next ``n`` times, whose bits do not depend on how many are taken at once."""
        origin, spacing, used = self
        if spacing <= DOUBLE * (abs(origin) + spacing * (used + n)):
            raise ValueError(
                f"times {spacing} apart cannot be told apart, or overflow, from {origin} on; "
                "count time from a nearer origin or in another unit"
            )
        times = np.arange(used, used + n, dtype=np.float64)
        if spacing != 1.0:
            times *= spacing
        if origin:
            times += origin
        return times


class Timing(NamedTuple):
    """The times of one piece of data, before a filter's clock has a say."""

    times: Floats | None = None  # as given, counted by `calendar` if they are dates
    labels: Any = None
    precision: float = DOUBLE
    calendar: Calendar | None = None
    t0: float | None = None
    t0_label: Any = None  # a column of one date
    spacing: float | None = None
    numbered: bool = False  # the rows came with pandas' own row numbers

    def recounted(self, calendar: Calendar) -> "Timing":
        """With the dates counted by another calendar."""
        t0 = None if self.t0_label is None else float(calendar.elapsed(self.t0_label, "t0")[0])
        times = self.times
        if times is not None and self.labels is not None:
            times = calendar.elapsed(self.labels, "observations")
        elif times is not None and t0 is not None:  # a coarsened grid, whose only date is t0
            times = times - times[0] + t0
        return self._replace(times=times, t0=t0, calendar=calendar)


_UNTIMED = Timing()


def read_timing(
    form: str, n_rows: int, index: Any, times: Any, dt: Any, t0: Any, time_unit: Any
) -> Timing:
    """Check the arguments for ``n_rows`` of the ``form`` "path", "increments" or "samples"."""
    if index is None and times is None and dt is None and t0 is None and time_unit is None:
        return _UNTIMED
    name, numbered = "times", times is None and numbers_rows(index)
    if times is None and not (numbered and (dt is not None or index.start == 0)):
        name, times = "the data's index", index
    if times is not None and dt is not None:
        raise ValueError(
            f"give times or dt, not both: {name} already says when the rows fall. "
            "The filter's step is the dt of run_filter"
        )
    given = None if times is None else Times.of(times, name)
    labels = None if given is None else given.labels
    start = None if t0 is None else read_t0(t0, labels)
    calendar = _calendar(given, start, time_unit, has_spacing=dt is not None)
    timing = Timing(labels=labels, calendar=calendar, spacing=_spacing(dt), numbered=numbered)
    if start is not None:
        t0_label = start.labels if start.numbers is None else None
        timing = timing._replace(t0=float(start.on(calendar, "t0")[0]), t0_label=t0_label)
    if given is None:
        if form == "samples" and dt is None:
            return _starting_by(timing, 0.0, "0; with dt= the first sample falls at t0")
        return timing
    numbers = given.on(calendar, name)
    require_sorted(numbers, labels, name, ties=form == "samples")
    timing = timing._replace(times=numbers, precision=given.precision)
    return _fitted(timing, numbers, form, n_rows)


def prepend_label(first: Any, labels: Any) -> Any:
    """``labels`` with one more in front."""
    if isinstance(labels, np.ndarray):
        return np.concatenate([np.array([first], labels.dtype.kind + "8"), labels])
    import pandas as pd

    # insert rounds or refuses a label that the index cannot hold, or falls back on objects.
    if isinstance(labels, pd.PeriodIndex) and not isinstance(first, pd.Period):
        labels = pd.DatetimeIndex(period_starts(labels), name=labels.name)
    if labels.dtype.kind in "mM":
        first = pd.Timestamp(first) if labels.dtype.kind == "M" else pd.Timedelta(first)
        if first.as_unit(labels.unit) != first:
            labels = labels.as_unit(first.unit)
    elif labels.dtype.kind in "iuf" and float(labels.insert(0, first)[0]) != first:
        labels = labels.astype(np.float64)
    return labels.insert(0, first)


def _spacing(dt: Any) -> float | None:
    if dt is None:
        return None
    spacing = as_float(dt, "dt")
    if not 0 < spacing < math.inf:
        raise ValueError(f"dt, the time between rows, must be positive and finite, not {dt}")
    return spacing


def _calendar(
    given: Times | None, start: Times | None, time_unit: Any, has_spacing: bool
) -> Calendar | None:
    if given is not None and given.numbers is None:
        calendar = Calendar.of(given.labels, time_unit)
        if start is None:
            return calendar
        if start.numbers is not None:
            raise ValueError(
                f"t0 is a number, but the times are {calendar.family}; give t0 in their form"
            )
        return calendar.starting_at(start.labels)
    if has_spacing and start is not None and start.numbers is None:
        return Calendar.of(start.labels, time_unit)
    if time_unit is not None:
        raise ValueError(
            "time_unit is for dates, but no dates were given; put them in the index or in "
            "times=, or leave out time_unit"
        )
    return None


def _fitted(timing: Timing, times: Floats, form: str, n_rows: int) -> Timing:
    """Check the number of times, and how ``t0`` stands to the first."""
    only_ends = form == "increments" and len(times) == n_rows
    if not only_ends and len(times) != n_rows + (form == "increments"):
        wanted = f"{n_rows + 1} times, or their {n_rows} ends" if form == "increments" else n_rows
        raise ValueError(f"times has length {len(times)}, but {n_rows} rows need {wanted}")
    if timing.t0 is None:
        return timing
    shown = times[0] if timing.labels is None else timing.labels[0]
    timing = _starting_by(timing, float(times[0]), shown)
    if only_ends:
        if timing.t0 == times[0]:
            raise ValueError(
                f"t0 must come before the end of the first increment, {shown}; "
                "times gives the end of each"
            )
    elif form != "samples" and timing.calendar is None and timing.t0 != times[0]:
        raise ValueError(f"a path starts at its first time, {shown}; leave out t0={timing.t0}")
    return timing


def _starting_by(timing: Timing, first: float, shown: Any) -> Timing:
    if timing.t0 is None or timing.t0 < first - timing.precision * abs(first):
        return timing
    if not same_time(timing.t0, first, timing.precision):
        raise ValueError(f"t0 must not be later than the first time, {shown}")
    return timing._replace(t0=first)
