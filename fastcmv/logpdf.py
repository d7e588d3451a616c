"""Log-densities for a model's ``log_density``, callable from Python and from ``@njit`` code.

``y`` is one number or a sequence of channels. Each parameter is one number or one for each channel,
and the result is the sum over the channels. A channel whose ``y`` is NaN is missing, and is left
out. A ``y`` that the law cannot give has -inf; a NaN or invalid parameter gives NaN.

    log_density=lambda y, x, p: fc.logpdf.normal(y, x, p.sd)
"""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload, register_jitable
from numpy.typing import ArrayLike

from fastcmv._kernels import densities
from fastcmv._kernels.densities import INLINED, MISMATCH, NOT_SQUARE
from fastcmv._numba.arrays import Floats

__all__ = ["binomial", "multivariate_normal", "negative_binomial", "normal", "poisson", "student_t"]

_jitable = register_jitable(**INLINED)


def _floats(value: ArrayLike) -> Floats:
    return np.ma.asarray(value, float).filled(math.nan)


def _channels(y: ArrayLike, *parameters: ArrayLike) -> list[Floats]:
    """``y`` and the parameters, each as an array with an entry for every channel."""
    samples = np.atleast_1d(_floats(y))
    others = [_floats(value) for value in parameters]
    if samples.ndim > 1 or any(value.shape not in ((), samples.shape) for value in others):
        raise ValueError(MISMATCH)
    return [np.full(samples.shape, value) for value in (samples, *others)]


def _sum(name: str, arguments: tuple[ArrayLike, ...]) -> float:
    """The sum over the channels of the density that has this name."""
    return sum(map(getattr(densities, name), *_channels(*arguments)), 0.0)


@overload(_sum, jit_options=INLINED, prefer_literal=True, strict=False)
def _compiled_sum(name: Any, arguments: Any) -> Any:
    if not isinstance(name, types.StringLiteral):
        return None
    total = densities.sum_over_channels(getattr(densities, name.literal_value))
    return lambda name, arguments: total(arguments)


@_jitable
def normal(y: ArrayLike, mean: ArrayLike, sd: ArrayLike) -> float:
    """The normal law at ``y``, with ``mean`` and the standard deviation ``sd``."""
    return _sum("normal", (y, mean, sd))


@_jitable
def student_t(y: ArrayLike, df: ArrayLike, mean: ArrayLike, scale: ArrayLike) -> float:
    """The law at ``y`` of mean + scale T, where T is Student's with ``df`` degrees of freedom."""
    return _sum("student_t", (y, df, mean, scale))


@_jitable
def poisson(y: ArrayLike, mean: ArrayLike) -> float:
    """Counts ``y``, whose variance is their ``mean``."""
    return _sum("poisson", (y, mean))


@_jitable
def binomial(y: ArrayLike, n: ArrayLike, p: ArrayLike) -> float:
    """``y`` successes in ``n`` trials, a whole number, each with probability ``p``."""
    return _sum("binomial", (y, n, p))


@_jitable
def negative_binomial(y: ArrayLike, mean: ArrayLike, size: ArrayLike) -> float:
    """Counts ``y`` with variance mean + mean² / size. An infinite ``size`` gives Poisson's law."""
    return _sum("negative_binomial", (y, mean, size))


def multivariate_normal(y: ArrayLike, mean: ArrayLike, cov: ArrayLike) -> float:
    """The joint normal law around ``mean`` of the channels of ``y`` that are not missing.

    ``cov`` is an array or a tuple of rows. Unless it is symmetric and positive definite on those
    channels, the result is NaN. So it is for a matrix that is singular but for rounding errors,
    whatever the units of the channels.
    """
    matrix = _floats(cov)
    if matrix.ndim != 2:
        raise ValueError(NOT_SQUARE)
    return densities.multivariate_normal(*_channels(y, mean), np.array(matrix, order="C"))


@overload(multivariate_normal, jit_options=INLINED, strict=False)
def _compiled_multivariate_normal(y: Any, mean: Any, cov: Any) -> Any:
    return densities.multivariate_normal_for(y, mean, cov)
