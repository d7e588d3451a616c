"""The filter: whole, or a piece of data at a time."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np

from fastcmv._cloud import Cloud
from fastcmv._data.clock import Clock
from fastcmv._data.observations import Observations
from fastcmv._engine.bound_model import DataLayout, size_of
from fastcmv._engine.cloud import Snapshot
from fastcmv._engine.engine import Engine, ScheduledData, schedule_data
from fastcmv._engine.footprint import require_room_for_run, snapshot_doubles
from fastcmv._engine.options import Options, whole_number
from fastcmv._engine.population.choice import MEMBERS, NoiseHidden
from fastcmv._engine.progress import Progress, check_progress
from fastcmv._errors import ModelError
from fastcmv._kernels.memory import Budget
from fastcmv._kernels.seeds import Stream, stream_key
from fastcmv._measure.term import Term
from fastcmv._model import Model, checked_terms
from fastcmv._result import Result
from fastcmv._runs import identity
from fastcmv._runs.backend import Backend, backend_for
from fastcmv._runs.checkpoint import Checkpoint
from fastcmv._runs.forecast import Forecast, Outlook, run_forecast


class Filter:
    """A weighted cloud that takes in observations as they come.

    However the data is cut into pieces, the rows have the same bits.

    ``model``, ``n_particles``, ``dt``, ``seed``, ``resample``, ``ess_threshold``, ``record``,
    ``scheme``, ``jitter``, ``method``, ``inflation``, ``qmc``, ``n_members``, ``progress`` and
    ``comm`` are as in `run_filter`.

    >>> live = Filter(model, 100_000, seed=1)
    >>> for piece in pieces:
    ...     print(live.update(piece).mean[-1])
    """

    _SNAPSHOTS = 2  # during an update: the cloud before it, to undo it, and the cloud after

    def __init__(
        self,
        model: Model,
        n_particles: int,
        *,
        dt: float | None = None,
        seed: int | None = None,
        resample: str | None = "systematic",
        ess_threshold: float | None = None,
        record: Mapping[str, Term] | None = None,
        scheme: str = "euler",
        jitter: float | bool | None = None,
        method: str = "auto",
        inflation: float | None = None,
        qmc: bool = False,
        n_members: int | None = None,
        progress: Progress = "auto",
        comm: Any = None,
    ) -> None:
        self._backend = backend_for(comm)
        with self._backend.together():
            options = Options.checked(
                model,
                n_particles,
                dt,
                resample,
                ess_threshold,
                record,
                scheme,
                jitter,
                method,
                qmc,
                n_members=n_members,
                inflation=inflation,
            )
            self._begin(model, options, self._backend.settle_seed(seed), progress)
            if not model.initial.reads_inputs:  # else the first data bring them
                self._draw()

    def _begin(self, model: Model, options: Options, seed: int, progress: Progress) -> None:
        check_progress(progress)
        self._backend.admit(model, options)
        self._model = model
        self._options = options
        self._progress = self._backend.progress(progress)
        self._seed = seed
        self._first_params = dict(model.params)
        self._clock: Clock | None = None
        self._engine: Engine | None = None
        self._snapshot: Snapshot | None = None

    def _draw(self) -> None:
        key = stream_key(self._seed, Stream.FILTER)
        admit = functools.partial(require_room_for_run, self._model, self._options, self._SNAPSHOTS)
        with Budget():
            self._particles = self._backend.draw(self._model, self._options, key, admit)

    def _schedule(self, observations: Observations, inputs: Any) -> ScheduledData:
        data = schedule_data(self._model, observations, self._options, inputs, self._clock)
        if self._clock is None and self._model.initial.reads_inputs:
            self._model = data.start(self._model)
            self._snapshot = None
            self._draw()
        return data

    @property
    def model(self) -> Model:
        return self._model

    @property
    def seed(self) -> int:
        """The seed given, or the one that was drawn in its place."""
        return self._seed

    @property
    def time(self) -> float | None:
        """The time of the last row; None before the first update."""
        return None if self._clock is None else self._clock.time

    @property
    def log_likelihood(self) -> float:
        """The log-density of all the data so far."""
        return self._kept().log_likelihood

    @property
    def cloud(self) -> Cloud:
        """The particles now. Later updates leave the cloud that this returns as it is.

        With ``comm`` it is this rank's `CloudShare`.
        """
        return self._backend.cloud(self._kept())

    def _kept(self) -> Snapshot:
        if not hasattr(self, "_particles"):
            raise ValueError("initial reads c, so there is no cloud before the first update")
        self._snapshot = self._snapshot or Snapshot.of(self._particles, copy=True)
        return self._snapshot

    def update(self, observations: Observations, *, inputs: Any = None) -> Result:
        """Take in the next piece of data, and return its rows, with the likelihood so far.

        If this fails or is interrupted, the filter is as it was before the call.

        ``observations`` is that piece. ``inputs`` replace the earlier ones from their first time
        on.
        """
        before = None
        try:
            with self._backend.together():
                data = self._schedule(observations, inputs)
                before = self._kept()
                result, snapshot = self._filter(data, copy=True)
        except BaseException:
            if before is not None:
                self._rewind(before)
            raise
        self._clock = data.clock
        self._snapshot = snapshot
        return result

    def set_params(self, /, **params: Any) -> None:
        """Use these values from the next update on. Nothing is compiled again."""
        model = self._model.with_params(**params)
        for name in params:
            old = np.shape(self._model.params[name])
            new = np.shape(model.params[name])
            if old != new:
                raise ModelError(f"params[{name!r}] must keep its shape {old}, but has {new}")
        self._model = model
        if self._engine is not None:
            self._engine.set_params(model)

    def forecast(
        self,
        times: Any,
        *,
        n_paths: int = 1000,
        record: Mapping[str, Term] | None = None,
        quantiles: Any = (0.05, 0.5, 0.95),
        dt: float | None = None,
        inputs: Any = None,
    ) -> Forecast:
        """The law of the state at later ``times``, given the data so far. The filter is unchanged.

        Args:
            n_paths: the simulated futures in ``y``. If the model reads the data to come, through
                ``m`` or ``y``, the forecast is an average over them.
            record: terms to record beside the filter's own.
            quantiles: these go to ``records["quantiles"]``, unless they are None.
            dt: the longest step: by default the filter's own, or on a path without one the length
                of its last step.
            inputs: the future values, which an input needs if it has varied.
        """
        with self._backend.together():
            if self._clock is None:
                raise ValueError("a forecast starts from the last observation: call update first")
            record = {**self._options.record, **checked_terms("record", record)}
            outlook = Outlook.of(
                model=self._model,
                options=dataclasses.replace(self._options, record=record),
                seed=self._seed,
                clock=self._clock,
                snapshot=self._kept(),
                times=times,
                quantiles=quantiles,
                dt=dt,
                inputs=inputs,
                n_paths=whole_number(n_paths, "n_paths"),
                progress=self._progress,
            )
            return run_forecast(self._backend, outlook)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint to ``path``. The file is replaced whole or not at all."""
        options: dict[str, Any] = vars(self._options) | {"seed": self._seed}
        records = list(options.pop("record"))
        with self._backend.together():
            saved = Checkpoint(
                options=options,
                records=records,
                snapshot=self._kept(),
                model=self._description(),
                first_params=self._first_params,
                params=dict(self._model.params),
                clock=self._clock,
            )
            self._backend.write(path, saved)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        model: Model,
        *,
        record: Mapping[str, Term] | None = None,
        progress: Progress = "auto",
        comm: Any = None,
    ) -> Self:
        """Go on from a checkpoint, with the same bits as if never stopped.

        A file holds no code, so give the same ``model``, and any ``record`` again. Parameters that
        `set_params` changed come back as they were when saved. The ranks of ``comm`` need not
        be as many as those that saved.

        ``path`` is the file that `save` wrote, and ``progress`` is as in `run_filter`.
        """
        live = cls.__new__(cls)
        live._backend = backend_for(comm)
        with live._backend.together():
            saved = live._backend.read(path)
            seed = saved.options.pop("seed")
            options = Options.checked(model, **saved.options, record=record)
            live._begin(model, options, seed, progress)
            live._resume(saved, path)
            if record is None and saved.records:
                message = f"give record= again to go on recording {saved.records}"
                warnings.warn(message, stacklevel=2)
        return live

    def _resume(self, saved: Checkpoint, path: str | os.PathLike[str]) -> None:
        model = self._model
        identity.require_same(saved.model, identity.outline(model), path)
        identity.require_params(model.params, [saved.params, saved.first_params], path)
        self._model = model.with_params(**saved.params)
        self._first_params = saved.first_params
        self._rewind(saved.snapshot)
        self._clock = saved.clock
        self._snapshot = saved.snapshot
        if saved.clock is not None:
            # The law is not drawn from again, but a population asks it for the state's shape.
            in_force = {held.name: held.values[0] for held in saved.clock.inputs}
            self._model = self._model.starting_with(in_force)
            self._engine = self._build(saved.clock, has_crowds=MEMBERS in saved.snapshot.attached)
            self._engine.restore(saved.snapshot)
        identity.require_same(saved.model, self._description(), path)

    def _description(self) -> dict[str, Any]:
        functions = self._engine.bound.functions() if self._engine else []
        return identity.describe(self._model, self._particles.shape, functions)

    def _filter(self, data: ScheduledData, *, copy: bool) -> tuple[Result, Snapshot]:
        """Without ``copy``, the snapshot and the last cloud are views of the engine's memory."""
        self._backend.agree_on(self._model, self._options, data.schedule)
        if self._engine and self._engine.bound.has_holes != data.clock.has_holes:
            self._rebuild(data.clock, self._kept())
        engine = self._engine = self._engine or self._build(data.clock)
        engine.load(data.schedule)
        try:
            engine.walk(self._progress)
        except NoiseHidden:
            engine = self._go_on_with_crowds(engine, data)
        snapshot = engine.snapshot(copy=copy)
        return engine.checked_result(self._backend.cloud(snapshot)), snapshot

    def _go_on_with_crowds(self, stopped: Engine, data: ScheduledData) -> Engine:
        """The cloud has been the population so far, so the crowds are drawn from it."""
        from fastcmv._engine.population.crowds import take_over

        snapshot = stopped.snapshot(copy=False)
        self._particles = snapshot.particles(self._options.n_particles)
        engine = self._engine = self._build(data.clock, has_crowds=True)
        take_over(engine, stopped, self._backend.gathered(snapshot).cloud())
        engine.walk(self._progress)
        return engine

    def _build(self, clock: Clock, *, has_crowds: bool = False) -> Engine:
        layout = DataLayout.of(clock)._replace(hides_noise=has_crowds)
        engine = self._backend.engine(
            self._model, self._options, layout, self._seed, particles=self._particles
        )
        self._particles = engine.particles
        copies = snapshot_doubles(self._particles, self._SNAPSHOTS, size_of(engine.bound.attached))
        held = self._snapshot.x.size if self._snapshot else 0
        engine.budget.add(copies - held, f"n_particles = {self._options.n_particles}")
        return engine

    def _rebuild(self, clock: Clock, snapshot: Snapshot) -> None:
        """A path's first missing Y needs an engine whose particles carry more."""
        self._particles = snapshot.particles(self._options.n_particles)
        self._engine = self._build(clock, has_crowds=MEMBERS in snapshot.attached)
        self._engine.restore(snapshot)

    def _rewind(self, snapshot: Snapshot) -> None:
        if self._clock is None or self._engine is None:  # the next data may be of another kind
            self._particles = snapshot.particles(self._options.n_particles)
            self._engine = None
        elif (MEMBERS in self._engine.bound.attached) != (MEMBERS in snapshot.attached):
            self._rebuild(self._clock, snapshot)
        else:
            self._engine.restore(snapshot)

    def __repr__(self) -> str:
        where = "no data yet" if self._clock is None else f"t = {self._clock.time:.6g}"
        return f"Filter({self._options.n_particles} particles, {where})"


