"""The tangent estimator of Picard's error, against NumPy with the derivatives in closed form."""

import numpy as np

import fastcmv as fc

from . import Comparison, Job

GAPS = 256
N = 320_000


def path() -> "fc.Observations":
    steps = 16 * GAPS
    increments = np.random.default_rng(0).normal(1 / steps, steps**-0.5, steps)
    return fc.Observations.from_increments(increments, dt=1 / steps).coarsen(16)


def ours(n: int) -> Job:
    coarse = path()
    model = fc.Model(
        drift=lambda x: -np.sin(x),
        diffusion=lambda x: 0.8 + 0.3 * np.cos(x),
        sensor=lambda x: 2 * np.sin(x),
        initial=lambda rng, n: rng.normal(1.0, 0.4**0.5, n),
    )
    return lambda: fc.studies.leading_error(model, coarse, n, np.sin, seed=1, resample=None).mean[
        1:
    ]


def with_numpy(n: int) -> Job:
    coarse = path()
    dt = 1 / GAPS

    def job() -> np.ndarray:
        rng = np.random.default_rng(1)
        means = []
        x, (v, lam, log_w) = rng.normal(1.0, 0.4**0.5, n), np.zeros((3, n))
        sin = np.sin(x)
        cos = np.cos(x)
        for dy, dz in zip(coarse.increments, coarse.integrals.dz[:, 0], strict=True):
            sigma = 0.8 + 0.3 * cos
            dw = rng.normal(0.0, dt**0.5, n)
            a = sigma * sigma
            zeta = dz - dt * sin
            lam += 2 * cos * v * (dy - 2 * dt * sin) - sin * (2 * cos + a) * zeta
            v += 2 * a * cos * zeta - v * (dt * cos + 0.3 * sin * dw)
            log_w += 2 * sin * (dy - dt * sin)
            x += sigma * dw - dt * sin
            sin = np.sin(x)
            cos = np.cos(x)
            w = np.exp(log_w - log_w.max())
            w /= w.sum()
            means.append(w @ ((sin - w @ sin) * lam + cos * v))
        return np.array(means)

    return job


COMPARISONS = [
    Comparison("leading error", lambda: ours(N), {"NumPy": lambda: with_numpy(N)}, 0.015, N * GAPS)
]
