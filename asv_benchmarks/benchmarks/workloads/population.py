"""Hidden crowds, many simulated paths, and a large flock.

The crowd follows dX = K (mean - X) dt + OWN dW + SHOCK dB, and its mean is sampled with noise.
"""

import functools
from typing import Any

import numpy as np

import fastcmv as fc

from . import Comparison, Job, Unavailable

K = 2.0
OWN = 0.6
SHOCK = 0.8
NOISE = 0.3
DT = 0.02
STEPS = 100
CROWDS = 4096
MEMBERS = 128
_RNG = np.random.default_rng(1)
INDEX = np.cumsum(SHOCK * DT**0.5 * _RNG.standard_normal(STEPS)) + _RNG.normal(0, NOISE, STEPS)
SAMPLES = fc.Observations.from_samples(INDEX, DT * np.arange(1, STEPS + 1), t0=0)

PATHS = 1000
PARTICLES = 200
GAIN = 1.5


def _jax() -> Any:
    try:
        import jax
    except ImportError as error:
        raise Unavailable("needs jax") from error
    jax.config.update("jax_enable_x64", True)
    return jax


# Each job gives the last filtered mean of the crowd.


def crowds(n_members: int | None) -> Job:
    model = fc.Model(
        drift=lambda x, m: K * (m.mean - x),
        diffusion=OWN,
        common_diffusion=SHOCK,
        log_density=lambda m, y: fc.logpdf.normal(y, m.mean, NOISE),
        initial=0.0,
        population={"mean": fc.Mean()},
    )
    options = {"dt": DT, "seed": 1, "n_members": n_members, "method": "bootstrap"}
    record = {"crowd": fc.Mean(lambda m: m.mean)}
    return lambda: fc.run_filter(model, SAMPLES, CROWDS, record=record, **options).records["crowd"][
        -1
    ]


def plain_filter() -> Job:
    """As many particles as the crowds have members, each of which stands for a crowd's mean."""
    model = fc.Model(
        drift=lambda x, p: p.rate * x,
        diffusion=SHOCK,
        log_density=lambda x, y: fc.logpdf.normal(y, x, NOISE),
        initial=0.0,
        params={"rate": 0.0},
    )
    options = {"dt": DT, "seed": 1, "method": "bootstrap"}
    return lambda: fc.run_filter(model, SAMPLES, CROWDS * MEMBERS, **options).mean[-1]


def nested_numpy() -> float:
    rng = np.random.default_rng(1)
    x = np.zeros((CROWDS, MEMBERS))
    means = np.zeros(CROWDS)
    log_weights = np.zeros(CROWDS)
    for y in INDEX:
        shocks = SHOCK * DT**0.5 * rng.standard_normal(CROWDS)
        x *= 1 - K * DT
        x += (K * DT * means + shocks)[:, None]
        x += rng.normal(0, OWN * DT**0.5, x.shape)
        means = x.mean(axis=1)
        log_weights -= 0.5 * ((y - means) / NOISE) ** 2
        weights = np.exp(log_weights - log_weights.max())
        weights /= weights.sum()
        estimate = weights @ means
        if 1 / (weights @ weights) < CROWDS / 2:
            points = (np.arange(CROWDS) + rng.random()) / CROWDS
            parents = np.searchsorted(weights.cumsum()[:-1], points)
            x = x[parents]
            means = means[parents]
            log_weights[:] = 0
    return estimate


def _resampled_in_jax(jax: Any, key: Any, x: Any, log_weights: Any) -> Any:
    """Systematically, if the effective sample size is below half."""
    jnp = jax.numpy
    n = len(x)
    weights = jax.nn.softmax(log_weights)

    def resample() -> Any:
        points = (jnp.arange(n) + jax.random.uniform(key)) / n
        return x[jnp.searchsorted(weights.cumsum()[:-1], points)], jnp.zeros(n)

    return jax.lax.cond(1 / (weights @ weights) < n / 2, resample, lambda: (x, log_weights))


