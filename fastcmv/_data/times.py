"""When rows fall: what the arguments ``times``, ``dt``, ``t0`` and ``time_unit`` say.

`Times` is one column of times, and `Timing` all that is known of the times of one piece of data.
"""

import datetime
import math
from typing import Any, NamedTuple

import numpy as np

from fastcmv._data.containers import as_pandas, is_data_array, is_pandas
from fastcmv._data.dates import Calendar, are_dates, period_starts
from fastcmv._data.numbers import as_float, as_floats, first_row
from fastcmv._numba.arrays import Floats

# Relative errors of a time after a few roundings: two units in the last place.
DOUBLE = 2.0**-51
SINGLE = 2.0**-22
# The error that a long running sum gathers, relative to the time that it spans. This forgives the
# sum of about a million steps; much more would join times that truly differ.
DRIFT = 2.0**-34

_DATE_TYPES = (datetime.date, datetime.timedelta, np.datetime64, np.timedelta64)


class Times(NamedTuple):
    """A private copy of a column of times."""

    numbers: Floats | None  # None for dates
    labels: Any = None  # the user's pandas Index or dates
    precision: float = DOUBLE

    @classmethod
    def of(cls, value: Any, name: str) -> "Times":
        """Read one time or a sequence of them, and refuse any that is missing."""
        column = _as_column(as_pandas(value), name)
        if column.ndim != 1:
            raise ValueError(f"{name} must be one-dimensional, but has shape {column.shape}")
        if not len(column):
            raise ValueError(f"{name} is empty; give at least one time")
        if are_dates(column):
            labels = column.copy() if isinstance(column, np.ndarray) else column.copy(deep=True)
            times = cls(None, labels)
            missing = labels != labels  # only NaT differs from itself
        else:
            numbers = as_floats(column, name).copy()
            labels = None if isinstance(column, np.ndarray) else column.copy(deep=True)
            single = np.asarray(column).dtype.name in ("float16", "float32")
            times = cls(numbers, labels, SINGLE if single else DOUBLE)
            missing = ~np.isfinite(numbers)
        if np.count_nonzero(missing):
            raise ValueError(
                f"{name} is missing or infinite in row {first_row(missing)}; give that time, "
                "or drop the row"
            )
        return times

    @property
    def size(self) -> int:
        """The number of times."""
        return len(self.labels if self.numbers is None else self.numbers)

    def on(self, calendar: Calendar | None, name: str) -> Floats:
        """These times as the model's ``t``."""
        if self.numbers is not None:
            return self.numbers
        if calendar is None:
            raise ValueError(
                f"{name} holds dates, but the times that it goes with are numbers; "
                "give all times in one form"
            )
        return calendar.elapsed(self.labels, name)


class RegularTimes(NamedTuple):
    """Regular times ``origin + spacing * k``, of which the first ``used`` are past."""

    origin: float
    spacing: float
    used: int = 0

    @property
    def counts_rows(self) -> bool:
        """Whether the times are 0, 1, 2, ..."""
        return self.origin == 0 and self.spacing == 1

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
    labels: Any = None  # the user's pandas Index or dates
    precision: float = DOUBLE  # the relative rounding error of `times`
    calendar: Calendar | None = None
    t0: float | None = None
    t0_label: Any = None  # a column of one date
    spacing: float | None = None  # the argument dt
    numbered: bool = False  # the rows came with pandas' own row numbers

    @property
    def by_row(self) -> bool:
        """Whether the dates only label the rows."""
        return self.calendar is not None and self.calendar.by_row

    @property
    def dates(self) -> Any:
        """The labels if they are dates, else None."""
        return self.labels if self.labels is not None and are_dates(self.labels) else None

    def recounted(self, calendar: Calendar) -> "Timing":
        """With the dates counted by another calendar."""
        if calendar.by_row:
            return self._replace(calendar=calendar)
        t0 = None if self.t0_label is None else float(calendar.elapsed(self.t0_label, "t0")[0])
        times = self.times
        if times is not None and self.labels is not None:
            times = calendar.elapsed(self.labels, "observations")
            calendar.require_business_days(self.labels, "observations")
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
    name = "times"
    numbered = times is None and numbers_rows(index)
    # Row numbers give way to dt. Those of a later slice, which start above 0, are times.
    if times is None and not (numbered and (dt is not None or index.start == 0)):
        name = "the data's index"
        times = index
    given = None if times is None else Times.of(times, name)
    are_dated = given is not None and given.numbers is None
    if given is not None and are_dated and isinstance(time_unit, str) and time_unit == "row":
        return _one_step_a_row(form, n_rows, given.labels, name, dt, t0)
    if given is not None and dt is not None:
        hint = '. To keep the dates only as labels, give time_unit="row"' if are_dated else ""
        raise ValueError(
            f"give times or dt, not both: {name} already says when the rows fall. "
            f"The filter's step is the dt of run_filter{hint}"
        )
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
    if calendar is not None:
        calendar.require_business_days(labels, name)
    require_sorted(numbers, labels, name, ties=form == "samples")
    timing = timing._replace(times=numbers, precision=given.precision)
    return _with_checked_start(timing, numbers, form, n_rows)


