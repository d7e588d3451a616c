import _thread
import pickle
import threading

import arviz
import numba
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import signal, stats

import fastcmv as fc
from fastcmv._inference.fitting import diagnostics
from tests.inference import cases
from tests.inference.cases import COUPLED, LEVEL, LINE, NILE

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
        posterior = fc.sample_posterior(LEVEL, NILE, 100, FLAT, draws=6, tune=0, seed=1)
    ax = posterior.plot(Figure().subplots(), name="v[1]")
    assert np.array_equal([line.get_ydata() for line in ax.lines], posterior.draws["v"][..., 1])
    assert repr(posterior).startswith("Posterior(4 x 6 draws, v[0] = ")


@pytest.mark.parametrize("kind", ["slow", "shifted", "spread", "heavy", "stuck"])
def test_r_hat_and_ess_are_those_of_arviz(kind):
    rng = np.random.default_rng(1)
    trace = signal.lfilter([1], [1, -0.8], rng.normal(size=(4, 1001)))
    if kind == "shifted":
        trace[0] += 2
    if kind == "spread":
        trace[0] *= 0.1
    if kind == "heavy":
        trace = rng.standard_cauchy((4, 1000))
    if kind == "stuck":
        trace = np.repeat(trace[:, ::10], 10, axis=1)
    assert diagnostics.r_hat(trace) == pytest.approx(arviz.rhat(trace), rel=1e-9)
    assert diagnostics.effective_sample_size(trace) == pytest.approx(arviz.ess(trace), rel=0.02)
    assert (diagnostics.r_hat(trace) > 1.1) == (kind in ("shifted", "spread"))
    trace[1, 5] = np.nan
    assert diagnostics.r_hat(trace) == np.inf


@pytest.mark.parametrize(
    "law", [stats.vonmises(2), stats.vonmises(3, loc=3), stats.wrapcauchy(0.5)]
)
def test_a_circular_prior(law):
    y = np.array([0.9, 0.7, 1.1])
    data = fc.Observations.from_samples(y)
    model = LINE.with_params(gain=1, angle=9)
    size = {"tune": 200, "draws": 900, "seed": 1}
    posterior = fc.sample_posterior(model, data, 1, {"angle": law}, inputs={"u": 0}, **size)
    draws = posterior.draws["angle"]
    grid = np.linspace(0, 2 * np.pi, 1000, endpoint=False)
    exact = law.logpdf(grid) + stats.norm.logpdf(y[:, None], np.cos(grid)).sum(axis=0)
    assert np.ptp(draws) < 2 * np.pi
    assert_matches_grid([np.cos(draws), np.sin(draws)], [np.cos(grid), np.sin(grid)], exact)


@pytest.mark.parametrize(("offset", "scale"), [(1e9, 1), (0, 1e-9), (-1e12, 1e9)])
def test_a_prior_of_any_size_and_offset(offset, scale):
    panel = [fc.Observations.from_samples([offset + scale * y]) for y in (1.0, 2.0, 3.0)]
    priors = {"a": stats.norm(offset, scale)}
    size = {"tune": 100, "draws": 600, "seed": 1}
    posterior = fc.sample_posterior(
        LINE.with_params(sd=scale), panel, 1, priors, inputs={"u": 0}, **size
    )
    grid = np.linspace(-2, 5, 200)
    exact = stats.norm.logpdf(grid, 1.5, 0.5)
    assert_matches_grid([(posterior.draws["a"] - offset) / scale], [grid], exact)
    assert posterior.ess["a"] > 0.4 * 2400  # a random walk gives at most 0.23 a draw
    assert [paths.shape for paths in posterior.paths] == 3 * [(100, 1)]


@pytest.mark.slow
def test_a_hundred_parameters():
    data, inputs, exact, covariance = cases.wide_regression(rows=1000)
    priors = {"beta": stats.norm(0, 100)}
    size = {"tune": 150, "draws": 700, "seed": 1}
    posterior = fc.sample_posterior(cases.WIDE, data, 1, priors, inputs=inputs, **size)
    z = (posterior.draws["beta"] - exact) / np.sqrt(covariance.diagonal())
    assert np.abs(z.mean(axis=(0, 1))).max() < 4.5 / np.sqrt(min(posterior.ess.values())) < 0.6
    assert z.var() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("qmc", [False, True])
def test_paths_have_the_smoothers_law_even_from_few_particles(qmc):
    flow = cases.FLOW[:8]
    data = fc.Observations.from_samples(flow, 1 + np.arange(8), t0=0)
    model = LEVEL.with_params(v=[5e3, 5e3])
    size = {"tune": 50, "draws": 1000, "n_paths": 800, "qmc": qmc, "seed": 1}
    posterior = fc.sample_posterior(model, data, 10, {"unused": stats.norm()}, **size)
    prior = 5e3 * (2 + np.minimum.outer(np.arange(8), np.arange(8)))
    gain = prior @ np.linalg.inv(prior + 5e3 * np.eye(8))
    root = np.linalg.cholesky(prior - gain @ prior)
    paths = pickle.loads(pickle.dumps(posterior)).paths
    z = np.linalg.solve(root, (paths - 1120 - gain @ (flow - 1120)).T)
    assert np.abs(z.mean(axis=1)).max() < 5 / np.sqrt(800)
    assert np.abs(np.cov(z) - np.eye(8)).max() < 5 * np.sqrt(2 / 800)
    assert posterior.path_draws["unused"].shape == (800,)


def test_failing_particles_are_an_error_only_at_likely_values():
    priors = {"s": stats.uniform(0, 2)}
    size = {"tune": 100, "draws": 200, "dt": 0.1, "seed": 1}
    with pytest.raises(fc.FilterError, match=r"some particles failed.* with s = .* turned NaN"):
        fc.sample_posterior(cases.ROOTED, cases.rooted_data(0.7), 300, priors, **size)
    posterior = fc.sample_posterior(cases.ROOTED, cases.rooted_data(0.15), 300, priors, **size)
    assert repr(posterior).endswith(f", {posterior.failures} failures)")


@short
def test_max_runs_shortens_the_chains(capsys):
    posterior = fc.sample_posterior(LEVEL, NILE, 200, FLAT, max_runs=600, progress=True, seed=1)
    draws = posterior.log_likelihood.shape[1]
    assert 500 < posterior.runs <= 600 and 70 < draws < 100
    assert "100%" in capsys.readouterr().err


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
