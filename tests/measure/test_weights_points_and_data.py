"""Convolution's ``weight``, terms at fixed points, and terms that read ``y`` and ``c``."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastcmv as fc
from tests.measure.harness import measured


def bump(r):
    return 1 / (1 + r**2)


def position(x):
    return x[0]


def one_and_velocity(other):
    return 1.0, other[1]


def flock(n):
    rng = np.random.default_rng(n)
    x = np.column_stack([rng.standard_t(2, n), 100 + rng.standard_normal(n)])
    weights = rng.random(n)
    return x, weights / weights.sum()


@pytest.mark.parametrize("n", [200, 3000])
def test_a_weighted_convolution_aligns_a_flock_whatever_its_common_velocity(n):
    x, w = flock(n)
    terms = {
        "sums": fc.Convolution(bump, of=position, weight=one_and_velocity),
        "plain": fc.Convolution(bump, of=position),
    }
    kernel = bump(x[:, :1] - x[:, 0]) * w
    alignment = kernel @ x[:, 1] - kernel.sum(axis=1) * x[:, 1]
    found = measured(terms, x, w)
    total, momentum = found["sums"].T
    assert np.std(momentum - total * x[:, 1] - alignment) < 0.01 * alignment.std()
    assert_allclose(total, found["plain"], rtol=1e-9)
    assert_allclose(measured(terms, x, w, at=x[:3])["sums"][:, 1], (kernel @ x[:, 1])[:3])


def test_terms_at_fixed_points():
    x, w = flock(700)
    grid = np.linspace(-2, 2, 600)
    states = np.column_stack([grid, grid])
    found = measured(
        {
            "cdf": fc.Rank(position, at=grid),
            "cdf at one point": fc.Rank(position, at=0.0),
            "cdf at states": fc.Rank(position, at=states),
            "sums": fc.Convolution(bump, of=position, weight=one_and_velocity, at=grid),
            "pairs": fc.Interaction(lambda x, other: bump(x[0] - other[0]), at=states),
            "regression": fc.ConditionalMean(None, position, 0.5, at=grid),
        },
        x,
        w,
    )
    r = grid[:, None] - x[:, 0]
    gaussian = np.exp(-2 * r**2) * w
    assert_allclose(found["cdf"], (r >= 0) @ w)
    assert_allclose(found["cdf at one point"], w[x[:, 0] <= 0].sum())
    assert_allclose(found["cdf at states"], found["cdf"])
    assert_allclose(found["sums"], bump(r) * w @ np.column_stack([np.ones(700), x[:, 1]]))
    assert_allclose(found["pairs"], bump(r) @ w)
    assert_allclose(found["regression"], gaussian @ x / gaussian.sum(axis=1)[:, None], atol=1e-9)


def test_points_of_the_wrong_shape_are_refused():
    with pytest.raises(fc.ModelError, match=r"at of measure\['cdf'\] must be a point of shape"):
        measured({"cdf": fc.Rank(at=[1.0, 2.0, 3.0])}, flock(5)[0])
    with pytest.raises(fc.ModelError, match="finite"):
        fc.Rank(at=[np.nan])


DATA_TERM = {"data": fc.Mean(lambda y, c: y + c.u)}
LAWS = [
    {"measure": DATA_TERM},
    {"population": DATA_TERM},
    {"population": DATA_TERM, "common_diffusion": 0.0},
    pytest.param(
        {"population": DATA_TERM | {"other": fc.Quantile(0.5)}, "common_diffusion": 0.0},
        marks=pytest.mark.slow,
    ),
]


@pytest.mark.parametrize("law", LAWS)
def test_a_term_reads_the_data_of_its_own_time(law):
    model = fc.Model(drift=lambda m: m.data, sensor=0.0, initial=0.0, **law)
    record = {"seen": fc.Mean(lambda m: m.data), "y": fc.Mean(lambda y: y)}
    live = fc.Filter(model, 5, dt=0.5, record=record)
    first = live.update(fc.Observations.from_samples([1, np.nan]), inputs={"u": [10, 20]})
    later = live.update(fc.Observations.from_samples([4]), inputs={"u": ([1, 2], [30, 40])})
    assert_allclose([*first.records["seen"], *later.records["seen"]], [11, 21, 44])
    assert_allclose([*first.records["y"], *later.records["y"]], [1, 1, 4])
    assert_allclose([*first.mean, *later.mean], [0, 11, 42])

    truth = fc.simulate(model, 2, 1, kind="samples", n_particles=5, inputs={"u": 10}, seed=1)
    assert_allclose(np.diff(truth.signal), truth.observations.values[:-1] + 10)
