"""The profile likelihood: the maximum over the other parameters, as one of them moves."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fastcmv._engine.options import Options
from fastcmv._engine.progress import Progress, check_progress, progress_bar
from fastcmv._inference.fitting.likelihood import Likelihood, Problem
from fastcmv._inference.fitting.noise import lower_noise
from fastcmv._inference.fitting.search import Position, Search
from fastcmv._numba.arrays import Floats

# A profile that has not fallen after so many reaches never will.
_FARTHEST_LOG = 18.0
_FARTHEST_LINEAR = 1000.0
_MAX_TRIES = 40
# Of a point's value. In the filter's tails a few runs understate the noise, and with it the bias.
_MAX_NOISE = 0.03
_STRIDE = 1.05  # between the points of a curve, in standard errors: two reach past 95 %


class ProfilePoint(NamedTuple):
    u: Floats
    drop: float  # of the log-likelihood, from its value at the top; infinite where there is none


def root(drop: float) -> float:
    """The square root of the deviance, which is nearly linear along a profile."""
    return math.sqrt(2 * max(drop, 0.0))


def walk_profile(
    search: Search, top: Position, coordinate: int, side: int, seeds: list[int], stride: float
) -> Iterator[ProfilePoint]:
    """Points ever further from the top, about ``stride`` standard errors apart.

    They end when the coordinate is as good as on its bound, or at infinity, or with a point at
    which the filter fails. Each value is the mean of a run for each of ``seeds``.
    """

    def value_at(u: Floats) -> float:
        return search.values(np.tile(u, (len(seeds), 1)), seeds).mean()

    likelihood = search.likelihood
    options = likelihood.options
    linear = search.box.linear[coordinate]
    reach = top.reach[coordinate]
    farthest = reach * (_FARTHEST_LINEAR if linear else _FARTHEST_LOG)
    row = top.axes[coordinate]
    direction = top.axes @ row / (row @ row)  # in which the others follow
    length = min(stride * math.sqrt(row @ row), reach)
    others = top.holding(coordinate)
    highest = value_at(top.u)
    last = ProfilePoint(top.u, 0.0)
    halvings = 0
    for _ in range(_MAX_TRIES):
        at = dataclasses.replace(others, u=last.u + side * length * direction)
        value = value_at(at.u)
        unfollowed = last.u + side * length * (np.arange(len(at.u)) == coordinate)
        if value < highest - last.drop - 2 * top.noise - 0.01 and at.axes.size:
            if (plain := value_at(unfollowed)) > value:
                at.u = unfollowed
                value = plain
            if value > -math.inf:
                search.climb(at, close=0.1)
                if at.noise > max(_MAX_NOISE, 2 * top.noise):  # the filter is worse out here
                    lower_noise(likelihood, at.u, search.rng, max(_MAX_NOISE, top.noise))
                value = value_at(at.u)
                likelihood.use(options)
        point = ProfilePoint(at.u, highest - value)
        rise = root(point.drop - 3 * top.noise) - root(last.drop - 3 * top.noise)
        # Over a long step in a logarithm the root is far from linear, and ends are interpolated.
        is_coarse = not linear and length > 0.7 and rise > 0.5
        if (rise > 2 * stride or is_coarse) and halvings < 10:
            halvings += 1
            length /= 2.5
            continue
        yield point
        if abs(at.u - top.u)[coordinate] > farthest or value == -math.inf:
            return
        others = at
        direction = (at.u - last.u) / (at.u - last.u)[coordinate]
        length *= min(4.0 if linear else 1.6, stride / max(rise, 1e-9))
        last = point
    yield ProfilePoint(last.u, math.inf)


class Profile(NamedTuple):
    """The greatest log-likelihood at each of the rising ``values`` of one parameter."""

    values: Floats
    log_likelihood: Floats


@dataclasses.dataclass
class Profiler:
    """Walks the profiles of a finished fit when they are asked for, and keeps their points."""

    problem: Problem
    options: Options
    top: Position
    estimate: Floats  # which is `top.u`, but for the coordinates that were moved to an end
    log_likelihood: float
    seed: int
    # By coordinate and side: the root of the deviance that the points cover, and the points.
    _walked: dict[tuple[int, int], tuple[float, list[ProfilePoint]]] = dataclasses.field(
        default_factory=dict
    )

    def intervals(self, limit: float, progress: Progress) -> dict[str, tuple[float, float]]:
        """Where the root of each label's deviance reaches ``limit``."""
        labels = self.problem.free.labels
        self._walk(range(len(labels)), limit, progress)
        return {
            label: (self._end(i, -1, limit), self._end(i, 1, limit))
            for i, label in enumerate(labels)
        }

    def curve(self, coordinate: int, limit: float, progress: Progress) -> Profile:
        self._walk([coordinate], limit, progress)
        points = [ProfilePoint(self.estimate, 0.0)]
        points += [*self._points(coordinate, -1, limit), *self._points(coordinate, 1, limit)]
        values = self.problem.box.point(np.array([point.u for point in points]))[:, coordinate]
        values, rows = np.unique(values, return_index=True)
        return Profile(values, self.log_likelihood - np.array([points[row].drop for row in rows]))

    def _points(self, coordinate: int, side: int, limit: float) -> list[ProfilePoint]:
        """Up to the first beyond the limit, whatever was asked for before."""
        points = self._walked[coordinate, side][1]
        beyond = [i for i, point in enumerate(points) if root(point.drop) > limit]
        return points[: beyond[0] + 1] if beyond else points

    def _end(self, coordinate: int, side: int, limit: float) -> float:
        box = self.problem.box
        points = [ProfilePoint(self.top.u, 0.0), *self._points(coordinate, side, limit)]
        inside, outside = points[-2:]
        if root(outside.drop) <= limit:
            return float((box.lower if side < 0 else box.upper)[coordinate])
        share = (limit - root(inside.drop)) / (root(outside.drop) - root(inside.drop))
        return float(box.point(inside.u + share * (outside.u - inside.u))[coordinate])

    def _walk(self, coordinates: Iterable[int], limit: float, progress: Progress) -> None:
        keys = [(i, side) for i in coordinates for side in (-1, 1)]
        keys = [key for key in keys if self._walked.get(key, (0.0,))[0] < limit]
        if not keys:
            return
        check_progress(progress)
        likelihood = Likelihood(self.problem, self.options)
        done = 0
        with (
            progress_bar(progress, lambda: (done, len(keys)), "end") as show,
            likelihood.working(False, math.inf),
        ):
            for coordinate, side in keys:
                search = Search(
                    likelihood, np.random.default_rng([self.seed, coordinate, side + 1])
                )
                seeds = [search.new_seed(), search.new_seed()]
                points = []
                covered = math.inf
                for point in walk_profile(search, self.top, coordinate, side, seeds, _STRIDE):
                    points.append(point)
                    if root(point.drop) > limit:
                        covered = root(point.drop)
                        break
                self._walked[coordinate, side] = (covered, points)
                done += 1
                show()
