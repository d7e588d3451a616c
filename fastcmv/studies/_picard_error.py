"""The leading term of the error that Picard's discretisation makes, and Richardson's cure."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from fastcmv._data.observations import Observations
from fastcmv._data.schedule import Schedule
from fastcmv._engine.engine import schedule_data
from fastcmv._engine.options import Options, whole_number
from fastcmv._engine.progress import Progress, check_progress
from fastcmv._errors import FilterError, ModelError
from fastcmv._kernels.seeds import settle_seed
from fastcmv._measure.moments import Mean
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats
from fastcmv._result import Result
from fastcmv._runs.filter import run_filter
from fastcmv.plot import band, time_axis
from fastcmv.studies._tangents import TangentCloud

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DRAWS = 8  # of the unknown integrals, for each pair of clouds
_OUTSIDE = {
    "common_diffusion": "the state's noise must be independent of the observations'",
    "transition": "it needs the generator of a diffusion, so give drift and diffusion",
    "after_step": "it needs the generator of a diffusion, which jumps and walls change",
}


@dataclasses.dataclass(eq=False, repr=False)
class LeadingError:
    """At each time, the leading term of (exact - Picard) / ``step``."""

    times: Floats
    step: float  # the longest gap
    mean: Floats  # for the filter's mean of f
    log_mass: Floats
    standard_error: Floats  # of `mean`, from the particles' noise
    log_mass_standard_error: Floats
    sd: Floats  # of the term about `mean`, from the unseen Y within gaps; 0 after coarsen
    log_mass_sd: Floats
    seed: int
    index: Any = None  # the user's own labels for the times

    def plot(self, ax: "Axes | None" = None, *, component: int = 0, **style: Any) -> "Axes":
        """``mean``, within twice its standard error and ``sd`` taken together.

        It draws one ``component`` on ``ax``, or on a new figure.
        """
        both = self.mean, np.hypot(self.sd, self.standard_error)
        mean, sd = (values.reshape(len(values), -1)[:, component] for values in both)
        ax = band(ax, time_axis(self), mean, sd, **style)
        ax.set(xlabel="t", ylabel="(exact - Picard) / step")
        return ax

    def __repr__(self) -> str:
        last = (self.mean[-1], self.standard_error[-1], self.sd[-1])
        mean, error, sd = (np.array2string(each, precision=3, threshold=6) for each in last)
        return f"LeadingError(step {self.step:.4g}, last mean {mean} ± {error}, sd {sd})"


@dataclasses.dataclass(eq=False, repr=False)
class Extrapolated:
    """2 ``fine`` - ``coarse``, at the coarse times."""

    times: Floats
    mean: Floats  # of f
    log_mass: Floats
    fine: Result
    coarse: Result

    def __repr__(self) -> str:
        mean = np.array2string(self.mean[-1], precision=6, threshold=6)
        return f"Extrapolated({len(self.times)} rows, last mean {mean})"


def leading_error(
    model: Model,
    coarse: Observations,
    n_particles: int,
    f: Any = None,
    *,
    replicates: int = 16,
    dt: float | None = None,
    seed: int | None = None,
    resample: str | None = "systematic",
    ess_threshold: float = 0.5,
    inputs: Any = None,
    progress: Progress = "auto",
) -> LeadingError:
    """How far Picard's filter on ``coarse`` is from the filter given the whole continuous path.

    The exact mean of ``f`` is about Picard's plus ``step * mean``. A path from ``coarsen`` gives
    the error on that very path. Any other gives the error's mean and ``sd`` given the increments.

    Args:
        n_particles: in all. They are split into ``replicates`` independent clouds, whose
            differences give the standard errors.
        f: a smooth function of ``x``, ``t`` and ``p``; by default x itself.
        dt: the longest move.

    ``model``, ``seed``, ``resample``, ``ess_threshold``, ``inputs`` and ``progress`` are as in
    `run_filter`.
    """
    check_progress(progress)
    clouds, seed = whole_number(replicates, "replicates", 2), settle_seed(seed)
    n = whole_number(n_particles, "n_particles", 2 * clouds) // clouds
    scheme = "euler" if dt is None else "picard"
    options = Options.checked(
        model, n, dt, resample, ess_threshold, {"f": Mean(f)}, scheme, method="bootstrap"
    )
    _require_assumptions(model, options.record["f"])
    plan = schedule_data(model, coarse, options, inputs)
    model = plan.start(model)
    schedule = plan.schedule
    _require_gaps(model, schedule)
    cloud = TangentCloud(model, plan, options, 1 if schedule.integrals else 1 + _DRAWS)
    step, keys = (
        np.diff(schedule.times).max(),
        np.random.default_rng(seed).integers(2**63, size=(2, clouds)),
    )
    runs = [cloud.errors(int(keys[0, i]), int(keys[1, i // 2]), progress) for i in range(clouds)]
    cloud.engine.checked_result(None)
    columns = [
        column
        for table in _summarised(np.array(runs) / step, schedule.times)
        for column in (table[:, 1:].reshape(-1, *cloud.shape), table[:, 0])
    ]
    return LeadingError(schedule.times, float(step), *columns, seed, schedule.index)  # type: ignore[call-arg, arg-type]


def _summarised(runs: Floats, times: Floats) -> tuple[Floats, Floats, Floats]:
    """The mean, its standard error and the sd, from an array of (clouds, rows, twins, values)."""
    if not (finite := np.isfinite(runs).all(axis=(0, 2, 3))).all():
        error = FilterError(
            f"at t = {times[finite.argmin()]:.9g}, a derivative turned NaN or infinite. The "
            "coefficients and f must be smooth at and around every particle"
        )
        error.time = times.item(finite.argmin())
        raise error
    central = runs[:, :, 0]
    # Two clouds share each draw, so the product of their answers is free of the particles' noise.
    drawn = runs[:, :, 1:] - runs[:, :, :1]
    variance = (drawn[:-1:2] * drawn[1::2]).sum(axis=(0, 2)) / (len(runs) // 2 * _DRAWS)
    standard_error = central.std(axis=0, ddof=1) / np.sqrt(len(runs))
    return central.mean(axis=0), standard_error, np.sqrt(np.maximum(variance, 0.0))


def _require_assumptions(model: Model, term: Any) -> None:
    reasons = [f"it has {part}, and {why}" for part, why in _OUTSIDE.items() if model.has(part)]
    for part in ("drift", "diffusion", "sensor"):
        reasons += [
            f"its {part} names {name}, and the coefficients must not depend on {what}"
            for name, what in (("m", "the filter"), ("y", "the observations"))
            if model.names(part, name)
        ]
    if model.names("sensor_noise", "t", "c"):
        reasons.append("its sensor_noise must be constant in time")
    if model.cells is not None:
        reasons.append("it has cells, and the expansion needs a finite number of channels")
    if not model.names("sensor", "x", "t"):
        reasons.append("it needs a sensor that varies with x or t, whose holding makes the error")
    if term.f and term.f.names("m"):
        reasons.append("f names m, and must not depend on the filter")
    if reasons:
        raise ModelError(f"the leading error is not known for this model: {reasons[0]}")


def _require_gaps(model: Model, schedule: Schedule) -> None:
    if len(schedule.times) < 2:
        raise ValueError("coarse must have two or more times")
    broken = np.diff(schedule.segments) > 1
    if broken.any() and any(model.names(part, "c") for part in model.parts):
        raise ValueError(
            f"an input changes inside the gap that ends at t = {schedule.times[broken.argmax()]}, "
            "which the expansion leaves out; let inputs change only at the times of coarse"
        )


def richardson(
    model: Model, observations: Observations, n_particles: int, f: Any = None, **options: Any
) -> Extrapolated:
    """Twice Picard's filter on ``observations``, less that on every second time of them.

    This cancels the error's mean over paths to first order. It does not make the error on any one
    path smaller. Both filters take the same moves, which cancels much of their noise.
    ``f`` is as in `leading_error`, and the options are `run_filter`'s.

    ``model`` and ``n_particles`` are as in `run_filter`.
    """
    if not isinstance(observations, Observations):
        raise ValueError(f"observations must be fc.Observations: {type(observations).__name__}")
    halved, gaps = observations.coarsen(2), np.diff(observations.times)
    if len(gaps) % 2 or not np.allclose(gaps[::2], gaps[1::2], rtol=1e-4, atol=0.0):
        raise ValueError(
            "observations must have an even number of gaps, equal in pairs, so that the coarse "
            f"step is twice the fine one; they have {len(gaps)}, of {gaps.min()} to {gaps.max()}"
        )
    if "scheme" in options:
        raise ValueError("richardson extrapolates Picard's scheme only: leave out scheme")
    options |= {
        "dt": options.get("dt") or gaps.max(),
        "seed": settle_seed(options.get("seed")),
        "record": {**(options.get("record") or {}), "f": Mean(f)},
        "scheme": "picard",
        "method": options.get("method", "bootstrap"),
    }
    fine, coarse = (run_filter(model, y, n_particles, **options) for y in (observations, halved))
    mean = 2 * fine.records["f"][::2] - coarse.records["f"]
    return Extrapolated(coarse.times, mean, 2 * fine.log_mass[::2] - coarse.log_mass, fine, coarse)
