"""From a local maximum to an estimate: which parameters are on a bound, or not determined at all.

A bound is infinitely far away in the coordinates of the search, so near one the likelihood looks
flat. So does it along a ridge. The profile of each coordinate that looks flat tells which it is.
"""

import dataclasses
from typing import Any

import numpy as np

from fastcmv._inference.fitting.profile import ProfilePoint, walk_profile
from fastcmv._inference.fitting.search import Position, Search, Survey
from fastcmv._numba.arrays import Floats

_FLAT = 1.2  # a standard error, in reaches, from which the profile is looked at
_MAX_RESTARTS = 8  # from a higher point that a profile has found


class Optimum:
    """Holds the best that is known so far, since the runs may be used up at any time."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self.at = search.first_position()
        self._release()
        self.converged = False

    def _release(self) -> None:
        d = len(self.at.u)
        self.top = self.at  # with no coordinate held, which is where profiles start
        self.side = np.zeros(d, np.int64)  # -1 or 1 for a coordinate at its lower or upper end
        self.undetermined = np.zeros(d, bool)
        self._survey: Survey | None = None

    def find(self) -> None:
        self._search.begin(self.at)
        examined: set[int] = set()
        restarts = 0
        while restarts <= _MAX_RESTARTS:
            if self.at.axes.size:
                self._survey = self._search.maximise(self.at)
            flatness = self._flatness()
            flatness[list(examined)] = 0
            if flatness.max() < _FLAT:
                self.converged = self._survey is not None or not self.at.axes.size
                return
            coordinate = int(flatness.argmax())
            examined.add(coordinate)
            if (higher := self._examine(coordinate)) is not None:
                # Held coordinates go back to where they can feel the likelihood again.
                held = ~self.at.axes.any(axis=1)
                self.at = dataclasses.replace(self.top, u=np.where(held, self.top.u, higher))
                self._release()
                examined.clear()
                restarts += 1

    def covariance(self, information: Floats | None = None) -> Floats:
        """Of the coordinates, with those that are held as known. It is at most 10 reaches wide."""
        axes = self.at.axes
        if self._survey is None or not axes.size:
            return axes @ axes.T
        values, vectors = np.linalg.eigh(
            self._survey.information if information is None else information
        )
        directions = axes @ vectors
        least = np.abs(directions / self.at.reach[:, None]).max(axis=0) ** 2 / 100
        return (directions / np.maximum(values, least)) @ directions.T

    def _flatness(self) -> Floats:
        """Each standard error in reaches; or more, if the rows' scores hint at a curved ridge."""
        errors = np.sqrt(self.covariance().diagonal())
        flatness = errors / self.at.reach
        if self._survey and not (self._search.few_rows and len(errors) > 12):
            by_scores = np.sqrt(self.covariance(self._survey.outer).diagonal())
            ratios = by_scores / np.where(errors > 0, errors, 1)
            flatness = np.maximum.reduce([flatness, by_scores / self.at.reach / 2, ratios / 4])
        return flatness

    def _examine(self, coordinate: int) -> Floats | None:
        """Hold the coordinate if its profile is level to one end, or return a higher point."""
        at = self.at
        if self._search.widen_reach(at, coordinate):
            self.top.least_reach = at.least_reach
            return at.u
        level = 0.02 + 3 * at.noise  # the largest drop that may be none
        seeds = [self._search.new_seed()]
        sides: dict[int, list[ProfilePoint]] = {-1: [], 1: []}
        for side, points in sides.items():
            for point in walk_profile(self._search, at, coordinate, side, seeds, stride=0.5):
                points.append(point)
                if point.drop > 2 * level + min(0.0, *(each.drop for each in points)):
                    break
        ends = {side: points[-1] for side, points in sides.items() if points[-1].drop < level}
        seen = [*sides[-1], *sides[1]]
        best = min(seen, key=lambda point: point.drop)
        if best.drop < min([0.0, *(end.drop for end in ends.values())]) - level:
            return best.u
        moves = np.abs([point.u - at.u for point in seen])
        if not ends:  # it is determined, but less sharply than its reach assumed
            at.least_reach = np.maximum(at.least_reach, moves.max(axis=0) * at.unbounded)
            return None

        held = at.holding(coordinate)
        follows = self._followers(held, moves, np.array([point.drop for point in seen]), level)
        if len(ends) == 2 or follows.any():
            if best.drop < -level:
                return next(point.u for point in seen if point.drop < best.drop + level / 2)
            self.undetermined |= follows
            self.undetermined[coordinate] = True
        else:
            ((side, end),) = ends.items()
            if end.drop > level / 2:  # the top is inside, though barely
                return None
            self.side[coordinate] = side
            box = self._search.box
            held.u = end.u
            if np.isinf((box.lower if side < 0 else box.upper)[coordinate]):
                held.u = next(each.u for each in sides[side] if each.drop < end.drop + level / 4)
        self.at = held
        return None

    def _followers(self, held: Position, moves: Floats, drops: Floats, level: float) -> Any:
        """The coordinates that moved far along a profile while it hardly fell: a ridge's others."""
        errors = np.linalg.norm(held.axes, axis=1)
        while_level = moves[np.abs(drops) < level].max(axis=0, initial=0)
        follows = while_level > np.clip(0.3 * held.reach, 3 * errors, 10 * errors)
        # One whose own error is large cannot move by three of them, but may go towards its bound.
        while_high = moves[np.abs(drops) < 0.5].max(axis=0, initial=0)
        follows |= ~self._search.box.linear & (while_high > np.maximum(1.0, 1.2 * errors))
        return follows & (errors > 0)
