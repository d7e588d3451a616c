"""Beneš's model: nonlinear and bimodal, with a filter in closed form."""

from typing import Any

import numpy as np

from fastcmv._data.observations import Observations
from fastcmv._model import Model
from fastcmv.models._linear_gaussian import Exact, kalman


def _move(x: float, dt: float, z: float, rng: Any, p: Any) -> float:
    """Exact: the law after a step is a mixture of two normals."""
    sign = 1.0 if 2 * rng.random() < 1 + np.tanh(p.kappa * x) else -1.0
    return x + sign * p.kappa * p.sigma**2 * dt + p.sigma * np.sqrt(dt) * z


def _log_cosh(x: Any) -> Any:
    return np.logaddexp(x, -x) - np.log(2)


class Benes(Model):
    """dX = kappa sigma² tanh(kappa X) dt + sigma dW from x0, seen through dY = c X dt + dB."""

    def __init__(
        self, *, kappa: float = 1.0, sigma: float = 1.0, c: float = 1.0, x0: float = 0.0
    ) -> None:
        super().__init__(
            transition=_move,
            sensor=lambda x, p: p.c * x,
            initial=lambda p: p.x0,
            params={"kappa": kappa, "sigma": sigma, "c": c, "x0": x0},
        )

    def exact(self, observations: Observations) -> Exact:
        """The filter with one step a gap: that of Brownian motion, tilted by cosh(kappa x)."""
        kappa, sigma, c, x0 = self.params.values()
        zeros = dict.fromkeys(("a", "abar", "s2", "cbar", "p0"), 0.0)
        free = kalman({**zeros, "s1": sigma, "c": c, "m0": x0}, observations)
        pull, elapsed = np.tanh(kappa * free.mean), observations.times - observations.times[0]
        tilt = _log_cosh(kappa * free.mean) - _log_cosh(kappa * x0)
        tilt += kappa**2 * (free.var - sigma**2 * elapsed) / 2
        return Exact(
            mean=free.mean + kappa * free.var * pull,
            var=free.var + (kappa * free.var) ** 2 * (1 - pull**2),
            log_mass=free.log_mass + tilt,
            log_likelihood=float(free.log_likelihood + tilt[-1]),
        )
