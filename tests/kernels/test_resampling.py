import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import stats

from fastcmv._kernels.resampling import METHODS, find_ancestors, points_below
from fastcmv._numba.threads import reserve_threads

weight_lists = st.lists(
    st.sampled_from([0.0, 0.1, 1.0]) | st.floats(1e-30, 1), min_size=1, max_size=30
).filter(any)


def children(method, weights, size, key=1, threads=1):
    ends = np.array(weights, float)
    METHODS[method](ends, size, key, 0, threads)
    return np.diff(ends, prepend=0)


@pytest.mark.parametrize("method", METHODS)
@given(weight_lists, st.sampled_from([1, 150]), st.integers(1, 5000), st.integers(0, 2**62))
def test_counts_keep_each_methods_guarantee(method, weights, repeats, size, key):
    weights = np.repeat(weights, repeats)
    counts, expected = children(method, weights, size, key), size * weights / weights.sum()
    assert counts.sum() == size
    assert counts.min() >= 0
    assert not counts[weights == 0].any()
    if method in ("systematic", "stratified"):
        assert abs(np.cumsum(counts - expected)).max() < 1 + 1e-6
    if method in ("systematic", "residual"):
        assert np.all(counts >= np.floor(expected - 1e-6))


@pytest.mark.parametrize("method", METHODS)
def test_counts_are_unbiased_with_each_methods_variance(method):
    weights, size, runs = np.zeros(3000), 7, 4000
    where = [0, 1, 1500, 2047, 2999]
    weights[where] = share = np.array([0.05, 0.3, 0.15, 0.26, 0.24])
    counts = np.array([children(method, weights, size, key)[where] for key in range(runs)])
    fraction, edges = size * share % 1, size * np.cumsum([0, *share])
    overlap = np.diff(np.clip(edges[:, None] - np.arange(size), 0, 1), axis=0)
    variance = {
        "systematic": fraction * (1 - fraction),
        "stratified": (overlap * (1 - overlap)).sum(axis=1),
        "multinomial": size * share * (1 - share),
        "residual": fraction * (1 - fraction / fraction.sum()),
    }[method]
    assert np.all(abs(counts.mean(0) - size * share) < 4 * np.sqrt(variance / runs))
    squares = (counts - size * share) ** 2
    assert np.all(abs(squares.mean(0) - variance) < 4 * stats.sem(squares))


@pytest.mark.parametrize("method", ["systematic", "stratified", "residual"])
def test_equal_weights_have_one_child_each(method):
    assert np.all(children(method, [0.1] * 4999, 4999) == 1)


@pytest.mark.parametrize("u", [0.0, 5e-324, 0.5, 1 - 2**-53])
def test_a_trailing_zero_is_never_picked_whatever_the_draw(u):
    levels = np.cumsum([0.1] * 10 + [0])
    ends = np.array([points_below(level, levels[-1], 11, u) for level in levels])
    ancestors = np.empty(11, np.int64)
    find_ancestors(ends, 0, ancestors)
    assert ends[-1] == 11
    assert ancestors.max() == 9


@pytest.mark.parametrize("method", METHODS)
def test_threads_do_not_change_the_result(method):
    weights = np.random.default_rng(0).exponential(size=50_001) ** 4
    with reserve_threads(weights.size) as threads:
        threaded = children(method, weights, 50_001, threads=threads)
    np.testing.assert_array_equal(threaded, children(method, weights, 50_001))


@given(st.lists(st.integers(0, 4), min_size=1).filter(any), st.data())
def test_ancestors_repeat_each_parent_by_its_count(counts, data):
    expected = np.repeat(np.arange(len(counts)), counts)
    first = data.draw(st.integers(0, expected.size - 1))
    found = np.empty(data.draw(st.integers(1, expected.size - first)), np.int64)
    find_ancestors(np.cumsum(counts, dtype=float), first, found)
    np.testing.assert_array_equal(found, expected[first : first + found.size])
