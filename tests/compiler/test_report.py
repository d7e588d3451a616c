"""`explain_speed` gives the user's own line, the cause and a remedy."""

import math

import numpy as np
import pytest

import fastcmv as fc

ONE_STEP = fc.Observations.from_increments([0.0], dt=1.0)


def factorial(x):
    return math.gamma(x + 1)


def through_a_helper(x, t):
    shared = math.gamma(t + 1)
    return shared * factorial(np.cos(x))


def newton(x):
    root = 1.0
    while abs(root * root - x) > 1e-9:
        root = (root + x / root) / 2
    return root


def jumps(x, p, rng):
    x += rng.normal()
    for _ in range(rng.poisson(p.rate)):
        x += rng.normal(0, p.size)
    return x


def branches_on_arrays(x):
    if x[0] > 0:
        return x * 2
    return x * 3


@pytest.mark.parametrize(
    ("function", "initial", "words", "line"),
    [
        (through_a_helper, 1.0, "lgamma", "return math.gamma(x + 1)"),
        (newton, 1.0, "has a loop", "while abs(root * root - x) > 1e-9:"),
        (jumps, 1.0, "has a loop", "for _ in range(rng.poisson(p.rate)):"),
        (branches_on_arrays, [1.0, 2.0], "np.where", "if x[0] > 0:"),
    ],
)
def test_the_first_cause_has_its_line(function, initial, words, line):
    model = fc.Model(transition=function, initial=initial, params={"rate": 1.0, "size": 1.0})
    verdict = fc.explain_speed(model, ONE_STEP)
    cause, place, *others = verdict["transition"].reason.splitlines()
    assert not verdict["transition"].vectorised
    assert words in cause
    assert place.strip().startswith(__file__)
    assert place.endswith(line)
    assert not any("shared" in each for each in others)


def test_a_plain_copy_is_fast_and_a_sum_over_pairs_is_slow():
    measure = {"pull": fc.Interaction(lambda x, other: other - x)}
    model = fc.Model(transition=lambda m: m.pull, measure=measure, initial=0.0)
    report = fc.explain_speed(model, ONE_STEP)
    assert [name for name in report if not report[name].vectorised] == ["measure['pull']"]
    assert "Convolution" in report["measure['pull']"].reason
