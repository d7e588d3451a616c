"""The Monte Carlo error of a run."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastcmv._data.observations import Observations
from fastcmv._engine.options import whole_number
from fastcmv._engine.progress import Progress
from fastcmv._kernels.memory import require_room
from fastcmv._kernels.seeds import Stream, generator, settle_seed, stream_key
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats
from fastcmv._result import Result
from fastcmv._runs.many import run_many
from fastcmv._runs.requests import result_doubles

_LEAST_REPLICATE = 10_000  # below this size, errors may not yet scale as 1 / √N
_MOST_KEPT_PARTICLES = 2**22  # in the results of one call of run_many; more would fill the memory


class StandardErrors(NamedTuple):
    """The Monte Carlo standard error of each estimate, under its name in `Result`."""

    mean: Floats
    var: Floats
    log_mass: Floats
    log_likelihood: float
    records: dict[str, Floats]


def standard_errors(
    model: Model,
    observations: Observations,
    n_particles: int,
    *,
    replicates: int = 32,
    seed: int | None = None,
    progress: Progress = "auto",
    **options: Any,
) -> StandardErrors:
    """The standard errors of `run_filter` with these arguments.

    They are the spread of independent runs, which unlike estimates from one run's genealogy also
    holds when particles interact through ``m``. For a large N the runs have N / ``replicates``
    particles each, and the spread is scaled down, so the cost is that of one run. With ``qmc``
    no such scaling holds, and each run has all N.

    ``model``, ``observations``, ``n_particles``, ``seed`` and ``progress`` are as in `run_filter`.
    """
    n = whole_number(n_particles, "n_particles")
    count = whole_number(replicates, "replicates", 2)
    size = n if options.get("qmc") else min(n, max(n // count, _LEAST_REPLICATE))
    kept = min(size, _MOST_KEPT_PARTICLES // count + 1)
    require_room(count * result_doubles(kept, 1, observations), f"replicates = {count}")
    seeds = generator(stream_key(settle_seed(seed), Stream.KERNEL), 0).integers(2**63, size=count)
    run = {"model": model, "observations": observations, "n_particles": size, **options}
    results = [
        StandardErrors._make(getattr(result, name) for name in StandardErrors._fields)
        for result in replicate(run, seeds.tolist(), progress)
    ]

    def error(values: list[Any]) -> Any:
        return np.std(values, axis=0, ddof=1) * math.sqrt(size / n)

    plain = (
        error([getattr(each, name) for each in results]) for name in StandardErrors._fields[:4]
    )
    records = {name: error([each.records[name] for each in results]) for name in results[0].records}
    return StandardErrors._make([*plain, records])


def replicate(run: dict[str, Any], seeds: list[int], progress: Progress) -> Iterator[Result]:
    """One run for each seed, made a few at a time, since each result holds its last cloud."""
    at_once = max(1, _MOST_KEPT_PARTICLES // run["n_particles"])
    for first in range(0, len(seeds), at_once):
        runs = [run | {"seed": seed} for seed in seeds[first : first + at_once]]
        yield from run_many(runs, progress=progress)
