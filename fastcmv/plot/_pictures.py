"""The pictures, and the styling that they share."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from fastcmv._cloud import Cloud
from fastcmv._data.numbers import as_floats
from fastcmv._numba.arrays import Floats
from fastcmv._result import Result
from fastcmv.plot._series import (
    column,
    data_series,
    find_component,
    recorded_quantiles,
    time_axis,
    true_series,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from fastcmv._runs.simulate import Simulation

_MAX_COLUMNS = 2000  # of a density picture: more than a screen shows
_MAX_DOTS = 2000  # of a cloud in the plane; more are binned


def axes(ax: "Axes | None" = None) -> "Axes":
    """``ax``, or the Axes of a new figure."""
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=(8, 4), layout="constrained")[1]


def styled(style: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """The user's style over the defaults, which matplotlib would refuse under two names."""
    if "linewidth" in style:
        defaults.pop("lw", None)
    return defaults | style


def band(
    ax: "Axes | None", times: Any, mean: ArrayLike, sd: ArrayLike, width: float = 2, **style: Any
) -> "Axes":
    """A line at ``mean``, styled as in ``Axes.plot``, with ``width`` times ``sd`` on each side.

    It draws on ``ax``, or on a new figure.
    """
    ax = axes(ax)
    mean = np.asarray(mean)
    half = width * np.asarray(sd)
    (line,) = ax.plot(times, mean, **style)
    ax.fill_between(times, mean - half, mean + half, color=line.get_color(), alpha=0.25, lw=0)
    return ax


def estimate(
    result: Any,
    ax: "Axes | None" = None,
    *,
    component: int | str = 0,
    truth: Any = None,
    data: Any = None,
    channel: Any = None,
    width: float = 2,
    **style: Any,
) -> "Axes":
    """The mean of one component, in a band of ``width`` standard deviations.

    Args:
        result: anything with ``times``, ``mean`` and ``var``.
        component: its number, or one of the model's ``names``.
        truth: a `Simulation`, or the true state with a row for each time.
        data: `Observations`, or a row for each time. A path is shown as its slope, dY / dt.
        channel: the number or name of the data's column; by default the only one, or ``component``.
        style: for the line, as in ``Axes.plot``.

    It draws on ``ax``, or on a new figure.
    """
    number, name = find_component(result, component, result.mean.ndim == 1)
    mean, var = (column(values, number, "component") for values in (result.mean, result.var))
    true_line = None if truth is None else true_series(result, truth, number)
    seen = None if data is None else data_series(result, data, number, channel)
    columns = getattr(result, "columns", None) or ()
    given = f" given {', '.join(map(str, columns))}" if 0 < len(columns) <= 3 else ""
    label = f"mean ± {width:g} sd{given}"
    ax = band(ax, time_axis(result), mean, np.sqrt(var), width, **styled(style, label=label))
    if true_line is not None:
        ax.plot(*true_line, color="black", lw=1, label="truth")
    if seen is not None:
        _draw_data(ax, *seen, rescale=getattr(data, "kind", None) != "path")
    return _label_axes(ax, result, name)


def ess(result: Result, ax: "Axes | None" = None, **style: Any) -> "Axes":
    """The effective sample size over time, with a mark where the cloud was resampled.

    It draws that of ``result`` on ``ax``, or on a new figure.
    """
    ax = axes(ax)
    times = time_axis(result)
    at = result.resampled
    (line,) = ax.plot(times, result.ess, **styled(style, lw=1))
    if at.any():
        ax.plot(times[at], result.ess[at], "v", ms=4, color=line.get_color(), label="resampled")
    ax.update_datalim([(0, 0)], updatex=False)
    line.sticky_edges.y.append(0)
    return _label_axes(ax, result, "effective sample size")


def density(
    result: Result,
    ax: "Axes | None" = None,
    *,
    record: str | None = None,
    levels: ArrayLike | None = None,
    bins: int = 120,
    **style: Any,
) -> "Axes":
    """The filter's density over time, from a recorded `Quantile` with many levels.

    Args:
        record: its name in ``result.records``, if there are several.
        levels: its levels, unless they are evenly spaced.
        style: as in ``Axes.pcolormesh``.

    It draws on ``ax``, or on a new figure, with ``bins`` cells along the state's axis.
    """
    from matplotlib.colors import PowerNorm

    stride = math.ceil(len(result) / _MAX_COLUMNS)
    quantiles = recorded_quantiles(result, record)[::stride]
    count = quantiles.shape[1]
    levels = (np.arange(count) + 0.5) / count if levels is None else as_floats(levels, "levels")
    if levels.shape != (count,):
        raise ValueError(f"levels must be the record's {count} levels, not of shape {levels.shape}")
    edges = np.histogram_bin_edges(quantiles, bins)
    below = np.array([np.interp(edges, row, levels) for row in quantiles])
    heights = np.diff(below).T / np.diff(edges)[:, None]
    top = np.quantile(heights.max(axis=0), 0.9)  # a point mass at the start would hide the rest
    scale = {} if {"norm", "vmin", "vmax"} & style.keys() else {"norm": PowerNorm(0.6, 0, top)}
    style = styled(style, cmap="Blues", shading="nearest", rasterized=True, **scale)
    ax = axes(ax)
    ax.pcolormesh(time_axis(result)[::stride], (edges[1:] + edges[:-1]) / 2, heights, **style)
    return _label_axes(
        ax, result, result.names[0] if result.names and not result.names[1:] else "x"
    )


