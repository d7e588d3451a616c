"""Random functions give what plain Python gives, or raise where it does, however they are compiled.

The three ways are a vector loop over particles, packs, and one particle after another.
"""

import math
import types

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings, strategies as st

from fastcmv import ModelError
from fastcmv._compiler.binding import bind
from fastcmv._compiler.frame import Bundle, Frame, Scope, Slot, TileLoop
from fastcmv._compiler.function import UserFunction
from fastcmv._compiler.loops import FAILURE_WORDS, naming_the_function, tile_loop
from fastcmv._compiler.report import verdict
from fastcmv._numba.jit import kernel
from fastcmv._numba.structs import Struct

TILE = 128
POINTS = np.random.default_rng(0).uniform(-3, 3, (70, 3))  # a pack, and part of another
PARAMS = np.array([0.7, 1.1, -2.3, 0.4])
GLOBALS = {"np": np, "math": math, "table": np.array([0.3, -1.7, 2.9, 1.3])}
GLOBALS["A"] = np.random.default_rng(1).normal(size=(3, 3))

# A grammar. S is a float, I an integer, V a vector of three, and L a line. The first rules of each
# symbol end the recursion. The locals are the floats a and b, and the vectors w and shared.
NUMBERS = {
    "S": "x[0]; x[1]; x[-1]; a; b; p.a; p.v[1]; 0.6"
    "| (S + S); (S - S); (S * S); (S / S); -S; abs(S); min(S, S); max(S, S); S ** 2; (S % 0.77); "
    "abs(S) ** 0.3; (S // 0.37); np.tanh(S); np.sin(S); np.exp(S); np.log(S); math.sqrt(S + 2); "
    "math.log(S + 2); math.exp(S); math.asin(S / 2); math.cos(S); np.maximum(S, S); "
    "np.clip(S, -0.9, 1.2); np.hypot(S, S); (1.0 * np.where(S > S, S, S))",
    "L": "a = S; b = S; a += S; b *= S |",
}
BRANCHES = {
    "S": "| (S if S > 0.1 else S); float(I); table[I]; (I / I); (1.5 / math.floor(S))",
    "I": "2; -1; int(x[0]); math.floor(x[1]) | int(S); round(S); (I + I); (I - I); (I * I); "
    "(I // I); (I % I); I ** 2; abs(I); max(I, I); (I & I); int(S > S)",
    "L": "if S > 0.1: a = S; if S > -2: c = S\nb += c; assert S < 2.5 |",
}
VECTORS = {
    "S": "w[1]; shared[2] | V.sum(); np.max(V); np.dot(V, V); np.mean(V); V[2]",
    "V": "x; w; p.v; shared | (V + V); (V * S); (S - V); (V / V); V[::-1]; np.roll(V, 1); "
    "(A @ V); np.tanh(V); np.abs(V); np.minimum(V, S); np.where(V > S, V, S); (V ** 2); (V % 0.77)",
    "L": "w = 1.0 * x + V; w[0] = S; w += V; w *= S; w[1:] -= w[:-1]; w[:] = w[::-1]; "
    "w *= w[::-1]; shared[1:] -= shared[:-1]; shared += shared[::-1]; shared[:2] = shared[1:]; "
    "u = w\nu -= V; u = w[1:]\nu[0] = S; w[0], w[2] = w[2], w[0]; "
    "for i in range(3): w[i] += w[i - 1] * S |",
}
RARE_ARRAYS = {
    "S": "| V.flat[abs(I)]; V[I]; [S, S][I]; V[V > 0].sum(); np.fmod(I, I); "
    "np.floor_divide(S, 0.3)",
    "V": "| np.sort(V); np.cumsum(V); V[np.array([I, 0, 1])]",
    "L": "np.add(w[1:], w[:-1], w[1:]); np.dot(A, w, w); w[I] = S; w[:I] += w[:2]; w //= 0.3 |",
}
GRAMMARS = {
    "in a vector loop": [NUMBERS, BRANCHES],
    "64 particles at a time": [NUMBERS, VECTORS],
    "builds an array": [NUMBERS, BRANCHES, VECTORS, RARE_ARRAYS],
}


