"""Compiles a cluster model's functions, and evaluates them.

Functions of one or two events run in a vector loop over a tile of events (`Evaluator`). A function
of the whole cluster takes arrays whose length differs between particles, so it is called once for
each particle (`ClusterFunction`).
"""

import functools
from collections.abc import Mapping
from typing import Any

import numba
import numpy as np

from fastcmv._compiler.binding import Bound, bind, raised_by
from fastcmv._compiler.frame import Argument, Bundle, Frame, Scope, Slot, TileLoop
from fastcmv._compiler.function import UserFunction
from fastcmv._compiler.loops import FAILURE_WORDS, naming_the_function, tile_loop
from fastcmv._compiler.names import by_name
from fastcmv._compiler.vectorize import vectorized
from fastcmv._errors import ModelError
from fastcmv._numba.arrays import Floats, aligned_zeros
from fastcmv._numba.jit import OPTIONS, kernel
from fastcmv._numba.structs import Struct
from fastcmv._numba.threads import chunk_range, parallel_for, reserve_threads
from fastcmv.clusters._events import EventWindow, as_rows, name_rows
from fastcmv.clusters._models import ClusterModel, PointProcess

TILE = 256  # events in one vector loop: more spreads its overhead, and fewer skips anchors sooner
NEARLY_NO_EVENTS = 1e-9  # an expected count that is 0 but for rounding
_OF_ONE_MARK = ("noise", "start", "noise_total", "start_total", "follow_total", "end")
_LONG = 64  # the compiler passes a vector of this length as an array, whose length may then vary
_jit = numba.njit(**OPTIONS)


class _Evaluation(Struct):
    """Holds a compiled loop, so that a kernel can call it."""

    loop: TileLoop


@kernel
def _run(evaluation: _Evaluation, frame: Frame, out: Floats) -> None:
    """Read the marks and ages in ``frame``, and write a row of ``out`` for each function."""
    evaluation.loop(frame, out)


def bind_number(model: PointProcess, name: str, slots: Mapping[str, Argument]) -> Bound:
    """Compile one of the model's functions, which must return one number."""
    shapes = {key: np.shape(value) for key, value in model.params.items()}
    bound = bind(model.parts[name], {**slots, "p": Bundle.packed("params", shapes)}, lambda _: 0.0)
    if bound.shape:
        raise ModelError(f"{name} must return one number, but returns shape {bound.shape}")
    return bound


def new_frame(model: PointProcess, components: int) -> Frame:
    """A frame whose ``x`` holds marks and whose ``z`` holds ages."""
    params = np.concatenate([np.zeros(0), *map(np.ravel, model.params.values())])
    return Frame(
        scope=Scope(params=params, explains=True),
        x=aligned_zeros(components, TILE),
        z=aligned_zeros(1, TILE),
        failure=np.zeros(FAILURE_WORDS, np.int64),
    )


def require_intensity(name: str, values: Floats, where: Any = lambda _: "") -> None:
    """Refuse a result that is negative, NaN or infinite. ``where`` describes its position."""
    if not (valid := (values >= 0) & (values < np.inf)).all():
        at = int(valid.argmin())
        raise ModelError(f"{name} must be finite and 0 or more, but is {values[at]}{where(at)}")