def cloud(
    cloud: Cloud,
    ax: "Axes | None" = None,
    *,
    components: Any = None,
    bins: int | None = None,
    **style: Any,
) -> "Axes":
    """The weighted histogram of one component, or two components in the plane.

    ``components`` is a number or a name, or a pair; by default the first two, or the only one.

    It draws ``cloud`` on ``ax``, or on a new figure. By default ``bins`` grows with its effective
    size.
    """
    x = cloud.x.reshape(len(cloud), -1)
    chosen = (
        range(x.shape[1])[:2]
        if components is None
        else np.atleast_1d(np.array(components, object)).tolist()
    )
    if len(chosen) not in (1, 2):
        raise ValueError(f"components must be a number or a pair of numbers, not {components!r}")
    kept = cloud.weights > 1e-6 / len(cloud)  # the rest weigh nothing, and would stretch the axes
    numbers, names = zip(
        *(find_component(cloud, c, cloud.x.ndim == 1) for c in chosen), strict=True
    )
    values = [column(x, number, "components")[kept] for number in numbers]
    weights = cloud.weights[kept]
    # The best number of bins grows as the cube root of the sample size (Rice's rule).
    ax = axes(ax)
    bins = bins or int(np.clip(2 * cloud.ess ** (1 / 3), 10, 200))
    if len(chosen) == 1:
        histogram = np.histogram(values[0], bins, weights=weights, density=True)
        ax.stairs(*histogram, **styled(style, fill=True, alpha=0.7))
    elif len(weights) <= _MAX_DOTS:
        ax.scatter(*values, **styled(style, s=20 * weights / weights.max(), alpha=0.6, lw=0))
    else:
        style = styled(style, cmap="Blues", rasterized=True)
        ax.hist2d(values[0], values[1], bins, weights=weights, density=True, **style)
    ax.set(xlabel=names[0], ylabel=[*names, "density"][1])
    return ax


def simulation(
    simulation: "Simulation",
    ax: "Axes | None" = None,
    *,
    component: int | str = 0,
    channel: int | None = None,
    **style: Any,
) -> "Axes":
    """One component of the true state, with one channel of the samples or of the path Y.

    It draws those of ``simulation`` on ``ax``, or on a new figure.
    """
    number, name = find_component(simulation, component, simulation.signal.ndim == 1)
    signal = column(simulation.signal, number, "component")
    data = simulation.observations
    if channel is None:
        channel = min(number, data.n_channels - 1)
    seen = column(data.values, channel, "channel")
    ax = axes(ax)
    ax.plot(simulation.times, signal, **styled(style, label="truth"))
    if data.kind == "samples":
        _draw_data(ax, data.times, seen, "data")
    else:
        ax.plot(data.times, seen, color="0.5", lw=1, label="Y")
    return _label_axes(ax, simulation, name)


def _draw_data(ax: "Axes", times: Any, values: Floats, label: str, rescale: bool = True) -> None:
    if not rescale:  # the slope of a path is mostly noise
        ax.set_ylim(ax.get_ylim())
    size = 4 if len(values) < 500 else 2
    ax.plot(times, values, ".", color="0.4", ms=size, label=label, zorder=1)


def _label_axes(ax: "Axes", rows: Any, ylabel: str) -> "Axes":
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

    if isinstance(ticks := ax.xaxis.get_major_locator(), AutoDateLocator):
        ax.xaxis.set_major_formatter(ConciseDateFormatter(ticks, ticks.tz))
    name = getattr(getattr(rows, "index", None), "name", None)
    ax.set(xlabel=name or ("t" if time_axis(rows) is rows.times else ""), ylabel=ylabel)
    if ax.get_legend_handles_labels()[0]:
        # The search for the "best" place is slow among many points.
        ax.legend(loc="best" if len(rows.times) <= 10_000 else "upper right", fontsize="small")
    return ax
