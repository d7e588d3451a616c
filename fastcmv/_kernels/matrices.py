"""Algebra on small matrices, with no allocation and no LAPACK."""

import math

from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import inlined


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
def cholesky(factor: Floats, matrix: Floats, singular: float) -> None:
    """The lower triangular factor of a positive semi-definite matrix, which ``factor`` may be.

    A column is zero where its pivot is no more than ``singular`` times its diagonal entry.
    """
    for i in range(len(matrix)):
        diagonal = matrix[i, i]
        for j in range(i + 1):
            rest = matrix[i, j]
            for k in range(j):
                rest -= factor[i, k] * factor[j, k]
            if j < i:
                factor[i, j] = rest / factor[j, j] if factor[j, j] else 0.0
            else:
                factor[i, i] = math.sqrt(rest) if rest > singular * diagonal else 0.0
        for j in range(i + 1, len(matrix)):
            factor[i, j] = 0.0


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
