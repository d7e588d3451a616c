"""Whole trajectories of the volatility series, against the fastest smoother in `particles`."""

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


COMPARISONS = [comparison(1000), comparison(10_000)]
