"""The two standard models on a path, through run_filter with its default recording."""

import functools

import numba
import numpy as np

import fastcmv as fc

from . import Comparison, Job
from ._peers import DT, PEERS

N = 2**20
STEPS = 100
INCREMENTS = DT**0.5 * np.random.default_rng(1).standard_normal(STEPS)


def model(name: str) -> "fc.Model":
    if name == "linear":
        return fc.Model(
            drift=lambda x, m: -x + 0.5 * m.mean,
            diffusion=0.6,
            common_diffusion=0.3,
            sensor=lambda x, m: x - 0.2 * m.mean,
            initial=1.0,
            measure={"mean": fc.Mean()},
        )
    return fc.Model(
        drift=lambda x, m: 2.0 * (m.phase[1] * np.cos(x) - m.phase[0] * np.sin(x)),
        diffusion=1.0,
        sensor=lambda x: np.sin(x),
        initial=1.0,
        measure={"phase": fc.Mean(lambda x: (np.cos(x), np.sin(x)))},
    )


def ours(name: str, n: int = N, threads: int | None = None) -> Job:
    built = model(name)
    observations = fc.Observations.from_increments(INCREMENTS, dt=DT)

    def job() -> float:
        numba.set_num_threads(threads or numba.config.NUMBA_NUM_THREADS)
        result = fc.run_filter(built, observations, n, seed=7, resample=None)
        answer = result.mean[-1] if name == "linear" else result.final.expect(_cosine)
        numba.set_num_threads(numba.config.NUMBA_NUM_THREADS)
        return answer

    return job


def _cosine(x: float) -> float:
    return np.cos(x)


def peer(build, name: str) -> Job:
    return functools.partial(build(name), N, INCREMENTS)


COMPARISONS = [
    Comparison(
        f"{name}, N = 2^20",
        functools.partial(ours, name),
        {
            **{label: functools.partial(peer, build, name) for label, build in PEERS.items()},
            "one thread": functools.partial(ours, name, threads=1),
        },
        tolerance=0.005,
        items=N * STEPS,
    )
    for name in ("linear", "kuramoto")
]
