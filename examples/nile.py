"""Fit the two variances of a local-level model to the flow of the Nile, from a poor start."""

import argparse

import numpy as np
from statsmodels.datasets import nile

import fastcmv as fc

EXACT = {"level_var": 1469.1, "noise_var": 15099.0}  # by the Kalman filter


def main(arguments: list[str] | None = None) -> fc.Fit:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--particles", type=int, default=10_000)
    parser.add_argument("--save", metavar="PATH", help="draw the level and the data")
    options = parser.parse_args(arguments)

    # The flow of 1871 is not scored: it gives the initial law.
    flow = nile.load().data.set_index("year")["volume"]
    observations = fc.Observations.from_samples(flow.iloc[1:], t0=1871)
    model = fc.Model(
        transition=lambda x, z, p: x + np.sqrt(p.level_var) * z,
        log_density=lambda x, y, p: fc.logpdf.normal(y, x, np.sqrt(p.noise_var)),
        initial=lambda rng, n, p: rng.normal(flow.iloc[0], np.sqrt(p.noise_var), n),
        params={"level_var": 1.0, "noise_var": 1.0},
    )
    fit = fc.fit(model, observations, options.particles, dict.fromkeys(EXACT, (0, None)), seed=1)
    result = fc.run_filter(fit.model, observations, options.particles, seed=2)

    print(f"{'':14} {'estimate':>9} {'exact':>9} {'std. error':>10}")
    for name, exact in EXACT.items():
        print(f"{name:14} {fit.params[name]:9.0f} {exact:9.0f} {fit.standard_errors[name]:10.0f}")
    print(f"log-likelihood {fit.log_likelihood:9.2f} {-632.5456:9.2f}")
    print(f"level in 1970  {result.mean[-1]:9.1f} {798.37:9.1f}")
    if options.save:
        ax = result.plot(data=observations)
        ax.set_ylabel("flow at Aswan, $10^8$ m³")
        ax.figure.savefig(options.save)
    return fit


if __name__ == "__main__":
    main()
