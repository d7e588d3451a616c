import datetime
import math
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from fastcmv import Observations

path, increments = Observations.from_path, Observations.from_increments
samples = Observations.from_samples
nan = math.nan
Y = [1, 2, 3]
DAYS = pd.to_datetime(["2021-03-27", "2021-03-28", "2021-03-30"])
BERLIN = DAYS.tz_localize("Europe/Berlin")


def test_a_path_and_its_increments():
    observations = path([1, 3, None, 4, 9], dt=0.5, t0=1)
    assert_array_equal(observations.times, [1, 1.5, 2, 2.5, 3])
    assert_array_equal(observations.increments, [2, nan, nan, 5])
    assert repr(observations) == "Observations(path, 5 times from 1 to 3, 1 missing)"
    for summed in (increments([2, nan, 5], [0, 1, 2, 4]), increments([2, nan, 5], [1, 2, 4], t0=0)):
        assert_array_equal(summed.values, [0, 2, 2, 7])
        assert_array_equal(summed.times, [0, 1, 2, 4])
        assert (summed.kind, len(summed), summed.n_channels) == ("path", 4, 1)


@pytest.mark.parametrize(
    ("options", "times", "t0"),
    [
        ({}, [0, 1, 2], 0),
        ({"t0": -1}, [0, 1, 2], -1),
        ({"dt": 2, "t0": 5}, [5, 7, 9], 5),
        ({"times": [3, 3, 4]}, [3, 3, 4], 3),
        ({"times": [0.3, 1, 2], "t0": 0.1 * 3}, [0.3, 1, 2], 0.3),
    ],
)
@pytest.mark.parametrize("container", [list, pd.Series])
def test_where_samples_fall(options, times, t0, container):
    observations = samples(container(Y), **options)
    assert_array_equal(observations.times, times)
    assert (observations.t0, observations.explicit_t0) == (t0, "t0" in options)


@pytest.mark.parametrize(
    ("dates", "time_unit", "times"),
    [
        *[(DAYS.as_unit(unit), "1D", [0, 1, 3]) for unit in ("s", "ms", "us", "ns")],
        *[
            (DAYS, unit, [0, 2, 6])
            for unit in ("12h", "0.5 days", "720min", pd.offsets.Hour(12), np.timedelta64(12, "h"))
        ],
        (DAYS, datetime.timedelta(hours=12), [0, 2, 6]),
        (DAYS.to_numpy().astype("M8[D]"), "D", [0, 1, 3]),
        (list(DAYS.date), "D", [0, 1, 3]),
        (list(DAYS.to_numpy()), "D", [0, 1, 3]),
        (BERLIN, "1h", [0, 24, 71]),
        (pd.Series(BERLIN), "1h", [0, 24, 71]),
        (list(BERLIN.to_pydatetime()), "1h", [0, 24, 71]),
        ([datetime.datetime.fromisoformat(day.isoformat()) for day in BERLIN], "h", [0, 24, 71]),
        (DAYS - pd.Timestamp("2021-03-26"), "1D", [1, 2, 4]),
        (np.array([1, 2, 5]).astype("m8[ns]") + np.datetime64("2021"), "1ns", [0, 1, 4]),
        (np.array(["1000", "1400", "3000"], "M8[Y]"), "1D", [0, 146097, 5 * 146097]),
        (np.array(["1000", "1400", "3000"], "M8[Y]"), "1Y", [0, 400, 2000]),
        (DAYS.to_period("D"), None, [0, 1, 3]),
        (pd.period_range("1871", periods=3, freq="Y"), None, [0, 1, 2]),
        (pd.period_range("2020-01", periods=3, freq="Q"), "1Y", [0, 0.25, 0.5]),
        (pd.period_range("2020-01", periods=3, freq="W"), None, [0, 1, 2]),
        (pd.period_range("2020-01", periods=3, freq="M"), "1D", [0, 31, 60]),
        (pd.date_range("2021-02", periods=3, freq="ME", tz="Europe/Berlin"), "1M", [0, 1, 2]),
        (pd.to_datetime(["2021-01-30", "2021-02-28", "2021-04-30"]), "month", [0, 1, 3]),
    ],
)
def test_dates(dates, time_unit, times):
    observations = samples(Y, dates, time_unit=time_unit)
    assert_array_equal(observations.times, times)
    days = type(next(iter(dates))) is datetime.date
    assert list(observations.index.date if days else observations.index) == list(dates)


