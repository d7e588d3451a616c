"""Matrix products over rows of particles, in place of BLAS, whose bits may depend on its threads.

Each loop takes four rows at a time: with short rows, starting a loop costs as much as running it.
"""

import numpy as np

from fastcmv._kernels.rows import add_scaled
from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import kernel


@kernel(interleave=1)
def add_combination(row: Floats, scale: float, coefficients: Floats, rows: Floats) -> None:
    """row += scale Σⱼ coefficients[j] rows[j]"""
    in_fours = coefficients.size & -4
    for j in range(0, in_fours, 4):
        a = scale * coefficients[j]
        b = scale * coefficients[j + 1]
        c = scale * coefficients[j + 2]
        d = scale * coefficients[j + 3]
        four = rows[j:]
        for i in range(row.size):
            row[i] = row[i] + a * four[0, i] + b * four[1, i] + c * four[2, i] + d * four[3, i]
    for j in range(in_fours, coefficients.size):
        add_scaled(row, scale * coefficients[j], rows[j])


@kernel(sums=True, interleave=1)
def add_dot_products(out: Floats, row: Floats, rows: Floats) -> None:
    """out[j] += row · rows[j]"""
    in_fours = out.size & -4
    for j in range(0, in_fours, 4):
        a = b = c = d = 0.0
        four = rows[j:]
        for i in range(row.size):
            a += row[i] * four[0, i]
            b += row[i] * four[1, i]
            c += row[i] * four[2, i]
            d += row[i] * four[3, i]
        out[j] += a
        out[j + 1] += b
        out[j + 2] += c
        out[j + 3] += d
    for j in range(in_fours, out.size):
        other = rows[j]
        product = 0.0
        for i in range(row.size):
            product += row[i] * other[i]
        out[j] += product


@kernel(sums=True)
def sum_of(row: Floats) -> float:
    total = 0.0
    for i in range(row.size):
        total += row[i]
    return total


@kernel(allocates=True)
def products_of_rows(a: Floats, b: Floats) -> Floats:
    """a bᵀ"""
    products = np.zeros((len(a), len(b)))
    for i in range(len(a)):
        add_dot_products(products[i], a[i], b)
    return products
