import matplotlib.figure
import numpy as np
import pytest
from scipy import stats

import fastcmv as fc
from fastcmv._kernels.random import Purpose, fill_normals, whole_blocks
from fastcmv._kernels.seeds import Stream, stream_key
from fastcmv._numba.threads import reserve_threads
from tests.oracles import linear_gaussian

VALUES = {"a": -1.0, "abar": 0.5, "s1": 0.6, "s2": 0.3, "c": 1.2, "cbar": -0.2, "m0": 1.0}
LINEAR = fc.models.LinearGaussian(**VALUES)
GEOMETRIC = {"drift": lambda x: 0.2 * x, "diffusion": lambda x: 0.5 * x, "initial": 1.0}
SAMPLED = fc.Model(**GEOMETRIC, log_density=lambda x, y: -0.1 * (y - x) ** 2)
SAMPLES = fc.Observations.from_samples([1.2, np.nan, 0.7], [0.5, 1.0, 2.0], t0=0)


def path(steps, seed=0):
    noise = np.random.default_rng(seed).normal(0, steps**-0.5, steps)
    return fc.Observations.from_increments(noise, dt=1 / steps)


def exact(data):
    return {"mean": linear_gaussian(data.increments, data.times[1], **VALUES).mean}


def normals(seed, steps, n):
    z, key = np.empty((steps, whole_blocks(n))), stream_key(seed, Stream.FILTER)
    for step, row in enumerate(z):
        fill_normals(row, row.copy(), key, Purpose.MOVE.value, step, 0, 0)
    return z[:, :n]


def naive(dy, dw, means=None):
    """States, weights and log-masses at each time. ``means`` replaces the cloud's own."""
    a, abar, s1, s2, c, cbar, m0 = VALUES.values()
    x, mass, dt = np.full(dw.shape[1], m0), np.ones(dw.shape[1]), 1 / len(dy)
    rows = [(x, mass)]
    for k in range(len(dy)):
        m = np.average(x, weights=mass) if means is None else means[k]
        h = c * x + cbar * m
        mass = mass * np.exp(h * dy[k] - h * h * dt / 2)
        x = x + (a * x + abar * m - s2 * h) * dt + s1 * dw[k] + s2 * dy[k]
        rows.append((x, mass))
    x, mass = np.swapaxes(rows, 0, 1)
    return x, mass / mass.sum(axis=1, keepdims=True), np.log(mass.mean(axis=1))


def naive_study(data, n, seed, stride, alpha, beta):
    dy, steps = data.increments, len(data.increments)
    dw = normals(seed, steps, n) / np.sqrt(steps)
    x, w, mass = naive(dy.reshape(-1, stride).sum(1), dw.reshape(-1, stride, n).sum(1))
    y, v, twin_mass = (each[::stride] for each in naive(dy, dw, exact(data)["mean"]))
    gaps, mean = (x - y) ** 2, (w * x).sum(1)
    rate = 1 + n * ((w**2 + v**2) * (1 + x**2)).sum(1)
    a = np.r_[0, np.cumsum(rate[:-1])] * stride / steps
    totals = {
        "error": gaps.mean(1).max(),
        "mean_error": ((mean - (v * y).sum(1)) ** 2).max(),
        "log_mass_error": ((mass - twin_mass) ** 2).max(),
        "weighted_error": (gaps * np.exp(-alpha * a)[:, None]).max(0).mean(),
        "stopped_error": gaps[a <= beta].max(0).mean(),
    }
    history = {
        "gap": gaps.mean(1),
        "w1": list(map(stats.wasserstein_distance, x, y, w, v)),
        "bound": (abs(w - v) * abs(x - mean[:, None]) + v * abs(x - y)).sum(1),
        "degeneracy": a,
        "psi": np.exp(-alpha * a),
    }
    return totals, history, data.times[::stride][a > beta][0]


