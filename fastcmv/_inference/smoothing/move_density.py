"""The density of a step's new state and observed increment, as a function of the old state."""

import math

from fastcmv._engine.coefficients import Coefficient, add_column, add_value, assign_value
from fastcmv._engine.path import Path
from fastcmv._engine.path_weights import weigh
from fastcmv._engine.run import Run
from fastcmv._kernels.maths import log
from fastcmv._kernels.rows import add_product, add_scaled, fill
from fastcmv._measure.particles import Worker
from fastcmv._numba.arrays import Floats, Floats1, Floats2, Floats3
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Struct, call

_SINGULAR = 1e-13  # a pivot this small beside its diagonal entry is rounding error


class Move(Struct):
    """A tile of steps whose ends are held. It is one thread's."""

    loop: int  # of transition_log_density
    add_path: int  # procedures, compiled only for the models that need them
    add_correlated: int
    new: Floats2
    increments: Floats2  # of Y, as far as this step accounts for them
    out: Floats1
    residuals: Floats2
    column: Floats2
    covariance: Floats3  # the lower triangle, and then a line for the original diagonal


@inlined
def _has_hidden_noise(path: Path) -> bool:
    found = False
    for block in range(len(path.hidden) if path.common.rows else 0):
        for j in range(path.hidden.shape[1]):
            found |= abs(path.hidden[block, j, j]) > 0
    return found


@kernel
def _add_normal(out: Floats, errors: Floats, variances: Floats, scales: Floats) -> None:
    for i in range(out.size):
        variance = variances[i] if variances[i] > _SINGULAR * scales[i] else math.nan
        out[i] -= 0.5 * (errors[i] * errors[i] / variance + log(variance))


@inlined
def _add_independent(move: Move, diffusion: Coefficient, worker: Worker) -> None:
    out, variances = move.out[: worker.lanes], move.column[0, : worker.lanes]
    for i in range(len(worker.x)):
        errors = worker.x[i]
        if diffusion.varies:
            fill(variances, 0.0)
            sd = worker.scratch[diffusion.first + i]
            add_product(variances, worker.scope.dt, sd, sd)
            _add_normal(out, errors, variances, variances)
        else:
            variance = worker.scope.dt * diffusion.uniform[i, 0] ** 2
            add_product(out, -0.5 / variance if variance else math.nan, errors, errors)


@kernel
def _absorb_column(move: Move, lanes: int) -> None:
    """covariance += column columnᵀ, and clear the column."""
    column = move.column
    for i in range(len(column) - 1, -1, -1):
        for j in range(i + 1):
            add_product(move.covariance[i, j, :lanes], 1.0, column[i], column[j])
        add_product(move.covariance[-1, i, :lanes], 1.0, column[i], column[i])
        fill(column[i], 0.0)


@kernel
def add_correlated(move: Move, run: Run, worker: Worker) -> None:
    """Each particle's own covariance is eliminated one component at a time."""
    errors, lanes, ones, covariance = worker.x, worker.lanes, worker.z[0], move.covariance
    path, diffusion, width = run.path, run.motion.diffusion, run.path.hidden.shape[1]
    worker.x = move.column
    fill(ones, 1.0)
    for i in range(len(errors)):
        fill(move.column[i], 0.0)
        for j in range(len(covariance)):
            fill(covariance[j, i], 0.0)
    for j in range(diffusion.columns):
        add_column(math.sqrt(worker.scope.dt), diffusion, j, ones, worker)
        _absorb_column(move, lanes)
    for source in range(path.common.columns):
        block, j = divmod(source, width)
        for i in range(width):
            add_column(path.hidden[block, i, j], path.common, block * width + i, ones, worker)
        _absorb_column(move, lanes)
    worker.x, ratio = errors, move.column[0]
    for j in range(len(errors)):
        pivot = covariance[j, j]
        _add_normal(move.out[:lanes], errors[j], pivot, covariance[-1, j])
        for i in range(j + 1, len(errors)):
            for lane in range(lanes):
                ratio[lane] = covariance[i, j, lane] / pivot[lane]
            add_product(errors[i, :lanes], -1.0, ratio, errors[j])
            for k in range(j + 1, i + 1):
                add_product(covariance[i, k, :lanes], -1.0, ratio, covariance[k, j])


@kernel
def add_path(move: Move, run: Run, worker: Worker) -> None:
    """The weight belongs to the old state, and so does the common noise that it implies."""
    path, lanes, residuals = run.path, worker.lanes, move.residuals
    for channel in range(len(residuals)):
        row = residuals[channel, :lanes]
        assign_value(row, 0.0, -worker.scope.dt, path.sensor, channel, worker)
        add_scaled(row, 1.0, move.increments[channel])
    weigh(path, residuals, move.out[:lanes])
    height, width = path.gain.shape[1:]
    for source in range(path.common.columns):
        block, j = divmod(source, width)
        for i in range(height):
            if path.gain[block, i, j]:
                noise = residuals[block * height + i]
                add_column(path.gain[block, i, j], path.common, source, noise, worker)


@kernel
def add_log_density(move: Move, run: Run, worker: Worker) -> None:
    """Add to ``out``, up to a constant, for the old states in ``worker.x``, which are spoilt.

    It is NaN where the noise is singular.
    """
    motion, lanes, old = run.motion, worker.lanes, worker.x
    if motion.coefficients and (run.path.sensor.varies or not move.loop):
        call(motion.coefficients, worker, worker.scratch)
    if move.add_path:
        call(move.add_path, move, run, worker)
    if move.loop:
        worker.previous, worker.x = old, move.new
        call(move.loop, worker, move.column)
        worker.x = old
        add_scaled(move.out[:lanes], 1.0, move.column[0])
        return
    for i in range(len(old)):
        if motion.drift.rows:
            add_value(old[i, :lanes], worker.scope.dt, motion.drift, i, worker)
        add_scaled(old[i, :lanes], -1.0, move.new[i])
    if motion.diffusion.rows and motion.diffusion.diagonal and not _has_hidden_noise(run.path):
        _add_independent(move, motion.diffusion, worker)
    else:
        call(move.add_correlated, move, run, worker)
