"""Maximum likelihood for models with one anchor."""

import dataclasses
import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastcmv._data.numbers import as_floats
from fastcmv._engine.options import whole_number
from fastcmv._numba.arrays import Floats
from fastcmv.clusters._events import Events, Window
from fastcmv.clusters._models import AnchorModel
from fastcmv.clusters._recursion import Recursion, require_anchor_model

_NEARLY_ZERO = 1e-12  # of the upper bound: a rate of exactly 0 can make the events impossible


@dataclasses.dataclass(frozen=True)
class ClusterFit:
    """The fitted ``model``. ``at_bounds`` names the parameters that a bound holds back."""

    model: AnchorModel
    log_likelihood: float
    converged: bool
    at_bounds: tuple[str, ...]
    evaluations: int

    @property
    def params(self) -> dict[str, Any]:
        return dict(self.model.params)


def fit(
    model: AnchorModel,
    events: Events,
    bounds: Mapping[str, tuple[float, float]] | None = None,
    *,
    t_start: Any = None,
    t_end: Any = None,
    max_iterations: int = 200,
) -> ClusterFit:
    """Climb the exact likelihood from the model's values, to a local maximum.

    ``bounds`` frees parameters, each between two finite limits; an `EarthquakeModel` has its own.
    Give a kernel's width a positive floor: if two events share a mark, the likelihood grows without
    limit as the kernel narrows. A parameter with a positive floor is searched on a log scale.
    """
    from scipy.optimize import minimize

    require_anchor_model(model)
    window = Window.of(events, t_start, t_end)
    options = {"maxiter": whole_number(max_iterations, "max_iterations"), "eps": 1e-6, "maxcor": 30}
    limits = _checked_bounds(model, model.bounds if bounds is None else bounds)
    low, high = np.array(list(limits.values())).T
    least = np.where(low == 0, _NEARLY_ZERO * high, low)

    def searched(values: Floats) -> Floats:
        return np.log(values, out=(values - low) / (high - low), where=low > 0)

    def model_at(point: Floats) -> AnchorModel:
        values = np.where(low > 0, np.exp(point), low + point * (high - low)).clip(least, high)
        return model.with_params(**dict(zip(limits, values, strict=True)))

    size = max(len(events), 1)  # a cost for each event keeps the first step modest
    box = np.column_stack([searched(low), searched(high)])
    found = minimize(
        lambda point: -Recursion(model_at(point), window).log_likelihood() / size,
        searched(np.clip([model.params[name] for name in limits], low, high)),
        method="L-BFGS-B",
        bounds=box,
        options=options,
    )
    if not found.success:
        warnings.warn(f"fit stopped before it converged: {found.message}", RuntimeWarning, 2)
    held = np.abs(box - found.x[:, None]).min(axis=1) < 1e-9
    at_bounds = tuple(name for name, is_held in zip(limits, held, strict=True) if is_held)
    likelihood = float(-found.fun * size)
    return ClusterFit(model_at(found.x), likelihood, bool(found.success), at_bounds, found.nfev)


def _checked_bounds(model: AnchorModel, bounds: Any) -> dict[str, Floats]:
    if not isinstance(bounds, Mapping) or not bounds:
        raise ValueError('bounds must name the parameters to fit, as in {"width": (0.01, 10)}')
    limits = {name: as_floats(pair, f"bounds[{name!r}]") for name, pair in bounds.items()}
    for name, pair in limits.items():
        if pair.shape != (2,) or not -math.inf < pair[0] < pair[1] < math.inf:
            raise ValueError(f"bounds[{name!r}] must be finite (low, high), not {bounds[name]!r}")
        for limit in pair:
            model.with_params(**{name: limit})  # refuses an unknown name, or a value out of range
        if np.ndim(model.params[name]):
            raise ValueError(f"bounds[{name!r}] frees an array; only single numbers can be fitted")
    return limits
