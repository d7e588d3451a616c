import os
import shutil
import sys

import pytest

from tests.host.launch import ROOT, findings, run, start

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux file permissions")

INNER = """from fastcmv._numba.jit import inlined
@inlined
def factor():
    return {}
"""
OUTER = """from fastcmv.inner import factor
from fastcmv._numba.jit import kernel
@kernel
def total(values):
    return factor() * (values[1] + values[3])
"""
DTYPES = ["f8", "i8", "f4"]


@pytest.fixture
def install(tmp_path):
    """The options for a run on a copy of the package, with a cheap kernel and a cold cache."""
    package = tmp_path / "fastcmv"
    shutil.copytree(ROOT / "fastcmv", package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "inner.py").write_text(INNER.format(2))
    (package / "outer.py").write_text(OUTER)
    return {"package": tmp_path, "NUMBA_CACHE_DIR": None, "XDG_CACHE_HOME": None, "HOME": tmp_path}


def test_processes_fill_a_cold_cache_at_once_and_lose_no_variant(install):
    processes = [start("cached", dtype, **install) for dtype in DTYPES]
    assert [findings(each)["values"] for each in processes] == [[8]] * 3
    assert run("cached", *DTYPES, **install) == {"values": [8] * 3, "loaded": 3}


def test_a_warm_cache_is_not_trusted_after_an_upgrade_a_new_setting_or_damage(install):
    package = install["package"] / "fastcmv"
    assert run("cached", "f8", **install) == {"values": [8], "loaded": 0}
    (package / "inner.py").write_text(INNER.format(30))  # the caller's own file is unchanged
    assert run("cached", "f8", **install) == {"values": [120], "loaded": 0}
    assert run("cached", "f8", NUMBA_BOUNDSCHECK=1, **install) == {"values": [120], "loaded": 0}
    for file in package.rglob("*.nbc"):
        file.write_bytes(file.read_bytes()[:100])
    assert run("cached", "f8", **install) == {"values": [120], "loaded": 0}


def test_a_read_only_install_and_home(install):
    # Root ignores permissions until it gives up this capability.
    prefix = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all"] * (os.geteuid() == 0)
    folders = [install["package"], *install["package"].rglob("*/")]
    for folder in folders:
        folder.chmod(0o555)
    found = run("cached", "f8", prefix=prefix, **install)
    for folder in folders:
        folder.chmod(0o755)
    assert found == {"values": [8], "loaded": 0, "read_only": True}


def test_without_the_jit_the_error_names_the_setting(install):
    assert "NUMBA_DISABLE_JIT" in run("cached", NUMBA_DISABLE_JIT=1, **install)["refused"]
