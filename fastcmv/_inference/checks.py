"""Whether to trust a run: its Monte Carlo error, and whether the model fits the data."""

import math
from typing import Any, NamedTuple, cast

import numpy as np

from fastcmv._compiler.binding import Bound
from fastcmv._data.observations import Observations
from fastcmv._engine.build import Builder
from fastcmv._engine.cloud import draw_particles
from fastcmv._engine.coefficients import loop_address
from fastcmv._engine.diagnosis import warn_of_collapse
from fastcmv._engine.engine import Engine
from fastcmv._engine.options import Options, whole_number
from fastcmv._engine.progress import Progress, check_progress
from fastcmv._errors import ModelError
from fastcmv._inference.predictive import Predicting, predict_and_sweep
from fastcmv._kernels.seeds import Stream, generator, settle_seed, stream_key
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats
from fastcmv._numba.structs import address_of
from fastcmv._runs.many import run_many
from fastcmv._runs.replay import plan_run

_LEAST_REPLICATE = 10_000  # below this size, errors may not yet scale as 1 / √N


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
    particles each, and the spread is scaled down, so the cost is that of one run.
    """
    n, count = whole_number(n_particles, "n_particles"), whole_number(replicates, "replicates", 2)
    size = min(n, max(n // count, _LEAST_REPLICATE))
    seeds = generator(stream_key(settle_seed(seed), Stream.KERNEL), 0).integers(2**63, size=count)
    runs = [(model, observations, size, {**options, "seed": each}) for each in seeds.tolist()]
    results = run_many(runs, progress=progress)

    def error(values: list[Any]) -> Any:
        return np.std(values, axis=0, ddof=1) * math.sqrt(size / n)

    plain = (
        error([getattr(each, name) for each in results]) for name in StandardErrors._fields[:4]
    )
    records = {name: error([each.records[name] for each in results]) for name in results[0].records}
    return StandardErrors._make([*plain, records])


def innovations(
    model: Model,
    observations: Observations,
    n_particles: int,
    *,
    seed: int | None = None,
    inputs: Any = None,
    progress: Progress = "auto",
    **options: Any,
) -> Floats:
    """Each sample or increment as a normal score: Φ⁻¹ of its predictive distribution function.

    If the model is right, each channel's scores are independent standard normals, whatever the law
    of the data. They have the shape of the samples or increments, and are NaN where those are.
    Samples need the model's ``sample``. The options are `run_filter`'s.
    """
    from scipy.special import ndtri

    check_progress(progress)
    checked, seed = Options.checked(model, n_particles, **options), settle_seed(seed)
    schedule, clock = plan_run(model, observations, checked, inputs)
    key, observed = stream_key(seed, Stream.FILTER), () if clock.flat else (clock.n_channels,)
    particles = draw_particles(model, checked.n_particles, key)
    builder = Builder(model, particles, checked, clock.input_shapes)
    predictor = _predictor(builder, clock.kind, observed)
    engine = Engine(builder, clock.kind, observed, key, seed, Predicting)
    engine.load(schedule)
    run = cast(Predicting, engine.run)
    if model.has("common_diffusion") and run.path.carry.size:
        raise ValueError("with common_diffusion, innovations need one step a gap: leave out dt")
    run.plain_sweep, run.sweep = run.sweep, address_of(predict_and_sweep, Predicting._numba_type_)
    run.predictor, run.separate = loop_address((predictor,), particles.tile_size), True
    run.by_tile = np.zeros((particles.tiles, clock.n_channels, 2))
    run.tails = np.zeros((*schedule.data.shape, 2))
    engine.walk(progress)
    warn_of_collapse(engine.result(None), checked.n_particles, checked.resample is not None)

    below, above = np.moveaxis(run.tails, -1, 0)
    if clock.kind == "samples":  # ties are broken at random, and N draws resolve only so much
        tie = np.maximum(1 - below - above, 0) + 1 / checked.n_particles
        part = generator(stream_key(seed, Stream.KERNEL), 0).random(tie.shape)
        below, above = below + part * tie, above + (1 - part) * tie
    with np.errstate(invalid="ignore"):
        scores = np.copysign(ndtri(np.minimum(below, above) / (below + above)), below - above)
    scores[np.isnan(schedule.data)] = np.nan
    return scores[clock.kind == "path" :].reshape(-1, *observed)


def _predictor(builder: Builder, kind: str, observed: tuple[int, ...]) -> Bound:
    if builder.model.cells is not None or builder.options.scheme != "euler":
        raise ValueError("innovations are for the default scheme, and for models without cells")
    parts, channels = builder.parts(observed), math.prod(observed)
    part = parts.sample(channels) if kind == "samples" else parts.sensor(channels)
    if not isinstance(part, Bound):
        needed = "sample=, which draws y given x" if kind == "samples" else "a sensor function"
        raise ModelError(f"innovations need a model with {needed}")
    return part
