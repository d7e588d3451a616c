"""Where and how users run it: crowded cores, a CPU without FMA, and the wait for a first result.

Each job runs in fresh processes, which time themselves.
"""

import contextlib
import functools
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import numba
import numpy as np

import fastcmv as fc

from . import Comparison, Job, Timed
from ._peers import DT, with_plain_numba
from .engine import INCREMENTS, model

CROWD = {"processes": 4, "n": 10**5, "steps": 2000}
NO_FMA = {"n": 2**16, "steps": 20}
THREAD_SETTINGS = ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS", "OMP_WAIT_POLICY")


def launch(setup: Callable[[], Job], processes: int = 1, **settings: str) -> Timed:
    """Set up a job in each process, start all at once, and give the slowest one's time."""
    defaults = {name: value for name, value in os.environ.items() if name not in THREAD_SETTINGS}
    options = {
        "env": defaults | settings | {"PYTHONPATH": os.pathsep.join(sys.path)},
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "text": True,
    }
    command = [sys.executable, "-m", __name__, setup.__name__]
    with contextlib.ExitStack() as stack:
        children = [
            stack.enter_context(subprocess.Popen(command, **options)) for _ in range(processes)
        ]
        for child in children:
            child.stdout.readline()
        for child in children:
            child.stdin.close()
        results = [Timed(*json.load(child.stdout)) for child in children]
    return max(results, key=lambda result: result.seconds)


def serve(setup: Callable[[], Job]) -> None:
    """The other end of `launch`."""
    job = setup()
    print("ready", flush=True)
    sys.stdin.read()
    began = time.perf_counter()
    answer = job()
    print(json.dumps([answer, time.perf_counter() - began]))


def in_processes(setup: Callable[[], Job], processes: int = 1, **settings: str) -> Job:
    return functools.partial(launch, setup, processes, **settings)


def on_cold_cache(setup: Callable[[], Job]) -> Job:
    def job() -> Timed:
        with tempfile.TemporaryDirectory() as cache:
            return launch(setup, NUMBA_CACHE_DIR=cache)

    return job


def without_fma(setup: Callable[[], Job]) -> Job:
    """On one thread, like the plain loop. Numba's cache keeps each kind of CPU apart."""
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    return in_processes(setup, NUMBA_NUM_THREADS="1", **generic)


def warmed(job: Job) -> Job:
    job()
    return job


def long_run() -> Job:
    built = model("linear")
    short = fc.Observations.from_increments(INCREMENTS[:2], dt=DT)
    fc.run_filter(built, short, CROWD["n"], seed=1, ess_threshold=1)
    long = fc.Observations.from_increments(np.resize(INCREMENTS, CROWD["steps"]), dt=DT)
    return lambda: fc.run_filter(built, long, CROWD["n"], seed=1).mean[-1]


def sine_sensor() -> Job:
    built = fc.Model(
        drift=lambda x, m: -x + 0.5 * m.mean,
        diffusion=0.6,
        sensor=lambda x: math.sin(x),
        initial=1.0,
        measure={"mean": fc.Mean()},
    )
    observations = fc.Observations.from_increments(np.full(NO_FMA["steps"], 0.01), dt=DT)
    return warmed(lambda: fc.run_filter(built, observations, NO_FMA["n"], seed=1).mean[-1])


def sine_sensor_in_plain_numba() -> Job:
    @numba.njit
    def run(n, increments):
        x = np.ones(n)
        log_w = np.zeros(n)
        mean = 1.0
        for dy in increments:
            total = weighted = 0.0
            for i in range(n):
                h = math.sin(x[i])
                log_w[i] += h * (dy - 0.5 * h * DT)
                x[i] += (0.5 * mean - x[i]) * DT + 0.6 * DT**0.5 * np.random.randn()  # noqa: NPY002
                w = math.exp(log_w[i])
                total += w
                weighted += w * x[i]
            mean = weighted / total
        return mean

    return warmed(functools.partial(run, NO_FMA["n"], np.full(NO_FMA["steps"], 0.01)))


def first_result() -> Job:
    def job() -> float:
        observations = fc.Observations.from_increments(INCREMENTS, dt=DT)
        return fc.run_filter(model("linear"), observations, 10**5, seed=1).mean[-1]

    return job


def first_result_in_plain_numba() -> Job:
    return lambda: with_plain_numba("linear")(10**5, INCREMENTS)


def new_model(parameters: int) -> Job:
    """The first result of a model, in a process that has run another."""
    first_result()()
    observations = fc.Observations.from_increments(INCREMENTS, dt=DT)

    def job() -> float:
        built = fc.Model(
            drift=lambda x, p: -p.a0 * x,
            diffusion=0.6,
            sensor=lambda x, p: p.a1 * x,
            initial=1.0,
            params={f"a{i}": 1.0 + i for i in range(parameters)},
        )
        return fc.run_filter(built, observations, 1000, seed=1).mean[-1]

    return job


def with_1000_parameters() -> Job:
    return new_model(1000)


def with_2_parameters() -> Job:
    return new_model(2)


COMPARISONS = [
    Comparison(
        "hosts: four processes at once",
        lambda: in_processes(long_run, CROWD["processes"]),
        {
            "one thread each": lambda: in_processes(
                long_run, CROWD["processes"], NUMBA_NUM_THREADS="1"
            )
        },
        tolerance=0.0,
        items=math.prod(CROWD.values()),
        warm_up=False,
    ),
    Comparison(
        "hosts: a step without FMA",
        lambda: without_fma(sine_sensor),
        {"plain Numba": lambda: without_fma(sine_sensor_in_plain_numba)},
        tolerance=0.007,
        items=math.prod(NO_FMA.values()),
        warm_up=False,
    ),
    Comparison(
        "hosts: a cold first result",
        lambda: on_cold_cache(first_result),
        {"plain Numba": lambda: on_cold_cache(first_result_in_plain_numba)},
        tolerance=0.015,
        warm_up=False,
    ),
    Comparison(
        "hosts: compiling 1000 parameters",
        lambda: in_processes(with_1000_parameters),
        {"2 parameters": lambda: in_processes(with_2_parameters)},
        tolerance=1e-12,
        warm_up=False,
    ),
]

if __name__ == "__main__":
    serve(globals()[sys.argv[1]])
