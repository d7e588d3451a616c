"""Tune a feedback gain by its expected cost, when the controller sees only noisy data.

The unstable state dX = (A X + u) dt + dW is seen through dY = C X dt + dB. The control is
u = -gain m, where m is the filter's mean, and the cost is the expectation of ∫ (X² + PRICE u²) dt.
One seed gives every gain the same noise, so the simulated cost is smooth enough to minimise.
"""

import argparse

import numpy as np
from scipy import optimize

import fastcmv as fc

A = 0.5
C = 2.0
PRICE = 0.5
DT = 0.05
STEPS = 100
BOUNDS = (0.5, 6.0)

PLANT = fc.Model(
    drift=lambda x, m, p: A * x - p.gain * m.estimate,
    diffusion=1.0,
    sensor=lambda x: C * x,
    initial=0.0,
    measure={"estimate": fc.Mean()},
    params={"gain": 1.0},
)


def simulated_cost(gain: float, n_paths: int) -> float:
    model = PLANT.with_params(gain=gain)
    paths = fc.simulate(model, STEPS * DT, DT, n_paths=n_paths, n_particles=200, seed=1)
    rates = paths.signal**2 + PRICE * (gain * paths.law.mean) ** 2
    return rates[:, :-1].sum(axis=1).mean() * DT


def exact_cost(gain: float) -> float:
    """X is the estimate plus an independent error, whose variance Kalman's filter gives."""
    of_estimate = 0.0
    of_error = 0.0
    cost = 0.0
    for _ in range(STEPS):
        cost += (of_error + (1 + PRICE * gain**2) * of_estimate) * DT
        learned = (C * of_error) ** 2 * DT / (C**2 * of_error * DT + 1)
        of_estimate = (1 + (A - gain) * DT) ** 2 * of_estimate + (1 + A * DT) ** 2 * learned
        of_error = (1 + A * DT) ** 2 * (of_error - learned) + DT
    return cost


def main(arguments: list[str] | None = None) -> np.ndarray:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paths", type=int, default=2000)
    n_paths = parser.parse_args(arguments).paths

    search = {"bounds": BOUNDS, "options": {"xatol": 0.02}}
    found = optimize.minimize_scalar(simulated_cost, args=(n_paths,), **search)
    exact = optimize.minimize_scalar(exact_cost, **search)
    print(f"{'':10} {'best gain':>9} {'its cost':>9}")
    print(f"{'simulated':10} {found.x:9.2f} {found.fun:9.3f}")
    print(f"{'exact':10} {exact.x:9.2f} {exact.fun:9.3f}")
    return np.array([[found.x, found.fun], [exact.x, exact.fun]])


if __name__ == "__main__":
    main()
