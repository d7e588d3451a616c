"""The laws behind ``rng`` against SciPy's, on batches and with no model."""

import numba
import numpy as np
import pytest
from scipy import special, stats

from fastcmv._kernels.draws import continuous, counts
from fastcmv._kernels.draws.batch import ROOM, WIDTH, Batch

N = 2**17


@numba.njit
def call(batch):
    """By address, as models do, so that the law is not compiled again for Python."""
    batch.law(batch)


def draws(law, a=0.0, b=0.0, n=N, size=WIDTH, wanted=-1, origin=0, number=0):
    rows = {name: np.zeros(ROOM) for name in ("a", "b", "out")}
    batch = Batch(key=12345, origin=origin, number=number, size=size, wanted=wanted, **rows)
    batch.law = law
    a, b = np.broadcast_to(a, n), np.broadcast_to(b, n)
    out = np.empty(n)
    for first in range(0, n, size):
        batch.first = first
        rows["a"][:size], rows["b"][:size] = a[first : first + size], b[first : first + size]
        call(batch)
        out[first : first + size] = rows["out"][:size]
    return out


def assert_follows(sample, law, edges=None):
    if edges is None:
        edges = np.unique(law.ppf([1e-4, 1e-3, *np.linspace(0.02, 0.98, 49), 0.999, 0.9999]))
    edges = edges[law.sf(edges) > 0]
    found = np.bincount(np.searchsorted(edges, sample), minlength=edges.size + 1)
    expected = sample.size * np.diff([0, *law.cdf(edges), 1])
    assert not np.isnan(sample).any()
    assert stats.chisquare(found, expected).pvalue > 1e-4


BINOMIALS = [(1, 0.3), (19, 0.5), (20, 0.5), (41, 0.25), (300, 0.9), (12, 0.95), (10**12, 0.2)]
BINOMIALS += [(10**12, 3e-12), (10**12, 2e-11), (10**12, 1 - 5e-12)]
LAWS = [
    (continuous.uniform, 0, 0, stats.uniform()),
    (continuous.normal, 0, 0, stats.norm()),
    (continuous.exponential, 0, 0, stats.expon()),
    *[(continuous.gamma, a, 0, stats.gamma(a)) for a in (0.02, 0.2, 1, 4.5, 1e5)],
    *[(continuous.gamma, a, 0, stats.norm(a, a**0.5)) for a in (1e15, 1e20)],
    *[(continuous.beta, a, b, stats.beta(a, b)) for a, b in [(8, 12), (0.5, 0.5), (0.1, 1e6)]],
    *[(continuous.student, df / 2, 0, stats.t(df)) for df in (0.2, 1, 4, 1e6)],
    *[(counts.poisson, mean, 0, stats.poisson(mean)) for mean in (0.01, 9.9, 10, 57.3, 1e5)],
    (counts.poisson, 1e15, 0, stats.norm(1e15, 1e15**0.5)),
    *[(counts.binomial, n, p, stats.binom(n, p)) for n, p in BINOMIALS],
    *[(counts.integers, span, 0, stats.randint(0, span)) for span in (3, 10**12)],
]


@pytest.mark.parametrize(("kernel", "a", "b", "law"), LAWS)
def test_draws_follow_their_laws(kernel, a, b, law):
    assert_follows(draws(kernel, a, b), law)


def test_tiny_shapes_keep_their_law_where_gammas_underflow():
    edges = np.array([1e-300, 1e-100, 1e-10, 0.5])
    assert_follows(draws(continuous.gamma, 1e-3), stats.gamma(1e-3), edges)
    assert_follows(draws(continuous.beta, 1e-3, 3e-3), stats.beta(1e-3, 3e-3), edges)
    assert_follows(draws(continuous.beta, 1e-310, 3e-310), stats.bernoulli(0.25), np.array([0.5]))


def test_the_lowest_digits_of_huge_integers_are_even_handed():
    assert_follows(draws(counts.integers, 3 * 2.0**50) % 3, stats.randint(0, 3))


@pytest.mark.parametrize(
    ("kernel", "a", "b", "value"),
    [
        (continuous.gamma, 0, 0, 0),
        (counts.poisson, 0, 0, 0),
        (counts.integers, 1, 0, 0),
        *[(counts.binomial, n, p, n * round(p)) for n in (0, 7, 1e6) for p in (0, 1, 1e-18)],
    ],
)
def test_degenerate_laws(kernel, a, b, value):
    assert np.all(draws(kernel, a, b, n=1024) == value)


@pytest.mark.parametrize("kernel", dict.fromkeys(each[0] for each in LAWS))
def test_a_draw_does_not_depend_on_the_rest_of_its_batch(kernel):
    generator = np.random.default_rng(0)
    n = 7 * WIDTH
    a = 10 ** generator.uniform(-1, 3, n)
    a = np.ceil(a) if kernel in (counts.binomial, counts.integers) else a
    b = generator.random(n)
    whole = draws(kernel, a, b, n)
    for size in (1, 7):
        np.testing.assert_array_equal(draws(kernel, a, b, n, size), whole)
    np.testing.assert_array_equal(draws(kernel, a[64:], b[64:], n - 64, origin=64), whole[64:])
    a[1::2] = np.nan  # the arguments of those who do not draw may be anything
    some = draws(kernel, a, b, n, wanted=0x5555555555555555)
    np.testing.assert_array_equal(some[::2], whole[::2])


def test_particles_and_successive_draws_are_independent():
    n = 2**14
    cases = [(continuous.uniform, 0, 0), (continuous.normal, 0, 0), (continuous.gamma, 0.5, 0)]
    cases += [(counts.poisson, 30, 0)]
    rows = [draws(*case, n, number=number) for case in cases for number in (0, 1)]
    scores = special.ndtri(stats.rankdata(rows, axis=1) / (n + 1))
    for i, j in [(0, 0), (2, 2), (0, 2), (0, 1), (2, 3), (4, 5), (6, 7), (0, 4), (2, 6)]:
        spectrum = np.fft.rfft(scores[i]) * np.fft.rfft(scores[j]).conj()
        assert abs(np.fft.irfft(spectrum)[int(i == j) :]).max() / n**0.5 < 5.7  # at every shift
