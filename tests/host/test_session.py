import sys

import pytest

from tests.host.launch import run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs signals and a memory cap")


@pytest.fixture(scope="module")
def found():
    return run("session")


def test_ctrl_c_ends_an_update_and_leaves_the_filter_as_it_was(found):
    interrupted, undisturbed = found["ctrl_c"]
    assert interrupted == undisturbed


@pytest.mark.parametrize("loop", ["with_params", "rebuilt", "start"])
def test_a_loop_neither_compiles_nor_keeps_memory(found, loop):
    assert found["loops"][loop]["compiled"] == 0
    assert found["loops"][loop]["blocks"] < 500  # one object kept by each run would make 1000


def test_a_model_built_again_sees_a_changed_global(found):
    assert found["moved"] == pytest.approx([100 * 0.01, 200 * 0.01])


@pytest.mark.parametrize(("size", "least", "most"), [("n", 3, 11), ("d", 3, 11), ("steps", 1, 2)])
def test_memory_follows_the_cloud_and_hardly_the_steps(found, size, least, most):
    assert least < found["peaks"][size] / found["peaks"]["usual"] < most


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ("particles", "n_particles = 1000000000000"),
        ("over_the_cap", "more memory than there is"),
        ("steps", "steps"),
        ("simulate", "steps"),
        ("positions", "2**32"),
    ],
)
def test_a_job_past_a_limit_is_refused(found, job, words):
    assert words in found["refusals"][job]
