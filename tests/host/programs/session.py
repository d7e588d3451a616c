"""A long session: Ctrl-C, loops that build models, and jobs too large for a cap on memory."""

import gc
import json
import os
import resource
import signal
import sys
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np
from job import N, build, data, digest
from numba.core import event

import fastcmv as fc

SPEED = 100.0


def interrupt_inside(live):
    before = live._engine.scope.step
    while live._engine.scope.step < before + 10:
        time.sleep(0.001)
    os.kill(os.getpid(), signal.SIGINT)


def ctrl_c():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    live, calm = (fc.Filter(build(), N, dt=0.01, seed=1) for _ in range(2))
    live.update(data()), calm.update(data())
    threading.Thread(target=interrupt_inside, args=(live,), daemon=True).start()
    try:
        live.update(fc.Observations.from_increments([0.0], dt=1e7))  # 10^9 steps: hours
    except KeyboardInterrupt:
        return [[each.time, digest(each.update(data()))] for each in (live, calm)]


def settle():
    gc.collect()
    sys._clear_type_cache()  # holds up to 4096 names that C code has looked up


def leavings(action, times):
    """The compilations, and the blocks of memory still held, after many calls."""
    for i in range(50):
        action(i)
    settle()
    before = sys.getallocatedblocks()
    with event.install_recorder("numba:compile") as compilations:
        for i in range(times):
            action(i)
    settle()
    return {"compiled": len(compilations.buffer), "blocks": sys.getallocatedblocks() - before}


def afresh(i):
    table = np.arange(3.0)
    rate = float("0.5")

    def helper(x):
        return rate * x

    return fc.Model(drift=lambda x: table[1] - helper(x), diffusion=np.float64(0.6), initial=0.0)


def loops():
    model = build()
    short = data(1)
    compiled = model.compile()

    def sometimes_run(make):
        def action(i):
            made = make(i)
            if i % 10 == 0:
                fc.run_filter(made, short, 8, seed=i)

        return action

    return {
        "with_params": leavings(sometimes_run(lambda i: model.with_params(theta=i / 1e4)), 10_000),
        "rebuilt": leavings(sometimes_run(afresh), 10_000),
        "start": leavings(lambda i: compiled.start(8, seed=i), 1000),
    }


def moved():
    model = fc.Model(drift=lambda: SPEED, initial=0.0)
    return fc.run_filter(model, data(1), 1, seed=0).mean[-1]


def peak(n=N, steps=200, d=4):
    def drift(x, out):
        out[0] = -x[0]

    model = fc.Model(drift=drift, initial=np.ones(d))
    observations = data(steps)
    fc.run_filter(model, data(1), n, seed=0)
    tracemalloc.start()
    fc.run_filter(model, observations, n, seed=0)
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return most


def refusals():
    from fastcmv._kernels.order.workspace import workspace_size

    workspace_size(1)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**29,) * 2)
    jobs = {
        "particles": lambda: fc.run_filter(build(), data(), 10**12),
        "over_the_cap": lambda: fc.run_filter(build(), data(), 10**8),
        "steps": lambda: fc.run_filter(build(), data(), 100, dt=1e-15),
        "simulate": lambda: fc.simulate(build(), 1.0, 1e-15),
        "positions": lambda: workspace_size(2**32),
    }
    messages = {}
    for name, attempt in jobs.items():
        try:
            attempt()
        except ValueError as error:
            messages[name] = str(error)
    return messages


found = {"ctrl_c": ctrl_c(), "loops": loops(), "moved": [moved()]}
SPEED = 200.0
found["moved"].append(moved())
found["peaks"] = {"usual": peak(), "n": peak(n=10 * N), "steps": peak(steps=2000), "d": peak(d=40)}
print(json.dumps(found | {"refusals": refusals()}))
