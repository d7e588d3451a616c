"""The methods of ``rng``, with the names, keywords, defaults and meanings of NumPy's Generator.

Each is written once, for single particles and for packs. So none branches on a particle's values.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload, overload_method

from fastcmv._compiler.packs.lifting import as_whole, lifted, pack_jit
from fastcmv._compiler.rng.calls import Domain, Draws, PackDraws, drawing, rule
from fastcmv._compiler.rng.shapes import as_shape, elementwise, empty, indexable, vector_valued
from fastcmv._kernels import maths
from fastcmv._kernels.draws import continuous, counts
from fastcmv._numba.jit import INLINE, inlined
from fastcmv._numba.structs import StructType

_LARGEST = sys.float_info.max
_MAX_COUNT = 2.0**53  # up to here a float holds every whole number
_SUM_ROUNDING = 1e-6  # of probabilities, which may once have been float32

_SCALE = Domain(">= 0", 0, math.inf)
_SHAPE = Domain("finite and >= 0", 0, _LARGEST)
_POSITIVE = Domain("finite and > 0", math.ulp(0), _LARGEST)
_CHANCE = Domain("from 0 to 1", 0, 1)
_MEAN = Domain("from 0 to 2^53", 0, _MAX_COUNT)
_TRIALS = Domain("whole, and from 0 to 2^53", 0, _MAX_COUNT, whole=True)
_SPAN = Domain("whole, and from 1 to 2^53", 1, _MAX_COUNT, whole=True)
_BOUND = Domain("whole, and within 2^53 of 0", -_MAX_COUNT, _MAX_COUNT, whole=True)

_draw_uniform = drawing(continuous.uniform)
_draw_normal = drawing(continuous.normal)
_draw_exponential = drawing(continuous.exponential)
_draw_gamma = drawing(continuous.gamma, 1)
_draw_beta = drawing(continuous.beta, 2)
_draw_student = drawing(continuous.student, 1)
_draw_poisson = drawing(counts.poisson, 1)
_draw_binomial = drawing(counts.binomial, 2)
_draw_below = drawing(counts.integers, 1)

_of_floats = elementwise(0.0)
_of_integers = elementwise(0)
_exp = lifted(maths.exp)

# Laws of one number. Those with fewer than two arguments ignore the rest.

_uniform_width = rule("uniform", "high - low", _SHAPE)
_normal_scale = rule("normal", "scale", _SCALE)
_lognormal_sigma = rule("lognormal", "sigma", _SCALE)
_exponential_scale = rule("exponential", "scale", _SCALE)
_gamma_shape = rule("gamma", "shape", _SHAPE)
_gamma_scale = rule("gamma", "scale", _SCALE)
_beta_a = rule("beta", "a", _POSITIVE)
_beta_b = rule("beta", "b", _POSITIVE)
_student_df = rule("standard_t", "df", _POSITIVE)
_poisson_lam = rule("poisson", "lam", _MEAN)
_binomial_n = rule("binomial", "n", _TRIALS)
_binomial_p = rule("binomial", "p", _CHANCE)
_negative_n = rule("negative_binomial", "n", _POSITIVE)
_negative_p = rule("negative_binomial", "p", Domain("> 0 and <= 1", math.ulp(0), 1))
_negative_mean = rule("negative_binomial", "a p that keeps its counts", _MEAN)
_integers_low = rule("integers", "low", _BOUND)
_integers_span = rule("integers", "high - low", _SPAN)


@_of_floats
def _random(rng: Any, _: Any, __: Any) -> Any:
    return _draw_uniform(rng)


@_of_floats
def _uniform(rng: Any, low: Any, high: Any) -> Any:
    return low + _uniform_width(rng, 1.0 * high - low) * _draw_uniform(rng)


@_of_floats
def _standard_normal(rng: Any, _: Any, __: Any) -> Any:
    return _draw_normal(rng)


@_of_floats
def _normal(rng: Any, loc: Any, scale: Any) -> Any:
    return loc + _normal_scale(rng, scale) * _draw_normal(rng)


@_of_floats
def _lognormal(rng: Any, mean: Any, sigma: Any) -> Any:
    return _exp(mean + _lognormal_sigma(rng, sigma) * _draw_normal(rng))


@_of_floats
def _exponential(rng: Any, scale: Any, _: Any) -> Any:
    return _exponential_scale(rng, scale) * _draw_exponential(rng)


@_of_floats
def _gamma(rng: Any, shape: Any, scale: Any) -> Any:
    return _gamma_scale(rng, scale) * _draw_gamma(rng, _gamma_shape(rng, shape))


@_of_floats
def _beta(rng: Any, a: Any, b: Any) -> Any:
    return _draw_beta(rng, _beta_a(rng, a), _beta_b(rng, b))


@_of_floats
def _standard_t(rng: Any, df: Any, _: Any) -> Any:
    return _draw_student(rng, 0.5 * _student_df(rng, df))


@_of_integers
def _poisson(rng: Any, lam: Any, _: Any) -> Any:
    return as_whole(_draw_poisson(rng, _poisson_lam(rng, lam)))


@_of_integers
def _binomial(rng: Any, n: Any, p: Any) -> Any:
    return as_whole(_draw_binomial(rng, _binomial_n(rng, n), _binomial_p(rng, p)))


@_of_integers
def _negative_binomial(rng: Any, n: Any, p: Any) -> Any:
    """A Poisson count whose mean is a gamma."""
    chance = _negative_p(rng, p)
    mean = _draw_gamma(rng, _negative_n(rng, n)) * (1.0 - chance) / chance
    return as_whole(_draw_poisson(rng, _negative_mean(rng, mean, chance + 0.0 * mean)))


@_of_integers
def _between(rng: Any, low: Any, high: Any) -> Any:
    start = _integers_low(rng, low)
    return as_whole(start + _draw_below(rng, _integers_span(rng, high - start)))


def _integers(rng: Any, size: Any, low: Any, high: Any, endpoint: bool) -> Any:
    """Without ``high``, they run from 0 to ``low``."""


@overload(_integers, jit_options=INLINE, strict=False)
def _choose_integers(rng: Any, size: Any, low: Any, high: Any, endpoint: Any) -> Any:
    if high == types.none:
        return lambda rng, size, low, high, endpoint: _between(rng, size, 0, _add(low, endpoint))
    return lambda rng, size, low, high, endpoint: _between(rng, size, low, _add(high, endpoint))


_add = pack_jit(lambda bound, endpoint: bound + 1.0 * endpoint)

# Laws of vectors.

_multinomial_n = rule("multinomial", "n", _TRIALS)
_multinomial_p = rule("multinomial", "each of pvals", _CHANCE)
_multinomial_sum = rule("multinomial", "sum(pvals[:-1])", Domain("<= 1", 0, 1 + _SUM_ROUNDING))
_covariance = rule(
    "multivariate_normal",
    "each entry of cov",
    Domain("to fit a symmetric positive semi-definite matrix", 1, 1),
)


@lifted
@inlined
def _share(part: float, whole: float) -> float:
    return maths.where(part < whole, part / whole, 1.0)


@vector_valued(0)
def _multinomial(rng: Any, out: Any, n: Any, pvals: Any) -> None:
    """Each outcome takes a binomial share of the trials that are left, and the last takes all."""
    left = _multinomial_n(rng, n)
    used = 0.0
    for i in range(len(pvals) - 1):
        p = _multinomial_p(rng, pvals[i])
        count = _draw_binomial(rng, left, _share(p, 1.0 - used))
        out[i] = as_whole(count)
        left = left - count
        used = used + p
    _multinomial_p(rng, pvals[len(pvals) - 1])
    _multinomial_sum(rng, used)
    out[-1] = as_whole(left)


@pack_jit
def _factor_of(rng: Any, cov: Any, length: int) -> Any:
    """It takes no packs, so a covariance that differs between particles keeps them single."""
    if len(cov) != length:
        raise ValueError("rng.multivariate_normal needs a square cov as long as mean")
    matrix = np.empty((length, length))
    for i in range(length):
        row = indexable(indexable(cov)[i])
        if len(row) != length:
            raise ValueError("rng.multivariate_normal needs a square cov as long as mean")
        for j in range(length):
            matrix[i, j] = row[j]
    factor = np.empty((length, length))
    fits, entry = continuous.factor_covariance(factor, matrix)
    _covariance(rng, fits, entry)
    return factor


@vector_valued(0.0)
def _multivariate_normal(rng: Any, out: Any, factor: Any, mean: Any) -> None:
    for i in range(len(out)):
        out[i] = mean[i]
    for j in range(len(out)):
        z = _draw_normal(rng)
        for i in range(j, len(out)):
            out[i] = out[i] + factor[i, j] * z


# Choices.

_choice_a = rule("choice", "the number of items", _SPAN)
_choice_p = rule("choice", "each of p", _SHAPE)
_choice_sum = rule("choice", "sum(p)", Domain("= 1", 1 - _SUM_ROUNDING, 1 + _SUM_ROUNDING))
_choice_left = rule(
    "choice", "a size", Domain("within the items that replace=False can give", 1, math.inf)
)


@pack_jit
def _total_chance(rng: Any, count: Any, p: Any) -> Any:
    if len(p) != count:
        raise ValueError("rng.choice needs one p for each item")
    total = 0.0
    for i in range(len(p)):
        total = total + _choice_p(rng, p[i])
    return _choice_sum(rng, total)


@pack_jit
def _by_weight(rng: Any, weights: Any, total: Any) -> Any:
    """An index: how many of the running sums a uniform point has passed."""
    point = total * _draw_uniform(rng)
    running = 0.0
    index = 0.0
    for i in range(len(weights) - 1):
        running = running + weights[i]
        index = index + (running <= point)
    return as_whole(index)


def _index(rng: Any, count: Any, p: Any) -> Any:
    """One of ``count`` indexes. Without ``p`` they are equally likely."""


@overload(_index, jit_options=INLINE, strict=False)
def _choose_index(rng: Any, count: Any, p: Any) -> Any:
    if p == types.none:
        return lambda rng, count, p: as_whole(_draw_below(rng, _choice_a(rng, count)))
    return lambda rng, count, p: _by_weight(
        rng, indexable(p), _total_chance(rng, count, indexable(p))
    )


@pack_jit
def _distinct_indexes(rng: Any, out: Any, count: Any, p: Any) -> None:
    """Fill ``out`` in turn, each time from the indexes that are left."""
    weights = np.ones(count)
    if p is not None:
        _total_chance(rng, count, indexable(p))
        for i in range(count):
            weights[i] = indexable(p)[i]
    _choice_left(rng, np.count_nonzero(weights) + 1 - out.size, out.size)
    for index in np.ndindex(out.shape):
        out[index] = _by_weight(rng, weights, weights.sum())
        weights[out[index]] = 0.0


@pack_jit
def _indexes(rng: Any, size: Any, count: Any, replace: bool, p: Any) -> Any:
    out = empty(rng, as_shape(size), 0)
    if replace:
        for index in np.ndindex(out.shape):
            out[index] = _index(rng, count, p)
    else:
        _distinct_indexes(rng, out, count, p)
    return out


def _choice(rng: Any, size: Any, a: Any, replace: bool, p: Any) -> Any:
    """From the items of ``a``, or from the whole numbers below it."""


@overload(_choice, jit_options=INLINE, strict=False)
def _choose_choice(rng: Any, size: Any, a: Any, replace: Any, p: Any) -> Any:
    def index(rng: Any, size: Any, a: Any, replace: bool, p: Any) -> Any:
        return _index(rng, a, p)

    def indexes(rng: Any, size: Any, a: Any, replace: bool, p: Any) -> Any:
        return _indexes(rng, size, a, replace, p)

    def item(rng: Any, size: Any, a: Any, replace: bool, p: Any) -> Any:
        return indexable(a)[_index(rng, len(a), p)]

    def items(rng: Any, size: Any, a: Any, replace: bool, p: Any) -> Any:
        chosen = _indexes(rng, size, len(a), replace, p)
        every = np.asarray(indexable(a))
        return every[chosen.ravel()].reshape(chosen.shape + every.shape[1:])

    if isinstance(a, types.Integer):
        return index if size == types.none else indexes
    return item if size == types.none else items


_METHODS: dict[str, Callable[..., Any]] = {
    "random": lambda rng, size=None: _random(rng, size, 0.0, 0.0),
    "uniform": lambda rng, low=0.0, high=1.0, size=None: _uniform(rng, size, low, high),
    "standard_normal": lambda rng, size=None: _standard_normal(rng, size, 0.0, 0.0),
    "normal": lambda rng, loc=0.0, scale=1.0, size=None: _normal(rng, size, loc, scale),
    "lognormal": lambda rng, mean=0.0, sigma=1.0, size=None: _lognormal(rng, size, mean, sigma),
    "exponential": lambda rng, scale=1.0, size=None: _exponential(rng, size, scale, 0.0),
    "gamma": lambda rng, shape, scale=1.0, size=None: _gamma(rng, size, shape, scale),
    "beta": lambda rng, a, b, size=None: _beta(rng, size, a, b),
    "standard_t": lambda rng, df, size=None: _standard_t(rng, size, df, 0.0),
    "poisson": lambda rng, lam=1.0, size=None: _poisson(rng, size, lam, 0.0),
    "binomial": lambda rng, n, p, size=None: _binomial(rng, size, n, p),
    "negative_binomial": lambda rng, n, p, size=None: _negative_binomial(rng, size, n, p),
    "integers": lambda rng, low, high=None, size=None, endpoint=False: _integers(
        rng, size, low, high, endpoint
    ),
    "choice": lambda rng, a, size=None, replace=True, p=None: _choice(rng, size, a, replace, p),
    "multinomial": lambda rng, n, pvals, size=None: _multinomial(rng, size, n, pvals),
    "multivariate_normal": lambda rng, mean, cov, size=None: _multivariate_normal(
        rng, size, _factor_of(rng, cov, len(mean)), mean
    ),
}
KIND = Draws._numba_type_
"""That of ``rng``. Whoever takes it from here also gets its methods."""


def _add_method(name: str, implementation: Callable[..., Any]) -> None:
    def choose(rng: Any, *_: Any, **__: Any) -> Any:
        return implementation if rng in (KIND, PackDraws._numba_type_) else None

    choose.__wrapped__ = implementation  # type: ignore[attr-defined]  # lends its signature
    overload_method(StructType, name, jit_options=INLINE)(choose)


for _name, _implementation in _METHODS.items():
    _add_method(_name, _implementation)
