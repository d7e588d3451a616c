"""A model's functions of one event, compiled into a vector loop and run over many."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastcmv._compiler.binding import Bound, bind
from fastcmv._compiler.frame import Argument, Bundle, Frame, Scope, Slot, TileLoop
from fastcmv._compiler.loops import FAILURE_WORDS, naming_the_function, tile_loop
from fastcmv._errors import ModelError
from fastcmv._numba.arrays import Floats, aligned_zeros
from fastcmv._numba.jit import kernel
from fastcmv._numba.structs import Struct
from fastcmv.clusters._events import Window, as_rows, name_rows
from fastcmv.clusters._models import PointProcess

TILE = 256
_SINGLE = ("noise", "start", "noise_total", "start_total", "follow_total", "end")


class _Evaluation(Struct):
    loop: TileLoop


@kernel
def _run(evaluation: _Evaluation, frame: Frame, out: Floats) -> None:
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
        self._names = [name for name in _SINGLE if name in model.parts]
        slots = {"u": Slot("x", shape), "parent": Slot("x", shape), "age": Slot("z")}
        functions = tuple(bind_number(model, name, slots) for name in self._names)
        self._loop = _Evaluation(loop=tile_loop(functions, TILE))
        self._frame = new_frame(model, *(shape or (1,)))
        self._out = aligned_zeros(len(self._names), TILE)

    def __call__(self, features: Floats, ages: Floats) -> dict[str, Floats]:
        frame, values = self._frame, np.empty((len(self._names), len(ages)))
        with naming_the_function([frame]):
            for first in range(0, len(ages), TILE):
                tile = slice(first, first + TILE)
                lanes = frame.lanes = len(ages[tile])
                frame.x[:, :lanes], frame.z[0, :lanes] = as_rows(features)[tile].T, ages[tile]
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

    def at_events(self, features: Floats, window: Window) -> dict[str, Floats]:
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
