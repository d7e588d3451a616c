import functools
import math
import os
import platform
import re
import subprocess
import sys
from fractions import Fraction

import numba
import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import special

from fastcmv._kernels import maths
from fastcmv._numba.jit import OPTIONS
from tests.vector_loops import assert_vectorised, optimised_code

SIZE = 20_000
EDGES = [
    0,
    5e-324,
    2.0**-1022,
    2.0**-54,
    0.5,
    0.75,
    0.5**0.5,
    1,
    2**0.5,
    1.5,
    2,
    2.5,
    3,
    6,
    7.5,
    27.2,
]
EDGES += [350, 709.782712893384, 710.4758600739439, 745.1332191019411, 1024, 1075, 2.0**28, 1e15]
EDGES += [2.0**53, 2.0**500, sys.float_info.max, math.inf, math.nan]
PERIODIC = (maths.sin, maths.cos, maths.tan)


def in_long_double(function):
    return lambda *args: function(*(np.asarray(a, np.longdouble) for a in args)).astype(float)


TRUTHS = {
    kernel: in_long_double(original) if isinstance(original, np.ufunc) else np.vectorize(original)
    for original, kernel in (maths.UNARY | maths.BINARY).items()
}
UNARY, BINARY = (list(dict.fromkeys(table.values())) for table in (maths.UNARY, maths.BINARY))


def each(kernels):
    return pytest.mark.parametrize("kernel", kernels, ids=lambda kernel: kernel.__name__)


@functools.cache
def loop_over(kernel):
    def unary(out, x):
        for i in range(out.size):
            out[i] = kernel(x[i])

    def binary(out, x, y):
        for i in range(out.size):
            out[i] = kernel(x[i], y[i])

    return numba.njit(**OPTIONS)(unary if kernel.py_func.__code__.co_argcount == 1 else binary)


def apply(kernel, *args):
    out = np.empty(len(args[0]))
    loop_over(kernel)(out, *(np.array(a, float) for a in args))
    return out


@np.errstate(all="ignore")
def check(kernel, *args, truth=None, ulps=4):
    found, wanted = apply(kernel, *args), (truth or TRUTHS[kernel])(*args)
    same = (found.view(np.int64) == wanted.view(np.int64)) | (np.isnan(found) & np.isnan(wanted))
    near = abs(found - wanted) <= ulps * np.spacing(np.minimum(abs(wanted), 1e308))
    exact = ~np.isfinite(args).all(axis=0) | np.equal(args, 0).any(axis=0)
    good = same | (near & ~exact & (np.signbit(found) == np.signbit(wanted)))
    assert good.all(), np.column_stack([*args, found, wanted])[~good][:5].tolist()


@np.errstate(all="ignore")
def edges():
    x = np.concatenate([EDGES, np.nextafter(EDGES, 0), np.nextafter(EDGES, np.inf)])
    return np.concatenate([x, -x])


@np.errstate(all="ignore")
def arguments(seed=0):
    """Every bit pattern, every everyday scale, and the neighbourhoods of the edges."""
    rng = np.random.default_rng(seed)
    parts = [rng.integers(2**64, size=SIZE, dtype=np.uint64).view(float), edges()]
    parts += [rng.uniform(-end, end, SIZE) for end in (1e-307, 1, 3, 8, 30, 1100, 1e15)]
    nudges = rng.normal(size=SIZE) * 10 ** rng.uniform(-16, 0, SIZE)
    return np.concatenate([*parts, nudges, rng.choice(edges(), SIZE) * (1 + nudges)])


def in_range(kernel, x):
    return np.where(np.isfinite(x) & (abs(x) > 1e15), 1e15, x) if kernel in PERIODIC else x


@each(UNARY)
def test_unary_functions_are_within_4_ulp(kernel):
    check(kernel, in_range(kernel, arguments()))


@each(BINARY)
def test_binary_functions_are_within_4_ulp(kernel):
    check(kernel, *(grid.ravel() for grid in np.meshgrid(edges(), edges())))
    check(kernel, arguments(1), arguments(2))
    check(kernel, arguments(1), np.random.default_rng(0).permutation(arguments(2)))


@given(st.lists(st.tuples(st.floats(), st.floats()), min_size=1, max_size=40))
def test_any_floats(pairs):
    x, y = np.transpose(pairs)
    for kernel in UNARY:
        check(kernel, in_range(kernel, x))
    for kernel in BINARY:
        check(kernel, x, y)


def test_the_tables_hold_both_spellings():
    assert maths.UNARY[np.arctan] is maths.UNARY[math.atan] is maths.atan
    assert maths.BINARY[np.power] is maths.BINARY[math.pow] is maths.pow
    assert maths.BINARY[np.mod] is maths.remainder
    assert math.remainder not in maths.BINARY


@each(PERIODIC)
def test_the_floats_nearest_to_multiples_of_half_pi(kernel):
    half_pi = Fraction("1.57079632679489661923132169163975144209858469968755")
    hardest = [
        float((half_pi * 2**shift).limit_denominator(2**size).denominator * half_pi)
        for shift in range(53)
        for size in range(1, 50)
    ]
    check(kernel, in_range(kernel, np.append(hardest, np.arange(SIZE) * (np.pi / 2))))


@each([maths.sin, maths.cos])
def test_sine_and_cosine_stay_bounded(kernel):
    x = np.append(arguments(), np.geomspace(1e15, 1e20, SIZE))
    assert (abs(apply(kernel, x[np.isfinite(x)])) <= 1).all()


