"""Draw docs/images/methods.png: the error of two methods where the bootstrap filter fails."""

import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy import stats

import fastcmv as fc
from tests.oracles import kalman_rts

TARGET = Path(__file__).parents[1] / "docs" / "images" / "methods.png"


def draw(ax, title, flow, state_noise, seen, sensor_noise, n_particles):
    channels, d = seen.shape
    model = fc.Model(
        transition=lambda x, z: flow @ x + state_noise * z,
        sensor=lambda x: seen @ x,
        sensor_noise=sensor_noise,
        initial=[stats.norm()] * d,
    )
    data = fc.simulate(model, 150, kind="samples", seed=1).observations
    noises = state_noise**2 * np.eye(d), sensor_noise**2 * np.eye(channels)
    exact = kalman_rts(data.values, flow, noises[0], seen, noises[1], np.zeros(d), np.eye(d))
    for method, colour in (("bootstrap", "C1"), ("auto", "C0")):
        with warnings.catch_warnings(action="ignore", category=fc.DegeneracyWarning):
            result = fc.run_filter(model, data, n_particles, method=method, seed=1)
        squares = (result.mean - exact.mean) ** 2 / exact.cov.diagonal(0, 1, 2)
        ax.semilogy(result.times, np.sqrt(squares.mean(axis=1)), colour, label=f'"{method}"')
    ax.set(title=f"{title}, N = {n_particles}", xlabel="t")


if __name__ == "__main__":
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.2), sharey=True, layout="constrained")
    draw(left, "20 sharp sensors", 0.9 * np.eye(20), 1.0, np.eye(20), 0.1, 2000)
    flow = np.kron(np.eye(2), [[1, 1], [0, 1.0]])
    draw(right, "A quiet target", flow, 0.001, np.eye(4)[[0, 2]], 1.0, 10_000)
    left.set_ylabel("error, in Kalman's standard deviations")
    left.legend()
    figure.savefig(TARGET, dpi=110)
