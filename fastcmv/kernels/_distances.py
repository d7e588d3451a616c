"""Wasserstein distances between weighted clouds on the line."""

import math

from numpy.typing import ArrayLike

from fastcmv._kernels.order.wasserstein import wasserstein
from fastcmv._kernels.order.wasserstein_sorted import wasserstein_sorted
from fastcmv._kernels.order.workspace import workspace_size
from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import kernel
from fastcmv.kernels._checks import (
    LARGEST,
    InputError,
    check_sortable,
    checked_values,
    count_within,
    vector,
    weights_for,
)
from fastcmv.kernels._dual import dual, threaded
from fastcmv.kernels._working_memory import working_memory

unsorted_distance, _sorted_distance = threaded(wasserstein), threaded(wasserstein_sorted)


@kernel
def _weighted_infinities(values: Floats, weights: Floats) -> int:
    """1 for weight at -inf, plus 2 for weight at +inf."""
    ends = 0
    for i in range(values.size):
        if math.isinf(values[i]) and (not weights.size or weights[i] > 0):
            ends |= 1 if values[i] < 0 else 2
    return ends


@dual
def _cloud(values: ArrayLike, weights: ArrayLike | None, name: str, weights_name: str) -> tuple:
    """Checked values and weights, and the infinities that have weight."""
    x = vector(values, name)
    w = weights_for(x.size, weights, weights_name)
    if count_within(x, -LARGEST, LARGEST) == x.size:
        return x, w, 0
    return x, w, _weighted_infinities(checked_values(x, name), w)


@dual
def _infinite_distance(u_ends: int, v_ends: int) -> float:
    return math.nan if u_ends & v_ends else math.inf


@dual
def wasserstein_1d(
    u_values: ArrayLike,
    v_values: ArrayLike,
    u_weights: ArrayLike | None = None,
    v_weights: ArrayLike | None = None,
) -> float:
    """The exact distance W1 = ∫ |F - G| dx between two weighted clouds, in about O(N).

    The values need not be sorted, nor the weights normalised. As in SciPy, weight at an infinite
    value gives inf, or NaN if both clouds have weight at the same infinity.

    >>> round(wasserstein_1d([5, 0, 2], [4, 1], [1, 6, 3], [3, 1]), 12)
    2.35
    """
    check_sortable(u_values, v_values)
    u, u_w, u_ends = _cloud(u_values, u_weights, "u_values", "u_weights")
    v, v_w, v_ends = _cloud(v_values, v_weights, "v_values", "v_weights")
    if u_ends or v_ends:
        return _infinite_distance(u_ends, v_ends)
    items = u.size + v.size
    return unsorted_distance(items, u, v, u_w, v_w, working_memory(workspace_size(items)))


@kernel
def _first_fall(values: Floats) -> int:
    """The first index whose value is below the one before, or 0."""
    for i in range(1, values.size):
        if values[i] < values[i - 1]:
            return i
    return 0


@dual
def _check_sorted(values: Floats, name: str) -> None:
    row = _first_fall(values)
    if row:
        raise InputError("{} falls at row {}: sort it, or use wasserstein_1d", name, row)


@dual
def wasserstein_1d_sorted(
    u_values: ArrayLike,
    v_values: ArrayLike,
    u_weights: ArrayLike | None = None,
    v_weights: ArrayLike | None = None,
) -> float:
    """`wasserstein_1d` for values that never decrease: one merge, with no working memory."""
    u, u_w, u_ends = _cloud(u_values, u_weights, "u_values", "u_weights")
    v, v_w, v_ends = _cloud(v_values, v_weights, "v_values", "v_weights")
    _check_sorted(u, "u_values")
    _check_sorted(v, "v_values")
    if u_ends or v_ends:
        return _infinite_distance(u_ends, v_ends)
    return _sorted_distance(u.size + v.size, u, v, u_w, v_w)
