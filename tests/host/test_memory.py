import math

import pytest

from fastcmv._kernels.memory import group_limit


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
