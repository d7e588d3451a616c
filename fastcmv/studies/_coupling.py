"""The clouds of a study on one data set. Each shares its noise with a twin.

First the compiled loop, which compares the two at every row, and then the building of its runs.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastcmv._cloud import Cloud
from fastcmv._data.numbers import as_floats
from fastcmv._engine.bound_model import BoundModel
from fastcmv._engine.cloud import state_size
from fastcmv._engine.engine import Engine, ScheduledData
from fastcmv._engine.noise import draw_normals
from fastcmv._engine.options import Options
from fastcmv._engine.parts import Plugin, RunParts
from fastcmv._engine.progress import Progress, in_slices
from fastcmv._engine.run import VALUES, Run
from fastcmv._engine.step import lend_terms, step
from fastcmv._kernels.maths import where
from fastcmv._kernels.memory import Budget, require_room
from fastcmv._kernels.random import Purpose
from fastcmv._kernels.rows import add_scaled, copy, fill
from fastcmv._kernels.seeds import Stream
from fastcmv._kernels.weights import exponentiate
from fastcmv._measure.particles import Particles, Worker, select_tile
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats, Floats2
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.pacing import paced
from fastcmv._numba.structs import Struct
from fastcmv._numba.threads import chunk_range, parallel_for
from fastcmv.kernels import wasserstein_1d
from fastcmv.studies._grids import StepGrid, require_seen_noise

Numbers = dict[str, float]

_STEP_WORK = 64  # a step's fixed cost, in particles
_ENGINE_DOUBLES = 10_000  # about: an engine's Python objects and its workers' scratch


class _Refinement(Struct):
    count: int


def refine_noise(count: int, parts: RunParts) -> None:
    """A plugin: each of the run's normals is the scaled sum of so many of a finer run's."""
    parts.normals = functools.partial(_summed_normals, _Refinement(count=count))


@kernel
def _summed_normals(refinement: _Refinement, row: Floats, worker: Worker, source: int) -> None:
    count = refinement.count
    fill(row[: worker.lanes], 0.0)
    for step_number in range(worker.scope.step * count, (worker.scope.step + 1) * count):
        draw_normals(worker.temporary, worker, Purpose.MOVE.value, step_number, source)
        add_scaled(row[: worker.lanes], 1 / math.sqrt(count), worker.temporary)


class Comparison(Struct):
    """A cloud, and how far it has been from its twin. Errors are squares."""

    cloud: Run
    stride: int  # the twin's rows for each of the cloud's
    alpha: float
    beta: float

    gap: float  # the mean over the particles, at the last row
    error: float  # the largest gap
    mean_error: float
    log_mass_error: float
    peaks: Floats2  # each particle's largest gap: times Ψ, and before the stopping time
    degeneracy: float  # A, up to `time`
    rate: float  # its integrand there
    time: float
    stopping_time: float


class TwinGroup(Struct):
    """A twin, and the clouds that share its noise."""

    twin: Run
    comparisons: list[Comparison]
    moving: int  # 1 for the twin, 2 + i for a cloud, else 0; it stays set after a failure


class Lockstep(Struct):
    """The twins take their measure from ``reference``, or ``known``, or else keep their own."""

    groups: list[TwinGroup]
    reference: Run
    has_reference: bool
    known: Floats2  # a row for each time
    threads: int
    rows: int  # stop when so many are done


@kernel(sums=True)
def _weighted_size(particles: Particles, states: Floats) -> float:
    """Σ w² (1 + |x|²), for the weights w of ``particles`` and the tiled ``states`` x."""
    worker = particles.workers[0]
    total = 0.0
    for tile in range(len(particles.x)):
        select_tile(worker, particles, tile)
        weights = worker.weights[: worker.lanes]
        exponentiate(weights, worker.log_weights, particles.log_total)
        for component in range(len(worker.x)):
            x = states[tile, component]
            one = 0.0 if component else 1.0  # counted once
            for i in range(weights.size):
                total += weights[i] * weights[i] * (one + x[i] * x[i])
    return total


@kernel(sums=True)
def _note_gaps(gaps: Floats, peaks: Floats, factor: float) -> float:
    """Raise each of ``peaks`` to ``factor`` times its gap, and return the sum of the gaps."""
    total = 0.0
    for i in range(gaps.size):
        peaks[i] = where(factor * gaps[i] > peaks[i], factor * gaps[i], peaks[i])
        total += gaps[i]
    return total


@kernel
def _mean_gap(comparison: Comparison, twins: Particles) -> float:
    """(1/N) Σ |X - X̄|². It also updates ``comparison.peaks``."""
    particles = comparison.cloud.particles
    total = 0.0
    worker = particles.workers[0]
    psi = math.exp(-comparison.alpha * comparison.degeneracy)
    running = 1.0 if comparison.degeneracy <= comparison.beta else 0.0
    for tile in range(len(particles.x)):
        select_tile(worker, particles, tile)
        gaps = worker.temporary[: worker.lanes]
        fill(gaps, 0.0)
        for component in range(len(worker.x)):
            x = worker.x[component]
            other = twins.x[tile, component]
            for i in range(gaps.size):
                gaps[i] += (x[i] - other[i]) * (x[i] - other[i])
        total += _note_gaps(gaps, comparison.peaks[0, worker.first :], psi)
        _note_gaps(gaps, comparison.peaks[1, worker.first :], running)
    return total / particles.n


@inlined
def _compare(comparison: Comparison, twin: Run) -> None:
    """Bring ``comparison`` up to the row that its cloud and the twin have both just finished.

    With X and w for the cloud and w̄ for the twin, A = ∫ [1 + N Σ (w² + w̄²) (1 + |X|²)] ds, as in
    Theorem 2.2 of arXiv:2403.17555. The sum is taken at the left end of each gap.
    """
    cloud = comparison.cloud
    particles = cloud.particles
    scope = particles.scope
    comparison.degeneracy += comparison.rate * (scope.now - comparison.time)
    comparison.time = scope.now
    size = _weighted_size(particles, particles.x) + _weighted_size(twin.particles, particles.x)
    comparison.rate = 1 + particles.n * size
    if comparison.degeneracy > comparison.beta:
        comparison.stopping_time = min(comparison.stopping_time, scope.now)
    comparison.gap = _mean_gap(comparison, twin.particles)
    comparison.error = max(comparison.error, comparison.gap)
    comparison.log_mass_error = max(
        comparison.log_mass_error, (cloud.log_mass - twin.log_mass) ** 2
    )
    apart = 0.0
    for at in range(cloud.n_measured, cloud.n_measured + particles.x.shape[1]):  # the state's mean
        apart += (scope.values[at] - twin.particles.scope.values[at]) ** 2
    comparison.mean_error = max(comparison.mean_error, apart)


@inlined
def _step_group(group: TwinGroup, known: Floats2) -> None:
    """A twin takes one step. If that ends a row which a cloud also has, the cloud catches up."""
    twin = group.twin
    row = twin.row
    group.moving = 1
    if known.size:
        copy(twin.particles.scope.values[: twin.n_measured], known[max(row - 1, 0)])
    step(twin)
    ended_a_row = twin.row > row
    for i in range(len(group.comparisons) if ended_a_row else 0):
        comparison = group.comparisons[i]
        if row % comparison.stride == 0:
            group.moving = 2 + i
            while comparison.cloud.row <= row // comparison.stride:
                step(comparison.cloud)
            _compare(comparison, twin)
    group.moving = 0


@kernel
def _step_groups(part: int, parts: int, lockstep: Lockstep, steps: int) -> None:
    for at in range(*chunk_range(part, parts, len(lockstep.groups))):
        group = lockstep.groups[at]
        for _ in range(steps):
            if group.twin.row == lockstep.rows:
                break
            _step_group(group, lockstep.known)


@kernel
def advance_lockstep(lockstep: Lockstep, steps: int) -> int:
    """Take at most so many steps, and return the number of rows that are left before the stop."""
    first = lockstep.groups[0].twin
    # With no reference to wait for, a group takes all its steps while it is in the cache.
    together = 1 if lockstep.has_reference else steps
    for _ in range(steps // together):
        if first.row == lockstep.rows:
            break
        if lockstep.has_reference:
            for at in range(len(lockstep.groups)):
                lend_terms(lockstep.reference, lockstep.groups[at].twin)
        parallel_for(_step_groups, lockstep.threads, (lockstep, together))
        if lockstep.has_reference:
            step(lockstep.reference)
    return lockstep.rows - first.row


@dataclasses.dataclass(frozen=True)
class Settings:
    model: Model
    alpha: float
    beta: float
    n_times: int
    component: int
    progress: Progress


class Design(NamedTuple):
    """What runs on one data set: for each seed, a twin of each size with clouds on these grids."""

    fine: ScheduledData
    groups: Sequence[tuple[int, Sequence[StepGrid]]]  # a size, and a grid for each cloud
    known: Mapping[str, Any] | None = None  # the exact measure
    reference: int = 0  # or the size of the cloud that stands for it


class Outcome(NamedTuple):
    """Arrays have axes of seeds and of clouds; those of ``history`` also one of ``times``."""

    totals: dict[str, Floats]
    history: dict[str, Floats]
    times: Floats


class _BuiltGroup(NamedTuple):
    group: TwinGroup
    engines: list[Engine]  # of the twin, and then of each cloud

    @property
    def twin(self) -> Engine:
        return self.engines[0]


def lemma_bound(cloud: Cloud, twin: Cloud) -> float:
    """Σ |w - w̄| |X - mean| + Σ w̄ |X - X̄|, which W1 between the two never exceeds."""
    spread, gaps = (
        np.linalg.norm((cloud.x - other).reshape(len(cloud), -1), axis=1)
        for other in (cloud.mean, twin.x)
    )
    return float(np.sum(np.abs(cloud.weights - twin.weights) * spread + twin.weights * gaps))


def require_room_for_study(model: Model, design: Design, repeats: int) -> None:
    """Refuse a study that cannot fit, before any of its clouds is drawn."""
    largest = max(design.reference, *(n for n, _ in design.groups))
    d = state_size(model, largest)
    table = (VALUES + 2 * d) * len(design.fine.schedule.times)
    doubles = design.reference * (2 * d + 1.0)
    for n, grids in design.groups:
        engines = (1 + len(grids)) * (n * (d + 1.0) + table + _ENGINE_DOUBLES)
        doubles += repeats * (engines + 2 * n * len(grids))  # and each cloud's peaks
    looking = largest * (4 * d + 12.0)  # copies of the clouds, and what W1 needs to sort them
    require_room(doubles + looking, f"a study of {repeats} repeats")


class Coupling:
    """The clouds and twins of all the repeats on one data set."""

    def __init__(self, settings: Settings, design: Design, seeds: Sequence[int]) -> None:
        self._settings = settings
        self._design = design
        self._repeats = len(seeds)
        self._reference: Engine | None = None
        with Budget():
            self._build(seeds)

    def _build(self, seeds: Sequence[int]) -> None:
        settings = self._settings
        design = self._design
        if design.reference:
            options = Options.checked(settings.model, design.reference, method="bootstrap")
            self._reference = self._engine(options, StepGrid(design.fine), seeds[0], Stream.LAW)
        rows = len(design.fine.schedule.times)
        self._groups = [self._group(*each, seed) for seed in seeds for each in design.groups]
        self._lockstep = Lockstep(groups=[built.group for built in self._groups])
        if self._reference:
            self._lockstep.reference = self._reference.run
            self._lockstep.has_reference = True
        elif design.known is not None:
            self._lockstep.known = _laid_out(design.known, self._groups[0].engines[1].bound, rows)

    def _engine(
        self, options: Options, grid: StepGrid, seed: int, stream: int, lender: Engine | None = None
    ) -> Engine:
        model = grid.plan.start(self._settings.model)
        plugins: list[Plugin] = [RunParts.keep_the_schedule]
        if grid.refinement > 1:
            plugins.append(functools.partial(refine_noise, grid.refinement))
        engine = Engine(
            model, options, grid.plan.layout, seed, stream=stream, plugins=plugins, lender=lender
        )
        if grid.refinement > 1:
            require_seen_noise(model, engine.run)
        engine.load(grid.plan.schedule)
        return engine

    def _group(self, n: int, grids: Sequence[StepGrid], seed: int) -> _BuiltGroup:
        """None of them resamples, which would break the pairing of the particles."""
        settings = self._settings
        design = self._design
        options = Options.checked(settings.model, n, resample=None)
        clouds = [self._engine(options, grid, seed, Stream.FILTER) for grid in grids]
        lender = self._reference if design.known is None else clouds[0]  # that one lends its layout
        twin = self._engine(options, StepGrid(design.fine), seed, Stream.FILTER, lender)
        shared = {"alpha": settings.alpha, "beta": settings.beta, "stopping_time": math.inf}
        comparisons = [
            Comparison(cloud=cloud.run, stride=grid.stride, peaks=np.zeros((2, n)), **shared)
            for cloud, grid in zip(clouds, grids, strict=True)
        ]
        return _BuiltGroup(TwinGroup(twin=twin.run, comparisons=comparisons), [twin, *clouds])

    def run(self) -> Outcome:
        times = self._design.fine.schedule.times
        stride = math.lcm(*(grid.stride for _, grids in self._design.groups for grid in grids))
        last = (len(times) - 1) // stride
        stops = stride * np.unique(np.linspace(last, 0, self._settings.n_times).round().astype(int))
        looks: list[list[Numbers]] = []
        scope = self._groups[0].twin.scope

        def loop(steps: int) -> int:
            while steps > 0 and len(looks) < len(stops):
                self._lockstep.rows = stops[len(looks)] + 1
                before = scope.step
                if self._advance(steps):
                    break
                looks.append(self._look())
                steps -= 1 + scope.step - before
            return len(stops) - len(looks)

        self._walk(loop)
        if self._reference:
            self._reference.checked_result(None)
        totals = [
            _totals(comparison) for group, _ in self._groups for comparison in group.comparisons
        ]
        over_time = [self._by_name(look) for look in looks]
        history = {name: np.stack([at[name] for at in over_time], -1) for name in over_time[0]}
        return Outcome(self._by_name(totals), history, times[stops])

    def _by_name(self, each: list[Numbers]) -> dict[str, Floats]:
        return {k: np.reshape([one[k] for one in each], (self._repeats, -1)) for k in each[0]}

    def _walk(self, loop: Callable[[int], int]) -> None:
        first = self._groups[0].twin
        reference = self._reference
        work = sum(engine.work + _STEP_WORK for _, engines in self._groups for engine in engines)
        total = int(first.schedule.steps.sum())

        def use(threads: int) -> None:
            self._lockstep.threads = threads
            if reference:
                reference.particles.threads = min(threads, len(reference.particles.workers))

        use(1)
        with paced(loop, work + (reference.work if reference else 0), use) as paced_loop:
            in_slices(paced_loop, lambda: (first.scope.step, total), self._settings.progress)

    def _advance(self, steps: int) -> int:
        try:
            return advance_lockstep(self._lockstep, steps)
        except Exception:
            moving = (engines[each.moving - 1] for each, engines in self._groups if each.moving)
            engine = next(moving, self._reference)
            with engine.explaining() if engine else contextlib.nullcontext():
                raise

    def _look(self) -> list[Numbers]:
        law = self._reference and _cloud(self._reference)
        found = []
        for group, engines in self._groups:
            twin, *clouds = map(_cloud, engines)
            for comparison, cloud in zip(group.comparisons, clouds, strict=True):
                distance = functools.partial(_marginal_w1, self._settings.component, cloud)
                numbers = {
                    "gap": comparison.gap,
                    "w1": distance(twin),
                    "bound": lemma_bound(cloud, twin),
                }
                numbers["degeneracy"] = comparison.degeneracy
                numbers["psi"] = math.exp(-comparison.alpha * comparison.degeneracy)
                found.append(numbers | ({"w1_to_law": distance(law)} if law else {}))
        return found


def _cloud(engine: Engine) -> Cloud:
    return engine.snapshot(copy=True).cloud()


def _marginal_w1(component: int, first: Cloud, second: Cloud) -> float:
    u, v = (cloud.x.reshape(len(cloud), -1) for cloud in (first, second))
    if component >= u.shape[1]:
        raise ValueError(f"component is {component}, but the state has {u.shape[1]} component(s)")
    return wasserstein_1d(u[:, component], v[:, component], first.weights, second.weights)


def _totals(comparison: Comparison) -> Numbers:
    names = ("error", "mean_error", "log_mass_error", "stopping_time")
    peaks = dict(
        zip(("weighted_error", "stopped_error"), comparison.peaks.mean(axis=1), strict=True)
    )
    return {name: getattr(comparison, name) for name in names} | peaks


def _laid_out(known: Any, bound: BoundModel, rows: int) -> Floats:
    """The exact terms as the scope holds them, a row for each time."""
    table = np.zeros((rows, bound.n_measured))
    slots = bound.terms.measure
    if not isinstance(known, Mapping) or set(known) != set(slots):
        raise ValueError(f"exact must return a dict with the model's terms: {', '.join(slots)}")
    for name, slot in slots.items():
        if slot.varies:
            raise ValueError(
                f"measure[{name!r}] differs between particles, so exact cannot give it; leave "
                "exact out, and a reference cloud will"
            )
        values = as_floats(known[name], f"exact[{name!r}]")
        if values.shape != (rows, *slot.shape) or not np.isfinite(values).all():
            raise ValueError(
                f"exact[{name!r}] must be finite, with a row for each time: shape "
                f"{(rows, *slot.shape)}; it has shape {values.shape}"
            )
        table[:, slot.offset : slot.offset + slot.size] = values.reshape(rows, -1)
    return table
