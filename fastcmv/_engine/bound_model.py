"""Compile a model's parts for one kind of run, and hold each to its shape. Nothing broadcasts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastcmv._compiler.binding import Bound, Example, bind, fills_any_length
from fastcmv._compiler.frame import Argument, Generator, Shape, Slot
from fastcmv._compiler.function import UserFunction
from fastcmv._errors import ModelError
from fastcmv._kernels.random import Purpose
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats

Part = Bound | Floats  # compiled, or constant
_LONGEST_OUT = 256  # the most that is tried where nothing says how long `out` is
_AT_SAMPLE_TIME = ("log_density", "sample")
_GENERATORS = {
    "transition": Generator(Purpose.MOVE_RNG),
    "after_step": Generator(Purpose.AFTER_STEP_RNG),
    "sample": Generator(Purpose.SAMPLE, "row"),
}


class Parts:
    """``known`` holds ``x``, ``m``, ``p``, ``c`` and ``y`` as they are during a move."""

    def __init__(self, model: Model, known: Mapping[str, Any], example: Example) -> None:
        self._model, self._known, self._example = model, known, example
        self.state: Shape = known["x"].shape
        self.components: int = known["x"].size
        self.bound: list[Bound] = []  # all that have been made

    def _bind(self, name: str, out_shapes: Sequence[Shape] = ()) -> Part | None:
        given, cells = self._model.parts.get(name), self._model.cells
        if cells is not None and name == "sensor" and given is None:
            given = UserFunction(name, 0.0, ())
        if not isinstance(given, UserFunction):
            return given
        available: dict[str, Argument] = {
            **self._known,
            "t": Slot("start"),
            "dt": Slot("dt"),
            "z": Slot("z", self.state),
            "previous": Slot("previous", self.state),
        }
        if cells is not None:
            available["u"] = Slot("point", cells.points.shape[1:])
        if name in _GENERATORS:
            available["rng"] = _GENERATORS[name]
        if name in _AT_SAMPLE_TIME:
            inputs = self._known["c"]
            now = tuple(slot._replace(field="inputs_now") for slot in inputs.slots)
            available |= {"t": Slot("now"), "c": inputs._replace(slots=now)}
        if name == "log_density":
            available["y"] = self._known["y"]._replace(field="sample")
        self.bound.append(bind(given, available, self._example, out_shapes))
        return self.bound[-1]

    def _shaped(self, name: str, shapes: Sequence[Shape], wanted: str, out: Any = None) -> Any:
        part = self._bind(name, out or shapes[:1])
        if part is not None and part.shape not in shapes:
            raise _wrong_shape(name, wanted, part)
        return part

    def like_state(self, name: str) -> Part | None:
        """The drift, ``transition`` or ``after_step``."""
        wanted = f"shape {self.state}, that of the state"
        return self._shaped(name, [self.state, *_vector(self.components)], wanted)

    def log_density(self) -> Bound | None:
        return self._shaped("log_density", _vector(1), "one number, shape ()")

    def transition_log_density(self) -> Bound | None:
        """Of the new state ``x``, given ``previous``."""
        return self._shaped("transition_log_density", _vector(1), "one number, shape ()")

    def diffusion(self) -> Part | None:
        d = self.components
        widths = [d, *range(1, _LONGEST_OUT)] if self._model.names("diffusion", "out") else []
        part = self._bind("diffusion", [self.state, *((d, width) for width in widths)])
        if part is None or part.shape in _vector(d) or part.shape[:-1] == (d,):
            return part
        wanted = f"shape {self.state} for independent noises, or ({d}, m) for a matrix"
        raise _wrong_shape("diffusion", wanted, part)

    def sensor(self, channels: int) -> Part | None:
        wanted = f"a number for each channel of the observations, shape {_vector(channels)[0]}"
        return self._shaped("sensor", _vector(channels), wanted)

    def sensor_noise(self, channels: int) -> Part | None:
        part = self._bind("sensor_noise")
        if part is None or part.shape in ((), (channels,)):
            return part
        if len(part.shape) == 2 and part.shape[1] >= part.shape[0] == channels:
            return part
        wanted = f"shape (), ({channels},), or ({channels}, r) with r >= {channels}"
        raise _wrong_shape("sensor_noise", wanted, part)

    def common_diffusion(self, sources: int) -> Part | None:
        d = self.components
        shapes = [*(_vector(d * sources) if 1 in (d, sources) else ()), (d, sources)]
        wanted = f"shape {(d, sources) if sources > 1 else self.state}: a row for each component "
        wanted += "of the state, and a column for each channel's noise"
        return self._shaped("common_diffusion", shapes, wanted, shapes)

    def on_cells(self, cells: int) -> tuple[Bound, Bound | None, Part]:
        """The sensor, which may be zero, the common diffusion and the noise."""
        sensor = self._shaped("sensor", _vector(1), "one number at the point u, shape ()")
        common = self.like_state("common_diffusion")
        noise = self._shaped("sensor_noise", [(), (cells,)], f"shape () or ({cells},)")
        assert common is None or isinstance(common, Bound)
        return sensor, common, np.ones(()) if noise is None else noise

    def sample(self, channels: int) -> Bound | None:
        return self._shaped("sample", _vector(channels), f"shape {_vector(channels)[0]}")

    def observed_shape(self) -> Shape:
        """The shape of one observation, as far as the model alone tells it."""
        if self._model.cells is not None:
            return (len(self._model.cells),)
        noise = self._bind("sensor_noise")
        if noise is not None and noise.shape:
            return noise.shape[:1]
        lengths = range(1, _LONGEST_OUT)
        for name in ("sensor", "sample"):
            if (part := self._bind(name, [(length,) for length in lengths])) is None:
                continue
            if len(part.shape) > 1:
                raise _wrong_shape(name, "one number or k", part)
            if self._model.names(name, "out") and fills_any_length(part, self._example):  # type: ignore[arg-type]
                raise ModelError(f"{name} fills an out of any length; give simulate channels=")
            return part.shape
        d = self.components
        part = self._bind("common_diffusion", [self.state, *((d, length) for length in lengths)])
        return () if part is None or part.size == d else part.shape[-1:]


def redirected(bound: Bound, **slots: Slot) -> Bound:
    """The same compiled function, with some arguments read from elsewhere."""
    return bound._replace(arguments=tuple((k, slots.get(k, v)) for k, v in bound.arguments))


def _vector(length: int) -> list[Shape]:
    return [(), (1,)] if length == 1 else [(length,)]


def _wrong_shape(name: str, wanted: str, part: Part) -> ModelError:
    return ModelError(f"{name} must give {wanted}, but gives shape {part.shape}")
