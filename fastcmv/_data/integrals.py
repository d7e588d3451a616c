"""The integrals of Y over each gap, which a coarsened path keeps from the finer record."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fastcmv._data.numbers import read_only
from fastcmv._kernels.memory import room_for
from fastcmv._numba.arrays import Floats, Integers


@dataclass(frozen=True, eq=False, repr=False)
class Integrals:
    """With Ȳ the time average of Y over a gap: ``dz`` = Y(end) - Ȳ, ``s`` = ∫(Y - Ȳ)(Y - Ȳ)ᵀ dt.

    Both are averaged over the detail between the fine times, and are NaN where the gap's increment
    is missing. Each is computed on first use.
    """

    times: Floats  # (n + 1,), of the fine record
    levels: Floats  # (n + 1, k): its Y, NaN where missing
    kept: Integers  # (K + 1,): gap g runs from times[kept[g]] to times[kept[g + 1]]
    missing: Any  # (K, k), booleans

    @cached_property
    def dz(self) -> Floats:
        """Shape (K, k)."""
        _, ends = self._lines
        increments = ends[self.kept[1:] - 1]
        return self._masked(increments - self._average, self.missing)

    @cached_property
    def s(self) -> Floats:
        """Shape (K, k, k), for a path with unit noise: ``seen`` plus ``unseen`` on the diagonal."""
        return read_only(self.seen + self.unseen[:, :, None] * np.eye(self.levels.shape[1]))

    @cached_property
    def seen(self) -> Floats:
        """``s`` of the straight lines through the fine record."""
        starts, ends = self._lines
        gaps, k = self.missing.shape
        # The mean of a product of two lines is that of their midpoints, plus 1/12 of that of
        # their changes.
        centred = (starts + ends) / 2 - self._average[self._gap]
        change = ends - starts
        with room_for(3.0 * gaps * k * k, f"the integral s of {k} channels"):
            seen = np.empty((gaps, k, k))
        for i in range(k):
            seen[:, i] = self._integrate(centred[:, [i]] * centred + change[:, [i]] * change / 12)
        return self._masked(seen, self.missing[:, :, None] | self.missing[:, None, :])

    @cached_property
    def unseen(self) -> Floats:
        """Shape (K, k): what Brownian bridges of unit noise add to ``s`` between known values."""
        # A bridge of length h has ∫ variance = h²/6, and its integral has variance h³/12.
        before, after = self._neighbours
        span = self.times[after[1:]] - self.times[before[:-1]]
        lengths = self._lengths[self._gap]
        return self._masked(self._integrate(span / 6 - span**2 / (12 * lengths)), self.missing)

    def aligned(self, rows: int, channels: Any) -> "Integrals":
        """For ``rows`` rows of results: a first row with no gap of its own is missing."""
        extra = rows - len(self.missing)
        return replace(
            self,
            levels=self.levels[:, channels],
            kept=np.concatenate([np.zeros(extra, np.int64), self.kept]),
            missing=np.pad(self.missing[:, channels], ((extra, 0), (0, 0)), constant_values=True),
        )

    @cached_property
    def _gap(self) -> Integers:
        """The gap of each fine step."""
        return np.repeat(np.arange(len(self.missing)), np.diff(self.kept))

    @property
    def _lengths(self) -> Floats:
        """The length of each gap, as a column."""
        return np.diff(self.times[self.kept])[:, None]

    @property
    def _neighbours(self) -> tuple[Integers, Integers]:
        """The nearest rows at or before, and at or after, in which each channel is known."""
        rows = np.arange(len(self.times))[:, None]
        unknown = np.isnan(self.levels)
        before = np.maximum.accumulate(np.where(unknown, 0, rows))
        after = np.minimum.accumulate(np.where(unknown, rows[-1], rows)[::-1])[::-1]
        return before, after

    @property
    def _lines(self) -> tuple[Floats, Floats]:
        """Y at both ends of each fine step, from the start of its gap, bridging what is missing."""
        levels = self.levels.copy()
        for channel in levels.T:
            if (known := ~np.isnan(channel)).any() and not known.all():
                channel[~known] = np.interp(self.times[~known], self.times[known], channel[known])
        origin = levels[self.kept[self._gap]]
        return levels[:-1] - origin, levels[1:] - origin

    @cached_property
    def _average(self) -> Floats:
        """Ȳ, counted from the Y at the start of each gap."""
        starts, ends = self._lines
        return self._integrate((starts + ends) / (2 * self._lengths[self._gap]))

    def _integrate(self, values: Floats) -> Floats:
        """The integral over each gap of what has these means over the fine steps."""
        return np.add.reduceat(values * np.diff(self.times)[:, None], self.kept[:-1])

    @staticmethod
    def _masked(values: Floats, missing: Any) -> Floats:
        values[missing] = np.nan
        return read_only(values)

    def __repr__(self) -> str:
        return f"Integrals({len(self.missing)} gaps from {len(self.times) - 1} fine steps)"
