"""What method="auto" costs a healthy run, and guided rows beside the guided filter of `particles`.

That filter is handed the optimal proposal. Ours finds it, and keeps 2% of plain moves, so at
equal N the two have the same error in the log-likelihood.
"""

import functools

import numpy as np
from scipy import stats

import fastcmv as fc
from asv_benchmarks.benchmarks.workloads import Comparison, Job, in_particles

D = 20
KEPT = 0.9  # of the state, at each move
NOISE = 0.1
SHARP_ROWS = 100
HEALTHY_ROWS = 1000


def autoregression(d: int, noise: float, rows: int) -> tuple[fc.Model, fc.Observations]:
    model = fc.Model(
        transition=lambda x, z: KEPT * x + z,
        log_density=lambda x, y: fc.logpdf.normal(y, x, noise),
        sample=lambda x, rng: x + noise * rng.normal(0.0, 1.0, d),
        initial=stats.norm(np.zeros(d)),
    )
    return model, fc.simulate(model, rows - 1, seed=1).observations


def ours(d: int, noise: float, rows: int, n: int, method: str) -> Job:
    model, data = autoregression(d, noise, rows)
    return lambda: fc.run_filter(model, data, n, method=method, seed=1).log_likelihood


def with_particles(n: int) -> Job:
    data = autoregression(D, NOISE, SHARP_ROWS)[1]
    return in_particles("guided.py", data.values, n, KEPT, NOISE)


COMPARISONS = [
    *(
        Comparison(
            f"guided, a healthy run under auto, N = {n}",
            functools.partial(ours, 1, 4.0, HEALTHY_ROWS, n, "auto"),
            {"bootstrap": functools.partial(ours, 1, 4.0, HEALTHY_ROWS, n, "bootstrap")},
            tolerance=0,
            items=n * HEALTHY_ROWS,
        )
        for n in (1000, 100_000)
    ),
    *(
        Comparison(
            f"guided, 20 sharp sensors, N = {n}",
            functools.partial(ours, D, NOISE, SHARP_ROWS, n, "guided"),
            {"particles": functools.partial(with_particles, n)},
            tolerance=30 / n**0.5,
            items=n * SHARP_ROWS,
        )
        for n in (1000, 20_000)
    ),
]
