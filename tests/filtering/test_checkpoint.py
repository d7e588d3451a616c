import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fastcmv as fc

VERSION_1 = Path(__file__).with_name("checkpoint_v1.npz")
DAYS = pd.date_range("2024-03-25", periods=20, tz="Europe/London")
SERIES = pd.Series(np.sin(np.arange(20.0)), DAYS, name="level")


def build(**changes):
    parts = {
        "drift": lambda x, m, p, c: -p.theta * x + 0.5 * m.mean + c.u,
        "diffusion": 0.6,
        "log_density": lambda x, y: fc.logpdf.normal(y, x, 0.5),
        "initial": 1.0,
        "measure": {"mean": fc.Mean()},
        "params": {"theta": 1.0},
    }
    return fc.Model(**parts | changes)


def piece(rows):
    return fc.Observations.from_samples(SERIES[rows], time_unit="1D")


def half_way(n=3000, **options):
    live = fc.Filter(build(), n, dt=0.3, seed=5, **options)
    live.update(piece(slice(10)), inputs={"u": 0.2})
    return live


@pytest.mark.parametrize(
    "options", [{}, {"ess_threshold": 1, "jitter": True}, {"ess_threshold": 0.2}]
)
def test_whole_and_across_save_and_load_have_the_same_bits(tmp_path, options):
    whole = fc.run_filter(
        build(), piece(slice(20)), 3000, dt=0.3, seed=5, inputs={"u": 0.2}, **options
    )
    half_way(**options).save(tmp_path / "filter")
    rest = fc.Filter.load(tmp_path / "filter", build()).update(piece(slice(10, 20)))
    pd.testing.assert_frame_equal(rest.to_pandas(), whole.to_pandas()[10:], check_exact=True)
    np.testing.assert_array_equal(rest.final.x, whole.final.x)
    assert rest.log_likelihood == whole.log_likelihood
    assert [each.name for each in tmp_path.iterdir()] == ["filter"]


def test_a_filter_without_data_saves_too(tmp_path):
    fc.Filter(build(), 3000, dt=0.3, seed=5).save(tmp_path / "new")
    live = fc.Filter.load(tmp_path / "new", build())
    live.update(piece(slice(10)), inputs={"u": 0.2})
    assert live.log_likelihood == half_way().log_likelihood


def test_changed_parameters_come_back(tmp_path):
    live = half_way()
    live.set_params(theta=2.5)
    live.save(tmp_path / "filter")
    loaded = fc.Filter.load(tmp_path / "filter", build())
    assert loaded.model.params["theta"] == 2.5
    assert (
        loaded.update(piece(slice(10, 20))).mean[-1] == live.update(piece(slice(10, 20))).mean[-1]
    )


def test_the_version_1_file_still_opens_whole():
    live = fc.Filter.load(VERSION_1, build())
    with np.load(VERSION_1) as stored:
        np.testing.assert_array_equal(live.cloud.x, stored["x"])
        expected = fc.Cloud(stored["x"], log_weights=stored["log_weights"]).weights
    np.testing.assert_allclose(live.cloud.weights, expected, rtol=1e-13)
    assert (live.seed, live.time) == (5, 9 - 1 / 24)  # the clocks went forward
    assert live.log_likelihood == pytest.approx(-11.476992796026028, abs=1e-9)
    assert live.update(piece(slice(10, 12))).times.tolist() == [10 - 1 / 24, 11 - 1 / 24]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"drift": lambda x, m, p, c: -p.theta * x + 0.6 * m.mean + c.u}, "drift"),
        ({"diffusion": 0.7}, "diffusion"),
        ({"after_step": lambda x: x}, "parts"),
        ({"measure": {"mean": fc.Variance()}}, "measure"),
        ({"params": {"theta": 2.0}}, "theta"),
        ({"params": {"theta": 1.0, "more": 1.0}}, "parameters"),
    ],
)
def test_another_model_is_refused(changes, cause):
    with pytest.raises(ValueError, match=f"different model.*{cause}"):
        fc.Filter.load(VERSION_1, build(**changes))


def test_the_same_function_written_otherwise_is_accepted():
    model = build(drift=lambda c, m, p, x: c.u + m.mean / 2 - x * p.theta)
    assert fc.Filter.load(VERSION_1, model).seed == 5


def test_every_cut_and_flipped_byte_is_refused_or_harmless(tmp_path):
    whole, path = VERSION_1.read_bytes(), tmp_path / "damaged"
    expected = fc.Filter.load(VERSION_1, build()).cloud
    for at in range(0, len(whole), 23):
        path.write_bytes(whole[:at])
        with pytest.raises(ValueError, match="damaged"):
            fc.Filter.load(path, build())
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
        try:
            cloud = fc.Filter.load(path, build()).cloud  # such as a time stamp of the archive
        except ValueError as error:
            assert "damaged" in str(error)
        else:
            assert (cloud.mean, cloud.ess) == (expected.mean, expected.ess)


def test_a_process_killed_during_a_save_leaves_the_previous_file(tmp_path):
    path = tmp_path / "filter"
    half_way().save(path)
    before = path.read_bytes()
    script = (
        "import os, sys, numpy, fastcmv as fc\n"
        "def die(file, **arrays): file.write(b'half'); file.flush(); os._exit(9)\n"
        "numpy.savez = die\n"
        "fc.Filter(fc.Model(initial=0.0), 10).save(sys.argv[1])\n"
    )
    done = subprocess.run([sys.executable, "-c", script, path], cwd=Path(fc.__file__).parents[1])
    assert (done.returncode, path.read_bytes()) == (9, before)
