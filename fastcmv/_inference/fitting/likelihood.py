"""The particle likelihood as a function of the free parameters, on all the cores."""

import concurrent.futures as futures
import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from fastcmv._data.observations import Observations
from fastcmv._engine.options import Options
from fastcmv._engine.progress import SLICE, Progress, check_progress, new_bar
from fastcmv._engine.step import advance
from fastcmv._errors import FilterError, ModelError
from fastcmv._inference.fitting.parameters import Free
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats
from fastcmv._numba.threads import WORK_PER_THREAD, reserve_threads
from fastcmv._runs.replay import Replay

T = TypeVar("T")

_LARGE = 2**18  # numbers in a cloud that is better shared by the threads than copied for each


class Likelihood:
    """Each value depends on its point and seed alone, never on the thread that computed it."""

    def __init__(
        self, model: Model, observations: Observations, options: Options, inputs: Any, free: Free
    ) -> None:
        self._model, self._free = model, free
        self._new_replay = lambda: Replay(model, observations, options, inputs)
        self._idle = [self._new_replay()]
        self._pool: futures.Executor | None = None
        self._threads, self._stopped, self._lock = 1, False, threading.Lock()
        self._bar: Any = None
        self.runs = self.failures = 0
        self.failure: Exception | None = None  # the first that was met
        self.at(free.start, 0)  # compile here, where Ctrl-C can reach

    def at(self, point: Floats, seed: int) -> float:
        """The log-likelihood from one run; minus infinity if the filter fails."""
        if not np.isfinite(point).all():
            return -math.inf
        replay = self._idle.pop()
        try:
            return self._run(replay, self._model.with_params(**self._free.split(point)), seed)
        except (FilterError, ModelError) as error:
            with self._lock:
                self.failure, self.failures = self.failure or error, self.failures + 1
            return -math.inf
        finally:
            self._idle.append(replay)
            with self._lock:
                self.runs += 1
            if self._pool is None:
                self._show()

    def _run(self, replay: Replay, model: Model, seed: int) -> float:
        def loop(steps: int) -> int:
            if self._stopped:
                raise futures.CancelledError
            return advance(engine.run, steps)

        with np.errstate(all="ignore"):  # `initial` may be asked for the root of a negative number
            engine = replay.start(model, seed)
            engine.walk(False, loop, threaded=self._pool is None)
        value = engine.run.log_likelihood
        return value if math.isfinite(value) else -math.inf

    def at_each(self, points: Floats, rng: np.random.Generator) -> Floats:
        """One run at each row, each with a seed of its own."""
        jobs = list(enumerate(zip(points, rng.integers(2**63, size=len(points)), strict=True)))
        values, queue = np.empty(len(jobs)), iter(jobs)

        def work(_: int) -> None:
            for row, (point, seed) in queue:
                values[row] = self.at(point, int(seed))

        self.map(work, range(self._threads))
        return values

    def give_up(self) -> Exception:
        """The error for a model that works at no value that was tried."""
        error = self.failure or FilterError("the log-likelihood is not finite")
        error.add_note("The filter failed at the model's own parameters and at all those tried.")
        return error

    def map(self, job: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        """``job`` of each item, on the threads of `spread_over`."""
        if self._pool is None:
            return [job(item) for item in items]
        started = [self._pool.submit(job, item) for item in items]
        waiting = set(started)
        while waiting:
            done, waiting = futures.wait(waiting, SLICE, futures.FIRST_EXCEPTION)
            for future in done:
                future.result()
            self._show()
        return [future.result() for future in started]

    def _show(self) -> None:
        if self._bar is not None:
            self._bar.update(self.runs - self._bar.n)

    @contextlib.contextmanager
    def spread_over(self, most: int, progress: Progress, runs: int | None = None) -> Iterator[None]:
        """Hold up to ``most`` threads and a bar. On leaving, the runs under way are stopped."""
        check_progress(progress)
        particles, self.runs, self.failures = self._idle[0].engine.particles, 0, 0
        small = particles.n * particles.components < _LARGE
        with contextlib.ExitStack() as stack:
            self._threads = stack.enter_context(reserve_threads(most * WORK_PER_THREAD * small))
            if self._threads > 1:
                self._idle += [self._new_replay() for _ in range(self._threads - 1)]
                self._pool = futures.ThreadPoolExecutor(self._threads)
                stack.callback(self._pool.shutdown, cancel_futures=True)
            bar = new_bar(progress, total=runs, unit="run", delay=progress == "auto")
            if bar is not None:
                self._bar = stack.enter_context(bar)
            try:
                yield
            finally:
                self._stopped = True
