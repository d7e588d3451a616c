"""Put the cloud in order, by one counting sort over the cells of `_kernels.qmc.grid`.

Laid end to end in that order, the weights cover a line, and a particle's *level* is where its own
weight begins. One pass adds up each cell's weight, a walk along the curve gives each cell its
level, and a second pass gives each particle its own. That is all that resampling needs, so nothing
is ever sorted in memory but the children. With weights of one, a level is a particle's *place*.

Weights are rounded so that all their sums are exact. Thus the threads' shares change no bit.
"""

import functools
import math

import numpy as np

from fastcmv._engine.resample import copy_parents, parents_row, swap_in_children
from fastcmv._kernels.memory import room_for
from fastcmv._kernels.qmc.grid import (
    add_axis,
    centre_and_width,
    hilbert_curve,
    scrambled,
    toss_coins,
)
from fastcmv._kernels.qmc.lattice import Places, Places1
from fastcmv._kernels.random import I32, U32, U64, Purpose, random_words
from fastcmv._kernels.resampling import points_below
from fastcmv._kernels.rows import add_scaled, copy, fill
from fastcmv._kernels.weights import exponentiate
from fastcmv._measure.particles import Particles, Worker, select_tile
from fastcmv._numba.arrays import Floats, Floats1, Floats2, Integers, Integers1, aligned_zeros
from fastcmv._numba.intrinsics import where
from fastcmv._numba.jit import inlined, kernel, viewing
from fastcmv._numba.structs import Struct
from fastcmv._numba.threads import chunk_range, parallel_for

# The order within a cell is random. On a line, that adds less variance than the tails do once there
# are this many cells for each √N. More would cost time, and leave the first-level cache.
_CELLS_PER_ROOT = 16
_MOST_BITS = 16  # of a cell's number; with more, the cells' levels leave the second-level cache
_LINE = 16  # places in a cache line


