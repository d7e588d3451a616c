"""The update by observations in spatial white noise: a loop over cells around that over a tile.

The cells are visited a group at a time, so nothing has a row for each cell. A group costs one pass
to evaluate, one to weigh and, with common noise, one for each component.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from fastcmv._compiler.frame import Slot, TileLoop
from fastcmv._compiler.loops import tile_loop
from fastcmv._data.cells import Cells
from fastcmv._data.schedule import Schedule
from fastcmv._engine.bound_model import redirected
from fastcmv._engine.coefficients import Coefficient
from fastcmv._engine.euler import assign_residuals, residual
from fastcmv._engine.noise import draw_normals
from fastcmv._engine.parts import RunParts, steps_by_row
from fastcmv._engine.path_noise import add_shared_likelihood, gap_length, sum_noise_over_gap
from fastcmv._engine.run import Path, Run
from fastcmv._errors import ModelError
from fastcmv._kernels import maths
from fastcmv._kernels.random import Purpose
from fastcmv._kernels.rows import add_scaled, fill
from fastcmv._measure.particles import Worker
from fastcmv._numba.arrays import Floats, Floats1, Floats2, Floats3, Integers1
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Struct

# Cells that share one pass over a tile, and any work that depends on x alone. More would spill
# registers, and compile for longer.
GROUP = 4


class CellGroups(Struct):
    """The cells stand in places: first those seen, then those missing, each in whole groups.

    The spare places of a group repeat its last cell, with numbers that are all zero.
    """

    points: Floats2
    masses: Floats1
    loop: TileLoop
    values: Floats3  # scratch that `loop` fills: a group's sensors, then its common diffusions
    shift: Floats3  # scratch: how far the common noise moves each component
    settle_owed: Callable[["CellGroups", Run, Worker, int], None] | None  # see `holes`
    kept_residuals: Floats3  # tiled, by place; if it has room, they go there and weigh nothing
    one_step_a_gap: bool  # is required, since the sensor is not held at the gap's start

    n_seen: int  # places
    n_places: int
    cell: Integers1  # in each place
    increment: Floats1  # the cell's total, in standard deviations of its noise
    duration: Floats1  # the gap's length times the cell's mass, in the same unit
    root: Floats1  # the cell's δB is this times its residual


def add_cells(parts: RunParts, cells: Cells) -> None:
    bound = parts.bound
    particles = bound.particles
    if bound.channels != len(cells):
        raise ModelError(
            f"the model has {len(cells)} cells, but the observations have {bound.channels} "
            "channels; give a column of totals for each cell, with NaN for one that is missing"
        )
    sensor, common, noise = bound.on_cells()
    d = particles.components * (common is not None)
    path = parts.path = Path(
        sensor=Coefficient(rows=bound.model.has("sensor")),
        common=Coefficient(rows=d),
        noise=parts.coefficient(noise, noise.size),
        rest=np.zeros((noise.size, 1, 1)),
    )
    path.factors = path.noise.uniform.reshape(-1, 1, 1)

    points = cells.points.reshape(len(cells), -1)
    slots = [Slot("point", cells.points.shape[1:], i * points.shape[1]) for i in range(GROUP)]
    functions = tuple(redirected(part, u=u) for part in (sensor, common) if part for u in slots)
    parts.point_size = GROUP * points.shape[1]
    places = len(cells) + 2 * GROUP
    weighs = bound.model.has("sensor", "common_diffusion")
    holds_sensor = parts.options.scheme == "picard"
    groups = parts.cells = CellGroups(
        points=points.copy(),
        masses=cells.masses.copy(),
        loop=tile_loop(functions, particles.tile_size),
        values=particles.new_scratch(GROUP * (1 + d)),
        shift=particles.new_scratch(d),
        one_step_a_gap=weighs and not holds_sensor,
        cell=np.zeros(places, np.int64),
        increment=np.zeros(places),
        duration=np.zeros(places),
        root=np.zeros(places),
    )
    parts.prepare_update = functools.partial(_prepare, groups)
    parts.on_load.append(functools.partial(_require_fitting_data, cells, groups, d > 0))
    if weighs:
        parts.update_before_move = functools.partial(_visit_cells, groups)
        parts.update_weights = functools.partial(_finish_update, groups)
        parts.update_cost = len(cells) // GROUP
        if holds_sensor:
            parts.carry_between_steps(0, gained=True)
        else:
            parts.keep_one_step_a_gap()


def _require_fitting_data(
    cells: Cells, groups: CellGroups, common_noise: bool, schedule: Schedule
) -> None:
    if schedule.image and len(cells.shape) > 1 and schedule.image != cells.shape:
        raise ValueError(
            f"observations are images of shape {schedule.image}, but the model's cells have "
            f"shape {cells.shape}; transpose the images, or change the cells"
        )
    steps = steps_by_row(schedule)
    cut = np.flatnonzero(steps > 1)
    cut = cut[~np.isnan(schedule.data[cut]).all(axis=1)]
    if cut.size and groups.one_step_a_gap:
        picard = "" if common_noise else ', or hold the sensor with scheme="picard"'
        raise ValueError(
            f"dt or the inputs cut the gap that ends at t = {schedule.times[cut[0]]:.9g} into "
            f"{steps[cut[0]]} steps, and each particle would have to carry a number for each "
            f"cell between them. Take one step a gap{picard}"
        )


# Once a step


@kernel
def _prepare(groups: CellGroups, run: Run) -> None:
    """Give the cells their places, and put the gap's data in standard deviations."""
    path = run.path
    if not (run.opens_gap or path.common.rows):
        return
    groups.n_places = 0
    for missing in (False, True):
        groups.n_seen = groups.n_places
        _place_cells(groups, path.increment, missing, run.particles.scope.dt)
    if groups.n_seen and groups.one_step_a_gap and not run.closes_gap:
        raise ModelError('with cells, take one step a gap, or use scheme="picard"')
    if run.opens_gap:
        sum_noise_over_gap(run)
        for block in range(len(path.rest)):
            if not (path.factors[block, 0, 0] > 0 and 0 < path.rest[block, 0, 0] < math.inf):
                raise ModelError("with cells, sensor_noise must be positive and finite")
        _standardise(groups, run)


