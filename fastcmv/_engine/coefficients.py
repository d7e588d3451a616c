"""A coefficient's values over a tile, and the updates that use them.

One that is the same for all particles is evaluated once a step, and its zeros cost nothing.
"""

from typing import Any

from fastcmv._compiler.loops import LOOP_TYPES, tile_loop
from fastcmv._kernels.rows import add, add_product, add_scaled, assign_affine, fill
from fastcmv._measure.particles import Worker
from fastcmv._numba.arrays import Floats, Floats2
from fastcmv._numba.jit import inlined
from fastcmv._numba.structs import Struct, address_of, call


def loop_address(*arguments: Any) -> int:
    loop = tile_loop(*arguments)
    return address_of(loop, *LOOP_TYPES) if loop else 0


class Coefficient(Struct):
    """Numbers in row-major order. An absent coefficient has no rows."""

    rows: int
    columns: int
    diagonal: bool  # only the diagonal is stored
    varies: bool  # between particles: the numbers are rows of scratch, from `first` on
    first: int
    uniform: Floats2  # else they are this one column
    loop: int  # which this loop fills, unless it is constant


@inlined
def refresh(coefficient: Coefficient, worker: Worker) -> None:
    if coefficient.loop:
        call(coefficient.loop, worker, coefficient.uniform)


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
    scale: float, coefficient: Coefficient, column: int, noise: Floats, worker: Worker
) -> None:
    """x += scale coefficient[:, column] noise"""
    first, stop = (column, column + 1) if coefficient.diagonal else (0, coefficient.rows)
    for component in range(first, stop):
        row = worker.x[component, : worker.lanes]
        at = component if coefficient.diagonal else component * coefficient.columns + column
        if coefficient.varies:
            add_product(row, scale, worker.scratch[coefficient.first + at], noise)
        elif not is_zero(coefficient, at):
            add_scaled(row, scale * coefficient.uniform[at, 0], noise)
