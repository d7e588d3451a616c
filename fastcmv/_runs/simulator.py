"""Drive true states, each beside the filter that it reads: one alone, or many side by side."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fastcmv._compiler.frame import Slot
from fastcmv._compiler.names import by_name
from fastcmv._data.observations import running_sum
from fastcmv._data.schedule import Schedule
from fastcmv._engine.bound_model import DataLayout, size_of
from fastcmv._engine.diagnosis import warn_of_collapse
from fastcmv._engine.engine import Engine
from fastcmv._engine.options import Options
from fastcmv._engine.parts import Plugin, has_substeps, steps_by_row
from fastcmv._engine.population.choice import own_cloud_serves
from fastcmv._engine.progress import Progress, next_slice, progress_bar
from fastcmv._engine.run import LOG_LIKELIHOOD
from fastcmv._engine.step import step
from fastcmv._errors import FilterError, ModelError
from fastcmv._kernels.memory import room_for
from fastcmv._kernels.rows import copy
from fastcmv._kernels.seeds import Stream, stream_key
from fastcmv._measure.planner import TermPlanner
from fastcmv._measure.term import Pass, Term
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats, Integers
from fastcmv._numba.jit import kernel
from fastcmv._result import Result
from fastcmv._runs.batch import Batch
from fastcmv._runs.truth import (
    Emitter,
    GapStart,
    Paths,
    advance_paths,
    finish_rows_apart,
    start_path,
    step_with_filter,
)

# The most paths and particle-steps in a batch. Larger batches return to Python less often, and
# smaller ones even out the threads.
_BATCH_PATHS = 32
_BATCH_WORK = 2e6
_STEP_WORK = 64  # a step's fixed cost, in particles
_DOUBLES_A_ROW = 60.0  # about: three copies of the tables and data of a one-dimensional model
_OF_POPULATION = "population."  # begins the names of the records that the simulator adds


class Experiment(NamedTuple):
    """What to simulate. The ``schedule`` is that of the data to be made, which it does not hold."""

    model: Model
    options: Options  # of the filter
    layout: DataLayout
    schedule: Schedule
    seed: int
    progress: Progress
    true_members: int | None = None  # by default as the options say


class Outcomes(NamedTuple):
    """Arrays have axes of paths and of the data's rows."""

    signal: Floats
    data: Floats
    population: dict[str, Floats]
    # The filters, if the truths needed them. The rows of one path follow those of another.
    laws: Result | None
    log_likelihoods: Floats


def every_step(schedule: Schedule) -> tuple[Schedule, Integers]:
    """The schedule with a row after each step, and for each the old row that it leads to."""
    knots = np.append(0, np.cumsum(schedule.steps))
    edges = np.interp(np.arange(knots[-1] + 1), knots, schedule.edges)
    steps = steps_by_row(schedule)
    old_rows = np.repeat(np.arange(steps.size), np.maximum(steps, 1))
    segments = np.append(0, np.cumsum(steps[old_rows] > 0))
    fine = schedule._replace(
        times=edges[segments[1:]],
        index=None,
        edges=edges,
        steps=np.ones(knots[-1], np.int64),
        segments=segments,
        inputs=np.repeat(schedule.inputs, np.append(schedule.steps, 1), axis=0),
    )
    return fine, old_rows


def last_of_each(rows: Integers) -> Integers:
    """Where each run of equal numbers ends."""
    return np.flatnonzero(np.diff(rows, append=-1))