@kernel
def _place_cells(groups: CellGroups, totals: Floats, missing: bool, dt: float) -> None:
    """Give the next places to the cells that are missing, or to those that are not."""
    place = groups.n_places
    for cell in range(groups.masses.size):
        if math.isnan(totals[cell]) == missing:
            groups.cell[place] = cell
            groups.root[place] = math.sqrt(groups.masses[cell] * dt)
            place += 1
    while place % GROUP:
        groups.cell[place] = groups.cell[place - 1]
        groups.root[place] = 0.0
        place += 1
    groups.n_places = place


@inlined
def noise_variance(groups: CellGroups, path: Path, cell: int) -> float:
    """Of the cell's total over the gap."""
    return groups.masses[cell] * path.rest[min(cell, len(path.rest) - 1), 0, 0]


@inlined
def _standardise(groups: CellGroups, run: Run) -> None:
    length = gap_length(run)
    square = log_scale = 0.0
    for place in range(groups.n_seen):
        cell = groups.cell[place]
        is_spare = not groups.root[place] > 0
        variance = noise_variance(groups, run.path, cell)
        variance += run.path.owed_noise[cell, 0, 0] if run.path.in_hole else 0.0
        scale = 0.0 if is_spare else 1 / math.sqrt(variance)
        groups.increment[place] = scale * run.path.increment[cell]
        groups.duration[place] = scale * groups.masses[cell] * length
        square += groups.increment[place] ** 2
        log_scale += 0.0 if is_spare else maths.log(2 * math.pi * variance)
    add_shared_likelihood(run, log_scale, square)


# Once a tile


