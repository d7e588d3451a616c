import numpy as np
import pytest

import fastcmv as fc
from tests import oracles

MODEL = fc.models.Explicit()


def brownian(seed, steps, dt):
    dy = np.random.default_rng(seed).normal(0, dt**0.5, steps)
    return fc.Observations.from_increments(dy, dt=dt)


@pytest.mark.parametrize("b0", [0.7, 0.0])
def test_the_mean_follows_the_closed_form(b0):
    params, data = {"b0": b0, "c0": 1.2, "d0": 0.9, "x0": 0.8}, brownian(0, 1000, 1e-4)
    model = MODEL.with_params(**params)
    _, mean = oracles.explicit_solution(np.zeros((1000, 1)), data.increments, 1e-4, **params)
    np.testing.assert_allclose(model.exact_mean(data), mean, rtol=1e-12)
    np.testing.assert_allclose(
        fc.run_filter(model, data, 20_000, seed=1).mean[:, 0], mean, atol=0.015
    )


def error(n, seed):
    data, record = brownian(seed, 4000, 2.5e-5), {"error": MODEL.squared_error}
    run = fc.run_filter(MODEL, data, n, seed=seed, resample=None, record=record)
    return run.records["error"].max()


@pytest.mark.filterwarnings("ignore::fastcmv.DegeneracyWarning")
@pytest.mark.slow
def test_the_error_falls_as_one_over_n():
    """It is heavy-tailed at small N, so its geometric mean is tested, which lies below its mean."""
    sizes = [5, 25, 95]
    logs = [np.mean([np.log(error(n, seed)) for seed in range(50)]) for n in sizes]
    assert 5e-4 < np.exp(logs[0]) < 3e-3
    assert 3e-5 < np.exp(logs[-1]) < 1.5e-4
    assert np.polyfit(np.log(sizes), logs, 1)[0] == pytest.approx(-1, abs=0.2)


@pytest.mark.parametrize(("dy", "t0"), [([0.1, 0.2], 1), ([0.1, np.nan], 0), ([[0.1, 0.2]], 0)])
def test_the_closed_form_refuses_data_that_it_does_not_hold_for(dy, t0):
    with pytest.raises(ValueError, match="one channel from t = 0, with nothing missing"):
        MODEL.exact_mean(fc.Observations.from_increments(dy, dt=0.1, t0=t0))
