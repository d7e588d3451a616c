"""Convolutions and conditional means: the ranks add up their bins, and all get every outlier."""

import numpy as np

from fastcmv._measure import conditional, convolution
from fastcmv._measure.grid import BinGrid, bin_cloud, cover
from fastcmv._measure.mesh import Binning, transform_masses
from fastcmv._measure.planner import TermPlanner
from fastcmv._measure.tree import new_tree
from fastcmv._mpi.quantiles import pool_sample, rows_of
from fastcmv._mpi.ranks import Ranks
from fastcmv._numba.arrays import Floats


def _bin_cloud(ranks: Ranks, grid: BinGrid, factors: Floats) -> Floats:
    """Give every rank the masses and outliers of all. Returns those outliers' ``factors``."""
    bin_cloud(grid, factors)
    ranks.add_up(grid.masses[: grid.channels * grid.row_size])
    own = grid.own_outliers[: grid.n_own_outliers]
    counts = ranks.stack(own.size).astype(int)
    first = counts[: ranks.rank].sum()
    axes = grid.sides.size
    rows = np.zeros((1 + axes + len(factors), counts.sum()))
    if own.size:
        mine = rows[:, first : first + own.size]
        mine[0] = grid.weights.values[own]
        mine[1 : 1 + axes] = rows_of(grid.points)[:, own]
        mine[1 + axes :] = factors[:, own]
    if rows.size:
        ranks.add_up(rows)
    grid.outliers.weights = rows[0]
    grid.outliers.places = rows[1 : 1 + axes]
    grid.outliers.listed = np.arange(counts.sum())
    grid.outliers.first_own = first
    return rows[1 + axes :]


def _bin(ranks: Ranks, binning: Binning) -> None:
    _bin_cloud(ranks, binning.grid, np.empty((0, binning.particles.n)))
    transform_masses(binning)


class PooledBinning:
    def __init__(self, ranks: Ranks, task: Binning) -> None:
        self._ranks = ranks
        self._task = task

    def __call__(self) -> None:
        pool_sample(self._ranks, self._task.grid.points, self._task.grid.sample)
        convolution.cover_bulk(self._task)
        _bin(self._ranks, self._task)


class PooledConvolution:
    def __init__(
        self, ranks: Ranks, task: convolution.ConvolutionPass, planner: TermPlanner
    ) -> None:
        self._ranks = ranks
        self._task = task
        self._planner = planner

    def __call__(self) -> None:
        task = self._task
        binning = task.mesh.binning
        grid = binning.grid
        convolution.share_scopes(task)
        if binning.is_moved:
            convolution.cover_bulk(binning)
            _bin(self._ranks, binning)
        attempt = 0
        while not self._try_grid(attempt):
            _bin(self._ranks, binning)
            attempt += 1
        for factor in range(max(task.n_factors, 1)):
            if task.n_factors:
                convolution.scale_weights(task.factors, factor)
                _bin(self._ranks, binning)
            points = grid.outliers.listed.size + np.count_nonzero(grid.masses[: grid.nodes])
            if grid.outliers.listed.size and points > task.tree.names.size:
                task.tree = new_tree(self._planner, list(task.lags), 2 * int(points))
            convolution.write_values(task, factor)

    def _try_grid(self, attempt: int) -> bool:
        """All follow the first rank that refuses the grid: unlike processors may round apart."""
        binning = self._task.mesh.binning
        grid = binning.grid
        accepted = convolution.try_grid(self._task, attempt)
        for verdict in self._ranks.stack(np.r_[accepted, grid.low, grid.high, grid.sides]):
            if not verdict[0]:
                for axis, (low, high, side) in enumerate(verdict[1:].reshape(3, -1).T):
                    cover(grid, axis, low, high, int(side))
                binning.is_moved = True
                return False
        return True


class PooledRegression:
    def __init__(self, ranks: Ranks, task: conditional.RegressionPass) -> None:
        self._ranks = ranks
        self._task = task

    def __call__(self) -> None:
        task = self._task
        pool_sample(self._ranks, task.given, task.grid.sample)
        conditional.centre_grid(task)
        factors = _bin_cloud(self._ranks, task.grid, rows_of(task.f))
        conditional.write_values(task, factors)
