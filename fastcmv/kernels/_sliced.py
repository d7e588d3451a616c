"""The sliced Wasserstein distance between clouds of vectors."""

import math

import numpy as np
from numpy.typing import ArrayLike

from fastcmv._kernels.order.workspace import workspace_size
from fastcmv._kernels.weights import total_and_squares
from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import kernel
from fastcmv._numba.threads import chunk_range, parallel_for
from fastcmv.kernels._checks import (
    InputError,
    as_rows,
    check_sortable,
    checked_points,
    weights_for,
)
from fastcmv.kernels._distances import unsorted_distance
from fastcmv.kernels._dual import dual, threaded
from fastcmv.kernels._sampling import checked_count, standard_normals
from fastcmv.kernels._working_memory import working_memory


@kernel
def _project_part(
    part: int, parts: int, points: Floats, origin: Floats, direction: Floats, out: Floats
) -> None:
    start, stop = chunk_range(part, parts, out.size)
    points, out = points[start:stop], out[start:stop]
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
    """
    check_sortable(u_values, v_values)
    u = as_rows(checked_points(u_values, "u_values"))
    v = as_rows(checked_points(v_values, "v_values"))
    u_w = weights_for(len(u), u_weights, "u_weights")
    v_w = weights_for(len(v), v_weights, "v_weights")
    d, count = u.shape[1], checked_count(n_directions, "n_directions")
    if v.shape[1] != d:
        raise InputError("u_values has {} components but v_values has {}", d, v.shape[1])
    if count == 0:
        raise InputError("n_directions is {}: give at least 1", count)
    directions, items = standard_normals(count * d, seed).reshape(count, d), len(u) + len(v)
    u_line, v_line, work = np.empty(len(u)), np.empty(len(v)), working_memory(workspace_size(items))
    origin = u[u_w.argmax() if u_w.size else 0]  # within the cloud, so an offset costs no digits
    total = 0.0
    for direction in directions:
        _project(u.size, u, origin, direction, u_line)
        _project(v.size, v, origin, direction, v_line)
        length = math.sqrt(total_and_squares(direction)[1])
        total += unsorted_distance(items, u_line, v_line, u_w, v_w, work) / length
    return total / count
