"""The fifteen models on simulated data, beside one bootstrap filter in NumPy and one in JAX.

All work in float64, resample systematically when the effective sample size falls below N / 2, and
return the log-likelihood. Only fastcmv also finds each row's mean and variance.

To study one model, take ``case = CASES["Ricker"]``, and then ``case.model()``,
``case.observations(n)`` and ``case.dt``; or run ``ours(case, n)()``.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np
from scipy import special

import fastcmv as fc

from .. import Comparison, Job
from .._peers import systematic_ancestors
from . import arrays, models

SMALL = 10**3
LARGE = 10**5


@dataclasses.dataclass
class Case:
    model: Callable[[], "fc.Model"]
    equations: type[arrays.Equations]
    rows: int  # of the series. A large cloud gets its first fifth, to keep the suite short
    noise: float  # the standard deviation of the series' log-likelihood at N = SMALL, over 40 seeds

    @property
    def dt(self) -> float | None:
        """`run_filter`'s; None for a map in discrete time."""
        return None if self.model().discrete else self.equations.gap / self.equations.steps

    def for_arrays(self, n: int, xp=np, special=special) -> arrays.Equations:
        return self.equations(self.model().params, n, xp, special)

    def length(self, n: int) -> int:
        return self.rows if n <= SMALL else self.rows // 5

    def samples(self, n: int) -> np.ndarray:
        """The data for a cloud of ``n``, made without fastcmv."""
        rng = np.random.default_rng(0)
        truth = self.for_arrays(1)
        state = truth.start(rng)
        samples = [0.0]
        for row in range(self.length(n)):
            state = cross_gap(truth, rng, row, samples[-1], state)
            particle = [component[..., 0][()] for component in state]
            samples.append(truth.observe(rng, (row + 1) * truth.gap, *particle))
            state = truth.reset(*state)
        return np.array(samples[1:], float)

    def observations(self, n: int) -> "fc.Observations":
        times = self.equations.gap * np.arange(1, self.length(n) + 1)
        return fc.Observations.from_samples(self.samples(n), times, t0=0)

    def tolerance(self, n: int) -> float:
        """Six standard deviations of the difference between two runs."""
        return 6 * self.noise * math.sqrt(2 * SMALL / n * self.length(n) / self.rows)


CASES = {
    "measles": Case(models.measles, arrays.Measles, 50, 0.31),
    "Ricker": Case(models.ricker, arrays.Ricker, 500, 1.6),
    "Gompertz": Case(models.gompertz, arrays.Gompertz, 500, 0.84),
    "blowflies": Case(models.blowflies, arrays.Blowflies, 200, 0.61),
    "renewal": Case(models.renewal, arrays.Renewal, 200, 0.88),
    "theta-logistic": Case(models.theta_logistic, arrays.ThetaLogistic, 500, 0.86),
    "leverage": Case(models.leverage, arrays.Leverage, 500, 0.24),
    "Bates": Case(models.bates, arrays.Bates, 500, 2.2),
    "regimes": Case(models.regimes, arrays.Regimes, 500, 0.39),
    "bearings": Case(models.bearings, arrays.Bearings, 200, 0.35),
    "turning": Case(models.turning, arrays.Turning, 200, 2.3),
    "terrain": Case(models.terrain, arrays.Terrain, 400, 0.73),
    "neuron": Case(models.neuron, arrays.Neuron, 150, 0.36),
    "Lorenz-96": Case(models.lorenz96, arrays.Lorenz96, 100, 5.7),
    "outliers": Case(models.outliers, arrays.Outliers, 500, 2.4),
}


def ours(case: Case, n: int, seed: int = 1) -> Job:
    model = case.model()
    observations = case.observations(n)
    dt = case.dt
    return lambda: fc.run_filter(model, observations, n, dt=dt, seed=seed).log_likelihood


def cross_gap(equations: arrays.Equations, rng, row, latest, cloud: tuple) -> tuple:
    for step in range(equations.steps):
        cloud = equations.move(rng, row * equations.gap + step * equations.dt, latest, *cloud)
    return cloud


