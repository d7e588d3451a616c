"""Forms of dates, masks and catalogues that pandas and NumPy treat in their own ways."""

import datetime

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastcmv as fc
from fastcmv._data.numbers import as_floats
from fastcmv._data.times import SINGLE
from fastcmv.clusters import Events

Y = [1.0, 2.0, 3.0]
DAYS = pd.date_range("2024-03-30", periods=3, unit="s")
PARIS = DAYS.tz_localize("Europe/Paris")


def samples(times, time_unit="1D", **options):
    return fc.Observations.from_samples(Y, times, time_unit=time_unit, **options)


def table(observations):
    return fc.Result(*[np.zeros(3)] * 9, 0.0, {}, None, 0, observations.index).to_pandas()


def catalogue(times):
    return Events.from_dataframe(pd.DataFrame({"time": times, "m": 1.0}), marks="m")


def test_arrow_dates_count_as_others_do():
    pa = pytest.importorskip("pyarrow")
    for values, kind, expected in [
        (PARIS, pa.timestamp("us", "Europe/Paris"), [0, 1, 47 / 24]),
        (DAYS, pa.timestamp("ms"), [0, 1, 2]),
        (DAYS.date, pa.date32(), [0, 1, 2]),
        (DAYS.date, pa.date64(), [0, 1, 2]),
        (DAYS - DAYS[0], pa.duration("s"), [0, 1, 2]),
    ]:
        times = pd.Series(values, dtype=pd.ArrowDtype(kind))
        assert_allclose(samples(times).times, expected)
        assert_allclose(catalogue(times).times, expected)
        assert getattr(samples(times).index, "tz", None) or "Paris" not in str(kind)
        times.iloc[1] = None
        with pytest.raises(ValueError, match="missing or infinite in row 1"):
            samples(times)
    ends = pd.Index([1, 2, 3], dtype="int64[pyarrow]")
    assert list(fc.Observations.from_increments(Y, ends, t0=0.5).index) == [0.5, 1, 2, 3]


@pytest.mark.parametrize("dtype", ["Float32", "Sparse[float32]", "category"])
def test_single_precision_shows_through_any_dtype(dtype):
    times = pd.Series(np.float32([0.1, 0.2, 0.3])).astype(dtype)
    assert samples(times, None).timing.precision == SINGLE


@pytest.mark.parametrize(
    "freq", ["Y-JUN", "Q-NOV", "2M", "W-WED", "3D", "h", "s", "ms", "us", "ns"]
)
def test_periods_count_themselves(freq):
    periods = pd.period_range("2024", periods=4, freq=freq)
    assert_array_equal(samples(periods[1:], None, t0=periods[0]).times, [1, 2, 3])


def test_dates_beyond_the_reach_of_nanoseconds():
    years = pd.period_range("0622", periods=4, freq="Y")
    assert fc.Observations.from_increments(Y, years[1:], t0=years[0]).index.equals(years)
    for kind in (datetime.date, datetime.datetime):
        days = [kind(1500, 1, day) for day in (1, 2, 3)]
        assert_array_equal(samples(days, t0="1499-12-31").times, [1, 2, 3])


def test_numpy_units_with_a_multiple():
    quarters = np.array([1, 2, 3], "M8[15m]")
    assert list(table(samples(quarters)).index.minute) == [15, 30, 45]
    found = samples(pd.DatetimeIndex(quarters.astype("M8[s]")), "1min", t0=quarters[0])
    assert_array_equal(found.times, [0, 15, 30])


def test_numpy_dates_as_objects():
    assert_array_equal(samples(np.array(list(DAYS.values), object)).times, [0, 1, 2])


@pytest.mark.parametrize("dtype", ["m8[M]", "m8[Y]", "m8"])
def test_durations_of_no_fixed_length_are_refused(dtype):
    with pytest.raises(ValueError, match="no fixed length"):
        samples(np.arange(3).astype(dtype))


@pytest.mark.parametrize("t0", ["2023-10-29 02:30", "2023-03-26 02:30"])
def test_a_start_that_the_clocks_skip_or_repeat_needs_an_offset(t0):
    with pytest.raises(ValueError, match="offset from UTC"):
        samples(PARIS, t0=t0)
    assert samples(PARIS, t0=f"{t0}+01:00").times[0] > 0


@pytest.mark.parametrize(
    ("ends", "t0"),
    [
        (DAYS, pd.Timestamp("2024-03-29 12:00:00.5")),
        (PARIS, pd.Timestamp("2024-03-29 12:00:00.5", tz="Europe/Paris")),
        (DAYS.to_period("D"), pd.Timestamp("2024-03-29 12:00:00.5")),
        (DAYS - DAYS[0], pd.Timedelta("-1ms")),
    ],
)
def test_a_start_finer_than_the_index_keeps_its_label(ends, t0):
    index = fc.Observations.from_increments(Y, ends, t0=t0, time_unit="1D").index
    assert index[0] == t0
    assert index.dtype.kind in "mM"


def test_renaming_the_index_of_a_table_leaves_the_observations_alone():
    observations = samples(DAYS)
    table(observations).index.name = "day"
    assert observations.index.name is None


def test_masks_count_at_any_depth_and_in_subclasses():
    class Column(np.ma.MaskedArray):
        pass

    assert_array_equal(as_floats([[np.ma.array([1, 9], mask=[0, 1])]], "y"), [[[1, np.nan]]])
    assert_array_equal(as_floats([Column([1, 9], mask=[0, 1])], "y"), [[1, np.nan]])
    with pytest.raises(ValueError, match="NaN"):
        fc.studies.fit_slope([1, 2], np.ma.masked_equal([[1, 2], [1, 9]], 9))


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_a_catalogue_time_without_a_zone_is_utc_after_one_with_an_offset(dtype):
    texts = ["2024-01-01T00:00+06:00", "2024-01-01T00:00", "2024-01-01 06:00 -0600", "2024-01-02"]
    found = catalogue(pd.Series(texts * 20, index=[5] * 80, dtype=dtype))
    assert_array_equal(found.times, [0, 0.25, 0.75, 1.25] * 20)


def test_a_catalogue_indexed_by_periods():
    frame = pd.DataFrame({"m": Y}, index=DAYS.to_period("D"))
    assert_array_equal(Events.from_dataframe(frame, marks="m").times, [0, 1, 2])
