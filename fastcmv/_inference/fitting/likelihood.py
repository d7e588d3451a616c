"""The particle likelihood as a function of the free parameters, on all the cores."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any, TypeVar

import numpy as np

from fastcmv._data.observations import Observations
from fastcmv._engine.engine import Engine, schedule_data
from fastcmv._engine.options import Options
from fastcmv._engine.progress import Progress, check_progress, progress_bar
from fastcmv._engine.step import advance
from fastcmv._errors import FilterError, ModelError
from fastcmv._inference.fitting.parameters import Free
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats
from fastcmv._runs.many import Pool

T = TypeVar("T")

_LARGE = 2**18  # numbers in a cloud that is better shared by the threads than copied for each


class Likelihood:
    """Each value depends on its point and seed alone, never on the thread that computed it."""

    def __init__(
        self, model: Model, observations: Observations, options: Options, inputs: Any, free: Free
    ) -> None:
        self._model = model
        self._free = free
        data = schedule_data(model, observations, options, inputs)
        self._schedule = data.schedule
        self._new_engine = functools.partial(Engine, model, options, data.layout, 0)
        self._idle = [self._new_engine()]
        self._pool: Pool | None = None  # while runs go side by side
        self._show: Callable[[], None] = lambda: None
        self._lock = threading.Lock()
        self.runs = self.failures = 0
        self.failure: Exception | None = None  # the first that was met
        self.at(free.start, 0)  # compile here, where Ctrl-C can reach

    def at(self, point: Floats, seed: int) -> float:
        """The log-likelihood from one run; minus infinity if the filter fails."""
        if not np.isfinite(point).all():
            return -math.inf
        engine = self._idle.pop()
        try:
            return self._run(engine, self._model.with_params(**self._free.split(point)), seed)
        except (FilterError, ModelError) as error:
            with self._lock:
                self.failure = self.failure or error
                self.failures += 1
            return -math.inf
        finally:
            self._idle.append(engine)
            with self._lock:
                self.runs += 1
            if self._pool is None:
                self._show()

    def _run(self, engine: Engine, model: Model, seed: int) -> float:
        def loop(steps: int) -> int:
            if self._pool and self._pool.stopped:
                raise CancelledError
            return advance(engine.run, steps)

        with np.errstate(all="ignore"):  # `initial` may be asked for the root of a negative number
            engine.restart(model, seed)
            engine.load(self._schedule)
            engine.walk(False, loop, threaded=self._pool is None)
        value = engine.run.log_likelihood
        return value if math.isfinite(value) else -math.inf

    def at_each(self, points: Floats, rng: np.random.Generator) -> Floats:
        """One run at each row, each with a seed of its own."""
        jobs = list(enumerate(zip(points, rng.integers(2**63, size=len(points)), strict=True)))
        values = np.empty(len(jobs))
        queue = iter(jobs)

        def work(_: int) -> None:
            for row, (point, seed) in queue:
                values[row] = self.at(point, int(seed))

        self.map(work, range(len(self._idle)))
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
        return self._pool.map(job, items, self._show)

    @contextlib.contextmanager
    def spread_over(self, most: int, progress: Progress, runs: int | None = None) -> Iterator[None]:
        """Hold up to ``most`` threads and a bar. On leaving, the runs under way are stopped."""
        check_progress(progress)
        self.runs = self.failures = 0
        particles = self._idle[0].particles
        is_small = particles.n * particles.components < _LARGE
        with (
            progress_bar(progress, lambda: (self.runs, runs), "run") as self._show,
            Pool(most * is_small) as pool,
        ):
            if pool.threads > 1:
                self._idle += [self._new_engine() for _ in range(pool.threads - 1)]
                self._pool = pool
            yield
