import numpy as np
import pytest
from scipy import stats

from fastcmv._kernels.random import fill_normals, philox
from fastcmv._kernels.seeds import Stream, settle_seed, stream_key

N = 2**20


def normals(n=N, seed=1, purpose=0, step=0, first=0, draw=0, stream=Stream.FILTER):
    out = np.empty(n)
    fill_normals(out, np.empty(n // 2), stream_key(seed, stream), purpose, step, first, draw)
    return out


@pytest.mark.parametrize(
    ("counter_and_key", "expected"),
    [  # Random123's known-answer vectors for philox4x32-7
        ([0] * 6, (0x5F6FB709_0D893F64, 0x4F121F81_4F730A48)),
        ([0xFFFFFFFF] * 6, (0x5207DDC2_45165E59, 0x4D8EE751_8C52F662)),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xA4093822, 0x299F31D0],
            (0x4DFCCABA_190A87F0, 0xC47362BA_B6B5242A),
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


@pytest.mark.parametrize("seed", [-1, 1.5, "one"])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(ValueError, match="seed"):
        settle_seed(seed)
