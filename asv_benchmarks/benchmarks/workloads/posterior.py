"""Metropolis-Hastings iterations on the volatility series, each a filter of 1000 particles.

All have the priors phi ~ U(0, 1), log sigma ~ N(-2, 1) and log beta ~ N(0, 1), and start at the
true values. The answer is the chains' mean log-likelihood.
"""

import functools
import time
import warnings

import numpy as np

import fastcmv as fc

from . import Comparison, Job, Timed, in_particles
from ._volatility import PARAMS, model, returns, smcx_log_likelihood

N = 1000
ITERATIONS = 100


def ours(chains: int, iterations: int = ITERATIONS) -> Job:
    from scipy import stats

    built = model()
    y = fc.Observations.from_samples(returns())
    priors = {
        "phi": stats.uniform(0, 1),
        "sigma": stats.lognorm(1, scale=np.exp(-2)),
        "beta": stats.lognorm(1),
    }
    size = {"chains": chains, "tune": iterations // 2, "draws": iterations // 2}
    size |= {"qmc": False, "method": "bootstrap"}  # as the peers' filters are

    def job() -> Timed:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # short chains
            began = time.perf_counter()
            posterior = fc.sample_posterior(built, y, N, priors, seed=1, **size)
        # The sampler also seeks the mode, and may then take another number of particles.
        iterated = chains * (iterations + 1)
        work = posterior.runs - iterated + iterated * posterior.n_particles / N
        seconds = (time.perf_counter() - began) * chains * iterations / work
        return Timed(posterior.log_likelihood.mean(), seconds)

    return job


def with_smcx(chains: int, iterations: int = ITERATIONS) -> Job:
    """smcx has no sampler of this kind, so this is one compiled scan around its filter."""
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    y = jnp.asarray(returns())
    phi = PARAMS["phi"]
    start = jnp.log(jnp.array([phi / (1 - phi), PARAMS["sigma"], PARAMS["beta"]]))

    def score(key, u):
        value = smcx_log_likelihood(key, y, N, jax.nn.sigmoid(u[0]), *jnp.exp(u[1:]))
        return value, value - jnp.log1p(jnp.cosh(u[0])) - ((u[1] + 2) ** 2 + u[2] ** 2) / 2

    def iterate(state, key):
        step, run, coin = jax.random.split(key, 3)
        u = state[0] + 0.2 * jax.random.normal(step, (3,))
        tried = u, *score(run, u)
        moves = tried[2] + jax.random.exponential(coin) > state[2]
        state = jax.tree.map(lambda new, old: jnp.where(moves, new, old), tried, state)
        return state, state[1]

    def chain(key):
        keys = jax.random.split(key, iterations + 1)
        return jax.lax.scan(iterate, (start, *score(keys[0], start)), keys[1:])[1].mean()

    run = jax.jit(chain if chains == 1 else jax.vmap(chain))
    key = jax.random.key(1)
    return lambda: float(run(key if chains == 1 else jax.random.split(key, chains)).mean())


def with_particles(iterations: int = ITERATIONS) -> Job:
    return in_particles("posterior.py", returns(), N, PARAMS, iterations)


COMPARISONS = [
    Comparison(
        "Metropolis-Hastings iteration, one chain",
        functools.partial(ours, 1),
        {"smcx": functools.partial(with_smcx, 1), "particles": with_particles},
        tolerance=3.0,
        items=ITERATIONS,
    ),
    Comparison(
        "Metropolis-Hastings iteration, four chains",
        functools.partial(ours, 4),
        {"smcx": functools.partial(with_smcx, 4)},
        tolerance=3.0,
        items=4 * ITERATIONS,
    ),
]
