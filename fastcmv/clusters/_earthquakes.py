"""Ready models for earthquake catalogues."""

import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from fastcmv._data.numbers import as_float
from fastcmv._errors import ModelError
from fastcmv._numba.arrays import Floats
from fastcmv.clusters._background import Background
from fastcmv.clusters._events import Events, name_rows
from fastcmv.clusters._models import AnchorModel
from fastcmv.clusters._sphere import (
    RADIUS,
    Region,
    checked_places,
    draw_near,
    in_space,
    kernel_area,
)

_KINDS = ("domino", "mother", "latest")
_FAINTEST = -690.0


def _follow(u: Any, parent: Any, age: float, p: Any) -> float:
    chord_squared = (u[0] - parent[0]) ** 2 + (u[1] - parent[1]) ** 2 + (u[2] - parent[2]) ** 2
    fading = p.decay * math.log1p(age * (1 / p.delay))
    power = chord_squared * (-0.5 / p.width**2) - fading
    # Most pairs are far apart, and many CPUs are slow to underflow.
    return p.follow_rate * parent[4] * (power > _FAINTEST) * math.exp(max(power, _FAINTEST))


def _follow_total(parent: Any, age: float, p: Any) -> float:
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
        min_width: the floor of ``width``, in km. Make it no less than the locations' precision.
        params: other first values.
    """

    def __init__(
        self,
        events: Events,
        kind: str = "domino",
        *,
        region: Region | None = None,
        smoothing: float | None = None,
        min_width: float = 0.1,
        params: Mapping[str, float] | None = None,
    ) -> None:
        if not isinstance(events, Events):
            raise ValueError("events must be an fc.clusters.Events; see Events.from_dataframe")
        if kind not in _KINDS:
            raise ValueError(f"kind must be one of {', '.join(_KINDS)}, not {kind!r}")
        if not isinstance(region, Region | None):
            raise ValueError("region must be an fc.clusters.Region(south, north, west, east)")
        self.kind, self.min_width = kind, as_float(min_width, "min_width")
        if not 0 < self.min_width < RADIUS / 2:
            raise ValueError(f"min_width must be above 0 and below 3000 km, not {min_width!r}")
        self.region = region or Region.around(events.marks)
        self._background = Background(self.region, self._inside(events.marks), smoothing)
        first, self.bounds = self._first_guess(events)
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
        self._holder = self.with_params(**(params or {}))._holder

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
        """Cartesian coordinates, the map's density, the kernel's height, and its share inside."""
        places, width = self._inside(marks), self.params["width"]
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
        if marks.ndim != 2:
            raise ValueError("an EarthquakeModel needs marks that are (latitude, longitude)")
        if (rows := np.flatnonzero(~self.region.contains(checked_places(marks, "marks")))).size:
            raise ValueError(
                f"marks lie outside {self.region} in {name_rows(rows)}; give a larger region, or "
                "drop the rows"
            )
        return marks

    def _first_guess(self, events: Events) -> tuple[dict[str, float], dict[str, Any]]:
        """Values and bounds on the catalogue's own scales of time and length."""
        gaps = np.diff(np.unique(events.times))
        rate, brisk = (1 / gaps.mean(), 1 / np.median(gaps)) if len(gaps) else (1.0, 1.0)
        side = RADIUS * math.radians(self.region.north - self.region.south)
        table = {
            "noise_rate": (rate / 2, 1e-4 * rate, 10 * rate),
            "start_rate": (rate / 10, 1e-6 * rate, 100 * brisk),
            "follow_rate": (brisk, 1e-3 * rate, 1e5 * brisk),
            "width": (max(side / 200, self.min_width), self.min_width, RADIUS / 2),
            "delay": (1 / brisk, 1e-5 / brisk, 1e4 / rate),
            "decay": (0.5, 0.0, 3.0),
            "end": (0.2, 1e-4, 1.0),
        }
        if self.kind == "latest":
            del table["end"]
        return {k: row[0] for k, row in table.items()}, {k: row[1:] for k, row in table.items()}
