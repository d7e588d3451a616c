import dataclasses

import numpy as np
import pandas as pd
import pytest
from matplotlib import dates
from matplotlib.figure import Figure
from scipy import stats

import fastcmv as fc
from fastcmv import plot

MEAN, VAR, SEEN = np.array([0.0, 1, 3, 2]), np.array([1.0, 4, 1, 2.25]), [0.5, np.nan, 3.5, 1]
LEVELS = np.linspace(0.0025, 0.9975, 200)
RESULT = fc.Result(
    times=np.arange(4.0),
    mean=MEAN,
    var=VAR,
    ess=np.array([90.0, 40, 80, 70]),
    resampled=np.array([False, True, False, False]),
    guided=np.zeros(4, bool),
    jittered=np.zeros(4, bool),
    degenerate=np.zeros(4, bool),
    log_mass=np.zeros(4),
    log_likelihood=0.0,
    records={"q": stats.norm.ppf(LEVELS, MEAN[:, None], np.sqrt(VAR)[:, None])},
    final=None,
    seed=0,
)


@pytest.fixture
def ax():
    ax = Figure(figsize=(3, 2), dpi=30).subplots()
    yield ax
    ax.figure.draw_without_rendering()


def test_estimate_draws_the_mean_the_band_the_truth_and_the_data(ax):
    assert plot.estimate(RESULT, ax, truth=MEAN + 1, data=SEEN, linewidth=3) is ax
    np.testing.assert_array_equal([line.get_ydata() for line in ax.lines], [MEAN, MEAN + 1, SEEN])
    corners = {tuple(corner) for corner in ax.collections[0].get_paths()[0].vertices}
    assert corners == {(0, -2), (0, 2), (1, -3), (1, 5), (2, 1), (2, 5), (3, -1), (3, 5)}


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2021-03-27", periods=4, freq="D", tz="Europe/Paris", name="day"),
        pd.period_range("2021-03-27", periods=4, freq="D", name="day"),
    ],
)
def test_the_users_dates_and_column_names(ax, index):
    table = pd.DataFrame({"rain": 0.0, "flow": SEEN}, index)
    data = fc.Observations.from_samples(table, time_unit="1D")
    result = dataclasses.replace(RESULT, index=data.index)
    plot.estimate(result, ax, data=data, channel="flow")
    for line in ax.lines:
        assert dates.num2date(line.get_xydata()[3, 0], getattr(index, "tz", None)).day == 30
    np.testing.assert_array_equal(ax.lines[1].get_ydata(), SEEN)
    assert (ax.get_xlabel(), ax.lines[1].get_label()) == ("day", "flow")
    plot.density(result, plot.ess(result, ax))


def test_a_component_beside_the_slope_of_a_path(ax):
    result = dataclasses.replace(RESULT, mean=np.c_[0 * MEAN, MEAN], var=np.c_[VAR, VAR])
    path = fc.Observations.from_path([[0, 0], [0, 1], [0, 401]], [0, 1, 3])
    plot.estimate(result, ax, component=1, data=path)
    assert ax.lines[0].get_ydata().tolist() == MEAN.tolist() and ax.get_ylim()[1] < 10
    assert ax.lines[1].get_xydata().tolist() == [[1, 1], [3, 200]]


def test_ess_marks_the_resampling(ax):
    assert plot.ess(RESULT, ax).lines[1].get_xydata().tolist() == [[1, 40]]
    assert ax.get_ylim()[0] == 0


def test_density_is_that_of_the_quantiles(ax):
    (mesh,) = plot.density(RESULT, ax).collections
    edges = mesh.get_coordinates()[:, 0, 1]
    exact = stats.norm.pdf((edges[1:] + edges[:-1])[:, None] / 2, MEAN, np.sqrt(VAR))
    assert np.abs(mesh.get_array() - exact).max() < 0.01


def test_clouds_are_weighted(ax):
    x = np.random.default_rng(0).uniform(-4, 4, (200_000, 2))
    cloud = fc.Cloud(x, log_weights=-(x**2).sum(axis=1) / 2)
    heights, edges, _ = plot.cloud(cloud, ax, components=1, bins=30).patches[0].get_data()
    assert np.abs(heights - stats.norm.pdf((edges[1:] + edges[:-1]) / 2)).max() < 0.025
    (mesh,) = plot.cloud(cloud, ax, bins=21).collections
    assert mesh.get_array()[10, 10] == pytest.approx(1 / (2 * np.pi), rel=0.2)
    dots = plot.cloud(fc.Cloud(x[:2], [1, 4]), ax).collections[1]
    assert np.allclose(dots.get_offsets(), x[:2]) and np.allclose(dots.get_sizes(), [5, 20])


def test_simulation_shows_the_state_and_the_path(ax):
    path = fc.Observations.from_increments([1, 2, 3], dt=1)
    truth = fc.Simulation(path.times, MEAN, path, 0, RESULT)
    assert [list(line.get_ydata()) for line in truth.plot(ax).lines] == [list(MEAN), [0, 1, 3, 6]]


@pytest.mark.parametrize(
    ("draw", "options", "message"),
    [
        (plot.estimate, {"component": 1}, "component must be from 0 to 0"),
        (plot.estimate, {"truth": [1, 2]}, "truth needs a row for each of the result's 4 times"),
        (plot.estimate, {"data": SEEN, "channel": "rain"}, "channel must be"),
        (plot.density, {"record": "other"}, r"record=\{.*fc.Quantile"),
        (plot.density, {"levels": [0.5]}, "200 levels"),
    ],
)
def test_bad_arguments(draw, options, message):
    with pytest.raises(ValueError, match=message):
        draw(RESULT, **options)


def test_names_label_tables_and_plots():
    parts = {"diffusion": (1.0, 1.0), "sensor": lambda x: x[0], "initial": (0.0, 5.0)}
    model = fc.Model(**parts, names=("S", "E"))
    truth = fc.simulate(model, 1.0, 0.1, seed=1)
    record = {"q": fc.Quantile([0.1, 0.9]), "cov": fc.Covariance(), "f": fc.Mean(lambda x: x)}
    result = fc.run_filter(model, truth.observations, 100, record=record, seed=1)
    table = result.to_pandas()
    assert {"mean_S", "var_E", "cov_S_E", "f_1"} < set(table)
    assert np.array_equal(table["q_0_E"], result.records["q"][:, 0, 1])
    ax = result.plot(Figure().subplots(), component="E", truth=truth)
    assert ax.get_ylabel() == "E" and np.array_equal(ax.lines[0].get_ydata(), result.mean[:, 1])
    assert truth.plot(Figure().subplots(), component=1).get_ylabel() == "E"
    ax = result.final.plot(Figure().subplots(), components=("E", 0))
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("E", "S")
    with pytest.raises(ValueError, match=r"'I' is not among the model's names \(S, E\)"):
        result.plot(component="I")
    with pytest.raises(fc.ModelError, match="but the state has 2 components"):
        fc.run_filter(fc.Model(**parts, names="S"), truth.observations, 10)
    with pytest.raises(fc.ModelError, match="a different name for each"):
        fc.Model(**parts, names=("S", "S"))