def expand(random, grammar, symbol, depth):
    halves = [part[symbol].split("|") for part in grammar if symbol in part]
    leaves, others = (";".join(half).split(";") for half in zip(*halves, strict=True))
    leaves, others = (
        [rule.strip() for rule in rules if rule.strip()] for rules in (leaves, others)
    )
    rule = random.choice(others if others and depth > 0 and random.random() < 0.8 else leaves)
    words = [expand(random, grammar, c, depth - 1) if c in "SIV" else c for c in rule]
    return "".join(words)


def random_source(random, grammar):
    lines = ["a = x[1] * 0.9", "b = x[2] - p.a"]
    results = [expand(random, grammar, "S", 2), "a", "b"]
    if VECTORS in grammar:
        lines += ["w = x * 1.3", "shared = p.v.copy()"]
        results[1:] = ["a + w[0] - w[1]", "b + w[2] + shared[1] - shared[2]"]
    for _ in range(random.randint(2, 4)):
        lines += expand(random, grammar, "L", 3).splitlines()
    if random.random() < 0.3:
        lines = ["def f(x, p, out):", *lines, f"out[0], out[1], out[2] = {', '.join(results)}"]
    else:
        lines = ["def f(x, p):", *lines, f"return {', '.join(results)}"]
    return "\n    ".join(lines)


class Caller(Struct):
    loop: TileLoop


@kernel
def call_loop(caller, frame, out):
    caller.loop(frame, out)


def compiled(bound, points, packs):
    x = np.full((3, TILE), -1e300)  # the unused lanes must not raise
    x[:, : len(points)] = points.T
    scope = Scope(params=PARAMS, explains=True)
    frame = Frame(scope=scope, x=x, lanes=len(points), failure=np.zeros(FAILURE_WORDS, np.int64))
    out = np.zeros((3, TILE))
    with naming_the_function([frame]):
        call_loop(Caller(loop=tile_loop((bound,), TILE, packs)), frame, out)
    return out.T[: len(points)]


def in_python(f, x):
    """The result, or None if it raises."""
    p = types.SimpleNamespace(a=PARAMS[0], v=PARAMS[1:])
    out = np.zeros(3)
    try:
        with np.errstate(all="ignore"):
            result = f(x, p, out) if f.__code__.co_argcount == 3 else f(x, p)
    except (ArithmeticError, AssertionError, IndexError, NameError, ValueError):
        return None
    return out if result is None else np.array(result, float)


def compare(source):
    """Gives the way in which the function was compiled."""
    scope = dict(GLOBALS)
    exec(source, scope)
    available = {"x": Slot("x", (3,)), "p": Bundle.packed("params", {"a": (), "v": (3,)})}
    bound = bind(UserFunction("f", scope["f"], ["x", "p", "out"]), available, None, [(3,)])
    results = [in_python(scope["f"], x) for x in POINTS]
    good = np.array([each is not None for each in results])
    expected = np.reshape([each for each in results if each is not None], (-1, 3))
    tile_loop((bound,), TILE, True)  # the report is of loops that have been compiled
    way = verdict(bound, TILE).reason
    for packs in {False, "64" in way}:
        try:
            found = compiled(bound, POINTS[good], packs)
            np.testing.assert_allclose(found, expected, 1e-7, 1e-9, err_msg=source)
        except ModelError as error:  # only the stated limits may refuse what Python computes
            assert any(limit in str(error) for limit in ("1e15", "so large", "overflows")), source
        for bad in POINTS[~good]:
            with pytest.raises(ModelError):
                compiled(bound, np.vstack([POINTS[good][:67], bad]), packs)
    return way


@pytest.mark.parametrize("way", GRAMMARS)
def test_a_random_function_means_what_it_means_in_python(way):
    ways = []

    # Each example compiles for a second or two, which is also too slow to shrink.
    @settings(max_examples=5, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(st.randoms(use_true_random=True))
    def check(random):
        ways.append(compare(random_source(random, GRAMMARS[way])))

    check()
    assert any(way in each for each in ways)
