"""Dates, periods and durations, counted in a unit from an origin."""

import datetime
import re
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from fastcmv._data.numbers import first_row, is_pandas
from fastcmv._numba.arrays import Floats, Integers

Dates = Any  # an array of datetime64 or timedelta64, or a pandas Index of dates, periods or spans

_SECOND = 10**9  # in nanoseconds
_DAY = 86_400  # in seconds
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
_UNIT = re.compile(r"\s*(\d+\.?\d*|\.\d+)?\s*([A-Za-z]+)(-[A-Z]{3})?\s*")


class Calendar(NamedTuple):
    """How dates become the model's time ``t``."""

    family: str  # dates of different families cannot be compared
    unit: float  # in months if `monthly`, else in nanoseconds
    monthly: bool
    origin: int = 0  # in seconds since 1970
    local_origin: int = 0  # the same on the wall clock
    origin_nanoseconds: float = 0.0
    wall_clock: bool = False  # whether a change to daylight saving goes uncounted

    @classmethod
    def of(cls, origin: Dates, time_unit: Any) -> "Calendar":
        """The calendar that counts from the first of these dates. Durations count from zero."""
        if time_unit is None and is_pandas(origin, "PeriodIndex"):
            time_unit = origin.freqstr
        calendar = cls(_family(origin), *_parse_unit(time_unit))
        if calendar.family == "durations" and calendar.monthly:
            raise ValueError('durations need a time_unit of fixed length, such as "30D"')
        return calendar.starting_at(origin)

    def starting_at(self, origin: Dates) -> "Calendar":
        """The same unit, counted from the first of these dates."""
        if self.family == "durations":
            return self
        seconds, nanoseconds = _split(origin[:1], wall_clock=False)
        return self._replace(
            origin=int(seconds[0]),
            local_origin=int(_split(origin[:1], wall_clock=True)[0][0]),
            origin_nanoseconds=float(nanoseconds[0]),
        )

    def for_map(self, dt: float) -> "Calendar":
        """For a map that runs once every ``dt``: a daily one runs once each local day."""
        days = dt * self.unit / (_DAY * _SECOND)
        return self._replace(wall_clock=not self.monthly and abs(days - round(days)) < 1e-9 * days)

    def elapsed(self, dates: Dates, name: str) -> Floats:
        """The units from the origin to each date: the same bits at any resolution of the dates."""
        if _family(dates) != self.family:
            raise ValueError(
                f"{name} holds {_family(dates)}, which cannot be compared with {self.family}; "
                "give all times in one form (tz_localize adds or removes a time zone)"
            )
        wall_clock = self.wall_clock or self.monthly
        seconds, nanoseconds = _split(dates, wall_clock)
        nanoseconds -= self.origin_nanoseconds
        if self.monthly:
            return self._count_months(seconds, nanoseconds, dates, name) / self.unit
        seconds -= self.local_origin if wall_clock else self.origin
        nanoseconds += seconds * float(_SECOND)
        nanoseconds /= self.unit
        return nanoseconds

    def _count_months(self, seconds: Integers, nanoseconds: Floats, dates: Dates, name: str) -> Any:
        month, day, last_day = _month_and_day(seconds)
        first_month, first_day, first_last_day = _month_and_day(np.array([self.local_origin]))
        same_day = day == np.minimum(first_day, last_day)
        month_ends = (day == last_day) & (first_day == first_last_day)
        same_hour = ((seconds - self.local_origin) % _DAY == 0) & (nanoseconds == 0)
        if (astray := ~((same_day | month_ends) & same_hour)).any():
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
    return "dates with a time zone" if getattr(dates, "tz", None) else "dates without a time zone"


def _split(dates: Dates, wall_clock: bool) -> tuple[Integers, Floats]:
    """Whole seconds and the nanoseconds beyond: one int64 of nanoseconds spans just 584 years."""
    if is_pandas(dates, "PeriodIndex"):
        dates = period_starts(dates)
    if getattr(dates, "tz", None):
        dates = dates.tz_localize(None) if wall_clock else dates.tz_convert(None)
    stamps = np.asarray(dates)
    seconds = stamps.astype(f"{stamps.dtype.kind}8[s]")
    return seconds.view(np.int64), (stamps - seconds) / np.timedelta64(1, "ns")


def _month_and_day(seconds: Integers) -> tuple[Integers, Integers, Integers]:
    """The month since 1970, the day in it, and its last day, all counted from 0."""
    days = seconds // _DAY
    months = days.astype("M8[D]").astype("M8[M]")
    first, following = (
        (months + np.timedelta64(k, "M")).astype("M8[D]").astype(np.int64) for k in (0, 1)
    )
    return months.astype(np.int64), days - first, following - first - 1


def _parse_unit(time_unit: Any) -> tuple[float, bool]:
    if time_unit is None:
        raise ValueError(
            'dates need a time_unit, such as time_unit="1D", to say how long one unit of the '
            "model's time is"
        )
    if isinstance(time_unit, datetime.timedelta):
        microseconds = time_unit // datetime.timedelta(microseconds=1)
        text = f"{1000 * microseconds + getattr(time_unit, 'nanoseconds', 0)}ns"
    else:
        text = str(getattr(time_unit, "freqstr", time_unit))
    if match := _UNIT.fullmatch(text):
        multiple, word = Fraction(match[1] or 1), match[2]
        word = word.lower().removesuffix("s") if len(word) > 2 else word
        for table in (_NANOSECONDS, _MONTHS):
            for spellings, length in table.items():
                if multiple and word in spellings.split():
                    return float(multiple * length), table is _MONTHS
    raise ValueError(
        f'time_unit must be a positive length of time, such as "1D", "6h", "15min", "1M" or a '
        f"timedelta, not {time_unit!r}"
    )
