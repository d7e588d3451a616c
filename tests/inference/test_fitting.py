import _thread
import pickle
import threading

import numba
import numpy as np
import pytest
from scipy import optimize, stats

import fastcmv as fc
from fastcmv._compiler.loops import tile_loop
from tests.inference import cases
from tests.inference.cases import COUPLED, LEVEL, LINE, NILE


def assert_is_maximum(fit, log_likelihood, start, rel=0.15):
    _, covariance, top = cases.maximum(log_likelihood, start)
    errors = np.sqrt(covariance.diagonal())
    assert fit.converged and not fit.at_bound
    assert log_likelihood(*np.concatenate(list(fit.params.values()), axis=None)) > top - 0.05
    assert np.abs((fit.covariance - covariance) / np.outer(errors, errors)).max() < 2.3 * rel
    assert np.allclose(np.concatenate(list(fit.standard_errors.values()), axis=None), errors, rel)
    assert abs(fit.log_likelihood - top) < 0.05 + 2 * fit.noise


@pytest.mark.parametrize(
    ("start", "bounds"),
    [([1, 1], (0, None)), ([1e6, 1e7], (1, 1e8)), ([-5, 100], (-np.inf, np.inf))],
)
def test_nile_variances_from_a_poor_start(start, bounds):
    fit = fc.fit(LEVEL.with_params(v=start), NILE, 1000, {"v": bounds}, seed=1)
    # Without its bound a variance is searched on a linear scale, where the curvature varies fast.
    rel = 0.15 if np.isfinite(bounds[0]) else 0.3
    assert_is_maximum(fit, cases.nile_log_likelihood, [1469, 15099], rel)
    assert fit.labels == ["v[0]", "v[1]"]
    assert np.array_equal(fit.model.params["v"], fit.params["v"])


def test_coupling_and_sensor_noise_without_compiling():
    path, bounds = cases.coupled_path(), {"coupling": (-3, 3), "noise": (0, 5)}
    fc.run_filter(COUPLED, path, 500, seed=0)
    loops = tile_loop.cache_info().misses
    fit = fc.fit(COUPLED.with_params(coupling=-2, noise=3), path, 500, bounds, seed=1)
    assert tile_loop.cache_info().misses == loops
    assert_is_maximum(fit, cases.coupled_log_likelihood, [0.6, 0.5])
    for name, value in COUPLED.params.items():
        assert abs(fit.params[name] - value) < 3 * fit.standard_errors[name]


def test_an_estimate_on_a_bound_is_held_there():
    bounds = {"coupling": (None, 0.2), "noise": (0, None)}
    fit = fc.fit(COUPLED.with_params(coupling=0), cases.coupled_path(), 500, bounds, seed=1)
    (noise,), covariance, _ = cases.maximum(lambda s: cases.coupled_log_likelihood(0.2, s), [0.5])
    assert fit.at_bound == {"coupling": "upper"} and "0.2 on its upper bound" in repr(fit)
    assert fit.params["coupling"] == 0.2 and np.isnan(fit.standard_errors["coupling"])
    assert abs(fit.params["noise"] - noise) < 0.25 * np.sqrt(covariance.item())
    assert fit.standard_errors["noise"] == pytest.approx(np.sqrt(covariance.item()), rel=0.15)


def test_a_parameter_without_effect_is_called_undetermined():
    with pytest.warns(RuntimeWarning, match="do not determine unused"):
        fit = fc.fit(LEVEL, NILE, 500, {"v": (0, None), "unused": (0, 5)}, seed=1)
    assert fit.standard_errors["unused"] == np.inf and np.isfinite(fit.standard_errors["v"]).all()


@pytest.mark.parametrize("seed", [1, *(pytest.param(s, marks=pytest.mark.slow) for s in (2, 3, 4))])
@pytest.mark.parametrize(
    ("twin", "start", "bounds"),
    [("times", 2.0, (0, None)), ("times", 2.0, (None, None)), ("plus", 300.0, (0, None))],
)
def test_parameters_that_cannot_be_separated(twin, start, bounds, seed):
    model = LEVEL.with_params(**{twin: start})
    with pytest.warns(RuntimeWarning, match=rf"do not determine v\[0\], {twin}:"):
        fit = fc.fit(model, NILE, 1000, {"v": (0, None), twin: bounds}, seed=seed)
    (v, h), p = fit.params["v"], fit.model.params
    _, covariance, top = cases.maximum(cases.nile_log_likelihood, [1469, 15099])
    assert cases.nile_log_likelihood(v * p["times"] + p["plus"], h) > top - 0.1
    assert fit.standard_errors["v"][1] == pytest.approx(np.sqrt(covariance[1, 1]), rel=0.2)


