"""Models written with lambdas, in the workers of process pools."""

import json
import multiprocessing
import os
import sys
import threading

import joblib
import numba
import numpy as np
from numba.core import event


def in_pool(method, function, *arguments):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.apply(function, arguments)


def build_and_run():
    import job

    return job.bits(job.build())


def after_own_prange():
    """The child is the first to import the package."""
    numba.njit(parallel=True)(lambda values: (values + 1).sum())(np.ones(100))
    assert "fastcmv" not in sys.modules
    return in_pool("fork", build_and_run)


class Pause(event.Listener):
    """Holds the first compilation until a fork begins."""

    def __init__(self):
        self.compiling, self.forking = threading.Event(), threading.Event()

    def on_start(self, _):
        self.compiling.set()
        self.forking.wait()

    def on_end(self, _):
        pass


def while_another_thread_compiles():
    from fastcmv._numba.threads import reserve_threads

    def compile_holding_the_team():
        with reserve_threads(1e9):
            numba.njit(lambda: 1)()

    pause, other = Pause(), threading.Thread(target=compile_holding_the_team)
    os.register_at_fork(before=pause.forking.set)
    with event.install_listener("numba:compile", pause):
        other.start()
        pause.compiling.wait()
        found = in_pool("fork", build_and_run)
    other.join()
    return found


def work(model, reads_a_module):
    import job

    import fastcmv as fc

    return job.bits(model), fc.run_filter(reads_a_module, job.data(1), 1, seed=0).mean[-1]


if __name__ == "__main__":
    found = {"late_import": after_own_prange(), "compiling": while_another_thread_compiles()}
    import job

    import fastcmv as fc

    model = job.build()
    found |= {"parent": job.bits(model), "fork": in_pool("fork", job.bits, model)}
    job.SPEED = 300.0  # a worker that imports the module anew has no such name
    reads_a_module = fc.Model(drift=lambda: job.SPEED, initial=0.0)
    found["spawn"], found["moved"] = in_pool("spawn", work, model, reads_a_module)
    (found["joblib"],) = joblib.Parallel(2)([joblib.delayed(job.bits)(model)])
    print(json.dumps(found))
