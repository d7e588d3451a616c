import itertools
from math import inf, nan

import numba
import numpy as np
import pytest
from scipy import stats

from fastcmv import logpdf
from fastcmv._numba.jit import OPTIONS
from tests.vector_loops import assert_vectorised

COUNTS = [-1, 0, 1, 2, 2.5, 7, 8, 30, 200]
REALS = [-40.0, 0, 0.3, 5, nan]
POSITIVE = [-1, 0, 1e-3, 0.7, 3, 25, 190, nan]
CASES = {
    "normal": (stats.norm.logpdf, [REALS[:-1], REALS, POSITIVE]),
    "student_t": (stats.t.logpdf, [REALS[:-1], [*POSITIVE, inf], REALS, POSITIVE]),
    "poisson": (stats.poisson.logpmf, [COUNTS, POSITIVE]),
    "binomial": (stats.binom.logpmf, [COUNTS, [*COUNTS, nan], [-0.1, 0, 1e-9, 0.3, 1, 1.1, nan]]),
    "negative_binomial": (
        lambda y, mean, size: stats.nbinom.logpmf(y, size, np.divide(size, size + mean)),
        [COUNTS, POSITIVE, POSITIVE],
    ),
}
COV = np.array([[2.0, 0.6, -0.3], [0.6, 1.0, 0.2], [-0.3, 0.2, 0.5]])
COV_6 = np.kron([[2, 1], [1, 2]], COV)


def close_to(value):
    return pytest.approx(value, rel=1e-11, abs=1e-12, nan_ok=True)


@numba.njit
def compiled_normal(y, mean, sd):
    return logpdf.normal(y, mean, sd=sd)


@numba.njit
def compiled_joint(y, mean, cov):
    return logpdf.multivariate_normal(y, mean, cov)


@pytest.mark.parametrize("name", CASES)
@np.errstate(all="ignore")
def test_agrees_with_scipy_on_valid_and_invalid_arguments(name):
    density, (truth, axes) = getattr(logpdf, name), CASES[name]
    grid = np.array(list(itertools.product(*axes)))
    assert [density(*row) for row in grid] == close_to(truth(*grid.T).tolist())
    assert {density(nan, *row[1:]) for row in grid} == {0}


def test_limits():
    assert logpdf.poisson(0, 0) == logpdf.binomial(0, 9, 0) == logpdf.binomial(9, 9, 1) == 0
    assert logpdf.poisson(3, inf) == logpdf.poisson(inf, 3) == -inf
    assert logpdf.negative_binomial(3, inf, 2) == logpdf.normal(3, inf, 2) == -inf
    assert logpdf.negative_binomial(3, 2.5, inf) == close_to(stats.poisson.logpmf(3, 2.5))


@pytest.mark.parametrize("large", [10**3, 10**9, 10**15])
def test_large_counts_and_degrees_of_freedom(large):
    mp = pytest.importorskip("mpmath")
    y = large + 2 * round(large**0.5)
    with mp.workdps(60):
        n, p = mp.mpf(large), mp.mpf(0.25)
        poisson = mp.log(n**y * mp.exp(-n) / mp.factorial(y))
        binomial = mp.log(mp.binomial(4 * n, y) * p**y * (1 - p) ** (4 * n - y))
        few = mp.log(mp.binomial(n + 4, 5) * (n / (n + 3)) ** n * (3 / (n + 3)) ** 5)
        many = mp.log((y + 1) * (2 / (n + 2)) ** 2 * (n / (n + 2)) ** y)
        student = mp.log((1 + 4 / n) ** (-(n + 1) / 2) / mp.sqrt(n) / mp.beta(0.5, n / 2))
    assert logpdf.poisson(y, large) == close_to(float(poisson))
    assert logpdf.binomial(y, 4 * large, 0.25) == close_to(float(binomial))
    assert logpdf.negative_binomial(5, 3, large) == close_to(float(few))
    assert logpdf.negative_binomial(y, large, 2) == close_to(float(many))
    assert logpdf.student_t(2, large, 0, 1) == close_to(float(student))


@pytest.mark.parametrize("normal", [logpdf.normal, compiled_normal])
def test_channels_in_any_container(normal):
    wanted = close_to(stats.norm.logpdf([1, 4], [0, 2.5], 2).sum())
    assert normal((1, nan, 4), (0, nan, 2.5), 2) == wanted
    assert normal(np.array([1, 4]), np.array([0, 9, 2.5], np.float32)[::2], 2.0) == wanted
    assert normal(np.array([1, 4]), (0, 2.5), (2, 2)) == wanted
    for y in (np.array([1]), np.array([1, 2, 3])):
        with pytest.raises(ValueError, match="each channel of y"):
            normal(y, (0, 2.5), (2, 2))
    with pytest.raises(ValueError, match="each channel of y"):
        normal(1.0, np.zeros(2), 1.0)


def test_lists_and_masks():
    wanted = close_to(stats.poisson.logpmf([1, 4], [2, 3]).sum())
    assert logpdf.poisson(np.ma.masked_equal([1, -9, 4], -9), [2, 2, 3]) == wanted
    assert numba.njit(lambda: logpdf.poisson([1, 4], [2.0, 3.0]))() == wanted


