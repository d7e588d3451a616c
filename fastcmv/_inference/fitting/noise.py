"""Measure the noise of the log-likelihood, and lower it: by a better filter, or more particles."""

import dataclasses
import math

import numpy as np

from fastcmv._engine.options import Options
from fastcmv._inference.fitting.likelihood import Likelihood, OutOfRuns
from fastcmv._numba.arrays import Floats

# The rough cost of a run, by `method` and `qmc`. Costs are not measured, since a clock
# would let one seed give two answers.
_COSTS = {
    ("bootstrap", True): 2.0,
    ("bootstrap", False): 1.0,
    ("guided", True): 10.0,
    ("guided", False): 8.0,
}
_GUIDED_ROW = 2e5  # the fixed cost of guiding a row, in particle-steps
_FEWEST_FOR_QMC = 16  # particles; fewer have no order to speak of
_TRIALS = 3  # runs of each filter; more would choose better, and small fits would notice the cost
_BLOCKS = 12  # stretches of rows; more give a steadier variance, but miss more of their correlation
# Guiding has a high cost for each row, whatever the particles. It is tried if the ESS falls below
# this share of them, and either the noise is high or they are many.
_LOW_ESS = 0.05
_HIGH_NOISE = 0.5
_MANY_PARTICLES = 30_000
_MAX_NUMBERS = 2**22  # in the cloud of each thread


def noise_of(runs: Floats) -> float:
    """The standard deviation of a run's log-likelihood, from a few runs' rows at one point.

    The errors of long stretches of rows are nearly independent, so their variances add up to a
    much steadier estimate than that of the totals.
    """
    runs = runs[np.isfinite(runs).all(axis=1)]
    if len(runs) < 2:
        return math.inf
    starts = np.unique(np.linspace(0, runs.shape[1], _BLOCKS, endpoint=False).astype(int))
    return math.sqrt(np.add.reduceat(runs - runs[0], starts, axis=1).var(axis=0, ddof=1).sum())


def measure_noise(
    likelihood: Likelihood, u: Floats, rng: np.random.Generator, runs: int = _TRIALS
) -> float:
    return noise_of(likelihood.at_each(np.tile(u, (runs, 1)), rng.integers(2**63, size=runs)))


def choose_filter(
    likelihood: Likelihood,
    u: Floats,
    rng: np.random.Generator,
    wanted: float,
    *,
    may_guide: bool = True,
) -> float:
    """Take the filter that is cheapest at ``u`` with the ``wanted`` noise, and return its noise.

    What the user chose is kept.
    """
    problem = likelihood.problem
    n = likelihood.options.n_particles
    best = (math.inf, math.inf, likelihood.options)
    tried: list[Options] = []
    collapses = False
    steps = sum(data.schedule.steps.sum() for data in problem.panel)
    for (method, qmc), cost in _COSTS.items():
        on_a_line = likelihood.components == 1 and any(each.qmc for each in tried[-1:])
        if (method == "guided" and not collapses) or (qmc and n < _FEWEST_FOR_QMC):
            continue
        if on_a_line and not qmc and tried[-1].method == method:  # there qmc always wins
            continue
        try:
            options = problem.options(n, method=method, qmc=qmc)
            if options in tried:
                continue
            likelihood.use(options)
        except ValueError:  # this filter does not go with the model, or with the user's options
            continue
        tried.append(options)
        noise = measure_noise(likelihood, u, rng)
        is_uneven = likelihood.least_ess < max(_LOW_ESS * n, 2)
        collapses |= may_guide and is_uneven and (noise > _HIGH_NOISE or n > _MANY_PARTICLES)
        cost *= n * (noise / wanted) ** 2  # of a step, with as many particles as it needs
        if method == "guided":  # its Newton steps repeat each of a gap's moves
            gap = max(1.0, steps / likelihood.n_rows)
            cost = cost * math.sqrt(gap) + _GUIDED_ROW / gap
        if cost < best[0] or len(tried) == 1:
            best = (cost, noise, options)
        if noise < 1e-6:  # the model has no noise
            break
    likelihood.use(best[2])
    return best[1]


def noise_rate(likelihood: Likelihood) -> float:
    """The noise falls as the number of particles to this power."""
    return 0.9 if likelihood.options.qmc and likelihood.components == 1 else 0.5


def particles_for(likelihood: Likelihood, noise: float, wanted: float) -> float:
    """The number that would turn this ``noise`` into the ``wanted``, within a factor of 8."""
    factor = np.clip(noise / wanted, 1e-3, 1e3) ** (1 / noise_rate(likelihood))
    return likelihood.options.n_particles * float(np.clip(factor, 1 / 8, 8))


def lower_noise(likelihood: Likelihood, u: Floats, rng: np.random.Generator, wanted: float) -> None:
    """Take the best filter at ``u``, and up to 64 times the particles."""
    noise = choose_filter(likelihood, u, rng, wanted)
    for _ in range(2):
        if wanted < noise < math.inf:
            set_particles(likelihood, particles_for(likelihood, noise, 0.7 * wanted))
            noise = measure_noise(likelihood, u, rng)


def set_particles(likelihood: Likelihood, n: float) -> bool:
    """Take about ``n`` particles, as memory and the budget allow, and say if that is a change."""
    options = likelihood.options
    most = max(likelihood.problem.n_particles, _MAX_NUMBERS // likelihood.components)
    n = min(math.ceil(n), most)
    runs = likelihood.reserved + 2 * (2 * len(likelihood.problem.free.labels) + 6)  # two steps
    affordable = (likelihood.budget - likelihood.spent) / runs * likelihood.problem.n_particles
    if n > max(affordable, options.n_particles):
        if affordable < 1.5 * options.n_particles:
            raise OutOfRuns
        n = int(affordable)
    likelihood.use(dataclasses.replace(options, n_particles=n))
    return n != options.n_particles
