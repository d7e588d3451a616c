import numpy as np
import pytest

import fastcmv as fc
from examples import leading_error as example
from tests.oracles import linear_gaussian

A, SIGMA, C, M0, P0 = -0.7, 0.9, 1.2, 1.0, 0.4
LINEAR = fc.Model(
    drift=lambda x: A * x,
    diffusion=SIGMA,
    sensor=lambda x: C * x,
    initial=lambda rng, n: rng.normal(M0, P0**0.5, n),
)


def fine_path(seed, steps=2048, channels=()):
    noise = np.random.default_rng(seed).normal(size=(steps, *channels))
    return fc.Observations.from_increments(1 / steps + noise / steps**0.5, dt=1 / steps)


def picard(dy, dt):
    s1 = SIGMA * np.sqrt(np.expm1(2 * A * dt) / (2 * A * dt))
    return linear_gaussian(dy, dt, a=np.expm1(A * dt) / dt, s1=s1, c=C, m0=M0, p0=P0)


def exact_coefficient(dy, dz, dt):
    """The closed recursion for the leading errors of the mean and the log-mass."""
    base, a, c, sigma = picard(dy, dt), A, C, SIGMA
    um = up = ul = 0.0
    out = [(um, ul)]
    for y, z, m, p in zip(dy, dz, base.mean[:-1], base.var[:-1], strict=True):
        s, e = 1 + c**2 * p * dt, y - c * m * dt
        ul += c * um * e / s + c**2 * up * (e**2 / s - dt) / (2 * s)
        um, up = um / s + c * up * e / s**2, up / s**2
        m, p = m + c * p * e / s, p / s
        ul += a * c * (m * z - c * (m**2 + p) * dt / 2)
        um += c * (a * p + sigma**2) * z - c**2 * m * (a * p + sigma**2 / 2) * dt
        up -= c**2 * p * (a * p + sigma**2) * dt
        um, up = um * np.exp(a * dt), up * np.exp(2 * a * dt)
        out.append((um, ul))
    return np.transpose(out)


def assert_near(found, exact, error, gap):
    """Within the particles' noise, and the O(step) gap between two ways to discretise U."""
    assert np.all(np.abs(found - exact) <= 5 * error + gap)
    assert np.abs(exact).max() > 2 * (5 * np.mean(error) + gap)


@pytest.mark.parametrize("options", [{"resample": None}, {"ess_threshold": 1}, {"dt": 1 / 256}])
def test_linear_model(options):
    coarse = fine_path(1).coarsen(16)
    found = fc.studies.leading_error(LINEAR, coarse, 64_000, seed=1, **options)
    mean, log_mass = exact_coefficient(coarse.increments, coarse.integrals.dz[:, 0], 1 / 128)
    assert_near(found.mean, mean, found.standard_error, 0.005)
    assert_near(found.log_mass, log_mass, found.log_mass_standard_error, 0.005)
    assert not found.sd.any()


def test_standard_error_with_resampling():
    coarse = fine_path(1).coarsen(128)
    runs = [
        fc.studies.leading_error(LINEAR, coarse, 4000, seed=i, ess_threshold=1) for i in range(40)
    ]
    claimed = np.mean([run.standard_error[-1] for run in runs])
    assert np.std([run.mean[-1] for run in runs]) == pytest.approx(claimed, rel=0.4)


def test_increments_alone_give_a_mean_and_a_spread():
    dy, dt = fine_path(2, 64).increments, 1 / 64
    found = fc.studies.leading_error(LINEAR, fine_path(2, 64), 64_000, seed=1, replicates=64)
    mean = exact_coefficient(dy, dy / 2, dt)
    slopes = [exact_coefficient(dy, dy / 2 + unit, dt) - mean for unit in np.eye(64)]
    sd = np.sqrt(np.square(slopes).sum(axis=0) * dt / 12)
    assert_near(found.mean, mean[0], found.standard_error, 0.01)
    assert [found.sd[-1], found.log_mass_sd[-1]] == pytest.approx(sd[:, -1], rel=0.2)


