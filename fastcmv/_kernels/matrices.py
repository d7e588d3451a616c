"""Algebra on the small matrices of observation noise, with no allocation and no LAPACK."""

import math

from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import inlined

_SINGULAR = 1e-14  # a pivot this small beside its diagonal entry is rounding error


@inlined
def clear(matrix: Floats) -> None:
    for i in range(matrix.shape[0]):
        for j in range(matrix.shape[1]):
            matrix[i, j] = 0.0


@inlined
def multiply(out: Floats, scale: float, a: Floats, b: Floats) -> None:
    """out = scale a b"""
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            total = 0.0
            for k in range(len(b)):
                total += a[i, k] * b[k, j]
            out[i, j] = scale * total


@inlined
def add_gram(out: Floats, scale: float, a: Floats) -> None:
    """out += scale a aᵀ"""
    for i in range(len(a)):
        for j in range(len(a)):
            for k in range(a.shape[1]):
                out[i, j] += scale * a[i, k] * a[j, k]


@inlined
def cholesky(factor: Floats, matrix: Floats, seen: Floats) -> float:
    """Factor the rows and columns where ``seen`` is not NaN, and leave the others zero.

    Returns their log-determinant, which is NaN unless they are positive definite.
    """
    log_determinant = 0.0
    for i in range(len(matrix)):
        for j in range(len(matrix)):
            factor[i, j] = 0.0
            if j <= i and not math.isnan(seen[i]) and not math.isnan(seen[j]):
                rest = matrix[i, j]
                for k in range(j):
                    rest -= factor[i, k] * factor[j, k]
                if j < i:
                    factor[i, j] = rest / factor[j, j]
                else:
                    factor[i, i] = math.sqrt(rest) if rest > _SINGULAR * matrix[i, i] else math.nan
                    log_determinant += 2 * math.log(factor[i, i])
    return log_determinant


@inlined
def invert(inverse: Floats, factor: Floats) -> None:
    """The inverse of the matrix that has this Cholesky factor; zero where the factor is."""
    n = len(factor)
    for column in range(n):
        solution = inverse[column]
        for i in range(n):
            rest = 1.0 if i == column else 0.0
            for k in range(i):
                rest -= factor[i, k] * solution[k]
            solution[i] = rest / factor[i, i] if factor[i, i] else 0.0
        for i in range(n - 1, -1, -1):
            rest = solution[i]
            for k in range(i + 1, n):
                rest -= factor[k, i] * solution[k]
            solution[i] = rest / factor[i, i] if factor[i, i] else 0.0
