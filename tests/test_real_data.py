"""Real series against the answers of Kalman and grid filters."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fastcmv as fc
from tests.oracles import assert_within_error

LEVEL = fc.Model(
    diffusion=lambda p: np.sqrt(p.q),
    log_density=lambda y, x, p: fc.logpdf.normal(y, x, np.sqrt(p.h)),
    initial=lambda rng, n, p: rng.normal(p.mean, np.sqrt(p.var), n),
    params={"q": 1469.1, "h": 15099, "mean": 0, "var": 1e7},
)


def endings(model, data, n, **options):
    runs = [fc.run_filter(model, data, n, seed=seed, **options) for seed in range(16)]
    return [(run.log_likelihood, run.mean[-1], run.var[-1]) for run in runs]


def test_nile(data_folder):
    flow = pd.read_csv(data_folder / "nile.csv", index_col="year")["volume"]
    found = endings(LEVEL, fc.Observations.from_samples(flow), 50_000, dt=1)
    assert_within_error(found, np.array([-641.5855785, 798.37029, 4032.15794]), 4)


def test_nile_with_a_move_before_the_first_sample(data_folder):
    flow = pd.read_csv(data_folder / "nile.csv", index_col="year")["volume"]
    data = fc.Observations.from_samples(flow.iloc[1:], t0=1871)
    found = endings(LEVEL.with_params(mean=1120, var=15099), data, 50_000, dt=1)
    assert_within_error(found, np.array([-632.5456251, 798.37029, 4032.15794]), 4)


@pytest.mark.filterwarnings("ignore::fastcmv.DegeneracyWarning")  # a few weeks jump by 4 sd
def test_co2_with_empty_rows_or_without_them(data_folder):
    co2 = pd.read_csv(data_folder / "co2.csv", index_col="date", parse_dates=True)["co2"]
    model = LEVEL.with_params(q=0.25, h=0.09, mean=316, var=1)
    data = [fc.Observations.from_samples(each, time_unit="7D") for each in (co2, co2.dropna())]
    for each in data:
        run = fc.run_filter(model, each, 100_000, dt=1, seed=1)
        assert run.log_likelihood == pytest.approx(-1806.3723849, abs=1.5)  # 4 sd
        assert (run.mean[-1], run.var[-1]) == pytest.approx((371.445842, 0.07025624), abs=0.005)
        assert run.to_pandas().index.equals(each.index)


def test_stochastic_volatility_of_the_pound(data_folder):
    rates = pd.read_csv(data_folder / "DEXUSUK.csv", index_col="DATE", na_values=".")["DEXUSUK"]
    returns = 100 * np.diff(np.log(rates["1981-10-01":"1985-06-28"].dropna()))
    phi, sigma, beta = 0.97611, 0.16571, 0.64979
    model = fc.Model(
        transition=lambda x, z: phi * x + sigma * z,
        log_density=lambda y, x: fc.logpdf.normal(y, 0.0, beta * np.exp(x / 2)),
        initial=stats.norm(0, sigma / np.sqrt(1 - phi**2)),
    )
    found = endings(model, fc.Observations.from_samples(returns - returns.mean()), 10_000)
    assert_within_error(found, np.array([-936.80185, 0.766110, 0.175290]), 4)