@kernel
def _visit_cells(groups: CellGroups, run: Run, worker: Worker) -> None:
    """Before the move, so that all see the old state: weigh, and sum the common noise's shift."""
    path = run.path
    if not (run.opens_gap or path.common.rows):
        return
    gained = worker.log_weights
    if groups.n_seen and not run.closes_gap:
        gained = path.gained[worker.tile, 0, : worker.lanes]
        fill(gained, 0.0)
    clear_shift(groups, worker)
    visits_missing = path.common.rows or path.in_hole
    for place in range(0, groups.n_places if visits_missing else groups.n_seen, GROUP):
        evaluate_group(groups, worker, place)
        if path.in_hole and groups.settle_owed:
            groups.settle_owed(groups, run, worker, place)
        if place < groups.n_seen and path.weighs:
            sensors = groups.values[worker.number]
            if groups.kept_residuals.size:
                for at in range(place, place + GROUP):
                    kept = groups.kept_residuals[worker.tile, at, : worker.lanes]
                    sensor = sensors[at - place]
                    assign_residuals(kept, groups.increment[at], groups.duration[at], sensor)
            else:
                _weigh_group(gained, sensors, groups.increment[place:], groups.duration[place:])
        if path.common.rows:
            _add_to_shift(groups, worker, place)


@kernel
def _finish_update(groups: CellGroups, run: Run, worker: Worker) -> None:
    shift = groups.shift[worker.number]
    for component in range(len(shift)):
        add_scaled(worker.x[component, : worker.lanes], 1.0, shift[component])
    if groups.n_seen and run.closes_gap and not run.opens_gap:
        add_scaled(worker.log_weights, 1.0, run.path.gained[worker.tile, 0])


@inlined
def evaluate_group(groups: CellGroups, worker: Worker, place: int) -> None:
    dimensions = groups.points.shape[1]
    for i in range(GROUP):
        for axis in range(dimensions):
            worker.point[i * dimensions + axis] = groups.points[groups.cell[place + i], axis]
    groups.loop(worker, groups.values[worker.number])


@kernel
def _weigh_group(log_weights: Floats, sensors: Floats, increment: Floats, duration: Floats) -> None:
    # In locals, since a store to the weights might otherwise change them.
    increments = increment[0], increment[1], increment[2], increment[3]
    durations = duration[0], duration[1], duration[2], duration[3]
    for lane in range(log_weights.size):
        square = 0.0
        for i in range(GROUP):
            error = residual(increments[i], durations[i], sensors[i, lane])
            square += error * error
        log_weights[lane] -= 0.5 * square


@inlined
def clear_shift(groups: CellGroups, worker: Worker) -> None:
    for component in range(groups.shift.shape[1]):
        fill(groups.shift[worker.number, component, : worker.lanes], 0.0)


@inlined
def _add_to_shift(groups: CellGroups, worker: Worker, place: int) -> None:
    """A cell's noise is its residual, or the particle's own draw where it is missing."""
    rows = groups.values[worker.number]
    shift = groups.shift[worker.number]
    for i in range(GROUP):
        at = place + i
        if at < groups.n_seen:
            noise = rows[i, : worker.lanes]
            assign_residuals(noise, groups.increment[at], groups.duration[at], noise)
        else:
            draw_normals(rows[i], worker, Purpose.UNSEEN.value, worker.scope.step, groups.cell[at])
    for component in range(len(shift)):
        commons = rows[GROUP + component :]
        row = shift[component, : worker.lanes]
        _shift_by_group(row, rows, commons, len(shift), groups.root[place:])


@kernel
def _shift_by_group(shift: Floats, noises: Floats, commons: Floats, d: int, root: Floats) -> None:
    scale = root[0], root[1], root[2], root[3]
    for lane in range(shift.size):
        total = shift[lane]
        for i in range(GROUP):
            total += scale[i] * noises[i, lane] * commons[i * d, lane]
        shift[lane] = total
