"""Where earthquakes happen in the long run: a density that is constant in each cell of a grid."""

import math
from typing import Any

import numpy as np

from fastcmv._data.numbers import as_float
from fastcmv._numba.arrays import Floats, Integers
from fastcmv.clusters._sphere import RADIUS, Region

_CELLS = 256  # along each side
_EVEN_SHARE = 0.01  # spread over the whole region, so that no place is impossible
_SMOOTHING = 0.02  # of the longer side


class Background:
    """The places of a catalogue, smoothed over ``smoothing`` km. It integrates to 1 per km²."""

    def __init__(self, region: Region, places: Floats, smoothing: float | None) -> None:
        from scipy.ndimage import gaussian_filter

        self._region = region
        self._sines = np.sin(np.radians(np.linspace(region.south, region.north, _CELLS + 1)))
        self._areas = RADIUS**2 * np.diff(self._sines) * math.radians(region.span) / _CELLS
        masses = np.tile(self._areas[:, None] / (self._areas.sum() * _CELLS), _CELLS)
        height = RADIUS * math.radians(region.north - region.south)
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
        self._masses, self._levels = masses, np.cumsum(masses)

    def density(self, places: Floats) -> Floats:
        rows, columns = self._cells(places)
        return self._masses[rows, columns] / self._areas[rows]

    def draw(self, rng: Any) -> Floats:
        cell = np.searchsorted(self._levels, rng.random() * self._levels[-1])
        row, column = divmod(int(cell), _CELLS)
        latitude = math.degrees(math.asin(rng.uniform(*self._sines[row : row + 2])))
        longitude = self._region.west + self._region.span * (column + rng.random()) / _CELLS
        return np.array([latitude, (longitude + 180) % 360 - 180])

    def _cells(self, places: Floats) -> tuple[Integers, Integers]:
        region = self._region
        up = (places[:, 0] - region.south) / (region.north - region.south)
        across = region.east_of_edge(places[:, 1]) / region.span
        rows, columns = np.minimum(_CELLS * np.array([up, across]), _CELLS - 1).astype(np.int64)
        return rows, columns
