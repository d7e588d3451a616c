"""The map from values to buckets.

It never decreases. It is linear near a centre and logarithmic beyond a width from it, so heavy
tails fill the buckets about as evenly as light ones. The centre has a bucket of its own: that takes
out the commonest tie at once, and makes every split a step forward, as a pivot does in quicksort.
"""

import numpy as np

from fastcmv._kernels.maths.bits import bits, where
from fastcmv._kernels.order.masses import power_of_two_below
from fastcmv._kernels.order.workspace import Labels
from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import inlined, kernel

_MAX_WIDTH = 1e300

Scale = tuple[float, float, float, int, int]
"""The centre, the width, buckets per unit of `_distance`, the centre's bucket and the last one."""


@inlined
def _distance(value: float, centre: float, width: float) -> float:
    """The bits of a float are a piecewise linear logarithm that costs nothing."""
    steps = bits(abs(value - centre) + width) - bits(width)
    return float(np.int32(steps >> np.uint64(32)) & np.int32(0x7FFFFFFF))


@inlined
def fit_scale(low: float, centre: float, high: float, width: float, buckets: int) -> Scale:
    """Spread ``low`` to ``high`` over at least four buckets. The end ones take what lies beyond."""
    width = power_of_two_below(width if width < _MAX_WIDTH else _MAX_WIDTH)
    left, right = _distance(low, centre, width), _distance(high, centre, width)
    density = (buckets - 4) / max(left + right, 1.0)
    return centre, width, density, 1 + int(left * density), buckets - 1


@kernel
def label(values: Floats, scale: Scale, labels: Labels) -> None:
    """Write each value's bucket. NaN joins the centre."""
    centre, width, density, middle, last = scale
    for i in range(values.size):
        value = values[i]
        away = 1.0 + np.floor(_distance(value, centre, width) * density)
        bucket = middle + where(value > centre, away, where(value < centre, -away, 0.0))
        labels[i] = np.int32(where(bucket > last, float(last), where(bucket < 0, 0.0, bucket)))
