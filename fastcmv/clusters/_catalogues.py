"""The columns of a catalogue, as agencies name and write them."""

import re
from typing import Any

import numpy as np

from fastcmv._data.containers import is_pandas
from fastcmv._data.dates import are_dates
from fastcmv._data.numbers import first_row

_SPELLINGS = {
    "time": ("time", "origintime", "datetime", "timestamp", "date"),
    "latitude": ("latitude", "lat"),
    "longitude": ("longitude", "lon", "long", "lng"),
}
_ZONED = re.compile(r"\d[T ]\d[\d:.,]*\s*[Z+-]")


def read_catalogue(frame: Any, time: Any, marks: Any) -> tuple[Any, Any]:
    """The column of times, and the column or columns of marks."""
    if not is_pandas(frame, "DataFrame"):
        raise ValueError(f"frame must be a pandas DataFrame, not a {type(frame).__name__}")
    has_column = any(_plain(column) in _SPELLINGS["time"] for column in frame.columns)
    if time is None and not has_column and are_dates(frame.index):
        times = frame.index.to_series()
    else:
        times = _parsed(frame.iloc[:, _find(frame, "time" if time is None else time, "time")])
    if marks is None:
        marks = ["latitude", "longitude"]
    if isinstance(marks, list | tuple):
        return times, frame.iloc[:, [_find(frame, name, "marks") for name in marks]]
    return times, frame.iloc[:, _find(frame, marks, "marks")]


def _plain(name: Any) -> str:
    return "".join(filter(str.isalnum, str(name).casefold()))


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


def _parsed(column: Any) -> Any:
    import pandas as pd

    if column.dtype.kind in "fiumM" or not any(isinstance(item, str) for item in column):
        return column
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
