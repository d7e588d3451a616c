"""A fault in a user's function is a ModelError of a few lines, which name it."""

import random

import numpy as np
import pytest
from numpy.random import normal

import fastcmv as fc

CLOCK = fc.Observations.from_increments([0.0, 0.0], dt=1.0)
TABLE, RNG, OPTIONS = np.arange(3.0), np.random.default_rng(0), {"rate": 1.0}


def raises_later(x, t):
    if t > 0:
        raise ValueError("too late")
    return x


def one_branch(x):
    if x > 0:
        return x


def assigns(x):
    x[0] = 1.0
    return x


def adds_to_a_parameter(x, p):
    rates = p.rates
    rates += 1.0
    return rates


def adds_to_a_global(x):
    table = TABLE
    table *= 2.0
    return table[0]


def noisy(x):
    return x + np.random.normal()  # noqa: NPY002


def calls_what_is_missing(x):
    return missing(x)  # noqa: F821


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"drift": lambda state: state}, "drift has the argument 'state'.*t, x, m, p"),
        ({"drift": lambda *args: 0}, r"drift has the argument '\*args'"),
        ({"drift": lambda x, rng: x}, "drift has the argument 'rng'"),
        ({"sensor_noise": lambda x: x}, "sensor_noise has the argument 'x'"),
        ({"drift": noisy}, "drift draws from np.random"),
        ({"drift": lambda x: 2 * noisy(x)}, "escape the seed"),
        ({"drift": lambda x: normal()}, "escape the seed"),  # noqa: NPY002
        ({"drift": lambda x: random.random()}, "escape the seed"),
        ({"drift": lambda x: RNG.normal()}, "escape the seed"),
        ({"drift": lambda p: p.typo, "params": {"theta": 1}}, "drift .*typo.*p has: theta"),
        ({"drift": lambda p: p["typo"], "params": {"theta": 1}}, "drift .*p has: theta"),
        ({"drift": lambda m: m.mean}, "drift .*mean.*m has: nothing"),
        ({"drift": lambda c: c.u}, "drift .*c has: nothing"),
        ({"drift": calls_what_is_missing}, "drift does not compile.*missing"),
        (
            {"drift": lambda x: OPTIONS["rate"]},
            "drift does not compile.*OPTIONS.*values in params$",
        ),
        ({"drift": lambda x: x[0]}, r"drift does not compile.*x\[0\].*\nA number has no"),
        ({"drift": lambda x: (1, *x[1:]), "initial": (1, 2)}, r"drift .*\nWrite out"),
        (
            {"diffusion": lambda x: [[x[0], 0], [0, 1]], "initial": (1, 2)},
            "write tuples in their place$",
        ),
        ({"drift": lambda x: helps(x)}, r"drift does not compile.*nothing_like_it"),
        ({"drift": one_branch}, "drift returns nothing on one of its branches"),
        ({"drift": lambda x: 1j * x}, "drift must return real numbers"),
        ({"drift": raises_later}, "drift raised ValueError: too late"),
        ({"sensor": lambda x: TABLE[int(x) + 5]}, "sensor raised IndexError"),
        ({"drift": lambda x: (x[0], x[2]), "initial": (1, 2)}, "drift raised IndexError"),
        ({"drift": assigns, "initial": (1, 2)}, "drift does not compile.*read-?only"),
        (
            {"drift": adds_to_a_parameter, "initial": (1, 2), "params": {"rates": [1, 2]}},
            "drift does not compile.*read-?only",
        ),
        ({"drift": adds_to_a_global}, "drift does not compile.*read-?only"),
        ({"drift": lambda t: np.zeros(2 + int(t)), "initial": (1, 2)}, "drift changed the shape"),
        ({"drift": lambda x: (x, x)}, r"drift must give shape \(\).*gives shape \(2,\)"),
        ({"drift": 1.0, "initial": (1, 2)}, r"drift must give shape \(2,\).*gives shape \(\)"),
        ({"diffusion": 1.0, "initial": (1, 2)}, r"diffusion must give shape \(2,\).*shape \(\)"),
        ({"diffusion": lambda x: ((1, 2), (1,)), "initial": (1, 2)}, "rows of one shape"),
        ({"sensor": (1, 2)}, r"sensor must give .*gives shape \(2,\)"),
        ({"common_diffusion": (1, 2)}, r"common_diffusion must give .*gives shape \(2,\)"),
        ({"sensor": 1, "sensor_noise": (1, 2)}, r"sensor_noise must give .*gives shape \(2,\)"),
        ({"sensor": 1, "sensor_noise": 0}, "sensor_noise must"),
        ({"measure": {"a": fc.Mean(lambda m: m.b), "b": fc.Mean()}}, r"measure\['a'\]"),
    ],
)
def test_errors_are_brief_and_name_the_function(parts, words):
    with pytest.raises(fc.ModelError, match=f"(?s){words}") as caught:
        fc.run_filter(fc.Model(**{"initial": 1.0, **parts}), CLOCK, 10)
    message = str(caught.value)
    assert message.count("\n") < 5
    assert len(message) < 600


def helps(x):
    return np.nothing_like_it(x)


def test_an_exception_on_another_thread_is_reported():
    start = fc.Cloud(np.r_[np.zeros(99_999), 7.0])
    with pytest.raises(fc.ModelError, match="drift raised IndexError"):
        fc.run_filter(fc.Model(drift=lambda x: TABLE[int(x)], initial=start), CLOCK, len(start))


@pytest.mark.parametrize(
    ("log_density", "expected"),
    [
        (lambda y: -np.sum(np.asarray(y[:2] + y[1:]) ** 2), -34.0),
        (lambda y: -np.sum(np.asarray(y == y)), -3.0),
        (lambda y: -max(*y), -3.0),
    ],
)
def test_a_sample_has_the_arithmetic_of_an_array(log_density, expected):
    model = fc.Model(log_density=log_density, initial=0)
    result = fc.run_filter(model, fc.Observations.from_samples([[1, 2, 3]]), 4, dt=1)
    assert result.log_likelihood == pytest.approx(expected)
