"""Dates, periods and durations, counted in a unit from an origin."""

import datetime
import re
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from fastcmv._data.containers import is_pandas
from fastcmv._data.numbers import first_row
from fastcmv._numba.arrays import Floats, Integers

Dates = Any  # an array of datetime64 or timedelta64, or a pandas Index of dates, periods or spans

_SECOND = 10**9  # in nanoseconds
_DAY = 86_400  # in seconds
_ZONED = "dates with a time zone"
# Daylight saving moves the clocks by up to this many seconds. A daily map takes a zoned date that
# is no further than this from a whole day as that day; more would hide dates that are truly astray.
_CLOCK_CHANGE = 3600

# The spellings of each unit, and its length.
_NANOSECONDS = {
    "ns nanosecond": 1,
    "us microsecond": 10**3,
    "ms millisecond": 10**6,
    "s S sec second": _SECOND,
    "m min T minute": 60 * _SECOND,
    "h H hr hour": 3600 * _SECOND,
    "D d day": _DAY * _SECOND,
    "W w week": 7 * _DAY * _SECOND,
}
_MONTHS = {"M MS ME month": 1, "Q QS QE quarter": 3, "Y YS YE y A year": 12}
# A multiple, a word, and pandas' anchor, as in "2Q-NOV".
_UNIT = re.compile(r"\s*(\d+\.?\d*|\.\d+)?\s*([A-Za-z]+)(-[A-Z]{3})?\s*")


