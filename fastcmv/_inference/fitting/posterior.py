"""The posterior of the parameters: find its mode, fix a filter there, and run the chains."""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from fastcmv._data.observations import Observations
from fastcmv._engine.options import Options, whole_number
from fastcmv._engine.progress import Progress
from fastcmv._inference.fitting import diagnostics
from fastcmv._inference.fitting.chain import Chain
from fastcmv._inference.fitting.likelihood import (
    Failure,
    Likelihood,
    OutOfRuns,
    Problem,
    schedule_panel,
)
from fastcmv._inference.fitting.noise import (
    choose_filter,
    measure_noise,
    particles_for,
    set_particles,
)
from fastcmv._inference.fitting.parameters import Free, digits
from fastcmv._inference.fitting.priors import Prior
from fastcmv._inference.fitting.search import Position, Search
from fastcmv._kernels.memory import room_for
from fastcmv._kernels.seeds import settle_seed
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats
from fastcmv.plot import axes, styled

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_R_HAT = 1.1  # the customary limit for chains that have mixed
# The noise of the log-likelihood at which a chain gains most for its work is about 1 (Pitt and
# others, 2012). Within a factor of this of it, the number of particles is left alone.
_NOISE_SLACK = 1.4
_MOST_GROWTH = 64  # of the number of particles
_FEWEST_PARTICLES = 128  # below which a step's fixed cost leaves little to save
_HARMLESS = 0.002  # the share of iterations that may fail at likely values


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Posterior:
    """The chains after tuning."""

    draws: dict[str, Floats]  # each of shape (chain, draw), and then the parameter's own
    labels: list[str]  # "theta", "beta[0]", ...
    log_likelihood: Floats  # (chain, draw): the estimate that each state carries
    acceptance: Floats  # the share of proposals taken, for each chain
    failures: int  # the proposals that were rejected because the filter failed
    n_particles: int  # of the chains' runs
    options: dict[str, Any]  # of `run_filter`, with those that the sampler chose
    runs: int
    path_draws: dict[str, Floats]  # the parameters of each of `paths`
    seed: int
    _draw_paths: Callable[[], Any]

    def _traces(self) -> dict[str, Floats]:
        flat = [values.reshape(*values.shape[:2], -1) for values in self.draws.values()]
        return dict(zip(self.labels, np.concatenate(flat, 2).transpose(2, 0, 1), strict=True))

    @property
    def r_hat(self) -> dict[str, float]:
        """Each label's rank-normalised, folded R-hat: near 1 if all the chains agree."""
        return {label: diagnostics.r_hat(trace) for label, trace in self._traces().items()}

    @property
    def ess(self) -> dict[str, float]:
        """Each label's effective sample size: the independent draws that the chains are worth."""
        return {k: diagnostics.effective_sample_size(v) for k, v in self._traces().items()}

    @functools.cached_property
    def paths(self) -> Any:
        """Trajectories of the state, (n_paths, rows) or (n_paths, rows, d); a list for a panel.

        They take a run each, when they are first read.
        """
        return self._draw_paths()

    def plot(self, ax: "Axes | None" = None, *, name: str | None = None, **style: Any) -> "Axes":
        """Draw on ``ax`` the chains of ``name``, one of ``labels`` and by default the first."""
        name = self.labels[0] if name is None else name
        if name not in self.labels:
            raise ValueError(f"name must be one of {', '.join(self.labels)}, not {name!r}")
        ax = axes(ax)
        ax.plot(self._traces()[name].T, **styled(style, lw=0.6, alpha=0.8))
        ax.set(xlabel="draw", ylabel=name)
        return ax

    def __repr__(self) -> str:
        parts = [
            f"{label} = {trace.mean():.{digits(trace.mean(), trace.std())}g} ± {trace.std():.3g}"
            for label, trace in self._traces().items()
        ]
        chains, draws = self.log_likelihood.shape
        return (
            f"Posterior({chains} x {draws} draws, {', '.join(parts)}, acceptance "
            f"{self.acceptance.mean():.2f}, R-hat {max(self.r_hat.values()):.2f}, least ESS "
            f"{min(self.ess.values()):.0f}, {self.failures} failures)"
        )


