"""qmc=True against exact filters, and with the other ways to run."""

import numba
import numpy as np
import pytest
from scipy import stats

import fastcmv as fc

LINEAR = fc.models.LinearGaussian(a=-1.0, abar=0.5, s1=0.6, s2=0.3, c=1.0, m0=1.0, p0=0.2)
PATH = fc.Observations.from_increments(0.1 * np.random.default_rng(1).normal(size=30), dt=0.01)
COARSE = fc.Observations.from_increments([0.9, -0.2, 0.4, -0.7], dt=0.15)


def ring(d):
    a = 0.5 * np.roll(np.eye(d), 1, axis=0) - np.eye(d)
    return fc.models.LinearGaussian(a=a, c=2 * np.eye(1, d), m0=np.ones(d), p0=0.5)


def repeat(model, data, n, count, **options):
    return fc.run_many((model, data, n, {"seed": seed, **options}) for seed in range(count))


def squared_errors(results, exact):
    mean = np.mean([(each.mean - exact.mean) ** 2 for each in results])
    return mean, np.mean([(each.log_likelihood - exact.log_likelihood) ** 2 for each in results])


def test_short_steps_are_not_taken_for_draining():
    data = fc.Observations.from_increments(np.full(60, 1e-3), dt=1e-3)
    assert not fc.run_filter(LINEAR, data, 5000, qmc=True, seed=1).jittered.any()


def test_the_mean_is_within_2e_5_of_the_exact_filter():
    result = fc.run_filter(LINEAR, PATH, 2**19, qmc=True, seed=1)
    assert np.abs(result.mean - LINEAR.exact(PATH).mean).max() < 2e-5


@pytest.mark.parametrize(
    ("model", "n", "least"),
    [
        (LINEAR, 101, 20),
        (LINEAR, 5001, 2000),
        pytest.param(ring(2), 5000, 30, marks=pytest.mark.slow),
        pytest.param(ring(5), 1000, 2, marks=pytest.mark.slow),
    ],
)
def test_the_error_is_far_below_that_of_independent_particles(model, n, least):
    exact = model.exact(PATH)
    plain = squared_errors(repeat(model, PATH, n, 30), exact)
    quasi = squared_errors(repeat(model, PATH, n, 30, qmc=True), exact)
    assert min(np.divide(plain, quasi)) > least


@pytest.mark.filterwarnings("ignore::fastcmv.DegeneracyWarning")
@pytest.mark.parametrize(
    ("d", "n", "options"),
    [
        (1, 8, {}),
        (1, 65, {}),
        (1, 3, {"ess_threshold": 0.7}),
        (1, 8, {"resample": "residual"}),
        pytest.param(2, 8, {}, marks=pytest.mark.slow),
        pytest.param(5, 8, {}, marks=pytest.mark.slow),
    ],
)
def test_the_likelihood_is_unbiased(d, n, options):
    model = ring(d) if d > 1 else LINEAR.with_params(abar=0.0, c=3.0)
    results = repeat(model, COARSE, n, 4000, qmc=True, dt=np.inf, method="bootstrap", **options)
    ratios = np.exp([each.log_likelihood - model.exact(COARSE).log_likelihood for each in results])
    assert abs(ratios.mean() - 1) < 4 * stats.sem(ratios) < 0.1


@pytest.mark.parametrize("n", [64, 1001])
def test_the_light_children_in_the_tails_leave_the_law_as_it_was(n):
    result = fc.run_filter(LINEAR, PATH, n, qmc=True, seed=1)
    weights = result.final.weights
    assert weights.min() == pytest.approx(2 / n**2, rel=1e-12)
    assert weights @ result.final.x == pytest.approx(result.mean[-1], abs=1 / n)


@pytest.mark.parametrize("options", [{}, {"dt": 0.004}, {"ess_threshold": 0.99}])
def test_threads_pieces_and_checkpoints_change_no_bit(options, tmp_path):
    options = {"qmc": True, "seed": 3, **options}
    whole = fc.run_filter(LINEAR, PATH, 20_001, **options)
    assert whole.resampled.any()
    numba.set_num_threads(1)
    try:
        live = fc.Filter(LINEAR, 20_001, **options)
        for first in range(0, 30, 6):
            rows = slice(first, first + 7)
            piece = fc.Observations.from_increments(
                PATH.increments[first : first + 6], times=PATH.times[rows]
            )
            last = live.update(piece)
            live.save(tmp_path / "saved.npz")
            live = fc.Filter.load(tmp_path / "saved.npz", LINEAR)
    finally:
        numba.set_num_threads(numba.config.NUMBA_NUM_THREADS)
    assert last.log_likelihood == whole.log_likelihood
    np.testing.assert_array_equal(live.cloud.x, whole.final.x)


