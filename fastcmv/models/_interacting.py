"""Interacting diffusions with no observations, whose stationary laws are known."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastcmv._data.numbers import as_floats
from fastcmv._measure.moments import Mean
from fastcmv._measure.order import Rank
from fastcmv.models._ready import ReadyModel, require_positive


class Kuramoto(ReadyModel):
    """dX = coupling E[sin(other - X)] dt + sigma dW, with phases that are not wrapped.

    The oscillators synchronise if coupling > sigma² (Kuramoto, 1975; with noise, Sakaguchi, 1988).

    ``initial`` is as in `Model`, and by default 0.
    """

    order = Mean(lambda m: np.hypot(m.wave[0], m.wave[1]))
    """A term to record: the order parameter r = |E exp(iX)|."""

    def __init__(self, *, coupling: float = 2.0, sigma: float = 1.0, initial: Any = 0.0) -> None:
        super().__init__(
            drift=lambda x, m, p: p.coupling * (m.wave[1] * np.cos(x) - m.wave[0] * np.sin(x)),
            diffusion=lambda p: p.sigma,
            initial=initial,
            population={"wave": Mean(lambda x: (np.cos(x), np.sin(x)))},
            params={"coupling": coupling, "sigma": sigma},
        )

    def _check_params(self) -> None:
        super()._check_params()
        require_positive(self.params, "sigma")

    def stationary_order(self) -> float:
        """The largest root of r = I1(a r) / I0(a r), where a = 2 coupling / sigma²."""
        from scipy import optimize, special

        a = 2 * self.params["coupling"] / self.params["sigma"] ** 2

        def excess(r: float) -> float:
            return special.i1e(a * r) / special.i0e(a * r) / r - 1 if r else a / 2 - 1

        return optimize.brentq(excess, 0.0, 1.0) if a > 2 else 0.0


def _standard_normal(rng: Any, n: int) -> Any:
    return rng.standard_normal(n)


class RankBased(ReadyModel):
    """dX = strength (1 - 2 F(X)) dt + sigma dW, where F is the distribution function of X.

    Laggards catch up and leaders fall back, and the mean stays where it starts. ``initial`` is
    standard normal by default.
    """

    def __init__(
        self, *, strength: float = 1.0, sigma: float = 1.0, initial: Any = _standard_normal
    ) -> None:
        super().__init__(
            drift=lambda m, p: p.strength * (1 - 2 * m.rank),
            diffusion=lambda p: p.sigma,
            initial=initial,
            population={"rank": Rank()},
            params={"strength": strength, "sigma": sigma},
        )

    def _check_params(self) -> None:
        super()._check_params()
        require_positive(self.params, "strength", "sigma")

    def stationary_cdf(self, x: ArrayLike, mean: float = 0.0) -> Any:
        """The stationary law is logistic, with the scale sigma² / (2 strength).

        This is its distribution function at ``x``, if the initial law has this ``mean``.
        """
        scale = self.params["sigma"] ** 2 / (2 * self.params["strength"])
        return (1 + np.tanh((as_floats(x, "x") - mean) / (2 * scale))) / 2
