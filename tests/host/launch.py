"""Run the scripts in programs/ as host programs. Each prints its findings as JSON."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE = 300  # seconds; only a hang takes this long


def start(program, *arguments, package=ROOT, prefix=(), **variables):
    """A variable given as None is unset."""
    environment = os.environ | {
        "PYTHONPATH": str(package),
        "NUMBA_NUM_THREADS": "2",
        "OMP_WAIT_POLICY": "passive",
        **variables,
    }
    script = Path(__file__).parent / "programs" / f"{program}.py"
    return subprocess.Popen(
        [*prefix, sys.executable, script, *arguments],
        env={name: str(value) for name, value in environment.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def findings(process):
    try:
        output, errors = process.communicate(timeout=PATIENCE)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)  # with its workers
        raise
    assert process.returncode == 0, errors
    return json.loads(output)


def run(program, *arguments, **options):
    return findings(start(program, *arguments, **options))
