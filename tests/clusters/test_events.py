import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastcmv.clusters import Events, distance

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
