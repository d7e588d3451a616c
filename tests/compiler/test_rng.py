"""``rng`` in a model's function: NumPy's meanings, in each kind of loop."""

import functools
import math

import numba
import numpy as np
import pytest
from scipy import stats

import fastcmv as fc
from fastcmv._compiler.binding import bind
from fastcmv._compiler.emitter import Emitter
from fastcmv._compiler.frame import Frame, Generator, Scope, Slot, TileLoop
from fastcmv._compiler.function import UserFunction
from fastcmv._compiler.inspection import lanes_vectorised
from fastcmv._compiler.loops import (
    FAILURE_WORDS,
    LOOP_TYPES,
    compiled_loop,
    emitter_for,
    naming_the_function,
)
from fastcmv._kernels.random import Purpose
from fastcmv._numba.compat import function_llvm
from fastcmv._numba.structs import Struct
from tests.kernels.test_draws import assert_follows

TILE = 1024
SINGULAR = np.array([[4.0, 2.0, 0.0], [2.0, 1.0, 0.0], [0.0, 0.0, 9.0]])


class Caller(Struct):
    loop: TileLoop


@numba.njit
def call(caller, frame, out):
    caller.loop(frame, out)


@functools.cache
def bound(function):
    available = {"x": Slot("x", (2,)), "rng": Generator(Purpose.MOVE_RNG)}
    return bind(UserFunction("transition", function, available), available, lambda slot: -0.5)


def drawn(function, x=(0.0, 0.0), tiles=32, lanes=TILE, packs=True):
    """The function's results, with a row for each component. No filter is compiled."""
    caller = Caller(loop=compiled_loop((bound(function),), TILE, packs))
    scope = Scope(key=7, start=2.0, now=2.5, explains=True)
    states = np.array(np.broadcast_to(x, (TILE, 2)).T, float, order="C")
    frame = Frame(scope=scope, x=states, lanes=lanes, failure=np.zeros(FAILURE_WORDS, np.int64))
    out = np.zeros((tiles, bound(function).size, TILE))
    with naming_the_function([frame]):
        for tile in range(tiles):
            frame.first = tile * TILE
            call(caller, frame, out[tile])
    return np.hstack(out[..., :lanes])


def way(function):
    if emitter_for(bound(function)) is not Emitter:
        return "packs"
    loop = compiled_loop((bound(function),), TILE, True).overloads[LOOP_TYPES]
    return "vectors" if lanes_vectorised(loop) and ".vector(" in function_llvm(loop) else "singly"


def numbers(rng):
    return (
        rng.random(),
        rng.uniform(-1, high=3),
        rng.standard_normal(),
        rng.normal(2, scale=3),
        rng.lognormal(1, sigma=0.5),
        rng.exponential(3),
        rng.gamma(2.5, 2),
        rng.beta(2, b=5),
        rng.standard_t(df=3),
        rng.poisson(),
        rng.binomial(n=50, p=0.7),
        rng.negative_binomial(2.5, 0.1),
        rng.integers(4),
        rng.integers(-2, 3, endpoint=True),
        rng.choice(5),
        rng.choice((10, 11, 12), p=(0.25, 0.5, 0.25)),
    )


LAWS = [stats.uniform(), stats.uniform(-1, 4), stats.norm(), stats.norm(2, 3)]
LAWS += [stats.lognorm(0.5, scale=math.e), stats.expon(scale=3), stats.gamma(2.5, scale=2)]
LAWS += [stats.beta(2, 5), stats.t(3), stats.poisson(1), stats.binom(50, 0.7)]
LAWS += [stats.nbinom(2.5, 0.1), stats.randint(0, 4), stats.randint(-2, 4), stats.randint(0, 5)]
LAWS += [stats.binom(2, 0.5, loc=10)]


@pytest.mark.slow
def test_each_method_means_what_it_does_in_numpy():
    rows = drawn(numbers)
    for row, law in zip(rows, LAWS, strict=True):
        assert_follows(row, law)
    assert abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 4.5 / rows.shape[1] ** 0.5


def branching(x, rng):
    count = rng.binomial(x[0], x[1]) if rng.random() < 0.5 else -1
    return count, rng.normal(0, x[0] + 1)


def test_a_function_that_branches_draws_in_vectors_and_its_last_lanes_alike():
    x = np.c_[np.arange(TILE) % 90, np.linspace(0, 1, TILE)]
    rows = drawn(branching, x, tiles=1)
    assert way(branching) == "vectors"
    for lanes in (1, 63, 127):  # these end one particle at a time
        np.testing.assert_array_equal(drawn(branching, x, 1, lanes), rows[:, :lanes])
    counts, noise = drawn(branching, (40, 0.4))
    assert_follows(counts[counts >= 0], stats.binom(40, 0.4))
    assert_follows(noise, stats.norm(0, 41))


def vectors(x, rng):
    first, second, third = rng.multinomial(int(x[0]), [x[1], 0.0, 1 - x[1]])
    a, b, c = rng.multivariate_normal(np.array([1.0, 0.0, x[1]]), SINGULAR)
    shifted = rng.normal(x, 2.0, size=(2, 2))
    return first, second, third, a, b, c, shifted[1, 0], rng.poisson(x)[0] // (first + third)


