"""Many runs across the cores."""

import concurrent.futures
import math
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

from fastcmv.filtering.batch import Batch, advance_batch
from fastcmv.filtering.diagnosis import warn_of_collapse
from fastcmv.filtering.filter import run_filter
from fastcmv.filtering.progress import Progress, check_progress, in_slices
from fastcmv.filtering.replay import Plan, Replay, plan_run
from fastcmv.filtering.requests import Group, Request, name_the_run, naming_the_run, read_groups
from fastcmv.filtering.state import ESS
from fastcmv.kernels.threads import MAX_THREADS, WORK_PER_THREAD, team
from fastcmv.result import Result

_BATCH_RUNS, _BATCH_WORK = 32, 2e6  # at most; the work is in particle-steps
_STEP_WORK = 64  # a step's fixed cost, in particles
_SLICE = 0.1  # seconds


def run_many(runs: Iterable[Any], *, progress: Progress = "auto") -> list[Result]:
    """`run_filter` for each of ``runs``, across the cores, with the same bits as one by one.

    A run is a dict of `run_filter`'s arguments, or a tuple of the positional ones that may end in
    a dict of the others. Runs may differ in anything. They cost least when they share their
    observations, and their models come from one model's `with_params`.

    >>> results = run_many((model, observations, 100, {"seed": seed}) for seed in range(1000))

    An error begins with the run that raised it, as in ``runs[17]: ...``.
    """
    check_progress(progress)
    groups = read_groups(runs)
    results: list[Any] = [None] * sum(len(group.requests) for group in groups)
    least = _least_to_run_alone(groups)
    if small := [group for group in groups if group.options.n_particles < least]:
        _Crew(small, results).run(progress)
    for group in groups:
        for number, model, seed in group.requests * (group.options.n_particles >= least):
            own: dict[str, Any] = {"model": model, "seed": seed, "progress": progress}
            with naming_the_run(number):
                results[number] = run_filter(**group.arguments | own)
    return results


def _least_to_run_alone(groups: list[Group]) -> int:
    """From this size on a run gets all the cores. If there are plenty, a core each is faster."""
    least = 2 * WORK_PER_THREAD
    count = sum(len(group.requests) for group in groups if group.options.n_particles >= least)
    return least if count < 4 * MAX_THREADS else 4 * least * MAX_THREADS


class _Crew:
    """Threads that take turns in Python, so one prepares a batch while the others compute."""

    def __init__(self, groups: list[Group], results: list[Any]) -> None:
        self.results, self.turn, self.stopped = results, threading.Lock(), False
        self.done, self.total = 0, sum(len(group.requests) for group in groups)
        self.least_ess: dict[Any, tuple[float, int, Group]] = {}  # for each structure
        self._groups = groups

    def run(self, progress: Progress) -> None:
        with team(self.total * WORK_PER_THREAD) as threads:
            self.batches = self._cut(threads)
            pool = concurrent.futures.ThreadPoolExecutor(threads, "fastcmv")
            try:
                hands = [pool.submit(_Hand(self).work) for _ in range(threads)]
                in_slices(
                    lambda _: len(concurrent.futures.wait(hands, _SLICE).not_done),
                    lambda: (self.done, self.total),
                    progress,
                )
            finally:
                self.stopped = True
                pool.shutdown(wait=False)  # Ctrl-C need not wait for a compilation
        for hand in hands:
            hand.result()
        for _, number, group in self.least_ess.values():
            options = group.options
            warn_of_collapse(
                self.results[number], options.n_particles, options.resample is not None
            )

    def _cut(self, threads: int) -> Iterator[tuple[Group, Plan, list[Request]]]:
        """Batches shrink towards the end, so that the threads finish together."""
        left = self.total
        for group in self._groups:
            given, requests, first = group.arguments, group.requests, 0
            with naming_the_run(requests[0].number):
                plan = plan_run(
                    given["model"], given["observations"], group.options, given["inputs"]
                )
            steps = int(plan.schedule.steps.sum()) + 1
            fitting = _BATCH_WORK / (steps * (group.options.n_particles + _STEP_WORK))
            while first < len(requests):
                size = math.ceil(min(_BATCH_RUNS, fitting, left / (2 * threads)))
                batch = requests[first : first + size]
                first, left = first + size, left - len(batch)
                yield group, plan, batch


class _Hand:
    """One thread. It keeps its engine for as long as the runs fit it."""

    def __init__(self, crew: _Crew) -> None:
        self._crew, self._fits, self._steps = crew, (), 1

    def work(self) -> None:
        crew = self._crew
        try:
            with crew.turn:
                batch = self._prepare()
            while batch and self._walk(batch):
                with crew.turn:
                    self._hand_in(batch)
                    batch = self._prepare()
        except BaseException:
            crew.stopped = True
            raise

    def _prepare(self) -> Batch | None:
        if self._crew.stopped or not (taken := next(self._crew.batches, None)):
            return None
        self._group, plan, self._requests = taken
        number, model, seed = self._requests[0]
        try:
            fits: Any = self._group.structure, plan.layout
            if fits != self._fits:
                given, options = self._group.arguments, self._group.options
                self._replay = Replay(model, given["observations"], options, given["inputs"])
                self._fits, self._steps = fits, 1
            self._replay.schedule, self._replay.clock = plan
            batch = Batch(self._replay.start(model, seed), len(self._requests))
            for number, model, seed in self._requests[1:]:  # noqa: B007 - an error needs it
                batch.add(model, seed)
        except Exception as error:
            name_the_run(error, number)
            raise
        return batch

    def _walk(self, batch: Batch) -> bool:
        """Whether it got to the end. The length of a slice carries over to the next batch."""
        try:
            while not self._crew.stopped:
                began = time.perf_counter()
                if not advance_batch(batch, self._steps):
                    return True
                growth = min(8.0, _SLICE / (time.perf_counter() - began + 1e-9))
                self._steps = max(1, int(self._steps * growth))
            return False
        except Exception:
            engine = self._replay.engine
            number, _, engine.seed = self._requests[batch.done]
            with naming_the_run(number), engine.explaining():
                raise

    def _hand_in(self, batch: Batch) -> None:
        crew, group, ess = self._crew, self._group, batch.tables[:, ESS].min(axis=1)
        for request, result in zip(self._requests, batch.results(), strict=True):
            crew.results[request.number] = result
        crew.done += len(ess)
        worst = int(ess.argmin())
        found = ess.item(worst), self._requests[worst].number, group
        crew.least_ess[group.structure] = min(crew.least_ess.get(group.structure, found), found)
