"""A function means what it means in Python, or is refused. What raises there is a ModelError."""

import functools
import math
import pickle

import numba
import numpy as np
import pytest

import fastcmv as fc
from fastcmv._compiler.binding import bind, evaluate_at
from fastcmv._compiler.frame import Slot
from fastcmv._compiler.function import UserFunction

ONE_STEP = fc.Observations.from_increments([0.0], dt=1.0)
TABLE = np.arange(4.0)
UNSIGNED = np.array([3, 5], np.uint32)
WIDE = np.array([-(2**40)])
FLAGS = np.ones((2, 2), bool)
ONES = np.ones(4)


def step(function, x, **parts):
    model = fc.Model(transition=function, initial=fc.Cloud([x] * 3), **parts)
    return fc.run_filter(model, ONE_STEP, 3).final.x[0]


def unassigned(x):
    if x > 1:
        rate = 2.0
    return x + rate


def after_an_empty_loop(x):
    for k in range(int(x)):
        x += k
    return k


def writes_past_flat(x):
    w = TABLE.copy()
    w.flat[int(x)] = 1.0
    return w[0]


def adds_a_longer_array(x):
    w = TABLE.copy()
    w[:2] += x * TABLE
    return w[0]


def stores_in_integers(x):
    counts = np.arange(2)
    counts[0] = np.log(x)
    return counts[0]


def divides_by_a_branch(x):
    divisor = 0.0 if x > 0 else 1.0
    return min(3.0, 1 / divisor)


def inverts_integers(x):
    counts = np.arange(1, 3)
    counts **= -1
    return x * counts[1]


@numba.njit
def capped_inverse(x):
    return min(3.0, 1 / x)


def applied(function, x):
    return function(x)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: 7 // int(x), 0.5),
        (lambda x: min(1.0, 7 / int(x)), 0.5),
        (lambda x: divmod(7, int(x))[1], 0.5),
        (lambda x: min(1.0, 1 / math.sqrt(x)), 0.0),
        (lambda x: TABLE[min(max(int(np.log(x)), 0), 3)], -1.0),
        (lambda x: math.floor(np.exp(x)), 1e3),
        (lambda x: max(0.0, math.sqrt(x)), -1.0),
        (lambda x: max(0.0, math.log(x)), 0.0),
        (lambda x: 1 / (1 + math.exp(x)), 1e3),
        (lambda x: 1 << int(x), -1.0),
        (lambda x: TABLE.flat[int(x)], 9.0),
        (lambda x: [x, 1.0][int(x)], -3.0),
        (lambda x: TABLE[TABLE[:2] > x].sum(), 0.5),
        (lambda x: applied(lambda v: 7 % int(v), x), 0.5),
        (lambda x: 2 ** -np.arange(4) * x, ONES),
        (lambda x: x * ((x > 0) - (x > 2)), ONES),
        (lambda x: x + max(0.0, math.sqrt(-x[1])), ONES),  # on packs
        (lambda x: x + 7 % (len(x) - 4), ONES),
        (lambda x: capped_inverse(x), 0.0),
        (divides_by_a_branch, 1.0),
        (inverts_integers, 1.0),
        (unassigned, 0.5),
        (after_an_empty_loop, 0.5),
        (writes_past_flat, 4.0),
        (adds_a_longer_array, 1.0),
        (stores_in_integers, -1.0),
    ],
)
def test_what_raises_in_python_is_a_model_error(function, x):
    with np.errstate(all="ignore"), pytest.raises(Exception) as in_python:
        function(x)
    assert not isinstance(in_python.value, AttributeError)
    with pytest.raises(fc.ModelError, match=r"transition (raised|does not compile: NumPy)"):
        step(function, x)


def counter():
    count = 0.0

    def next_count(x):
        nonlocal count
        count += 1.0
        return count

    return next_count


def remembers(x, memory=ONES):
    memory[0] += x
    return memory[0]


def rebinds_out(x, out):
    out = out - x


def fills_and_returns(x, out):
    out[0] = x
    return 0


MASKED = np.ma.array([1.0, 1e6], mask=[0, 1])
MATRIX = np.eye(2).view(np.matrix)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: int(10 * x) ** 20, "overflows int64"),
        (lambda x: int(x * 2**62) + 2**62, "overflows int64"),
        (lambda x: int(x * 1e10) * int(x * 1e10), "overflows int64"),
        (lambda x: x + (UNSIGNED[0] - UNSIGNED[1]) + (UNSIGNED[0] - 4), "overflows uint32"),
        (lambda x: x + (UNSIGNED - 4)[0], "unsigned integers overflows"),
        (lambda x: np.sin(1e17 * x), "beyond 1e15"),
        (lambda x: TABLE.flat[-int(x)], "from 0 to size"),
        (lambda x: x * MASKED.mean(), "reads a MaskedArray"),
        (lambda x: x * (MATRIX * MATRIX).sum(), "reads a matrix"),
        (counter(), "nonlocal"),
        (remembers, "read-?only"),
        (lambda x, out: None, "never fills out"),
        (rebinds_out, "assigns to the name out"),
        (fills_and_returns, "both fills out and returns"),
    ],
)
def test_what_would_differ_is_refused(function, words):
    with pytest.raises(fc.ModelError, match=f"(?s){words}"):
        step(function, 1.0)


