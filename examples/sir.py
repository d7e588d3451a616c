"""Estimate an SIR epidemic's rates, and the number infectious, from weekly counts of cases.

The state is (susceptible, infectious, infections since the last report). Time is in days.
"""

import argparse

import numpy as np

import fastcmv as fc

POPULATION, RECOVERY = 50_000, 0.2
TRUE = {"contact": 0.32, "reported": 0.4}


def spread(x, p, dt, rng):
    susceptible, infectious, cases = x
    infected = rng.binomial(susceptible, -np.expm1(-p.contact * infectious / POPULATION * dt))
    recovered = rng.binomial(infectious, -np.expm1(-RECOVERY * dt))
    return susceptible - infected, infectious + infected - recovered, cases + infected


def expected(cases, p):
    return p.reported * cases + 0.5  # a few reports are of other illnesses


MODEL = fc.Model(
    transition=spread,
    reset=2,
    log_density=lambda x, y, p: fc.logpdf.negative_binomial(y, expected(x[2], p), 50.0),
    sample=lambda x, p, rng: rng.poisson(rng.gamma(50.0, expected(x[2], p) / 50.0)),
    initial=(POPULATION - 20, 20, 0),
    params=TRUE,
)


def main(arguments: list[str] | None = None) -> tuple[fc.Fit, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--particles", type=int, default=500)
    parser.add_argument("--save", metavar="PATH", help="draw the infectious and the reports")
    options = parser.parse_args(arguments)

    truth = fc.simulate(MODEL, dt=1.0, times=7.0 * np.arange(1, 21), seed=1)
    guess, bounds = MODEL.with_params(contact=0.6, reported=0.8), dict.fromkeys(TRUE, (0, 1))
    fit = fc.fit(guess, truth.observations, options.particles, bounds, dt=1.0, seed=2)
    result = fc.run_filter(fit.model, truth.observations, 10 * options.particles, dt=1.0, seed=3)

    print(f"{'':9} {'estimate':>9} {'true':>6} {'std. error':>10}")
    for name, true in TRUE.items():
        print(f"{name:9} {fit.params[name]:9.3f} {true:6.2f} {fit.standard_errors[name]:10.3f}")
    inside = np.abs(result.mean - truth.signal)[:, 1] <= 2 * np.sqrt(result.var[:, 1])
    print(f"The true number infectious lies in the band in {inside.sum()} of {len(inside)} weeks.")
    if options.save:
        ax = result.plot(component=1, truth=truth)
        ax.bar(truth.times - 3.5, truth.observations.values, 6, color="0.8", label="weekly reports")
        ax.set(xlabel="day", ylabel="infectious")
        ax.legend()
        ax.figure.savefig(options.save)
    return fit, inside.mean()


if __name__ == "__main__":
    main()
