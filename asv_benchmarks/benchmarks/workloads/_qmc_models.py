"""Models of one to ten components, on paths and on samples, each with simulated data."""

import functools
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

import fastcmv as fc

from . import _volatility

STEPS = 100


class Problem(NamedTuple):
    model: "fc.Model"
    observations: "fc.Observations"


def _on_path(model: "fc.Model") -> Problem:
    return Problem(model, fc.simulate(model, t_end=STEPS * 0.01, dt=0.01, seed=1).observations)


def nonlinear_sensor() -> Problem:
    model = fc.Model(
        drift=lambda x, m: -x + 0.5 * np.sin(m.mean),
        diffusion=0.7,
        sensor=lambda x: x + np.sin(x),
        initial=stats.norm(0.5, 0.5),
        measure={"mean": fc.Mean()},
    )
    return _on_path(model)


def volatility() -> Problem:
    return Problem(_volatility.model(), fc.Observations.from_samples(_volatility.returns()[:STEPS]))


def counts() -> Problem:
    model = fc.Model(
        transition=lambda x, z: 0.9 * x + 0.2 * z,
        log_density=lambda x, y: fc.logpdf.poisson(y, 3 * np.exp(x)),
        sample=lambda x, rng: rng.poisson(3 * np.exp(x)),
        initial=stats.norm(0.0, 0.45),
    )
    return Problem(model, fc.simulate(model, times=np.arange(STEPS), seed=1).observations)


def pendulum() -> Problem:
    model = fc.Model(
        drift=lambda x: (x[1], -np.sin(x[0]) - 0.5 * x[1]),
        diffusion=(0.3, 0.7),
        sensor=lambda x: 2 * np.sin(x[0]),
        initial=stats.norm([0.5, 0.0], 0.5),
    )
    return _on_path(model)


def ring(d: int, seen: int) -> Problem:
    """Each of ``d`` components follows its neighbour. The first ``seen`` have a channel each."""
    a = 0.5 * np.roll(np.eye(d), 1, axis=0) - np.eye(d)
    start: Any = np.zeros(d)
    return _on_path(fc.models.LinearGaussian(a=a, c=np.eye(seen, d), m0=start, p0=0.5))


PROBLEMS = {
    "a nonlinear sensor": nonlinear_sensor,
    "volatility": volatility,
    "counts": counts,
    "a pendulum, d = 2": pendulum,
    "d = 2, all seen": functools.partial(ring, 2, 2),
    "d = 4, one seen": functools.partial(ring, 4, 1),
    "d = 4, all seen": functools.partial(ring, 4, 4),
    "d = 10, one seen": functools.partial(ring, 10, 1),
    "d = 10, all seen": functools.partial(ring, 10, 10),
}
