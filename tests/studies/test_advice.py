import numpy as np
import pytest

import fastcmv as fc
from tests.oracles import kalman_of_increments

VALUES = {"a": -1.5, "s1": 0.8, "s2": 0.0, "c": 1.5, "m0": 1.0, "p0": 0.3}
MODEL = fc.models.LinearGaussian(**VALUES)
DATA = fc.Observations.from_increments([0.9, -0.2, 0.4, -0.7], dt=0.5)


def kalman(substeps):
    given = {k: np.full(1 if k == "m0" else (1, 1), v) for k, v in VALUES.items()}
    dy = DATA.increments[:, None]
    return kalman_of_increments(dy, DATA.times, substeps, noise=lambda t: np.eye(1), **given)


def error_of(n, dt, name, truth, count=200, **options):
    options = {"dt": dt, **options}
    results = fc.run_many((MODEL, DATA, n, options | {"seed": seed}) for seed in range(count))
    errors = np.array([getattr(result, name) for result in results]) - truth
    return np.sqrt(np.mean(errors**2, axis=0).max())


@pytest.mark.parametrize(
    ("name", "accuracy"), [("mean", 0.03), ("mean", 0.008), ("log_likelihood", 0.02)]
)
def test_the_advice_reaches_the_accuracy_with_little_to_spare(name, accuracy):
    limit = kalman(1000)
    truth = limit.mean[:, 0] if name == "mean" else limit.loglik[-1]
    advice = fc.studies.advise(MODEL, DATA, accuracy, of=name, seed=1)
    assert advice.error <= accuracy
    assert accuracy / 3 < error_of(advice.n_particles, advice.dt, name, truth) < accuracy
    assert error_of(advice.n_particles, 0.25, name, truth) > accuracy


def test_a_given_step_is_kept():
    advice = fc.studies.advise(MODEL, DATA, 0.01, of=lambda r: r.var, dt=0.25, seed=2)
    assert (advice.dt, advice.bias) == (0.25, 0)
    assert 0.005 < error_of(advice.n_particles, 0.25, "var", kalman(2).var[:, 0]) < 0.01


@pytest.mark.filterwarnings("ignore::fastcmv.DegeneracyWarning")
def test_unstable_steps_are_passed_over():
    stiff = MODEL.with_params(a=-30.0, c=0.0)
    data = fc.Observations.from_increments(np.zeros(150), dt=0.5)
    with pytest.raises(fc.FilterError):
        fc.run_filter(stiff, data, 10, dt=np.inf)
    advice = fc.studies.advise(stiff, data, 0.005, of=lambda r: r.var[-1], repeats=8, seed=3)
    euler = 0.8**2 / (60 - 900 * advice.dt)  # the stationary variance
    assert abs(euler - 0.8**2 / 60) < 0.005


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accuracy": 0}, "accuracy"),
        ({"of": "median"}, "of must be"),
        ({"of": lambda result: np.nan}, "finite"),
        ({"n_particles": 10}, "leave it out"),
        ({"observations": [1, 2]}, "observations"),
        ({"resampel": None}, "resampel"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        fc.studies.advise(**{"model": MODEL, "observations": DATA, "accuracy": 0.1} | options)


@pytest.mark.slow
def test_quasi_random_advice_reaches_the_accuracy_with_far_fewer_particles():
    truth = kalman(1000).mean[:, 0]
    advice = fc.studies.advise(MODEL, DATA, 0.002, qmc=True, largest_pilot=2000, seed=1)
    assert 0.0005 < error_of(advice.n_particles, advice.dt, "mean", truth, 20, qmc=True) < 0.002
    assert advice.n_particles < 20_000  # independent particles need over 100,000


def test_quasi_random_advice_measures_the_rate_and_the_bias_of_a_given_step():
    advice = fc.studies.advise(MODEL, DATA, 5e-5, dt=0.5, qmc=True, largest_pilot=4000, seed=1)
    assert advice.rate > 1.3
    assert advice.n_particles > 4000
    assert error_of(advice.n_particles, 0.5, "mean", kalman(1).mean[:, 0], 20, qmc=True) < 5e-5
    bias = np.abs(kalman(1).mean - kalman(1000).mean).max()
    assert advice.bias == pytest.approx(bias, rel=0.4)
    assert "The bias is what is left" in str(advice)
