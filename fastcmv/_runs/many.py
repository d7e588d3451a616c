"""Many runs across the cores, on the package's one pool of Python threads."""

import bisect
import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import Any, TypeVar

from fastcmv._engine.diagnosis import warn_of_collapse
from fastcmv._engine.engine import Engine, ScheduledData
from fastcmv._engine.population.choice import NoiseHidden, most_states
from fastcmv._engine.progress import SLICE, Progress, check_progress, next_slice, progress_bar
from fastcmv._engine.run import DEGENERATE, ESS
from fastcmv._numba.threads import MAX_THREADS, WORK_PER_THREAD, reserve_threads
from fastcmv._result import Result
from fastcmv._runs.batch import Batch, advance_batch
from fastcmv._runs.filter import run_filter
from fastcmv._runs.requests import (
    LARGE_RUN,
    Group,
    Request,
    name_the_run,
    naming_the_run,
    read_groups,
)

T = TypeVar("T")

# The most runs and particle-steps in a batch. Larger batches return to Python less often, and
# smaller ones even out the threads.
_BATCH_RUNS = 32
_BATCH_WORK = 2e6
_STEP_WORK = 64  # a step's fixed cost, in particles


class Pool(contextlib.ExitStack):
    """Up to ``most`` threads, for jobs that each drive an engine of their own.

    A job looks at ``stopped`` between its slices of steps. It is set when the block ends, for
    whatever reason.
    """

    def __init__(self, most: int) -> None:
        super().__init__()
        self.stopped = False
        self.threads = self.enter_context(reserve_threads(most * WORK_PER_THREAD))
        self._executor = futures.ThreadPoolExecutor(self.threads, "fastcmv")
        self.callback(self._stop)

    def _stop(self) -> None:
        self.stopped = True
        self._executor.shutdown(wait=False, cancel_futures=True)  # Ctrl-C waits for no compilation

    def map(
        self, job: Callable[[Any], T], items: Iterable[Any], poll: Callable[[], None]
    ) -> list[T]:
        """``job`` of each item. Meanwhile this thread calls ``poll``, and answers Ctrl-C."""
        started = [self._executor.submit(job, item) for item in items]
        waiting = set(started)
        while waiting:
            done, waiting = futures.wait(waiting, SLICE, futures.FIRST_EXCEPTION)
            for future in done:
                future.result()
            poll()
        return [future.result() for future in started]


def run_many(runs: Iterable[Any], *, progress: Progress = "auto", comm: Any = None) -> list[Result]:
    """`run_filter` for each of ``runs``, across the cores, with the same bits as one by one.

    A run is a dict of `run_filter`'s arguments, or a tuple of the positional ones that may end in
    a dict of the others. Runs may differ in anything. They cost least when they share their
    observations, and their models come from one model's `with_params`.

    ``progress`` is as in `run_filter`.

    >>> results = run_many((model, observations, 100, {"seed": seed}) for seed in range(1000))

    An error begins with the run that raised it, as in ``runs[17]: ...``. The ranks of an mpi4py
    communicator ``comm`` share out the runs, and each gets all the results.
    """
    if comm is None:
        check_progress(progress)
        results = _run_groups(read_groups(runs), progress)
    else:
        from fastcmv._mpi.backend import deal_out  # here, since importing mpi4py starts MPI

        results = deal_out(comm, runs, progress, _run_groups)
    return [results[number] for number in range(len(results))]


def _run_groups(groups: list[Group], progress: Progress) -> dict[int, Result]:
    """The small runs go side by side, and then each large one takes all the cores."""
    queue = _RunQueue(groups)
    queue.run_small(progress)
    for group in queue.large:
        for number, model, seed in group.requests:
            own: dict[str, Any] = {"model": model, "seed": seed, "progress": progress}
            with naming_the_run(number):
                queue.results[number] = run_filter(**group.arguments | own)
    return queue.results


