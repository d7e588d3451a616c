"""Whole trajectories of the volatility series, against the fastest smoother in `particles`."""

import numpy as np

import fastcmv as fc

from . import Comparison, Job, in_particles
from ._volatility import PARAMS, STEPS, model, returns


def ours(n: int) -> Job:
    y = returns()
    built = model(
        transition_log_density=lambda x, previous, p: fc.logpdf.normal(x, p.phi * previous, p.sigma)
    )
    return lambda: fc.smooth(built, fc.Observations.from_samples(y), n, seed=1).mean


def comparison(n: int) -> Comparison:
    return Comparison(
        f"smoothing, N = {n}",
        lambda: ours(n),
        {"particles": lambda: in_particles("smoothing.py", returns(), n, PARAMS)},
        tolerance=15 / n**0.5,
        items=n * STEPS,
    )


def wide() -> Job:
    """Ten components with little noise, whose paths go back by regression."""
    built = fc.Model(
        drift=lambda x: -0.01 * x,
        diffusion=np.full(10, 0.1),
        sensor=lambda x: x,
        sensor_noise=2.0,
        initial=lambda rng, n: rng.normal(0.0, 0.7, (n, 10)),
    )
    data = fc.Observations.from_samples(np.random.default_rng(1).normal(0.0, 2.0, (500, 10)))
    return lambda: fc.smooth(built, data, 10_000, dt=1, seed=1).mean


COMPARISONS = [
    comparison(1000),
    comparison(10_000),
    Comparison("smoothing by regression, d = 10", wide, {}, tolerance=0, items=10_000 * 500),
]
