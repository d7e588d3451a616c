"""Simulate a model's true state and the data that it gives rise to."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, overload

import numpy as np

from fastcmv._data.inputs import Inputs
from fastcmv._data.numbers import as_float, as_floats
from fastcmv._data.observations import Observations
from fastcmv._data.schedule import count_steps, plan
from fastcmv._engine.bound_model import DataLayout
from fastcmv._engine.diagnosis import kind_of_data, warn_of_collapse
from fastcmv._engine.engine import ScheduledData
from fastcmv._engine.options import Options, whole_number
from fastcmv._engine.progress import Progress, check_progress
from fastcmv._errors import ModelError
from fastcmv._kernels.memory import room_for
from fastcmv._kernels.seeds import settle_seed
from fastcmv._measure.term import Term
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats
from fastcmv._result import Result
from fastcmv._runs.simulator import Experiment, Outcomes, filter_of, simulate_many, simulate_one

_DOUBLES_A_STEP = 48.0  # about: the schedules, the tables and the data of a one-dimensional model


@dataclasses.dataclass(eq=False, repr=False)
class Simulation:
    """The true state ``signal`` at each of ``times``, and the ``observations`` of it.

    ``population`` has the true values of the population's terms, but for those that differ between
    its members.
    """

    times: Floats
    signal: Floats
    observations: Observations
    seed: int
    _law: Result | Callable[[], Result]
    population: dict[str, Floats] = dataclasses.field(default_factory=dict)
    names: tuple[str, ...] | None = None  # of the state's components

    @property
    def law(self) -> Result:
        """The filter of these observations. Unless the truth needed it, it is run on first use."""
        if not isinstance(self._law, Result):
            self._law = self._law()
        return self._law

    def plot(self, *args: Any, **kwargs: Any) -> Any:
        """Draw the signal and its observations: see `fastcmv.plot.simulation`."""
        from fastcmv import plot

        return plot.simulation(self, *args, **kwargs)

    def __repr__(self) -> str:
        return (
            f"Simulation({len(self.times)} rows from t = {self.times[0]:g} to {self.times[-1]:g})"
        )


class Laws(NamedTuple):
    """The fields of many paths' `Result`, each with a first axis of paths."""

    times: Floats
    mean: Floats
    var: Floats
    ess: Floats
    log_likelihood: Floats
    records: dict[str, Floats]


class Simulations(Sequence[Simulation]):
    """Independent simulations. ``[i]`` is one `Simulation`, whose ``law`` has no ``final`` cloud.

    ``signal`` and the arrays of ``population`` and ``law`` have a first axis of paths.
    """

    def __init__(self, experiment: Experiment, outcomes: Outcomes) -> None:
        self.times = experiment.schedule.times
        self.signal = outcomes.signal
        self.population = outcomes.population
        self.seed = experiment.seed
        self._experiment = experiment
        self._outcomes = outcomes
        self._made: dict[int, Simulation] = {}

    def __len__(self) -> int:
        return len(self.signal)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        path = range(len(self))[operator.index(index)]
        if path not in self._made:
            self._made[path] = _simulation(self._experiment, self._outcomes, path)
        return self._made[path]

    @property
    def observations(self) -> list[Observations]:
        """Those of each path: a panel, as `fit` takes one."""
        return [each.observations for each in self]

    @functools.cached_property
    def law(self) -> Laws:
        """Each path's filter. Unless the truths needed them, they are run on first use."""
        laws = self._outcomes.laws
        parts = [laws] if laws is not None else [each.law for each in self]

        def stacked(columns: list[Floats]) -> Floats:
            return np.concatenate(columns).reshape(len(self), -1, *columns[0].shape[1:])

        log_likelihoods = self._outcomes.log_likelihoods
        return Laws(
            times=self.times,
            mean=stacked([part.mean for part in parts]),
            var=stacked([part.var for part in parts]),
            ess=stacked([part.ess for part in parts]),
            log_likelihood=log_likelihoods
            if laws is not None
            else np.array([part.log_likelihood for part in parts]),
            records={k: stacked([part.records[k] for part in parts]) for k in parts[0].records},
        )

    def __repr__(self) -> str:
        return (
            f"Simulations({len(self)} paths of {len(self.times)} rows from "
            f"t = {self.times[0]:g} to {self.times[-1]:g})"
        )


def _simulation(experiment: Experiment, outcomes: Outcomes, path: int) -> Simulation:
    schedule = experiment.schedule
    data = outcomes.data[path]
    if experiment.layout.kind == "samples":
        observations = Observations.from_samples(data, schedule.times, t0=schedule.edges[0])
    else:
        observations = Observations.from_increments(data[1:], schedule.times)
    law: Any = functools.partial(filter_of, experiment, data, path)
    if outcomes.laws is not None:
        rows = len(schedule.times)
        law = outcomes.laws.take(slice(path * rows, (path + 1) * rows))
        law.log_likelihood = outcomes.log_likelihoods.item(path)
    population = {name: values[path] for name, values in outcomes.population.items()}
    signal = outcomes.signal[path]
    names = experiment.model.state_names
    return Simulation(
        observations.times, signal, observations, experiment.seed, law, population, names
    )


