"""Normalised weights, and weighted moments from the same block summaries as the engine's."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastcmv._kernels.checks import (
    as_rows,
    checked_log_weights,
    checked_points,
    checked_weights,
    weights_for,
)
from fastcmv._kernels.dual import dual, shaped_like, threaded
from fastcmv._kernels.maths import exp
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

# Sums are taken by blocks, so that threads change no bit. A block stays in the L1 cache.
_WEIGHTS_BLOCK = 2048
_BLOCK = 1024


@kernel(interleave=4)
def _exponentiate(
    part: int, parts: int, log_weights: Floats, peak: float, weights: Floats, totals: Floats
) -> None:
    """Write the weights relative to ``peak``, and each block's total."""
    for b in range(*chunk_range(part, parts, totals.size)):
        start = b * _WEIGHTS_BLOCK
        logs = log_weights[start : start + _WEIGHTS_BLOCK]
        block = weights[start : start + _WEIGHTS_BLOCK]
        for i in range(block.size):
            block[i] = exp(logs[i] - peak)  # the engine's quicker form drops weights below 1e-152
        totals[b] = total_and_squares(block)[0]


@kernel
def _divide(part: int, parts: int, weights: Floats, total: float) -> None:
    start, stop = chunk_range(part, parts, weights.size)
    block = weights[start:stop]
    for i in range(block.size):
        block[i] /= total


@threaded
@kernel(allocates=True)
def _normalize(log_weights: Floats, weights: Floats, threads: int) -> None:
    totals = np.empty((weights.size + _WEIGHTS_BLOCK - 1) // _WEIGHTS_BLOCK)
    parallel_for(_exponentiate, threads, (log_weights, peak_of(log_weights), weights, totals))
    parallel_for(_divide, threads, (weights, total_and_squares(totals)[0]))


@dual
def normalize_log_weights(log_weights: ArrayLike) -> Floats:
    """Weights that sum to one, in proportion to exp(log_weights). -inf gives a weight of zero.

    >>> normalize_log_weights([-2000, -2001, -2003])
    array([0.70538451, 0.25949646, 0.03511903])
    """
    logs = checked_log_weights(log_weights, "log_weights")
    weights = np.empty(logs.size)
    _normalize(logs.size, logs, weights)
    return weights


@dual
def effective_sample_size(weights: ArrayLike) -> float:
    """(Σ w)² / Σ w²: N for equal weights, and 1 when one particle has them all."""
    w = checked_weights(weights, "weights")
    total, squares = total_and_squares(w)
    return min(total * total / squares, float(w.size))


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
    """Write all of a block's ``summary`` but its peak. ``columns`` has a row for each variable."""
    summary[TOTAL], summary[SQUARES] = total_and_squares(weights)
    heavy = heavy_particle(weights)
    products = FIRST + 2 * len(columns)
    for j in range(len(columns)):
        moments = mean_and_spread(weights, summary[TOTAL], columns[j], columns[j, heavy])
        summary[FIRST + 2 * j], summary[FIRST + 2 * j + 1] = moments
    for pair in range(len(pairs)):
        i = pairs[pair, 0]
        j = pairs[pair, 1]
        mean_i = summary[FIRST + 2 * i]
        mean_j = summary[FIRST + 2 * j]
        summary[products + pair] = centred_product(weights, columns[i], mean_i, columns[j], mean_j)


@kernel(allocates=True)
def _summarize_blocks(
    part: int, parts: int, x: Floats, weights: Floats, pairs: Integers, blocks: Floats
) -> None:
    """Write each block's summary to its row of ``blocks``."""
    longest = min(_BLOCK, len(x))
    relative = np.empty(longest)
    columns = np.empty((x.shape[1], longest))
    for b in range(*chunk_range(part, parts, len(blocks))):
        rows = x[b * _BLOCK : (b + 1) * _BLOCK]
        for j in range(len(columns)):
            for i in range(len(rows)):
                columns[j, i] = rows[i, j]
        block = relative[: len(rows)]
        blocks[b, PEAK] = _relative_weights(block, weights[b * _BLOCK : (b + 1) * _BLOCK])
        _summarize_block(block, columns, pairs, blocks[b])


@threaded
@kernel(allocates=True)
def _summarize(x: Floats, weights: Floats, crossed: int, threads: int) -> tuple[Floats, ...]:
    """The means, the variances, and the covariances among the first ``crossed`` components."""
    d = x.shape[1]
    pairs = np.empty((crossed * (crossed - 1) // 2, 2), np.int64)
    count = 0
    for i in range(crossed):
        for j in range(i):
            pairs[count, 0] = i
            pairs[count, 1] = j
            count += 1
    summary = np.empty(FIRST + 2 * d + count)
    blocks = np.empty(((len(x) + _BLOCK - 1) // _BLOCK, summary.size))
    parallel_for(_summarize_blocks, threads, (x, weights, pairs, blocks))
    merge_summaries(blocks, d, pairs, summary)

    mean = np.empty(d)
    variance = np.empty(d)
    covariance = np.empty((crossed, crossed))
    for j in range(d):
        mean[j] = summary[FIRST + 2 * j]
        variance[j] = summary[FIRST + 2 * j + 1]
    for j in range(crossed):
        covariance[j, j] = variance[j]
    for pair in range(count):
        i = pairs[pair, 0]
        j = pairs[pair, 1]
        covariance[i, j] = covariance[j, i] = summary[FIRST + 2 * d + pair]
    return mean, variance, covariance


@dual
def _moments(values: ArrayLike, weights: ArrayLike | None, crossed: bool) -> tuple[Any, ...]:
    """The mean, the variance, and the covariance, which is empty unless ``crossed``."""
    x = checked_points(values, "values")
    rows = as_rows(x)
    w = weights_for(len(x), weights, "weights")
    mean, variance, covariance = _summarize(x.size, rows, w, rows.shape[1] if crossed else 0)
    return shaped_like(mean, x[0]), shaped_like(variance, x[0]), covariance


@dual
def weighted_mean(values: ArrayLike, weights: ArrayLike | None = None) -> Any:
    """Σ w x / Σ w: a number for values of shape (N,), and d numbers for (N, d).

    ``values`` are the x, and ``weights`` the w, by default equal.
    """
    return _moments(values, weights, False)[0]


@dual
def weighted_variance(values: ArrayLike, weights: ArrayLike | None = None) -> Any:
    """Σ w (x - mean)² / Σ w for each component. A large offset costs no accuracy.

    ``values`` are the x, and ``weights`` the w, by default equal.

    >>> weighted_variance(1e9 + np.arange(3), [1, 2, 1])
    0.5
    """
    return _moments(values, weights, False)[1]


@dual
def weighted_covariance(values: ArrayLike, weights: ArrayLike | None = None) -> Floats:
    """The (d, d) matrix Σ w (x - mean)(x - mean)ᵀ / Σ w. Values of shape (N,) have d = 1.

    ``values`` are the x, and ``weights`` the w, by default equal.
    """
    return _moments(values, weights, True)[2]
