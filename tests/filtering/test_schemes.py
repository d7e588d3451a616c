import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import fastcmv as fc
from tests.oracles import assert_within_error

A, SIGMA, C = -0.7, 0.9, 1.2
ORDERS = {"picard": 1, "trapezoid": 1, "order1.5": 1.5, "order2": 2}
LINEAR = fc.Model(
    transition=lambda x, z, dt: (
        np.exp(A * dt) * x + SIGMA * np.sqrt(np.expm1(2 * A * dt) / A / 2) * z
    ),
    sensor=lambda x: C * x,
    initial=stats.norm(1.0, np.sqrt(0.4)),
)


def recursion(coarse, scheme):
    """LINEAR's final mean and log-mass under a scheme, for each channel as a path of its own.

    The log-weight is quadratic in the states at the two ends of a gap, so their law stays Gaussian.
    """
    dt, integrals = coarse.times[1], coarse.integrals
    f, q = np.exp(A * dt), SIGMA**2 * np.expm1(2 * A * dt) / (2 * A)
    level = C * np.array([1.0, 0.0] if scheme == "picard" else [0.5, 0.5])
    change = C * np.array([-1.0, 1.0]) * (ORDERS[scheme] > 1)
    curvature = dt * (np.outer(level, level) + np.outer(change, change) / 12)
    bridges = (C * SIGMA) ** 2 * (np.einsum("kii->ki", integrals.s) - dt**2 / 6) / 2
    m, p, log_mass = np.ones(coarse.n_channels), 0.4, bridges.sum(axis=0) * (scheme == "order2")
    for dy, dz in zip(coarse.increments.reshape(integrals.dz.shape), integrals.dz, strict=True):
        mean, cov = np.outer([1, f], m), np.array([[p, f * p], [f * p, f * f * p + q]])
        linear = np.outer(level, dy) + np.outer(change, dz - dy / 2)
        shrink = np.eye(2) + cov @ curvature
        cov, pull = np.linalg.solve(shrink, cov), linear - curvature @ mean
        log_mass += (mean * (linear + pull) + pull * (cov @ pull)).sum(axis=0) / 2
        log_mass -= np.log(np.linalg.det(shrink)) / 2
        m, p = (mean + cov @ pull)[1], cov[1, 1]
    return np.array([m, log_mass])


def test_the_recursion_has_the_stated_orders():
    dy = np.random.default_rng(0).normal(size=(8192, 48)) / np.sqrt(8192)
    fine = fc.Observations.from_increments(dy, dt=1 / 8192)
    exact, strides = recursion(fine.coarsen(16), "order2")[1], np.array([64, 128, 256, 512])
    paths = [fine.coarsen(stride) for stride in strides]
    for scheme, order in ORDERS.items():
        errors = [np.mean((recursion(path, scheme)[1] - exact) ** 2) for path in paths]
        assert np.polyfit(np.log(strides), np.log(errors) / 2, 1)[0] == pytest.approx(
            order, abs=0.2
        )


@pytest.mark.parametrize("scheme", ORDERS)
def test_particles_match_the_recursion_at_a_coarse_step(scheme):
    coarse = fc.simulate(LINEAR, 3.0, 1 / 32, seed=5).observations.coarsen(32)
    runs = [fc.run_filter(LINEAR, coarse, 20_000, seed=seed, scheme=scheme) for seed in range(16)]
    estimates = [(run.mean[-1], run.log_mass[-1]) for run in runs]
    assert_within_error(estimates, recursion(coarse, scheme)[:, 0])
    for other in ORDERS.keys() - {scheme}:  # the step is coarse enough to tell them apart
        with pytest.raises(AssertionError):
            assert_within_error(estimates, recursion(coarse, other)[:, 0])


def sensor(t, x):
    return np.sin(x[0]) + t * x[1], x[0] * x[1]


def diffusion(t, x):
    return (1 + 0.3 * np.cos(x[1]), 0.2 + t), (0.4 * np.sin(x[0]), 0.5 + t)


NOISE = np.array([[0.8, 0.0, 0.3], [0.5, 1.3, 0.0]])
START = np.random.default_rng(1).normal(size=(600, 2))
PLANAR = fc.Model(diffusion=diffusion, sensor=sensor, sensor_noise=NOISE, initial=fc.Cloud(START))


def quadratic_variation(t, x):
    gradient = np.array([[np.cos(x[0]), t], [x[1], x[0]]])
    return gradient @ diffusion(t, x) @ (gradient @ diffusion(t, x)).T