def read_t0(t0: Any, labels: Any) -> Times:
    """Read ``t0``. A date may be text, and takes the time zone or the period of ``labels``."""
    if (
        is_data_array(t0)
        and t0.shape == ()
        and t0.dtype.kind == "M"
        and getattr(labels, "tz", None)
    ):
        t0 = f"{t0.to_numpy()}Z"  # xarray gives one of its zoned dates in UTC, without a zone
    t0 = as_pandas(t0)
    if isinstance(t0, str | datetime.date) or is_pandas(labels, "DatetimeIndex", "PeriodIndex"):
        t0 = _in_form_of(t0, labels)
    if np.ndim(t0):
        raise ValueError(f"t0 must be one number or date, but has shape {np.shape(t0)}")
    return Times.of(t0, "t0")


def numbers_rows(index: Any) -> bool:
    """Whether this is the index that pandas makes when given none, or a slice of that."""
    return is_pandas(index, "RangeIndex") and index.step == 1 and index.name is None


def same_time(a: float, b: float, precision: float, span: float = 0.0) -> bool:
    """Whether two times, ``span`` into a series, are one time but for rounding."""
    return abs(a - b) <= precision * max(abs(a), abs(b)) + DRIFT * span


def require_sorted(times: Any, labels: Any, name: str, *, ties: bool) -> None:
    """Refuse times that go back, or that repeat unless ``ties`` are allowed."""
    wrong = times[1:] < times[:-1] if ties else times[1:] <= times[:-1]
    if np.count_nonzero(wrong):
        row = first_row(wrong) + 1
        shown = times if labels is None else labels
        fix = "sort the rows by time (sort_index)"
        if times[row] == times[row - 1]:
            fix = "a path has one row for each time, so drop or merge the repeats"
        raise ValueError(
            f"{name} must increase, but row {row} is {shown[row]} after {shown[row - 1]}; {fix}"
        )


def prepend_label(first: Any, labels: Any) -> Any:
    """``labels`` with one more in front. A ``first`` of None is a date that is not known."""
    if isinstance(labels, np.ndarray):
        return np.concatenate([np.array([first], labels.dtype.kind + "8"), labels])
    import pandas as pd

    if first is None:
        return labels.insert(0, pd.NaT)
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


def _one_step_a_row(form: str, n_rows: int, dates: Any, name: str, dt: Any, t0: Any) -> Timing:
    """Rows 1 or ``dt`` apart, whatever the gaps between the ``dates`` that label them."""
    only_ends = _are_only_ends(len(dates), form, n_rows)
    calendar = Calendar.of_labels(dates)
    require_sorted(calendar.elapsed(dates, name), dates, name, ties=form == "samples")
    timing = Timing(labels=dates, calendar=calendar, spacing=_spacing(dt) or 1.0)
    if t0 is None:
        return timing
    start = read_t0(t0, dates)
    if start.numbers is not None:
        return timing._replace(t0=float(start.numbers[0]))
    if not only_ends or start.on(calendar, "t0")[0] >= calendar.elapsed(dates[:1], name)[0]:
        raise ValueError(
            'with time_unit="row" the dates are only labels, so t0 is a number, or for increments '
            "a date before the end of the first"
        )
    return timing._replace(t0_label=start.labels)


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
    """The calendar that counts from ``start``, or else from the first date; None for numbers."""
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


def _are_only_ends(n_times: int, form: str, n_rows: int) -> bool:
    """Whether the times are the ends of increments, with no start. Refuses a wrong number."""
    only_ends = form == "increments" and n_times == n_rows
    if not only_ends and n_times != n_rows + (form == "increments"):
        wanted = f"{n_rows + 1} times, or their {n_rows} ends" if form == "increments" else n_rows
        raise ValueError(f"times has length {n_times}, but {n_rows} rows need {wanted}")
    return only_ends


def _with_checked_start(timing: Timing, times: Floats, form: str, n_rows: int) -> Timing:
    """Check the number of times, and how ``t0`` stands to the first."""
    only_ends = _are_only_ends(len(times), form, n_rows)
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
    """Refuse a ``t0`` after the ``first`` time, and move one a rounding away onto it."""
    if timing.t0 is None or timing.t0 < first - timing.precision * abs(first):
        return timing
    if not same_time(timing.t0, first, timing.precision):
        raise ValueError(f"t0 must not be later than the first time, {shown}")
    return timing._replace(t0=first)


