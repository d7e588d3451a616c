"""Checks that every rank runs: mpiexec -n 3 python -m mpi4py on_ranks.py FOLDER [CHECK ...]

The truth is one process, which each rank runs for itself, or the exact filter.
"""

import gc
import pickle
import sys
import warnings
import weakref
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import fastcmv as fc
from fastcmv._mpi import storage
from fastcmv._mpi.ranks import Ranks
from fastcmv._runs import checkpoint
from tests.oracles import linear_gaussian
from tests.population import test_kinds

COMM, FOLDER = MPI.COMM_WORLD, Path(sys.argv[1])
LAST = COMM.rank == COMM.size - 1
N, DT = 2603, 0.1
METHODS = "systematic", "stratified", "multinomial", "residual"
DY = np.array([0.3, -0.2, 0.5, 0.4, np.nan, -0.6])
PATH, FIRST, REST = (
    fc.Observations.from_increments(dy, dt=dt) for dy, dt in ((DY, DT), (DY[:3], DT), (DY[3:], DT))
)
ONE_SAMPLE = fc.Observations.from_samples([0.0])


def drift(x, m, p):
    if x > p.limit:
        raise ValueError("past the limit")
    return p.a * x + 0.5 * m.mean


def sensor(x):
    return 2 * x


def linear(initial=lambda rng, n: rng.normal(0.5, 1.0, n), **params):
    return fc.Model(
        drift=drift,
        diffusion=0.6,
        common_diffusion=0.3,
        sensor=sensor,
        initial=initial,
        measure={"mean": fc.Mean()},
        params={"a": -1.0, "limit": np.inf} | params,
    )


def run(model, data=PATH, n=N, comm=COMM, **options):
    return fc.run_filter(model, data, n, comm=comm, **{"seed": 1} | options)


def assert_close(ours, theirs, tolerance=1e-10):
    np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def rows(result):
    names = "mean", "var", "ess", "resampled", "log_mass", "log_likelihood"
    columns = [*(getattr(result, name) for name in names), *result.records.values()]
    return np.concatenate([np.ravel(column) for column in columns])


def assert_same_on_all_ranks(value):
    assert len(set(COMM.allgather(pickle.dumps(value)))) == 1


def assert_like_one_process(model, data=PATH, n=N, **options):
    ours, alone = (run(model, data, n, comm, resample=None, **options) for comm in (COMM, None))
    assert_close(rows(ours), rows(alone))
    assert_same_on_all_ranks(rows(ours))
    whole = ours.final.gather(COMM)
    assert_close(whole.x, alone.final.x)
    assert_close(whole.weights, alone.final.weights)
    return ours


def lopsided(heavy, d=()):
    """Only the particles ``heavy`` have weight. A particle's state is its number."""
    weights = np.zeros(N)
    weights[heavy] = np.random.default_rng(0).exponential(size=N)[heavy]
    return fc.Cloud(np.multiply.outer(np.arange(N), np.ones(d)), weights)


def check_no_resampling():
    record = {"band": fc.Quantile([0, 0.05, 0.5, 1]), "plain": fc.Variance(weighted=False)}
    share = assert_like_one_process(linear(), record=record).final
    assert sum(COMM.allgather(len(share))) == N
    assert len(share) < N / COMM.size + 64
    assert_close(COMM.allreduce(share.weights.sum()), 1)
    with pytest.raises(AttributeError, match="share"):
        _ = share.mean
    assert_like_one_process(linear(), dt=DT / 2)
    assert_like_one_process(linear(), n=150_001)  # several blocks of the initial law, and threads
    on_last_rank = fc.Cloud(np.linspace(-1, 1, N), np.arange(N) > N - 200)
    assert_like_one_process(linear(on_last_rank), record=record)
    assert_like_one_process(linear(fc.Cloud([0.0, 1.0, 3.0], [1, 2, 3])), record=record)


