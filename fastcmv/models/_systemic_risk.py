"""Banks that lend to each other and share a common shock."""

import numpy as np

from fastcmv._data.observations import Observations
from fastcmv._measure.moments import Mean
from fastcmv._model import Model
from fastcmv.models._linear_gaussian import Exact, kalman
from fastcmv.models._ranges import require_within


class SystemicRisk(Model):
    """A bank's log-reserves: dX = rate (m - X) dt + sigma (√(1 - rho²) dW + rho dB), from x0.

    The observations are the common shock B itself, and m is the mean given it.
    """

    def __init__(
        self, *, rate: float = 1.0, sigma: float = 1.0, rho: float = 0.5, x0: float = 0.0
    ) -> None:
        super().__init__(
            drift=lambda x, m, p: p.rate * (m.mean - x),
            diffusion=lambda p: p.sigma * np.sqrt(1 - p.rho**2),
            common_diffusion=lambda p: p.sigma * p.rho,
            initial=lambda p: p.x0,
            measure={"mean": Mean()},
            params={"rate": rate, "sigma": sigma, "rho": rho, "x0": x0},
        )
        require_within(self.params, -1.0, 1.0, "rho")

    def exact(self, observations: Observations) -> Exact:
        """The Gaussian law of the Euler scheme with one step a gap, around x0 + sigma rho B."""
        rate, sigma, rho, x0 = self.params.values()
        noise = {"s1": sigma * np.sqrt(1 - rho**2), "s2": sigma * rho}
        zeros = dict.fromkeys(("c", "cbar", "p0"), 0.0)
        return kalman({"a": -rate, "abar": rate, "m0": x0, **noise, **zeros}, observations)
