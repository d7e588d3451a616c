"""Whole fits and posteriors, beside an earlier fastcmv (``--baseline``) and pypomp.

The answers are exact log-likelihoods at the estimates, or posterior means. A posterior's time is
that of one effective draw of its worst parameter.
"""

import functools
import json
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np

import fastcmv as fc

from . import Comparison, Job, Timed, Unavailable, _volatility, folder
from .users import seir

SEIR_START = {
    "r0": 12.0,
    "amp": 0.1,
    "onset": 1.5,
    "recovery": 1.0,
    "rho": 0.3,
    "size": 10.0,
    "noise": 0.15,
    "imports": 5.0,
    "s0": 0.08,
}
SEIR_BOUNDS = dict.fromkeys(SEIR_START, (0, None))
SEIR_BOUNDS |= {"r0": (1, 60), "amp": (0, 1), "rho": (0, 1), "s0": (0, 0.3)}
CHOLERA_GOAL = -3752.0
CHOLERA_RUNS = 2000
PATIENCE = 11  # pypomp is stopped after so many times fastcmv's time
_cholera_seconds = []


def nile():
    """Two variances, on five seeds. The answer is the mean exact log-likelihood."""
    from statsmodels.datasets import nile

    flow = nile.load().data["volume"].to_numpy()[1:]
    data = fc.Observations.from_samples(flow, np.arange(1, 100), t0=0)
    model = fc.Model(
        transition=lambda x, z, p: x + np.sqrt(p.q) * z,
        log_density=lambda x, y, p: fc.logpdf.normal(y, x, np.sqrt(p.h)),
        initial=lambda rng, n, p: rng.normal(1120, np.sqrt(p.h), n),
        params={"q": 500.0, "h": 5000.0},
    )

    def kalman(q, h):
        mean = 1120.0
        var = h
        total = 0.0
        for y in flow:
            spread = var + q + h
            total -= ((y - mean) ** 2 / spread + np.log(2 * np.pi * spread)) / 2
            mean = y - h / spread * (y - mean)
            var = h - h * h / spread
        return total

    def job(warming=False):
        bounds = {"q": (0, None), "h": (0, None)}
        fits = [fc.fit(model, data, 1000, bounds, seed=seed) for seed in range(1 if warming else 5)]
        return np.mean([kalman(**fit.params) for fit in fits])

    return job


def volatility():
    """Three parameters. The answer is the estimate, in units of about a standard error."""
    model = _volatility.model().with_params(phi=0.9, sigma=0.3, beta=1.0)
    data = fc.Observations.from_samples(_volatility.returns())
    bounds = {"phi": (0, 1), "sigma": (0, None), "beta": (0, None)}

    def job(warming=False):
        part = fc.Observations.from_samples(_volatility.returns()[:50]) if warming else data
        fit = fc.fit(model, part, 1000, bounds, seed=1)
        return (np.array([*fit.params.values()]) / [0.01, 0.03, 0.07]).tolist()

    return job


def posterior():
    """The answer is the draws."""
    from scipy import stats

    model = _volatility.model()
    data = fc.Observations.from_samples(_volatility.returns())
    priors = {
        "phi": stats.uniform(0, 1),
        "sigma": stats.lognorm(1, scale=np.exp(-2)),
        "beta": stats.lognorm(1),
    }

    def job(warming=False):
        size = {"tune": 4, "draws": 4} if warming else {"tune": 500, "draws": 1000}
        draws = fc.sample_posterior(model, data, 1000, priors, seed=1, **size).draws
        return [values.tolist() for values in draws.values()]

    return job


def timed(name: str) -> Job:
    """One of the three above, compiled beforehand."""
    job = globals()[name]()

    def run(warming=False):
        with warnings.catch_warnings(action="ignore"):
            began = time.perf_counter()
            return Timed(job(warming), time.perf_counter() - began)

    run(warming=True)
    return run


def in_baseline(name: str) -> Job:
    """The same job, in a process that has imported the other checkout's fastcmv. It runs once."""
    paths = [str(folder("FASTCMV_BASELINE")), str(Path(__file__).parents[3])]
    script = (
        "import json, sys; sys.path.insert(0, sys.argv[1]); import fastcmv; "
        "sys.path[0] = sys.argv[2]; from asv_benchmarks.benchmarks.workloads import fitting; "
        "print(json.dumps(fitting.timed(sys.argv[3])()))"
    )
    command = [sys.executable, "-c", script, *paths, name]
    return functools.cache(lambda: Timed(*json.loads(subprocess.check_output(command))))


def by_effective_draw(setup, name: str) -> Job:
    from fastcmv._inference.fitting.diagnostics import effective_sample_size

    job = setup(name)

    def run():
        draws, seconds = job()
        draws = np.array(draws)
        medians = np.median(draws, axis=(1, 2)) / [0.01, 0.03, 0.07]
        return Timed(medians, seconds / min(map(effective_sample_size, draws)))

    return run