class Calendar(NamedTuple):
    """How dates become the model's time ``t``.

    Checkpoints hold the fields by position, so a new field goes last and has a default.
    """

    family: str  # dates of different families cannot be compared
    unit: float  # in months if `monthly`, else in nanoseconds
    monthly: bool
    origin: int = 0  # in seconds since 1970
    local_origin: int = 0  # the same on the wall clock
    origin_nanoseconds: float = 0.0
    wall_clock: bool = False  # a daily map: every local day counts as 24 hours
    zone: str = ""  # whose wall clock that is; if empty, each date's own
    weekmask: str = ""  # the business days from Monday, as "1111100"; if empty, all days count
    holidays: tuple[int, ...] = ()  # in days since 1970
    by_row: bool = False  # `t` counts rows, and the dates only label them and order the inputs

    @classmethod
    def of(cls, origin: Dates, time_unit: Any) -> "Calendar":
        """The calendar that counts from the first of these dates. Durations count from zero."""
        if time_unit is None and is_pandas(origin, "PeriodIndex"):
            time_unit = origin.freqstr
        if business := _business_days(time_unit, origin):
            multiple, days = business
            calendar = cls(
                _family(origin),
                multiple * _DAY * _SECOND,
                monthly=False,
                weekmask="".join("1" if is_open else "0" for is_open in days.weekmask),
                holidays=tuple(days.holidays.astype(np.int64).tolist()),
            )
        else:
            calendar = cls(_family(origin), *parse_unit(time_unit))
        if calendar.family == "durations" and (calendar.monthly or calendar.weekmask):
            raise ValueError('durations need a time_unit of fixed length, such as "30D"')
        return calendar.starting_at(origin)

    @classmethod
    def of_labels(cls, labels: Dates) -> "Calendar":
        """The calendar of dates that only label the rows."""
        return cls.of(labels, "1D")._replace(by_row=True)

    def starting_at(self, origin: Dates) -> "Calendar":
        """The same unit, counted from the first of these dates."""
        if self.family == "durations":
            return self
        seconds, nanoseconds = _split(origin[:1], wall_clock=False)
        local_seconds, _ = _split(origin[:1], wall_clock=True)
        return self._replace(
            origin=int(seconds[0]),
            local_origin=int(local_seconds[0]),
            origin_nanoseconds=float(nanoseconds[0]),
            zone=_zone_name(origin.tz) if self.family == _ZONED else "",
        )

    def for_map(self, dt: float) -> "Calendar":
        """For a map that runs once every ``dt``: a daily one runs once each local day."""
        days = dt * self.unit / (_DAY * _SECOND)
        whole_days = abs(days - round(days)) < 1e-9 * days
        return self._replace(wall_clock=whole_days and not (self.monthly or self.by_row))

    @property
    def rounds_days(self) -> bool:
        """Whether rows are moved onto whole days, by `to_whole_days`."""
        return self.wall_clock and self.family == _ZONED

    def elapsed(self, dates: Dates, name: str) -> Floats:
        """The units from the origin to each date: the same bits at any resolution of the dates.

        A later date never has a smaller count. The count stands still outside business days.
        """
        if _family(dates) != self.family:
            raise ValueError(
                f"{name} holds {_family(dates)}, which cannot be compared with {self.family}; "
                "give all times in one form (tz_localize adds or removes a time zone)"
            )
        if self.monthly:
            return self._count_months(dates, name) / self.unit
        if self.wall_clock or self.weekmask:
            seconds, nanoseconds = self._since_origin_on_wall_clock(dates)
        else:
            seconds, nanoseconds = _split(dates, wall_clock=False)
            seconds -= self.origin
            nanoseconds -= self.origin_nanoseconds
        nanoseconds += seconds * float(_SECOND)
        nanoseconds /= self.unit
        return nanoseconds

    def to_whole_days(self, times: Floats) -> Floats:
        """``times``, with those that a change of the clocks keeps from a whole day moved onto it.

        Such are dates 24 hours apart across the change, and 01:00 on a day that has no midnight.
        """
        days = times * self.unit / (_DAY * _SECOND)
        nearest = np.rint(days) + 0.0  # the sum turns -0.0 into 0.0
        is_near = np.abs(days - nearest) * _DAY < _CLOCK_CHANGE + 1
        return np.where(is_near, nearest * (_DAY * _SECOND) / self.unit, times)

    def require_business_days(self, dates: Dates, name: str) -> None:
        """Refuse a date on a day that is not counted, since it has no time of its own."""
        if not self.weekmask:
            return
        seconds, _ = _split(self._in_zone(dates), wall_clock=True)
        _, is_open = self._business_seconds(seconds)
        if not is_open.all():
            row = first_row(~is_open)
            raise ValueError(
                f"time_unit counts business days, but row {row} of {name}, {dates[row]}, is on "
                "none; drop the row, or give a pandas CustomBusinessDay that has that day"
            )

    def _in_zone(self, dates: Dates) -> Dates:
        return dates.tz_convert(self.zone) if self.zone else dates

    def _since_origin_on_wall_clock(self, dates: Dates) -> tuple[Integers, Floats]:
        dates = self._in_zone(dates)
        seconds, nanoseconds = _split(dates, wall_clock=True)
        if self.family == _ZONED:
            nanoseconds += _repeated_hour_correction(dates)
        if not self.weekmask:
            return seconds - self.local_origin, nanoseconds - self.origin_nanoseconds
        seconds, is_open = self._business_seconds(seconds)
        origin, origin_is_open = self._business_seconds(np.array([self.local_origin]))
        return seconds - origin, nanoseconds * is_open - self.origin_nanoseconds * origin_is_open

    def _business_seconds(self, seconds: Integers) -> tuple[Integers, Any]:
        """The seconds since 1970 that lie on business days, and whether each time is on one."""
        business = np.busdaycalendar(self.weekmask, np.array(self.holidays, "M8[D]"))
        # Between two business days, NumPy's count is the same forwards and backwards.
        days = (seconds // _DAY).astype("M8[D]")
        next_open = np.busday_offset(days, 0, "forward", busdaycal=business)
        first_open = np.busday_offset("1970-01-01", 0, "forward", busdaycal=business)
        whole_days = np.busday_count(first_open, next_open, busdaycal=business)
        is_open = next_open == days
        return whole_days * _DAY + is_open * (seconds % _DAY), is_open

    def _count_months(self, dates: Dates, name: str) -> Any:
        seconds, nanoseconds = _split(dates, wall_clock=True)
        month, day, last_day = _month_and_day(seconds)
        first_month, first_day, first_last_day = _month_and_day(np.array([self.local_origin]))
        same_day = day == np.minimum(first_day, last_day)
        month_ends = (day == last_day) & (first_day == first_last_day)
        same_second = (seconds - self.local_origin) % _DAY == 0
        same_time_of_day = same_second & (nanoseconds == self.origin_nanoseconds)
        if (astray := ~((same_day | month_ends) & same_time_of_day)).any():
            row = first_row(astray)
            raise ValueError(
                f"time_unit counts calendar months, but row {row} of {name}, {dates[row]}, is not "
                "a whole number of months from the start; give a unit of fixed length, such as "
                '"365.25D", or convert the dates with to_period("M")'
            )
        return month - first_month


def are_dates(times: Any) -> bool:
    """Whether an array or a pandas Index has a dtype of dates, periods or durations."""
    return times.dtype.kind in "mM" or is_pandas(times, "PeriodIndex")


def period_starts(periods: Any) -> Any:
    """When each period of a PeriodIndex starts, as an array of datetime64."""
    if periods.freqstr.endswith(("ms", "us", "ns")):
        return np.asarray(periods.to_timestamp())
    # In pandas 2, to_timestamp counts nanoseconds, which reach back only to 1677.
    return np.asarray(periods.asfreq("s", how="start").astype(np.int64)).view("M8[s]")


def _family(dates: Dates) -> str:
    if dates.dtype.kind == "m":
        return "durations"
    return _ZONED if getattr(dates, "tz", None) else "dates without a time zone"


def _split(dates: Dates, wall_clock: bool) -> tuple[Integers, Floats]:
    """Whole seconds and the nanoseconds beyond: one int64 of nanoseconds spans just 584 years."""
    if is_pandas(dates, "PeriodIndex"):
        dates = period_starts(dates)
    if getattr(dates, "tz", None):
        dates = dates.tz_localize(None) if wall_clock else dates.tz_convert(None)
    stamps = np.asarray(dates)
    seconds = stamps.astype(f"{stamps.dtype.kind}8[s]")
    return seconds.view(np.int64), (stamps - seconds) / np.timedelta64(1, "ns")


def _zone_name(zone: Any) -> str:
    """The text by which pandas finds this time zone again, or "" if it has none."""
    if (offset := zone.utcoffset(None)) is not None:
        return str(datetime.timezone(offset))
    if hasattr(zone, "_filename"):  # without its folder, which may differ where a checkpoint loads
        return f"dateutil/{zone._filename.rpartition('zoneinfo/')[2]}"
    return getattr(zone, "key", None) or getattr(zone, "zone", "")  # of zoneinfo, and of pytz


def _repeated_hour_correction(dates: Dates) -> Floats:
    """The nanoseconds to add to the wall clock of zoned dates so that it never goes back.

    Where the clocks repeat an hour, its two passes share that hour, each at half speed.
    """
    import pandas as pd

    def utc_offset(seconds: Integers) -> Integers:
        moments = pd.DatetimeIndex(seconds.astype("M8[s]"), tz="UTC").tz_convert(dates.tz)
        return _split(moments, wall_clock=True)[0] - seconds

    seconds, nanoseconds = _split(dates, wall_clock=False)
    correction = np.zeros(len(seconds))
    set_back = utc_offset(seconds - _CLOCK_CHANGE) - utc_offset(seconds + _CLOCK_CHANGE)
    near = np.flatnonzero(set_back > 0)
    if not near.size:
        return correction
    # Bisect for the second at which the clocks go back.
    before = seconds[near] - _CLOCK_CHANGE
    change = seconds[near] + _CLOCK_CHANGE
    later_offset = utc_offset(change)
    while (change - before > 1).any():
        middle = (before + change) // 2
        has_changed = utc_offset(middle) == later_offset
        before = np.where(has_changed, before, middle)
        change = np.where(has_changed, middle, change)
    since_change = (seconds[near] - change) * _SECOND + nanoseconds[near]
    size = np.maximum(set_back[near] * _SECOND - np.abs(since_change), 0.0) / 2
    correction[near] = np.where(since_change < 0, -size, size)
    return correction


def _month_and_day(seconds: Integers) -> tuple[Integers, Integers, Integers]:
    """The month since 1970, the day in it, and its last day, all counted from 0."""
    days = seconds // _DAY
    months = days.astype("M8[D]").astype("M8[M]")
    first = months.astype("M8[D]").astype(np.int64)
    following = (months + np.timedelta64(1, "M")).astype("M8[D]").astype(np.int64)
    return months.astype(np.int64), days - first, following - first - 1


def _business_days(time_unit: Any, dates: Dates) -> tuple[float, np.busdaycalendar] | None:
    """How many business days the unit is, and which days those are. None for any other unit."""
    match = _UNIT.fullmatch(str(getattr(time_unit, "freqstr", time_unit)))
    if not match or match[2].upper() not in ("B", "C") or not (multiple := float(match[1] or 1)):
        return None
    if match[2].upper() == "B":
        return multiple, np.busdaycalendar()
    # "C" is pandas' name for every CustomBusinessDay, so the text does not say which.
    custom = getattr(dates, "freq", None) if isinstance(time_unit, str) else time_unit
    if getattr(custom, "calendar", None) is None:
        raise ValueError(
            f"time_unit={time_unit!r} does not say which days are holidays; give the pandas "
            "CustomBusinessDay itself"
        )
    return multiple, custom.calendar  # type: ignore[union-attr]


def parse_unit(time_unit: Any) -> tuple[float, bool]:
    """The length of a unit, and whether that is in months and not in nanoseconds."""
    if time_unit is None:
        raise ValueError(
            'dates need a time_unit, such as time_unit="1D", to say how long one unit of the '
            "model's time is; "
            'time_unit="row" takes one step a row, and keeps the dates as labels'
        )
    if isinstance(time_unit, datetime.timedelta):
        microseconds = time_unit // datetime.timedelta(microseconds=1)
        text = f"{1000 * microseconds + getattr(time_unit, 'nanoseconds', 0)}ns"
    else:
        text = str(getattr(time_unit, "freqstr", time_unit))
    if match := _UNIT.fullmatch(text):
        multiple = Fraction(match[1] or 1)
        word = match[2]
        if len(word) > 2:  # letter case tells the short ones apart, as "ms" from "MS"
            word = word.lower().removesuffix("s")
        for table in (_NANOSECONDS, _MONTHS):
            for spellings, length in table.items():
                if multiple and word in spellings.split():
                    return float(multiple * length), table is _MONTHS
    raise ValueError(
        f'time_unit must be a positive length of time, such as "1D", "6h", "15min", "1M", "1B" '
        f'or a timedelta, or "row" for one step a row of observations, not {time_unit!r}'
    )
