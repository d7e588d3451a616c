"""What one step of length Δ does to the particles of a tile.

    the residual      r = ΔY − h Δ
    the log-weight    log w += −½ rᵀ R⁻¹ r                  R = s sᵀ Δ
    the move          X += b Δ + σ1 √Δ ξ + σ2 ΔB            ΔB = r, if s = 1

b, σ1, σ2, h and s are ``drift``, ``diffusion``, ``common_diffusion``, ``sensor`` and
``sensor_noise``, all at the old state, and ξ is the particle's own normals. This is the particle
system of arXiv:2403.17555 with Euler's step. As N grows it is the exact filter of the Euler chain,
whose weak error is of order Δ. `path_noise` has the matrices R⁻¹ and ΔB for any s.
"""

import math

from fastcmv._engine.coefficients import Coefficient, add_column, add_value, assign_value, is_zero
from fastcmv._engine.noise import draw_normals
from fastcmv._engine.path_noise import draw_bridge
from fastcmv._engine.run import Motion, Path, Run
from fastcmv._errors import FilterError
from fastcmv._kernels.random import Purpose
from fastcmv._kernels.rows import add_product, add_scaled, add_two, all_finite, copy_rows, fill
from fastcmv._measure.particles import Worker
from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import inlined, kernel, viewing

# The move:  X += b Δ + σ1 √Δ ξ


@inlined
def evaluate_coefficients(motion: Motion, worker: Worker) -> None:
    """Into the worker's scratch. All must see the old state, so this comes before any is used."""
    if motion.coefficients:
        motion.coefficients(worker, worker.scratch)


@inlined
def add_drift(x: Floats, dt: float, motion: Motion, worker: Worker) -> None:
    """x += b dt, which makes the mean of Euler's step."""
    for component in range(motion.drift.rows):
        add_value(x[component, : worker.lanes], dt, motion.drift, component, worker)


@kernel
def euler_move(run: Run, worker: Worker) -> None:
    """Write the tile's new states, but for the common noise, which `update_weights` adds."""
    evaluate_coefficients(run.motion, worker)
    take_euler_step(run.motion, worker)


@inlined
def take_euler_step(motion: Motion, worker: Worker) -> None:
    diffusion = motion.diffusion
    dt = worker.scope.dt
    if motion.drift.varies and diffusion.rows and diffusion.diagonal and not diffusion.varies:
        _move_in_one_pass(motion, worker)
        return
    add_drift(worker.x, dt, motion, worker)
    for source in range(diffusion.columns):
        if not (diffusion.diagonal and is_zero(diffusion, source)):
            motion.normals(worker.noise, worker, source)
            add_column(worker.x, math.sqrt(dt), diffusion, source, worker.noise, worker)


@inlined
def _move_in_one_pass(motion: Motion, worker: Worker) -> None:
    """The usual case: each component has a noise of its own, of one size for all the particles."""
    dt = worker.scope.dt
    for component in range(motion.drift.rows):
        x = worker.x[component, : worker.lanes]
        drift = worker.scratch[motion.drift.first + component]
        diffusion = motion.diffusion.uniform[component, 0]
        if diffusion:
            motion.normals(worker.noise, worker, component)
            add_two(x, dt, drift, math.sqrt(dt) * diffusion, worker.noise)
        else:
            add_scaled(x, dt, drift)


@kernel
def transition_move(run: Run, worker: Worker) -> None:
    """X = transition(X, ξ), for a model that has its own step in place of Euler's."""
    motion = run.motion
    for component in motion.transition_normals:
        motion.normals(worker.z[component], worker, component)
    evaluate_coefficients(motion, worker)
    copy_rows(worker.x, worker.scratch[motion.transition.first :], worker.lanes)


@kernel
def keep_previous(run: Run, worker: Worker) -> None:
    """Before the move, for an ``after_step`` that reads ``previous``."""
    copy_rows(worker.previous, worker.x, worker.lanes)


@kernel
def apply_after_step(run: Run, worker: Worker) -> None:
    """X = after_step(X)"""
    motion = run.motion
    require_finite(worker)  # clipping could hide a NaN
    for component in motion.after_step_normals:
        z = worker.z[component]
        draw_normals(z, worker, Purpose.AFTER_STEP.value, worker.scope.step, component)
    if motion.after_step:
        motion.after_step(worker, worker.scratch)
    copy_rows(worker.x, worker.scratch, worker.lanes)


@inlined
def require_finite(worker: Worker) -> None:
    for component in range(len(worker.x)):
        if not all_finite(worker.x[component, : worker.lanes]):
            raise FilterError("a state turned NaN or infinite")


# The residual:  r = ΔY − h Δ


@inlined
def residual(increment: float, dt: float, sensor: float) -> float:
    return increment - dt * sensor


@inlined
def known_increment(path: Path, channel: int) -> float:
    """ΔY, or 0 if it is missing: that channel has no weight, but `holes` reads its residual."""
    return 0.0 if math.isnan(path.increment[channel]) else path.increment[channel]


@kernel
def assign_residuals(row: Floats, increment: float, dt: float, sensors: Floats) -> None:
    for i in range(row.size):
        row[i] = residual(increment, dt, sensors[i])