def test_vector_state_with_mixed_channels_and_a_gap():
    """Two independent copies of the linear model, seen through an invertible mixture."""
    mixture = np.array([[2.0, 0.5], [-1.0, 0.7]])
    model = fc.Model(
        drift=lambda x: (A * x[0], A * x[1]),
        diffusion=SIGMA * np.array([[0.6, 0.8], [-0.8, 0.6]]),
        sensor=lambda x: (C * (2 * x[0] + 0.5 * x[1]), C * (0.7 * x[1] - x[0])),
        sensor_noise=mixture,
        initial=lambda rng, n: rng.normal(M0, P0**0.5, (n, 2)),
    )
    fine = fine_path(3, channels=(2,))
    mixed = np.vstack([fine.increments @ mixture.T, np.full((16, 2), np.nan)])
    mixed = fc.Observations.from_increments(mixed, dt=1 / 2048).coarsen(16)
    found, coarse = fc.studies.leading_error(model, mixed, 64_000, seed=1), fine.coarsen(16)
    pairs = zip(coarse.increments.T, coarse.integrals.dz.T, strict=True)
    exact = np.array([exact_coefficient(dy, dz, 1 / 128) for dy, dz in pairs])
    assert_near(found.mean[:-1], exact[:, 0].T, found.standard_error[:-1], 0.005)
    assert_near(found.log_mass[:-1], exact[:, 1].sum(0), found.log_mass_standard_error[:-1], 0.01)
    assert found.mean[-1] == pytest.approx(found.mean[-2], abs=0.01)


def nonlinear_picard_on_a_grid(dy):
    """The mean of sin x and the log-mass, with exact moves of a fine birth-death chain."""
    from scipy.linalg import expm

    x, dx = np.linspace(-6, 7, 261, retstep=True)
    spread, drift, dt = (
        (0.8 + 0.3 * np.cos(x)) ** 2 / (2 * dx**2),
        -np.sin(x) / (2 * dx),
        1 / len(dy),
    )
    rates = np.diag((spread + drift)[:-1], 1) + np.diag((spread - drift)[1:], -1)
    move, mass = expm(dt * (rates - np.diag(rates.sum(1)))), np.exp(-((x - M0) ** 2) / (2 * P0))
    for y in dy:
        mass = (mass * np.exp(2 * np.sin(x) * y - 2 * np.sin(x) ** 2 * dt)) @ move
    return np.array([mass @ np.sin(x) / mass.sum(), np.log(mass.sum())])


def test_n_times_the_error_less_its_leading_term_tends_to_zero():
    model = fc.Model(
        drift=lambda x: -np.sin(x),
        diffusion=lambda x: 0.8 + 0.3 * np.cos(x),
        sensor=lambda x: 2 * np.sin(x),
        initial=lambda rng, n: rng.normal(M0, P0**0.5, n),
    )
    errors, left = [], []
    for seed in range(4):
        fine = fine_path(seed, 8192)
        exact = nonlinear_picard_on_a_grid(fine.increments)
        for n in (8, 256):
            coarse = fine.coarsen(8192 // n)
            found = fc.studies.leading_error(model, coarse, 32_000, np.sin, seed=seed)
            errors.append(n * (exact - nonlinear_picard_on_a_grid(coarse.increments)))
            left.append(errors[-1] - (found.mean[-1], found.log_mass[-1]))
    size = [np.sqrt(np.mean(np.square(each))) for each in (left[::2], left[1::2], errors[1::2])]
    assert size[1] < size[0] / 2.5 and size[1] < size[2] / 6


def test_a_sensor_that_changes_with_time():
    """For h = t, the error of the log-mass is ∫(t - t_k)(dY - t dt), with no noise at all."""
    model, coarse = fc.Model(sensor=lambda t: t, initial=0.0), fine_path(1).coarsen(64)
    exact = np.cumsum(coarse.integrals.dz[:, 0] - coarse.times[:-1] / 64)
    assert fc.studies.leading_error(model, coarse, 64).log_mass[1:] == pytest.approx(exact)


def test_richardson():
    path = fine_path(4, 8)
    found = fc.studies.richardson(LINEAR, path, 400_000, seed=1, dt=1 / 128, resample=None)
    fine, coarse = picard(path.increments, 1 / 8), picard(path.coarsen(2).increments, 1 / 4)
    assert_near(found.mean - fine.mean[::2], fine.mean[::2] - coarse.mean, 0.0012, 0.002)
    assert found.log_mass == pytest.approx(2 * fine[2][::2] - coarse[2], abs=0.008)
    with pytest.raises(ValueError, match="even number of gaps"):
        fc.studies.richardson(LINEAR, fine_path(4, 7), 10)


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ({"common_diffusion": 0.3}, "common_diffusion"),
        ({"drift": lambda m: m.mean, "measure": {"mean": fc.Mean()}}, "drift names m"),
        ({"transition": lambda x: x}, "generator"),
        ({"sensor_noise": lambda t: 1 + t}, "constant in time"),
    ],
)
def test_models_outside_the_assumptions(parts, reason):
    with pytest.raises(fc.ModelError, match=reason):
        fc.studies.leading_error(fc.Model(sensor=lambda x: x, initial=0, **parts), fine_path(1), 99)


def test_example(tmp_path):
    actual, predicted = example.main(["--particles", "32000", "--save", str(tmp_path / "u.png")])
    assert np.abs(actual - predicted).max() < np.abs(actual).max() / 4
