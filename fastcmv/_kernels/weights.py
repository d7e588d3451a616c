"""From log-weights to weights, one block at a time.

A block's weights are relative to its own peak, so no pass waits for a global maximum.
"""

import numpy as np

from fastcmv._kernels.maths.exponential import exp_weight
from fastcmv._numba.arrays import Floats
from fastcmv._numba.intrinsics import bits, from_bits
from fastcmv._numba.jit import inlined, kernel

LOWEST = float(np.finfo(np.float64).min)


@inlined
def ordered_bits(word: int) -> int:
    """Maps a float's bits to an integer of the same order, and back."""
    return word ^ ((word >> 63) & (2**63 - 1))


@kernel
def peak_of(log_weights: Floats) -> float:
    """The largest log-weight, or ``LOWEST`` if all are minus infinity: safe to subtract."""
    top = ordered_bits(np.int64(bits(LOWEST)))
    for i in range(log_weights.size):  # a maximum of floats would not vectorise
        top = max(top, ordered_bits(np.int64(bits(log_weights[i]))))
    return from_bits(ordered_bits(top))


@kernel(sums=True)
def total_and_squares(weights: Floats) -> tuple[float, float]:
    """Σ w and Σ w²."""
    total = squares = 0.0
    for i in range(weights.size):
        total += weights[i]
        squares += weights[i] * weights[i]
    return total, squares


@kernel(interleave=4)
def exponentiate(weights: Floats, log_weights: Floats, peak: float) -> None:
    """Fill in the weights relative to ``peak``. A log-weight of NaN or plus infinity gives NaN."""
    for i in range(weights.size):
        weights[i] = exp_weight(log_weights[i] - peak)
