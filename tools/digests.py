"""Print a digest of the results of many varied runs, to show that a change keeps their bits.

    python tools/digests.py > before.txt          on one commit
    python tools/digests.py | diff before.txt -   on another, on the same machine

Words after the command choose the runs whose names contain them.
"""

import dataclasses
import hashlib
import subprocess
import sys
import sysconfig
import tempfile
import warnings
from functools import cache
from pathlib import Path

import numpy as np
from scipy import stats

import fastcmv as fc

N = 9000  # enough for two threads, and not a whole number of tiles
RUNS = {}


def run(function):
    RUNS[function.__name__] = function
    return function


def numbers_in(value):
    if isinstance(value, fc.Cloud):
        value = [value.x, value.weights]
    elif isinstance(value, fc.Observations):
        value = value.rows
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return b"".join(map(numbers_in, value))
    numeric = isinstance(value, np.ndarray | np.number | float | int)
    return np.ascontiguousarray(value).tobytes() if numeric else b""


def digest(value):
    numbers = numbers_in(value)
    assert numbers
    return hashlib.sha256(numbers).hexdigest()[:16]


MEAN_FIELD = fc.Model(
    drift=lambda x, m, p: -p.theta * x + 0.5 * m.mean,
    diffusion=0.6,
    common_diffusion=0.3,
    sensor=lambda x, m: x - 0.2 * m.mean,
    initial=stats.norm(1.0),
    measure={"mean": fc.Mean()},
    params={"theta": 1.0},
)
CLASSICAL = fc.Model(
    drift=lambda x: -np.sin(x),
    diffusion=lambda x: 0.8 + 0.3 * np.cos(x),
    sensor=lambda x: 2 * np.sin(x),
    initial=1.0,
)
PLANAR = fc.Model(
    drift=lambda x, c: (x[1], c.push - x[0]),
    diffusion=[[0.3, 0.1], [0.0, 0.5]],
    common_diffusion=[[0.1, 0.0, 0.2], [0.0, 0.3, 0.1]],
    sensor=lambda x: (x[0], x[0] + x[1]),
    sensor_noise=[[0.5, 0.1, 0.2], [0.0, 0.7, 0.1]],
    initial=[stats.norm(), stats.norm()],
)
SAMPLED = fc.Model(
    transition=lambda x, z, p: p.rho * x + 0.5 * z,
    transition_log_density=lambda x, previous, p: fc.logpdf.normal(x, p.rho * previous, 0.5),
    log_density=lambda x, y: fc.logpdf.normal(y, x, 0.7),
    sample=lambda x, rng: x + rng.normal(0.0, 0.7),
    initial=stats.norm(),
    params={"rho": 0.9},
)
IMAGED = fc.Model(
    diffusion=0.3,
    common_diffusion=lambda x, u: 0.2 * u,
    sensor=lambda x, u: 10 * np.exp(-5 * (x - u) ** 2),
    initial=0.0,
    cells=fc.Cells.grid((-1, 1), 10),
)
PUSH = {"push": ([0.0, 0.33], [0.5, -0.5])}


@cache
def path():
    return fc.simulate(CLASSICAL, 2.0, 1 / 64, seed=1).observations


@cache
def samples():
    return fc.simulate(SAMPLED, 30, seed=1).observations


def planar_path():
    increments = np.random.default_rng(1).normal(0, 0.3, (20, 2))
    increments[3, 0] = increments[7] = np.nan
    return fc.Observations.from_increments(increments, dt=0.1)


def filtered(name, model, data, n=N, **options):
    RUNS[name] = lambda: fc.run_filter(model, data(), n, seed=2, **options)


def coarse():
    return path().coarsen(8)


filtered("path", MEAN_FIELD, path, ess_threshold=0.95)
filtered("path_never_resampled", MEAN_FIELD, path, resample=None)
filtered("path_bridged", MEAN_FIELD, coarse, dt=1 / 32)
filtered("path_substeps", CLASSICAL, coarse, dt=1 / 32)
filtered("path_planar", PLANAR, planar_path, inputs=PUSH, dt=0.1)
filtered("path_jitter", PLANAR, planar_path, inputs=PUSH, dt=0.05, jitter=0.3)
filtered("samples_jitter", SAMPLED, samples, jitter=True)
for method in ("systematic", "stratified", "multinomial", "residual"):
    filtered(f"samples_{method}", SAMPLED, samples, resample=method)
for scheme in ("picard", "trapezoid", "order1.5", "order2"):
    filtered(f"scheme_{scheme}", CLASSICAL, coarse, dt=1 / 32, scheme=scheme)
for name, term in {
    "variance": fc.Variance(lambda x: x * x),
    "unweighted": fc.Mean(weighted=False),
    "quantile": fc.Quantile(0.3),
    "rank": fc.Rank(),
    "wasserstein": fc.Wasserstein(fc.Cloud([-1.0, 1.0])),
    "interaction": fc.Interaction(lambda x, other: np.tanh(other - x)),
    "convolution": fc.Convolution(lambda r: -r * np.exp(-(r**2))),
    "conditional": fc.ConditionalMean(lambda x: x * x, given=lambda x: x),
    "functional": fc.Functional(lambda w: np.sum(w * w)),
}.items():
    RUNS[f"term_{name}"] = lambda term=term, name=name: fc.simulate(
        fc.Model(
            drift=lambda x, m: 0.3 * m.term - x,
            diffusion=0.5,
            sensor=lambda x: 2 * x,
            initial=stats.norm(),
            measure={"term": term},
        ),
        0.5,
        0.05,
        n_particles=700 if name == "interaction" else N,
        resample=None if name == "unweighted" else "systematic",
        seed=3,
    )