def doubled(function):
    @functools.wraps(function)
    def wrapper(x):
        return 2 * function(x)

    return wrapper


def euler(x, dt, t=0.0):
    return x - x * dt + t


def truncating(x):
    whole = x
    return whole + 0.25


def catches(x):
    try:
        return math.log(-x)
    except Exception:
        return 7.0


def overlapping_output(x):
    w = x.copy()
    np.add(w[1:], w[:-1], w[1:])
    np.dot(np.ones((4, 4)), w, w)
    return w


def differences(x):
    w = TABLE**2
    w[1:] -= w[:-1]
    w *= w[::-1]
    return w * x


def optional_out(x, out=None):
    if out is None:
        out = np.empty(4)
    out[:] = 2 * x
    return out[::-1]


cell = numba.njit("int64(float64)")(lambda x: x)
power = numba.njit("float64(float64)")(lambda k: k**20)
either = numba.njit(["int64(int64, int64)", "float64(float64, int64)"])(lambda a, b=2: a * b)
with_locals = numba.njit(locals={"whole": numba.int64})(truncating)

AS_IN_PYTHON = {
    "partial": (functools.partial(euler, dt=0.01), 1.5),
    "nested partial": (functools.partial(functools.partial(euler, t=3.0), dt=0.5), 1.5),
    "partial of a declared function": (
        functools.partial(numba.njit("f8(f8, i8)")(lambda x, dt: x * dt), dt=2.5),
        1.5,
    ),
    "decorator over njit": (doubled(numba.njit(lambda x: x + 1)), 1.5),
    "decorator over a library": (doubled(math.sin), 1.5),
    "declared result": (cell, 1.5),
    "declared helpers": (lambda x: cell(x) + power(10) * 1e-20 + either(x, x) + either(3, 4), 1.5),
    "declared locals": (lambda x: with_locals(x), 1.5),
    "declared on packs": (lambda x: x * power(x[1]) + power(10) * 1e-20, TABLE + 0.1),
    "unsigned": (lambda x: x + (int(UNSIGNED[0]) - int(UNSIGNED[1])), 0.0),
    "quotients": (
        lambda x: np.fmod(-int(x), 3) + np.floor_divide(x, 0.1) + np.divmod(x, 0.1)[0],
        2.0,
    ),
    "product of flags": (lambda x: (FLAGS @ (x > 0)) * 1.0, np.ones(2)),
    "floats divide as NumPy's": (lambda x: min(2.0, 1 / x), np.float64(0.0)),
    "narrow times wide": (lambda x: float(x > 0) + UNSIGNED[0] * WIDE[0], 1.0),
    "unused lanes of a pack hold zeros": (lambda x: x + math.log(x[1]), TABLE),
    "try": (catches, 1.0),
    "overlapping output": (overlapping_output, TABLE),
    "overlapping shared views": (differences, ONES),
    "out is ignored": (lambda x, out=None: -x, 1.0),
    "out is optional": (optional_out, TABLE),
}


@pytest.mark.parametrize("name", AS_IN_PYTHON)
def test_the_value_is_pythons(name):
    function, x = AS_IN_PYTHON[name]
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(step(function, x), function(x), rtol=1e-13)


@pytest.mark.parametrize("name", ["partial", "declared helpers"])
def test_a_pickle_keeps_what_was_bound_and_declared(name):
    function, x = AS_IN_PYTHON[name]
    model = pickle.loads(pickle.dumps(fc.Model(transition=function, initial=x)))
    assert fc.run_filter(model, ONE_STEP, 1).final.x[0] == pytest.approx(function(x))


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: x * 10 - 1, 0.1),
        (lambda x: x * 10 - 1, np.full(2, 0.1)),  # on packs
        (lambda x: np.sort(x) * 10 - 1, np.full(2, 0.1)),
    ],
)
def test_a_users_product_is_rounded_before_it_is_added_to(function, x):
    assert not np.any(step(function, x))


def test_a_function_may_return_the_out_of_one_number():
    assert step(lambda x, out: np.multiply(x, 3.0, out), 2.0) == 6.0


def test_an_out_too_large_for_the_stack():
    def fill(x, out):
        out[-1, -1] = 1.0 if x[0] > 0 else 2.0

    model = fc.Model(diffusion=fill, initial=np.zeros(1100))  # 9.7 MB for each particle
    moved = fc.run_filter(model, ONE_STEP, 2, seed=1).final.x
    assert moved[:, -1].all()
    assert not moved[:, :-1].any()


def test_a_probe_outside_the_domain_still_gives_the_values_that_checkpoints_hold():
    function = UserFunction("f", lambda x: (max(0.5, math.sqrt(x)), math.log(x), 7 // int(x)), "x")
    bound = bind(function, {"x": Slot("x")}, None)
    np.testing.assert_array_equal(evaluate_at(bound, lambda _: -0.2), [0.5, np.nan, 0])
