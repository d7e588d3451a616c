"""Convolutions and conditional means: the ranks add up their bins, and all get every outlier."""

from typing import Any

import numpy as np

from fastcmv._measure import conditional, convolution
from fastcmv._measure.columns import Columns, Weights
from fastcmv._measure.conditional import smooth_grid, smooth_outliers
from fastcmv._measure.grid import BinGrid, bin_cloud, bulk_of_sample, cover, sampled
from fastcmv._measure.pairs import new_tree
from fastcmv._measure.particles import Particles
from fastcmv._measure.planner import TermPlanner
from fastcmv._mpi.quantiles import rows_of
from fastcmv._mpi.ranks import Ranks
from fastcmv._numba.arrays import Floats, Integers
from fastcmv._numba.structs import Struct

LEAST_ROOM = 2**18  # for the outliers of all the ranks; a larger share allows as many as it holds


class _PooledGrid:
    def __init__(self, ranks: Ranks, grid: BinGrid, label: Integers) -> None:
        self._ranks = ranks
        self._grid = grid
        particles = grid.particles
        self._label = "".join(map(chr, label))
        self.room = min(particles.whole, max(LEAST_ROOM, particles.whole // ranks.size))
        self._sampled = np.array([sampled(k, particles.whole) for k in range(grid.sample.size)])

    def find_bulk(self, axis: int) -> tuple[float, float]:
        grid = self._grid
        places = self._sampled - self._grid.particles.scope.origin
        here = (places >= 0) & (places < grid.particles.n)
        grid.sample[:] = 0.0
        grid.sample[here] = rows_of(grid.points)[axis, places[here]]
        self._ranks.add_up(grid.sample)
        return bulk_of_sample(grid)

    def bin_cloud(self, factors: Floats) -> None:
        bin_cloud(self._grid, factors)
        self._ranks.add_up(self._grid.blocks[0])

    def outliers(self) -> Integers:
        return self._grid.outliers[: self._grid.n_outliers]

    def gather(self, own: Integers, factors: Floats) -> tuple[BinGrid, Floats, slice] | None:
        """The grid, with the chosen particles of all the ranks as its only ones and its outliers.

        With it come their ``factors``, and the place of this rank's. None if no rank chose any.
        """
        grid = self._grid
        points = rows_of(self._grid.points)
        edges = np.r_[0, self._ranks.stack(own.size)].cumsum().astype(int)
        count = edges[-1]
        mine = slice(*edges[self._ranks.rank :][:2])
        if not count:
            return None
        if count > self.room:
            raise ValueError(
                f"{self._label} has {count} particles that its grid does not serve, and with comm= "
                f"there is room for {self.room}. Give it bins=, or a wider bandwidth="
            )
        rows = np.zeros((1 + len(points) + len(factors), count))
        rows[:, mine] = np.vstack([grid.weights.values[own], points[:, own], factors[:, own]])
        (weights,), places, factors = np.split(self._ranks.add_up(rows), [1, 1 + len(points)])
        shared = ("side", "nodes", "low", "spacing", "blocks")
        far = BinGrid(**{name: getattr(grid, name) for name in shared}, n_outliers=count)
        far.points = _values_only(Columns, places)
        far.weights = _values_only(Weights, weights)
        far.outliers = np.arange(count)
        return far, factors, mine


def _values_only(kind: Any, values: Floats) -> Any:
    """A pass that is only read, and never run."""
    holder = kind.__new__(kind)
    Struct.__init__(holder, values=values)
    return holder


def _store(particles: Particles, which: Integers, row: int, values: Floats) -> None:
    tile, lane = np.divmod(which, particles.tile_size)
    particles.local[tile, row : row + values.shape[1], lane] = values


_NO_FACTORS = np.empty((0, 0))


class PooledBinning:
    def __init__(self, ranks: Ranks, task: convolution.Binning) -> None:
        self._task = task
        self._grid = _PooledGrid(ranks, task.grid, task.label)

    def __call__(self) -> None:
        for axis in range(self._task.grid.low.size):
            cover(self._task.grid, axis, *self._grid.find_bulk(axis))
        self._grid.bin_cloud(_NO_FACTORS)
        convolution.transform_masses(self._task)


class PooledConvolution:
    def __init__(
        self, ranks: Ranks, task: convolution.ConvolutionPass, planner: TermPlanner
    ) -> None:
        self._ranks = ranks
        self._task = task
        self._grid = _PooledGrid(ranks, task.binning.grid, task.label)
        task.tree = new_tree(planner, task.lags, self._grid.room + task.binning.grid.nodes)

    def __call__(self) -> None:
        task = self._task
        tree = self._task.tree
        everyone = bool(self._ranks.stack(convolution.convolve_bulk(task)).any())
        own = np.arange(task.particles.n) if everyone else self._grid.outliers()
        gathered = self._grid.gather(own, rows_of(task.points)[:0])
        if gathered:
            convolution.sum_outliers(task, gathered[0], everyone)
        convolution.read_fields(task)
        if gathered:
            far, _, mine = gathered
            order = far.nodes + tree.names[far.nodes :][: far.n_outliers].argsort()
            _store(task.particles, own, task.row, tree.sums[order[mine]])


class PooledRegression:
    def __init__(self, ranks: Ranks, task: conditional.RegressionPass) -> None:
        self._task = task
        self._grid = _PooledGrid(ranks, task.grid, task.label)

    def __call__(self) -> None:
        task = self._task
        f = rows_of(self._task.f)
        conditional.centre_grid(task, *self._grid.find_bulk(0))
        self._grid.bin_cloud(f)
        smooth_grid(task.grid, task.fields)
        if gathered := self._grid.gather(self._grid.outliers(), f):
            far, factors, mine = gathered
            sums = np.empty((far.n_outliers, len(task.fields)))
            smooth_outliers(far, factors, task.fields, sums)
            task.outlying[: task.grid.n_outliers] = sums[mine]
        conditional.read_fields(task)
