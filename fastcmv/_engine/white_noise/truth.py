"""The true particle of a simulation makes the totals of all the cells."""

import math

from fastcmv._engine.white_noise.state import GROUP, CellPath, variance
from fastcmv._engine.white_noise.weights import clear_shift, evaluate_group
from fastcmv._kernels.random import Purpose, fill_normals, whole_blocks
from fastcmv._measure.particles import Worker
from fastcmv._numba.arrays import aligned_zeros
from fastcmv._numba.jit import kernel
from fastcmv._numba.structs import address_of
from fastcmv._runs.truth import Truth


class _CellTruth(Truth):
    path: CellPath


@kernel
def _emit_totals(truth: _CellTruth, worker: Worker) -> None:
    """The truth sees no data, so each cell's place is its number."""
    path, scope, d = truth.path, worker.scope, truth.path.common.rows
    rows, shift = worker.scratch[path.first_row :], worker.scratch[path.shift_row :]
    fill_normals(path.normals, path.work, scope.key, Purpose.UNSEEN.value, scope.step, 0, 0)
    clear_shift(path, worker)
    for cell in range(path.masses.size):
        i, z = cell % GROUP, path.normals[cell]
        if i == 0:
            evaluate_group(path, worker, cell)
        total = rows[i, 0] * path.masses[cell] * scope.dt + math.sqrt(variance(path, cell)) * z
        truth.made[truth.row, cell] = total
        truth.levels[truth.row, cell] = scope.latest[cell] + total
        for component in range(d):
            shift[component, 0] += rows[GROUP + i * d + component, 0] * path.root[cell] * z


def emit_totals(truth: Truth) -> None:
    """Let ``truth`` make data where a filter would weigh it."""
    path = truth.path
    assert isinstance(path, CellPath)
    path.normals = aligned_zeros(whole_blocks(path.masses.size))
    path.work = aligned_zeros(path.normals.size // 2)
    path.before_move = address_of(_emit_totals, _CellTruth._numba_type_, Worker._numba_type_)
