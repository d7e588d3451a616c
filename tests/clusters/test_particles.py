import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastcmv as fc
from fastcmv.clusters import ClusterModel, Events, detect, particle_filter, simulate
from tests.clusters import twins


def intensity(u, cluster, ages, p):
    """The latest ``p.memory`` members all have followers."""
    total = p.start
    for j in range(max(len(ages) - int(p.memory), 0), len(ages)):
        total += twins.follow(u, cluster[j], ages[j], p)
    return total


def intensity_total(cluster, ages, dt, p):
    total = p.start * dt
    for j in range(max(len(ages) - int(p.memory), 0), len(ages)):
        total += twins.follow_total(cluster[j], dt, p) * np.exp(-p.fade * ages[j])
    return total


def draw_member(rng, cluster, ages, p):
    rates = np.append(p.rate * (0.5 + cluster) * np.exp(-p.fade * ages), p.start)
    j = rng.choice(len(rates), p=rates / rates.sum())
    return twins.draw_follow(rng, cluster[j], p) if j < len(ages) else rng.random()


LATEST = twins.ring("latest")
MODEL = ClusterModel(
    noise=twins.noise,
    noise_total=lambda p: p.noise,
    intensity=intensity,
    intensity_total=intensity_total,
    draw_noise=twins.draw_noise,
    draw_member=draw_member,
    params={**LATEST.params, "memory": 1},
)


def test_converges_to_the_recursion():
    events = simulate(LATEST, 10.0, seed=3).events
    exact = detect(LATEST, events, t_end=10)
    runs = [particle_filter(MODEL, events, 4000, t_end=10, seed=seed) for seed in range(12)]
    assert runs[0].ess.min() < 2000  # so it resampled
    for name in ("log_likelihood", "membership", "filtered"):
        values = np.array([getattr(run, name) for run in runs])
        error = np.abs(values.mean(axis=0) - getattr(exact, name))
        assert np.all(error < 5 * values.std(axis=0, ddof=1) / np.sqrt(12) + 1e-3)
    again = particle_filter(MODEL, events, 4000, t_end=10, seed=0)
    assert_array_equal(again.membership, runs[0].membership)


def test_is_calibrated_when_every_member_has_followers():
    model, errors = MODEL.with_params(memory=1000, rate=1.5, fade=2.0), []
    for seed in range(40):
        truth = simulate(model, 8.0, seed=seed)
        found = particle_filter(model, truth.events, 500, t_end=8, seed=seed)
        errors.append(np.sum(truth.labels - found.membership))
    assert_allclose(np.mean(errors), 0, atol=4 * np.std(errors) / np.sqrt(40))


def test_points_as_marks_and_an_intensity_that_raises():
    model = ClusterModel(
        noise=1,
        noise_total=1,
        intensity=lambda u, cluster, p: 1 + (cluster * u).sum() + p.table[len(cluster)],
        intensity_total=lambda cluster: len(cluster),
        params={"table": [0, 0]},
    )
    found = particle_filter(model, Events([1, 2], [[1, 2], [3, 1]]), 40_000, seed=0)
    joined = np.exp(-1) * (1 + 6)  # against 1 + 1 if the first event is noise
    assert found.membership[0] == pytest.approx(joined / (joined + 2), abs=4 * 0.5 / 200)
    with pytest.raises(fc.ModelError, match="intensity raised IndexError"):
        particle_filter(model, Events([1, 2, 3], np.ones((3, 2))), 100, seed=0)


def test_failures_are_named():
    events = Events(np.arange(1, 400) / 4, np.random.default_rng(0).random(399))
    with pytest.warns(fc.DegeneracyWarning, match="early events"):
        particle_filter(MODEL, events, 20, seed=0)
    with pytest.raises(fc.ModelError, match="intensity_total must be finite and 0 or more"):
        particle_filter(MODEL.with_params(start=-1), events, 10)
    with pytest.raises(ValueError, match="more memory"):
        particle_filter(MODEL, events, 10**12)
    with pytest.raises(ValueError, match="needs particle_filter"):
        detect(MODEL, events)
