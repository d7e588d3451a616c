"""Steps that follow the drift: more of them in a long gap, and a stiff particle's own."""

import math

import numpy as np
import pytest
from scipy import integrate, linalg, stats

import fastcmv as fc

N = 20_000
LINEAR = fc.Model(
    drift=lambda x, m, p: p.a * x + p.abar * m.mean,
    diffusion=lambda p: p.sigma,
    sensor=lambda x, p: p.c * x,
    initial=stats.norm(1.0, 0.1),
    measure={"mean": fc.Mean()},
    params={"a": -1.0, "abar": 0.0, "sigma": 1.0, "c": 0.0},
)
WELL = fc.Model(drift=lambda x: x - x**3, diffusion=1.0, initial=stats.norm(0, 2))
PLANAR = fc.Model(
    drift=lambda x, p: (p.a[0, 0] * x[0] + p.a[0, 1] * x[1], p.a[1, 0] * x[0] + p.a[1, 1] * x[1]),
    diffusion=lambda p: p.sigma,
    initial=(1.0, 0.0),
    params={"a": np.zeros((2, 2)), "sigma": np.ones(2)},
)
EULER_ERROR = 0.04  # of a variance, at the rate × step of 0.05 that a cut gap aims for


def no_data(gaps, length):
    return fc.Observations.from_increments(np.full(gaps, np.nan), dt=length)


def close_variance(expected, n=N):
    return pytest.approx(expected, rel=EULER_ERROR + 4 * math.sqrt(2 / n))


@pytest.mark.parametrize("dt", [None, 0.1])
@pytest.mark.parametrize("rate", [21.0, 400.0])
def test_a_stiff_drift_keeps_its_stationary_law(rate, dt):
    result = fc.run_filter(LINEAR.with_params(a=-rate), no_data(4, 0.1), N, dt=dt, seed=1)
    assert result.var[-1] == close_variance(1 / (2 * rate))


def test_an_infinite_dt_is_one_step_a_gap_even_if_unstable():
    model = LINEAR.with_params(a=-30.0, sigma=0.0)
    result = fc.run_filter(model, no_data(3, 0.1), 100, dt=math.inf, seed=1)
    assert result.mean[-1] == pytest.approx(-8 * result.mean[0])


@pytest.mark.parametrize(("gap", "dt"), [(0.01, None), (0.15, None), (1.2, 1.2)])
def test_a_healthy_run_has_the_bits_of_one_step_a_gap(gap, dt):
    model = LINEAR.with_params(abar=0.5, c=1.0)
    data = fc.Observations.from_increments(np.linspace(-1, 1, 40) * gap, dt=gap)
    found, papers = (fc.run_filter(model, data, 3000, dt=each, seed=1) for each in (dt, math.inf))
    np.testing.assert_array_equal(found.final.x, papers.final.x)
    assert found.log_likelihood == papers.log_likelihood


def test_a_rate_that_acts_through_the_measure():
    model = LINEAR.with_params(a=0.0, abar=-3.0, sigma=0.1)
    result = fc.run_filter(model, no_data(1, 0.7), N, seed=1)
    assert result.mean[-1] == pytest.approx(math.exp(-2.1), abs=0.015)


@pytest.mark.parametrize("a", [-1.0, 0.0])
def test_a_hole_in_a_path(a):
    """With a = 0 no drift asks for more steps, but the sensor does."""
    model = LINEAR.with_params(a=a, c=3.0)
    times = np.r_[np.linspace(0, 1, 51), 5.0]
    data = fc.Observations.from_path(np.r_[3 * times[:-1], -6.0], times)
    found, fine = (fc.run_filter(model, data, N, dt=dt, seed=1) for dt in (None, 0.02))
    ess = fine.ess[-1]
    assert found.mean[-1] == pytest.approx(
        fine.mean[-1], abs=0.05 + 6 * (fine.var[-1] / ess) ** 0.5
    )
    assert found.var[-1] == close_variance(fine.var[-1], ess / 2)


@pytest.mark.parametrize(
    ("a", "sigma"),
    [
        ([[0, 1e3], [-9e-3, -1]], [0, 1e-3]),  # an oscillator, in units a thousand apart
        ([[-0.1, 0], [0, -40]], [1e3, 1e-3]),  # a fast component that is tiny beside a slow one
    ],
)
def test_the_rate_does_not_depend_on_the_units(a, sigma):
    a = np.array(a, float)
    result = fc.run_filter(PLANAR.with_params(a=a, sigma=sigma), no_data(2, 0.5), N, seed=1)
    noise = np.diag(np.square(sigma))
    exact, _ = integrate.quad_vec(lambda t: linalg.expm(a * t) @ noise @ linalg.expm(a.T * t), 0, 1)
    np.testing.assert_allclose(result.var[-1], np.diag(exact), rtol=0.12)


def test_a_large_coupling_with_no_rate_is_one_step():
    model = PLANAR.with_params(a=[[0, 1e3], [0, 0]])
    found, papers = (
        fc.run_filter(model, no_data(3, 1.0), 500, dt=dt, seed=1) for dt in (None, math.inf)
    )
    np.testing.assert_array_equal(found.final.x, papers.final.x)


@pytest.mark.parametrize(("gap", "dt"), [(0.1, 0.1), (5.0, None)])
def test_no_particle_runs_away_from_a_double_well(gap, dt):
    x = np.linspace(-4, 4, 801)
    stationary = np.average(x * x, weights=np.exp(x * x - x**4 / 2))
    result = fc.run_filter(WELL, no_data(round(5 / gap), gap), N, dt=dt, seed=1)
    assert result.var[-1] == pytest.approx(stationary, rel=0.05)


def test_forcing_and_noise_that_change_within_a_gap():
    model = fc.Model(
        drift=lambda t: (np.cos(t), 0.0), diffusion=lambda x: (0.0, x[1]), initial=(0.0, 1.0)
    )
    result = fc.run_filter(model, no_data(1, 1.5), N, seed=1)
    assert result.mean[-1, 0] == pytest.approx(math.sin(1.5), abs=0.03)
    below = np.mean(result.final.x[:, 1] < 0.2)
    assert below == pytest.approx(stats.norm.cdf(math.log(0.2), -0.75, 1.5**0.5), abs=0.02)


def test_pieces_choose_the_same_steps(tmp_path):
    model = LINEAR.with_params(c=1.0)
    times = np.cumsum(np.r_[0, np.tile([0.01] * 7 + [0.9], 3)])
    y = np.sin(times)
    whole = fc.run_filter(model, fc.Observations.from_path(y, times), 500, seed=1)
    live = fc.Filter(model, 500, seed=1)
    for rows in np.split(np.arange(len(times)), [3, 8, 12]):
        last = live.update(fc.Observations.from_path(y[rows], times[rows]))
        live.save(tmp_path / "saved.npz")
        live = fc.Filter.load(tmp_path / "saved.npz", model)
    np.testing.assert_array_equal(last.final.x, whole.final.x)


def test_a_trial_step_outside_the_domain_is_no_error():
    table = np.linspace(1.0, -1.0, 11)
    model = fc.Model(
        drift=lambda x: table[int(10 * x)], diffusion=1.0, after_step=lambda x: x % 1, initial=0.5
    )
    assert fc.run_filter(model, no_data(3, 4.0), 2000, seed=1).mean[-1] == pytest.approx(0.5, 0.1)


def test_a_drift_too_stiff_for_any_step_is_named():
    with pytest.raises(fc.FilterError, match="too stiff"):
        fc.run_filter(LINEAR.with_params(a=-1e9), no_data(1, 0.1), 10, dt=0.1, seed=1)
