"""A bootstrap filter with resampling, whole and one sample at a time."""

import functools

import fastcmv as fc

from . import Comparison, Job, in_particles
from ._volatility import PARAMS, STEPS, model, returns, smcx_log_likelihood


def ours(n: int) -> Job:
    built = model()
    y = returns()
    return lambda: fc.run_filter(built, fc.Observations.from_samples(y), n, seed=1).log_likelihood


def streaming(n: int) -> Job:
    built = model()
    y = returns().tolist()

    def job() -> float:
        live = fc.Filter(built, n, seed=1)
        for sample in y:
            result = live.update(fc.Observations.from_samples([sample]))
        return result.log_likelihood

    return job


def with_smcx(n: int) -> Job:
    import jax

    jax.config.update("jax_enable_x64", True)
    run = jax.jit(lambda key, y: smcx_log_likelihood(key, y, n, **PARAMS))
    y = returns()
    return lambda: float(run(jax.random.key(1), y))


def with_particles(n: int) -> Job:
    return in_particles("volatility.py", returns(), n, PARAMS)


def peers(n: int) -> dict:
    return {
        "smcx": functools.partial(with_smcx, n),
        "particles": functools.partial(with_particles, n),
    }


COMPARISONS = [
    Comparison("volatility, N = 1000", lambda: ours(1000), peers(1000), 3.0, 1000 * STEPS),
    Comparison(
        "volatility, N = 10^6",
        lambda: ours(10**6),
        peers(10**6),
        tolerance=0.2,
        items=10**6 * STEPS,
        warm_up=False,
    ),
    Comparison(
        "one Filter.update, N = 1000",
        lambda: streaming(1000),
        {"particles": lambda: with_particles(1000)},
        tolerance=3.0,
        items=STEPS,
    ),
    Comparison(  # so few particles that the time is all overhead
        "one Filter.update, N = 10",
        lambda: streaming(10),
        {"a row of run_filter": lambda: ours(10)},
        tolerance=1e-9,
        items=STEPS,
    ),
]
