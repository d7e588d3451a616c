"""Walk the table of docs/combinations.md: what it lists is refused, and all else works.

A feature is a change to one linear-Gaussian problem, so any two of them have Kalman's answer.
"""

import dataclasses
import functools
import itertools
import math
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import fastcmv as fc
from tests.oracles import assert_within_error

ROOT = Path(__file__).parents[1]
N = 600
SEEDS = range(16)
PULL = 0.3  # towards m.mean
COMMON = 0.4
MEMBERS = 4  # of a crowd

# By their names in the table. Two that set one field to different values are alternatives.
FEATURES = {
    "qmc=True": {"qmc": True},
    'method="guided"': {"method": "guided"},
    'method="kalman"': {"method": "kalman"},
    "a given jitter": {"jitter": 0.3},
    "resample=None": {"resample": None, "noise": 0.6, "rate": 1.5},
    'scheme="picard"': {"scheme": "picard"},
    'scheme="trapezoid"': {"scheme": "trapezoid"},
    "automatic guiding": {"method": "auto", "noise": 0.004},
    "automatic jitter": {"method": "auto", "jitter": None, "rate": -1.5, "diffusion": 0.0},
    "automatic steps": {"gap": 0.5, "substeps": None},
    "several steps a gap": {"substeps": 3},
    "a missing Y": {"missing": True},
    "samples": {"samples": True},
    "log_density": {"samples": True, "log_density": True},
    "reset": {"samples": True, "reset": True},
    "cells": {"cells": True},
    "common_diffusion": {"common": True},
    "measure": {"law": "measure"},
    "population": {"law": "population"},
    "crowds": {"law": "population", "common": True},
}


def read_refusals():
    """The reason for each pair in the table."""
    lines = (ROOT / "docs" / "combinations.md").read_text(encoding="utf-8").splitlines()
    reasons = {}
    for line in [line for line in lines if line.startswith("| ")][1:]:
        these, those, reason = line.replace("`", "").strip("| ").split(" | ")[:3]
        for pair in itertools.product(these.split(", "), those.split(", ")):
            reasons[frozenset(pair)] = reason
    return reasons


def are_alternatives(one, other):
    return any(FEATURES[other].get(field, value) != value for field, value in FEATURES[one].items())


REFUSED = read_refusals()
UNGUIDED = ("automatic guiding", "crowds")
SINGLES = [(name,) for name in FEATURES]
PAIRS = [
    pair
    for pair in itertools.combinations(FEATURES, 2)
    if frozenset(pair) not in REFUSED and not are_alternatives(*pair) and pair != UNGUIDED
]


def cases(names):
    return pytest.mark.parametrize("names", names, ids=" + ".join)


# The problem: dX = (−rate X + PULL m.mean) dt + diffusion dW + COMMON dB, and a sensor of X.
# With reset, a second component integrates X over each gap, and the sensor sees that.

DRIFTS = {  # by whether there is a reset, and a law
    (False, False): lambda x, p: -p.rate * x,
    (False, True): lambda x, p, m: -p.rate * x + PULL * m.mean,
    (True, False): lambda x, p: (-p.rate * x[0], x[0] / p.gap),
    (True, True): lambda x, p, m: (-p.rate * x[0] + PULL * m.mean[0], x[0] / p.gap),
}
DIFFUSIONS = {False: lambda p: p.diffusion, True: lambda p: (p.diffusion, 0.0)}
SENSORS = {False: lambda x: x, True: lambda x: x[1]}
LOG_DENSITIES = {
    False: lambda x, y, p: fc.logpdf.normal(y, x, p.noise),
    True: lambda x, y, p: fc.logpdf.normal(y, x[1], p.noise),
}
INITIALS = {
    False: stats.norm(0.5, 1.0),
    True: lambda rng, n: np.column_stack([rng.normal(0.5, 1.0, n), np.zeros(n)]),
}


def sensor_noise(p):
    return p.noise


