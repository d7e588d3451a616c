"""The exact forward and backward recursions for models with one anchor.

The anchor, the event by which a cluster is remembered, is the state of a hidden Markov chain
(Crisan, Kurtz and Ortiz-Latorre, Remark 2.5). Before event i the states are "idle", with no anchor,
and each earlier event. Anchors are visited a tile at a time, so that the loops run in vectors.

`forward` gives the likelihood by sums over states, and the likeliest labelling by maxima (Viterbi,
1967). Its weights are logarithms, relative to the likelihood of pure noise. An anchor's weight is
stored without its survival factor, so that only a mother's ever changes.

`backward` passes posterior probability from each state to those that it came from. It works with
probabilities and not with likelihoods, so what underflows is negligible.
"""

import math
from typing import Self

import numpy as np

from fastcmv._compiler.frame import Frame, TileLoop
from fastcmv._kernels.maths import exp_weight, log, where
from fastcmv._kernels.rows import fill
from fastcmv._kernels.weights import LOWEST, peak_of
from fastcmv._numba.arrays import Floats, Floats1, Floats2, Floats3, Integers1
from fastcmv._numba.jit import kernel
from fastcmv._numba.structs import Struct
from fastcmv.clusters._evaluation import TILE

NO_ANCHOR = -1
# These two say, in logarithms, when an anchor may be skipped. Smaller values would skip more, but
# could change the last bits of a result.
_NEGLIGIBLE = 64.0  # 10^9 terms this far below a sum are still below its last bit
_LARGEST = 711.0  # above the logarithm of any sum of two floats


class Pairs(Struct):
    """The events in time order, the model's values at each, and room for one tile.

    The latest-point model is run as a domino model that never ends and whose anchors also start
    clusters.
    """

    loop: TileLoop  # the model's `follow`, and its `follow_total` if that names the age
    frame: Frame
    times: Floats1
    marks: Floats2  # a row for each event
    tiles: Floats3  # the marks again, a column for each anchor
    noise: Floats1  # the model's `noise` at each event
    start: Floats1  # and its `start`
    added_start: Floats1  # what is added to `follow`: `start` in the latest-point model, else 0
    rates: Floats1  # each anchor's `follow_total` if that is a rate, else empty
    t_start: float
    idle_rate: float  # the hazard of having no anchor, less that which all states share
    end: float  # the probability that a follower ends its cluster
    anchor_stays: bool  # whether an anchor outlasts its followers, as a mother does
    event: int  # the current one
    tile: int  # the last that was evaluated, whose anchors the arrays below describe
    out: Floats2  # for each anchor, `follow` and its total since the anchor
    weights: Floats1  # each anchor's log-weight just before the event
    terms: Floats1  # the log-weight of its producing the event


class InvalidValue(Exception):
    """``Pairs.out`` holds a number that is negative, NaN or infinite."""


class Trellis(Struct):
    """The log-weights of all states, and what `backward` needs to know of each event."""

    maximises: bool  # maxima in place of sums
    anchors: Floats1  # the weight of each event as the anchor
    ceilings: Floats1  # no weight in the tile is higher, since survival only falls
    floor: float  # tiles whose ceiling is no higher are left out of the current event
    idle: float  # the weight of having no anchor
    total: float  # of all states, just before the current event
    followed: Floats1  # the weight of the event's coming from any anchor
    source: Integers1  # with maxima, from which
    oldest: Integers1  # the oldest tile that mattered
    inherited: Floats1  # of the event's weight as an anchor, the share that came from anchors
    ended: Floats1  # of the idle weight after it, the share that came from anchors
    filtered: Floats1  # the probability that the event is a member, given those up to it

    @classmethod
    def empty(cls, n: int, maximises: bool) -> Self:
        return cls(
            maximises=maximises,
            **{name: np.full(n, -np.inf) for name in ("anchors", "ceilings", "followed")},
            **{name: np.zeros(n) for name in ("inherited", "ended", "filtered")},
            source=np.zeros(n, np.int64),
            oldest=np.arange(n) // TILE,
        )


class Trellises(Struct):
    """Recursions that share the evaluations of the model."""

    each: list[Trellis]


