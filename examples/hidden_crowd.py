"""Estimate how strongly a hidden crowd herds, from a noisy index of it.

Each of 30 members follows dX = (-X + herding mean) dt + OWN dW + SHOCK dB, and nobody sees the
common shock B. The index is the crowd's mean plus noise. That mean is a linear-Gaussian state, so
Kalman's filter gives the exact likelihood to compare with.
"""

import argparse

import numpy as np
from scipy import optimize, stats

import fastcmv as fc

MEMBERS = 30
OWN = 1.0
SHOCK = 0.5
NOISE = 0.5
DT = 0.25
BOUNDS = (-2.0, 1.0)

CROWD = fc.Model(
    drift=lambda x, m, p: -x + p.herding * m.mean,
    diffusion=OWN,
    common_diffusion=SHOCK,
    sensor=lambda m: m.mean,
    sensor_noise=NOISE,
    initial=0.0,
    population={"mean": fc.Mean()},
    params={"herding": 0.6},
)


def kalman(herding: float, index: np.ndarray) -> tuple[np.ndarray, float]:
    """The filtered mean of the crowd, and the log-likelihood."""
    decay = 1 + (herding - 1) * DT
    mean = 0.0
    variance = 0.0
    means = []
    log_likelihood = 0.0
    for y in index:
        spread = variance + NOISE**2
        log_likelihood += stats.norm.logpdf(y, mean, np.sqrt(spread))
        mean += variance / spread * (y - mean)
        means.append(mean)
        mean *= decay
        variance = decay**2 * variance * NOISE**2 / spread + (SHOCK**2 + OWN**2 / MEMBERS) * DT
    return np.array(means), log_likelihood


def main(arguments: list[str] | None = None) -> tuple[float, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--particles", type=int, default=500)
    parser.add_argument("--samples", type=int, default=400)
    options = parser.parse_args(arguments)
    run = {"dt": DT, "n_members": MEMBERS, "seed": 1}

    truth = fc.simulate(CROWD, (options.samples - 1) * DT, kind="samples", **run)
    data = truth.observations
    guess = CROWD.with_params(herding=0.0)
    fitted = fc.fit(guess, data, options.particles, bounds={"herding": BOUNDS}, **run)
    estimate = fitted.params["herding"]
    exact = optimize.minimize_scalar(lambda h: -kalman(h, data.values)[1], bounds=BOUNDS).x
    print(f"herding: {estimate:.3f} ± {fitted.standard_errors['herding']:.3f}")
    print(f"by Kalman's exact likelihood: {exact:.3f}, and in truth: {CROWD.params['herding']}")

    record = {"crowd": fc.Mean(lambda m: m.mean)}
    result = fc.run_filter(fitted.model, data, options.particles, record=record, **run)
    estimates = {
        "the index itself": data.values,
        "the filter": result.records["crowd"],
        "Kalman's filter": kalman(exact, data.values)[0],
    }
    print("\nrms error of the crowd's mean")
    for name, means in estimates.items():
        print(f"  {name:17} {np.sqrt(np.mean((means - truth.population['mean']) ** 2)):.3f}")
    return estimate, exact


if __name__ == "__main__":
    main()
