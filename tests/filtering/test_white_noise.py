import itertools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import fastcmv as fc
from tests.oracles import assert_within_error, kalman_of_increments, linear_gaussian

UNEVEN = fc.Cells(np.linspace(0.1, 1.0, 7), np.linspace(0.05, 0.4, 7))
IMAGE = fc.Cells.grid([(0, 1), (-1, 2)], (3, 5))


def linear(cells=UNEVEN, noise=1.0, common=0.8):
    return fc.Model(
        drift=lambda x: -0.7 * x,
        diffusion=0.5,
        sensor=lambda x, u: 2 * x * np.cos(2 * u),
        common_diffusion=lambda u, p: p.common * (1 - u),
        sensor_noise=noise,
        initial=stats.norm(1.0, 0.6),
        params={"common": common},
        cells=cells,
    )


def blob(x, u):
    return 3 * np.exp(-((x[0] - u[0]) ** 2) - (x[1] - u[1]) ** 2)


START = np.random.default_rng(0).normal(size=(700, 2))  # more than a tile


def planar(**parts):
    return fc.Model(sensor=blob, initial=fc.Cloud(START), cells=IMAGE, **parts)


def test_the_linear_case_matches_kalman_with_missing_cells():
    noise, times = np.linspace(0.7, 1.3, 7), np.linspace(0, 1, 6)
    model, u, masses = linear(noise=noise), UNEVEN.points, UNEVEN.masses
    dy = fc.simulate(model, 1.0, 0.2, seed=1).observations.increments.copy()
    dy[1, [0, 1, 5]], dy[3] = np.nan, np.nan
    exact = kalman_of_increments(
        dy,
        times,
        1,
        a=np.array([[-0.7]]),
        s1=np.array([[0.5]]),
        s2=(0.8 * (1 - u) * np.sqrt(masses))[None],
        c=(2 * np.cos(2 * u) * masses)[:, None],
        noise=lambda t: np.diag(noise * np.sqrt(masses)),
        m0=np.ones(1),
        p0=np.array([[0.36]]),
    )
    data = fc.Observations.from_increments(dy, times)
    runs = [fc.run_filter(model, data, 8000, seed=seed) for seed in range(16)]
    assert_within_error([run.mean for run in runs], exact[0][:, 0])
    assert_within_error([run.var for run in runs], exact[1][:, 0])
    assert_within_error([run.log_likelihood for run in runs], exact[2][-1])


def test_simulated_totals_have_the_noise_that_moves_the_truth():
    dt, u, masses = 0.1, UNEVEN.points, UNEVEN.masses
    truth = fc.simulate(linear(noise=2.0), 500.0, dt, seed=2)
    x = truth.signal[:-1, None]
    common = (truth.observations.increments - 2 * x * np.cos(2 * u) * masses * dt) / 2.0
    own = np.diff(truth.signal) + 0.7 * x[:, 0] * dt - common @ (0.8 * (1 - u))
    z = np.column_stack([common / np.sqrt(masses * dt), own / (0.5 * np.sqrt(dt)), x / x.std()])
    assert_allclose(z.T @ z / len(z), np.eye(9), atol=5 * np.sqrt(2 / len(z)))


def test_refining_the_cells_converges_to_kalman_bucy():
    def model(n):
        return linear(fc.Cells.grid((0, 3), n), common=0.0)

    dy = fc.simulate(model(256), 1.0, 0.05, seed=3).observations.increments

    def means(n, seed):
        data = fc.Observations.from_increments(dy.reshape(20, n, -1).sum(axis=2), dt=0.05)
        return fc.run_filter(model(n), data, 2000, seed=seed, resample=None).mean

    finest = means(256, 0)
    errors = [np.abs(means(n, 0) - finest).max() for n in (4, 16, 64)]
    assert errors[0] > 2 * errors[1] > 4 * errors[2] > 0
    # The field tells of x only through its integral against the sensor's profile.
    norm = np.sqrt(6 + np.sin(12) / 2)
    projected = dy @ (2 * np.cos(2 * model(256).cells.points)) / norm
    exact = linear_gaussian(projected, 0.05, a=-0.7, s1=0.5, c=norm, m0=1.0, p0=0.36)
    assert_within_error([means(256, seed)[1:] for seed in range(16)], exact[0][1:])


def weak_residuals(steps, seed, n=200):
    """Of the Zakai and the Kushner-Stratonovich equation for sin, without the particles' noise."""
    dt, u, masses = 0.5 / steps, UNEVEN.points, UNEVEN.masses
    model, common = linear(), 0.8 * (1 - u)
    free = fc.Model(diffusion=0.5, initial=0.0)  # one seed gives it the same Brownian motions
    filters = [fc.Filter(each, n, seed=seed, resample=None) for each in (model, free)]
    mass, residuals = 1.0, np.zeros(2)
    for dy in fc.simulate(model, 0.5, dt, seed=seed).observations.increments:
        (x, w), before = (filters[0].cloud.x, filters[0].cloud.weights), filters[1].cloud.x
        new, moved = (f.update(fc.Observations.from_increments([dy], dt=dt)) for f in filters)
        h = 2 * np.outer(x, np.cos(2 * u))
        generator = -0.7 * x * np.cos(x) - (0.25 + common**2 @ masses) * np.sin(x) / 2
        known = w @ (generator * dt + np.cos(x) * (moved.final.x - before))
        gain = w @ (np.sin(x)[:, None] * h + np.outer(np.cos(x), common))
        old, now = w @ np.sin(x), new.final.weights @ np.sin(new.final.x)
        innovation, new_mass = dy - (w @ h) * masses * dt, np.exp(new.log_mass[-1])
        residuals[0] += new_mass * now - mass * (old + known + gain @ dy)
        residuals[1] += now - (old + known + (gain - old * (w @ h)) @ innovation)
        mass = new_mass
    return residuals / [mass, 1.0]


