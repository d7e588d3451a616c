"""The parameters to estimate: as one vector, the box that it lies in, and their estimates."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, Generic, TypeVar

import numpy as np

from fastcmv._model import Model
from fastcmv._numba.arrays import Floats

AnyModel = TypeVar("AnyModel")

ON_BOUND = 300.0  # the logit or logarithm from which a parameter is on its bound, short of overflow


@dataclasses.dataclass(eq=False, kw_only=True)
class Estimate(Generic[AnyModel]):
    """What every fit by maximum likelihood gives, of a filter's model or of a cluster model."""

    params: dict[str, Any]  # the estimates, by name
    model: AnyModel  # with those values
    log_likelihood: float  # at the estimates
    at_bound: dict[str, str]  # "lower" or "upper", for each number that a bound holds back
    converged: bool
    runs: int  # evaluations of the likelihood


def name_bounds(labels: Iterable[str], sides: Iterable[float]) -> dict[str, str]:
    """`Estimate.at_bound`. A side is negative on a lower bound, positive on an upper, else 0."""
    pairs = zip(labels, sides, strict=True)
    return {label: "lower" if side < 0 else "upper" for label, side in pairs if side}


def digits(value: float, error: float) -> int:
    """The significant digits that show a value down to a tenth of its error, and at least 5."""
    ratio = abs(value) / error if error > 0 else 0.0
    return min(17, 2 + math.ceil(math.log10(ratio))) if ratio > 1e3 else 5


class Free:
    """The parameters that ``given`` names, laid end to end in its order."""

    def __init__(self, model: Model, given: Any, argument: str) -> None:
        known = ", ".join(model.params) or "none"
        if not isinstance(given, Mapping) or not given:
            raise ValueError(f"{argument} must be a dict by the model's parameters ({known})")
        if unknown := [name for name in given if name not in model.params]:
            raise ValueError(f"{argument} names {unknown[0]!r}, but the model's params are {known}")
        self.shapes = {name: np.shape(model.params[name]) for name in given}
        self.start = self.join(model.params)
        self.labels = [
            f"{name}{list(at) or ''}"
            for name, shape in self.shapes.items()
            for at in np.ndindex(shape)
        ]
        if not self.labels:
            raise ValueError(f"{argument} names only empty arrays, so nothing is free")

    def join(self, values: Mapping[str, Any]) -> Floats:
        """One vector. A number stands for every entry of an array."""
        parts = [np.broadcast_to(values[name], shape) for name, shape in self.shapes.items()]
        return np.concatenate(parts, axis=None, dtype=float)

    def split(self, vectors: Floats) -> dict[str, Any]:
        """The last axis by name, each in its parameter's shape."""
        values = {}
        first = 0
        for name, shape in self.shapes.items():
            stop = first + math.prod(shape)
            part = vectors[..., first:stop].reshape((*vectors.shape[:-1], *shape))
            first = stop
            values[name] = part.copy() if part.ndim else part.item()
        return values


class Box:
    """Bounds, with a map onto them from all of space, whose coordinates are called ``u``.

    A coordinate is the logit between two bounds, the log of the distance to a single one, or the
    parameter itself where there is none. Each is zero at the start, so that no digits are lost to
    a large offset or to far bounds.

    Args:
        circular: marks the angles. They have no bound in ``u``, and wrap around into the box.
    """

    def __init__(
        self, free: Free, lower: Floats, upper: Floats, argument: str, circular: Any = False
    ) -> None:
        self.circular = np.broadcast_to(circular, lower.shape).astype(bool)
        self.lower = lower
        self.upper = upper
        start = self._wrapped(free.start)
        for label, value, low, high in zip(free.labels, start, lower, upper, strict=True):
            if not low < high:
                raise ValueError(f"{argument} for {label} need low < high, not ({low}, {high})")
            if not (low <= value <= high and math.isfinite(value)):
                raise ValueError(
                    f"the model's {label} = {value} is the start, but lies outside its {argument}, "
                    f"({low}, {high}); choose another with model.with_params"
                )
        self.linear = self.circular | (np.isinf(lower) & np.isinf(upper))
        size = np.where(start == 0, 1.0, np.abs(start))
        # A start on a bound has an infinite coordinate, so it moves a little way in.
        margin = 0.1 * np.minimum(size, upper - lower)
        self.start = start + margin * (start == lower) - margin * (start == upper)
        # A first guess at a large change of each coordinate.
        self.reach = np.select([self.circular, self.linear], [(upper - lower) / 6, size], 1.0)
        self._below = np.where(self.linear, 1.0, self.start - lower)
        self._above = np.where(self.linear, 1.0, upper - self.start)
        self._slope_at_start = 1 / (1 / self._below + 1 / self._above)

    def point(self, u: Floats) -> Floats:
        """The parameters at the coordinates ``u``, which may have leading axes."""
        logit, upper_ratio = self._ratios(u)
        lower_ratio = upper_ratio * np.exp(logit)
        with np.errstate(all="ignore"):  # each is measured from the nearest of three anchors
            x = self.start + self._slope_at_start * np.expm1(logit) * upper_ratio
            near_lower = (lower_ratio < 0.5) & np.isfinite(self.lower)
            near_upper = (upper_ratio < 0.5) & np.isfinite(self.upper)
            x = np.where(near_lower, self.lower + self._below * lower_ratio * (u > -ON_BOUND), x)
            x = np.where(near_upper, self.upper - self._above * upper_ratio * (u < ON_BOUND), x)
        return self._wrapped(np.where(self.linear, self.start + u, x))

    def slope(self, u: Floats) -> Floats:
        """The derivative of `point`."""
        logit, upper_ratio = self._ratios(u)
        return np.where(self.linear, 1.0, self._slope_at_start * np.exp(logit) * upper_ratio**2)

    def _ratios(self, u: Floats) -> tuple[Floats, Floats]:
        """``u`` short of overflow, and the distance to the upper bound over that at the start."""
        logit = np.clip(u, -ON_BOUND, ON_BOUND)
        return logit, 1 / (self._slope_at_start * (1 / self._below + np.exp(logit) / self._above))

    def _wrapped(self, x: Floats) -> Floats:
        if not self.circular.any():
            return x
        with np.errstate(invalid="ignore"):
            angle = self.lower + (x - self.lower) % (self.upper - self.lower)
        return np.where(self.circular, angle, x)