def sample_posterior(
    model: Model,
    observations: Observations | Sequence[Observations],
    n_particles: int,
    priors: Mapping[str, Any],
    *,
    chains: int = 4,
    draws: int = 2000,
    tune: int = 1000,
    n_paths: int = 100,
    max_runs: int | None = None,
    seed: int | None = None,
    inputs: Any = None,
    progress: Progress = "auto",
    **options: Any,
) -> Posterior:
    """Draw the parameters in ``priors`` given the data, by one run of the filter an iteration.

    The chains start around the mode that a search from the model's own values finds.

    >>> posterior = sample_posterior(model, observations, 500, {"theta": scipy.stats.gamma(2)})
    >>> posterior.draws["theta"].mean()

    Args:
        observations: one series, or a list of independent ones that share the parameters.
        n_particles: the number to start from. The chains take what suits the filter's noise, but
            no fewer if that could bias them.
        priors: names to continuous SciPy distributions. For an array, the law holds for each
            entry, or has arguments of that shape, or is a multivariate normal.
        chains: these run side by side, with the same bits on any number of threads.
        draws: the iterations kept in each chain.
        tune: the iterations before those, which shape the proposal and are dropped.
        n_paths: the number of `Posterior.paths`.
        max_runs: the most work, in runs of ``n_particles``. The chains are shortened to fit.
        inputs: as in `run_filter`, or a list with those of each series.
        options: `run_filter`'s, such as ``dt``. The sampler chooses ``qmc`` and ``method`` unless
            they are given.

    ``seed`` and ``progress`` are as in `run_filter`.
    """
    checked = Options.checked(model, n_particles, **options)
    seed = settle_seed(seed)
    chains = whole_number(chains, "chains")
    draws = whole_number(draws, "draws")
    tune = whole_number(tune, "tune", 0)
    n_paths = whole_number(n_paths, "n_paths", 0)
    budget = math.inf if max_runs is None else whole_number(max_runs, "max_runs", 20 * chains)
    free = Free(model, priors, "priors")
    prior = Prior(free, priors)
    d = len(free.labels)
    with room_for(6.0 * chains * (draws + tune) * (d + 2), f"{chains} chains of {draws} draws"):
        states: Floats = np.empty((chains, draws, d))
    panel = schedule_panel(model, observations, checked, inputs)
    problem = Problem(model, free, prior.box, panel, checked.n_particles, options)
    likelihood = Likelihood(problem, problem.options(checked.n_particles))
    with likelihood.working(progress, min(budget / 4, 1000 + 200 * d + 3 * d**2)):
        mode = _find_mode(likelihood, prior, np.random.default_rng(seed))

    # A chain's start, and its tuning after a lucky run, may take a few runs more than planned.
    affordable = (0.97 * (budget - likelihood.spent) / likelihood.cost) / chains - 3
    if affordable < tune + draws:
        tune = max(0, int(affordable * tune / (tune + draws)))
        draws = max(1, int(affordable) - tune)
        states = states[:, :draws]
    values = np.empty((chains, draws))
    seeds = np.empty((chains, draws), np.int64)

    def run(number: int) -> tuple[int, list[Failure]]:
        chain = Chain(likelihood, prior, mode, np.random.default_rng([number, seed]))
        chain.tune(tune)
        return chain.walk(states[number], values[number], seeds[number]), chain.failures

    with likelihood.working(progress, chains * (tune + draws + 1) * likelihood.cost):
        moves, by_chain = zip(*likelihood.map(run, range(chains)), strict=True)
    failures = [failure for own in by_chain for failure in own]
    states = states.reshape(-1, d)
    _require_known_likelihood(likelihood, failures, states, chains * (tune + draws))
    chosen = np.linspace(0, len(states), n_paths, endpoint=False).astype(int)
    is_panel = not isinstance(observations, Observations)
    result = Posterior(
        draws=free.split(prior.box.point(states).reshape(chains, draws, d)),
        labels=free.labels,
        log_likelihood=values,
        acceptance=np.array(moves) / draws,
        failures=len(failures),
        n_particles=likelihood.options.n_particles,
        options=likelihood.chosen_options(),
        runs=likelihood.runs,
        path_draws=free.split(prior.box.point(states[chosen])),
        seed=seed,
        _draw_paths=functools.partial(
            _paths, problem, likelihood.options, states[chosen], seeds.ravel()[chosen], is_panel
        ),
    )
    label, worst = max(result.r_hat.items(), key=lambda item: item[1])
    if worst > _MAX_R_HAT:
        warnings.warn(
            f"the chains have not mixed: R-hat is {worst:.2f} for {label}, with an acceptance of "
            f"{result.acceptance.mean():.2f}. Raise tune and draws",
            RuntimeWarning,
            stacklevel=2,
        )
    return result


