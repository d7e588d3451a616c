"""Slow, plain versions of the order statistics, and clouds to try them on."""

from fractions import Fraction

import numpy as np
from hypothesis import strategies as st

SHAPES = {
    "normal": lambda rng, n: rng.normal(size=n),
    "cauchy": lambda rng, n: rng.standard_cauchy(n),
    "outlier": lambda rng, n: np.append(1e12, rng.normal(size=n - 1)),
    "few values": lambda rng, n: rng.integers(-3, 4, n).astype(float),
    "rounded": lambda rng, n: rng.normal(size=n).round(3),
    "all equal": lambda rng, n: np.full(n, 2.5),
    "atom": lambda rng, n: np.maximum(rng.normal(size=n), -0.5),
    "offset": lambda rng, n: 1e9 + 1e-3 * rng.normal(size=n),
    "spikes": lambda rng, n: rng.integers(0, 3, n) + 1e-9 * rng.normal(size=n),
    "every magnitude": lambda rng, n: rng.choice([-1, 1], n) * 10 ** rng.uniform(-320, 300, n),
    "subnormal": lambda rng, n: rng.integers(0, 5000, n) * 5e-324,
    "two modes": lambda rng, n: rng.normal(size=n) + 1e6 * rng.integers(0, 2, n),
    "inner atom": lambda rng, n: np.where(rng.random(n) < 0.3, 1, rng.normal(size=n)),
    "lognormal": lambda rng, n: rng.lognormal(0, 5, n),
    "descending": lambda rng, n: -np.sort(rng.exponential(size=n)),
}


def whole_weights(rng, n):
    """Whole numbers, zeros among them, so that the twins' sums are exact."""
    return np.append(1, rng.integers(0, 5, n - 1)).astype(float)


@st.composite
def clouds(draw):
    value = st.integers(-3, 3).map(float) | st.floats(-1e6, 1e6)
    size = draw(st.sampled_from([1, 2, 5, 30, 70]))
    values = draw(st.lists(value, min_size=size, max_size=size))
    weights = draw(st.lists(st.integers(0, 4), min_size=size, max_size=size).filter(any))
    return np.array(values), np.array(weights, float)


def mass_up_to(points, values, weights):
    order = np.argsort(values)
    return np.append(0, np.cumsum(weights[order]))[np.searchsorted(values[order], points, "right")]


def naive_ranks(values, weights):
    return mass_up_to(values, values, weights) / weights.sum()


def naive_quantiles(values, weights, q):
    """For whole weights, with each q read as the decimal that it prints as."""
    support = values[weights > 0]
    reached = mass_up_to(support, values, weights)
    needed = [np.ceil(Fraction(str(level)) * int(weights.sum())) for level in q]
    return np.array([support[reached >= mass].min() for mass in needed])


def naive_wasserstein(u, v, u_weights, v_weights):
    points = np.sort(np.append(u, v))
    u_total, v_total = u_weights.sum(), v_weights.sum()
    f, g = mass_up_to(points, u, u_weights) * v_total, mass_up_to(points, v, v_weights) * u_total
    return (np.abs(f - g)[:-1] / (u_total * v_total) * np.diff(points)).sum()