@run
def after_step_and_reset():
    model = fc.Model(
        drift=lambda x: (1 - x[0], x[0]),
        diffusion=(0.5, 0.0),
        after_step=lambda x, previous, z: (abs(x[0]) + 0.01 * z[0], max(x[1], previous[1])),
        log_density=lambda x, y: fc.logpdf.poisson(y, 5 * x[1] + 0.1),
        sample=lambda x, rng: rng.poisson(5 * x[1] + 0.1),
        reset=1,
        initial=(1.0, 0.0),
    )
    truth = fc.simulate(model, dt=0.1, times=np.arange(1.0, 9.0), seed=1)
    record = {"covariance": fc.Covariance()}
    return truth, fc.run_filter(model, truth.observations, N, dt=0.1, seed=2, record=record)


@run
def density_that_reads_m():
    model = fc.Model(
        diffusion=0.5,
        log_density=lambda x, y, m: fc.logpdf.normal(y, x + m.mean, 1.0),
        initial=0.0,
        measure={"mean": fc.Mean()},
    )
    return fc.run_filter(model, samples(), N, dt=0.5, seed=2)


@run
def packs():
    model = fc.Model(
        drift=lambda x: np.roll(x, 1) - x,
        diffusion=np.full(6, 0.4),
        sensor=lambda x: x[0],
        initial=np.arange(6.0) / 6,
    )
    return fc.run_filter(model, path(), N, seed=2)


@run
def cells():
    truth = fc.simulate(IMAGED, 0.5, 0.05, seed=1)
    frames = truth.observations.increments.copy()
    frames[2:5, :3] = np.nan
    data = fc.Observations.from_increments(frames, dt=0.05)
    return truth, fc.run_filter(IMAGED, data, N, seed=2)


@run
def simulations():
    return (
        fc.simulate(MEAN_FIELD, 1.0, 0.02, seed=1),
        fc.simulate(PLANAR, 1.0, 0.05, inputs=PUSH, seed=1),
    )


@run
def pieces_and_checkpoint():
    live = fc.Filter(SAMPLED, N, seed=2)
    live.update(fc.Observations.from_samples(samples().rows[:10], np.arange(10.0)))
    with tempfile.TemporaryDirectory() as folder:
        live.save(Path(folder, "saved.npz"))
        live = fc.Filter.load(Path(folder, "saved.npz"), SAMPLED)
    later = fc.Observations.from_samples(samples().rows[10:20], np.arange(10.0, 20.0))
    return live.update(later), live.forecast([21.0, 25.0])


@run
def many():
    models = [MEAN_FIELD.with_params(theta=theta) for theta in (0.5, 2.0)]
    return fc.run_many((m, path(), 100, {"seed": seed}) for m in models for seed in range(20))


@run
def embedded():
    compiled = MEAN_FIELD.compile(dt=0.01)
    state = compiled.start(N, seed=1)
    for k, increment in enumerate(path().increments[:20], 1):
        state.params.theta = 1 + state.mean
        compiled.step(state, k / 64, increment)
    return state.mean, state.log_likelihood, compiled.particles(state), compiled.weights(state)


@run
def smoothing():
    return (
        fc.smooth(SAMPLED, samples(), N, seed=1),
        fc.smooth(SAMPLED, samples(), N, lag=3, seed=1),
        fc.smooth(MEAN_FIELD, coarse(), 2000, dt=1 / 16, seed=1),
        fc.smooth(PLANAR, planar_path(), 2000, inputs=PUSH, dt=0.1, seed=1),
    )


@run
def checks():
    return (
        fc.innovations(SAMPLED, samples(), N, seed=1),
        fc.innovations(CLASSICAL, coarse(), N, dt=1 / 32, seed=1),
        fc.standard_errors(SAMPLED, samples(), 500, seed=1),
    )


@run
def fitting():
    return fc.fit(SAMPLED, samples(), 200, {"rho": (0.0, 1.0)}, seed=1).params


@run
def studies():
    in_step = fc.studies.convergence_in_step(MEAN_FIELD, path(), 50, dt=[1 / 8, 1 / 16], seed=1)
    in_particles = fc.studies.convergence_in_particles(MEAN_FIELD, coarse(), [8, 16], seed=1)
    return in_step.history["gap"], in_particles.history["w1"]


@run
def leading_error():
    return fc.studies.leading_error(CLASSICAL, coarse(), N, f=np.sin, seed=2, ess_threshold=0.95)


def on_ranks():
    from mpi4py import MPI

    record = {"median": fc.Quantile(0.5)}
    options = {"seed": 2, "comm": MPI.COMM_WORLD, "ess_threshold": 0.9, "record": record}
    results = [
        fc.run_filter(MEAN_FIELD, path(), N, **options),
        fc.run_filter(SAMPLED, samples(), N, jitter=0.2, resample="residual", **options),
    ]
    if MPI.COMM_WORLD.rank == 0:
        print(digest(results))


@run
def mpi():
    mpiexec = Path(sysconfig.get_path("scripts"), "mpiexec")
    command = [mpiexec, "-n", "2", sys.executable, "-m", "mpi4py", __file__, "--on-ranks"]
    return np.frombuffer(subprocess.run(command, capture_output=True, check=True).stdout, np.uint8)


if __name__ == "__main__":
    warnings.simplefilter("ignore", fc.DegeneracyWarning)
    if sys.argv[1:] == ["--on-ranks"]:
        on_ranks()
    else:
        for name, job in RUNS.items():
            if any(word in name for word in sys.argv[1:] or [""]):
                print(f"{name:28}{digest(job())}", flush=True)
