"""What a tile of anchors means for one later event."""

import math

from fastcmv._compiler.frame import Frame, TileLoop
from fastcmv._kernels.maths import log, where
from fastcmv._kernels.weights import peak_of
from fastcmv._numba.arrays import Floats, Floats1, Floats2, Floats3
from fastcmv._numba.jit import kernel
from fastcmv._numba.structs import Struct
from fastcmv.clusters._evaluation import TILE


class Pairs(Struct):
    """The events in time order, the model's values at each, and room for one tile.

    The latest-point model is run as a domino model that never ends and whose anchors also start
    clusters.
    """

    loop: TileLoop
    frame: Frame
    times: Floats1
    marks: Floats2
    tiles: Floats3  # the marks again, a column for each anchor
    noise: Floats1
    start: Floats1
    boost: Floats1  # what is added to `follow`: `start` in the latest-point model, else 0
    rates: Floats1  # each anchor's `follow_total` if that is a rate, else empty
    t_start: float
    idle_rate: float  # the hazard of having no anchor, less that which all states share
    end: float
    keeps: bool  # whether an anchor outlasts its followers
    event: int
    tile: int
    out: Floats2  # for each anchor, `follow` and its total since the anchor
    weights: Floats1
    terms: Floats1


class InvalidValue(Exception):
    """``Pairs.out`` holds a number that is negative, NaN or infinite."""


@kernel
def evaluate(pairs: Pairs, tile: int) -> None:
    """Fill ``out`` for the current event and the earlier anchors of a tile."""
    frame, first, now = pairs.frame, tile * TILE, pairs.times[pairs.event]
    lanes = min(TILE, pairs.event - first)
    pairs.tile, frame.lanes = tile, lanes
    frame.x, frame.point = pairs.tiles[tile], pairs.marks[pairs.event]
    ages, times = frame.z[0], pairs.times[first:]
    for j in range(lanes):
        ages[j] = now - times[j]
    pairs.loop(frame, pairs.out)
    follow, exposure = pairs.out[0], pairs.out[1]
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
def survive(pairs: Pairs, anchors: Floats) -> None:
    """Fill ``weights`` with the anchors' log-weights just before the event."""
    weights, exposure = pairs.weights, pairs.out[1]
    for j in range(anchors.size):
        weights[j] = anchors[j] - exposure[j]


@kernel
def produce(pairs: Pairs) -> None:
    """Fill ``terms`` with the log-weight of each anchor's producing the event."""
    terms, weights, follow = pairs.terms, pairs.weights, pairs.out[0]
    boost = pairs.boost[pairs.event]
    for j in range(pairs.frame.lanes):
        terms[j] = weights[j] + log(follow[j] + boost)


@kernel
def credit(pairs: Pairs, anchors: Floats, best: bool, sign: float) -> None:
    """Give mothers the gain from an event that may be their follower; a sign of -1 undoes it."""
    follow, noise, stay = pairs.out[0][: anchors.size], pairs.noise[pairs.event], 1 - pairs.end
    most = stay * peak_of(follow)
    if (max(noise, most) if best else noise + most) == noise:
        return
    level = log(noise)
    for j in range(anchors.size):
        keep = stay * follow[j]
        anchors[j] += sign * (log(where(best, max(noise, keep), noise + keep)) - level)


@kernel
def position_of(values: Floats, value: float) -> int:
    """The last place that holds ``value``, which must be there."""
    position = 0
    for j in range(values.size):
        position = max(position, where(values[j] == value, j, 0))
    return position
