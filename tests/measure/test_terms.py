"""Every term against a naive twin, on the cloud and away from it."""

import pickle

import numba
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import fastcmv as fc
from tests.measure.harness import NO_DATA, measured

TARGET = fc.Cloud([4.0, 1.0], [3, 1])
LEVELS = [0.0, 0.2718, 0.6931, 1.0]  # no sum of small whole weights meets the inner ones


def bump(r, p):
    return np.exp(-(r**2) / 2), p.slope * r


def bump_2d(r):
    return np.exp(-(r[0] ** 2) / 2 - r[1] ** 2 / 8), r[0] - 2 * r[1]


def wave(x):
    return np.sin(x)


TERMS = {
    "q": fc.Quantile(LEVELS),
    "rank": fc.Rank(),
    "w1": fc.Wasserstein(TARGET),
    "top": fc.Quantile(1.0),
    "pairs": fc.Interaction(lambda x, other, m: (x * other**2, m.rank * other)),
    "near": fc.Convolution(bump),
    "fit": fc.ConditionalMean(wave, None, bandwidth=0.7),
    "auto": fc.ConditionalMean(wave, None),
    "rank of wave": fc.Rank(wave),
}
PARAMS = {"slope": 3.0}
BINNED = {name: TERMS[name] for name in ("near", "fit", "auto")}


def quantile(x, w, q):
    return np.quantile(x[w > 0], q, weights=w[w > 0], method="inverted_cdf", axis=0)


def silverman(x, w):
    sd, iqr = np.sqrt(w @ (x - w @ x) ** 2), np.ptp(quantile(x, w, [0.25, 0.75]))
    return max(0.9 * min(sd, iqr / 1.349 or sd) * (w @ w) ** 0.2, 1e-100)


def regression(at, x, w, f, bandwidth):
    exponent = -0.5 * ((at[:, None] - x[w > 0]) / bandwidth) ** 2
    near = np.exp(exponent - exponent.max(axis=1, keepdims=True)) * w[w > 0]
    return near @ f[w > 0] / near.sum(axis=1)


def twins(x, w, at):
    r = at[:, None] - x
    rank = (r >= 0) @ w
    return {
        "q": quantile(x, w, LEVELS),
        "rank": rank,
        "w1": stats.wasserstein_distance(x, TARGET.x, w, TARGET.weights),
        "top": x[w > 0].max(),
        "pairs": np.c_[at * (w @ x**2), rank * (w @ x)],
        "near": np.c_[np.exp(-(r**2) / 2) @ w, 3 * r @ w],
        "fit": regression(at, x, w, np.sin(x), 0.7),
        "rank of wave": (np.sin(at)[:, None] >= np.sin(x)) @ w,
    }


points = st.integers(-40, 40).map(lambda k: k / 8)
clouds = st.lists(st.tuples(points, st.integers(0, 4)), min_size=1, max_size=12)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(clouds.filter(lambda cloud: any(w for _, w in cloud)), st.booleans())
def test_small_clouds_equal_their_twins(cloud, away):
    x, w = np.array(cloud, float).T
    at = np.array([-300.0, x[0], 0.3, 50.0]) if away else x
    found = measured(TERMS, x, w, at=at if away else None, params=PARAMS)
    for name, expected in twins(x, w / w.sum(), at).items():
        assert_allclose(found[name], expected, rtol=1e-10, atol=1e-11, err_msg=name)


def test_a_cloud_of_several_tiles_equals_its_twins():
    rng = np.random.default_rng(1)
    x, w = rng.normal(size=2500).round(2), rng.random(2500) * (rng.random(2500) < 0.8)
    w /= w.sum()
    for at in (None, np.array([-40.0, 0.123, 9.0])):
        found = measured(TERMS, x, w, at=at, params=PARAMS)
        for name, expected in twins(x, w, x if at is None else at).items():
            atol = {"near": 3e-5, "fit": 1e-3}.get(name, 1e-11) if at is None else 1e-11
            assert_allclose(found[name], expected, atol=atol, err_msg=name)
    expected = regression(at, x, w, np.sin(x), silverman(x, w))
    assert_allclose(found["auto"], expected, atol=1e-10)


SHAPES = {
    "outliers": lambda rng, n: np.r_[rng.normal(size=n - 4), 1e6, 1e6 + 0.5, -3e9, 12.0],
    "cauchy": lambda rng, n: rng.standard_cauchy(n),
    "far clusters": lambda rng, n: rng.normal(size=n) + 1e5 * rng.integers(-1, 1, n),
    "many far clusters": lambda rng, n: rng.normal(size=n) + 1e5 * rng.integers(-4, 4, n),
    "far wider than k": lambda rng, n: 500 * rng.normal(size=n),
    "offset": lambda rng, n: 1e8 + rng.normal(size=n),
    "atom": lambda rng, n: np.maximum(rng.normal(size=n), 0.5),
    "point": lambda rng, n: np.full(n, 2.5),
    "point and strays": lambda rng, n: np.r_[np.zeros(n - 42), np.full(40, 1e3), 0.5, -1.0],
}


