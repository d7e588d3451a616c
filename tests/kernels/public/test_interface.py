import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pandas as pd
import pytest

import fastcmv as fc
from fastcmv import kernels

ROOT = Path(__file__).parents[3]


@numba.njit(fastmath=True)  # a caller's options must not switch off the checks for NaN
def compiled_rank(values, weights):
    return kernels.weighted_rank(values, weights)


BAD_CLOUDS = [
    ([], [], "values is empty"),
    ([1, np.nan], [1, 1], "values is NaN or missing at row 1"),
    ([1, 2], [np.nan, 1], "weights is NaN or missing at row 0"),
    ([1, 2], [3, -1], "weights is -1.0 at row 1: a weight cannot be negative"),
    ([1, 2], [1, np.inf], "weights is inf at row 1"),
    ([1, 2], [0, 0], "weights sum to zero"),
    ([1, 2], [1, 1, 1], "lengths differ: .*weights has 3 entries for 2 values"),
]


@pytest.mark.parametrize(("values", "weights", "message"), BAD_CLOUDS)
def test_bad_clouds_are_refused_with_the_cause(values, weights, message):
    for function in (
        compiled_rank,
        kernels.weighted_rank,
        kernels.weighted_mean,
        lambda x, w: kernels.weighted_quantile(x, 0.5, w),
        lambda x, w: fc.wasserstein_1d([0], x, None, w),
        lambda x, w: kernels.wasserstein_1d_sorted(x, [0], w),
        lambda x, w: fc.sliced_wasserstein(x, [0], w),
        lambda x, w: fc.wasserstein_to_distribution(x, None, w),
    ):
        with pytest.raises(ValueError, match=message):
            function(np.array(values, float), np.array(weights, float))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.weighted_quantile([1], 50), "q is 50.0 at row 0"),
        (lambda: kernels.weighted_quantile([1], [[0.5]]), "q has 2 dimensions"),
        (lambda: kernels.weighted_rank(np.ones((2, 2))), "values has 2 dimensions"),
        (lambda: kernels.weighted_rank([1j]), "real numbers"),
        (lambda: kernels.weighted_rank([[1], [1, 2]]), "real numbers"),
        (lambda: kernels.weighted_rank(np.ma.array([1, 2], mask=[0, 1])), "missing at row 1"),
        (lambda: kernels.weighted_rank(pd.array([1, None], "Int64")), "missing at row 1"),
        (lambda: kernels.normalize_log_weights([0, np.nan]), "NaN or missing at row 1"),
        (lambda: kernels.residual_resample([1, -1], 0), "negative"),
        (lambda: kernels.residual_resample([1], -1), "seed must be"),
        (lambda: kernels.standard_normals(2.5, 0), "size must be"),
    ],
)
def test_other_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "count"),
    [
        (kernels.weighted_rank, 2**32),
        (lambda x: compiled_rank(x, None), 2**32),
        (lambda x: kernels.weighted_quantile(x, 0.5), 2**32),
        (lambda x: fc.wasserstein_1d(x, x), 2**31),
        (lambda x: fc.sliced_wasserstein(x, x), 2**31),
    ],
)
def test_too_many_values_are_refused_before_they_are_copied(call, count):
    with pytest.raises(ValueError, match=r"fewer than 2\*\*32 values"):
        call(np.broadcast_to(1.0, count))


def test_any_array_like_gives_the_same_answer_and_is_not_changed():
    clean = np.array([3.0, 1.0, 2.0, 2.0])
    unaligned = np.frombuffer(b"x" + clean.tobytes(), offset=1)
    for data in (
        [3, 1, 2, 2],
        clean.astype(">f4"),
        clean.repeat(2)[::2],
        np.frombuffer(clean.tobytes()),
        unaligned,
        np.ma.array(clean),
        pd.Series(clean, index=[9, 8, 7, 6]),
        clean,
    ):
        assert kernels.weighted_rank(data, data).tolist() == [1, 1 / 8, 5 / 8, 5 / 8]
        assert np.bincount(kernels.systematic_resample(data, 0, 8)).tolist() == [3, 1, 2, 2]
    assert clean.tolist() == [3, 1, 2, 2]


USER_CODE = """
import numba, numpy as np, fastcmv as fc

def everything(x, w):
    line = x[:, 0]
    return (
        fc.wasserstein_1d(line, [1, 2], u_weights=w),
        fc.kernels.wasserstein_1d_sorted((0.0, 1.0), (2.0, 4.0)),
        fc.sliced_wasserstein(x, x[:9], n_directions=2),
        fc.kernels.normalize_log_weights(w)[1],
        fc.kernels.effective_sample_size(w),
        fc.kernels.weighted_mean(line, w),
        fc.kernels.weighted_variance(x, weights=w)[1],
        fc.kernels.weighted_covariance(x, w)[0, 1],
        fc.kernels.weighted_quantile(line, q=0.3),
        fc.kernels.systematic_resample(w, 1, size=5)[3],
        fc.kernels.stratified_resample(w, 1)[3],
        fc.kernels.multinomial_resample(w, 1)[3],
        fc.kernels.residual_resample(w, seed=1)[3],
        fc.kernels.standard_normals(3, 1)[2],
    )

def medians(x):
    out = np.empty(x.shape[1])
    for j in numba.prange(x.shape[1]):
        out[j] = fc.kernels.weighted_quantile(x[:, j], 0.5)
    return out

rng = np.random.default_rng(0)
x, w = rng.integers(0, 999, (20_001, 2), np.int32), rng.random(20_001, np.float32)
w.flags.writeable = False
serial = numba.njit(cache=True)(everything)
parallel = numba.njit(cache=True, parallel=True)(medians)
answers = serial(x, w)
assert parallel(x).tolist() == np.median(x, axis=0).tolist()
assert answers == everything(x, w)
try:
    serial(x, w[1:])
except ValueError as error:
    print(len(serial.stats.cache_hits), len(parallel.stats.cache_hits), error)
"""


def run_python(*arguments):
    command = [sys.executable, "-W", "error", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_users_compiled_code_agrees_with_python_and_reloads_from_its_cache(tmp_path):
    (tmp_path / "user.py").write_text(USER_CODE)
    start = f"import sys; sys.path.append({str(tmp_path)!r}); import user"
    assert run_python("-c", start).startswith("0 0 lengths differ")
    assert run_python("-c", start).startswith("1 1 lengths differ")


def test_importing_loads_neither_the_public_layer_nor_the_order_statistics():
    loaded = run_python("-c", "import sys, fastcmv._kernels.random; print(*sys.modules)")
    assert "fastcmv.kernels" not in loaded and "fastcmv._kernels.order" not in loaded


@pytest.mark.parametrize("package", [fc, kernels])
def test_every_exported_name_exists(package):
    assert all(name in dir(package) and hasattr(package, name) for name in package.__all__)
    assert not hasattr(package, "wasserstein_2d")