def _find_mode(likelihood: Likelihood, prior: Prior, rng: np.random.Generator) -> Position:
    """Also leaves the likelihood with the filter, and the particles, that suit the mode."""
    problem = likelihood.problem
    search = Search(likelihood, rng, prior.log_density)
    mode = search.first_position()
    # The scores' errors pile up over many parameters, and proposals shaped by them are refused.
    search.takes_hessian |= likelihood.budget > 3 * len(mode.u) ** 2
    n = problem.n_particles
    # Terms of the cloud, jitter and Kalman's update each leave a bias that only particles lower.
    options = likelihood.options
    is_biased = problem.model.terms or options.jitter or options.method == "kalman"
    fewest = n if is_biased else min(n, _FEWEST_PARTICLES)
    with contextlib.suppress(OutOfRuns):
        search.begin(mode)
        search.climb(mode, finishes=True)
        noise = choose_filter(likelihood, mode.u, rng, 1.0)
        for _ in range(4):
            present = likelihood.options.n_particles
            wanted = np.clip(particles_for(likelihood, noise, 1.0), fewest, _MOST_GROWTH * n)
            is_settled = 1 / _NOISE_SLACK < noise < _NOISE_SLACK or search.is_beside_failures(mode)
            if is_settled or not set_particles(likelihood, wanted):
                break
            if wanted > present:
                search.climb(mode)  # the noise may have misled the first climb
            noise = measure_noise(likelihood, mode.u, rng)
    return mode


def _require_known_likelihood(
    likelihood: Likelihood, failures: list[Failure], states: Floats, iterations: int
) -> None:
    """Refuse a posterior if particles often failed among its draws, or just beyond them."""
    partial = [failure for failure in failures if failure.partial]
    if not partial:
        return
    d = states.shape[1]
    scales = np.where(states.std(axis=0) > 0, states.std(axis=0), math.inf)
    precision = np.linalg.pinv(np.atleast_2d(np.cov((states / scales).T, bias=True)))
    failed = np.array([failure.u for failure in partial])
    z = (failed - states.mean(axis=0)) / scales
    is_likely = ((z @ precision) * z).sum(axis=1) < special.chdtri(d, 0.001)
    low, middle, high = np.quantile(states, [0, 0.5, 1], axis=0)  # for a skewed posterior
    is_likely &= (
        (failed >= low - (middle - low) / 4) & (failed <= high + (high - middle) / 4)
    ).all(axis=1)
    if is_likely.sum() > _HARMLESS * iterations:
        raise likelihood.refuse([partial[i] for i in np.flatnonzero(is_likely)], "posterior")


def _paths(
    problem: Problem, options: Options, states: Floats, seeds: np.ndarray, is_panel: bool
) -> Any:
    from fastcmv._inference.fitting.paths import draw_paths  # it loads a kernel

    if options.method == "kalman":
        raise ValueError('paths follow ancestors, of which method="kalman" has none')
    paths = [draw_paths(problem, options, i, states, seeds) for i in range(len(problem.panel))]
    return paths if is_panel else paths[0]
