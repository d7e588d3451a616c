"""Convergence in the number of particles, in the step, and in both, and the table of results."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastcmv._data.numbers import as_float, as_floats
from fastcmv._data.observations import Observations
from fastcmv._engine.engine import ScheduledData
from fastcmv._engine.options import whole_number
from fastcmv._engine.progress import Progress, check_progress
from fastcmv._kernels.seeds import settle_seed
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats
from fastcmv.studies._coupling import Coupling, Design, Settings, require_room_for_study
from fastcmv.studies._grids import (
    StepGrid,
    coarse_grid,
    longest_step_of,
    plan_steps,
    require_refinable,
)

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


Data = Observations | Iterable[Observations]
Exact = Callable[[Observations], Mapping[str, Any]]

_REPEATS = 20  # more narrow the slope's interval, at a cost in proportion
_REFERENCE = 50  # times the largest size: the reference's own error is then 2% of the least e_N
_FINER = 8  # than the shortest step; a coarser twin makes the slope come out too steep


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

    ``confidence`` is the level of the interval.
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
        """The slope of the errors in ``column``, with an interval of this ``confidence``."""
        if column not in self.samples:
            raise ValueError(f"column must be one of {', '.join(self.samples)}, not {column!r}")
        return fit_slope(getattr(self, self.varied), self.samples[column], confidence)

    def _standard_error(self, column: str) -> Floats:
        return self.samples[column].std(axis=0, ddof=1) / math.sqrt(len(self.samples[column]))

    def to_pandas(self) -> "pd.DataFrame":
        """``table`` as a data frame, with a row for each size."""
        import pandas as pd

        return pd.DataFrame(self.table).set_index(self.varied)

    def plot(
        self, ax: "Axes | None" = None, *, column: str = "error", reference: float | None = None
    ) -> "Axes":
        """Log-log, with two standard errors and a line whose slope is ``reference``.

        That is by default -1 against N, and 1 against dt.

        It draws the errors in ``column`` on ``ax``, or on a new figure.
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


def convergence_in_particles(
    model: Model,
    observations: Data,
    n_particles: Iterable[int],
    *,
    exact: Exact | None = None,
    reference: int | None = None,
    dt: float | None = None,
    inputs: Any = None,
    **options: Any,
) -> Convergence:
    """How far N particles stray from twins that have the same noise but see the true measure.

    The error is e_N = max over time of (1/N) Σ |X - X̄|², averaged over the repeats.

    Args:
        observations: one data set, or a list of them on the same times.
        n_particles: the sizes to try.
        exact: from observations to a dict of the model's measure terms, a row for each time.
        reference: otherwise the true measure is that of an independent cloud of this size, by
            default 50 times the largest.

    Other options, beside ``seed`` and ``progress``:
        repeats: runs on each data set: by default 20 on a single one, else 1.
        alpha, beta: of the multiplier Ψ = exp(-alpha A) and the stopping time, when A passes beta.
        n_times: at how many times to take the ``history``, at most; by default 11.
        component: of the state, for W1.

    ``dt`` and ``inputs`` are as in `run_filter`.
    """
    sizes = _sizes(n_particles)

    def design(data: Observations) -> Design:
        fine = plan_steps(model, data, dt, inputs)
        if not model.terms:
            raise ValueError(
                "the model has no measure terms, so each particle equals its twin; for the error "
                "of its estimates use fc.studies.advise"
            )
        groups = [(n, [StepGrid(fine)]) for n in sizes]
        return _with_true_measure(Design(fine, groups), data, exact, reference)

    return run_study("n_particles", model, observations, design, **options)


def convergence_in_step(
    model: Model,
    observations: Data,
    n_particles: int,
    dt: Iterable[float],
    *,
    finest: float | None = None,
    inputs: Any = None,
    **options: Any,
) -> Convergence:
    """How far particles with steps of ``dt`` stray from a finer run on the same Brownian path.

    On a path, the fine run takes one step a gap, and the others see the coarsened path. On
    samples it takes steps of ``finest``, by default an eighth of the shortest ``dt``.

    ``n_particles`` is one number. ``model``, ``observations``, ``inputs`` and the other options are
    as in `convergence_in_particles`.
    """
    n = whole_number(n_particles, "n_particles")
    steps = as_floats(_several(dt, "dt"), "dt")
    if steps.ndim != 1 or not ((steps > 0) & (steps < math.inf)).all():
        raise ValueError(f"dt must be a list of positive, finite steps, not {dt!r}")

    def design(data: Observations) -> Design:
        fine = _fine_plan(model, data, finest, steps.min(), inputs)
        grids = [coarse_grid(model, data, fine, step, inputs, "dt") for step in steps.tolist()]
        return Design(fine, [(n, grids)])

    return run_study("dt", model, observations, design, **options)


