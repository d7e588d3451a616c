"""SciPy's distributions as one density over the coordinates of a `Box`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastcmv._inference.fitting.parameters import Box, Free
from fastcmv._numba.arrays import Floats


class Prior:
    """Distributions by name. Their supports make the box."""

    def __init__(self, free: Free, laws: Mapping[str, Any]) -> None:
        self._free = free
        self._laws = dict(laws)
        lower = {}
        upper = {}
        for name, law in laws.items():
            lower[name], upper[name] = _support(name, law, free.shapes[name])
        circular = free.join({name: _family(law) in _CIRCULAR for name, law in laws.items()})
        self.box = Box(free, free.join(lower), free.join(upper), "priors", circular)
        for name, value in free.split(self.box.start).items():
            if not np.isfinite(laws[name].logpdf(value)).all():
                raise ValueError(
                    f"priors[{name!r}] has no finite, positive density at the model's value "
                    f"{value}, which is the start; choose another with model.with_params"
                )

    def log_density(self, u: Floats) -> Floats:
        """At each row of ``u``."""
        with np.errstate(all="ignore"):
            total = np.log(self.box.slope(u)).sum(axis=1)
            for name, values in self._free.split(self.box.point(u)).items():
                total += np.reshape(self._laws[name].logpdf(values), (len(u), -1)).sum(axis=1)
        return np.where(np.isfinite(total), total, -math.inf)


_CIRCULAR = ("vonmises", "wrapcauchy")


def _family(law: Any) -> str | None:
    return getattr(getattr(law, "dist", None), "name", None)


def _one_turn(kappa: Any, loc: Any = 0.0, scale: Any = 1.0) -> tuple[Any, Any]:
    """Of a von Mises law, whose density SciPy repeats along the whole line."""
    half = np.where(np.less(kappa, 0), math.nan, math.pi) * scale
    return loc - half, loc + half


def _support(name: str, law: Any, shape: tuple[int, ...]) -> tuple[Any, Any]:
    try:
        if hasattr(law, "cov") and shape == (law.dim,):  # a joint normal law
            return -math.inf, math.inf
        ends = _one_turn(*law.args, **law.kwds) if _family(law) == "vonmises" else law.support()
        low, high = (np.broadcast_to(end, shape) for end in ends)
        if callable(law.logpdf) and not (np.isnan(low).any() or np.isnan(high).any()):
            return low, high
    except (AttributeError, TypeError, ValueError):
        pass
    raise ValueError(
        f"priors[{name!r}] must be a continuous SciPy distribution with valid arguments, such as "
        f"scipy.stats.uniform(0, 5){f', for shape {shape}' if shape else ''}; got {law!r}"
    )
