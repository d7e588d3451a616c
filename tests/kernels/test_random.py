import numba
import numpy as np
import pytest
from scipy import stats

from fastcmv._kernels.draws import new_draws
from fastcmv._kernels.random import fill_normals, philox
from fastcmv._kernels.seeds import Stream, settle_seed, stream_key

N = 2**20


def normals(n=N, seed=1, purpose=0, step=0, first=0, draw=0, stream=Stream.FILTER):
    out = np.empty(n)
    fill_normals(out, np.empty(n // 2), stream_key(seed, stream), purpose, step, first, draw)
    return out


@pytest.mark.parametrize(
    ("counter_and_key", "expected"),
    [  # Random123's known-answer vectors for philox4x32-10
        ([0] * 6, (0x6627E8D5_E169C58D, 0xBC57AC4C_9B00DBD8)),
        ([0xFFFFFFFF] * 6, (0x408F276D_41C83B0E, 0xA20BC7C6_6D5451FD)),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xA4093822, 0x299F31D0],
            (0xD16CFE09_94FDCCEB, 0x5001E420_24126EA1),
        ),
    ],
)
def test_philox_known_answers(counter_and_key, expected):
    assert philox(*np.array(counter_and_key, np.uint64)) == expected


def test_normals_have_the_right_shape_and_tails():
    edges = np.array([-np.inf, -5, -4.5, *np.linspace(-4, 4, 161), 4.5, 5, np.inf])
    counts, powers, rounds = 0, 0, 24
    for step in range(rounds):
        z = normals(step=step)
        counts += np.histogram(z, edges)[0]
        powers += np.array([z.sum(), z @ z, z * z @ z, z * z @ (z * z)])
    n = rounds * N
    expected = n * np.diff(stats.norm.cdf(edges))
    assert stats.chisquare(counts, expected).pvalue > 1e-3
    for tail in (slice(None, 3), slice(-3, None)):
        assert abs(counts[tail].sum() - expected[tail].sum()) < 4 * expected[tail].sum() ** 0.5
    assert np.all(abs(powers / n - [0, 1, 0, 3]) < 4 * np.sqrt(np.array([1, 2, 15, 96]) / n))


@pytest.mark.parametrize(
    "other",
    [
        {},
        {"seed": 2},
        {"step": 1},
        {"step": 2**32},
        {"draw": 1},
        {"purpose": 1},
        {"first": 2**34},
        {"stream": Stream.TRUTH},
    ],
    ids=str,
)
def test_normals_are_independent_at_every_shift(other):
    n = 2**16
    a, b = normals(n), normals(n, **other)
    for u, v in ((a, b), ((a * a - 1) / 2**0.5, (b * b - 1) / 2**0.5)):
        correlation = np.fft.irfft(np.fft.rfft(u) * np.fft.rfft(v).conj()) / n**0.5
        assert abs(correlation[0 if other else 1 :]).max() < 5.7  # p = 1e-3 over all shifts


def test_a_normal_depends_on_its_index_alone():
    np.testing.assert_array_equal(normals(64, first=1024), normals(4096)[1024:1088])


@numba.njit
def draw(which, a, b):
    out = np.empty(100_000)
    for i in range(out.size):
        rng = new_draws()
        rng.key, rng.index = 12345, i
        rng.random()
        if which == 0:
            out[i] = rng.uniform(a, b)
        elif which == 1:
            out[i] = rng.normal(a, scale=b)
        elif which == 2:
            out[i] = rng.exponential(a)
        elif which == 3:
            out[i] = rng.gamma(a, b)
        elif which == 4:
            out[i] = rng.poisson(a)
        else:
            out[i] = rng.binomial(a, b)
    return out


@pytest.mark.parametrize(
    ("which", "a", "b", "law"),
    [
        (0, -1, 3, stats.uniform(-1, 4)),
        (1, 2, 3, stats.norm(2, 3)),
        (2, 3, 0, stats.expon(scale=3)),
        *[(3, shape, 2, stats.gamma(shape, scale=2)) for shape in (0.2, 1, 4.5, 1e6)],
        *[(4, mean, 0, stats.poisson(mean)) for mean in (0.3, 9.9, 10, 57.3, 1e9)],
        *[
            (5, n, p, stats.binom(n, p))
            for n, p in [(1, 0.3), (19, 0.5), (20, 0.5), (300, 0.9), (10**10, 0.2), (10**9, 3e-9)]
        ],
    ],
)
def test_draws_follow_their_laws(which, a, b, law):
    sample = draw(which, float(a), float(b))
    edges = np.unique(law.ppf([1e-3, *np.linspace(0.02, 0.98, 49), 0.999]))
    edges = edges[law.sf(edges) > 0]
    counts = np.bincount(np.searchsorted(edges, sample), minlength=edges.size + 1)
    expected = sample.size * np.diff([0, *law.cdf(edges), 1])
    assert stats.chisquare(counts, expected).pvalue > 1e-4


@pytest.mark.parametrize(
    ("which", "a", "b", "value"), [(3, 0, 1, 0), (4, 0, 0, 0), (5, 7, 0, 0), (5, 7, 1, 7)]
)
def test_degenerate_laws(which, a, b, value):
    assert np.all(draw(which, float(a), float(b)) == value)


@pytest.mark.parametrize(
    ("which", "a", "b"), [(3, -1, 1), (4, np.nan, 0), (4, np.inf, 0), (5, 2.5, 0.5), (5, 3, 1.1)]
)
def test_impossible_parameters_raise(which, a, b):
    with pytest.raises(ValueError, match="needs"):
        draw(which, float(a), float(b))


@pytest.mark.parametrize("seed", [-1, 1.5, "one"])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(ValueError, match="seed"):
        settle_seed(seed)
