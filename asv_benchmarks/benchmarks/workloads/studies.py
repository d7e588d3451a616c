"""Many small runs, the explicit example's experiment, and the studies of convergence."""

import functools
import runpy
from pathlib import Path

import numba
import numpy as np

import fastcmv as fc

from . import Comparison

RUNS = 1000
N = 100
LINEAR = {"a": -1.0, "abar": 0.5, "s1": 0.6, "s2": 0.3, "c": 1.0, "cbar": -0.2, "m0": 1.0}


def linear_step(x, mean, dw, dy, dt):
    """The moved particles, and what their log-weights gain."""
    h = x - 0.2 * mean
    return x + (0.5 * mean - x) * dt + 0.6 * dw + 0.3 * (dy - h * dt), h * (dy - 0.5 * h * dt)


def brownian(steps):
    noise = np.random.default_rng(0).normal(0, steps**-0.5, steps)
    return fc.Observations.from_increments(noise, dt=1 / steps)


def many_runs(steps, resample, runs=RUNS, threads=None, one_by_one=False):
    model = fc.Model(
        drift=lambda x, m: 0.5 * m.mean - x,
        diffusion=0.6,
        common_diffusion=0.3,
        sensor=lambda x, m: x - 0.2 * m.mean,
        initial=1.0,
        measure={"mean": fc.Mean()},
    )
    shared = {"model": model, "observations": brownian(steps), "n_particles": N}
    shared |= {"resample": "systematic" if resample else None, "ess_threshold": 0.95}

    def job():
        each = [shared | {"seed": seed} for seed in range(runs)]
        before = numba.get_num_threads()
        numba.set_num_threads(threads or before)
        results = [fc.run_filter(**run) for run in each] if one_by_one else fc.run_many(each)
        numba.set_num_threads(before)
        return np.mean([result.mean[-1] for result in results])

    return job


def many_runs_in_jax(steps, resample, runs=RUNS):
    """One scan under vmap. It keeps the same columns at each time as a Result does."""
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)

    def step(carry, given):
        (x, log_w, mean), (key, dy) = carry, given
        move, pick = jax.random.split(key) if resample else (key, None)
        x, gain = linear_step(x, mean, jax.random.normal(move, (N,)) / steps**0.5, dy, 1 / steps)
        log_w += gain
        peak = log_w.max()
        w = jnp.exp(log_w - peak)
        total = w.sum()
        w = w / total
        log_mass = peak + jnp.log(total / N)
        mean = w @ x
        ess = 1 / (w @ w)
        row = mean, w @ (x - mean) ** 2, ess, log_mass
        if resample:  # under vmap both branches of a cond run
            below = jnp.ceil(N * jnp.cumsum(w) - jax.random.uniform(pick)).astype(int)
            parents = jnp.cumsum(jnp.zeros(N, int).at[below].add(1, mode="drop"))
            low = ess < 0.95 * N
            x = jnp.where(low, x[parents], x)
            log_w = jnp.where(low, log_mass, log_w)
            mean = jnp.where(low, x.mean(), mean)
        return (x, log_w, mean), row

    def run(key, increments):
        start = jnp.ones(N), jnp.zeros(N), jnp.ones(())
        return jax.lax.scan(step, start, (jax.random.split(key, steps), increments))

    compiled = jax.jit(jax.vmap(run, (0, None)))
    dy = jnp.asarray(brownian(steps).increments)
    keys = jax.random.split(jax.random.key(0), runs)
    return lambda: float(compiled(keys, dy)[1][0][:, -1].mean())


def many(name, steps, resample):
    ours = functools.partial(many_runs, steps, resample)
    peers = {
        "JAX under vmap": functools.partial(many_runs_in_jax, steps, resample),
        "run_many on one thread": functools.partial(ours, threads=1),
        "a loop of run_filter": functools.partial(ours, one_by_one=True),
    }
    return Comparison(name, ours, peers, tolerance=0.012, items=RUNS)


SIZES = range(5, 100, 10)


def summary(errors):
    """The typical log of N e_N. The mean of e_N itself is too heavy-tailed to compare."""
    return np.mean(np.log(np.multiply(errors, SIZES)))


def experiment(repeats=100, dt=1e-5):
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "explicit_solution.py"))
    return lambda: summary(example["errors"](SIZES, repeats, dt))


def explicit_errors(rng, shape, dt):
    """The error of one run of shape (N,), or of several of shape (repeats, N). Parameters are 1."""
    t = dt * np.arange(round(0.1 / dt) + 1)
    runs = (*shape[:-1], 1)[: 2 * len(shape) - 2]  # a single run works with scalars
    across = {"axis": -1, "keepdims": bool(runs)}
    dy = rng.normal(0, dt**0.5, (len(t) - 1, *runs))
    e, column = np.exp(t), (-1, *(1,) * len(runs))
    integral = np.cumsum(np.insert(e[:-1].reshape(column) * dy, 0, 0.0, axis=0), axis=0)
    f = np.exp(integral + (t - np.expm1(2 * t) / 4).reshape(column))
    x = np.full(shape, 2.0)
    g = np.ones(shape)
    log_w = np.zeros(shape)
    worst = np.zeros(runs)
    for k in range(len(dy)):
        w = np.exp(log_w - log_w.max(**across))
        y = x + ((w * x).sum(**across) / w.sum(**across) - 2 * f[k])
        dw = rng.normal(0, dt**0.5, shape)
        h = y - g
        log_w += h * (dy[k] - dt / 2 * h)
        x += (y - e[k]) * (dt + dw) + f[k] * dt + (x - g) * (e[k] * dy[k])
        g *= np.exp(dw + dt / 2)
        gap = x - g - f[k + 1]
        worst = np.maximum(worst, (gap * gap).sum(**across))
    return worst.ravel() / shape[-1]


