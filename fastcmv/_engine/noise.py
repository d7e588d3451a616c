"""The normals of a tile. Each has an address, so threads, pieces and ranks change none of them."""

from fastcmv._kernels.random import Purpose, fill_normals, whole_blocks
from fastcmv._measure.particles import Worker
from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import inlined, kernel


@inlined
def draw_normals(row: Floats, worker: Worker, purpose: int, step: int, draw: int) -> None:
    """Fill a row of the tile with each particle's own normal."""
    if worker.quasi_normals and not worker.moves_members:
        worker.quasi_normals(row, worker, purpose, step, draw)
    else:
        draw_independent_normals(row, worker, purpose, step, draw)


@inlined
def draw_independent_normals(
    row: Floats, worker: Worker, purpose: int, step: int, draw: int
) -> None:
    scope = worker.scope
    live = row[: whole_blocks(worker.lanes)]
    fill_normals(live, worker.work, scope.key, purpose, step, scope.origin + worker.first, draw)


@kernel
def independent_normals(row: Floats, worker: Worker, source: int) -> None:
    """The default source of a step's normals: each step has its own."""
    draw_normals(row, worker, Purpose.MOVE.value, worker.scope.step, source)
