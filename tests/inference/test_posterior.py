import _thread
import threading

import numba
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

import fastcmv as fc
from tests.inference import cases
from tests.inference.cases import COUPLED, LEVEL, NILE

FLAT = {"v": stats.uniform(0, [10_000, 40_000])}
short = pytest.mark.filterwarnings("ignore:the chains have not mixed")


def assert_matches_grid(traces, axes, log_density):
    """Each mean and variance, within five standard errors from batches of the chains."""
    weights = np.exp(log_density - log_density.max())
    for trace, values in zip(traces, axes, strict=True):
        mean = np.average(values, weights=weights)
        sd = np.sqrt(np.average((values - mean) ** 2, weights=weights))
        for power, exact, most in ((1, 0, 0.06), (2, 1, 0.12)):
            batches = (((trace - mean) / sd) ** power).reshape(24, -1).mean(axis=1)
            assert abs(batches.mean() - exact) < 5 * stats.sem(batches) < 5 * most


@pytest.mark.slow
def test_posterior_of_the_measure_dependent_model():
    priors = {"coupling": stats.norm(0.3, 0.15), "noise": stats.gamma(20, scale=0.02)}
    start = COUPLED.with_params(coupling=-1, noise=2)
    posterior = fc.sample_posterior(
        start, cases.coupled_path(), 200, priors, draws=1500, tune=500, seed=1
    )
    grid = np.meshgrid(np.linspace(-0.2, 1, 25), np.linspace(0.35, 0.7, 25))
    exact = np.vectorize(cases.coupled_log_likelihood)(*grid)
    exact += priors["coupling"].logpdf(grid[0]) + priors["noise"].logpdf(grid[1])
    assert posterior.draws["noise"].shape == posterior.log_likelihood.shape == (4, 1500)
    assert_matches_grid(posterior.draws.values(), grid, exact)
    moved = (np.diff(posterior.draws["noise"]) != 0).mean(axis=1)
    assert np.allclose(posterior.acceptance, moved, atol=1e-3) and moved.min() > 0.15


@pytest.mark.slow
def test_a_noisy_likelihood_and_failures_leave_the_posterior_exact():
    model = LEVEL.with_params(v=[10, 10], guard=[4000, np.inf])
    posterior = fc.sample_posterior(model, NILE, 100, FLAT, draws=3000, seed=1)
    grid = np.meshgrid(np.arange(10, 4000, 20.0), np.arange(100, 40_000, 200.0))
    traces = posterior.draws["v"].transpose(2, 0, 1)
    assert posterior.failures and traces[0].max() <= 4000
    assert_matches_grid(traces, grid, cases.nile_log_likelihood(*grid))


@pytest.mark.parametrize(
    "law", [stats.beta(2, 5, scale=3), stats.weibull_max(3, loc=2), stats.Normal(mu=4, sigma=2)]
)
def test_without_data_the_prior_comes_back(law):
    nothing = fc.Observations.from_samples([np.nan])
    posterior = fc.sample_posterior(LEVEL, nothing, 2, {"unused": law}, tune=200, draws=900, seed=1)
    grid = (law.ppf if hasattr(law, "ppf") else law.icdf)(np.arange(0.0005, 1, 0.001))
    assert_matches_grid([posterior.draws["unused"]], [grid], 0 * grid)


@short
def test_a_chain_depends_on_neither_the_threads_nor_the_other_chains():
    priors = {"v": stats.multivariate_normal([2e3, 1e4], [1e6, 1e8])}
    threads, size = numba.get_num_threads(), {"draws": 50, "tune": 50, "seed": 2}
    three = fc.sample_posterior(LEVEL, NILE, 100, priors, chains=3, **size)
    try:
        numba.set_num_threads(1)
        two = fc.sample_posterior(LEVEL, NILE, 100, priors, chains=2, **size)
    finally:
        numba.set_num_threads(threads)
    assert np.array_equal(two.draws["v"], three.draws["v"][:2])
    assert not np.array_equal(*two.draws["v"])


def test_short_chains_are_doubted_and_plotted():
    with pytest.warns(RuntimeWarning, match="have not mixed"):
        posterior = fc.sample_posterior(LEVEL, NILE, 100, FLAT, draws=20, tune=0, seed=1)
    ax = posterior.plot(Figure().subplots(), name="v[1]")
    assert np.array_equal([line.get_ydata() for line in ax.lines], posterior.draws["v"][..., 1])
    assert repr(posterior).startswith("Posterior(4 x 20 draws, v[0] = ")


def test_a_broken_model_raises():
    with pytest.raises(fc.ModelError, match="a forbidden variance"):
        fc.sample_posterior(LEVEL.with_params(guard=[-1, np.inf]), NILE, 100, FLAT)


def test_ctrl_c_stops_the_chains():
    fc.run_filter(LEVEL, NILE, 100, seed=1)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.3, _thread.interrupt_main).start()
        fc.sample_posterior(LEVEL, NILE, 1000, FLAT, draws=10**6)


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"unused": (0, 5)}, "continuous SciPy distribution"),
        ({"unused": stats.poisson(2)}, "continuous SciPy distribution"),
        ({"unused": stats.norm(0, -1)}, "valid arguments"),
        ({"v": stats.norm([0, 0, 0])}, r"shape \(2,\)"),
        ({"unused": stats.uniform(2, 1)}, "outside its priors"),
    ],
)
def test_bad_priors(priors, message):
    with pytest.raises(ValueError, match=message):
        fc.sample_posterior(LEVEL, NILE, 100, priors)
