"""Whether the model fits the data: where each observation falls in its predictive law."""

import functools
import math
from typing import Any

import numpy as np

from fastcmv._compiler.binding import Bound
from fastcmv._compiler.frame import TileLoop
from fastcmv._compiler.loops import tile_loop
from fastcmv._data.observations import Observations
from fastcmv._engine.engine import Engine, schedule_data
from fastcmv._engine.euler import assign_residuals
from fastcmv._engine.methods.sensor import sample_loop
from fastcmv._engine.options import Options
from fastcmv._engine.parts import RunParts, has_substeps
from fastcmv._engine.progress import Progress, check_progress
from fastcmv._engine.run import Run
from fastcmv._errors import ModelError
from fastcmv._kernels.maths import erfc, where
from fastcmv._kernels.rows import add_scaled, fill
from fastcmv._kernels.seeds import Stream, generator, settle_seed, stream_key
from fastcmv._kernels.weights import exponentiate
from fastcmv._measure.particles import Worker, select_tile
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats, Floats3
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Struct
from fastcmv._numba.threads import chunk_range, parallel_for


def innovations(
    model: Model,
    observations: Observations,
    n_particles: int,
    *,
    seed: int | None = None,
    inputs: Any = None,
    progress: Progress = "auto",
    **options: Any,
) -> Floats:
    """Each sample or increment as a normal score: Φ⁻¹ of its predictive distribution function.

    If the model is right, each channel's scores are independent standard normals, whatever the law
    of the data (Rosenblatt, 1952). They have the shape of the samples or increments, and are NaN
    where those are. Samples need ``sample`` or a sensor.

    ``observations``, ``n_particles``, ``seed``, ``inputs``, ``progress`` and the other options are
    as in `run_filter`.
    """
    from scipy.special import ndtri

    check_progress(progress)
    checked = Options.checked(model, n_particles, **options)
    seed = settle_seed(seed)
    data = schedule_data(model, observations, checked, inputs)
    model = data.start(model)
    if model.cells is not None or checked.scheme != "euler":
        raise ValueError("innovations are for the default scheme, and for models without cells")
    if (
        observations.kind == "path"
        and model.has("common_diffusion")
        and has_substeps(data.schedule)
    ):
        raise ValueError("with common_diffusion, innovations need one step a gap: leave out dt")
    tails = np.zeros((*data.schedule.data.shape, 2))
    plugin = functools.partial(_add_prediction, tails)
    engine = Engine(model, checked, data.layout, seed, plugins=[plugin])
    engine.load(data.schedule)
    engine.walk(progress)
    engine.checked_result(None)

    below, above = np.moveaxis(tails, -1, 0)
    if observations.kind == "samples":  # ties are broken at random; N draws resolve only so much
        tie = np.maximum(1 - below - above, 0) + 1 / checked.n_particles
        part = generator(stream_key(seed, Stream.KERNEL), 0).random(tie.shape)
        below += part * tie
        above += (1 - part) * tie
    with np.errstate(invalid="ignore"):
        scores = np.copysign(ndtri(np.minimum(below, above) / (below + above)), below - above)
    scores[np.isnan(data.schedule.data)] = np.nan
    return scores[observations.kind == "path" :].reshape(-1, *engine.bound.observed)


class _Prediction(Struct):
    """The last axis has the predictive mass below the observation, and that above it."""

    predictor: TileLoop  # of `sensor` or of `sample`
    by_tile: Floats3  # (tiles, channels, 2)
    tails: Floats3  # (rows, channels, 2)


def _add_prediction(tails: Floats, parts: RunParts) -> None:
    bound = parts.bound
    on_samples = bound.kind == "samples"
    predictor = sample_loop(parts) if on_samples else None
    if not on_samples and isinstance(sensor := bound.sensor(), Bound):
        predictor = tile_loop((sensor,), bound.particles.tile_size)
    if predictor is None:
        needed = "sample=, which draws y given x" if on_samples else "a sensor function"
        raise ModelError(f"innovations need a model with {needed}")
    prediction = _Prediction(
        predictor=predictor,
        by_tile=np.zeros((bound.particles.tiles, bound.channels, 2)),
        tails=tails,
    )
    parts.need_scratch(bound.channels)
    parts.finishes_rows_apart = True  # so that the cloud has arrived before a sample is predicted
    if bound.model.has("common_diffusion"):
        parts.keep_one_step_a_gap()
    parts.before_step.append(functools.partial(_predict, prediction))


@kernel
def _predict(prediction: _Prediction, run: Run) -> None:
    """Before an observation is weighed, fill its row of ``tails``."""
    if run.weights_change:
        parallel_for(_predict_tiles, run.particles.threads, (prediction, run))
        for channel in range(prediction.by_tile.shape[1]):
            tails = prediction.tails[run.row, channel]
            fill(tails, 0.0)  # a guided row is taken more than once
            for tile in range(len(prediction.by_tile)):
                add_scaled(tails, 1.0, prediction.by_tile[tile, channel])


@kernel
def _predict_tiles(part: int, parts: int, prediction: _Prediction, run: Run) -> None:
    particles = run.particles
    worker = particles.workers[part]
    for tile in range(*chunk_range(part, parts, len(particles.x))):
        select_tile(worker, particles, tile)
        weights = worker.weights[: worker.lanes]
        exponentiate(weights, worker.log_weights, particles.log_total)
        prediction.predictor(worker, worker.scratch)
        sums = prediction.by_tile[tile]
        for channel in range(len(sums)):
            sums[channel, 0], sums[channel, 1] = _tails(run, worker, channel, weights)


@inlined
def _tails(run: Run, worker: Worker, channel: int, weights: Floats) -> tuple[float, float]:
    path = run.path
    y = run.data[run.row, channel]
    predicted = worker.scratch[channel]
    if run.weighs_sample:
        return _tails_of_draws(weights, predicted, y)
    residuals = worker.temporary[: worker.lanes]
    assign_residuals(residuals, y if run.opens_gap else 0.0, worker.scope.dt, predicted)
    if not run.opens_gap:
        add_scaled(residuals, 1.0, path.carry[worker.tile, channel])
    if path.in_hole:
        add_scaled(residuals, -1.0, worker.attached[path.owed_row + channel])
    block, i = divmod(channel, path.rest.shape[1])
    return _tails_of_normals(weights, residuals, path.rest[block, i, i])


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
