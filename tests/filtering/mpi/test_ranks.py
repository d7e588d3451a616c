"""Launch the checks of on_ranks.py under a real mpiexec."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
# Two ranks run every check. Each rank compiles the models for itself, so the others run fewer.
CHECKS = {
    1: ["no_resampling", "oracle"],
    2: [],
    3: ["no_resampling", "oracle", "children", "errors", "checkpoints_and_forecasts", "run_many"],
}


@pytest.mark.parametrize("ranks", CHECKS)
@pytest.mark.slow
def test_on_ranks(ranks, tmp_path):
    pytest.importorskip("mpi4py")
    mpiexec = Path(sysconfig.get_path("scripts"), "mpiexec")  # from the mpich wheel
    script = Path(__file__).with_name("on_ranks.py")
    # With -m mpi4py, a failed assertion on one rank ends them all.
    command = [mpiexec, "-n", str(ranks), sys.executable, "-m", "mpi4py", script, tmp_path]
    command += CHECKS[ranks]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "MPIEXEC_TIMEOUT": "800"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=820)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("all passed") == ranks


def test_a_run_without_comm_loads_nothing_of_mpi():
    code = (
        "import sys, fastcmv as fc; fc.Filter(fc.Model(initial=0.0), 5); fc.run_many([]);"
        "assert not [name for name in sys.modules if '._mpi' in name or 'mpi4py' in name]"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
