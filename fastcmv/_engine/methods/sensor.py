"""A ``sensor`` that meets samples: y = h + s ε, which gives their density and a way to draw them.

h and s are ``sensor`` and ``sensor_noise`` at the sample's time, and ε is standard normal. With
L Lᵀ = s sᵀ over the channels that are seen, the *whitened residual* is r = L⁻¹ (y − h), and

    log p(y | x) = −½ |r|² − log det L − ½ log 2π for each channel that is seen.
"""

import functools
import math

import numpy as np

from fastcmv._compiler.binding import Bound
from fastcmv._compiler.frame import Frame, TileLoop
from fastcmv._compiler.loops import tile_loop
from fastcmv._engine.coefficients import Coefficient, refresh
from fastcmv._engine.parts import RunParts
from fastcmv._engine.path_noise import factor_seen
from fastcmv._engine.run import Run
from fastcmv._errors import ModelError
from fastcmv._kernels.matrices import add_gram, clear
from fastcmv._kernels.random import Purpose, fill_normals, whole_blocks
from fastcmv._kernels.rows import add_product, add_scaled, assign_affine, fill
from fastcmv._numba.arrays import Floats, Floats1, Floats3
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Struct


class SampleSensor(Struct):
    """The channels come in independent blocks: one each, or one of all for a matrix of noise."""

    loop: TileLoop | None  # of h, unless it is
    constant: Floats1
    noise: Coefficient
    factors: Floats3  # s, by block. One number may serve all the blocks
    # `prepare_sample` works these out for each row.
    roots: Floats3  # L, by block, with zeros for the channels that are missing
    log_scale: float  # the part of the log-density that no particle affects

    def __init__(self, parts: RunParts) -> None:
        bound = parts.bound
        sensor = bound.sensor()
        noise = bound.sensor_noise()
        if isinstance(noise, Bound) and noise.varies:
            raise ModelError("sensor_noise must be the same for all particles: use a log_density")
        is_matrix = len(noise.shape) == 2
        blocks, height, width = (1, *noise.shape) if is_matrix else (bound.channels, 1, 1)
        super().__init__(
            noise=parts.coefficient(noise, bound.channels), roots=np.zeros((blocks, height, height))
        )
        self.factors = self.noise.uniform.reshape(-1, height, width)
        if isinstance(sensor, Bound):
            self.loop = parts.loop(sensor)
        else:
            self.constant = np.array(sensor).reshape(-1)
        parts.need_scratch(bound.channels + 2)


def add_log_density(parts: RunParts) -> None:
    """Weigh samples by the model's sensor."""
    sensor = parts.sample_sensor = SampleSensor(parts)
    parts.before_step.append(functools.partial(prepare_sample, sensor))
    parts.log_density = functools.partial(_log_density, sensor)


def sample_loop(parts: RunParts) -> TileLoop | None:
    """Draws y given x into the first rows of scratch, by the model's ``sample`` or its sensor."""
    bound = parts.bound
    if bound.model.has("sensor"):
        return functools.partial(_draw_samples, parts.sample_sensor)
    parts.need_scratch(bound.channels)
    sample = bound.sample()
    return sample and tile_loop((sample,), bound.particles.tile_size)


@kernel
def prepare_sample(sensor: SampleSensor, run: Run) -> None:
    """Before the step that ends a row: evaluate s, and write ``roots`` and ``log_scale``."""
    if not run.ends_row:
        return
    refresh(sensor.noise, run.particles.workers[0])
    height = sensor.roots.shape[1]
    sensor.log_scale = 0.0
    for block in range(len(sensor.roots)):
        root = sensor.roots[block]
        sample = run.particles.scope.sample[block * height :]
        clear(root)
        add_gram(root, 1.0, sensor.factors[min(block, len(sensor.factors) - 1)])
        factor_seen(root, root, sample)
        for i in range(height):
            if not math.isnan(sample[i]):
                sensor.log_scale -= math.log(math.sqrt(2 * math.pi) * root[i, i])
    if not math.isfinite(sensor.log_scale):
        raise ModelError("sensor_noise must be finite, and leave no channel without its own noise")


@inlined
def _evaluate(sensor: SampleSensor, frame: Frame, out: Floats) -> None:
    if sensor.loop:
        sensor.loop(frame, out)
    for channel in range(sensor.constant.size):
        fill(out[channel, : frame.lanes], sensor.constant[channel])


@kernel
def whiten_residuals(sensor: SampleSensor, frame: Frame, out: Floats) -> None:
    """Write r into a row of ``out`` for each channel. That of a missing channel is zero."""
    _evaluate(sensor, frame, out)
    height = sensor.roots.shape[1]
    for channel in range(frame.scope.sample.size):
        block, i = divmod(channel, height)
        root = sensor.roots[block]
        row = out[channel, : frame.lanes]
        if not root[i, i]:
            fill(row, 0.0)
            continue
        assign_affine(row, frame.scope.sample[channel], -1.0, row)
        for j in range(i):
            if root[i, j]:
                add_scaled(row, -root[i, j], out[block * height + j])
        assign_affine(row, 0.0, 1 / root[i, i], row)


@kernel
def _log_density(sensor: SampleSensor, frame: Frame, out: Floats) -> None:
    """Into the first row of ``out``. The next ones are left with the whitened residuals."""
    residuals = out[1:]
    whiten_residuals(sensor, frame, residuals)
    log_density = out[0, : frame.lanes]
    fill(log_density, sensor.log_scale)
    for channel in range(frame.scope.sample.size):
        add_product(log_density, -0.5, residuals[channel], residuals[channel])


@kernel
def _draw_samples(sensor: SampleSensor, frame: Frame, out: Floats) -> None:
    """Into a row of ``out`` for each channel. It works in the two rows after those."""
    scope = frame.scope
    _evaluate(sensor, frame, out)
    _, height, width = sensor.factors.shape
    channels = len(sensor.roots) * height
    normals = out[channels, : whole_blocks(frame.lanes)]
    work = out[channels + 1]
    first = scope.origin + frame.first
    for source in range(len(sensor.roots) * width):
        block, j = divmod(source, width)
        factor = sensor.factors[min(block, len(sensor.factors) - 1)]
        fill_normals(normals, work, scope.key, Purpose.SAMPLE.value, scope.row, first, source)
        for i in range(height):
            add_scaled(out[block * height + i, : frame.lanes], factor[i, j], normals)
