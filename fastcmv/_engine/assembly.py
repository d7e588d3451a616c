"""Lay out a model's motion and its path of observations for the compiled step."""

from typing import TypeVar

import numpy as np

from fastcmv._compiler.binding import Bound
from fastcmv._engine.bound_model import Part, Parts
from fastcmv._engine.coefficients import Coefficient, loop_address
from fastcmv._engine.path import Path
from fastcmv._engine.path_noise import prepare_path
from fastcmv._engine.path_weights import take_in_path
from fastcmv._engine.run import Motion, Run
from fastcmv._engine.schemes.assumptions import require_assumptions
from fastcmv._measure.particles import Worker
from fastcmv._model import Model
from fastcmv._numba.structs import address_of

AnyPath = TypeVar("AnyPath", bound=Path)


class Assembly:
    """Gathers the coefficients that vary between particles into one loop, and counts its rows."""

    def __init__(self, model: Model, parts: Parts, tile_size: int, scheme: str) -> None:
        self.model, self.parts, self.tile_size, self.scheme = model, parts, tile_size, scheme
        self._varying: list[Bound] = []
        self.scratch_rows = self.point_size = 0

    def rows(self, count: int) -> int:
        self.scratch_rows += count
        return self.scratch_rows - count

    def coefficient(
        self, part: Part | None, rows: int, columns: int = 1, *, in_tile: bool = False
    ) -> Coefficient:
        if part is None:
            return Coefficient(uniform=np.zeros((rows, 1)))
        coefficient = Coefficient(rows=rows, columns=columns)
        if not isinstance(part, Bound):
            coefficient.uniform = part.reshape(-1, 1).copy()
        elif part.varies or in_tile:
            coefficient.varies, coefficient.first = True, self.rows(part.size)
            self._varying.append(part)
        else:
            coefficient.uniform, coefficient.loop = (
                np.zeros((part.size, 1)),
                loop_address((part,), 1),
            )
        return coefficient

    def motion(self) -> Motion:
        parts, d = self.parts, self.parts.components
        diffusion = parts.diffusion()
        matrix = diffusion is not None and len(diffusion.shape) == 2
        motion = Motion(
            drift=self.coefficient(parts.like_state("drift"), d),
            diffusion=self.coefficient(diffusion, d, diffusion.shape[1] if matrix else d),  # type: ignore[union-attr]
            transition=self.coefficient(parts.like_state("transition"), d, in_tile=True),
            transition_z=self.model.names("transition", "z"),
            after_step=self.loop(parts.like_state("after_step")),
            after_step_z=self.model.names("after_step", "z"),
            refinement=1,
        )
        motion.diffusion.diagonal = not matrix
        return motion

    def path(self, kind: str, channels: int) -> Path:
        """Cells and schemes are imported only by the runs that use them."""
        if self.scheme != "euler":
            require_assumptions(self.model, self.scheme, kind)
        if kind == "samples":
            self.scratch_rows = max(self.scratch_rows, channels)  # for `sample`
            return Path(sensor=Coefficient())
        if self.model.cells is not None:
            from fastcmv._engine.white_noise.layout import cell_path

            return cell_path(self, self.model.cells, channels)
        sensor = self.parts.sensor(channels)
        if self.scheme != "euler" and isinstance(sensor, Bound):  # on a constant they all agree
            from fastcmv._engine.schemes.layout import scheme_path

            return scheme_path(self, sensor)
        coefficient = self.coefficient(sensor, channels)
        path = self.noisy_path(Path, channels)
        path.sensor = coefficient
        if self.model.has("sensor", "common_diffusion"):
            path.take_in = address_of(take_in_path, Run._numba_type_, Worker._numba_type_)
            path.first_row = self.rows(channels)
        return path

    def noisy_path(self, path_class: type[AnyPath], channels: int) -> AnyPath:
        """A path with all that concerns its noise, and no sensor yet."""
        parts = self.parts
        noise = parts.sensor_noise(channels)
        noise = np.ones(()) if noise is None else noise
        blocks, height, width = (1, *noise.shape) if len(noise.shape) == 2 else (channels, 1, 1)
        common = parts.common_diffusion(blocks * width)
        path = path_class(
            prepare=address_of(prepare_path, Run._numba_type_),
            common=self.coefficient(common, parts.components, blocks * width),
            noise=self.coefficient(noise, channels),
            carry=np.zeros((0, 0, 0)),
            gain=np.zeros((blocks, height, width)),
            hidden=np.zeros((blocks, width, width)),
            matrices=np.zeros((3, height, height)),
            **{name: np.zeros((blocks, height, height)) for name in _SQUARE},
        )
        path.factors = path.noise.uniform.reshape(-1, height, width)
        return path

    def loop(self, function: Part | None) -> int:
        """A loop of its own, which fills scratch from the first row."""
        return loop_address((function,), self.tile_size, True) if isinstance(function, Bound) else 0

    def coefficients_loop(self) -> int:
        return loop_address(tuple(self._varying), self.tile_size, True)


_SQUARE = ("rest", "precision", "pull", "jitter")
