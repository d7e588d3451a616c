"""polars, Arrow and xarray objects give what the same data gives in pandas."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

from fastcmv import Observations
from fastcmv._data.inputs import Inputs
from fastcmv._data.schedule import blank, plan

samples = Observations.from_samples
ZONED = pd.date_range("2024-01-01 12:00", periods=3, tz="America/New_York", name="day")
FRAME = pd.DataFrame({"a": pd.array([1, None, 3], "Int64"), "b": [0.5, 1.5, np.nan]})
VALUES = [[1, 0.5], [np.nan, 1.5], [3, np.nan]]

TABLES = [
    pl.from_pandas,
    lambda frame: pl.from_pandas(frame).lazy(),
    pa.Table.from_pandas,
    pa.RecordBatch.from_pandas,
    xr.Dataset.from_dataframe,
]
COLUMNS = [
    pl.Series,
    pa.array,
    lambda column: pa.chunked_array([pa.array(column[:1]), pa.array(column[1:])]),
    lambda column: xr.DataArray(column).drop_vars("day", errors="ignore"),
]


def planned(observations, clock=None, inputs=None):
    return plan(observations, clock, dt=np.inf, discrete=False, inputs=Inputs.of(inputs))


@pytest.mark.parametrize("table", TABLES)
def test_tables_keep_names_and_nulls(table):
    observations = samples(table(FRAME), dt=0.5)
    assert_array_equal(observations.values, VALUES)
    assert observations.columns == ("a", "b")
    swapped, _ = planned(samples(table(FRAME[["b", "a"]])), planned(observations)[1])
    assert_array_equal(swapped.data, VALUES)
    assert_array_equal(swapped.times, [1.5, 2, 2.5])


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("dates", [ZONED, ZONED.tz_localize(None), ZONED.date, ZONED - ZONED[0]])
def test_dates_never_become_a_channel(table, dates):
    with pytest.raises(ValueError, match=r"column 'day'.*dates or durations"):
        samples(table(FRAME.assign(day=dates)))
    with pytest.raises(ValueError, match="dates or durations"):
        Inputs.of(table(pd.DataFrame({"day": dates})))


@pytest.mark.parametrize("column", COLUMNS)
def test_columns_as_data_times_and_forecast_times(column):
    observations = samples(column(FRAME["a"]), column(ZONED), t0="2024-01-01", time_unit="1h")
    assert_array_equal(observations.values, [1, np.nan, 3])
    assert_array_equal(observations.times, [12, 36, 60])
    assert str(observations.index.tz) == "America/New_York"
    clock = planned(observations)[1]
    assert_array_equal(blank(clock, column(ZONED.shift(3))).times, [84, 108, 132])
    from_first = samples([1, 2], ZONED[1:], t0=column(ZONED)[0], time_unit="1h")
    assert_array_equal(from_first.times, [24, 48])
    with pytest.raises(ValueError, match="missing or infinite in row 1"):
        samples([1, 2], column(ZONED[:1].insert(1, pd.NaT)), time_unit="1h")


def test_a_column_without_a_name_names_no_channel():
    assert samples(pl.Series([1.0])).columns is None
    assert samples(pl.Series("y", [1.0])).columns == ("y",)


@pytest.mark.parametrize("table", TABLES)
def test_tables_as_inputs(table):
    inputs = table(pd.DataFrame({"u": [4, 5, 6], "v": [True, False, True]}))
    schedule, clock = planned(samples([0, 0, 0], ZONED, time_unit="1D"), inputs=inputs)
    assert list(clock.input_shapes) == ["u", "v"]
    assert_array_equal(schedule.inputs, [[4, 1], [5, 0], [6, 1]])


def test_inputs_without_an_index_follow_the_rows_or_bring_their_times():
    uneven = samples([0, 0, 0], [0, 0.5, 7])
    for inputs in (pl.Series("u", [4, 5, 6]), {"u": pa.array([4, 5, 6])}):
        assert_array_equal(planned(uneven, inputs=inputs)[0].inputs[:, 0], [4, 5, 6])
    with pytest.raises(ValueError, match="has 2 rows"):
        planned(uneven, inputs=pl.Series("u", [4, 5]))
    timed = xr.DataArray([4, 5], {"time": [0, 3]}, name="u")
    for inputs in (timed, timed.to_dataset(), {"u": (pl.Series([0, 3]), pa.array([4, 5]))}):
        schedule, _ = planned(uneven, inputs=inputs)
        assert_array_equal(schedule.edges, [0, 0.5, 3, 7])
        assert_array_equal(schedule.inputs[:, 0], [4, 4, 5, 5])


def test_xarray_finds_its_time_along_any_axis():
    array = xr.DataArray(VALUES, {"day": ZONED, "site": ["a", "b"]}, ("day", "site"))
    dataset = array.to_dataset("site").assign_coords(height=2.0, run=("day", [7, 8, 9]))
    unindexed = xr.DataArray(VALUES, {"site": ["a", "b"], "when": ("i", ZONED)}, ("i", "site"))
    for data in (array, array.T, dataset, unindexed):
        observations = samples(data, t0="2024-01-01", time_unit="1h")
        assert_array_equal(observations.values, VALUES)
        assert_array_equal(observations.times, [12, 36, 60])
        assert observations.columns == ("a", "b")
    with pytest.raises(ValueError, match="one dimension"):
        samples(array.to_dataset(name="y"))


def test_an_xarray_dimension_without_coordinates_only_numbers_the_rows():
    observations = samples(xr.DataArray(np.transpose(VALUES), dims=("site", "time")), dt=0.5)
    assert_array_equal(observations.values, VALUES)
    assert_array_equal(observations.times, [0, 0.5, 1])


def test_xarray_images():
    images = np.arange(12.0).reshape(3, 2, 2)
    stack = xr.DataArray(images, {"t": [0, 1, 10]}, ("t", "y", "x")).transpose("y", "x", "t")
    observations = Observations.from_path(stack)
    assert_array_equal(observations.values, images.reshape(3, 4))
    assert_array_equal(observations.times, [0, 1, 10])
