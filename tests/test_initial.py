import functools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from fastcmv import Model
from fastcmv._initial import Initial


def draw(law, n):
    return next(Initial(law).blocks(n, 1, None))


@pytest.mark.parametrize(
    ("law", "mean"),
    [
        (stats.poisson(3, loc=0.5), 3.5),
        (stats.bernoulli(0.25, [-0.5, 2]), [-0.25, 2.25]),
        (stats.rv_discrete(values=([0.5, 2], [0.5, 0.5]))(loc=0.25), 1.5),
        (stats.normal_inverse_gamma(-9, 1, 5, 4), [-9, 1]),
        (stats.multinomial(5, [0.2, 0.8]), [1, 4]),
        (stats.multivariate_normal([0, 9]), [0, 9]),
        (stats.Normal(mu=[0, 9], sigma=1), [0, 9]),
    ],
)
def test_scipy_laws_give_a_row_for_each_particle(law, mean):
    assert_allclose(draw(law, 20_000).mean(axis=0), mean, atol=0.05)
    for n in (1, 2, 3):
        assert draw(law, n).shape == (n, *np.shape(mean))
        assert_array_equal(draw(law, n), draw(law, n))


class Prior:
    def __init__(self):
        self.centre = 1.0

    def __call__(self, n):
        return np.full(n, self.centre)


def test_all_that_a_function_reads_is_copied_at_once():
    number = 1.0
    array, items, table, prior = np.ones(1), [1.0], {"mu": 1.0}, Prior()

    def helper():
        return number

    laws = [
        lambda rng, n: rng.normal(helper(), 0.0, n),
        lambda n, default=array: np.full(n, default[0] * array[0] * items[0] * table["mu"]),
        lambda n: prior(n) * stats.Normal(mu=1.0, sigma=2.0).mean(),
        functools.partial(lambda n, p: np.full(n, p[0]), p=array),
        prior,
        prior.__call__,
    ]
    initials = [Initial(law) for law in laws]
    number = array[0] = items[0] = table["mu"] = prior.centre = 2.0
    for initial in initials:
        assert_array_equal(next(initial.blocks(2, 1, None)), [1.0, 1.0])


def test_a_default_for_p_stands_where_there_are_no_parameters():
    assert_array_equal(draw(lambda n, p=0.5: np.full(n, p), 2), [0.5, 0.5])


def test_a_pickled_model_keeps_the_parameters_of_scipys_normal():
    model = pickle.loads(pickle.dumps(Model(initial=stats.Normal(mu=9.0, sigma=1e-9))))
    assert_allclose(next(model.initial.blocks(2, 1, None)), 9.0)
