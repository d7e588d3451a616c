"""The seams at which features join a run, each tried by a plugin of a few lines."""

from functools import partial

import numba
import numpy as np
import pytest

import fastcmv as fc
from fastcmv._engine.engine import Engine, schedule_data
from fastcmv._engine.options import Options
from fastcmv._measure.particles import read_tiles, write_tiles
from fastcmv._numba.arrays import Integers1
from fastcmv._numba.structs import Struct

N = 1500
MODEL = fc.Model(
    drift=lambda p: p.speed,
    diffusion=1.0,
    log_density=lambda x, y: -0.5 * (y - x) ** 2,
    initial=0.0,
    params={"speed": 2.0},
)
DATA = fc.Observations.from_samples([1.0, 2.5], [1.0, 2.0], t0=0.0)


def loaded_engine(**seams):
    options = Options.checked(MODEL, N, dt=0.5, ess_threshold=1.0)
    data = schedule_data(MODEL, DATA, options, None)
    engine = Engine(MODEL, options, data.layout, 1, **seams)
    engine.load(data.schedule)
    return engine


@numba.njit
def ones(row, worker, source):
    row[:] = 1.0


@numba.njit
def zeros(row, worker, source):
    row[:] = 0.0


def test_a_source_of_normals():
    engine = loaded_engine(plugins=[lambda parts: setattr(parts, "normals", ones)])
    engine.walk(False)
    each_step = 2.0 * 0.5 + np.sqrt(0.5)
    np.testing.assert_allclose(engine.result(None).mean, [2 * each_step, 4 * each_step])


class Note(Struct):
    log: Integers1  # its length so far, and then the marks
    mark: int


@numba.njit
def note(task):
    task.log[0] += 1
    task.log[task.log[0]] = task.mark


@numba.njit
def note_in_run(task, run):
    note(task)


def test_tasks_run_in_their_order():
    log = np.zeros(40, np.int64)
    seams = ["before_step", "after_merge", "at_row", "after_resampling", "after_step"]

    def plugin(parts):
        for mark, seam in enumerate(seams):
            procedure = note if seam == "after_resampling" else note_in_run
            getattr(parts, seam).append(partial(procedure, Note(log=log, mark=mark)))

    loaded_engine(plugins=[plugin]).walk(False)
    gap = ["before_step", "after_step", *seams]
    assert [seams[mark] for mark in log[1 : 1 + log[0]]] == 2 * gap


@pytest.mark.parametrize("own_speeds", [False, True])
def test_parameters_that_vary_by_particle_follow_resampling(own_speeds):
    engine = loaded_engine(
        varying_params=["speed"], plugins=[lambda parts: setattr(parts, "normals", zeros)]
    )
    speeds = np.linspace(0, 3, N) if own_speeds else np.full(N, 2.0)
    if own_speeds:
        write_tiles(engine.particles.current_attached(), 0, speeds)
    engine.walk(False)
    result = engine.result(engine.snapshot(copy=True).cloud())
    kept = read_tiles(engine.particles.current_attached(), N)[:, 0]
    np.testing.assert_allclose(result.final.x, 2 * kept)
    weights = np.exp(-0.5 * (1 - speeds) ** 2)
    assert result.mean[0] == pytest.approx(np.average(speeds, weights=weights))
    assert result.resampled.all() == own_speeds
