import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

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