@functools.cache
def model_of(reset, law, common, cells, log_density):
    parts = {"sensor": SENSORS[reset], "sensor_noise": sensor_noise}
    if log_density:
        parts = {"log_density": LOG_DENSITIES[reset]}
    if law:
        parts[law] = {"mean": fc.Mean()}
    if common:
        parts["common_diffusion"] = (COMMON, 0.0) if reset else COMMON
    if cells:
        parts["cells"] = fc.Cells.grid((0, 1), 1)
    if reset:
        parts["reset"] = [1]
    return fc.Model(
        drift=DRIFTS[reset, bool(law)],
        diffusion=DIFFUSIONS[reset],
        initial=INITIALS[reset],
        params=dict.fromkeys(("rate", "diffusion", "noise", "gap"), 1.0),
        **parts,
    )


X, MEAN, INTEGRAL, Y, START, HISTORY = range(6)  # the state of Kalman's filter


@dataclasses.dataclass(frozen=True)
class Problem:
    rate: float = 1.5
    diffusion: float = 1.0
    noise: float = 0.3
    gap: float = 0.1
    substeps: int | None = 1
    samples: bool = False
    log_density: bool = False
    reset: bool = False
    cells: bool = False
    common: bool = False
    missing: bool = False
    law: str = ""
    qmc: bool = False
    method: str = "auto"
    jitter: float | None = None
    resample: str | None = "systematic"
    scheme: str = "euler"

    @classmethod
    def of(cls, names):
        return cls(**{field: value for name in names for field, value in FEATURES[name].items()})

    @property
    def model(self):
        model = model_of(self.reset, self.law, self.common, self.cells, self.log_density)
        return model.with_params(**{name: getattr(self, name) for name in model.params})

    @property
    def has_crowds(self):
        return self.law == "population" and self.common

    @property
    def weighs_ends(self):
        """Whether the sensor is taken at the ends of a gap only."""
        return self.scheme != "euler" or self.cells

    @property
    def options(self):
        names = ("qmc", "method", "jitter", "resample", "scheme")
        options = {
            name: value
            for name in names
            if (value := getattr(self, name)) != getattr(Problem, name)
        }
        if self.substeps:
            options["dt"] = self.gap / self.substeps
        if self.has_crowds:
            options["n_members"] = MEMBERS
        return options

    @property
    def times(self):
        """A cloud without noise takes a while to drain."""
        gaps = 6 if self.diffusion or not self.substeps else 24
        return self.gap * np.arange(gaps + 1)

    @functools.cache  # noqa: B019
    def observations(self, first=0, stop=None):
        """Of the gaps from ``first`` to ``stop``."""
        times = self.times[first : stop and stop + 1]
        values = self.kalman()["values"][first : stop and stop + 1]
        if self.samples:
            return fc.Observations.from_samples(values[1:], times=times[1:], t0=times[0])
        return fc.Observations.from_path(values[:, None] if self.cells else values, times=times)

    def step(self, dt):
        """The matrix of an Euler step, and that of its normals: W, B and the other members' W."""
        size = HISTORY + len(self.times)
        slope = np.zeros((size, size))
        shocks = np.zeros((size, 3))
        slope[X, X] = slope[MEAN, MEAN] = -self.rate
        slope[[X, MEAN], MEAN] += PULL * bool(self.law)
        slope[INTEGRAL, X] = 1 / self.gap
        slope[Y, X] = not self.weighs_ends
        shocks[X, :2] = self.diffusion, COMMON * self.common
        shocks[Y, 1] = self.noise
        if self.has_crowds:
            own = self.diffusion / MEMBERS
            shocks[MEAN] = own, COMMON, own * math.sqrt(MEMBERS - 1)
        return np.eye(size) + dt * slope, math.sqrt(dt) * shocks

    @functools.cache  # noqa: B019
    def kalman(self, steps_taken=None, data_of=None):
        """The data, drawn from their own law unless ``data_of`` lends them, and the answers."""
        rng = np.random.default_rng(1)
        mean = np.zeros(HISTORY + len(self.times))
        cov = np.diag(mean)
        mean[[X, MEAN, HISTORY]] = 0.5
        cov[np.ix_([X, HISTORY], [X, HISTORY])] = 1.0
        if self.has_crowds:
            cov[MEAN, [X, MEAN, HISTORY]] = cov[[X, HISTORY], MEAN] = 1 / MEMBERS

        def assign(target, sources):
            change = np.eye(len(mean))
            change[target] = 0.0
            change[target, list(sources)] = list(sources.values())
            mean[:] = change @ mean
            cov[:] = change @ cov @ change.T

        values = [0.0]
        log_likelihood = 0.0
        for row in range(1, len(self.times)):
            assign(START, {X: 1.0})
            assign(INTEGRAL, {})
            steps = steps_taken[row - 1] if steps_taken else self.substeps or 16
            flow, shocks = self.step(self.gap / steps)
            for _ in range(steps):
                if self.law == "measure":
                    mean[MEAN] = mean[X]
                mean[:] = flow @ mean
                cov[:] = flow @ cov @ flow.T + shocks @ shocks.T
            if self.weighs_ends:
                at_end = self.gap / 2 * (self.scheme == "trapezoid")
                assign(Y, {Y: 1.0, START: self.gap - at_end, X: at_end})
            assign(HISTORY + row, {X: 1.0})
            if self.missing and row == 2:
                values.append(math.nan)
                continue
            seen = INTEGRAL if self.reset else X if self.samples else Y
            variance = cov[seen, seen] + self.samples * self.noise**2
            drawn = rng.normal(mean[seen], 0.8 * math.sqrt(variance))
            values.append(data_of.kalman()["values"][row] if data_of else drawn)
            log_likelihood += stats.norm.logpdf(values[-1], mean[seen], math.sqrt(variance))
            gain = cov[seen] / variance
            mean += gain * (values[-1] - mean[seen])
            cov -= variance * np.outer(gain, gain)
        return {
            "values": np.array(values),
            "last": np.array([mean[X], cov[X, X], log_likelihood]),
            "smoothed": np.array([mean[HISTORY + 3], cov[HISTORY + 3, HISTORY + 3]]),
        }

    def run(self, seed, **more):
        return fc.run_filter(self.model, self.observations(), N, seed=seed, **self.options, **more)

    def answers(self, seed):
        """Automatic steps depend on the cloud, and Euler's error on them."""
        if self.substeps or self.cells:  # with cells, each particle cuts its own step
            return self.kalman()
        live = fc.Filter(self.model, N, seed=seed, **self.options)
        live.update(self.observations())
        assert live._engine.run.steps.min() > 10
        return self.kalman(tuple(live._engine.run.steps), data_of=self)


