"""What a run holds for cells, and what it works out for them once a step."""

import math
from typing import TYPE_CHECKING

import numpy as np

from fastcmv._engine.path import Path
from fastcmv._engine.path_noise import gap_length, sum_noise_over_gap
from fastcmv._engine.run import Run
from fastcmv._errors import ModelError
from fastcmv._kernels import maths
from fastcmv._measure.particles import Particles
from fastcmv._numba.arrays import Floats1, Floats2, Integers1
from fastcmv._numba.jit import inlined, kernel

if TYPE_CHECKING:
    from fastcmv._data.schedule import Schedule

GROUP = 4  # cells that share one pass over a tile, and any work that depends on x alone


class CellPath(Path):
    """The cells stand in places: first those seen, then those missing, each in whole groups.

    The spare places of a group repeat its last cell, with numbers that are all zero.
    """

    points: Floats2
    masses: Floats1
    loop: int  # fills scratch from `first_row` with a group's sensors, then its common diffusions
    shift_row: int  # of scratch: how far the common noise moves each component
    holds: bool  # the sensor is held at the start of each gap
    seen: int  # places
    places: int
    cell: Integers1  # in each place
    offset: Floats1  # the residual, in standard deviations, is offset - slope sensor
    slope: Floats1
    root: Floats1  # and the cell's δB is root times that
    normals: Floats1  # for a simulation
    work: Floats1

    if TYPE_CHECKING:
        shape: tuple[int, ...]

    def load(self, schedule: "Schedule", particles: Particles) -> None:
        if schedule.image and len(self.shape) > 1 and schedule.image != self.shape:
            raise ValueError(
                f"observations are images of shape {schedule.image}, but the model's cells have "
                f"shape {self.shape}; transpose the images, or change the cells"
            )
        steps = np.diff(np.concatenate([[0], np.cumsum(schedule.steps)])[schedule.segments])
        cut = np.flatnonzero(steps > 1)
        cut = cut[~np.isnan(schedule.data[cut]).all(axis=1)]
        if self.holds:
            super().load(schedule, particles)
        elif cut.size and self.before_move:
            picard = "" if self.common.rows else ', or hold the sensor with scheme="picard"'
            raise ValueError(
                f"dt or the inputs cut the gap that ends at t = {schedule.times[cut[0]]:.9g} into "
                f"{steps[cut[0]]} steps, and each particle would have to carry a number for each "
                f"cell between them. Take one step a gap{picard}"
            )

    def carried_rows(self) -> int:
        return 1  # the log-weight gained


class CellRun(Run):
    path: CellPath


@inlined
def variance(path: CellPath, cell: int) -> float:
    """Of the cell's noise over the gap."""
    return path.masses[cell] * path.rest[min(cell, len(path.rest) - 1), 0, 0]


@kernel
def _place(path: CellPath, missing: bool, dt: float) -> None:
    """Give the next places to the cells that are missing, or to those that are not."""
    place = path.places
    for cell in range(path.masses.size):
        if math.isnan(path.increment[cell]) == missing:
            path.cell[place], path.root[place] = cell, math.sqrt(path.masses[cell] * dt)
            place += 1
    while place % GROUP:
        path.cell[place], path.root[place] = path.cell[place - 1], 0.0
        place += 1
    path.places = place


@inlined
def _standardise(run: CellRun) -> None:
    """Also adds the parts of the likelihood that no particle affects."""
    path, length, square, log_scale = run.path, gap_length(run), 0.0, 0.0
    for place in range(path.seen):
        cell, real = path.cell[place], path.root[place] > 0
        scale = 1 / math.sqrt(variance(path, cell)) if real else 0.0
        path.offset[place] = scale * path.increment[cell]
        path.slope[place] = scale * path.masses[cell] * length
        square += path.offset[place] ** 2
        log_scale += maths.log(2 * math.pi * variance(path, cell)) if real else 0.0
    run.log_mass += square / 2 if path.sensor.rows else 0.0
    run.log_likelihood -= (log_scale + (0.0 if path.sensor.rows else square)) / 2


@kernel
def prepare_cells(run: CellRun) -> None:
    path = run.path
    if not (run.opens_gap or path.common.rows):
        return
    path.places = 0
    for missing in (False, True):
        path.seen = path.places
        _place(path, missing, run.particles.scope.dt)
    if path.seen and path.before_move and not (run.closes_gap or path.holds):
        raise ModelError('with cells, take one step a gap, or use scheme="picard"')
    if run.opens_gap:
        sum_noise_over_gap(run)
        for block in range(len(path.rest)):
            if not (path.factors[block, 0, 0] > 0 and 0 < path.rest[block, 0, 0] < math.inf):
                raise ModelError("with cells, sensor_noise must be positive and finite")
        _standardise(run)
