"""``method="kalman"``: the particles keep equal weights, and the data moves them instead.

They move as in any run. Where the bootstrap filter would weigh one by exp(−½ |r|²), its whitened
residual r is kept, and `analysis` then conditions them all. On a path r belongs to the old state,
and the common noise that it reveals has already moved the new one, so a linear model gets Kalman's
answer there too.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from fastcmv._compiler.frame import Slot
from fastcmv._engine import euler
from fastcmv._engine.methods.analysis import Analysis, analyse
from fastcmv._engine.methods.sensor import SampleSensor, whiten_residuals
from fastcmv._engine.parts import RunParts
from fastcmv._engine.path_noise import draw_bridge, factor_seen, noise_factor
from fastcmv._engine.run import DEGENERATE, Run
from fastcmv._engine.updates.cells import CellGroups
from fastcmv._errors import ModelError
from fastcmv._kernels.matrices import add_gram, cholesky, clear
from fastcmv._kernels.rows import add_scaled, fill
from fastcmv._measure.particles import Worker, select_tile
from fastcmv._numba.arrays import Floats, Floats3
from fastcmv._numba.jit import inlined, kernel, viewing
from fastcmv._numba.structs import Struct
from fastcmv._numba.threads import chunk_range, parallel_for

# A few members are judged by running means over about 1 / _FORGETTING rows. A longer memory would
# overlook more of a bad start, and a shorter one would warn sooner.
_FORGETTING = 0.05
_MOST_INFORMED = 0.3  # of the members' directions; noise then moves the mean by half a deviation
_MOST_SURPRISE = 2.0  # for each channel, where the right law gives 1
_LARGEST_SURPRISE = 3.0  # that one row counts for, so that a few bad ones are no verdict
_INFORMED, _SURPRISE = range(2)  # the running means


class _Kalman(Struct):
    analysis: Analysis
    # The phases that this method wraps.
    sweep: Callable[[Run], None]
    prepare_update: Callable[[Run], None] | None

    finish_residuals: Callable[[Run], None] | None  # after the move
    inflation_at: int  # in the run's memory, if a smoother has made room for it there; else -1
    means_at: int  # in the run's memory, if the members are few enough to be judged
    roots: Floats3  # on a path: the Cholesky factor of each block's precision


class _SampleResiduals(Struct):
    analysis: Analysis
    sensor: SampleSensor


class _CellResiduals(Struct):
    analysis: Analysis
    groups: CellGroups


def add_kalman(parts: RunParts) -> None:
    """It comes after the plugins, since it conditions whatever they attach."""
    bound = parts.bound
    particles = bound.particles
    if particles.whole < 2:
        raise ValueError('method="kalman" needs covariances, and so n_particles of 2 or more')
    if particles.equal:
        parts.resample = None
    elif parts.resample:
        parts.before_terms.append(_equalise_weights)
    else:
        raise ModelError('method="kalman" must resample a weighted initial: leave out resample')
    if bound.kind == "path" and not parts.update_weights:  # the data tells nothing of the state
        return

    analysis = Analysis(parts, parts.cells.cell.size if parts.cells else bound.channels)
    analysis.rows = bound.channels
    kalman = _Kalman(
        analysis=analysis,
        inflation_at=bound.remembered.get("inflation", Slot("memory", (), -1)).offset,
        sweep=parts.sweep,
        prepare_update=parts.prepare_update,
    )
    if particles.whole <= 2 * particles.components:
        kalman.means_at = bound.remember("kalman.health", (2,)).offset
        parts.at_row.append(functools.partial(_judge_members, kalman))
    parts.sweep = functools.partial(_sweep, kalman)
    parts.update_cost += len(analysis.root) * particles.components // 8  # 8 products cost a move
    if bound.kind == "samples":
        residuals = _SampleResiduals(analysis=analysis, sensor=parts.sample_sensor)
        kalman.finish_residuals = functools.partial(_whiten_sample, residuals)
    elif parts.cells:
        parts.cells.kept_residuals = analysis.residuals
        cells = _CellResiduals(analysis=analysis, groups=parts.cells)
        kalman.finish_residuals = functools.partial(_count_cells, cells)
    else:
        kalman.roots = np.zeros_like(parts.path.precision)
        parts.prepare_update = functools.partial(_prepare_path, kalman)
        parts.update_weights = functools.partial(_keep_residuals, kalman)


@kernel
def _equalise_weights(run: Run) -> None:
    if not run.particles.equal and run.resample:
        run.resample()
        run.stale = True


@kernel
def _sweep(kalman: _Kalman, run: Run) -> None:
    """In place of a sweep that would weigh: one to move, the analysis, and one for the terms."""
    run.plain_step = False
    if not run.weights_change:
        kalman.sweep(run)
        return
    moves = run.moves
    ends_row = run.ends_row
    run.weights_change = run.weighs_sample = run.ends_row = False
    if moves:
        kalman.sweep(run)
    if kalman.finish_residuals:
        kalman.finish_residuals(run)
    analyse(kalman.analysis)
    _add_likelihood(run, kalman.analysis.log_likelihood)
    if kalman.inflation_at >= 0:
        run.memory[kalman.inflation_at] = kalman.analysis.inflation
    run.moves = False
    run.ends_row = ends_row
    run.stale = True
    kalman.sweep(run)
    run.moves = moves


@inlined
def _add_likelihood(run: Run, log_likelihood: float) -> None:
    run.log_likelihood += log_likelihood
    run.log_mass += log_likelihood


@kernel
def _judge_members(kalman: _Kalman, run: Run) -> None:
    """Mark the row if the members are too few to span the state, or have strayed from the data."""
    seen = 0
    for value in run.data[run.row]:
        seen += not math.isnan(value)
    if not seen:
        return
    n = run.particles.whole
    means = run.memory[kalman.means_at :]
    surprise = min(kalman.analysis.surprise / seen, _LARGEST_SURPRISE)
    means[_INFORMED] += _FORGETTING * (kalman.analysis.informed - means[_INFORMED])
    means[_SURPRISE] += _FORGETTING * (surprise - means[_SURPRISE])
    too_few = n <= run.particles.x.shape[1] and means[_INFORMED] > _MOST_INFORMED * n
    run.table[DEGENERATE, run.row] = too_few or means[_SURPRISE] > _MOST_SURPRISE


# Samples, and cells


@kernel
def _whiten_sample(residuals: _SampleResiduals, run: Run) -> None:
    parallel_for(_whiten_tiles, run.particles.threads, (residuals,))
    _add_likelihood(run, residuals.sensor.log_scale)


@kernel
def _whiten_tiles(part: int, parts: int, residuals: _SampleResiduals) -> None:
    particles = residuals.analysis.particles
    worker = particles.workers[part]
    for tile in range(*chunk_range(part, parts, len(particles.x))):
        select_tile(worker, particles, tile)
        whiten_residuals(residuals.sensor, worker, residuals.analysis.residuals[tile])


@kernel
def _count_cells(cells: _CellResiduals, run: Run) -> None:
    """The move has kept the residuals of the cells that are seen, which come first."""
    cells.analysis.rows = cells.groups.n_seen


# A path. Brownian bridges of Y need weights, so with common noise each member draws its own Y
# through a gap of several steps. The last step's residual is then what is left of the increment.


@kernel
def _prepare_path(kalman: _Kalman, run: Run) -> None:
    """Once a step: write ``roots``, or make the bridge's draws plain noise."""
    path = run.path
    before = run.log_likelihood
    if kalman.prepare_update:
        kalman.prepare_update(run)
    if not path.weighs:
        return
    if path.bridges:  # the density's scale is that of the last step's noise, not of the gap's
        _add_likelihood(run, before - run.log_likelihood)
    for block in range(len(path.precision)):
        if run.closes_gap:
            root = kalman.roots[block]
            cholesky(root, path.precision[block], 0.0)
            for i in range(len(root)):
                if path.bridges and root[i, i]:
                    _add_likelihood(run, math.log(root[i, i] / math.sqrt(2 * math.pi)))
        elif path.bridges:
            root = path.bridge_noise[block]
            clear(path.bridge_pull[block])
            clear(root)
            add_gram(root, run.particles.scope.dt, noise_factor(path, block))
            factor_seen(root, root, path.increment[block * len(root) :])


