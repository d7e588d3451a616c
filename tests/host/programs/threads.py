"""Filters in Python threads, beside the host's own prange, and across a fork."""

import json
import multiprocessing
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
from job import bits, build

from fastcmv._numba.threads import reserve_threads


def eight_at_once():
    """These are the first runs, so they also import and compile at once."""
    gate = threading.Barrier(8)

    def one(seed):
        gate.wait()
        return [bits(build(), seed) for _ in range(3)]

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(one, range(8)))


@numba.njit(parallel=True, nogil=True)
def fill(values):
    for i in numba.prange(values.size):
        values[i] = i


def beside_own_prange():
    values, done = np.empty(1_000_000), threading.Event()

    def keep_filling():
        while not done.is_set():
            fill(values)

    fill(values)
    with ThreadPoolExecutor(1) as pool:
        filling = pool.submit(keep_filling)
        try:
            return [bits(build()) for _ in range(10)]
        finally:
            done.set()
            filling.result()


def forked():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(bits, (build(),))


def team_size():
    with reserve_threads(1e9) as threads:
        return threads


found = {"together": eight_at_once(), "alone": [bits(build(), seed) for seed in range(8)]}
found["warnings_silenced"] = any(each[2] is numba.NumbaWarning for each in warnings.filters)
found |= {"beside": beside_own_prange(), "forked": forked(), "teams": [team_size()]}
numba.set_num_threads(1)
found["teams"].append(team_size())
print(json.dumps(found | {"on_one": bits(build()), "layer": numba.threading_layer()}))
