"""Fit a stochastic volatility model to the dollar-sterling rate of 1981 to 1985, then smooth it.

The file is the series DEXUSUK from FRED (Federal Reserve Bank of St. Louis), as CSV.
"""

import argparse

import numpy as np
import pandas as pd

import fastcmv as fc

PUBLISHED = {"phi": 0.97611, "sigma": 0.16571, "beta": 0.64979}  # Kim, Shephard and Chib (1998)
EXACT = -936.80  # the log-likelihood there, by a grid filter
BOUNDS = {"phi": (-1, 1), "sigma": (0, None), "beta": (0, None)}

MODEL = fc.Model(
    transition=lambda x, z, p: p.phi * x + p.sigma * z,
    log_density=lambda x, y, p: fc.logpdf.normal(y, 0.0, p.beta * np.exp(x / 2)),
    initial=lambda rng, n, p: rng.normal(0.0, p.sigma / np.sqrt(1 - p.phi**2), n),
    params={"phi": 0.5, "sigma": 0.5, "beta": 1.0},
)


def read_returns(path: str) -> pd.Series:
    """Daily returns in per cent, less their mean."""
    rates = pd.read_csv(path, index_col=0, parse_dates=True, na_values=".").iloc[:, 0]
    returns = 100 * np.log(rates["1981-10-01":"1985-06-28"].dropna()).diff().dropna()
    return returns - returns.mean()


def main(arguments: list[str] | None = None) -> tuple[fc.Fit, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", help="the path of DEXUSUK.csv")
    parser.add_argument("--particles", type=int, default=2000)
    parser.add_argument("--save", metavar="PATH", help="draw the volatility and the returns")
    options = parser.parse_args(arguments)

    returns, many = read_returns(options.csv), 10 * options.particles
    observations = fc.Observations.from_samples(returns.to_numpy())  # one step a trading day
    published = fc.run_filter(MODEL.with_params(**PUBLISHED), observations, many, seed=1)
    fit = fc.fit(MODEL, observations, options.particles, BOUNDS, seed=2)

    print(f"{'':6} {'estimate':>9} {'published':>9} {'std. error':>10}")
    for name, value in PUBLISHED.items():
        print(f"{name:6} {fit.params[name]:9.4f} {value:9.4f} {fit.standard_errors[name]:10.4f}")
    print(f"log-likelihood at the estimate:         {fit.log_likelihood:.2f}")
    print(
        f"log-likelihood at the published values: {published.log_likelihood:.2f}, exact {EXACT:.2f}"
    )
    return fit, published.log_likelihood


if __name__ == "__main__":
    main()
