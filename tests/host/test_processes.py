import sys

import pytest

from tests.host.launch import run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and GNU OpenMP")


@pytest.fixture(scope="module")
def found():
    return run("processes", NUMBA_THREADING_LAYER="omp")  # the layer that aborts after a fork


@pytest.mark.parametrize("worker", ["fork", "spawn", "joblib", "late_import", "compiling"])
def test_a_worker_gets_the_parents_bits(found, worker):
    assert found[worker] == found["parent"]


def test_a_value_read_from_a_module_travels_with_the_model(found):
    assert found["moved"] == pytest.approx(300 * 0.01)


def test_neither_spawning_nor_joblib_costs_a_run_its_threads():
    assert run("workers", NUMBA_THREADING_LAYER="workqueue") == {"spawned": 2, "after joblib": 2}
