"""Resample the whole cloud, and move only the children that their own rank has no room for.

Each rank finds the ends (see `_kernels.resampling`) of its own particles, as a stretch of those of
the whole cloud.
"""

import math

import numpy as np

from fastcmv._engine.parts import RunParts
from fastcmv._engine.resample import BY_STRATA, take_children, to_weights
from fastcmv._kernels.resampling import (
    BLOCK,
    METHODS,
    count_strata,
    cumulate,
    draw_in_blocks,
    split_blocks,
)
from fastcmv._measure.particles import write_tiles
from fastcmv._mpi.ranks import Ranks
from fastcmv._numba.arrays import Floats, Integers
from fastcmv._numba.jit import kernel
from fastcmv._numba.threads import parallel_for


@kernel
def _cumulate_all(weights: Floats, offsets: Floats, threads: int) -> None:
    parallel_for(cumulate, threads, (weights, offsets))


@kernel
def _count_all(
    ends: Floats, offsets: Floats, size: int, key: int, step: int, one: bool, threads: int
) -> None:
    parallel_for(count_strata, threads, (ends, offsets, size, key, step, one))


@kernel
def _split_all(weights: Floats, unit: float, sure: Floats, left: Floats, threads: int) -> None:
    parallel_for(split_blocks, threads, (weights, unit, sure, left))


@kernel
def _draw_all(
    weights: Floats, unit: float, before: Floats, draws: Floats, key: int, step: int, threads: int
) -> None:
    parallel_for(draw_in_blocks, threads, (weights, unit, before, draws, key, step))


def _deal(draws: int, weights: Floats, *seed: int) -> Floats:
    """Multinomial counts. NumPy gives the last weight whatever is left, so none may be zero."""
    counts = np.zeros(weights.size)
    live = weights > 0
    if draws:
        rng = np.random.default_rng([word % 2**64 for word in seed])
        counts[live] = rng.multinomial(draws, weights[live] / weights.sum())
    return counts


class Resampling:
    """``edges`` says where each rank's share begins, and ends with N.

    With qmc, each rank first puts its own share in order.
    """

    def __init__(self, ranks: Ranks, parts: RunParts, edges: Integers) -> None:
        particles = parts.bound.particles
        self._ranks = ranks
        self._particles = particles
        self._method = str(parts.options.resample)
        self._ordering = parts.ordering if self._method in BY_STRATA else None
        if self._ordering:
            self._method = "stratified" if self._ordering.by_strata else "systematic"
        self._edges = edges
        self._size = int(edges[-1])
        self._blocks = -(-particles.n // BLOCK)

    def __call__(self) -> None:
        particles = self._particles
        scope = particles.scope
        rank = self._ranks.rank
        to_weights(particles)
        if self._ordering:
            self._ordering.sort_weighted()
        ends = particles.log_weights
        by = self._by_strata if self._method in BY_STRATA else self._by_draws
        firsts = by(ends, scope.key, scope.row, particles.threads).astype(np.int64)
        children = np.diff(firsts)
        if firsts[rank]:
            ends -= firsts[rank]
        arrived = self._ranks.send(self._parcels(ends, children - np.diff(self._edges)))
        ends[-1] = max(ends[-1], particles.n)  # any parent will do where the arrivals go
        take_children(particles)
        if arrived.size:
            self._write_arrivals(children[rank], arrived)

    def _tiles(self) -> list[Floats]:
        """All that a child inherits."""
        return [self._particles.current(), self._particles.current_attached()]

    def _write_arrivals(self, first: int, arrived: Floats) -> None:
        x, attached = self._tiles()
        parents = arrived.reshape(-1, 1 + x.shape[1] + attached.shape[1])
        children = parents[:, 1:].repeat(parents[:, 0].astype(np.int64), axis=0)
        write_tiles(x, first, children[:, : x.shape[1]])
        write_tiles(attached, first, children[:, x.shape[1] :])

    def _by_strata(self, ends: Floats, key: int, step: int, threads: int) -> Floats:
        """The very points of one process. Returns each rank's first child, and then N."""
        offsets = np.zeros(self._blocks + 1)
        rank = self._ranks.rank
        _cumulate_all(ends, offsets, threads)
        block = BLOCK * np.flatnonzero(offsets[1:]).max(initial=0)
        last_with_weight = block + ends[block : block + BLOCK].argmax()
        firsts = np.r_[0.0, self._ranks.stack(offsets.sum())]
        levels = firsts.cumsum()
        METHODS[self._method](firsts[1:], self._size, key, step, 1)

        offsets[0] = levels[rank]
        offsets = offsets.cumsum()
        offsets[-1] = levels[-1]
        _count_all(ends, offsets, self._size, key, step, self._method == "systematic", threads)
        # Sums in another order may put a point on the other side of a rank's edge.
        first, stop = firsts[rank : rank + 2]
        ends[: ends.searchsorted(first)] = first
        ends[min(last_with_weight, ends.searchsorted(stop)) :] = stop
        return firsts

    def _by_draws(self, ends: Floats, key: int, step: int, threads: int) -> Floats:
        """One multinomial draw that all the ranks make alike, and one of each over its blocks."""
        sure, left = np.zeros((2, self._blocks))
        unit = math.inf  # the weight of one sure child; multinomial resampling has none
        rank = self._ranks.rank
        _split_all(ends, unit, sure, left, threads)
        if self._method == "residual":
            unit = self._ranks.stack(left.sum()).sum() / self._size
            _split_all(ends, unit, sure, left, threads)
        all_sure, all_left = self._ranks.stack([sure.sum(), left.sum()]).T
        all_draws = _deal(self._size - int(all_sure.sum()), all_left, key, step, 1)
        firsts = np.r_[0.0, all_sure + all_draws].cumsum()
        draws = _deal(int(all_draws[rank]), left, key, step, 2 + rank)
        _draw_all(ends, unit, np.r_[firsts[rank], sure + draws].cumsum(), draws, key, step, threads)
        return firsts

    def _parcels(self, ends: Floats, surplus: Integers) -> dict[int, Floats]:
        """Laid end to end, the ranks' spare children fill the ranks' empty places."""
        particles = self._particles
        rank = self._ranks.rank
        before = surplus[:rank].clip(0).sum()
        places = np.r_[0, (-surplus).clip(0)].cumsum()
        cuts = particles.n + (places - before).clip(0, max(surplus[rank], 0))
        return {
            int(to): self._parents(ends, *cuts[to : to + 2]) for to in np.flatnonzero(np.diff(cuts))
        }

    def _parents(self, ends: Floats, first: float, stop: float) -> Floats:
        """For a stretch of children, a row for each parent: its count, and then its state."""
        low = ends.searchsorted(float(first), "right")
        high = ends.searchsorted(float(stop)) + 1
        counts = np.diff(ends[low:high].clip(max=stop), prepend=first)
        live = np.flatnonzero(counts)
        tile, lane = np.divmod(low + live, self._particles.tile_size)
        return np.column_stack([counts[live], *(each[tile, :, lane] for each in self._tiles())])
