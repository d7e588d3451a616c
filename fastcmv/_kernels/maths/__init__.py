"""Elementary functions of float64 with no branch and no libm call, so that loops vectorise.

``UNARY`` and ``BINARY`` map NumPy's and Python's functions to those that can stand in for them:
within 4 ulp of libm, and the same on NaN, infinities and signed zeros. For sin, cos and tan
that holds for arguments up to 1e15. Beyond, where floats lie 1/8 or more apart, they give the value
at a point within 8 ulp of the argument. All of this holds on a CPU without FMA too.
"""

import math
from typing import Any

import numpy as np

from fastcmv._kernels.maths.arithmetic import clamp, fmod, remainder
from fastcmv._kernels.maths.exponential import (
    acosh,
    asinh,
    atanh,
    cbrt,
    cosh,
    exp,
    exp2,
    exp_weight,
    expm1,
    hypot,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    pow,
    sinh,
    tanh,
)
from fastcmv._kernels.maths.special import erf, erfc, lgamma, lgamma_positive
from fastcmv._kernels.maths.trigonometric import acos, asin, atan, atan2, cos, sin, tan
from fastcmv._numba.intrinsics import bits, fma, from_bits, horner, multiply_add, where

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
    "clamp",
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
    "lgamma",
    "lgamma_positive",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "multiply_add",
    "pow",
    "remainder",
    "sin",
    "sinh",
    "tan",
    "tanh",
    "where",
]


def _by_original(*kernels: Any) -> dict[Any, Any]:
    """Each kernel under the functions of its name in `math` and NumPy.

    Since NumPy 2, ``np.atan`` is ``np.arctan`` and ``np.pow`` is ``np.power``, and so on.
    """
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
