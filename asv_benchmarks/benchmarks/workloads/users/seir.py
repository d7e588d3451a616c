"""A seasonal epidemic in whole numbers, as epidemiologists write it, beside NumPy."""

import functools
from types import SimpleNamespace

import numpy as np
from scipy import stats

import fastcmv as fc

from .. import Comparison, Job

POPULATION = 500_000.0
DEATH = 0.02 / 52  # time is in weeks
DT = 0.5
WEEKS = 78
PARAMS = {
    "r0": 18.0,
    "amp": 0.25,
    "onset": 7 / 8,
    "recovery": 7 / 5,
    "rho": 0.5,
    "size": 30.0,
    "noise": 0.08,
    "imports": 2.0,
    "s0": 0.06,
}
GRID = np.arange(0, WEEKS + 1, DT)
INPUTS = {"season": (GRID, np.cos(2 * np.pi * GRID / 52))}


def leave(n, first, second, dt, rng):
    """Two competing risks."""
    both = rng.binomial(n, -np.expm1(-(first + second) * dt))
    by_first = rng.binomial(both, first / (first + second))
    return by_first, both - by_first


def step(x, p, c, dt, rng):
    s, e, i, cases = x
    force = p.r0 * p.recovery * (1 + p.amp * c.season) * (i + p.imports) / POPULATION
    infected, died = leave(s, force * rng.gamma(dt / p.noise**2, p.noise**2) / dt, DEATH, dt, rng)
    born = rng.poisson(DEATH * POPULATION * dt)
    onsets = rng.binomial(e, -np.expm1(-p.onset * dt))
    recovered = rng.binomial(i, -np.expm1(-p.recovery * dt))
    return (
        s + born - infected - died,
        e + infected - onsets,
        i + onsets - recovered,
        cases + recovered,
    )


def model():
    return fc.Model(
        transition=step,
        log_density=lambda x, y, p: fc.logpdf.negative_binomial(y, p.rho * x[3] + 0.1, p.size),
        sample=lambda x, p, rng: rng.poisson(rng.gamma(p.size, (p.rho * x[3] + 0.1) / p.size)),
        initial=lambda p: (round(p.s0 * POPULATION), 100, 80, 0),
        reset=3,
        params=PARAMS,
    )


def numpy_filter(n, reports=None, seed=1):
    """The log-likelihood of the reports; or, without them, new reports from particle 0."""
    rng = np.random.default_rng(seed)
    p = SimpleNamespace(**PARAMS)
    x = np.outer([round(p.s0 * POPULATION), 100, 80, 0], np.ones(n, int))
    log_likelihood = 0.0
    made = []

    class Draws:
        binomial = rng.binomial
        gamma = staticmethod(lambda shape, scale: rng.gamma(shape, scale, n))
        poisson = staticmethod(lambda mean: rng.poisson(mean, n))

    for week in range(WEEKS):
        for season in INPUTS["season"][1][2 * week : 2 * week + 2]:
            x = np.array(step(x, p, SimpleNamespace(season=season), DT, Draws))
        chance = p.size / (p.size + p.rho * x[3] + 0.1)
        if reports is None:
            made.append(rng.negative_binomial(p.size, chance[0]))
        else:
            scores = stats.nbinom.logpmf(reports[week], p.size, chance)
            weights = np.exp(scores - scores.max())
            log_likelihood += scores.max() + np.log(weights.mean())
            ends = np.cumsum(weights)
            x = x[:, np.searchsorted(ends, ends[-1] * (rng.random() + np.arange(n)) / n)]
        x[3] = 0
    return made if reports is None else log_likelihood


def reports() -> list[int]:
    return numpy_filter(1, seed=3)


def ours(n: int) -> Job:
    built = model()
    data = fc.Observations.from_samples(reports(), np.arange(1, WEEKS + 1), t0=0)
    return lambda: fc.run_filter(built, data, n, dt=DT, inputs=INPUTS, seed=1).log_likelihood


def with_numpy(n: int) -> Job:
    return functools.partial(numpy_filter, n, reports())


COMPARISONS = [
    Comparison(
        f"SEIR, N = 10^{power}",
        functools.partial(ours, 10**power),
        {"NumPy": functools.partial(with_numpy, 10**power)},
        tolerance=100 / 10 ** (power / 2),  # one run's standard deviation is 0.44 at N = 10^3
        items=10**power * WEEKS / DT,
    )
    for power in (3, 5)
]
