"""Climb a noisy log-likelihood by Newton steps, with derivatives from wide differences.

SciPy's optimisers take every value as exact, and stall in a filter's noise. Here differences are
taken along *axes*, the columns of a matrix A with A Aᵀ the covariance of the estimate. One unit of
each is a standard error, across which the likelihood changes by more than its noise.

A run gives each row's part of the log-likelihood, so 2 d runs give each row's score. The sum of
their outer products estimates the information (Berndt, Hall, Hall and Hausman, 1974), in place of
the d² runs of a Hessian. Steps are damped as in the method of Levenberg and Marquardt.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastcmv._inference.fitting.likelihood import Likelihood
from fastcmv._inference.fitting.noise import (
    choose_filter,
    measure_noise,
    noise_of,
    noise_rate,
    particles_for,
    set_particles,
)
from fastcmv._numba.arrays import Floats, Integers

_MAX_ITERATIONS = 300
_MAX_STEP = 2.0  # in reaches; longer steps cross ground sooner, but may land on a plateau
_MAX_SPAN = 1.3  # of a difference, in standard errors; wider has less noise and more bias
_MAX_HESSIAN = 12  # the most parameters whose Hessian is measured even where the rows would do
_FIRST_TRIES = 10  # batches of values around a start at which the filter fails


@dataclasses.dataclass
class Position:
    """Where a search stands, in the coordinates of `Box`."""

    u: Floats
    axes: Floats  # (d, k): the k directions in which it may move
    least_reach: Floats
    unbounded: NDArray[np.bool_]
    noise: float = math.inf  # the standard deviation of one run's log-likelihood
    value: float = 0.0  # of the last run there

    @property
    def reach(self) -> Floats:
        """A large change of each coordinate: a factor of e if it has a bound, or its way so far."""
        return np.maximum(self.least_reach, np.abs(self.u) * self.unbounded)

    def holding(self, coordinate: int) -> "Position":
        """The same, with axes that leave one coordinate alone."""
        row = self.axes[coordinate]
        axes = self.axes @ np.linalg.svd(row[None])[2][1:].T if row.any() else self.axes.copy()
        axes[coordinate] = 0
        return dataclasses.replace(self, axes=axes)


class Survey(NamedTuple):
    """The log-likelihood around a position, in the units of its axes."""

    seed: int
    rows: Floats  # at the position itself
    scores: Floats  # (k, rows): each row's gradient, less their mean
    spans: Floats  # of the differences
    gradient: Floats
    errors: Floats  # of the gradient, from the noise
    bends: Floats  # minus the second derivative along each axis
    information: Floats  # minus the Hessian, or an estimate of it
    outer: Floats  # the information that the scores show
    blocked: bool  # the filter fails just beside the position
    finished: bool = False  # the information was measured well

    @property
    def value(self) -> float:
        return self.rows.sum()


class Search:
    """Moves a `Position` to a local maximum of the log-likelihood, plus any ``log_prior``."""

    def __init__(
        self,
        likelihood: Likelihood,
        rng: np.random.Generator,
        log_prior: Callable[[Floats], Floats] | None = None,
    ) -> None:
        self.likelihood = likelihood
        self.rng = rng
        self._log_prior = log_prior
        self.box = likelihood.problem.box
        d = len(self.box.reach)
        self.few_rows = likelihood.n_rows < 3 * d + 5  # for their scores to show the information
        self.takes_hessian = d <= _MAX_HESSIAN or likelihood.n_rows < 10 * d

    def new_seed(self) -> int:
        return int(self.rng.integers(2**63))

    def rows(self, points: Floats, seeds: int | list[int]) -> Floats:
        rows = self.likelihood.at_each(points, seeds)
        if self._log_prior:
            rows += self._log_prior(points)[:, None] / rows.shape[1]
        return rows

    def values(self, points: Floats, seeds: int | list[int]) -> Floats:
        return self.rows(points, seeds).sum(axis=1)

    def first_position(self) -> Position:
        """At the model's own values, with an axis for each coordinate."""
        reach = self.box.reach
        return Position(
            np.zeros(len(reach)), np.diag(0.1 * reach), reach, self.box.linear & ~self.box.circular
        )

    def begin(self, at: Position) -> None:
        """Find a point at which the filter works, the best filter, and each coordinate's scale."""
        seed = self.new_seed()
        points = at.u[None]
        for attempt in range(_FIRST_TRIES):
            values = self.values(points, seed)
            if values.max() > -math.inf:
                break
            points = 0.3 * 1.5**attempt * at.reach * self.rng.standard_normal((8, len(at.u)))
        else:
            raise self.likelihood.give_up()
        at.u = points[values.argmax()]
        # At a poor start the weights collapse because the parameters are wrong, not the filter.
        at.noise = choose_filter(self.likelihood, at.u, self.rng, 1.0, may_guide=False)
        at.axes = np.diag(self._find_scales(at, np.arange(len(at.u))))

    def widen_reach(self, at: Position, coordinate: int) -> bool:
        """Find an unbounded coordinate's scale again, and say whether it is much larger now."""
        before = at.reach
        if self.box.linear[coordinate]:
            self._find_scales(at, np.array([coordinate]))
        at.least_reach = np.maximum(at.least_reach, before)
        return at.reach[coordinate] > 10 * before[coordinate]

    def _find_scales(self, at: Position, pending: Integers) -> Floats:
        """Widen or narrow a second difference along some coordinates, until it is just clear.

        Returns the standard error of each with the others held, and corrects its reach.
        """
        seed = self.new_seed()
        value = self.values(at.u[None], seed).item()
        if value == -math.inf:
            return 0.1 * at.reach
        at.value = value
        linear = at.unbounded
        clear = 1 + 6 * min(at.noise, 1e3) + 1e-10 * abs(at.value)
        lengths = 0.3 * at.reach
        longest = at.reach * np.where(linear, 1e12, 0.3)
        bends = np.zeros(len(lengths))
        for _ in range(30):
            steps = np.diag(lengths)[pending]
            ahead, behind = self.values(at.u + np.r_[steps, -steps], seed).reshape(2, -1)
            with np.errstate(invalid="ignore"):
                bends[pending] = np.nan_to_num(np.abs(2 * at.value - ahead - behind) / clear)
            narrows = bends > 1e3
            widens = (bends < 1) & (lengths < longest) & np.isin(np.arange(len(bends)), pending)
            lengths[narrows] /= np.sqrt(bends[narrows]).clip(max=100)
            longest[narrows] = 0
            lengths[widens] *= 10
            pending = np.flatnonzero(narrows | widens)
            if not pending.size:
                break
        lengths /= np.sqrt(np.maximum(bends.clip(max=1e3), 1) * clear)
        lengths = np.where((bends < 1) & (longest > 0), 0.3 * at.reach, lengths)  # it has no effect
        at.least_reach = np.where(linear, at.reach.clip(3 * lengths, 1000 * lengths), at.reach)
        return lengths

    def maximise(self, at: Position) -> Survey | None:
        """Climb, with more particles each time, until the noise no longer matters.

        Returns the last survey, in the units of the new axes, or None if no top was reached.
        """
        likelihood = self.likelihood
        least = likelihood.problem.n_particles
        while True:
            n = likelihood.options.n_particles
            survey = self.climb(at, finishes=n >= least)
            if survey and survey.finished:
                return survey
            if (survey is None or at.noise > 3) and self._escape(at):
                continue
            wanted = self._wanted_noise(at)
            if survey is None and (
                self.is_beside_failures(at) or (at.noise <= wanted and n >= least)
            ):
                return None
            if at.noise > 3 * wanted:
                before = likelihood.options
                noise = choose_filter(likelihood, at.u, self.rng, wanted)
                at.noise = at.noise if likelihood.options == before else noise
            if at.noise > wanted or n < least:
                more = max(particles_for(likelihood, at.noise, 0.8 * wanted), least)
                if not set_particles(likelihood, more):
                    return survey
                at.noise *= (n / more) ** noise_rate(likelihood)

    def _wanted_noise(self, at: Position) -> float:
        """The noise at which the estimate and its standard errors are good enough."""
        d = len(at.u)
        if not self.takes_hessian:  # the gradient's error must cost under 0.2 of log-likelihood
            return min(0.25, math.sqrt(1.2 / d))
        if d > 4:  # second differences must be right to about a tenth
            return 0.07
        # An error near its reach means a skewed likelihood, whose curvature changes quickly.
        errors = np.linalg.norm(at.axes, axis=1) / at.reach
        options = self.likelihood.options
        is_cheap = options.qmc and options.method != "guided" and self.likelihood.components == 1
        return 0.011 if is_cheap and errors.max() > 0.45 else 0.04

    def is_beside_failures(self, at: Position) -> bool:
        """Whether some particles, but not all, fail at the position or very near it."""
        partial = [failure.u for failure in self.likelihood.failures if failure.partial]
        return any((np.abs(u - at.u) <= 1e-3 * at.reach).all() for u in partial)

    def _escape(self, at: Position) -> bool:
        """Try long moves of single coordinates, which can slide along where the filter fails."""
        moving = np.flatnonzero(at.axes.any(axis=1))
        lengths = np.array([-3, -1, -0.3, 0.3, 1, 3])[:, None, None]
        points = np.r_[[at.u], (at.u + lengths * np.diag(at.reach)[moving]).reshape(-1, len(at.u))]
        values = self.values(points, self.new_seed())
        if not values.max() - 0.5 - 4 * min(at.noise, 1e3) > values[0]:
            return False
        at.u = points[values.argmax()]
        at.axes = np.diag(self._find_scales(at, moving))[:, moving]
        return True

    def climb(self, at: Position, *, finishes: bool = False, close: float = 0.02) -> Survey | None:
        """Take steps until what is left to gain is within the noise, or under ``close``.

        If it ``finishes``, and the noise at the top allows, the information there is measured well.
        """
        k = at.axes.shape[1]
        stalls = 0
        gains = []
        finishing = False
        for _ in range(_MAX_ITERATIONS):
            survey = self._survey(at, wide=self.few_rows or (finishing and not self.takes_hessian))
            gain, doubt = self._gain(at, survey)
            is_near = gain < 5 * close + 3 * doubt or stalls > 1 + k // 4
            slack = 1.5 if finishing else 1.0
            if finishes and is_near and not finishing and at.noise <= self._wanted_noise(at):
                at.noise = max(at.noise, measure_noise(self.likelihood, at.u, self.rng, runs=6))
            is_quiet = at.noise <= slack * self._wanted_noise(at)
            was_finishing = finishing
            finishing = finishes and is_quiet and (finishing or is_near)
            if self.takes_hessian and (finishing or (self.few_rows and k == len(at.u))):
                survey = self._with_hessian(at, self._widened(at, survey))
            elif finishing and not was_finishing:
                survey = self._with_bends(at, self._widened(at, survey))
            elif finishing:
                survey = self._with_bends(at, survey)
            gain, doubt = self._gain(at, survey)
            # The curvature is measured before the last step, so that step must be short.
            is_close = gain < (close * k**2 / 80 if finishing and k < 9 else close) + 3 * doubt
            trusting = is_close or (finishing and gain < 0.3)
            risen = self._step(at, survey, gain, trusting=trusting and at.noise < 3)
            gains.append(gain)
            stalls += risen < at.noise + close / 4
            survey, change = self._reshape(at, survey)
            is_done = is_close and risen < 1 + 3 * at.noise and change < (2 if finishing else 4)
            if is_done or stalls > 3 + k // 4 + 2 * finishing:
                survey = survey._replace(finished=finishing)
                return None if survey.blocked or min(gains[-3:]) > 1 + 3 * doubt else survey
        return None

    def _spans(self, at: Position, *, wide: bool) -> Floats:
        """First differences balance their noise and bias when narrow, and second ones when wide."""
        noise = min(at.noise, 1e3)
        span = min((2 if wide else 1) * noise**0.25, _MAX_SPAN) * max(1.0, noise)
        span = max(span, 0.1, 1e-4 * math.sqrt(abs(at.value)))  # or rounding would hide it
        in_reaches = np.abs(at.axes / at.reach[:, None]).max(axis=0)
        return np.minimum(span, min((2 if wide else 1) * (0.1 + 9 * noise), 1.0) / in_reaches)

    def _survey(self, at: Position, *, wide: bool) -> Survey:
        """Central differences with one seed, which cancels some of their noise."""
        seed = self.new_seed()
        k = at.axes.shape[1]
        spans = self._spans(at, wide=wide)
        steps = (at.axes * spans).T
        seeds = [seed] * (2 * k + 1) + [self.new_seed(), self.new_seed()]
        runs = self.rows(at.u + np.r_[steps, -steps, np.zeros((3, len(at.u)))], seeds)
        ahead, behind, centres = np.split(runs, [k, 2 * k])
        measured = noise_of(centres)
        # Near the top the noise changes slowly, and three runs may well miss its rare large values.
        is_settled = at.noise < 0.5 or at.noise < 2 * measured
        at.noise = math.sqrt(0.4 * measured**2 + 0.6 * at.noise**2) if is_settled else measured
        noise = min(at.noise, 1e3)
        rows = centres[np.isfinite(centres.sum(axis=1)).argmax()]
        value = rows.sum()
        narrowings = 0
        while narrowings < 4 and value > -math.inf:  # where a run fails, or falls off a cliff
            falls = np.abs(2 * value - ahead.sum(axis=1) - behind.sum(axis=1))
            excess = falls / (spans**2 + 0.02 + noise + 1e-10 * abs(value))
            again = np.flatnonzero(excess > 12)
            if not again.size:
                break
            narrowings += 1
            spans[again] /= np.sqrt(np.nan_to_num(excess[again], posinf=9).clip(9, 100))
            steps = (at.axes * spans).T[again]
            ahead[again], behind[again] = np.split(self.rows(at.u + np.r_[steps, -steps], seed), 2)

        works = np.isfinite(ahead + behind).all(axis=1) & np.isfinite(value)
        ahead[~works] = behind[~works] = 0.0
        scores = (ahead - behind) / (2 * spans[:, None])
        gradient = scores.sum(axis=1)
        scores -= scores.mean(axis=1, keepdims=True)
        bends = np.where(works, 2 * value - (ahead + behind).sum(axis=1), spans**2) / spans**2
        outer, information = _information(scores, bends, 2.5 * noise / spans**2)
        return Survey(
            seed=seed,
            rows=rows,
            scores=scores,
            spans=spans,
            gradient=gradient,
            errors=noise / (math.sqrt(2) * spans),
            bends=bends,
            information=np.diag(np.abs(bends)) if self.few_rows else information,
            outer=outer,
            blocked=not works.all() or (narrowings > 1 and bool((spans < 2 * noise).any())),
        )

    def _widened(self, at: Position, survey: Survey) -> Survey:
        """Take the second differences again over wide spans, where the filter works on them.

        With both, Richardson's extrapolation takes the third derivative out of the gradient.
        """
        spans = self._spans(at, wide=True)
        if (spans < 1.5 * survey.spans).all():
            return survey
        steps = (at.axes * spans).T
        ahead, behind = self.values(at.u + np.r_[steps, -steps], survey.seed).reshape(2, -1)
        share = 1 / np.maximum((spans / survey.spans) ** 2 - 1, 1)
        with np.errstate(invalid="ignore"):
            skew = (ahead - behind) / (2 * spans) - survey.gradient
            rises = (survey.gradient - share * skew) * spans
            bends = _second_difference(survey.value, ahead, behind, rises) / spans**2
        works = np.isfinite(bends) & (spans > 1.5 * survey.spans)
        return survey._replace(
            spans=np.where(works, spans, survey.spans),
            gradient=survey.gradient - np.where(works, share * skew, 0),
            errors=survey.errors * (1 + works * share),
            bends=np.where(works, bends, survey.bends),
        )

    def _with_hessian(self, at: Position, survey: Survey) -> Survey:
        """Add the mixed differences. Their random signs keep the centre's error from piling up."""
        first, second = np.triu_indices(len(survey.spans), 1)
        information = np.diag(survey.bends)
        if first.size:
            along_first = survey.spans[first]
            along_second = survey.spans[second] * self.rng.choice([-1, 1], first.size)
            steps = (at.axes[:, first] * along_first + at.axes[:, second] * along_second).T
            ahead, behind = self.values(at.u + np.r_[steps, -steps], survey.seed).reshape(2, -1)
            straight = survey.bends[first] * along_first**2 + survey.bends[second] * along_second**2
            rises = survey.gradient[first] * along_first + survey.gradient[second] * along_second
            falls = _second_difference(survey.value, ahead, behind, rises)
            mixed = (falls - straight) / (2 * along_first * along_second)
            mixed = np.where(np.isfinite(mixed), mixed, survey.information[first, second])
            information[first, second] = information[second, first] = mixed
        return survey._replace(information=information)

    def _with_bends(self, at: Position, survey: Survey) -> Survey:
        """Move the diagonal towards the second differences, as far as their noise allows."""
        shown = survey.information.diagonal()
        trust = 1 / (1 + (2.5 * at.noise / survey.spans**2 / (0.3 * shown + 1e-9)) ** 2)
        return survey._replace(
            information=survey.information + np.diag(trust * (survey.bends - shown))
        )

    def _damped(self, at: Position, survey: Survey, damping: float = 1.0) -> Floats:
        """The information made positive, and large enough to keep flat directions in reach."""
        values, vectors = np.linalg.eigh(survey.information)
        in_reaches = at.axes / at.reach[:, None]
        floor = damping * (0.05 + 3 * min(at.noise, 1.0)) * in_reaches.T @ in_reaches
        values = np.abs(values) + 1e-12 * np.abs(values).max(initial=1.0)
        return (vectors * values) @ vectors.T + floor

    def _gain(self, at: Position, survey: Survey) -> tuple[float, float]:
        """What a Newton step promises, and how much of that the noise alone would promise."""
        covariance = np.linalg.inv(self._damped(at, survey))
        gain = survey.gradient @ covariance @ survey.gradient / 2
        return float(gain), float(survey.errors**2 @ covariance.diagonal() / 2)

    def _newton_step(self, at: Position, survey: Survey, limit: float) -> Floats:
        """In the units of the axes, damped until no coordinate moves by ``limit`` reaches."""
        for power in range(200):
            step: Any = np.linalg.solve(self._damped(at, survey, 3.0**power), survey.gradient)
            if np.abs(at.axes @ step / at.reach).max() <= limit:
                break
        return step

    def _step(self, at: Position, survey: Survey, gain: float, *, trusting: bool) -> float:
        """Move along the Newton step, as far as pays, and return the rise."""
        slack = min(at.noise, 1e3) * (2.5 if trusting else 1) + 1e-14 * abs(survey.value)
        limit = _MAX_STEP
        for _ in range(5):
            step = self._newton_step(at, survey, limit)
            points = (at.u + at.axes @ step)[None]
            rows = self.rows(points, survey.seed)[0]
            values = np.array([rows.sum()])
            if not trusting and np.isfinite(rows + survey.rows).all():
                # A step that is judged by its rise must be long enough to rise above the noise.
                multiples = np.array([1.0, max(2.0, 2 * slack / (gain + 1e-9))])
                bend = self._bend(at, survey, step, rows)
                while len(values) == 1 or values[-1] > values[:-1].max() + slack:
                    curve = np.outer(multiples, step) + np.outer(multiples.clip(max=8) ** 2, bend)
                    longest = 1.5 * _MAX_STEP * at.reach
                    further = at.u + (curve @ at.axes.T).clip(-longest, longest)
                    points = np.r_[points, further]
                    values = np.r_[values, self.values(further, survey.seed)]
                    multiples = multiples[-1] * np.array([2.0, 4.0])
            # Many scores understate some curvature by half, and whole steps would zigzag there.
            slope = survey.gradient @ step
            shortfall = float(survey.value + slope) - float(values[0])
            if not self.takes_hessian and 0 < 0.6 * slope + slack < shortfall < math.inf:
                top_of_parabola = (at.u + slope / (2 * shortfall) * at.axes @ step)[None]
                points = np.r_[points, top_of_parabola]
                values = np.r_[values, self.values(top_of_parabola, survey.seed)]
            if values.max() > survey.value - slack:
                best = np.argmax(values >= values.max() - slack / 2)  # the shortest of the best
                at.u = points[best]
                at.value = values[best]
                return at.value - survey.value
            limit = np.abs(at.axes @ step / at.reach).max() / 3
        return 0.0

    def _bend(self, at: Position, survey: Survey, step: Floats, rows: Floats) -> Floats:
        """What brings a straight step back to a curved ridge, given the ``rows`` at its end.

        This is geodesic acceleration (Transtrum and Sethna, 2012): what the scores did not predict
        of the rows is regressed on the scores.
        """
        surprise = rows - survey.rows - step @ survey.scores
        regression = survey._replace(information=survey.scores @ survey.scores.T)
        bend: Any = -np.linalg.solve(self._damped(at, regression), survey.scores @ surprise)
        sizes = [np.linalg.norm(at.axes @ each / at.reach) for each in (bend, step)]
        return bend if sizes[0] < sizes[1] / 2 and not self.few_rows else 0 * bend

    def _reshape(self, at: Position, survey: Survey) -> tuple[Survey, float]:
        """Fit the axes to the information. Returns the survey in their units, and their change."""
        values, vectors = np.linalg.eigh(self._damped(at, survey))
        factors = values.clip(1e-3, 1e6) ** -0.5
        change = (vectors * factors) @ vectors.T
        at.axes = at.axes @ change
        survey = survey._replace(
            information=change @ survey.information @ change, outer=change @ survey.outer @ change
        )
        return survey, float(np.maximum(factors, 1 / factors).max(initial=1.0))