def experiment_in_numpy(batched, repeats=100, dt=1e-5):
    def job():
        rng = np.random.default_rng(0)
        shapes = [[(repeats, n)] if batched else [(n,)] * repeats for n in SIZES]
        errors = [[explicit_errors(rng, shape, dt) for shape in each] for each in shapes]
        return summary(np.reshape(errors, (len(SIZES), repeats)).T)

    return job


STEPS = 256
REPEATS = 100
CLOUDS, STRIDES = (100, 300, 1000, 3000), (4, 8, 16, 32)


def study_in_particles(repeats=REPEATS):
    model = fc.models.LinearGaussian(**LINEAR)
    data = brownian(STEPS)
    known = {"mean": model.exact(data).mean}
    options = {"exact": lambda _: known, "repeats": repeats, "n_times": 1, "seed": 0}
    study = functools.partial(fc.studies.convergence_in_particles, model, data, CLOUDS, **options)
    return lambda: np.log(study().table["error"]).mean()


def study_in_step(repeats=REPEATS):
    model = fc.models.LinearGaussian(**LINEAR)
    steps = np.divide(STRIDES, STEPS)
    given = model, brownian(STEPS), 1000, steps
    study = functools.partial(fc.studies.convergence_in_step, *given, repeats=repeats, n_times=1)
    return lambda: np.log(study(seed=0).table["error"]).mean()


def own_step(x, log_w, dw, dy, dt):
    """A step of clouds, one in each row, on their own means."""
    w = np.exp(log_w - log_w.max(axis=1, keepdims=True))
    mean = np.einsum("ij,ij->i", w, x) / w.sum(axis=1)
    x, gain = linear_step(x, mean[:, None], dw, dy, dt)
    return x, log_w + gain


def mean_square(gap):
    return np.einsum("ij,ij->i", gap, gap) / gap.shape[1]


def study_in_particles_in_numpy(repeats=REPEATS):
    """All the repeats at once. It finds e_N alone, without A, Ψ or the twins' weights."""
    data = brownian(STEPS)
    means = fc.models.LinearGaussian(**LINEAR).exact(data).mean

    def error(rng, n):
        x = twin = np.ones((repeats, n))
        log_w = np.zeros_like(x)
        worst = 0.0
        for mean, dy in zip(means, data.increments, strict=False):
            dw = rng.normal(0, STEPS**-0.5, x.shape)
            x, log_w = own_step(x, log_w, dw, dy, 1 / STEPS)
            twin = twin * (1 - 1.3 / STEPS) + 0.6 * dw + (0.56 * mean / STEPS + 0.3 * dy)
            worst = np.maximum(worst, mean_square(x - twin))
        return worst.mean()

    return lambda: np.log([error(np.random.default_rng(n), n) for n in CLOUDS]).mean()


def study_in_step_in_numpy(repeats=REPEATS):
    """All the repeats at once, and the error alone."""
    y = brownian(STEPS).values

    def job():
        rng = np.random.default_rng(0)
        w = np.zeros((repeats, 1000))
        fine = w + 1, w
        clouds = dict.fromkeys(STRIDES, fine)
        since = dict.fromkeys(STRIDES, w)
        worst = dict.fromkeys(STRIDES, 0.0)
        for k in range(1, STEPS + 1):
            dw = rng.normal(0, STEPS**-0.5, w.shape)
            fine = own_step(*fine, dw, y[k] - y[k - 1], 1 / STEPS)
            w = w + dw
            for r in (r for r in STRIDES if k % r == 0):
                clouds[r] = own_step(*clouds[r], w - since[r], y[k] - y[k - r], r / STEPS)
                since[r] = w
                worst[r] = np.maximum(worst[r], mean_square(clouds[r][0] - fine[0]))
        return np.log([each.mean() for each in worst.values()]).mean()

    return job


COMPARISONS = [
    many("run_many_1000_steps", 1000, resample=False),
    many("run_many_1000_steps_resampled", 1000, resample=True),
    many("run_many_100_steps", 100, resample=False),
    Comparison(
        "explicit_experiment",
        experiment,
        {
            "NumPy, a run at a time": functools.partial(experiment_in_numpy, batched=False),
            "NumPy, 100 repeats in each array": functools.partial(
                experiment_in_numpy, batched=True
            ),
        },
        tolerance=0.25,
        warm_up=False,
    ),
    Comparison(
        "study_in_particles", study_in_particles, {"NumPy": study_in_particles_in_numpy}, 0.4
    ),
    Comparison("study_in_step", study_in_step, {"NumPy": study_in_step_in_numpy}, 0.1),
]
