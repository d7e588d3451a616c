"""Elementary functions of float64 with no branch and no libm call, so that loops vectorise.

Those in ``UNARY`` and ``BINARY`` are within 4 ulp of libm, and agree with it on NaN, infinities
and signed zeros. The tables map NumPy's and Python's functions to them.
"""

import math
from typing import Any

import numpy as np

from fastcmv.kernels.maths.bits import bits, fma, from_bits, horner, where
from fastcmv.kernels.maths.exponential import exp, exp_weight
from fastcmv.kernels.maths.logarithm import log
from fastcmv.kernels.maths.trigonometric import cos, sin

__all__ = [
    "BINARY",
    "UNARY",
    "bits",
    "cos",
    "exp",
    "exp_weight",
    "fma",
    "from_bits",
    "horner",
    "log",
    "sin",
    "where",
]


def _by_original(*kernels: Any) -> dict[Any, Any]:
    return {
        vars(module)[kernel.__name__]: kernel
        for kernel in kernels
        for module in (math, np)
        if kernel.__name__ in vars(module)
    }


UNARY = _by_original(exp, log, sin, cos)
BINARY = _by_original()