def moments(result, row):
    return np.ravel(result.mean[row])[0], np.ravel(result.var[row])[0]


def assert_near(estimates, exact):
    """Means, variances and log-likelihoods, each on a scale where an error of 1 is a disaster."""
    scale = np.array([10 * math.sqrt(exact[0][1]), 10 * exact[0][1], 20.0])[: len(exact[0])]
    assert_within_error(np.subtract(estimates, exact) / scale, 0 * scale)


@functools.cache
def runs(problem):
    return [problem.run(seed) for seed in SEEDS]


# What is refused


@cases(sorted(sorted(pair) for pair in REFUSED if pair <= FEATURES.keys()))
def test_a_listed_pair_is_refused_with_its_reason(names):
    with pytest.raises((ValueError, fc.ModelError), match=re.escape(REFUSED[frozenset(names)])):
        Problem.of(names).run(0)


def posterior_paths(**options):
    problem = Problem()
    priors = {"rate": stats.norm(1.5, 1.0)}
    arguments = problem.model, problem.observations(), N, priors
    return fc.sample_posterior(*arguments, draws=4, tune=4, seed=1, **options).paths


CALLS = {
    "smooth": lambda **options: fc.smooth(Problem().model, Problem().observations(), N, **options),
    "model.compile()": lambda **options: Problem().model.compile(**options),
    "fit": lambda **options: fit_of(Problem(), **options),
    "sample_posterior": posterior_paths,
    "the paths of sample_posterior": posterior_paths,
}
ARGUMENTS = {"comm": {"comm": "a communicator"}, **FEATURES}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the chains are short
@cases(sorted(sorted(pair) for pair in REFUSED if not pair <= FEATURES.keys()))
def test_a_listed_call_is_refused_with_its_reason(names):
    (call,) = CALLS.keys() & names
    (option,) = ARGUMENTS.keys() & names
    with pytest.raises(ValueError, match=re.escape(REFUSED[frozenset(names)])):
        CALLS[call](**ARGUMENTS[option])


