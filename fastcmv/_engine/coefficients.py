"""A coefficient's values over a tile, and the updates of a row that use them.

One that is the same for all particles is evaluated once a step, and its zeros cost nothing.
"""

from fastcmv._compiler.frame import TileLoop
from fastcmv._kernels.rows import add, add_product, add_scaled, assign_affine, fill
from fastcmv._measure.particles import Worker
from fastcmv._numba.arrays import Floats, Floats2
from fastcmv._numba.jit import inlined
from fastcmv._numba.structs import Struct


class Coefficient(Struct):
    """A vector or a matrix, as numbers in row-major order. An absent coefficient has no rows."""

    rows: int
    columns: int
    diagonal: bool  # only the diagonal is stored
    varies: bool  # between particles
    first: int  # if it varies, its numbers are the rows of the worker's scratch from this one on
    uniform: Floats2  # else they are this one column,
    loop: TileLoop | None  # which this loop fills, unless it is constant


@inlined
def refresh(coefficient: Coefficient, worker: Worker) -> None:
    """Evaluate a coefficient that all the particles share, for this step."""
    if coefficient.loop:
        coefficient.loop(worker, coefficient.uniform)


@inlined
def is_zero(coefficient: Coefficient, at: int) -> bool:
    return not coefficient.varies and coefficient.uniform[at, 0] == 0


@inlined
def assign_value(
    row: Floats, offset: float, scale: float, coefficient: Coefficient, at: int, worker: Worker
) -> None:
    """row = offset + scale coefficient[at]"""
    if coefficient.varies:
        assign_affine(row, offset, scale, worker.scratch[coefficient.first + at])
    else:
        fill(row, offset + scale * coefficient.uniform[at, 0])


@inlined
def add_value(row: Floats, scale: float, coefficient: Coefficient, at: int, worker: Worker) -> None:
    """row += scale coefficient[at]"""
    if coefficient.varies:
        add_scaled(row, scale, worker.scratch[coefficient.first + at])
    elif not is_zero(coefficient, at):
        add(row, scale * coefficient.uniform[at, 0])


@inlined
def add_column(
    x: Floats, scale: float, coefficient: Coefficient, column: int, noise: Floats, worker: Worker
) -> None:
    """x += scale coefficient[:, column] noise, where ``x`` has a row for each component."""
    first = column if coefficient.diagonal else 0
    stop = column + 1 if coefficient.diagonal else coefficient.rows
    for component in range(first, stop):
        row = x[component, : worker.lanes]
        at = component if coefficient.diagonal else component * coefficient.columns + column
        if coefficient.varies:
            add_product(row, scale, worker.scratch[coefficient.first + at], noise)
        elif not is_zero(coefficient, at):
            add_scaled(row, scale * coefficient.uniform[at, 0], noise)
