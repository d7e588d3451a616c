"""Kyle and Back's market, in which prices learn an insider's secret."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastcmv._data.numbers import as_floats
from fastcmv._measure.moments import Mean
from fastcmv._model import Model
from fastcmv.models._ranges import require_within


def _trading_rate(t: float, x: float, m: Any, p: Any) -> float:
    if t >= p.horizon:
        raise ValueError("the market closes at the horizon: end the observations there or before")
    return (x - m.price) * np.sqrt(p.horizon) / (p.sd * (p.horizon - t))


class KyleBack(Model):
    """An asset's value X ~ N(0, sd²) is constant, and the market sees only the order flow Y.

    The insider trades at the rate (X - m) / (λ (horizon - t)), where λ = sd / √horizon and the
    price m is the filter's mean. Then m = λ Y. The particles never move, so use ``resample=None``.
    """

    def __init__(self, *, sd: float = 1.0, horizon: float = 1.0) -> None:
        super().__init__(
            sensor=_trading_rate,
            initial=lambda rng, n, p: rng.normal(0.0, p.sd, n),
            measure={"price": Mean()},
            params={"sd": sd, "horizon": horizon},
        )
        require_within(self.params, 0.0, np.inf, "sd", "horizon", closed=False)

    def exact_var(self, t: ArrayLike) -> Any:
        """The conditional variance, sd² (1 - t / horizon), whatever the order flow."""
        return self.params["sd"] ** 2 * np.maximum(
            1 - as_floats(t, "t") / self.params["horizon"], 0
        )
