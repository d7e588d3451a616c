"""Two MPI ranks of one thread each, against one process of two threads."""

import functools
import json
import os
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import fastcmv as fc

from . import Comparison, Job, Timed, Unavailable
from .engine import DT, INCREMENTS, STEPS, model

N = 2**22
RESAMPLING = {"never resampled": None, "resampled": "systematic"}


def launch(ranks: int, threads: int, label: str, n: int = N) -> Job:
    """Both sides start afresh, and time their second run."""
    mpiexec = Path(sysconfig.get_path("scripts"), "mpiexec")
    if not mpiexec.exists():
        raise Unavailable("needs the packages mpi4py and mpich")
    command = [sys.executable, "-m", __name__, str(ranks), str(n), label]
    if ranks > 1:
        command = [str(mpiexec), "-n", str(ranks), *command]
    settings = {
        "NUMBA_NUM_THREADS": str(threads),
        "PYTHONPATH": os.pathsep.join(sys.path),
        "MPIEXEC_TIMEOUT": "600",
    }
    return lambda: Timed(*json.loads(subprocess.check_output(command, env=os.environ | settings)))


def main(ranks: int, n: int, label: str) -> None:
    comm = None
    if ranks > 1:
        from mpi4py.MPI import COMM_WORLD as comm
    built = model("linear")
    observations = fc.Observations.from_increments(INCREMENTS, dt=DT)
    options = {"seed": 7, "resample": RESAMPLING[label], "ess_threshold": 0.999, "comm": comm}
    for _ in range(2):
        began = time.perf_counter()
        answer = fc.run_filter(built, observations, n, **options).mean[-1]
        seconds = time.perf_counter() - began
    if comm is None or comm.rank == 0:
        print(json.dumps([answer, seconds]))


COMPARISONS = [
    Comparison(
        f"two ranks, {label}, N = 2^22",
        functools.partial(launch, 2, 1, label),
        {"one process, two threads": functools.partial(launch, 1, 2, label)},
        tolerance=0.005 if method else 1e-10,
        items=N * STEPS,
        warm_up=False,
    )
    for label, method in RESAMPLING.items()
]

if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
