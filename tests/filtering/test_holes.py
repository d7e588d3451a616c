"""A missing Y, against the Gaussian law of the whole Euler chain given the Ys that are seen."""

import numpy as np
import pytest
from scipy import stats

import fastcmv as fc

N = 40_000
DT, GAPS, A, SIGMA = 0.1, 12, -0.8, 0.7
SENSOR = np.array([3.0, -2.0])
PARAMS = {"noise": np.eye(2), "common": np.zeros(2)}
PARTS = {"drift": lambda x: A * x, "diffusion": SIGMA, "initial": stats.norm(), "params": PARAMS}
ON_CHANNELS = PARTS | {"sensor": lambda x: (3 * x, -2 * x), "sensor_noise": lambda p: p.noise}
ON_CELLS = PARTS | {"sensor": lambda x, u: u * x, "cells": fc.Cells(SENSOR, 1.0)}
CORRELATED = np.array([[0.8, 0.0], [0.6, 0.5]])
COMMON = np.array([0.6, -0.4])
MODELS = {
    "correlated": fc.Model(**ON_CHANNELS).with_params(noise=CORRELATED),
    "common": fc.Model(**ON_CHANNELS, common_diffusion=lambda p: p.common).with_params(
        noise=CORRELATED, common=COMMON
    ),
    "cells": fc.Model(**ON_CELLS),
    "common cells": fc.Model(**ON_CELLS, common_diffusion=lambda u: 0.2 * u).with_params(
        common=COMMON
    ),
}


def chain(model, substeps, sensor=SENSOR):
    """X and Y at each row, as linear maps of independent standard normals."""
    h = DT / substeps
    normals = iter(np.eye(1 + 3 * GAPS * substeps))
    x = next(normals)
    y = np.zeros((2, x.size))
    xs, ys = [x], [y]
    for step in range(1, GAPS * substeps + 1):
        own, *common = (np.sqrt(h) * next(normals) for _ in range(3))
        y = y + h * np.outer(sensor, x) + model.params["noise"] @ common
        x = x + A * x * h + SIGMA * own + model.params["common"] @ common
        if step % substeps == 0:
            xs.append(x)
            ys.append(y)
    return np.array(xs), np.array(ys)


def path_with_holes(model, substeps=1):
    ys = chain(model, substeps)[1]
    y = ys @ np.random.default_rng(3).standard_normal(ys.shape[-1])
    y[[1, 3, 4, 5, 9], 0] = y[[2, 4, 5, 6, 7, 9], 1] = np.nan
    return y


def exact(model, y, substeps=1, sensor=SENSOR, row=GAPS):
    """The mean and variance of X at a row given all the data, and the log-likelihood."""
    xs, ys = chain(model, substeps, sensor)
    seen = ~np.isnan(y[1:])
    observed = ys[1:][seen]
    covariance = observed @ observed.T
    gain = np.linalg.solve(covariance, observed @ xs[row])
    variance = xs[row] @ xs[row] - gain @ observed @ xs[row]
    return (
        gain @ y[1:][seen],
        variance,
        stats.multivariate_normal(cov=covariance).logpdf(y[1:][seen]),
    )


@pytest.mark.parametrize(
    ("name", "substeps"), [*((name, 1) for name in MODELS), ("correlated", 3), ("common", 3)]
)
def test_the_change_across_a_hole_is_used(name, substeps):
    model = MODELS[name]
    y = path_with_holes(model, substeps)
    data = fc.Observations.from_path(y, dt=DT)
    result = fc.run_filter(model, data, N, dt=DT / substeps, seed=1, ess_threshold=0.9)
    mean, variance, log_likelihood = exact(model, y, substeps)
    error = np.sqrt(np.sum(1 / result.ess))  # of the log-likelihood, and more than the others'
    assert result.mean[-1] == pytest.approx(mean, abs=4 * error * np.sqrt(variance))
    assert result.var[-1] == pytest.approx(variance, rel=4 * error)
    assert result.log_likelihood == pytest.approx(log_likelihood, abs=4 * error)
    of_pure_noise = exact(model, y, substeps, sensor=np.zeros(2))[2]
    assert result.log_likelihood - result.log_mass[-1] == pytest.approx(of_pure_noise)


def test_a_scheme_uses_it_too():
    model = MODELS["correlated"]
    data = fc.Observations.from_path(path_with_holes(model), dt=DT)
    picard, euler = (fc.run_filter(model, data, 500, seed=1, scheme=s) for s in ("picard", "euler"))
    np.testing.assert_allclose(picard.mean, euler.mean)


def test_a_channel_that_starts_late_counts_from_its_first_y():
    model = MODELS["cells"]
    y = path_with_holes(model)[8:][[0, 2, 3, 4]]
    y[:2, 0] = np.nan
    forms = (
        fc.Observations.from_path(y, dt=DT),
        fc.Observations.from_increments(np.diff(y, axis=0), dt=DT),
    )
    by_level, by_increment = (fc.run_filter(model, data, 500, seed=1) for data in forms)
    assert by_level.log_likelihood == pytest.approx(by_increment.log_likelihood)


@pytest.mark.parametrize("name", ["correlated", "common"])
def test_pieces_may_end_in_a_hole(name, tmp_path):
    model = MODELS[name]
    y = path_with_holes(model)
    y[1] = 0.1  # so that the first piece has no hole
    times = DT * np.arange(len(y))
    options = {"seed": 1, "ess_threshold": 0.9}
    data = fc.Observations.from_path(y, times)
    whole, _, again = fc.run_many([(model, data, 700, options)] * 3)
    live = fc.Filter(model, 700, **options)
    for rows in np.split(np.arange(len(y)), [2, 5, 6, 10]):
        last = live.update(fc.Observations.from_path(y[rows], times[rows]))
        live.save(tmp_path / "saved.npz")
        live = fc.Filter.load(tmp_path / "saved.npz", model)
    assert last.log_likelihood == whole.log_likelihood == again.log_likelihood
    np.testing.assert_array_equal(last.final.x, whole.final.x)


def test_smoothing_through_holes():
    model = MODELS["correlated"]
    y = path_with_holes(model)
    smoothed = fc.smooth(model, fc.Observations.from_path(y, dt=DT), N, seed=1)
    mean, variance, _ = np.transpose([exact(model, y, row=row) for row in range(len(y))])
    error = np.sqrt(np.sum(1 / smoothed.filtered.ess))
    np.testing.assert_array_less(np.abs(smoothed.mean - mean), 4 * error * np.sqrt(variance))
    np.testing.assert_allclose(smoothed.var, variance, rtol=4 * error)