class Ordering(Struct):
    particles: Particles
    axes: Integers1  # the components that span the grid
    side: int  # cells on each axis
    scales: Floats2  # each axis's centre and width
    sample: Floats2  # two rows to find those in
    curve: Places1  # the cells, in order
    cells: Places1  # each particle's; `find_places` turns them into places
    coin_key: int
    weighted: bool
    levels: Floats2  # for each thread and cell: its weight, and then its next particle's level
    cell_levels: Floats1
    parts: int  # the rows of `levels` in use
    total: float  # of the weights
    # One more than the parent of each child that is its parent's first, and else 0. Past the
    # children, each thread has a place for its childless particles to write to.
    marks: Places1
    by_strata: bool  # each stratum has its own draw, or else they share one
    tail_log_weights: Floats1  # of the children of `favour_tails`; empty without it
    favours_tails: bool  # in this resampling
    jitter_follows: bool  # this resampling, and takes all children to be equal
    resampled: bool  # `resample` sets it, for the plugin to read and clear

    def __init__(self, particles: Particles, axes: Integers) -> None:
        self.children_ess = 1.0  # the effective sample size after resampling, as a part of N
        n = particles.n
        if n >= 2**31:
            raise ValueError(f"with qmc=True a process holds fewer than 2^31 particles, not {n}")
        cells = min(n, _CELLS_PER_ROOT * math.sqrt(n)) if len(axes) == 1 else n / 2
        bits = min(max(round(math.log2(cells)), 1), _MOST_BITS)
        axes = axes[:bits]
        bits //= len(axes)
        curve = _both_halves(len(axes), bits)
        with room_for(n * (2.0 * particles.components + 2), f"n_particles = {n} with qmc=True"):
            super().__init__(
                particles=particles,
                axes=axes,
                side=2**bits,
                scales=np.zeros((len(axes), 2)),
                sample=np.zeros((2, min(n, 16 if n < 2**13 else 64))),
                curve=curve,
                cells=np.zeros(n, np.uint32),
                levels=aligned_zeros(particles.n_workers, curve.size),
                cell_levels=aligned_zeros(curve.size),
                marks=np.zeros(n + _LINE * (particles.n_workers + 1), np.uint32),
                by_strata=len(axes) == 1,
            )

    def favour_tails(self) -> None:
        """Let the strata narrow towards both ends of the line. A child weighs what its stratum did.

        With equal strata, the few particles in the tails make most of the error.
        """
        n = self.particles.n
        with room_for(4.0 * n, f"n_particles = {n} with qmc=True"):
            j = np.arange(n)
            widths = (4 * np.minimum(j, j[::-1]) + 2.0) / n  # the differences of `_edge`
            widths[n // 2] -= n % 2 / n
            self.tail_log_weights = np.log(widths)
        self.children_ess = 0.75  # of weights that are uniform from 0 to 2

    def sort_weighted(self) -> None:
        """Move the particles into order, for a resampler that has made weights of log-weights."""
        find_places(self)
        weights = self.particles.log_weights
        weights[self.cells] = weights.copy()
        self.marks[self.cells] = np.arange(1, weights.size + 1, dtype=np.uint32)
        _take_marked(self)


@functools.cache
def _both_halves(axes: int, bits: int) -> Places:
    """The curve, with each cell as two halves, between which a particle chooses by a coin.

    Else the particles of one cell would keep their order from step to step, and with it meet points
    that differ only by a shift. Their noises would be far from independent in time.
    """
    curve = hilbert_curve(axes, bits)
    return np.column_stack([curve, curve + curve.size]).ravel()


@kernel
def resample(ordering: Ordering) -> None:
    """Replace the particles by N children, who stand in order."""
    particles = ordering.particles
    # Over several steps in a gap, light and heavy particles would mix, and their noises no longer
    # cancel. The smoothers, which keep ancestors, take all children to be equal.
    one_step_a_gap = particles.scope.step <= particles.scope.row
    may_favour = one_step_a_gap and not (particles.ancestors.size or ordering.jitter_follows)
    ordering.favours_tails = may_favour and ordering.tail_log_weights.size > 0
    _find_cell_levels(ordering, np.bool_(True))
    parallel_for(_mark_children, ordering.parts, (ordering,))
    _take_marked(ordering)
    particles.equal = not ordering.favours_tails
    ordering.resampled = True


@kernel
def find_places(ordering: Ordering) -> None:
    """Write each particle's place in the order to ``cells``. No particle moves."""
    _find_cell_levels(ordering, np.bool_(False))
    parallel_for(_place_tiles, ordering.parts, (ordering,))


@kernel
def _take_marked(ordering: Ordering) -> None:
    parallel_for(_copy_children, ordering.parts, (ordering,))
    swap_in_children(ordering.particles)


@kernel
def _find_cell_levels(ordering: Ordering, weighted: bool) -> None:
    """Write ``cells``, ``levels`` and ``total``. If ``weighted``, log-weights turn into weights."""
    particles = ordering.particles
    scope = particles.scope
    ordering.weighted = weighted
    words = random_words(scope.key, Purpose.ORDER.value, scope.step, scope.origin, int(weighted))
    ordering.coin_key = words[0]
    _fit_scales(ordering)
    parallel_for(_weigh_cells, particles.threads, (ordering,))

    # Within a cell, each thread's particles follow those of the threads before it.
    weights = ordering.levels[ordering.parts - 1]
    for part in range(1, ordering.parts):
        add_scaled(ordering.levels[part], 1.0, ordering.levels[part - 1])
    curve = ordering.curve
    cell_levels = ordering.cell_levels
    total = 0.0
    for i in range(curve.size):
        cell = curve[i]
        cell_levels[cell] = total
        total += weights[cell]
    ordering.total = total
    for part in range(ordering.parts - 1):
        add_scaled(ordering.levels[part], 1.0, cell_levels)


@inlined
def _fit_scales(ordering: Ordering) -> None:
    particles = ordering.particles
    x = particles.x
    size = x.shape[2]  # a power of two
    flat = x.reshape(x.size)
    sample = ordering.sample[0]
    stride = particles.n // sample.size
    for axis in range(ordering.axes.size):
        values = flat[ordering.axes[axis] * size :]
        for k in range(sample.size):
            i = k * stride + stride // 2
            sample[k] = values[U64((i & -size) * x.shape[1] + (i & (size - 1)))]
        centre, width = centre_and_width(sample, ordering.sample[1])
        ordering.scales[axis, 0] = centre
        ordering.scales[axis, 1] = width


@kernel
def _weigh_cells(part: int, parts: int, ordering: Ordering) -> None:
    """The first pass: find each particle's cell, and add its weight to this thread's row."""
    particles = ordering.particles
    worker = particles.workers[part]
    if part == 0:
        ordering.parts = parts
    totals = ordering.levels[part]
    fill(totals, 0.0)
    for tile in range(*chunk_range(part, parts, len(particles.x))):
        select_tile(worker, particles, tile)
        cells = ordering.cells[worker.first : worker.first + worker.lanes]
        toss_coins(cells, worker.first, ordering.coin_key)
        for axis in range(ordering.axes.size):
            centre = ordering.scales[axis, 0]
            width = ordering.scales[axis, 1]
            add_axis(cells, worker.x[ordering.axes[axis]], centre, width, ordering.side)
        if ordering.weighted:
            weights = _to_exact_weights(worker, particles.log_total)
            marks = ordering.marks[worker.first :]
            for i in range(cells.size):
                marks[i] = 0
            for i in range(cells.size):
                totals[cells[i]] += weights[i]
        else:
            for i in range(cells.size):
                totals[cells[i]] += 1.0


@viewing
def _to_exact_weights(worker: Worker, log_total: float) -> Floats:
    """Replace the log-weights by normalised weights that are multiples of 2^-52."""
    weights = worker.weights[: worker.lanes]
    exponentiate(weights, worker.log_weights, log_total)
    rounded = worker.log_weights
    for i in range(weights.size):
        rounded[i] = (weights[i] + 1.0) - 1.0
    return rounded


@viewing
def _next_levels(ordering: Ordering, part: int) -> Floats:
    """For each cell, the level of this thread's next particle."""
    return ordering.levels[part - 1] if part else ordering.cell_levels


@kernel
def _place_tiles(part: int, parts: int, ordering: Ordering) -> None:
    size = ordering.particles.x.shape[2]
    start, stop = chunk_range(part, parts, len(ordering.particles.x))
    cells = ordering.cells[start * size : stop * size]
    next_levels = _next_levels(ordering, part)
    for i in range(cells.size):
        level = next_levels[cells[i]]
        next_levels[cells[i]] = level + 1.0
        cells[i] = I32(level)


@kernel
def _mark_children(part: int, parts: int, ordering: Ordering) -> None:
    """The second pass: write ``marks``, and the children's log-weights."""
    particles = ordering.particles
    scope = particles.scope
    worker = particles.workers[part]
    next_levels = _next_levels(ordering, part)
    marks = ordering.marks
    key, shift = random_words(scope.key, Purpose.RESAMPLE.value, scope.row, 0, 0)
    nowhere = particles.n + _LINE * (part + 1)
    for tile in range(*chunk_range(part, parts, len(particles.x))):
        select_tile(worker, particles, tile)
        first = worker.first
        cells = ordering.cells[first : first + worker.lanes]
        weights = worker.log_weights
        levels = worker.temporary
        for i in range(cells.size):
            cell = cells[i]
            level = next_levels[cell]
            next_levels[cell] = level + weights[i]
            levels[i] = level
        children = worker.work.view(U32)[: cells.size]
        _find_first_children(children, levels, weights, ordering, key, shift, nowhere)
        for i in range(children.size):
            marks[children[i]] = first + i + 1
        if ordering.favours_tails:
            copy(weights, ordering.tail_log_weights[first:])
        else:
            fill(weights, 0.0)


@inlined
def _draw_in(stratum: int, key: int, shift: int, own: int) -> float:
    """Where in its stratum a child stands. ``own`` masks the bits that the strata do not share."""
    word = U32(U32(scrambled(stratum, key) & U32(own)) + U32(shift))
    return (I32(word) + (2.0**31 + 0.5)) * 2.0**-32


@inlined
def _edge(stratum: float, n: int) -> float:
    """Where a stratum of `favour_tails` begins, on a line of length n."""
    from_end = min(stratum, n - stratum)
    length = from_end * from_end * (2 / n)
    return where(2 * stratum <= n, length, n - length)


@inlined
def _tail_children_below(level: float, total: float, n: int, key: int, shift: int) -> float:
    position = level * (n / total)
    from_end = math.sqrt(abs(min(position, n - position)) * (n / 2))
    stratum = np.floor(where(2 * position <= n, from_end, n - from_end))
    edge = _edge(stratum, n)
    child = edge + _draw_in(I32(stratum), key, shift, -1) * (_edge(stratum + 1, n) - edge)
    return where(level >= total, float(n), min(stratum + (child < position), n))


@inlined
def _children_below(level: float, total: float, n: int, key: int, shift: int, own: int) -> float:
    """Child j stands at (j + uⱼ) total / n."""
    stratum = I32(level * (n / total))
    return points_below(level, total, n, _draw_in(stratum, key, shift, own))


@kernel(interleave=2)
def _find_first_children(
    children: Places,
    levels: Floats,
    weights: Floats,
    ordering: Ordering,
    key: int,
    shift: int,
    nowhere: int,
) -> None:
    """Write each particle's first child, or ``nowhere`` if it has none."""
    total = ordering.total
    n = ordering.particles.n
    if ordering.favours_tails:
        for i in range(children.size):
            first = _tail_children_below(levels[i], total, n, key, shift)
            stop = _tail_children_below(levels[i] + weights[i], total, n, key, shift)
            children[i] = where(stop > first, U32(I32(first)), U32(nowhere))
        return
    own = -1 if ordering.by_strata else 0
    for i in range(children.size):
        first = _children_below(levels[i], total, n, key, shift, own)
        stop = _children_below(levels[i] + weights[i], total, n, key, shift, own)
        children[i] = where(stop > first, U32(I32(first)), U32(nowhere))


@kernel
def _copy_children(part: int, parts: int, ordering: Ordering) -> None:
    """The last pass: an unmarked child has the parent of the one before it."""
    particles = ordering.particles
    worker = particles.workers[part]
    start, stop = chunk_range(part, parts, len(particles.x))
    before = start * particles.x.shape[2]
    while before and not ordering.marks[before]:
        before -= 1
    mark = np.int64(ordering.marks[before])
    for tile in range(start, stop):
        select_tile(worker, particles, tile)
        marks = ordering.marks[worker.first :]
        parents = parents_row(particles, worker)
        for i in range(parents.size):
            mark = where(marks[i] != 0, np.int64(marks[i]), mark)
            parents[i] = mark - 1
        copy_parents(particles, worker, parents)
