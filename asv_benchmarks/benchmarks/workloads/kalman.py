"""Lorenz-96 with 40 components, all seen every 0.05 with unit noise, and 40 members.

The peer is the ensemble transform Kalman filter in NumPy, with a tuned inflation. The answer is the
root mean square error after the first rows.
"""

import numpy as np

import fastcmv as fc

from . import Comparison, Job

D = 40
MEMBERS = 40
ROWS = 2000
STEP = 0.05
BURN_IN = 200


def rate(x):
    return (np.roll(x, -1) - np.roll(x, 2)) * np.roll(x, 1) - x + 8.0


def advance(x):
    a = rate(x)
    b = rate(x + STEP / 2 * a)
    c = rate(x + STEP / 2 * b)
    return x + STEP / 6 * (a + 2 * b + 2 * c + rate(x + STEP * c))


def advance_members(x):
    """The same step, for a column of each member, and without `np.roll`'s overhead."""
    place = np.arange(D)
    ahead = (place + 1) % D

    def rates(x):
        return (x[ahead] - x[place - 2]) * x[place - 1] - x + 8.0

    a = rates(x)
    b = rates(x + STEP / 2 * a)
    c = rates(x + STEP / 2 * b)
    return x + STEP / 6 * (a + 2 * b + 2 * c + rates(x + STEP * c))


def truth_and_samples():
    rng = np.random.default_rng(1)
    states = [8 + rng.normal(size=D)]
    for _ in range(400 + ROWS):
        states.append(advance_members(states[-1]))
    truth = np.array(states[-ROWS:])
    return truth, truth + rng.normal(size=truth.shape)


def error(means, truth):
    return np.sqrt(np.square(means - truth).mean(axis=1))[BURN_IN:].mean()


def ours() -> Job:
    truth, y = truth_and_samples()
    start = truth[0]
    model = fc.Model(
        transition=advance,
        sensor=lambda x: x,
        initial=lambda rng, n: rng.normal(start, 1.0, (n, D)),
    )
    data = fc.Observations.from_samples(y)
    return lambda: error(fc.run_filter(model, data, MEMBERS, method="kalman", seed=1).mean, truth)


def in_numpy() -> Job:
    truth, y = truth_and_samples()
    prior = (MEMBERS - 1) * np.eye(MEMBERS)

    def job():
        members = np.random.default_rng(1).normal(truth[0], 1.0, (MEMBERS, D)).T
        means = np.empty_like(truth)
        for row in range(ROWS):
            members = advance_members(members) if row else members
            mean = members.mean(axis=1)
            anomalies = members - mean[:, None]
            values, vectors = np.linalg.eigh(prior + anomalies.T @ anomalies)
            weights = vectors @ ((y[row] - mean) @ anomalies @ vectors / values)
            transform = (vectors * np.sqrt((MEMBERS - 1) / values)) @ vectors.T
            means[row] = mean + anomalies @ weights
            members = means[row][:, None] + 1.02 * anomalies @ transform
        return error(means, truth)

    return job


COMPARISONS = [
    Comparison("kalman, Lorenz-96", ours, {"NumPy": in_numpy}, tolerance=0.02, items=ROWS)
]
