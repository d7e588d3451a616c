import numba
import numpy as np
import pytest

from fastcmv._numba.threads import chunk_range, parallel_for, reserve_threads


@numba.njit
def scale_part(part, parts, values, factor):
    for i in range(*chunk_range(part, parts, values.size)):
        if values[i] < 0:
            raise ValueError("negative at", i)
        values[i] *= factor


@numba.njit
def scale_all(values, factor, threads):
    parallel_for(scale_part, threads, (values, factor))


def test_every_item_is_visited_once():
    values = np.arange(100_001.0)
    with reserve_threads(values.size) as threads:
        scale_all(values, 2.0, threads)
    np.testing.assert_array_equal(values, 2 * np.arange(100_001.0))


def test_an_exception_in_any_part_reaches_the_caller():
    values = np.ones(100_000)
    values[-1] = -1
    with reserve_threads(values.size) as threads, pytest.raises(ValueError, match="99999"):
        scale_all(values, 2.0, threads)


def test_small_jobs_and_second_comers_get_one_thread():
    with (
        reserve_threads(100) as small,
        reserve_threads(1e9) as first,
        reserve_threads(1e9) as second,
    ):
        assert (small, first, second) == (1, numba.get_num_threads(), 1)