class Simulator:
    """The engines of one thread, with room for a batch of ``count`` paths.

    ``plugin`` joins the filter, or the truth if that needs none.
    """

    def __init__(self, experiment: Experiment, count: int, plugin: Plugin | None = None) -> None:
        model, options, layout, _, seed, *_ = experiment
        self.experiment = experiment
        on_samples = layout.kind == "samples"
        plugins = [plugin] if plugin else []
        layout = _for_filter(experiment)
        has_own_population = bool(model.population) and not own_cloud_serves(model, options, layout)
        reports = {
            _OF_POPULATION + name: _Reported(name)
            for name, term in model.population.items()
            if not term.per_particle
        }
        self.lender = None
        if model.measure or (model.population and not has_own_population):
            _require_lendable(experiment, has_own_population)
            record = dict(options.record) | ({} if has_own_population else reports)
            own = dataclasses.replace(options, record=record)
            own_plugins = [finish_rows_apart] * on_samples + plugins
            self.lender = _new_filter(experiment._replace(options=own), layout, own_plugins)
            plugins = []

        population = None
        if has_own_population:
            from fastcmv._engine.population.shared_cloud import SharedCloud

            n_members = experiment.true_members or options.n_members or options.n_particles
            population = SharedCloud(n_members, includes_x=True)
        emitter = Emitter()
        self.truth = Engine(
            model,
            Options.checked(model, 1, options.dt, None, record=reports if population else None),
            layout,
            seed,
            stream=Stream.TRUTH,
            plugins=[emitter.plug_in, *plugins],
            lender=self.lender,
            population=population,
        )
        self.leader = self.lender or self.truth
        self.slice_steps = 1  # carries over from one batch to the next
        self._load(emitter, count)

    def _load(self, emitter: Emitter, count: int) -> None:
        schedule = self.experiment.schedule
        on_samples = self.experiment.layout.kind == "samples"
        rows = len(schedule.times)
        fine, data_rows = (schedule, np.arange(rows)) if on_samples else every_step(schedule)
        self.kept = last_of_each(data_rows)  # the truth's rows that end one of the data's
        channels = self.truth.bound.channels
        with room_for(2.0 * channels * (rows + len(data_rows)), f"a simulation of {rows} rows"):
            emitter.data, emitter.levels = np.full((2, rows, channels), np.nan)
            unseen, levels = np.full((2, len(data_rows), channels), np.nan)
        emitter.data_rows = data_rows
        self.truth.load(fine._replace(data=unseen, levels=levels))
        truths = Batch(self.truth, count)
        self.paths = Paths(
            emitter=emitter,
            step=step,
            truths=truths,
            filters=truths,
            data=np.empty((count, rows, channels)),
            count=count,
            on_samples=on_samples,
            in_truth=not self.lender,
        )
        if lender := self.lender:
            emitter.data[:] = 0.0  # so that the filter refuses now what it could not take later
            lender.load(schedule._replace(data=emitter.data, levels=emitter.levels))
            emitter.data[:] = np.nan
            self.paths.filters = Batch(lender, count)
            self.paths.step_with_filter = step_with_filter
            if len(data_rows) > rows:
                self.paths.gap_start = GapStart(
                    x=np.empty_like(lender.particles.x),
                    attached=np.empty_like(lender.particles.attached),
                    memory=np.empty(size_of(lender.bound.remembered)),
                )

    def advance(self, steps: int) -> int:
        """As `advance_paths`, with the truth's failures explained. The caller explains the rest."""
        try:
            return advance_paths(self.paths, steps)
        except Exception:
            with self.truth.explaining() if self.paths.in_truth else contextlib.nullcontext():
                raise

    def tables(self) -> tuple[Floats, Floats, Floats]:
        """Copies of the data, and of the truths' and the filters' tables, for the paths done."""
        paths = self.paths
        data = paths.data[: paths.done].copy()
        finite = np.isfinite(data).all(axis=(0, 2))
        if not paths.on_samples:  # no increment ends at a row that is reached in no step
            finite |= steps_by_row(self.experiment.schedule) == 0
        if not finite.all():
            when = self.experiment.schedule.times[finite.argmin()]
            raise FilterError(f"at t = {when:.9g}, sample or sensor gave NaN or an infinite value")
        truths = paths.truths.tables[: paths.done][:, :, self.kept]
        return data, truths, paths.filters.tables[: paths.done].copy() if self.lender else truths

    def outcomes(self, data: Floats, truths: Floats, filters: Floats) -> Outcomes:
        """From any number of paths' `tables`. The engines can take no step after this."""
        times = self.experiment.schedule.times
        truth = joined_result(self.truth, truths, times)
        law = joined_result(self.lender, filters, times) if self.lender else None

        def by_path(column: Floats) -> Floats:
            return column.reshape(len(data), len(times), *column.shape[1:])

        population = {
            name.removeprefix(_OF_POPULATION): by_path(result.records.pop(name))
            for result in (truth, law or truth)
            for name in list(result.records)
            if name.removeprefix(_OF_POPULATION) != name
        }
        data = data.reshape(*data.shape[:2], *self.truth.bound.observed)
        return Outcomes(by_path(truth.mean), data, population, law, filters[:, LOG_LIKELIHOOD, -1])


