"""The posterior of the parameters, by particle marginal Metropolis-Hastings.

The method is that of Andrieu, Doucet and Holenstein (2010). The proposal is a Gaussian random walk,
shaped during tuning by the chain's own covariance (Haario, Saksman and Tamminen, 2001).
"""

import dataclasses
import math
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from fastcmv._data.observations import Observations
from fastcmv._engine.options import Options, whole_number
from fastcmv._engine.progress import Progress
from fastcmv._inference.fitting.likelihood import Likelihood
from fastcmv._inference.fitting.parameters import Box, Free
from fastcmv._kernels.memory import room_for
from fastcmv._kernels.seeds import settle_seed
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats
from fastcmv.plot import axes, styled

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BLOCK = 20  # iterations between two changes of the proposal; fewer adapt sooner, at more overhead
_FIRST_TRIES = 60  # to find a value at which the filter works, before the model counts as broken
_PROPOSAL_SCALE = 2.4  # over √d, the best step on a Gaussian (Gelman, Roberts and Gilks, 1996)
_MAX_R_HAT = 1.1  # the customary limit for chains that have mixed


@dataclasses.dataclass(eq=False, repr=False)
class Posterior:
    """The chains after tuning. ArviZ takes ``draws`` as it is."""

    draws: dict[str, Floats]  # each of shape (chain, draw), and then the parameter's own
    labels: list[str]  # "theta", "beta[0]", ...
    log_likelihood: Floats  # (chain, draw): the estimate that each state carries
    acceptance: Floats  # the share of proposals taken, for each chain
    failures: int  # the proposals that were rejected because the filter failed
    seed: int

    def _traces(self) -> dict[str, Floats]:
        flat = [values.reshape(*values.shape[:2], -1) for values in self.draws.values()]
        return dict(zip(self.labels, np.concatenate(flat, 2).transpose(2, 0, 1), strict=True))

    @property
    def r_hat(self) -> dict[str, float]:
        """The split R-hat for each label: near 1 if the halves of all the chains agree."""
        return {label: _r_hat(trace) for label, trace in self._traces().items()}

    def plot(self, ax: "Axes | None" = None, *, name: str | None = None, **style: Any) -> "Axes":
        """The chains of one of ``labels``, by default the first."""
        name = self.labels[0] if name is None else name
        if name not in self.labels:
            raise ValueError(f"name must be one of {', '.join(self.labels)}, not {name!r}")
        ax = axes(ax)
        ax.plot(self._traces()[name].T, **styled(style, lw=0.6, alpha=0.8))
        ax.set(xlabel="draw", ylabel=name)
        return ax

    def __repr__(self) -> str:
        parts = [f"{k} = {v.mean():.5g} ± {v.std():.3g}" for k, v in self._traces().items()]
        chains, draws = self.log_likelihood.shape
        return (
            f"Posterior({chains} x {draws} draws, {', '.join(parts)}, acceptance "
            f"{self.acceptance.mean():.2f}, R-hat {max(self.r_hat.values()):.2f})"
        )


def sample_posterior(
    model: Model,
    observations: Observations,
    n_particles: int,
    priors: Mapping[str, Any],
    *,
    chains: int = 4,
    draws: int = 2000,
    tune: int = 1000,
    seed: int | None = None,
    inputs: Any = None,
    progress: Progress = "auto",
    **options: Any,
) -> Posterior:
    """Draw the parameters in ``priors`` given the data, starting near the model's own values.

    Each iteration runs the filter once. A value at which the filter fails is rejected.

    >>> posterior = sample_posterior(model, observations, 500, {"theta": scipy.stats.gamma(2)})
    >>> posterior.draws["theta"].mean()

    Args:
        priors: names to continuous SciPy distributions. For an array, the law holds for each
            entry, or has arguments of that shape, or is a multivariate normal.
        chains: these run side by side, with the same bits on any number of threads.
        draws: the iterations kept in each chain.
        tune: the iterations before those, which shape the proposal and are dropped.
        options: `run_filter`'s, such as ``dt``.
    """
    checked = Options.checked(model, n_particles, **options)
    seed = settle_seed(seed)
    chains = whole_number(chains, "chains")
    draws = whole_number(draws, "draws")
    tune = whole_number(tune, "tune", 0)
    free = Free(model, priors, "priors")
    prior = Prior(free, priors)
    d = len(free.labels)
    with room_for(6.0 * chains * (draws + tune) * (d + 1), f"{chains} chains of {draws} draws"):
        states = np.empty((chains, draws, d))
        values = np.empty((chains, draws))
    likelihood = Likelihood(model, observations, checked, inputs, free)

    def run(number: int) -> float:
        chain = Chain(likelihood, prior, np.random.default_rng([number, seed]))
        chain.tune(tune)
        return chain.walk(states[number], values[number]) / draws

    with likelihood.spread_over(chains, progress, chains * (tune + draws + 1)):
        acceptance = np.array(likelihood.map(run, range(chains)))
    named = free.split(prior.box.point(states))
    result = Posterior(named, free.labels, values, acceptance, likelihood.failures, seed)
    label, worst = max(result.r_hat.items(), key=lambda item: item[1])
    if worst > _MAX_R_HAT:
        warnings.warn(
            f"the chains have not mixed: R-hat is {worst:.2f} for {label}, with an acceptance of "
            f"{acceptance.mean():.2f}. Raise tune and draws, or n_particles if that is below 0.1",
            RuntimeWarning,
            stacklevel=2,
        )
    return result


