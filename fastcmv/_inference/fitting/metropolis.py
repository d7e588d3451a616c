"""One chain of particle marginal Metropolis-Hastings, and the prior that it walks on."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastcmv._inference.fitting.likelihood import Likelihood
from fastcmv._inference.fitting.parameters import Box, Free
from fastcmv._numba.arrays import Floats

_BLOCK = 20  # iterations between two changes of the proposal
_FIRST_TRIES = 60  # to find a value at which the filter works


class Prior:
    """SciPy distributions by name, as a density over the unbounded coordinates of their support."""

    def __init__(self, free: Free, laws: Mapping[str, Any]) -> None:
        self._free, self._laws = free, dict(laws)
        lower, upper = {}, {}
        for name, law in laws.items():
            lower[name], upper[name] = _support(name, law, free.shapes[name])
        self.box = Box(free, free.join(lower), free.join(upper), "priors")
        for name, value in free.split(self.box.start).items():
            if not np.isfinite(laws[name].logpdf(value)).all():
                raise ValueError(
                    f"priors[{name!r}] has no finite, positive density at the model's value "
                    f"{value}, which is the start; choose another with model.with_params"
                )

    def log_density(self, u: Floats, points: Floats) -> Floats:
        """At each row of ``u``, whose parameters are ``points``."""
        with np.errstate(all="ignore"):
            total = np.log(self.box.slope(u)).sum(axis=1)
            for name, values in self._free.split(points).items():
                total += np.reshape(self._laws[name].logpdf(values), (len(u), -1)).sum(axis=1)
        return np.where(np.isfinite(total), total, -math.inf)


def _support(name: str, law: Any, shape: tuple[int, ...]) -> tuple[Any, Any]:
    try:
        if hasattr(law, "cov") and shape == (law.dim,):  # a joint normal law
            return -math.inf, math.inf
        low, high = (np.broadcast_to(end, shape) for end in law.support())
        if callable(law.logpdf) and not (np.isnan(low).any() or np.isnan(high).any()):
            return low, high
    except (AttributeError, TypeError, ValueError):
        pass
    raise ValueError(
        f"priors[{name!r}] must be a continuous SciPy distribution with valid arguments, such as "
        f"scipy.stats.uniform(0, 5){f', for shape {shape}' if shape else ''}; got {law!r}"
    )


class Chain:
    """A random walk that keeps the noisy likelihood of its state until it moves."""

    def __init__(self, likelihood: Likelihood, prior: Prior, rng: np.random.Generator) -> None:
        self._likelihood, self._prior, self._rng = likelihood, prior, rng
        self._u, steps = prior.box.first_guess()
        self._covariance = np.diag((0.2 * steps) ** 2)
        self._begin(steps)

    def _begin(self, steps: Floats) -> None:
        """Near the model's values, but apart from the other chains, so that they can disagree."""
        centre, prior = self._u, self._prior
        for attempt in range(_FIRST_TRIES):
            spread = 0.1 * (1 + attempt // 2) ** (-2 if attempt % 2 else 1)
            u = centre + spread * steps * self._rng.standard_normal((1, len(steps)))
            self._u, self._log_prior = u[0], prior.log_density(u, prior.box.point(u))[0]
            self._log_likelihood = self._run(self._prior.box.point(self._u))
            if self._log_likelihood + self._log_prior > -math.inf:
                return
        raise self._likelihood.give_up()

    def _run(self, point: Floats) -> float:
        return self._likelihood.at(point, int(self._rng.integers(2**63)))

    def walk(self, states: Floats, log_likelihoods: Floats) -> int:
        """Fill the rows with the present proposal, and count the moves."""
        return sum(
            self._block(states[first : first + _BLOCK], log_likelihoods[first : first + _BLOCK])
            for first in range(0, len(states), _BLOCK)
        )

    def _block(self, states: Floats, log_likelihoods: Floats) -> int:
        count, d, rng = len(states), len(self._u), self._rng
        moves, stale = 0, True
        root = np.linalg.cholesky(self._covariance) * (2.4 / math.sqrt(d))
        steps, slack = rng.standard_normal((count, d)) @ root.T, rng.standard_exponential(count)
        for i in range(count):
            if stale:  # SciPy takes as long over one point as over all those until the next move
                tried = self._u + steps
                points = self._prior.box.point(tried)
                priors, stale = self._prior.log_density(tried, points), False
            value = self._run(points[i]) if priors[i] > -math.inf else -math.inf
            if value + priors[i] + slack[i] > self._log_likelihood + self._log_prior:
                self._u, self._log_likelihood, self._log_prior = tried[i], value, priors[i]
                moves, stale = moves + 1, True
            states[i], log_likelihoods[i] = self._u, self._log_likelihood
        return moves

    def tune(self, count: int) -> None:
        """Walk, and shape the proposal after the later half of the states so far.

        No acceptance rate is aimed at: the filter's noise caps it, and the steps would shrink to
        nothing in its pursuit.
        """
        states, d = np.empty((count, len(self._u))), len(self._u)
        for first in range(0, count, _BLOCK):
            stop = min(first + _BLOCK, count)
            moved = self._block(states[first:stop], np.empty(_BLOCK))
            if not moved and (again := self._run(self._prior.box.point(self._u))) > -math.inf:
                self._log_likelihood = again  # a lucky run must not hold the chain for ever
            recent = states[stop // 2 : stop : 1 + stop // 4000]
            moves = np.count_nonzero(np.diff(recent[:, 0]))
            seen = np.atleast_2d(np.cov(recent.T, bias=True))
            seen += np.diag(seen.diagonal()) * (d / (moves + d)) ** 2  # few moves show no shape
            old = self._covariance * (1.0 if moved else 0.25)
            self._covariance = (moves * seen + (d + 2) * old) / (moves + d + 2)