def test_the_weak_zakai_and_kushner_stratonovich_residuals_shrink_with_the_step():
    coarse, fine = (
        np.mean([np.abs(weak_residuals(steps, seed)) for seed in range(8)], axis=0)
        for steps in (4, 256)
    )
    assert np.all(fine < coarse / 3)  # like the root of the step, which would give 8
    assert np.all(fine < np.sqrt(0.5 / 256) * np.array([1.0, 0.25]))


def test_a_step_on_images_matches_numpy():
    images = np.random.default_rng(1).normal(size=(1, 3, 5)) * 0.1
    model = planar(common_diffusion=lambda x, u: (x[1] * u[0], u[1]))
    result = fc.run_filter(
        model, fc.Observations.from_increments(images, dt=0.1), 700, seed=1, resample=None
    )
    u = np.meshgrid(np.array([1, 3, 5]) / 6, -0.7 + 0.6 * np.arange(5), indexing="ij")
    h = blob(START.T[..., None, None], u)
    residual = images[0] - h * 0.2 * 0.1
    weights = np.exp((h * (images[0] - h * 0.2 * 0.1 / 2)).sum(axis=(1, 2)))
    shift = [START[:, 1] * (residual * u[0]).sum(axis=(1, 2)), (residual * u[1]).sum(axis=(1, 2))]
    assert_allclose(result.final.x, START + np.transpose(shift), atol=1e-12)
    assert_allclose(result.final.weights, weights / weights.sum())
    assert_allclose(result.log_mass[-1], np.log(weights.mean()))


def test_picard_holds_the_sensor_while_the_particles_take_fine_steps():
    model = planar(drift=lambda x: (-x[0], -x[1]))
    fine = fc.simulate(model, 1.0, 0.125, seed=4).observations
    dy = fine.coarsen(4).increments.copy()
    dy[1, 3] = np.nan
    data = fc.Observations.from_increments(dy, dt=0.5)
    options = {"dt": 0.125, "seed": 1, "resample": None, "scheme": "picard"}
    result = fc.run_filter(model, data, 700, **options)
    h = np.stack([blob((START * 0.875**k).T[..., None], IMAGE.points.T) for k in (0, 4)], axis=1)
    weights = np.exp(np.nansum(h * (dy - h * 0.2 * 0.5 / 2), axis=(1, 2)))
    assert_allclose(result.final.x, START * 0.875**8)
    assert_allclose(result.log_mass[-1], np.log(weights.mean()))
    live = fc.Filter(pickle.loads(pickle.dumps(model)), 700, **options)
    for row in dy:
        live.update(fc.Observations.from_increments([row], dt=0.5))
    assert_array_equal(live.cloud.weights, result.final.weights)
    with pytest.raises(ValueError, match=r"t = 0\.5 into 4 steps.*picard"):
        fc.run_filter(model, data, 700, dt=0.125)


def test_a_gap_with_no_data_may_take_many_steps():
    blank = fc.Observations.from_increments(np.full((1, 7), np.nan), dt=1.0)
    runs = [fc.run_filter(linear(), blank, 2000, dt=0.25, seed=seed) for seed in range(16)]
    noise = 0.25 + (0.8 * (1 - UNEVEN.points)) ** 2 @ UNEVEN.masses
    *_, variance = itertools.accumulate([0.36] * 5, lambda p, _: 0.825**2 * p + 0.25 * noise)
    assert_within_error([run.var[-1] for run in runs], variance)


def test_data_that_does_not_fit_the_cells_is_refused():
    for shape, message in [((2, 5, 3), "transpose"), ((2, 14), "15 cells")]:
        with pytest.raises(ValueError, match=message):
            fc.run_filter(planar(), fc.Observations.from_path(np.zeros(shape), dt=1), 700)
    with pytest.raises(fc.ModelError, match="positive"):
        fc.simulate(linear(noise=-1.0), 1.0, 0.5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fc.Cells([0, 1], [1, 0]), "masses must be positive.*row 1"),
        (lambda: fc.Cells([0, np.nan], 1), "points must be finite.*row 1"),
        (lambda: fc.Cells([0, 1], [1, 1, 1]), "one for each of the 2"),
        (lambda: fc.Cells.grid((1, 0), 4), "bounds"),
        (lambda: fc.Cells.grid((0, 1), 2.5), "whole numbers"),
        (lambda: fc.Cells.grid((0, 1), (2, 2)), "1 axes"),
        (lambda: fc.Cells.grid([(0, 1)] * 2, 10**7), "memory"),
        (lambda: fc.Model(initial=0, cells=[0, 1]), "fc.Cells"),
        (lambda: fc.Model(initial=0, cells=IMAGE, log_density=lambda x: x), "cells needs a path"),
    ],
)
def test_bad_cells_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
