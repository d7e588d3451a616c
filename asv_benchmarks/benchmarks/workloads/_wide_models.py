"""A dozen models written as users write them, each beside the same equations for whole arrays.

The array form takes a namespace (NumPy's or JAX's, with their ``special``) and all the particles,
with the components last. Plain Numba gets the same one-particle functions as fastcmv.
"""

import dataclasses
import math
from collections.abc import Callable
from math import exp
from typing import Any

import numpy as np

_rng = np.random.default_rng(0)
TABLE = np.sin(np.linspace(0, 6, 64))
NOISE_4 = 0.3 * np.tril(_rng.normal(size=(4, 4)))
DENSE = _rng.normal(size=(200, 200)) / 30 - np.eye(200)
RATES = np.linspace(0.5, 1.5, 10)


@dataclasses.dataclass
class Case:
    """``sensor`` gives one number. ``diffusion`` is a constant, a constant matrix or a function."""

    start: Any
    drift: Callable
    diffusion: Any
    sensor: Callable
    arrays: Callable  # (xp, special, x) -> drift, diffusion, sensor
    params: dict = dataclasses.field(default_factory=dict)
    always_resample: bool = False


def reverting(x, p):
    if x > 1.0:
        return -2.0 * (x - 1.0)
    return min(max(0.5 - x, -0.3), 0.3)


def saturate(value, scale):
    return scale * np.tanh(value / scale)


def from_table(x, p):
    cell = min(max(int((x + 4.0) * 8.0), 0), 63)
    return p.table[cell] - x


def lorenz63(x, p):
    a, b, c = x
    return 10.0 * (b - a), a * (28.0 - c) - b, a * b - 8.0 / 3.0 * c


def lorenz96(x, p):
    dx = np.empty(40)
    for j in range(40):
        dx[j] = (x[(j + 1) % 40] - x[j - 2]) * x[j - 1] - x[j] + 8.0
    return dx


def heston_noise(x, p):
    volatility = math.sqrt(max(x[1], 0.0))
    return (volatility, 0.0), (-0.2 * volatility, 0.3 * volatility)


def heston_arrays(xp, special, x):
    volatility = xp.sqrt(xp.maximum(x[:, 1], 0.0))
    noise = volatility[:, None, None] * np.array([[1.0, 0.0], [-0.2, 0.3]])
    return xp.stack([-0.5 * x[:, 1], 2.0 * (0.04 - x[:, 1])], 1), noise, x[:, 0]


def lorenz63_arrays(xp, special, x):
    return xp.stack(lorenz63(x.T, None), 1), 1.0, 0.1 * x[:, 0]


def lorenz96_arrays(xp, special, x):
    advection = (xp.roll(x, -1, 1) - xp.roll(x, 2, 1)) * xp.roll(x, 1, 1)
    return advection - x + 8.0, 0.5, x[:, 0]


CASES = {
    "branches": Case(
        0.8,
        reverting,
        0.5,
        lambda x, p: abs(x),
        lambda xp, _, x: (xp.where(x > 1, -2 * (x - 1), xp.clip(0.5 - x, -0.3, 0.3)), 0.5, abs(x)),
    ),
    "powers": Case(
        1.0,
        lambda x, p: 1.0 - x**3,
        lambda x, p: 0.3 * abs(x) ** p.beta,
        lambda x, p: x**2,
        lambda xp, _, x: (1 - x * x * x, 0.3 * abs(x) ** 0.7, x * x),
        {"beta": 0.7},
    ),
    "tanh, log1p": Case(
        0.5,
        lambda x, p: -saturate(x, 2.0),
        0.7,
        lambda x, p: math.log1p(exp(x)),
        lambda xp, _, x: (-2 * xp.tanh(x / 2), 0.7, xp.log1p(xp.exp(x))),
    ),
    "erf, lgamma": Case(
        0.5,
        lambda x, p: -math.erf(x),
        0.7,
        lambda x, p: math.lgamma(1.0 + x * x),
        lambda xp, special, x: (-special.erf(x), 0.7, special.gammaln(1 + x * x)),
    ),
    "table": Case(
        0.0,
        from_table,
        0.8,
        lambda x, p: x,
        lambda xp, _, x: (xp.asarray(TABLE)[xp.clip(((x + 4) * 8).astype(int), 0, 63)] - x, 0.8, x),
        {"table": TABLE},
    ),
    "always resampled": Case(
        0.0,
        lambda x, p: x - x**3,
        0.8,
        lambda x, p: 2.0 * x,
        lambda xp, _, x: (x - x * x * x, 0.8, 2 * x),
        always_resample=True,
    ),
    "Heston, d = 2": Case(
        (0.0, 0.04),
        lambda x, p: np.array([-0.5 * x[1], 2.0 * (0.04 - x[1])]),
        heston_noise,
        lambda x, p: x[0],
        heston_arrays,
    ),
    "Lorenz-63, d = 3": Case(
        (1.0, 1.0, 20.0), lorenz63, 1.0, lambda x, p: 0.1 * x[0], lorenz63_arrays
    ),
    "noise matrix, d = 4": Case(
        np.ones(4),
        lambda x, p: -x + 0.5 * np.sin(x),
        NOISE_4,
        lambda x, p: x.sum(),
        lambda xp, _, x: (-x + 0.5 * xp.sin(x), NOISE_4, x.sum(1)),
    ),
    "array rates, d = 10": Case(
        np.ones(10),
        lambda x, p: p.rates * (x.mean() - x) - 0.1 * x**3,
        0.4,
        lambda x, p: np.dot(p.rates, x) / 10,
        lambda xp, _, x: (RATES * (x.mean(1)[:, None] - x) - 0.1 * x * x * x, 0.4, x @ RATES / 10),
        {"rates": RATES},
    ),
    "Lorenz-96, d = 40": Case(
        np.linspace(1, 3, 40), lorenz96, 0.5, lambda x, p: x[0], lorenz96_arrays
    ),
    "dense, d = 200": Case(
        np.ones(200),
        lambda x, p: p.matrix @ x,
        0.3,
        lambda x, p: x[0],
        lambda xp, _, x: (x @ DENSE.T, 0.3, x[:, 0]),
        {"matrix": DENSE},
    ),
}
