"""What a run does when its `Watch` finds that the bootstrap filter is failing.

A collapsed row is crossed again, and the first of these that gives good weights is kept:

1. Its normals are guided by its data (`proposal`). That is exact.
2. At the first data, the draws of the initial law are guided too. That is exact as well.
3. If the parents themselves are too few where the data point, they are jittered and that jitter is
   guided too, with the least bandwidth that serves. This is a regularised particle filter (Musso,
   Oudjane and Le Gland, 2001), which smooths the law a little.

A component that is draining is jittered after resampling.
"""

import functools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastcmv._compiler.names import by_name
from fastcmv._engine.methods.columns import columns_of, normalised, row_normals, write_columns
from fastcmv._engine.methods.initial_normals import initial_start
from fastcmv._engine.methods.local_jitter import LocalJitter
from fastcmv._engine.methods.proposal import Proposal, Start
from fastcmv._engine.methods.replay import Replay, replay_from
from fastcmv._engine.methods.watch import GUIDE, JITTER, JITTERING
from fastcmv._engine.run import Run
from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import kernel

if TYPE_CHECKING:
    from fastcmv._engine.engine import Engine

_PILOTS = 32  # more would find lighter modes, and take longer
_BANDWIDTHS = (0.3, 0.7, 0.95, 1.0)  # tried in turn for a collapsed row
# Jitter says nothing of the law further than this from the cloud, in standard deviations.
_FURTHEST_JITTER = 6.0
# The range of a draining cloud's bandwidth, as multiples of Silverman's. Less leaves families too
# large and tails too thin, and more makes the law too nearly normal.
_NARROWEST = 1.0
_WIDEST = 2.5
_INITIAL_SAMPLE = 4096


class _Outcome(NamedTuple):
    """The cloud at a row."""

    log_weights: Floats
    log_total: float
    ess: float
    x: Floats
    carried: dict[str, Floats]
    starts: Floats | None = None  # of the gap, if they are not the parents
    jittered: bool = False


def _finds_more(outcome: _Outcome, other: _Outcome) -> bool:
    """Whether it has found mass that the other has missed, whose weights then say nothing."""
    return outcome.log_total - other.log_total > 4 * math.sqrt(1 / outcome.ess + 1 / other.ess)


