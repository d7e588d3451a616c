"""Conditional expectations, by kernel regression across the cloud (Nadaraya, 1964; Watson, 1964).

The sums Σ w K and Σ w K f are binned on an endless lattice whose spacing is a fixed part of the
bandwidth. A `BinGrid` holds the nodes under the bulk of the cloud, and a hash table holds the nodes
beside the outliers.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastcmv._compiler.frame import Slot
from fastcmv._data.numbers import as_float
from fastcmv._errors import ModelError
from fastcmv._kernels.maths import bits, clamp, where
from fastcmv._kernels.maths.exponential import exp_weight
from fastcmv._kernels.order.quantiles import quantiles
from fastcmv._kernels.order.sorting import insertion_sort
from fastcmv._kernels.order.workspace import Positions
from fastcmv._kernels.rows import add_scaled, fill
from fastcmv._measure.columns import (
    Columns,
    Weights,
    evaluate,
    flat_columns,
    flat_weights,
    one_column,
    unequal_weights,
)
from fastcmv._measure.fixed_points import Points, TermOfEachParticle
from fastcmv._measure.grid import (
    MOST_EXACT,
    SPARE,
    BinGrid,
    bin_cloud,
    cover,
    draw_sample,
    find_bulk,
    interpolate,
    locate,
    longest_row,
    masses_of,
    new_grid,
)
from fastcmv._measure.order import OrderWorkspace, shared_workspace
from fastcmv._measure.particles import Particles, select_tile
from fastcmv._measure.planner import TermPlanner
from fastcmv._measure.term import Pass
from fastcmv._numba.arrays import Floats, Floats1, Floats2
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Struct
from fastcmv._numba.threads import chunk_range, parallel_for

# Bandwidths whose squares neither underflow nor overflow.
NARROWEST = 1e-150
WIDEST = 1e150
_NORMAL_IQR = 1.349  # in standard deviations

# The width of a mode is read from the distances between neighbours in a sample.
_MODE_SAMPLE = 128  # particles: more would tell more modes apart, but sort slower
_MODE_SPAN = 4  # a distance is to the fourth neighbour, which is less noisy than to the first
_FEWEST_DISTINCT = 32  # values in the sample; with fewer, the cloud is atoms and has no such width
_NORMAL_DENSITY = 0.3  # about the median density of a standard normal at its own points
_MOST_WIDTHS = 2.0  # bounds the rule's scale; a lower bound would catch single modes by chance

NODES_PER_BANDWIDTH = 8  # twice as many would quarter the binning error, and double the stencil
_REACH = 8 * NODES_PER_BANDWIDTH  # of the stencil, in nodes: the kernel has fallen to 1e-14 there
# Binning and interpolation each add a variance of 1/6, which the stencil leaves out.
STENCIL = np.exp(-(np.arange(-_REACH, _REACH + 1) ** 2) / (2 * (NODES_PER_BANDWIDTH**2 - 1 / 3)))
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio
_FURTHEST = 1e300  # node of the lattice, so that a node's number stays finite
_LEAST_WEIGHT = 1e-290  # below it a sum loses its digits


class Bandwidth(Struct):
    """A kernel's standard deviation, which regressions on the same ``given`` share."""

    value: float


class RulePass(Pass):
    """Sets a bandwidth from the cloud, by Silverman's rule of thumb (Silverman, 1986)."""

    given: Columns
    weights: Weights
    work: OrderWorkspace
    levels: Floats1
    quartiles: Floats1
    sample: Floats2  # one row
    distances: Floats1  # working memory
    order: Positions  # working memory
    bandwidth: Bandwidth


@kernel(sums=True)
def sums_about(values: Floats, weights: Floats, centre: float) -> tuple[float, float]:
    """Σ w (value - centre) and Σ w (value - centre)²."""
    first = 0.0
    second = 0.0
    for i in range(values.size):
        weighted = weights[i] * (values[i] - centre)
        first += weighted
        second += weighted * (values[i] - centre)
    return first, second


