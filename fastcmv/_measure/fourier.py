"""Circular convolution by a radix-2 FFT. A signal is two rows: real parts and imaginary parts."""

import numpy as np

from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import kernel


def fill_twiddles(twiddles: Floats) -> Floats:
    """Column half + j gets exp(-iπ j / half), so each stage reads consecutive numbers."""
    for stage in range(twiddles.shape[1].bit_length() - 1):
        half = 2**stage
        angles = -np.pi * np.arange(half) / half
        twiddles[:, half : 2 * half] = np.cos(angles), np.sin(angles)
    return twiddles


@kernel
def transform(signal: Floats, twiddles: Floats) -> None:
    """The spectrum, in place and in bit-reversed order, which is all that a product needs."""
    half = signal.shape[1] // 2
    while half:
        cos, sin = twiddles[0, half:], twiddles[1, half:]
        for start in range(0, signal.shape[1], 2 * half):
            a, b = signal[0, start:], signal[1, start:]
            c, d = a[half:], b[half:]
            for j in range(half):
                real, imaginary = a[j] - c[j], b[j] - d[j]
                a[j], b[j] = a[j] + c[j], b[j] + d[j]
                c[j], d[j] = real * cos[j] - imaginary * sin[j], real * sin[j] + imaginary * cos[j]
        half //= 2


@kernel
def convolve(signal: Floats, spectrum: Floats, twiddles: Floats) -> None:
    """Replace ``signal`` by its convolution with the signal whose `transform` is ``spectrum``."""
    transform(signal, twiddles)
    size = signal.shape[1]
    for j in range(size):
        real, imaginary = signal[0, j] * (1 / size), signal[1, j] * (1 / size)
        signal[0, j] = real * spectrum[0, j] - imaginary * spectrum[1, j]
        signal[1, j] = real * spectrum[1, j] + imaginary * spectrum[0, j]
    half = 1
    while half < size:
        cos, sin = twiddles[0, half:], twiddles[1, half:]
        for start in range(0, size, 2 * half):
            a, b = signal[0, start:], signal[1, start:]
            c, d = a[half:], b[half:]
            for j in range(half):
                real, imaginary = c[j] * cos[j] + d[j] * sin[j], d[j] * cos[j] - c[j] * sin[j]
                c[j], d[j] = a[j] - real, b[j] - imaginary
                a[j], b[j] = a[j] + real, b[j] + imaginary
        half *= 2
