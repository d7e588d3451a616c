"""Business days, one step a row, and daily maps where the clocks change."""

import datetime
import itertools
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastcmv as fc
from fastcmv._data.inputs import Inputs
from fastcmv._data.schedule import Clock, blank, plan

samples = fc.Observations.from_samples
EASTER = pd.offsets.CustomBusinessDay(holidays=["2024-03-29", "2024-04-01"])
SESSIONS = pd.date_range("2024-03-27", periods=6, freq=EASTER)
SUMMING = fc.Model(
    transition=lambda x, c: x + c.u, initial=0.0, log_density=lambda x, y: -0.5 * (y - x) ** 2
)


def planned(observations, clock=None, inputs=None):
    """The schedule of a daily map, and its clock as a checkpoint gives it back."""
    schedule, clock = plan(observations, clock, dt=1, discrete=True, inputs=Inputs.of(inputs))
    return schedule, Clock.from_json(clock.to_json())


def zeros(dates, time_unit, **options):
    return samples(np.zeros(len(dates)), dates, time_unit=time_unit, **options)


def check_inputs_at_rows(dates, time_unit, u, cuts=()):
    """Each row has the last value of ``u`` at or before its date, however the rows are cut."""
    clock = None
    times = []
    seen = []
    for first, stop in itertools.pairwise([0, *cuts, len(dates)]):
        schedule, clock = planned(zeros(dates[first:stop], time_unit), clock, None if first else u)
        times.extend(schedule.times)
        seen.extend(schedule.inputs[schedule.segments[1:], 0])
    assert seen == [u[u.index <= date].iloc[-1] for date in dates]
    return times


def counting(dates):
    return pd.Series(np.arange(len(dates)), dates, name="u")


@pytest.mark.parametrize(
    ("time_unit", "times"),
    [
        ("1B", [0, 1, 4, 5, 6, 7]),
        (pd.offsets.BDay(2), [0, 0.5, 2, 2.5, 3, 3.5]),
        (SESSIONS.freq, range(6)),
        (SESSIONS.freqstr, range(6)),
        ("row", range(6)),
    ],
)
def test_sessions_around_easter(time_unit, times):
    observations = zeros(SESSIONS, time_unit)
    assert_array_equal(observations.times, times)
    assert observations.index.equals(SESSIONS)


@given(st.integers(-40, 40), st.sets(st.integers(0, 59), min_size=1), st.sampled_from([0, 16]))
def test_business_days_are_counted_as_pandas_lists_them(start, kept, hour):
    week = pd.offsets.CustomBusinessDay(weekmask="Sun Mon Tue Wed", holidays=["1969-12-29"])
    days = pd.date_range(pd.Timestamp(start, unit="D"), periods=60, freq=week)
    kept = np.array(sorted(kept))
    dates = (days[kept] + pd.Timedelta(hours=hour)).tz_localize("Asia/Tokyo")
    assert_array_equal(zeros(dates, week).times, kept - kept[0])


def test_business_time_within_a_day_and_from_a_holiday():
    dates = pd.to_datetime(["2024-01-05 18:00", "2024-01-08 06:00"])
    assert_array_equal(zeros(dates, "B").times, [0, 0.5])
    assert_array_equal(zeros(dates[1:], "B", t0="2024-01-06 15:00").times, [0.25])


@pytest.mark.parametrize("time_unit", ["1B", EASTER, "row"])
@pytest.mark.parametrize("cuts", [(), (2,), range(1, 6)])
@pytest.mark.parametrize("freq", ["D", "7h"])
def test_inputs_on_days_that_are_not_counted(time_unit, cuts, freq):
    u = counting(pd.date_range("2024-03-20", "2024-04-20", freq=freq))
    times = check_inputs_at_rows(SESSIONS, time_unit, u, cuts)
    assert_array_equal(times, zeros(SESSIONS, time_unit).times)


@pytest.mark.parametrize("time_unit", [EASTER, "row"])
def test_a_filter_keeps_its_calendar_in_a_checkpoint_and_a_forecast(time_unit, tmp_path):
    days = pd.date_range("2024-03-27", "2024-04-09")
    live = fc.Filter(SUMMING, 4, seed=1)
    live.update(zeros(SESSIONS[:2], time_unit), inputs=pd.Series(days.day, days, name="u"))
    live.save(tmp_path / "saved")
    live = fc.Filter.load(tmp_path / "saved", SUMMING)
    later = live.update(zeros(SESSIONS[2:4], time_unit)).to_pandas()
    ahead = live.forecast(SESSIONS[4:], quantiles=None).to_pandas()
    table = pd.concat([later, ahead])
    assert table.index.equals(SESSIONS[2:])
    assert_allclose(table["mean"], np.cumsum([27, 28, 2, 3, 4])[1:])


def test_later_inputs_replace_those_that_wait_for_their_rows():
    _, clock = planned(zeros(SESSIONS[:1], "row"), inputs=counting(SESSIONS))
    _, clock = planned(zeros(SESSIONS[1:2], "row"), clock, {"u": (SESSIONS[4:5], [40])})
    schedule, _ = planned(zeros(SESSIONS[2:], "row"), clock)
    assert_array_equal(schedule.inputs[:, 0], [1, 2, 3, 40, 40])
    with pytest.raises(ValueError, match="give the rows their dates"):
        planned(samples([0]), clock)


def test_paths_and_increments_by_row():
    y = counting(SESSIONS) ** 2
    _, clock = planned(fc.Observations.from_path(y[:3], time_unit="row"))
    for later in (
        fc.Observations.from_path(y[2:], time_unit="row"),
        fc.Observations.from_path(y[3:], time_unit="row"),
        fc.Observations.from_increments(y.diff()[3:], time_unit="row"),
    ):
        schedule, _ = planned(later, clock)
        assert_array_equal(schedule.times, [3, 4, 5])
        assert_array_equal(schedule.data[:, 0], [5, 7, 9])
        assert schedule.index.equals(SESSIONS[3:])
    assert_array_equal(planned(blank(clock, SESSIONS[4:]), clock)[0].times, [3, 4])


