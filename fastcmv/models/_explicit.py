"""A conditional McKean-Vlasov equation whose solution is known path by path."""

from typing import Any

import numpy as np

from fastcmv._compiler.names import by_name
from fastcmv._data.observations import Observations
from fastcmv._measure.moments import Mean
from fastcmv._numba.arrays import Floats
from fastcmv.models._ready import ReadyModel


def _exact_parts(t: Any, w: Any, i: Any, p: Any) -> tuple[Any, Any, Any]:
    """e, F and G of `Explicit`'s equations, at the time t, with W = w and I = i."""
    growth = np.expm1(2 * p.b0 * t) / (2 * p.b0) if p.b0 else t
    e = p.x0 * np.exp(p.b0 * t)
    f = e * np.exp(p.c0 * p.x0 * i - (p.c0 * p.x0) ** 2 * growth / 2)
    return e, f, e * np.exp(p.d0 * w - p.d0**2 * t / 2)


def _sensor(t: float, x: Floats, m: Any, p: Any) -> float:
    _, f, g = _exact_parts(t, x[1], x[2], p)
    return p.c0 * (x[0] + m.mean[0] - 2 * f - g)


def _common_diffusion(t: float, x: Floats, p: Any) -> tuple[float, float, float]:
    e, _, g = _exact_parts(t, x[1], x[2], p)
    return p.c0 * e * (x[0] - g), 0.0, np.exp(p.b0 * t)


def _drift(t: float, x: Floats, m: Any, p: Any) -> tuple[float, float, float]:
    """The equation is posed with Y a Brownian motion, so its real-world drift adds σ2 h."""
    e, f, _ = _exact_parts(t, x[1], x[2], p)
    common = _common_diffusion(t, x, p)
    h = _sensor(t, x, m, p)
    return p.b0 * (x[0] + m.mean[0] - e - f) + common[0] * h, 0.0, common[2] * h


def _diffusion(t: float, x: Floats, m: Any, p: Any) -> Any:
    """One column, since X and W share one noise."""
    e, f, _ = _exact_parts(t, x[1], x[2], p)
    return (p.d0 * (x[0] + m.mean[0] - e - 2 * f),), (1.0,), (0.0,)


def _squared_error(t: float, x: Floats, p: Any) -> float:
    _, f, g = _exact_parts(t, x[1], x[2], p)
    return (x[0] - f - g) ** 2


class Explicit(ReadyModel):
    """The state is (X, W, I), with I = ∫ exp(b0 s) dY. From X = 2 x0 at t = 0, with m the mean,

        dX = b0 (X + m - e - F) dt + d0 (X + m - e - 2F) dW + c0 e (X - G) dY
        h = c0 (X + m - 2F - G)        e = x0 exp(b0 t)        G = e exp(d0 W - d0² t / 2)
        F = e exp(c0 x0 I - c0² x0² (exp(2 b0 t) - 1) / (4 b0))

    Its solution is X = G + F, and m = e + F. There h is the same for all particles, so this model
    tests the moves and not the weights.
    """

    squared_error = Mean(_squared_error, weighted=False)
    """A term to record: the particles' mean squared distance from their own exact paths."""

    def __init__(
        self, *, b0: float = 1.0, c0: float = 1.0, d0: float = 1.0, x0: float = 1.0
    ) -> None:
        super().__init__(
            drift=_drift,
            diffusion=_diffusion,
            common_diffusion=_common_diffusion,
            sensor=_sensor,
            initial=lambda p: (2 * p.x0, 0.0, 0.0),
            measure={"mean": Mean()},
            params={"b0": b0, "c0": c0, "d0": d0, "x0": x0},
        )

    def exact_mean(self, observations: Observations) -> Floats:
        """The conditional mean at each time of ``observations``, with I as a left-point sum."""
        t = observations.times
        p = by_name(self.params)
        dy = observations.increments
        if dy is None or observations.n_channels != 1 or t[0] != 0 or np.isnan(dy).any():
            raise ValueError(
                "observations must be a path of one channel from t = 0, with nothing missing"
            )
        integral = np.cumsum(np.r_[0.0, np.exp(p.b0 * t[:-1]) * dy.ravel()])
        e, f, _ = _exact_parts(t, 0.0, integral, p)
        return e + f
