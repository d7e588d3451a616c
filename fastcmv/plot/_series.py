"""The numbers to draw, read and checked from what users pass. Nothing here draws."""

import datetime
import operator
from typing import Any

import numpy as np

from fastcmv._data.numbers import as_floats
from fastcmv._data.observations import Observations
from fastcmv._numba.arrays import Floats
from fastcmv._result import Result

_EXAMPLE_RECORD = 'record={"quantiles": fc.Quantile(np.linspace(0.005, 0.995, 100))}'
_MIN_LEVELS = 9  # fewer quantiles draw too coarse a density, and may be some other record


def time_axis(rows: Any) -> Any:
    """The user's own times of ``rows``, a result or observations, as matplotlib takes them."""
    index = getattr(rows, "index", None)
    if index is None or not len(index):
        return rows.times
    if str(index.dtype).startswith("period"):
        return index.to_timestamp()
    return index if index.dtype.kind == "M" or isinstance(index[0], datetime.date) else rows.times


def column(table: Floats, number: Any, name: str) -> Floats:
    """One column of a table; a vector has one. ``name`` is the argument to blame."""
    table = table[:, None] if table.ndim == 1 else table
    try:
        return table[:, operator.index(number)]
    except (IndexError, TypeError):
        raise ValueError(f"{name} must be from 0 to {table.shape[1] - 1}, not {number!r}") from None


def find_component(owner: Any, given: Any, scalar: bool) -> tuple[Any, str]:
    """The number and the label of a component that is ``given`` by number or by name."""
    names = getattr(owner, "names", None) or ()
    if isinstance(given, str):
        if given not in names:
            known = ", ".join(names) or "it has none"
            raise ValueError(f"component {given!r} is not among the model's names ({known})")
        given = names.index(given)
    if given in range(-len(names), len(names)):
        return given, names[int(given)]
    return given, "x" if scalar else f"x[{given}]"


def _rows(result: Any, given: Any, name: str) -> Floats:
    values = np.atleast_1d(as_floats(given, name))
    if len(values) != len(result.times) or values.ndim > 2:
        raise ValueError(
            f"{name} needs a row for each of the result's {len(result.times)} times, but has shape "
            f"{values.shape}"
        )
    return values


def true_series(result: Any, truth: Any, component: int) -> tuple[Any, Floats]:
    """The times and values of one component of a `Simulation`, or of a table of states."""
    if hasattr(truth, "signal") and hasattr(truth, "times"):
        return truth.times, column(truth.signal, component, "component")
    values = _rows(result, truth, "truth")
    return time_axis(result), column(values, component if values.ndim > 1 else 0, "component")


def data_series(result: Any, data: Any, component: int, channel: Any) -> tuple[Any, Floats, str]:
    """The times, values and label of one channel of the data. A path gives its slope."""
    names: Any
    if isinstance(data, Observations):
        times = time_axis(data)
        values = data.rows
        names = data.columns
        if data.increments is not None:
            times = times[1:]
            values = (data.increments.T / np.diff(data.times)).T
    else:
        times = time_axis(result)
        values = _rows(result, data, "data")
        names = getattr(data, "columns", getattr(result, "columns", None))
    names = [] if names is None else list(names)
    count = values[0].size
    if channel is None:
        channel = component if count > 1 else 0
    elif channel in names:
        channel = names.index(channel)
    values = column(values, channel, "channel")
    name = str(names[channel]) if len(names) == count else "data"
    return times, values, f"{name}: dY / dt" if getattr(data, "kind", None) == "path" else name


def recorded_quantiles(result: Result, name: str | None) -> Floats:
    """The record of that name, or the only one that looks like many rising quantiles."""
    found = [
        key
        for key, values in result.records.items()
        if name in (None, key) and values.ndim == 2 and values.shape[1] >= _MIN_LEVELS
        if len(values) and (np.diff(values) >= 0).all()
    ]
    if len(found) > 1:
        raise ValueError(f"choose the quantiles with record=, one of {', '.join(map(repr, found))}")
    if not found:
        raise ValueError(
            f"the density is drawn from quantiles at {_MIN_LEVELS} or more rising levels, but "
            f"the result has none{'' if name is None else f' named {name!r}'}. Run the filter with "
            f"{_EXAMPLE_RECORD}; for one component of a vector state, add of=lambda x: x[0]"
        )
    return result.records[found[0]]