@pytest.mark.parametrize("dates", [SESSIONS, SESSIONS.to_numpy(), SESSIONS.to_period("D")])
@pytest.mark.parametrize("t0", [None, "2024-03-27"])
def test_increments_by_row_with_their_ends_alone(dates, t0):
    increments = fc.Observations.from_increments(np.ones(5), dates[1:], t0=t0, time_unit="row")
    schedule, _ = planned(increments.coarsen(2))
    assert_array_equal(schedule.times, [0, 2, 4, 5])
    assert list(schedule.index[1:]) == list(dates[[2, 4, 5]])
    assert schedule.index[0] == dates[0] if t0 else pd.isna(schedule.index[0])


def test_rows_with_another_spacing_and_start():
    assert_array_equal(zeros(SESSIONS[:3], "row", dt=0.25, t0=1).times, [1, 1.25, 1.5])


def after(time_unit):
    return planned(zeros(SESSIONS[:3], time_unit))[1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: zeros(pd.date_range("2024-01-05", periods=2), "B"), "row 1 .* is on none"),
        (lambda: blank(after(EASTER), pd.Timestamp("2024-04-06")), "is on none"),
        (lambda: planned(zeros(SESSIONS[:1].shift(2, "D"), "B"), after(EASTER)), "is on none"),
        (lambda: zeros(SESSIONS[[0, 1, 3]], "C"), "which days are holidays"),
        (lambda: zeros(SESSIONS - SESSIONS[0], "B"), "fixed length"),
        (lambda: zeros(SESSIONS[::-1], "row"), "must increase"),
        (lambda: zeros(SESSIONS, "row", t0="2024-01-01"), "t0 is a number"),
        (lambda: planned(zeros(SESSIONS[1:], "row"), after("row")), "back in time"),
        (lambda: blank(after("row"), SESSIONS[2:]), "must lie after"),
        (lambda: planned(zeros(SESSIONS[3:], "1D"), after("row")), "each piece the same"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("zone", "start"),
    [
        ("Europe/Berlin", "2024-10-25"),
        ("dateutil/Europe/Berlin", "2024-10-25 02:30"),  # which comes twice on the 27th
        ("Europe/Berlin", "2024-03-29 02:30"),  # which never comes on the 31st
        ("America/Havana", "2024-11-01"),  # midnight comes twice
        ("America/Santiago", "2024-09-06"),  # midnight never comes
        ("Australia/Lord_Howe", "2024-04-05 01:45"),  # by half an hour
    ],
)
@pytest.mark.parametrize("spacing", ["first pass", "second pass", "24 hours"])
@pytest.mark.parametrize("cuts", [(), (1, 2, 3)])
def test_a_daily_map_across_a_change_of_the_clocks(zone, start, spacing, cuts):
    if spacing == "24 hours":
        days = pd.date_range(start, periods=6, freq="24h", tz=zone)
    else:
        passes = np.full(6, spacing == "first pass")
        days = pd.date_range(start, periods=6).tz_localize(zone, passes, "shift_forward")
    u = counting(pd.date_range(days[0], days[-1], freq="15min"))
    for inputs in (u, u.tz_convert("UTC"), counting(days)):
        assert check_inputs_at_rows(days[[0, 1, 2, 3, 5]], "1D", inputs, cuts) == [0, 1, 2, 3, 5]
    schedule, _ = planned(zeros(days[[0, 3, 5]], "1D"), inputs=counting(days))
    assert schedule.inputs[schedule.edges == 4, 0] == 4  # the step that has no row


def test_a_daily_map_takes_later_pieces_in_any_zone_but_no_part_of_a_day():
    days = pd.date_range("2024-10-26", periods=3, tz="Europe/Berlin")
    _, clock = planned(zeros(days[:1], "1D"))
    assert_array_equal(
        planned(zeros(days[1:].tz_convert("Asia/Tokyo"), "1D"), clock)[0].times, [1, 2]
    )
    with pytest.raises(ValueError, match="not a whole number"):
        planned(zeros(days[1:] + pd.Timedelta("6h"), "1D"), clock)


def test_a_daily_map_takes_dates_with_offsets_and_no_zone():
    days = pd.date_range("2024-10-26", periods=3, tz="Europe/Berlin")
    with_offsets = [datetime.datetime.fromisoformat(day.isoformat()) for day in days]
    _, clock = planned(zeros(with_offsets[:1], "1D"))
    assert_array_equal(planned(zeros(with_offsets[1:], "1D"), clock)[0].times, [1, 2])


def test_the_clock_of_the_first_release_loads():
    days = pd.date_range("2024-10-26", periods=3, tz="Europe/Berlin")
    saved = {
        "kind": "samples",
        "n_channels": 1,
        "columns": None,
        "flat": True,
        "start": 0.0,
        "explicit_t0": False,
        "calendar": ["dates with a time zone", 864e11, False, 1729893600, 1729900800, 0.0, True],
        "time": 0.0,
        "precision": 2.0**-51,
        "n_steps": 0,
        "last": [0.0],
        "grid": None,
        "inputs": [["u", [0.0, 2.0], [5.0, 6.0], 2.0**-51, False]],
    }
    schedule, _ = planned(zeros(days[1:], "1D"), Clock.from_json(json.dumps(saved)))
    assert_array_equal(schedule.times, [1, 2])
    assert_array_equal(schedule.inputs[:, 0], [5, 5, 6])
