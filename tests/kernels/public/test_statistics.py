import numba
import numpy as np
import pytest
from hypothesis import given
from scipy import special, stats

from fastcmv import kernels
from tests.kernels.order.twins import clouds, naive_quantiles, naive_ranks

RESAMPLERS = [getattr(kernels, name) for name in kernels.__all__ if name.endswith("resample")]


@given(clouds())
def test_small_clouds_equal_numpy(cloud):
    x, w = cloud
    mean, levels = np.average(x, weights=w), [0, 0.1, 0.25, 0.5, 0.8, 1]
    variance = np.average((x - mean) ** 2, weights=w)
    assert kernels.weighted_mean(x, w) == pytest.approx(mean, abs=1e-9)
    assert kernels.weighted_variance(x, w) == pytest.approx(variance, rel=1e-9, abs=1e-15)
    assert kernels.effective_sample_size(w) == pytest.approx(w.sum() ** 2 / (w @ w))
    np.testing.assert_allclose(kernels.normalize_log_weights(x), special.softmax(x), 1e-13, 1e-300)
    np.testing.assert_allclose(kernels.weighted_rank(x, w / 10), naive_ranks(x, w), rtol=1e-14)
    found = kernels.weighted_quantile(x, levels, w / 10)
    np.testing.assert_array_equal(found, naive_quantiles(x, w, levels))


def test_large_vector_clouds_equal_numpy():
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(20_001, 3)) @ rng.normal(size=(3, 3)) + 1e6) - 1e6
    w = rng.exponential(size=len(x))
    x[:3000], w[:3000] = 1e15, 0
    covariance = np.cov(x.T, aweights=w, bias=True)
    np.testing.assert_allclose(kernels.weighted_mean(x, w), np.average(x, 0, w), atol=1e-13)
    np.testing.assert_allclose(kernels.weighted_covariance(x + 1e6, w), covariance, rtol=1e-9)
    np.testing.assert_allclose(kernels.weighted_variance(x[3000:]), x[3000:].var(axis=0))
    np.testing.assert_allclose(kernels.normalize_log_weights(w), special.softmax(w), rtol=1e-13)


def test_the_ends_of_the_support_have_weight_however_little():
    found = kernels.weighted_quantile(range(5), [0, 0.5, 1], [0, 1e-300, 1e300, 1e-300, 0])
    assert found.tolist() == [1, 2, 3]


@pytest.mark.parametrize("scale", [5e307, 1e-320])
def test_the_scale_of_the_weights_does_not_matter(scale):
    x, w = [5, 0, 2], np.array([1, 3, 2])
    for statistic in (
        lambda w: kernels.weighted_variance(x, w),
        lambda w: kernels.weighted_quantile(x, 0.5, w),
        lambda w: kernels.weighted_rank(x, w),
        lambda w: kernels.wasserstein_1d(x, [1], w),
        lambda w: kernels.systematic_resample(w, 0, 12),
        kernels.effective_sample_size,
    ):
        np.testing.assert_allclose(statistic(w * scale), statistic(w), rtol=1e-14)


@pytest.mark.parametrize("resample", RESAMPLERS)
def test_resampling_gives_each_particle_its_share(resample):
    w, size = np.array([0, 0.13, 0.5, 0, 0.37, 0]), 100_001
    ancestors = resample(w, 3, size)
    counts = np.bincount(ancestors, minlength=w.size)
    assert (np.abs(counts - size * w) <= 4 * np.sqrt(size * w * (1 - w))).all()
    assert (np.diff(ancestors) >= 0).all() and ancestors.size == size
    assert resample(w, 2**70).size == w.size and resample(w, 3, 0).size == 0


def test_normals_depend_only_on_seed_and_index():
    z = kernels.standard_normals(50_001, 5)
    assert stats.kstest(z, "norm").pvalue > 1e-3
    assert abs(z @ kernels.standard_normals(z.size, 6)) < 4 * np.sqrt(z.size)
    np.testing.assert_array_equal(kernels.standard_normals(7, 5), z[:7])


def test_one_thread_gives_the_same_bits():
    x, w = np.random.default_rng(1).random((2, 50_001))

    def everything():
        moments = kernels.weighted_covariance(np.c_[x, w], w), kernels.normalize_log_weights(x)
        draws = kernels.standard_normals(x.size, 1), *(resample(w, 1) for resample in RESAMPLERS)
        return [array.tobytes() for array in (*moments, *draws)]

    together, threads = everything(), numba.get_num_threads()
    numba.set_num_threads(1)
    try:
        assert everything() == together
    finally:
        numba.set_num_threads(threads)
