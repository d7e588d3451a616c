"""``rng``: one particle's own draws, named as in NumPy's Generator."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic, overload, overload_method

from fastcmv._kernels.maths import cos, erfc, log
from fastcmv._kernels.random import random_words, unit_interval
from fastcmv._numba.arrays import Floats1
from fastcmv._numba.jit import INLINE, inlined, kernel
from fastcmv._numba.structs import Struct, StructType, emit_struct

_BY_INVERSION = 10.0  # below this mean, counting up from zero beats rejection
_MAX_COUNT = 2.0**53  # up to here a float holds every whole number
_BY_STIRLING = 1e4  # from this count on, one term of Stirling's series is closer than two lgammas


class Draws(Struct):
    """The address of a particle's next draw."""

    key: int
    purpose: int
    step: int
    index: int
    count: int  # of the calls of Philox so far
    # With qmc, the first draws are made of these evenly spread normals, one each.
    normals: Floats1
    normals_used: int


@intrinsic
def new_draws(_: Any) -> Any:
    """A zeroed `Draws` that lives until the calling function returns."""
    kind = Draws._numba_type_
    return kind(), lambda context, builder, signature, arguments: emit_struct(builder, kind)


@inlined
def _next_normal(rng: Draws) -> float:
    rng.normals_used += 1
    return rng.normals[np.uint64(rng.normals_used - 1)]


@inlined
def _two_uniforms(rng: Draws) -> tuple[float, float]:
    first, second = random_words(rng.key, rng.purpose, rng.step, rng.index, rng.count)
    rng.count += 1
    if rng.normals_used < rng.normals.size:
        below = 0.5 * erfc(_next_normal(rng) * -math.sqrt(0.5))
        return min(below, 1 - 2.0**-53), unit_interval(second)
    return unit_interval(first), unit_interval(second)


@inlined
def uniform(rng: Draws, low: float, high: float) -> float:
    return low + (high - low) * _two_uniforms(rng)[0]


@inlined
def normal(rng: Draws, loc: float, scale: float) -> float:
    """By Box and Muller. A negative scale gives NaN: raising would stop a loop from vectorising."""
    if rng.normals_used < rng.normals.size:
        value = loc + scale * _next_normal(rng)
    else:
        u, v = _two_uniforms(rng)
        value = loc + scale * math.sqrt(-2.0 * log(1.0 - u)) * cos(2 * math.pi * v)
    return value if scale >= 0 else math.nan


@inlined
def exponential(rng: Draws, scale: float) -> float:
    value = scale * abs(log(1.0 - _two_uniforms(rng)[0]))
    return value if scale >= 0 else math.nan


@kernel
def gamma(rng: Draws, shape: float, scale: float) -> float:
    """By rejection from a cubed normal (Marsaglia and Tsang, 2000), in that paper's symbols."""
    if not (0 <= shape < math.inf and scale >= 0):
        raise ValueError("rng.gamma needs a finite shape >= 0 and a scale >= 0")
    if shape < 1:  # Gamma(a) has the law of Gamma(a + 1) U^(1/a)
        scale *= uniform(rng, 0.0, 1.0) ** (1.0 / shape)
        shape += 1.0
    d = shape - 1.0 / 3.0
    while True:
        z = normal(rng, 0.0, 1.0)
        v = (1.0 + z / math.sqrt(9.0 * d)) ** 3
        if v > 0 and -exponential(rng, 1.0) < 0.5 * z * z + d * (1.0 - v + log(v)):
            return d * v * scale


@inlined
def _log_factorial_excess(k: float, centre: float) -> float:
    """log(k! / centre!) - (k - centre) log(centre), with no cancellation at huge counts."""
    if min(k, centre) < _BY_STIRLING:
        return math.lgamma(k + 1) - math.lgamma(centre + 1) - (k - centre) * math.log(centre)
    return (k + 0.5) * math.log1p((k - centre) / centre) - (k - centre) + (1 / k - 1 / centre) / 12


@kernel
def poisson(rng: Draws, mean: float) -> int:
    """By inversion, or by transformed rejection: PTRS, with its constants (Hörmann, 1993)."""
    if not 0 <= mean < _MAX_COUNT:
        raise ValueError("rng.poisson needs a mean from 0 to 2^53")
    if mean < _BY_INVERSION:
        count = 0
        mass = math.exp(-mean)
        rest = uniform(rng, 0.0, 1.0)
        while rest >= mass > 0:
            count += 1
            rest -= mass
            mass = mass * mean / count
        return count
    b = 0.931 + 2.53 * math.sqrt(mean)
    a = -0.059 + 0.02483 * b
    while True:
        u, v = _two_uniforms(rng)
        edge = 0.5 - abs(u - 0.5)
        k = np.floor((2 * a / edge + b) * (u - 0.5) + mean + 0.43)
        if edge >= 0.07 and v <= 0.9277 - 3.6224 / (b - 2):  # accepted with no logarithm
            return int(k)
        if k >= 0:
            height = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / edge**2 + b)
            log_mass_at_mean = -0.5 * math.log(2 * math.pi * mean) - 1 / (12 * mean)
            log_mass_at_mean += 1 / (360 * mean**3)
            if math.log(height) <= log_mass_at_mean - _log_factorial_excess(k, mean):
                return int(k)


