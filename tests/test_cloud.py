import copy
import pickle

import numpy as np
import pandas as pd
import pytest

import fastcmv as fc


@pytest.fixture
def plane():
    return fc.Cloud([[0, 10], [1, 30], [4, 20], [-9, -9]], [2, 1, 1, 0])


def test_log_weights_far_below_zero_are_normalised():
    cloud = fc.Cloud([1, 2, 3, 4, 5], log_weights=[-2000, -2001, -2003, -3000, -np.inf])
    expected = [0.70538451, 0.25949646, 0.03511903]
    np.testing.assert_allclose(cloud.weights, [*expected, 0, 0], atol=5e-9)
    shifts = np.array([0, 1, 3, 1000, np.inf])
    np.testing.assert_allclose(cloud.log_weights, np.log(expected[0]) - shifts, atol=1e-8)


def test_a_large_offset_costs_no_accuracy():
    cloud = fc.Cloud(1e9 + np.arange(3), [1, 2, 1])
    assert (cloud.mean, cloud.var, cloud.cov.tolist()) == (1e9 + 1, 0.5, [[0.5]])


def test_equal_weights():
    cloud = fc.Cloud(range(10))
    assert (len(cloud), cloud.ess, cloud.mean, cloud.quantile(0.3)) == (10, 10, 4.5, 2)
    np.testing.assert_allclose([cloud.weights, np.exp(cloud.log_weights)], 0.1)
    assert repr(cloud) == "<Cloud of shape (10,), equally weighted>"


def test_a_vector_cloud_answers_for_each_component(plane):
    np.testing.assert_allclose(plane.mean, [1.25, 17.5])
    np.testing.assert_allclose(plane.cov, [[2.6875, 5.625], [5.625, 68.75]])
    np.testing.assert_allclose(plane.var, [2.6875, 68.75])
    assert plane.ess == pytest.approx(8 / 3)
    assert plane.quantile(0.75).tolist() == [1, 20]
    assert plane.quantile([0, 0.75, 1]).tolist() == [[0, 10], [1, 20], [4, 30]]


def test_expect_takes_one_particle_and_skips_those_without_weight(plane):
    assert plane.expect(lambda x: np.sqrt(x[0])) == pytest.approx(0.75)
    np.testing.assert_allclose(plane.expect(lambda x: (x[0] > 0, x[1])), [0.5, 17.5])
    np.testing.assert_allclose(plane.expect(lambda x: np.outer(*[x - plane.mean] * 2)), plane.cov)
    with pytest.raises(ValueError, match="not finite at row 2"):
        fc.Cloud([0, 1, 2], [0, 1, 1]).expect(lambda x: 1 if x == 1 else np.nan)


@pytest.mark.parametrize("method", ["systematic", "stratified", "residual"])
def test_resampling_whole_shares_gives_those_shares(plane, method):
    drawn = plane.resample(method, seed=1)
    assert (drawn.x.tolist(), drawn.ess) == ([[0, 10], [0, 10], [1, 30], [4, 20]], 4)


def test_resampling_follows_the_seed():
    cloud = fc.Cloud(range(100))
    a, b, c, d = (cloud.resample("multinomial", seed).x.tolist() for seed in (1, 1, None, None))
    assert a == b != c != d
    with pytest.raises(ValueError, match="method must be one of"):
        cloud.resample("best")


@pytest.mark.parametrize("keyword", ["weights", "log_weights"])
def test_a_cloud_owns_its_arrays_and_never_changes(keyword):
    x, weights = np.arange(6.0).reshape(3, 2), np.ones(3)
    cloud = fc.Cloud(x, **{keyword: weights})
    x[0] = weights[0] = 9
    for twin in (cloud, pickle.loads(pickle.dumps(cloud)), copy.deepcopy(cloud)):
        assert twin.mean.tolist() == [2, 3]
        for name in ("x", "weights", "log_weights", "mean", "var", "cov"):
            assert not getattr(twin, name).flags.writeable
            with pytest.raises(AttributeError, match="never changes"):
                setattr(twin, name, x)


def test_adopting_copies_and_computes_nothing():
    x, log_weights = np.arange(2.0), np.log([10.0, 30.0])
    cloud = fc.Cloud._adopt(x, log_weights)
    assert cloud.x is x and set(vars(cloud)) == {"x", "_log_weights"}
    assert cloud.mean == pytest.approx(0.75)


def test_pandas_and_extreme_weights():
    cloud = fc.Cloud(pd.DataFrame({"a": [1, 3], "b": [2.0, 4.0]}), pd.Series([1e308, 1e308]))
    assert cloud.mean.tolist() == [2, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": []}, "x is empty"),
        ({"x": 1.0}, "x has 0 dimensions"),
        ({"x": [[1, 2], [3, np.nan]]}, "x is NaN or missing at row 1"),
        ({"x": [1, np.inf]}, "x is inf at row 1"),
        ({"weights": [1, -1]}, "negative"),
        ({"weights": [0, 0]}, "sum to zero"),
        ({"weights": [1]}, "lengths differ"),
        ({"log_weights": [0]}, "lengths differ"),
        ({"log_weights": [-np.inf] * 2}, "sum to zero"),
        ({"log_weights": [0, np.inf]}, "log_weights is inf at row 1"),
        ({"weights": [1, 1], "log_weights": [0, 0]}, "not both"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        fc.Cloud(**{"x": [1, 2], **arguments})
