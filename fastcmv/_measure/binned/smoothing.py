"""Gaussian smoothing on an endless lattice: the grid holds its middle, a hash table the rest."""

import math

import numpy as np

from fastcmv._kernels.maths.bits import bits, clamp
from fastcmv._kernels.rows import add_scaled, fill
from fastcmv._measure.binned.grid import Grid
from fastcmv._numba.arrays import Floats, Floats1, Floats2
from fastcmv._numba.jit import inlined, kernel

NODES_PER_BANDWIDTH = 8
_REACH = 8 * NODES_PER_BANDWIDTH  # the kernel has fallen to 1e-14 there
# Binning and interpolation each add a variance of 1/6, which the stencil leaves out.
STENCIL = np.exp(-(np.arange(-_REACH, _REACH + 1) ** 2) / (2 * (NODES_PER_BANDWIDTH**2 - 1 / 3)))
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_FURTHEST = 1e300


@kernel
def smooth_grid(grid: Grid, fields: Floats2) -> None:
    """Directly, since an FFT's rounding would swamp the places that have little weight."""
    for channel in range(len(fields)):
        field, masses = fields[channel, : grid.nodes], grid.blocks[0, channel]
        fill(field, 0.0)
        for lag in range(-_REACH, _REACH + 1):
            start, stop = max(lag, 0), grid.nodes + min(lag, 0)
            add_scaled(field[start:stop], STENCIL[lag + _REACH], masses[start - lag :])


@inlined
def _entry(keys: Floats1, node: float) -> int:
    """Where a node is in the table, or the empty place, marked by NaN, that it would take."""
    word = bits(node + 0.0)
    mixed = (word ^ (word >> np.uint64(32))) * _MIXER
    at = np.int64(mixed >> np.uint64(30)) & (keys.size - 1)
    while keys[at] != node and not math.isnan(keys[at]):
        at = (at + 1) & (keys.size - 1)
    return at  # type: ignore[return-value]


@inlined
def _corner(grid: Grid, particle: int, corner: int) -> tuple[float, float]:
    """One of the two nodes beside a particle, and its share."""
    place = (grid.points.values[0, particle] - grid.low[0]) / grid.spacing[0]
    place = clamp(place, -_FURTHEST, _FURTHEST)
    node = np.floor(place)
    return node + corner, place - node if corner else 1 - (place - node)


@kernel
def _smooth_table(
    grid: Grid, keys: Floats1, masses: Floats2, sums: Floats2, fields: Floats2
) -> None:
    for at in range(keys.size):
        if math.isnan(keys[at]):
            continue
        fill(sums[at], 0.0)
        for lag in range(-_REACH, _REACH + 1):
            node, factor = keys[at] + lag, STENCIL[lag + _REACH]
            other = _entry(keys, node)
            for channel in range(len(fields) * (keys[other] == node)):
                sums[at, channel] += factor * masses[other, channel]
            for channel in range(len(fields) * (0 <= node < grid.nodes)):
                sums[at, channel] += factor * grid.blocks[0, channel, int(node)]
                fields[channel, int(node)] += factor * masses[at, channel]


@kernel(allocates=True)
def smooth_outliers(grid: Grid, factors: Floats2, fields: Floats2, out: Floats) -> None:
    """Add the outliers' part to ``fields``, and give each outlier its own sums in a row of out."""
    size, channels, outliers = 16, len(fields), grid.outliers[: grid.n_outliers]
    while size < 4 * outliers.size:
        size *= 2
    keys, table = np.empty(size), np.empty((2, size, channels))
    masses, sums = table[0], table[1]
    fill(keys, math.nan)
    for particle in outliers:
        for corner in range(2):
            node, part = _corner(grid, particle, corner)
            at, mass = _entry(keys, node), part * grid.weights.values[particle]
            if keys[at] != node:
                keys[at] = node
                fill(masses[at], 0.0)
            for channel in range(channels):
                masses[at, channel] += mass * (factors[channel - 1, particle] if channel else 1.0)
    _smooth_table(grid, keys, masses, sums, fields)
    for i in range(outliers.size):
        fill(out[i], 0.0)
        for corner in range(2):
            node, part = _corner(grid, outliers[i], corner)
            add_scaled(out[i], part, sums[_entry(keys, node)])
