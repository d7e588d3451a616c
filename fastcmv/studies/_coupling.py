"""Build the clouds of a study on one data set, walk them, and gather their errors."""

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
from fastcmv._engine.engine import Engine, ScheduledData
from fastcmv._engine.options import Options
from fastcmv._engine.parts import Plugin, RunParts
from fastcmv._engine.progress import Progress, in_slices
from fastcmv._kernels.memory import room_for
from fastcmv._kernels.seeds import Stream
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats
from fastcmv._numba.threads import reserve_threads
from fastcmv.kernels import wasserstein_1d
from fastcmv.studies._grids import StepGrid, require_seen_noise
from fastcmv.studies._lockstep import Comparison, Family, Lockstep, advance_lockstep, refine_noise

Numbers = dict[str, float]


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
    families: Sequence[tuple[int, Sequence[StepGrid]]]
    known: Mapping[str, Any] | None = None  # the exact measure
    reference: int = 0  # or the size of the cloud that stands for it


class Outcome(NamedTuple):
    """Arrays have axes of seeds and of clouds; those of ``history`` also one of ``times``."""

    totals: dict[str, Floats]
    history: dict[str, Floats]
    times: Floats


def lemma_bound(cloud: Cloud, twin: Cloud) -> float:
    """Σ |w - w̄| |X - mean| + Σ w̄ |X - X̄|, which W1 between the two never exceeds."""
    spread, gaps = (
        np.linalg.norm((cloud.x - other).reshape(len(cloud), -1), axis=1)
        for other in (cloud.mean, twin.x)
    )
    return float(np.sum(np.abs(cloud.weights - twin.weights) * spread + twin.weights * gaps))


class Coupling:
    def __init__(self, settings: Settings, design: Design, seeds: Sequence[int]) -> None:
        self._settings, self._design, self._repeats = settings, design, len(seeds)
        self._leader = None
        if design.reference:
            options = Options.checked(settings.model, design.reference, method="bootstrap")
            self._leader = self._engine(options, StepGrid(design.fine), seeds[0], Stream.LAW)
        rows = len(design.fine.schedule.times)
        doubles = sum((1 + len(grids)) * 6.0 * (n + rows + 1024) for n, grids in design.families)
        with room_for(doubles * len(seeds), f"a study of {len(seeds)} repeats"):
            self._members = [
                self._family(*each, seed) for seed in seeds for each in design.families
            ]
        self._lockstep = Lockstep(families=[family for family, _ in self._members])
        if self._leader:
            self._lockstep.leader, self._lockstep.led = self._leader.run, True
        elif design.known is not None:
            self._lockstep.known = _laid_out(design.known, self._members[0][1][1].bound, rows)

    def _engine(
        self, options: Options, grid: StepGrid, seed: int, stream: int, lender: Engine | None = None
    ) -> Engine:
        model = self._settings.model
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

    def _family(self, n: int, grids: Sequence[StepGrid], seed: int) -> tuple[Family, list[Engine]]:
        """None of them resamples, which would break the pairing of the particles."""
        settings, design = self._settings, self._design
        options = Options.checked(settings.model, n, resample=None)
        clouds = [self._engine(options, grid, seed, Stream.FILTER) for grid in grids]
        lender = self._leader if design.known is None else clouds[0]  # that one lends its layout
        twin = self._engine(options, StepGrid(design.fine), seed, Stream.FILTER, lender)
        shared = {"alpha": settings.alpha, "beta": settings.beta, "stopping_time": math.inf}
        comparisons = [
            Comparison(cloud=cloud.run, stride=grid.stride, peaks=np.zeros((2, n)), **shared)
            for cloud, grid in zip(clouds, grids, strict=True)
        ]
        return Family(twin=twin.run, comparisons=comparisons), [twin, *clouds]

    def run(self) -> Outcome:
        times = self._design.fine.schedule.times
        stride = math.lcm(*(grid.stride for _, grids in self._design.families for grid in grids))
        last = (len(times) - 1) // stride
        stops = stride * np.unique(np.linspace(last, 0, self._settings.n_times).round().astype(int))
        looks: list[list[Numbers]] = []
        scope = self._members[0][1][0].scope

        def loop(steps: int) -> int:
            while steps > 0 and len(looks) < len(stops):
                self._lockstep.rows, before = stops[len(looks)] + 1, scope.step
                if self._advance(steps):
                    break
                looks.append(self._look())
                steps -= 1 + scope.step - before
            return len(stops) - len(looks)

        self._walk(loop)
        if self._leader:
            self._leader.checked_result(None)
        totals = [_totals(seen) for family, _ in self._members for seen in family.comparisons]
        over_time = [self._by_name(look) for look in looks]
        history = {name: np.stack([at[name] for at in over_time], -1) for name in over_time[0]}
        return Outcome(self._by_name(totals), history, times[stops])

    def _by_name(self, each: list[Numbers]) -> dict[str, Floats]:
        return {k: np.reshape([one[k] for one in each], (self._repeats, -1)) for k in each[0]}

    def _walk(self, loop: Callable[[int], int]) -> None:
        first, leader = self._members[0][1][0], self._leader
        work = sum(engine.work + 64 for _, engines in self._members for engine in engines)
        total = int(first.schedule.steps.sum())
        with reserve_threads(work + (leader.work if leader else 0)) as threads:
            self._lockstep.threads = threads
            if leader:
                leader.particles.threads = min(threads, len(leader.particles.workers))
            in_slices(loop, lambda: (first.scope.step, total), self._settings.progress)

    def _advance(self, steps: int) -> int:
        try:
            return advance_lockstep(self._lockstep, steps)
        except Exception:
            moving = (engines[each.moving - 1] for each, engines in self._members if each.moving)
            engine = next(moving, self._leader)
            with engine.explaining() if engine else contextlib.nullcontext():
                raise

    def _look(self) -> list[Numbers]:
        law = self._leader and _cloud(self._leader)
        found = []
        for family, engines in self._members:
            twin, *clouds = map(_cloud, engines)
            for seen, cloud in zip(family.comparisons, clouds, strict=True):
                distance = functools.partial(_marginal_w1, self._settings.component, cloud)
                numbers = {"gap": seen.gap, "w1": distance(twin), "bound": lemma_bound(cloud, twin)}
                numbers["degeneracy"] = seen.degeneracy
                numbers["psi"] = math.exp(-seen.alpha * seen.degeneracy)
                found.append(numbers | ({"w1_to_law": distance(law)} if law else {}))
        return found


def _cloud(engine: Engine) -> Cloud:
    return engine.snapshot(copy=True).cloud()


def _marginal_w1(component: int, first: Cloud, second: Cloud) -> float:
    u, v = (cloud.x.reshape(len(cloud), -1) for cloud in (first, second))
    if component >= u.shape[1]:
        raise ValueError(f"component is {component}, but the state has {u.shape[1]} component(s)")
    return wasserstein_1d(u[:, component], v[:, component], first.weights, second.weights)


def _totals(seen: Comparison) -> Numbers:
    names = ("error", "mean_error", "log_mass_error", "stopping_time")
    peaks = dict(zip(("weighted_error", "stopped_error"), seen.peaks.mean(axis=1), strict=True))
    return {name: getattr(seen, name) for name in names} | peaks


def _laid_out(known: Any, bound: BoundModel, rows: int) -> Floats:
    """The exact terms as the scope holds them, a row for each time."""
    table, slots = np.zeros((rows, bound.n_measured)), bound.terms.measure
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
