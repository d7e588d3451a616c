"""Lay out a model's motion and its path of observations for the compiled step."""

import numpy as np

from fastcmv.compiler.binding import Bound
from fastcmv.compiler.loops import tile_loop
from fastcmv.filtering.coefficients import Coefficient
from fastcmv.filtering.path import Path
from fastcmv.filtering.path_noise import prepare_path
from fastcmv.filtering.path_weights import take_in_path
from fastcmv.filtering.shapes import Part, Parts
from fastcmv.filtering.state import Motion, Run
from fastcmv.kernels.structs import address_of
from fastcmv.measure.particles import Worker
from fastcmv.model import Model


class Assembly:
    """Gathers the coefficients that vary between particles into one loop, and counts its rows."""

    def __init__(self, model: Model, parts: Parts, tile_size: int, scheme: str) -> None:
        if scheme != "euler":
            raise ValueError(f'scheme must be "euler", not {scheme!r}')
        self._model, self._parts, self._tile_size = model, parts, tile_size
        self._varying: list[Bound] = []
        self.scratch_rows = self.point_size = 0

    def _rows(self, count: int) -> int:
        self.scratch_rows += count
        return self.scratch_rows - count

    def _coefficient(
        self, part: Part | None, rows: int, columns: int = 1, *, in_tile: bool = False
    ) -> Coefficient:
        if part is None:
            return Coefficient(uniform=np.zeros((rows, 1)))
        coefficient = Coefficient(rows=rows, columns=columns)
        if not isinstance(part, Bound):
            coefficient.uniform = part.reshape(-1, 1).copy()
        elif part.varies or in_tile:
            coefficient.varies, coefficient.first = True, self._rows(part.size)
            self._varying.append(part)
        else:
            coefficient.uniform, coefficient.loop = np.zeros((part.size, 1)), tile_loop((part,), 1)
        return coefficient

    def motion(self) -> Motion:
        parts, d = self._parts, self._parts.components
        diffusion = parts.diffusion()
        matrix = diffusion is not None and len(diffusion.shape) == 2
        motion = Motion(
            drift=self._coefficient(parts.like_state("drift"), d),
            diffusion=self._coefficient(diffusion, d, diffusion.shape[1] if matrix else d),  # type: ignore[union-attr]
            transition=self._coefficient(parts.like_state("transition"), d, in_tile=True),
            transition_z=self._model.names("transition", "z"),
            after_step=self.loop(parts.like_state("after_step")),
            after_step_z=self._model.names("after_step", "z"),
            refinement=1,
        )
        motion.diffusion.diagonal = not matrix
        return motion

    def path(self, kind: str, channels: int) -> Path:
        if kind == "samples":
            self.scratch_rows = max(self.scratch_rows, channels)  # for `sample`
            return Path(sensor=Coefficient())
        parts = self._parts
        noise = parts.sensor_noise(channels)
        noise = np.ones(()) if noise is None else noise
        blocks, height, width = (1, *noise.shape) if len(noise.shape) == 2 else (channels, 1, 1)
        common = parts.common_diffusion(blocks * width)
        path = Path(
            prepare=address_of(prepare_path, Run._numba_type_),
            sensor=self._coefficient(parts.sensor(channels), channels),
            common=self._coefficient(common, parts.components, blocks * width),
            noise=self._coefficient(noise, channels),
            carry=np.zeros((0, 0, 0)),
            gain=np.zeros((blocks, height, width)),
            hidden=np.zeros((blocks, width, width)),
            matrices=np.zeros((3, height, height)),
            **{name: np.zeros((blocks, height, height)) for name in _SQUARE},
        )
        path.factors = path.noise.uniform.reshape(-1, height, width)
        if self._model.has("sensor", "common_diffusion"):
            path.take_in = address_of(take_in_path, Run._numba_type_, Worker._numba_type_)
            path.first_row = self._rows(channels)
        return path

    def loop(self, function: Part | None) -> int:
        """A loop of its own, which fills scratch from the first row."""
        return tile_loop((function,), self._tile_size) if isinstance(function, Bound) else 0

    def coefficients_loop(self) -> int:
        return tile_loop(tuple(self._varying), self._tile_size)


_SQUARE = ("rest", "precision", "pull", "jitter")
