import numba
import numpy as np
import pytest
from hypothesis import given

from fastcmv._kernels.order.quantiles import quantiles, ranks
from fastcmv._kernels.order.wasserstein import wasserstein, wasserstein_sorted
from fastcmv._kernels.order.workspace import lay_out, workspace_size
from fastcmv._numba.threads import reserve_threads
from tests.kernels.order.twins import (
    SHAPES,
    clouds,
    naive_quantiles,
    naive_ranks,
    naive_wasserstein,
    whole_weights,
)

LEVELS = np.array([0.5, 0, 1, 0.3, 1e-9, 0.001, 0.999, 0.25, 0.8, 0.5])
EQUAL = np.empty(0)


def statistics(u, v, u_weights, v_weights, threads=1):
    """Every kernel's answer, each on a dirty workspace of the least size with a guard behind it."""
    size = workspace_size(u.size + v.size)
    memory = np.full(size + 64, np.nan)
    found, ranked = np.empty(LEVELS.size), np.empty(u.size)
    quantiles(u, u_weights, LEVELS, found, memory[:size], threads)
    ranks(u, u_weights, ranked, memory[:size], threads)
    distance = wasserstein(u, v, u_weights, v_weights, memory[:size], threads)
    assert np.isnan(memory[size:]).all()
    i, j = np.argsort(u), np.argsort(v)
    weights = (u_weights[i], v_weights[j]) if u_weights.size else (EQUAL, EQUAL)
    return found, ranked, distance, wasserstein_sorted(u[i], v[j], *weights, threads)


def assert_equal_to_twins(answers, u, v, u_weights, v_weights):
    found, ranked, *distances = answers
    np.testing.assert_array_equal(found, naive_quantiles(u, u_weights, LEVELS))
    np.testing.assert_array_equal(ranked, naive_ranks(u, u_weights))
    rounding = 1e-15 * np.ptp(np.append(u, v)) if u.size < 100 else 0
    expected = naive_wasserstein(u, v, u_weights, v_weights)
    np.testing.assert_allclose(distances, expected, rtol=1e-11, atol=rounding + 1e-318)


@given(clouds(), clouds())
def test_small_clouds_equal_the_twins(first, second):
    arrays = first[0], second[0], first[1], second[1]
    assert_equal_to_twins(statistics(*arrays), *arrays)


@pytest.mark.parametrize("size", [300, 2000, 100_001])
@pytest.mark.parametrize("shift", [0, 0.5])
@pytest.mark.parametrize("shape", SHAPES)
def test_large_clouds_equal_the_twins_on_any_number_of_threads(shape, shift, size):
    rng = np.random.default_rng(size)
    u, v = SHAPES[shape](rng, size), SHAPES[shape](rng, size // 2) + shift
    arrays = u, v, whole_weights(rng, u.size), whole_weights(rng, v.size)
    assert_equal_to_twins(statistics(*arrays), *arrays)

    arrays = u, v, rng.exponential(size=u.size), rng.exponential(size=v.size)
    alone = statistics(*arrays)
    with reserve_threads(1e9) as threads:
        for count in (threads, 5) if threads > 1 else ():
            for one, other in zip(alone, statistics(*arrays, count), strict=True):
                assert np.asarray(one).tobytes() == np.asarray(other).tobytes()


@numba.njit
def bucket_starts(work, items):
    """Read off the workspace that a call of `wasserstein` has left."""
    return lay_out(work, items, 2, 1).starts.copy()


@pytest.mark.parametrize(
    ("shape", "most"),
    [(shape, 0.08) for shape in ("cauchy", "lognormal", "two modes", "spikes", "inner atom")]
    + [("few values", 0)],
)
def test_no_bucket_that_is_sorted_holds_much_of_a_large_cloud(shape, most):
    values = SHAPES[shape](np.random.default_rng(0), 400_000)
    work = np.empty(workspace_size(values.size))
    wasserstein(*np.split(values, 2), EQUAL, EQUAL, work, 1)
    assert np.diff(bucket_starts(work, values.size)).max() <= most * values.size


def test_empty_weights_are_equal_weights():
    u, v = np.random.default_rng(0).normal(size=(2, 20_000))
    answers = statistics(u, v[:777], EQUAL, EQUAL)
    assert_equal_to_twins(answers, u, v[:777], np.ones(u.size), np.ones(777))


@pytest.mark.parametrize("size", [10, 100, 1000, 300_000])
def test_a_level_exactly_on_a_step_takes_that_step(size):
    values = np.random.default_rng(0).permutation(size).astype(float)
    steps = np.arange(1, size + 1)
    found, work = np.empty(size), np.empty(workspace_size(size))
    for weights in (np.full(size, 1 / size), np.full(size, 0.1), EQUAL):
        quantiles(values, weights, steps / size, found, work, 1)
        np.testing.assert_array_equal(found, steps - 1)
        quantiles(values, weights, steps / size * (1 + 1e-11), found, work, 1)
        np.testing.assert_array_equal(found[:-1], steps[:-1])


@pytest.mark.parametrize("outlier", [1e30, -1e30, np.inf, -np.inf])
@pytest.mark.parametrize("shift", [0, 3])
def test_an_outlier_without_weight_changes_no_distance(outlier, shift):
    rng = np.random.default_rng(1)
    (u, v), (a, b) = rng.normal(size=(2, 9000)), rng.random((2, 9000))
    expected = naive_wasserstein(u[1:], v + shift, a[1:], b)
    u[0], a[0] = outlier, 0
    np.testing.assert_allclose(statistics(u, v + shift, a, b)[2:], expected, rtol=1e-10)
    np.testing.assert_allclose(statistics(v + shift, u, b, a)[2:], expected, rtol=1e-10)


@pytest.mark.parametrize("share", [0.001, 0.3, 0.9])
def test_infinite_values_are_ranked_and_nan_stays_within_the_workspace(share):
    rng = np.random.default_rng(2)
    values, weights = rng.normal(size=100_000), whole_weights(rng, 100_000)
    spoiled = rng.random(values.size) < share
    values[spoiled] *= np.inf
    found, ranked, *_ = statistics(values, values, weights, weights)
    np.testing.assert_array_equal(found, naive_quantiles(values, weights, LEVELS))
    np.testing.assert_array_equal(ranked, naive_ranks(values, weights))
    values[spoiled] = np.nan
    statistics(values, values, weights, weights)
    statistics(weights, weights, values, values)


def test_a_short_workspace_and_too_many_values_are_refused():
    with pytest.raises(ValueError, match="workspace_size"):
        ranks(np.ones(5), EQUAL, np.empty(5), np.empty(workspace_size(5) - 1), 1)
    with pytest.raises(ValueError, match="fewer than 2"):
        workspace_size(2**32)
