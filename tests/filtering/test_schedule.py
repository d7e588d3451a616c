import itertools
import math
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st
from numpy.testing import assert_array_equal

from fastcmv import Observations
from fastcmv._data.inputs import Inputs
from fastcmv._data.schedule import Clock, blank, count_steps, plan

path, increments = Observations.from_path, Observations.from_increments
samples = Observations.from_samples
nan = math.nan


def planned(observations, clock=None, dt=math.inf, discrete=False, inputs=None):
    schedule, clock = plan(observations, clock, dt=dt, discrete=discrete, inputs=Inputs.of(inputs))
    for array in (schedule.times, *schedule[2:8]):
        assert array.flags.c_contiguous and array.flags.writeable
    return schedule, clock


def joined(pieces, inputs=(), **options):
    """The pieces' schedules as one, with the clock saved and loaded in between."""
    clock, parts = None, []
    for piece, known in itertools.zip_longest(pieces, inputs):
        schedule, clock = planned(piece, clock, inputs=known, **options)
        clock = Clock.from_json(clock.to_json())
        parts.append(schedule)
    whole = {
        name: np.concatenate([getattr(part, name) for part in parts])
        for name in ("times", "data", "levels", "steps")
    }
    for name in ("edges", "inputs"):
        starts = [getattr(part, name)[:-1] for part in parts]
        whole[name] = np.concatenate([*starts, getattr(parts[-1], name)[-1:]])
    whole["segments"] = np.concatenate([np.diff(part.segments) for part in parts])
    return whole | {"n_steps": clock.n_steps}


def assert_same(a, b):
    for name in a:
        assert_array_equal(a[name], b[name], err_msg=name, strict=True)


def test_a_path():
    schedule, clock = planned(path([1, 3, nan, 4, 9], [0, 1, 1.5, 2, 4]), dt=0.75)
    assert_array_equal(schedule.data[:, 0], [nan, 2, nan, 1, 5])
    assert_array_equal(schedule.levels[:, 0], [1, 3, nan, 4, 9])
    assert_array_equal(schedule.edges, [0, 1, 1.5, 2, 4])
    assert_array_equal(schedule.steps, [2, 1, 1, 3])
    assert_array_equal(schedule.segments, [0, 0, 1, 2, 3, 4])
    assert schedule.inputs.shape == (5, 0)
    assert (clock.time, clock.n_steps, clock.last, clock.explicit_t0) == (4, 7, (9,), False)


def test_samples_with_t0_and_a_repeated_time():
    schedule, clock = planned(samples([5, 6, 7], [1, 1, 3], t0=0), dt=1)
    assert_array_equal(schedule.edges, [0, 1, 3])
    assert_array_equal(schedule.steps, [1, 2])
    assert_array_equal(schedule.segments, [0, 1, 1, 2])
    assert clock.explicit_t0


@pytest.mark.parametrize(
    ("end", "dt", "steps"),
    [
        (0.7, 0.1, 7),
        (0.07, 0.01, 7),
        (0.07, np.float32(0.01), 7),
        (1e-12, 1e-12 / 500, 500),
        (1.000001, 1, 2),
        (1e-300, 1e300, 1),
        (3, math.inf, 1),
        (0, 1, 0),
        (2**32, 1, 2**32),
    ],
)
def test_count_steps(end, dt, steps):
    assert count_steps(0, end, dt) == steps


