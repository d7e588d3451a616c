import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastcmv.clusters import Events, distance
from fastcmv.clusters._events import EventWindow

FRAME = pd.DataFrame(
    {
        "Origin_Time": [
            "2020-01-02T02:00:00+02:00",
            "2020-01-01T00:00:00.000Z",
            "2020-01-01 12:00",
        ],
        "LAT": [1, 2, 3],
        " Longitude": np.float32([179.5, -179.5, 0]),
        "kind": ["b", "a", "b"],
    },
    index=[7, 8, 9],
)


def test_columns_and_zones_as_agencies_write_them():
    events = Events.from_dataframe(FRAME)
    assert_array_equal(events.times, [1, 0, 0.5])
    assert_array_equal(events.marks, [[1, 179.5], [2, -179.5], [3, 0]])
    assert events.time_of("2020-01-03") == 2
    indexed = FRAME.set_index(events.dates.tz_convert("Asia/Tokyo")).drop(columns="Origin_Time")
    assert_array_equal(Events.from_dataframe(indexed, time_unit="1h").times, [24, 0, 12])


def test_a_column_of_times_comes_before_the_index():
    frame = FRAME.set_index(pd.date_range("2024-01-01", periods=3))
    assert_array_equal(Events.from_dataframe(frame).times, [1, 0, 0.5])


def test_labels_become_positions():
    assert_array_equal(Events.from_dataframe(FRAME, marks="KIND").marks, [1, 0, 1])
    assert_array_equal(Events([1, 2], [30, 10], labels=[10, 20, 30]).marks, [2, 0])
    assert Events([1], pd.Categorical(["y"], ["z", "y"])).labels == ("z", "y")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Events.from_dataframe(FRAME.assign(LAT=[None, 1, None])), "rows 0, 2"),
        (lambda: Events.from_dataframe(FRAME.assign(Origin_Time="soon")), "'soon' in row 0"),
        (lambda: Events.from_dataframe(FRAME.drop(columns="LAT")), "no column 'latitude'"),
        (lambda: Events.from_dataframe(pd.DataFrame({"Time|Lat": ["1|2"]})), "sep="),
        (lambda: Events([1, 2], ["a", None]), "missing, .* row 1"),
        (lambda: Events([1, 2], [1.5, "."]), "real numbers, but has '.' in row 1"),
        (lambda: Events([1, 2], [1, 2, 3]), "each of the 2 times"),
        (lambda: Events([1, np.nan]), "times is missing or infinite in row 1"),
        (lambda: Events([1]).time_of("2020-01-01", "t_end"), "t_end holds dates"),
    ],
)
def test_bad_events_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("file", "sep", "moment", "place", "km", "days", "count"),
    [
        ("usgs-*.csv", ",", "2016-09-03 12:02:44.400", (36.4251, -96.9291), 25, 14, 159),
        ("ingv_*.csv", "|", "2024-05-20 18:10:03.490", (40.827667, 14.138), 5, 1, 47),
    ],
)
def test_published_catalogues(data_folder, file, sep, moment, place, km, days, count):
    events = Events.from_dataframe(pd.read_csv(next(data_folder.glob(file)), sep=sep))
    age = events.times - events.time_of(moment)
    assert np.sum((age > 0) & (age <= days) & (distance(events.marks, place) <= km)) == count


def test_distance_across_the_date_line_and_to_the_antipode():
    assert_allclose(distance((0, 179.5), [(0, -179.5), (0, -0.5)]), 6371 * np.radians([1, 180]))


def test_the_word_now_is_no_time_of_an_event():
    frame = pd.DataFrame({"time": ["2016-09-03", "now"], "lat": [36, 36], "lon": [-97, -97]})
    with pytest.raises(ValueError, match="'now' in row 1"):
        Events.from_dataframe(frame)


DAYS = ["2024-03-01", "2024-03-01", "2024-03-02"]
CLOCKS = ["01:00:00", "13:00:00", "07:00:00"]
MOMENTS = pd.to_datetime([f"{day} {clock}" for day, clock in zip(DAYS, CLOCKS, strict=True)])
MILLISECONDS = MOMENTS.as_unit("ms").astype("int64")


def catalogue(columns, index=None):
    return pd.DataFrame({**columns, "lat": [1, 2, 3], "lon": 4.0}, index=index)


