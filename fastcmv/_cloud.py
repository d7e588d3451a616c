"""A weighted cloud of particles."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fastcmv import kernels
from fastcmv._data.numbers import as_floats, read_only
from fastcmv._numba.arrays import Floats

_METHODS = ("systematic", "stratified", "multinomial", "residual")


def _frozen(value: Any) -> Any:
    """An array made read-only, or anything else as it is."""
    return read_only(value) if isinstance(value, np.ndarray) else value


class Cloud:
    """N particles ``x``, of shape (N,) or (N, d), with weights: a law that never changes.

    Give ``weights``, or ``log_weights``, or neither for equal weights. They need not be normalised.

    >>> cloud = Cloud([5, 0, 2], [1, 6, 3])
    >>> round(cloud.mean, 12), cloud.quantile(0.9)
    (1.1, 2.0)
    """

    x: Floats
    names: tuple[str, ...] | None = None  # of the components, if a model gave them
    _log_weights: Floats | None  # unnormalised; None if they are equal

    def __init__(
        self,
        x: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        log_weights: ArrayLike | None = None,
    ) -> None:
        from fastcmv._kernels import checks  # here, so that a run's result does not load them

        if weights is not None and log_weights is not None:
            raise ValueError("give weights or log_weights, not both")
        points = checks.checked_points(as_floats(x, "x"), "x").copy()
        state: dict[str, Any] = {"x": points, "_log_weights": None}
        if weights is not None:
            given = checks.weights_for(len(points), as_floats(weights, "weights"), "weights")
            with np.errstate(divide="ignore"):
                state.update(weights=given / given.sum(), _log_weights=np.log(given))
        elif log_weights is not None:
            given = checks.checked_log_weights(as_floats(log_weights, "log_weights"), "log_weights")
            checks.check_length(given, "log_weights", len(points))
            state.update(_log_weights=given.copy())
        self.__setstate__(state)

    @classmethod
    def _adopt(cls, x: Floats, log_weights: Floats | None) -> Self:
        """Take over arrays that nothing else will write to, with no copy and no check."""
        cloud = cls.__new__(cls)
        vars(cloud).update(x=read_only(x), _log_weights=log_weights)
        return cloud

    def named(self, names: tuple[str, ...]) -> Self:
        """The same cloud, with names for the axes of its plots."""
        cloud = type(self).__new__(type(self))
        vars(cloud).update(vars(self), names=names)
        return cloud

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: _frozen(value) for name, value in state.items()})

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a Cloud never changes: make a new one in place of setting {name}")

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"a Cloud never changes, so {name} cannot be deleted")

    def __len__(self) -> int:
        return len(self.x)

    def __repr__(self) -> str:
        kind = "equally weighted" if self._log_weights is None else "weighted"
        return f"<Cloud of shape {self.x.shape}, {kind}>"

    @cached_property
    def weights(self) -> Floats:
        """The weights, which sum to one."""
        if self._log_weights is None:
            return read_only(np.full(len(self), 1 / len(self)))
        return read_only(kernels.normalize_log_weights(self._log_weights))

    @cached_property
    def log_weights(self) -> Floats:
        """The logarithms of `weights`, finite even where a weight rounds to zero."""
        if self._log_weights is None:
            return read_only(np.full(len(self), -np.log(len(self))))
        logs = self._log_weights - self._log_weights.max()
        logs += np.log(self.weights.max())
        return read_only(logs)

    @property
    def _unequal_weights(self) -> Floats | None:
        """The weights as the kernels take them: None if they are equal."""
        return None if self._log_weights is None else self.weights

    @cached_property
    def mean(self) -> Any:
        """A number, or one for each component."""
        return _frozen(kernels.weighted_mean(self.x, self._unequal_weights))

    @cached_property
    def var(self) -> Any:
        """The variance of the cloud as a law, with no correction for the sample's size."""
        return _frozen(kernels.weighted_variance(self.x, self._unequal_weights))

    @cached_property
    def cov(self) -> Floats:
        """The (d, d) covariance matrix. A scalar cloud has d = 1."""
        return read_only(kernels.weighted_covariance(self.x, self._unequal_weights))

    @cached_property
    def ess(self) -> float:
        """The effective sample size, 1 / Σ w²."""
        if self._log_weights is None:
            return float(len(self))
        return kernels.effective_sample_size(self.weights)

    def quantile(self, q: ArrayLike) -> Any:
        """The smallest value whose distribution function reaches ``q``, a number or a sequence.

        A vector cloud gives one for each component, along the last axis.
        """
        if self.x.ndim == 1:
            return kernels.weighted_quantile(self.x, q, self._unequal_weights)
        columns = [kernels.weighted_quantile(x, q, self._unequal_weights) for x in self.x.T]
        return np.stack(columns, axis=-1)

    def expect(self, f: Callable[..., Any]) -> Any:
        """The weighted mean of ``f(x)``, which takes one particle and gives a number or several.

        In a vector cloud ``x[0]`` is the particle's first component. Particles of zero weight are
        left out. ``f`` is compiled like a model's functions; if it cannot be, it runs in Python.
        """
        from fastcmv._measure.evaluate import evaluate  # here, so that a Cloud needs no compiler

        alive = self.weights > 0
        values = evaluate(f, self.x[alive])
        rows = values.reshape(len(values), -1)
        finite = np.isfinite(rows).all(axis=1)
        if not finite.all():
            row = np.flatnonzero(alive)[finite.argmin()]
            raise ValueError(f"f(x) is not finite at row {row}, where x is {self.x[row]}")
        means = kernels.weighted_mean(rows, self.weights[alive])
        return means.reshape(values.shape[1:]) if values.ndim > 1 else float(means[0])

    def resample(self, method: str = "systematic", seed: int | None = None) -> "Cloud":
        """N equally weighted particles drawn from this cloud.

        ``method`` is "systematic", "stratified", "multinomial" or "residual".

        ``seed`` is an integer, or None for a fresh one.
        """
        if method not in _METHODS:
            raise ValueError(f"method must be one of {', '.join(_METHODS)}; got {method!r}")
        ancestors = getattr(kernels, f"{method}_resample")(self.weights, seed)
        return self._adopt(self.x.take(ancestors, axis=0), None)

    def plot(self, *args: Any, **kwargs: Any) -> Any:
        """A picture of the particles; see `plot.cloud`."""
        from fastcmv import plot

        return plot.cloud(self, *args, **kwargs)