@pytest.mark.parametrize("joint", [logpdf.multivariate_normal, compiled_joint])
@pytest.mark.parametrize("k", [1, 3, 16, 17])
def test_multivariate_normal_takes_the_marginal(joint, k):
    rng = np.random.default_rng(k)
    y, mean, factor = rng.normal(size=k), rng.normal(size=k), rng.normal(size=(k, 2 * k))
    cov = factor @ factor.T
    for seen in (np.full(k, True), np.arange(k) % 3 != 1):
        wanted = stats.multivariate_normal.logpdf(y[seen], mean[seen], cov[seen][:, seen])
        assert joint(*np.where(seen, [y, mean], nan), cov) == close_to(wanted)
    assert joint(y * nan, mean, cov) == 0


@pytest.mark.parametrize("joint", [logpdf.multivariate_normal, compiled_joint])
def test_multivariate_normal_with_tuples_and_bad_arguments(joint):
    wanted = stats.multivariate_normal.logpdf([1, 0.5], cov=COV[:2, :2])
    assert joint((1, 0.5), 0, ((2, 0.6), (0.6, 1))) == close_to(wanted)
    y = np.ones(3)
    for cov in (-COV, np.ones((3, 3)), COV * nan, np.linalg.cholesky(COV)):
        assert np.isnan(joint(y, 0 * y, cov))
    assert np.isnan(joint(y, y * nan, COV))
    for cov in (np.eye(2), np.eye(3, 4)):
        with pytest.raises(ValueError, match="k rows of k"):
            joint(y, y, cov)
    with pytest.raises(ValueError, match="each channel of y"):
        joint(y, y[:2], COV)


@pytest.mark.parametrize("joint", [logpdf.multivariate_normal, compiled_joint])
@pytest.mark.parametrize("k", [2, 3, 5, 12, 40])
def test_a_covariance_that_is_singular_to_rounding_gives_nan(joint, k):
    rng = np.random.default_rng(k)
    for _ in range(400):
        rank = rng.choice([k - 1, rng.integers(1, k)])
        units = 10 ** rng.uniform(-100, 100, k) if rng.random() < 0.5 else np.ones(k)
        strengths = 10 ** (rng.uniform(-6, 0, rank) * rng.integers(2))
        factor = units[:, None] * rng.normal(size=(k, rank)) * strengths
        y = factor @ rng.normal(size=rank)
        for cov in (factor @ factor.T, np.cov(factor @ rng.normal(size=(rank, 300)))):
            assert np.isnan(joint(y, np.zeros(k), cov))


@pytest.mark.parametrize("joint", [logpdf.multivariate_normal, compiled_joint])
def test_a_badly_scaled_or_nearly_singular_covariance_is_accepted(joint):
    y = np.array([0.3, -1, 2])
    units = np.array([1e-140, 3, 1e130])
    wanted = stats.multivariate_normal.logpdf(y, cov=COV) - np.log(units).sum()
    assert joint(y * units, 0 * y, COV * np.outer(units, units)) == close_to(wanted)
    lopsided = COV + np.triu(COV, 1)
    assert np.isnan(joint(y, 0 * y, lopsided * 1e-200)) and np.isnan(joint(y, y, lopsided * 1e200))

    r = 1 - 2.0**-40
    wanted = -np.log(2 * np.pi) - 0.5 * np.log((1 - r) * (1 + r)) - 1 / (1 + r)
    assert joint(np.ones(2), np.zeros(2), np.array([[1, r], [r, 1]])) == close_to(wanted)
    # Two copies of one channel are no longer singular when one of them is missing.
    assert joint(np.array([1, nan]), np.zeros(2), np.ones((2, 2))) == close_to(stats.norm.logpdf(1))


@pytest.mark.parametrize(
    "log_density",
    [
        lambda y, x: logpdf.normal(y[0], 0, x),
        lambda y, x: logpdf.student_t(y[0], 4, x, 1),
        lambda y, x: logpdf.poisson(y, (x, 2 * x, 1)),
        lambda y, x: logpdf.binomial(y[0], 10, x),
        lambda y, x: logpdf.negative_binomial(y[0], x, 2.5),
        lambda y, x: logpdf.multivariate_normal(y, (x, 0, -x), COV),
        lambda y, x: logpdf.multivariate_normal((y[0], y[2]), 0, ((1, x), (x, 1))),
        lambda y, x: logpdf.multivariate_normal(y + y, (x, 0, -x, x, 1, 2), COV_6),
    ],
)
def test_a_loop_over_particles_vectorises_and_agrees_with_python(log_density):
    inlined = numba.njit(**{**OPTIONS, "forceinline": True, "_nrt": False})(log_density)

    @numba.njit(**{**OPTIONS, "_nrt": False})
    def loop(y, x, out):
        sample = (y[0], y[1], y[2])
        for i in range(x.size):
            out[i] = inlined(sample, x[i])

    y, x, out = np.array([3, nan, 1]), np.linspace(0.01, 0.99, 100), np.empty(100)
    loop(y, x, out)
    assert out.tolist() == close_to([log_density(tuple(y), particle) for particle in x])
    assert_vectorised(loop)
