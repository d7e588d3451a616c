"""Events in the order given, and the same in time order inside their window."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from fastcmv._data.containers import as_pandas, is_pandas
from fastcmv._data.dates import Calendar
from fastcmv._data.numbers import as_floats, read_only
from fastcmv._data.times import Times, read_t0
from fastcmv._numba.arrays import Floats, Integers
from fastcmv.clusters._catalogues import read_catalogue, unix_dates, unix_unit

_ROWS_SHOWN = 10  # in an error
# Zero is doubted as the start of the window if so long a wait for the first event has a smaller
# chance than this. A larger chance would question more catalogues that do start at 0; at this one,
# a wrong start adds at most about ten mean gaps of false silence to a long catalogue.
_UNLIKELY_WAIT = 1e-4
_LONGEST_WAIT = 100.0  # in longest gaps: the limit where there are too few events for that test


class Events:
    """Times and marks, in any order.

    Args:
        times: numbers or dates. Dates are counted in ``time_unit`` from the first event.
        marks: a number, a point or a label for each event. By default all are 0.
        time_unit: for dates. With it, numbers must be Unix times, in seconds or a finer unit.
        labels: the finite set that the marks come from; a model sees a label's position in it.
            For text the default is the sorted labels, and for a categorical its categories.
    """

    def __init__(
        self,
        times: Any,
        marks: Any = None,
        *,
        labels: Sequence[Any] | None = None,
        time_unit: Any = None,
    ) -> None:
        times = as_pandas(times)
        marks = as_pandas(marks)
        empty = hasattr(times, "__len__") and getattr(times, "shape", None) != () and not len(times)
        column = Times(np.zeros(0)) if empty else Times.of(times, "times")
        self.dates = None
        self._calendar = None
        self._unix_unit = None  # of times that came as numbers since 1970
        self._known_start: float | None = None  # of the window, if `simulate` made the events
        if column.numbers is not None and time_unit is not None and not empty:
            self._unix_unit = unix_unit(column.numbers)
            column = Times(None, unix_dates(column.numbers, self._unix_unit))
        if column.numbers is None:
            self.dates = column.labels
            self._calendar = Calendar.of(self.dates[[self.dates.argmin()]], time_unit)
            self._calendar.require_business_days(self.dates, "times")
        self.times = read_only(column.on(self._calendar, "times"))
        self.labels = _labels_of(marks) if labels is None else tuple(labels)
        if marks is None:
            marks = np.zeros(len(self))
        elif self.labels is not None:
            marks = _positions(marks, self.labels)
        self.marks = read_only(as_floats(marks, "marks").copy())
        self._check_marks()
        self.index = times.index if is_pandas(times, "Series") else None
        self.geographic = False

    @classmethod
    def from_dataframe(
        cls,
        frame: Any,
        *,
        time: Any = None,
        marks: Any = None,
        labels: Sequence[Any] | None = None,
        time_unit: Any = None,
    ) -> Self:
        """Events from a catalogue, whose marks are latitude and longitude by default.

        ``time`` names a column and ``marks`` one or a list, in any letter case. Times may be
        ISO 8601 text, which is UTC unless it says otherwise. A time of day in a column of its own
        is added to the date; ``time=[date, time_of_day]`` names both, and ``time=[date]`` takes
        the date alone. Dates are counted in days unless ``time_unit`` says otherwise.

        ``frame`` is the table, and ``labels`` is as in `Events`.
        """
        times, mark_columns = read_catalogue(frame, time, marks)
        if time_unit is None and len(times) and Times.of(times, "times").numbers is None:
            time_unit = "1D"
        events = cls(times, mark_columns, labels=labels, time_unit=time_unit)
        events.geographic = marks is None
        return events

    def __len__(self) -> int:
        return len(self.times)

    def __repr__(self) -> str:
        return f"Events({len(self)} events, marks of shape {self.marks.shape[1:]})"

    def time_of(self, moment: Any, name: str = "moment") -> float:
        """``moment`` (number, date or text) on the scale of ``times``. Errors call it ``name``."""
        try:
            given = read_t0(moment, self.dates)
            time = float(given.on(self._calendar, name)[0])
        except ValueError as error:
            raise ValueError(str(error).replace("t0", name)) from None
        if given.numbers is None or self._unix_unit is None:
            return time
        # The events came as Unix times, so this number may be one: take the nearer reading.
        unix_time = self.time_of(unix_dates(time, self._unix_unit), name)
        middle = self.times.mean()
        return unix_time if abs(unix_time - middle) < abs(time - middle) else time

    def _default_start(self) -> float:
        """0, unless the events show that they cannot have been watched for since then."""
        if self._known_start is not None:
            return self._known_start
        gaps = np.diff(np.unique(self.times))
        if not len(gaps) or (first := self.times.min()) <= 0:
            return 0.0
        # Of m exponential gaps, the longest is under 1/c of another with chance Π k / (k + c).
        # Clusters lengthen the longest gap, as they do the wait.
        wait = first / gaps.max()
        log_chance = -np.log1p(wait / np.arange(1, len(gaps) + 1)).sum()
        if wait > _LONGEST_WAIT or log_chance < np.log(_UNLIKELY_WAIT):
            raise ValueError(
                f"give t_start, the time from which events were recorded. The first is at "
                f"{first:.10g} and no gap is longer than {gaps.max():.3g}, so the default "
                "of 0 would add a long silence, beside which all events look clustered"
            )
        return 0.0

    def _check_marks(self) -> None:
        shape = self.marks.shape
        if len(shape) not in (1, 2) or shape[0] != len(self) or 0 in shape[1:]:
            raise ValueError(
                f"marks must have one number or one row for each of the {len(self)} times, but "
                f"has shape {shape}"
            )
        if (missing := ~np.isfinite(as_rows(self.marks)).all(axis=1)).any():
            raise ValueError(
                f"marks are missing or infinite in {name_rows(np.flatnonzero(missing))}; give "
                "them, or drop the rows (dropna)"
            )


class EventWindow(NamedTuple):
    """The time observed, and the rows of its events in time order."""

    events: Events
    order: Integers
    start: float
    end: float

    @classmethod
    def of(cls, events: Any, t_start: Any, t_end: Any) -> Self:
        """From the user's arguments, checked."""
        if not isinstance(events, Events):
            raise ValueError(
                f"events must be an fc.clusters.Events, not a {type(events).__name__}; see "
                "Events.from_dataframe"
            )
        times = events.times
        start = events._default_start() if t_start is None else events.time_of(t_start, "t_start")
        end = float(times.max(initial=start)) if t_end is None else events.time_of(t_end, "t_end")
        if end < start:
            raise ValueError(f"t_end, {end}, is before t_start, {start}")
        for outside, side in ((times < start, "before t_start"), (times > end, "after t_end")):
            if outside.any():
                raise ValueError(
                    f"events has times {side} in {name_rows(np.flatnonzero(outside))}; widen the "
                    f"window from {start} to {end}, or drop the rows"
                )
        # The marks break ties, so that the order of the rows cannot change the answer.
        return cls(events, np.lexsort([*as_rows(events.marks).T[::-1], times]), start, end)

    @property
    def times(self) -> Floats:
        return self.events.times[self.order]

    def as_given(self, values: Any) -> Any:
        """Values in time order, put back in the order of the rows."""
        result = np.empty_like(values)
        result[self.order] = values
        return result


