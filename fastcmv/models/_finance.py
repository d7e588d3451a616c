"""Models of markets: insider trading, contagious defaults and calibrated volatility."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastcmv._data.numbers import as_float, as_floats
from fastcmv._errors import ModelError
from fastcmv._measure.conditional import ConditionalMean
from fastcmv._measure.moments import Mean
from fastcmv._numba.arrays import Floats
from fastcmv.models._ready import ReadyModel, require_correlation, require_positive


def _trading_rate(t: float, x: float, m: Any, p: Any) -> float:
    if t >= p.horizon:
        raise ValueError("the market closes at the horizon: end the observations there or before")
    return (x - m.price) * np.sqrt(p.horizon) / (p.sd * (p.horizon - t))


class KyleBack(ReadyModel):
    """An asset's value X ~ N(0, sd²) is constant, and the market sees only the order flow Y.

    The insider trades at the rate (X - m) / (λ (horizon - t)), where λ = sd / √horizon and the
    price m is the filter's mean. Then m = λ Y. The market is that of Kyle (1985) and Back (1992).
    """

    def __init__(self, *, sd: float = 1.0, horizon: float = 1.0) -> None:
        super().__init__(
            sensor=_trading_rate,
            initial=lambda rng, n, p: rng.normal(0.0, p.sd, n),
            measure={"price": Mean()},
            params={"sd": sd, "horizon": horizon},
        )

    def _check_params(self) -> None:
        super()._check_params()
        require_positive(self.params, "sd", "horizon")

    def exact_var(self, t: ArrayLike) -> Any:
        """The conditional variance, sd² (1 - t / horizon), whatever the order flow."""
        remaining = 1 - as_floats(t, "t") / self.params["horizon"]
        return self.params["sd"] ** 2 * np.maximum(remaining, 0)


def _absorb(
    x: Floats, previous: Floats, dt: float, rng: Any, m: Any, p: Any
) -> tuple[float, float, float]:
    """Pass on the new losses, and absorb a firm that has reached the barrier.

    A Brownian bridge may also have touched it between two points above it.
    """
    distance = x[0] - p.contagion * (m.loss - x[2])
    touched = rng.random() < np.exp(-2 * previous[0] * distance / (p.sigma**2 * dt))
    defaulted = (x[1] > 0) | (distance <= 0) | touched
    return 0.0 if defaulted else distance, 1.0 if defaulted else 0.0, m.loss


class DefaultContagion(ReadyModel):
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
            population={"loss": Mean(lambda x: x[1])},
            params={"contagion": contagion, "mu": mu, "sigma": sigma, "rho": rho, "x0": x0},
        )

    def _check_params(self) -> None:
        super()._check_params()
        require_correlation(self.params["rho"])
        require_positive(self.params, "sigma", "x0")

    def first_passage(self, t: ArrayLike) -> Any:
        """The chance of default by time t without contagion: L averaged over the common shock."""
        from scipy.special import log_ndtr, ndtr

        _, mu, sigma, _, x0 = self.params.values()
        times = np.maximum(as_floats(t, "t"), 1e-300)
        spread = sigma * np.sqrt(times)
        reflected = log_ndtr((mu * times - x0) / spread) - 2 * mu * x0 / sigma**2
        return ndtr(-(x0 + mu * times) / spread) + np.exp(reflected)


def _flat(t: float, s: float) -> float:
    return 1.0


def _volatility_coefficients(surface: Callable[[float, float], float]) -> dict[str, Any]:
    def volatility(t: float, x: Floats, m: Any, p: Any) -> float:
        return p.level * surface(t, np.exp(x[0])) * np.exp(x[1]) / np.sqrt(m.variance)

    def drift(t: float, x: Floats, m: Any, p: Any) -> tuple[float, float]:
        return -(volatility(t, x, m, p) ** 2) / 2, -p.reversion * x[1]

    def diffusion(t: float, x: Floats, m: Any, p: Any) -> Any:
        factor = p.vol_of_vol * p.rho, p.vol_of_vol * np.sqrt(1 - p.rho**2)
        return (volatility(t, x, m, p), 0.0), factor

    return {"drift": drift, "diffusion": diffusion}


class LocalStochasticVolatility(ReadyModel):
    """A price S with no interest, and a volatility factor V from 0. The state is (log S, V).

        dS / S = local_vol(t, S) exp(V) / √E[exp(2V) | S] dW
        dV = -reversion V dt + vol_of_vol dW',  where W and W' have the correlation rho

    At each time S has the law that ``local_vol`` alone would give it, so European options keep
    their prices. ``local_vol`` is a number, which becomes the parameter ``level``, or a function of
    the time and the price, which ``level`` multiplies. ``bandwidth`` is in log S. This is the
    particle calibration of Guyon and Henry-Labordère (2012).

    ``spot`` is the first price.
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
        require_positive({"local_vol": as_float(level, "local_vol")}, "local_vol")
        factor = {"reversion": reversion, "vol_of_vol": vol_of_vol, "rho": rho}
        variance = ConditionalMean(lambda x: np.exp(2 * x[1]), lambda x: x[0], bandwidth)
        super().__init__(
            **_volatility_coefficients(surface),
            initial=lambda p: (math.log(p.spot), 0.0),
            population={"variance": variance},
            params={"level": level, "spot": spot, **factor},
        )
        self._is_flat = surface is _flat

    def _check_params(self) -> None:
        super()._check_params()
        require_correlation(self.params["rho"])
        require_positive(self.params, "level", "spot")

    @staticmethod
    def call(strike: float) -> Mean:
        """A term to record: the price of the call at ``strike`` that expires at the row's time."""
        strike = as_float(strike, "strike")
        return Mean(lambda x: max(np.exp(x[0]) - strike, 0.0))

    def exact_call(self, strike: float, t: float) -> float:
        """Black and Scholes's price at ``strike`` and expiry ``t``, for a flat surface."""
        if not self._is_flat:
            raise ModelError("exact_call needs a flat surface: give local_vol as a number")
        require_positive({"strike": strike, "t": t}, "strike", "t")
        spot = self.params["spot"]
        spread = self.params["level"] * math.sqrt(t)
        upper = math.log(spot / strike) / spread + spread / 2
        chances = [math.erfc(-d / math.sqrt(2)) / 2 for d in (upper, upper - spread)]
        return spot * chances[0] - strike * chances[1]
