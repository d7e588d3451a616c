"""Exact quantiles of the whole cloud: pooled histograms find each one's bits, eleven at a time."""

import numpy as np

from fastcmv._kernels.order.masses import TOTAL_MASS, mass_of, mass_per_weight
from fastcmv._kernels.order.quantiles import ROUNDING, end_of_support
from fastcmv._kernels.weights import ordered_bits
from fastcmv._measure.columns import Columns, Weights
from fastcmv._measure.conditional import RulePass, set_bandwidth, sums_about
from fastcmv._measure.grid import sampled
from fastcmv._measure.order import QuantilePass
from fastcmv._mpi.ranks import Ranks
from fastcmv._numba.arrays import Floats, Integers
from fastcmv._numba.jit import kernel
from fastcmv._numba.threads import chunk_range, parallel_for

DIGIT = 11  # bits found in a round: more would take fewer rounds, but larger messages
SHIFTS = (53, 42, 31, 20, 9, 0)  # the last digit overlaps the one before it
_CHUNK = 4096  # particles that stay in the cache while each histogram reads them


def rows_of(columns: Columns) -> Floats:
    """The values of the columns. Python does not see those that are a view of the state."""
    particles = columns.particles
    return columns.values if columns.values.size else particles.states(copy=False).reshape(1, -1)


def pool_sample(ranks: Ranks, columns: Columns, sample: Floats) -> None:
    """Give every rank the sample that `draw_sample` would take of the whole cloud."""
    particles = columns.particles
    chosen = np.array([sampled(k, particles.whole) for k in range(sample.shape[1])])
    places = chosen - particles.scope.origin
    here = (places >= 0) & (places < particles.n)
    sample[:] = 0.0
    sample[:, here] = rows_of(columns)[:, places[here]]
    ranks.add_up(sample)


@kernel
def _tally(
    part: int,
    parts: int,
    words: Integers,
    weights: Floats,
    factor: float,
    lows: Integers,
    shift: int,
    masses: Integers,
) -> None:
    """Add this part's particles to its histograms, ``masses[part]``: one for each of ``lows``.

    ``words`` are the values' bits. In their order as integers, a histogram's bins are consecutive
    stretches of 2^shift floats from its low on.
    """
    start, stop = chunk_range(part, parts, words.size)
    for first in range(start, stop, _CHUNK):
        for k in range(lows.size):
            bins = masses[part, k]
            low = lows[k] >> shift
            for i in range(first, min(first + _CHUNK, stop)):
                digit = np.uint64((ordered_bits(words[np.uint64(i)]) >> shift) - low)
                if digit < np.uint64(2**DIGIT):
                    bins[digit] += mass_of(weights, factor, i)


@kernel
def _tally_all(
    words: Integers, weights: Floats, factor: float, lows: Integers, shift: int, masses: Integers
) -> None:
    parallel_for(_tally, len(masses), (words, weights, factor, lows, shift, masses))


def pooled_quantiles(ranks: Ranks, values: Floats, weights: Weights, levels: Floats) -> Floats:
    """The quantiles of all the ranks' ``values``. Levels 0 and 1 are the ends of the support."""
    unequal = weights.values[: 0 if weights.equal else None]
    found = np.empty(levels.size)
    inner = (levels > 0) & (levels < 1)
    if inner.any():
        found[inner] = _select(ranks, values.view(np.int64), unequal, weights, levels[inner])
    for level, sign in ((0, -1.0), (1, 1.0)):
        if level in levels:
            ends = ranks.stack(end_of_support(values, unequal, sign))
            found[levels == level] = sign * (sign * ends).max()
    return found


def _select(
    ranks: Ranks, words: Integers, unequal: Floats, weights: Weights, levels: Floats
) -> Floats:
    """Radix selection: each round finds the next digit of every quantile.

    Masses are integers, so their sum does not depend on how the cloud is split among the ranks.
    """
    n = weights.particles.whole
    threads = weights.particles.threads
    factor = mass_per_weight(float(n)) if weights.equal else TOTAL_MASS
    slack = ROUNDING + 2 * n / TOTAL_MASS  # as in one process
    lows = np.full(levels.size, -(2**63))
    each = np.arange(levels.size)
    for shift in SHIFTS:
        distinct, which = np.unique(lows, return_inverse=True)
        masses = np.zeros((threads, distinct.size, 2**DIGIT), np.int64)
        _tally_all(words, unequal, factor, distinct, shift, masses)
        below = np.pad(ranks.add_up(masses.sum(0)).cumsum(1), [(0, 0), (1, 0)])[which]
        if shift == SHIFTS[0]:
            wanted = np.ceil(levels * (1 - slack) * below[0, -1]).clip(1).astype(np.int64)
        digits = (below[:, 1:] < wanted[:, None]).sum(1)
        wanted -= below[each, digits]
        lows += digits << shift
    return ordered_bits.py_func(lows).view(float)


class PooledQuantiles:
    def __init__(self, ranks: Ranks, task: QuantilePass) -> None:
        self._ranks = ranks
        self._task = task

    def __call__(self) -> None:
        task = self._task
        for values, targets in zip(rows_of(task.columns), task.targets.T, strict=True):
            found = pooled_quantiles(self._ranks, values, task.weights, task.levels)
            task.particles.scope.values[targets] = found


class PooledBandwidth:
    def __init__(self, ranks: Ranks, task: RulePass) -> None:
        self._ranks = ranks
        self._task = task

    def __call__(self) -> None:
        task = self._task
        (values,) = rows_of(self._task.given)
        task.quartiles[:] = pooled_quantiles(self._ranks, values, task.weights, task.levels)
        sums = self._ranks.stack(sums_about(values, task.weights.values, task.quartiles[1]))
        pool_sample(self._ranks, task.given, task.sample)
        set_bandwidth(task, *sums.sum(0))
