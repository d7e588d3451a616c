import numpy as np
import pytest
from scipy import stats

import fastcmv as fc

LINEAR = fc.models.LinearGaussian(a=-1, abar=0.8, s1=0.9, s2=0.4, c=3, cbar=-1, m0=1, p0=0.5)
DY = np.random.default_rng(0).normal(0.05, 0.35, 30)
PATH = fc.Observations.from_increments(DY, dt=0.1)


@pytest.mark.slow
def test_two_standard_errors_cover_the_exact_answer_as_often_as_they_should():
    exact, trials, hits = LINEAR.exact(PATH), 300, []
    results = fc.run_many((LINEAR, PATH, 500, {"seed": seed}) for seed in range(trials))
    for seed, result in enumerate(results):
        errors = fc.standard_errors(LINEAR, PATH, 500, seed=seed)
        misses = result.mean[-1] - exact.mean[-1], result.log_likelihood - exact.log_likelihood
        hits.append(np.abs(misses) < 2 * np.array([errors.mean[-1], errors.log_likelihood]))
    assert results[0].resampled.any()
    expected = 1 - 2 * stats.t.sf(2, 31)
    assert np.all(
        abs(np.mean(hits, 0) - expected) < 3 * np.sqrt(expected * (1 - expected) / trials)
    )


def test_errors_scaled_from_smaller_runs_match_the_true_errors():
    exact, n, runs = LINEAR.exact(PATH), 160_000, 60
    errors = fc.standard_errors(LINEAR, PATH, n, replicates=200, seed=1)
    means = [fc.run_filter(LINEAR, PATH, n, seed=seed).mean[-1] for seed in range(runs)]
    ratio = np.mean((means - exact.mean[-1]) ** 2) / errors.mean[-1] ** 2
    assert stats.f.ppf(0.001, runs, 199) < ratio < stats.f.ppf(0.999, runs, 199)


def test_innovations_of_a_path_are_the_kalman_filters():
    increments = np.where(np.arange(30) == 4, np.nan, DY)
    path = fc.Observations.from_increments(increments, dt=0.1)
    mean, var = (column[:-1] for column in LINEAR.exact(path)[:2])
    exact = (increments - 2 * mean * 0.1) / np.sqrt(0.1 + 9 * var * 0.01)
    runs = np.array([fc.innovations(LINEAR, path, 20_000, seed=seed) for seed in range(20)])
    assert np.isnan(runs[:, 4]).all()
    assert np.nanmax(abs(runs.mean(0) - exact) / stats.sem(runs)) < 5


def test_innovations_with_several_steps_a_gap():
    """With no noise in X, an increment is normal about the sum of the sensor over the steps."""
    model = fc.Model(drift=1.0, sensor=lambda x: x, sensor_noise=2.0, initial=0.0)
    scores = fc.innovations(model, fc.Observations.from_increments([1, 30], dt=1), 3, dt=0.25)
    assert scores == pytest.approx([(1 - 0.375) / 2, (30 - 1.375) / 2])


COUNTS = fc.Model(
    transition=lambda x, z: 0.8 * x + 0.5 * z,
    log_density=lambda x, y, p: fc.logpdf.poisson(y, p.rate * np.exp(x)),
    sample=lambda x, rng, p: rng.poisson(p.rate * np.exp(x)),
    initial=0.0,
    params={"rate": 1.0},
)


@pytest.mark.filterwarnings("ignore::fastcmv.DegeneracyWarning")
def test_innovations_of_counts_are_white_only_under_the_true_model():
    data = fc.simulate(COUNTS, 3000, seed=1).observations
    scores = fc.innovations(COUNTS, data, 1000, seed=2)
    assert stats.kstest(scores, "norm").pvalue > 0.001
    assert stats.pearsonr(scores[1:], scores[:-1]).pvalue > 0.001
    wrong = fc.innovations(COUNTS.with_params(rate=2), data, 1000, seed=2)
    assert stats.kstest(wrong, "norm").pvalue < 1e-9


def test_what_cannot_be_predicted_is_refused():
    blind = fc.Model(log_density=0.0, initial=0.0)
    with pytest.raises(fc.ModelError, match="sample="):
        fc.innovations(blind, fc.Observations.from_samples([1]), 10, dt=1)
    with pytest.raises(ValueError, match="one step a gap"):
        fc.innovations(LINEAR, PATH, 10, dt=0.01)
