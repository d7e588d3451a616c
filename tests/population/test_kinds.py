"""Each kind of population against Kalman's filter, and with the promises of every run."""

import math

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastcmv as fc
from tests.filtering.test_promises import assert_same_bits
from tests.oracles import assert_within_error, kalman_rts
from tests.population import linear
from tests.population.linear import CROWD_MEAN, DT, NOISE, kalman

increments = fc.Observations.from_increments
WANDER = 1 + 0.3 * np.random.default_rng(0).standard_normal(12).cumsum()
PATH = increments(WANDER * DT, dt=DT)
COARSE = increments(WANDER[:4] * 4 * DT, dt=4 * DT)
SAMPLES = fc.Observations.from_samples(WANDER[:5], dt=3 * DT)

ALONE = linear.model(of_member=1.0)
HIDDEN = linear.model(common_diffusion=((0.8, 0.0),), sensor_noise=((0.0, NOISE),))
LEAKY = linear.model(0.5, common_diffusion=((0.8, 0.4),), sensor_noise=((0.0, NOISE),))
SAMPLED = linear.model(0.5, common_diffusion=0.8)
BANKS = fc.models.SystemicRisk(rate=3.0, rho=0.8)


def last_rows(model, data, n, **options):
    runs = [
        (model, data, n, {"seed": s, "dt": DT, "record": CROWD_MEAN} | options) for s in range(16)
    ]
    return np.array(
        [
            (
                r.mean[-1],
                r.records["crowd"][-1],
                r.var[-1],
                r.records["doubt"][-1],
                r.log_likelihood,
            )
            for r in fc.run_many(runs)
        ]
    )


@pytest.mark.parametrize(
    ("model", "data", "members", "noise"),
    [
        (HIDDEN, PATH, 1, {"common": 0.8}),
        (HIDDEN, PATH, 3, {"common": 0.8}),
        (LEAKY, COARSE, 5, {"common": 0.8, "leak": 0.4}),
        (SAMPLED, SAMPLES, 4, {"common": 0.8}),
    ],
)
def test_a_finite_hidden_crowd(model, data, members, noise):
    exact = kalman(model, data, members, **noise)
    found = last_rows(model, data, 4000, n_members=members)
    assert_within_error(found, [*exact.mean[-1], *exact.var[-1], exact.log_likelihood])


def test_the_default_crowd_stands_for_an_infinite_one():
    exact = kalman(HIDDEN, PATH, common=0.8)
    found = last_rows(HIDDEN, PATH, 500)
    assert_within_error(found, [*exact.mean[-1], *exact.var[-1], exact.log_likelihood])


@pytest.mark.parametrize("options", [{}, pytest.param({"qmc": True}, marks=pytest.mark.slow)])
def test_without_common_noise_the_data_leave_the_crowd_alone(options):
    data = increments(WANDER * DT + 0.1, dt=DT)
    exact = kalman(ALONE, data)
    found = last_rows(ALONE, data, 4000, **options)
    assert_within_error(found[:, :3], [*exact.mean[-1], exact.var[-1, 0]])
    assert exact.mean[-1, 0] > exact.mean[-1, 1] + 0.5


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"qmc": True}, {"method": "kalman"}])
@pytest.mark.parametrize(
    ("model", "data", "noise"),
    [(LEAKY, PATH, {"leak": 0.4}), (LEAKY, COARSE, {"leak": 0.4}), (SAMPLED, SAMPLES, {})],
)
def test_crowds_under_the_other_methods(model, data, noise, options):
    exact = kalman(model, data, 4, common=0.8, **noise)
    found = last_rows(model, data, 2000, n_members=4, **options)
    assert_within_error(found, [*exact.mean[-1], *exact.var[-1], exact.log_likelihood])


@pytest.mark.slow
def test_smoothing_beside_a_population_and_a_hidden_noise():
    """With k = 0 and one member, the state is a plain autoregression."""
    data = fc.Observations.from_samples(WANDER[:5], dt=DT)
    for common, parts in ((0.0, {}), (0.8, {"population": {}, "measure": {"mean": fc.Mean()}})):
        noise = {"common_diffusion": common} if common else {}
        model = linear.model(1.0, **parts, **noise).with_params(k=0.0)
        numbers = 1 + linear.A * DT, (linear.OWN**2 + common**2) * DT, 1.0, NOISE**2
        exact = kalman_rts(WANDER[:5, None], *np.reshape(numbers, (4, 1, 1)), [1.0], [[0.25]])
        runs = [fc.smooth(model, data, 2000, dt=DT, seed=seed).mean for seed in range(16)]
        assert_within_error(runs, exact.smooth_mean[:, 0])


@pytest.mark.slow
def test_crowds_are_smoothed():
    """The last row is the filter's, and an earlier one is surer than the filter was."""
    smoothed = fc.smooth(SAMPLED, SAMPLES, 4000, dt=DT, n_members=4, seed=1)
    exact = kalman(SAMPLED, SAMPLES, 4, common=0.8)
    assert_allclose(smoothed.mean[-1], exact.mean[-1, 0], atol=0.03)
    assert np.all(smoothed.var[:-1] < exact.var[:-1, 0])


