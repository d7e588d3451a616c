"""Normalised weights and their effective sample size."""

import numpy as np
from numpy.typing import ArrayLike

from fastcmv._kernels.maths.exponential import exp
from fastcmv._kernels.weights import peak_of, total_and_squares
from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import kernel
from fastcmv._numba.threads import chunk_range, parallel_for
from fastcmv.kernels._checks import checked_log_weights, checked_weights
from fastcmv.kernels._dual import dual, threaded

BLOCK = 2048


@kernel(interleave=4)
def _exponentiate(
    part: int, parts: int, log_weights: Floats, peak: float, weights: Floats, totals: Floats
) -> None:
    for b in range(*chunk_range(part, parts, totals.size)):
        logs, block = log_weights[b * BLOCK : (b + 1) * BLOCK], weights[b * BLOCK : (b + 1) * BLOCK]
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
    totals = np.empty((weights.size + BLOCK - 1) // BLOCK)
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