def _r_hat(trace: Floats) -> float:
    """Gelman and Rubin's (1992) ratio, over the halves of the chains in the rows of ``trace``."""
    half = trace.shape[1] // 2
    halves = np.concatenate([trace[:, :half], trace[:, half : 2 * half]])
    if half < 2 or not np.ptp(halves, axis=1).any():
        return np.inf
    within = halves.var(axis=1, ddof=1).mean()
    return float(np.sqrt(1 - 1 / half + halves.mean(axis=1).var(ddof=1) / within))


class Prior:
    """SciPy distributions by name, as a density over the unbounded coordinates of their support."""

    def __init__(self, free: Free, laws: Mapping[str, Any]) -> None:
        self._free = free
        self._laws = dict(laws)
        lower = {}
        upper = {}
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
        self._likelihood = likelihood
        self._prior = prior
        self._rng = rng
        self._u, steps = prior.box.first_guess()
        self._covariance = np.diag((0.2 * steps) ** 2)
        self._begin(steps)

    def _begin(self, steps: Floats) -> None:
        """Near the model's values, but apart from the other chains, so that they can disagree."""
        centre = self._u
        prior = self._prior
        for attempt in range(_FIRST_TRIES):
            # Attempts alternate between ever closer to the centre and ever further from it.
            spread = 0.1 * (1 + attempt // 2) ** (-2 if attempt % 2 else 1)
            u = centre + spread * steps * self._rng.standard_normal((1, len(steps)))
            self._u = u[0]
            self._log_prior = prior.log_density(u, prior.box.point(u))[0]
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
        """Make one iteration for each row, write its state there, and count the moves."""
        count = len(states)
        d = len(self._u)
        rng = self._rng
        moves = 0
        stale = True
        root = np.linalg.cholesky(self._covariance) * (_PROPOSAL_SCALE / math.sqrt(d))
        steps = rng.standard_normal((count, d)) @ root.T
        minus_log_uniforms = rng.standard_exponential(count)
        for i in range(count):
            if stale:  # SciPy takes as long over one point as over all those until the next move
                tried = self._u + steps
                points = self._prior.box.point(tried)
                priors = self._prior.log_density(tried, points)
                stale = False
            value = self._run(points[i]) if priors[i] > -math.inf else -math.inf
            if value + priors[i] + minus_log_uniforms[i] > self._log_likelihood + self._log_prior:
                self._u = tried[i]
                self._log_likelihood = value
                self._log_prior = priors[i]
                moves = moves + 1
                stale = True
            states[i] = self._u
            log_likelihoods[i] = self._log_likelihood
        return moves

    def tune(self, count: int) -> None:
        """Walk, and shape the proposal after the later half of the states so far.

        No acceptance rate is aimed at: the filter's noise caps it, and the steps would shrink to
        nothing in its pursuit.
        """
        states = np.empty((count, len(self._u)))
        d = len(self._u)
        for first in range(0, count, _BLOCK):
            stop = min(first + _BLOCK, count)
            moved = self._block(states[first:stop], np.empty(_BLOCK))
            if not moved and (again := self._run(self._prior.box.point(self._u))) > -math.inf:
                self._log_likelihood = again  # a lucky run must not hold the chain for ever
            recent = states[stop // 2 : stop : 1 + stop // 4000]  # thinned, to bound the cost
            moves = np.count_nonzero(np.diff(recent[:, 0]))
            seen = np.atleast_2d(np.cov(recent.T, bias=True))
            seen += np.diag(seen.diagonal()) * (d / (moves + d)) ** 2  # few moves show no shape
            old = self._covariance * (1.0 if moved else 0.25)
            self._covariance = (moves * seen + (d + 2) * old) / (moves + d + 2)
