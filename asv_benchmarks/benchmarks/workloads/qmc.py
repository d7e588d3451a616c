"""Quasi-random particles beside independent ones, by variance times seconds.

Each job here reports the seconds that it would need for one and the same variance, so a ratio is
the gain in variance times seconds. The variance of independent particles falls as 1 / N.
"""

import functools
import statistics
import time
from typing import Any, NamedTuple

import numpy as np

import fastcmv as fc

from . import Comparison, Job, Timed, _volatility, engine, in_particles
from ._peers import DT, PEERS
from ._qmc_models import PROBLEMS, STEPS

RUNS = 20  # for each variance
TARGET = 1e-5  # the root mean squared error to reach
_problem = functools.cache(lambda name: PROBLEMS[name]())


class Spread(NamedTuple):
    """Of independent runs."""

    log_likelihood: float  # the average
    variances: dict[str, float]  # that of the mean is averaged over the times and components
    seconds: float  # of one run


def timed_runs(count: int, *arguments: Any, **options: Any) -> tuple[list["fc.Result"], float]:
    """The results of so many seeds, without their clouds, and the median time of one."""
    results = []
    seconds = []
    for seed in range(count):
        began = time.perf_counter()
        result = fc.run_filter(*arguments, seed=seed, **options)
        seconds.append(time.perf_counter() - began)
        result.final = None
        results.append(result)
    return results, statistics.median(seconds)


@functools.cache
def spread(name: str, n: int, qmc: bool) -> Spread:
    results, seconds = timed_runs(RUNS if n > 1000 else 10 * RUNS, *_problem(name), n, qmc=qmc)
    variances = {
        of: float(np.var([getattr(each, of) for each in results], axis=0, ddof=1).mean())
        for of in ("mean", "log_likelihood")
    }
    return Spread(np.mean([each.log_likelihood for each in results]), variances, seconds)


def for_equal_variance(name: str, n: int, of: str, qmc: bool) -> Job:
    own = spread(name, n, qmc)
    ratio = own.variances[of] / spread(name, n, True).variances[of]
    return lambda: Timed(own.log_likelihood, own.seconds * ratio)


def gain(name: str, n: int, of: str) -> Comparison:
    return Comparison(
        f"qmc, {name}, N = {n}, {of}",
        functools.partial(for_equal_variance, name, n, of, True),
        {"plain": functools.partial(for_equal_variance, name, n, of, False)},
        tolerance=15 / n**0.5,
        warm_up=False,
        group=f"qmc gains at N = {n}",
    )


# The quasi-Monte Carlo filter of `particles`

PEER_N = 2**14


@functools.cache
def particles_spread() -> Spread:
    y = _volatility.returns()[:STEPS]
    answers, seconds = in_particles("sqmc.py", y, PEER_N, _volatility.PARAMS, RUNS)()
    return Spread(np.mean(answers), {"log_likelihood": np.var(answers, ddof=1)}, seconds)


def beside_particles(with_variance: bool) -> Job:
    theirs = particles_spread()
    ours = spread("volatility", PEER_N, True)
    ratio = theirs.variances["log_likelihood"] / ours.variances["log_likelihood"]
    return lambda: Timed(theirs.log_likelihood, theirs.seconds * (ratio if with_variance else 1))


# A step's time


def steps(n: int, qmc: bool) -> Job:
    model, _ = _problem("a nonlinear sensor")
    observations = fc.Observations.from_increments(engine.INCREMENTS[:20], dt=DT)

    def job() -> Timed:
        live = fc.Filter(model, n, seed=1, qmc=qmc)  # the initial draw is no part of a step
        began = time.perf_counter()
        answer = live.update(observations).mean[-1]
        return Timed(answer, time.perf_counter() - began)

    return job


# The time to reach an error, on the workload "linear"


def _increments() -> "fc.Observations":
    return fc.Observations.from_increments(engine.INCREMENTS, dt=DT)


@functools.cache
def error_and_seconds(n: int, qmc: bool) -> tuple[float, float]:
    """Of the last mean, against the exact filter. Like the peers, plain runs never resample."""
    observations = _increments()
    same = fc.models.LinearGaussian(a=-1.0, abar=0.5, s1=0.6, s2=0.3, cbar=-0.2, m0=1.0)
    options = {"qmc": True} if qmc else {"resample": None}
    results, seconds = timed_runs(RUNS, engine.model("linear"), observations, n, **options)
    errors = [each.mean[-1] - same.exact(observations).mean[-1] for each in results]
    return float(np.sqrt(np.mean(np.square(errors)))), seconds


@functools.cache
def unit_variance() -> float:
    """N times the variance of independent particles: the peers run that same algorithm."""
    return statistics.mean(n * error_and_seconds(n, False)[0] ** 2 for n in 2 ** np.arange(10, 16))


@functools.cache
def measured(peer: str) -> Timed:
    """The last mean with 2^20 particles, and the whole run's seconds for each of them."""
    job = engine.peer(PEERS[peer], "linear") if peer in PEERS else engine.ours("linear")
    seconds = []
    for _ in range(2):  # the first may compile
        began = time.perf_counter()
        answer = job()
        seconds.append(time.perf_counter() - began)
    return Timed(answer, min(seconds) / engine.N)


def seconds_to_reach(error: Any, peer: str) -> Any:
    """Extrapolated from the speed at 2^20 particles."""
    return measured(peer).seconds * unit_variance() / error**2


def reach_target() -> Job:
    sizes = (2**power for power in range(12, 21))
    n = next(n for n in sizes if error_and_seconds(n, True)[0] <= TARGET)
    answer = fc.run_filter(engine.model("linear"), _increments(), n, qmc=True).mean[-1]
    return lambda: Timed(answer, error_and_seconds(n, True)[1])


def extrapolated(peer: str) -> Job:
    timed = Timed(measured(peer).answer, seconds_to_reach(TARGET, peer))
    return lambda: timed


COMPARISONS = [
    *(
        gain(name, n, of)
        for n in (2**16, 100)
        for name in PROBLEMS
        for of in ("mean", "log_likelihood")
    ),
    *(
        Comparison(
            f"qmc beside particles, {what}",
            functools.partial(for_equal_variance, "volatility", PEER_N, "log_likelihood", True),
            {"particles": functools.partial(beside_particles, with_variance)},
            tolerance=1e-3,
            warm_up=False,
        )
        for what, with_variance in (("seconds", False), ("variance x seconds", True))
    ),
    *(
        Comparison(
            f"qmc, one particle's step, N = 10^{power}",
            functools.partial(steps, 10**power, True),
            {"plain": functools.partial(steps, 10**power, False)},
            tolerance=0.03,
            items=20 * 10**power,
        )
        for power in range(4, 8)
    ),
    Comparison(
        "qmc, time to reach an error of 1e-5",
        reach_target,
        {
            f"{peer} (extrapolated)": functools.partial(extrapolated, peer)
            for peer in ("plain", "C", "JAX")
        },
        tolerance=0.005,
        warm_up=False,
    ),
]
