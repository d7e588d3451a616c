"""Vector loops over one row of a tile. NumPy's slice assignments would allocate."""

import math

from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import inlined, kernel


@kernel
def fill(row: Floats, value: float) -> None:
    for i in range(row.size):
        row[i] = value


@kernel
def copy(row: Floats, source: Floats) -> None:
    for i in range(row.size):
        row[i] = source[i]


@kernel
def copy_rows(rows: Floats, source: Floats, lanes: int) -> None:
    for i in range(len(rows)):
        copy(rows[i, :lanes], source[i])


@kernel
def add(row: Floats, value: float) -> None:
    for i in range(row.size):
        row[i] += value


@kernel
def add_scaled(row: Floats, scale: float, source: Floats) -> None:
    for i in range(row.size):
        row[i] += scale * source[i]


@kernel
def add_two(row: Floats, scale: float, first: Floats, other_scale: float, second: Floats) -> None:
    for i in range(row.size):
        row[i] += scale * first[i] + other_scale * second[i]


@kernel
def add_product(row: Floats, scale: float, first: Floats, second: Floats) -> None:
    for i in range(row.size):
        row[i] += scale * first[i] * second[i]


@kernel
def assign_affine(row: Floats, offset: float, scale: float, source: Floats) -> None:
    for i in range(row.size):
        row[i] = offset + scale * source[i]


@kernel
def all_finite(row: Floats) -> bool:
    finite = True
    for i in range(row.size):
        finite &= abs(row[i]) < math.inf
    return finite


@inlined
def any_number(row: Floats) -> bool:
    """Whether any value is not NaN."""
    found = False
    for i in range(row.size):
        found |= not math.isnan(row[i])
    return found
