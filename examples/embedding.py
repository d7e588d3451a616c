"""Feedback control on the filtered mean, with the filter's step inside a Numba loop.

The plant dX = (X / 2 + u) dt + dW / 2 is unstable, and is seen only through dY = 4 X dt + dB.
The control is u = -gain * (the filter's mean).
"""

import argparse

import numba
import numpy as np

import fastcmv as fc

DT = 0.01
compiled = fc.Model(
    drift=lambda x, p: 0.5 * x + p.control,
    diffusion=0.5,
    sensor=lambda x: 4 * x,
    initial=lambda rng, n: rng.normal(2.0, 1.0, n),
    params={"control": 0.0},
).compile()


@numba.njit
def control(state, gain, noise):
    """The true state and its estimate after each step."""
    rows, x = np.empty((len(noise), 2)), 3.0
    for k in range(len(noise)):
        state.params.control = -gain * state.mean
        dy = 4 * x * DT + noise[k, 0]
        x += (0.5 * x + state.params.control) * DT + 0.5 * noise[k, 1]
        compiled.step(state, (k + 1) * DT, dy)
        rows[k] = x, state.mean
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--particles", type=int, default=100_000)
    parser.add_argument("--save", metavar="PATH", help="draw the controlled state")
    options = parser.parse_args()

    noise = np.random.default_rng(1).normal(0, DT**0.5, (1000, 2))
    for gain in (0.0, 1.0, 4.0):
        state = compiled.start(options.particles, seed=2)
        with compiled.threads(state):
            rows = control(state, gain, noise)
        size = np.sqrt(np.mean(rows[500:, 0] ** 2))
        print(f"gain {gain}: RMS state after t = 5 is {size:8.3f}; filter variance {state.var:.4f}")
    print(f"the Kalman-Bucy variance is {(0.5 + np.hypot(0.5, 2)) / 16:.4f}, whatever the gain")
    if options.save:
        import matplotlib.pyplot as plt

        plt.plot(DT * np.arange(1, len(rows) + 1), rows, label=["state", "filtered mean"])
        plt.xlabel("t")
        plt.legend()
        plt.savefig(options.save)


if __name__ == "__main__":
    main()
