"""The density of a step's new state and observed increment, as a function of the old state."""

import math
from collections.abc import Callable

from fastcmv._compiler.frame import TileLoop
from fastcmv._engine.coefficients import Coefficient, add_column
from fastcmv._engine.engine import Engine
from fastcmv._engine.euler import add_drift, add_log_weights, evaluate_coefficients, subtract_sensor
from fastcmv._engine.run import Path, Run
from fastcmv._kernels.maths import log
from fastcmv._kernels.memory import room_for
from fastcmv._kernels.rows import add_product, add_scaled, copy, fill
from fastcmv._measure.particles import Worker
from fastcmv._numba.arrays import Floats, Floats1, Floats2, Floats3, aligned_zeros
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Struct

_SINGULAR = 1e-13  # a pivot this small beside its diagonal entry is rounding error


class Move(Struct):
    """A tile of steps whose ends are held. It is one thread's."""

    transition_log_density: TileLoop | None
    # Compiled only for the models that need them.
    add_path: Callable[["Move", Run, Worker], None] | None
    add_correlated: Callable[["Move", Run, Worker], None] | None
    new: Floats2  # the states after the step
    increments: Floats2  # of Y, as far as this step accounts for them
    log_density: Floats1
    residuals: Floats2
    column: Floats2  # scratch with the shape of a state
    covariance: Floats3  # the lower triangle, and then a line for the original diagonal

    def __init__(self, engine: Engine, transition_log_density: TileLoop | None) -> None:
        run = engine.run
        d = engine.particles.components
        size = engine.particles.tile_size
        channels = engine.bound.channels if run.update_weights else 0
        super().__init__(
            transition_log_density=transition_log_density,
            add_path=_add_path if channels else None,
            new=aligned_zeros(d, size),
            increments=aligned_zeros(channels, size),
            log_density=aligned_zeros(size),
            residuals=aligned_zeros(channels, size),
            column=aligned_zeros(d, size),
        )
        if run.path.common.rows or not run.motion.diffusion.diagonal:
            self.add_correlated = _add_correlated
            doubles = d * d * size * engine.particles.n_workers
            with room_for(doubles, "without lag=, the covariance"):
                self.covariance = aligned_zeros(d + 1, d, size)


@kernel
def add_log_density(move: Move, run: Run, worker: Worker) -> None:
    """Add to ``move.log_density``, up to a constant, for the old states in ``worker.x``.

    It is NaN where the noise is singular. ``worker.x`` is left with the mean less the new state.
    """
    motion = run.motion
    old = worker.x
    if run.path.sensor.varies or not move.transition_log_density:
        evaluate_coefficients(motion, worker)
    if move.add_path:
        move.add_path(move, run, worker)
    if move.transition_log_density:
        worker.previous = old
        worker.x = move.new
        move.transition_log_density(worker, move.column)
        worker.x = old
        add_scaled(move.log_density[: worker.lanes], 1.0, move.column[0])
        return
    add_drift(old, worker.scope.dt, motion, worker)
    for component in range(len(old)):
        add_scaled(old[component, : worker.lanes], -1.0, move.new[component])
    independent = motion.diffusion.rows and motion.diffusion.diagonal
    if move.add_correlated and (not independent or _has_hidden_noise(run.path)):
        move.add_correlated(move, run, worker)
    else:
        _add_independent(move, motion.diffusion, worker)


@kernel
def _add_path(move: Move, run: Run, worker: Worker) -> None:
    """The weight belongs to the old state, and so does the common noise that it implies."""
    path = run.path
    residuals = move.residuals
    for channel in range(len(residuals)):
        row = residuals[channel, : worker.lanes]
        copy(row, move.increments[channel])
        subtract_sensor(row, path, channel, worker)
    add_log_weights(move.log_density[: worker.lanes], path, residuals)
    _, height, width = path.gain.shape
    for source in range(path.common.columns):
        block, j = divmod(source, width)
        for i in range(height):
            if path.gain[block, i, j]:
                noise = residuals[block * height + i]
                add_column(worker.x, path.gain[block, i, j], path.common, source, noise, worker)


@inlined
def _has_hidden_noise(path: Path) -> bool:
    found = False
    for block in range(len(path.hidden) if path.common.rows else 0):
        for j in range(path.hidden.shape[1]):
            found |= abs(path.hidden[block, j, j]) > 0
    return found


@kernel
def _add_normal(log_density: Floats, errors: Floats, variances: Floats, scales: Floats) -> None:
    for i in range(log_density.size):
        variance = variances[i] if variances[i] > _SINGULAR * scales[i] else math.nan
        log_density[i] -= 0.5 * (errors[i] * errors[i] / variance + log(variance))


@inlined
def _add_independent(move: Move, diffusion: Coefficient, worker: Worker) -> None:
    log_density = move.log_density[: worker.lanes]
    variances = move.column[0, : worker.lanes]
    for component in range(len(worker.x)):
        errors = worker.x[component]
        if diffusion.varies:
            sd = worker.scratch[diffusion.first + component]
            fill(variances, 0.0)
            add_product(variances, worker.scope.dt, sd, sd)
            _add_normal(log_density, errors, variances, variances)
        else:
            variance = worker.scope.dt * diffusion.uniform[component, 0] ** 2
            add_product(log_density, -0.5 / variance if variance else math.nan, errors, errors)


@kernel
def _add_correlated(move: Move, run: Run, worker: Worker) -> None:
    """Each particle has its own covariance, so all are eliminated together, a row at a time."""
    _sum_covariance(move, run, worker)
    errors = worker.x
    lanes = worker.lanes
    covariance = move.covariance
    ratio = move.column[0]
    for j in range(len(errors)):
        pivot = covariance[j, j]
        _add_normal(move.log_density[:lanes], errors[j], pivot, covariance[-1, j])
        for i in range(j + 1, len(errors)):
            for lane in range(lanes):
                ratio[lane] = covariance[i, j, lane] / pivot[lane]
            add_product(errors[i, :lanes], -1.0, ratio, errors[j])
            for k in range(j + 1, i + 1):
                add_product(covariance[i, k, :lanes], -1.0, ratio, covariance[k, j])


@inlined
def _sum_covariance(move: Move, run: Run, worker: Worker) -> None:
    """Of the step's own noise and the hidden part of the common noise, one source at a time."""
    path = run.path
    diffusion = run.motion.diffusion
    column = move.column
    ones = worker.noise
    fill(ones, 1.0)
    for i in range(len(column)):
        fill(column[i], 0.0)
        for j in range(len(move.covariance)):
            fill(move.covariance[j, i], 0.0)
    for source in range(diffusion.columns):
        add_column(column, math.sqrt(worker.scope.dt), diffusion, source, ones, worker)
        _absorb_column(move, worker.lanes)
    width = path.hidden.shape[1]
    for source in range(path.common.columns):
        block, j = divmod(source, width)
        for i in range(width):
            add_column(
                column, path.hidden[block, i, j], path.common, block * width + i, ones, worker
            )
        _absorb_column(move, worker.lanes)


@kernel
def _absorb_column(move: Move, lanes: int) -> None:
    """covariance += column columnᵀ, and clear the column."""
    column = move.column
    for i in range(len(column) - 1, -1, -1):
        for j in range(i + 1):
            add_product(move.covariance[i, j, :lanes], 1.0, column[i], column[j])
        add_product(move.covariance[-1, i, :lanes], 1.0, column[i], column[i])
        fill(column[i], 0.0)