@pytest.mark.parametrize("shape", SHAPES)
def test_binned_terms_are_accurate_at_every_particle(shape):
    rng = np.random.default_rng(2)
    x, w = SHAPES[shape](rng, 1500), rng.uniform(0.5, 1, 1500)
    w /= w.sum()
    found, r = measured(BINNED, x, w, params=PARAMS), x[:, None] - x
    assert_allclose(found["near"][:, 0], np.exp(-(r**2) / 2) @ w, rtol=3e-3)
    assert_allclose(found["near"][:, 1], 3 * r @ w, rtol=1e-8, atol=1e-6)
    assert_allclose(found["fit"], regression(x, x, w, np.sin(x), 0.7), atol=4e-3)
    if "far clusters" not in shape:
        assert_allclose(found["auto"], regression(x, x, w, np.sin(x), silverman(x, w)), atol=4e-3)


@pytest.mark.parametrize(("modes", "gap"), [(2, 40.0), (2, 1e5), (8, 1e3)])
def test_the_default_bandwidth_does_not_blur_modes_that_lie_far_apart(modes, gap):
    rng = np.random.default_rng(2)
    x = rng.normal(size=20_000) + gap * rng.integers(0, modes, 20_000)
    error = measured(BINNED, x, params=PARAMS)["auto"] - np.sin(x)
    # The bias is about bandwidth² times sin'' / 2 + sin' p' / p. A mode's mean would miss by 0.6.
    assert np.sqrt(np.mean(error**2)) < 0.1


def test_the_error_of_a_convolution_falls_with_the_square_of_the_spacing():
    x = np.random.default_rng(3).random(1000) * 5
    terms = {str(bins): fc.Convolution(bump, bins) for bins in (25, 100)}
    found, exact = measured(terms, x, params=PARAMS), np.exp(-((x[:, None] - x) ** 2) / 2).mean(1)
    coarse, fine = (np.abs(found[name][:, 0] - exact).max() for name in terms)
    assert 10 < coarse / fine < 25
    assert fine < (1.6 * 5 / 99) ** 2 / 4


@pytest.mark.parametrize(("n", "shape"), [(7, "cauchy"), (1200, "outliers"), (1200, "cauchy")])
def test_vector_states(n, shape):
    rng = np.random.default_rng(4)
    x, w = np.c_[SHAPES[shape](rng, n), rng.standard_t(3, n)], rng.dirichlet(np.full(n, 9))
    terms = {
        "q": fc.Quantile(LEVELS),
        "rank": fc.Rank(),
        "near": fc.Convolution(bump_2d),
        "pairs": fc.Interaction(lambda x, other: x - 2 * other),
        "fit": fc.ConditionalMean(None, lambda x: x[1], bandwidth=0.5),
        "w1": fc.Wasserstein(TARGET, lambda x: x[1]),
    }
    found, r = measured(terms, x, w), x.T[:, :, None] - x.T[:, None]
    assert_array_equal(found["q"], np.transpose([quantile(each, w, LEVELS) for each in x.T]))
    assert_allclose(found["rank"], ((r >= 0) @ w).T, atol=1e-12)
    assert_allclose(found["near"][:, 0], bump_2d(r)[0] @ w, rtol=0.04)
    assert_allclose(found["near"][:, 1], bump_2d(r)[1] @ w, rtol=1e-8, atol=1e-6)
    assert_allclose(found["pairs"], x - 2 * w @ x, rtol=1e-9)
    assert_allclose(found["fit"][:, 1], regression(x[:, 1], x[:, 1], w, x[:, 1], 0.5), atol=4e-3)
    assert_allclose(found["w1"], stats.wasserstein_distance(x[:, 1], TARGET.x, w, TARGET.weights))


def test_a_functional_gets_the_whole_cloud():
    rng = np.random.default_rng(5)
    x, w = rng.normal(size=(700, 2)), rng.dirichlet(np.ones(700))

    def g(x, w, t, m, p):
        return x[699, 1], x[600, 0], w[650], len(x) + t + p.slope + m.mean[0]

    found = measured({"mean": fc.Mean(), "g": fc.Functional(g)}, x, w, params=PARAMS)
    assert_allclose(found["g"], [x[699, 1], x[600, 0], w[650], 704 + w @ x[:, 0]])


def test_a_functional_cannot_change_the_cloud():
    def g(x):
        x[0] = 1.0
        return 0.0

    with pytest.raises(fc.ModelError, match=r"measure\['g'\] does not compile"):
        measured({"g": fc.Functional(g)}, np.zeros(40))


def root(x):
    return np.sqrt(x)


@pytest.mark.parametrize(
    "term",
    [
        fc.Quantile(0.5, root),
        fc.Rank(root),
        fc.ConditionalMean(root, None),
        fc.Interaction(lambda x, other: np.sqrt(x) + np.sqrt(other)),
        fc.Convolution(lambda r: 1.0, of=root),
    ],
    ids=repr,
)
def test_nan_names_the_term_unless_it_has_no_weight(term):
    x = np.array([1.0, -1.0, 4.0])
    assert np.isfinite(measured({"bad": term}, x, [1, 0, 1])["bad"]).all()
    with pytest.raises(fc.FilterError, match=r"at t = 0, measure\['bad'\] turned NaN"):
        measured({"bad": term}, x)


