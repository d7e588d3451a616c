"""The Dhaka cholera model of King, Ionides, Pascual and Bouma (2008), beside pypomp.

pypomp also ships the data: 600 monthly counts of deaths, and the covariates. It works in float32.
"""

import functools
import importlib.util
from pathlib import Path

import numpy as np

import fastcmv as fc

from .. import Comparison, Job, Unavailable

DT = 1 / 240  # years
STEPS = 12_000
TINY = 1e-18
PARAMS = {
    "recovery": 20.8,
    "waning": 19.1,
    "mortality": 0.06,
    "trend": -0.00498,
    "transmission": [0.747, 6.38, -3.44, 4.23, 3.33, 4.55],
    "reservoir": np.log([0.184, 0.0786, 0.0584, 0.00917, 0.000208, 0.0124]),
    "noise": 3.13,
    "tau": 0.23,
}


def step(x, z, dt, p, c):
    s, i, r1, r2, r3, deaths, negative = x
    delta = 0.02
    waning = 3 * p.waning
    beta = np.exp(p.trend * c.trend + c.season @ p.transmission)
    omega = np.exp(c.season @ p.reservoir)
    infections = (omega + (beta + p.noise * z[0] / np.sqrt(dt)) * i / c.pop) * s
    new_s = s + (c.dpopdt + delta * c.pop - infections - delta * s + waning * r3) * dt
    new_i = i + (infections - (p.mortality + delta + p.recovery) * i) * dt
    return (
        max(new_s, 0.0),
        max(new_i, 0.0),
        r1 + (p.recovery * i - (waning + delta) * r1) * dt,
        r2 + (waning * r1 - (waning + delta) * r2) * dt,
        r3 + (waning * r2 - (waning + delta) * r3) * dt,
        deaths + p.mortality * i * dt,
        negative + ((new_s < 0) | (new_i < 0)),
    )


def log_density(x, y, p):
    if x[6] > 0:
        return np.log(TINY)
    return np.logaddexp(fc.logpdf.normal(y, x[5], p.tau * x[5] + TINY), np.log(TINY))


def problem() -> tuple["fc.Model", "fc.Observations", dict]:
    """The model, the data and the inputs. The log-likelihood is -3748."""
    import pandas as pd

    package = importlib.util.find_spec("pypomp")  # not imported, which would start JAX
    if package is None:
        raise Unavailable("needs the package pypomp, for its data")
    folder = Path(package.origin).parent / "data" / "dacca"
    table = pd.read_csv(folder / "covars.csv", index_col=0)
    known = pd.read_csv(folder / "covart.csv").iloc[:, 1]
    grid = 1891 + DT * np.arange(STEPS + 1)
    fine = pd.DataFrame({name: np.interp(grid, known, table[name]) for name in table}, index=grid)
    inputs = {name: fine[name] for name in ("trend", "dpopdt", "pop")}
    inputs["season"] = fine.filter(like="seas")
    deaths = pd.read_csv(folder / "dacca.csv").set_index("time")["cholera.deaths"]
    shares = np.array([0.621, 0.378, 0.000843, 0.000972, 1.16e-7])
    model = fc.Model(
        transition=step,
        log_density=log_density,
        initial=np.r_[shares / shares.sum() * fine["pop"].iloc[0], 0, 0],
        reset=[5, 6],
        params=PARAMS,
    )
    return model, fc.Observations.from_samples(deaths, t0=1891.0), inputs


def ours(n: int) -> Job:
    model, data, inputs = problem()
    return lambda: fc.run_filter(model, data, n, dt=DT, inputs=inputs, seed=1).log_likelihood


def with_pypomp(n: int) -> Job:
    import jax

    # Other workloads switch JAX to float64, which would slow this peer.
    with jax.enable_x64(False):
        import pypomp

        model = pypomp.models.dhaka()

    def job() -> float:
        with jax.enable_x64(False):
            model.pfilter(J=n, key=jax.random.key(1))
            return float(model.results()["logLik"].iloc[-1])

    return job


COMPARISONS = [
    Comparison(
        f"cholera, N = 10^{power}",
        functools.partial(ours, 10**power),
        {"pypomp": functools.partial(with_pypomp, 10**power)},
        tolerance=350 / 10 ** (power / 2),  # one run's standard deviation is 0.5 at N = 10^4
        items=10**power * STEPS,
    )
    for power in (3, 4)
]