def test_crowds_are_not_guided_and_say_that_they_lose_the_law():
    for seed in SEEDS:
        with pytest.warns(fc.DegeneracyWarning, match="lost the law"):
            result = Problem.of(UNGUIDED).run(seed)
        assert not result.guided.any()


# What works


@pytest.mark.slow
def test_the_problems_call_for_their_remedies():
    for other in ("qmc=True", "a missing Y", "automatic steps", "reset", "population"):
        assert runs(Problem.of(["automatic guiding", other]))[0].guided.any()
    for other in ("qmc=True", "a missing Y", "reset", "population"):
        assert runs(Problem.of(["automatic jitter", other]))[0].jittered.any()


def test_qmc_gives_automatic_jitter_children_of_equal_weight():
    problem = Problem.of(["automatic jitter", "qmc=True"])
    live = fc.Filter(problem.model, N, seed=1, **problem.options)
    kinds = set()
    for gap in range(len(problem.times) - 1):
        rows = live.update(problem.observations(gap, gap + 1))
        kinds.add((rows.jittered[-1], np.ptp(live.cloud.weights) == 0))
    assert kinds == {(False, False), (True, True)}


def test_qmc_does_not_blur_more_often_with_a_given_jitter():
    result = Problem(qmc=True, jitter=True).run(1)
    np.testing.assert_array_equal(result.jittered, result.ess < N / 2)


def assert_kalmans(problem, results):
    estimates = [[*moments(result, -1), result.log_likelihood] for result in results]
    assert_near(estimates, [problem.answers(seed)["last"] for seed in SEEDS])


@pytest.mark.slow
@cases(SINGLES + PAIRS)
def test_the_answer_is_kalmans(names):
    problem = Problem.of(names)
    assert_kalmans(problem, runs(problem))


def in_pieces(problem, seed, path):
    """The second piece goes to a filter that is loaded from a checkpoint."""
    live = fc.Filter(problem.model, N, seed=seed, **problem.options)
    live.update(problem.observations(0, 1))
    live.update(problem.observations(1, 4))
    live.save(path)
    return fc.Filter.load(path, problem.model).update(problem.observations(4))


def assert_same_end(result, expected):
    np.testing.assert_array_equal(result.final.x, expected.final.x)
    assert result.log_likelihood == expected.log_likelihood


@pytest.mark.slow
@cases(SINGLES + PAIRS)
def test_pieces_and_checkpoints_give_the_same_bits(names, tmp_path):
    problem = Problem.of(names)
    assert_same_end(in_pieces(problem, 5, tmp_path / "saved"), runs(problem)[5])


@pytest.mark.slow
@cases(SINGLES + PAIRS)
def test_run_many_gives_the_same_bits(names):
    problem = Problem.of(names)
    shared = problem.model, problem.observations(), N
    results = fc.run_many((*shared, problem.options | {"seed": seed}) for seed in SEEDS[:5])
    for result, expected in zip(results, runs(problem), strict=False):
        assert_same_end(result, expected)
        np.testing.assert_array_equal(result.guided, expected.guided)


