"""Regenerate MULTIPLIERS of fastcmv/_kernels/qmc/lattice.py.

python tools/search_lattice.py

The first is the golden ratio. Each later one is the best of many random candidates, given those
before it: component-by-component search (Sloan and Reztsov, 2002), for all sizes at once.
"""

import math

import numpy as np

DIMENSIONS = 12
CANDIDATES = 1500
SIZES = 2 ** np.arange(4, 21)
FIRST_ROUND = 2**13  # all candidates are tried up to this size, and the best few beyond it
FINALISTS = 12
WEIGHT = 3.0  # of a dimension; less would look at single dimensions, and more at many together


def factor(multiplier: int, size: int) -> np.ndarray:
    """One dimension's part in the covariance of two points that are 0, 1, ... places apart."""
    u = np.arange(size, dtype=np.uint64) * np.uint64(multiplier) / 2.0**64
    return 1 + WEIGHT * (u * u - u + 1 / 6)


def score(covariance: np.ndarray) -> float:
    """The log-variance of the mean of the first n points, summed over the sizes n."""
    total = 0.0
    for n in SIZES[covariance.size >= SIZES]:
        lag = np.arange(n) / n
        # A point's place in the order is one more dimension.
        excess = covariance[:n] * (1 + WEIGHT * (lag * lag - lag + 1 / 6)) - 1
        total += math.log((2 * (1 - lag) @ excess - excess[0]) / n)
    return total


def ranked(candidates: list[int], covariance: np.ndarray) -> list[int]:
    return sorted(candidates, key=lambda each: score(covariance * factor(each, covariance.size)))


def main() -> None:
    rng = np.random.default_rng(0)
    covariance = np.ones(SIZES[-1])
    best = 0x9E3779B97F4A7C15
    for _ in range(DIMENSIONS):
        print(f"0x{best:016X},")
        covariance *= factor(best, covariance.size)
        candidates = (rng.integers(2**64, size=CANDIDATES, dtype=np.uint64) | 1).tolist()
        best = ranked(ranked(candidates, covariance[:FIRST_ROUND])[:FINALISTS], covariance)[0]


if __name__ == "__main__":
    main()