@kernel
def _keep_residuals(kalman: _Kalman, run: Run, worker: Worker) -> None:
    """`euler.update_weights`, but the residuals are whitened and kept in place of weighed."""
    path = run.path
    if path.weighs and path.bridges and not run.closes_gap:
        residuals = _draw_residuals(run, worker)
    else:
        residuals = euler.residuals_in_gap(run, worker)
    if path.weighs and run.closes_gap:
        _whiten(kalman.analysis.residuals[worker.tile], kalman.roots, residuals, worker.lanes)
    if path.common.rows:
        euler.add_common_noise(path, worker, residuals)


@viewing
def _draw_residuals(run: Run, worker: Worker) -> Floats:
    """A step's noise in Y. It and the sensor come off ``path.carry``, the increment's rest."""
    path = run.path
    residuals = path.residuals[worker.number]
    draw_bridge(run, worker, residuals, path.gained[worker.tile, 0, : worker.lanes])
    for channel in range(path.increment.size):
        rest = path.carry[worker.tile, channel, : worker.lanes]
        euler.subtract_sensor(rest, path, channel, worker)
    if path.in_hole and run.settle_owed:
        run.settle_owed(run, worker, residuals)
    return residuals


@inlined
def _whiten(out: Floats, roots: Floats, residuals: Floats, lanes: int) -> None:
    """out = rootᵀ residuals, block by block. Those of missing channels are not read."""
    height = roots.shape[1]
    for channel in range(len(out)):
        block, j = divmod(channel, height)
        row = out[channel, :lanes]
        fill(row, 0.0)
        for i in range(j, height):
            if roots[block, i, j]:
                add_scaled(row, roots[block, i, j], residuals[block * height + i])
