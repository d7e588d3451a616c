"""Ways of writing that NumPy and SciPy allow, and Numba alone does not."""

import math

import numpy as np
import pytest
import scipy
from scipy import special
from scipy.special import expit

import fastcmv as fc

X = np.random.default_rng(0).normal(size=(70, 3)) * [1, 5, 300]
ONE_STEP = fc.Observations.from_increments([0.0], dt=1.0)


def moved(function):
    model = fc.Model(transition=function, initial=fc.Cloud(X))
    return model, fc.run_filter(model, ONE_STEP, len(X), seed=1).final.x


def on_numbers(x):
    first = math.log(abs(x[0]), 3) + np.clip(x[1], min=0) + np.clip(x[1], a_min=-1, a_max=2)
    first += x[0] ** -3 + math.sqrt(abs(x[1])) + pow(2, 3)
    whole = (first, *x)
    second = scipy.special.gammaln(whole[2]) + special.erfc(x[0]) + special.gammaln(4)
    return whole[0], second, expit(whole[3]) * special.ndtr(x[1])


def on_packs(x):
    return special.erf(x) + expit(x) * np.clip(x, 0, None) + math.log(abs(x[0]), 2) * x**-2


def on_arrays(x):
    for k in range(1, 4):
        x = x + k**-2 + 2**-k + (-1) ** (k - 2) * x[2 ** (k - 1) // 2] ** -1
    return special.ndtr(np.sort(x)) + np.clip(x, max=1)


@pytest.mark.parametrize("function", [on_numbers, on_packs, on_arrays])
def test_an_idiom_gives_what_python_gives(function):
    if function is not on_packs and np.lib.NumpyVersion(np.__version__) < "2.1.0":
        pytest.skip("np.clip takes min= and max= from NumPy 2.1 on")
    model, found = moved(function)
    np.testing.assert_allclose(found, [function(x) for x in X], rtol=1e-12, atol=1e-14)
    assert fc.explain_speed(model, ONE_STEP)["transition"].vectorised == (function is not on_arrays)


@pytest.mark.parametrize(
    "function", [lambda x: (x[0], x[1], 2 ** int(x[2])), lambda x: x * pow(2, int(x[2]))]
)
def test_an_integer_to_a_power_that_turns_out_negative_is_refused(function):
    with pytest.raises(fc.ModelError, match=r"write the base as a float|overflows int64"):
        moved(function)


def test_a_size_gives_the_draws_that_come_one_by_one():
    def together(rng):
        return rng.normal(1, 2, size=3) + rng.poisson(4, (2, 3))[0]

    def singly(rng):
        a, b, c = rng.normal(1, 2), rng.normal(1, 2), rng.normal(1, 2)
        return a + rng.poisson(4), b + rng.poisson(4), c + rng.poisson(4)

    np.testing.assert_allclose(moved(together)[1], moved(singly)[1], rtol=1e-12)


def aliased_list(x):
    items = alias = [1.0, 2.0]
    items += [3.0]
    return x * len(alias)


def like_flags(x):
    flags = np.zeros_like(x > 0)
    flags[0] = x[0]
    return x + flags


def asks_for_a_type(x):
    return x + np.isscalar(x[0])


def overlaps_and_flags(x):
    a = x * ((x > -1) + (x > -2))
    a[1:] += a[:-1]
    a -= a[::-1]
    return a


@pytest.mark.parametrize(
    "function", [aliased_list, like_flags, asks_for_a_type, overlaps_and_flags]
)
def test_aliases_and_booleans_act_as_in_numpy(function):
    np.testing.assert_allclose(moved(function)[1], [function(x) for x in X], rtol=1e-12)
