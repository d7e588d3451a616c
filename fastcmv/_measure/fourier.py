"""Circular convolution by a radix-2 FFT (Cooley and Tukey, 1965), for compiled code.

A signal is two arrays, its real and its imaginary parts. Its length is a power of two, at least 4.
The forward transform leaves the spectrum in bit-reversed order, and the inverse starts from that
order, so nothing is ever permuted.
"""

import math

from fastcmv._measure.term import unfused_kernel
from fastcmv._numba.arrays import Floats, Floats1
from fastcmv._numba.structs import Struct

_BLOCK = 1024  # entries that stay in the first-level cache through all their short stages


class Twiddles(Struct):
    """Entry half + j is exp(-iπ j / half), so each stage reads consecutive numbers."""

    real: Floats1
    imaginary: Floats1
    ready: int  # the longest signal so far; most runs never need the whole table


@unfused_kernel
def _extend(twiddles: Twiddles, size: int) -> None:
    half = max(twiddles.ready, 1)
    while half < size:
        for j in range(half):
            twiddles.real[half + j] = math.cos(math.pi * j / half)
            twiddles.imaginary[half + j] = -math.sin(math.pi * j / half)
        half *= 2
    twiddles.ready = half


@unfused_kernel(interleave=1)
def _forward_stage(real: Floats, imaginary: Floats, twiddles: Twiddles, half: int) -> None:
    """Replace each pair u = a + ib, v = c + id, ``half`` apart, by u + v and (u - v) twiddle."""
    cos = twiddles.real[half:]
    sin = twiddles.imaginary[half:]
    for start in range(0, real.size, 2 * half):
        a = real[start:]
        b = imaginary[start:]
        c = a[half:]
        d = b[half:]
        for j in range(half):
            x = a[j] - c[j]
            y = b[j] - d[j]
            a[j] += c[j]
            b[j] += d[j]
            c[j] = x * cos[j] - y * sin[j]
            d[j] = x * sin[j] + y * cos[j]


@unfused_kernel(interleave=1)
def _inverse_stage(real: Floats, imaginary: Floats, twiddles: Twiddles, half: int) -> None:
    """Undo `_forward_stage`, but for a factor of two."""
    cos = twiddles.real[half:]
    sin = twiddles.imaginary[half:]
    for start in range(0, real.size, 2 * half):
        a = real[start:]
        b = imaginary[start:]
        c = a[half:]
        d = b[half:]
        for j in range(half):
            x = c[j] * cos[j] + d[j] * sin[j]
            y = d[j] * cos[j] - c[j] * sin[j]
            c[j] = a[j] - x
            d[j] = b[j] - y
            a[j] += x
            b[j] += y


@unfused_kernel
def _transform_fours(real: Floats, imaginary: Floats) -> None:
    """The DFT of every four entries, in natural order: the last two stages need no twiddles.

    With its arguments exchanged it is the inverse, but for a factor of four.
    """
    for block in range(real.size // 4):
        j = 4 * block
        even_sum = complex(real[j] + real[j + 2], imaginary[j] + imaginary[j + 2])
        even_gap = complex(real[j] - real[j + 2], imaginary[j] - imaginary[j + 2])
        odd_sum = complex(real[j + 1] + real[j + 3], imaginary[j + 1] + imaginary[j + 3])
        odd_gap = complex(real[j + 1] - real[j + 3], imaginary[j + 1] - imaginary[j + 3])
        real[j] = even_sum.real + odd_sum.real
        real[j + 1] = even_gap.real + odd_gap.imag
        real[j + 2] = even_sum.real - odd_sum.real
        real[j + 3] = even_gap.real - odd_gap.imag
        imaginary[j] = even_sum.imag + odd_sum.imag
        imaginary[j + 1] = even_gap.imag - odd_gap.real
        imaginary[j + 2] = even_sum.imag - odd_sum.imag
        imaginary[j + 3] = even_gap.imag + odd_gap.real


@unfused_kernel
def transform(real: Floats, imaginary: Floats, twiddles: Twiddles) -> None:
    """Replace a signal by its spectrum, in an order that serves only for products."""
    _extend(twiddles, real.size)
    block = min(real.size, _BLOCK)
    half = real.size // 2
    while half >= block:
        _forward_stage(real, imaginary, twiddles, half)
        half //= 2
    for start in range(0, real.size, block):
        a = real[start : start + block]
        b = imaginary[start : start + block]
        half = block // 2
        while half >= 4:
            _forward_stage(a, b, twiddles, half)
            half //= 2
        _transform_fours(a, b)


@unfused_kernel
def convolve(real: Floats, imaginary: Floats, spectrum: Floats, twiddles: Twiddles) -> None:
    """Convolve a signal, in place, with the one whose `transform` is the rows of ``spectrum``."""
    transform(real, imaginary, twiddles)
    scale = 1 / real.size
    block = min(real.size, _BLOCK)
    for start in range(0, real.size, block):
        a = real[start : start + block]
        b = imaginary[start : start + block]
        c = spectrum[0, start:]
        d = spectrum[1, start:]
        for j in range(block):
            x = a[j] * scale
            y = b[j] * scale
            a[j] = x * c[j] - y * d[j]
            b[j] = x * d[j] + y * c[j]
        _transform_fours(b, a)
        half = min(4, block)  # a literal would get its own copy of the stage
        while half < block:
            _inverse_stage(a, b, twiddles, half)
            half *= 2
    half = block
    while half < real.size:
        _inverse_stage(real, imaginary, twiddles, half)
        half *= 2