class Evaluator:
    """Evaluates every function that needs one mark at most, as ``u`` or as ``parent``."""

    def __init__(self, model: PointProcess, shape: tuple[int, ...]) -> None:
        self._names = [name for name in _OF_ONE_MARK if name in model.parts]
        slots = {"u": Slot("x", shape), "parent": Slot("x", shape), "age": Slot("z")}
        functions = tuple(bind_number(model, name, slots) for name in self._names)
        self._loop = _Evaluation(loop=tile_loop(functions, TILE))
        self._frame = new_frame(model, *(shape or (1,)))
        self._out = aligned_zeros(len(self._names), TILE)

    def __call__(self, features: Floats, ages: Floats) -> dict[str, Floats]:
        """Each function's values, by its name, for events with these marks and ages."""
        frame = self._frame
        values = np.empty((len(self._names), len(ages)))
        with naming_the_function([frame]):
            for first in range(0, len(ages), TILE):
                tile = slice(first, first + TILE)
                lanes = len(ages[tile])
                frame.lanes = lanes
                frame.x[:, :lanes] = as_rows(features)[tile].T
                frame.z[0, :lanes] = ages[tile]
                _run(self._loop, frame, self._out)
                values[:, tile] = self._out[:, :lanes]
        return dict(zip(self._names, values, strict=True))

    def constants(self, features: Floats) -> dict[str, float]:
        """The values that depend on no mark, checked. ``features`` may hold any events."""
        one = features[:1] if len(features) else np.zeros((1, *features.shape[1:]))
        values = self(one, np.zeros(1))
        found = {
            name: values[name] for name in ("noise_total", "start_total", "end") if name in values
        }
        for name, value in found.items():
            require_intensity(name, value)
        if found.get("end", 0) > 1:
            raise ModelError(f"end is a probability, but is {found['end'][0]}")
        return {name: float(value[0]) for name, value in found.items()}

    def at_events(self, features: Floats, window: EventWindow) -> dict[str, Floats]:
        """The checked values at events in time order, with their ages at the window's end."""
        values = self(features, window.end - window.times)
        for name in ("noise", "start", "follow_total"):
            if name in values:
                require_intensity(name, values[name], lambda i: f" in row {window.order[i]}")
        if (rows := window.order[values["noise"] == 0]).size:
            raise ModelError(
                f"noise must be positive at every event, but is 0 in {name_rows(rows)}; add a "
                "small constant to it"
            )
        return values


@kernel
def _gather(labels: Any, times: Floats, marks: Any, now: float, cluster: Any, ages: Floats) -> int:
    """Write the marks and ages of the members into ``cluster`` and ``ages``; return their number.

    ``labels`` is 1 for a member and 0 for noise. ``marks`` and ``cluster`` are flat.
    """
    size = 0
    components = marks.size // max(times.size, 1)
    for j in range(times.size):
        ages[size] = now - times[j]
        for k in range(components):
            cluster[size * components + k] = marks[j * components + k]
        size += labels[j]  # with no branch: the next event overwrites one that is no member
    return size


def _item_getter(positions: tuple[int, ...]) -> Any:
    """A compiled function that takes these items of a tuple."""
    if not positions:
        return _jit(lambda values: ())
    position = positions[0]
    rest = _item_getter(positions[1:])
    return _jit(lambda values: (values[position],) + rest(values))  # noqa: RUF005


@functools.cache
def _particle_loop(function: UserFunction) -> tuple[Any, list[str]]:
    """The compiled loop, and the names of the arguments that all particles share."""
    own = [name for name in ("cluster", "ages") if function.names(name)]
    shared = [name for name in function.arguments if name not in own]
    order = {name: i for i, name in enumerate(["cluster", "ages", *shared])}
    pick = _item_getter(tuple(map(order.__getitem__, function.arguments)))
    compiled = vectorized(function).dispatcher

    @_jit
    def run_chunk(
        part: int, parts: int, labels: Any, history: Any, given: Any, out: Floats
    ) -> None:
        times, marks, now = history
        cluster = np.empty_like(marks)
        ages = np.empty_like(times)
        source = marks.reshape(-1)
        flat = cluster.reshape(-1)
        start, stop = chunk_range(part, parts, out.size)
        for i in range(start, stop):
            size = _gather(labels[i], times, source, now, flat, ages)
            out[i] = compiled(*pick((cluster[:size], ages[:size]) + given))  # noqa: RUF005

    return _jit(lambda threads, arguments: parallel_for(run_chunk, threads, arguments)), shared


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
        self._run, self._shared = _particle_loop(function)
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
        shared = tuple(values[name] for name in self._shared)
        out = np.empty(len(labels))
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
