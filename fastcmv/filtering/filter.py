"""The filter: whole, or a piece of data at a time."""

from collections.abc import Mapping
from typing import Any

from fastcmv.cloud import Cloud
from fastcmv.data.inputs import Inputs
from fastcmv.filtering.clock import Clock
from fastcmv.filtering.diagnosis import warn_of_collapse
from fastcmv.filtering.engine import Engine, Snapshot, require_pairing
from fastcmv.filtering.options import Options
from fastcmv.filtering.progress import Progress, check_progress
from fastcmv.filtering.schedule import Schedule, plan
from fastcmv.filtering.start import draw_particles
from fastcmv.kernels.seeds import Stream, settle_seed, stream_key
from fastcmv.measure.particles import Particles
from fastcmv.measure.term import Term
from fastcmv.model import Model
from fastcmv.observations import Observations
from fastcmv.result import Result


class Filter:
    """A weighted cloud that takes in observations as they come. The options are `run_filter`'s.

    However the data is cut into pieces, the rows have the same bits.

    >>> live = Filter(model, 100_000, seed=1)
    >>> for piece in pieces:
    ...     print(live.update(piece).mean[-1])
    """

    def __init__(
        self,
        model: Model,
        n_particles: int,
        *,
        dt: float | None = None,
        seed: int | None = None,
        resample: str | None = "systematic",
        ess_threshold: float = 0.5,
        record: Mapping[str, Term] | None = None,
        scheme: str = "euler",
        progress: Progress = "auto",
    ) -> None:
        check_progress(progress)
        self._options = Options.checked(
            model, n_particles, dt, resample, ess_threshold, record, scheme
        )
        self._model, self._progress, self._seed = model, progress, settle_seed(seed)
        self._key = stream_key(self._seed, Stream.FILTER)
        self._particles = draw_particles(model, self._options.n_particles, self._key)
        self._clock: Clock | None = None
        self._engine: Engine | None = None
        self._snapshot: Snapshot | None = None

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
        """The particles now. Later updates leave the cloud that this returns as it is."""
        return self._kept().cloud()

    def _kept(self) -> Snapshot:
        self._snapshot = self._snapshot or Snapshot.of(self._particles, copy=True)
        return self._snapshot

    def update(self, observations: Observations, *, inputs: Any = None) -> Result:
        """Take in the next piece of data, and return its rows, with the likelihood so far.

        If this fails or is interrupted, the filter is as it was before the call.
        """
        schedule, clock = self._plan(observations, inputs)
        before = self._kept()
        try:
            result, snapshot = self._run(schedule, clock, copy=True)
        except BaseException:
            self._rewind(before)
            raise
        self._clock, self._snapshot = clock, snapshot
        return result

    def _plan(self, observations: Observations, inputs: Any) -> tuple[Schedule, Clock]:
        if self._clock is None and isinstance(observations, Observations):
            require_pairing(self._model, observations)
        dt, discrete = self._options.dt, self._model.discrete
        return plan(observations, self._clock, dt=dt, discrete=discrete, inputs=Inputs.of(inputs))

    def _run(self, schedule: Schedule, clock: Clock, *, copy: bool) -> tuple[Result, Snapshot]:
        engine = self._engine = self._engine or self._build(clock)
        engine.load(schedule)
        engine.walk(self._progress)
        snapshot = engine.snapshot(copy=copy)
        result = engine.result(snapshot.cloud())
        warn_of_collapse(result, self._options.n_particles, self._options.resample is not None)
        return result, snapshot

    def _build(self, clock: Clock) -> Engine:
        return Engine.of(self._model, self._particles, self._options, clock, self._key, self._seed)

    def _rewind(self, snapshot: Snapshot) -> None:
        if self._clock is None or self._engine is None:  # the next data may be of another kind
            self._particles, self._engine = Particles(len(snapshot.x), snapshot.x.shape[1:]), None
            snapshot.put_into(self._particles)
        else:
            self._engine.restore(snapshot)

    def __repr__(self) -> str:
        where = "no data yet" if self._clock is None else f"t = {self._clock.time:.6g}"
        return f"Filter({self._options.n_particles} particles, {where})"


def run_filter(
    model: Model,
    observations: Observations,
    n_particles: int,
    *,
    dt: float | None = None,
    seed: int | None = None,
    resample: str | None = "systematic",
    ess_threshold: float = 0.5,
    record: Mapping[str, Term] | None = None,
    scheme: str = "euler",
    inputs: Any = None,
    progress: Progress = "auto",
) -> Result:
    """The law of the state given the data, at each of ``observations.times``.

    Args:
        dt: the longest step. Samples need it (``math.inf`` for exact moves); on a path the default
            is one step a gap.
        seed: one seed gives the same bits on any number of threads. None draws one, which is then
            ``result.seed``.
        resample: "systematic", "stratified", "multinomial", "residual", or None for never.
        ess_threshold: resample when the effective sample size falls below this share of N.
        record: names to terms, whose values at each time go to ``result.records``.
        inputs: controls and covariates, which the model's functions read as ``c``.
        progress: "auto" shows a bar on long runs at a terminal or in a notebook.
    """
    live = Filter(
        model,
        n_particles,
        dt=dt,
        seed=seed,
        resample=resample,
        ess_threshold=ess_threshold,
        record=record,
        scheme=scheme,
        progress=progress,
    )
    return live._run(*live._plan(observations, inputs), copy=False)[0]
