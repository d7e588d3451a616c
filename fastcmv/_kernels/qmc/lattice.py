"""Evenly spread points, each of which is uniform on its own.

In dimension j, point k is the fractional part of k αⱼ + sⱼ: a Kronecker sequence, with a random
shift s (Cranley and Patterson, 1976). Any stretch of it is evenly spread, so no number of points is
special. A fraction is held as a 64-bit *word*, whose overflow drops the whole part.
"""

import math
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from fastcmv._kernels.maths.coefficients import NORMAL_QUANTILE
from fastcmv._kernels.maths.exponential import log
from fastcmv._kernels.random import U64, unit_interval
from fastcmv._numba.arrays import Floats
from fastcmv._numba.intrinsics import horner
from fastcmv._numba.jit import inlined, kernel

Places = NDArray[np.uint32]
Places1 = Annotated[Places, np.uint32, 1]

# The words of α, written by tools/search_lattice.py. With more dimensions than these, some two of
# them would be badly spread together.
MULTIPLIERS = np.array(
    [
        0x9E3779B97F4A7C15,
        0xB9D3540AB58DA30D,
        0xC9FAE7B1D4531B1B,
        0xECA65FF80AB5D52F,
        0x85564A864214BE21,
        0x6F665163824ACB3F,
        0xE0339934197DBF25,
        0x54B303954E217F85,
        0xD242CBCD2678CCCD,
        0xE85B3832174A77C9,
        0x7EC8B3E650C59B1F,
        0xBB0764440866B41F,
    ],
    np.uint64,
)


@inlined
def open_unit_interval(word: Any) -> float:
    """The middle of the word's step of 2^-52, which is never 0 or 1."""
    return unit_interval(word) + 2.0**-53


@inlined
def normal_quantile(u: float) -> float:
    """Φ⁻¹(u) for u from 2^-53 to 1 - 2^-53, with no branch.

    The relative error is under 3e-9 at the centre, and 4e-8 at four standard deviations. It changes
    sign so often that the normal's variance is right to 1e-9.
    """
    return (2 * u - 1) * horner(math.sqrt(5 - log(4 * u * (1 - u))) - 4, NORMAL_QUANTILE)


@kernel(interleave=4)
def to_normals(row: Floats) -> None:
    """Turn uniforms into standard normals, in place."""
    for i in range(row.size):
        row[i] = normal_quantile(row[i])


@kernel
def fill_points(row: Floats, multiplier: Any, shift: Any, first: int) -> None:
    """One dimension of the points ``first``, ``first + 1``, ..."""
    word = U64(first) * multiplier + shift
    for i in range(row.size):
        row[i] = open_unit_interval(word)
        word += multiplier


@inlined
def paired_word(multiplier: Any, shift: Any, place: Any) -> Any:
    """Place 2k has point k, and place 2k + 1 its mirror image about one half."""
    return ((U64(place) >> U64(1)) * multiplier + shift) ^ (U64(0) - (U64(place) & U64(1)))


@kernel
def fill_paired_points(row: Floats, multiplier: Any, shift: Any, places: Places) -> None:
    """One dimension of the point of each place. See `paired_word`."""
    for i in range(row.size):
        row[i] = open_unit_interval(paired_word(multiplier, shift, places[i]))


@kernel
def mirror(row: Floats, normals: Floats) -> None:
    """Write each normal, and then its negative."""
    for i in range(normals.size):
        normal = normals[i]
        row[2 * i] = normal
        row[2 * i + 1] = -normal
