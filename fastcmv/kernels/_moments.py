"""Weighted means, variances and covariances, from the same block summaries as the engine's."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastcmv._kernels.moments import (
    FIRST,
    PEAK,
    SQUARES,
    TOTAL,
    centred_product,
    heavy_particle,
    mean_and_spread,
    merge_summaries,
)
from fastcmv._kernels.rows import fill
from fastcmv._kernels.weights import LOWEST, peak_of, total_and_squares
from fastcmv._numba.arrays import Floats, Integers
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.threads import chunk_range, parallel_for
from fastcmv.kernels._checks import as_rows, checked_points, weights_for
from fastcmv.kernels._dual import dual, shaped_like, threaded

BLOCK = 1024


@inlined
def _relative_weights(out: Floats, weights: Floats) -> float:
    """Write the weights as shares of the largest, and give its logarithm."""
    peak = peak_of(weights) if weights.size else 1.0
    fill(out, 1.0 if peak > 0 else 0.0)
    for i in range(weights.size if peak > 0 else 0):
        out[i] = weights[i] / peak
    return math.log(peak) if peak > 0 else LOWEST


@inlined
def _summarize_block(weights: Floats, columns: Floats, pairs: Integers, summary: Floats) -> None:
    summary[TOTAL], summary[SQUARES] = total_and_squares(weights)
    heavy, products = heavy_particle(weights), FIRST + 2 * len(columns)
    for j in range(len(columns)):
        moments = mean_and_spread(weights, summary[TOTAL], columns[j], columns[j, heavy])
        summary[FIRST + 2 * j], summary[FIRST + 2 * j + 1] = moments
    for pair in range(len(pairs)):
        i, j = pairs[pair, 0], pairs[pair, 1]
        mean_i, mean_j = summary[FIRST + 2 * i], summary[FIRST + 2 * j]
        summary[products + pair] = centred_product(weights, columns[i], mean_i, columns[j], mean_j)


@kernel(allocates=True)
def _summarize_blocks(
    part: int, parts: int, x: Floats, weights: Floats, pairs: Integers, blocks: Floats
) -> None:
    longest = min(BLOCK, len(x))
    relative, columns = np.empty(longest), np.empty((x.shape[1], longest))
    for b in range(*chunk_range(part, parts, len(blocks))):
        rows = x[b * BLOCK : (b + 1) * BLOCK]
        for j in range(len(columns)):
            for i in range(len(rows)):
                columns[j, i] = rows[i, j]
        block = relative[: len(rows)]
        blocks[b, PEAK] = _relative_weights(block, weights[b * BLOCK : (b + 1) * BLOCK])
        _summarize_block(block, columns, pairs, blocks[b])


@threaded
@kernel(allocates=True)
def _summarize(x: Floats, weights: Floats, crossed: int, threads: int) -> tuple[Floats, ...]:
    """The means, the variances, and the covariances among the first ``crossed`` components."""
    d, pairs, count = x.shape[1], np.empty((crossed * (crossed - 1) // 2, 2), np.int64), 0
    for i in range(crossed):
        for j in range(i):
            pairs[count, 0], pairs[count, 1], count = i, j, count + 1
    summary = np.empty(FIRST + 2 * d + count)
    blocks = np.empty(((len(x) + BLOCK - 1) // BLOCK, summary.size))
    parallel_for(_summarize_blocks, threads, (x, weights, pairs, blocks))
    merge_summaries(blocks, d, pairs, summary)

    mean, variance, covariance = np.empty(d), np.empty(d), np.empty((crossed, crossed))
    for j in range(d):
        mean[j], variance[j] = summary[FIRST + 2 * j], summary[FIRST + 2 * j + 1]
    for j in range(crossed):
        covariance[j, j] = variance[j]
    for pair in range(count):
        i, j = pairs[pair, 0], pairs[pair, 1]
        covariance[i, j] = covariance[j, i] = summary[FIRST + 2 * d + pair]
    return mean, variance, covariance


@dual
def _moments(values: ArrayLike, weights: ArrayLike | None, crossed: bool) -> tuple[Any, ...]:
    x = checked_points(values, "values")
    rows, w = as_rows(x), weights_for(len(x), weights, "weights")
    mean, variance, covariance = _summarize(x.size, rows, w, rows.shape[1] if crossed else 0)
    return shaped_like(mean, x[0]), shaped_like(variance, x[0]), covariance


@dual
def weighted_mean(values: ArrayLike, weights: ArrayLike | None = None) -> Any:
    """Σ w x / Σ w: a number for values of shape (N,), and d numbers for (N, d)."""
    return _moments(values, weights, False)[0]


@dual
def weighted_variance(values: ArrayLike, weights: ArrayLike | None = None) -> Any:
    """Σ w (x - mean)² / Σ w for each component. A large offset costs no accuracy.

    >>> weighted_variance(1e9 + np.arange(3), [1, 2, 1])
    0.5
    """
    return _moments(values, weights, False)[1]


@dual
def weighted_covariance(values: ArrayLike, weights: ArrayLike | None = None) -> Floats:
    """The (d, d) matrix Σ w (x - mean)(x - mean)ᵀ / Σ w. Values of shape (N,) have d = 1."""
    return _moments(values, weights, True)[2]
