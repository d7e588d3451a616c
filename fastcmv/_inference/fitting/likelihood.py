"""The particle likelihood as a function of the free parameters, on all the cores."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fastcmv._engine.engine import Engine, ScheduledData, schedule_data
from fastcmv._engine.options import Options
from fastcmv._engine.progress import Progress, check_progress, progress_bar
from fastcmv._engine.run import ESS, LOG_LIKELIHOOD
from fastcmv._engine.step import advance
from fastcmv._errors import FilterError, ModelError
from fastcmv._inference.fitting.parameters import Box, Free
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats
from fastcmv._numba.threads import MAX_THREADS
from fastcmv._runs.many import Pool

T = TypeVar("T")

_LARGE = 2**18  # numbers in a cloud that is better shared by the threads than copied for each
# A failure is the parameters' own if so many clouds of so few particles all meet it too.
_WITNESSES = 3
_WITNESS_PARTICLES = 4


class Problem(NamedTuple):
    """What is to be estimated, and from what."""

    model: Model
    free: Free
    box: Box
    panel: list[ScheduledData]  # independent series, which share the parameters
    n_particles: int
    given: Mapping[str, Any]  # the options that the user chose

    def options(self, n_particles: int, **chosen: Any) -> Options:
        """Unless the user asks, the filter neither jitters nor changes its method as it goes."""
        plain = {"method": "bootstrap", "jitter": False}
        return Options.checked(self.model, n_particles, **{**plain, **chosen, **self.given})

    def model_at(self, u: Floats) -> Model:
        return self.model.with_params(**self.free.split(self.box.point(u)))


def schedule_panel(
    model: Model, observations: Any, options: Options, inputs: Any
) -> list[ScheduledData]:
    """One series, or a list of them with a list of inputs or the same inputs for all."""
    if not isinstance(observations, list | tuple):
        return [schedule_data(model, observations, options, inputs)]
    if not observations:
        raise ValueError("observations is an empty list; a panel needs at least one series")
    each = inputs if isinstance(inputs, list | tuple) else [inputs] * len(observations)
    if len(each) != len(observations):
        raise ValueError(
            f"inputs is a list of {len(each)}, but observations has {len(observations)} series; "
            "give inputs for each, or one table or dict for all"
        )
    panel = []
    for number, (series, own) in enumerate(zip(observations, each, strict=True)):
        try:
            panel.append(schedule_data(model, series, options, own))
        except ValueError as error:
            raise type(error)(f"observations[{number}]: {error}") from None
    return panel


def series_seed(seed: int, number: int) -> int:
    """The series of a panel must not share their noise."""
    return int(seed) + (number << 64)


class Failure(NamedTuple):
    """A run in which the model gave NaN or infinity, or raised."""

    u: Floats
    error: Exception
    # Only some particles failed. The likelihood is then unknown, whereas it is zero for
    # parameters at which the model is not defined at all.
    partial: bool


class Estimated(NamedTuple):
    """What one run gives."""

    rows: Floats  # each row's part of the log-likelihood; minus infinity if there is none
    least_ess: float = 0.0
    failure: Failure | None = None


class OutOfRuns(Exception):
    """The next runs would pass the budget."""


class Likelihood:
    """Each value depends on its point, seed and options alone, and never on a thread.

    Work is counted in runs of the user's ``n_particles``: one with k times as many counts k.
    """

    def __init__(self, problem: Problem, options: Options) -> None:
        self.problem = problem
        self.options = options
        self.n_rows = sum(len(data.schedule.times) for data in problem.panel)
        self.runs = 0
        self.spent = 0.0
        self.budget = math.inf
        self.reserved = 0  # runs that are kept back from the budget
        self.failures: list[Failure] = []  # of `at_each`, in order
        self.least_ess = math.inf  # of the last `at_each`
        self._error: Exception | None = None  # any, even of data that no particle can explain
        self._layouts = [repr(data.layout) for data in problem.panel]
        self._idle: dict[Any, list[Engine]] = {}
        self._pool: Pool | None = None  # while runs go side by side
        self._show: Callable[[], None] = lambda: None
        self._lock = threading.Lock()
        self.use(options)

    def use(self, options: Options) -> None:
        """Run with these options from now on. They compile here, where Ctrl-C can reach."""
        for key in [key for key in self._idle if key[0] != options.n_particles]:
            del self._idle[key]
        for number in range(len(self._layouts)):
            with self._engine(number, options) as engine:
                self.components = engine.particles.components
        self.options = options

    @contextlib.contextmanager
    def _engine(self, number: int, options: Options) -> Iterator[Engine]:
        """An idle engine for that series of the panel."""
        key = (options.n_particles, repr(options), self._layouts[number])
        with self._lock:
            idle = self._idle.setdefault(key, [])
            engine = idle.pop() if idle else None
        if engine is None:
            data = self.problem.panel[number]
            engine = Engine(data.start(self.problem.model), options, data.layout, 0)
        try:
            yield engine
        finally:
            idle.append(engine)

    @property
    def cost(self) -> float:
        """Of one run with the present options."""
        return max(1.0, self.options.n_particles / self.problem.n_particles)

    def chosen_options(self) -> dict[str, Any]:
        """The keywords with which `run_filter` runs the present filter."""
        chosen = {name: getattr(self.options, name) for name in ("method", "qmc", "jitter")}
        return {**self.problem.given, **chosen}

    def at(self, u: Floats, seed: int) -> Estimated:
        """One run of the filter over each series."""
        try:
            return self._estimate(u, seed)
        finally:
            with self._lock:
                self.runs += 1
                self.spent += self.cost
            if self._pool is None:
                self._show()

    def _estimate(self, u: Floats, seed: int) -> Estimated:
        nothing = np.full(self.n_rows, -math.inf)
        if not np.isfinite(u).all():
            return Estimated(nothing)
        model = self.problem.model_at(u)
        rows = []
        least_ess = math.inf
        for number in range(len(self._layouts)):
            with self._engine(number, self.options) as engine:
                if error := self._walk(engine, model, number, seed):
                    self._error = self._error or error
                    if _is_unexplained(engine, error):
                        return Estimated(nothing)
                    partial = not self._all_fail(model, number, engine.scope.step)
                    return Estimated(nothing, failure=Failure(u, error, partial))
                rows.append(np.diff(engine.run.table[LOG_LIKELIHOOD], prepend=0.0))
                least_ess = min(least_ess, engine.run.table[ESS].min())
        return Estimated(np.concatenate(rows), least_ess)

    def _walk(self, engine: Engine, model: Model, number: int, seed: int) -> Exception | None:
        """Filter one series, and return the error if there is one."""

        def loop(steps: int) -> int:
            if self._pool and self._pool.stopped:
                raise CancelledError
            return advance(engine.run, steps)

        engine.scope.step = 0  # where a failure of `initial` happens
        try:
            with np.errstate(all="ignore"):  # `initial` may take the root of a negative number
                data = self.problem.panel[number]
                engine.restart(data.start(model), series_seed(seed, number))
                engine.load(data.schedule)
                engine.walk(False, loop, threaded=self._pool is None)
        except (FilterError, ModelError) as error:
            return error
        return None

    def _all_fail(self, model: Model, number: int, step: int) -> bool:
        """Whether tiny clouds fail by that step too, so that the particles are not to blame."""
        with self._engine(number, self.problem.options(_WITNESS_PARTICLES)) as engine:
            for seed in range(_WITNESSES):
                error = self._walk(engine, model, number, seed)
                if not error or _is_unexplained(engine, error) or engine.scope.step > step:
                    return False
        return True

    def at_each(self, points: Floats, seeds: Any) -> Floats:
        """`Estimated.rows` at each row of ``points``, with a seed for each or one for all."""
        if self.spent + (len(points) + self.reserved) * self.cost > self.budget:
            raise OutOfRuns
        results: list[Any] = [None] * len(points)
        queue = iter(list(enumerate(np.broadcast_to(seeds, len(points)))))

        def work(_: int) -> None:
            for row, seed in queue:
                results[row] = self.at(points[row], seed)

        self.map(work, range(min(len(points), self._pool.threads if self._pool else 1)))
        self.failures += [each.failure for each in results if each.failure]
        self.least_ess = min(each.least_ess for each in results)
        return np.array([each.rows for each in results])

    def give_up(self) -> Exception:
        """The error for a model that works at no value that was tried."""
        error = self.failures[0].error if self.failures else self._error
        error = error or FilterError("the log-likelihood is not finite")
        error.add_note("The filter failed at the model's own parameters and at all those tried.")
        return error

    def refuse(self, failures: Sequence[Failure], what: str) -> Exception:
        """The error for partial ``failures`` that could shape the ``what``."""
        first = failures[0]
        values = self.problem.box.point(first.u)
        pairs = zip(self.problem.free.labels, values, strict=True)
        where = ", ".join(f"{label} = {value:.5g}" for label, value in pairs)
        return type(first.error)(
            f"some particles failed in {len(failures)} runs at likely values of the parameters. "
            f"The likelihood there is unknown, not zero, so the {what} would be wrong. Make the "
            f"model valid for every state that it can reach. The first, with {where}: {first.error}"
        )

    def map(self, job: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        """``job`` of each item, on the threads of `working`."""
        if self._pool is None:
            return [job(item) for item in items]
        return self._pool.map(job, items, self._show)

    @contextlib.contextmanager
    def working(self, progress: Progress, budget: float) -> Iterator[None]:
        """Hold the threads and a bar, for so much work. On leaving, runs under way are stopped."""
        check_progress(progress)
        before = self.spent
        self.budget = before + budget
        is_small = self.problem.n_particles * self.components < _LARGE

        def status() -> tuple[int, int | None]:
            return int(self.spent - before), math.ceil(budget) if budget < math.inf else None

        with (
            progress_bar(progress, status, "run") as self._show,
            Pool(MAX_THREADS * is_small) as pool,
        ):
            self._pool = pool if pool.threads > 1 else None
            yield


def _is_unexplained(engine: Engine, error: Exception) -> bool:
    """Whether every weight is zero. That is no failure, but an estimate of zero."""
    return isinstance(error, FilterError) and engine.particles.log_weights.max() == -math.inf
