"""One seed, one answer; never a silent wrong number; inputs are never changed; limits."""

import concurrent.futures
import random
import tracemalloc

import numba
import numpy as np
import pytest
from scipy import stats

import fastcmv as fc

samples, increments = fc.Observations.from_samples, fc.Observations.from_increments
MODEL = fc.models.LinearGaussian(a=-0.8, abar=0.5, s2=0.4, c=1.3, cbar=-0.6, p0=0.3)
DY = np.array([0.3, -0.5, np.nan, 0.9, 0.1, -0.7, 0.4, 0.2])
DATA = increments(DY, dt=0.25)
ROWS = ("times", "mean", "var", "ess", "resampled", "log_mass")
# A sample of 1 is NaN for one particle, of 2 impossible for all, of 3 for the positive ones.
FRAGILE = fc.Model(
    drift=lambda x, m, y: np.sqrt(4.5 - y) * (m.mean - x),
    diffusion=0.1,
    log_density=lambda x, y: (
        np.nan if y == 1 and x > 50 else -np.inf if y == 2 or (y == 3 and x > 0) else -abs(x) / 50
    ),
    initial=fc.Cloud(np.r_[np.linspace(-1, 1, 2999), 100]),
    measure={"mean": fc.Mean()},
)


def assert_same_bits(whole, *pieces):
    for name in ROWS:
        joined = np.concatenate([getattr(piece, name) for piece in pieces])
        np.testing.assert_array_equal(joined, getattr(whole, name), name)
    assert pieces[-1].log_likelihood == whole.log_likelihood
    np.testing.assert_array_equal(pieces[-1].final.x, whole.final.x)
    np.testing.assert_array_equal(pieces[-1].final.weights, whole.final.weights)


@pytest.mark.parametrize("method", [None, "systematic", "stratified", "multinomial", "residual"])
@pytest.mark.parametrize("dt", [None, 0.1])
def test_the_same_bits_on_one_thread_and_in_pieces(method, dt):
    options = {"seed": 1, "resample": method, "dt": dt, "ess_threshold": 0.9}
    whole, threads = fc.run_filter(MODEL, DATA, 70_001, **options), numba.get_num_threads()
    live = fc.Filter(MODEL, 70_001, **options)
    numba.set_num_threads(1)
    try:
        pieces = [live.update(increments(dy, dt=0.25)) for dy in np.split(DY, [1, 3, 4])]
    finally:
        numba.set_num_threads(threads)
    assert_same_bits(whole, *pieces)
    assert (live.time, live.log_likelihood) == (2, whole.log_likelihood)


def test_the_same_bits_from_python_threads():
    def run(_):
        return fc.run_filter(MODEL, DATA, 70_000, seed=1)

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for result in pool.map(run, range(3)):
            assert_same_bits(run(0), result)


def test_a_drawn_seed_repeats_the_run_and_no_global_state_is_touched():
    def states():
        return random.getstate(), repr(np.random.get_state())  # noqa: NPY002

    before, first = states(), fc.run_filter(MODEL, DATA, 100)
    assert_same_bits(first, fc.run_filter(MODEL, DATA, 100, seed=first.seed))
    assert fc.run_filter(MODEL, DATA, 100).mean[-1] != first.mean[-1]
    truth = fc.simulate(MODEL, 1, 0.25)
    assert np.array_equal(truth.signal, fc.simulate(MODEL, 1, 0.25, seed=truth.seed).signal)
    assert states() == before


def test_records_change_no_bit():
    record = {"f": fc.Covariance(), "plain": fc.Mean(weighted=False)}
    plain = fc.run_filter(MODEL, DATA, 3000, seed=1)
    assert_same_bits(plain, fc.run_filter(MODEL, DATA, 3000, seed=1, record=record))


def test_noise_does_not_depend_on_n_and_the_truth_is_not_in_the_cloud():
    model = fc.Model(diffusion=1, initial=0)
    truth = fc.simulate(model, 1, 0.25, n_particles=100, seed=1)
    few, many = (fc.run_filter(model, truth.observations, n, seed=1).final.x for n in (5, 3000))
    assert np.array_equal(few, many[:5])
    assert truth.signal[-1] not in np.r_[many, truth.law.final.x]


def test_a_row_is_taken_before_resampling_and_the_final_cloud_after():
    always, never = (
        fc.run_filter(MODEL, increments([1.0], dt=1), 1000, seed=1, ess_threshold=share)
        for share in (0.99, 0)
    )
    assert always.resampled.tolist() == [False, True]
    assert (always.mean[-1], always.ess[-1]) == pytest.approx((never.final.mean, never.final.ess))
    assert always.final.ess == 1000
    assert np.isin(always.final.x, never.final.x).all()


def test_later_updates_leave_earlier_results_alone():
    live = fc.Filter(MODEL, 1024, seed=1)
    start, first = live.cloud, live.update(DATA)
    live.update(DATA)
    assert_same_bits(fc.run_filter(MODEL, DATA, 1024, seed=1), first)
    assert np.array_equal(start.x, fc.Filter(MODEL, 1024, seed=1).cloud.x)


def test_inputs_are_neither_changed_nor_frozen():
    given = [DY.copy(), np.arange(9.0), np.linspace(0, 1, 1024), np.ones(1024), np.ones(1)]
    before = [each.copy() for each in given]
    dy, times, x, weights, noise = given
    model = fc.Model(diffusion=noise, sensor=lambda x: x, initial=fc.Cloud(x, weights))
    first = fc.run_filter(model, increments(dy, times), 1024, seed=1, inputs={"u": (times, times)})
    assert_same_bits(first, fc.run_filter(model, increments(dy, times), 1024, seed=1))
    for now, then in zip(given, before, strict=True):
        assert now.flags.writeable
        np.testing.assert_array_equal(now, then)


