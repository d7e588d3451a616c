"""What a run holds for a scheme, and what it works out once a gap.

Over a gap of length Δ, let h be the mean of the sensor at the two ends, δ its change, J = dz - ΔY/2
and R the noise's covariance in unit time. Up to terms that no particle affects, the log-weight is
that of the residual ΔY - h Δ, of covariance R Δ. Order 1.5 adds that of the residual
(δ Δ - 12 J)/√12. Order 2 adds ½ tr(q R⁻¹ (s - R Δ²/6) R⁻¹), where q = ∇hᵀ σ σᵀ ∇h is averaged over
the ends.
"""

import math
from typing import TYPE_CHECKING

import numpy as np

from fastcmv._engine.coefficients import Coefficient
from fastcmv._engine.path import Path
from fastcmv._engine.path_noise import gap_length, noise_factor
from fastcmv._engine.run import Run
from fastcmv._errors import ModelError
from fastcmv._kernels.matrices import multiply
from fastcmv._measure.particles import Particles
from fastcmv._numba.arrays import Floats1, Floats2, Floats3
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import call

if TYPE_CHECKING:
    from fastcmv._data.schedule import Schedule

TIME, SHORT_DT, Z = range(3)  # in a worker's point, for the loops below


class SchemePath(Path):
    """A particle keeps the sensor from the start of the gap, and then the log-weight gained."""

    prepare_noise: int
    order: float  # 0 for Picard's weight, and 1 for the trapezoid
    sensor_loop: int
    length: float  # of the gap
    seen: bool  # any of its channels
    kept_row: int  # of scratch, which serves for `carry` while gaps have one step
    end_row: int  # of scratch: the sensor where it was last evaluated

    # From order 1.5, with a row for each of the schedule's.
    has_integrals: bool
    areas: Floats2  # J
    # For order 2.
    seen_s: Floats3
    unseen_s: Floats2
    squares: Floats3  # R⁻¹, the matrix that multiplies q, and one to work in
    add_bridge: int
    directions: int  # of the state's own noise
    diffusion: Coefficient  # in scratch, by its `loop`; or else
    transition_loop: int
    nudged_row: int  # of scratch, for a state moved a little
    ones: Floats1

    if TYPE_CHECKING:
        name: str
        inexact: bool  # one Euler step has an error of order 1

    def load(self, schedule: "Schedule", particles: Particles) -> None:
        super().load(schedule, particles)
        if self.order <= 1:
            return
        dz, self.has_integrals = self._checked_dz(schedule), schedule.integrals is not None
        self.areas = np.ascontiguousarray(np.nan_to_num(dz - schedule.data / 2))
        if self.order == 2 and schedule.integrals:
            self.seen_s = np.nan_to_num(schedule.integrals.seen)
            self.unseen_s = np.ascontiguousarray(np.nan_to_num(schedule.integrals.unseen))
        if (
            self.inexact
            and schedule.steps.size
            and not self.carry.size
            and not particles.scope.step
        ):
            raise ValueError(
                f'scheme="{self.name}" needs moves finer than the gaps, since one Euler step has '
                "an error of order 1; give a much shorter dt, or an exact transition"
            )

    def _checked_dz(self, schedule: "Schedule") -> Floats2:
        dz = schedule.integrals.dz if schedule.integrals else np.full_like(schedule.data, np.nan)
        if (lacking := (np.isnan(dz) & ~np.isnan(schedule.data)).any(axis=1)).any():
            raise ValueError(
                f'scheme="{self.name}" needs the integrals of Y over the gap that ends at '
                f"t = {schedule.times[lacking][0]:.9g}; give a finer record, from that gap's "
                'start on, as observations.coarsen(k), or use scheme="trapezoid"'
            )
        return dz

    def carried_rows(self) -> int:
        return self.sensor.rows + 1


class SchemeRun(Run):
    path: SchemePath


@kernel
def prepare_scheme(run: SchemeRun) -> None:
    path = run.path
    if not run.opens_gap:
        return
    call(path.prepare_noise, run)
    path.length, path.seen = gap_length(run), False
    height = path.precision.shape[1]
    for channel in range(path.increment.size):
        path.seen |= not math.isnan(path.increment[channel])
    if path.order <= 1 or not path.seen:
        return
    if not path.has_integrals:  # the data was written in after the schedule was loaded
        raise ModelError("this scheme needs the integrals of observations.coarsen(k)")
    for block in range(len(path.precision)):  # what completing the square in δ leaves over
        areas = path.areas[run.row, block * height :]
        for i in range(height):
            for j in range(height):
                square = 6 * areas[i] * path.precision[block, i, j] * areas[j]
                run.log_mass += square
                run.log_likelihood += square
    if path.order == 2:
        _prepare_bridge(path, run.row)


@inlined
def _prepare_bridge(path: SchemePath, row: int) -> None:
    inverse, excess, work = path.squares[0], path.squares[1], path.squares[2]
    height, unseen = path.precision.shape[1], path.unseen_s[row]
    for i in range(len(excess)):
        block, factor = i // height, noise_factor(path, i // height)
        for j in range(len(excess)):
            excess[i, j] = path.seen_s[row, i, j]
            if j // height == block:
                inverse[i, j] = path.length * path.precision[block, i % height, j % height]
                scale = min(unseen[i], unseen[j]) - path.length**2 / 6
                for source in range(factor.shape[1]):
                    excess[i, j] += scale * factor[i % height, source] * factor[j % height, source]
    multiply(work, 1.0, inverse, excess)
    multiply(excess, 1.0, work, inverse)
