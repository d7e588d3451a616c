"""Stochastic volatility, with the parameters and length of the dollar-sterling rate of 1981-85."""

import numpy as np

import fastcmv as fc

PARAMS = {"phi": 0.97611, "sigma": 0.16571, "beta": 0.64979}
STEPS = 936


def returns() -> np.ndarray:
    """Daily returns in per cent, simulated from the model."""
    phi, sigma, beta = PARAMS.values()
    shocks, noise = np.random.default_rng(1).standard_normal((2, STEPS))
    log_variance = np.empty(STEPS)
    log_variance[0] = sigma / np.sqrt(1 - phi**2) * shocks[0]
    for day in range(1, STEPS):
        log_variance[day] = phi * log_variance[day - 1] + sigma * shocks[day]
    return beta * np.exp(log_variance / 2) * noise


def model(**extra) -> "fc.Model":
    return fc.Model(
        transition=lambda x, z, p: p.phi * x + p.sigma * z,
        log_density=lambda x, y, p: fc.logpdf.normal(y, 0.0, p.beta * np.exp(x / 2)),
        initial=lambda rng, n, p: rng.normal(0.0, p.sigma / np.sqrt(1 - p.phi**2), n),
        params=PARAMS,
        **extra,
    )


def smcx_log_likelihood(key, y, n: int, phi, sigma, beta):
    """To be traced by JAX."""
    import jax
    import jax.numpy as jnp
    import smcx

    return smcx.bootstrap_filter(
        key,
        lambda key, n: sigma / jnp.sqrt(1 - phi**2) * jax.random.normal(key, (n, 1)),
        lambda key, x: phi * x + sigma * jax.random.normal(key, (1,)),
        lambda y, x: (
            -0.5 * (jnp.log(2 * jnp.pi * beta**2) + x[0] + (y[0] / beta) ** 2 * jnp.exp(-x[0]))
        ),
        y,
        n,
        store_history=False,
    ).marginal_loglik
