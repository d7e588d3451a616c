"""The term of order 2: the sensor's own noise between the ends of a gap, by finite differences."""

import math

from fastcmv._engine.coefficients import add_column
from fastcmv._engine.schemes.state import SHORT_DT, SchemePath, Z
from fastcmv._kernels.rows import add_product, add_scaled, copy, fill
from fastcmv._measure.particles import Worker
from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import call

_NUDGE = 2.0**-12  # of the state's noise over the gap, so it suits a state of any scale


@inlined
def _sense_nudged(path: SchemePath, worker: Worker, direction: int, size: float) -> None:
    """The sensor at x + size σ[:, direction], into scratch from `first_row`."""
    x, nudged = worker.x, worker.scratch[path.nudged_row : path.nudged_row + len(worker.x)]
    if path.transition_loop:  # over a time of size², the drift is negligible beside the noise
        fill(worker.point[Z:], 0.0)
        worker.point[SHORT_DT], worker.point[Z + direction] = size * size, 1.0
        call(path.transition_loop, worker, nudged)
        worker.x = nudged
    else:
        for component in range(len(x)):
            copy(nudged[component, : worker.lanes], x[component])
        worker.x = nudged
        add_column(size, path.diffusion, direction, path.ones, worker)
    call(path.sensor_loop, worker, worker.scratch[path.first_row :])
    worker.x = x


@kernel
def add_bridge(path: SchemePath, worker: Worker, sensor: Floats, gained: Floats) -> None:
    """Add this end's half of the term, given the sensor there."""
    size, excess = _NUDGE * math.sqrt(path.length), path.squares[1]
    changes = worker.scratch[path.first_row :]
    if path.diffusion.loop:
        call(path.diffusion.loop, worker, worker.scratch[path.diffusion.first :])
    for direction in range(path.directions):
        _sense_nudged(path, worker, direction, size)
        for i in range(len(excess)):
            add_scaled(changes[i, : worker.lanes], -1.0, sensor[i])
            for j in range(i + 1):
                if excess[i, j]:
                    scale = excess[i, j] * (0.25 if i == j else 0.5) / size**2
                    add_product(gained, scale, changes[i], changes[j])