def seir_with_intervals() -> Job:
    model = seir.model().with_params(**SEIR_START)
    data = fc.Observations.from_samples(seir.reports(), np.arange(1, seir.WEEKS + 1), t0=0)
    options = {"dt": seir.DT, "inputs": seir.INPUTS, "seed": 1}
    with warnings.catch_warnings(action="ignore"):
        fc.fit(model, data, 1000, SEIR_BOUNDS, max_runs=20, **options)

    def job():
        began = time.perf_counter()
        fit = fc.fit(model, data, 1000, SEIR_BOUNDS, **options)
        print(f"  in {time.perf_counter() - began:.1f} s: {fit}\n  {fit.intervals()}")
        return fit.log_likelihood

    return job


def cholera() -> Job:
    """The answer is whether the estimate reaches the goal, by an untimed run of 10^5 particles."""
    try:
        from examples import cholera

        data, inputs = cholera.read()
    except (ImportError, SystemExit) as reason:
        raise Unavailable(str(reason)) from None
    options = {"dt": cholera.DT, "inputs": inputs, "seed": 1}

    def fit(max_runs):
        with warnings.catch_warnings(action="ignore"):
            return fc.fit(cholera.MODEL, data, 500, cholera.BOUNDS, max_runs=max_runs, **options)

    def job():
        began = time.perf_counter()
        model = fit(CHOLERA_RUNS).model
        _cholera_seconds.append(time.perf_counter() - began)
        reached = fc.run_filter(model, data, 100_000, method="bootstrap", **options).log_likelihood
        print(f"  fastcmv reached {reached:.1f} in {_cholera_seconds[-1]:.1f} s")
        return Timed(float(reached > CHOLERA_GOAL), _cholera_seconds[-1])

    fit(20)
    return job


def cholera_with_pypomp() -> Job:
    """Iterated filtering from the same start. If it is stopped, the ratio is a lower bound."""
    import jax

    from examples.cholera import START

    renamed = {"gamma": "recovery", "epsilon": "waning", "m": "mortality", "beta_trend": "trend"}
    start = {k: START[v] for k, v in (renamed | {"sigma": "noise", "tau": "tau"}).items()}
    start |= {f"bs{i}": float(v) for i, v in enumerate(START["transmission"], 1)}
    start |= {f"omegas{i}": float(v) for i, v in enumerate(START["reservoir"], 1)}
    with jax.enable_x64(False):
        import pypomp

        model = pypomp.models.dhaka()
        theta = pypomp.PompParameters(model.theta[0] | start)
        steps = {name: 0.02 * (name in start) for name in model.theta[0]}

    def iterate(number, **given):
        """Five iterations of 1000 particles. The steps are halved in every fifty."""
        cooled = {name: step * 0.5 ** (number / 10) for name, step in steps.items()}
        model.mif(J=1000, M=5, rw_sd=pypomp.RWSigma(cooled), key=jax.random.key(number), **given)

    def job():
        seconds = 0.0
        reached = -np.inf
        number = 0
        with jax.enable_x64(False):
            iterate(0, theta=theta)  # compiles
            while reached < CHOLERA_GOAL and seconds < PATIENCE * _cholera_seconds[-1]:
                began = time.perf_counter()
                iterate(number, **({} if number else {"theta": theta}))
                seconds += time.perf_counter() - began
                number += 1
                if number % 4 == 0 or seconds >= PATIENCE * _cholera_seconds[-1]:
                    model.pfilter(J=5000, key=jax.random.key(number))
                    reached = float(model.results()["logLik"].iloc[-1])
        state = "reached" if reached > CHOLERA_GOAL else "was stopped, so the ratio is higher, at"
        print(f"  pypomp {state} {reached:.1f} after {5 * number} iterations, {seconds:.0f} s")
        return Timed(1.0, seconds)

    return job


def _beside_baseline(label, name, tolerance, wrap=lambda setup, name: setup(name)) -> Comparison:
    peers = {"baseline": functools.partial(wrap, in_baseline, name)}
    return Comparison(label, functools.partial(wrap, timed, name), peers, tolerance, warm_up=False)


COMPARISONS = [
    _beside_baseline("fitting, Nile", "nile", 0.05),
    _beside_baseline("fitting, volatility", "volatility", 0.7),
    _beside_baseline("fitting, an effective draw", "posterior", 0.5, by_effective_draw),
    Comparison("fitting, SEIR with intervals", seir_with_intervals, {}, 0.0, warm_up=False),
    Comparison("fitting, cholera", cholera, {"pypomp": cholera_with_pypomp}, 0.0, warm_up=False),
]
