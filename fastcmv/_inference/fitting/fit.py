"""Maximum likelihood."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from fastcmv._data.numbers import as_float, as_floats
from fastcmv._data.observations import Observations
from fastcmv._engine.options import Options, whole_number
from fastcmv._engine.progress import Progress
from fastcmv._inference.fitting.likelihood import Likelihood, OutOfRuns, Problem, schedule_panel
from fastcmv._inference.fitting.noise import noise_of
from fastcmv._inference.fitting.optimum import Optimum
from fastcmv._inference.fitting.parameters import ON_BOUND, Box, Estimate, Free, digits, name_bounds
from fastcmv._inference.fitting.profile import Profile, Profiler
from fastcmv._inference.fitting.search import Search
from fastcmv._kernels.seeds import settle_seed
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats

_MAX_FREE = 300  # a Hessian takes d² runs
_RUNS_PER_NUMBER = 4000  # the default budget, in runs of at least 1000 particles
_FIRST_PARTICLES = 200  # the fewest with which to cross the ground far from the top
_LAST_RUNS = 4  # at the estimate, for its log-likelihood
_MAX_NOISE = 0.7  # of the log-likelihood; beyond it, the bias of minus half its square matters


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Fit(Estimate[Model]):
    """The maximum of the likelihood, and its curvature there."""

    standard_errors: dict[str, Any]  # NaN on a bound; infinite where the data say nothing
    covariance: Floats  # in the order of `labels`
    labels: list[str]  # "theta", "beta[0]", ...
    noise: float  # the standard deviation of one run's log-likelihood
    n_particles: int  # of the last runs
    options: dict[str, Any]  # of `run_filter`, with those that the fit chose
    failures: int  # the runs that failed, and were passed over
    seed: int
    _profiler: Profiler

    def intervals(
        self, level: float = 0.95, *, progress: Progress = "auto"
    ) -> dict[str, tuple[float, float]]:
        """Each label's (low, high): the values that a likelihood-ratio test does not reject.

        An end is the parameter's bound, which may be infinite, if the profile never falls enough.

        Args:
            level: the confidence, between 0 and 1.

        ``progress`` is as in `run_filter`.
        """
        return self._profiler.intervals(_deviance_root(level), progress)

    def profile(self, label: str, level: float = 0.99, *, progress: Progress = "auto") -> Profile:
        """The log-likelihood, maximised over the other parameters, at values of one of ``labels``.

        Args:
            level: the values cover the interval of this confidence.

        ``label`` names that parameter, and ``progress`` is as in `run_filter`.
        """
        if label not in self.labels:
            raise ValueError(f"label must be one of {', '.join(self.labels)}, not {label!r}")
        return self._profiler.curve(self.labels.index(label), _deviance_root(level), progress)

    def __repr__(self) -> str:
        values = np.concatenate(list(self.params.values()), axis=None)
        errors = np.sqrt(self.covariance.diagonal())
        parts = []
        for label, value, error in zip(self.labels, values, errors, strict=True):
            bound = self.at_bound.get(label)
            remark = f"on its {bound} bound" if bound else f"± {error:.3g}"
            parts.append(f"{label} = {value:.{digits(value, error)}g} {remark}")
        state = "" if self.converged else ", not converged"
        return (
            f"Fit({', '.join(parts)}, log-likelihood {self.log_likelihood:.2f}, noise "
            f"{self.noise:.2g} with {self.n_particles} particles{state})"
        )


def fit(
    model: Model,
    observations: Observations | Sequence[Observations],
    n_particles: int,
    bounds: Mapping[str, Any],
    *,
    max_runs: int | None = None,
    seed: int | None = None,
    inputs: Any = None,
    progress: Progress = "auto",
    **options: Any,
) -> Fit:
    """Maximise the likelihood over the parameters in ``bounds``, from the model's own values.

    >>> best = fit(model, observations, 1000, bounds={"theta": (0, 5), "noise": (0, None)})
    >>> best.params["theta"], best.standard_errors["theta"], best.intervals()["theta"]

    Args:
        observations: one series, or a list of independent ones that share the parameters.
        n_particles: the fit ends with this many, or with as many more as its noise demands.
        bounds: names to (low, high). An end may be infinite or None; for an array parameter it is
            a number or an array.
        max_runs: the most work, in runs of ``n_particles``. One with k times as many counts k.
        inputs: as in `run_filter`, or a list with those of each series.
        options: `run_filter`'s, such as ``dt``. The fit chooses ``qmc`` and ``method`` unless
            they are given.

    ``seed`` and ``progress`` are as in `run_filter`.
    """
    checked = Options.checked(model, n_particles, **options)
    n = checked.n_particles
    seed = settle_seed(seed)
    free = Free(model, bounds, "bounds")
    d = len(free.labels)
    if d > _MAX_FREE:
        raise ValueError(f"bounds frees {d} numbers; the limit is {_MAX_FREE}")
    box = Box(free, *_bound_vectors(free, bounds), "bounds")
    budget = _RUNS_PER_NUMBER * d * max(1.0, 1000 / n)
    if max_runs is not None:
        budget = whole_number(max_runs, "max_runs", 2 * _LAST_RUNS)
    panel = schedule_panel(model, observations, checked, inputs)
    problem = Problem(model, free, box, panel, n, options)
    likelihood = Likelihood(problem, problem.options(max(n // 4, min(n, _FIRST_PARTICLES))))
    search = Search(likelihood, np.random.default_rng(seed))
    optimum = Optimum(search)
    with likelihood.working(progress, budget):
        likelihood.reserved = _LAST_RUNS
        out_of_runs = True
        with contextlib.suppress(OutOfRuns):
            optimum.find()
            out_of_runs = False
        likelihood.reserved = 0
        u, runs = _last_runs(search, optimum)
    _require_known_likelihood(likelihood, optimum)
    result = _result(likelihood, optimum, u, runs, seed)
    if message := _warning(result, budget if out_of_runs else None):
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return result


def _last_runs(search: Search, optimum: Optimum) -> tuple[Floats, Floats]:
    """The estimate, and a few runs at it. It is on its bounds, if the filter works there."""
    box = search.box
    u = optimum.at.u
    seeds = [search.new_seed() for _ in range(_LAST_RUNS)]
    on_bound = _sides_on_bounds(box, optimum)
    if on_bound.any():
        with contextlib.suppress(OutOfRuns):
            search.likelihood.reserved = _LAST_RUNS
            moved = np.where(on_bound, on_bound * ON_BOUND, u)
            beside, on = search.values(np.array([u, moved]), seeds[0])
            u = moved if on > beside - 0.05 - 5 * optimum.at.noise else u
        search.likelihood.reserved = 0
    return u, search.rows(np.tile(u, (_LAST_RUNS, 1)), seeds)


def _sides_on_bounds(box: Box, optimum: Optimum) -> Any:
    """`Optimum.side`, without the ends that are infinite."""
    return optimum.side * np.isfinite(np.where(optimum.side < 0, box.lower, box.upper))


def _require_known_likelihood(likelihood: Likelihood, optimum: Optimum) -> None:
    """Refuse an estimate if particles failed within about two standard errors of it."""
    top = optimum.top
    partial = [failure for failure in likelihood.failures if failure.partial]
    near = [
        each for each in partial if np.linalg.norm(np.linalg.solve(top.axes, each.u - top.u)) < 2
    ]
    if near or (not optimum.converged and len(partial) > likelihood.runs / 20):
        raise likelihood.refuse(near or partial, "estimate")


def _result(likelihood: Likelihood, optimum: Optimum, u: Floats, runs: Floats, seed: int) -> Fit:
    model, free, box, *_ = likelihood.problem
    on_bound = _sides_on_bounds(box, optimum)
    slope = box.slope(u)
    covariance = optimum.covariance() * np.outer(slope, slope)
    undetermined = optimum.undetermined | (optimum.side != on_bound)
    unknown = undetermined | (on_bound != 0)
    covariance[unknown] = covariance[:, unknown] = np.nan
    covariance[undetermined, undetermined] = np.inf
    params = free.split(box.point(u))
    noise = noise_of(runs)
    log_likelihood = float(special.logsumexp(runs.sum(axis=1)) - math.log(len(runs)))
    return Fit(
        params=params,
        model=model.with_params(**params),
        standard_errors=free.split(np.sqrt(covariance.diagonal())),
        covariance=covariance,
        labels=free.labels,
        at_bound=name_bounds(free.labels, on_bound * ~undetermined),
        log_likelihood=log_likelihood,
        noise=noise,
        n_particles=likelihood.options.n_particles,
        options=likelihood.chosen_options(),
        converged=optimum.converged and noise < _MAX_NOISE,
        runs=likelihood.runs,
        failures=len(likelihood.failures),
        seed=seed,
        _profiler=Profiler(
            likelihood.problem, likelihood.options, optimum.top, u, log_likelihood, seed
        ),
    )


def _bound_vectors(free: Free, bounds: Mapping[str, Any]) -> tuple[Floats, Floats]:
    lower = {}
    upper = {}
    for name, shape in free.shapes.items():
        try:
            low, high = bounds[name]
            ends = -math.inf if low is None else low, math.inf if high is None else high
            lower[name], upper[name] = (np.broadcast_to(as_floats(e, name), shape) for e in ends)
        except (TypeError, ValueError):
            each = f", each a number or of shape {shape}" if shape else ""
            raise ValueError(
                f"bounds[{name!r}] must be (low, high){each}, not {bounds[name]!r}"
            ) from None
    return free.join(lower), free.join(upper)


def _deviance_root(level: Any) -> float:
    """The root of the deviance at the ends of an interval of that confidence (Wilks, 1938)."""
    level = as_float(level, "level")
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level}")
    return float(special.ndtri((1 + level) / 2))


def _warning(result: Fit, spent_budget: float | None) -> str:
    """Why the fit should not be trusted; empty if it can be."""
    if spent_budget:
        return (
            f"the fit did not converge within max_runs = {spent_budget:.0f}. Its log-likelihood "
            f"varies by {result.noise:.2g} from run to run. Fit again from result.model, or "
            "raise max_runs"
        )
    if not result.noise < _MAX_NOISE:
        return (
            f"the log-likelihood varies by {result.noise:.3g} from run to run even with "
            f"{result.n_particles} particles, so the estimate is unreliable. Look for outliers"
        )
    undetermined = np.array(result.labels)[np.isinf(result.covariance.diagonal())]
    if undetermined.size:
        return (
            f"the data do not determine {', '.join(undetermined)}: the likelihood has no clear peak"
        )
    if not result.converged:
        return (
            "the fit did not converge. The maximum may lie where the filter begins to fail: "
            "set bounds there, or fit again from result.model"
        )
    return ""