class _SingleRun(Filter):
    """A filter that takes its data whole, and so has nothing to undo.

    Building an engine takes longer than a small run does, so such a run leaves its engine for the
    next one like it.
    """

    _SNAPSHOTS = 0
    _SMALL = 2**14  # numbers in the cloud and the data; beyond, building is a small part of a run
    _spare: ClassVar[dict[Any, Engine]] = {}  # the last one, by what it was built for

    def run(self, data: ScheduledData) -> Result:
        size = self._particles.n * self._particles.components + data.schedule.data.size
        if size > self._SMALL or self._model.population or type(self._backend) is not Backend:
            return self._filter(data, copy=False)[0]
        built_for = self._structure(data.layout)
        if engine := self._spare.pop(built_for, None):
            engine.seed = self._seed
            engine.set_params(self._model)
            engine.restore(Snapshot.of(self._particles, copy=False))
            self._engine = engine
        result = self._filter(data, copy=True)[0]
        if self._engine and self._engine.budget.bytes < 100 * 8 * self._SMALL:
            _SingleRun._spare = {built_for: self._engine}
        return result

    def _structure(self, layout: DataLayout) -> Any:
        """The engine keeps alive all that this knows by its id."""
        options = vars(self._options) | {
            "record": tuple((name, id(term)) for name, term in self._options.record.items()),
            "jitter": repr(self._options.jitter),  # True is not a bandwidth of 1
        }
        data = layout._replace(inputs=tuple(layout.inputs.items()))  # type: ignore[arg-type]
        return self._model.structure, self._particles.shape, data, *options.values()


