"""The particle filter for an intensity of the whole cluster. A particle is a labelling.

This is the filter of Crisan, Kurtz and Ortiz-Latorre, section 2.3, but each label is drawn from its
law given the particle's past. That needs no bound on the intensity, and evens the weights.
"""

import dataclasses
import warnings
from typing import Any

import numpy as np

from fastcmv._engine.options import Options
from fastcmv._engine.progress import Progress, check_progress, in_slices
from fastcmv._errors import DegeneracyWarning
from fastcmv._kernels.memory import room_for
from fastcmv._kernels.random import Purpose, random_words, unit_interval
from fastcmv._kernels.resampling import METHODS, find_ancestors
from fastcmv._kernels.seeds import Stream, settle_seed, stream_key
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import kernel
from fastcmv.clusters._evaluation import ClusterFunction, Evaluator, exposure
from fastcmv.clusters._events import Events, EventWindow
from fastcmv.clusters._models import ClusterModel
from fastcmv.clusters._results import Memberships

_FEW_LINEAGES = 5.0  # with fewer, the standard error of an early membership is above 0.2


@dataclasses.dataclass(frozen=True, eq=False)
class ParticleDetection(Memberships):
    """Estimates of ``membership`` and ``filtered``, and the effective sample size at each event.

    ``lineages`` is the effective number of first particles that the last ones descend from. The
    ``membership`` of early events is about as good as a sample of that size.
    """

    ess: Floats
    lineages: float
    seed: int


@kernel
def _draw_labels(labels: Any, event: int, chances: Floats, key: int) -> None:
    """Write column ``event`` of ``labels``: 1 with each particle's chance, and else 0."""
    for i in range(chances.size):
        word = random_words(key, Purpose.MOVE.value, event, i, 0)[0]
        labels[i, event] = unit_interval(word) < chances[i]


class _Labellings:
    """The weighted particles, each with a label for every event so far."""

    def __init__(
        self, model: ClusterModel, window: EventWindow, options: Options, key: int
    ) -> None:
        self._options = options
        self._key = key
        self._now = window.start
        self._times = window.times
        self._marks = window.events.marks[window.order]
        n = len(self._times)
        size = options.n_particles
        shape = self._marks.shape[1:]
        # In floats: two bytes a label, since resampling copies them, and eight vectors.
        with room_for(size * (n / 4 + 8), f"n_particles = {size} with {n} events"):
            self.labels = np.zeros((size, n), np.uint8)
            self._log_weights = np.zeros(size)
        evaluator = Evaluator(model, shape)
        self._noise = evaluator.at_events(self._marks, window)["noise"]
        self._intensity = ClusterFunction(model, "intensity", shape)
        self._total = ClusterFunction(model, "intensity_total", shape)
        noise_total = evaluator.constants(self._marks)["noise_total"]
        self.log_likelihood = -noise_total * (window.end - window.start)
        self.event = 0
        self.first_ancestors = np.arange(size)
        self.filtered = np.zeros(n)
        self.ess = np.zeros(n)

    def advance(self, count: int) -> int:
        """Take up to ``count`` events, and return how many are left."""
        for _ in range(min(count, len(self._times) - self.event)):
            self._take(self.event)
            self.event += 1
        return len(self._times) - self.event

    def wait_until(self, time: float) -> None:
        """Weigh each particle by its chance of having no cluster event until ``time``."""
        self._log_weights -= exposure(self._total, *self._history(), dt=time - self._now)
        self._now = time

    def normalize(self) -> Floats:
        """The weights, whose lost factor goes into the likelihood."""
        peak = self._log_weights.max()
        weights = np.exp(self._log_weights - peak)
        factor = peak + np.log(weights.mean())
        self._log_weights -= factor
        self.log_likelihood += float(factor)
        return weights / weights.sum()

    def _history(self) -> tuple[Any, Floats, Floats, float]:
        """The first arguments of a `ClusterFunction`."""
        return self.labels, self._times[: self.event], self._marks[: self.event], self._now

    def _take(self, i: int) -> None:
        """Weigh by event ``i``, resample if need be, and draw its labels."""
        self.wait_until(self._times[i])
        intensity = self._intensity(*self._history(), u=self._marks[i])
        chances = intensity / (intensity + self._noise[i])
        self._log_weights += np.log(intensity + self._noise[i])
        weights = self.normalize()
        options = self._options
        self.filtered[i] = (weights * chances).sum()
        self.ess[i] = 1 / np.square(weights).sum()
        if options.resample and self.ess[i] < options.least_ess():
            ancestors = np.empty(len(weights), np.int64)
            METHODS[options.resample](weights, len(weights), self._key, i, 1)
            find_ancestors(weights, 0, ancestors)
            self.labels[:, :i] = self.labels[ancestors, :i]
            self.first_ancestors = self.first_ancestors[ancestors]
            chances = chances[ancestors]
            self._log_weights.fill(0.0)
        _draw_labels(self.labels, i, chances, self._key)  # after resampling, so that copies differ


def particle_filter(
    model: ClusterModel,
    events: Events,
    n_particles: int,
    *,
    t_start: Any = None,
    t_end: Any = None,
    seed: int | None = None,
    resample: str | None = "systematic",
    ess_threshold: float = 0.5,
    progress: Progress = "auto",
) -> ParticleDetection:
    """Estimate which events are in the cluster, in O(N n²) time and about 2 N n bytes.

    Each particle takes an event into its cluster with probability λ / (λ + γ), and is weighted by
    λ + γ and by its survival between events.

    ``model`` is a `ClusterModel`. ``t_start`` and ``t_end`` are as in `detect`. ``n_particles``,
    ``seed``, ``resample``, ``ess_threshold`` and ``progress`` are as in `run_filter`.
    """
    if not isinstance(model, ClusterModel):
        raise ValueError(f"model must be a ClusterModel; detect is exact for {model!r:.60}")
    options = Options.checked(Model(initial=0.0), n_particles, None, resample, ess_threshold)
    check_progress(progress)
    window = EventWindow.of(events, t_start, t_end)
    seed = settle_seed(seed)
    state = _Labellings(model, window, options, stream_key(seed, Stream.FILTER))
    in_slices(state.advance, lambda: (state.event, len(events)), progress)
    state.wait_until(window.end)
    weights = state.normalize()
    lineages = float(1 / np.square(np.bincount(state.first_ancestors, weights)).sum())
    if lineages < min(_FEW_LINEAGES, options.n_particles / 2):
        warnings.warn(
            f"the particles descend from about {lineages:.1f} of the first, so the membership of "
            "early events is unreliable; use more particles, or read filtered",
            DegeneracyWarning,
            stacklevel=2,
        )
    membership = np.minimum(np.einsum("i,ij->j", weights, state.labels), 1.0)
    membership, filtered, ess = map(window.as_given, (membership, state.filtered, state.ess))
    return ParticleDetection(
        events, state.log_likelihood, membership, filtered, ess, lineages, seed
    )