@kernel
def _mode_width(task: RulePass) -> float:
    """The standard deviation of a typical mode, from the sample, which is overwritten.

    Gaps between modes are all of the sd or the IQR, but hardly move the median distance between
    neighbours. That distance gives the modes' widths added up, if they are taken as normal.
    """
    values = task.sample[0]
    insertion_sort(values, task.order)
    count = 1
    for k in range(1, values.size):
        if values[k] > values[count - 1]:
            values[count] = values[k]
            count += 1
    if count < _FEWEST_DISTINCT:
        return math.inf
    distances = task.distances[: count - _MODE_SPAN]
    for k in range(distances.size):
        distances[k] = values[k + _MODE_SPAN] - values[k]
    insertion_sort(distances, task.order)
    all_widths = _NORMAL_DENSITY * distances[distances.size // 2] * count / _MODE_SPAN
    modes = 0
    run = 0  # of values with no wide gap between them; a short one is only strays in a tail
    for k in range(count):
        run = run + 1 if k and values[k] - values[k - 1] <= all_widths else 1
        if run == _MODE_SPAN + 1:
            modes += 1
    return all_widths / max(modes, 1)


@kernel
def set_bandwidth(task: RulePass, first: float, second: float) -> None:
    """Write the bandwidth, from the quartiles, the sample and two moments about the median."""
    found = task.quartiles
    scale = math.sqrt(max(second - first * first, 0.0)) if second < math.inf else math.inf
    if found[2] > found[0]:
        scale = min(scale, (found[2] - found[0]) / _NORMAL_IQR)
    scale = min(scale, _MOST_WIDTHS * _mode_width(task))
    task.bandwidth.value = min(max(0.9 * scale * task.particles.ess**-0.2, NARROWEST), WIDEST)


@kernel
def _run_silverman(task: RulePass) -> None:
    particles = task.particles
    values = task.given.values[0]
    found = task.quartiles
    quantiles(
        values,
        unequal_weights(task.weights),
        task.levels,
        found,
        task.work.memory,
        particles.threads,
    )
    first, second = sums_about(values, task.weights.values, found[1])
    draw_sample(task.given.values, task.sample)
    set_bandwidth(task, first, second)


def silverman_bandwidth(planner: TermPlanner, given: Columns) -> Bandwidth:
    """0.9 min(sd, IQR / 1.349, two mode widths) ESS^(-1/5). An IQR of zero is left out."""

    def make() -> Bandwidth:
        return planner.schedule(
            RulePass,
            _run_silverman,
            given=given,
            weights=flat_weights(planner),
            work=shared_workspace(planner, planner.particles.n),
            levels=np.array([0.25, 0.5, 0.75]),
            quartiles=np.zeros(3),
            sample=np.zeros((1, _MODE_SAMPLE)),
            distances=np.zeros(_MODE_SAMPLE),
            order=np.zeros(_MODE_SAMPLE, np.uint32),
            bandwidth=Bandwidth(),
        ).bandwidth

    return planner.once((Bandwidth, given), make)


@kernel
def smooth_grid(grid: BinGrid, fields: Floats2) -> None:
    """Write each channel of the masses, smoothed by the stencil, into a row of ``fields``.

    The sums are direct, since an FFT's rounding would swamp the places that have little weight.
    """
    for channel in range(len(fields)):
        field = fields[channel, : grid.nodes]
        masses = masses_of(grid, channel)
        fill(field, 0.0)
        for lag in range(-_REACH, _REACH + 1):
            start = max(lag, 0)
            stop = grid.nodes + min(lag, 0)
            add_scaled(field[start:stop], STENCIL[lag + _REACH], masses[start - lag :])


@inlined
def _entry(keys: Floats1, node: float) -> int:
    """Where a node is in the table, or the empty place, marked by NaN, that it would take."""
    word = bits(node + 0.0)  # adding zero turns -0.0 into 0.0
    mixed = (word ^ (word >> np.uint64(32))) * _HASH_FACTOR
    at = np.int64(mixed >> np.uint64(30)) & (keys.size - 1)
    while keys[at] != node and not math.isnan(keys[at]):
        at = (at + 1) & (keys.size - 1)
    return at  # type: ignore[return-value]


@inlined
def _corner(grid: BinGrid, particle: int, corner: int) -> tuple[float, float]:
    """The lattice node below a particle (``corner`` 0) or above it (1), and its share of it."""
    place = (grid.outliers.places[0, particle] - grid.low[0]) / grid.spacing[0]
    place = clamp(place, -_FURTHEST, _FURTHEST)
    node = np.floor(place)
    return node + corner, place - node if corner else 1 - (place - node)


@kernel
def _smooth_table(
    grid: BinGrid, keys: Floats1, masses: Floats2, sums: Floats2, fields: Floats2
) -> None:
    """Smooth every pair of nodes of which at least one is in the hash table.

    ``keys`` are the table's nodes, and ``masses`` what the outliers put on them. Writes their
    ``sums``, and adds their effect on the grid to ``fields``.
    """
    for at in range(keys.size):
        if math.isnan(keys[at]):
            continue
        fill(sums[at], 0.0)
        for lag in range(-_REACH, _REACH + 1):
            node = keys[at] + lag
            factor = STENCIL[lag + _REACH]
            other = _entry(keys, node)
            if keys[other] == node:
                for channel in range(len(fields)):
                    sums[at, channel] += factor * masses[other, channel]
            if 0 <= node < grid.nodes:
                for channel in range(len(fields)):
                    sums[at, channel] += factor * masses_of(grid, channel)[int(node)]
                    fields[channel, int(node)] += factor * masses[at, channel]


@kernel(allocates=True)
def smooth_outliers(grid: BinGrid, factors: Floats2, fields: Floats2, out: Floats) -> None:
    """Add the outliers' part to ``fields``, and write this process's outliers' sums to out."""
    size = 16
    channels = len(fields)
    outliers = grid.outliers.listed
    while size < 4 * outliers.size:  # two nodes for each, in a table at most half full
        size *= 2
    keys = np.empty(size)
    table = np.empty((2, size, channels))
    masses = table[0]
    sums = table[1]
    fill(keys, math.nan)
    for particle in outliers:
        for corner in range(2):
            node, part = _corner(grid, particle, corner)
            at = _entry(keys, node)
            mass = part * grid.outliers.weights[particle]
            if keys[at] != node:
                keys[at] = node
                fill(masses[at], 0.0)
            for channel in range(channels):
                masses[at, channel] += mass * (factors[channel - 1, particle] if channel else 1.0)
    _smooth_table(grid, keys, masses, sums, fields)
    for i in range(len(out)):
        fill(out[i], 0.0)
        for corner in range(2):
            node, part = _corner(grid, outliers[grid.outliers.first_own + i], corner)
            add_scaled(out[i], part, sums[_entry(keys, node)])


class RegressionPass(Pass):
    probe: Callable[["RegressionPass", Particles], None]
    f: Columns
    given: Columns
    weights: Weights
    bandwidth: Bandwidth
    row: int  # the first of `particles.local`
    grid: BinGrid
    fields: Floats2  # at the nodes: Σ w K, and then Σ w K f


@inlined
def _ratio(total: float, weight: float, own: float) -> float:
    """A particle with no weight near it, not even its own, keeps its own f."""
    return where(weight > _LEAST_WEIGHT, total / weight, own)


@kernel
def _read_tiles(part: int, parts: int, task: RegressionPass) -> None:
    """Interpolate the fields at this part's particles, and write the ratios into ``local``."""
    particles = task.particles
    worker = task.particles.workers[part]
    grid = task.grid
    for tile in range(*chunk_range(part, parts, len(particles.x))):
        select_tile(worker, particles, tile)
        locate(grid, worker)
        weights = worker.scratch[SPARE]
        interpolate(grid, worker, task.fields[0], weights)
        for i in range(len(task.f.values)):
            out = worker.local[task.row + i]
            own = task.f.values[i, worker.first :]
            interpolate(grid, worker, task.fields[i + 1], out)
            for lane in range(worker.lanes):
                out[lane] = _ratio(out[lane], weights[lane], own[lane])


@kernel
def centre_grid(task: RegressionPass) -> None:
    """Space the nodes by the bandwidth, and centre them on the bulk of the grid's sample."""
    grid = task.grid
    axis = np.int64(0)
    side = grid.sides[axis]
    spacing = task.bandwidth.value / NODES_PER_BANDWIDTH
    low, high = find_bulk(grid, axis)
    low = low / 2 + high / 2 - side // 2 * spacing
    cover(grid, axis, low, low + (side - 1) * spacing, side)
    grid.spacing[axis] = spacing  # without the rounding of a difference


@kernel(allocates=True)
def write_values(task: RegressionPass, factors: Floats2) -> None:
    """Smooth the binned cloud, and write every particle's value into ``local``.

    ``factors`` is f, with the same columns as the grid's outliers.
    """
    particles = task.particles
    grid = task.grid
    f = task.f.values
    smooth_grid(grid, task.fields)
    if not grid.outliers.listed.size:
        parallel_for(_read_tiles, particles.threads, (task,))
        return
    sums = np.empty((grid.n_own_outliers, grid.channels))
    smooth_outliers(grid, factors, task.fields, sums)
    parallel_for(_read_tiles, particles.threads, (task,))
    for k in range(len(sums)):
        particle = grid.own_outliers[k]
        tile, lane = divmod(particle, particles.x.shape[2])
        for i in range(len(f)):
            value = _ratio(sums[k, i + 1], sums[k, 0], f[i, particle])
            particles.local[tile, task.row + i, lane] = value


@kernel
def _run_binned(task: RegressionPass) -> None:
    draw_sample(task.given.values, task.grid.sample)
    centre_grid(task)
    bin_cloud(task.grid, task.f.values)
    write_values(task, task.f.values)


@kernel
def _nearest(here: float, given: Floats, weights: Floats) -> float:
    """The distance from ``here`` to the nearest particle that has weight."""
    least = math.inf
    for j in range(given.size):
        distance = where(weights[j] > 0, abs(given[j] - here), math.inf)
        least = where(distance < least, distance, least)
    return least


@inlined
def _gaussian(distance: float, nearest: float, density: float) -> float:
    """Relative to its value at the nearest particle, so that it never underflows everywhere."""
    exponent = -0.5 * ((distance - nearest) * density) * ((distance + nearest) * density)
    return where(distance > nearest, exp_weight(exponent), 1.0)


@kernel(sums=True)
def _regress(task: RegressionPass, f: Floats, here: float, nearest: float) -> float:
    """Σ w K f / Σ w K at ``here``, over all the particles."""
    given = task.given.values[0]
    weights = task.weights.values
    density = 1 / task.bandwidth.value
    total = 0.0
    weight = 0.0
    for j in range(given.size):
        part = weights[j] * _gaussian(abs(given[j] - here), nearest, density)
        weight += part
        total += part * f[j]
    return total / weight


@kernel
def _probe(task: RegressionPass, others: Particles) -> None:
    """Write the exact estimate into the others' ``local``, in O(N) for each."""
    worker = task.particles.workers[0]
    f = task.f.values
    for tile in range(len(others.x)):
        select_tile(worker, others, tile)
        places = evaluate(task.given, worker)[0]
        for lane in range(worker.lanes):
            nearest = _nearest(places[lane], task.given.values[0], task.weights.values)
            for i in range(len(f)):
                worker.local[task.row + i, lane] = _regress(task, f[i], places[lane], nearest)


@kernel
def _run_exact(task: RegressionPass) -> None:
    task.probe(task, task.particles)


class ConditionalMean(TermOfEachParticle):
    """E[f | given] at this particle's own value of ``given``: Σ w K f / Σ w K.

    K is a Gaussian in ``given`` whose standard deviation is ``bandwidth``. By default that is
    0.9 min(sd, IQR / 1.349) ESS^(-1/5) of the cloud at each step, or less if its modes lie far
    apart. ``given`` returns one number, and ``f`` may return a tuple. None stands for x.
    With ``at``, it is taken at those values of ``given``.
    """

    def __init__(
        self,
        f: Callable[..., Any] | None,
        given: Callable[..., Any] | None,
        bandwidth: float | None = None,
        *,
        at: ArrayLike | None = None,
    ) -> None:
        self._set_points(at)
        self.f = self._function(f)
        self.given = self._function(given)
        self.bandwidth = None if bandwidth is None else as_float(bandwidth, "bandwidth")
        if self.bandwidth is not None and not NARROWEST <= self.bandwidth <= WIDEST:
            raise ModelError(f"bandwidth must be positive and finite, or None, not {bandwidth!r}")

    def build(self, planner: TermPlanner) -> Slot:
        f, shape = flat_columns(planner, self.f)
        given = one_column(planner, self.given, "given")
        fixed = self.bandwidth
        fields: dict[str, Any] = {
            "f": f,
            "weights": flat_weights(planner),
            "bandwidth": Bandwidth(value=fixed) if fixed else silverman_bandwidth(planner, given),
        }
        if self.at is not None:
            points = Points(planner, self.at, (), given, self.given)
            return points.schedule(RegressionPass, _probe, shape, given=points.columns, **fields)
        slot = planner.reserve_local(shape)
        n = planner.particles.whole
        procedure = _run_exact if n <= MOST_EXACT else _run_binned
        task = planner.schedule(
            RegressionPass, procedure, probe=_probe, given=given, row=slot.offset, **fields
        )
        if n > MOST_EXACT:
            # More nodes leave fewer outliers, but every node is smoothed at every step.
            nodes = 1024 if n < 20_000 else 4096
            task.grid = new_grid(planner, given, nodes, 1 + slot.size)
            task.grid.sides[0] = nodes
            task.fields = planner.zeros(1 + slot.size, longest_row(nodes))
        return slot
