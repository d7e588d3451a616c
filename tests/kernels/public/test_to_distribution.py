import numpy as np
import pytest
from scipy import special, stats

from fastcmv.kernels import wasserstein_to_distribution


def by_quantiles(values, weights, law, partial_mean):
    """∫ |x - Q(p)| dp over each value's range of p, from E[X; X ≤ x] in closed form."""
    order = np.argsort(values)
    x, p = values[order], np.append(0, np.cumsum(weights[order]))
    p /= p[-1]
    turn = np.clip(law.cdf(x), p[:-1], p[1:])
    m, m_turn = partial_mean(law.ppf(p)), partial_mean(law.ppf(turn))
    return (x * (2 * turn - p[:-1] - p[1:]) + m[:-1] + m[1:] - 2 * m_turn).sum()


CONTINUOUS = {
    "normal": (stats.norm(), lambda x: -stats.norm.pdf(x)),
    "uniform": (stats.uniform(), lambda x: x**2 / 2),
    "gamma": (stats.gamma(0.3), lambda x: 0.3 * special.gammainc(1.3, x)),
    "pareto": (stats.pareto(1.05), lambda x: 21 * (1 - x**-0.05)),
    "student": (stats.t(2), lambda x: -((2 + x**2) ** -0.5)),
}


@pytest.mark.parametrize("size", [1, 7, 20_000])
@pytest.mark.parametrize("change", ["none", "shifted", "rounded", "outliers"])
@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_laws_match_closed_forms(name, change, size):
    (law, partial_mean), rng = CONTINUOUS[name], np.random.default_rng(size)
    x = law.rvs(size, random_state=rng)
    x = {"none": x, "shifted": x - 0.4, "rounded": x.round(), "outliers": [*x, 1e9, -1e7]}[change]
    x, weights = np.array(x), np.append(1, rng.integers(0, 4, len(x) - 1)).astype(float)
    for given, used in [(weights, weights), (None, np.ones(x.size))]:
        expected = by_quantiles(x, used, law, partial_mean)
        assert wasserstein_to_distribution(x, law, given) == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize(
    ("point", "law", "expected"),
    [
        (1, stats.Normal(mu=1, sigma=2), 2 * np.sqrt(2 / np.pi)),
        (0, stats.norm(0, 1e-20), 1e-20 * np.sqrt(2 / np.pi)),
        (1e9, stats.laplace(1e9), 1),
        (0, stats.lognorm(4), np.exp(8)),
        (
            0,
            stats.Mixture(
                [stats.Uniform(a=0, b=1), stats.Uniform(a=99, b=100)], weights=[0.9, 0.1]
            ),
            10.4,
        ),
        (0, stats.abs(stats.Normal()), np.sqrt(2 / np.pi)),
        (0, stats.exp(stats.Normal()), np.exp(0.5)),
        (0, 2 * stats.Normal(), 2 * np.sqrt(2 / np.pi)),
        (0, stats.truncate(stats.Normal(), lb=0), np.sqrt(2 / np.pi)),
        (0, stats.cauchy(), np.inf),
        (0, stats.levy(), np.inf),
        (0, stats.levy_l(), np.inf),
        (0, stats.skewcauchy(0.5), np.inf),
        (0, stats.truncpareto(1, 1e12), np.log(1e12)),
        (0, stats.poisson(3, loc=0.1), 3.1),
        (0, stats.poisson(3, 0.1), 3.1),
        (0, stats.geom(1e-4), 1e4),
        (0, stats.zipf(2.5), special.zeta(1.5) / special.zeta(2.5)),
        (0, stats.zipf(1.5), np.inf),
        (1, stats.rv_discrete(values=([-0.5, 2.25], [0.2, 0.8])), 1.3),
        (2, stats.rv_discrete(values=([-0.5, 2.25], [0.2, 0.8]))(loc=1), 1.3),
    ],
)
def test_distance_from_a_point_is_the_mean_deviation(point, law, expected):
    tolerance = 1e-6 if point == 1e9 else 1e-9
    found = wasserstein_to_distribution([point], law)
    np.testing.assert_allclose(found, expected, rtol=tolerance)


