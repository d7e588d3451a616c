"""The parameters to estimate: as one vector, the box that it lies in, and their estimates."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, Generic, TypeVar

import numpy as np

from fastcmv._model import Model
from fastcmv._numba.arrays import Floats

AnyModel = TypeVar("AnyModel")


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
    """Bounds, with a map onto them from all of space, under which steps are relative.

    A coordinate is the logit between two bounds, the log of the distance to a single one, or the
    inverse sinh where there is none.
    """

    def __init__(self, free: Free, lower: Floats, upper: Floats, argument: str) -> None:
        for label, value, low, high in zip(free.labels, free.start, lower, upper, strict=True):
            if not low < high:
                raise ValueError(f"{argument} for {label} need low < high, not ({low}, {high})")
            if not (low <= value <= high and math.isfinite(value)):
                raise ValueError(
                    f"the model's {label} = {value} is the start, but lies outside its {argument}, "
                    f"({low}, {high}); choose another with model.with_params"
                )
        self.lower = lower
        self.upper = upper
        self._below = np.isfinite(lower)
        self._above = np.isfinite(upper)
        self._both = self._below & self._above
        self._none = ~(self._below | self._above)
        self.size = np.where(free.start == 0, 1.0, np.abs(free.start))
        # A start on a bound has an infinite coordinate, so it moves a little way in.
        margin = 0.1 * np.minimum(self.size, upper - lower)
        self.start = free.start + margin * (free.start == lower) - margin * (free.start == upper)

    def first_guess(self) -> tuple[Floats, Floats]:
        """The start in the unbounded coordinates, and steps of about the start's own size."""
        gaps = np.where(
            [self._below, self._above], [self.start - self.lower, self.upper - self.start], 1
        )
        u = np.where(self._none, np.arcsinh(self.start / self.size), np.log(gaps[0] / gaps[1]))
        return u, np.minimum(1.0, np.maximum(self.size, 1.0) / self.slope(u))

    def point(self, u: Floats) -> Floats:
        """The parameters at the unbounded coordinates ``u``, which may have leading axes."""
        with np.errstate(all="ignore"):
            grown = np.exp(u)
            width = self.upper - self.lower
            x = np.where(self._below, self.lower + grown, self.upper - 1 / grown)
            x = np.where(self._both, self.lower + width / (1 + 1 / grown), x)
            return np.where(self._none, self.size * np.sinh(u), x).clip(self.lower, self.upper)

    def slope(self, u: Floats) -> Floats:
        """The derivative of `point`."""
        with np.errstate(all="ignore"):
            slope = np.exp(np.where(self._below, u, -u))
            slope = np.where(self._both, (self.upper - self.lower) / (2 + 2 * np.cosh(u)), slope)
            return np.where(self._none, self.size * np.cosh(u), slope)
