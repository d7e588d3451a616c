"""What every way of detecting clusters gives, and its table and plots."""

import dataclasses
from typing import Any

import numpy as np

from fastcmv._numba.arrays import Floats
from fastcmv.clusters._events import Events, as_rows
from fastcmv.clusters._sphere import Region


@dataclasses.dataclass(frozen=True, eq=False)
class Memberships:
    """Each array has an entry for each event, in the order given.

    ``membership`` is the probability of being in a cluster given all events, and ``filtered`` that
    given the events up to and including this one.
    """

    events: Events
    log_likelihood: float
    membership: Floats
    filtered: Floats

    def to_pandas(self) -> Any:
        """A DataFrame with the index of the catalogue, so that the two can be joined."""
        import pandas as pd

        columns = {name: v for name, v in vars(self).items() if isinstance(v, np.ndarray)}
        return pd.DataFrame(columns, index=self.events.index)

    def plot_map(self, ax: Any = None) -> Any:
        """Draw on ``ax`` the events at their marks, coloured by membership."""
        marks = as_rows(self.events.marks)
        if marks.shape[1] < 2:
            raise ValueError("a map needs marks of two components; use plot_timeline")
        if not self.events.geographic:
            return self._scatter(ax, marks[:, 0], marks[:, 1], xlabel="u[0]", ylabel="u[1]")
        region = Region.around(marks)
        return self._scatter(
            ax,
            region.west + region.east_of_edge(marks[:, 1]),
            marks[:, 0],
            xlabel="longitude",
            ylabel="latitude",
            aspect=1 / np.cos(np.radians(region.south + region.north) / 2),
        )

    def plot_timeline(self, ax: Any = None) -> Any:
        """Draw on ``ax`` the first component of each mark against time, coloured by membership."""
        events = self.events
        dated = events.dates is not None and events.dates.dtype.kind == "M"
        times = events.dates if dated else events.times
        name = "mark"
        if events.geographic:
            name = "latitude"
        ax = self._scatter(ax, times, as_rows(events.marks)[:, 0], xlabel="time", ylabel=name)
        if events.labels is not None:
            ax.set_yticks(range(len(events.labels)), map(str, events.labels))
        return ax

    def _scatter(self, ax: Any, x: Any, y: Floats, **settings: Any) -> Any:
        import matplotlib.pyplot as plt

        ax = plt.subplots()[1] if ax is None else ax
        order = np.argsort(self.membership)  # members on top
        size = np.clip(2e4 / max(len(order), 1), 4, 25)  # in points²: small where there are many
        colours = {"c": self.membership[order], "cmap": "coolwarm", "vmin": 0, "vmax": 1}
        points = ax.scatter(x[order], y[order], s=size, linewidths=0, **colours)
        ax.figure.colorbar(points, ax=ax, label="probability of being in a cluster")
        ax.set(**settings)
        return ax