def joined_result(engine: Engine, tables: Floats, times: Floats) -> Result:
    """One result with the rows of all the tables."""
    engine.run.table = np.ascontiguousarray(tables.swapaxes(0, 1)).reshape(tables.shape[1], -1)
    engine.run.row = engine.run.table.shape[1]
    return dataclasses.replace(engine.result(None), times=np.tile(times, len(tables)), index=None)


def _for_filter(experiment: Experiment) -> DataLayout:
    hides_noise = experiment.layout.hides_noise or has_substeps(experiment.schedule)
    return experiment.layout._replace(hides_noise=hides_noise)


def _require_lendable(experiment: Experiment, has_own_population: bool) -> None:
    model = experiment.model
    coarse = experiment.layout.kind == "path" and has_substeps(experiment.schedule)
    for name, term in model.measure.items():
        if term.per_particle and has_own_population and term.names("m"):
            raise ModelError(
                f"measure[{name!r}] has a value for each particle and reads m, so it cannot be "
                "simulated beside a population. Move it to population=, or let it read x alone"
            )
        if term.per_particle and coarse and model.has("common_diffusion"):
            raise ModelError(
                f"measure[{name!r}] has a value for each particle, which with common_diffusion is "
                "known only where the path is observed. Move it to population=, or simulate "
                "without times= and then coarsen the observations"
            )


def _new_filter(experiment: Experiment, layout: DataLayout, plugins: list[Plugin]) -> Engine:
    model, options, _, _, seed, *_ = experiment
    if layout.kind == "samples" and not model.has("log_density", "sensor"):
        raise ModelError("the law given the samples needs a log_density beside sample")
    return Engine(model, options, layout, seed, stream=Stream.LAW, plugins=plugins)


def filter_of(experiment: Experiment, data: Floats, path: int) -> Result:
    """The law of one path whose truth did not need it."""
    layout = _for_filter(experiment)._replace(observed=data.shape[1:])
    engine = _new_filter(experiment._replace(seed=experiment.seed + (path << 64)), layout, [])
    engine.seed = experiment.seed
    data = np.array(data).reshape(len(data), -1)
    levels = data if layout.kind == "samples" else running_sum(np.zeros(data.shape[1]), data[1:])
    engine.load(experiment.schedule._replace(data=data, levels=levels))
    engine.walk(experiment.progress)
    result = engine.result(engine.snapshot(copy=False).cloud())
    warn_of_collapse(result, experiment.options)
    return result


def simulate_one(experiment: Experiment) -> Outcomes:
    simulator = Simulator(experiment, 1)
    simulator.leader.walk(experiment.progress, simulator.advance)
    outcomes = simulator.outcomes(*simulator.tables())
    if outcomes.laws is not None:
        outcomes.laws.final = simulator.leader.snapshot(copy=False).cloud()
    return outcomes


# Many paths

Starts = Callable[[Simulator, int], None]
"""``starts(simulator, first)`` writes the first states of the paths from ``first`` on."""


def draw_initial_states(simulator: Simulator, first: int) -> None:
    """Independent draws are made for a whole batch at once, which spares a call for each path."""
    model = simulator.experiment.model
    params = by_name(model.params)
    paths = simulator.paths
    for engine, batch in {simulator.truth: paths.truths, simulator.leader: paths.filters}.items():
        n = engine.particles.n
        keys = batch.keys[: paths.count].tolist()
        qmc = engine.options.qmc
        if model.initial.is_independent and not qmc:
            blocks = list(model.initial.blocks(len(batch.keys) * n, keys[0], params))
        else:
            blocks = [
                block for key in keys for block in model.initial.blocks(n, key, params, qmc=qmc)
            ]
        states = np.concatenate(blocks).reshape(-1, *batch.x.shape[1:])
        batch.x[: len(states)] = states
        for at, key in enumerate(keys if batch.members.size else ()):
            batch.members[at] = engine.population.draw(model, key)


