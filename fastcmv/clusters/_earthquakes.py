"""A ready model for earthquake catalogues, and the map of where their events happen."""

import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from fastcmv._data.numbers import as_float
from fastcmv._errors import ModelError
from fastcmv._numba.arrays import Floats, Integers
from fastcmv.clusters._events import Events, name_rows
from fastcmv.clusters._models import AnchorModel
from fastcmv.clusters._sphere import (
    EARTH_RADIUS,
    Region,
    checked_places,
    draw_near,
    in_space,
    kernel_area,
)

_KINDS = ("domino", "mother", "latest")
_LEAST_EXPONENT = -690.0  # exp of this is still a normal float, with room for a factor
_DEFAULT_MIN_WIDTH = 0.1  # km; about the precision of the best catalogues
_ROUNDINGS = (
    1.0,
    0.5,
    0.25,
    0.2,
    0.1,
    0.05,
    1 / 60,
    0.01,
)  # in degrees, as catalogues round places

# The map of where events happen.
_CELLS = 256  # along each side: five cells to the default smoothing, in half a megabyte
_EVEN_SHARE = 0.01  # spread over the whole region, so that no place is impossible
_SMOOTHING = 0.02  # of the longer side; less lets the map absorb clusters, and more blurs faults


# In these functions a mark is a row of `EarthquakeModel.features`.


def _follow(u: Any, parent: Any, age: float, p: Any) -> float:
    """A Gaussian in the chord between the places, times the modified Omori law (Utsu, 1961)."""
    chord_squared = (u[0] - parent[0]) ** 2 + (u[1] - parent[1]) ** 2 + (u[2] - parent[2]) ** 2
    fading = p.decay * math.log1p(age * (1 / p.delay))
    power = chord_squared * (-0.5 / p.width**2) - fading
    # Most pairs are far apart, and many CPUs are slow to underflow.
    return (
        p.follow_rate
        * parent[4]
        * (power > _LEAST_EXPONENT)
        * math.exp(max(power, _LEAST_EXPONENT))
    )


def _follow_total(parent: Any, age: float, p: Any) -> float:
    """The integral of `_follow` over the region, and over time up to ``age``."""
    power = 1e-100 if p.decay == 1 else 1 - p.decay  # which gives the limit, a logarithm
    growth = math.expm1(power * math.log1p(age * (1 / p.delay)))
    return (p.follow_rate * p.delay / power) * parent[5] * growth


class EarthquakeModel(AnchorModel):
    """Aftershocks that fade by Omori's law, on the sphere. Marks are latitude and longitude.

    Noise and the starts of clusters arrive at ``noise_rate`` and ``start_rate``, placed by a smooth
    map of the catalogue. An anchor's followers arrive at

        follow_rate (1 + age / delay)^(-decay),

    scattered by a Gaussian of ``width`` km; those that fall outside the region are not seen. Each
    ends its cluster with probability ``end``, except in the kind "latest".

    Args:
        events: the catalogue, which sets the map, the first values and the bounds for `fit`.
        kind: "domino", "mother" or "latest".
        region: where events can be seen. By default a box around the catalogue.
        smoothing: of the map, in km. By default 2% of the longer side; ``math.inf`` is uniform.
        min_width: the floor of ``width``, in km. By default 0.1, and `fit` also stays above half
            the step to which the catalogue's places are rounded.
        params: other first values.
    """

    def __init__(
        self,
        events: Events,
        kind: str = "domino",
        *,
        region: Region | None = None,
        smoothing: float | None = None,
        min_width: float | None = None,
        params: Mapping[str, float] | None = None,
    ) -> None:
        if not isinstance(events, Events):
            raise ValueError("events must be an fc.clusters.Events; see Events.from_dataframe")
        if kind not in _KINDS:
            raise ValueError(f"kind must be one of {', '.join(_KINDS)}, not {kind!r}")
        if not isinstance(region, Region | None):
            raise ValueError("region must be an fc.clusters.Region(south, north, west, east)")
        self.kind = kind
        self.min_width = (
            _DEFAULT_MIN_WIDTH if min_width is None else as_float(min_width, "min_width")
        )
        if not 0 < self.min_width < EARTH_RADIUS / 2:
            raise ValueError(f"min_width must be above 0 and below 3000 km, not {min_width!r}")
        self.region = region or Region.around(events.marks)
        self._background = BackgroundMap(self.region, self._inside(events.marks), smoothing)
        # A kernel much narrower than the rounding would take events that share a rounded place
        # for a cluster.
        narrowest = self.min_width
        if min_width is None:
            narrowest = max(narrowest, _rounding_step(events.marks) / 2)
        first, self.bounds = self._first_guess(events, narrowest)
        super().__init__(
            first,
            noise=lambda u, p: p.noise_rate * u[3],
            start=lambda u, p: p.start_rate * u[3],
            follow=_follow,
            noise_total=lambda p: p.noise_rate,
            start_total=lambda p: p.start_rate,
            follow_total=_follow_total,
            end=0.0 if kind == "latest" else lambda p: p.end,
        )
        self._checked = self.with_params(**(params or {}))._checked

    def with_params(self, /, **params: Any) -> Self:
        other = super().with_params(**params)
        for name, value in params.items():
            if not math.isfinite(as_float(value, name)):
                raise ModelError(f"{name} must be finite, not {value}")
        if not other.params["width"] >= self.min_width:
            raise ModelError(
                f"width, {other.params['width']} km, is below its floor of {self.min_width}; "
                "lower min_width if the locations are that precise"
            )
        if not other.params["delay"] > 0:
            raise ModelError(f"delay must be positive, not {other.params['delay']}")
        return other

    def features(self, marks: Floats) -> Floats:
        """A row of six numbers for each place in ``marks``.

        0 to 2 are its Cartesian coordinates, 3 is the map's density there, 4 the height of the
        kernel around it, and 5 the share of that kernel inside the region.
        """
        places = self._inside(marks)
        width = self.params["width"]
        height = np.full(len(places), 1 / kernel_area(width))
        share = self.region.kernel_share(places, width)
        return np.column_stack([in_space(places), self._background.density(places), height, share])

    def draw(self, name: str, **available: Any) -> Floats:
        if name != "draw_follow":
            return self._background.draw(available["rng"])
        while True:
            place = draw_near(available["rng"], available["parent"], self.params["width"])
            if self.region.contains(place):
                return place

    def _inside(self, marks: Floats) -> Floats:
        """The marks, which must be places in the region."""
        if marks.ndim != 2:
            raise ValueError("an EarthquakeModel needs marks that are (latitude, longitude)")
        if (rows := np.flatnonzero(~self.region.contains(checked_places(marks, "marks")))).size:
            raise ValueError(
                f"marks lie outside {self.region} in {name_rows(rows)}; give a larger region, or "
                "drop the rows"
            )
        return marks

    def _first_guess(
        self, events: Events, narrowest: float
    ) -> tuple[dict[str, float], dict[str, Any]]:
        """Values and bounds on the catalogue's own scales of time and length."""
        gaps = np.diff(np.unique(events.times))
        rate = 1 / gaps.mean() if len(gaps) else 1.0
        median_rate = (
            1 / np.median(gaps) if len(gaps) else 1.0
        )  # nearer to the rate within clusters
        side = EARTH_RADIUS * math.radians(self.region.north - self.region.south)
        # The first value, and bounds so wide that they only keep the search from overflowing.
        table = {
            "noise_rate": (rate / 2, 1e-4 * rate, 10 * rate),
            "start_rate": (rate / 10, 1e-6 * rate, 100 * median_rate),
            "follow_rate": (median_rate, 1e-3 * rate, 1e5 * median_rate),
            "width": (max(side / 200, narrowest), narrowest, EARTH_RADIUS / 2),
            "delay": (1 / median_rate, 1e-5 / median_rate, 1e4 / rate),
            "decay": (0.5, 0.0, 3.0),
            "end": (0.2, 1e-4, 1.0),
        }
        if self.kind == "latest":
            del table["end"]
        first = {name: row[0] for name, row in table.items()}
        bounds = {name: row[1:] for name, row in table.items()}
        return first, bounds