@inlined
def subtract_sensor(row: Floats, path: Path, channel: int, worker: Worker) -> None:
    """row −= h Δ, where the row holds each particle's own part of ΔY."""
    add_value(row, -worker.scope.dt, path.sensor, channel, worker)


# The log-weight:  log w += −½ rᵀ R⁻¹ r


@inlined
def add_log_weights(log_weights: Floats, path: Path, residuals: Floats) -> None:
    """``residuals`` has a row for each channel. Those of missing channels are not read."""
    height = path.precision.shape[1]
    for block in range(len(path.precision)):
        rows = residuals[block * height :]
        for i in range(height):
            for j in range(i + 1):
                scale = path.precision[block, i, j] * (-0.5 if i == j else -1.0)
                if scale:
                    add_product(log_weights, scale, rows[i], rows[j])


@kernel
def update_weights(run: Run, worker: Worker) -> None:
    """After the move, on a path: weigh the tile by its residuals, and add σ2 ΔB to its states."""
    path = run.path
    independent_channels = path.precision.shape[1] == 1
    one_plain_step = run.opens_gap and run.closes_gap and not path.in_hole
    if one_plain_step and path.sensor.varies and independent_channels:
        residuals = worker.scratch[path.sensor.first :]  # the usual case
        for channel in range(path.increment.size):
            precision = path.precision[channel, 0, 0]
            if precision:
                increment = path.increment[channel]
                row = residuals[channel]
                _weigh_in_one_pass(worker.log_weights, row, increment, worker.scope.dt, precision)
    else:
        residuals = residuals_in_gap(run, worker)
        _weigh_over_gap(run, worker, residuals)
    if path.common.rows:
        add_common_noise(path, worker, residuals)


@kernel
def _weigh_in_one_pass(
    log_weights: Floats, row: Floats, increment: float, dt: float, precision: float
) -> None:
    """Turn a row of the sensor into its residuals, and weigh by them."""
    for i in range(log_weights.size):
        row[i] = residual(increment, dt, row[i])
        log_weights[i] -= 0.5 * precision * row[i] * row[i]


@viewing
def residuals_in_gap(run: Run, worker: Worker) -> Floats:
    """The residuals after one step of a gap of any number of them.

    Without common noise, they are those of the whole gap so far. With it, they are the step's, and
    each particle follows its own Brownian bridge of Y.
    """
    path = run.path
    residuals = path.residuals[worker.number]
    if path.bridges:
        draw_bridge(run, worker, residuals, path.gained[worker.tile, 0, : worker.lanes])
    elif not (run.opens_gap and run.closes_gap):
        residuals = path.carry[worker.tile]

    for channel in range(path.increment.size):
        row = residuals[channel, : worker.lanes]
        if run.opens_gap and not path.bridges:
            increment = known_increment(path, channel)
            assign_value(row, increment, -worker.scope.dt, path.sensor, channel, worker)
        else:
            subtract_sensor(row, path, channel, worker)

    if path.in_hole and run.settle_owed:
        run.settle_owed(run, worker, residuals)
    return residuals


@inlined
def _weigh_over_gap(run: Run, worker: Worker, residuals: Floats) -> None:
    """The weights change only at the gap's end."""
    path = run.path
    gained = path.gained[worker.tile, 0, : worker.lanes] if path.bridges else worker.log_weights
    if path.weighs and (path.bridges or run.closes_gap):
        add_log_weights(gained, path, residuals)
        if path.bridges and run.closes_gap:
            add_scaled(worker.log_weights, 1.0, gained)


# The common noise:  X += σ2 ΔB


@inlined
def add_common_noise(path: Path, worker: Worker, residuals: Floats) -> None:
    """To the tile's states. Also write ΔB itself, if crowds are to share it."""
    _add_shocks(worker.x, path.common, path, worker, residuals)
    if path.shocks.size:
        shocks = path.shocks[worker.number]
        fill(shocks.reshape(shocks.size), 0.0)
        _add_shocks(shocks, path.identity, path, worker, residuals)


@inlined
def _add_shocks(
    x: Floats, scale_by: Coefficient, path: Path, worker: Worker, residuals: Floats
) -> None:
    """x += scale_by ΔB, a source at a time: what the residuals reveal, and then the hidden part."""
    blocks, height, width = path.gain.shape
    for block in range(blocks):
        gain = path.gain[block]
        hidden = path.hidden[block]
        rows = residuals[block * height :]
        first = block * width
        for j in range(width):
            scale = gain[0, j]
            revealed = rows[0]
            if height > 1:
                scale = 1.0
                revealed = worker.temporary[: worker.lanes]
                fill(revealed, 0.0)
                for i in range(height):
                    if gain[i, j]:
                        add_scaled(revealed, gain[i, j], rows[i])
            if scale:
                add_column(x, scale, scale_by, first + j, revealed, worker)
            if hidden[j, j]:  # a projection: if this is zero, so is its whole column
                z = worker.noise
                draw_normals(z, worker, Purpose.UNSEEN.value, worker.scope.step, first + j)
                for i in range(width):
                    add_column(x, hidden[i, j], scale_by, first + i, z, worker)