@given(st.integers(-(10**9), 10**9), st.integers(1, 10**4), st.integers(1, 99), st.integers(-15, 9))
def test_steps_match_exact_arithmetic(start, gap, dt, exponent):
    scale = Fraction(10) ** exponent
    found = count_steps([float(start * scale)], [float((start + gap) * scale)], float(dt * scale))
    assert found.tolist() == [-(-gap // dt)]


@pytest.mark.parametrize(
    "times",
    [
        1.7e9 + 0.1 * np.arange(999),
        np.cumsum(np.full(999, 0.1)),
        np.cumsum(np.full(999, 0.1, np.float32)),
        np.linspace(-49.9, 49.9, 999, dtype=np.float32),
        pd.Index(np.arange(999, dtype=np.float32) / 10),
    ],
)
@pytest.mark.parametrize("discrete", [False, True])
def test_rounding_adds_no_step(times, discrete):
    schedule, _ = planned(samples(np.zeros(999), times), dt=0.1, discrete=discrete)
    assert_array_equal(schedule.steps, np.ones(998))


@pytest.mark.parametrize("dt", [1e-15, 1e-300, 5e-324])
def test_too_many_steps(dt):
    with pytest.raises(ValueError, match=r"2\^32"):
        planned(samples([1, 2]), dt=dt)
    with pytest.raises(ValueError, match=r"2\^32"):
        count_steps(0, 1, dt)


def test_the_limit_counts_earlier_pieces():
    _, clock = planned(samples([1, 2]), dt=2.0**-32)
    with pytest.raises(ValueError, match=r"2\^32"):
        planned(samples([3]), clock)


@pytest.mark.parametrize(
    ("observations", "dt", "discrete", "message"),
    [
        (samples([1]), None, False, "samples need dt"),
        (samples([1]), 0, False, "positive"),
        (samples([1]), nan, False, "positive"),
        (samples([1]), "1h", False, "dt must hold real numbers"),
        (samples([1]), math.inf, True, "finite"),
        (samples([1, 2, 3], [0, 1, 2.5]), None, True, r"row 2\) is not a whole number"),
        (path([1, 2]), None, False, "times= or dt="),
        (increments(pd.Series([1, 2])), None, False, "times= or dt="),
        (increments([1, 2], [1, 2]), None, False, "t0="),
        (path([1, 2], dt=1e-9, t0=1.7e9), None, False, "told apart"),
        ([1, 2], 1, False, "from_samples"),
    ],
)
def test_first_pieces_that_are_refused(observations, dt, discrete, message):
    with pytest.raises(ValueError, match=message):
        planned(observations, dt=dt, discrete=discrete)


Y = np.random.default_rng(0).normal(size=(12, 2))
Y[[3, 7], 0] = Y[8] = nan
T = 0.3 + np.cumsum(np.random.default_rng(1).exponential(0.2, 13))
DATES = pd.date_range("2021-03-26", periods=13, freq="7h", tz="Europe/Berlin")
MONTHS = pd.period_range("1999-11", periods=12, freq="M")
FRAME = pd.DataFrame(Y, columns=["a", "b"])
GRID = {"dt": 0.1, "t0": 0.3}


def at_first(a, **options):
    return {} if a else options


def back(a):
    return max(a - 1, 0)


WAYS = {
    "default": lambda a, b: samples(Y[a:b]),
    "default, t0": lambda a, b: samples(Y[a:b], t0=-2),
    "dt once": lambda a, b: samples(Y[a:b], **at_first(a, **GRID)),
    "dt and t0": lambda a, b: samples(Y[a:b], dt=0.1, t0=(3 + a) / 10),
    "times": lambda a, b: samples(Y[a:b], T[a:b], t0=0),
    "frame": lambda a, b: samples(FRAME[a:b]),
    "frame, renumbered": lambda a, b: samples(FRAME[a:b].reset_index(drop=True)),
    "frame, dt": lambda a, b: samples(FRAME[a:b], dt=0.1),
    "frame, dt once": lambda a, b: samples(FRAME[a:b], **at_first(a, dt=0.1)),
    "frame, reordered": lambda a, b: samples(FRAME[a:b][["b", "a"] if a else ["a", "b"]]),
    "dates": lambda a, b: samples(Y[a:b], DATES[a:b], time_unit="1D"),
    "dates, other zone and unit": lambda a, b: samples(
        Y[a:b],
        DATES[a:b].tz_convert("Asia/Tokyo").as_unit("s") if a else DATES[:b].as_unit("ns"),
        time_unit="1h" if a else "1D",
    ),
    "date t0": lambda a, b: samples(
        Y[a:b], dt=0.25, t0=DATES[0] + a * pd.Timedelta("6h"), time_unit="1D"
    ),
    "periods": lambda a, b: samples(Y[a:b], MONTHS[a:b], time_unit="1Y"),
    "path, dt": lambda a, b: path(Y[a:b], **at_first(a, **GRID)),
    "path, times": lambda a, b: path(Y[a:b], T[a:b]),
    "path, overlap": lambda a, b: path(Y[back(a) : b], T[back(a) : b]),
    "path, overlap by t0": lambda a, b: path(Y[back(a) : b], dt=0.1, t0=back(a) / 10),
    "path, dates": lambda a, b: path(Y[back(a) : b], DATES[back(a) : b], time_unit="1D"),
    "increments, dt": lambda a, b: increments(Y[a:b], **at_first(a, **GRID)),
    "increments, dt and t0": lambda a, b: increments(Y[a:b], dt=0.1, t0=a / 10),
    "increments, frame": lambda a, b: increments(FRAME[a:b], **at_first(a, dt=1)),
    "increments, times": lambda a, b: increments(Y[a:b], T[a : b + 1]),
    "increments, ends": lambda a, b: increments(Y[a:b], T[a:b], **at_first(a, t0=0)),
    "increments, dates": lambda a, b: increments(
        Y[a:b], DATES[a + 1 : b + 1], time_unit="1D", **at_first(a, t0=DATES[0])
    ),
}
CUTS = st.sets(st.integers(1, 11)).map(
    lambda cuts: list(itertools.pairwise([0, *sorted(cuts), 12]))
)


@pytest.mark.parametrize("way", WAYS)
def test_whole_and_in_pieces(way):
    piece = WAYS[way]
    whole = joined([piece(0, 12)], dt=0.03)
    for cuts in (range(13), (0, 4, 9, 12), (0, 1, 8, 11, 12)):
        assert_same(joined([piece(a, b) for a, b in itertools.pairwise(cuts)], dt=0.03), whole)


def test_later_rows_keep_their_labels():
    first, clock = planned(increments([1, 2], DATES[1:3], t0=DATES[0], time_unit="1h"))
    second, clock = planned(increments([3], DATES[3:4], time_unit="1h"), clock)
    third, _ = planned(path([6, 8], DATES[3:5], time_unit="1h"), clock)
    assert first.index.append([second.index, third.index]).equals(DATES[:5])
    assert (third.times.tolist(), third.data.tolist()) == ([28], [[2]])


def test_a_new_spacing_starts_at_the_clock():
    _, clock = planned(samples([1, 2], [0, 2.5]))
    assert_array_equal(planned(samples([3, 4], dt=0.5), clock)[0].times, [3, 3.5])


def test_an_overlap_without_times_warns():
    _, clock = planned(path([0, 2], dt=1))
    with pytest.warns(UserWarning, match="t0=1.0"):
        assert_array_equal(planned(path([2, 3]), clock)[0].data[:, 0], [0, 1])


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (samples([1, 2]), samples([3], [0.5]), "back in time"),
        (path([1, 2], dt=1), path([1, 2], [0.5, 2]), "back in time"),
        (path([1, 2], dt=1), increments([1], [1]), "back in time"),
        (path([1, 2], dt=1), increments([1], [2, 3]), "start them there"),
        (path([1, nan], dt=1), increments([1]), "last Y, which is missing"),
        (path([1, 2], dt=1), path([0, 2], [1, 2]), "last Y seen"),
        (path([1, 2], [0, 1]), path([3]), "no regular spacing"),
        (path([1, 2], dt=1), samples([3]), "one kind"),
        (samples(Y), samples([1, 2]), "1 channels"),
        (samples(FRAME), samples(FRAME.rename(columns=str.upper)), "rename"),
        (samples([1]), samples([1], DATES[:1], time_unit="1D"), "are dates"),
        (samples([1], DATES[:1], time_unit="1D"), samples([1], [4]), "are numbers"),
        (samples([1], DATES[:1], time_unit="1D"), samples([1], MONTHS[:1]), "time zone"),
    ],
)
def test_later_pieces_that_are_refused(first, second, message):
    _, clock = planned(first)
    with pytest.raises(ValueError, match=message):
        planned(second, clock)