def _as_column(value: Any, name: str) -> Any:
    """A NumPy array or a pandas Index, in which dates have a dtype of dates."""
    if is_pandas(value, "Index", "Series") or hasattr(value, "isna"):
        import pandas as pd

        column = pd.Index(value) if value.ndim == 1 else np.asarray(value)
        if isinstance(column.dtype, pd.ArrowDtype) and are_dates(column):  # these have no .tz
            kind = pd.DatetimeIndex if column.dtype.kind == "M" else pd.TimedeltaIndex
            column = kind(column)
    else:
        try:
            column = np.atleast_1d(value)
        except ValueError:
            raise ValueError(f"{name} must be one-dimensional, but holds sequences") from None
    if isinstance(column, np.ndarray) and are_dates(column):
        column = _in_plain_unit(column, name)
    if isinstance(column, np.ma.MaskedArray):
        return column.filled(column.dtype.type("NaT")) if are_dates(column) else column
    if column.dtype.kind not in "OUST" or column.ndim != 1 or not len(column):
        return column
    first = next((item for item in column if item is not None), None)
    if isinstance(first, str | bytes):
        raise ValueError(
            f"{name} holds text, such as {str(first)!r}; convert it with pandas.to_datetime "
            "or pandas.to_numeric"
        )
    if isinstance(first, _DATE_TYPES) or is_pandas(first, "Period"):
        return column if are_dates(column) else _date_index(column, name)
    return column


def _in_plain_unit(dates: Any, name: str) -> Any:
    """Minutes for ``datetime64[15m]``, say, whose multiple pandas ignores or refuses."""
    unit, _ = np.datetime_data(dates.dtype)
    if dates.dtype.kind == "m" and unit in ("Y", "M", "generic"):
        raise ValueError(
            f"{name} holds {dates.dtype}, whose unit has no fixed length; give plain numbers, "
            "or durations in a unit such as days"
        )
    return dates.astype(f"{dates.dtype.kind}8[{unit}]", copy=False)


def _date_index(objects: Any, name: str) -> Any:
    """A pandas Index with a dtype of dates, from Python objects."""
    import pandas as pd

    index = pd.Index(list(objects), name=getattr(objects, "name", None))
    if are_dates(index):
        return index
    # What pandas leaves as objects: days without a time, or dates with several offsets from UTC.
    zoned = {getattr(item, "tzinfo", None) is not None for item in index}
    if len(zoned) > 1 or not all(isinstance(item, datetime.date) for item in index.dropna()):
        raise ValueError(f"{name} mixes different kinds of times; give all in one form")
    try:
        return pd.to_datetime(index, utc=any(zoned))
    except pd.errors.OutOfBoundsDatetime:  # pandas 2 tries only nanoseconds
        dtype = "datetime64[us, UTC]" if any(zoned) else "datetime64[us]"
        return pd.DatetimeIndex(index, dtype=dtype)


def _in_form_of(t0: Any, labels: Any) -> Any:
    """``t0`` as a duration, a period or a date in a time zone, whichever ``labels`` hold."""
    import pandas as pd

    if not (isinstance(t0, str | datetime.date | np.datetime64) or is_pandas(t0, "Period")):
        return t0
    try:
        if labels is not None and labels.dtype.kind == "m":
            return pd.Timedelta(t0)
        moment = period_starts(pd.PeriodIndex([t0]))[0] if isinstance(t0, pd.Period) else t0
        date = pd.Timestamp(
            _in_plain_unit(moment, "t0") if isinstance(moment, np.datetime64) else moment
        )
        if date is pd.NaT:
            raise ValueError("it is missing")
        if zone := getattr(labels, "tz", None):
            return _in_zone(date, zone)
    except ValueError as error:
        raise ValueError(f"t0={t0!r} cannot be read as a time: {error}") from None
    if isinstance(labels, pd.PeriodIndex):
        period = date.to_period(labels.freq)
        if date == period_starts(pd.PeriodIndex([period]))[0]:
            return period
    return date


def _in_zone(date: Any, zone: Any) -> Any:
    if date.tz:
        return date.tz_convert(zone)
    # What pandas 2 would raise for these is no ValueError.
    local = date.tz_localize(zone, ambiguous="NaT", nonexistent="NaT")
    if local != local:  # NaT
        raise ValueError(f"the clocks of {zone} skip or repeat it; add its offset from UTC")
    return local
