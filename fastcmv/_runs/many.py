"""Many runs across the cores."""

import bisect
import concurrent.futures
import math
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

from fastcmv._engine.diagnosis import warn_of_collapse
from fastcmv._engine.progress import SLICE, Progress, check_progress, in_slices, next_slice
from fastcmv._engine.run import ESS
from fastcmv._numba.threads import MAX_THREADS, WORK_PER_THREAD, reserve_threads
from fastcmv._result import Result
from fastcmv._runs.batch import Batch, advance_batch
from fastcmv._runs.filter import run_filter
from fastcmv._runs.replay import Plan, Replay, plan_run
from fastcmv._runs.requests import Group, Request, name_the_run, naming_the_run, read_groups

_BATCH_RUNS, _BATCH_WORK = 32, 2e6  # at most; the work is in particle-steps
_STEP_WORK = 64  # a step's fixed cost, in particles


def run_many(runs: Iterable[Any], *, progress: Progress = "auto", comm: Any = None) -> list[Result]:
    """`run_filter` for each of ``runs``, across the cores, with the same bits as one by one.

    A run is a dict of `run_filter`'s arguments, or a tuple of the positional ones that may end in
    a dict of the others. Runs may differ in anything. They cost least when they share their
    observations, and their models come from one model's `with_params`.

    >>> results = run_many((model, observations, 100, {"seed": seed}) for seed in range(1000))

    An error begins with the run that raised it, as in ``runs[17]: ...``. The ranks of an mpi4py
    communicator ``comm`` share out the runs, and each gets all the results.
    """
    if comm is None:
        check_progress(progress)
        results = _run_groups(read_groups(runs), progress)
    else:
        from fastcmv._mpi.many import deal_out  # importing mpi4py starts MPI

        results = deal_out(comm, runs, progress, _run_groups)
    return [results[number] for number in range(len(results))]


def _run_groups(groups: list[Group], progress: Progress) -> dict[int, Result]:
    crew = _Crew(groups)
    crew.run(progress)
    for group in crew.large:
        for number, model, seed in group.requests:
            own: dict[str, Any] = {"model": model, "seed": seed, "progress": progress}
            with naming_the_run(number):
                crew.results[number] = run_filter(**group.arguments | own)
    return crew.results


class _Crew:
    """Threads that take turns in Python, so one prepares a batch while the others compute."""

    def __init__(self, groups: list[Group]) -> None:
        self._sizes = sorted(group.options.n_particles for group in groups for _ in group.requests)
        self.results: dict[int, Result] = {}
        self.large = [group for group in groups if self.is_large(group, group.options.n_particles)]
        self._groups = [
            each for each in groups if not self.is_large(each, each.options.n_particles)
        ]
        self.done, self.total = 0, sum(len(group.requests) for group in self._groups)
        self.turn, self.stopped = threading.Lock(), False
        self.least_ess: dict[Any, tuple[float, int, Group]] = {}  # for each structure

    def is_large(self, group: Group, work: float) -> bool:
        """Whether a run of so much ``work`` a step is faster on all the cores than on one."""
        usable = work // WORK_PER_THREAD
        peers = len(self._sizes) - bisect.bisect_left(self._sizes, group.options.n_particles)
        return usable >= 8 * MAX_THREADS or min(usable, MAX_THREADS) > peers

    def run(self, progress: Progress) -> None:
        with reserve_threads(self.total * WORK_PER_THREAD) as threads:
            self.batches = self._cut(threads)
            pool = concurrent.futures.ThreadPoolExecutor(threads, "fastcmv")
            try:
                hands = [pool.submit(_Hand(self).work) for _ in range(threads)]
                in_slices(
                    lambda _: len(concurrent.futures.wait(hands, SLICE).not_done),
                    lambda: (self.done, self.total),
                    progress,
                    unit="run",
                )
            finally:
                self.stopped = True
                pool.shutdown(wait=False)  # Ctrl-C need not wait for a compilation
        for hand in hands:
            hand.result()
        for _, number, group in self.least_ess.values():
            n, resamples = group.options.n_particles, group.options.resample is not None
            warn_of_collapse(self.results[number], n, resamples, f"runs[{number}]: ")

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
        self._crew, self._steps = crew, 1
        self._fits: Any = None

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
        crew = self._crew
        while not crew.stopped and (taken := next(crew.batches, None)):
            self._group, plan, self._requests = taken
            self._fit_engine(plan)
            if not crew.is_large(self._group, self._replay.engine.work):
                return self._fill()
            # Few particles, but costly terms or many cells.
            crew.large.append(self._group._replace(requests=self._requests))
            crew.total -= len(self._requests)
        return None

    def _fit_engine(self, plan: Plan) -> None:
        (structure, options, given, _), (number, model, _) = self._group, self._requests[0]
        if (structure, plan.layout) != self._fits:
            with naming_the_run(number):
                self._replay = Replay(model, given["observations"], options, given["inputs"])
            self._fits, self._steps = (structure, plan.layout), 1
        self._replay.schedule, self._replay.clock = plan

    def _fill(self) -> Batch:
        number, model, seed = self._requests[0]
        try:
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
                self._steps = next_slice(self._steps, time.perf_counter() - began)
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