def filter_row(equations: arrays.Equations, rng, branch, state: tuple, row, y) -> tuple:
    """Move, weigh and perhaps resample. ``branch`` has the meaning of ``jax.lax.cond``."""
    xp = equations.xp
    n = equations.n
    cloud, log_weights, log_likelihood, latest = state
    cloud = cross_gap(equations, rng, row, latest, cloud)
    log_weights = log_weights + equations.log_density((row + 1) * equations.gap, y, *cloud)
    peak = log_weights.max()
    weights = xp.exp(log_weights - peak)
    total = weights.sum()
    gain = peak + xp.log(total / n)
    u = rng.random(())

    def resample() -> tuple:
        ancestors = systematic_ancestors(xp, weights / total, u)
        return tuple(xp.take(each, ancestors, axis=-1, mode="clip") for each in cloud), xp.zeros(n)

    # Not `@`, which would wake the threads of NumPy's BLAS for one short sum.
    uneven = total**2 < n / 2 * xp.einsum("i,i", weights, weights)
    kept, kept_log_weights = branch(uneven, resample, lambda: (cloud, log_weights - gain))
    return equations.reset(*kept), kept_log_weights, log_likelihood + gain, y


def with_numpy(case: Case, n: int, seed: int = 1) -> Job:
    equations = case.for_arrays(n)
    samples = case.samples(n)

    def branch(condition, if_true, if_false):
        return if_true() if condition else if_false()

    def job() -> float:
        rng = np.random.default_rng(seed)
        state = equations.start(rng), np.zeros(n), 0.0, 0.0
        for row, y in enumerate(samples):
            state = filter_row(equations, rng, branch, state, row, y)
        return state[2]

    return job


def with_jax(case: Case, n: int, seed: int = 1) -> Job:
    import jax
    import jax.numpy as jnp
    import jax.scipy.special

    jax.config.update("jax_enable_x64", True)
    equations = case.for_arrays(n, jnp, jax.scipy.special)
    samples = jnp.asarray(case.samples(n))

    class Draws:
        """NumPy's names for JAX's samplers, each call with a key of its own."""

        def __init__(self, key):
            self.key = key

        def next_key(self):
            self.key, key = jax.random.split(self.key)
            return key

        def standard_normal(self, shape):
            return jax.random.normal(self.next_key(), shape)

        def random(self, shape):
            return jax.random.uniform(self.next_key(), shape)

        def poisson(self, mean, shape):
            """By inversion, which is far faster than JAX's own sampler for a small fixed mean."""
            cdf = special.pdtr(np.arange(64), mean)
            u = self.random(shape)
            return sum((u > level).astype(float) for level in cdf[cdf < 1])

    def advance(state, given):
        key, row, y = given
        return filter_row(equations, Draws(key), jax.lax.cond, state, row, y), None

    @jax.jit
    def run(key, cloud, samples):
        state = cloud, jnp.zeros(n), 0.0, jnp.zeros_like(samples[0])
        rows = jax.random.split(key, len(samples)), jnp.arange(len(samples)), samples
        return jax.lax.scan(advance, state, rows)[0][2]

    def job() -> float:
        cloud = equations.start(np.random.default_rng(seed))
        return float(run(jax.random.key(seed), cloud, samples))

    return job


def comparison(name: str, case: Case, n: int) -> Comparison:
    peers = {"NumPy": functools.partial(with_numpy, case, n)}
    if case.equations.suits_jax:
        peers["JAX"] = functools.partial(with_jax, case, n)
    size = f"N = 10^{round(math.log10(n))}"
    return Comparison(
        f"users: {name}, {size}",
        functools.partial(ours, case, n),
        peers,
        tolerance=case.tolerance(n),
        items=n * case.length(n) * case.equations.steps,
        group=f"users, {size}",
    )


COMPARISONS = [comparison(name, case, n) for n in (SMALL, LARGE) for name, case in CASES.items()]
