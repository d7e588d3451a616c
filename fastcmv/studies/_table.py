"""What a study of convergence gives back."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastcmv._data.numbers import as_float, as_floats
from fastcmv._numba.arrays import Floats

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


class Slope(NamedTuple):
    """A slope on log-log axes, and its confidence interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.2f} ({self.low:.2f} to {self.high:.2f})"


def fit_slope(sizes: Any, errors: Any, confidence: float = 0.95) -> Slope:
    """Least squares of the log of the mean error on the log of ``sizes``.

    ``errors`` has a row for each independent repeat and a column for each size. The interval is
    the jackknife's (Tukey, 1958) over the rows, so the errors within a row may be correlated. The
    slope is NaN if the errors of some size are zero.
    """
    from scipy import special

    x = as_floats(sizes, "sizes")
    errors = as_floats(errors, "errors")
    if x.ndim != 1 or len(set(x)) < 2 or not (x > 0).all():
        raise ValueError(f"sizes must be two or more different positive numbers, not {sizes}")
    if errors.shape[1:] != x.shape or len(errors) < 2 or not (errors >= 0).all():
        raise ValueError(
            f"errors must have two or more rows of {x.size} numbers, none negative or NaN, but has "
            f"shape {errors.shape}"
        )
    if not 0 < as_float(confidence, "confidence") < 1:
        raise ValueError(f"confidence must lie between 0 and 1, not {confidence}")
    count = len(errors)
    centred = np.log(x) - np.log(x).mean()
    total = errors.sum(axis=0)
    weights = centred / (centred @ centred)
    if not (total > 0).all():
        return Slope(math.nan, math.nan, math.nan)
    value = float(np.log(total) @ weights)
    leave_one_out = total - errors
    if not (leave_one_out > 0).all():  # one repeat holds all the error
        return Slope(value, -math.inf, math.inf)
    standard_error = np.std(np.log(leave_one_out) @ weights) * math.sqrt(count - 1)
    half_width = float(special.stdtrit(count - 1, (1 + confidence) / 2) * standard_error)
    return Slope(value, value - half_width, value + half_width)


@dataclasses.dataclass(eq=False, repr=False)
class Convergence:
    """Squared errors for each size of a study. ``print`` shows the table and the slope."""

    varied: str  # "n_particles" or "dt"
    n_particles: Any  # for each size
    dt: Floats
    samples: dict[str, Floats]  # each error, with a row for each independent repeat
    stopping_times: Floats  # a row for each run of each size; infinite if it never stopped
    times: Floats
    history: dict[str, Floats]  # averages over the repeats: (sizes, times)
    seed: int
    seeds: list[int]  # with `run_filter` and ``resample=None``, these give the runs on the data

    @property
    def table(self) -> dict[str, Floats]:
        """Columns with a number for each size."""
        means = {name: each.mean(axis=0) for name, each in self.samples.items()}
        first = {"n_particles": self.n_particles, "dt": self.dt, "error": means["error"]}
        first["standard_error"] = self._standard_error("error")
        return first | means | {"survival": np.isinf(self.stopping_times).mean(axis=0)}

    @property
    def slope(self) -> Slope:
        """Of ``error``, with a 95% interval."""
        return self.fit()

    def fit(self, column: str = "error", confidence: float = 0.95) -> Slope:
        """The slope of any of the errors against what was varied."""
        if column not in self.samples:
            raise ValueError(f"column must be one of {', '.join(self.samples)}, not {column!r}")
        return fit_slope(getattr(self, self.varied), self.samples[column], confidence)

    def _standard_error(self, column: str) -> Floats:
        return self.samples[column].std(axis=0, ddof=1) / math.sqrt(len(self.samples[column]))

    def to_pandas(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.table).set_index(self.varied)

    def plot(
        self, ax: "Axes | None" = None, *, column: str = "error", reference: float | None = None
    ) -> "Axes":
        """Log-log, with two standard errors and a line whose slope is ``reference``.

        That is by default -1 against N, and 1 against dt.
        """
        from fastcmv.plot import axes

        label = f"slope {self.fit(column)}"
        ax = axes(ax)
        x = getattr(self, self.varied)
        y = self.table[column]
        slope = (1 if self.varied == "dt" else -1) if reference is None else reference
        ratio = np.exp(2 * self._standard_error(column) / np.where(y > 0, y, 1.0))
        bars = ax.errorbar(x, y, [y - y / ratio, y * ratio - y], fmt="o-", capsize=3, label=label)
        line = y[-1] * (x / x[-1]) ** float(slope)
        ax.plot(x, line, "--", color=bars[0].get_color(), lw=1, label=f"reference slope {slope:g}")
        ax.set(xscale="log", yscale="log", ylabel=f"squared {column.replace('_', ' ')}")
        ax.set_xlabel("step" if self.varied == "dt" else "particles")
        ax.tick_params(which="minor", labelbottom=False)
        if len(x) <= 8:
            ax.set_xticks(x, [f"{each:.3g}" if each < 1000 else f"{each:,.0f}" for each in x])
        ax.legend()
        return ax

    def __repr__(self) -> str:
        shown = ("n_particles", "dt", "error", "standard_error", "mean_error", "log_mass_error")
        rows = zip(*map(self.table.get, shown), strict=True)  # type: ignore[arg-type]
        lines = ["".join(f"{name:>16}" for name in shown)]
        lines += [f"{n:16d}" + "".join(f"{v:16.3g}" for v in values) for n, *values in rows]
        return "\n".join([*lines, f"slope of error against {self.varied}: {self.slope}"])
