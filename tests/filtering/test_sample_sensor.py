"""A sensor that meets samples: its density, its draws, and the option ``method``."""

import numpy as np
import pytest
from scipy import stats

import fastcmv as fc

ROOT = np.array([[0.5, 0.0, 0.1], [0.3, 0.4, 0.0]])
POINT = np.array([1.0, -2.0])
Y = np.array([[0.5, 0.2], [np.nan, -1.0], [np.nan, np.nan], [3.5, np.nan]])


def still(noise):
    return fc.Model(initial=POINT, drift=np.zeros(2), sensor=lambda x, t: x + t, sensor_noise=noise)


@pytest.mark.parametrize(
    ("noise", "covariance"),
    [(0.5, 0.25 * np.eye(2)), ([0.5, 2.0], np.diag([0.25, 4.0])), (ROOT, ROOT @ ROOT.T)],
)
def test_the_density_is_normal_at_the_samples_time_over_the_channels_seen(noise, covariance):
    result = fc.run_filter(still(noise), fc.Observations.from_samples(Y), 10, dt=1, seed=1)
    exact = sum(
        stats.multivariate_normal.logpdf(y[seen], (POINT + t)[seen], covariance[seen][:, seen])
        for t, y in enumerate(Y)
        if (seen := ~np.isnan(y)).any()
    )
    assert result.log_likelihood == pytest.approx(exact, rel=1e-12)


def test_simulated_samples_have_the_sensors_mean_and_covariance():
    n = 4000
    model = still(ROOT)
    truth = fc.simulate(model, times=np.arange(n), dt=1, kind="samples", seed=1)
    errors = truth.observations.values - POINT - np.arange(n)[:, None]
    assert np.abs(errors.mean(0)).max() < 4 * 0.51 / n**0.5
    assert np.abs(np.cov(errors.T) - ROOT @ ROOT.T).max() < 4 * 0.26 * (2 / n) ** 0.5
    scores = fc.innovations(model, truth.observations, 500, dt=1, seed=2)
    assert np.abs(scores.std(0) - 1).max() < 4 / (2 * n) ** 0.5


def test_a_compiled_model_takes_samples_when_told():
    model = still(0.5)
    compiled = model.compile(dt=1, kind="samples")
    state = compiled.start(10, seed=1)
    for t, y in enumerate(Y):
        compiled.step(state, float(t), y)
    whole = fc.run_filter(model, fc.Observations.from_samples(Y), 10, dt=1, seed=1)
    assert state.log_likelihood == whole.log_likelihood


def test_bad_noise_kind_and_method_are_refused():
    data = fc.Observations.from_samples(Y)
    with pytest.raises(fc.ModelError, match="no channel without its own noise"):
        fc.run_filter(still([1.0, 0.0]), data, 10, dt=1)
    with pytest.raises(ValueError, match="kind must be"):
        fc.simulate(still(1.0), 1, 0.5, kind="sample")
    with pytest.raises(ValueError, match="method must be one of auto, bootstrap, guided"):
        fc.run_filter(still(1.0), data, 10, dt=1, method="optimal")