@pytest.mark.slow
@cases([names for names in SINGLES + PAIRS if "a missing Y" not in names])
def test_a_compiled_model_gives_the_same_bits(names):
    problem = Problem.of(names)
    compiled = problem.model.compile(
        kind="samples" if problem.samples else "path", **problem.options
    )
    state = compiled.start(N, seed=5)
    values = problem.kalman()["values"]
    for t, y in zip(
        problem.times[1:], values[1:] if problem.samples else np.diff(values), strict=True
    ):
        compiled.step(state, t, y)
    expected = runs(problem)[5]
    np.testing.assert_array_equal(state.mean, expected.mean[-1])
    assert state.log_likelihood == expected.log_likelihood
    for flag in ("guided", "jittered", "degenerate"):
        assert state[flag] == getattr(expected, flag)[-1]


@pytest.mark.slow
@pytest.mark.parametrize("lag", [None, 30])
@cases(SINGLES)
def test_smoothing_is_rauch_tung_and_striebels(names, lag):
    problem = Problem.of(names)
    arguments = problem.model, problem.observations(), N
    results = [fc.smooth(*arguments, lag=lag, seed=seed, **problem.options) for seed in SEEDS]
    estimates = [moments(result, 3 - problem.samples) for result in results]
    assert_near(estimates, [problem.answers(seed)["smoothed"] for seed in SEEDS])


def fit_of(problem, **options):
    bounds = {"rate": (-10, 20)}
    return fc.fit(problem.model, problem.observations(), N, bounds, seed=1, **options)


def exact_log_likelihood(problem, rate):
    return dataclasses.replace(problem, rate=rate).kalman(data_of=problem)["last"][2]


RATES = np.linspace(-10, 20, 121)
FITTED = [
    ('method="kalman"', "a missing Y"),
    ('method="guided"', "reset"),
    ("qmc=True", "crowds"),
    ("population", 'scheme="trapezoid"'),
    ("cells", "measure"),
]


@pytest.mark.slow
@cases(FITTED)
def test_a_fit_finds_the_top_of_kalmans_likelihood(names):
    """Within 0.1 of the top, an estimate is off by under half a standard error."""
    problem = Problem.of(names)
    fit = fit_of(problem, **problem.options)
    top = max(exact_log_likelihood(problem, rate) for rate in RATES)
    assert exact_log_likelihood(problem, fit.params["rate"]) > top - 0.1


@pytest.mark.slow
@cases(FITTED)
def test_the_posterior_is_that_of_kalmans_likelihood(names):
    problem = Problem.of(names)
    prior = stats.norm(1.5, 2.0)
    arguments = problem.model, problem.observations(), N, {"rate": prior}
    posterior = fc.sample_posterior(*arguments, draws=100, tune=50, seed=1, **problem.options)
    weights = prior.pdf(RATES) * np.exp([exact_log_likelihood(problem, rate) for rate in RATES])
    draws = posterior.draws["rate"]
    error = draws.std() / math.sqrt(posterior.ess["rate"])
    assert abs(draws.mean() - np.average(RATES, weights=weights)) < 4 * error < 1.2


@pytest.mark.slow
def test_every_feature_on_two_ranks():
    pytest.importorskip("mpi4py")
    mpiexec = Path(sysconfig.get_path("scripts"), "mpiexec")  # from the mpich wheel
    command = [mpiexec, "-n", "2", sys.executable, "-m", "mpi4py", __file__]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "MPIEXEC_TIMEOUT": "400"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=420)
    assert done.returncode == 0, done.stdout + done.stderr


if __name__ == "__main__":  # on each of those ranks
    from mpi4py import MPI

    for names in SINGLES:
        print(names, flush=True)
        problem = Problem.of(names)
        assert_kalmans(problem, [problem.run(seed, comm=MPI.COMM_WORLD) for seed in SEEDS])
