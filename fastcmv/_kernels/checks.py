"""Checks of the arguments of the public kernels and of `Cloud`.

They give the same errors from Python and from compiled code. ``name`` is the argument's name.
"""

import math
import numbers
from typing import Any

import numpy as np
from numba import types

from fastcmv._kernels.dual import compiled_form, dual, floats, length_if_array
from fastcmv._kernels.order.workspace import MAX_ITEMS, TOO_MANY
from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import kernel

LARGEST = float(np.finfo(np.float64).max)
# Weights are rescaled unless the largest lies in this range, where even squares sum safely.
_SMALL = 1e-100
_LARGE = 1e100
_NOT_A_COUNT = "{} must be an integer of 0 or more; got {!r}"


class InputError(ValueError):
    """A template and its values. Compiled code would take seconds to learn to format them."""

    def __str__(self) -> str:
        return self.args[0].format(*self.args[1:])


@kernel
def count_within(values: Floats, low: float, high: float) -> int:
    """How many values lie from ``low`` to ``high``. NaN is within no range."""
    count = 0
    for i in range(values.size):
        count += (values[i] >= low) & (values[i] <= high)
    return count


@kernel
def _first_outside(values: Floats, low: float, high: float) -> int:
    """The first index of a value out of range, or -1."""
    if count_within(values, low, high) < values.size:  # a count vectorises, and a search does not
        for i in range(values.size):
            if not low <= values[i] <= high:
                return i
    return -1


@kernel
def _are_moderate(weights: Floats) -> bool:
    """Whether the weights are all valid, and need no rescaling."""
    valid = sizeable = 0
    for i in range(weights.size):
        valid += (weights[i] >= 0) & (weights[i] <= _LARGE)
        sizeable += weights[i] >= _SMALL
    return valid == weights.size and sizeable > 0


@kernel(allocates=True)
def _relative_to_largest(weights: Floats) -> Floats:
    """Scaled by a power of two, which rounds nothing. A positive weight stays positive."""
    largest = 0.0
    for weight in weights:
        largest = max(largest, weight)
    exponent = math.frexp(largest)[1]
    scaled = np.empty(weights.size)
    for i, weight in enumerate(weights):
        scaled[i] = max(math.ldexp(weight, -exponent), 5e-324) if weight > 0 else 0.0
    return scaled


@dual
def check_range(array: Floats, name: str, low: float, high: float, fix: str) -> None:
    """Refuse NaN, and with the advice ``fix`` any value out of range."""
    flat = array.reshape(array.size)
    at = _first_outside(flat, low, high)
    if at >= 0:
        row = at // (array.size // len(array))
        if math.isnan(flat[at]):
            raise InputError("{} is NaN or missing at row {}: drop or fill that row", name, row)
        raise InputError("{0} is {2} at row {1}: {3}", name, row, flat[at], fix)


@dual
def _check_shape(array: Floats, name: str, most_dimensions: int, wanted: str) -> None:
    if not 1 <= array.ndim <= most_dimensions:
        raise InputError("{} has {} dimensions: give it the shape {}", name, array.ndim, wanted)
    if array.size == 0:
        raise InputError("{} is empty: give at least one number", name)


@dual
def vector(data: Any, name: str) -> Floats:
    """At least one number, in one dimension."""
    array = floats(data, name)
    _check_shape(array, name, 1, "(N,)")
    return array.reshape(array.size)


@dual
def check_sortable(values: Any, more_values: Any) -> None:
    """Call it first: to convert or scan so many values may itself exhaust the memory."""
    if length_if_array(values) + length_if_array(more_values) > MAX_ITEMS:
        raise ValueError(TOO_MANY)


@dual
def checked_values(data: Any, name: str) -> Floats:
    """Points of the line, infinite ones included."""
    values = vector(data, name)
    check_range(values, name, -math.inf, math.inf, "")
    return values


@dual
def checked_points(data: Any, name: str) -> Floats:
    """Finite points, of shape (N,) or (N, d)."""
    points = floats(data, name)
    _check_shape(points, name, 2, "(N,) or (N, d)")
    check_range(points, name, -LARGEST, LARGEST, "it must be finite")
    return points


@dual
def as_rows(points: Floats) -> Floats:
    """Points of shape (N,) or (N, d), as (N, d)."""
    return points.reshape(len(points), points.size // len(points))


@dual
def check_length(array: Floats, name: str, count: int) -> None:
    if len(array) != count:
        raise InputError(
            "lengths differ: {} has {} entries for {} values; give one each",
            name,
            len(array),
            count,
        )


@dual
def checked_weights(data: Any, name: str) -> Floats:
    """Weights in the same proportions as those given, whose sum neither overflows nor vanishes."""
    weights = vector(data, name)
    if _are_moderate(weights):
        return weights
    check_range(weights, name, 0.0, math.inf, "a weight cannot be negative")
    check_range(weights, name, 0.0, LARGEST, "a weight must be finite")
    if count_within(weights, 0.0, 0.0) == weights.size:
        raise InputError("{} sum to zero: at least one must be positive", name)
    return _relative_to_largest(weights)


@dual
def weights_for(count: int, data: Any, name: str) -> Floats:
    """The weights of ``count`` values. None gives an empty array, which means equal weights."""
    if data is None:
        return np.empty(0)
    weights = checked_weights(data, name)
    check_length(weights, name, count)
    return weights


@dual
def checked_log_weights(data: Any, name: str) -> Floats:
    log_weights = vector(data, name)
    check_range(log_weights, name, -math.inf, LARGEST, "a weight must be finite")
    if not count_within(log_weights, -LARGEST, LARGEST):
        raise InputError("{} are all -inf, so the weights sum to zero: one must be finite", name)
    return log_weights


def checked_count(number: Any, name: str) -> int:
    if not isinstance(number, numbers.Integral) or number < 0:
        raise InputError(_NOT_A_COUNT, name, number)
    return int(number)


@compiled_form(checked_count)
def _checked_count(number: Any, name: Any) -> Any:
    def check(number: Any, name: str) -> Any:
        if number < 0:
            raise InputError(_NOT_A_COUNT, name, number)
        return np.int64(number)

    return check if isinstance(number, types.Integer) else None


def split_location(distribution: Any) -> tuple[Any, Any]:
    """A discrete SciPy distribution without its ``loc``, and that ``loc``.

    SciPy mishandles a ``loc`` that is not whole: ``rvs`` truncates it, and in ``pmf`` k + 0.1 - 0.1
    need not be whole, and then has no mass.
    """
    if not hasattr(distribution, "dist"):  # only the frozen kind has a loc
        return distribution, 0.0
    family = distribution.dist
    shapes = dict(distribution.kwds)
    location = shapes.pop("loc", (*distribution.args, 0.0)[family.numargs])
    if not np.any(location):
        return distribution, 0.0
    return family(*distribution.args[: family.numargs], **shapes), location
