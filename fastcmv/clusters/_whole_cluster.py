"""Calls a function of the whole cluster for each particle's labelling.

Its arrays differ in length between particles, so it cannot run in a tile loop.
"""

import functools
from typing import Any

import numba
import numpy as np

from fastcmv._compiler.binding import raised_by
from fastcmv._compiler.frame import Slot
from fastcmv._compiler.function import UserFunction
from fastcmv._compiler.names import by_name
from fastcmv._compiler.vectorize import vectorized
from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import OPTIONS, kernel
from fastcmv._numba.threads import chunk_range, parallel_for, reserve_threads
from fastcmv.clusters._evaluation import bind_number, require_intensity
from fastcmv.clusters._models import ClusterModel

_LONG = 64  # the compiler passes a vector of this length as an array, whose length may then vary
_jit = numba.njit(**OPTIONS)


@kernel
def _gather(labels: Any, times: Floats, marks: Any, now: float, cluster: Any, ages: Floats) -> int:
    """Copy the members' marks and ages to the front. ``marks`` and ``cluster`` are flat."""
    size, components = 0, marks.size // max(times.size, 1)
    for j in range(times.size):
        ages[size] = now - times[j]
        for k in range(components):
            cluster[size * components + k] = marks[j * components + k]
        size += labels[j]
    return size


def _picker(positions: tuple[int, ...]) -> Any:
    """A compiled function that takes these items of a tuple."""
    if not positions:
        return _jit(lambda values: ())
    position, rest = positions[0], _picker(positions[1:])
    return _jit(lambda values: (values[position],) + rest(values))  # noqa: RUF005


@functools.cache
def _loop(function: UserFunction) -> tuple[Any, list[str]]:
    """The compiled loop, and the names of the arguments that all particles share."""
    own = [name for name in ("cluster", "ages") if function.names(name)]
    shared = [name for name in function.arguments if name not in own]
    order = {name: i for i, name in enumerate(["cluster", "ages", *shared])}
    pick, compiled = (
        _picker(tuple(map(order.__getitem__, function.arguments))),
        vectorized(function).dispatcher,
    )

    @_jit
    def some(part: int, parts: int, labels: Any, history: Any, given: Any, out: Floats) -> None:
        times, marks, now = history
        cluster, ages = np.empty_like(marks), np.empty_like(times)
        source, flat = marks.reshape(-1), cluster.reshape(-1)
        start, stop = chunk_range(part, parts, out.size)
        for i in range(start, stop):
            size = _gather(labels[i], times, source, now, flat, ages)
            out[i] = compiled(*pick((cluster[:size], ages[:size]) + given))  # noqa: RUF005

    return _jit(lambda threads, arguments: parallel_for(some, threads, arguments)), shared


class ClusterFunction:
    """``intensity`` or ``intensity_total``, compiled for marks of one shape."""

    def __init__(self, model: ClusterModel, name: str, shape: tuple[int, ...]) -> None:
        slots = {
            "u": Slot("point", (_LONG,) if shape else ()),
            "dt": Slot("dt"),
            "cluster": Slot("point", (_LONG, *shape)),
            "ages": Slot("point", (_LONG,)),
        }
        self.function = function = model.parts[name]
        kinds = zip(function.arguments, bind_number(model, name, slots).kinds, strict=True)
        self._vectors = {name for name, kind in kinds if name in slots and hasattr(kind, "ndim")}
        self._run, self._shared = _loop(function)
        self._values = vectorized(function).defaults
        if model.params or "p" not in self._values:
            self._values = self._values | {"p": by_name(model.params)}

    def __call__(
        self, labels: Any, times: Floats, marks: Floats, now: float, **given: Any
    ) -> Floats:
        """The value for each row of ``labels``, whose first columns go with these events."""
        values = self._values | {
            name: np.array(value, ndmin=1) if name in self._vectors else float(value)
            for name, value in given.items()
            if self.function.names(name)
        }
        shared, out = tuple(values[name] for name in self._shared), np.empty(len(labels))
        try:
            with reserve_threads(len(labels) * (1 + len(times))) as threads:
                self._run(threads, (labels, (times, marks, float(now)), shared, out))
        except Exception as error:
            raise raised_by(self.function.name, error) from error
        require_intensity(self.function.name, out, lambda _: f" at time {now}")
        return out


def exposure(total: ClusterFunction, labels: Any, *history: Any, dt: float) -> Floats:
    """The intensity's integral over marks and over the next ``dt``."""
    values = total(labels, *history, dt=dt)
    return values if total.function.names("dt") else values * dt