def simulate_many(experiment: Experiment, n_paths: int) -> Outcomes:
    rows = len(experiment.schedule.times)
    with room_for(_DOUBLES_A_ROW * rows * n_paths, f"n_paths = {n_paths} of {rows} rows"):
        simulator, tables = run_paths(experiment, n_paths, draw_initial_states, Simulator.tables)
        return simulator.outcomes(*map(np.concatenate, zip(*tables, strict=True)))


def run_paths(
    experiment: Experiment,
    n_paths: int,
    starts: Starts,
    collect: Callable[[Any], Any],
    new_simulator: Callable[[Experiment, int], Simulator] = Simulator,
) -> tuple[Simulator, list[Any]]:
    """One of the simulators, and what ``collect(simulator)`` made of each batch, in order.

    The batches do not depend on the threads, and so neither do the bits.
    """
    from fastcmv._runs.many import Pool  # which imports the filter, whose forecasts import this

    model = experiment.model
    size = experiment.options.n_particles if model.terms else 1
    size *= _STEP_WORK if model.population and model.measure else 1  # it may have crowds
    work = (experiment.schedule.steps.sum() + 1) * (size + _STEP_WORK)
    count = math.ceil(min(_BATCH_PATHS, _BATCH_WORK / work))
    firsts = iter(range(0, n_paths, count))
    collected: dict[int, Any] = {}

    def work_through(_: int) -> Simulator:
        simulator = new_simulator(experiment, count)
        for first in _until_stopped(pool, firsts):
            _start_batch(simulator, first, min(count, n_paths - first), starts)
            if _walk_batch(simulator, first, pool):
                collected[first] = collect(simulator)
        return simulator

    def status() -> tuple[int, int]:
        return min(len(collected) * count, n_paths), n_paths

    with (
        progress_bar(experiment.progress, status, "path") as show,
        Pool(-(-n_paths // count)) as pool,
    ):
        simulators = pool.map(work_through, range(pool.threads), show)
    return simulators[0], [collected[first] for first in sorted(collected)]


def _until_stopped(pool: Any, items: Iterator[int]) -> Iterator[int]:
    while not pool.stopped and (item := next(items, None)) is not None:
        yield item


def _start_batch(simulator: Simulator, first: int, count: int, starts: Starts) -> None:
    """A path's key is that of a single simulation, plus the path's number."""
    paths = simulator.paths
    paths.count = count
    paths.done = 0
    numbers = first + np.arange(len(paths.truths.keys))
    paths.filters.keys[:] = numbers + stream_key(simulator.experiment.seed, Stream.LAW)
    paths.truths.keys[:] = numbers + stream_key(simulator.experiment.seed, Stream.TRUTH)
    starts(simulator, first)
    start_path(paths)


def _walk_batch(simulator: Simulator, first: int, pool: Any) -> bool:
    """Whether it got to the end."""
    try:
        with simulator.leader.explaining():
            while not pool.stopped:
                began = time.perf_counter()
                if not simulator.advance(simulator.slice_steps):
                    return True
                simulator.slice_steps = next_slice(
                    simulator.slice_steps, time.perf_counter() - began
                )
    except (FilterError, ModelError) as error:
        error.args = (f"path {first + simulator.paths.done}: {error}",)
        raise
    return False


# The true population's terms, as records


class _CopyPass(Pass):
    source: int
    target: int
    size: int


@kernel
def _copy_values(task: _CopyPass) -> None:
    values = task.particles.scope.values
    copy(values[task.target : task.target + task.size], values[task.source :])


class _Reported(Term):
    """The value of one of the model's own terms."""

    def __init__(self, name: str) -> None:
        self.name = name

    def build(self, planner: TermPlanner) -> Slot:
        source = planner.measure[self.name]
        slot = planner.reserve(source.shape)
        fields = {"source": source.offset, "target": slot.offset, "size": slot.size}
        planner.schedule(_CopyPass, _copy_values, **fields)
        return slot
