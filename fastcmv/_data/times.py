"""Columns of times as users give them, and when two times differ only by rounding."""

import datetime
from typing import Any, NamedTuple

import numpy as np

from fastcmv._data.dates import Calendar, are_dates, period_starts
from fastcmv._data.numbers import as_floats, first_row, is_pandas
from fastcmv._numba.arrays import Floats

# Relative errors of a time after a few roundings: two units in the last place.
DOUBLE = 2.0**-51
SINGLE = 2.0**-22
# The error that a long running sum gathers, relative to the time that it spans.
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
        column = _as_column(value, name)
        if column.ndim != 1:
            raise ValueError(f"{name} must be one-dimensional, but has shape {column.shape}")
        if not len(column):
            raise ValueError(f"{name} is empty; give at least one time")
        if are_dates(column):
            labels = column.copy() if isinstance(column, np.ndarray) else column.copy(deep=True)
            times, missing = cls(None, labels), labels != labels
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


def read_t0(t0: Any, labels: Any) -> Times:
    """Read ``t0``. A date may be text, and takes the time zone or the period of ``labels``."""
    if isinstance(t0, str | datetime.date) or is_pandas(labels, "DatetimeIndex", "PeriodIndex"):
        t0 = _like(t0, labels)
    if np.ndim(t0):
        raise ValueError(f"t0 must be one number or date, but has shape {np.shape(t0)}")
    return Times.of(t0, "t0")


def numbers_rows(index: Any) -> bool:
    """Whether this is the index that pandas makes when given none, or a slice of that."""
    return is_pandas(index, "RangeIndex") and index.step == 1 and index.name is None


def same_time(a: float, b: float, precision: float, span: float = 0.0) -> bool:
    """Whether two times, ``span`` into a series, are one time but for rounding."""
    return abs(a - b) <= precision * max(abs(a), abs(b)) + DRIFT * span


def require_sorted(times: Floats, labels: Any, name: str, *, ties: bool) -> None:
    """Refuse times that go back, or that repeat unless ``ties`` are allowed."""
    wrong = times[1:] < times[:-1] if ties else times[1:] <= times[:-1]
    if np.count_nonzero(wrong):
        row, shown = first_row(wrong) + 1, times if labels is None else labels
        fix = "sort the rows by time (sort_index)"
        if times[row] == times[row - 1]:
            fix = "a path has one row for each time, so drop or merge the repeats"
        raise ValueError(
            f"{name} must increase, but row {row} is {shown[row]} after {shown[row - 1]}; {fix}"
        )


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
        return pd.DatetimeIndex(index, dtype=f"datetime64[us{', UTC' * any(zoned)}]")


def _like(t0: Any, labels: Any) -> Any:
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
    if local != local:
        raise ValueError(f"the clocks of {zone} skip or repeat it; add its offset from UTC")
    return local
