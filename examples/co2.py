"""Filter weekly CO2 at Mauna Loa as a random walk, with its 59 gaps as NaN and as dropped rows."""

import argparse
import math

import numpy as np
from scipy import stats
from statsmodels.datasets import co2

import fastcmv as fc

EXACT = -1806.3724, 371.4458, 0.07026  # by the Kalman filter


def main(arguments: list[str] | None = None) -> list[fc.Result]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--particles", type=int, default=100_000)
    parser.add_argument("--save", metavar="PATH", help="draw the years around the longest gap")
    options = parser.parse_args(arguments)

    series = co2.load().data["co2"]
    model = fc.Model(
        transition=lambda x, z, dt: x + 0.5 * np.sqrt(dt) * z,  # exact over a gap of any length
        log_density=lambda x, y: fc.logpdf.normal(y, x, 0.3),
        initial=stats.norm(316, 1),
    )
    results, line = [], "{:18} {:14.3f} {:10.4f} {:13.5f}"
    print(f"{'':18} log-likelihood  last mean last variance")
    for name, data in {"gaps as NaN": series, "gaps dropped": series.dropna()}.items():
        observations = fc.Observations.from_samples(data, time_unit="7D")
        result = fc.run_filter(model, observations, options.particles, dt=math.inf, seed=1)
        print(line.format(name, result.log_likelihood, result.mean[-1], result.var[-1]))
        results.append(result)
    print(line.format("exact", *EXACT))
    if options.save:
        shown = (series.index.year >= 1962) & (series.index.year <= 1965)
        ax = results[0].take(shown).plot(data=series[shown])
        ax.set_ylabel("CO₂, ppmv")
        ax.figure.savefig(options.save)
    return results


if __name__ == "__main__":
    main()
