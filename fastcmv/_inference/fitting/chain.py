"""One chain of particle marginal Metropolis-Hastings (Andrieu, Doucet and Holenstein, 2010).

The proposal is Crank and Nicolson's (Cotter and others, 2013) for a Student law that is fitted to
the posterior. In the law's own units, a step of size β goes from z to √(1 − β²) z + β s ξ, with ξ
normal and s² the law's hidden scale given z. At β = 1 that is an independent draw, which is best
by far where the law fits. A small β is a random walk, which works anywhere.
"""

import math

import numpy as np

from fastcmv._inference.fitting.likelihood import Failure, Likelihood
from fastcmv._inference.fitting.priors import Prior
from fastcmv._inference.fitting.search import Position
from fastcmv._numba.arrays import Floats

_DEGREES = 5.0  # of the Student law; more would fit a Gaussian better, and stick in a heavy tail
_SIZES = 2.0 ** -np.arange(6)  # the choices of β
_EXPLORING = 0.2  # the share of steps that are not of the best size, for where that size sticks
_BLOCK = 50  # iterations between two changes of the proposal
_FIRST_TRIES = 60  # to find a start at which the filter works


class Chain:
    """It keeps the noisy likelihood of its state until it moves, which makes it exact."""

    def __init__(
        self, likelihood: Likelihood, prior: Prior, mode: Position, rng: np.random.Generator
    ) -> None:
        self._likelihood = likelihood
        self._prior = prior
        self._rng = rng
        self._mode = mode
        self._centre = mode.u
        self._axes = mode.axes
        box = prior.box
        # An angle is cut opposite its mode, so that the posterior is proper and in one piece.
        self._half_turn = np.where(box.circular, (box.upper - box.lower) / 2, math.inf)
        self._chances = np.full(len(_SIZES), 1 / len(_SIZES))
        self._tries = np.zeros(len(_SIZES))
        self._jumps = np.zeros(len(_SIZES))  # squared, in the Student law's units
        self.failures: list[Failure] = []
        self._begin()

    def _begin(self) -> None:
        """Wider apart than the posterior seems to be, so that the chains can disagree."""
        for attempt in range(_FIRST_TRIES):
            spread = 1.5 * 0.8**attempt
            self.u = self._centre + spread * self._axes @ self._rng.standard_normal(len(self._axes))
            self._log_prior = self._log_priors(self.u[None])[0]
            if self._log_prior > -math.inf:
                self.log_likelihood, self.seed = self._run(self.u)
                if self.log_likelihood > -math.inf:
                    return
        raise self._likelihood.give_up()

    def _log_priors(self, u: Floats) -> Floats:
        inside = (np.abs(u - self._mode.u) < self._half_turn).all(axis=1)
        return np.where(inside, self._prior.log_density(u), -math.inf)

    def _run(self, u: Floats) -> tuple[float, int]:
        seed = int(self._rng.integers(2**63))
        estimated = self._likelihood.at(u, seed)
        if estimated.failure:
            self.failures.append(estimated.failure)
        return estimated.rows.sum(), seed

    def walk(self, states: Floats, log_likelihoods: Floats, seeds: np.ndarray) -> int:
        """Make an iteration for each row, write its state there, and count the moves."""
        starts = range(0, len(states), _BLOCK)
        blocks = (slice(first, first + _BLOCK) for first in starts)
        return sum(self._block(states[at], log_likelihoods[at], seeds[at]) for at in blocks)

    def _block(self, states: Floats, log_likelihoods: Floats, seeds: np.ndarray) -> int:
        count, d = states.shape
        rng = self._rng
        choices = rng.choice(np.arange(len(_SIZES)), (count,), p=self._chances)
        normals = rng.standard_normal((count, d))
        thresholds = -rng.standard_exponential((count,))
        # Independent draws are made at once, since SciPy takes as long over one as over all.
        independent = normals * np.sqrt(_DEGREES / rng.chisquare(_DEGREES, (count, 1)))
        independent_priors = self._log_priors(self._centre + independent @ self._axes.T)
        z = np.linalg.solve(self._axes, self.u - self._centre)
        moves = 0
        for i, choice in enumerate(choices):
            size = _SIZES[choice]
            tried = independent[i]
            if size < 1:
                scale = math.sqrt((_DEGREES + z @ z) / rng.chisquare(_DEGREES + d))
                tried = math.sqrt(1 - size**2) * z + size * scale * normals[i]
            u = self._centre + self._axes @ tried
            log_prior = self._log_priors(u[None])[0] if size < 1 else independent_priors[i]
            value, seed = self._run(u) if log_prior > -math.inf else (-math.inf, 0)
            student = (_DEGREES + d) / 2 * math.log((_DEGREES + tried @ tried) / (_DEGREES + z @ z))
            log_ratio = value - self.log_likelihood + log_prior - self._log_prior + student
            self._tries[choice] += 1
            self._jumps[choice] += math.exp(min(log_ratio, 0.0)) * min(
                (tried - z) @ (tried - z), 4 * d
            )
            if log_ratio > thresholds[i]:
                z = tried
                self.u = u
                self.log_likelihood = value
                self.seed = seed
                self._log_prior = log_prior
                moves += 1
            states[i] = self.u
            log_likelihoods[i] = self.log_likelihood
            seeds[i] = self.seed
        return moves

    def tune(self, count: int) -> None:
        """Walk, fit the Student law to the later states, and prefer the size that goes furthest."""
        d = len(self.u)
        states = np.empty((count, d))
        for first in range(0, count, _BLOCK):
            stop = min(first + _BLOCK, count)
            moved = self._block(states[first:stop], np.empty(_BLOCK), np.empty(_BLOCK, np.int64))
            if not moved and (again := self._run(self.u))[0] > -math.inf:
                self.log_likelihood, self.seed = again  # a lucky run must not hold the chain
            self._refit(states[stop // 4 : stop : 1 + stop // 4000])  # thinned, to bound the cost
            best = np.argmax(self._jumps / np.maximum(self._tries, 1))
            self._chances = _EXPLORING * _SIZES / _SIZES.sum()
            self._chances[best] += 1 - _EXPLORING
            self._tries *= 0.8  # they were made with another law
            self._jumps *= 0.8

    def _refit(self, states: Floats) -> None:
        """Blend the states' moments with those at the mode, by how many draws they are worth."""
        mode = self._mode
        d = len(mode.u)
        z = np.linalg.solve(mode.axes, (states - mode.u).T).T
        if len(z) < 2 or not z.var(axis=0).all():
            return
        # For an autoregression, the mean squared jump over the variance is 2 (1 − correlation).
        jump = np.mean((np.diff(z, axis=0) ** 2).mean(axis=0) / z.var(axis=0))
        worth = len(z) * jump / 4
        weight = worth / (worth + 3 * d)
        covariance = weight * np.atleast_2d(np.cov(z.T)) + (1 - weight) * np.eye(d)
        self._centre = mode.u + mode.axes @ (weight * z.mean(axis=0))
        self._axes = mode.axes @ np.linalg.cholesky(covariance)
