"""Fixed-lag moments by regression, for the rows whose ancestors cannot give them.

Those rows have too few lineages, or are followed by jitter or by Kalman's analysis, which move a
particle away from its ancestors. The filter then runs again with the same seed. Each gap's moments
give the slope G of parents on children, and with it Rauch, Tung and Striebel's step back:

    mean = the parents' mean + G (mean − the children's mean)
    covariance = the parents' covariance + G (covariance − the children's covariance) Gᵀ
"""

import collections
import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastcmv._engine.engine import Engine
from fastcmv._engine.options import Options
from fastcmv._engine.parts import Plugin, RunParts
from fastcmv._engine.progress import Progress
from fastcmv._engine.run import Run
from fastcmv._engine.step import advance
from fastcmv._errors import DegeneracyWarning
from fastcmv._inference.smoothing.fixed_lag import LagHistory
from fastcmv._inference.smoothing.history import keep
from fastcmv._inference.smoothing.markov_state import MarkovState, keep_state
from fastcmv._inference.smoothing.neighbours import sides_of_modes
from fastcmv._inference.smoothing.regression import slopes
from fastcmv._kernels.memory import room_for
from fastcmv._kernels.products import products_of_rows
from fastcmv._kernels.rows import copy
from fastcmv._measure.particles import select_tile
from fastcmv._numba.arrays import Floats, Floats1, Floats2
from fastcmv._numba.jit import kernel
from fastcmv._numba.structs import Struct
from fastcmv._result import Result

# With the first number of lineages a variance is off by a tenth, and regression does better. With
# the second it may be off by a factor of 1.4.
_FEW_LINEAGES = 200
_LOST_LINEAGES = 50


def mend_lagged_rows(
    history: LagHistory,
    lag: int,
    filtered: Result,
    options: Options,
    start: Callable[[Plugin], Engine],
    progress: Progress,
) -> None:
    """Rewrite the history's ``moments`` where need be, and warn of rows that stay wrong.

    ``start(plugin)`` makes the run's engine anew, with its data loaded.
    """
    rows = np.arange(len(filtered))
    last = np.minimum(rows + lag, rows[-1])  # that each row is conditioned on
    # The number of gaps so far that did not start from the true ancestors.
    breaks = np.cumsum(history.moved_starts | np.append(False, filtered.jittered[:-1]))
    merged = history.lineages < filtered.ess[last] / 3  # else the filter itself has no more
    wanted = (merged & (history.lineages < _FEW_LINEAGES)) | (breaks[last] > breaks)
    if options.method == "kalman":
        wanted = rows < last
    if not wanted.any():
        return
    pairs = _LastPairs()
    engine = start(functools.partial(pairs.plug_in, lag))
    engine.walk(progress, _LagRegression(engine, pairs, lag, history.moments, wanted).advance)
    lost = wanted & merged & (history.lineages < _LOST_LINEAGES)
    if lost.any():
        row = lost.argmax()
        warnings.warn(
            f"smoothing with lag={lag} lost the law at t = {filtered.times[row]:.6g}: the "
            f"particles descend from about {history.lineages[row]:.0f} ancestors there. Leave out "
            "lag, or use a shorter one or more particles",
            DegeneracyWarning,
            stacklevel=3,
        )


class _Gap(NamedTuple):
    """Its step back is mean = shift + slope mean, covariance = noise + slope covariance slopeᵀ."""

    slope: Floats
    shift: Floats
    noise: Floats


class _LastPairs(Struct):
    """The last row's particles and their parents, from before its resampling."""

    state: MarkovState
    cloud: Floats2  # the rows of the children, and then of the parents
    log_weights: Floats1

    def plug_in(self, lag: int, parts: RunParts) -> None:
        particles = parts.bound.particles
        self.state = MarkovState(parts)
        d = self.state.size
        with room_for(8.0 * d * particles.n + 2.0 * (lag + 3) * d * d, f"lag = {lag}"):
            self.cloud = np.empty((2 * d, particles.n))
        self.log_weights = np.empty(particles.n)
        parts.at_row.append(functools.partial(_keep_pairs, self))
        self.state.follow_parents(parts)


@kernel
def _keep_pairs(pairs: _LastPairs, run: Run) -> None:
    particles = run.particles
    worker = particles.workers[0]
    state = pairs.state
    copy(pairs.log_weights, particles.log_weights)
    for tile in range(len(particles.x)):
        select_tile(worker, particles, tile)
        keep_state(pairs.cloud, state, worker)
        keep(pairs.cloud[state.size :], worker.attached[state.parents_row :], worker)


class _LagRegression:
    """Walks an engine that has `_LastPairs`, and writes the ``wanted`` rows of ``moments``.

    A line through two separate modes says little of either. So with particles, a row whose later
    ones have such modes is left as it is, and stays wanted.
    """

    def __init__(
        self, engine: Engine, pairs: _LastPairs, lag: int, moments: Floats, wanted: np.ndarray
    ) -> None:
        self._engine = engine
        self._pairs = pairs
        self._moments = moments
        self._wanted = wanted
        self._gaps: collections.deque[_Gap] = collections.deque(maxlen=lag)
        self._lag = lag
        self._last_with_modes = -1

    def advance(self, steps: int) -> int:
        """Take at most so many steps, and return the number of rows that are left."""
        run = self._engine.run
        for _ in range(steps):
            row = run.row
            left = advance(run, 1)
            if run.row > row:
                self._finish_row(row, is_last=not left)
            if not left:
                break
        return left

    def _finish_row(self, row: int, *, is_last: bool) -> None:
        d = self._engine.particles.components
        due = row - self._lag
        if not self._wanted[max(due, 0) : row + 1].any():
            return
        mean, covariance = self._add_gap(row)
        if not is_last and (due < 0 or not self._wanted[due]):
            return
        for earlier, gap in zip(range(row, -1, -1), [None, *reversed(self._gaps)], strict=False):
            if gap:
                mean = gap.shift + gap.slope @ mean
                covariance = gap.noise + gap.slope @ covariance @ gap.slope.T
            is_due = is_last or earlier == due
            if is_due and self._wanted[earlier] and earlier > self._last_with_modes:
                self._moments[earlier, 0::2] = mean[:d]
                self._moments[earlier, 1::2] = np.maximum(covariance.diagonal()[:d], 0.0)
                self._wanted[earlier] = False

    def _add_gap(self, row: int) -> tuple[Floats, Floats]:
        """Keep the step back from this row, and return the row's own mean and covariance."""
        cloud = self._pairs.cloud
        d = len(cloud) // 2
        weights = np.exp(self._pairs.log_weights - self._pairs.log_weights.max())
        weights /= weights.sum()
        if self._engine.options.method != "kalman":
            members = np.flatnonzero(weights)
            if any(sides_of_modes(values, weights, members) is not None for values in cloud[:d]):
                self._last_with_modes = row
        origin = cloud[:, weights.argmax(), None]  # so that equal values have no variance at all
        anomalies = cloud - origin
        mean = products_of_rows(anomalies, weights[None])
        anomalies = (anomalies - mean) * np.sqrt(weights)
        mean = (origin + mean)[:, 0]
        children = products_of_rows(anomalies[:d], anomalies[:d])
        damping = self._pairs.state.damping
        parents = damping**2 * products_of_rows(anomalies[d:], anomalies[d:])
        slope = damping * slopes(anomalies[d:], anomalies[:d])
        shift = mean[d:] - slope @ mean[:d]
        self._gaps.append(_Gap(slope, shift, parents - slope @ children @ slope.T))
        return mean[:d], children
