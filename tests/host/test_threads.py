import importlib.metadata
import sys
from pathlib import Path

import pytest

from tests.host.launch import run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and GNU OpenMP")


@pytest.fixture(scope="module", params=["workqueue", "omp", "tbb"])
def found(request):
    if request.param == "tbb" and not list(importlib.metadata.distributions(name="tbb")):
        pytest.skip("tbb has wheels for x86-64 only")
    libraries = Path(sys.prefix) / "lib" if request.param == "tbb" else None
    variables = {"LD_LIBRARY_PATH": libraries} if libraries else {}
    # Five threads are more than a small machine has cores, and do not divide the tiles.
    found = run("threads", NUMBA_THREADING_LAYER=request.param, NUMBA_NUM_THREADS=5, **variables)
    assert found["layer"] == request.param
    return found


def test_eight_threads_get_the_bits_that_they_get_alone(found):
    assert len(set(found["alone"])) == 8
    assert found["together"] == [[bits] * 3 for bits in found["alone"]]


def test_compiling_in_threads_leaves_the_warning_filters_alone(found):
    assert not found["warnings_silenced"]


def test_the_hosts_own_prange_may_run_in_another_thread(found):
    assert set(found["beside"]) == {found["alone"][0]}


def test_a_fork_after_a_threaded_run_gives_the_same_bits(found):
    assert found["forked"] == found["alone"][0]


def test_set_num_threads_is_obeyed_and_changes_no_bit(found):
    assert found["teams"] == [5, 1]
    assert found["on_one"] == found["alone"][0]
