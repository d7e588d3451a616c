"""The numbers to draw, read and checked from what users pass. Nothing here draws."""

import datetime
import operator
from typing import Any

import numpy as np

from fastcmv._data.numbers import as_floats
from fastcmv._data.observations import Observations
from fastcmv._numba.arrays import Floats
from fastcmv._result import Result

_RECORD = 'record={"quantiles": fc.Quantile(np.linspace(0.005, 0.995, 100))}'
_FEWEST_LEVELS = 9


def time_axis(rows: Any) -> Any:
    """The user's own times of a result or of observations, in a form that matplotlib takes."""
    index = getattr(rows, "index", None)
    if index is None or not len(index):
        return rows.times
    if str(index.dtype).startswith("period"):
        return index.to_timestamp()
    return index if index.dtype.kind == "M" or isinstance(index[0], datetime.date) else rows.times


def column(table: Floats, number: Any, name: str) -> Floats:
    table = table[:, None] if table.ndim == 1 else table
    try:
        return table[:, operator.index(number)]
    except (IndexError, TypeError):
        raise ValueError(f"{name} must be from 0 to {table.shape[1] - 1}, not {number!r}") from None


def _rows(result: Any, given: Any, name: str) -> Floats:
    values = np.atleast_1d(as_floats(given, name))
    if len(values) != len(result.times) or values.ndim > 2:
        raise ValueError(
            f"{name} needs a row for each of the result's {len(result.times)} times, but has shape "
            f"{values.shape}"
        )
    return values


def true_series(result: Any, truth: Any, component: int) -> tuple[Any, Floats]:
    if hasattr(truth, "signal") and hasattr(truth, "times"):
        return truth.times, column(truth.signal, component, "component")
    values = _rows(result, truth, "truth")
    return time_axis(result), column(values, component if values.ndim > 1 else 0, "component")


def data_series(result: Any, data: Any, component: int, channel: Any) -> tuple[Any, Floats, str]:
    names: Any
    if isinstance(data, Observations):
        times, values, names = time_axis(data), data.rows, data.columns
        if data.increments is not None:
            times, values = times[1:], (data.increments.T / np.diff(data.times)).T
    else:
        times, values = time_axis(result), _rows(result, data, "data")
        names = getattr(data, "columns", getattr(result, "columns", None))
    names, count = [] if names is None else list(names), values[0].size
    if channel is None:
        channel = component if count > 1 else 0
    elif channel in names:
        channel = names.index(channel)
    values = column(values, channel, "channel")
    name = str(names[channel]) if len(names) == count else "data"
    return times, values, f"{name}: dY / dt" if getattr(data, "kind", None) == "path" else name


def recorded_quantiles(result: Result, name: str | None) -> Floats:
    found = [
        key
        for key, values in result.records.items()
        if name in (None, key) and values.ndim == 2 and values.shape[1] >= _FEWEST_LEVELS
        if len(values) and (np.diff(values) >= 0).all()
    ]
    if len(found) > 1:
        raise ValueError(f"choose the quantiles with record=, one of {', '.join(map(repr, found))}")
    if not found:
        raise ValueError(
            f"the density is drawn from quantiles at {_FEWEST_LEVELS} or more rising levels, but "
            f"the result has none{'' if name is None else f' named {name!r}'}. Run the filter with "
            f"{_RECORD}; for one component of a vector state, add of=lambda x: x[0]"
        )
    return result.records[found[0]]