class BackwardPass(Struct):
    """The state just after the current event, given all events, and the results for later ones."""

    sums: Trellis
    maxima: Trellis
    anchors: Floats1  # the probability of each
    idle: float  # the probability of having none
    state: int  # the anchor on the likeliest labelling
    chances: Floats1  # of each anchor in a tile being the parent
    membership: Floats1
    labels: Integers1
    parent: Integers1
    parent_probability: Floats1


@kernel
def forward(pairs: Pairs, trellises: Trellises, budget: int) -> int:
    """Take events until about ``budget`` tiles are evaluated, and return how many are left.

    Reads the events and model in ``pairs``, advances ``pairs.event``, and writes each trellis.
    """
    while budget > 0 and pairs.event < pairs.times.size:
        i = pairs.event
        gap = pairs.times[i] - (pairs.times[i - 1] if i else pairs.t_start)
        for trellis in trellises.each:
            trellis.idle -= pairs.idle_rate * gap
            trellis.total = trellis.idle
            _raise_floor(pairs, trellis)
        for tile in range((i - 1) // TILE, -1, -1):  # the newest first, to raise the floors early
            wanted = pairs.anchor_stays
            for trellis in trellises.each:
                wanted |= trellis.ceilings[tile] > trellis.floor
            if wanted:
                _evaluate_tile(pairs, tile)
                for trellis in trellises.each:
                    _add_tile(pairs, trellis, tile)
                budget -= 1
        for trellis in trellises.each:
            _finish_event(pairs, trellis)
        pairs.event = i + 1
        budget = budget - 1
    return pairs.times.size - pairs.event


@kernel
def backward(pairs: Pairs, posterior: BackwardPass, budget: int) -> int:
    """Undo events until about ``budget`` tiles are evaluated, and return how many are left.

    Reads the finished trellises, takes ``pairs.event`` back, and writes ``posterior``.
    The mothers' weights in ``posterior.sums`` are taken back too, which keeps the memory O(n).
    """
    sums = posterior.sums
    while budget > 0 and pairs.event > 0:
        pairs.event -= 1
        i = pairs.event
        own = posterior.anchors[i]
        ended = posterior.idle * sums.ended[i]
        inherited = own * sums.inherited[i]
        posterior.membership[i] = own + ended
        posterior.idle = (posterior.idle - ended) + (own - inherited)
        oldest = 0 if pairs.anchor_stays else sums.oldest[i]
        for tile in range((i - 1) // TILE, oldest - 1, -1):
            _undo_tile(pairs, posterior, tile, inherited + ended)
            budget -= 1
        _trace_back(posterior, i)
        budget -= 1
    return pairs.event


@kernel
def _evaluate_tile(pairs: Pairs, tile: int) -> None:
    """Write ``pairs.out`` for the current event and the earlier anchors of a tile."""
    frame = pairs.frame
    first = tile * TILE
    now = pairs.times[pairs.event]
    lanes = min(TILE, pairs.event - first)
    pairs.tile = tile
    frame.lanes = lanes
    frame.x = pairs.tiles[tile]
    frame.point = pairs.marks[pairs.event]
    ages = frame.z[0]
    times = pairs.times[first:]
    for j in range(lanes):
        ages[j] = now - times[j]
    pairs.loop(frame, pairs.out)
    follow = pairs.out[0]
    exposure = pairs.out[1]
    if pairs.rates.size:
        rates = pairs.rates[first:]
        for j in range(lanes):
            exposure[j] = rates[j] * ages[j]
    valid = True
    for j in range(lanes):
        valid &= (follow[j] >= 0) & (follow[j] < math.inf)
        valid &= (exposure[j] >= 0) & (exposure[j] < math.inf)
    if not valid:
        raise InvalidValue


@kernel
def _weigh_survival(pairs: Pairs, anchors: Floats) -> None:
    """Write ``pairs.weights``: the tile's ``anchors``, less their exposure in ``pairs.out``."""
    weights = pairs.weights
    exposure = pairs.out[1]
    for j in range(anchors.size):
        weights[j] = anchors[j] - exposure[j]


@kernel
def _weigh_parents(pairs: Pairs) -> None:
    """Write ``pairs.terms``, from ``pairs.weights`` and the intensities in ``pairs.out``."""
    terms = pairs.terms
    weights = pairs.weights
    follow = pairs.out[0]
    added_start = pairs.added_start[pairs.event]
    for j in range(pairs.frame.lanes):
        terms[j] = weights[j] + log(follow[j] + added_start)


@kernel
def _update_mothers(pairs: Pairs, anchors: Floats, maximises: bool, sign: float) -> None:
    """Add to the tile's ``anchors`` their gain from an event that may be their follower.

    Reads ``pairs.out``. A ``sign`` of -1 takes the gain away again.
    """
    follow = pairs.out[0][: anchors.size]
    noise = pairs.noise[pairs.event]
    stay = 1 - pairs.end
    most = stay * peak_of(follow)
    if (max(noise, most) if maximises else noise + most) == noise:
        return  # no mother gains as much as a rounding
    level = log(noise)
    for j in range(anchors.size):
        keep = stay * follow[j]
        anchors[j] += sign * (log(where(maximises, max(noise, keep), noise + keep)) - level)


@kernel
def _position_of(values: Floats, value: float) -> int:
    """The last place that holds ``value``, which must be there."""
    position = 0
    for j in range(values.size):
        position = max(position, where(values[j] == value, j, 0))
    return position


@kernel
def _combine(maximises: bool, a: float, b: float) -> tuple[float, float]:
    """The sum or maximum of two log-weights, and the share of it that the first has."""
    if maximises or min(a, b) == -math.inf:
        return max(a, b), 1.0 if a > b else 0.0
    ratio = math.exp(-abs(a - b))
    return max(a, b) + math.log1p(ratio), (1.0 if a > b else ratio) / (1 + ratio)


@kernel(sums=True)
def _add_logs(total: float, logs: Floats, peak: float) -> float:
    """log(exp(total) + Σ exp(logs)), where ``peak`` is the largest of ``logs``."""
    if peak == LOWEST or peak < total - _NEGLIGIBLE:
        return total
    scaled = 0.0
    for j in range(logs.size):
        scaled += exp_weight(logs[j] - peak)
    return _combine(np.bool_(False), total, peak + math.log(scaled))[0]


@kernel
def _raise_floor(pairs: Pairs, trellis: Trellis) -> None:
    """Write ``trellis.floor``, below which an anchor changes no sum, whatever ``follow`` is.

    Its term would be added to those of the anchors so far, and then to the idle state's.
    """
    i = pairs.event
    beside = trellis.idle + math.log(min(pairs.start[i], pairs.noise[i]))
    floor = min(max(trellis.followed[i], beside) - _LARGEST, trellis.total) - _NEGLIGIBLE
    trellis.floor = max(floor, LOWEST)


@kernel
def _add_tile(pairs: Pairs, trellis: Trellis, tile: int) -> None:
    """Add the evaluated tile's anchors to the event's ``total`` and ``followed``.

    Also writes the tile's ceiling, the floor, ``oldest``, ``source`` and the mothers' weights.
    """
    i = pairs.event
    first = tile * TILE
    lanes = pairs.frame.lanes
    anchors = trellis.anchors[first : first + lanes]
    weights = pairs.weights[:lanes]
    terms = pairs.terms[:lanes]
    _weigh_survival(pairs, anchors)
    ceiling = peak_of(weights)
    trellis.ceilings[tile] = ceiling
    if ceiling > trellis.floor:
        trellis.oldest[i] = tile
        _weigh_parents(pairs)
        peak = peak_of(terms)
        if not trellis.maximises:
            trellis.total = _add_logs(trellis.total, weights, ceiling)
            trellis.followed[i] = _add_logs(trellis.followed[i], terms, peak)
        else:
            trellis.total = max(trellis.total, ceiling)
            if peak > max(trellis.followed[i], LOWEST):
                trellis.followed[i] = peak
                trellis.source[i] = first + _position_of(terms, peak)
        _raise_floor(pairs, trellis)
    if pairs.anchor_stays:
        _update_mothers(pairs, anchors, trellis.maximises, 1.0)


@kernel
def _finish_event(pairs: Pairs, trellis: Trellis) -> None:
    """Make the event an anchor, and let it end a cluster.

    Reads ``total`` and ``followed``. Writes ``idle``, and the event's entries in the trellis.
    """
    i = pairs.event
    maximises = trellis.maximises
    noise = math.log(pairs.noise[i])
    followed = trellis.followed[i] - noise
    started = trellis.idle + math.log(pairs.start[i]) - noise
    as_member, _ = _combine(maximises, followed, started)
    _, trellis.filtered[i] = _combine(maximises, as_member, trellis.total)
    passed_on = -math.inf if pairs.anchor_stays else followed + math.log1p(-pairs.end)
    trellis.anchors[i], trellis.inherited[i] = _combine(maximises, passed_on, started)
    trellis.idle, trellis.ended[i] = _combine(
        maximises, followed + math.log(pairs.end), trellis.idle
    )
    trellis.ceilings[i // TILE] = max(trellis.ceilings[i // TILE], trellis.anchors[i])


@kernel(sums=True)
def _follow_mothers(pairs: Pairs, probabilities: Floats, chances: Floats) -> float:
    """Write the ``chances`` that the event follows each mother and she stays; return their sum.

    ``probabilities`` are those of the tile's anchors just after the event.
    """
    follow = pairs.out[0]
    noise = pairs.noise[pairs.event]
    stay = 1 - pairs.end
    total = 0.0
    for j in range(chances.size):
        chances[j] = probabilities[j] * (stay * follow[j] / (noise + stay * follow[j]))
        total += chances[j]
    return total


@kernel
def _share_among_anchors(
    pairs: Pairs, probabilities: Floats, chances: Floats, mass: float, total: float
) -> None:
    """Share ``mass`` among the anchors by ``pairs.terms``, whose log-sum is ``total``.

    Adds to their ``probabilities``, and to their ``chances`` of being the event's parent.
    """
    terms = pairs.terms
    follow = pairs.out[0]
    added_start = pairs.added_start[pairs.event]
    for j in range(chances.size):
        flow = mass * exp_weight(min(terms[j] - total, 0.0))
        probabilities[j] += flow
        chances[j] += where(follow[j] > 0, flow * (follow[j] / (follow[j] + added_start)), 0.0)


@kernel
def _undo_tile(pairs: Pairs, posterior: BackwardPass, tile: int, mass: float) -> None:
    """Take a tile's anchors back to before the event, which passes them the probability ``mass``.

    Writes their probabilities, and the event's membership, label and likeliest parent.
    """
    _evaluate_tile(pairs, tile)
    i = pairs.event
    sums = posterior.sums
    first = tile * TILE
    lanes = pairs.frame.lanes
    anchors = sums.anchors[first : first + lanes]
    chances = posterior.chances[:lanes]
    probabilities = posterior.anchors[first:]
    if pairs.anchor_stays:
        _update_mothers(pairs, anchors, sums.maximises, -1.0)
        posterior.membership[i] += _follow_mothers(pairs, probabilities, chances)
        if first <= posterior.state < first + lanes:
            keep = (1 - pairs.end) * pairs.out[0, posterior.state - first]
            posterior.labels[i] = keep > pairs.noise[i]
    else:
        fill(chances, 0.0)
    if mass > 0 and tile >= sums.oldest[i]:
        _weigh_survival(pairs, anchors)
        _weigh_parents(pairs)
        _share_among_anchors(pairs, probabilities, chances, mass, sums.followed[i])
    peak = peak_of(chances)
    if peak > posterior.parent_probability[i]:
        posterior.parent_probability[i] = peak
        posterior.parent[i] = first + _position_of(chances, peak)


@kernel
def _trace_back(posterior: BackwardPass, i: int) -> None:
    """Take ``posterior.state`` one event back on the likeliest labelling, and write the label."""
    maxima = posterior.maxima
    if posterior.state == i:
        posterior.labels[i] = 1
        posterior.state = maxima.source[i] if maxima.inherited[i] else NO_ANCHOR
    elif posterior.state == NO_ANCHOR and maxima.ended[i]:
        posterior.labels[i] = 2
        posterior.state = maxima.source[i]