@overload
def simulate(model: Model, *span: float, n_paths: None = None, **options: Any) -> Simulation: ...
@overload
def simulate(model: Model, *span: float, n_paths: int, **options: Any) -> Simulations: ...
def simulate(  # type: ignore[misc]
    model: Model,
    t_end: float | None = None,
    dt: float | None = None,
    *,
    times: Any = None,
    t0: float = 0.0,
    n_paths: int | None = None,
    n_particles: int = 10_000,
    n_members: int | None = None,
    seed: int | None = None,
    resample: str | None = "systematic",
    ess_threshold: float | None = None,
    record: Mapping[str, Term] | None = None,
    method: str = "auto",
    qmc: bool = False,
    kind: str | None = None,
    inputs: Any = None,
    channels: int | None = None,
    progress: Progress = "auto",
) -> Simulation | Simulations:
    """Draw the true state and its observations from ``t0`` to ``t_end``, in steps of at most dt.

    The truth's ``measure`` comes from a filter of ``n_particles`` that runs beside it, on the data
    that are returned.

    Args:
        times: when to observe; by default after every step. A path also has a row at ``t0``.
        n_paths: make so many independent truths, each with its own filter, on all the cores. One
            seed gives them the same noise whatever the parameters.
        n_members: the size of the true population, of which the truth is one member. The default is
            ``n_particles``.
        kind: "samples" makes samples of a ``sensor``, which by default makes a "path".
        channels: the length of ``out`` in ``sensor`` or ``sample``, if the model leaves it open.

    ``resample``, ``ess_threshold``, ``record``, ``method``, ``qmc``, ``inputs`` and ``progress``
    are as in `run_filter`.
    """
    check_progress(progress)
    options = Options.checked(
        model,
        n_particles,
        dt,
        resample,
        ess_threshold,
        record,
        method=method,
        qmc=qmc,
        n_members=n_members,
    )
    kind = kind_of_data(model, kind)
    if dt is None and not model.discrete:
        raise ValueError("simulate needs dt, the longest step")
    if model.has("log_density") and not model.has("sample"):
        raise ModelError("to simulate samples, give the model sample=, which draws y given x")
    t0 = as_float(t0, "t0")
    marks = _times(model, kind, t0, t_end, options.dt or 1.0, times)
    missing = np.full(marks.size, np.nan)
    if kind == "samples":
        blank = Observations.from_samples(missing, marks, t0=t0)
    else:
        blank = Observations.from_increments(missing[1:], marks)
    parsed = Inputs.of(inputs)
    schedule, clock = plan(blank, None, dt=options.dt, discrete=model.discrete, inputs=parsed)
    observed = None if channels is None else (whole_number(channels, "channels"),)
    layout = DataLayout(kind, observed, clock.input_shapes)
    model = ScheduledData(schedule, clock).start(model)
    experiment = Experiment(model, options, layout, schedule, settle_seed(seed), progress)
    if n_paths is None:
        outcomes = simulate_one(experiment)
    else:
        outcomes = simulate_many(experiment, whole_number(n_paths, "n_paths"))
    if outcomes.laws is not None:
        warn_of_collapse(outcomes.laws, options)
    if n_paths is None:
        return _simulation(experiment, outcomes, 0)
    return Simulations(experiment, outcomes)


def _times(model: Model, kind: str, t0: float, t_end: Any, dt: float, given: Any) -> Floats:
    """The times of the rows."""
    end = math.inf if t_end is None else as_float(t_end, "t_end")
    if given is None:
        if not t0 < end < math.inf:
            raise ValueError(f"t_end must be a finite time after t0 = {t0}, not {t_end}")
        marks = np.array([t0, end])
    else:
        marks = np.atleast_1d(as_floats(given, "times"))
        ordered = marks.ndim == 1 and marks.size and (np.diff(marks) >= 0).all()
        if not (ordered and t0 <= marks[0] and marks[-1] <= end + 1e-9 * (end - t0)):
            raise ValueError(f"times must be in order, from t0 = {t0} to t_end = {t_end}")
        if kind == "samples":
            return marks
        marks = np.union1d(t0, marks)
        if marks.size < 2:
            raise ValueError(f"times must go beyond t0 = {t0}")
    steps = count_steps(marks[:-1], marks[1:], dt).sum()
    with room_for(_DOUBLES_A_STEP * steps, f"a simulation of {steps} steps"):
        if given is not None:
            return marks
        times = np.interp(np.arange(steps + 1), [0, steps], marks)
    return times[1:] if model.reset else times  # at t0 nothing has been counted
