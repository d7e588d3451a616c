"""Known inputs, such as controls and covariates, as the user's ``inputs=`` gives them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastcmv._data.numbers import as_floats, first_row, is_pandas, read_only
from fastcmv._data.times import Times
from fastcmv._numba.arrays import Floats


class Input(NamedTuple):
    """One input: a constant, rows with their own times, or rows that follow the observations."""

    values: Floats
    times: Times | None = None


@dataclass(frozen=True, eq=False)
class Inputs:
    """Private copies of the inputs, by name."""

    by_name: dict[str, Input]

    @classmethod
    def of(cls, value: Any) -> "Inputs | None":
        """Read ``inputs=``. No inputs give None, and Inputs are returned as they are."""
        if value is None or isinstance(value, Inputs):
            return value
        if is_pandas(value, "Series") and value.name is not None:
            value = {value.name: value}
        if not (isinstance(value, Mapping) or is_pandas(value, "DataFrame")):
            raise ValueError(
                "inputs must be a DataFrame, a named Series or a dict such as {'u': values}, "
                f"not a {type(value).__name__} without names"
            )
        by_name: dict[str, Input] = {}
        for name, column in value.items():
            if not isinstance(name, str) or name in by_name:
                raise ValueError(f"each of the inputs needs a name of its own, as text: {name!r}")
            by_name[name] = _read(column, f"inputs[{name!r}]")
        return cls(by_name) if by_name else None

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each input at one time, in the order of their columns in a schedule."""
        return {name: given.values.shape[1:] for name, given in self.by_name.items()}


def _read(column: Any, name: str) -> Input:
    times = None
    if is_pandas(column, "Series", "DataFrame"):
        times = Times.of(column.index, f"the index of {name}")
    elif isinstance(column, tuple) and len(column) == 2 and np.iterable(column[0]):
        times, column = Times.of(column[0], f"the times of {name}"), column[1]
    values = read_only(as_floats(column, name).copy())
    if not values.size:
        raise ValueError(f"{name} is empty; give at least one value")
    if times is not None:
        n_times = len(times.labels if times.numbers is None else times.numbers)
        if values.shape[:1] != (n_times,):
            raise ValueError(
                f"{name} has {n_times} times but values of shape {values.shape}; "
                "give one row for each time"
            )
    if (unknown := ~np.isfinite(np.atleast_1d(values))).any():
        raise ValueError(
            f"{name} is missing or infinite in row {first_row(unknown)}; an input must be known, "
            "so fill it (ffill) or drop the row"
        )
    return Input(values, times)
