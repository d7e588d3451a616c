"""Common noise that no data have revealed yet, so that each particle draws its own.

That is all of it if the data are samples. On a path it is that of a gap's earlier steps, as far as
``measure`` goes: its terms are of the law given the data *so far*, but the particles follow bridges
that already know the gap's end. So a copy of the cloud that draws its noise freely crosses the gap
beside them, and the terms for the whole cloud are taken of that copy.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from fastcmv._data.schedule import Schedule
from fastcmv._engine.bound_model import size_of
from fastcmv._engine.coefficients import refresh
from fastcmv._engine.euler import add_common_noise
from fastcmv._engine.parts import RunParts
from fastcmv._engine.run import Path, Run
from fastcmv._kernels.matrices import clear
from fastcmv._kernels.memory import room_for
from fastcmv._kernels.rows import any_number, copy, copy_rows
from fastcmv._measure.particles import Worker
from fastcmv._numba.arrays import Floats, Floats1, Floats3
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Struct
from fastcmv._numba.threads import chunk_range, parallel_for


def add_noise_beside_samples(parts: RunParts) -> None:
    bound = parts.bound
    common = bound.free_common_diffusion()
    d = bound.particles.components
    path = parts.path
    path.common = parts.coefficient(common, d, common.size // d)
    path.gain, path.hidden = np.zeros((2, path.common.columns, 1, 1))
    parts.prepare_update = _prepare_free_noise
    parts.after_move.append(_add_free_noise)


@kernel
def _prepare_free_noise(run: Run) -> None:
    refresh(run.path.common, run.particles.workers[0])
    _hide(run.path, run.particles.scope.dt)


@inlined
def _hide(path: Path, dt: float) -> None:
    """Set the matrices so that ΔB = √Δ times the particle's own normals."""
    for block in range(len(path.hidden)):
        clear(path.gain[block])
        clear(path.hidden[block])
        for source in range(path.hidden.shape[1]):
            path.hidden[block, source, source] = math.sqrt(dt)


@kernel
def _add_free_noise(run: Run, worker: Worker) -> None:
    add_common_noise(run.path, worker, worker.scratch)  # with no gain, no residual is read


class _Prediction(Struct):
    update_weights: Callable[[Run, Worker], None]  # that of the particles
    # The free copy of the cloud.
    x: Floats3
    attached: Floats3
    local: Floats3
    values: Floats1  # the terms at the start of the step
    follows: bool  # it takes this step too
    in_sweep: bool  # it has taken the particles' place


def add_prediction(parts: RunParts) -> None:
    bound = parts.bound
    particles = bound.particles
    prediction = _Prediction(update_weights=parts.update_weights, values=np.zeros(bound.n_measured))
    parts.update_weights = functools.partial(_update, prediction)
    parts.before_step.append(functools.partial(_before_step, prediction))
    parts.after_step.insert(0, functools.partial(_follow, prediction))

    path = parts.path
    prediction.x = np.zeros((0, 0, 0))

    def allocate(_: Schedule) -> None:
        """When the path does so itself: once a gap may have several steps."""
        if len(path.carry) and not len(prediction.x):
            rows = particles.components, size_of(bound.attached), bound.terms.local_rows
            with room_for(3.0 * particles.n * sum(rows), f"n_particles = {particles.n}"):
                prediction.x, prediction.attached, prediction.local = map(particles.new_rows, rows)

    parts.on_load.append(allocate)


@kernel
def _before_step(prediction: _Prediction, run: Run) -> None:
    scope = run.particles.scope
    prediction.in_sweep = False
    prediction.follows = run.moves and not run.closes_gap and any_number(scope.sample)
    if prediction.follows:
        copy(prediction.values, scope.values)
        if run.opens_gap:
            parallel_for(_copy_cloud, run.particles.threads, (prediction, run))


@kernel
def _update(prediction: _Prediction, run: Run, worker: Worker) -> None:
    if prediction.in_sweep:
        _add_free_noise(run, worker)
    else:
        prediction.update_weights(run, worker)


@kernel
def _follow(prediction: _Prediction, run: Run) -> None:
    """After the particles' step, take it again with the free copy, whose terms then stay."""
    if not prediction.follows:
        return
    particles = run.particles
    scope = particles.scope
    copy(scope.values[: prediction.values.size], prediction.values)
    _hide(run.path, scope.dt)
    parallel_for(_swap_clouds, particles.threads, (prediction, run))
    prediction.in_sweep = True
    scope.step -= 1
    run.sweep(run)
    scope.step += 1
    prediction.in_sweep = False
    parallel_for(_swap_clouds, particles.threads, (prediction, run))


@kernel
def _copy_cloud(part: int, parts: int, prediction: _Prediction, run: Run) -> None:
    particles = run.particles
    size = particles.x.shape[2]
    for tile in range(*chunk_range(part, parts, len(particles.x))):
        copy_rows(prediction.x[tile], particles.x[tile], size)
        copy_rows(prediction.attached[tile], particles.attached[tile], size)
        copy_rows(prediction.local[tile], particles.local[tile], size)


@kernel
def _swap_clouds(part: int, parts: int, prediction: _Prediction, run: Run) -> None:
    """By value, so that a step that fails leaves the run's arrays where Python expects them."""
    particles = run.particles
    for tile in range(*chunk_range(part, parts, len(particles.x))):
        _swap(prediction.x[tile], particles.x[tile])
        _swap(prediction.attached[tile], particles.attached[tile])
        _swap(prediction.local[tile], particles.local[tile])


@kernel
def _swap(first: Floats, second: Floats) -> None:
    for row in range(len(first)):
        a = first[row]
        b = second[row]
        for i in range(a.size):
            a[i], b[i] = b[i], a[i]