@pytest.mark.parametrize(
    ("offset", "scale", "origin", "bounds"),
    [
        (0, 1e-9, 0, (None, None)),
        (0, 1e9, 0, (None, None)),
        (1e9, 1, 0, (None, None)),
        (1e9, 1, 0, (0, None)),
        (0, 1e-6, 0, (-1e12, 1e12)),
        (0, 1, 2000, (None, None)),  # intercept and slope have a correlation of -0.999996
    ],
)
def test_any_size_and_offset(offset, scale, origin, bounds):
    u = origin + np.arange(60) / 3
    y = offset + scale * (3 + 0.5 * (u - origin) + np.random.default_rng(1).normal(size=60))
    exact = stats.linregress(u, y - offset)
    sd = np.std(y - offset - exact.intercept - exact.slope * u)
    free = {"a": bounds, "b": (None, None), "sd": (0, None)}
    fit = fc.fit(LINE, fc.Observations.from_samples(y), 1, free, inputs={"u": u}, seed=1)
    fitted = fit.params["a"] + fit.params["b"] * u
    top = stats.norm.logpdf(y - offset, exact.intercept + exact.slope * u, sd).sum()
    assert fit.converged and stats.norm.logpdf(y, fitted, fit.params["sd"]).sum() > top - 0.01
    errors = np.array([exact.intercept_stderr, exact.stderr, sd / np.sqrt(116)]) * np.sqrt(58 / 60)
    np.testing.assert_allclose(list(fit.standard_errors.values()), errors, rtol=0.05)


def test_profile_intervals_are_those_of_the_exact_likelihood():
    fit = pickle.loads(pickle.dumps(fc.fit(LEVEL, NILE, 1000, {"v": (0, None)}, seed=1)))
    grid = np.geomspace(20, 60_000, 600)
    table = cases.nile_log_likelihood(grid[:, None], grid)
    for i, (label, ends) in enumerate(fit.intervals(0.9).items()):
        exact = table.max(axis=1 - i)
        roots = np.sqrt(2 * (table.max() - np.interp(ends, grid, exact)))
        assert ends[0] < fit.params["v"][i] < ends[1]
        np.testing.assert_allclose(roots, 1.645, atol=0.12)
        values, curve = fit.profile(label)
        drops = table.max() - np.interp(values, grid, exact)
        np.testing.assert_allclose(table.max() - curve, drops, rtol=0.15, atol=0.1)
        assert max(curve[0], curve[-1]) < fit.log_likelihood - 3.3
    with pytest.raises(ValueError, match="between 0 and 1"):
        fit.intervals(95)
    with pytest.raises(ValueError, match="label must be one of v"):
        fit.profile("v")


def test_intervals_end_on_a_bound_or_at_infinity():
    y = np.random.default_rng(1).normal(size=50)
    y += -0.1 - y.mean()
    free = {"a": (0, None), "angle": (None, 3)}
    with pytest.warns(RuntimeWarning, match="do not determine angle"):
        fit = fc.fit(LINE, fc.Observations.from_samples(y), 1, free, inputs={"u": 0}, seed=1)
    high = optimize.brentq(lambda a: 50 * ((a + 0.1) ** 2 - 0.01) - stats.chi2(1).ppf(0.95), 0, 1)
    assert fit.at_bound == {"a": "lower"} and fit.params["a"] == 0
    assert fit.intervals() == {"a": (0, pytest.approx(high, rel=0.05)), "angle": (-np.inf, 3)}


def test_a_panel_shares_its_parameters():
    flows = cases.FLOW[:60], cases.FLOW[::-1][:70] + 200
    panel = [fc.Observations.from_samples(f, 1 + np.arange(len(f)), t0=0) for f in flows]
    fit = fc.fit(LEVEL, panel, 1000, {"v": (0, None)}, seed=1)
    assert_is_maximum(
        fit, lambda q, h: sum(cases.nile_log_likelihood(q, h, f) for f in flows), [1469, 15099]
    )


