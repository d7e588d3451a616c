"""Functions as users write them give what Python gives, and the usual ones vectorise."""

import functools
import math
import types
from collections import namedtuple
from math import exp

import numba
import numpy as np
import pytest

import fastcmv as fc
from fastcmv._compiler.binding import bind
from fastcmv._compiler.frame import Bundle, Slot
from fastcmv._compiler.function import UserFunction
from fastcmv._compiler.loops import compiled_loop
from fastcmv._measure.evaluate import evaluate
from tests.vector_loops import assert_vectorised

A = np.array([[1.0, 2.0, 0.0], [0.5, -1.0, 3.0], [0.0, 4.0, 1.0]])
TABLE, KNOTS = np.array([3, 1, 4, 1, 5, 9, 2, 6]), [-4.0, 0.0, 4.0]
SETTINGS = namedtuple("Settings", "rate power")(0.5, 3)
POINTS = np.random.default_rng(0).uniform(-3, 3, (1100, 3))


def helper(v, scale=2.0):
    return scale * np.tanh(v)


@numba.njit
def jitted(v):
    return math.sin(v) + np.tanh(v)


def factorial(n):
    return 1 if n < 2 else n * factorial(n - 1)


def closure(rate):
    return lambda x: exp(-rate * x)


def scaled(scale, x, shift=1.0):
    return scale * x + shift


def branches(x):
    if x < 0:
        return 0
    total = 0.0
    for k in range(3):
        total += x**k
    return total


def unpacks(x):
    a, b, c = x
    return 10 * (b - a), a * (28 - c) - b, a * b - 8 / 3 * c


def edits_a_copy(x):
    moved = x.copy()
    moved[0] += 1
    return moved


module = types.ModuleType("my_module")
module.helper, module.RATE = helper, 0.25

SCALAR = {
    "helpers": lambda x: helper(x) + jitted(x) + helper(x, scale=3) + factorial(4),
    "module": lambda x: module.helper(x) * module.RATE + SETTINGS.rate * x**SETTINGS.power,
    "jitted": jitted,
    "closure": closure(0.5),
    "another closure": closure(1.5),
    "defaults": lambda a=2, *, x, b=A, f=helper: a * x + b[0, 1] + f(x),
    "partial": functools.partial(scaled, 3.0, shift=-1),
    "ufunc": np.cos,
    "other name": lambda v: v > 0,
    "powers": lambda x: (x**2, x**-3, abs(x) ** 1.5, 2**x, abs(x) ** 0.5, int(x) ** 2, pow(x, 3)),
    "modulo": lambda x: (x % 2, x % -0.7, int(x) % 2, x // 0.7, np.mod(x, 2), math.fmod(x, 2)),
    "choices": lambda x: (np.where(x > 0, x, 0), np.clip(x, -1, 1), np.clip(x, 0, None), max(x, 0)),
    "clip by name": lambda x: np.clip(x, a_min=-1, a_max=1),
    "tables": lambda x: (TABLE[int(x + 3)], KNOTS[int(x > 0)], np.interp(x, KNOTS, A[0])),
    "branches": branches,
    "rounding": lambda x: (math.floor(x), round(x), np.sign(x), math.log2(abs(x)), math.erf(x)),
}
VECTOR = {
    "matrix": lambda x: A @ x,
    "arithmetic": lambda x: -x + (x + x) * 2,
    "slices": lambda x: x[1:] + x[:-1],
    "star": lambda x: scaled(*x),
    "unpacks": unpacks,
    "lists": lambda x: [[x[0], 1.0], [0.0, x[-1]]],
    "mixed list": lambda x: [x[0], 0, 1.5],
    "array": lambda x: np.array([[x[0], 0], [1, x[1]]]),
    "comprehension": lambda x: [np.sin(v) for v in x],
    "on arrays": lambda x: np.where(x > 0, np.exp(x), np.clip(x, -1, 1) ** 2 % 0.3),
    "reductions": lambda x: (np.sum(x**2), sum(x), np.linalg.norm(x), len(x), x.max()),
    "transposed": lambda x: np.outer(x, A[0, :2]).T,
    "copy": edits_a_copy,
}


def assert_as_in_python(f, points):
    name = "v" if f in (SCALAR["other name"], jitted) else "x"
    function = UserFunction("f", f, [name])
    bind(function, {name: Slot("x", points.shape[1:])}, lambda _: points[0])  # it does compile
    python = getattr(f, "py_func", f)
    expected = [python(x=x) if f is SCALAR["defaults"] else python(x) for x in points]
    np.testing.assert_allclose(evaluate(f, points), np.array(expected, float), 1e-12, 1e-13)


@pytest.mark.parametrize("name", SCALAR)
def test_functions_of_a_number(name):
    assert_as_in_python(SCALAR[name], POINTS[:, 0])


@pytest.mark.parametrize("name", VECTOR)
def test_functions_of_a_vector(name):
    assert_as_in_python(VECTOR[name], POINTS)


def test_expect_runs_in_python_what_cannot_compile():
    cloud = fc.Cloud([0, 1, 5], [1, 2, 1])
    assert cloud.expect(lambda x: (x - cloud.mean) ** 2) == pytest.approx(cloud.var)


def sometimes_assigned(x):
    if x > 100:
        raise ValueError("too large")
    if x > 0:
        rate = 2.0
    return rate * x


@numba.njit("float64(float64)")
def declared(x):
    return math.cos(x)


def lorenz_96(x, out):
    for i in range(8):
        out[i] = (x[(i + 1) % 8] - x[i - 2]) * x[i - 1] - x[i] + 8


@pytest.mark.parametrize(
    ("shape", "f"),
    [
        ((), lambda x, p, t: -p.a * x**3 + np.sin(x + t) + jitted(x) + exp(x) + abs(x) ** p.a),
        ((), lambda x: np.where(x > 0, np.log(x), np.clip(x, -1, 1)) % (2 * np.pi) + max(x, 0)),
        ((), lambda x, y: fc.logpdf.normal(y[0], 0.0, np.exp(x / 2)) + np.sqrt(x)),
        ((3,), unpacks),
        ((3,), lambda x, p: (p.b[0] * x[1], A[1, 2] * math.cos(x[0]), 0)),
        ((8,), lorenz_96),
        ((), lambda x, p: p.b[0] * math.sqrt(x) + p.b[1] * math.log(x) / (1 + math.exp(-x))),
        ((), lambda x, t: math.floor(x) + (int(x) + 1) % 3 + int(x) ** 2 + math.pow(x, t)),
        ((), lambda x: sometimes_assigned(x) + min(declared(x), float("inf"))),
    ],
)
def test_typical_functions_vectorise(shape, f):
    available = {
        "x": Slot("x", shape),
        "t": Slot("start"),
        "y": Slot("sample", (2,)),
        "p": Bundle.packed("params", {"a": (), "b": (2,)}),
    }
    bound = bind(UserFunction("f", f, [*available, "out"]), available, lambda _: 1.0, [shape])
    postponing = {"umax", "vector", "masked", "NRT_incref", "NRT_decref"}  # an exception
    assert_vectorised(compiled_loop((bound,), 512, False), postponing)