@pytest.mark.parametrize(
    ("y", "time", "rows", "words"),
    [
        ([0, 1], 0.1, 1, "at t = 0.1, log_density made a log-weight NaN"),
        ([2], 0, 0, "at t = 0, no particle can explain"),
        ([0, 5, 0], 0.15, 2, "at t = 0.15, a state turned NaN.*drift"),
    ],
)
def test_a_failure_gives_its_time_its_cause_and_the_rows_so_far(y, time, rows, words):
    with pytest.raises(fc.FilterError, match=words) as caught:
        fc.run_filter(FRAGILE, samples(y, dt=0.1), 3000, dt=0.05, seed=1)
    assert (caught.value.time, len(caught.value.partial)) == (pytest.approx(time), rows)
    assert np.isfinite(caught.value.partial.mean).all()


def test_minus_infinity_is_a_weight_of_zero():
    run = fc.run_filter(FRAGILE, samples([3]), 3000, dt=1, resample=None)
    assert np.array_equal(run.final.weights == 0, run.final.x > 0)
    assert run.mean[0] == pytest.approx(-0.5, abs=0.01)


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"drift": lambda x: 1e200 * x}, "state (turned infinite|grew).*dt is too long"),
        ({"drift": lambda x: np.log(-x), "after_step": lambda x: max(0.0, x)}, "state turned NaN"),
        ({"sensor": lambda x: np.log(-x)}, "sensor made a log-weight NaN"),
        ({"sensor": lambda x: np.log(-x), "common_diffusion": 1}, "NaN.*sensor"),
        ({"measure": {"bad": fc.Mean(lambda x: np.log(-x))}}, r"measure\['bad'\] turned NaN"),
    ],
)
def test_whatever_turns_nan_or_infinite_is_named(parts, words):
    with pytest.raises(fc.FilterError, match=words):
        fc.run_filter(fc.Model(initial=1, **parts), DATA, 10)


@pytest.mark.parametrize("bad", [[0, 2], [3, 5, 0], [[0, 0]]])
@pytest.mark.parametrize("seen", [0, 2])
def test_a_failed_update_leaves_the_filter_as_it_was(bad, seen):
    y, options = [0, 0, 3, 0], {"dt": 0.5, "seed": 1, "ess_threshold": 0.9}
    live = fc.Filter(FRAGILE, 3000, **options)
    pieces = [live.update(samples(y[:seen]))] if seen else []
    before = live.time, live.log_likelihood, live.cloud.mean
    with pytest.raises((fc.FilterError, ValueError)):
        live.update(samples(bad))
    assert (live.time, live.log_likelihood, live.cloud.mean) == before
    pieces.append(live.update(samples(y[seen:])))
    assert_same_bits(fc.run_filter(FRAGILE, samples(y), 3000, **options), *pieces)


def test_a_collapse_warns_at_the_caller():
    with pytest.warns(fc.DegeneracyWarning, match=r"collapsed at t = 2\b") as caught:
        fc.run_filter(MODEL, increments([0, 500], dt=1), 1000, seed=1)
    assert [each.filename for each in caught] == [__file__]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"n_particles": 10**13}, "n_particles"),
        ({"n_particles": 1e30}, "n_particles"),
        *(({"n_particles": n}, "n_particles must") for n in (0, 2.5, True, "9", np.nan, np.inf)),
        ({"dt": 1e-10}, "steps"),
        *(({"dt": dt}, "dt") for dt in (0, -1, np.nan)),
        ({"resample": "best"}, "resample must be one of"),
        ({"ess_threshold": 50}, "ess_threshold"),
        ({"seed": 1.5}, "seed"),
        ({"progress": "yes"}, "progress"),
        ({"record": {"f": np.mean}}, r"record\['f'\]"),
        ({"observations": DY}, "observations"),
        ({"model": DATA}, "model must"),
    ],
)
def test_bad_options_and_runs_past_the_limits_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        fc.run_filter(**{"model": MODEL, "observations": DATA, "n_particles": 10, **options})


def test_a_simulation_past_the_limits_is_refused():
    with pytest.raises(ValueError, match="steps"):
        fc.simulate(MODEL, 1, 1e-12)


@pytest.mark.parametrize(("method", "most"), [("bootstrap", 40), ("auto", 56)])
def test_a_scalar_run_takes_few_bytes_a_particle(method, most):
    model, n = fc.Model(diffusion=1, sensor=lambda x: x, initial=stats.norm()), 1_000_000
    fc.run_filter(model, DATA, 100_000, ess_threshold=1)
    tracemalloc.start()
    try:
        fc.run_filter(model, DATA, n, ess_threshold=1, method=method)
        assert 16 * n < tracemalloc.get_traced_memory()[1] < most * n
    finally:
        tracemalloc.stop()


def test_a_result_as_a_table():
    model = fc.Model(drift=(1, 2), initial=(0, 0))
    table = fc.run_filter(model, DATA, 2, record={"ess": fc.Covariance()}).to_pandas()
    assert table.index.tolist() == DATA.times.tolist()
    assert table["mean_1"].tolist() == (2 * DATA.times).tolist()
    assert (table["ess"].tolist(), table["ess_0_1"].tolist()) == ([2] * 9, [0] * 9)
