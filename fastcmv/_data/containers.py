"""The tables and labelled arrays of pandas, polars, Arrow and xarray.

Each library converts its own objects to pandas, so the rest of the package reads pandas alone.
None is imported here: an object of a library exists only once the user has imported that library.
"""

import sys
from typing import Any, NamedTuple

import numpy as np

_NAMES_OF_TIME = ("time", "t")
_NAMES_FOR_UNNAMED = ("index", "dim_0")  # what xarray calls a pandas index that has no name


class Labelled(NamedTuple):
    """Data with a row for each time, and the labels that came with it."""

    values: Any
    row_labels: Any = None  # a pandas Index
    columns: tuple[Any, ...] | None = None


def is_pandas(value: object, *classes: str) -> bool:
    """Whether ``value`` is of one of these pandas classes."""
    return _is_from("pandas", value, *classes)


def is_columnar(value: object) -> bool:
    """Whether ``value`` is a table or a column of polars or Arrow, which have no index."""
    return _is_from("polars", value, "DataFrame", "LazyFrame", "Series") or _is_from(
        "pyarrow", value, "Table", "RecordBatch", "Array", "ChunkedArray"
    )


def is_data_array(value: object) -> bool:
    """Whether ``value`` is a DataArray of xarray."""
    return _is_from("xarray", value, "DataArray")


def as_pandas(value: Any) -> Any:
    """A polars, Arrow or xarray object as pandas holds the same data; anything else as it is.

    What pandas has no container for becomes a scalar or a NumPy array.
    """
    if isinstance(value, np.ndarray | list | float):
        return value
    if _is_from("polars", value, "LazyFrame"):
        return value.collect().to_pandas()
    if _is_from("polars", value, "Series"):
        return value.to_pandas().rename(value.name or None)  # polars writes no name as ""
    if is_columnar(value):
        return value.to_pandas()
    if _is_from("pyarrow", value, "Scalar"):
        return value.as_py()
    if _is_from("xarray", value, "Dataset"):
        return as_table(value.reset_coords(drop=True))  # coordinates are labels, not data
    if is_data_array(value):
        if value.ndim == 1:  # to_pandas would drop the time zone of dates
            return value.to_dataframe("_values")["_values"].rename(value.name)
        return value.to_pandas() if value.ndim == 2 else value.to_numpy()[()]
    return value


def as_table(value: Any) -> Any:
    """As `as_pandas`, but the coordinates of an xarray object become columns too."""
    if is_data_array(value) and value.ndim == 1:
        value = value.to_dataset(name="value")
    if not _is_from("xarray", value, "Dataset"):
        return as_pandas(value)
    if len(value.sizes) != 1:
        raise ValueError(
            f"a Dataset must have one dimension, along its rows, but has {tuple(value.sizes)}; "
            "select one variable, or one position along the other dimensions"
        )
    return value.to_dataframe()


def split_labels(data: Any) -> Labelled:
    """The values of data over time, with the labels of its rows and columns."""
    if isinstance(data, np.ndarray | list):
        return Labelled(data)
    index = None
    if _is_from("xarray", data, "DataArray", "Dataset") and data.sizes:
        data = _time_first(data)
        index = data.get_index(next(iter(data.sizes)))
        if index.name not in data.coords or index.name in _NAMES_FOR_UNNAMED:
            index = index.rename(None)
    values = as_pandas(data)
    if not is_pandas(values, "Series", "DataFrame"):
        return Labelled(values, index)
    names = tuple(values.columns) if values.ndim == 2 else (values.name,)
    return Labelled(
        values, values.index if index is None else index, None if names == (None,) else names
    )


def _is_from(library: str, value: object, *classes: str) -> bool:
    if isinstance(value, list | np.ndarray) or (module := sys.modules.get(library)) is None:
        return False
    return isinstance(value, tuple(getattr(module, name) for name in classes))


def _time_first(data: Any) -> Any:
    """An xarray object with time as its first dimension, if a name or a dtype shows which it is."""
    names = [*data.sizes, *(name for name, each in data.coords.items() if each.ndim == 1)]
    named = [name for name in names if str(name).casefold() in _NAMES_OF_TIME]
    dated = [name for name in names if data[name].dtype.kind in "mM"]
    # Dates count for more than the bare name of a dimension, which only numbers the rows.
    candidates = [name for name in named if name in data.coords] + dated + named
    if not candidates:
        return data
    time = candidates[0]
    return data.swap_dims({data[time].dims[0]: time}).transpose(time, ...)
