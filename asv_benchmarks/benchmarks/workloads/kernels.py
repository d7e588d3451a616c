"""The public kernels on a million weighted points."""

import functools

import numpy as np

import fastcmv as fc

from . import Comparison, Job, in_particles

N = 10**6
LEVELS = [0.05, 0.5, 0.95]
CLOUDS = {
    "different laws": lambda rng, n: (rng.normal(size=n), rng.normal(0.5, 1.2, n)),
    "one law": lambda rng, n: rng.normal(size=(2, n)),
    "heavy tails": lambda rng, n: rng.standard_cauchy((2, n)),
    "far outlier": lambda rng, n: (np.append(rng.normal(size=n - 1), 1e9), rng.normal(size=n)),
    "many ties": lambda rng, n: np.round(3 * rng.normal(size=(2, n))),
    "two far modes": lambda rng, n: rng.normal(size=(2, n)) + 1e6 * rng.integers(0, 2, (2, n)),
    "five far modes": lambda rng, n: rng.normal(size=(2, n)) + 1e6 * rng.integers(0, 5, (2, n)),
    "many magnitudes": lambda rng, n: rng.lognormal(0, 5, (2, n)),
    "one large tie": lambda rng, n: np.maximum(rng.normal(size=(2, n)), -0.5),
}


def weights(n: int, seed: int = 0) -> np.ndarray:
    raw = np.random.default_rng(seed).random(n)
    return raw / raw.sum()


def distance(library: str, case: str, n: int) -> Job:
    data = (*CLOUDS[case](np.random.default_rng(2), n), weights(n, 0), weights(n, 1))
    if library == "fastcmv":
        return lambda: fc.wasserstein_1d(*data)
    if library == "SciPy":
        from scipy.stats import wasserstein_distance

        return lambda: wasserstein_distance(*data)
    import ot

    if library == "POT":
        return lambda: ot.wasserstein_1d(*data)
    return lambda: ot.emd2_1d(*data, metric="cityblock")


def quantiles(library: str) -> Job:
    x, w = np.random.default_rng(2).normal(size=N), weights(N)
    if library == "NumPy":
        return lambda: np.quantile(x, LEVELS, weights=w, method="inverted_cdf")
    return lambda: fc.kernels.weighted_quantile(x, LEVELS, w)


def resampling() -> Job:
    w = weights(N)
    return lambda: fc.kernels.systematic_resample(w, 1)[:: N // 10]


def w1(label: str, case: str, n: int) -> Comparison:
    peers = {
        name: functools.partial(distance, name, case, n) for name in ("SciPy", "POT", "POT emd2_1d")
    }
    return Comparison(f"W1, {label}", functools.partial(distance, "fastcmv", case, n), peers, 1e-4)


COMPARISONS = [
    *(w1(case, case, N) for case in CLOUDS),
    w1("10 points", "different laws", 10),
    Comparison(
        "quantiles", lambda: quantiles("fastcmv"), {"NumPy": lambda: quantiles("NumPy")}, 1e-5
    ),
    Comparison(
        "systematic resampling",
        resampling,
        {"particles": lambda: in_particles("systematic.py", N)},
        tolerance=30,  # in the ancestors' indexes, as the random shifts differ
    ),
]