@pytest.mark.parametrize(
    "t0", ["2021-03-26", datetime.date(2021, 3, 26), np.datetime64("2021-03-26")]
)
@pytest.mark.parametrize(
    "dates", [DAYS, DAYS.to_numpy(), DAYS.tz_localize("Asia/Tokyo"), DAYS.to_period("D")]
)
def test_a_date_as_t0(t0, dates):
    assert_array_equal(samples(Y, dates, t0=t0, time_unit="1D").times, [1, 2, 4])
    observations = increments(Y, dates, t0=t0, time_unit="1D")
    assert_array_equal(observations.times, [0, 1, 2, 4])
    assert str(observations.index[0]).startswith("2021-03-26")
    assert observations.index.dtype == dates.dtype


def test_a_frame_gives_times_labels_and_names():
    frame = pd.DataFrame({"a": Y, "b": [0.5, None, 1]}, pd.Index([1871, 1872, 1875], name="year"))
    observations = samples(frame.convert_dtypes())
    assert_array_equal(observations.values, [[1, 0.5], [2, nan], [3, 1]])
    assert_array_equal(observations.times, [1871, 1872, 1875])
    pd.testing.assert_index_equal(observations.index, frame.index)
    assert (observations.columns, samples(frame["a"]).columns) == (("a", "b"), ("a",))
    assert_array_equal(path(pd.Series(Y), dt=0.5).times, [0, 0.5, 1])


def test_observations_are_private_and_frozen():
    y, times = np.arange(3.0), np.arange(3.0)
    observations = path(y, times)
    y[:] = times[:] = 9
    for copy in (observations, pickle.loads(pickle.dumps(observations))):
        assert_array_equal([copy.values, copy.times], [[0, 1, 2]] * 2)
        assert not any(a.flags.writeable for a in (copy.values, copy.times, copy.increments))
        with pytest.raises(AttributeError):
            copy.times = times


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: samples([]), "empty"),
        (lambda: samples(None), "empty"),
        (lambda: samples([[1, 2], [3, -math.inf]]), "infinite in row 1"),
        (lambda: samples(np.zeros((2, 2, 2))), "shape"),
        (lambda: samples(Y, [0, 2, 1]), "row 2.*sort"),
        (lambda: path(Y, [0, 1, 1]), "row 2.*repeats"),
        (lambda: samples(Y, [0, nan, 1]), "missing or infinite in row 1"),
        (lambda: samples(Y, np.ma.array([0, 1, 2], mask=[0, 0, 1])), "row 2"),
        (lambda: samples(Y, DAYS.insert(1, None)[:3], time_unit="D"), "missing.*row 1"),
        (lambda: samples(Y, [None, *DAYS[1:]], time_unit="D"), "missing.*row 0"),
        (lambda: samples(Y, [0, [1, 2], 3]), "times must be one-dimensional"),
        (lambda: samples(Y, [0, 1]), "length 2"),
        (lambda: samples(Y, DAYS[:0], time_unit="D"), "empty"),
        (lambda: increments(Y, [0, 1]), "4 times, or their 3 ends"),
        (lambda: samples(Y, Y, dt=1), "not both"),
        (lambda: samples(pd.Series(Y, DAYS), dt=1), "not both"),
        (lambda: samples(Y, dt=-1), "positive"),
        (lambda: samples(Y, DAYS), "need a time_unit"),
        (lambda: samples(Y, DAYS, time_unit=1), "time_unit must"),
        (lambda: samples(Y, DAYS, time_unit="0D"), "time_unit must"),
        (lambda: samples(Y, DAYS, time_unit="1Y"), "row 1.*365.25D"),
        (lambda: samples(Y, Y, time_unit="1D"), "no dates"),
        (lambda: samples(pd.Series(Y, DAYS.astype(str))), "to_datetime"),
        (lambda: samples(Y, [DAYS[0], BERLIN[1], DAYS[2]], time_unit="D"), "mixes"),
        (lambda: samples(Y, DAYS, t0=0, time_unit="D"), "t0 is a number"),
        (lambda: samples(Y, DAYS, t0=BERLIN[0], time_unit="D"), "time zone"),
        (lambda: samples(Y, DAYS, t0="soon", time_unit="D"), "t0='soon'"),
        (lambda: samples(Y, Y, t0=DAYS[0]), "t0 holds dates"),
        (lambda: samples(Y, Y, t0=2), "t0 must not be later"),
        (lambda: samples(Y, t0=2), "t0 must not be later"),
        (lambda: increments(Y, Y, t0=1), "t0 must come before"),
        (lambda: path(Y, Y, t0=0), "leave out t0"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_arrays_need_no_pandas():
    script = (
        "import sys, numpy as np, fastcmv as fc;"
        "fc.Observations.from_samples([1, None], np.array([1, 2], 'M8[D]'), time_unit='1D');"
        "assert 'pandas' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[1])