def check_seeds():
    result = run(linear(), seed=None)
    assert_same_on_all_ranks(result.seed)
    assert np.array_equal(rows(result), rows(run(linear(), seed=result.seed)))


def check_memory_is_freed_at_once():
    run(linear())  # compiling leaves cycles behind
    gc.disable()
    live = fc.Filter(linear(), N, seed=1, comm=COMM)
    live.update(PATH)
    particles = weakref.ref(live._particles)
    del live
    assert particles() is None
    gc.enable()


def check_oracle():
    """Also from a start in which the last rank holds all the weight."""
    from scipy.special import ndtri

    x, weights = np.full(N, 50.0), np.zeros(N)
    x[-800:], weights[-800:] = 0.5 + ndtri((np.arange(800) + 0.5) / 800), 1.0
    for model, p0 in ((linear(), 1.0), (linear(fc.Cloud(x, weights)), x[-800:].var())):
        exact = linear_gaussian(DY, DT, a=-1, abar=0.5, s1=0.6, s2=0.3, c=2, m0=0.5, p0=p0)
        results = [
            run(model, seed=seed, resample=METHODS[seed % 4], ess_threshold=0.99)
            for seed in range(16 if COMM.size < 3 else 4)
        ]
        assert all(result.resampled.sum() > 2 for result in results)
        for result in results:  # 0.03 is the largest standard error of one run
            assert np.abs([result.mean, result.var, result.log_mass] - np.array(exact)).max() < 0.15


def check_qmc():
    exact = linear_gaussian(DY[:4], DT, a=-1, abar=0.5, s1=0.6, s2=0.3, c=2, m0=0.5, p0=1.0)
    data = fc.Observations.from_increments(DY[:4], dt=DT)
    for seed in range(4):
        result = run(linear(), data, 20_000, seed=seed, qmc=True)
        assert result.resampled[1:].all()
        assert np.abs(result.mean - exact[0]).max() < 1e-3  # independent particles: 7e-3


def check_children():
    """Every parent gets the children that its method promises."""
    for heavy in (slice(None), slice(-300, None), slice(5, 700), [1500]):
        cloud = lopsided(heavy, (2,))
        model, expected = fc.Model(initial=cloud, log_density=0.0), N * cloud.weights
        for method in METHODS:
            options = {"dt": 1.0, "resample": method, "ess_threshold": 1.0}
            with warnings.catch_warnings(action="ignore", category=fc.DegeneracyWarning):
                ours, alone = (run(model, ONE_SAMPLE, comm=c, **options) for c in (COMM, None))
            x = ours.final.gather(COMM).x
            counts = np.bincount(x[:, 0].astype(int), minlength=N)
            assert np.array_equal(x[:, 0], x[:, 1])
            assert not counts[expected == 0].any()
            assert_close(ours.final.weights, 1 / N)
            share = ours.final
            own = slice(share.first, share.first + len(share))
            stayed = np.isin(share.x[:, 0], np.arange(N)[own]).sum()
            assert stayed == min(len(share), counts[own].sum())
            if method in METHODS[:2]:
                assert np.array_equal(np.sort(x, axis=0), alone.final.x)
                continue
            sure = np.floor(expected + 1e-9) * (method == "residual")
            drawn, mean = counts - sure, (expected - sure).clip(0)
            assert drawn.min() >= 0
            gap = np.abs((drawn - mean).cumsum()).max()  # Kolmogorov's test, at a level of 1e-5
            assert gap < 2.5 * np.sqrt(drawn.sum()) + 1e-6