def run_filter(
    model: Model,
    observations: Observations,
    n_particles: int,
    *,
    dt: float | None = None,
    seed: int | None = None,
    resample: str | None = "systematic",
    ess_threshold: float | None = None,
    record: Mapping[str, Term] | None = None,
    scheme: str = "euler",
    jitter: float | bool | None = None,
    method: str = "auto",
    inflation: float | None = None,
    qmc: bool = False,
    n_members: int | None = None,
    inputs: Any = None,
    progress: Progress = "auto",
    comm: Any = None,
) -> Result:
    """The law of the state given the data, at each of ``observations.times``.

    Args:
        dt: the longest step. Samples need it (``math.inf`` for exact moves). On a path, by default
            each gap gets the steps that the model needs, and ``math.inf`` is one step a gap.
        seed: one seed gives the same bits on any number of threads. None draws one, which is then
            ``result.seed``.
        resample: "systematic", "stratified", "multinomial", "residual", or None for never.
        ess_threshold: resample when the effective sample size falls below this share of N. The
            default is 0.5, and with ``qmc`` what suits the state's dimension.
        record: names to terms, whose values at each time go to ``result.records``.
        scheme: how a path is weighed: "euler", "picard", "trapezoid", "order1.5" or "order2".
        jitter: spread the copies that resampling makes. None leaves it to ``method``, and False
            forbids it. True, or a bandwidth from 0 to 1, jitters after every resampling.
        method: "bootstrap" is the papers' scheme, and "guided" steers every row's moves by its
            data. "auto" is the first, with guiding and jitter only where it would fail.
            "kalman" is an ensemble Kalman filter, for many dimensions and a nearly normal law.
        inflation: for "kalman", the factor that widens the cloud after each row. None adapts it.
        qmc: quasi-random particles, which in one to three dimensions are far more accurate.
        n_members: the size of the model's population. By default it is infinite, and stands as a
            cloud of ``n_particles``, or as a crowd of 128 for each particle if the common noise is
            hidden.
        inputs: controls and covariates, which the model's functions read as ``c``.
        progress: "auto" shows a bar on long runs at a terminal or in a notebook.
        comm: an mpi4py communicator, whose ranks share the particles. Each gets the same rows, and
            as ``result.final`` its own `CloudShare`.
    """
    live = _SingleRun(
        model,
        n_particles,
        dt=dt,
        seed=seed,
        resample=resample,
        ess_threshold=ess_threshold,
        record=record,
        scheme=scheme,
        jitter=jitter,
        method=method,
        inflation=inflation,
        qmc=qmc,
        n_members=n_members,
        progress=progress,
        comm=comm,
    )
    with live._backend.together():
        return live.run(live._schedule(observations, inputs))
