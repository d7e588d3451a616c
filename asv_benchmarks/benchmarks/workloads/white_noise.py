"""A source on a 64 x 64 image. Neither profile factors into rows times columns.

No run resamples. The answer is the last mean.
"""

import functools

import numpy as np

from . import Comparison

SIDE = 64
FRAMES = 10
DT = 0.01
PEAK = 40.0
SHARPNESS = 25.0
SPREAD = 0.15
AXIS = (np.arange(SIDE) + 0.5) * 2 / SIDE - 1
MASS = (2 / SIDE) ** 2
BLOCK = 16  # particles at a time, so that NumPy's one work array stays in the cache


def rational(square):
    return 1 / (1 + square)


def exponential(square):
    return np.exp(-np.sqrt(square))


def frames(profile):
    signal = PEAK * profile(SHARPNESS * ((AXIS[:, None] - 0.2) ** 2 + AXIS**2)) * MASS * DT
    noise = np.random.default_rng(0).normal(0, np.sqrt(MASS * DT), (FRAMES, SIDE, SIDE))
    return signal + noise


def ours(profile, n):
    import fastcmv as fc

    model = fc.Model(
        drift=lambda x: (-x[1], x[0]),
        diffusion=(SPREAD, SPREAD),
        sensor=lambda x, u: PEAK * profile(SHARPNESS * ((x[0] - u[0]) ** 2 + (x[1] - u[1]) ** 2)),
        initial=lambda rng, n: SPREAD * rng.standard_normal((n, 2)),
        cells=fc.Cells.grid([(-1, 1), (-1, 1)], SIDE),
    )
    data = fc.Observations.from_increments(frames(profile), dt=DT)
    return lambda: fc.run_filter(model, data, n, seed=1, resample=None, progress=False).mean[-1]


def with_numpy(profile, n):
    data = frames(profile).reshape(FRAMES, -1)
    work = np.empty((BLOCK, SIDE, SIDE))

    def gain(x, dy):
        down, across = (SHARPNESS * (x[:, [axis]] - AXIS) ** 2 for axis in (0, 1))
        h = work[: len(x)]
        if profile is rational:
            np.reciprocal(np.add(1 + down[:, :, None], across[:, None], out=h), out=h)
        else:
            np.sqrt(np.add(down[:, :, None], across[:, None], out=h), out=h)
            np.exp(np.negative(h, out=h), out=h)
        h = h.reshape(len(x), -1)
        return PEAK * (h @ dy) - PEAK**2 * MASS * DT / 2 * np.vecdot(h, h)

    def job():
        rng = np.random.default_rng(1)
        x = SPREAD * rng.standard_normal((n, 2))
        log_weights = np.zeros(n)
        for dy in data:
            for first in range(0, n, BLOCK):
                log_weights[first : first + BLOCK] += gain(x[first : first + BLOCK], dy)
            x += DT * x[:, ::-1] * [-1, 1] + SPREAD * np.sqrt(DT) * rng.standard_normal((n, 2))
            mean = np.average(x, axis=0, weights=np.exp(log_weights - log_weights.max()))
        return mean

    return job


def with_jax(profile, n):
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    shape = rational if profile is rational else lambda square: jnp.exp(-jnp.sqrt(square))

    def step(state, given):
        (x, log_weights), (dy, key) = state, given

        def gain(x):
            h = PEAK * shape(SHARPNESS * ((x[0] - AXIS)[:, None] ** 2 + (x[1] - AXIS) ** 2))
            return jnp.sum(h * (dy - h * MASS * DT / 2))

        log_weights += jax.lax.map(gain, x, batch_size=250)
        x += DT * x[:, ::-1] * jnp.array([-1, 1]) + SPREAD * DT**0.5 * jax.random.normal(
            key, (n, 2)
        )
        return (x, log_weights), jax.nn.softmax(log_weights) @ x

    @jax.jit
    def run(data, key):
        keys = jax.random.split(key, FRAMES + 1)
        start = SPREAD * jax.random.normal(keys[0], (n, 2)), jnp.zeros(n)
        return jax.lax.scan(step, start, (data, keys[1:]))[1][-1]

    data = jnp.asarray(frames(profile))
    return lambda: np.asarray(run(data, jax.random.key(1)))


def comparison(profile, n=10_000):
    bound = [functools.partial(setup, profile, n) for setup in (ours, with_numpy, with_jax)]
    return Comparison(
        f"white noise, 4096 cells, {profile.__name__}",
        bound[0],
        {"NumPy": bound[1], "JAX": bound[2]},
        tolerance=1.5 / np.sqrt(n),
        items=n * FRAMES * SIDE**2,
    )


COMPARISONS = [comparison(rational), comparison(exponential)]
