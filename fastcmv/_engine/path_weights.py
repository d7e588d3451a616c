"""Once a tile on a path: weigh the particles by their residuals, and add the common noise.

A gap of several steps changes the weights only at its end. Without common noise, the residual is
that of the whole gap. With it, each particle follows its own Brownian bridge of Y.
"""

import math

from fastcmv._engine.coefficients import add_column, add_value, assign_value
from fastcmv._engine.euler import draw_normals
from fastcmv._engine.path import Path
from fastcmv._engine.run import Run
from fastcmv._kernels.random import Purpose
from fastcmv._kernels.rows import add_product, add_scaled, copy, fill
from fastcmv._measure.particles import Worker
from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import inlined, kernel, viewing


@kernel
def _draw_bridge(run: Run, worker: Worker, shares: Floats, gained: Floats) -> None:
    """Draw this step's δY, take it from the rest, and divide the weight by its density."""
    path, lanes, z = run.path, worker.lanes, worker.z[0]
    rest, height = path.carry[worker.tile], path.pull.shape[1]
    if run.opens_gap:
        fill(gained, 0.0)
    for channel in range(path.increment.size):
        if run.opens_gap:
            fill(rest[channel, :lanes], path.increment[channel])
        if run.closes_gap:
            copy(shares[channel, :lanes], rest[channel])
        else:
            fill(shares[channel, :lanes], 0.0)
    if run.closes_gap:
        return
    for channel in range(path.increment.size):
        block, j = divmod(channel, height)
        if not math.isnan(path.increment[channel]):
            draw_normals(z, worker, Purpose.BRIDGE.value, worker.scope.step, channel)
            add_product(gained, 0.5, z, z)
            for i in range(height):
                share = shares[block * height + i, :lanes]
                add_scaled(share, path.pull[block, i, j], rest[channel])
                add_scaled(share, path.jitter[block, i, j], z)
    for channel in range(path.increment.size):
        add_scaled(rest[channel, :lanes], -1.0, shares[channel])


@inlined
def weigh(path: Path, residuals: Floats, log_weights: Floats) -> None:
    height = path.precision.shape[1]
    for block in range(len(path.precision)):
        rows = residuals[block * height :]
        for i in range(height):
            for j in range(i + 1):
                scale = path.precision[block, i, j] * (-0.5 if i == j else -1.0)
                if scale:
                    add_product(log_weights, scale, rows[i], rows[j])


@inlined
def _add_common_noise(path: Path, worker: Worker, residuals: Floats) -> None:
    """x += common_diffusion δB, one source of noise at a time. Both parts of δB are linear."""
    blocks, height, width = path.gain.shape
    z, known = worker.z[0], worker.scratch[-1, : worker.lanes]
    for block in range(blocks):
        gain, hidden, rows = path.gain[block], path.hidden[block], residuals[block * height :]
        for j in range(width):
            scale, noise = gain[0, j], rows[0]
            if height > 1:
                scale, noise = 1.0, known
                fill(known, 0.0)
                for i in range(height):
                    if gain[i, j]:
                        add_scaled(known, gain[i, j], rows[i])
            if scale:
                add_column(scale, path.common, block * width + j, noise, worker)
            if hidden[j, j]:  # a projection: if this is zero, so is its whole column
                draw_normals(z, worker, Purpose.UNSEEN.value, worker.scope.step, block * width + j)
                for i in range(width):
                    add_column(hidden[i, j], path.common, block * width + i, z, worker)


@kernel
def _weigh_channel(
    log_weights: Floats, row: Floats, dy: float, dt: float, precision: float
) -> None:
    """Turn a row of the sensor into its residuals, and weigh by them."""
    for i in range(log_weights.size):
        row[i] = dy - dt * row[i]
        log_weights[i] -= 0.5 * precision * row[i] * row[i]


@kernel
def take_in_path(run: Run, worker: Worker) -> None:
    path, dt = run.path, worker.scope.dt
    if run.opens_gap and run.closes_gap and path.sensor.varies and path.gain.shape[1] == 1:
        residuals = worker.scratch[path.sensor.first :]  # the usual case, in a single pass
        for channel in range(path.increment.size):
            dy, precision = path.increment[channel], path.precision[channel, 0, 0]
            if precision:
                _weigh_channel(worker.log_weights, residuals[channel], dy, dt, precision)
    else:
        residuals = _weigh_in_general(run, worker)
    if path.common.rows:
        _add_common_noise(path, worker, residuals)


@viewing
def _weigh_in_general(run: Run, worker: Worker) -> Floats:
    """Returns the residuals."""
    path, lanes, dt = run.path, worker.lanes, worker.scope.dt
    residuals, gained = worker.scratch[path.first_row :], worker.log_weights
    if path.bridges:
        gained = path.carry[worker.tile, -1, :lanes]
        _draw_bridge(run, worker, residuals, gained)
    elif not (run.opens_gap and run.closes_gap):
        residuals = path.carry[worker.tile]

    for channel in range(path.increment.size):
        row = residuals[channel, :lanes]
        if run.opens_gap and not path.bridges:
            assign_value(row, path.increment[channel], -dt, path.sensor, channel, worker)
        else:
            add_value(row, -dt, path.sensor, channel, worker)

    if path.sensor.rows and (path.bridges or run.closes_gap):
        weigh(path, residuals, gained)
        if path.bridges and run.closes_gap:
            add_scaled(worker.log_weights, 1.0, gained)
    return residuals