@kernel
def _rare_binomial(rng: Draws, n: float, p: float) -> int:
    """For p <= 1/2: by inversion, or by BTRS, with its constants (Hörmann, 1993)."""
    odds = p / (1 - p)
    if n * p < _BY_INVERSION:
        count = 0
        mass = math.exp(n * math.log1p(-p))
        rest = uniform(rng, 0.0, 1.0)
        while rest >= mass > 0 and count < n:
            count += 1
            rest -= mass
            mass = mass * odds * (n + 1 - count) / count
        return count
    sd = math.sqrt(n * p * (1 - p))
    mode = np.floor((n + 1) * p)
    b = 1.15 + 2.53 * sd
    a = -0.0873 + 0.0248 * b + 0.01 * p
    while True:
        u, v = _two_uniforms(rng)
        edge = 0.5 - abs(u - 0.5)
        k = np.floor((2 * a / edge + b) * (u - 0.5) + n * p + 0.5)
        if not 0 <= k <= n:
            continue
        if edge >= 0.07 and v <= 0.92 - 4.2 / b:
            return int(k)
        log_ratio = (k - mode) * math.log(odds * (n - mode) / mode)
        log_ratio -= _log_factorial_excess(k, mode) + _log_factorial_excess(n - k, n - mode)
        if math.log(v * (2.83 + 5.1 / b) * sd / (a / edge**2 + b)) <= log_ratio:
            return int(k)


@kernel
def binomial(rng: Draws, n: float, p: float) -> int:
    if not (0 <= n < _MAX_COUNT and n == np.floor(n) and 0 <= p <= 1):
        raise ValueError("rng.binomial needs a whole n from 0 to 2^53, and p from 0 to 1")
    count = _rare_binomial(rng, n, min(p, 1 - p))
    return count if p <= 0.5 else int(n) - count


def _repeat(draw: Any, size: Any, *arguments: Any) -> Any:
    """One draw if ``size`` is None, and else an array of them."""


@overload(_repeat, jit_options=INLINE, strict=False)
def _choose_repeat(draw: Any, size: Any, *arguments: Any) -> Any:
    if size == types.none:
        return lambda draw, size, *arguments: draw(*arguments)
    dtype = np.int64 if draw.dispatcher in (poisson, binomial) else np.float64

    def fill(draw: Any, size: Any, *arguments: Any) -> Any:
        out = np.empty(size, dtype)
        for index in np.ndindex(out.shape):
            out[index] = draw(*arguments)
        return out

    return fill


def _method(name: str, implementation: Callable[..., Any]) -> None:
    """Give `Draws` a method in compiled code."""

    def choose(rng: Any, *_: Any, **__: Any) -> Any:
        return implementation if rng == Draws._numba_type_ else None

    choose.__wrapped__ = implementation  # type: ignore[attr-defined]  # lends its signature
    overload_method(StructType, name, jit_options=INLINE)(choose)


# Multiplying by 1.0 turns integer arguments into floats, so that each draw is compiled once.
_METHODS: dict[str, Callable[..., Any]] = {
    "random": lambda rng, size=None: _repeat(uniform, size, rng, 0.0, 1.0),
    "uniform": lambda rng, low=0.0, high=1.0, size=None: _repeat(
        uniform, size, rng, low * 1.0, high * 1.0
    ),
    "standard_normal": lambda rng, size=None: _repeat(normal, size, rng, 0.0, 1.0),
    "normal": lambda rng, loc=0.0, scale=1.0, size=None: _repeat(
        normal, size, rng, loc * 1.0, scale * 1.0
    ),
    "exponential": lambda rng, scale=1.0, size=None: _repeat(exponential, size, rng, scale * 1.0),
    "gamma": lambda rng, shape, scale=1.0, size=None: _repeat(
        gamma, size, rng, shape * 1.0, scale * 1.0
    ),
    "poisson": lambda rng, lam=1.0, size=None: _repeat(poisson, size, rng, lam * 1.0),
    "binomial": lambda rng, n, p, size=None: _repeat(binomial, size, rng, n * 1.0, p * 1.0),
}
for _name, _implementation in _METHODS.items():
    _method(_name, _implementation)
