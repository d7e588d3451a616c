"""Weighted moments of blocks, and their merge in a fixed order.

A block's summary is a row of numbers, for weights w relative to the block's largest:

    PEAK        the logarithm of that largest weight
    TOTAL       Σ w
    SQUARES     Σ w²
    from FIRST  for each variable x, its mean and Σ w (x - mean)²
    then        for each chosen pair of variables, Σ w (x - mean of x) (y - mean of y)

Nothing is ever squared before it is centred, so a large offset costs no accuracy. The merge is that
of Chan, Golub and LeVeque (1979), with weights.
"""

from fastcmv._kernels.maths.exponential import exp_weight
from fastcmv._kernels.rows import fill
from fastcmv._numba.arrays import Floats, Integers
from fastcmv._numba.jit import inlined, kernel

PEAK, TOTAL, SQUARES, FIRST = range(4)
# A higher bound makes the search longer. A lower one admits a particle further from the mean, and
# so loses more digits of the variance.
_HEAVY = 0.05


@kernel
def heavy_particle(weights: Floats) -> int:
    """A particle whose weight is near the peak's, 1: it cannot lie far from the block's mean."""
    for i in range(weights.size):
        if weights[i] > _HEAVY:
            return i
    return 0


@kernel(sums=True)
def _sums_about(weights: Floats, values: Floats, anchor: float) -> tuple[float, float]:
    """Σ w (x - anchor) and Σ w (x - anchor)²."""
    first = second = 0.0
    for i in range(weights.size):
        offset = _difference(values[i], anchor)
        first += weights[i] * offset
        second += weights[i] * offset * offset
    return first, second


@inlined
def _difference(value: float, centre: float) -> float:
    """Kept apart from the sums, whose licence to reorder would undo the centring."""
    return value - centre


@kernel
def mean_and_spread(
    weights: Floats, total: float, values: Floats, anchor: float
) -> tuple[float, float]:
    """The mean and the centred sum of squares, in one pass about a heavy particle's value."""
    first, second = _sums_about(weights, values, anchor)
    shift = first / total if total > 0 else first
    spread = second - shift * first
    return anchor + shift, 0.0 if spread < 0 else spread


@kernel(sums=True)
def centred_product(weights: Floats, a: Floats, mean_a: float, b: Floats, mean_b: float) -> float:
    """Σ w (a - mean_a) (b - mean_b)."""
    total = 0.0
    for i in range(weights.size):
        total += weights[i] * _difference(a[i], mean_a) * _difference(b[i], mean_b)
    return total


@kernel
def merge_summaries(blocks: Floats, variables: int, pairs: Integers, out: Floats) -> None:
    """Write to ``out`` one summary of all the blocks, with (co)variances in place of centred sums.

    ``pairs`` has a row of two variables for each sum of products. The blocks' ``PEAK`` column is
    overwritten with their scales.
    """
    products = FIRST + 2 * variables
    top = 0  # the block with the largest weight, about whose means the others are summed
    for b in range(len(blocks)):
        if blocks[b, PEAK] > blocks[top, PEAK]:
            top = b
    fill(out, 0.0)
    out[PEAK] = blocks[top, PEAK]
    for b in range(len(blocks)):
        scale = blocks[b, PEAK] = exp_weight(blocks[b, PEAK] - out[PEAK])
        out[TOTAL] += scale * blocks[b, TOTAL]
        out[SQUARES] += scale * scale * blocks[b, SQUARES]
        for at in range(FIRST, products, 2):
            out[at] += scale * blocks[b, TOTAL] * (blocks[b, at] - blocks[top, at])
    for at in range(FIRST, products, 2):
        out[at] = blocks[top, at] + out[at] / out[TOTAL]

    # The variance within the blocks, plus that between their means.
    for b in range(len(blocks)):
        block = blocks[b]
        scale = block[PEAK] / out[TOTAL]
        for at in range(FIRST, products, 2):
            offset = block[at] - out[at]
            out[at + 1] += scale * (block[at + 1] + block[TOTAL] * offset * offset)
        for pair in range(len(pairs)):
            i = FIRST + 2 * pairs[pair, 0]
            j = FIRST + 2 * pairs[pair, 1]
            between = block[TOTAL] * (block[i] - out[i]) * (block[j] - out[j])
            out[products + pair] += scale * (block[products + pair] + between)