def check_jitter_and_rng():
    model = fc.Model(
        transition=lambda x, z, rng: (x[0] + z[0], x[1] + x[0] + rng.normal()),
        log_density=lambda x, y: -0.5 * (y - x[0]) ** 2,
        initial=(0.0, 0.0),
    )
    data = fc.Observations.from_samples([0.5, 1.0, -1.0], t0=-1)
    assert_like_one_process(model, data, record={"cov": fc.Covariance(), "q": fc.Quantile(0.3)})
    model = fc.Model(initial=lopsided(slice(-300, None), (2,)), log_density=0.0)
    result = run(model, ONE_SAMPLE, dt=1.0, jitter=0.5)
    cloud = result.final.gather(COMM)
    assert len(np.unique(cloud.x[:, 0])) == N
    assert_close(cloud.var / result.var[0], 1, 0.1)
    # A share holds a stretch of the sorted parents, and its noise has the whole cloud's variance.
    assert_close(result.final.x.var(axis=0) / result.var[0], 0.75 / COMM.size**2 + 0.25, 0.06)


def check_binned_terms():
    def model(initial, **given):
        measure = {
            "pull": fc.Convolution(bump, bins=given.get("bins")),
            "local": fc.ConditionalMean(None, None, bandwidth=given.get("bandwidth")),
        }
        return fc.Model(
            drift=attracted, diffusion=0.1, sensor=mild, initial=initial, measure=measure
        )

    def bump(r):
        return np.exp(-r * r)

    def attracted(x, m):
        return m.pull + m.local - x

    def mild(x):
        return 1 / (1 + x * x)

    rng = np.random.default_rng(2)
    tails, wide = fc.Cloud(rng.standard_cauchy(N)), fc.Cloud(1e3 * rng.standard_normal(N))
    assert_like_one_process(model(tails), FIRST)
    assert_like_one_process(model(tails, bins=200, bandwidth=0.01), FIRST)
    assert_like_one_process(model(wide), FIRST)
    plane = fc.Model(
        drift=lambda m: (m.pull, -m.pull),
        initial=fc.Cloud(rng.standard_cauchy((N, 2)), rng.random(N)),
        measure={"pull": fc.Convolution(lambda r: 1 / (1 + r[0] * r[0] + r[1] * r[1]), bins=16)},
    )
    assert_like_one_process(plane, FIRST)
    assert_like_one_process(model(fc.Cloud(30 * rng.standard_normal(N))), FIRST)  # a finer grid
    modes = fc.Cloud(rng.standard_normal(N) + 1e6 * rng.integers(0, 5, N))
    assert_like_one_process(model(modes), FIRST)  # more outliers than a share holds


def reading(table):
    return fc.Model(drift=lambda x: table[2] * x, initial=0.0)


def check_refusals():
    with pytest.raises(fc.ModelError, match=r"measure\['r'\] is fc.Rank"):
        fc.Filter(fc.Model(initial=0.0, measure={"r": fc.Rank()}), N, comm=COMM)
    with pytest.raises(fc.ModelError, match=r"record\['w'\] is fc.Wasserstein"):
        run(linear(), record={"w": fc.Wasserstein(fc.Cloud([0.0]))})
    with pytest.raises(ValueError, match="too few"):
        run(linear(), n=64)
    with pytest.raises(ValueError, match="communicator"):
        run(linear(), comm="world")
    for aspect, arguments in {
        "data": {"data": fc.Observations.from_increments(DY + LAST, dt=DT)},
        "params": {"model": linear(a=float(LAST))},
        "options": {"n": N + LAST},
        "seed": {"seed": None if LAST else 1},
        "initial": {"model": linear(lambda rng, n: rng.normal(LAST, 1.0, n))},
        "model": {"model": reading(np.arange(3.0) + LAST)},
    }.items():
        with pytest.raises(ValueError, match=f"differ in their {aspect}"):
            run(**{"model": linear()} | arguments)