def convergence_in_both(
    model: Model,
    observations: Data,
    n_particles: Iterable[int],
    *,
    exact: Exact | None = None,
    reference: int | None = None,
    finest: float | None = None,
    inputs: Any = None,
    **options: Any,
) -> Convergence:
    """N particles with steps of T / N, against twins with the true measure and the finest step.

    T is the length of the data.

    ``model``, ``observations``, ``n_particles``, ``exact``, ``reference``, ``inputs`` and the other
    options are as in `convergence_in_particles`.
    """
    sizes = _sizes(n_particles)

    def design(data: Observations) -> Design:
        span = data.times[-1] - data.t0
        fine = _fine_plan(model, data, finest, span / max(sizes), inputs)
        groups = [
            (n, [coarse_grid(model, data, fine, span / n, inputs, f"n_particles = {n}")])
            for n in sizes
        ]
        if not model.terms:
            return Design(fine, groups)
        return _with_true_measure(Design(fine, groups), data, exact, reference)

    return run_study("n_particles", model, observations, design, **options)


def run_study(
    varied: str,
    model: Model,
    observations: Data,
    design: Callable[[Observations], Design],
    *,
    repeats: int | None = None,
    seed: int | None = None,
    alpha: float = 1.0,
    beta: float = math.inf,
    n_times: int = 11,
    component: int = 0,
    progress: Progress = "auto",
) -> Convergence:
    """What the three studies share. `convergence_in_particles` explains the options."""
    check_progress(progress)
    sets = _data_sets(observations)
    seed = settle_seed(seed)
    least = 2 if len(sets) == 1 else 1
    default = _REPEATS if len(sets) == 1 else 1
    count = default if repeats is None else whole_number(repeats, "repeats", least)
    alpha = as_float(alpha, "alpha")
    beta = as_float(beta, "beta")
    if not (0 <= alpha < math.inf and beta >= 0):
        raise ValueError(f"alpha (finite) and beta must be 0 or more, not {alpha} and {beta}")
    n_times = whole_number(n_times, "n_times")
    component = whole_number(component, "component", 0)
    settings = Settings(model, alpha, beta, n_times, component, progress)
    made = design(sets[0])
    require_room_for_study(model, made, count)
    seeds = spawn_seeds(seed, len(sets) * count)
    outcomes = []
    for at, data in enumerate(sets):
        if at:
            made = design(data)
        outcomes.append(Coupling(settings, made, seeds[at * count : (at + 1) * count]).run())
    totals = {k: np.array([each.totals[k] for each in outcomes]) for k in outcomes[0].totals}
    stopping_times = np.concatenate(totals.pop("stopping_time"))
    clouds = [(n, grid) for n, grids in made.groups for grid in grids]
    return Convergence(
        varied,
        n_particles=np.array([n for n, _ in clouds]),
        dt=np.array([longest_step_of(grid.plan.schedule) for _, grid in clouds]),
        # Runs on one of several data sets are not independent of each other.
        samples={k: v[0] if len(sets) == 1 else v.mean(axis=1) for k, v in totals.items()},
        stopping_times=stopping_times,
        times=outcomes[0].times,
        history={
            name: np.mean([each.history[name] for each in outcomes], axis=(0, 1))
            for name in outcomes[0].history
        },
        seed=seed,
        seeds=seeds,
    )


def spawn_seeds(seed: int, count: int) -> list[int]:
    """Seeds for repeats. Studies with neighbouring seeds share none of them."""
    return np.random.SeedSequence(seed).generate_state(count, np.uint64).tolist()


def _several(given: Any, name: str) -> list[Any]:
    values = list(given) if np.iterable(given) else []
    if np.unique(as_floats(values, name)).size < 2:
        raise ValueError(f"{name} must list two or more different values to try, not {given!r}")
    return values


def _sizes(given: Any) -> list[int]:
    return [whole_number(n, "n_particles") for n in _several(given, "n_particles")]


def _data_sets(given: Any) -> list[Observations]:
    sets = list(given) if np.iterable(given) else [given]
    if not sets or not all(isinstance(each, Observations) for each in sets):
        raise ValueError("observations must be fc.Observations, or a list of them")
    for at, each in enumerate(sets):
        if not np.array_equal(each.times, sets[0].times, equal_nan=True):
            raise ValueError(f"observations[{at}] must have the same times as observations[0]")
    if sets[0].times[-1] == sets[0].t0:
        raise ValueError("observations must go beyond their starting time")
    return sets


def _fine_plan(
    model: Model, data: Observations, finest: Any, shortest: float, inputs: Any
) -> ScheduledData:
    if data.kind == "path" and finest is not None:
        raise ValueError("finest is for samples: on a path the finest step is the data's own")
    if isinstance(model, Model):
        require_refinable(model, data)
    default = None if data.kind == "path" else shortest / _FINER
    return plan_steps(model, data, default if finest is None else finest, inputs)


def _with_true_measure(design: Design, data: Observations, exact: Any, reference: Any) -> Design:
    largest = max(n for n, _ in design.groups)
    if exact is None:
        size = _REFERENCE * largest if reference is None else reference
        return design._replace(reference=whole_number(size, "reference", largest + 1))
    if reference is not None or not callable(exact):
        raise ValueError("exact must be a function of the observations, given without reference")
    if data.kind != "path" or design.fine.schedule.steps.sum() != len(data) - 1:
        raise ValueError(
            "exact gives the measure only at the data's times, so it needs a path with one step a "
            "gap; leave it out, and a reference cloud will give the measure at every step"
        )
    return design._replace(known=exact(data) or {})
