import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastcmv as fc
from fastcmv.clusters import Events, LatestPointModel, detect, fit, log_likelihood, simulate
from fastcmv.clusters._detection import Recursion
from fastcmv.clusters._events import EventWindow
from tests.clusters.twins import KINDS, enumerate_labellings, plain_recursion, ring

every_kind = pytest.mark.parametrize("kind", KINDS)


def bursts(n, seed, gap=0.02):
    rng = np.random.default_rng(seed)
    marks = (np.repeat(rng.random(n), 20)[:n] + 0.02 * rng.normal(size=n)) % 1
    return np.cumsum(rng.exponential(gap, n)), np.where(rng.random(n) < 0.3, rng.random(n), marks)


@every_kind
@pytest.mark.parametrize("changes", [{}, {"end": 0.0, "start": 2.0}, {"end": 1.0, "start": 2.0}])
def test_equals_enumeration(kind, changes):
    model, (times, marks) = ring(kind, **changes), bursts(6, 3, gap=0.2)
    found = detect(model, Events(times, marks), t_end=times[-1] + 0.4)
    total, membership, best, parents = enumerate_labellings(model, times, marks, times[-1] + 0.4)
    assert found.log_likelihood == pytest.approx(total, abs=1e-10)
    assert_allclose(found.membership, membership, rtol=0, atol=1e-10)
    assert_array_equal(found.labels, best)
    assert_array_equal(found.parent, [-1, *parents.argmax(axis=1)[1:]])
    assert_allclose(found.parent_probability, parents.max(axis=1), rtol=0, atol=1e-10)
    so_far = enumerate_labellings(model, times[:4], marks[:4], times[3])[1]
    assert found.filtered[3] == pytest.approx(so_far[3], abs=1e-10)


@every_kind
@pytest.mark.parametrize("noise", [0.2, 15.0])
def test_leaving_out_anchors_changes_nothing(kind, noise):
    model, (times, marks) = ring(kind, noise=noise, rate=30.0, end=0.05), bursts(900, 1)
    events = Events(times, marks)
    found = detect(model, events, t_end=times[-1] + 1)
    total, membership, best = plain_recursion(model, times, marks, times[-1] + 1)
    assert found.log_likelihood == pytest.approx(total, abs=1e-9)
    assert_allclose(found.membership, membership, rtol=0, atol=1e-9)
    assert_array_equal(found.labels, best)
    recursion = Recursion(model, EventWindow.of(events, None, None))
    recursion.log_likelihood()
    assert recursion.sums.oldest[-1] > 0 or noise > 1


@pytest.mark.parametrize("kind", ["latest", "domino"])
def test_anchors_that_were_left_out_return_when_the_newer_ones_die(kind):
    times, marks = np.arange(1, 1002) * 1e-3, np.repeat([0.0, 0.95, 0.0], [500, 500, 1])
    times[-1] = 6000.0
    model = ring(kind, noise=1e-3, rate=1.0, fade=1e-6, start=2.0, end=0.0)
    found = detect(model, Events(times, marks))
    assert_allclose(found.membership, plain_recursion(model, times, marks, 6000)[1], atol=1e-8)
    assert found.parent[-1] == 499


def test_a_mother_far_below_the_best_can_still_win():
    rng = np.random.default_rng(2)
    marks = np.repeat([0.1, 0.6, 0.1], [1, 520, 700]) + 0.005 * rng.normal(size=1221)
    times = np.arange(1, 1222) * 1e-3
    model = ring("mother", noise=0.01, rate=30.0, end=0.0, sharp=20.0)
    found = detect(model, Events(times, marks))
    assert_allclose(found.membership, plain_recursion(model, times, marks, times[-1])[1], atol=1e-8)
    assert found.filtered[100:500].min() > 0.99
    assert found.membership[100:500].max() < 0.01
    assert found.membership[600:].min() > 0.99


def test_a_hundred_thousand_events_do_not_underflow():
    model, (times, marks) = ring("domino", noise=10.0, rate=30.0), bursts(100_000, 4)
    found = detect(model, Events(times, marks))
    assert 1e4 < found.log_likelihood < np.inf
    first = detect(model, Events(times[:2000], marks[:2000]))
    assert_allclose(found.membership[:1000], first.membership[:1000], atol=1e-7)