def check_errors():
    with pytest.raises(ValueError, match="n_particles must be"):
        run(linear(), n=-1 if LAST else N)
    x = np.r_[np.zeros(N - 1), 3.0]
    with pytest.raises(fc.FilterError, match="1e150") as caught:
        run(linear(fc.Cloud(1e160 * x)))
    assert_same_on_all_ranks((str(caught.value), caught.value.time, len(caught.value.partial)))

    live, twin = (fc.Filter(linear(fc.Cloud(x)), N, seed=1, comm=COMM) for _ in range(2))
    for each in (live, twin):
        each.update(FIRST)
    with pytest.raises(ValueError, match="observations must be"):
        live.update("nothing" if LAST else REST)
    live.set_params(limit=COMM.allreduce(live.cloud.x.max(), MPI.MAX) - 1e-9)
    with pytest.raises(fc.ModelError, match="drift"):  # at one particle
        live.update(REST)
    live.set_params(limit=np.inf)
    strict = warnings.catch_warnings(action="error" if LAST else "ignore")
    with strict, pytest.raises(fc.DegeneracyWarning):
        live.update(fc.Observations.from_increments([30.0], dt=DT))
    assert np.array_equal(rows(live.update(REST)), rows(twin.update(REST)))

    class Local(Exception):  # it cannot be pickled
        pass

    with pytest.raises(Local if LAST else RuntimeError, match="odd"), Ranks(COMM).together():
        if LAST:
            raise Local("odd")


def check_checkpoints_and_forecasts():
    checkpoint.PIECE = 500
    file, model = FOLDER / "filter.npz", linear()
    alone, live = (fc.Filter(model, N, seed=3, resample=None, comm=c) for c in (None, COMM))
    alone.update(FIRST), live.update(FIRST)
    assert_close(rows(live.forecast([0.5, 1.0])), rows(alone.forecast([0.5, 1.0])))
    live.save(file)
    alone.save(FOLDER / f"alone{COMM.rank}.npz")
    expected, fewer = rows(alone.update(REST)), COMM.Split(LAST)
    for path, comm in ((file, None), (file, fewer), (FOLDER / "alone0.npz", COMM)):
        assert_close(rows(fc.Filter.load(path, model, comm=comm).update(REST)), expected)

    live = fc.Filter(model, N, seed=3, ess_threshold=1.0, comm=COMM)
    live.update(FIRST), live.save(file)
    loaded = fc.Filter.load(file, model, comm=COMM)
    assert np.array_equal(rows(loaded.update(REST)), rows(live.update(REST)))

    if COMM.rank == 0:
        damaged = bytearray(file.read_bytes())
        damaged[-5000] ^= 1
        file.write_bytes(damaged)
    with pytest.raises(ValueError, match="damaged"):
        fc.Filter.load(file, model, comm=COMM)
    with pytest.raises(FileNotFoundError):
        live.save(FOLDER / "no" / "folder.npz")


def check_attached_rows_go_through_a_checkpoint():
    file = FOLDER / "attached.npz"
    fc.Filter(linear(), N, seed=3, comm=COMM).save(file)
    edges = np.linspace(0, N, COMM.size + 1).astype(int)
    whole = np.arange(3.0 * N).reshape(N, 3)
    own = whole[edges[COMM.rank] : edges[COMM.rank + 1]]
    with (ranks := Ranks(COMM)).together():
        saved = storage.read(ranks, lambda n: edges, file)
        snapshot = saved.snapshot._replace(attached={"a": own}, memory={"b": [0.5]})
        storage.write(ranks, edges, file, saved._replace(snapshot=snapshot))
        loaded = storage.read(ranks, lambda n: edges, file).snapshot
    np.testing.assert_equal((loaded.attached, loaded.memory), ({"a": own}, {"b": [0.5]}))
    np.testing.assert_equal(checkpoint.read(file).snapshot.attached["a"], whole)


def check_kalman():
    assert_close(*(rows(run(linear(), comm=comm, method="kalman")) for comm in (COMM, None)))
    cells = fc.Cells(np.linspace(0, 1, 250), 0.01)  # more than the members
    model = fc.Model(
        sensor=lambda x, u: np.sin(x * u), initial=lambda rng, n: rng.normal(size=n), cells=cells
    )
    data = fc.Observations.from_increments(np.full((2, 250), 0.01), dt=1.0)
    assert_close(*(rows(run(model, data, 200, comm, method="kalman")) for comm in (COMM, None)))


