"""Stochastic volatility that calibrates itself to a local volatility surface as it runs."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastcmv._data.numbers import as_float
from fastcmv._errors import ModelError
from fastcmv._measure.conditional import ConditionalMean
from fastcmv._measure.moments import Mean
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats
from fastcmv.models._ranges import require_within


def _flat(t: float, s: float) -> float:
    return 1.0


def _coefficients(surface: Callable[[float, float], float]) -> dict[str, Any]:
    def volatility(t: float, x: Floats, m: Any, p: Any) -> float:
        return p.level * surface(t, np.exp(x[0])) * np.exp(x[1]) / np.sqrt(m.variance)

    def drift(t: float, x: Floats, m: Any, p: Any) -> tuple[float, float]:
        return -(volatility(t, x, m, p) ** 2) / 2, -p.reversion * x[1]

    def diffusion(t: float, x: Floats, m: Any, p: Any) -> Any:
        factor = p.vol_of_vol * p.rho, p.vol_of_vol * np.sqrt(1 - p.rho**2)
        return (volatility(t, x, m, p), 0.0), factor

    return {"drift": drift, "diffusion": diffusion}


class LocalStochasticVolatility(Model):
    """A price S with no interest, and a volatility factor V from 0. The state is (log S, V).

        dS / S = local_vol(t, S) exp(V) / √E[exp(2V) | S] dW
        dV = -reversion V dt + vol_of_vol dW',  where W and W' have the correlation rho

    At each time S has the law that ``local_vol`` alone would give it, so European options keep
    their prices. ``local_vol`` is a number, which becomes the parameter ``level``, or a function of
    the time and the price, which ``level`` multiplies. ``bandwidth`` is in log S.
    """

    def __init__(
        self,
        *,
        local_vol: float | Callable[[float, float], float] = 0.2,
        spot: float = 100.0,
        reversion: float = 1.0,
        vol_of_vol: float = 0.5,
        rho: float = -0.5,
        bandwidth: float | None = None,
    ) -> None:
        surface, level = (local_vol, 1.0) if callable(local_vol) else (_flat, local_vol)
        factor = {"reversion": reversion, "vol_of_vol": vol_of_vol, "rho": rho}
        variance = ConditionalMean(lambda x: np.exp(2 * x[1]), lambda x: x[0], bandwidth)
        super().__init__(
            **_coefficients(surface),
            initial=lambda p: (math.log(p.spot), 0.0),
            measure={"variance": variance},
            params={"level": level, "spot": spot, **factor},
        )
        self._is_flat = surface is _flat
        require_within(self.params, -1.0, 1.0, "rho")
        require_within(
            {"local_vol": level, **self.params}, 0, np.inf, "local_vol", "spot", closed=False
        )

    @staticmethod
    def call(strike: float) -> Mean:
        """A term to record: the price of the call that expires at the row's time."""
        strike = as_float(strike, "strike")
        return Mean(lambda x: max(np.exp(x[0]) - strike, 0.0))

    def exact_call(self, strike: float, t: float) -> float:
        """Black and Scholes's price, for a flat surface."""
        if not self._is_flat:
            raise ModelError("exact_call needs a flat surface: give local_vol as a number")
        require_within({"strike": strike, "t": t}, 0.0, np.inf, "strike", "t", closed=False)
        spot, spread = self.params["spot"], self.params["level"] * math.sqrt(t)
        upper = math.log(spot / strike) / spread + spread / 2
        chances = [math.erfc(-d / math.sqrt(2)) / 2 for d in (upper, upper - spread)]
        return spot * chances[0] - strike * chances[1]
