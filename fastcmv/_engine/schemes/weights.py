"""Once a tile, at each end of a gap: evaluate the sensor, and at the second end weigh."""

import math

from fastcmv._engine.path_weights import weigh
from fastcmv._engine.schemes.state import TIME, SchemePath, SchemeRun
from fastcmv._kernels.rows import add_scaled, assign_affine, fill
from fastcmv._measure.particles import Worker
from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import inlined, kernel, viewing
from fastcmv._numba.structs import call


@viewing
def _kept(path: SchemePath, worker: Worker) -> Floats:
    if path.carry.size:
        return path.carry[worker.tile]
    return worker.scratch[path.kept_row :]


@inlined
def _observe(path: SchemePath, worker: Worker, time: float, sensor: Floats, gained: Floats) -> None:
    worker.point[TIME] = time
    call(path.sensor_loop, worker, sensor)
    if path.add_bridge:
        call(path.add_bridge, path, worker, sensor, gained)


@kernel
def open_gap(run: SchemeRun, worker: Worker) -> None:
    path = run.path
    if run.opens_gap and path.seen:
        kept = _kept(path, worker)
        gained = kept[path.sensor.rows, : worker.lanes]
        if path.add_bridge:
            fill(gained, 0.0)
        _observe(path, worker, worker.scope.start, kept, gained)


@kernel
def _to_residuals(start: Floats, end: Floats, dy: float, area: float, length: float) -> None:
    """The sensor at the two ends becomes the residuals of its mean and of its change."""
    for i in range(start.size):
        mean, change = 0.5 * (start[i] + end[i]), end[i] - start[i]
        start[i], end[i] = dy - length * mean, (length * change - 12 * area) * math.sqrt(1 / 12)


@kernel
def close_gap(run: SchemeRun, worker: Worker) -> None:
    path, log_weights = run.path, worker.log_weights
    if not (run.closes_gap and path.seen):
        return
    kept, end = _kept(path, worker), worker.scratch[path.end_row :]
    if path.order:
        _observe(path, worker, worker.scope.now, end, log_weights)
    for channel in range(path.sensor.rows):
        start, dy = kept[channel, : worker.lanes], path.increment[channel]
        if path.order:
            area = path.areas[run.row, channel] if path.order > 1 else 0.0
            _to_residuals(start, end[channel], dy, area, path.length)
        else:
            assign_affine(start, dy, -path.length, start)
    weigh(path, kept, log_weights)
    if path.order > 1:
        weigh(path, end, log_weights)
    if path.add_bridge:
        add_scaled(log_weights, 1.0, kept[path.sensor.rows])
