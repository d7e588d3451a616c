import _thread
import threading

import numba
import numpy as np
import pytest

import fastcmv as fc
from fastcmv._engine.engine import Engine
from fastcmv._numba.threads import MAX_THREADS, reserve_threads
from fastcmv._runs import many

LINEAR = fc.models.LinearGaussian(a=-1, abar=0.5, s1=0.6, s2=0.3, c=2, cbar=-0.2, m0=1, p0=0.5)
WEIGHTED = fc.Cloud(np.arange(14.0).reshape(7, 2) / 9, np.arange(1, 8))
SAMPLED = fc.Model(
    drift=lambda x, y, c, t: (c.push + 0.1 * y - x[0], t - x[1]),
    diffusion=(0.5, 0.2),
    log_density=lambda x, y, p: -0.5 * (y - x[0]) ** 2 + np.log(p.room - y),
    initial=WEIGHTED,
    params={"room": 9.0},
)
SAMPLES = fc.Observations.from_samples([0.3, np.nan, 1.1, 0.2], [1, 2, 3, 4], t0=0.5)
PUSH = {"push": 0.4}

pytestmark = pytest.mark.filterwarnings("ignore::fastcmv.DegeneracyWarning")


def path(seed, steps=30):
    noise = np.random.default_rng(seed).normal(0, 0.3, steps)
    return fc.Observations.from_increments(noise, dt=0.09)


def sampled(n, seed, model=SAMPLED):
    options = {"dt": 0.25, "seed": seed, "inputs": PUSH, "ess_threshold": 0.9}
    return {"model": model, "observations": SAMPLES, "n_particles": n, **options}


def assert_same(found, wanted):
    for name in ("times", "mean", "var", "ess", "resampled", "log_mass", "log_likelihood", "seed"):
        np.testing.assert_array_equal(getattr(found, name), getattr(wanted, name), name)
    np.testing.assert_equal(found.records, wanted.records)
    np.testing.assert_array_equal(found.final.x, wanted.final.x)
    np.testing.assert_array_equal(found.final.weights, wanted.final.weights)


def test_runs_that_differ_in_anything_have_the_bits_of_run_filter():
    paths, record = [path(0), path(1), path(2, steps=7)], {"spread": fc.Variance()}
    runs = [
        {"model": LINEAR.with_params(a=-0.1 * (seed % 3)), "observations": data, "seed": seed}
        | options
        for seed in range(6)
        for data in paths
        for options in (
            {"n_particles": 100},
            {"n_particles": 100, "resample": None, "record": record},
            {"n_particles": 1500, "dt": 0.04, "ess_threshold": 1, "jitter": True},
        )
    ]
    runs += [sampled(n, seed) for seed in range(12) for n in (7, 600)]
    runs.insert(5, {"model": LINEAR, "observations": paths[2], "n_particles": 70_000, "seed": 1})
    results = fc.run_many(iter(runs))
    assert any(result.resampled.any() for result in results)
    for run, result in zip(runs, results, strict=True):
        assert_same(result, fc.run_filter(**run))


def test_tuples_and_fresh_seeds():
    data = path(0)
    first, second, third = fc.run_many([(LINEAR, data, 50)] * 2 + [(LINEAR, data, 50, {"seed": 3})])
    assert first.seed != second.seed
    assert_same(second, fc.run_filter(LINEAR, data, 50, seed=second.seed))
    assert_same(third, fc.run_filter(LINEAR, data, 50, seed=3))
    assert not np.shares_memory(first.times, second.times)
    assert fc.run_many([]) == []


def test_an_engine_serves_many_runs_and_threads_follow_the_reservation(monkeypatch):
    built = []
    monkeypatch.setattr(
        many, "Engine", lambda *given: built.append(threading.get_ident()) or Engine(*given)
    )
    runs = [(LINEAR.with_params(a=-i / 99), path(i), 20, {"seed": i}) for i in range(40)]
    together = fc.run_many(runs)
    assert len(built) <= numba.get_num_threads()
    built.clear()
    with reserve_threads(1e9):
        alone = fc.run_many(runs)
    assert len(built) == 1
    for found, wanted in zip(together, alone, strict=True):
        assert_same(found, wanted)


