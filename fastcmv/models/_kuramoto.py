"""Kuramoto's noisy oscillators, which synchronise if they are coupled strongly enough."""

from typing import Any

import numpy as np

from fastcmv._measure.moments import Mean
from fastcmv._model import Model
from fastcmv.models._ranges import require_within


class Kuramoto(Model):
    """dX = coupling E[sin(other - X)] dt + sigma dW, from X = 0. Phases are not wrapped."""

    order = Mean(lambda m: np.hypot(m.wave[0], m.wave[1]))
    """A term to record: the order parameter r = |E exp(iX)|."""

    def __init__(self, *, coupling: float = 2.0, sigma: float = 1.0, initial: Any = 0.0) -> None:
        super().__init__(
            drift=lambda x, m, p: p.coupling * (m.wave[1] * np.cos(x) - m.wave[0] * np.sin(x)),
            diffusion=lambda p: p.sigma,
            initial=initial,
            measure={"wave": Mean(lambda x: (np.cos(x), np.sin(x)))},
            params={"coupling": coupling, "sigma": sigma},
        )
        require_within(self.params, 0.0, np.inf, "sigma", closed=False)

    def stationary_order(self) -> float:
        """The largest root of r = I1(a r) / I0(a r), where a = 2 coupling / sigma²."""
        from scipy import optimize, special

        a = 2 * self.params["coupling"] / self.params["sigma"] ** 2

        def excess(r: float) -> float:
            return special.i1e(a * r) / special.i0e(a * r) / r - 1 if r else a / 2 - 1

        return optimize.brentq(excess, 0.0, 1.0) if a > 2 else 0.0