def test_a_daily_map_counts_local_days_and_others_elapsed_time():
    days = pd.date_range("2021-03-27", periods=4, tz="Europe/Berlin")
    daily = samples(np.zeros(4), days, time_unit="1D")
    assert_array_equal(planned(daily, dt=None, discrete=True)[0].times, [0, 1, 2, 3])
    assert_array_equal(planned(daily, dt=1 / 24, discrete=True)[0].steps, [24, 23, 24])
    assert_array_equal(planned(daily, dt=1 / 24)[0].steps, [24, 23, 24])


def test_blank():
    _, clock = planned(path(FRAME.set_axis(DATES[:12]), time_unit="7h"))
    for times in (DATES[12:], DATES[12], [12], 12):
        schedule, _ = planned(blank(clock, times), clock)
        assert_array_equal(schedule.edges, [11, 12])
        assert_array_equal(schedule.data, [[nan, nan]], strict=True)
    for times, message in [([11], "after"), ([13, 12], "increase"), ([], "empty")]:
        with pytest.raises(ValueError, match=message):
            blank(clock, times)
    with pytest.raises(ValueError, match="one form"):
        blank(planned(samples([1]))[1], DATES)


def test_the_clock_survives_json():
    _, clock = planned(samples(FRAME, dt=0.1, t0=DATES[0], time_unit="1D"))
    assert Clock.from_json(clock.to_json()) == clock
    for damaged in (clock.to_json()[:-9], "{}", "[]", clock.to_json().replace("n_steps", "x")):
        with pytest.raises(ValueError, match="damaged"):
            Clock.from_json(damaged)


