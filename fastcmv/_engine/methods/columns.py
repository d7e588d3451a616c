"""The cloud as the remedies see it: NumPy arrays with a column for each particle."""

from collections.abc import Callable

import numpy as np

from fastcmv._engine.noise import draw_normals
from fastcmv._kernels.random import Purpose
from fastcmv._kernels.rows import add_scaled, copy, fill
from fastcmv._measure.particles import Particles, select_tile
from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import kernel
from fastcmv._numba.threads import chunk_range, parallel_for

_BLOCK = 256  # columns of a product that stay in the cache

Stack = Callable[[Floats], Floats]
"""Gives an array of each MPI rank, along a new first axis."""


def columns_of(tiles: Floats, n: int) -> Floats:
    """Tiled memory with the shape (rows, n)."""
    count, rows, size = tiles.shape
    return np.array(tiles.transpose(1, 0, 2), order="C").reshape(rows, count * size)[:, :n]


def write_columns(tiles: Floats, columns: Floats) -> None:
    size = tiles.shape[2]
    whole, rest = divmod(columns.shape[1], size)
    tiles[:whole] = columns[:, : whole * size].reshape(len(columns), whole, size).transpose(1, 0, 2)
    if rest:
        tiles[whole, :, :rest] = columns[:, whole * size :]


def normalised(log_weights: Floats, stack: Stack) -> tuple[Floats, float, float]:
    """Weights that sum to one over all the ranks, the log of their total, and their ESS."""
    peak = stack(np.array([log_weights.max()])).max()
    weights = np.exp(log_weights - peak)
    total, squares = stack(np.array([weights.sum(), np.square(weights).sum()])).sum(axis=0)
    return weights / total, peak + np.log(total), total * total / squares


def sample_of(columns: Floats, weights: Floats, count: int, stack: Stack, rank: int) -> Floats:
    """A systematic sample of the whole cloud, the same on every rank."""
    levels = np.cumsum(weights)
    edges = np.r_[0.0, stack(levels[-1:]).cumsum()]
    points = (np.arange(count) + 0.5) * (edges[-1] / count)
    is_own = (edges[rank] <= points) & (points < edges[rank + 1])
    chosen = levels[:-1].searchsorted(points - edges[rank], "right")
    return stack(np.where(is_own, columns[:, chosen], 0.0)).sum(axis=0)


def product(matrix: Floats, columns: Floats, threads: int) -> Floats:
    """``matrix @ columns``. Unlike BLAS it skips zeros, and gives one result on any threads."""
    out = np.empty((len(matrix), columns.shape[1]))
    _multiply(out, np.ascontiguousarray(matrix), np.ascontiguousarray(columns), threads)
    return out


@kernel
def _multiply(out: Floats, matrix: Floats, columns: Floats, threads: int) -> None:
    parallel_for(_multiply_blocks, threads, (out, matrix, columns))


@kernel
def _multiply_blocks(part: int, parts: int, out: Floats, matrix: Floats, columns: Floats) -> None:
    for block in range(*chunk_range(part, parts, -(-out.shape[1] // _BLOCK))):
        first = block * _BLOCK
        for i in range(len(matrix)):
            row = out[i, first : first + _BLOCK]
            fill(row, 0.0)
            for j in range(len(columns)):
                if matrix[i, j]:
                    add_scaled(row, matrix[i, j], columns[j, first:])


def row_normals(particles: Particles, rows: int) -> Floats:
    """So many normals for each particle, whose address is the cloud's key and row of results."""
    normals = np.empty((rows, particles.n))
    _draw(normals, particles)
    return normals


@kernel
def _draw(normals: Floats, particles: Particles) -> None:
    parallel_for(_draw_tiles, particles.threads, (normals, particles))


@kernel
def _draw_tiles(part: int, parts: int, normals: Floats, particles: Particles) -> None:
    worker = particles.workers[part]
    for tile in range(*chunk_range(part, parts, len(particles.x))):
        select_tile(worker, particles, tile)
        for j in range(len(normals)):
            draw_normals(worker.noise, worker, Purpose.JITTER.value, worker.scope.row, j)
            copy(normals[j, worker.first : worker.first + worker.lanes], worker.noise)
