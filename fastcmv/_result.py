"""What a run gives back."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

import fastcmv
from fastcmv._cloud import Cloud
from fastcmv._numba.arrays import Floats

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = ("mean", "var", "ess", "resampled", "log_mass")


@dataclasses.dataclass(eq=False, repr=False)
class Result:
    """A row for each time, conditioned on the data up to and including that time.

    A row is taken before any resampling at its time, and ``final`` after it.
    """

    times: Floats
    mean: Floats  # (rows,) for a scalar state, else (rows, d)
    var: Floats
    ess: Floats  # the effective sample size, 1 / Σ w²
    resampled: NDArray[np.bool_]
    guided: NDArray[np.bool_]  # the moves to this row were steered by its data
    jittered: NDArray[np.bool_]  # the particles were spread, on the way to this row or after it
    degenerate: NDArray[np.bool_]  # too few particles, or families of them, stand for the law
    log_mass: Floats  # of the unnormalised (Zakai) measure
    log_likelihood: float  # the log-density of all the data so far
    records: dict[str, Floats]
    final: Cloud | None  # None in the partial result of a failed run
    seed: int
    index: Any = None  # the user's own labels for the times
    columns: tuple[str, ...] | None = None  # and for the channels of the data
    names: tuple[str, ...] | None = None  # and for the components of the state
    # For each record, how many of its last axes run over those components.
    named_axes: dict[str, int] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.times)

    def take(self, rows: Any) -> "Result":
        """The same result with only these rows."""
        names = ("times", *_COLUMNS, "guided", "jittered", "degenerate", "index")
        columns = {name: getattr(self, name) for name in names}
        changes = {name: column[rows] for name, column in columns.items() if column is not None}
        records = {name: column[rows] for name, column in self.records.items()}
        return dataclasses.replace(self, records=records, **changes)

    def to_pandas(self) -> "pd.DataFrame":
        """A table indexed by the user's own times.

        Components are ``mean_0``, ``mean_1``, ..., or ``mean_S`` with the model's ``names``.
        """
        import pandas as pd

        own = [(name, getattr(self, name), int(name in ("mean", "var"))) for name in _COLUMNS]
        records = [(k, values, self.named_axes.get(k, 0)) for k, values in self.records.items()]
        columns: dict[str, Any] = {}
        for name, values, named_axes in [*own, *records]:
            for component in np.ndindex(values.shape[1:]):
                label = "_".join([name, *self._labels(component, named_axes)])
                while label in columns:  # a record may be called "mean" too
                    label = f"record_{label}"
                columns[label] = values[:, *component]
        index = pd.Index(self.times, name="t") if self.index is None else self.index.copy()
        return pd.DataFrame(columns, index=index)

    def _labels(self, component: tuple[int, ...], named_axes: int) -> list[str]:
        """An entry's indices as text, with names for those on its last ``named_axes``."""
        if not self.names or not named_axes:
            return [*map(str, component)]
        if self.mean.ndim == 1:  # a scalar state has no axis
            return [*map(str, component), self.names[0]]
        named = [self.names[i] for i in component[-named_axes:]]
        return [*map(str, component[:-named_axes]), *named]

    def plot(self, *args: Any, **kwargs: Any) -> Any:
        """The estimate with its band, and the truth or the data; see `plot.estimate`."""
        return fastcmv.plot.estimate(self, *args, **kwargs)

    def plot_ess(self, *args: Any, **kwargs: Any) -> Any:
        """The effective sample size; see `plot.ess`."""
        return fastcmv.plot.ess(self, *args, **kwargs)

    def plot_density(self, *args: Any, **kwargs: Any) -> Any:
        """The density over time, from recorded quantiles; see `plot.density`."""
        return fastcmv.plot.density(self, *args, **kwargs)

    def __repr__(self) -> str:
        if not len(self):
            return "Result(no rows)"
        mean = np.array2string(self.mean[-1], precision=6, threshold=6, edgeitems=2)
        return (
            f"Result({len(self)} rows to t = {self.times[-1]:.6g}, last mean {mean}, "
            f"log-likelihood {self.log_likelihood:.6g}, least ESS {self.ess.min():.0f})"
        )
