import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fastcmv as fc

WALK = fc.Model(
    transition=lambda x, z, dt, p: x + p.rate * dt + np.sqrt(dt) * z,
    log_density=lambda x, y: fc.logpdf.normal(y, x, 1.0),
    initial=stats.norm(),
    params={"rate": 0.5},
)
N = 100_000


def after_one_sample(**options):
    """The law is now N(1, 1/2)."""
    live = fc.Filter(WALK, N, dt=np.inf, seed=1, **options)
    live.update(fc.Observations.from_samples([2.0]))
    return live


def test_a_forecast_has_the_exact_quantiles_and_changes_nothing():
    live, levels = after_one_sample(), np.array([0.05, 0.5, 0.95])
    ahead = live.forecast([1, 4])
    law = stats.norm([[1.5], [3.0]], np.sqrt([[1.5], [4.5]]))
    exact = law.ppf(levels)
    error = np.sqrt(levels * (1 - levels) / (0.4 * N)) / law.pdf(exact)
    assert np.all(abs(ahead.records["quantiles"] - exact) < 4 * error)
    later = fc.Observations.from_samples([0.3, 0.1])
    assert live.update(later).mean.tolist() == after_one_sample().update(later).mean.tolist()


def test_a_forecast_on_a_path_keeps_the_step_of_the_data_and_its_dates():
    days = pd.date_range("2024-01-01", periods=3)
    live = fc.Filter(fc.Model(drift=lambda x: -x, initial=1.0), 1)
    live.update(fc.Observations.from_path([0, 0, 0], days, time_unit="10D"))
    ahead = live.forecast(pd.to_datetime(["2024-01-08"]), quantiles=None)
    assert ahead.mean == pytest.approx([0.4782969])
    assert ahead.to_pandas().index[0] == pd.Timestamp("2024-01-08")


def test_a_forecast_needs_a_present_and_a_future():
    with pytest.raises(ValueError, match="update first"):
        fc.Filter(WALK, 10, dt=1).forecast([1])
    with pytest.raises(ValueError, match="after"):
        after_one_sample().forecast([-1])


def test_parameters_change_between_updates():
    live = after_one_sample()
    live.set_params(rate=3)
    result = live.update(fc.Observations.from_samples([np.nan]))
    assert abs(result.mean[0] - 4) < 4 * np.sqrt(1.5 / (0.4 * N))
    assert WALK.params["rate"] == 0.5
    with pytest.raises(fc.ModelError, match="shape"):
        live.set_params(rate=[1, 2])


def test_memory_stays_flat_over_updates():
    live = fc.Filter(WALK.with_params(rate=0), 200, dt=np.inf, seed=1)
    sizes = []
    tracemalloc.start()
    for _ in range(3):
        for _ in range(1000):
            live.update(fc.Observations.from_samples([0.1]))
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[2] - sizes[1] < 4000  # under one pointer an update


@pytest.mark.parametrize("jitter", [True, 0.6, 1])
def test_jitter_parts_the_copies_and_keeps_the_moments(jitter):
    rng = np.random.default_rng(0)
    x = np.column_stack([1e6 + rng.normal(size=(N, 2)) @ [[1, 0.8], [0, 0.3]], np.full(N, 7.0)])
    model = fc.Model(log_density=lambda x, y: -((x[0] - y) ** 2), initial=fc.Cloud(x))
    samples, options = fc.Observations.from_samples([1e6 + 1]), {"dt": 1, "ess_threshold": 1}
    result = fc.run_filter(model, samples, N, seed=1, **options)
    plain = result.final
    spread = fc.run_filter(model, samples, N, seed=1, jitter=jitter, **options).final
    assert np.unique(plain.x[:, 0]).size < 0.7 * N < 0.99 * N < np.unique(spread.x[:, 0]).size
    assert np.all(spread.x[:, 2] == 7)
    widening = 1 + (jitter is True) * (4 / (5 * result.ess[0])) ** (2 / 7)
    assert np.all(abs(spread.mean - plain.mean) <= 4 * np.sqrt(plain.var / N))
    assert np.all(
        abs(spread.cov - widening * plain.cov)
        <= 4 * np.sqrt(2 * np.outer(plain.var, plain.var) / N)
    )
