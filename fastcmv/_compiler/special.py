"""Stand-ins for the functions of ``scipy.special`` that models use most, which Numba lacks."""

import functools
import math
import sys
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from fastcmv._kernels.maths.error_function import erf, erfc
from fastcmv._kernels.maths.exponential import exp
from fastcmv._kernels.maths.gamma import lgamma
from fastcmv._numba.jit import INLINE, OPTIONS

_OF_A_NUMBER = {
    "erf": lambda x: erf(x * 1.0),
    "erfc": lambda x: erfc(x * 1.0),
    "expit": lambda x: 1.0 / (1.0 + exp(-1.0 * x)),
    "gammaln": lambda x: lgamma(x * 1.0),
    "ndtr": lambda x: 0.5 * erfc(-math.sqrt(0.5) * x),
}


def is_special(value: Any) -> bool:
    """Whether this is SciPy's module. Whoever holds it has imported it."""
    return value is not None and value is sys.modules.get("scipy.special")


def for_special(value: Any) -> Any:
    """The stand-in for one of SciPy's functions, or else ``value``."""
    name = value.__name__ if isinstance(value, np.ufunc) else ""
    theirs = name in _OF_A_NUMBER and value is getattr(sys.modules.get("scipy.special"), name, None)
    return _elementwise(name) if theirs else value


@functools.cache
def _elementwise(name: str) -> Any:
    def function(x: Any) -> Any:
        out = np.empty(x.shape)
        for index in np.ndindex(x.shape):
            out[index] = function(x[index])
        return out

    @overload(function, jit_options=OPTIONS | INLINE, strict=False)
    def choose(x: Any) -> Any:
        if isinstance(x, types.Float | types.Integer | types.Boolean):
            return _OF_A_NUMBER[name]
        return function if isinstance(x, types.Array) else None

    return function
