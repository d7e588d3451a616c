"""A weighted cloud of particles."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fastcmv.kernels.arrays import Floats


def _frozen(array: Floats) -> Floats:
    array.flags.writeable = False
    return array


class Cloud:
    """N particles ``x``, of shape (N,) or (N, d), with weights that sum to one."""

    _x: Floats
    _log_weights: Floats | None

    def __init__(
        self,
        x: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        log_weights: ArrayLike | None = None,
    ) -> None:
        if weights is not None:
            with np.errstate(divide="ignore"):
                log_weights = np.log(np.asarray(weights, np.float64))
        self._x = _frozen(np.array(x, np.float64, order="C"))
        self._log_weights = None if log_weights is None else np.array(log_weights, np.float64)

    @classmethod
    def _adopt(cls, x: Floats, log_weights: Floats | None) -> Self:
        """Take over the engine's arrays, with no copy and no check."""
        cloud = cls.__new__(cls)
        cloud._x, cloud._log_weights = _frozen(x), log_weights
        return cloud

    def __len__(self) -> int:
        return len(self._x)

    @property
    def x(self) -> Floats:
        return self._x

    @cached_property
    def log_weights(self) -> Floats:
        given = np.zeros(len(self)) if self._log_weights is None else self._log_weights
        shifted = given - given.max()
        return _frozen(shifted - np.log(np.exp(shifted).sum()))

    @cached_property
    def weights(self) -> Floats:
        return _frozen(np.exp(self.log_weights))

    @property
    def mean(self) -> Any:
        return self.x[0] + self.weights @ (self.x - self.x[0])

    @property
    def var(self) -> Any:
        return self.weights @ (self.x - self.mean) ** 2

    @property
    def cov(self) -> Floats:
        centred = (self.x - self.mean).reshape(len(self), -1)
        return (centred.T * self.weights) @ centred

    @property
    def ess(self) -> float:
        return float(1 / (self.weights @ self.weights))

    def quantile(self, q: Any) -> Any:
        return np.quantile(self.x, q, axis=0, weights=self.weights, method="inverted_cdf")

    def expect(self, f: Callable[..., Any]) -> Any:
        return self.weights @ np.array([f(particle) for particle in self.x], np.float64)

    def resample(self, method: str = "systematic", seed: int | None = None) -> "Cloud":
        points = (np.arange(len(self)) + np.random.default_rng(seed).random()) / len(self)
        totals = np.cumsum(self.weights)
        return self._adopt(self.x[np.searchsorted(totals / totals[-1], points, "right")], None)
