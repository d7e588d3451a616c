"""Counter-based noise: a draw is a function of where it is used, and of nothing else.

Its address is a key (from the seed and the stream), a purpose, a step, the particle's index and
the draw's number. It never depends on the number of particles, threads or ranks.
The generator is Philox (Salmon, Moraes, Dror and Shaw, 2011), with the address as its counter.
"""

import enum
import math
from typing import Any

import numpy as np

from fastcmv._numba.arrays import Floats
from fastcmv._numba.intrinsics import bits, from_bits, horner
from fastcmv._numba.jit import inlined, kernel

# Numba widens integers to 64 bits, so narrow arithmetic is cast back at each step.
U64 = np.uint64
U32 = np.uint32
I32 = np.int32
F32 = np.float32
LOW32 = U64(0xFFFFFFFF)
NORMAL_BLOCK = 64  # normals are made this many at a time, so that their loops fill whole vectors

# Chebyshev interpolants in the square of the argument, good to float32's rounding.
_SIN = (2.60510763e-06, -0.000198090174, 0.00833305017, -0.166666579, 0.999999996)
_COS = (2.31524167e-05, -0.00138536295, 0.0416635732, -0.499999048, 0.999999953)
_MINUS_4_ATANH = (-0.59848781, -0.79949701, -1.33333631, -4.0)
_ONE = 0x3F800000  # the bits of a float32
_ROOT_HALF = 0x3F3504F3


class Purpose(enum.IntEnum):
    """What a draw is for. Each purpose has noise of its own."""

    MOVE = 0
    UNSEEN = 1
    BRIDGE = 2
    AFTER_STEP = 3
    RESAMPLE = 4
    SAMPLE = 5
    MOVE_RNG = 6
    AFTER_STEP_RNG = 7
    JITTER = 8
    OWN_STEP = 9
    ORDER = 10


@inlined
def philox(c0: Any, c1: Any, c2: Any, c3: Any, k0: Any, k1: Any) -> tuple[Any, Any]:
    """Philox4x32-7 of the counter c and the key k.

    Its authors found that 7 rounds pass every test of BigCrush.

    Each 32-bit word is the low half of a uint64, whose high half is ignored. The four words of the
    result are packed in two.
    """
    for _ in range(7):
        p0 = (c0 & LOW32) * U64(0xD2511F53)
        p1 = (c2 & LOW32) * U64(0xCD9E8D57)
        c0 = (p1 >> U64(32)) ^ c1 ^ k0
        c1 = p1
        c2 = (p0 >> U64(32)) ^ c3 ^ k1
        c3 = p0
        k0 += U64(0x9E3779B9)
        k1 += U64(0xBB67AE85)
    return (c0 << U64(32)) | (c1 & LOW32), (c2 << U64(32)) | (c3 & LOW32)


@inlined
def _purpose_word(purpose: int, step: int, index: int) -> Any:
    """The counter's word for the purpose, and for the bits of the index and step past 32."""
    return U64(purpose + ((index >> 32) << 8) + ((step >> 32) << 20))


@inlined
def random_words(key: int, purpose: int, step: int, index: int, draw: int) -> tuple[Any, Any]:
    """The 128 random bits at one address."""
    word = _purpose_word(purpose, step, index)
    return philox(U64(index), word, U64(step), U64(draw), U64(key), U64(key) >> U64(32))


@inlined
def unit_interval(word: Any) -> float:
    """A uniform draw in [0, 1) from the top 52 bits of a word."""
    return from_bits((word >> U64(12)) | bits(1.0)) - 1.0


@inlined
def _radius(count: Any) -> Any:
    """sqrt(-2 log u) in float32, for u = (count + 1/2) / 2^32.

    With u = mantissa / 2^exponent and the mantissa within a factor √2 of 1, the logarithm of the
    mantissa is 2 atanh s.
    """
    word = I32(bits(F32(count) + F32(0.5)) + U32(_ONE - _ROOT_HALF))
    mantissa = from_bits(I32((word & I32(0x7FFFFF)) + I32(_ROOT_HALF)))
    exponent = F32(I32(I32(127 + 32) - (word >> I32(23))))
    s = (mantissa - F32(1)) / (mantissa + F32(1))
    return np.sqrt(exponent * F32(2 * math.log(2)) + s * horner(s * s, _MINUS_4_ATANH))


@inlined(interleave=2)
def _fill_words(
    high: Any, low: Any, first: int, purpose_word: Any, step: int, draw: int, key: int
) -> None:
    """`random_words` for the indexes from ``first`` on, with the shared work out of the loop."""
    k0 = U64(key)
    k1 = U64(key) >> U64(32)
    for i in range(high.size):
        high[i], low[i] = philox(U64(first + i), purpose_word, U64(step), U64(draw), k0, k1)


@inlined(interleave=4)
def _box_muller(out: Floats, counts: Any, turns: Any) -> None:
    """Write two normals for each pair of 32-bit words. ``counts`` is overwritten with the radii."""
    for i in range(counts.size):
        counts[i] = bits(_radius(counts[i]))
    for i in range(counts.size):
        angle = F32(turns[i]) * F32(math.pi / 2**32)  # half a turn; the lowest bit picks the half
        radius = from_bits(I32(counts[i] ^ U32(turns[i] << I32(31))))
        out[2 * i] = radius * horner(angle * angle, _COS)
        out[2 * i + 1] = radius * angle * horner(angle * angle, _SIN)


@kernel
def fill_normals(
    out: Floats, work: Floats, key: int, purpose: int, step: int, first: int, draw: int
) -> None:
    """Fill ``out`` with standard normals for particles ``first``, ``first + 1``, ...

    ``first`` and the size of ``out`` are multiples of ``NORMAL_BLOCK``, and ``work`` holds half as
    many doubles. The method of Box and Muller (1958), in float32, gives four normals for each call
    of Philox, with tails to 6.7 standard deviations.
    """
    calls = out.size // 4
    first_call = first // 4
    words = work.view(U64)
    for_radius = words[:calls]
    for_angle = words[calls : 2 * calls]
    purpose_word = _purpose_word(purpose, step, first_call)
    _fill_words(for_radius, for_angle, first_call, purpose_word, step, draw, key)
    _box_muller(out, for_radius.view(U32), for_angle.view(I32))


@inlined
def whole_blocks(count: int) -> int:
    """``count`` rounded up to a multiple of ``NORMAL_BLOCK``."""
    return (count + NORMAL_BLOCK - 1) & -NORMAL_BLOCK