@pytest.mark.parametrize(
    ("study", "sizes", "strides"),
    [("convergence_in_particles", [5, 1100], [1, 1]), ("convergence_in_both", [4, 8], [6, 3])],
)
def test_every_number_matches_a_naive_coupling(study, sizes, strides):
    data, options = path(24), {"alpha": 0.3, "beta": 2.5}
    found = getattr(fc.studies, study)(
        LINEAR, data, sizes, exact=exact, repeats=3, seed=1, n_times=99, **options
    )
    for at, (n, stride) in enumerate(zip(sizes, strides, strict=True)):
        runs = [naive_study(data, n, seed, stride, **options) for seed in found.seeds]
        totals, histories, stops = zip(*runs, strict=True)
        np.testing.assert_allclose(found.stopping_times[:, at], stops)
        for name, values in found.samples.items():
            np.testing.assert_allclose(values[:, at], [each[name] for each in totals], 1e-8)
        for name, values in found.history.items():
            wanted = np.mean([each[name] for each in histories], 0)[:: max(strides) // stride]
            np.testing.assert_allclose(values[at], wanted, 1e-7, 1e-12)
    np.testing.assert_allclose(found.dt, np.divide(strides, 24))
    assert np.all(found.history["w1"] <= found.history["bound"] + 1e-12)
    assert not found.table["survival"].any()


def test_a_reference_cloud_stands_for_the_exact_measure():
    data, sizes = [path(20, seed) for seed in range(12)], [10, 40, 160]
    options = {"repeats": 4, "seed": 2, "n_times": 2}
    known = fc.studies.convergence_in_particles(LINEAR, data, sizes, exact=exact, **options)
    led = fc.studies.convergence_in_particles(LINEAR, data, sizes, reference=50_000, **options)
    np.testing.assert_allclose(led.table["error"], known.table["error"], 0.05)
    assert led.slope.low < -1 < led.slope.high < led.slope.low + 0.6
    assert led.samples["error"].shape == (12, 3)
    distance = led.history["w1_to_law"][:, -1]  # each fourfold N halves it
    np.testing.assert_allclose(distance[:-1] / distance[1:], 2, 0.25)


def test_a_term_of_each_particle_is_lent_too():
    data, sizes = path(10), [10, 40]
    paired = fc.Model(
        drift=lambda x, m: -0.5 * x + m.pull,
        diffusion=0.6,
        common_diffusion=0.3,
        sensor=lambda x, m: x + m.pull,
        initial=1.0,
        measure={"pull": fc.Interaction(lambda x, other: 0.5 * (other - x))},
    )
    found, wanted = (
        fc.studies.convergence_in_particles(model, data, sizes, reference=1500, seed=8)
        for model in (paired, LINEAR.with_params(c=0.5, cbar=0.5))
    )
    np.testing.assert_allclose(found.samples["error"], wanted.samples["error"], 1e-7)


def test_threads_change_no_bit():
    def errors():
        study = fc.studies.convergence_in_particles(LINEAR, path(9), [30, 300], seed=3, n_times=1)
        return study.samples

    together = errors()
    with reserve_threads(1e9):
        np.testing.assert_equal(errors(), together)


def test_euler_has_strong_order_one_with_additive_noise():
    data = [path(512, seed) for seed in range(16)]
    study = fc.studies.convergence_in_step(LINEAR, data, 64, [1 / 8, 1 / 16, 1 / 32], seed=4)
    assert study.slope.value == pytest.approx(2, abs=0.25)


def test_one_cell_of_unit_mass_is_one_channel():
    shared = {"drift": lambda x: -x, "diffusion": 0.5, "common_diffusion": 0.3, "initial": 1.0}
    plain, celled = (
        fc.studies.convergence_in_step(
            fc.Model(sensor=lambda x: x, cells=cells, **shared), path(16), 30, [0.5, 0.25], seed=1
        )
        for cells in (None, fc.Cells.grid((0, 1), 1))
    )
    np.testing.assert_allclose(celled.samples["error"], plain.samples["error"], 1e-9)


def test_steps_between_samples_give_the_exact_strong_error():
    steps, fine = np.array([0.5, 0.25, 0.125]), 1 / 32
    study = fc.studies.convergence_in_step(SAMPLED, SAMPLES, 4000, steps, finest=fine, seed=5)

    def square(dt):
        return ((1 + 0.2 * dt) ** 2 + 0.25 * dt) ** (2 / dt)

    r, grow = steps / fine, 1 + 0.2 * fine
    product = ((1 + 0.2 * steps) * grow**r + 0.25 * steps * grow ** (r - 1)) ** (2 / steps)
    wanted, table = square(steps) + square(fine) - 2 * product, study.table
    assert np.all(abs(table["error"] - wanted) < 5 * table["standard_error"])
    assert np.all(table["standard_error"] < 0.05 * wanted)


def test_the_interval_covers_the_slope_of_correlated_errors():
    rng, sizes = np.random.default_rng(6), np.array([10, 30, 100, 300])
    errors = rng.gamma(3, size=(500, 20, 1)) * rng.gamma(3, size=(500, 20, 4)) * sizes**-0.7
    fits = [fc.studies.fit_slope(sizes, each, 0.9) for each in errors]
    assert np.mean([fit.low < -0.7 < fit.high for fit in fits]) == pytest.approx(0.9, abs=0.04)
    assert np.isnan(fc.studies.fit_slope(sizes, np.zeros((3, 4))).value)


def test_table_and_plot():
    study = fc.studies.convergence_in_particles(LINEAR, path(9), [10, 100], exact=exact, seed=7)
    frame = study.to_pandas()
    assert frame.index.tolist() == [10, 100]
    np.testing.assert_allclose(frame.standard_error, stats.sem(study.samples["error"]))
    assert str(study.slope) in str(study)
    ax = study.plot(matplotlib.figure.Figure().subplots(), reference=-2)
    np.testing.assert_allclose(ax.lines[0].get_ydata().astype(float), frame.error)
    np.testing.assert_allclose(ax.lines[-1].get_ydata(), frame.error[100] * np.array([100, 1]))


def test_a_cloud_that_blows_up_is_explained():
    with pytest.raises(fc.FilterError, match=r"at t = .*dt is too long"):
        fc.studies.convergence_in_step(LINEAR.with_params(a=-1e200), path(8), 10, [0.5, 0.25])


HOLED = fc.Observations.from_increments([0.1, 0.2, np.nan, 0.3], dt=0.25)
UNEVEN = fc.Observations.from_increments(np.zeros(8), np.linspace(0, 1, 9) ** 1.1)


@pytest.mark.parametrize(
    ("model", "data", "dt", "message"),
    [
        (LINEAR, path(12), [0.5, 0.2], "step of 0.2"),
        (LINEAR, path(12), [0.5, 5 / 12], "divide the whole path"),
        (LINEAR, path(12), [0.5, 1 / 12], "2 or more"),
        (LINEAR, UNEVEN, np.diff(UNEVEN.times).max() * np.array([2, 4]), "equal steps"),
        (LINEAR, HOLED, [0.5, 1], "missing in row 2"),
        (LINEAR, path(12), 0.5, "two or more"),
        (LINEAR, path(12), [0.5, -1], "positive"),
        (LINEAR, [path(12), path(8)], [0.5, 0.25], r"observations\[1\]"),
        (SAMPLED, SAMPLES, [1, 0.5], "every gap"),
        (fc.Model(transition=lambda x, z: x + z, initial=0), path(8), [1, 0.5], "discrete"),
        (fc.Model(after_step=lambda x, z: x + z, initial=0), path(8), [1, 0.5], "after_step"),
        (fc.Model(transition=lambda dt, rng: dt, initial=0), path(8), [1, 0.5], "rng"),
        (
            fc.Model(common_diffusion=[[1, 1]], sensor_noise=[[1, 0]], initial=[0]),
            path(8),
            [1, 0.5],
            "more sources",
        ),
    ],
)
def test_what_cannot_share_a_path_is_refused(model, data, dt, message):
    with pytest.raises(ValueError, match=message):
        fc.studies.convergence_in_step(model, data, 10, dt)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exact": lambda data: {"m": 1}}, "terms: mean"),
        ({"exact": lambda data: {"mean": data.increments}}, r"shape \(9,\)"),
        ({"exact": exact, "dt": 0.01}, "one step a gap"),
        ({"exact": exact, "reference": 99}, "without reference"),
        ({"reference": 20}, "21 or more"),
        ({"repeats": 1}, "repeats"),
        ({"alpha": -1}, "alpha"),
        ({"component": 1}, "component"),
        ({"n_particles": [10, 10.0]}, "two or more"),
        ({"model": fc.Model(**GEOMETRIC)}, "no measure terms"),
    ],
)
def test_bad_arguments(options, message):
    given = {"model": LINEAR, "observations": path(8), "n_particles": [10, 20]}
    with pytest.raises(ValueError, match=message):
        fc.studies.convergence_in_particles(**given | options)
