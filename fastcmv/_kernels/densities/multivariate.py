"""The multivariate normal log-density, by an LDLᵀ factorisation on the stack."""

import math
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastcmv._kernels.densities.channels import MISMATCH, as_floats, channel, fixed_length, length
from fastcmv._kernels.maths.bits import where
from fastcmv._kernels.maths.gamma import LOG_ROOT_TWO_PI
from fastcmv._kernels.maths.logarithm import log
from fastcmv._numba.jit import inlined, kernel

NOT_SQUARE = "logpdf.multivariate_normal: cov must be k rows of k numbers, for the k channels of y"
_MOST_ON_STACK = 16  # channels
_ROOM = _MOST_ON_STACK * (_MOST_ON_STACK + 1)
_ASYMMETRY = 1e-5  # allows for the rounding of a float32 matrix


@intrinsic(prefer_literal=True)
def _on_stack(_: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.alloca_once(
            builder, context.get_value_type(types.float64), size.literal_value
        )

    return types.CPointer(types.float64)(size), generate


@inlined
def _check_shapes(y: Any, mean: Any, cov: Any, k: int) -> None:
    if length(y, 1) != k or length(mean, k) != k:
        raise ValueError(MISMATCH)
    if len(cov) != k:
        raise ValueError(NOT_SQUARE)
    for i in range(k):
        if len(cov[i]) != k:
            raise ValueError(NOT_SQUARE)


@inlined
def _load(y: Any, mean: Any, cov: Any, k: int, work: Any) -> bool:
    """Put cov in k rows of ``work`` and y - mean in one more, and say whether cov is symmetric.

    A missing channel becomes an independent standard normal at its mean.
    """
    symmetric = True
    for i in range(k):
        work[k * k + i] = where(math.isnan(channel(y, i)), 0.0, channel(y, i) - channel(mean, i))
        for j in range(k):
            missing = math.isnan(channel(y, i)) | math.isnan(channel(y, j))
            work[k * i + j] = where(missing, where(i == j, 1.0, 0.0), channel(cov[i], j))
    for i in range(k):
        for j in range(i):
            gap = work[k * i + j] - work[k * j + i]
            symmetric &= gap * gap <= _ASYMMETRY**2 * work[k * i + i] * work[k * j + j]
    return symmetric


@inlined
def _eliminate(k: int, work: Any) -> None:
    """Leave each channel's variance given the earlier ones on the diagonal, its residual below."""
    for pivot in range(k):
        inverse = 1.0 / work[k * pivot + pivot]
        for j in range(pivot + 1, k):
            slope = work[k * j + pivot] * inverse
            for i in range(j, k + 1):
                work[k * i + j] -= slope * work[k * i + pivot]


@inlined
def _log_density(y: Any, mean: Any, cov: Any, k: int, work: Any) -> float:
    _check_shapes(y, mean, cov, k)
    symmetric = _load(y, mean, cov, k, work)
    _eliminate(k, work)
    total = 0.0
    for i in range(k):
        residual, variance = work[k * k + i], work[k * i + i]
        term = -0.5 * (residual * residual * (1.0 / variance) + log(variance)) - LOG_ROOT_TWO_PI
        total += where(math.isnan(channel(y, i)), 0.0, term)
    return where(symmetric, total, math.nan)


@kernel(allocates=True)
def _on_heap(y: Any, mean: Any, cov: Any, k: int) -> float:
    return _log_density(y, mean, cov, k, np.empty(k * (k + 1)))


@kernel
def of_any_size(y: Any, mean: Any, cov: Any) -> float:
    k = len(y)
    if k > _MOST_ON_STACK:
        return _on_heap(y, mean, cov, k)
    return _log_density(y, mean, cov, k, _on_stack(_ROOM))


def implementation_for(*kinds: Any) -> Any:
    """A number of channels that the types tell lets LLVM unroll the loops, and so vectorise."""
    k = fixed_length(*kinds)
    if k is None:
        return lambda y, mean, cov: of_any_size(y, mean, cov)
    room = k * (k + 1)
    return lambda y, mean, cov: _log_density(y, mean, as_floats(cov), k, _on_stack(room))
