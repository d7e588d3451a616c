import math
import sys

import pytest

import fastcmv as fc
from fastcmv._kernels import memory
from fastcmv._kernels.memory import Budget, group_limit, require_room, room_for
from tests.host.launch import run


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/", {"memory.max": "4096"}, 4096),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "512"}, 512),
        ("5:cpu:/a\n4:memory:/docker/x", {"memory/memory.limit_in_bytes": "64"}, 64),
        ("0::/", {}, math.inf),
    ],
)
def test_the_limit_of_a_container_or_a_batch_job_is_found(tmp_path, groups, files, limit):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert group_limit(tmp_path) == limit


def test_the_blocks_of_one_job_add_up(monkeypatch):
    monkeypatch.setattr(memory, "_free_bytes", lambda: 8e9)
    for _ in range(2):  # each job begins anew
        with Budget():
            require_room(9e8, "a look ahead")
            with room_for(6e8, "one"):
                pass
            with pytest.raises(ValueError, match=r"two needs about 9\.6 GB"), room_for(6e8, "two"):
                pytest.fail("it must not allocate")


@pytest.mark.parametrize(
    "job",
    [
        lambda model, data: fc.standard_errors(model, data, 10, replicates=10**12),
        lambda model, data: fc.run_many([(model, data, 10**10)] * 1000),
        lambda model, data: fc.studies.convergence_in_particles(
            model, data, [2, 4], repeats=10**12
        ),
        lambda model, data: model.compile().start_many(10**4, range(10**10)),
    ],
)
def test_too_many_runs_are_refused(job):
    model = fc.Model(initial=0.0, measure={"mean": fc.Mean()})
    with pytest.raises(ValueError, match="more memory"):
        job(model, fc.Observations.from_increments([0.1], dt=0.1))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_job_is_refused_just_below_its_measured_peak_and_not_far_above():
    found = run("memory")
    assert found == {job: ["refused", "accepted"] for job in found}
