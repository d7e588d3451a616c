"""A convolution between the nodes of a grid, with an estimate of its error.

It is the particle-mesh method (Hockney and Eastwood, 1981): the binned masses are convolved, by
FFT, with a *table* of k at every lag between nodes. That gives the *field*, the term at the nodes.

Binning and interpolation replace k by the linear interpolant of its table. So the error is itself a
convolution, with the *deviation* of k from that interpolant. The deviation is taken at one point in
each cell, and rides through the same FFT as the imaginary part of the table.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastcmv._kernels.rows import copy, fill
from fastcmv._measure.columns import Columns
from fastcmv._measure.fourier import Twiddles, convolve, transform
from fastcmv._measure.grid import BinGrid, longest_row, masses_of, new_grid, sampled
from fastcmv._measure.pairs import TILE, Lags, evaluate_lags
from fastcmv._measure.planner import TermPlanner
from fastcmv._measure.term import Pass, unfused_kernel
from fastcmv._measure.tree import largest_size
from fastcmv._numba.arrays import Floats, Floats1, Floats2, Floats3
from fastcmv._numba.structs import Struct

_LEAST_WEIGHT = 1e-200  # marks the nodes that a particle without weight reads; it changes no sum
_SCAN = 4 * TILE  # lags: more would see narrower peaks of k, at three evaluations for each axis
_MEAN_SHARE = 0.2  # of a field's mean counts in its scale, so that an offset hides little error


def _even_fractions(count: int) -> Floats:
    """Two rows of numbers from 0 to 1 that fill the square evenly, with no period."""
    return np.array([[0.6180339887], [0.4142135624]]) * np.arange(1, count + 1) % 1


def _scan_lags() -> Floats:
    """Lags on every scale, as shares of the grid's width: a row for 1-D, and then two for 2-D.

    Three in four lie in the top 12 octaves, about 1% apart. In 2-D, half are alike in size on both
    axes, to find peaks and rings, and half are not, to find ridges.
    """
    octaves = np.interp((np.arange(_SCAN) + 0.5) / _SCAN, [0, 0.75, 1], [0, 12, 60])
    sizes = 2.0**-octaves
    signs = (-1.0) ** np.arange(_SCAN)
    turns, picks = _even_fractions(_SCAN)
    across = sizes * np.cos(2 * np.pi * turns)
    up = sizes * np.sin(2 * np.pi * turns)
    up[1::2] = np.copysign(sizes[(picks * _SCAN).astype(int)], up)[1::2]
    return np.array([sizes * signs, across, up])


_FRACTIONS = _even_fractions(2 * TILE)
_SCAN_LAGS = _scan_lags()


class Binning(Pass):
    """The binned cloud and its spectrum, which the kernels of the same points share.

    Each line of nodes is padded so that the convolution cannot wrap round. The padded lines, laid
    end to end, then convolve as one signal.
    """

    grid: BinGrid
    first_side: int  # of the grid that each step starts from
    is_moved: bool  # from that grid, by a kernel that needed another
    line_size: int  # padded
    size: int  # of a signal
    spectrum: Floats2  # its real and imaginary parts
    twiddles: Twiddles


class Mesh(Struct):
    """One kernel on a binning. Unless noted, an array has a row for each result of k."""

    # Fields, so that no caller compiles them again.
    convolve_masses: Callable[["Mesh", bool], None]
    estimate_errors: Callable[["Mesh"], None]
    binning: Binning
    lags: Lags
    signals: Floats3  # the table and the deviation, and then their convolutions with the masses
    fields: Floats2
    errors: Floats2  # (results, axes): the relative rms error, shared out among the axes
    is_rough_far: bool  # k is as hard to interpolate at long lags as at any, like a wave
    tried: Floats2  # (axes, TILE): lags at which k is compared with its interpolant
    fractions: Floats2  # how far across its cell each lies
    values: Floats2  # k there
    deviations: Floats2  # along one axis
    worst: Floats2  # (results, axes): the largest deviation that the scan met
    worst_far: Floats1  # the same at long lags, on any axis
    scales: Floats1  # of the fields, against which an error counts


@unfused_kernel
def padded(side: int) -> int:
    """The least power of two that holds every lag between so many nodes."""
    size = 4
    while size < 2 * side - 1:
        size *= 2
    return size


def binning_fields(planner: TermPlanner, points: Columns, most_size: int) -> dict[str, Any]:
    """The arrays of a `Binning` whose signals have at most this size."""
    spectrum = planner.lazy_zeros(2, most_size)
    twiddles = planner.lazy_zeros(2, most_size)
    grid = new_grid(planner, points, most_size // 2 ** len(points.values), 1)
    grid.least_weight = _LEAST_WEIGHT
    return {
        "grid": grid,
        "spectrum": spectrum,
        "twiddles": Twiddles(real=twiddles[0], imaginary=twiddles[1]),
    }


def new_mesh(planner: TermPlanner, binning: Binning, lags: Lags) -> Mesh:
    axes = len(lags.local)
    results = len(lags.results)
    most_size = binning.spectrum.shape[1]
    return Mesh(
        convolve_masses=_convolve_masses,
        estimate_errors=_estimate_errors,
        binning=binning,
        lags=lags,
        signals=planner.lazy_zeros(results, 2, most_size),
        fields=planner.lazy_zeros(results, longest_row(most_size // 2**axes)),
        errors=np.zeros((results, axes)),
        tried=np.zeros((axes, TILE)),
        fractions=np.zeros((axes, TILE)),
        values=np.zeros((results, TILE)),
        deviations=np.zeros((results, TILE)),
        worst=np.zeros((results, axes)),
        worst_far=np.zeros(results),
        scales=np.zeros(results),
    )


@unfused_kernel
def transform_masses(binning: Binning) -> None:
    """Write the sizes and the spectrum, from the grid's masses."""
    grid = binning.grid
    side = grid.sides[0]
    binning.line_size = padded(side)
    binning.size = binning.line_size * (padded(grid.sides[1]) if grid.sides.size == 2 else 1)
    real = binning.spectrum[0, : binning.size]
    imaginary = binning.spectrum[1, : binning.size]
    fill(real, 0.0)
    fill(imaginary, 0.0)
    for line in range(grid.nodes // side):
        start = line * binning.line_size
        copy(real[start : start + side], grid.masses[line * side :])
    transform(real, imaginary, binning.twiddles)


@unfused_kernel
def _tabulate(mesh: Mesh) -> None:
    """Write k at every lag between nodes, from the most negative on, into the real parts."""
    grid = mesh.binning.grid
    lags = mesh.lags
    side = grid.sides[0]
    lines = grid.nodes // side
    for line in range(2 * lines - 1):
        for first in range(0, 2 * side - 1, TILE):
            count = min(TILE, 2 * side - 1 - first)
            fill(lags.local[-1, :count], (line + 1 - lines) * grid.spacing[-1])
            row = lags.local[0]
            spacing = grid.spacing[0]
            for lane in range(count):
                row[lane] = (first + lane + 1 - side) * spacing
            evaluate_lags(lags, count)
            start = line * mesh.binning.line_size + first
            for i in range(len(lags.results)):
                copy(mesh.signals[i, 0, start : start + count], lags.results[i])


@unfused_kernel
def _tabulate_deviations(mesh: Mesh) -> None:
    """Write the deviation at one point in each cell of the table into the imaginary parts.

    The point differs from cell to cell, so no wave can fall in step with both it and the nodes.
    """
    grid = mesh.binning.grid
    lags = mesh.lags
    side = grid.sides[0]
    lines = grid.nodes // side
    next_line = mesh.binning.line_size if lines > 1 else 0
    chunk = 0
    for line in range(max(2 * lines - 2, 1)):
        for first in range(0, 2 * side - 2, TILE):
            count = min(TILE, 2 * side - 2 - first)
            chunk += 1
            across = _FRACTIONS[0, chunk * 197 % TILE :]  # any odd step visits every start
            up = _FRACTIONS[1, chunk * 197 % TILE :]
            row = lags.local[-1]
            spacing = grid.spacing[-1]
            for lane in range(count):
                row[lane] = (line + 1 - lines + up[lane]) * spacing
            row = lags.local[0]
            spacing = grid.spacing[0]
            for lane in range(count):
                row[lane] = (first + lane + 1 - side + across[lane]) * spacing
            evaluate_lags(lags, count)
            start = line * mesh.binning.line_size + first
            for i in range(len(lags.results)):
                below = mesh.signals[i, 0, start:]
                above = below[next_line:]
                exact = lags.results[i]
                out = mesh.signals[i, 1, start:]
                for lane in range(count):
                    lower = below[lane] + across[lane] * (below[lane + 1] - below[lane])
                    upper = above[lane] + across[lane] * (above[lane + 1] - above[lane])
                    out[lane] = exact[lane] - (lower + up[lane] * (upper - lower))


@unfused_kernel(forceinline=True)
def _line_start(binning: Binning, line: int) -> int:
    """Where a line of nodes begins in a convolved signal. The table's shift is still in it."""
    side = binning.grid.sides[0]
    return (line + binning.grid.nodes // side - 1) * binning.line_size + side - 1


@unfused_kernel
def _convolve_masses(mesh: Mesh, with_deviations: bool) -> None:
    """Write the fields, from the binning's spectrum."""
    binning = mesh.binning
    side = binning.grid.sides[0]
    for i in range(len(mesh.fields)):
        for part in range(2):
            fill(mesh.signals[i, part, : binning.size], 0.0)
    _tabulate(mesh)
    if with_deviations:
        _tabulate_deviations(mesh)
    for i in range(len(mesh.fields)):
        real = mesh.signals[i, 0, : binning.size]
        convolve(real, mesh.signals[i, 1, : binning.size], binning.spectrum, binning.twiddles)
        for line in range(binning.grid.nodes // side):
            field = mesh.fields[i, line * side : (line + 1) * side]
            copy(field, real[_line_start(binning, line) :])


@unfused_kernel
def _deviate(mesh: Mesh, axis: int) -> None:
    """Write ``values`` and ``deviations`` at the lags ``tried``, for cells along one axis."""
    lags = mesh.lags
    spacing = mesh.binning.grid.spacing[axis]
    tried = mesh.tried[axis]
    fractions = mesh.fractions[axis]
    for each in range(len(mesh.tried)):
        copy(lags.local[each], mesh.tried[each])
    evaluate_lags(lags, np.int64(TILE))
    for i in range(len(lags.results)):
        copy(mesh.values[i], lags.results[i])
        fill(mesh.deviations[i], 0.0)
    for end in range(2):
        row = lags.local[axis]
        for lane in range(TILE):
            row[lane] = tried[lane] + (end - fractions[lane]) * spacing
        evaluate_lags(lags, np.int64(TILE))
        for i in range(len(lags.results)):
            out = mesh.deviations[i]
            values = mesh.values[i]
            at_end = lags.results[i]
            for lane in range(TILE):
                share = fractions[lane] if end else 1 - fractions[lane]
                out[lane] += share * (values[lane] - at_end[lane])


@unfused_kernel
def _peak(values: Floats) -> float:
    """The largest magnitude in a row whose size is a power of two. The row is overwritten."""
    half = values.size // 2
    while half:
        upper = values[half:]
        for j in range(half):
            values[j] = max(abs(values[j]), abs(upper[j]))
        half //= 2
    return values[0]


@unfused_kernel
def _scan(mesh: Mesh) -> None:
    """Write ``worst`` and ``worst_far``. It finds peaks of k that are far narrower than a cell."""
    grid = mesh.binning.grid
    axes = grid.sides.size
    fill(mesh.worst_far, 0.0)
    for i in range(len(mesh.worst)):
        fill(mesh.worst[i], 0.0)
    for first in range(0, _SCAN, TILE):
        for axis in range(axes):
            shares = _SCAN_LAGS[axes - 1 + axis, first:]
            cells = grid.sides[axis] - 1.0
            spacing = grid.spacing[axis]
            tried = mesh.tried[axis]
            fractions = mesh.fractions[axis]
            for lane in range(TILE):
                place = shares[lane] * cells
                tried[lane] = place * spacing
                fractions[lane] = place - np.floor(place)
        for axis in range(axes):
            _deviate(mesh, axis)
            for i in range(len(mesh.worst)):
                longer = _peak(mesh.deviations[i, : TILE // 2])
                shorter = _peak(mesh.deviations[i, TILE // 2 :])
                mesh.worst[i, axis] = max(mesh.worst[i, axis], longer, shorter)
                if first == 0:  # these are the top two octaves
                    mesh.worst_far[i] = max(mesh.worst_far[i], longer)


@unfused_kernel
def _nearest_node(grid: BinGrid, k: int) -> tuple[int, int]:
    """The column and line of the node nearest to particle k of the sample; -1 for an outlier."""
    column = 0
    line = 0
    for axis in range(grid.sides.size):
        place = grid.sample[axis, k]
        if not grid.low[axis] <= place <= grid.high[axis]:
            return -1, -1
        steps = (place - grid.low[axis]) / grid.spacing[axis] if grid.spacing[axis] else 0.0
        nearest = min(int(steps + 0.5), grid.sides[axis] - 1)
        if axis:
            line = nearest
        else:
            column = nearest
    return column, line


@unfused_kernel(forceinline=True)
def _squared_error(convolved: float, worst: float, mass: float) -> float:
    """At a node, from the convolved deviation, the scan's worst, and the mass that may meet it.

    The deviation counts twice, once for binning and once for interpolation.
    """
    return (2 * convolved) ** 2 + (0.5 * worst * mass) ** 2


@unfused_kernel
def _bulk_error(mesh: Mesh, i: int, worst: float, heaviest: float) -> float:
    """The relative rms error of one field: by weight or by particle, whichever is larger.

    ``heaviest`` is the largest weight of an outlier. Writes the field's entry in ``scales``.
    """
    binning = mesh.binning
    grid = binning.grid
    side = grid.sides[0]
    masses = masses_of(grid, np.int64(0))
    field = mesh.fields[i]
    convolved = mesh.signals[i, 1]
    unit = max(largest_size(field[: grid.nodes]), 1e-100 * worst)
    inverse = 1 / max(unit, 1e-300)
    worst *= inverse

    errors = 0.0
    squares = 0.0
    for line in range(grid.nodes // side):
        deviations = convolved[_line_start(binning, line) :]
        for column in range(side):
            mass = masses[line * side + column]
            errors += mass * _squared_error(deviations[column] * inverse, worst, mass + heaviest)
            squares += mass * (field[line * side + column] * inverse) ** 2
    by_weight = errors / squares if errors else 0.0

    count = 0
    errors = 0.0
    total = 0.0
    squares = 0.0
    for k in range(grid.sample.shape[1]):
        column, line = _nearest_node(grid, k)
        if line >= 0:
            node = line * side + column
            deviation = convolved[_line_start(binning, line) + column] * inverse
            errors += _squared_error(deviation, worst, masses[node] + heaviest)
            total += field[node] * inverse
            squares += (field[node] * inverse) ** 2
            count += 1
    squares -= (1 - _MEAN_SHARE**2) * total**2 / max(count, 1)
    by_particle = errors / squares if errors else 0.0
    mesh.scales[i] = unit * math.sqrt(squares / max(count, 1))
    return math.sqrt(max(by_weight, by_particle))


@unfused_kernel
def _try_outliers(mesh: Mesh) -> None:
    """Raise ``errors`` to cover the lags from the bulk to its outliers, which no table holds."""
    grid = mesh.binning.grid
    outliers = grid.outliers
    for axis in range(grid.sides.size):
        width = grid.high[axis] - grid.low[axis]
        for lane in range(TILE):
            particle = outliers.listed[sampled(lane // 2, outliers.listed.size)]
            inside = grid.low[axis] + _FRACTIONS[1 - axis, lane] * width
            lag = outliers.places[axis, particle] - inside
            mesh.tried[axis, lane] = -lag if lane % 2 else lag
            mesh.fractions[axis, lane] = _FRACTIONS[axis, TILE - 1 - lane // 2]
    for axis in range(grid.sides.size):
        _deviate(mesh, axis)
        for i in range(len(mesh.errors)):
            unit = max(largest_size(mesh.values[i]), mesh.scales[i])
            errors = 0.0
            squares = TILE * (mesh.scales[i] / unit) ** 2
            for lane in range(TILE):
                across = abs(mesh.tried[0, lane]) > (grid.high[0] - grid.low[0]) / 2
                if across or abs(mesh.tried[-1, lane]) > (grid.high[-1] - grid.low[-1]) / 2:
                    errors += (mesh.deviations[i, lane] / unit) ** 2
                    squares += (mesh.values[i, lane] / unit) ** 2
            if errors:
                mesh.errors[i, axis] = max(mesh.errors[i, axis], math.sqrt(errors / squares))


@unfused_kernel
def _estimate_errors(mesh: Mesh) -> None:
    """Write ``errors`` and ``is_rough_far``, after `_convolve_masses` with the deviations."""
    outliers = mesh.binning.grid.outliers
    axes = mesh.errors.shape[1]
    heaviest = 0.0
    for particle in outliers.listed:
        heaviest = max(heaviest, outliers.weights[particle])
    _scan(mesh)
    mesh.is_rough_far = False
    for i in range(len(mesh.errors)):
        worst = mesh.worst[i, 0] + (mesh.worst[i, 1] if axes == 2 else 0.0)
        error = _bulk_error(mesh, i, worst, heaviest)
        if not error < 1e3:  # the field is nothing but error
            error = 1e3
        for axis in range(axes):
            mesh.errors[i, axis] = error * (mesh.worst[i, axis] / worst if worst else 1 / axes)
        if mesh.worst_far[i] > 0.25 * worst and error > 1e-12:  # more than rounding
            mesh.is_rough_far = True
    if outliers.listed.size:
        _try_outliers(mesh)