def _second_difference(centre: float, ahead: Floats, behind: Floats, rises: Floats) -> Floats:
    """2 centre − ahead − behind, less the fourth derivative's part.

    What the gradient's ``rises`` leave of ahead − behind is the third derivative's. The fourth is
    taken to follow from it as in an exponential, which is near the truth for scales and rates.
    """
    with np.errstate(all="ignore"):
        falls = 2 * centre - ahead - behind
        third = (ahead - behind) / 2 - rises
        return falls / (1 + np.nan_to_num(3 * (third / falls) ** 2).clip(max=1.0))


def _information(scores: Floats, bends: Floats, errors: Floats) -> tuple[Floats, Floats]:
    """The scores' outer product, and that with what only the ``bends``, of such errors, show."""
    outer = scores @ scores.T
    # Far from the top, or if the model is wrong, the product is off by a factor.
    shown = (bends > 2 * errors) & (outer.diagonal() > 1e-9 * bends)
    with np.errstate(over="ignore"):
        ceilings = (np.abs(bends) + 2 * errors) / (outer.diagonal() + 1e-300)
    if shown.all() and shown.size:
        outer *= np.quantile(bends / outer.diagonal(), 0.5, method="lower")
    elif shown.size:
        outer *= np.clip(np.median(ceilings), 1e-6, 1.0)
    # A straight axis leaves a curved ridge, and so falls where the scores are level.
    unexplained = np.maximum(np.abs(bends) - errors - 3 * outer.diagonal(), 0)
    return outer, outer + np.diag(unexplained)
