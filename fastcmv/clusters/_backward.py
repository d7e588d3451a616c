"""The way back: posterior probability flows from each state to those that it came from.

The flows are probabilities, not likelihoods, so what underflows is negligible.
"""

from fastcmv._kernels.maths import exp_weight, where
from fastcmv._kernels.rows import fill
from fastcmv._kernels.weights import peak_of
from fastcmv._numba.arrays import Floats, Floats1, Integers1
from fastcmv._numba.jit import kernel
from fastcmv._numba.structs import Struct
from fastcmv.clusters._evaluation import TILE
from fastcmv.clusters._forward import Ledger
from fastcmv.clusters._pairs import Pairs, credit, evaluate, position_of, produce, survive

NO_ANCHOR = -1


class Posterior(Struct):
    """The state just after the current event, given all events, and the results for later ones."""

    sums: Ledger
    maxima: Ledger
    anchors: Floats1  # the probability of each
    idle: float
    state: int  # on the likeliest labelling
    chances: Floats1  # of each anchor in a tile being the parent
    membership: Floats1
    labels: Integers1
    parent: Integers1
    parent_probability: Floats1


@kernel(sums=True)
def _kept(pairs: Pairs, probabilities: Floats, chances: Floats) -> float:
    """The chances that the event follows a mother who stays, and their sum."""
    follow, noise, stay, total = pairs.out[0], pairs.noise[pairs.event], 1 - pairs.end, 0.0
    for j in range(chances.size):
        chances[j] = probabilities[j] * (stay * follow[j] / (noise + stay * follow[j]))
        total += chances[j]
    return total


@kernel
def _flow(pairs: Pairs, probabilities: Floats, chances: Floats, mass: float, total: float) -> None:
    """Share ``mass`` among the anchors by their terms, whose sum over all tiles is ``total``."""
    terms, follow, boost = pairs.terms, pairs.out[0], pairs.boost[pairs.event]
    for j in range(chances.size):
        flow = mass * exp_weight(min(terms[j] - total, 0.0))
        probabilities[j] += flow
        chances[j] += where(follow[j] > 0, flow * (follow[j] / (follow[j] + boost)), 0.0)


@kernel
def _revisit(pairs: Pairs, posterior: Posterior, tile: int, mass: float) -> None:
    evaluate(pairs, tile)
    i, sums, first, lanes = pairs.event, posterior.sums, tile * TILE, pairs.frame.lanes
    anchors, chances = sums.anchors[first : first + lanes], posterior.chances[:lanes]
    probabilities = posterior.anchors[first:]
    if pairs.keeps:
        credit(pairs, anchors, sums.best, -1.0)
        posterior.membership[i] += _kept(pairs, probabilities, chances)
        if first <= posterior.state < first + lanes:
            keep = (1 - pairs.end) * pairs.out[0, posterior.state - first]
            posterior.labels[i] = keep > pairs.noise[i]
    else:
        fill(chances, 0.0)
    if mass > 0 and tile >= sums.oldest[i]:
        survive(pairs, anchors)
        produce(pairs)
        _flow(pairs, probabilities, chances, mass, sums.followed[i])
    peak = peak_of(chances)
    if peak > posterior.parent_probability[i]:
        posterior.parent_probability[i] = peak
        posterior.parent[i] = first + position_of(chances, peak)


@kernel
def _trace(posterior: Posterior, i: int) -> None:
    """One step back along the likeliest labelling."""
    maxima = posterior.maxima
    if posterior.state == i:
        posterior.labels[i] = 1
        posterior.state = maxima.source[i] if maxima.inherited[i] else NO_ANCHOR
    elif posterior.state == NO_ANCHOR and maxima.ended[i]:
        posterior.labels[i], posterior.state = 2, maxima.source[i]


@kernel
def backward(pairs: Pairs, posterior: Posterior, budget: int) -> int:
    """Undo events until about ``budget`` tiles are evaluated, and return how many are left."""
    sums = posterior.sums
    while budget > 0 and pairs.event > 0:
        i = pairs.event = pairs.event - 1
        own, ended = posterior.anchors[i], posterior.idle * sums.ended[i]
        inherited = own * sums.inherited[i]
        posterior.membership[i] = own + ended
        posterior.idle = (posterior.idle - ended) + (own - inherited)
        for tile in range((i - 1) // TILE, -1 if pairs.keeps else sums.oldest[i] - 1, -1):
            _revisit(pairs, posterior, tile, inherited + ended)
            budget -= 1
        _trace(posterior, i)
        budget -= 1
    return pairs.event
