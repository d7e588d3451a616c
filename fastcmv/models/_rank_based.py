"""A diffusion in which laggards catch up and leaders fall back."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastcmv._data.numbers import as_floats
from fastcmv._measure.order import Rank
from fastcmv._model import Model
from fastcmv.models._ranges import require_within


def _standard_normal(rng: Any, n: int) -> Any:
    return rng.standard_normal(n)


class RankBased(Model):
    """dX = strength (1 - 2 F(X)) dt + sigma dW, where F is the distribution function of X.

    The start is standard normal by default. The mean stays where it starts.
    """

    def __init__(
        self, *, strength: float = 1.0, sigma: float = 1.0, initial: Any = _standard_normal
    ) -> None:
        super().__init__(
            drift=lambda m, p: p.strength * (1 - 2 * m.rank),
            diffusion=lambda p: p.sigma,
            initial=initial,
            measure={"rank": Rank()},
            params={"strength": strength, "sigma": sigma},
        )
        require_within(self.params, 0.0, np.inf, "strength", "sigma", closed=False)

    def stationary_cdf(self, x: ArrayLike, mean: float = 0.0) -> Any:
        """The stationary law is logistic, with the scale sigma² / (2 strength)."""
        scale = self.params["sigma"] ** 2 / (2 * self.params["strength"])
        return (1 + np.tanh((as_floats(x, "x") - mean) / (2 * scale))) / 2
