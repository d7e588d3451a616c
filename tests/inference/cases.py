"""Models with exact likelihoods, and the maximum of such a likelihood."""

import functools

import numpy as np
from scipy import optimize
from statsmodels.datasets import nile
from statsmodels.tools.numdiff import approx_hess3

import fastcmv as fc
from tests import oracles

FLOW = nile.load().data["volume"].to_numpy()[1:]
NILE = fc.Observations.from_samples(FLOW, np.arange(1, 100), t0=0)


def _weigh(x, y, p):
    if p.guard[0] < p.v[0] < p.guard[1]:
        raise ValueError("a forbidden variance")
    return fc.logpdf.normal(y, x, np.sqrt(p.v[1]))


LEVEL = fc.Model(
    transition=lambda x, z, p: x + np.sqrt(p.v[0] * p.times + p.plus) * z,
    log_density=_weigh,
    initial=lambda rng, n, p: rng.normal(1120, np.sqrt(p.v[1]), n),
    params={"v": [1e3, 1e4], "guard": [0.0, 0.0], "unused": 1.0, "times": 1.0, "plus": 0.0},
)


def nile_log_likelihood(q, h, flow=FLOW):
    """Kalman's recursion, for arrays of variances."""
    mean, var, total = 1120.0, h, 0.0
    for y in flow:
        spread = var + q + h
        total = total - ((y - mean) ** 2 / spread + np.log(2 * np.pi * spread)) / 2
        mean, var = y - h / spread * (y - mean), h - h * h / spread
    return total


# No state, so the likelihood has no noise and a run costs next to nothing.
LINE = fc.Model(
    transition=lambda x: x,
    log_density=lambda y, p, c: fc.logpdf.normal(
        y, p.a + p.b * c.u + p.gain * np.cos(p.angle), p.sd
    ),
    initial=0.0,
    params={"a": 0.0, "b": 0.0, "sd": 1.0, "gain": 0.0, "angle": 0.5},
)
WIDE = fc.Model(
    transition=lambda x: x,
    log_density=lambda y, p, c: fc.logpdf.normal(y, c.u @ p.beta, 1.0),
    initial=0.0,
    params={"beta": np.zeros(100)},
)


def wide_regression(rows=1200):
    """The data and inputs of `WIDE`, and the exact estimate and its covariance."""
    rng = np.random.default_rng(1)
    u = rng.normal(size=(rows, 100)) + 0.5 * rng.normal(size=(rows, 1))
    y = u @ rng.normal(size=100) + rng.normal(size=rows)
    covariance = np.linalg.inv(u.T @ u)
    return fc.Observations.from_samples(y), {"u": u}, covariance @ u.T @ y, covariance


# Euler's step takes a few particles below zero once s is about 0.5, and the root is then NaN.
ROOTED = fc.Model(
    drift=lambda x: 1 - x,
    diffusion=lambda x, p: p.s * np.sqrt(np.maximum(x, p.floor)),
    log_density=lambda x, y: fc.logpdf.normal(y, x, 0.3),
    initial=1.0,
    params={"s": 0.3, "floor": -np.inf},
)


def rooted_data(s):
    rng = np.random.default_rng(3)
    x = [1.0]
    for z in rng.normal(size=400):
        x.append(x[-1] + 0.1 * (1 - x[-1]) + s * np.sqrt(0.1 * max(x[-1], 0)) * z)
    return fc.Observations.from_samples(rng.normal(x[::5], 0.3), dt=0.5)


DT = 0.1
COUPLED = fc.Model(
    drift=lambda x, m, p: -x + p.coupling * m.mean,
    diffusion=0.6,
    common_diffusion=0.3,
    sensor=lambda x, m: x - 0.2 * m.mean,
    sensor_noise=lambda p: p.noise,
    initial=3.0,
    measure={"mean": fc.Mean()},
    params={"coupling": 0.6, "noise": 0.5},
)


@functools.cache
def coupled_path():
    """Drawn one increment at a time from the exact filter's prediction, at the model's values."""
    rng, dy = np.random.default_rng(3), []
    for _ in range(150):
        exact = _coupled_filter(np.array(dy), 0.6, 0.5)
        dy.append(rng.normal(0.8 * exact[0][-1] * DT, np.sqrt(0.25 * DT + exact[1][-1] * DT**2)))
    return fc.Observations.from_increments(dy, dt=DT)


def _coupled_filter(dy, coupling, noise):
    known = {"a": -1, "s1": 0.6, "s2": 0.3, "m0": 3.0, "c": 1 / noise, "cbar": -0.2 / noise}
    return oracles.linear_gaussian(dy / noise, DT, abar=coupling, **known)


def coupled_log_likelihood(coupling, noise):
    dy, variance = coupled_path().increments, noise**2 * DT
    as_noise = -(dy @ dy / variance + len(dy) * np.log(2 * np.pi * variance)) / 2
    return _coupled_filter(dy, coupling, noise)[2][-1] + as_noise


def maximum(log_likelihood, start):
    """The exact estimate, its covariance and its log-likelihood."""
    best = optimize.minimize(lambda v: -log_likelihood(*v), start, method="Nelder-Mead")
    hessian = approx_hess3(best.x, lambda v: -log_likelihood(*v))
    return best.x, np.linalg.inv(hessian), -best.fun
