"""Wasserstein distances between weighted clouds: on the line, and sliced in more dimensions."""

import math

import numpy as np
from numpy.typing import ArrayLike

from fastcmv._kernels.checks import (
    LARGEST,
    InputError,
    as_rows,
    check_sortable,
    checked_count,
    checked_points,
    checked_values,
    count_within,
    vector,
    weights_for,
)
from fastcmv._kernels.dual import dual, threaded, working_memory
from fastcmv._kernels.order.wasserstein import wasserstein, wasserstein_sorted
from fastcmv._kernels.order.workspace import workspace_size
from fastcmv._kernels.weights import total_and_squares
from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import kernel
from fastcmv._numba.threads import chunk_range, parallel_for
from fastcmv.kernels._sampling import standard_normals

_unsorted_distance = threaded(wasserstein)
_sorted_distance = threaded(wasserstein_sorted)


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
    """NaN if both clouds have weight at the same infinity."""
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

    ``u_values`` and ``v_values`` are the clouds, and ``u_weights`` and ``v_weights`` their weights,
    by default equal.

    >>> round(wasserstein_1d([5, 0, 2], [4, 1], [1, 6, 3], [3, 1]), 12)
    2.35
    """
    check_sortable(u_values, v_values)
    u, u_w, u_ends = _cloud(u_values, u_weights, "u_values", "u_weights")
    v, v_w, v_ends = _cloud(v_values, v_weights, "v_values", "v_weights")
    if u_ends or v_ends:
        return _infinite_distance(u_ends, v_ends)
    items = u.size + v.size
    return _unsorted_distance(items, u, v, u_w, v_w, working_memory(workspace_size(items)))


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
    """`wasserstein_1d` for values that never decrease: one merge, with no working memory.

    ``u_values`` and ``v_values`` are the clouds, and ``u_weights`` and ``v_weights`` their weights,
    by default equal.
    """
    u, u_w, u_ends = _cloud(u_values, u_weights, "u_values", "u_weights")
    v, v_w, v_ends = _cloud(v_values, v_weights, "v_values", "v_weights")
    _check_sorted(u, "u_values")
    _check_sorted(v, "v_values")
    if u_ends or v_ends:
        return _infinite_distance(u_ends, v_ends)
    return _sorted_distance(u.size + v.size, u, v, u_w, v_w)


@kernel
def _project_part(
    part: int, parts: int, points: Floats, origin: Floats, direction: Floats, out: Floats
) -> None:
    """Write (point - origin) · direction to ``out``."""
    start, stop = chunk_range(part, parts, out.size)
    points = points[start:stop]
    out = out[start:stop]
    for i in range(out.size):
        along = 0.0
        for j in range(direction.size):
            along += (points[i, j] - origin[j]) * direction[j]
        out[i] = along


@threaded
@kernel
def _project(points: Floats, origin: Floats, direction: Floats, out: Floats, threads: int) -> None:
    parallel_for(_project_part, threads, (points, origin, direction, out))


@dual
def sliced_wasserstein(
    u_values: ArrayLike,
    v_values: ArrayLike,
    u_weights: ArrayLike | None = None,
    v_weights: ArrayLike | None = None,
    n_directions: int = 100,
    seed: int | None = 0,
) -> float:
    """The mean W1 between two clouds of shapes (N, d) and (M, d), projected on random directions.

    The directions are uniform on the sphere, so the error falls as 1 / √n_directions. The default
    seed is fixed, so that distances between several clouds use the same directions.

    ``u_values`` and ``v_values`` are the clouds, and ``u_weights`` and ``v_weights`` their weights,
    by default equal.
    """
    check_sortable(u_values, v_values)
    u = as_rows(checked_points(u_values, "u_values"))
    v = as_rows(checked_points(v_values, "v_values"))
    u_w = weights_for(len(u), u_weights, "u_weights")
    v_w = weights_for(len(v), v_weights, "v_weights")
    d = u.shape[1]
    count = checked_count(n_directions, "n_directions")
    if v.shape[1] != d:
        raise InputError("u_values has {} components but v_values has {}", d, v.shape[1])
    if count == 0:
        raise InputError("n_directions is {}: give at least 1", count)

    directions = standard_normals(count * d, seed).reshape(count, d)
    items = len(u) + len(v)
    u_line = np.empty(len(u))
    v_line = np.empty(len(v))
    work = working_memory(workspace_size(items))
    origin = u[u_w.argmax() if u_w.size else 0]  # within the cloud, so an offset costs no digits
    total = 0.0
    for direction in directions:
        _project(u.size, u, origin, direction, u_line)
        _project(v.size, v, origin, direction, v_line)
        length = math.sqrt(total_and_squares(direction)[1])
        total += _unsorted_distance(items, u_line, v_line, u_w, v_w, work) / length
    return total / count
