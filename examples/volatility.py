"""Fit a stochastic volatility model to the dollar-sterling rate of 1981 to 1985, then smooth it.

The file is the series DEXUSUK from FRED (Federal Reserve Bank of St. Louis), as CSV.
"""

import argparse

import numpy as np
import pandas as pd

import fastcmv as fc
from fastcmv import plot

PUBLISHED = {"phi": 0.97611, "sigma": 0.16571, "beta": 0.64979}  # Kim, Shephard and Chib (1998)
# The maximum-likelihood estimates and their standard errors, by a filter on a fine grid.
EXACT = {"phi": (0.9868, 0.0085), "sigma": (0.1063, 0.0284), "beta": (0.6756, 0.0887)}
BOUNDS = {"phi": (-1, 1), "sigma": (0, None), "beta": (0, None)}

MODEL = fc.Model(
    drift=lambda x, p: (p.phi - 1) * x,  # with dt = 1, x becomes phi x + sigma z
    diffusion=lambda p: p.sigma,
    log_density=lambda x, y, p: fc.logpdf.normal(y, 0.0, p.beta * np.exp(x / 2)),
    initial=lambda rng, n, p: rng.normal(0.0, p.sigma / np.sqrt(1 - p.phi**2), n),
    params={"phi": 0.5, "sigma": 0.5, "beta": 1.0},
)


def read_returns(path: str) -> pd.Series:
    """Daily returns in per cent, less their mean."""
    rates = pd.read_csv(path, index_col=0, parse_dates=True, na_values=".").iloc[:, 0]
    returns = 100 * np.log(rates["1981-10-01":"1985-06-28"].dropna()).diff().dropna()
    return returns - returns.mean()


def draw(returns: pd.Series, state: fc.Smoothed, beta: float):
    """The volatility is beta exp(x / 2). Its band is to first order in the spread of x."""
    level = beta * np.exp(state.mean / 2)
    ax = plot.band(
        None, returns.index, level, level * np.sqrt(state.var) / 2, label="smoothed volatility"
    )
    ax.plot(returns.abs(), ".", color="0.5", ms=2, zorder=1, label="size of the return")
    ax.set(ylabel="per cent a day", ylim=(0, 3))
    ax.legend()
    return ax


def main(arguments: list[str] | None = None) -> tuple[fc.Fit, float, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", help="the path of DEXUSUK.csv")
    parser.add_argument("--particles", type=int, default=2000)
    parser.add_argument("--save", metavar="PATH", help="draw the volatility and the returns")
    options = parser.parse_args(arguments)

    returns, many = read_returns(options.csv), 10 * options.particles
    observations = fc.Observations.from_samples(returns.to_numpy())  # one step a trading day
    published = fc.run_filter(MODEL.with_params(**PUBLISHED), observations, many, dt=1, seed=1)
    fit = fc.fit(MODEL, observations, options.particles, BOUNDS, dt=1, seed=2)

    print(f"{'':14} {'estimate':>9} {'exact':>9} {'std. error':>10} {'exact':>7}")
    for name, (value, error) in EXACT.items():
        errors = f"{fit.standard_errors[name]:10.4f} {error:7.4f}"
        print(f"{name:14} {fit.params[name]:9.4f} {value:9.4f} {errors}")
    print(f"log-likelihood {fit.log_likelihood:9.2f} {-935.22:9.2f}")
    print(f"  as published {published.log_likelihood:9.2f} {-936.80:9.2f}")

    state = fc.smooth(fit.model, observations, options.particles, dt=1, seed=3)
    narrower = np.sqrt(state.var / state.filtered.var).mean()
    print(f"The smoothed band is on average {narrower:.0%} as wide as the filtered one.")
    if options.save:
        draw(returns, state, fit.params["beta"]).figure.savefig(options.save)
    return fit, published.log_likelihood, narrower


if __name__ == "__main__":
    main()
