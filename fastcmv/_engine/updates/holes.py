"""Where Y is missing from a path, its change across the hole is still known when Y returns.

So each particle carries what it *owes* in each channel: the change of Y since that channel's last
value, as far as its own path explains it. The gap at which Y returns is weighed by the whole change
less that. Without common noise only ∫ sensor dt is owed, and the noise's covariance is added up
once for all the particles. With it, each particle has drawn the noise that moved it, and owes that
too.

Channels with correlated noise tell of a missing one's, by the update of Kalman's filter.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from fastcmv._engine.coefficients import add_value
from fastcmv._engine.noise import draw_normals
from fastcmv._engine.parts import RunParts
from fastcmv._engine.path_noise import (
    gap_length,
    invert_seen,
    noise_factor,
    sum_noise_over_gap,
)
from fastcmv._engine.run import Path, Run
from fastcmv._engine.updates.cells import GROUP, CellGroups, noise_variance
from fastcmv._kernels.matrices import multiply
from fastcmv._kernels.random import Purpose
from fastcmv._kernels.rows import add_scaled, assign_affine, copy, fill
from fastcmv._measure.particles import Worker
from fastcmv._numba.arrays import Floats, Floats1, Floats2, Floats3
from fastcmv._numba.jit import inlined, kernel, viewing
from fastcmv._numba.structs import Struct


class _Holes(Struct):
    prepare_update: Callable[[Run], None]  # the path's own
    # Where `Run.memory` has the law that the owed change of Y would have, were Y pure noise.
    mean_at: int
    covariance_at: int
    covariance: Floats3  # of each block's noise since its channels' last values, with this gap's
    gain: Floats3  # a channel's noise, given that of the channels seen, is this times the latter
    masses: Floats1  # of the cells, if the channels are cells
    # To work in, for one block.
    errors: Floats1
    precision: Floats2
    factor: Floats2


def add_holes(parts: RunParts) -> None:
    """Join the update that the run already has."""
    bound = parts.bound
    path = parts.path
    channels = bound.channels
    shape = (channels, 1, 1) if parts.cells else path.rest.shape
    path.owed_row = bound.attach("owed", (channels,)).offset
    path.owed_noise = np.zeros(shape)
    holes = _Holes(
        prepare_update=parts.prepare_update,
        mean_at=bound.remember("owed mean", (channels,)).offset,
        covariance_at=bound.remember("owed covariance", shape).offset,
        covariance=np.zeros(shape),
        gain=np.zeros(shape),
        errors=np.zeros(shape[1]),
        precision=np.zeros(shape[1:]),
        factor=np.zeros(shape[1:]),
    )
    parts.prepare_update = functools.partial(_prepare, holes)
    if parts.cells:
        holes.masses = parts.cells.masses
        parts.cells.settle_owed = _settle_cells
    elif path.common.rows:
        parts.settle_owed = _settle_drawn_noise
    else:
        parts.settle_owed = functools.partial(_settle_sensor, holes)


@inlined
def _is_in_hole(run: Run, channel: int) -> bool:
    """Whether the channel has no Y at the end of this gap."""
    return math.isnan(run.levels[run.row, channel])


@viewing
def _owed(path: Path, worker: Worker, channel: int) -> Floats:
    return worker.attached[path.owed_row + channel, : worker.lanes]


@kernel
def _prepare(holes: _Holes, run: Run) -> None:
    """A gap that touches no hole is left to the path's own update, and keeps its bits."""
    path = run.path
    opens_hole = False
    if run.opens_gap:
        owed_noise = run.memory[holes.covariance_at :][: holes.covariance.size]
        for channel in range(path.increment.size):
            opens_hole |= _is_in_hole(run, channel)
        for i in range(owed_noise.size):
            opens_hole |= owed_noise[i] != 0
        path.in_hole = opens_hole
        path.weighs = path.sensor.rows > 0 or (opens_hole and bool(run.update_weights))
        if not path.common.rows:
            copy(path.owed_noise.reshape(owed_noise.size), owed_noise)
    run.plain_step &= not path.in_hole
    if not opens_hole:
        holes.prepare_update(run)
        return
    # `log_mass` is the likelihood's ratio to that of pure noise.
    log_mass = run.log_mass - run.log_likelihood - _filter_pure_noise(holes, run)
    holes.prepare_update(run)
    run.log_mass = log_mass + run.log_likelihood


