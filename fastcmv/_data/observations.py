"""The data that a filter is given: a path, its increments, or samples."""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from fastcmv._data.containers import split_labels
from fastcmv._data.integrals import Integrals
from fastcmv._data.numbers import as_float, as_floats, first_row, read_only
from fastcmv._data.times import RegularTimes, Timing, prepend_label, read_timing
from fastcmv._numba.arrays import Floats


@dataclass(frozen=True, eq=False, repr=False)
class Observations:
    """Data and its times, made by ``from_path``, ``from_increments`` or ``from_samples``.

    The data has a row for each time and a column for each channel, and may be a list, an array
    or an object of pandas, polars, Arrow or xarray. An index or a time coordinate gives the times.
    NaN, null, masked and ``pd.NA`` mean missing.
    A path may also be a stack of images, each of which is flattened row by row.
    Dates need a ``time_unit`` such as ``"1D"``; the model's ``t`` counts it from ``t0``.
    ``"1B"`` counts business days, and ``"row"`` counts rows, which the dates then only label.

    >>> Observations.from_samples([1.2, None, 0.7], dt=0.5).times
    array([0. , 0.5, 1. ])
    """

    form: str  # "path", "increments" or "samples"
    rows: Floats  # the data as given
    timing: Timing
    columns: tuple[Any, ...] | None = None
    integrals: Integrals | None = None  # what `coarsen` keeps of the finer record
    image: tuple[int, ...] = ()  # the shape of each row before it was flattened

    def __post_init__(self) -> None:
        for array in (self.rows, self.timing.times, self.timing.labels):
            if isinstance(array, np.ndarray):
                read_only(array)

    @classmethod
    def from_path(
        cls, y: Any, times: Any = None, *, dt: Any = None, t0: Any = None, time_unit: Any = None
    ) -> "Observations":
        """The process Y of dY = sensor dt + dB at K + 1 ``times``, or every ``dt`` from ``t0``.

        Where Y is missing, a filter takes in its whole change when the channel returns.

        ``y`` has a row for each time. Dates need a ``time_unit``, such as "1D".
        """
        return cls._read("path", y, times, dt, t0, time_unit)

    @classmethod
    def from_increments(
        cls, dy: Any, times: Any = None, *, dt: Any = None, t0: Any = None, time_unit: Any = None
    ) -> "Observations":
        """K increments of Y: between K + 1 ``times``, from ``t0`` to K ends, or every ``dt``.

        ``dy`` has a row for each increment. Dates need a ``time_unit``, such as "1D".
        """
        return cls._read("increments", dy, times, dt, t0, time_unit)

    @classmethod
    def from_samples(
        cls, y: Any, times: Any = None, *, dt: Any = None, t0: Any = None, time_unit: Any = None
    ) -> "Observations":
        """Samples that the model's ``log_density`` weighs, at ``times``: by default 0, 1, 2, ...

        The initial law holds at ``t0``, by default the first sample's time. With ``dt`` in place
        of times, the samples fall at t0, t0 + dt, ..., and t0 is by default 0.

        ``y`` has a row for each sample. Dates need a ``time_unit``, such as "1D".
        """
        return cls._read("samples", y, times, dt, t0, time_unit)

    @classmethod
    def _read(
        cls, form: str, data: Any, times: Any, dt: Any, t0: Any, time_unit: Any
    ) -> "Observations":
        values, index, columns = split_labels(data)
        rows = _read_rows(values, form)
        timing = read_timing(form, len(rows), index, times, dt, t0, time_unit)
        if rows.ndim <= 2:
            return cls(form, rows, timing, columns)
        return cls(form, rows.reshape(len(rows), -1), timing, columns, image=rows.shape[1:])

    def coarsen(self, k: int) -> "Observations":
        """Every k-th time of a path, and its last, with the ``integrals`` of Y over the new gaps.

        An increment is missing if Y is missing at either end, or if one that it sums is missing.

        >>> Observations.from_increments([1.0, 2.0, 4.0], dt=0.5).coarsen(2).increments
        array([3., 4.])
        """
        if self.form == "samples":
            raise ValueError("only a path or its increments can be coarsened; slice the samples")
        stride = as_float(k, "k")
        last = len(self) - 1
        if isinstance(k, bool) or not stride >= 1 or stride % 1:
            raise ValueError(f"k must be a whole number of 1 or more, not {k!r}")
        if not last or np.isnan(self.times).any():
            raise ValueError("coarsen needs two or more known times: give dt=, or all the times")
        kept = np.append(np.arange(0, last, int(min(stride, last))), last)
        rows = self.rows[kept] if self.form == "path" else np.add.reduceat(self.rows, kept[:-1])
        missing = np.isnan(np.diff(rows, axis=0) if self.form == "path" else rows)
        missing = missing.reshape(len(missing), -1)
        if (finer := self.integrals) is None:
            integrals = Integrals(self.times, self.values.reshape(len(self), -1), kept, missing)
        else:
            integrals = Integrals(finer.times, finer.levels, finer.kept[kept], missing)
        labels = None if self.index is None else self.index[kept]
        if self.timing.by_row and len(self.timing.labels) < len(self):
            labels = self.index[kept[1:]]  # the start may have no date
        timing = self.timing._replace(
            times=self.times[kept], labels=labels, spacing=None, numbered=False
        )
        return replace(self, rows=rows, timing=timing, integrals=integrals)

    @property
    def kind(self) -> str:
        """``"samples"``, or ``"path"`` for a path and for its increments."""
        return "samples" if self.form == "samples" else "path"

    @property
    def n_channels(self) -> int:
        """The number of values seen at each time."""
        return self.rows.size // len(self.rows)

    @property
    def explicit_t0(self) -> bool:
        """Whether ``t0`` was given."""
        return self.timing.t0 is not None

    @property
    def t0(self) -> float:
        """When the initial law holds."""
        if self.form == "samples" and self.timing.t0 is not None:
            return self.timing.t0
        return float(self.times[0])

    @property
    def grid(self) -> RegularTimes | None:
        """The regular times that the rows fall on, if no times were given and these are known."""
        timing = self.timing
        if timing.spacing is not None:
            return RegularTimes(timing.t0 or 0.0, timing.spacing)
        if timing.times is None and self.form == "samples":
            return RegularTimes(0.0, 1.0)
        if timing.times is None and self.form == "path" and timing.numbered:
            return RegularTimes(timing.t0 or 0.0, 1.0)
        return None

    @cached_property
    def times(self) -> Floats:
        """The model's ``t`` for each row of a result; NaN where only a filter's clock can tell."""
        times = self.timing.times
        t0 = self.timing.t0
        if times is None:
            times = self.grid.times(len(self)) if self.grid else np.full(len(self), np.nan)
        elif len(times) < len(self):
            times = np.concatenate([[math.nan if t0 is None else t0], times])
        return read_only(times)

    @cached_property
    def index(self) -> Any:
        """The user's own labels for ``times``: a pandas Index, an array of dates, or None."""
        timing = self.timing
        if timing.labels is None or len(timing.labels) == len(self):
            return timing.labels
        if timing.t0_label is not None:
            return prepend_label(timing.t0_label[0], timing.labels)
        return prepend_label(None if timing.by_row else timing.t0, timing.labels)

    @cached_property
    def values(self) -> Floats:
        """The samples, or Y. Increments are summed from 0, skipping the missing ones."""
        if self.form != "increments":
            return self.rows
        return read_only(running_sum(0.0, self.rows))

    @cached_property
    def increments(self) -> Floats | None:
        """The change of Y over each gap, or None for samples."""
        if self.form == "path":
            return read_only(np.diff(self.rows, axis=0))
        return self.rows if self.form == "increments" else None

    def __len__(self) -> int:
        return len(self.rows) + (self.form == "increments")

    def __reduce__(self) -> tuple[Any, ...]:
        # Through the constructor, because pickle makes arrays writable again.
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    def __repr__(self) -> str:
        parts = [self.kind, f"{len(self)} time{'s' * (len(self) > 1)}"]
        if self.index is not None:
            parts[1] += f" from {self.index[0]} to {self.index[-1]}"
        elif not math.isnan(self.times[-1]):
            parts[1] += f" from {self.times[0]:.10g} to {self.times[-1]:.10g}"
        if self.n_channels > 1:
            parts.append(f"{self.n_channels} channels")
        if missing := np.count_nonzero(np.isnan(self.rows)):
            parts.append(f"{missing} missing")
        return f"Observations({', '.join(parts)})"


def running_sum(start: Any, increments: Floats) -> Floats:
    """``start``, then its sum with each further increment that is not missing."""
    sums = np.empty((len(increments) + 1, *increments.shape[1:]))
    sums[0] = start
    sums[1:] = increments
    sums[np.isnan(sums)] = 0.0
    return np.cumsum(sums, axis=0, out=sums)


def _read_rows(data: Any, form: str) -> Floats:
    """A private copy of the data, with time as its first axis."""
    name = "dy" if form == "increments" else "y"
    most_axes = 2 if form == "samples" else 3  # a path may be a stack of images
    rows = np.array(as_floats(data, name), ndmin=1)
    if data is None or not rows.size:
        raise ValueError(f"{name} is empty; give at least one row and one channel")
    if rows.ndim > most_axes:
        raise ValueError(
            f"{name} must have a row for each time and a column for each channel, but has shape "
            f"{rows.shape}; flatten each row with reshape(len({name}), -1)"
        )
    if np.count_nonzero(infinite := np.isinf(rows)):
        raise ValueError(
            f"{name} is infinite in row {first_row(infinite)}; write NaN for a missing value"
        )
    return rows
