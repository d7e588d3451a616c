"""The public kernels under pytest-benchmark: ``pytest asv_benchmarks/test_kernel_speed.py``."""

import numpy as np
import pytest

from fastcmv import kernels

ARGUMENTS = {
    "normalize_log_weights": lambda x, y, w: (x,),
    "effective_sample_size": lambda x, y, w: (w,),
    "weighted_mean": lambda x, y, w: (x, w),
    "weighted_variance": lambda x, y, w: (x, w),
    "weighted_covariance": lambda x, y, w: (np.column_stack([x, y]), w),
    "weighted_quantile": lambda x, y, w: (x, 0.3, w),
    "weighted_rank": lambda x, y, w: (x, w),
    "systematic_resample": lambda x, y, w: (w, 1),
    "stratified_resample": lambda x, y, w: (w, 1),
    "multinomial_resample": lambda x, y, w: (w, 1),
    "residual_resample": lambda x, y, w: (w, 1),
    "standard_normals": lambda x, y, w: (len(x), 1),
    "wasserstein_1d": lambda x, y, w: (x, y + 1, w, w),
    "wasserstein_1d_sorted": lambda x, y, w: (np.sort(x), np.sort(y), w, w),
    "sliced_wasserstein": lambda x, y, w: (np.column_stack([x, y]), np.column_stack([y, x]) + 1),
}


@pytest.mark.parametrize("n", [10, 10**3, 10**6])
@pytest.mark.parametrize("name", ARGUMENTS)
def test_kernel(benchmark, name, n):
    rng = np.random.default_rng(0)
    function = getattr(kernels, name)
    arguments = ARGUMENTS[name](*rng.normal(size=(2, n)), rng.random(n))
    function(*arguments)
    assert np.isfinite(benchmark(function, *arguments)).all()
