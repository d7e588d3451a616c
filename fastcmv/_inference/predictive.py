"""Before each observation is weighed: how much of the predictive law lies below and above it."""

import math

from fastcmv._engine.run import Run
from fastcmv._kernels.maths import erfc, where
from fastcmv._kernels.rows import add_scaled, assign_affine
from fastcmv._kernels.weights import exponentiate
from fastcmv._measure.particles import Worker, select_tile
from fastcmv._numba.arrays import Floats, Floats3
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import call
from fastcmv._numba.threads import chunk_range, parallel_for


class Predicting(Run):
    plain_sweep: int  # `predict_and_sweep` stands in front of it
    predictor: int  # the loop of `sensor` or of `sample`
    by_tile: Floats3  # (tiles, channels, 2)
    tails: Floats3  # (rows, channels, 2)


@kernel(sums=True)
def _tails_of_draws(weights: Floats, draws: Floats, y: float) -> tuple[float, float]:
    below = above = 0.0
    for i in range(weights.size):
        below += where(draws[i] < y, weights[i], 0.0)
        above += where(draws[i] > y, weights[i], 0.0)
    return below, above


@kernel(sums=True)
def _tails_of_normals(weights: Floats, residuals: Floats, variance: float) -> tuple[float, float]:
    below = above = 0.0
    scale = 1 / math.sqrt(2 * variance)
    for i in range(weights.size):
        tail = 0.5 * erfc(abs(residuals[i]) * scale)
        below += weights[i] * where(residuals[i] < 0, tail, 1 - tail)
        above += weights[i] * where(residuals[i] < 0, 1 - tail, tail)
    return below, above


@inlined
def _tails(run: Predicting, worker: Worker, channel: int, weights: Floats) -> tuple[float, float]:
    path, y, predicted = run.path, run.data[run.row, channel], worker.scratch[channel]
    if run.scores:
        return _tails_of_draws(weights, predicted, y)
    residuals = worker.scratch[-1, : worker.lanes]
    assign_affine(residuals, y if run.opens_gap else 0.0, -worker.scope.dt, predicted)
    if not run.opens_gap:
        add_scaled(residuals, 1.0, path.carry[worker.tile, channel])
    block, i = divmod(channel, path.rest.shape[1])
    return _tails_of_normals(weights, residuals, path.rest[block, i, i])


@kernel
def _predict_tiles(part: int, parts: int, run: Predicting) -> None:
    particles = run.particles
    worker, (start, stop) = particles.workers[part], chunk_range(part, parts, len(particles.x))
    for tile in range(start, stop):
        select_tile(worker, particles, tile)
        weights, sums = worker.z[0, : worker.lanes], run.by_tile[tile]
        exponentiate(weights, worker.log_weights, particles.log_total)
        call(run.predictor, worker, worker.scratch)
        for channel in range(len(sums)):
            sums[channel, 0], sums[channel, 1] = _tails(run, worker, channel, weights)


@kernel
def predict_and_sweep(run: Predicting) -> None:
    if run.weighs:
        parallel_for(_predict_tiles, run.particles.threads, (run,))
        for tile in range(len(run.by_tile)):
            for channel in range(run.by_tile.shape[1]):
                add_scaled(run.tails[run.row, channel], 1.0, run.by_tile[tile, channel])
    call(run.plain_sweep, run)
