"""The compiled loop of a simulation: one true particle that makes the data, beside its filter.

The truth is a run of its own that sees no data, so it moves under the real-world measure.
"""

import math

from fastcmv._engine.coefficients import assign_value
from fastcmv._engine.euler import draw_normals
from fastcmv._engine.path_noise import noise_factor
from fastcmv._engine.run import Run
from fastcmv._engine.step import is_between_rows, update_measure
from fastcmv._kernels.random import Purpose
from fastcmv._kernels.rows import copy
from fastcmv._measure.particles import Worker, select_tile
from fastcmv._numba.arrays import Floats2
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Struct, call


class Truth(Run):
    take_in: int  # the path's own procedure, which `emit_increment` stands in front of
    sample: int
    made: Floats2  # the data


class Pair(Struct):
    truth: Truth
    cloud: Run  # the truth itself, if the model does not depend on the measure
    coupled: bool
    in_cloud: bool  # whose step is running


@kernel
def emit_increment(truth: Truth, worker: Worker) -> None:
    """ΔY = sensor Δ + D ΔB, with the very normals that drive the truth's common noise."""
    path, scope, increment = truth.path, worker.scope, truth.made[truth.row]
    blocks, height, width = path.gain.shape
    for channel in range(increment.size):
        assign_value(increment[channel : channel + 1], 0.0, scope.dt, path.sensor, channel, worker)
    for source in range(blocks * width):
        block, j = divmod(source, width)
        draw_normals(worker.z[0], worker, Purpose.UNSEEN.value, scope.step, source)
        for i in range(height):
            scale = noise_factor(path, block)[i, j] * math.sqrt(scope.dt)
            increment[block * height + i] += scale * worker.z[0, 0]
    for channel in range(increment.size):
        truth.levels[truth.row, channel] = scope.latest[channel] + increment[channel]
    if truth.take_in:
        call(truth.take_in, truth, worker)


@inlined
def _emit_sample(truth: Truth) -> None:
    worker = truth.particles.workers[0]
    select_tile(worker, truth.particles, 0)
    worker.scope.inputs_now = truth.inputs[truth.segment]
    call(truth.sample, worker, worker.scratch)
    for channel in range(truth.made.shape[1]):
        truth.made[truth.row, channel] = worker.scratch[channel, 0]
        truth.levels[truth.row, channel] = worker.scratch[channel, 0]


@inlined
def lend_measure(cloud: Run, truth: Truth) -> None:
    update_measure(cloud)
    copy(truth.particles.scope.values[: cloud.measured], cloud.particles.scope.values)
    for i in range(len(cloud.each_step.probes)):
        cloud.each_step.probes[i](truth.particles)


@kernel
def advance_pair(pair: Pair, steps: int) -> int:
    """As `advance`. Both runs finish each row apart from its last move, so they stay in step."""
    truth, cloud = pair.truth, pair.cloud
    for _ in range(steps):
        if truth.row == len(truth.data):
            break
        if pair.coupled:
            lend_measure(cloud, truth)
        pair.in_cloud = False
        if truth.sample and not is_between_rows(truth):
            _emit_sample(truth)
        call(truth.step, truth)
        pair.in_cloud = pair.coupled
        if pair.coupled:
            call(cloud.step, cloud)
    return len(truth.data) - truth.row
