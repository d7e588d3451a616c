import _thread
import threading

import numba
import numpy as np
import pytest

import fastcmv as fc
from fastcmv._compiler.loops import tile_loop
from tests.inference import cases
from tests.inference.cases import COUPLED, LEVEL, NILE


def assert_is_maximum(fit, log_likelihood, start):
    """The surface places the peak to about 0.06 standard errors, and gives those to 5 %."""
    best, covariance, top = cases.maximum(log_likelihood, start)
    errors = np.sqrt(covariance.diagonal())
    found = np.concatenate(list(fit.params.values()), axis=None)
    assert fit.converged and not fit.at_bound
    assert np.abs((found - best) / errors).max() < 0.25
    assert np.abs((fit.covariance - covariance) / np.outer(errors, errors)).max() < 0.4
    assert np.allclose(np.concatenate(list(fit.standard_errors.values()), axis=None), errors, 0.2)
    assert abs(fit.log_likelihood - top) < 0.05 + 4 * fit.noise / np.sqrt(12)


@pytest.mark.parametrize(
    ("start", "bounds"),
    [([1, 1], (0, None)), ([1e6, 1e7], (1, 1e8)), ([-5, 100], (-np.inf, np.inf))],
)
def test_nile_variances_from_a_poor_start(start, bounds):
    fit = fc.fit(LEVEL.with_params(v=start), NILE, 1000, {"v": bounds}, seed=1)
    assert_is_maximum(fit, cases.nile_log_likelihood, [1469, 15099])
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
    assert fit.standard_errors["noise"] == pytest.approx(np.sqrt(covariance.item()), rel=0.2)


def test_a_parameter_without_effect_is_called_undetermined():
    with pytest.warns(RuntimeWarning, match="do not determine unused"):
        fit = fc.fit(LEVEL, NILE, 500, {"v": (0, None), "unused": (0, 5)}, seed=1)
    assert fit.standard_errors["unused"] == np.inf and np.isfinite(fit.standard_errors["v"]).all()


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
    assert f"{second.runs}run" in capsys.readouterr().err


def test_ctrl_c_stops_the_threads():
    fc.run_filter(LEVEL, NILE, 100, seed=1)
    before = set(threading.enumerate())
    timer = threading.Timer(0.3, _thread.interrupt_main)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        fc.fit(LEVEL, NILE, 200_000, {"v": (0, None)})
    timer.join()
    assert set(threading.enumerate()) <= before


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
