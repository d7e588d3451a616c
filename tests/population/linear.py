"""A linear crowd, and Kalman's filter for one member X and the crowd's mean.

dX = (A X + k (mean - X)) dt + OWN dW + common dB
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import stats

import fastcmv as fc

A = -0.3
OWN = 0.6
START = 0.5  # the standard deviation of the first states, about 1
DT = 0.05
NOISE = 0.3  # of the observations
CROWD_MEAN = {"crowd": fc.Mean(lambda m: m.mean), "doubt": fc.Variance(lambda m: m.mean)}


def _drift(x, m, p):
    return A * x + p.k * (m.mean - x)


def _sensor(x, m, p):
    return p.of_member * x + (1 - p.of_member) * m.mean


def model(of_member=0.0, **parts):
    """It is seen through a blend of the member and the crowd's mean."""
    return fc.Model(
        drift=_drift,
        diffusion=OWN,
        sensor=_sensor,
        initial=stats.norm(1, START),
        params={"k": 2.0, "of_member": of_member},
        **{"population": {"mean": fc.Mean()}, "sensor_noise": NOISE} | parts,
    )


class Exact(NamedTuple):
    mean: np.ndarray  # of X and of the crowd's mean
    var: np.ndarray
    log_likelihood: float


def kalman(model, data, members=math.inf, common=0.0, leak=0.0):
    """``common`` scales a hidden noise, and ``leak`` the observations' own, in the crowd's move."""
    k, of_member = model.params.values()
    seen = np.array([of_member, 1 - of_member, 0.0])
    is_path = data.kind == "path"
    together = np.array([[1, 1 / members, 0], [1 / members, 1 / members, 0], [0, 0, 0]])
    # The third component is the change of Y in the gap.
    step = np.eye(3) + DT * np.array([[A - k, k, 0], [0, A, 0], seen])
    shocks = np.array([[common, leak], [common, leak], [0, NOISE]])
    noise = DT * (OWN**2 * together + shocks @ shocks.T)
    mean = np.array([1.0, 1.0, 0.0])
    covariance = START**2 * together
    rows = np.append(np.nan, data.increments) if is_path else data.values
    means, variances = [], []
    log_likelihood = 0.0
    for y, gap in zip(rows, np.diff(data.times, prepend=data.t0), strict=True):
        mean[2] = covariance[2] = covariance[:, 2] = 0
        for _ in range(round(gap / DT)):
            mean = step @ mean
            covariance = step @ covariance @ step.T + noise
        if not np.isnan(y):
            h = np.array([0, 0, 1.0]) if is_path else seen
            spread = h @ covariance @ h + (0 if is_path else NOISE**2)
            log_likelihood += stats.norm.logpdf(y, h @ mean, math.sqrt(spread))
            gain = covariance @ h / spread
            mean = mean + gain * (y - h @ mean)
            covariance = covariance - np.outer(gain, gain) * spread
        means.append(mean[:2].copy())
        variances.append(covariance.diagonal()[:2].copy())
    return Exact(np.array(means), np.array(variances), log_likelihood)
