"""The columns of a catalogue, as agencies name and write them."""

import datetime
import re
from typing import Any

import numpy as np

from fastcmv._data.containers import as_table, is_pandas
from fastcmv._data.dates import are_dates
from fastcmv._data.numbers import as_floats, first_row
from fastcmv._data.times import Times
from fastcmv._numba.arrays import Floats

# Names as `_plain` writes them, the likeliest first.
_DATE_NAMES = ("date", "origindate", "eventdate")
_SPELLINGS = {
    "time": ("time", "origintime", "datetime", "timestamp", *_DATE_NAMES, "eventtime"),
    "latitude": ("latitude", "lat"),
    "longitude": ("longitude", "lon", "long", "lng"),
}
_CLOCK_PARTS = {
    3600: ("hour", "hours", "hr", "hh"),
    60: ("minute", "minutes", "min", "mn", "mi"),
    1: ("second", "seconds", "sec", "ss"),
}
_NAMES_TIME_OF_DAY = re.compile(
    r"(origin|event|local|utc|gmt)?time(ofday|local)?|hours?|hr|hh|hms|hhmm(ss)?|utc|gmt"
)
_ZONED = re.compile(r"\d[T ]\d[\d:.,]*\s*[Z+-]")
_TIME_OF_DAY = re.compile(
    r"^\s*(?P<hour>[01]?\d|2[0-4]):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]?\d(?:[.,]\d*)?))?"
    r"\s*(?P<half>[AP]M)?"
    r"\s*(?P<zone>Z|UTC|GMT|(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?\s*$",
    re.IGNORECASE,
)
# A Unix time from 1973 to 2100, in seconds. The range is under a factor of 1000, so the size of the
# number tells its unit.
_UNIX_SECONDS = (1e8, 4.1e9)
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def read_catalogue(table: Any, time: Any, marks: Any) -> tuple[Any, Any]:
    """The column of times, and the column or columns of marks."""
    frame = as_table(table)
    if not is_pandas(frame, "DataFrame"):
        raise ValueError(
            "frame must be a table of pandas, polars, Arrow or xarray, "
            f"not a {type(table).__name__}"
        )
    times = _read_times(frame, time)
    if marks is None:
        marks = ["latitude", "longitude"]
    if isinstance(marks, list | tuple):
        return times, frame.iloc[:, [_find(frame, name, "marks") for name in marks]]
    return times, frame.iloc[:, _find(frame, marks, "marks")]


def unix_unit(numbers: Floats) -> str:
    """The unit in which these numbers count from 1970. Refuses numbers that do not."""
    import pandas as pd

    earliest, latest = _UNIX_SECONDS
    from_own_zero = 0 <= numbers.min() < numbers.max() / 100
    digits = pd.Index(np.floor(numbers[:100]).astype(str)).str.removesuffix(".0")
    spell_dates = any(
        (digits.str.len() == length).all()
        and pd.to_datetime(digits, format=form, errors="coerce").notna().all()
        and 1900 <= int(digits[0][:4]) <= 2100
        for length, form in ((10, "%Y%m%d%H"), (12, "%Y%m%d%H%M"))
    )
    for unit, per_second in _PER_SECOND.items():
        if earliest <= numbers.max() / per_second <= latest and not (from_own_zero or spell_dates):
            return unit
    raise ValueError(
        f"time_unit is for dates, but the times are numbers, from {numbers.min():.15g} to "
        f"{numbers.max():.15g}, that are not clearly Unix times; leave out time_unit to use them "
        "as they are, or convert them with pandas.to_datetime"
    )


def unix_dates(numbers: Any, unit: str) -> Any:
    """The date, or the index of dates, this many units after the start of 1970 in UTC."""
    import pandas as pd

    microseconds = np.rint(np.multiply(numbers, 1e6 / _PER_SECOND[unit])).astype(np.int64)
    return pd.to_datetime(microseconds.astype("M8[us]"), utc=True)


def _plain(name: Any) -> str:
    """A column's name in small letters, without punctuation or a closing "UTC"."""
    letters = "".join(filter(str.isalnum, str(name).casefold()))
    return re.sub("(?<=.)(utc|gmt)$", "", letters)