def test_nan_in_a_kernel_or_a_record_is_named():
    term = fc.Convolution(lambda r: 1 / r)
    for n in (3, 300):
        with pytest.raises(fc.FilterError, match=r"measure\['bad'\] turned NaN or infinite"):
            measured({"bad": term}, np.arange(float(n)))
    record = {"bad": fc.Functional(lambda x: np.sqrt(x[0]))}
    with pytest.raises(fc.FilterError, match=r"record\['bad'\] turned NaN"):
        fc.run_filter(fc.Model(initial=-1.0), NO_DATA, 3, record=record)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fc.Quantile(50), "q must be"),
        (lambda: fc.Quantile(np.nan), "q must be"),
        (lambda: fc.Wasserstein([1.0]), "to must be"),
        (lambda: fc.Wasserstein(TARGET), "of=lambda"),
        (lambda: fc.ConditionalMean(None, None), "given=lambda"),
        (lambda: fc.ConditionalMean(None, None, 0), "bandwidth must be"),
        (lambda: fc.Convolution(bump, bins=1.5), "bins must be"),
        (lambda: fc.Convolution(bump), "one or two dimensions"),
        (lambda: fc.Convolution(lambda x: x), "may only name: r"),
        (lambda: fc.Convolution(bump_2d, 10**7, lambda x: (x[0], x[1])), "more memory"),
        (lambda: fc.Interaction(None), "must be a function"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        measured({"term": make()}, np.zeros((300, 3)))


def test_the_bits_do_not_depend_on_the_threads():
    rng = np.random.default_rng(6)
    x, w = rng.standard_cauchy(40_000), rng.random(40_000)
    terms = pickle.loads(pickle.dumps({k: v for k, v in TERMS.items() if k != "pairs"}))
    several, threads = measured(terms, x, w, params=PARAMS), numba.get_num_threads()
    numba.set_num_threads(1)
    try:
        one = measured(terms, x, w, params=PARAMS)
    finally:
        numba.set_num_threads(threads)
    for name in terms:
        assert_array_equal(one[name], several[name])


def test_simulate_gives_the_truth_its_own_values():
    """Nothing is random but the start, so the truth's first step shows the terms that it saw."""
    model = fc.Model(
        drift=lambda m: m.rank + 2 * m.pairs[1] + 3 * m.near[0] + 5 * m.fit,
        initial=stats.norm(),
        measure=TERMS,
        params=PARAMS,
    )
    truth = fc.simulate(model, 1e-6, 1e-6, n_particles=4, seed=7, resample=None)
    x = truth.law.final.x
    m = twins(x, np.full(4, 0.25), truth.signal[:1])
    drift = m["rank"] + 2 * m["pairs"][:, 1] + 3 * m["near"][:, 0] + 5 * m["fit"]
    assert_allclose(np.diff(truth.signal) / 1e-6, drift, atol=1e-3)


def test_terms_follow_a_cloud_that_is_weighed_and_resampled():
    record = {
        "median": fc.Quantile(0.5),
        "rank": fc.Mean(lambda m: m.rank),
        "near": fc.Mean(lambda m: m.near[0]),
    }
    model = fc.Model(
        diffusion=1.0, sensor=lambda x: 3 * x, initial=0.0, measure=TERMS, params=PARAMS
    )
    data = fc.Observations.from_increments([0.5, -0.8, 1.0, 0.3, 0.25], dt=0.2)
    result = fc.run_filter(model, data, 600, seed=1, record=record)
    assert result.resampled.any() and not result.resampled[-1]
    x, w = result.final.x, result.final.weights
    m = twins(x, w, x)
    expected = quantile(x, w, 0.5), w @ m["rank"], w @ m["near"][:, 0]
    assert_allclose([values[-1] for values in result.records.values()], expected, atol=1e-4)


def test_points_that_halve_their_distance_to_zero_exhaust_no_table():
    x = np.r_[2.0 ** -np.arange(1000.0), -(2.0 ** -np.arange(1000.0)), 1e3 + np.arange(40.0)]
    x = np.r_[x, np.full(30_000, 5.0)]
    found = measured({"near": TERMS["near"]}, x, params=PARAMS)["near"][:2041:20, 0]
    assert_allclose(found, bump_2d((x[:2041:20, None] - x, 0.0))[0].mean(axis=1), rtol=1e-4)


def test_a_checkpoint_knows_a_term_by_its_function(tmp_path):
    def model(of):
        return fc.Model(initial=1.0, measure={"rank": fc.Rank(of)})

    live = fc.Filter(model(wave), 5, seed=1)
    live.update(NO_DATA)
    live.save(tmp_path / "saved.npz")
    assert fc.Filter.load(tmp_path / "saved.npz", model(wave)).time == 1
    with pytest.raises(ValueError, match=r"differ in the function of measure\['rank'\]"):
        fc.Filter.load(tmp_path / "saved.npz", model(root))
