"""Spread the copies that resampling makes, for dynamics with too little noise to do so.

With mean μ, covariance L Lᵀ and bandwidth h, x becomes μ + √(1 - h²) (x - μ) + h L z, which keeps
both moments. The default has no shrinking, and widens its kernel as fewer particles survive: a
cloud that has grown too narrow never finds the truth again.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from fastcmv._engine.euler import draw_normals
from fastcmv._kernels.random import Purpose
from fastcmv._kernels.rows import add_scaled, assign_affine
from fastcmv._measure.particles import Particles, select_tile
from fastcmv._measure.planner import TermPlanner
from fastcmv._measure.sums import SumsBuilder, SumsPass, run_sums_pass
from fastcmv._numba.arrays import Floats, Floats1, Floats2
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Task
from fastcmv._numba.threads import chunk_range, parallel_for


class Jitter(Task):
    particles: Particles
    moments: Callable[[], None]
    first: int  # where it leaves the mean, and then the covariance, among the scope's values
    by_rule: bool
    bandwidth: float
    kept: float  # of each particle's distance from the mean
    factor: Floats2
    mean: Floats1


def plan_jitter(planner: TermPlanner, bandwidth: float | bool) -> Jitter:
    particles, d = planner.particles, planner.particles.components
    sums, first = SumsBuilder(particles, weighted=False), planner.reserve((d + 1, d)).offset
    variables = sums.variables(None)
    moments = [(a,) for a in variables], [(a, b) for a in variables for b in variables]
    for target, moment in enumerate([*moments[0], *moments[1]], first):
        sums.add(moment, target)
    return Jitter(
        _jitter,
        particles=particles,
        moments=partial(run_sums_pass, SumsPass(particles=particles, sums=sums.finish())),
        first=first,
        by_rule=bandwidth is True,
        bandwidth=bandwidth,
        kept=1.0 if bandwidth is True else math.sqrt(1 - bandwidth**2),
        factor=np.zeros((d, d)),
    )


@inlined
def _square_root(factor: Floats, covariance: Floats) -> None:
    """Cholesky's factor, with a zero column for each direction in which the cloud is flat."""
    d = len(factor)
    for i in range(d):
        for j in range(i + 1):
            rest = covariance[i * d + j]
            for k in range(j):
                rest -= factor[i, k] * factor[j, k]
            if j < i:
                factor[i, j] = rest / factor[j, j] if factor[j, j] else 0.0
            else:
                factor[i, i] = math.sqrt(rest) if rest > 1e-12 * covariance[i * d + i] else 0.0


@kernel
def _jitter_tiles(part: int, parts: int, task: Jitter) -> None:
    particles, h = task.particles, task.bandwidth
    worker, (start, stop) = particles.workers[part], chunk_range(part, parts, len(particles.x))
    kept, z = task.kept, worker.z[0]
    for tile in range(start, stop):
        select_tile(worker, particles, tile)
        for j in range(len(worker.x) - 1, -1, -1):  # a row shrinks before any noise reaches it
            row, centred = worker.x[j, : worker.lanes], worker.scratch[0, : worker.lanes]
            assign_affine(centred, -task.mean[j], 1.0, row)
            add_scaled(row, kept - 1, centred)
            draw_normals(z, worker, Purpose.JITTER.value, worker.scope.row, j)
            for i in range(j, len(worker.x)):
                add_scaled(worker.x[i, : worker.lanes], h * task.factor[i, j], z)


@kernel
def _jitter(task: Jitter) -> None:
    if task.by_rule:  # the best Gaussian kernel for a Gaussian density, from ESS points
        d = len(task.factor)
        task.bandwidth = (4 / (task.particles.ess * (d + 2))) ** (1 / (d + 4))
    task.moments()
    task.mean = task.particles.scope.values[task.first :]
    _square_root(task.factor, task.mean[len(task.factor) :])
    parallel_for(_jitter_tiles, task.particles.threads, (task,))
