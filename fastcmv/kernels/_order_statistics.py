"""Weighted quantiles and ranks."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastcmv._kernels.checks import (
    InputError,
    check_range,
    check_sortable,
    checked_values,
    weights_for,
)
from fastcmv._kernels.dual import dual, floats, shaped_like, threaded, working_memory
from fastcmv._kernels.order.quantiles import quantiles, ranks
from fastcmv._kernels.order.workspace import workspace_size
from fastcmv._numba.arrays import Floats

_quantiles = threaded(quantiles)
_ranks = threaded(ranks)


@dual
def weighted_quantile(values: ArrayLike, q: ArrayLike, weights: ArrayLike | None = None) -> Any:
    """The smallest value whose weighted distribution function reaches ``q``, in O(N).

    ``q`` is a number from 0 to 1, or a sequence of them. The answer is never a value of zero
    weight, and a step that misses ``q`` only by rounding counts as reaching it.

    ``values`` has shape (N,), and ``weights`` are by default equal.

    >>> weighted_quantile([5, 0, 2], [0.6, 0.95], weights=[1, 6, 3])
    array([0., 5.])
    """
    check_sortable(values, None)
    x = checked_values(values, "values")
    given = floats(q, "q")
    w = weights_for(x.size, weights, "weights")
    if given.ndim > 1:
        raise InputError("q has {} dimensions: give a number or a sequence", given.ndim)
    levels = given.reshape(given.size)
    check_range(levels, "q", 0.0, 1.0, "it must lie between 0 and 1")
    found = np.empty(levels.size)
    _quantiles(x.size, x, w, levels, found, working_memory(workspace_size(x.size)))
    return shaped_like(found, given)


@dual
def weighted_rank(values: ArrayLike, weights: ArrayLike | None = None) -> Floats:
    """For each of ``values``, the share of the weight at or below it. Ties share the upper rank.

    >>> weighted_rank([5, 0, 2, 0], weights=[1, 2, 3, 4])
    array([1. , 0.6, 0.9, 0.6])
    """
    check_sortable(values, None)
    x = checked_values(values, "values")
    w = weights_for(x.size, weights, "weights")
    ranked = np.empty(x.size)
    _ranks(x.size, x, w, ranked, working_memory(workspace_size(x.size)))
    return ranked
