"""A forecast for a model that reads the data to come: an average over simulated futures.

Each future starts its true state from one of the filter's particles, and makes its own data, which
go on at the average spacing of the data so far. If the model reads the filter, each future has a
small one of its own. The mean of those filters is the law given the data so far, with less noise
than the true states alone would give it.
"""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from fastcmv._cloud import Cloud
from fastcmv._compiler.frame import Scope, Slot
from fastcmv._data.schedule import Schedule
from fastcmv._engine.bound_model import flat_params
from fastcmv._engine.cloud import Snapshot
from fastcmv._engine.engine import Engine
from fastcmv._engine.parts import RunParts
from fastcmv._engine.population.choice import DEFAULT_MEMBERS, MEMBERS
from fastcmv._engine.population.members import CloudTerms, take_terms
from fastcmv._engine.run import VALUES, Run
from fastcmv._errors import ModelError
from fastcmv._kernels.memory import require_room
from fastcmv._kernels.random import Purpose, random_words, unit_interval
from fastcmv._kernels.seeds import Stream, generator, stream_key
from fastcmv._measure.particles import Particles, write_tiles
from fastcmv._numba.arrays import Floats, Floats3, Integers, Integers1, Integers2, aligned_zeros
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Struct
from fastcmv._result import Result
from fastcmv._runs.batch import Batch
from fastcmv._runs.forecast import Outlook
from fastcmv._runs.simulator import (
    Experiment,
    Simulator,
    every_step,
    joined_result,
    last_of_each,
    run_paths,
)

# The most particles in a future's filter, or members in its population. Their terms err by about
# the inverse of this, and the time grows in proportion.
_SMALL_CLOUD = 1024
# The particles kept of each future's filter at a row, for the records. More would add little to the
# accuracy, which the number of futures then limits.
_MOST_KEPT = 32
_POOL_DOUBLES = 2**25  # fewer are kept where they would take more memory than this