@every_kind
def test_probabilities_are_calibrated_on_simulated_events(kind):
    model, errors = ring(kind, fade=0.05, rate=2.0), []
    for seed in range(40):
        truth = simulate(model, 20.0, seed=seed)
        found = detect(model, truth.events, t_end=20.0)
        miss, high = (truth.labels > 0) - found.membership, found.membership > 0.5
        right = (truth.parent == found.parent) & (found.parent >= 0)
        early = (truth.labels > 0) - found.filtered
        parents = right - found.parent_probability
        errors.append([miss[high].sum(), miss[~high].sum(), early.sum(), parents.sum()])
    assert np.all(np.abs(np.mean(errors, axis=0)) < 4 * np.std(errors, axis=0) / np.sqrt(40))


def test_order_of_rows_does_not_matter_even_at_equal_times():
    model, (times, marks) = ring("domino"), bursts(50, 5, gap=0.1)
    times, rows = np.round(times, 1), np.random.default_rng(0).permutation(50)
    first, second = (detect(model, Events(times[r], marks[r])) for r in (slice(None), rows))
    assert_array_equal(second.membership, first.membership[rows])
    assert_array_equal(np.append(rows, -1)[second.parent], first.parent[rows])


def test_no_events_and_pickling():
    found = detect(pickle.loads(pickle.dumps(ring("mother"))), Events([]), t_start=1, t_end=3)
    assert found.log_likelihood == pytest.approx(-2 * 1.3)
    assert found.membership.shape == (0,)


def labelled(**params):
    return LatestPointModel(
        noise=lambda u, p: p.noise[int(u)],
        start=0.1,
        follow=lambda u, parent, p: p.table[int(parent), int(u)],
        noise_total=3.0,
        start_total=0.2,
        follow_total=lambda parent, p: p.rates[int(parent)],
        params={"noise": [1, 2], "table": [[0, 4], [1, 0]], "rates": [4, 1]} | params,
    )


def test_labels_with_constant_rates():
    found = detect(labelled(), Events([1.5, 1.0], ["b", "a"]), t_end=2)
    neither, second = 1 * 2, 1 * 0.1 * np.exp(-0.5)
    first, both = 0.1 * 2 * np.exp(-4), 0.1 * 4.1 * np.exp(-2 - 0.5)
    total = neither + first + second + both
    assert found.log_likelihood == pytest.approx(np.log(total) - 2 * 3.2)
    assert_allclose(found.membership, np.array([second + both, first + both]) / total)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"table": [[0, -4], [1, 0]]}, "follow must be .* -4.0 in row 0 with the parent in row 1"),
        ({"noise": [0, 2]}, "noise must be positive at every event, but is 0 in row 1"),
        ({"rates": [4, np.inf]}, "follow_total must be finite"),
        ({"table": [[1.0]]}, "follow raised IndexError"),
    ],
)
def test_bad_values_name_the_function(params, message):
    with pytest.raises(fc.ModelError, match=message):
        detect(labelled(**params), Events([1.5, 1.0], ["b", "a"]))


def test_bad_models_and_windows_are_refused():
    parts = dict.fromkeys(("noise", "start", "noise_total", "start_total", "follow_total"), 1.0)
    with pytest.raises(fc.ModelError, match="may only name: u, parent, age, p"):
        LatestPointModel(follow=lambda x: x, **parts)
    with pytest.raises(fc.ModelError, match="follow_total must name age"):
        LatestPointModel(follow=lambda age: age, **parts)
    with pytest.raises(ValueError, match="after t_end in row 1"):
        detect(ring("latest"), Events([1, 5]), t_end=2)
    with pytest.raises(fc.ModelError, match="end is a probability"):
        detect(ring("domino", end=1.5), Events([1]))
    with pytest.raises(ValueError, match="max_events"):
        simulate(ring("latest", noise=1e-3), 1e3, seed=0, max_events=20)


def test_fit_recovers_the_parameters():
    model = ring("domino", fade=0.01)
    events = simulate(model, 400.0, seed=1).events
    bounds = {"noise": (0.01, 10), "rate": (0.1, 100), "end": (0, 1)}
    found = fit(model.with_params(noise=3, rate=1, end=0.6), events, bounds, t_end=400)
    # Twice the gain is chi-squared with three degrees of freedom.
    assert 0 < 2 * (found.log_likelihood - log_likelihood(model, events, t_end=400)) < 16
    assert found.converged
    assert found.at_bounds == ()
    from_zero = {name: (0, high) for name, (_, high) in bounds.items()}
    again = fit(model.with_params(noise=3, rate=1, end=0.6), events, from_zero, t_end=400)
    assert again.log_likelihood == pytest.approx(found.log_likelihood, abs=0.01)
    with pytest.raises(ValueError, match="no parameter 'width'"):
        fit(model, events, {"width": (1, 2)})
