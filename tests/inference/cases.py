"""Two models with exact likelihoods, and the maximum of such a likelihood."""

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
    transition=lambda x, z, p: x + np.sqrt(p.v[0]) * z,
    log_density=_weigh,
    initial=lambda rng, n, p: rng.normal(1120, np.sqrt(p.v[1]), n),
    params={"v": [1000.0, 10_000.0], "guard": [0.0, 0.0], "unused": 1.0},
)


def nile_log_likelihood(q, h):
    """Kalman's recursion, for arrays of variances."""
    mean, var, total = 1120.0, h, 0.0
    for y in FLOW:
        spread = var + q + h
        total = total - ((y - mean) ** 2 / spread + np.log(2 * np.pi * spread)) / 2
        mean, var = y - h / spread * (y - mean), h - h * h / spread
    return total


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