def _rounding_step(places: Floats) -> float:
    """The coarsest step, in km of latitude, to which most places are rounded, or else 0."""
    for step in _ROUNDINGS:
        # The tolerance, in degrees, allows for float32 and for minutes written to four decimals.
        is_rounded = (np.abs(places - step * np.rint(places / step)) < 6e-5).all(axis=1)
        if is_rounded.sum() > len(places) / 2:
            return EARTH_RADIUS * math.radians(step)
    return 0.0


class BackgroundMap:
    """Where events happen in the long run: a density that is constant in each cell of a grid.

    It is the catalogue's places, smoothed over ``smoothing`` km, and integrates to 1.
    """

    def __init__(self, region: Region, places: Floats, smoothing: float | None) -> None:
        from scipy.ndimage import gaussian_filter

        self._region = region
        self._sines = np.sin(np.radians(np.linspace(region.south, region.north, _CELLS + 1)))
        # Of one cell in each row, in km².
        self._areas = EARTH_RADIUS**2 * np.diff(self._sines) * math.radians(region.span) / _CELLS
        # The probability of each cell, uniform unless there are places to smooth.
        masses = np.tile(self._areas[:, None] / (self._areas.sum() * _CELLS), _CELLS)
        height = EARTH_RADIUS * math.radians(region.north - region.south)
        sides = np.array([height, self._areas.sum() * _CELLS / height])
        width = _SMOOTHING * sides.max() if smoothing is None else as_float(smoothing, "smoothing")
        if not width > 0:
            raise ValueError(f"smoothing must be a positive number of km, not {smoothing!r}")
        if len(places) and width < math.inf:
            counts = np.zeros((_CELLS, _CELLS))
            np.add.at(counts, self._cells(places), 1)
            modes = ("reflect", "wrap" if region.span == 360 else "reflect")
            counts = gaussian_filter(counts, _CELLS * np.minimum(width / sides, 1), mode=modes)
            masses = _EVEN_SHARE * masses + (1 - _EVEN_SHARE) * counts / counts.sum()
        self._masses = masses
        self._cumulative = np.cumsum(masses)

    def density(self, places: Floats) -> Floats:
        """Per km², at each place."""
        rows, columns = self._cells(places)
        return self._masses[rows, columns] / self._areas[rows]

    def draw(self, rng: Any) -> Floats:
        """One place from the density."""
        cell = np.searchsorted(self._cumulative, rng.random() * self._cumulative[-1])
        row, column = divmod(int(cell), _CELLS)
        latitude = math.degrees(math.asin(rng.uniform(*self._sines[row : row + 2])))
        longitude = self._region.west + self._region.span * (column + rng.random()) / _CELLS
        return np.array([latitude, (longitude + 180) % 360 - 180])

    def _cells(self, places: Floats) -> tuple[Integers, Integers]:
        """The row and the column of each place."""
        region = self._region
        up = (places[:, 0] - region.south) / (region.north - region.south)
        across = region.east_of_edge(places[:, 1]) / region.span
        rows, columns = np.minimum(_CELLS * np.array([up, across]), _CELLS - 1).astype(np.int64)
        return rows, columns