def test_a_large_run_is_free_to_take_all_the_cores(monkeypatch):
    def count_threads(**_):
        with reserve_threads(1e9) as threads:
            return threads

    monkeypatch.setattr(many, "run_filter", count_threads)
    image = fc.Model(sensor=lambda x, u: x * u, initial=0, cells=fc.Cells.grid((0, 1), 20_000))
    frames = fc.Observations.from_increments(np.zeros((2, 20_000)), dt=0.1)
    small, large, costly = fc.run_many(
        [(LINEAR, path(0), 10), (LINEAR, path(0), 10**7), (image, frames, 4000)]
    )
    assert isinstance(small, fc.Result)
    assert large == costly == min(MAX_THREADS, numba.get_num_threads())


@pytest.mark.parametrize("n", [7, 100_000])
def test_a_failure_names_its_run_and_keeps_its_rows(n):
    runs = [sampled(7, seed) for seed in range(20)]
    runs[2] = sampled(n, 2, SAMPLED.with_params(room=1.0))
    with pytest.raises(fc.FilterError) as alone:
        fc.run_filter(**runs[2])
    with pytest.raises(fc.FilterError) as among:
        fc.run_many(runs)
    assert str(among.value) == f"runs[2]: {alone.value}"
    assert among.value.partial.seed == 2
    np.testing.assert_array_equal(among.value.partial.mean, alone.value.partial.mean)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        ((LINEAR, path(0)), "n_particles is missing"),
        ((LINEAR, path(0), 10, 0.1), "a tuple is"),
        ((LINEAR, path(0), 10, {"sead": 1}), "'sead' is not one of"),
        ((LINEAR, path(0), 10, {"seed": -1}), "seed must be"),
        ((LINEAR, path(0), [10]), "n_particles must be"),
        ((LINEAR, [1.0, 2.0], 10), "observations must be"),
        ((LINEAR, SAMPLES, 10), "samples need"),
        ((LINEAR.with_params(p0=np.inf), path(0), 10), "initial"),
        ((None, path(0), 10), "model must be"),
        (LINEAR, "a run must be"),
    ],
)
def test_bad_runs_are_named(run, message):
    with pytest.raises(ValueError, match=rf"^runs\[1\]: {message}"):
        fc.run_many([(LINEAR, path(0), 10), run])


def test_a_collapse_warns_once():
    runs = [(LINEAR.with_params(c=50), path(0), 100, {"resample": None, "seed": 1})] * 9
    with pytest.warns(fc.DegeneracyWarning) as caught:
        fc.run_many(runs)
    assert len(caught) == 1


def test_ctrl_c_stops_the_threads(monkeypatch):
    advance, once = many.advance_batch, threading.Lock()

    def interrupted(batch, steps):
        if once.acquire(blocking=False):
            _thread.interrupt_main()
        return advance(batch, steps)

    monkeypatch.setattr(many, "advance_batch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fc.run_many([(LINEAR, path(0), 1000, {"dt": 1e-9})] * 4)  # hours of work
    for thread in threading.enumerate():
        if thread.name.startswith("fastcmv"):
            thread.join(60)
            assert not thread.is_alive()


def test_a_small_run_on_a_spare_engine_is_that_of_a_new_one():
    earlier = fc.run_filter(LINEAR, path(0), 30, seed=1)
    kept = earlier.final.x.copy()
    model = LINEAR.with_params(a=-3.0)
    assert_same(
        fc.run_filter(model, path(1), 30, seed=2), fc.Filter(model, 30, seed=2).update(path(1))
    )
    np.testing.assert_array_equal(earlier.final.x, kept)
