import json
import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fastcmv as fc
from fastcmv._engine.options import Options
from fastcmv._runs import checkpoint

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


@pytest.mark.filterwarnings("ignore::fastcmv.DegeneracyWarning")  # it holds only 50 particles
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


def reloads(tmp_path, saved, given):
    """Before any data, so that nothing is compiled."""
    fc.Filter(build(**saved), 10, dt=0.3, resample=None).save(tmp_path / "filter")
    try:
        return bool(fc.Filter.load(tmp_path / "filter", build(**given)))
    except ValueError as error:
        assert "different model" in str(error)
        return False


def capped(level):
    return lambda x: -min(x, level)


def looked_up(changed):
    table = np.arange(1000.0) + (np.arange(1000) == changed)
    return lambda x: table[int(abs(x)) % 1000]


def doubled_until_large(x):
    while x < 5:  # for ever, if it is not positive
        x *= 2
    return x


@pytest.mark.parametrize(
    ("saved", "given"),
    [
        (lambda x: -x, lambda x: 5 * x),
        (lambda x: -x, lambda x: -1.000001 * x),
        (lambda x: -x, lambda x: 0.0 if 2.30 < x < 2.31 else -x),
        (lambda x: -x, lambda x: -x + np.exp(-((x - 500) ** 2))),
        (lambda x: x if 70 < x < 71 else -x, lambda x: x * x if 70 < x < 71 else -x),
        (lambda x, t: -x * (t < 400), lambda x, t: -x * (t < 401)),
        (lambda x, c: c.u[5] + x, lambda x, c: c.u[5] - x),
        (capped(1e12), capped(2e12)),
        (looked_up(700), looked_up(701)),
        (doubled_until_large, lambda x: 8 * x),
    ],
)
def test_a_changed_function_is_refused_wherever_the_change_lies(tmp_path, saved, given):
    assert reloads(tmp_path, {"drift": saved}, {"drift": saved})
    assert not reloads(tmp_path, {"drift": saved}, {"drift": given})


@pytest.mark.parametrize(
    ("saved", "given"),
    [
        (lambda x: x - 0.3 * x, lambda x: 0.7 * x),
        (lambda x, m: 3 * x - 3 * m.mean, lambda m, x: (x - m.mean) * 3.0),
        (lambda x: np.sin(x / 10) ** 2, lambda x: 1 - np.cos(0.1 * x) * np.cos(0.1 * x)),
        (lambda x: np.roll(np.array([x, -x, x]), 2)[0], lambda x: -x),
        (capped(40), lambda x: -40.0 if x > 40 else -x),
    ],
)
def test_a_tidied_function_is_accepted(tmp_path, saved, given):
    assert reloads(tmp_path, {"drift": saved}, {"drift": given})


@pytest.mark.parametrize(
    ("saved", "given"),
    [
        (fc.Mean(), fc.Mean(lambda x: x * x)),
        (fc.Mean(np.sin), fc.Mean(np.cos)),
        (fc.Mean(), fc.Mean(weighted=False)),
        (fc.Quantile(0.5), fc.Quantile(0.51)),
        (fc.Convolution(lambda r: r), fc.Convolution(lambda r: r, bins=64)),
        (fc.Wasserstein(fc.Cloud([0.0, 1.0])), fc.Wasserstein(fc.Cloud([0.0, 2.0]))),
    ],
)
def test_a_changed_term_is_refused(tmp_path, saved, given):
    assert not reloads(tmp_path, {"measure": {"mean": saved}}, {"measure": {"mean": given}})


def test_functions_are_also_told_apart_once_they_are_compiled(tmp_path):
    half_way().save(tmp_path / "filter")
    tidied = build(drift=lambda c, m, p, x: c.u + m.mean / 2 - x * p.theta)
    assert fc.Filter.load(tmp_path / "filter", tidied).seed == 5
    changed = build(drift=lambda x, m, p, c: -p.theta * min(x, 99.0) + 0.5 * m.mean + c.u)
    with pytest.raises(ValueError, match=r"different model.*drift"):
        fc.Filter.load(tmp_path / "filter", changed)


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


@pytest.mark.slow
def test_no_flipped_bit_in_the_layout_of_a_long_member_is_missed(tmp_path):
    """zipfile reads a short member whole, and so checks its CRC by chance."""
    path = tmp_path / "filter"
    half_way(ess_threshold=0.1).save(path)
    whole = path.read_bytes()
    expected = checkpoint.read(path).snapshot
    starts = [found.start() for found in re.finditer(b"\x93NUMPY", whole)]
    places = [at for start in starts[1:] for at in range(start - 60, start + 80)]
    for at in [*places, *range(whole.index(b"PK\x01\x02"), len(whole))]:
        for bit in range(8):
            path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :])
            try:
                found = checkpoint.read(path).snapshot
            except ValueError as error:
                assert "damaged" in str(error)
            else:
                assert np.array_equal(found.x, expected.x)
                assert np.array_equal(found.log_weights, expected.log_weights)


def test_what_features_keep_and_every_option_go_through_the_file(tmp_path):
    path = tmp_path / "filter"
    half_way().save(path)
    saved = checkpoint.read(path)
    assert saved.options.keys() == {field.name for field in fields(Options)} ^ {"record", "seed"}
    attached = {"params.a": np.arange(6000.0).reshape(2, 3000).T, "x": np.ones((3000, 1))}
    snapshot = saved.snapshot._replace(attached=attached, memory={"level": [0.1, -np.inf]})
    checkpoint.write(path, saved._replace(snapshot=snapshot))
    np.testing.assert_equal(checkpoint.read(path).snapshot._asdict(), snapshot._asdict())


def test_version_1_migrates_to_the_header_of_today(tmp_path):
    half_way(50, ess_threshold=0.2).save(tmp_path / "filter")
    with np.load(VERSION_1) as old, np.load(tmp_path / "filter") as new:
        migrated = checkpoint.migrate_version_1(json.loads(old["header"].tobytes()))
        today = json.loads(new["header"].tobytes())
    assert migrated.keys() == today.keys()
    assert migrated["snapshot"].keys() == today["snapshot"].keys()
    assert (migrated["version"], migrated["arrays"]) == (2, ["x", "log_weights"])


def test_a_save_keeps_the_mode_of_the_file(tmp_path):
    path = tmp_path / "filter"
    path.touch(0o640)
    half_way().save(path)
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_killed_save_leaves_the_previous_file_and_the_next_save_tidies_up(tmp_path):
    path = tmp_path / "filter[1]"
    half_way().save(path)
    before = path.read_bytes()
    script = (
        "import os, sys, fastcmv as fc\n"
        "os.fsync = lambda file: os._exit(9)\n"
        "fc.Filter(fc.Model(initial=0.0), 10).save(sys.argv[1])\n"
    )
    done = subprocess.run([sys.executable, "-c", script, path], cwd=Path(fc.__file__).parents[1])
    assert (done.returncode, path.read_bytes()) == (9, before)
    assert len(list(tmp_path.iterdir())) == 2
    half_way().save(path)
    assert list(tmp_path.iterdir()) == [path]


def test_of_two_saves_at_once_the_later_stands(tmp_path):
    path = tmp_path / "filter"

    def interrupted(array):
        half_way(60).save(path)
        return [array]

    checkpoint.write(path, checkpoint.read(VERSION_1), interrupted)
    assert len(fc.Filter.load(path, build()).cloud.x) == 60
    assert list(tmp_path.iterdir()) == [path]