@pytest.mark.parametrize(
    "table", [lambda frame: frame, pl.from_pandas, pa.Table.from_pandas, pd.DataFrame.to_xarray]
)
@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"time": MOMENTS.tz_localize("Asia/Tokyo")}, {}),
        ({"Date": DAYS, "Time UTC": CLOCKS}, {}),
        ({"DATE": MOMENTS.date, "TIME": MOMENTS.time}, {}),
        ({"Date": DAYS, "Time": ["1:00 am", "1:00:00,0 PM", "7:00 AM"]}, {"time": "Date"}),
        ({"Date": DAYS, "Time": ["03:30+02:30", "13:00Z", "01:00 -0600"]}, {"time": "Time"}),
        ({"Date": MOMENTS.normalize(), "Time": MOMENTS - MOMENTS.normalize()}, {}),
        ({"Date": DAYS, "Ora": CLOCKS}, {"time": ["date", "ora"]}),
        ({"Date": DAYS, "Hour": [1, 13, 6], "Min": [0, 0, 59], "Sec": [0, 0, 60]}, {}),
        ({"Year": 2024, "Month": 3, "Day": [1, 1, 2], "Hour": [1, 13, 7]}, {}),
        ({"Year": 2024, "Month": 3, "Day": [1, 1, 2], "Time": CLOCKS}, {}),
        ({"time": MOMENTS, "Local time": ["02:00", "02:00", "02:00"], "date": DAYS}, {}),
        ({"Date": DAYS, "Origin time": CLOCKS, "travel_time": 3.5}, {"time": "Date"}),
        ({"time": [0, 0.5, 1.25], "date": DAYS}, {}),
        ({"time": MILLISECONDS}, {"time_unit": "1D"}),
        ({"time": MILLISECONDS / 1000}, {"time_unit": "1D"}),
        ({"time": MILLISECONDS * 10**6}, {"time_unit": "1D"}),
    ],
)
def test_ways_to_write_the_time(table, columns, options):
    events = Events.from_dataframe(table(catalogue(columns)), **options)
    assert_allclose(events.times, [0, 0.5, 1.25])
    assert_array_equal(events.marks, [[1, 4], [2, 4], [3, 4]])


def test_dates_in_the_index_and_the_time_of_day_in_a_column():
    frame = catalogue({"time": CLOCKS}, index=pd.to_datetime(DAYS))
    assert_allclose(Events.from_dataframe(frame).times, [0, 0.5, 1.25])
    days_alone = Events.from_dataframe(catalogue({"Date": DAYS, "Time": CLOCKS}), time=["Date"])
    assert_array_equal(days_alone.times, [0, 0, 1])


def test_columns_of_other_libraries_keep_their_zone_and_labels():
    events = Events(pl.Series(MOMENTS.tz_localize("Asia/Tokyo")), pa.array("bab"), time_unit="1h")
    assert events.time_of("2024-03-01") == -1
    assert_array_equal(events.marks, [1, 0, 1])


def test_the_window_of_unix_times_may_be_given_in_any_form():
    events = Events(MILLISECONDS, time_unit="1h")
    assert [events.time_of(end) for end in (30, MILLISECONDS[2], "2024-03-02 07:00")] == [30] * 3


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"Date": DAYS, "Ora": CLOCKS}, {}, r"time=\['Date', 'Ora'\]"),
        ({"Date": DAYS, "lifetime": pd.to_timedelta(CLOCKS)}, {}, "may be in"),
        ({"Date": DAYS, "Local time": CLOCKS, "UTC time": CLOCKS}, {}, "may be in"),
        ({"Date": DAYS, "Time": [10000, 130000, 70000]}, {}, "no time of day"),
        ({"Date": DAYS, "Time": ["01:00", None, "07:00"]}, {}, "in row 1"),
        ({"time": [2001.5, 2002.0, 2003.1]}, {"time_unit": "1D"}, "not clearly Unix times"),
        ({"time": [0, 1e8, 2e8]}, {"time_unit": "1D"}, "not clearly Unix times"),
        ({"time": [202403010100, 202403011300, 202403020700]}, {"time_unit": "1D"}, "not clearly"),
    ],
)
def test_unclear_times_are_refused(columns, options, message):
    with pytest.raises(ValueError, match=message):
        Events.from_dataframe(catalogue(columns), **options)


@pytest.mark.parametrize(("start", "n"), [(2000, 400), (2000, 2), (1.7e9, 30), (20, 30), (2, 400)])
def test_a_distant_zero_needs_t_start(start, n):
    events = Events(start + np.random.default_rng(0).uniform(0, 20, n))
    with pytest.raises(ValueError, match="give t_start"):
        EventWindow.of(events, None, None)
    assert EventWindow.of(events, 0, None).start == 0


@pytest.mark.parametrize("n", [1, 5, 30, 400])
def test_times_that_do_start_at_zero_need_no_t_start(n):
    for times in np.random.default_rng(0).uniform(0, 20, (200, n)):
        assert EventWindow.of(Events(times), None, None).start == 0