@kernel
def _filter_pure_noise(holes: _Holes, run: Run) -> float:
    """One step of Kalman's filter for the owed change of Y. Returns the data's log-density."""
    path = run.path
    blocks, height, _ = holes.covariance.shape
    mean = run.memory[holes.mean_at :]
    owed_noise = run.memory[holes.covariance_at :][: holes.covariance.size]
    owed = owed_noise.reshape(blocks, height, height)
    log_density = 0.0
    sum_noise_over_gap(run)
    for block in range(blocks):
        first = block * height
        covariance = holes.covariance[block]
        gain = holes.gain[block]
        mass = holes.masses[block] if holes.masses.size else 1.0
        of_gap = path.rest[min(block, len(path.rest) - 1)]
        for i in range(height):
            increment = path.increment[first + i]
            holes.errors[i] = 0.0 if math.isnan(increment) else increment - mean[first + i]
            log_density -= 0.0 if math.isnan(increment) else math.log(2 * math.pi) / 2
            for j in range(height):
                covariance[i, j] = owed[block, i, j] + mass * of_gap[i, j]
        increments = path.increment[first : first + height]
        log_density -= invert_seen(holes.precision, covariance, increments, holes.factor) / 2
        multiply(gain, 1.0, covariance, holes.precision)
        multiply(owed[block], -1.0, gain, covariance)
        for i in range(height):
            for j in range(height):
                log_density -= holes.errors[i] * holes.precision[i, j] * holes.errors[j] / 2
                mean[first + i] += gain[i, j] * holes.errors[j]
                still_owed = _is_in_hole(run, first + i) and _is_in_hole(run, first + j)
                owed[block, i, j] = owed[block, i, j] + covariance[i, j] if still_owed else 0.0
            if not _is_in_hole(run, first + i):
                mean[first + i] = 0.0
    return log_density


@kernel
def _settle_sensor(holes: _Holes, run: Run, worker: Worker, residuals: Floats) -> None:
    """Without common noise. At a gap's end, a missing channel's residual is −∫ sensor dt."""
    if not run.closes_gap:
        return
    path = run.path
    height = holes.gain.shape[1]
    for channel in range(path.increment.size):
        add_scaled(residuals[channel, : worker.lanes], -1.0, _owed(path, worker, channel))
    for channel in range(path.increment.size):
        owed = _owed(path, worker, channel)
        if not _is_in_hole(run, channel):
            fill(owed, 0.0)
            continue
        assign_affine(owed, 0.0, -1.0, residuals[channel])
        block, i = divmod(channel, height)
        for j in range(height):
            if holes.gain[block, i, j]:
                add_scaled(owed, holes.gain[block, i, j], residuals[block * height + j])


@kernel
def _settle_drawn_noise(run: Run, worker: Worker, residuals: Floats) -> None:
    """With common noise. At each step, a missing channel comes to owe sensor dt + D δB."""
    path = run.path
    for channel in range(path.increment.size if run.opens_gap else 0):
        if not _is_in_hole(run, channel):
            if not path.bridges:  # a bridge has taken it from its target
                add_scaled(residuals[channel, : worker.lanes], -1.0, _owed(path, worker, channel))
            fill(_owed(path, worker, channel), 0.0)
    for channel in range(path.increment.size):
        if _is_in_hole(run, channel):
            owed = _owed(path, worker, channel)
            add_value(owed, worker.scope.dt, path.sensor, channel, worker)
            _add_drawn_noise(owed, channel, path, worker, residuals)


@inlined
def _add_drawn_noise(
    owed: Floats, channel: int, path: Path, worker: Worker, residuals: Floats
) -> None:
    """With the very normals that the particle's common noise takes."""
    _, height, width = path.gain.shape
    block, i = divmod(channel, height)
    factor = noise_factor(path, block)[i]
    for other in range(height):
        scale = 0.0
        for source in range(width):
            scale += factor[source] * path.gain[block, other, source]
        if scale:
            add_scaled(owed, scale, residuals[block * height + other])
    for j in range(width):
        scale = 0.0
        for source in range(width):
            scale += factor[source] * path.hidden[block, source, j]
        if scale:
            step = worker.scope.step
            draw_normals(worker.noise, worker, Purpose.UNSEEN.value, step, block * width + j)
            add_scaled(owed, scale, worker.noise)


@kernel
def _settle_cells(groups: CellGroups, run: Run, worker: Worker, place: int) -> None:
    """For a group whose sensors are in scratch. A cell that is seen adds its debt to its sensor."""
    path = run.path
    scope = worker.scope
    duration = scope.dt if path.common.rows else gap_length(run)
    for i in range(GROUP):
        if not groups.root[place + i]:  # a spare place
            continue
        cell = groups.cell[place + i]
        sensor = groups.values[worker.number, i, : worker.lanes]
        owed = _owed(path, worker, cell)
        if not _is_in_hole(run, cell):
            add_scaled(sensor, 1 / (groups.masses[cell] * duration), owed)
            fill(owed, 0.0)
            continue
        add_scaled(owed, groups.masses[cell] * duration, sensor)
        if path.common.rows:
            variance = noise_variance(groups, path, cell) * duration / gap_length(run)
            draw_normals(worker.noise, worker, Purpose.UNSEEN.value, scope.step, cell)
            add_scaled(owed, math.sqrt(variance), worker.noise)
