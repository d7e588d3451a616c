"""Once a tile: go through the cells a group at a time, so nothing has a row for each cell.

A group costs one pass to evaluate, one to weigh and, with common noise, one for each component.
"""

from fastcmv._engine.euler import draw_normals
from fastcmv._engine.white_noise.state import GROUP, CellPath, CellRun
from fastcmv._kernels.random import Purpose
from fastcmv._kernels.rows import add_scaled, assign_affine, fill
from fastcmv._measure.particles import Worker
from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import call


@inlined
def evaluate_group(path: CellPath, worker: Worker, place: int) -> None:
    dimensions = path.points.shape[1]
    for i in range(GROUP):
        for axis in range(dimensions):
            worker.point[i * dimensions + axis] = path.points[path.cell[place + i], axis]
    call(path.loop, worker, worker.scratch[path.first_row :])


@kernel
def _weigh_group(log_weights: Floats, sensors: Floats, offset: Floats, slope: Floats) -> None:
    # In locals, since a store to the weights might otherwise change them.
    a = offset[0], offset[1], offset[2], offset[3]
    b = slope[0], slope[1], slope[2], slope[3]
    for lane in range(log_weights.size):
        square = 0.0
        for i in range(GROUP):
            residual = a[i] - b[i] * sensors[i, lane]
            square += residual * residual
        log_weights[lane] -= 0.5 * square


@kernel
def _shift_by_group(shift: Floats, noises: Floats, commons: Floats, d: int, root: Floats) -> None:
    scale = root[0], root[1], root[2], root[3]
    for lane in range(shift.size):
        total = shift[lane]
        for i in range(GROUP):
            total += scale[i] * noises[i, lane] * commons[i * d, lane]
        shift[lane] = total


@inlined
def clear_shift(path: CellPath, worker: Worker) -> None:
    for component in range(path.common.rows):
        fill(worker.scratch[path.shift_row + component, : worker.lanes], 0.0)


@inlined
def _gather_common_noise(path: CellPath, worker: Worker, place: int) -> None:
    """A cell's noise is its residual, or the particle's own draw where it is missing."""
    rows, d = worker.scratch[path.first_row :], path.common.rows
    for i in range(GROUP):
        at = place + i
        if at < path.seen:
            assign_affine(rows[i, : worker.lanes], path.offset[at], -path.slope[at], rows[i])
        else:
            draw_normals(rows[i], worker, Purpose.UNSEEN.value, worker.scope.step, path.cell[at])
    for component in range(d):
        shift = worker.scratch[path.shift_row + component, : worker.lanes]
        _shift_by_group(shift, rows, rows[GROUP + component :], d, path.root[place:])


@kernel
def visit_cells(run: CellRun, worker: Worker) -> None:
    """Before the move, so that the coefficients see the old state."""
    path, gained = run.path, worker.log_weights
    if not (run.opens_gap or path.common.rows):
        return
    if path.seen and not run.closes_gap:
        gained = path.carry[worker.tile, 0, : worker.lanes]
        fill(gained, 0.0)
    clear_shift(path, worker)
    for place in range(0, path.places if path.common.rows else path.seen, GROUP):
        evaluate_group(path, worker, place)
        if place < path.seen and path.sensor.rows:
            sensors = worker.scratch[path.first_row :]
            _weigh_group(gained, sensors, path.offset[place:], path.slope[place:])
        if path.common.rows:
            _gather_common_noise(path, worker, place)


@kernel
def take_in_cells(run: CellRun, worker: Worker) -> None:
    path = run.path
    for component in range(path.common.rows):
        shift = worker.scratch[path.shift_row + component]
        add_scaled(worker.x[component, : worker.lanes], 1.0, shift)
    if path.seen and run.closes_gap and not run.opens_gap:
        add_scaled(worker.log_weights, 1.0, path.carry[worker.tile, 0])
