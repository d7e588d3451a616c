import numpy as np
import pytest
from hypothesis import given
from scipy import stats

from fastcmv import kernels
from tests.kernels.order.twins import clouds

INF = np.inf


def in_order(u, v, u_weights=None, v_weights=None):
    i, j = np.argsort(u), np.argsort(v)
    weights = [None if w is None else np.take(w, k) for w, k in [(u_weights, i), (v_weights, j)]]
    return kernels.wasserstein_1d_sorted(np.take(u, i), np.take(v, j), *weights)


@pytest.mark.parametrize("distance", [kernels.wasserstein_1d, in_order])
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (([5, 0, 2], [4, 1], [1, 6, 3], [3, 1]), 2.35),
        # The situations that SciPy tests: part of the mass moves,
        (([0, 1], [0], [1, 1], [1]), 0.5),
        (([0, 1], [0], [3, 1], [1]), 0.25),
        (([0, 2], [0]), 1),
        # one law is written in two ways,
        (([1, 2, 3], [2, 1, 3]), 0),
        (([1, 1, 1, 4], [4, 1], None, [1, 3]), 0),
        # all of it is shifted,
        (([-5], [5]), 10),
        (([0, 1, 2], [1, 2, 3]), 1),
        (([4.5, 6.7, 2.1], [4.6, 7, 9.2], [3, 1, 1], [1, 3, 1]), 2.5),
        # repeats stand for weights,
        (([0, 0, 1, 1, 1, 1, 5], [0, 3, 3, 3, 3, 4, 4]), 13 / 7),
        (([5, 0, 1], [0, 4, 3], [1, 2, 4], [1, 2, 4]), 13 / 7),
        # all collapses to a point, a value has no weight, or a value is infinite.
        (([-3, 1, 8], [0, 0], [2, 1, 1], [5, 0]), 15 / 4),
        (([1, 2, 100_000], [1, 1], [1, 1, 0]), 0.5),
        (([1, 2, INF], [1, 1]), INF),
        (([1, 2, INF], [-INF, 1]), INF),
        (([1, -INF, INF], [1, 1]), INF),
        (([1, 2, INF], [INF, 1]), np.nan),
        (([1, 2, INF, INF], [1], [1, 1, 0, 0]), 0.5),
        (([1, INF], [1], [1e300, 1e-300]), INF),
        ((1e9 + np.array([0, 0.25]), 1e9 + np.array([0.5, 1])), 0.625),
        (([-1e307], [1e307]), 2e307),
    ],
)
def test_known_distances(distance, arguments, expected):
    np.testing.assert_allclose(distance(*arguments), expected, rtol=1e-15)


@given(clouds(), clouds())
def test_equals_scipy(first, second):
    arguments = first[0], second[0], first[1] / 7, second[1] * 0.3
    expected = stats.wasserstein_distance(*arguments)
    assert kernels.wasserstein_1d(*arguments) == pytest.approx(expected, rel=1e-12, abs=1e-8)


def test_the_sorted_form_refuses_unsorted_values():
    with pytest.raises(ValueError, match="v_values falls at row 2"):
        kernels.wasserstein_1d_sorted([1, 2], [1, 3, 2])


@pytest.mark.parametrize("offset", [0, 1e12])
def test_a_shifted_cloud_is_its_mean_projection_away(offset):
    # On the sphere in three dimensions, |cos| is uniform on [0, 1]. The shift has length 3.
    rng, directions = np.random.default_rng(0), 2000
    u, weights = offset + rng.integers(-9, 9, (20, 3)), rng.random(20)
    found = kernels.sliced_wasserstein(u, u + np.array([1, 2, 2]), weights, weights, directions)
    assert abs(found - 1.5) < 4 * 3 / np.sqrt(12 * directions)


def test_slices_equal_scipy_along_the_seeded_directions():
    rng = np.random.default_rng(1)
    u, v, weights = rng.normal(size=(9000, 2)), rng.exponential(size=(500, 2)), rng.random(500)
    lines = [line / np.hypot(*line) for line in kernels.standard_normals(6, 7).reshape(3, 2)]
    expected = np.mean([stats.wasserstein_distance(u @ e, v @ e, None, weights) for e in lines])
    found = kernels.sliced_wasserstein(u, v, v_weights=weights, n_directions=3, seed=7)
    assert found == pytest.approx(expected, rel=1e-11)
    with pytest.raises(ValueError, match="2 components but v_values has 1"):
        kernels.sliced_wasserstein(u, weights)
    with pytest.raises(ValueError, match="n_directions is 0"):
        kernels.sliced_wasserstein(u, v, n_directions=0)
