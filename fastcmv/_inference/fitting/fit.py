"""Maximum likelihood."""

import dataclasses
import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastcmv._data.numbers import as_floats
from fastcmv._data.observations import Observations
from fastcmv._engine.options import Options
from fastcmv._engine.progress import Progress
from fastcmv._inference.fitting.likelihood import Likelihood
from fastcmv._inference.fitting.parameters import Box, Estimate, Free, name_bounds
from fastcmv._inference.fitting.search import locate, refine
from fastcmv._kernels.seeds import settle_seed
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats
from fastcmv._numba.threads import MAX_THREADS

_MAX_FREE = 30  # a surface has d² / 2 unknowns, and its fit costs their cube for each skew
_MAX_NOISE = 3.0  # the standard deviation of the log-likelihood at which its bias starts to matter


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Fit(Estimate[Model]):
    """The maximum of the likelihood, and its curvature there."""

    standard_errors: dict[str, Any]  # NaN on a bound; infinite where the data say nothing
    covariance: Floats  # in the order of `labels`
    labels: list[str]  # "theta", "beta[0]", ...
    noise: float  # the standard deviation of one run's log-likelihood
    failures: int  # the runs that failed, and were passed over
    seed: int

    def __repr__(self) -> str:
        values = np.concatenate(list(self.params.values()), axis=None)
        errors = np.sqrt(self.covariance.diagonal())
        parts = []
        for label, value, error in zip(self.labels, values, errors, strict=True):
            bound = self.at_bound.get(label)
            remark = f"on its {bound} bound" if bound else f"± {error:.3g}"
            parts.append(f"{label} = {value:.5g} {remark}")
        state = "" if self.converged else ", not converged"
        return f"Fit({', '.join(parts)}, log-likelihood {self.log_likelihood:.2f}{state})"


def fit(
    model: Model,
    observations: Observations,
    n_particles: int,
    bounds: Mapping[str, Any],
    *,
    seed: int | None = None,
    inputs: Any = None,
    progress: Progress = "auto",
    **options: Any,
) -> Fit:
    """Maximise the likelihood over the parameters in ``bounds``, from the model's own values.

    A search by ranks finds the top. Quadratic surfaces through many independent runs then place
    the maximum, and give the standard errors. A value at which the filter fails is passed over.

    >>> best = fit(model, observations, 1000, bounds={"theta": (0, 5), "noise": (0, None)})
    >>> best.params["theta"], best.standard_errors["theta"]

    Args:
        bounds: names to (low, high). An end may be infinite or None; for an array parameter it is
            a number or an array.
        options: `run_filter`'s, such as ``dt``.
    """
    checked = Options.checked(model, n_particles, **options)
    seed = settle_seed(seed)
    free = Free(model, bounds, "bounds")
    rng = np.random.default_rng(seed)
    if len(free.labels) > _MAX_FREE:
        raise ValueError(f"bounds frees {len(free.labels)} numbers; the limit is {_MAX_FREE}")
    box = Box(free, *_bound_vectors(free, bounds), "bounds")
    likelihood = Likelihood(model, observations, checked, inputs, free)
    with likelihood.spread_over(MAX_THREADS, progress):
        start, spread = locate(likelihood, box, rng)
        optimum = refine(likelihood, box, start, spread, rng)
    params = free.split(optimum.point)
    errors = np.sqrt(optimum.covariance.diagonal())
    result = Fit(
        params=params,
        model=model.with_params(**params),
        standard_errors=free.split(errors),
        covariance=optimum.covariance,
        labels=free.labels,
        at_bound=name_bounds(free.labels, optimum.side * np.isnan(errors)),
        log_likelihood=float(np.logaddexp.reduce(optimum.repeats) - math.log(len(optimum.repeats))),
        noise=float(optimum.repeats.std(ddof=1)) if len(optimum.repeats) > 1 else math.inf,
        converged=optimum.converged,
        runs=likelihood.runs,
        failures=likelihood.failures,
        seed=seed,
    )
    if message := _warning(result):
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return result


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


def _warning(result: Fit) -> str:
    """Why the fit should not be trusted; empty if it can be."""
    if result.noise > _MAX_NOISE:
        return (
            f"the log-likelihood varies by {result.noise:.3g} from run to run at the estimate, "
            "which is therefore unreliable. Use more particles, or a better start"
        )
    undetermined = np.array(result.labels)[np.isinf(result.covariance.diagonal())]
    if undetermined.size:
        return (
            f"the data do not determine {', '.join(undetermined)}: the likelihood has no clear peak"
        )
    if not result.converged:
        return (
            "the fit did not converge. The maximum may lie where the filter begins to fail: "
            "set bounds there, or fit again from result.model with more particles"
        )
    return ""
