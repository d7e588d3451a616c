"""The posterior of the parameters, by particle marginal Metropolis-Hastings."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from fastcmv._data.observations import Observations
from fastcmv._engine.options import Options, whole_number
from fastcmv._engine.progress import Progress
from fastcmv._inference.fitting.likelihood import Likelihood
from fastcmv._inference.fitting.metropolis import Chain, Prior
from fastcmv._inference.fitting.parameters import Free
from fastcmv._kernels.memory import room_for
from fastcmv._kernels.seeds import settle_seed
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats
from fastcmv.plot import axes, styled

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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
    checked, seed = Options.checked(model, n_particles, **options), settle_seed(seed)
    chains, draws = whole_number(chains, "chains"), whole_number(draws, "draws")
    tune, free = whole_number(tune, "tune", 0), Free(model, priors, "priors")
    prior, d = Prior(free, priors), len(free.labels)
    with room_for(6.0 * chains * (draws + tune) * (d + 1), f"{chains} chains of {draws} draws"):
        states, values = np.empty((chains, draws, d)), np.empty((chains, draws))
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
    if worst > 1.1:
        warnings.warn(
            f"the chains have not mixed: R-hat is {worst:.2f} for {label}, with an acceptance of "
            f"{acceptance.mean():.2f}. Raise tune and draws, or n_particles if that is below 0.1",
            RuntimeWarning,
            stacklevel=2,
        )
    return result


def _r_hat(trace: Floats) -> float:
    half = trace.shape[1] // 2
    halves = np.concatenate([trace[:, :half], trace[:, half : 2 * half]])
    if half < 2 or not np.ptp(halves, axis=1).any():
        return np.inf
    within = halves.var(axis=1, ddof=1).mean()
    return float(np.sqrt(1 - 1 / half + halves.mean(axis=1).var(ddof=1) / within))