def test_run_many_gives_the_bits_of_run_filter():
    for seed, result in enumerate(repeat(LINEAR, PATH, 77, 6, qmc=True)):
        alone = fc.run_filter(LINEAR, PATH, 77, qmc=True, seed=seed)
        np.testing.assert_array_equal(result.final.x, alone.final.x)


def test_substeps_with_common_noise_agree_with_independent_particles():
    options = {"dt": 0.05, "method": "bootstrap"}
    plain = [each.mean[-1] for each in repeat(LINEAR, COARSE, 4000, 40, **options)]
    quasi = [each.mean[-1] for each in repeat(LINEAR, COARSE, 4000, 40, qmc=True, **options)]
    assert abs(np.mean(plain) - np.mean(quasi)) < 4 * stats.sem(plain)
    assert np.var(quasi) < np.var(plain) / 10


def test_particles_that_share_a_cell_get_independent_noises():
    """One far particle in four stretches the grid, so the others all fall in one cell."""
    start = np.where(np.arange(4000) % 4, 0.0, 1e9)
    model = fc.Model(diffusion=1.0, initial=fc.Cloud(start))
    data = fc.Observations.from_increments(np.zeros(8), dt=1 / 8)
    for seed in range(5):
        x = fc.run_filter(model, data, 4000, qmc=True, seed=seed).final.x
        assert stats.kstest(x[x < 1e8], "norm").pvalue > 1e-3


def window(initial):
    """Only the states within 1 of the sample have any weight."""
    return fc.Model(
        transition=lambda x: x,
        log_density=lambda x, y: 0.0 if abs(x - y) < 1 else -np.inf,
        initial=initial,
    )


@pytest.mark.parametrize(
    "law", [stats.cauchy(), stats.poisson(2), stats.t(2), stats.gamma(2), stats.binom(5, 0.3)]
)
def test_ties_heavy_tails_and_zero_weights(law):
    data = fc.Observations.from_samples([1.5, 1.75])
    result = fc.run_filter(window(law), data, 10_000, qmc=True, seed=1, method="bootstrap")
    assert np.all(np.abs(result.final.x[result.final.weights > 0] - 1.625) < 0.875)
    # Independent particles would be off by 0.004.
    assert np.exp(result.log_likelihood) == pytest.approx(law.cdf(2.5) - law.cdf(0.75), abs=6e-4)


@pytest.mark.filterwarnings("ignore::fastcmv.DegeneracyWarning")
@pytest.mark.parametrize("n", [1, 2, 3, 9001])
def test_one_particle_may_have_all_the_children(n):
    start = np.append(np.full(n - 1, -5.0), 1.5)
    data = fc.Observations.from_samples([1.0, 1.0])
    result = fc.run_filter(window(fc.Cloud(start)), data, n, qmc=True, method="bootstrap")
    assert np.all(result.final.x == 1.5)
    assert result.log_likelihood == pytest.approx(-np.log(n))


@pytest.mark.parametrize(
    "initial",
    [
        stats.norm([0, 0]),
        stats.multivariate_normal([0, 0]),
        [stats.norm(), stats.norm()],
        lambda rng, n: rng.normal(size=(2, n)).T,
        lambda rng: (rng.normal(), rng.standard_normal()),
        lambda rng, n: np.c_[stats.norm.ppf((np.arange(n) + 0.5) / n), rng.normal(size=n)],
    ],
)
def test_the_initial_law_is_evenly_spread(initial):
    x = fc.Filter(fc.Model(diffusion=(1.0, 1.0), initial=initial), 4000, qmc=True).cloud.x
    counts = np.histogram2d(*stats.norm.cdf(x).T, bins=4, range=[(0, 1)] * 2)[0]
    assert np.abs(counts - 250).max() < 12  # independent draws would be off by 30