class _RunQueue:
    """The runs that are left, and the results so far."""

    def __init__(self, groups: list[Group]) -> None:
        self._sizes = sorted(group.options.n_particles for group in groups for _ in group.requests)
        self.large: list[Group] = []
        self._small: list[Group] = []
        for group in groups:
            is_large = self.is_large(group, group.options.n_particles)
            (self.large if is_large else self._small).append(group)
        self.total = sum(len(group.requests) for group in self._small)
        self.results: dict[int, Result] = {}
        self.least_ess: dict[Any, tuple[float, int, Group]] = {}  # for each structure
        self.lock = threading.Lock()  # one thread prepares a batch while the others compute

    def is_large(self, group: Group, work: float) -> bool:
        """Whether a run of so much ``work`` a step is faster on all the cores than on one."""
        usable_threads = work // WORK_PER_THREAD
        peers = len(self._sizes) - bisect.bisect_left(self._sizes, group.options.n_particles)
        return usable_threads >= LARGE_RUN or min(usable_threads, MAX_THREADS) > peers

    def run_small(self, progress: Progress) -> None:
        with (
            progress_bar(progress, lambda: (len(self.results), self.total), "run") as show,
            Pool(self.total) as pool,
        ):
            self.batches = self._cut(pool.threads)
            runners = [_BatchRunner(self, pool) for _ in range(pool.threads)]
            pool.map(_BatchRunner.work, runners, show)
        for _, number, group in self.least_ess.values():
            warn_of_collapse(self.results[number], group.options, f"runs[{number}]: ")

    def _cut(self, threads: int) -> Iterator[tuple[Group, ScheduledData]]:
        """Batches shrink towards the end, so that the threads finish together."""
        left = self.total
        for group in self._small:
            data = group.scheduled()
            steps = int(data.schedule.steps.sum()) + 1
            states = most_states(group.requests[0].model, group.options)
            fitting = _BATCH_WORK / (steps * (states + _STEP_WORK))
            first = 0
            while first < len(group.requests):
                size = math.ceil(min(_BATCH_RUNS, fitting, left / (2 * threads)))
                requests = group.requests[first : first + size]
                first += size
                left -= len(requests)
                yield group._replace(requests=requests), data


class _BatchRunner:
    """One thread. It keeps its engine for as long as the runs fit it."""

    def __init__(self, queue: _RunQueue, pool: Pool) -> None:
        self._queue = queue
        self._pool = pool
        self._engine_fits: Any = None
        self._slice_steps = 1  # carries over from one batch to the next

    def work(self) -> None:
        with self._queue.lock:
            batch = self._next_batch()
        while batch and self._walk(batch):
            with self._queue.lock:
                self._collect(batch)
                batch = self._next_batch()

    def _next_batch(self) -> Batch | None:
        queue = self._queue
        while not self._pool.stopped and (taken := next(queue.batches, None)):
            self._group, data = taken
            first, *others = self._group.requests
            if first.model.initial.reads_inputs:
                first, *others = (r._replace(model=data.start(r.model)) for r in (first, *others))
            with naming_the_run(first.number):
                self._start_engine(first, data)
            if not queue.is_large(self._group, self._engine.work):
                return self._fill(others)
            queue.large.append(self._group)  # few particles, but costly terms or many cells
            queue.total -= len(self._group.requests)
        return None

    def _start_engine(self, request: Request, data: ScheduledData) -> None:
        needed = self._group.structure, data.layout, tuple(data.layout.inputs)
        if needed == self._engine_fits:
            self._engine.restart(request.model, request.seed)
        else:
            options = self._group.options
            self._engine: Engine = Engine(request.model, options, data.layout, request.seed)
            self._engine_fits = needed
            self._slice_steps = 1
        self._engine.load(data.schedule)

    def _fill(self, others: list[Request]) -> Batch:
        batch = Batch(self._engine, 1 + len(others))
        for number, model, seed in others:
            try:  # cheaper than `naming_the_run`, in a loop that tiny runs spend their time in
                batch.add(model, seed)
            except Exception as error:
                name_the_run(error, number)
                raise
        return batch

    def _walk(self, batch: Batch) -> bool:
        """Whether it got as far as it can."""
        try:
            while not self._pool.stopped:
                began = time.perf_counter()
                if not advance_batch(batch, self._slice_steps):
                    return True
                self._slice_steps = next_slice(self._slice_steps, time.perf_counter() - began)
            return False
        except NoiseHidden:  # only a `Filter` can go on with crowds
            return True
        except Exception:
            failed = self._group.requests[batch.done]
            self._engine.seed = failed.seed
            with naming_the_run(failed.number), self._engine.explaining():
                raise

    def _collect(self, batch: Batch) -> None:
        queue = self._queue
        group = self._group
        if batch.done < len(group.requests):
            queue.large.append(group)
            queue.total -= len(group.requests)
            return
        for request, result in zip(group.requests, batch.results(), strict=True):
            queue.results[request.number] = result
        ess = batch.tables[:, ESS].min(axis=1)
        ess[~batch.tables[:, DEGENERATE].any(axis=1)] = math.inf
        worst = int(ess.argmin())
        found = ess.item(worst), group.requests[worst].number, group
        queue.least_ess[group.structure] = min(queue.least_ess.get(group.structure, found), found)
