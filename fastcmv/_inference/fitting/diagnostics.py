"""Whether chains have mixed, by the statistics of Vehtari and others (2021).

Each takes an array of shape (chain, draw). They work on ranks, so heavy tails do no harm, and on
the halves of the chains, so a chain that drifts is noticed.
"""

import math

import numpy as np
from scipy import special

from fastcmv._numba.arrays import Floats


def r_hat(trace: Floats) -> float:
    """Near 1 if the chains agree in place and in spread. It is infinite if they cannot tell."""
    if not _can_tell(trace):
        return math.inf
    halves = _halves(trace)
    folded = np.abs(halves - np.median(halves))
    return max(_variance_ratio(_normal_scores(each)) for each in (halves, folded))


def effective_sample_size(trace: Floats) -> float:
    """The number of independent draws that would place the bulk of the law as well."""
    if not _can_tell(trace):
        return 0.0
    scores = _normal_scores(_halves(trace))
    draws = scores.shape[1]
    spectrum = np.fft.rfft(scores - scores.mean(axis=1, keepdims=True), 2 * draws)
    covariances = np.fft.irfft(np.abs(spectrum) ** 2)[:, :draws].mean(axis=0) / draws
    within = covariances[0] * draws / (draws - 1)
    correlations = 1 - (within - covariances) / (covariances[0] + scores.mean(axis=1).var(ddof=1))
    correlations[0] = 1.0
    # Sums over pairs of lags are positive and fall, until they are only noise (Geyer, 1992).
    pairs = correlations[: draws // 2 * 2].reshape(-1, 2).sum(axis=1)
    time = 2 * np.minimum.accumulate(pairs).clip(0).sum() - 1
    return float(scores.size / max(time, 1 / math.log10(scores.size)))


def _can_tell(trace: Floats) -> bool:
    return bool(trace.shape[1] >= 4 and np.isfinite(trace).all() and np.ptp(trace, axis=1).any())


def _halves(trace: Floats) -> Floats:
    half = trace.shape[1] // 2
    return np.concatenate([trace[:, :half], trace[:, -half:]])


def _normal_scores(trace: Floats) -> Floats:
    from scipy.stats import rankdata

    return special.ndtri((rankdata(trace).reshape(trace.shape) - 3 / 8) / (trace.size + 1 / 4))


def _variance_ratio(chains: Floats) -> float:
    """Gelman and Rubin's (1992), of all the draws' spread to that within a chain."""
    within = chains.var(axis=1, ddof=1).mean()
    if not within:
        return math.inf
    return math.sqrt(1 - 1 / chains.shape[1] + chains.mean(axis=1).var(ddof=1) / within)