@pytest.mark.parametrize("lag", [None, 4])
def test_smoothers_follow_the_ancestors(lag):
    options = {"lag": lag, "dt": 0.05, "method": "bootstrap", "seed": 1}
    plain = fc.smooth(LINEAR, COARSE, 40_000, **options)
    quasi = fc.smooth(LINEAR, COARSE, 40_000, qmc=True, **options)
    np.testing.assert_allclose(quasi.mean, plain.mean, atol=0.02)


def test_error_bars_cover_the_exact_filter():
    exact = LINEAR.exact(PATH)
    errors = fc.standard_errors(LINEAR, PATH, 25_000, qmc=True, seed=1)
    results = repeat(LINEAR, PATH, 25_000, 40, qmc=True)
    scores = np.array([(each.mean - exact.mean) / errors.mean for each in results])
    assert 0.85 < np.mean(np.abs(scores) < 1.96) < 0.995


def test_qmc_must_be_true_or_false():
    with pytest.raises(ValueError, match="qmc must be True or False"):
        fc.run_filter(LINEAR, PATH, 10, qmc="sobol")


def draws_and_jumps(x, rng):
    jump = rng.exponential(0.5) if rng.random() < 0.3 else 0.0
    return x + jump + rng.normal(0.0, 0.5)


@pytest.mark.parametrize(
    ("transition", "mean", "variance", "least"),
    [
        (lambda x, z, rng: x + z + rng.normal(1.0, 2.0), 1.0, 5.0, 1000),
        (lambda x, rng: x + rng.poisson(2.0) + rng.uniform(-1, 1), 2.0, 7 / 3, 100),
        pytest.param(draws_and_jumps, 0.15, 0.3775, 0.5, marks=pytest.mark.slow),
    ],
)
def test_the_draws_of_rng_keep_their_law_and_are_evenly_spread(transition, mean, variance, least):
    model = fc.Model(transition=transition, log_density=0.0, initial=0.0)
    results = repeat(model, fc.Observations.from_samples(np.zeros(4)), 4000, 20, qmc=True)
    errors = np.array([each.mean[-1] - 3 * mean for each in results])
    assert np.mean(errors**2) < 3 * variance / 4000 / least
    assert np.mean([each.var[-1] for each in results]) == pytest.approx(3 * variance, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("common", [None, 0.4])
def test_a_population_agrees_with_independent_particles(common):
    model = fc.Model(
        drift=lambda x, m: m.mean - 2 * x,
        diffusion=0.5,
        common_diffusion=common,
        log_density=lambda x, y: fc.logpdf.normal(y, x, 0.5),
        initial=stats.norm(1.0, 0.5),
        population={"mean": fc.Mean()},
    )
    data = fc.Observations.from_samples([1.0, 0.3, 0.8])
    plain, quasi = (
        [each.mean[-1] for each in repeat(model, data, 1000, 20, dt=0.25, qmc=qmc)]
        for qmc in (False, True)
    )
    assert abs(np.mean(plain) - np.mean(quasi)) < 4 * stats.sem(plain)
    assert np.var(quasi) < np.var(plain)


def test_a_compiled_model_steps_as_run_filter_does():
    compiled = LINEAR.compile(qmc=True)
    state = compiled.start(500, seed=2)
    for time, increment in zip(PATH.times[1:], PATH.increments, strict=True):
        compiled.step(state, time, increment)
    whole = fc.run_filter(LINEAR, PATH, 500, qmc=True, seed=2)
    np.testing.assert_array_equal(np.ravel(compiled.particles(state)), whole.final.x)


@pytest.mark.slow
def test_cells_gain_too():
    model = fc.Model(
        drift=lambda x: -x,
        diffusion=0.7,
        sensor=lambda x, u: np.exp(-((x - u) ** 2)),
        initial=0.3,
        cells=fc.Cells.grid((-2.0, 2.0), 6),
    )
    data = fc.simulate(model, t_end=1.0, dt=0.1, seed=1).observations
    plain, quasi = (
        [each.mean[-1] for each in repeat(model, data, 2000, 20, qmc=qmc)] for qmc in (False, True)
    )
    assert abs(np.mean(plain) - np.mean(quasi)) < 4 * stats.sem(plain)
    assert np.var(quasi) < np.var(plain) / 100
