"""The mean-field models against their known answers. Tolerances are about four standard errors."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import fastcmv as fc
from fastcmv import models

N = 40_000


def clock(t_end, steps, increment=0.0):
    return fc.Observations.from_increments(np.full(steps, increment), dt=t_end / steps)


def shocks(steps):
    increments = np.random.default_rng(1).normal(size=steps) / np.sqrt(steps)
    return fc.Observations.from_increments(increments, dt=1 / steps)


@pytest.mark.parametrize(("sd", "horizon"), [(1.0, 1.0), (3.0, 2.0)])
def test_kyle_back_prices_are_the_order_flow(sd, horizon):
    model = models.KyleBack(sd=sd, horizon=horizon)
    truth = fc.simulate(model, 0.75 * horizon, horizon / 1000, n_particles=N, seed=1)
    assert_allclose(model.exact_var(horizon / 4), 0.75 * sd**2)
    assert_allclose(truth.law.var, model.exact_var(truth.times), rtol=0.05)
    flow = np.r_[0, np.cumsum(truth.observations.increments)]
    assert_allclose(truth.law.mean, flow * sd / np.sqrt(horizon), atol=0.03 * sd)


def test_kyle_back_ends_at_its_horizon():
    with pytest.raises(fc.ModelError, match="closes at the horizon"):
        fc.run_filter(models.KyleBack(), clock(2, 4), 100, seed=1)


def test_kuramoto_reaches_its_order_parameter():
    model = models.Kuramoto(coupling=2, sigma=1)
    assert model.stationary_order() == pytest.approx(0.831462, abs=1e-6)
    assert model.with_params(coupling=0.9).stationary_order() == 0
    result = fc.run_filter(model, clock(10, 20), N, dt=0.005, seed=1, record={"r": model.order})
    assert result.records["r"][10:].mean() == pytest.approx(0.831462, abs=0.004)


def test_systemic_risk_is_gaussian_around_the_common_shock():
    model, shock = models.SystemicRisk(rate=2, sigma=0.8, rho=0.6, x0=1), shocks(200)
    result, exact = fc.run_filter(model, shock, N, seed=1), model.exact(shock)
    assert_allclose(exact.mean[1:], 1 + 0.48 * np.cumsum(shock.increments))
    assert_allclose(exact.var[-1], 0.64**2 * (1 - np.exp(-4)) / 4, rtol=0.01)
    assert_allclose(result.mean, exact.mean, atol=4 * 0.64 / np.sqrt(N))
    assert_allclose(result.var, exact.var, rtol=4 * np.sqrt(2 / N))


def test_the_rank_based_model_settles_on_a_logistic_law():
    model = models.RankBased(strength=2, sigma=1.2)
    x = fc.run_filter(model, clock(5, 1), N, dt=0.01, seed=1).final.x
    assert model.stationary_cdf(0.5) == pytest.approx(stats.logistic(0, 0.36).cdf(0.5))
    assert stats.kstest(x - x.mean(), model.stationary_cdf).statistic < 2 / np.sqrt(N)


@pytest.mark.parametrize(("rho", "increment"), [(0.0, 0.3), (0.7, np.nan)])
@pytest.mark.slow
def test_without_contagion_defaults_follow_the_first_passage_law(rho, increment):
    """A common shock that is not seen is averaged over."""
    model = models.DefaultContagion(contagion=0, mu=-0.3, sigma=0.8, rho=rho)
    result = fc.run_filter(model, clock(2, 8, increment), N, seed=1)
    law = stats.invgauss(0.64 / 0.3, scale=1 / 0.64)
    assert_allclose(model.first_passage(result.times), law.cdf(result.times), atol=1e-12)
    assert_allclose(result.mean[:, 1], law.cdf(result.times), atol=2 / np.sqrt(N))


def test_contagion_passes_on_each_loss_once():
    """The firms of two runs share their noise, so survivors differ by the losses alone."""
    model, shock = models.DefaultContagion(contagion=0.4), shocks(50)
    spread, alone = (
        fc.run_filter(model.with_params(contagion=c), shock, N, seed=1) for c in (0.4, 0)
    )
    alive = spread.final.x[:, 1] == 0
    assert spread.mean[-1, 1] > alone.mean[-1, 1] + 0.02
    assert_allclose(alone.final.x[alive, 0] - spread.final.x[alive, 0], 0.4 * spread.mean[-2, 1])
    assert not spread.final.x[~alive, 0].any()


@pytest.mark.slow
def test_a_flat_surface_prices_calls_as_black_and_scholes():
    model, strikes = models.LocalStochasticVolatility(), (80, 100, 120)
    assert model.exact_call(100, 1) == pytest.approx(7.9656, abs=5e-5)
    x = fc.run_filter(model, clock(1, 1), 400_000, dt=0.01, seed=1).final.x
    for strike in strikes:
        payoffs = np.maximum(np.exp(x[:, 0]) - strike, 0)
        assert abs(payoffs.mean() - model.exact_call(strike, 1)) < 4 * stats.sem(payoffs)


def test_a_surface_in_the_price_is_reproduced():
    """A local volatility of 20 / S makes S normal, with a standard deviation of 20 √t."""
    model = models.LocalStochasticVolatility(local_vol=lambda t, s: 20 / max(s, 10.0))
    record = {"call": model.call(100)}
    result = fc.run_filter(model, clock(1, 1), 100_000, dt=0.01, seed=1, record=record)
    exact = 20 * stats.norm.pdf(0)
    assert result.records["call"][-1] == pytest.approx(exact, abs=0.15)
    with pytest.raises(fc.ModelError, match="flat surface"):
        model.exact_call(100, 1)


def test_kyle_back_stays_right_when_it_is_resampled_near_the_horizon():
    model = models.KyleBack()
    law = fc.simulate(model, 0.98, 0.001, n_particles=N, seed=1).law
    assert law.resampled.any()
    assert_allclose(law.var, model.exact_var(law.times), rtol=0.08)  # Euler's bias is 3% at the end


@pytest.mark.parametrize("name", sorted(set(models.__all__) - {"Exact"}))
def test_every_model_can_be_simulated_and_filtered_with_its_defaults(name):
    model = getattr(models, name)()
    truth = fc.simulate(model, 0.5, 0.01, seed=1)
    result = fc.run_filter(model, truth.observations, 10_000, seed=2)
    # Two clouds of 10^4 differ by 1.4% of their spread, and interaction may double that.
    spread = np.sqrt(np.max(result.var[-1]))
    assert_allclose(result.mean[-1], truth.law.mean[-1], atol=4 * 0.028 * spread)


@pytest.mark.parametrize(
    ("kind", "params", "words"),
    [
        (models.SystemicRisk, {"rho": 2}, r"rho must be a number in \[-1, 1\]"),
        (models.DefaultContagion, {"x0": -1}, r"x0 must be a number in \(0, inf\)"),
        (models.KyleBack, {"sd": 0}, "sd must be a number in"),
        (models.RankBased, {"strength": -1}, "strength must be a number in"),
        (models.LocalStochasticVolatility, {"spot": -1}, "spot must be a number in"),
        (models.Benes, {"x0": [0, 1]}, "x0 must be a number, but has shape"),
        (models.LinearGaussian, {"p0": -1}, "p0 must be a variance"),
    ],
)
def test_a_parameter_out_of_range_is_named_however_it_is_set(kind, params, words):
    with pytest.raises(fc.ModelError, match=words):
        kind(**params)
    with pytest.raises(fc.ModelError, match=words):
        kind().with_params(**params)
