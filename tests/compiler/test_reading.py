"""A function is given only what it reads."""

import numpy as np
import pytest

import fastcmv as fc
from fastcmv._compiler.function import UserFunction
from fastcmv._compiler.reading import components_read, names_read

ONE_STEP = fc.Observations.from_increments([0.0], dt=1.0)


def helper(scale, values):
    return scale * values["c"]


def in_a_closure(p):
    return (lambda: p.b)() + p.a


def by_an_alias(p):
    q = p
    return q.b


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda p: p.b + p["a"], "ab"),
        (lambda p: helper(p.a, values=p), "ac"),
        (lambda p: p[1], "abc"),
        (lambda p: p.a + len(p), "abc"),
        (in_a_closure, "abc"),
        (by_an_alias, "abc"),
    ],
)
def test_names(function, names):
    assert names_read(UserFunction("f", function, "p"), "p", tuple("abc")) == tuple(names)


@pytest.mark.parametrize(
    ("function", "components"),
    [
        (lambda x: x, []),
        (lambda z: z[1] + z[-1], [1, 3]),
        (lambda z: z[0] + z.sum(), [0, 1, 2, 3]),
        (lambda x, z: z[int(x)], [0, 1, 2, 3]),
        (lambda z: z[:2], [0, 1, 2, 3]),
        (lambda z: 2 * z, [0, 1, 2, 3]),
    ],
)
def test_components(function, components):
    assert components_read(UserFunction("f", function, "xz"), "z", 4) == components


def test_a_thousand_parameters():
    params = {f"a{i}": float(i) for i in range(1000)} | {"c": 0.5}
    model = fc.Model(transition=lambda x, p: x + helper(p.a998, p), initial=1.0, params=params)
    np.testing.assert_array_equal(fc.run_filter(model, ONE_STEP, 2).final.x, 500.0)


def test_the_normals_that_are_read_keep_their_bits():
    def final(function, **options):
        model = fc.Model(transition=function, after_step=function, initial=np.zeros(3))
        return fc.run_filter(model, ONE_STEP, 1024, seed=1, **options).final.x

    def reads_two(x, z):
        return x[0] + z[2], x[1], x[2] + z[1]

    def unpacks_all(x, z):
        _, second, third = z
        return x[0] + third, x[1], x[2] + second

    np.testing.assert_array_equal(final(reads_two), final(unpacks_all))
    covariance = np.cov(final(reads_two, qmc=True).T)
    np.testing.assert_allclose(covariance, np.diag([2, 0, 2]), atol=0.3)  # 3.4 standard errors
