"""Maximum likelihood for models with one anchor."""

import dataclasses
import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastcmv._data.numbers import as_floats
from fastcmv._engine.options import whole_number
from fastcmv._inference.fitting.parameters import Estimate, name_bounds
from fastcmv._numba.arrays import Floats
from fastcmv.clusters._detection import Recursion, require_anchor_model
from fastcmv.clusters._events import Events, EventWindow
from fastcmv.clusters._models import AnchorModel

_NEARLY_ZERO = 1e-12  # of the upper bound: a rate of exactly 0 can make the events impossible
_ON_BOUND = 1e-9  # the distance from a bound, in the coordinates of the search, that counts as none
# For L-BFGS-B. The step of its differences stays well above the rounding of a sum over all pairs,
# and a long memory saves evaluations, which cost far more than the search itself.
_SEARCH = {"eps": 1e-6, "maxcor": 30}


@dataclasses.dataclass(eq=False, kw_only=True)
class ClusterFit(Estimate[AnchorModel]):
    """The fitted ``model``. ``params`` has all its parameters, the fixed ones too."""

    @property
    def at_bounds(self) -> tuple[str, ...]:
        """The names in ``at_bound``."""
        return tuple(self.at_bound)

    @property
    def evaluations(self) -> int:
        """The same as ``runs``."""
        return self.runs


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

    ``t_start`` and ``t_end`` are as in `detect`. The search takes at most ``max_iterations`` steps.
    """
    from scipy.optimize import minimize

    require_anchor_model(model)
    window = EventWindow.of(events, t_start, t_end)
    options = {"maxiter": whole_number(max_iterations, "max_iterations"), **_SEARCH}
    limits = _checked_bounds(model, model.bounds if bounds is None else bounds)
    low, high = np.array(list(limits.values())).T
    least = np.where(low == 0, _NEARLY_ZERO * high, low)

    def searched(values: Floats) -> Floats:
        """The logarithm if the floor is positive, and else the share of the range."""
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
    on_lower, on_upper = (np.abs(box - found.x[:, None]) < _ON_BOUND).T
    fitted = model_at(found.x)
    return ClusterFit(
        params=dict(fitted.params),
        model=fitted,
        log_likelihood=float(-found.fun * size),
        at_bound=name_bounds(limits, np.where(on_lower, -1, on_upper)),
        converged=bool(found.success),
        runs=found.nfev,
    )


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