def test_beyond_1e15_sine_and_cosine_are_those_of_a_point_within_8_ulp():
    x = np.geomspace(1e15, 1e18, SIZE) * np.resize([1, -1], SIZE)
    found = apply(maths.cos, x) + 1j * apply(maths.sin, x)
    np.testing.assert_allclose(abs(found), 1, rtol=1e-15)
    assert (abs(np.angle(found / np.exp(1j * x))) <= 8 * np.spacing(abs(x))).all()


def test_powers_near_overflow_and_underflow():
    rng = np.random.default_rng(0)
    x = np.append(rng.uniform(0.5, 2, SIZE), 1 + rng.normal(0, 1e-9, SIZE))
    check(maths.pow, x, rng.uniform(-750, 715, x.size) / np.log(x))


def test_whole_results_are_exact():
    n = np.arange(-20.0, 21.0)
    check(maths.pow, *(grid.ravel() for grid in np.meshgrid(n, np.arange(12.0))), ulps=0)
    assert (apply(maths.log10, [float(f"1e{k:.0f}") for k in n]) == n).all()
    assert (apply(maths.log2, 2**n) == n).all()
    assert (apply(maths.exp2, n) == 2**n).all()
    assert (apply(maths.cbrt, n**3) == n).all()


@pytest.mark.parametrize(("kernel", "truth"), [(maths.fmod, np.fmod), (maths.remainder, np.mod)])
def test_remainders_are_exact(kernel, truth):
    rng = np.random.default_rng(0)
    x = arguments()
    longest = 2.0**53 - rng.integers(1, 1000, x.size)
    for y in (rng.permutation(x), longest, longest * 2.0**-1070, np.full(x.size, 2 * np.pi)):
        check(kernel, x, y, truth=truth, ulps=0)


def test_exp_weight():
    x = -abs(np.append(arguments(), np.linspace(0, 350, SIZE)))
    check(maths.exp_weight, x, truth=lambda x: np.where(x < -350, 0, np.exp(x)))
    assert np.isnan(apply(maths.exp_weight, [np.nan, -np.nan] * 40)).all()


def test_lgamma_positive():
    mpmath = pytest.importorskip("mpmath")
    x = abs(np.append(arguments()[::60], edges()))
    truth = np.vectorize(
        lambda x: float(mpmath.loggamma(x)) if 0 < x < np.inf else special.gammaln(x)
    )
    with mpmath.workdps(40):
        check(maths.lgamma_positive, x, truth=truth)


def test_lgamma_of_negative_numbers_is_as_close_as_pythons_own():
    mpmath = pytest.importorskip("mpmath")
    near_a_zero = -2.4570247382208 + np.linspace(-1e-6, 1e-6, 50)
    x = np.append(np.random.default_rng(0).uniform(-20, 0, 1000), near_a_zero)
    with mpmath.workdps(40):
        truth = np.array([float(mpmath.log(abs(mpmath.gamma(each)))) for each in x])
    errors = abs(np.array([apply(maths.lgamma, x), np.vectorize(math.lgamma)(x)]) - truth)
    ours, pythons = (errors / np.maximum(abs(truth), 1)).max(axis=1)
    assert ours <= max(pythons, 1e-15)


@np.errstate(all="ignore")
def test_logaddexp():
    a, b = np.append(np.meshgrid(edges(), edges()), []).reshape(2, -1)
    a, b = np.append(a, arguments(1)), np.append(b, arguments(2))
    a = np.append(a, np.zeros(SIZE))  # the result is then log1p(exp b) alone, to its last bits
    b = np.append(b, -np.geomspace(1e-3, 750, SIZE))
    found, wanted = apply(maths.logaddexp, a, b), np.logaddexp(a, b)
    finite = np.isfinite(wanted)
    np.testing.assert_array_equal(found[~finite], wanted[~finite])
    size = np.clip(abs(np.maximum(a, b)), abs(wanted), 1e308)
    assert (abs(found - wanted) <= 4 * np.spacing(size))[finite].all()


def test_fma_does_not_round_its_product():
    a, b = np.random.default_rng(0).normal(size=(2, 200))
    lost = numba.njit(lambda a, b: maths.fma(a, b, -(a * b)))
    for x, y in zip(a, b, strict=True):
        assert lost(x, y) == Fraction(x) * Fraction(y) - Fraction(x * y)


@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_the_instructions_keep_their_precision(real):
    @numba.njit
    def use(x):
        return maths.horner(x, (1.0, -1, 0.0)), maths.bits(x), maths.from_bits(maths.bits(x))

    eps = np.finfo(real).eps
    x = real(1) + eps
    assert use(x) == (eps * x, x.view(f"u{x.itemsize}"), x)
    assert use.nopython_signatures[0].return_type[0] == numba.from_dtype(real)


@each([*UNARY, *BINARY, maths.exp_weight, maths.lgamma_positive, maths.logaddexp])
def test_loops_vectorise_and_call_no_libm(kernel):
    apply(kernel, *[[1.0]] * kernel.py_func.__code__.co_argcount)
    loop = loop_over(kernel)
    assert_vectorised(loop)
    assert not re.search(r"\bfmaf?\b", loop.inspect_asm(loop.signatures[0]))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other CPUs always have FMA")
def test_all_of_this_holds_on_a_cpu_without_fma():
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "not without_fma and not any_"]
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout


def test_sine_and_cosine_share_their_work():
    def operations(function):
        compiled = numba.njit("f8(f8)", **OPTIONS)(function)
        return len(re.findall("@llvm.fma|fadd", optimised_code(compiled)))

    both = operations(lambda x: maths.sin(x) * maths.cos(x))
    assert both == operations(lambda x: maths.sin(x)) > 0
