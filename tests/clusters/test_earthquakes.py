import pickle
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad

from fastcmv.clusters import EarthquakeModel, Events, Region, detect, distance, fit, simulate
from fastcmv.clusters._earthquakes import BackgroundMap

FIJI = Region(-20, -18, 179, -179)
TRUTH = {"noise_rate": 1, "start_rate": 0.5, "follow_rate": 20, "width": 10, "delay": 0.1}


def model_of_fiji(**options):
    seeds = Events([0, 1], [[-19, 179.9], [-19.9, -179.1]])
    return EarthquakeModel(seeds, region=FIJI, smoothing=60, params=TRUTH, **options)


def midpoints(region, n):
    """Places on a grid, and the area around each."""
    steps = (np.arange(n) + 0.5) / n
    height = region.north - region.south
    grid = np.meshgrid(region.south + height * steps, region.west + region.span * steps)
    places = np.reshape(grid, (2, -1)).T
    cell = 6371**2 * np.radians(height) * np.radians(region.span) / n**2
    return places, cell * np.cos(np.radians(places[:, 0]))


@pytest.mark.parametrize(
    ("region", "place", "width"),
    [
        (FIJI, (-19.9, -179.05), 15),
        (FIJI, (-19, 180), 5),
        (Region(80, 90, 0, 300), (89, 10), 200),
        (Region(-90, 90, -180, 180), (40, 179), 3000),
    ],
)
def test_share_of_the_kernel_inside_the_region(region, place, width):
    def kernel(km):
        return np.exp(-2 * (6371 * np.sin(km / (2 * 6371)) / width) ** 2)

    reach = min(10 * width, np.pi * 6371)
    whole = quad(lambda km: kernel(km) * 2 * np.pi * 6371 * np.sin(km / 6371), 0, reach)[0]
    places, areas = midpoints(region, 500)
    inside = kernel(distance(places, place)) @ areas
    assert region.kernel_share(np.array([place], float), width) == pytest.approx(
        inside / whole, rel=1e-4
    )


def test_the_background_is_a_density():
    places, areas = midpoints(FIJI, 512)
    assert BackgroundMap(FIJI, places[:900], 20).density(places) @ areas == pytest.approx(1)


def test_fit_recovers_simulated_parameters_and_ignores_the_date_line():
    model = model_of_fiji()
    events = simulate(model, 200, seed=0).events
    bounds = {name: model.bounds[name] for name in ("noise_rate", "follow_rate", "width", "end")}
    found = fit(model.with_params(width=30, follow_rate=5, end=0.5), events, bounds, t_end=200)
    truth = detect(pickle.loads(pickle.dumps(model)), events, t_end=200)
    assert 0 < 2 * (found.log_likelihood - truth.log_likelihood) < 18  # chi-squared, 4 degrees

    moved = Events(events.times, events.marks - np.where(events.marks < -90, -180, 180) * [0, 1])
    here, there = (detect(EarthquakeModel(e, params={"decay": 1}), e) for e in (events, moved))
    assert_allclose(here.membership, there.membership, atol=1e-8)


def test_repeated_locations_stop_at_the_floor():
    places = np.repeat(np.random.default_rng(0).random((12, 2)), 5, axis=0)
    events = Events(np.arange(60.0), places)
    model = EarthquakeModel(events, min_width=0.5)
    found = fit(model, events)
    assert found.params["width"] == pytest.approx(0.5)
    assert found.at_bound["width"] == "lower"
    assert (found.at_bounds, found.evaluations) == (tuple(found.at_bound), found.runs)
    with pytest.raises(ValueError, match="below its floor"):
        fit(model, events, {"width": (0, 1)})
    with pytest.raises(ValueError, match=r"outside Region.* in row 0"):
        detect(model, Events([1], [[50, 50]]))


def test_example(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    events = simulate(model_of_fiji(), 40, seed=1).events
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(events.times, unit="D")
    frame = pd.DataFrame(events.marks, columns=["Latitude", "Longitude"])
    frame = frame.assign(Time=dates, Magnitude=-events.times)[::-1]
    frame.to_csv(tmp_path / "events.txt", sep="|", index=False)
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "earthquakes.py")
    example["main"]([f"{tmp_path}/events.txt", "--last", "80", "--save", f"{tmp_path}/map.png"])
    assert "Of 80 events" in capsys.readouterr().out
    assert (tmp_path / "map.png").stat().st_size


def test_noise_at_rounded_places_is_no_cluster():
    rng = np.random.default_rng(0)
    events = Events(rng.uniform(0, 100, 150), np.round(rng.uniform(30, 30.6, (150, 2)), 1))
    members = []
    for min_width in (None, 0.1):
        model = EarthquakeModel(events, smoothing=np.inf, min_width=min_width)
        members.append(np.mean(detect(fit(model, events).model, events).labels > 0))
    assert members[0] < 0.05 < members[1]


def test_simulated_events_know_when_their_window_starts():
    model = model_of_fiji()
    events = simulate(model, 2010, t_start=2000, seed=0).events
    expected = detect(model, events, t_start=2000).log_likelihood
    assert detect(model, events).log_likelihood == expected
