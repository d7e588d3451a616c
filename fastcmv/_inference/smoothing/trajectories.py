"""Follow N paths from the last row to the first: among the particles, or else by regression."""

import numpy as np

from fastcmv._engine.engine import Engine
from fastcmv._engine.progress import Progress
from fastcmv._engine.run import JITTERED, RESAMPLED
from fastcmv._errors import ModelError
from fastcmv._inference.smoothing.backward import BackwardPass, count_lineages, retreat
from fastcmv._inference.smoothing.forward import WholeHistory
from fastcmv._inference.smoothing.regression import ParticleRegression, carry_members_back
from fastcmv._kernels.seeds import generator
from fastcmv._numba.arrays import Floats, Integers

_BLOCK = 2**62  # of its random numbers: apart from all of the filter's
# Paths rejoin the particles, where backward sampling is exact and cheaper, once they are within
# this many standard deviations of them. That is an error of 2% in a variance.
_CLOSE = 0.15
_RECOVERED = 1.3  # times the least lineages; with fewer, they would be drained again at once


def trace_paths(engine: Engine, history: WholeHistory, progress: Progress) -> None:
    """Fill the history's ``paths`` and ``moments``."""
    if engine.options.method == "kalman":
        engine.walk(progress, _MemberPaths(engine, history).go_back)
        return
    paths = _ParticlePaths(engine, history)
    engine.walk(progress, paths.go_back)
    if engine.model.has("transition") and paths.sampling.mostly_singular():
        raise ModelError(
            "transition_log_density is not finite at most of the moves that transition made: "
            "mend it, or leave it out"
        )


def _keep_row(history: WholeHistory, row: int, points: Floats) -> None:
    _, d, n_paths = history.paths.shape
    points = points[:d]
    history.paths[row] = points[:, :n_paths]
    history.moments[row, 0::2] = points.mean(axis=1)
    history.moments[row, 1::2] = points.var(axis=1)


class _MemberPaths:
    """For ``method="kalman"``, whose members have moved since they were parents."""

    def __init__(self, engine: Engine, history: WholeHistory) -> None:
        self._scope = engine.scope
        self._history = history
        self._row = len(history.states) - 1
        self._points = history.states[-1]
        _keep_row(history, self._row, self._points)

    def go_back(self, rows: int) -> int:
        """By at most so many rows. Returns the number that are left."""
        history = self._history
        for row in range(self._row, max(self._row - rows, 0), -1):
            self._points = carry_members_back(
                self._points, history.states[row], history.starts[row], history.dampings[row]
            )
            self._scope.step += history.gap_steps[row]
            self._row = row - 1
            _keep_row(history, self._row, self._points)
        return self._row


class _ParticlePaths:
    """The paths are known from ``sampling.row`` on."""

    def __init__(self, engine: Engine, history: WholeHistory) -> None:
        self._run = engine.run
        self._history = history
        self._rng = generator(engine.scope.key, _BLOCK)
        self.sampling = BackwardPass(engine, history, self._rng)
        self._regression: ParticleRegression | None = None
        self._points: Floats | None = None  # where they stand, while that is off the particles

    def go_back(self, rows: int) -> int:
        """By at most so many rows. Returns the number that are left."""
        sampling = self.sampling
        stop = max(sampling.row - rows, 0)
        while sampling.row > stop:
            if self._points is not None:
                self._regress(self._points)
                continue
            retreat(sampling, sampling.row - stop)
            if sampling.drained:
                self._points = self._history.states[sampling.row].take(sampling.held[0], axis=1)
        return sampling.row

    def _regress(self, points: Floats) -> None:
        """Go back by one row, or hand that row to backward sampling."""
        history = self._history
        sampling = self.sampling
        row = sampling.row
        if history.gap_steps[row]:  # else the two rows share a time
            if self._regression is None:
                self._regression = ParticleRegression(
                    history.states, sampling.least_lineages, self._rng
                )
            parents = self._parents(row)
            points, anchors = self._regression.carry_back(
                points, history.states[row], parents, self._weights(row)
            )
            if self._can_rejoin(points, parents, anchors):
                self._points = None
                return
        self._points = points
        sampling.row = row - 1
        self._run.particles.scope.step += history.gap_steps[row - 1]
        _keep_row(history, row - 1, points)

    def _can_rejoin(self, points: Floats, parents: Floats, anchors: Integers) -> bool:
        """If so, the anchors are now the sampler's choice."""
        sampling = self.sampling
        if not self._history.is_plain[sampling.row] or self._was_moved(sampling.row):
            return False
        for values, among in zip(points, parents, strict=True):
            if not np.square(values - among[anchors]).mean() < _CLOSE**2 * values.var():
                return False
        sampling.chosen[0] = anchors
        return count_lineages(sampling) > _RECOVERED * sampling.least_lineages

    def _was_moved(self, row: int) -> bool:
        """Whether jitter or guiding changed the states from which the row's gap starts."""
        return bool(self._run.table[JITTERED, row - 1] or self._history.moved_starts[row])

    def _weights(self, row: int) -> Floats:
        links = self._history.links[row]
        if self._run.table[RESAMPLED, row]:
            return np.bincount(links, minlength=len(links)).astype(float)
        return np.exp(links.view(np.float32)).astype(float)  # what is negligible becomes zero

    def _parents(self, row: int) -> Floats:
        """Of the particles of a row. Jitter is no move of the model, so it counts as done."""
        history = self._history
        parents = history.states[row - 1]
        if self._run.table[RESAMPLED, row - 1]:
            parents = parents.take(history.links[row - 1], axis=1)
        if self._was_moved(row):
            kept = np.setdiff1d(range(history.starts.shape[1]), self._run.accumulators)
            parents = parents.copy()
            parents[kept] = history.starts[row, kept]
        return parents
