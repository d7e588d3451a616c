"""Move the particles of one tile by one step."""

import math

from fastcmv._engine.coefficients import add_column, add_value, is_zero
from fastcmv._engine.run import Motion, Run
from fastcmv._errors import FilterError
from fastcmv._kernels.random import Purpose, fill_normals, whole_blocks
from fastcmv._kernels.rows import add_scaled, add_two, all_finite, copy, fill
from fastcmv._measure.particles import Worker
from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import call


@inlined
def draw_normals(row: Floats, worker: Worker, purpose: int, step: int, draw: int) -> None:
    """Fill a row of the tile with each particle's own normal."""
    live, scope = row[: whole_blocks(worker.lanes)], worker.scope
    fill_normals(live, worker.work, scope.key, purpose, step, scope.origin + worker.first, draw)


@kernel
def _brownian_normals(row: Floats, motion: Motion, worker: Worker, draw: int) -> None:
    count, step = motion.refinement, worker.scope.step
    if count == 1:
        draw_normals(row, worker, Purpose.MOVE.value, step, draw)
        return
    fine, live = worker.scratch[-1], row[: worker.lanes]
    fill(live, 0.0)
    for i in range(count):
        draw_normals(fine, worker, Purpose.MOVE.value, step * count + i, draw)
        add_scaled(live, 1 / math.sqrt(count), fine)


@inlined
def require_finite(worker: Worker) -> None:
    for component in range(len(worker.x)):
        if not all_finite(worker.x[component, : worker.lanes]):
            raise FilterError("a state turned NaN or infinite")


@kernel
def _copy_states(to: Floats, source: Floats, worker: Worker) -> None:
    for component in range(len(to)):
        copy(to[component, : worker.lanes], source[component])


@inlined
def _euler(motion: Motion, worker: Worker) -> None:
    dt, diffusion, z = worker.scope.dt, motion.diffusion, worker.z[0]
    drift = motion.drift
    if drift.varies and diffusion.diagonal and diffusion.rows and not diffusion.varies:
        for component in range(drift.rows):  # the usual case, in a single pass
            row, scale = worker.x[component, : worker.lanes], diffusion.uniform[component, 0]
            if scale:
                _brownian_normals(z, motion, worker, component)
                add_two(row, dt, worker.scratch[drift.first + component], math.sqrt(dt) * scale, z)
            else:
                add_value(row, dt, drift, component, worker)
        return
    for component in range(motion.drift.rows):
        add_value(worker.x[component, : worker.lanes], dt, motion.drift, component, worker)
    for column in range(diffusion.columns):
        if not (diffusion.diagonal and is_zero(diffusion, column)):
            _brownian_normals(z, motion, worker, column)
            add_column(math.sqrt(dt), diffusion, column, z, worker)


@kernel
def move_tile(run: Run, worker: Worker) -> None:
    """Every coefficient sees the old state, so all are evaluated before any is used."""
    motion, components = run.motion, len(worker.x)
    if run.path.before_move:
        call(run.path.before_move, run, worker)
    _copy_states(worker.previous, worker.x, worker)
    if motion.transition_z:
        for component in range(components):
            _brownian_normals(worker.z[component], motion, worker, component)
    if motion.coefficients:
        call(motion.coefficients, worker, worker.scratch)
    if motion.transition.rows:
        _copy_states(worker.x, worker.scratch[motion.transition.first :], worker)
    _euler(motion, worker)
    if run.path.take_in:
        call(run.path.take_in, run, worker)

    if motion.after_step:
        require_finite(worker)  # clipping could hide a NaN
        for component in range(components * motion.after_step_z):
            z = worker.z[component]
            draw_normals(z, worker, Purpose.AFTER_STEP.value, worker.scope.step, component)
        call(motion.after_step, worker, worker.scratch)
        _copy_states(worker.x, worker.scratch, worker)
    if run.checks:
        require_finite(worker)
