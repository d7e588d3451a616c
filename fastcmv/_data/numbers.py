"""Arrays of float64 from lists, arrays of any layout, masked arrays and tables."""

import datetime
import math
import sys
from typing import Any

import numpy as np

from fastcmv._data.containers import as_pandas, is_pandas
from fastcmv._numba.arrays import Floats

# Types that float() or NumPy would turn into a wrong number, and what to tell the user.
_NOT_NUMBERS = (
    ((str, bytes), "text; convert it with pandas.to_numeric, or leave it out"),
    ((complex, np.complexfloating), "complex numbers; give the real and imaginary parts apart"),
    (
        (datetime.date, datetime.timedelta, np.datetime64, np.timedelta64),
        "dates or durations; these belong in the index or in times=, not among the values",
    ),
)


def as_floats(value: Any, name: str) -> Floats:
    """``value`` as a C-contiguous float64 array of the same shape, which may share its memory.

    Masked entries, ``None`` and ``pd.NA`` become NaN. Errors call the argument ``name``.
    """
    if isinstance(value, np.ma.MaskedArray):
        floats = np.full(value.shape, np.nan)
        floats[~np.ma.getmaskarray(value)] = as_floats(value.compressed(), name)
        return floats
    value = as_pandas(value)
    if is_pandas(value, "DataFrame"):
        return _from_frame(value, name)
    if isinstance(value, list | tuple) and _has_masked_rows(value):
        value = [as_floats(row, name) for row in value]  # np.asarray would drop their masks
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(
            f"{name} has rows of different lengths; fill the missing entries with NaN"
        ) from None
    if array.dtype.kind in "fiub":
        return np.asarray(array, np.float64, order="C")
    if array.dtype.kind in "US":
        array = np.asarray(value, object)  # to find the text among the numbers of a list
    return _from_objects(array, name)


def as_float(value: Any, name: str) -> float:
    """``value`` as one float."""
    if isinstance(value, float):
        return float(value)
    array = as_floats(value, name)
    if array.ndim:
        raise ValueError(f"{name} must be one number, but has shape {array.shape}")
    return float(array)


def first_row(flags: Any) -> int:
    """The first row that has a true entry."""
    return int(np.unravel_index(np.argmax(flags), flags.shape)[0])


def read_only(array: Floats) -> Floats:
    """The same array, no longer writable."""
    array.setflags(write=False)
    return array


def _has_masked_rows(rows: list[Any] | tuple[Any, ...]) -> bool:
    """Whether a masked array lies at any depth of these nested lists."""
    types = set(map(type, rows))
    if any(issubclass(each, np.ma.MaskedArray) for each in types):
        return True
    return bool(types & {list, tuple}) and _has_masked_rows(
        [item for row in rows if type(row) in (list, tuple) for item in row]
    )


def _from_frame(frame: Any, name: str) -> Floats:
    floats = np.empty(frame.shape)
    for position, (label, column) in enumerate(frame.items()):
        floats[:, position] = as_floats(column, f"column {label!r} of {name}")
    return floats


def _from_objects(array: Any, name: str) -> Floats:
    """Convert item by item, so that an error can name the row."""
    floats = np.empty(array.shape)
    for position, item in np.ndenumerate(array):
        try:
            floats[position] = _from_object(item)
        except (TypeError, OverflowError):
            cause = next(
                (cause for types, cause in _NOT_NUMBERS if isinstance(item, types)),
                f"a {type(item).__name__}; give a list, an array or a pandas object of floats",
            )
            row = f" in row {position[0]}" if position else ""
            raise ValueError(
                f"{name} must hold real numbers, but has {item!r:.60}{row}: {cause}"
            ) from None
    return floats


def _from_object(item: Any) -> float:
    if isinstance(item, float | int):
        return float(item)
    if item is None or item is np.ma.masked or item is getattr(sys.modules.get("pandas"), "NA", 0):
        return math.nan
    if any(isinstance(item, types) for types, _ in _NOT_NUMBERS):
        raise TypeError  # float() would parse text and drop an imaginary part
    return float(item)