@pytest.mark.parametrize("seen", [[0, 1], [1]])
@pytest.mark.parametrize("scheme", ORDERS)
def test_weights_match_the_formula_on_a_whitened_path(scheme, seen):
    dy = np.full((8, 2), np.nan)
    dy[:, seen] = np.random.default_rng(2).normal(size=(8, len(seen))) / 4
    coarse = fc.Observations.from_increments(dy, dt=1 / 16).coarsen(8)
    result = fc.run_filter(PLANAR, coarse, 600, dt=0.1, seed=1, resample=None, scheme=scheme)

    whiten = np.linalg.inv(np.linalg.cholesky(NOISE[seen] @ NOISE[seen].T)) @ np.eye(2)[seen]
    white = fc.Observations.from_increments(np.nan_to_num(dy) @ whiten.T, dt=1 / 16).coarsen(8)
    total, dz, s = white.increments[0], white.integrals.dz[0], white.integrals.s[0]
    ends = [(0.0, START), (0.5, result.final.x)]
    first, last = (whiten @ sensor(t, x.T) for t, x in ends)
    h, change = first if scheme == "picard" else (first + last) / 2, last - first
    g = total @ h - (h**2).sum(axis=0) * 0.5 / 2
    if ORDERS[scheme] > 1:
        g += (dz - total / 2) @ change - (change**2).sum(axis=0) * 0.5 / 24
    if scheme == "order2":
        q = np.mean([[quadratic_variation(t, each) for each in x] for t, x in ends], axis=0)
        g += np.sum(whiten @ q @ whiten.T * (s - np.eye(len(seen)) * 0.25 / 6), axis=(1, 2)) / 2
    found = np.log(600 * result.final.weights) + result.log_mass[-1]
    assert_allclose(found, g, atol=2e-4 if scheme == "order2" else 1e-10)
    noise = stats.multivariate_normal.logpdf(
        dy.sum(axis=0)[seen], cov=0.5 * NOISE[seen] @ NOISE[seen].T
    )
    assert result.log_likelihood == pytest.approx(result.log_mass[-1] + noise)


def test_pieces_give_the_same_bits_with_a_missing_gap():
    y = fc.simulate(LINEAR, 2.0, 0.125, seed=6).observations.values.copy()
    y[12], times = np.nan, np.arange(17) / 8
    options = {"dt": 0.25, "seed": 1, "scheme": "order2"}
    whole = fc.run_filter(LINEAR, fc.Observations.from_path(y, times).coarsen(4), 500, **options)
    live = fc.Filter(LINEAR, 500, **options)
    live.update(fc.Observations.from_path(y[:5], times[:5]).coarsen(4))
    rest = live.update(fc.Observations.from_path(y[4:], times[4:]).coarsen(4))
    assert_array_equal(rest.mean, whole.mean[2:])
    assert_array_equal(rest.log_mass, whole.log_mass[2:])
    assert rest.log_mass[0] == rest.log_mass[1] != rest.log_mass[2]


FINE = fc.Observations.from_increments(np.zeros((4, 2)), dt=0.1)


@pytest.mark.parametrize(
    ("scheme", "parts", "reason"),
    [
        ("picard", {"common_diffusion": 1.0}, "common_diffusion"),
        ("trapezoid", {"sensor": lambda y: y}, "not known yet"),
        ("trapezoid", {"after_step": lambda x: x}, "jump"),
        ("trapezoid", {"cells": fc.Cells([0, 1], 1)}, "with cells"),
        ("order1.5", {"sensor_noise": lambda t: 1 + t}, "change in time"),
        ("order1.5", {"drift": lambda y: y[0]}, "drift names m or y"),
        ("order2", {"transition": lambda x, dt, rng: x + dt * rng.normal()}, "rng"),
    ],
)
def test_a_model_outside_the_assumptions_is_refused(scheme, parts, reason):
    with pytest.raises(fc.ModelError, match=reason):
        fc.run_filter(fc.Model(initial=0.0, **parts), FINE.coarsen(2), 10, scheme=scheme)


def test_data_and_options_outside_the_assumptions_are_refused():
    with pytest.raises(ValueError, match="coarsen"):
        fc.run_filter(PLANAR, FINE, 600, dt=0.01, scheme="order2")
    with pytest.raises(ValueError, match="finer than the gaps"):
        fc.run_filter(PLANAR, FINE.coarsen(2), 600, scheme="order1.5")
    with pytest.raises(ValueError, match="scheme must be one of"):
        fc.run_filter(PLANAR, FINE, 600, scheme="milstein")