class Remedies:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._watch: Any = engine.parts.watch
        self._stack = engine.parts.stack_ranks
        self._may_move_starts = (
            bool(engine.parts.on_moved_starts) or not engine.parts.keeps_ancestors
        )
        origins = self._stack(np.array([float(engine.scope.origin)]))
        self._rank = int((origins < engine.scope.origin).sum())
        self._initial: tuple[bytes, Floats] | None = None  # a sample, and the parameters it is for

    def serve(self) -> None:
        watch = self._watch
        if watch.request == GUIDE:
            self._mend_row()
        elif watch.request == JITTER:
            self._jitter()
        else:
            watch.verdicts[:] = self._stack(watch.verdicts).mean(axis=0) >= 0.5

    @functools.cached_property
    def _replay(self) -> Replay:
        return Replay(self._engine, self._watch.point)

    def _params(self) -> Any:
        """As they are now: a batch of runs, or a user's loop, writes them without a model."""
        engine = self._engine
        values = dict(engine.model.params)
        for name, slot in zip(*engine.bound.params, strict=True):
            if not slot.varies:
                values[name] = engine.scope.params[slot.span].reshape(slot.shape)[()]
        return by_name(values)

    def _fit_jitter(self, x: Floats, log_weights: Floats, wanted: Floats) -> LocalJitter:
        weights = normalised(log_weights, self._stack)[0]
        return LocalJitter(x, weights, wanted, self._initial_sample(), self._stack, self._rank)

    def _initial_sample(self) -> Floats:
        engine = self._engine
        initial = engine.model.initial
        if initial.reads_inputs:  # a checkpoint does not hold those, so it gives no edges
            return np.zeros((engine.particles.components, 1))
        params = engine.scope.params.tobytes()
        if self._initial is None or self._initial[0] != params:
            blocks = initial.blocks(_INITIAL_SAMPLE, 0, self._params())
            self._initial = params, next(blocks).reshape(_INITIAL_SAMPLE, -1).T
        return self._initial[1]

    def _jitter(self) -> None:
        particles = self._engine.particles
        wanted = self._engine.run.memory[self._watch.memory_at + JITTERING :][
            : particles.components
        ]
        if not wanted.any():
            return
        x = columns_of(particles.current(), particles.n)
        jitter = self._fit_jitter(x, np.zeros(particles.n), wanted)
        d = len(jitter.moved)
        # A law that changes fast must have its tails renewed fast.
        before = columns_of(particles.x if particles.swapped else particles.spare, particles.n)
        change = self._change(before[jitter.moved], x[jitter.moved])
        silverman = (4 / (particles.whole * (d + 2))) ** (1 / (d + 4))
        bandwidth = min(max(math.sqrt(change), _NARROWEST * silverman), _WIDEST * silverman, 0.9)
        new = jitter.spread(x, row_normals(particles, d), bandwidth, particles.threads)
        write_columns(particles.current(), new)

    def _change(self, before: Floats, after: Floats) -> float:
        """How far resampling moved the means and variances: about twice a relative entropy."""
        clouds = np.array([before, after]) - self._stack(after[:, :1])[0]
        sums = self._stack(np.array([clouds.sum(axis=2), np.square(clouds).sum(axis=2)]))
        means, squares = sums.sum(axis=0) / self._engine.particles.whole
        variances = squares - means**2
        changes = (
            np.diff(means, axis=0) ** 2 / variances[1] + np.diff(np.log(variances), axis=0) ** 2 / 2
        )
        return float(np.nansum(changes))

    def _mend_row(self) -> None:
        """The run stands at a row, with the cloud and the weights of the bootstrap filter."""
        engine = self._engine
        watch = self._watch
        run = engine.run
        particles = engine.particles
        if watch.point.row != run.row:
            watch.copy_at_row = run.row
            replay_from(watch.point, run)
        x = columns_of(particles.current(), particles.n)
        plain = _Outcome(particles.log_weights.copy(), particles.log_total, particles.ess, x, {})
        before = np.zeros(particles.n) if watch.point.equal else watch.point.log_weights
        self._plain = plain
        self._log_weights_before = before + run.shift

        best = self._guide_exactly()
        # To choose by the outcome would bias the likelihood.
        if best is None or not (
            watch.guides_every_row or best.ess > plain.ess or _finds_more(best, plain)
        ):
            best = plain
        if watch.jitters and self._may_move_starts and best.ess < watch.good_ess:
            best = self._guide_jitter(best)
        del self._plain, self._log_weights_before
        watch.guided = best is not plain
        watch.jittered = best.jittered
        watch.helped = best.ess > 1.5 * plain.ess or _finds_more(best, plain)
        is_sharp = best.ess > 20 * plain.ess or _finds_more(best, plain)
        watch.was_sharp = watch.may_have_clutter and is_sharp
        if best is not plain:
            self._adopt(best)

    def _guide_exactly(self) -> _Outcome | None:
        engine = self._engine
        point = self._watch.point
        self._replay.open()
        parents = self._replay.parents()
        start = None
        if point.step == 0 and point.equal and (self._may_move_starts or not self._replay.n_steps):
            x = parents[: engine.particles.components]
            start = initial_start(engine, self._params(), x)
            if not self._stack(np.array([float(start is not None)])).all():
                start = None
        if start is None:
            return self._guide(parents, Start(), np.arange(len(parents)))
        return self._guide(parents, start, np.arange(engine.particles.components, len(parents)))

    def _guide_jitter(self, exact: _Outcome) -> _Outcome:
        best = exact
        for outcome in self._jittered_outcomes():
            # Unless they are very few, the exact particles tell a law that is far from normal.
            disagrees = abs(outcome.log_total - exact.log_total) > 0.5 + 6 / math.sqrt(exact.ess)
            if exact.ess > 20 and disagrees:
                break
            if outcome.ess > max(best.ess, 2 * exact.ess):
                best = outcome._replace(jittered=True)
            if best.ess >= 1.5 * self._watch.good_ess:
                break
        return best

    def _jittered_outcomes(self) -> Iterator[_Outcome]:
        engine = self._engine
        replay = self._replay
        d = engine.particles.components
        # Noise that cannot be guided would undo the jitter's aim, so jitter after it.
        replay.open(only_weighs=replay.has_other_noise and replay.on_samples)
        parents = replay.parents()
        jitter = self._fit_jitter(parents[:d], self._log_weights_before, np.ones(d))
        if not len(jitter.moved):
            return
        parents = np.r_[parents, jitter.labels[None]]

        def apply(bandwidth: float, parents: Floats, z: Floats) -> Floats:
            x = jitter.apply(parents[:d], parents[-1], z, bandwidth, engine.particles.threads)
            return np.r_[x, parents[d:-1]]

        for bandwidth in _BANDWIDTHS:
            start = Start(len(jitter.moved), functools.partial(apply, bandwidth), is_exact=False)
            outcome = self._guide(parents, start, np.arange(len(parents)), _FURTHEST_JITTER)
            if outcome is not None:
                yield outcome

    def _guide(
        self, parents: Floats, start: Start, read: np.ndarray, furthest: float = math.inf
    ) -> _Outcome | None:
        """None if nothing can be guided. ``read`` has the rows of a parent that matter."""
        engine = self._engine
        replay = self._replay
        stack = self._stack
        if not (start.size or replay.n_normals):
            return None
        pilots, pilot_ends = self._pilots(parents)
        steps = np.zeros(len(parents))
        is_whole = (pilots[read] == np.floor(pilots[read])).all(axis=1)
        inwards = np.sign(pilots[read].mean(axis=1) - pilots[read, 0])  # so as to cross no bound
        spread = np.ptp(pilots[read], axis=1) + 1e-7 * np.abs(pilots[read, 0])
        steps[read] = np.where(is_whole, 0.0, 0.003 * np.where(inwards, inwards, 1.0) * spread)
        doubts = engine.model.has("log_density") and self._plain.ess > self._watch.poor_ess
        proposal = Proposal(replay, start, pilots, pilot_ends, steps, doubts=doubts)
        if not proposal.size:
            return None
        gains, u = proposal.draw(parents, engine.scope.origin, engine.particles.threads, stack)
        x = replay.ends()
        failed = ~(gains < math.inf) | ~np.isfinite(x).all(axis=0)
        log_weights = np.where(failed, -math.inf, self._log_weights_before + gains)
        x[:, failed] = self._plain.x[:, failed]
        weights, log_total, ess = normalised(log_weights, stack)
        shift = stack(np.einsum("in,n->i", u[: start.size], weights)).sum(axis=0)
        too_far = np.linalg.norm(shift) > furthest + math.sqrt(start.size)
        if too_far or not ess > 0 or stack(np.array([failed.mean()])).max() > 0.5:
            return None
        carried = {name: tiles.copy() for name, tiles in replay.carried().items()}
        starts = (
            start.apply(parents, u[: start.size])[: len(x)]
            if start.size and replay.n_steps
            else None
        )
        return _Outcome(log_weights, log_total, ess, x, carried, starts)

    def _pilots(self, parents: Floats) -> tuple[Floats, Floats]:
        """The parents and the states of the plain cloud's heaviest particles, heaviest first."""
        plain = self._plain
        count = min(_PILOTS, len(plain.log_weights))
        heaviest = np.sort(np.argpartition(-plain.log_weights, count - 1)[:count])
        own = np.r_[plain.log_weights[None, heaviest], parents[:, heaviest], plain.x[:, heaviest]]
        columns = np.concatenate(self._stack(own), axis=1)
        columns = columns[1:, np.argsort(-columns[0], kind="stable")[:count]]
        return columns[: len(parents)], columns[len(parents) :]

    def _adopt(self, outcome: _Outcome) -> None:
        engine = self._engine
        particles = engine.particles
        write_columns(particles.current(), outcome.x)
        for name, tiles in outcome.carried.items():
            engine.attached(name)[:] = tiles[: particles.tiles]
        particles.log_weights[:] = outcome.log_weights
        _sum_again(engine.run)
        if outcome.starts is not None:
            for task in engine.parts.on_moved_starts:
                task(engine.run.row, outcome.starts)


@kernel
def _sum_again(run: Run) -> None:
    """Take the row's terms of the new cloud. The likelihood changes as the weights' total has."""
    moves = run.moves
    weighs_sample = run.weighs_sample
    run.moves = run.weighs_sample = False
    run.sweep(run)
    run.moves = moves
    run.weighs_sample = weighs_sample
