"""A user's kernel k(r), evaluated at a tile of lags at a time."""

from fastcmv._compiler.frame import Frame, Shape, Slot, TileLoop
from fastcmv._compiler.function import UserFunction
from fastcmv._compiler.loops import tile_loop
from fastcmv._kernels.rows import all_finite
from fastcmv._measure.finite import fail
from fastcmv._measure.planner import TermPlanner
from fastcmv._numba.arrays import Floats, Floats2, Integers1
from fastcmv._numba.jit import kernel

TILE = 512
_MOST_BEND = 0.04  # of k's range, within one cell: a Gaussian of two cells' deviation has 0.03


class Lags(Frame):
    """The lags go into ``local``, a row for each axis."""

    loop: TileLoop
    results: Floats2
    label: Integers1


def new_lags(planner: TermPlanner, k: UserFunction, shape: Shape) -> tuple[Lags, Shape]:
    """For lags of this shape. Also gives the shape of k's result."""
    r = Slot("local", shape)
    bound = planner.bind(k, r=r, m=planner.whole_cloud_terms())
    local, results = planner.zeros(r.size, TILE), planner.zeros(bound.size, TILE)
    lags = Lags(local=local, results=results, loop=tile_loop((bound,), TILE))
    lags.label = planner.label_codes()
    return lags, bound.shape


@kernel
def evaluate_lags(lags: Lags, count: int) -> None:
    lags.lanes = count
    lags.loop(lags, lags.results)
    for i in range(len(lags.results)):
        if not all_finite(lags.results[i, :count]):
            fail(lags.label)


@kernel
def bends_within(lags: Lags, spacing: Floats, side: int) -> bool:
    """Whether k is far from straight across a cell beside zero. A jump at zero does not count."""
    count, cells = 0, 2.0**-40
    while cells < side:  # nearly zero, and then half a cell, one, two, four... on either side
        for axis in range(spacing.size):
            lags.local[axis, count] = cells * spacing[axis]
            lags.local[axis, count + 1] = -cells * spacing[axis]
        count, cells = count + 2, max(2 * cells, 0.5)
    evaluate_lags(lags, count)
    for i in range(len(lags.results)):
        k = lags.results[i, :count]
        low = high = k[0]
        for value in k:
            low, high = min(low, value), max(high, value)
        bend = max(abs(k[2] - (k[0] + k[4]) / 2), abs(k[3] - (k[1] + k[5]) / 2))
        if bend > _MOST_BEND * (high - low) + 1e-12 * abs(high):
            return True
    return False