def test_each_series_of_a_panel_has_its_inputs():
    panel = [fc.Observations.from_samples(y) for y in ([1.0, 3.0], [4.0, 2.0, 7.0])]
    inputs = [{"u": [1, 2]}, {"u": [3, 1, 4]}]
    fit = fc.fit(LINE, panel, 1, {"b": (None, None)}, inputs=inputs, seed=1)
    assert fit.params["b"] == pytest.approx(49 / 31, abs=0.01)
    with pytest.raises(ValueError, match="inputs is a list of 1"):
        fc.fit(LINE, panel, 1, {"b": (None, None)}, inputs=inputs[:1])
    with pytest.raises(ValueError, match=r"observations\[1\]: inputs\['u'\] has 2 rows"):
        fc.fit(LINE, panel, 1, {"b": (None, None)}, inputs=inputs[0])


@pytest.mark.slow
def test_a_hundred_parameters():
    data, inputs, exact, covariance = cases.wide_regression()
    fit = fc.fit(cases.WIDE, data, 1, {"beta": (None, None)}, inputs=inputs, seed=1)
    error = fit.params["beta"] - exact
    assert fit.converged and fit.runs < 6000 and error @ np.linalg.solve(covariance, error) < 0.2
    np.testing.assert_allclose(fit.standard_errors["beta"], np.sqrt(covariance.diagonal()), 0.15)


def test_max_runs_bounds_the_work():
    with pytest.warns(RuntimeWarning, match="within max_runs = 40"):
        fit = fc.fit(LEVEL.with_params(v=[1e5, 1e5]), NILE, 200, {"v": (0, None)}, max_runs=40)
    assert fit.runs <= 40 and "particles, not converged" in repr(fit)
    assert fit.log_likelihood > cases.nile_log_likelihood(1e5, 1e5) + 10


def test_failing_particles_at_likely_values_are_an_error():
    with pytest.raises(fc.FilterError, match=r"some particles failed.* with s = .* turned NaN"):
        fc.fit(cases.ROOTED, cases.rooted_data(0.7), 300, {"s": (0, 2)}, dt=0.1, seed=1)


def test_values_that_raise_are_passed_over_but_a_broken_model_raises():
    model = LEVEL.with_params(v=[8000, 100], guard=[6000, np.inf])
    fit = fc.fit(model, NILE, 1000, {"v": (0, None)}, seed=1)
    assert fit.failures
    assert_is_maximum(fit, cases.nile_log_likelihood, [1469, 15099])
    with pytest.raises(fc.ModelError, match="a forbidden variance"):
        fc.fit(LEVEL.with_params(guard=[-1, np.inf]), NILE, 100, {"v": (0, None)})


@pytest.mark.parametrize("seed", [1, 10])
@pytest.mark.slow
def test_a_maximum_where_the_filter_begins_to_fail_is_doubted(seed):
    guarded = LEVEL.with_params(v=[9e3, 1e4], guard=[-1, 6e3])
    with pytest.warns(RuntimeWarning, match="converge|determine"):
        fit = fc.fit(guarded, NILE, 300, {"v": (0, None)}, seed=seed)
    assert 6000 <= fit.params["v"][0] < 6000 + 1280  # one standard error


def test_same_bits_on_one_thread_and_with_a_bar(capsys):
    threads, first = numba.get_num_threads(), fc.fit(LEVEL, NILE, 200, {"v": (0, None)}, seed=5)
    try:
        numba.set_num_threads(1)
        second = fc.fit(LEVEL, NILE, 200, {"v": (0, None)}, seed=5, progress=True)
    finally:
        numba.set_num_threads(threads)
    assert np.array_equal(first.params["v"], second.params["v"])
    assert "/40000" in capsys.readouterr().err


def test_ctrl_c_stops_the_threads():
    fc.run_filter(LEVEL, NILE, 100, seed=1)
    before = set(threading.enumerate())
    timer = threading.Timer(0.3, _thread.interrupt_main)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        fc.fit(LEVEL, NILE, 200_000, {"v": (0, None)})
    timer.join()
    for thread in set(threading.enumerate()) - before:
        thread.join(20)
        assert not thread.is_alive()


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ({}, "bounds must be a dict"),
        ({"w": (0, 1)}, "bounds names 'w'"),
        ({"unused": 5}, r"must be \(low, high\)"),
        ({"v": (0, [1, 2, 3])}, r"of shape \(2,\)"),
        ({"unused": (2, 0)}, "low < high"),
        ({"unused": (0, np.nan)}, "low < high"),
        ({"v": (0, 5000)}, r"v\[1\] = 10000.0 is the start"),
    ],
)
def test_bad_bounds(bounds, message):
    with pytest.raises(ValueError, match=message):
        fc.fit(LEVEL, NILE, 100, bounds)
