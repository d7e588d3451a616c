"""The dozen models at four sizes, beside NumPy, JAX and plain Numba.

Each gives the filter's mean and variance at every step, and returns the last mean of the first
component. A size is left out where the peers would need more than 2 GB for one array of states.
"""

import collections
import functools

import numba
import numpy as np

import fastcmv as fc

from . import Comparison, Job
from ._peers import systematic_ancestors
from ._wide_models import CASES, Case

DT = 0.01
STEPS = {10: 1000, 10**3: 1000, 10**5: 50, 10**7: 5}


def increments(n: int) -> np.ndarray:
    return DT**0.5 * np.random.default_rng(1).standard_normal(STEPS[n])


def ours(case: Case, n: int) -> Job:
    constant = np.ndim(case.diffusion) == 0 and not callable(case.diffusion)
    model = fc.Model(
        drift=case.drift,
        diffusion=np.full(np.shape(case.start), case.diffusion) if constant else case.diffusion,
        sensor=case.sensor,
        initial=case.start,
        params=case.params,
    )
    observations = fc.Observations.from_increments(increments(n), dt=DT)
    options = {"ess_threshold": 1.0} if case.always_resample else {"resample": None}
    return lambda: fc.run_filter(model, observations, n, seed=1, **options).mean[-1].flat[0]


def array_step(case: Case, xp, special, x, log_w, z, u, dy):
    drift, noise, h = case.arrays(xp, special, x)
    if np.ndim(noise) == 3:
        kick = (noise * z[:, None, :]).sum(-1)
    else:
        kick = z @ noise.T if np.ndim(noise) == 2 else noise * z
    x = x + drift * DT + DT**0.5 * kick
    log_w = log_w + h * (dy - 0.5 * h * DT)
    w = xp.exp(log_w - log_w.max())
    w /= w.sum()
    mean = w @ x
    moments = mean, w @ (x - mean) ** 2
    if case.always_resample:
        x = x[systematic_ancestors(xp, w, u)]
        log_w = xp.zeros(len(w))
    return x, log_w, moments


def with_numpy(case: Case, n: int) -> Job:
    from scipy import special

    def job() -> float:
        rng = np.random.default_rng(1)
        x = np.array([case.start]).repeat(n, 0)
        log_w = np.zeros(n)
        for dy in increments(n):
            z = rng.standard_normal(x.shape)
            x, log_w, moments = array_step(case, np, special, x, log_w, z, rng.random(), dy)
        return np.ravel(moments[0])[0]

    return job


def with_jax(case: Case, n: int) -> Job:
    import jax
    import jax.numpy as jnp
    from jax.scipy import special

    jax.config.update("jax_enable_x64", True)

    def step(carry, given):
        keys = jax.random.split(given[0])
        z = jax.random.normal(keys[0], carry[0].shape)
        u = jax.random.uniform(keys[1])
        *carry, moments = array_step(case, jnp, special, *carry, z, u, given[1])
        return carry, moments

    @jax.jit
    def run(key, dy):
        start = [jnp.array([case.start]).repeat(n, 0), jnp.zeros(n)]
        return jax.lax.scan(step, start, (jax.random.split(key, len(dy)), dy))[1]

    return lambda: np.ravel(run(jax.random.key(1), increments(n))[0][-1])[0]


def _jitted(function):
    """With its helpers, as a user of Numba would have decorated them."""
    helpers = {
        name: numba.njit(function.__globals__[name], fastmath=True)
        for name in function.__code__.co_names
        if getattr(function.__globals__.get(name), "__module__", None) == function.__module__
    }
    copy = type(function)(function.__code__, function.__globals__ | helpers)
    return numba.njit(copy, fastmath=True)


def with_plain_numba(case: Case, n: int) -> Job:
    drift = _jitted(case.drift)
    sensor = _jitted(case.sensor)
    resamples = case.always_resample
    d = np.size(case.start)
    fixed = case.diffusion
    noise = _jitted(fixed) if callable(fixed) else numba.njit(lambda x, p: fixed)
    p = collections.namedtuple("Params", [*case.params, "unused"])(*case.params.values(), 0.0)
    full = np.ndim(noise(np.array(case.start)[()], p)) == 2

    def move_scalar(x, i, p):
        h = sensor(x[i, 0], p)
        x[i, 0] += drift(x[i, 0], p) * DT + noise(x[i, 0], p) * DT**0.5 * np.random.randn()  # noqa: NPY002
        return h

    def move_vector(x, i, p):
        b = drift(x[i], p)
        s = noise(x[i], p)
        h = sensor(x[i], p)
        for j in range(d):
            z = DT**0.5 * np.random.randn()  # noqa: NPY002
            x[i, j] += b[j] * DT
            if full:
                for k in range(d):
                    x[i, k] += s[k][j] * z
            else:
                x[i, j] += s * z
        return h

    move = numba.njit(move_vector if d > 1 else move_scalar, fastmath=True)

    threads = numba.get_num_threads() if n > 1000 else 1

    @numba.njit(parallel=n > 1000, fastmath=True)
    def run(x, dys, p):
        np.random.seed(1)  # noqa: NPY002 - with some draws Euler's Lorenz-96 blows up
        log_w = np.zeros(n)
        w = np.empty(n)
        moments = np.empty((len(dys), 2, d))
        sums = np.empty((threads, 2 * d + 16))  # padded, so that threads share no cache line
        for k in range(len(dys)):
            for i in numba.prange(n):
                h = move(x, i, p)
                log_w[i] += h * (dys[k] - 0.5 * h * DT)
            peak = log_w.max()
            total = 0.0
            for i in numba.prange(n):
                w[i] = np.exp(log_w[i] - peak)
                total += w[i]
            for part in numba.prange(len(sums)):
                sums[part] = 0.0
                for i in range(part * n // len(sums), (part + 1) * n // len(sums)):
                    for j in range(d):
                        sums[part, j] += w[i] * x[i, j]
                        sums[part, d + j] += w[i] * x[i, j] ** 2
            for j in range(d):
                mean = second = 0.0
                for part in range(len(sums)):
                    mean = mean + sums[part, j] / total
                    second = second + sums[part, d + j] / total
                moments[k, 0, j] = mean
                moments[k, 1, j] = second - mean**2
            if resamples:
                old = x.copy()
                level = w[0] * n / total
                j = 0
                u = np.random.rand()  # noqa: NPY002
                for i in range(n):
                    while level < i + u and j < n - 1:
                        j += 1
                        level += w[j] * n / total
                    x[i, 0] = old[j, 0]
                    log_w[i] = 0.0
        return moments[-1, 0, 0]

    return lambda: run(np.tile(np.ravel(case.start), (n, 1)), increments(n), p)


PEERS = {"JAX": with_jax, "NumPy": with_numpy, "plain Numba": with_plain_numba}
COMPARISONS = [
    Comparison(
        f"wide: {name}, N = 10^{round(np.log10(n))}",
        functools.partial(ours, case, n),
        {peer: functools.partial(build, case, n) for peer, build in PEERS.items()},
        tolerance=(300 if n <= 1000 and "Lorenz" in name else 10) / n**0.5,  # chaos spreads them
        items=n * steps,
        group="" if "dense" in name else f"wide without dense, N = 10^{round(np.log10(n))}",
    )
    for n, steps in STEPS.items()
    for name, case in CASES.items()
    if n * np.size(case.start) <= 2.5e8
]