def test_steps_break_at_the_times_of_inputs():
    inputs = {"u": ([-1, 0.25, 1, 9], [1, 2, 3, 4]), "k": 7, "v": [[0, 1], [2, 3], [4, 5]]}
    schedule, clock = planned(samples([1, 2, 3]), dt=0.5, inputs=inputs)
    assert_array_equal(schedule.edges, [0, 0.25, 1, 2])
    assert_array_equal(schedule.steps, [1, 2, 2])
    assert_array_equal(schedule.segments, [0, 0, 2, 3])
    assert_array_equal(schedule.inputs, [[1, 7, 0, 1], [2, 7, 0, 1], [3, 7, 2, 3], [3, 7, 4, 5]])
    later, _ = planned(samples([4], [10]), clock, inputs={"k": 8})
    assert_array_equal(later.inputs, [[3, 8, 4, 5], [4, 8, 4, 5], [4, 8, 4, 5]])


@pytest.mark.parametrize(
    "times",
    [np.arange(999) / 10, np.cumsum([0] + [0.1] * 998), np.arange(999, dtype=np.float32) / 10],
)
def test_inputs_a_rounding_away_break_nothing(times):
    schedule, _ = planned(samples(np.zeros(999), dt=0.1), inputs={"u": (times, np.arange(999))})
    assert_array_equal(schedule.inputs[:, 0], np.arange(999))


def test_a_map_reads_the_input_at_the_start_of_each_step():
    inputs = {"u": ([0, 1.2, 1.7, 3, 4.5], [1, 2, 3, 4, 5])}
    schedule, _ = planned(samples([1, 2], [0, 5]), dt=None, discrete=True, inputs=inputs)
    assert_array_equal(schedule.edges, [0, 2, 3, 5])
    assert_array_equal(schedule.steps, [2, 1, 2])
    assert_array_equal(schedule.inputs[:, 0], [1, 3, 4, 5])


TICKS = st.sets(st.integers(1, 130)).map(lambda ticks: np.array([0, *sorted(ticks)]))


@given(CUTS, TICKS, TICKS, st.booleans(), st.booleans())
def test_inputs_match_a_naive_lookup_whole_and_in_pieces(cuts, u, v, discrete, repeat):
    inputs = {"u": (u / 100, u), "v": (v * 0.01, v)}
    options = {"dt": 0.05, "discrete": discrete}
    whole = joined([samples(Y, dt=0.1)], [inputs], **options)
    pieces = [samples(Y[a:b], dt=0.1) for a, b in cuts]
    assert_same(joined(pieces, [inputs] * (len(cuts) if repeat else 1), **options), whole)
    changes = {-(-tick // 5) * 5 if discrete else tick for tick in (*u, *v) if tick < 110}
    edges = sorted(changes | set(range(0, 111, 10)))
    np.testing.assert_allclose(whole["edges"] * 100, edges)
    assert whole["steps"].tolist() == [-(-gap // 5) for gap in np.diff(edges)]
    assert whole["inputs"].tolist() == [[u[u <= e].max(), v[v <= e].max()] for e in edges]


@given(CUTS.filter(lambda cuts: cuts[0][1] > 1))
def test_inputs_by_row_and_by_gap_in_pieces(cuts):
    u = np.arange(12.0)
    whole = joined([path(Y, T[:12])], [{"row": u, "gap": u[:11]}])
    assert_array_equal(whole["inputs"].T, [u, np.minimum(u, 10)])
    inputs = [{"row": u[a:b], "gap": u[back(a) : b - 1]} for a, b in cuts]
    assert_same(joined([path(Y[a:b], T[a:b]) for a, b in cuts], inputs), whole)


def test_dated_and_numbered_inputs():
    dated = samples([1, 2], DATES[[1, 3]], time_unit="1h")
    schedule, _ = planned(dated, inputs=pd.Series(range(13), DATES.tz_convert("UTC"), name="u"))
    assert (schedule.edges.tolist(), schedule.inputs.tolist()) == ([0, 7, 14], [[1], [2], [3]])
    for observations in (dated, samples([1, 2], dt=0.1), samples([1, 2], [0, 1])):
        assert planned(observations, inputs=pd.DataFrame({"u": [5, 6]}))[0].inputs[1] == 6


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"u": ([0.5], [1])}, "no value at the start"),
        ({"u": [1, 2]}, "2 rows"),
        ({"u": [1, 2, 3]}, "two values at one time, in row 1"),
        ({"u": ([0, 2, 1], [1, 2, 3])}, "must increase"),
        ({"u": (DATES, range(13))}, "one form"),
        (pd.DataFrame({"u": [1, 2, 2]}), "only numbers its rows"),
    ],
)
def test_inputs_that_are_refused(inputs, message):
    with pytest.raises(ValueError, match=message):
        planned(samples([1, 2, 3], [0, 4, 4]), inputs=inputs)


@pytest.mark.parametrize("later", [{"v": 1}, {"u": [[1, 2]]}])
def test_later_inputs_keep_their_names_and_shapes(later):
    _, clock = planned(samples([1]), inputs={"u": 1})
    with pytest.raises(ValueError, match="names and shapes"):
        planned(samples([2]), clock, inputs=later)
