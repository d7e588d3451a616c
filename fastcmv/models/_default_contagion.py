"""Firms that default at a barrier, and push the survivors towards it."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastcmv._data.numbers import as_floats
from fastcmv._measure.moments import Mean
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats
from fastcmv.models._ranges import require_within


def _absorb(
    x: Floats, previous: Floats, dt: float, rng: Any, m: Any, p: Any
) -> tuple[float, float, float]:
    """A Brownian bridge may have touched the barrier between two points above it."""
    distance = x[0] - p.contagion * (m.loss - x[2])
    touched = rng.random() < np.exp(-2 * previous[0] * distance / (p.sigma**2 * dt))
    defaulted = (x[1] > 0) | (distance <= 0) | touched
    return 0.0 if defaulted else distance, 1.0 if defaulted else 0.0, m.loss


class DefaultContagion(Model):
    """A firm's distance to default, from x0 until it is absorbed at 0:

        dX = mu dt + sigma (√(1 - rho²) dW + rho dB) - contagion dL

    The observations are the common shock B, and L is the share that has defaulted, given B. The
    state is (X, 1 if defaulted, the L already passed on), so ``result.mean[:, 1]`` is L. A default
    reaches the others one step later.
    """

    def __init__(
        self,
        *,
        contagion: float = 0.5,
        mu: float = 0.0,
        sigma: float = 1.0,
        rho: float = 0.5,
        x0: float = 1.0,
    ) -> None:
        super().__init__(
            drift=lambda p: (p.mu, 0.0, 0.0),
            diffusion=lambda p: (p.sigma * np.sqrt(1 - p.rho**2), 0.0, 0.0),
            common_diffusion=lambda p: (p.sigma * p.rho, 0.0, 0.0),
            after_step=_absorb,
            initial=lambda p: (p.x0, 0.0, 0.0),
            measure={"loss": Mean(lambda x: x[1])},
            params={"contagion": contagion, "mu": mu, "sigma": sigma, "rho": rho, "x0": x0},
        )
        require_within(self.params, -1.0, 1.0, "rho")
        require_within(self.params, 0.0, np.inf, "sigma", "x0", closed=False)

    def first_passage(self, t: ArrayLike) -> Any:
        """The chance of default by time t without contagion: L averaged over the common shock."""
        from scipy.special import log_ndtr, ndtr

        _, mu, sigma, _, x0 = self.params.values()
        times = np.maximum(as_floats(t, "t"), 1e-300)
        spread = sigma * np.sqrt(times)
        reflected = log_ndtr((mu * times - x0) / spread) - 2 * mu * x0 / sigma**2
        return ndtr(-(x0 + mu * times) / spread) + np.exp(reflected)