def _named(frame: Any, spellings: tuple[str, ...]) -> list[Any]:
    """The columns that have one of these names."""
    return [column for name, column in frame.items() if _plain(name) in spellings]


def _find(frame: Any, name: Any, argument: str) -> int:
    """The position of the column with this very name, or else with one like it."""
    columns = list(frame.columns)
    if columns.count(name) == 1:
        return columns.index(name)
    for spelling in _SPELLINGS.get(name, [_plain(name)]):
        found = [i for i, column in enumerate(columns) if _plain(column) == spelling]
        if len(found) > 1:
            raise ValueError(f"frame has several columns like {name!r}; choose with {argument}=")
        if found:
            return found[0]
    fix = f"name it with {argument}="
    if len(columns) == 1:
        fix = 'if the file is not separated by commas, give read_csv a sep, such as sep="|"'
    raise ValueError(f"frame has no column {name!r} among {columns!r:.300}; {fix}")


def _read_times(frame: Any, time: Any) -> Any:
    """A column of numbers or of dates, from the one or more columns that hold the time."""
    if isinstance(time, list):
        if len(time) not in (1, 2):
            raise ValueError(f"time must be a name, [date] or [date, time_of_day], not {time!r}")
        date, *clock = (frame.iloc[:, _find(frame, name, "time")] for name in time)
        return _at_time_of_day(_parsed(date), clock[0]) if clock else _parsed(date)
    column = _main_column(frame, time)
    dates = _date_columns(frame, besides=column.name)
    if dates and _is_time_of_day(column, dates[0]):
        return _at_time_of_day(_parsed(dates[0]), column)
    column = _parsed(column)
    if not _are_whole_days(column):
        return column
    clock = _clock_column(frame, column.name)
    return column if clock is None else _at_time_of_day(column, clock)


def _main_column(frame: Any, time: Any) -> Any:
    """The column named ``time``, or else the one, or the index, that looks like the time."""
    if time is None and not _named(frame, _SPELLINGS["time"]):
        if are_dates(frame.index) or _plain(frame.index.name) in _SPELLINGS["time"]:
            return frame.index.to_series()
        if dates := _date_columns(frame, besides=None):
            return dates[0]
    elif time is not None and time == frame.index.name and time not in frame.columns:
        return frame.index.to_series()
    return frame.iloc[:, _find(frame, "time" if time is None else time, "time")]


def _date_columns(frame: Any, besides: Any) -> list[Any]:
    """What may hold the date: a column so named, else a year, a month and a day, else the index."""
    import pandas as pd

    if named := [column for column in _named(frame, _DATE_NAMES) if column.name != besides]:
        return named
    parts = {part: _named(frame, (part,)) for part in ("year", "month", "day")}
    if all(len(found) == 1 and found[0].dtype.kind in "fiu" for found in parts.values()):
        numbers = {part: found[0].to_numpy() for part, found in parts.items()}
        dates = pd.to_datetime(pd.DataFrame(numbers), errors="coerce")
        return [dates.set_axis(frame.index).rename("year, month and day")]
    if are_dates(frame.index) and frame.index.dtype.kind != "m":
        return [frame.index.to_series()]
    return []


def _looks_like_clock(column: Any) -> bool:
    """Whether a column could hold times of day: as text, ``datetime.time`` or durations."""
    if column.dtype.kind == "m":
        return bool(column.max() < datetime.timedelta(days=1))
    first = next(iter(column.dropna()), None)
    return isinstance(first, str | datetime.time) and bool(_TIME_OF_DAY.match(str(first)))


def _is_time_of_day(column: Any, dates: Any) -> bool:
    """Whether the column of times counts within each of the ``dates``, and not across them."""
    if column.dtype.kind not in "fiu":
        return _looks_like_clock(column)
    try:
        dates = _parsed(dates)
    except ValueError:  # these dates are not needed unless the user names them
        return False
    if not _are_whole_days(dates) or dates.nunique() < 2:
        return False
    # Numbers that run on from day to day are times in their own right.
    days = column.groupby(dates.to_numpy()).agg(["min", "max"]).to_numpy()
    return bool((days[1:, 0] < days[:-1, 1]).any())


