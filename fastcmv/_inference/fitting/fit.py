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
from fastcmv._inference.fitting.climb import climb
from fastcmv._inference.fitting.likelihood import Likelihood
from fastcmv._inference.fitting.parameters import Box, Free
from fastcmv._inference.fitting.search import search
from fastcmv._kernels.seeds import settle_seed
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats
from fastcmv._numba.threads import MAX_THREADS

_MOST_FREE = 30  # a surface has d² / 2 unknowns, and its fit costs their cube for each skew
_LOUD = 3.0  # a standard deviation of the log-likelihood at which its bias starts to matter


@dataclasses.dataclass(eq=False, repr=False)
class Fit:
    """The maximum of the likelihood, and its curvature there."""

    params: dict[str, Any]  # the estimates of the free parameters
    model: Model  # with those values
    standard_errors: dict[str, Any]  # NaN on a bound; infinite where the data say nothing
    covariance: Floats  # in the order of `labels`
    labels: list[str]  # "theta", "beta[0]", ...
    at_bound: dict[str, str]  # labels to "lower" or "upper"
    log_likelihood: float
    noise: float  # the standard deviation of one run's log-likelihood
    converged: bool
    runs: int  # of the filter
    failures: int  # the runs that failed, and were passed over
    seed: int

    def __repr__(self) -> str:
        values = np.concatenate(list(self.params.values()), axis=None)
        parts = [
            f"{label} = {value:.5g} "
            + (f"on its {self.at_bound[label]} bound" if label in self.at_bound else f"± {sd:.3g}")
            for label, value, sd in zip(
                self.labels, values, np.sqrt(self.covariance.diagonal()), strict=True
            )
        ]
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
    checked, seed = Options.checked(model, n_particles, **options), settle_seed(seed)
    free, rng = Free(model, bounds, "bounds"), np.random.default_rng(seed)
    if len(free.labels) > _MOST_FREE:
        raise ValueError(f"bounds frees {len(free.labels)} numbers; the limit is {_MOST_FREE}")
    box = Box(free, *_ends(free, bounds), "bounds")
    likelihood = Likelihood(model, observations, checked, inputs, free)
    with likelihood.spread_over(MAX_THREADS, progress):
        top = climb(likelihood, box, *search(likelihood, box, rng), rng)
    params, errors = free.split(top.point), np.sqrt(top.covariance.diagonal())
    sides = zip(free.labels, top.side * np.isnan(errors), strict=True)
    result = Fit(
        params=params,
        model=model.with_params(**params),
        standard_errors=free.split(errors),
        covariance=top.covariance,
        labels=free.labels,
        at_bound={label: "lower" if side < 0 else "upper" for label, side in sides if side},
        log_likelihood=float(np.logaddexp.reduce(top.repeats) - math.log(len(top.repeats))),
        noise=float(top.repeats.std(ddof=1)) if len(top.repeats) > 1 else math.inf,
        converged=top.settled,
        runs=likelihood.runs,
        failures=likelihood.failures,
        seed=seed,
    )
    if doubt := _doubt(result):
        warnings.warn(doubt, RuntimeWarning, stacklevel=2)
    return result


def _ends(free: Free, bounds: Mapping[str, Any]) -> tuple[Floats, Floats]:
    lower, upper = {}, {}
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


def _doubt(result: Fit) -> str:
    if result.noise > _LOUD:
        return (
            f"the log-likelihood varies by {result.noise:.3g} from run to run at the estimate, "
            "which is therefore unreliable. Use more particles, or a better start"
        )
    loose = np.array(result.labels)[np.isinf(result.covariance.diagonal())]
    if loose.size:
        return f"the data do not determine {', '.join(loose)}: the likelihood has no clear peak"
    if not result.converged:
        return (
            "the fit did not converge. The maximum may lie where the filter begins to fail: "
            "set bounds there, or fit again from result.model with more particles"
        )
    return ""