class OnlyCdf(stats.rv_continuous):
    """Pareto's law as a user would define it. SciPy takes 1 - cdf for its tail."""

    def _cdf(self, x, exponent):
        return 1 - x**-exponent


class WithDensity(OnlyCdf):
    def _pdf(self, x, exponent):
        return exponent * x ** (-exponent - 1)


@pytest.mark.parametrize(
    ("law", "tolerance"),
    [
        (stats.fisk(1.1), 1e-8),
        (stats.burr(1.1, 2), 1e-8),
        (stats.mielke(2, 1.1), 1e-8),
        (stats.alpha(8), 0),
        (stats.lognorm(20), 1e-8),
        (stats.truncpareto(1, 1e200), 1e-8),
        (stats.pareto(1 + 1e-10), 1e-4),
    ],
)
@np.errstate(over="ignore")  # in SciPy's higher moments
def test_the_far_tail_of_a_positive_law_adds_up_to_its_mean(law, tolerance):
    assert wasserstein_to_distribution([0], law) == pytest.approx(law.mean(), rel=tolerance)


@pytest.mark.parametrize(("family", "tolerance"), [(WithDensity, 1e-8), (OnlyCdf, 1e-4)])
@pytest.mark.parametrize("exponent", [0.05, 1, 1.01, 1.5])
def test_a_tail_that_is_lost_to_rounding(family, exponent, tolerance):
    law = family(a=1)(exponent)
    if exponent <= 1:
        assert wasserstein_to_distribution([0], law) == np.inf
        return
    x = np.array([2.0, 5.0, 1e9])  # the last lies beyond the point where the density takes over
    weights = np.array([1, 1, 1e-7])
    mean = exponent / (exponent - 1)
    expected = by_quantiles(
        x, weights, stats.pareto(exponent), lambda x: mean * (1 - x ** (1 - exponent))
    )
    assert wasserstein_to_distribution(x, law, weights) == pytest.approx(expected, rel=tolerance)


def test_a_far_peak_of_little_weight_is_not_overlooked():
    law = stats.Mixture([stats.Normal(), stats.Normal(mu=1e30)], weights=[1 - 1e-15, 1e-15])
    assert wasserstein_to_distribution([0], law) == pytest.approx(1e15)


@pytest.mark.skipif(not hasattr(stats, "Binomial"), reason="needs SciPy 1.16")
def test_a_discrete_law_of_the_newer_kind():
    assert wasserstein_to_distribution([0], stats.Binomial(n=10, p=0.3)) == pytest.approx(3)


@pytest.mark.parametrize("law", [stats.poisson(40), stats.skellam(3, 5), stats.bernoulli(0.2)])
def test_discrete_laws_match_scipy_on_their_atoms(law):
    rng, atoms = np.random.default_rng(0), np.arange(-100, 200)
    x, weights = law.rvs(500, random_state=rng) + rng.choice([0, 0.3], 500), rng.random(500)
    expected = stats.wasserstein_distance(x, atoms, weights, law.pmf(atoms))
    assert wasserstein_to_distribution(x, law, weights) == pytest.approx(expected, rel=1e-10)


def test_a_large_cloud_needs_the_law_at_few_points():
    evaluated = []

    class Counted(type(stats.logistic)):
        def _cdf(self, x):
            evaluated.append(x.size)
            return super()._cdf(x)

    wasserstein_to_distribution(np.random.default_rng(0).logistic(size=10**6), Counted()())
    assert 0 < sum(evaluated) < 10**5


@pytest.mark.parametrize(
    ("law", "message"),
    [
        (stats.gamma, "parameters given"),
        ([1, 2], "SciPy distribution"),
        (stats.multivariate_normal([0, 0]), "on the line"),
        (stats.vonmises(0.5), "vonmises_line"),
        (stats.norm(0, -1), "valid, scalar"),
        (stats.norm([0, 1]), "valid, scalar"),
        (stats.randint(0, 10**12), "continuous approximation"),
    ],
)
def test_unusable_distributions_are_refused(law, message):
    with pytest.raises(ValueError, match=message):
        wasserstein_to_distribution([0], law)
