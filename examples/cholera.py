"""Cholera in Dhaka, 1891 to 1940: fit all 18 parameters of a stochastic epidemic from a poor start.

The model is that of King, Ionides, Pascual and Bouma (2008). The monthly deaths and the covariates
come with the package pypomp, or from a folder with its dacca.csv, covars.csv and covart.csv.

The default --max-runs reaches the top to within a few units of log-likelihood. The fit warns that
it stopped there: its standard errors take many more runs.
"""

import argparse
import importlib.util
from pathlib import Path

import numpy as np
import pandas as pd

import fastcmv as fc

DT = 1 / 240  # years
DEATH = 0.02  # of other causes, a year
TINY = 1e-18  # the likelihood of a month that a particle cannot explain
SHARES = np.array([0.621, 0.378, 0.000843, 0.000972, 1.16e-7])  # of the population, in 1891
START = {
    "recovery": 10.0,
    "waning": 8.0,
    "mortality": 0.1,
    "trend": 0.0,
    "transmission": np.full(6, 2.0),  # logs, by season
    "reservoir": np.full(6, -3.0),
    "noise": 2.0,
    "tau": 0.5,
}
BOUNDS = dict.fromkeys(START, (0, None)) | dict.fromkeys(
    ("trend", "transmission", "reservoir"), (None, None)
)


def step(x, z, dt, p, c):
    """The susceptible, the infected, three stages of immunity, and two counts for the month."""
    s, i, r1, r2, r3, deaths, negative = x
    waning = 3 * p.waning
    beta = np.exp(p.trend * c.trend + c.season @ p.transmission)
    omega = np.exp(c.season @ p.reservoir)
    infections = (omega + (beta + p.noise * z[0] / np.sqrt(dt)) * i / c.pop) * s
    new_s = s + (c.dpopdt + DEATH * c.pop - infections - DEATH * s + waning * r3) * dt
    new_i = i + (infections - (p.mortality + DEATH + p.recovery) * i) * dt
    return (
        max(new_s, 0.0),
        max(new_i, 0.0),
        r1 + (p.recovery * i - (waning + DEATH) * r1) * dt,
        r2 + (waning * r1 - (waning + DEATH) * r2) * dt,
        r3 + (waning * r2 - (waning + DEATH) * r3) * dt,
        deaths + p.mortality * i * dt,
        negative + ((new_s < 0) | (new_i < 0)),
    )


def log_density(x, y, p):
    if x[6] > 0:
        return np.log(TINY)
    return np.logaddexp(fc.logpdf.normal(y, x[5], p.tau * x[5] + TINY), np.log(TINY))


MODEL = fc.Model(
    transition=step,
    log_density=log_density,
    initial=lambda c: np.r_[SHARES / SHARES.sum() * c.pop, 0, 0],
    reset=[5, 6],
    params=START,
    names=("S", "I", "R1", "R2", "R3", "deaths", "negative"),
)


def read(folder=None):
    """The deaths, and the covariates as inputs."""
    if folder is None:
        package = importlib.util.find_spec("pypomp")  # not imported, which would start JAX
        if package is None:
            raise SystemExit("install pypomp, or give the folder that holds its Dhaka data")
        folder = Path(package.origin).parent / "data" / "dacca"
    table = pd.read_csv(folder / "covars.csv", index_col=0)
    table.index = pd.read_csv(folder / "covart.csv").iloc[:, 1]
    inputs = {name: table[name] for name in ("trend", "dpopdt", "pop")}
    inputs["season"] = table.filter(like="seas")
    deaths = pd.read_csv(folder / "dacca.csv").set_index("time")["cholera.deaths"]
    return fc.Observations.from_samples(deaths, t0=1891.0), fc.Interpolated(inputs)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--particles", type=int, default=500)
    parser.add_argument("--max-runs", type=int, default=4000)
    options = parser.parse_args(arguments)
    data, inputs = read(options.folder)
    fit = fc.fit(
        MODEL,
        data,
        options.particles,
        BOUNDS,
        dt=DT,
        inputs=inputs,
        max_runs=options.max_runs,
        seed=1,
    )
    print(fit)
    print("The published estimate has a log-likelihood of -3748.")
    return fit


if __name__ == "__main__":
    main()