@pytest.mark.slow
def test_vectors_follow_their_laws_on_packs_and_singly_alike():
    rows = drawn(vectors, (30, 0.2))
    assert way(vectors) == "packs"
    first, second, third, a, b, c, shifted, quotient = rows
    assert_follows(first, stats.binom(30, 0.2))
    assert not second.any()
    assert np.all(first + third == 30)
    assert_follows(a, stats.norm(1, 2))
    np.testing.assert_allclose(b, (a - 1) / 2, atol=1e-14)
    assert_follows(c, stats.norm(0.2, 3))
    assert_follows(shifted, stats.norm(30, 2))
    assert_follows(quotient > 0, stats.bernoulli(stats.poisson(30).sf(29)))
    for packs in (True, False):
        np.testing.assert_array_equal(drawn(vectors, (30, 0.2), 1, 99, packs), rows[:, :99])
    with pytest.raises(fc.ModelError, match="ZeroDivisionError"):
        drawn(vectors, (0, 0.2))


def picks(x, rng):
    cov = np.array([[1.0, x[0]], [x[0], 1.0]])
    pair = rng.choice(np.array([5.0, 6.0, 7.0]), 2, replace=False, p=[x[1], 0.5 - x[1], 0.5])
    return pair[0], pair[1], rng.multivariate_normal((0, 0), cov, size=2)[1].sum()


@pytest.mark.slow
def test_choices_without_replacement_and_a_covariance_for_each_particle():
    first, second, total = drawn(picks, (0.5, 0.25))
    assert np.all(first != second)
    assert_follows(first == 7, stats.bernoulli(0.5))
    assert_follows(second == 7, stats.bernoulli(1 / 3))
    assert_follows(total, stats.norm(0, 3**0.5))


SWITCHING = np.array([[0.5, 0.5, 0.0], [0.1, 0.2, 0.7]])
LEVELS = np.array([10, 20, 30])


def regimes(x, rng):
    regime = rng.choice(3, p=SWITCHING[int(x[0])])
    return np.array([regime, LEVELS[regime], SWITCHING[-1, regime]])


@pytest.mark.slow
def test_packs_look_up_tables_by_what_they_drew():
    regime, level, chance = drawn(regimes, np.c_[np.arange(TILE) % 2, np.zeros(TILE)])
    assert way(regimes) == "packs"
    for row in (0, 1):
        law = stats.rv_discrete(values=(range(3), SWITCHING[row]))
        assert_follows(regime[row::2], law, np.arange(2))
    np.testing.assert_array_equal(level, LEVELS[regime.astype(int)])
    np.testing.assert_array_equal(chance, SWITCHING[1, regime.astype(int)])
    with pytest.raises(fc.ModelError, match="IndexError"):
        drawn(regimes, (2, 0))


COVARIANCE = np.array([[2.0, 0.6], [0.6, 1.0]])


def ratios(x):
    if not abs(x[0]) > 1e-9:
        return LEVELS[:2] * 1.0 + np.zeros(2)
    return np.array([x[1] / x[0], 1.0])


def guarded(x, rng):
    new = SWITCHING.copy()[0, :2]
    new[1] = fc.logpdf.multivariate_normal(x, np.zeros(2), COVARIANCE) + ratios(x)[0]
    return new[0] * rng.normal(), new[1]


@pytest.mark.parametrize("odd_one", [(1.0, 2.0), (0.0, 2.0), (1.0, math.nan)])
@pytest.mark.slow
def test_packs_take_a_branch_together_or_give_the_tile_up(odd_one):
    x = np.random.default_rng(0).normal(size=(TILE, 2))
    x[700] = odd_one
    noise, values = drawn(guarded, x, tiles=1)
    assert way(guarded) == "packs"
    expected = [fc.logpdf.multivariate_normal(y, (0, 0), COVARIANCE) + ratios(y)[0] for y in x]
    np.testing.assert_allclose(values, expected, rtol=1e-11)
    np.testing.assert_array_equal(noise, drawn(guarded, (0.0, 1.0), tiles=1)[0])


@pytest.mark.parametrize("lane", [70, 130])  # in a vector, and after the last whole one
@pytest.mark.parametrize(
    ("function", "state", "words"),
    [
        (branching, (-2.5, 0.5), r"(n whole.*-2\.5|scale >= 0, but got -1\.5)$"),
        (vectors, (3, 1 + 2**-52), r"pvals from 0 to 1, but got 1\.0000000000000002$"),
        (vectors, (-3, 0.5), r"multinomial needs n whole.*got -3$"),
        (vectors, (3, math.nan), "got nan$"),
        (picks, (1.5, 0.25), "positive semi-definite"),
        (picks, (0.5, 0.75), r"choice needs each of p .* -0\.25$"),
    ],
)
@pytest.mark.slow
def test_a_bad_argument_is_given_with_its_value_and_the_time(function, state, words, lane):
    x = np.tile((1, 0.25), (TILE, 1))
    x[lane] = state
    with pytest.raises(fc.ModelError, match=f"transition failed .* t = 2 to 2.5: rng.*{words}"):
        drawn(function, x, tiles=1, lanes=140)