def test_a_revealed_crowd_is_the_filter_itself():
    as_measure = fc.Model(
        **{name: part.python for name, part in BANKS.parts.items()},
        initial=0.0,
        measure=BANKS.population,
        params=BANKS.params,
    )
    assert_same_bits(*(fc.run_filter(each, PATH, 3000, seed=1) for each in (BANKS, as_measure)))


@pytest.mark.parametrize("dt", [0.02, None])
def test_fewer_rows_do_not_change_the_crowd(dt):
    shock = increments([1.0, -2.0], dt=1.0)
    runs = fc.run_many((BANKS, shock, 500, {"dt": dt, "seed": seed}) for seed in range(16))
    euler = 1 - 3 * (dt or 0.05 / 3) / 2  # the bias of Euler's stationary variance
    assert_within_error([(r.mean[-1], r.var[-1]) for r in runs], [-0.8, 0.36 / 6 / euler])


def test_the_steps_follow_a_rate_that_only_the_population_has():
    """The drift is -10 times the mean, and does not change with a member's own state."""
    data = increments([0.0], dt=0.3)
    for parts in ({"sensor": 0.0}, {"sensor": 0.0, "common_diffusion": 0.01}):
        model = fc.Model(drift=_braking, initial=1.0, population={"mean": fc.Mean()}, **parts)
        assert_allclose(fc.run_filter(model, data, 100, seed=1).mean[-1], math.exp(-3), rtol=0.15)


def _braking(m):
    return -10 * m.mean


WITH_HOLE = np.where(np.arange(12) == 6, np.nan, WANDER * DT)


@pytest.mark.parametrize(
    ("model", "dy", "n"),
    [(ALONE, WANDER * DT, 9000), (LEAKY, WANDER * DT, 700), (BANKS, WITH_HOLE, 700)],
)
def test_the_same_bits_in_pieces_through_a_file_and_among_many(model, dy, n, tmp_path):
    options = {"seed": 1, "dt": DT, "ess_threshold": 0.9}
    data = increments(dy, dt=DT)
    whole = fc.run_filter(model, data, n, **options)
    for each in fc.run_many([(model, data, n, options)] * 5):
        assert_same_bits(whole, each)

    threads = numba.get_num_threads()
    numba.set_num_threads(1)
    try:
        live = fc.Filter(model, n, **options)
        pieces = [live.update(increments(dy[:4], dt=DT))]
        for piece in (dy[4:9], dy[9:]):
            live.save(tmp_path / "saved.npz")
            live = fc.Filter.load(tmp_path / "saved.npz", model)
            pieces.append(live.update(increments(piece)))
    finally:
        numba.set_num_threads(threads)
    assert_same_bits(whole, *pieces)


@pytest.mark.parametrize("model", [ALONE, LEAKY])
def test_a_compiled_step_gives_the_rows_of_run_filter(model):
    compiled = model.compile(dt=DT)
    state = compiled.start(300, seed=1)
    for time, dy in zip(PATH.times[1:], PATH.increments, strict=True):
        compiled.step(state, time, dy)
    assert_array_equal(state.mean, fc.run_filter(model, PATH, 300, dt=DT, seed=1).mean[-1])


def test_an_update_that_fails_after_crowds_were_drawn_changes_nothing():
    record = {"root": fc.Quantile(0.5, of=lambda t: np.sqrt(0.25 - t))}
    live, twin = (fc.Filter(BANKS, 300, dt=DT, seed=1, record=record) for _ in range(2))
    for each in (live, twin):
        each.update(increments([0.1], dt=DT))
    with pytest.raises(fc.FilterError, match="root"):
        live.update(increments([0.1, 0.2], [DT, 0.2, 0.3]))
    assert_same_bits(*(each.update(increments([0.2], [DT, 2 * DT])) for each in (live, twin)))


def test_accumulators_of_the_members_are_reset_too():
    for noise in ({}, {"common_diffusion": 0.0}):
        model = fc.Model(
            drift=1.0, sensor=0.0, reset=0, initial=0.0, population={"mean": fc.Mean()}, **noise
        )
        data = fc.Observations.from_samples([0, 0, 0], [1, 3, 3], t0=0)
        result = fc.run_filter(model, data, 10, dt=0.5, record=CROWD_MEAN)
        assert_allclose(result.records["crowd"], [1, 2, 2])


def test_refusals():
    unweighted = linear.model(population={}, measure={"mean": fc.Mean(weighted=False)})
    with pytest.raises(fc.ModelError, match=r"measure\['mean'\] is unweighted.*population="):
        fc.Filter(unweighted, 10)
    fc.Filter(unweighted, 10, resample=None)
    with pytest.raises(fc.ModelError, match="both measure and population"):
        linear.model(measure={"mean": fc.Mean()})
    with pytest.raises(ValueError, match="the model has none"):
        fc.Filter(unweighted, 10, n_members=5)
    with pytest.raises(ValueError, match="n_members must be a whole number"):
        fc.Filter(HIDDEN, 10, n_members=0)
    for model in (ALONE, HIDDEN):
        with pytest.raises(ValueError, match=r"n_members = \d+ needs about .* GB"):
            fc.run_filter(model, PATH, 1000, n_members=10**13)
