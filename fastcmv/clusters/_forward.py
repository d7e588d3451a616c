"""The forward recursion over anchors, with sums or, for the likeliest labelling, with maxima.

Weights are logarithms, relative to the likelihood of pure noise. An anchor's is stored without its
survival factor, so that only a mother's ever changes.
"""

import math
from typing import Self

import numpy as np

from fastcmv._kernels.maths import exp_weight
from fastcmv._kernels.weights import LOWEST, peak_of
from fastcmv._numba.arrays import Floats, Floats1, Integers1
from fastcmv._numba.jit import kernel
from fastcmv._numba.structs import Struct
from fastcmv.clusters._evaluation import TILE
from fastcmv.clusters._pairs import Pairs, credit, evaluate, position_of, produce, survive

_NEGLIGIBLE = 64.0  # 10^9 terms this far below a sum, in logs, are still below its last bit
_LARGEST = 711.0  # above the logarithm of any sum of two floats


class Ledger(Struct):
    """The weights of all states, and what the way back needs to know of each event."""

    best: bool  # maxima in place of sums
    anchors: Floats1
    ceilings: Floats1  # no weight in the tile is higher, since survival only falls
    floor: float  # tiles whose ceiling is no higher are left out of the current event
    idle: float  # the weight of having no anchor
    total: float  # of all states, just before the current event
    followed: Floats1  # the weight of the event's coming from any anchor
    source: Integers1  # with maxima, from which
    oldest: Integers1  # the oldest tile that mattered
    inherited: Floats1  # of the event's weight as an anchor, the share that came from anchors
    ended: Floats1  # of the idle weight after it, the share that came from anchors
    filtered: Floats1

    @classmethod
    def empty(cls, n: int, best: bool) -> Self:
        return cls(
            best=best,
            **{name: np.full(n, -np.inf) for name in ("anchors", "ceilings", "followed")},
            **{name: np.zeros(n) for name in ("inherited", "ended", "filtered")},
            source=np.zeros(n, np.int64),
            oldest=np.arange(n) // TILE,
        )


class Ledgers(Struct):
    """Recursions that share the evaluations of the model."""

    each: list[Ledger]


@kernel
def _merge(best: bool, a: float, b: float) -> tuple[float, float]:
    """The sum or maximum of two log-weights, and the share of it that the first has."""
    if best or min(a, b) == -math.inf:
        return max(a, b), 1.0 if a > b else 0.0
    ratio = math.exp(-abs(a - b))
    return max(a, b) + math.log1p(ratio), (1.0 if a > b else ratio) / (1 + ratio)


@kernel(sums=True)
def _add_all(total: float, logs: Floats, peak: float) -> float:
    if peak == LOWEST or peak < total - _NEGLIGIBLE:
        return total
    scaled = 0.0
    for j in range(logs.size):
        scaled += exp_weight(logs[j] - peak)
    return _merge(np.bool_(False), total, peak + math.log(scaled))[0]


@kernel
def _raise_floor(pairs: Pairs, ledger: Ledger) -> None:
    """An anchor below the floor changes no sum of this event, whatever ``follow`` returns.

    Its term would be added to those of the anchors so far, and then to the idle state's.
    """
    i = pairs.event
    beside = ledger.idle + math.log(min(pairs.start[i], pairs.noise[i]))
    floor = min(max(ledger.followed[i], beside) - _LARGEST, ledger.total) - _NEGLIGIBLE
    ledger.floor = max(floor, LOWEST)


@kernel
def _absorb(pairs: Pairs, ledger: Ledger, tile: int) -> None:
    i, first, lanes = pairs.event, tile * TILE, pairs.frame.lanes
    anchors = ledger.anchors[first : first + lanes]
    weights, terms = pairs.weights[:lanes], pairs.terms[:lanes]
    survive(pairs, anchors)
    ceiling = ledger.ceilings[tile] = peak_of(weights)
    if ceiling > ledger.floor:
        ledger.oldest[i] = tile
        produce(pairs)
        peak = peak_of(terms)
        if not ledger.best:
            ledger.total = _add_all(ledger.total, weights, ceiling)
            ledger.followed[i] = _add_all(ledger.followed[i], terms, peak)
        else:
            ledger.total = max(ledger.total, ceiling)
            if peak > max(ledger.followed[i], LOWEST):
                ledger.followed[i], ledger.source[i] = peak, first + position_of(terms, peak)
        _raise_floor(pairs, ledger)
    if pairs.keeps:
        credit(pairs, anchors, ledger.best, 1.0)


@kernel
def _close(pairs: Pairs, ledger: Ledger) -> None:
    """Make the event an anchor, and let it end a cluster."""
    i, best = pairs.event, ledger.best
    noise = math.log(pairs.noise[i])
    followed, started = ledger.followed[i] - noise, ledger.idle + math.log(pairs.start[i]) - noise
    ledger.filtered[i] = _merge(best, _merge(best, followed, started)[0], ledger.total)[1]
    passed_on = -math.inf if pairs.keeps else followed + math.log1p(-pairs.end)
    ledger.anchors[i], ledger.inherited[i] = _merge(best, passed_on, started)
    ledger.idle, ledger.ended[i] = _merge(best, followed + math.log(pairs.end), ledger.idle)
    ledger.ceilings[i // TILE] = max(ledger.ceilings[i // TILE], ledger.anchors[i])


@kernel
def forward(pairs: Pairs, ledgers: Ledgers, budget: int) -> int:
    """Take events until about ``budget`` tiles are evaluated, and return how many are left."""
    while budget > 0 and pairs.event < pairs.times.size:
        i = pairs.event
        gap = pairs.times[i] - (pairs.times[i - 1] if i else pairs.t_start)
        for ledger in ledgers.each:
            ledger.idle -= pairs.idle_rate * gap
            ledger.total = ledger.idle
            _raise_floor(pairs, ledger)
        for tile in range((i - 1) // TILE, -1, -1):  # the newest first, to raise the floors early
            wanted = pairs.keeps
            for ledger in ledgers.each:
                wanted |= ledger.ceilings[tile] > ledger.floor
            if wanted:
                evaluate(pairs, tile)
                for ledger in ledgers.each:
                    _absorb(pairs, ledger, tile)
                budget -= 1
        for ledger in ledgers.each:
            _close(pairs, ledger)
        pairs.event, budget = i + 1, budget - 1
    return pairs.times.size - pairs.event
