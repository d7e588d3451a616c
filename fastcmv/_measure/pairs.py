"""A user's kernel k(r), evaluated a tile of lags r at a time, and its exact sum over pairs."""

from fastcmv._compiler.frame import Frame, Shape, Slot, TileLoop
from fastcmv._compiler.function import UserFunction
from fastcmv._compiler.loops import tile_loop
from fastcmv._kernels.rows import all_finite
from fastcmv._measure.planner import TermPlanner
from fastcmv._measure.term import raise_not_finite, unfused_kernel
from fastcmv._numba.arrays import Floats, Floats2, Integers1, aligned_zeros
from fastcmv._numba.threads import MAX_THREADS

TILE = 512  # lags at a time: they and their results fit in the first-level cache

Span = tuple[int, int]  # the start and the stop of some consecutive points


class Lags(Frame):
    """One thread's frame for k. The lags go into ``local``, a row for each axis."""

    loop: TileLoop
    results: Floats2  # a row for each number that k returns
    label: Integers1


def new_lags(planner: TermPlanner, k: UserFunction, shape: Shape) -> tuple[list[Lags], Shape]:
    """A frame for each thread, for lags of this shape, and the shape of k's result."""
    r = Slot("local", shape)
    bound = planner.bind(k, r=r, m=planner.whole_cloud_terms())
    frames = [
        Lags(
            local=aligned_zeros(r.size, TILE),
            results=planner.zeros(bound.size, TILE),
            loop=tile_loop((bound,), TILE),
            label=planner.label_codes(),
        )
        for _ in range(min(MAX_THREADS, planner.particles.tiles))
    ]
    return frames, bound.shape


@unfused_kernel
def evaluate_lags(lags: Lags, count: int) -> None:
    """Write k of the first ``count`` lags into ``lags.results``."""
    lags.lanes = count
    lags.loop(lags, lags.results)
    for i in range(len(lags.results)):
        if not all_finite(lags.results[i, :count]):
            raise_not_finite(lags.label)


@unfused_kernel(interleave=1)
def _fold(row: Floats) -> float:
    """The sum of a row, which is overwritten. It vectorises, and yet its order is fixed."""
    size = row.size
    while size > 1:
        half = size // 2
        upper = row[size - half :]
        for j in range(half):
            row[j] += upper[j]
        size -= half
    return row[0]


@unfused_kernel
def _add_to_one(
    lags: Lags, targets: Floats, at: int, sources: Floats, masses: Floats, of: Span, sums: Floats
) -> None:
    """As `add_pairs` for the one target ``at``, with vector loops over the sources."""
    for first in range(of[0], of[1], TILE):
        some = masses[first : min(first + TILE, of[1])]
        for axis in range(len(targets)):
            here = targets[axis, at]
            there = sources[axis, first:]
            row = lags.local[axis]
            for j in range(some.size):
                row[j] = here - there[j] if some[j] else 0.0
        evaluate_lags(lags, some.size)
        for i in range(len(lags.results)):
            row = lags.results[i, : some.size]
            for j in range(some.size):
                row[j] *= some[j]
            sums[i, at] += _fold(row)


@unfused_kernel(interleave=1)
def _add_to_many(
    lags: Lags, targets: Floats, to: Span, sources: Floats, masses: Floats, of: Span, sums: Floats
) -> None:
    """As `add_pairs` for at most a tile of targets, with vector loops over them."""
    width = to[1] - to[0]
    batch = TILE // width
    for first in range(of[0], of[1], batch):
        count = min(batch, of[1] - first)
        for axis in range(len(targets)):
            here = targets[axis, to[0] :]
            for k in range(count):
                there = sources[axis, first + k]
                has_mass = masses[first + k] != 0
                row = lags.local[axis, k * width :]
                for j in range(width):
                    row[j] = here[j] - there if has_mass else 0.0
        evaluate_lags(lags, count * width)
        for i in range(len(lags.results)):
            out = sums[i, to[0] :]
            for k in range(count):
                mass = masses[first + k]
                row = lags.results[i, k * width :]
                for j in range(width):
                    out[j] += mass * row[j]


@unfused_kernel
def add_pairs(
    lags: Lags, targets: Floats, to: Span, sources: Floats, masses: Floats, of: Span, sums: Floats
) -> None:
    """Add Σ mass k(target - source), over the sources in ``of``, to the sums of those in ``to``.

    ``targets`` and ``sources`` have a row for each axis, and ``sums`` one for each result of k.
    A source without mass is given the lag 0, so k need not be finite at its true one.
    """
    if to[1] - to[0] < 32 and of[1] - of[0] >= 128:  # the longer loop is the one to vectorise
        for at in range(to[0], to[1]):
            _add_to_one(lags, targets, at, sources, masses, of, sums)
        return
    for first in range(to[0], to[1], TILE):
        some = (first, min(first + TILE, to[1]))
        _add_to_many(lags, targets, some, sources, masses, of, sums)
