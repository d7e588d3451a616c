"""Compile a user's function for packs, if it can be."""

import functools
import math
import warnings
from collections.abc import Hashable
from typing import Any

import numba
import numpy as np
from numba import types

import fastcmv
from fastcmv import logpdf
from fastcmv._compiler.binding import Bound
from fastcmv._compiler.frame import Argument, Bundle, Generator
from fastcmv._compiler.packs.arrays import ARRAY_FUNCTIONS, summed_over_channels
from fastcmv._compiler.packs.kinds import FLOATS, PackArray
from fastcmv._compiler.packs.lifting import lifted
from fastcmv._compiler.packs.pipeline import pack_jit
from fastcmv._compiler.rebuild import module_with
from fastcmv._compiler.signatures import tuple_type, type_of
from fastcmv._compiler.special import is_special
from fastcmv._compiler.stand_ins import swapped
from fastcmv._compiler.vectorize import by_position

_DENSITIES = (
    logpdf.normal,
    logpdf.student_t,
    logpdf.poisson,
    logpdf.binomial,
    logpdf.negative_binomial,
)
_OF_NUMBERS = (min, max, float, np.isscalar)  # on arrays they are not elementwise


def _for_packs(value: Any) -> Any:
    if any(value is module for module in (np, math, np.linalg, logpdf)) or is_special(value):
        return _module_for_packs(value)
    if value is fastcmv:
        return module_with(fastcmv, {"logpdf": _module_for_packs(logpdf)})
    if not (callable(value) and isinstance(value, Hashable)):
        return value
    if value in ARRAY_FUNCTIONS:
        return ARRAY_FUNCTIONS[value]
    if value in _DENSITIES:
        return summed_over_channels(value)
    if value in _OF_NUMBERS:
        return lifted(value, False)
    if value is pow:  # for single particles it is libm's, so it stays off packs
        return swapped(value)
    elementwise = isinstance(value, np.ufunc) and not value.signature
    elementwise |= value in (abs, np.where, np.clip) or getattr(value, "__module__", "") == "math"
    return lifted(swapped(value)) if elementwise else value


@functools.cache
def _module_for_packs(module: Any) -> Any:
    others = {k: v for k, v in vars(module).items() if v is not module and not k.startswith("_")}
    return module_with(module, {name: _for_packs(value) for name, value in others.items()})


def _jit(function: Any) -> Any:
    for builtin in (abs, min, max, sum, float, pow):
        function.__globals__.setdefault(builtin.__name__, _for_packs(builtin))
    return pack_jit(function)


def _pack_type(argument: Argument) -> Any:
    if isinstance(argument, Generator):
        raise TypeError("each particle draws for itself")
    if isinstance(argument, Bundle):
        return tuple_type(argument.names, [*map(_pack_type, argument.slots)])
    if not argument.varies:
        return type_of(argument, "array")
    return PackArray(FLOATS, len(argument.shape), readonly=True) if argument.shape else FLOATS


@functools.cache
def on_packs(bound: Bound) -> tuple[Any, dict[str, Any]] | None:
    """The compiled function and its defaults, or None if it does not suit packs."""
    given, function = dict(bound.arguments), bound.function
    dispatcher, defaults = by_position(function, _for_packs, _jit)

    def kind(name: str) -> Any:
        if name in given:
            return _pack_type(given[name])
        if name == "out" and function.names("out"):
            return PackArray(FLOATS, max(len(bound.shape), 1))
        return numba.typeof(defaults[name])

    try:
        kinds = tuple(map(kind, function.arguments))
        with warnings.catch_warnings(action="ignore", category=numba.NumbaWarning):
            dispatcher.compile(kinds)
    except Exception:  # it has compiled for single particles, so the fault is not the user's
        return None
    compiled = dispatcher.overloads[kinds]
    return None if isinstance(compiled.signature.return_type, types.List) else (compiled, defaults)