def _future_rows(outlook: Outlook) -> tuple[Schedule, Integers, float | None]:
    """The schedule of the data to come, its rows that were asked for, and the longest step."""
    model = outlook.model
    clock = outlook.clock
    gaps = outlook.snapshot.row - (clock.kind == "path" or not clock.explicit_t0)
    spacing = (clock.time - clock.start) / max(gaps, 1)
    dt = outlook.options.dt
    if dt and spacing and not (model.discrete or model.reset):
        dt = min(dt, spacing * (1 + 1e-9))
    asked = outlook.schedule(dataclasses.replace(outlook.options, dt=dt))
    if model.reset:  # a sample in between would change what the next one counts
        return asked, np.arange(len(asked.times)), dt
    fine, asked_rows = every_step(asked)
    wanted = last_of_each(asked_rows)
    is_kept = np.ones(len(fine.times), bool)
    # With common noise, a term for each particle is known only where the path is observed.
    by_particle = any(term.per_particle for term in model.measure.values())
    if spacing and not (by_particle and model.has("common_diffusion")):
        half_steps = np.diff(fine.times, prepend=clock.time) / 2
        is_kept = np.diff((fine.times - clock.time + half_steps) // spacing, prepend=0) > 0
        is_kept[wanted] = True
    segments = np.append(0, fine.segments[1:][is_kept])
    schedule = fine._replace(times=fine.times[is_kept], segments=segments, index=asked.index)
    return schedule, np.cumsum(is_kept)[wanted] - 1, dt


def have_data_before_the_end(outlook: Outlook) -> bool:
    """Whether any future data could reach the model, or one of the records."""
    schedule = _future_rows(outlook)[0]
    records_read = any(term.names("m", "y") for term in outlook.options.record.values())
    can_simulate = outlook.model.has("sample") or not outlook.model.has("log_density")
    if len(schedule.times) > 1 and not can_simulate:
        raise ModelError(
            "the model reads the data to come, through m or y, so a forecast beyond the next "
            "sample must simulate them: give the model sample=, which draws y given x"
        )
    return len(schedule.times) > 1 or (records_read and can_simulate)


def average(outlook: Outlook) -> tuple[Result, Floats]:
    """The forecast, and each future's observations. The snapshot is that of the whole cloud."""
    snapshot = outlook.snapshot
    schedule, wanted, dt = _future_rows(outlook)
    experiment = _experiment(outlook, schedule, dt)
    n_paths = outlook.n_paths
    width = 2 * snapshot.x[0].size + 8.0  # about: the numbers kept of one particle
    affordable = _POOL_DOUBLES / (n_paths * len(wanted) * width)
    kept = math.ceil(min(_MOST_KEPT, len(snapshot.x) / n_paths, affordable))
    what = f"a forecast of n_paths = {n_paths} at {len(wanted)} times"
    require_room(2 * n_paths * len(wanted) * width * (kept + 1), what)
    simulator, batches = run_paths(
        experiment,
        n_paths,
        functools.partial(_start_futures, snapshot, snapshot.cloud().weights.cumsum()),
        _FutureSimulator.collect,
        functools.partial(_FutureSimulator, wanted=wanted, kept=kept),
    )
    y, tables, pool = map(np.concatenate, zip(*batches, strict=True))
    engine = simulator.leader
    inputs = schedule.inputs[schedule.segments[1:][wanted]]
    times = schedule.times[wanted]
    records, final = _records_of_pool(outlook, engine, pool, times, inputs)

    d = engine.particles.components
    shape = (len(wanted), *engine.particles.shape)
    means = tables[:, VALUES : VALUES + d]
    variances = tables[:, VALUES + d : VALUES + 2 * d]
    no_rows = np.zeros(len(wanted), bool)
    result = dataclasses.replace(
        joined_result(engine, tables[:1], times),
        mean=means.mean(axis=0).T.reshape(shape),
        var=(variances.mean(axis=0) + means.var(axis=0)).T.reshape(shape),
        ess=np.full(len(wanted), float(n_paths)),
        resampled=no_rows,
        guided=no_rows,
        jittered=no_rows,
        log_mass=np.full(len(wanted), snapshot.log_mass),
        log_likelihood=snapshot.log_likelihood,
        records=records,
        final=final,
        seed=outlook.seed,
        index=schedule.index,
    )
    return result, y.reshape(n_paths, len(wanted), *engine.bound.observed)


def _experiment(outlook: Outlook, schedule: Schedule, dt: float | None) -> Experiment:
    options = outlook.options
    snapshot = outlook.snapshot
    layout = outlook.layout._replace(has_holes=False)
    is_crowded = MEMBERS in snapshot.attached or (
        outlook.model.population and outlook.model.has("common_diffusion") and options.n_members
    )
    n = min(options.n_particles, DEFAULT_MEMBERS if is_crowded else _SMALL_CLOUD)
    true_members = options.n_members or (DEFAULT_MEMBERS if is_crowded else n)
    small = dataclasses.replace(options, n_particles=n, dt=dt, record={}, qmc=False)
    seed = stream_key(outlook.seed, Stream.FORECAST) % 2**63
    return Experiment(outlook.model, small, layout, schedule, seed, outlook.progress, true_members)


# The starts of the futures


def _start_futures(snapshot: Snapshot, levels: Floats, simulator: Any, first: int) -> None:
    """``levels`` is the running sum of the snapshot's weights."""
    paths = simulator.paths
    rng = generator(simulator.experiment.seed, first)
    x = snapshot.x.reshape(len(snapshot.x), -1)

    def choose(*shape: int) -> Integers:
        """One particle from each of so many strata of the cloud, as the last axis is long."""
        points = (np.arange(shape[-1]) + rng.random(shape)) * (levels[-1] / shape[-1])
        return np.searchsorted(levels[:-1], rng.permuted(points, axis=-1), "right")

    def members_of(batch: Batch, chosen: Integers) -> Floats:
        """Laid out as the batch holds them."""
        count, rows, size = batch.members.shape
        others = size // x.shape[1]
        if MEMBERS in snapshot.attached:
            states = snapshot.attached[MEMBERS][chosen].reshape(count, rows, -1, x.shape[1])
            if not batch.members_attached:  # the true state is the first of its own
                states = np.concatenate([x[chosen][:, :, None], states], axis=2)
        elif MEMBERS in snapshot.memory:
            cloud = np.reshape(snapshot.memory[MEMBERS], (x.shape[1], -1)).T
            picks = [rng.choice(len(cloud), others, replace=False) for _ in range(count)]
            states = cloud[np.array(picks)][:, None]
        else:  # so far the cloud has been the population
            states = x[choose(count, rows, others)]
        states = states if batch.members_attached else states.swapaxes(2, 3)
        return states.reshape(batch.members.shape)

    simulator.pool.filled = 0
    for batch in dict.fromkeys([paths.truths, paths.filters]):
        count, n, _ = batch.x.shape
        chosen = choose(count, n) if n > 1 else choose(count)[:, None]
        batch.x[:] = x[chosen]
        batch.log_weights[:] = 0.0
        batch.equal[:] = True
        batch.log_total = math.log(n)
        batch.latest = np.array(snapshot.latest, float)
        batch.first_row = snapshot.row
        if batch.members.size:
            batch.members[:] = members_of(batch, chosen)


# A few particles of each future, pooled into one cloud for each row


class _Pool(Struct):
    is_wanted: Integers1  # for each row of the run
    terms: Integers2  # for each number in `m`: whether it differs by particle, and its offset
    kept: Floats3  # for each path and row wanted: particles, each with its x, m and y
    filled: int

    def plug_in(self, parts: RunParts) -> None:
        slots = parts.bound.terms.measure.values()
        numbers = [(slot.varies, slot.offset + i) for slot in slots for i in range(slot.size)]
        self.terms = np.array(numbers, np.int64).reshape(-1, 2)
        parts.at_row.append(functools.partial(_keep_particles, self))


@kernel
def _keep_particles(pool: _Pool, run: Run) -> None:
    """Choose by systematic resampling, so that those kept weigh alike."""
    if not pool.is_wanted[run.row]:
        return
    particles = run.particles
    scope = particles.scope
    kept = pool.kept[pool.filled]
    pool.filled += 1
    offset = unit_interval(random_words(scope.key, Purpose.RESAMPLE.value, scope.row, -1, 0)[0])
    particle = 0
    level = math.exp(particles.log_weights[0] - particles.log_total)
    for k in range(len(kept)):
        while level <= (k + offset) / len(kept) and particle + 1 < particles.n:
            particle += 1
            level += math.exp(particles.log_weights[particle] - particles.log_total)
        _write_particle(kept[k], pool, particles, particle)


@inlined
def _write_particle(out: Floats, pool: _Pool, particles: Particles, particle: int) -> None:
    _, d, size = particles.x.shape
    tile, lane = divmod(particle, size)
    for component in range(d):
        out[component] = particles.x[tile, component, lane]
    for i in range(len(pool.terms)):
        at = pool.terms[i, 1]
        out[d + i] = (
            particles.local[tile, at, lane] if pool.terms[i, 0] else particles.scope.values[at]
        )
    for channel in range(particles.scope.latest.size):
        out[d + len(pool.terms) + channel] = particles.scope.latest[channel]


class _FutureSimulator(Simulator):
    def __init__(self, experiment: Experiment, count: int, wanted: Integers, kept: int) -> None:
        self.pool = pool = _Pool()
        super().__init__(experiment, count, pool.plug_in)
        self._wanted = wanted
        leader = self.leader
        is_wanted = np.zeros(len(leader.run.data), np.int64)
        is_wanted[wanted if self.lender else self.kept[wanted]] = True
        pool.is_wanted = is_wanted
        width = leader.particles.components + len(pool.terms) + leader.bound.channels
        pool.kept = np.empty((count * len(wanted), min(kept, leader.particles.n), width))

    def collect(self) -> tuple[Floats, Floats, Floats]:
        """For each path of the batch: its observations, its table and its particles."""
        data, _, tables = self.tables()
        if not self.paths.on_samples:
            data = self.paths.truths.latest + data.cumsum(axis=1)
        kept = self.pool.kept[: self.pool.filled]
        kept = kept.reshape(len(data), -1, *kept.shape[1:]).copy()
        return data[:, self._wanted], tables[:, :, self._wanted], kept


def _records_of_pool(
    outlook: Outlook, engine: Engine, pool: Floats, times: Floats, inputs: Floats
) -> tuple[dict[str, Floats], Cloud]:
    """The records at each time, and the last cloud. A particle brings its own ``m`` and ``y``."""
    d = engine.particles.components
    cloud = Particles(len(pool) * pool.shape[2], engine.particles.shape)
    rows = (pool[:, row].reshape(cloud.n, -1) for row in range(len(times)))
    cloud.write(0, pool[:, 0].reshape(cloud.n, -1)[:, :d])
    planner = engine.bound.terms.for_cloud(cloud)
    for name, slot in engine.bound.terms.measure.items():
        planner.measure[name] = planner.reserve_local(slot.shape)
    planner.data = engine.bound.data_in_scope(engine.bound.observed)
    planner.data["y"] = planner.reserve_local(engine.bound.observed)
    slots: dict[str, Slot] = {
        name: planner.add_term(f"record[{name!r}]", term)
        for name, term in outlook.options.record.items()
    }
    scope = Scope(params=flat_params(outlook.model), values=aligned_zeros(planner.values))
    terms = CloudTerms(planner, scope, planner.local_rows)
    values = np.empty((len(times), planner.values))
    for row, particles in enumerate(rows):
        cloud.write(0, particles[:, :d])
        write_tiles(cloud.local, 0, particles[:, d:])
        scope.now = times[row]
        scope.inputs_now = inputs[row]
        take_terms(terms)
        values[row] = scope.values
    final = cloud.states(copy=True)
    final.reshape(cloud.n, d)[:, list(outlook.model.reset)] = 0.0
    records = {k: values[:, slot.span].reshape(-1, *slot.shape) for k, slot in slots.items()}
    return records, Cloud._adopt(final, None)