def _clock_column(frame: Any, date: Any) -> Any:
    """The time of day that goes with the column named ``date``, or None if there is none."""
    import pandas as pd

    found = [
        column
        for name, column in frame.items()
        if name != date
        and (_NAMES_TIME_OF_DAY.fullmatch(_plain(name)) or _looks_like_clock(column))
    ]
    hours = _named(frame, _CLOCK_PARTS[3600])
    if len(found) == 1 and hours and hours[0].dtype.kind in "fiu":
        seconds = sum(
            length * as_floats(column, f"column {column.name!r}")
            for length, spellings in _CLOCK_PARTS.items()
            for column in _named(frame, spellings)[:1]
        )
        return pd.Series(pd.to_timedelta(seconds, unit="s"), frame.index, name=hours[0].name)
    if len(found) == 1 and _NAMES_TIME_OF_DAY.fullmatch(_plain(found[0].name)):
        return found[0]
    if found:
        names = [column.name for column in found]
        raise ValueError(
            f"{date!r} holds whole days, and the time of day may be in {names}; give "
            f"time={[date, names[0]]} for both, or time={[date]} for the days alone"
        )
    return None


def _are_whole_days(column: Any) -> bool:
    if column.dtype.kind != "M" or not len(column):
        return False
    known = column.dropna()
    return bool((known == known.dt.normalize()).all())


def _at_time_of_day(dates: Any, clock: Any) -> Any:
    """The ``dates`` at the times of day in ``clock``, which are local unless they name a zone."""
    if not _are_whole_days(dates):
        raise ValueError(
            f"column {dates.name!r} must hold whole days to go with the time of day in "
            f"{clock.name!r}; choose the columns with time=[date, time_of_day]"
        )
    midnights = dates.dt.tz_localize(None)
    if clock.dtype.kind == "m":
        return (midnights + clock.to_numpy()).dt.tz_localize(dates.dt.tz)
    parts = clock.astype(str).str.extract(_TIME_OF_DAY)
    if (unread := parts["hour"].isna().to_numpy()).any():
        row = first_row(unread)
        raise ValueError(
            f"column {clock.name!r} has {clock.iloc[row]!r} in row {row}, which is no time of day "
            f"such as 13:05:59; correct it, or give time={[dates.name]} or time={[clock.name]} to "
            "use one column alone"
        )

    def number(part: str) -> Floats:
        return parts[part].fillna("0").str.replace(",", ".").to_numpy(float)

    hours = number("hour")
    half = parts["half"].fillna("").str.upper().to_numpy()
    hours = np.where(half == "", hours, hours % 12 + 12 * (half == "PM"))
    seconds = 3600 * hours + 60 * number("minute") + number("second")
    sign = np.where(parts["sign"].fillna("") == "-", -1, 1)
    seconds -= sign * (3600 * number("zone_hour") + 60 * number("zone_minute"))
    moments = midnights + np.rint(seconds * 1e6).astype(np.int64).astype("m8[us]")
    return moments.dt.tz_localize("UTC" if parts["zone"].notna().any() else dates.dt.tz)


def _parsed(column: Any) -> Any:
    """The column with a dtype of dates, if it holds dates as text or in any other form."""
    import pandas as pd

    if column.dtype.kind in "fiu" or not len(column):
        return column
    if column.dtype.kind in "mM" or not any(isinstance(item, str) for item in column):
        times = Times.of(column, "times")
        if times.numbers is not None:
            return column
        return pd.Series(times.labels, column.index, name=column.name)
    # pandas 2 gives a time without a zone the offset of the one before, so those go first.
    order = np.argsort([bool(_ZONED.search(str(item))) for item in column], kind="stable")
    dates = pd.to_datetime(column.iloc[order], format="ISO8601", utc=True, errors="coerce")
    dates = dates.iloc[np.argsort(order)]
    unread = (dates.isna() & column.notna()) | column.isin(["now", "today"])  # pandas reads those
    if (unread := unread.to_numpy()).any():
        row = first_row(unread)
        raise ValueError(
            f"column {column.name!r} has {column.iloc[row]!r} in row {row}, which is no ISO 8601 "
            "date that pandas can read; convert the column with pandas.to_datetime (years before "
            '1678 need pandas 3, or astype("datetime64[s]"))'
        )
    return dates