def check_population():
    for model in (test_kinds.ALONE, test_kinds.LEAKY, test_kinds.BANKS):
        assert_like_one_process(model, n=700, dt=DT)
    filters = [fc.Filter(test_kinds.BANKS, 700, dt=DT, seed=1, comm=comm) for comm in (COMM, None)]
    for live in filters:
        live.update(FIRST)
    ours, alone = (live.forecast([1.0], n_paths=20) for live in filters)
    assert_close(rows(ours), rows(alone))
    assert_close(ours.y, alone.y)

    sums = fc.Convolution(lambda r: 1 / (1 + r**2), weight=lambda other: other)
    initial = fc.Cloud(np.random.default_rng(0).standard_t(2, N))
    assert_like_one_process(
        fc.Model(drift=lambda m: m.sums, initial=initial, measure={"sums": sums}), dt=np.inf
    )


def check_remedies():
    """Sharp samples of a walk are guided, and its constant drift is jittered."""
    model = fc.Model(
        transition=lambda x, z, m: (x[0] + x[1] + z[0] + 0 * m.mean[0], x[1]),
        sensor=lambda x: x[0],
        sensor_noise=0.01,
        initial=lambda rng, n: rng.normal(0, 3, (n, 2)),
        measure={"mean": fc.Mean()},
    )
    y = np.random.default_rng(0).normal(0.5, 1, 120).cumsum()
    result = fc.run_filter(model, fc.Observations.from_samples(y), N, seed=1, comm=COMM)
    assert_same_on_all_ranks(result.log_likelihood)
    assert result.guided.all()
    assert result.jittered.any()
    variance = 1 / (119 + 1 / 9)
    assert abs(result.mean[-1, 1] - variance * (y[-1] - y[0])) < 0.35 * variance**0.5
    assert np.abs(result.mean[:, 0] - y).max() < 0.002


def check_run_many():
    runs = [(linear(a=-seed), PATH, 200, {"seed": seed}) for seed in range(4)]
    runs.insert(2, (linear(), FIRST, 300, {"seed": 9}))
    for some in (runs, runs[:1]):
        for ours, alone in zip(fc.run_many(some, comm=COMM), fc.run_many(some), strict=True):
            assert np.array_equal(rows(ours), rows(alone))
            assert ours.final.mean == alone.final.mean
    assert_same_on_all_ranks(fc.run_many([(linear(), PATH, 200)], comm=COMM)[0].seed)
    with pytest.raises(fc.ModelError, match=r"runs\[5\]: drift"):
        fc.run_many([*runs, (linear(limit=0.0), PATH, 200)], comm=COMM)
    with pytest.raises(ValueError, match="differ in their runs"):
        fc.run_many(runs[int(LAST) :], comm=COMM)
    for aspect, differing in {
        "data": (linear(), fc.Observations.from_increments(DY + LAST, dt=DT), 200),
        "seeds": (linear(), PATH, 200, {"seed": int(LAST)}),
        "models": (reading(np.arange(3.0) + LAST), PATH, 200),
        "options": (linear(), PATH, 200, {"record": {"a": fc.Mean(lambda x: x + LAST)}}),
    }.items():
        with pytest.raises(ValueError, match=f"differ in their {aspect}"):
            fc.run_many([*runs, differing], comm=COMM)
    with pytest.raises(ValueError, match="'comm' is not one of"):
        fc.run_many([(linear(), PATH, 200, {"comm": COMM})])


if __name__ == "__main__":
    warnings.simplefilter("error")
    checks = [name.removeprefix("check_") for name in list(globals()) if name.startswith("check_")]
    for name in sys.argv[2:] or checks:
        globals()[f"check_{name}"]()
    print("all passed")