def nested_jax() -> Job:
    jax = _jax()
    jnp = jax.numpy

    def step(carry: Any, row: Any) -> Any:
        x, log_weights = carry
        y, key = row
        own, common, resampling = jax.random.split(key, 3)
        noise = OWN * jax.random.normal(own, x.shape) + SHOCK * jax.random.normal(
            common, (CROWDS, 1)
        )
        x = x + K * DT * (x.mean(axis=1, keepdims=True) - x) + DT**0.5 * noise
        means = x.mean(axis=1)
        log_weights = log_weights - 0.5 * ((y - means) / NOISE) ** 2
        estimate = jax.nn.softmax(log_weights) @ means
        return _resampled_in_jax(jax, resampling, x, log_weights), estimate

    @jax.jit
    def run(key: Any) -> Any:
        start = jnp.zeros((CROWDS, MEMBERS)), jnp.zeros(CROWDS)
        return jax.lax.scan(step, start, (INDEX, jax.random.split(key, STEPS)))[1][-1]

    return lambda: float(run(jax.random.key(1)))


# Each job gives the mean square of the last true state of dX = -GAIN m dt + dW, dY = X dt + dB.


def _steered() -> "fc.Model":
    return fc.Model(
        drift=lambda m: -GAIN * m.mean,
        diffusion=1.0,
        sensor=lambda x: x,
        initial=0.0,
        measure={"mean": fc.Mean()},
    )


def many_paths() -> Job:
    simulate = functools.partial(fc.simulate, _steered(), STEPS * DT, DT, n_particles=PARTICLES)
    return lambda: np.mean(simulate(n_paths=PATHS, seed=1).signal[:, -1] ** 2)


def loop_over_simulate() -> Job:
    simulate = functools.partial(fc.simulate, _steered(), STEPS * DT, DT, n_particles=PARTICLES)
    return lambda: np.mean([simulate(seed=seed).signal[-1] ** 2 for seed in range(PATHS)])


def paths_in_jax() -> Job:
    jax = _jax()
    jnp = jax.numpy

    def step(carry: Any, key: Any) -> Any:
        truth, x, log_weights = carry
        moving, resampling = jax.random.split(key)
        noise = DT**0.5 * jax.random.normal(moving, (PARTICLES + 2,))
        push = -GAIN * DT * (jax.nn.softmax(log_weights) @ x)
        log_weights = log_weights - 0.5 * (truth * DT + noise[0] - x * DT) ** 2 / DT
        cloud = _resampled_in_jax(jax, resampling, x + push + noise[2:], log_weights)
        return (truth + push + noise[1], *cloud), None

    def path(key: Any) -> Any:
        start = 0.0, jnp.zeros(PARTICLES), jnp.zeros(PARTICLES)
        return jax.lax.scan(step, start, jax.random.split(key, STEPS))[0][0]

    run = jax.jit(jax.vmap(path))
    return lambda: float(jnp.mean(run(jax.random.split(jax.random.key(1), PATHS)) ** 2))


def flock(n: int) -> Job:
    """Cucker and Smale's. It gives the last variance of the velocities."""
    sums = fc.Convolution(lambda r: 1 / (1 + r**2), of=lambda x: x[0], weight=lambda x: (1.0, x[1]))
    model = fc.Model(
        drift=lambda x, m: (x[1], m.sums[1] - m.sums[0] * x[1]),
        initial=lambda rng, n: rng.standard_normal((n, 2)),
        population={"sums": sums},
    )
    return lambda: fc.simulate(model, STEPS * DT, DT, n_particles=n, seed=1).law.var[-1, 1]


COMPARISONS = [
    *(
        Comparison(
            f"population: {CROWDS} hidden crowds {label}",
            functools.partial(crowds, n_members),
            {"the plain filter": plain_filter, "NumPy": lambda: nested_numpy, "JAX": nested_jax},
            tolerance=0.03,
            items=CROWDS * MEMBERS * STEPS,
        )
        for label, n_members in {"by default": None, f"of n_members={MEMBERS}": MEMBERS}.items()
    ),
    Comparison(
        f"population: simulate(n_paths={PATHS}) with {PARTICLES} particles",
        many_paths,
        {"a loop over simulate": loop_over_simulate, "vmapped JAX": paths_in_jax},
        tolerance=0.4,
        items=PATHS,
    ),
    Comparison(
        "population: a flock of 10^5",
        functools.partial(flock, 10**5),
        {},
        tolerance=0.01,
        items=10**5 * STEPS,
    ),
]