def as_rows(marks: Floats) -> Floats:
    """Marks with a row for each event, even if each is one number."""
    return marks if marks.ndim == 2 else marks[:, None]


def name_rows(rows: Integers) -> str:
    """These rows, as an error names them."""
    shown = ", ".join(map(str, np.sort(rows)[:_ROWS_SHOWN]))
    more = f" and {len(rows) - _ROWS_SHOWN} more" if len(rows) > _ROWS_SHOWN else ""
    return f"row{'s' * (len(rows) > 1)} {shown}{more}"


def _labels_of(marks: Any) -> tuple[Any, ...] | None:
    """The finite set that marks come from, or None if they are numbers."""
    if hasattr(dtype := getattr(marks, "dtype", None), "categories"):
        return tuple(dtype.categories)  # type: ignore[union-attr]
    if getattr(dtype, "kind", "O") in "fiub" or not np.iterable(marks):
        return None
    if getattr(marks, "ndim", 1) != 1 or isinstance(marks, str):
        return None
    if any(isinstance(mark, numbers.Real) and mark == mark for mark in marks):
        return None  # text among numbers is a fault in the data, and no set of labels
    return tuple(sorted({str(mark) for mark in marks if isinstance(mark, str)})) or None


def _positions(marks: Any, labels: tuple[Any, ...]) -> Floats:
    """The position of each mark among the labels."""
    position = {label: float(i) for i, label in enumerate(labels)}
    if len(position) < len(labels):
        raise ValueError(f"labels must differ from each other, but are {labels}")
    found = np.array([position.get(mark, np.nan) if mark.__hash__ else np.nan for mark in marks])
    if (unknown := np.flatnonzero(np.isnan(found))).size:
        raise ValueError(
            f"marks are missing, or not among the labels {labels!r:.200}, in "
            f"{name_rows(unknown)}; correct them, or drop the rows"
        )
    return found
