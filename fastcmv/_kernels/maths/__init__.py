"""Elementary functions of float64 with no branch and no libm call, so that loops vectorise.

``UNARY`` and ``BINARY`` map NumPy's and Python's functions to those that can stand in for them:
within 4 ulp of libm, and the same on NaN, infinities and signed zeros. For sin, cos and tan
that holds for arguments up to 1e15.
"""

import math
from typing import Any

import numpy as np

from fastcmv._kernels.maths.angles import acos, asin, atan, atan2
from fastcmv._kernels.maths.bits import bits, fma, from_bits, horner, where
from fastcmv._kernels.maths.error_function import erf, erfc
from fastcmv._kernels.maths.exponential import exp, exp2, exp_weight, expm1
from fastcmv._kernels.maths.gamma import lgamma_positive
from fastcmv._kernels.maths.hyperbolic import acosh, asinh, atanh, cosh, sinh, tanh
from fastcmv._kernels.maths.logarithm import log, log1p, log2, log10, logaddexp
from fastcmv._kernels.maths.modulo import fmod, remainder
from fastcmv._kernels.maths.powers import cbrt, hypot, pow
from fastcmv._kernels.maths.trigonometric import cos, sin, tan

__all__ = [
    "BINARY",
    "UNARY",
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "bits",
    "cbrt",
    "cos",
    "cosh",
    "erf",
    "erfc",
    "exp",
    "exp2",
    "exp_weight",
    "expm1",
    "fma",
    "fmod",
    "from_bits",
    "horner",
    "hypot",
    "lgamma_positive",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "pow",
    "remainder",
    "sin",
    "sinh",
    "tan",
    "tanh",
    "where",
]


def _by_original(*kernels: Any) -> dict[Any, Any]:
    """Since NumPy 2, ``np.atan`` is ``np.arctan`` and ``np.pow`` is ``np.power``, and so on."""
    return {
        vars(module)[kernel.__name__]: kernel
        for kernel in kernels
        for module in (math, np)
        if kernel.__name__ in vars(module)
    }


UNARY = {
    **_by_original(exp, exp2, expm1, log, log2, log10, log1p, cbrt, erf, erfc),
    **_by_original(sin, cos, tan, asin, acos, atan, sinh, cosh, tanh, asinh, acosh, atanh),
}
# math.remainder is another function: it rounds the quotient to the nearest integer.
BINARY = _by_original(pow, atan2, hypot, fmod) | {np.remainder: remainder}
