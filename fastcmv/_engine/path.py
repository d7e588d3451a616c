"""What a run holds for a path of observations."""

import math
from typing import TYPE_CHECKING

import numpy as np

from fastcmv._engine.coefficients import Coefficient
from fastcmv._kernels.memory import room_for
from fastcmv._measure.particles import Particles
from fastcmv._numba.arrays import Floats1, Floats3
from fastcmv._numba.structs import Struct

if TYPE_CHECKING:
    from fastcmv._data.schedule import Schedule


class Path(Struct):
    """Observations dY = sensor dt + noise dB.

    The channels come in independent blocks: one each, or one of all for a matrix of noise. Matrices
    have a leading axis of blocks, and zeros for the channels that are missing.
    """

    prepare: int  # procedures of a step, and of a tile before and after its move
    before_move: int
    take_in: int
    cost: int  # of those for one particle, in moves of one component
    sensor: Coefficient
    common: Coefficient
    noise: Coefficient
    factors: Floats3  # the same numbers, by block
    increment: Floats1  # of Y over the gap
    bridges: bool  # each particle draws its own share of the increment
    first_row: int  # of scratch, for the residuals
    carry: Floats3  # between the steps of a gap: a row for each channel, and the log-weight gained
    rest: Floats3  # the covariance of the noise in what remains of the gap
    precision: Floats3  # of the residuals
    gain: Floats3  # dB = gainᵀ residuals + hidden normals
    hidden: Floats3
    pull: Floats3  # dY = pull (the rest of the increment) + jitter normals
    jitter: Floats3
    matrices: Floats3  # three to work in

    def load(self, schedule: "Schedule", particles: Particles) -> None:
        """Get ready for a schedule."""
        if self.take_in and schedule.steps.sum() > np.count_nonzero(np.diff(schedule.segments)):
            self.allow_substeps(particles)

    def allow_substeps(self, particles: Particles) -> None:
        """Make room for what a particle carries between the steps of one gap."""
        if not self.carry.size:
            rows = self.carried_rows()
            what = f"n_particles = {particles.n} with a dt shorter than the gaps"
            with room_for(particles.n * (2.0 * particles.components + 1 + rows), what):
                self.carry = particles.new_rows(rows)

    def carried_rows(self) -> int:
        return math.prod(self.gain.shape[:2]) + (self.common.rows > 0)
