"""Spread the copies that resampling makes, for dynamics with too little noise to do so.

With mean μ, covariance L Lᵀ and bandwidth h, x becomes μ + √(1 - h²) (x - μ) + h L z, which keeps
both moments. The default has no shrinking, and widens its kernel as fewer particles survive: a
cloud that has grown too narrow never finds the truth again.
"""

import math

import numpy as np

from fastcmv.filtering.moves import draw_normals
from fastcmv.kernels.arrays import Floats, Floats1, Floats2
from fastcmv.kernels.jit import inlined, kernel
from fastcmv.kernels.random import Purpose
from fastcmv.kernels.rows import add_scaled, assign_affine
from fastcmv.kernels.structs import Task, call
from fastcmv.kernels.threads import share, spread
from fastcmv.measure.particles import Particles, focus
from fastcmv.measure.planner import Planner
from fastcmv.measure.sums import SumsBuilder, SumsPass, run_sums_pass


class Jitter(Task):
    particles: Particles
    moments: SumsPass
    first: int  # where it leaves the mean, and then the covariance, among the scope's values
    by_rule: bool
    bandwidth: float
    kept: float  # of each particle's distance from the mean
    factor: Floats2
    mean: Floats1


def plan_jitter(planner: Planner, bandwidth: float | bool) -> Jitter:
    particles, d = planner.particles, planner.particles.components
    sums, first = SumsBuilder(particles, weighted=False), planner.reserve((d + 1, d)).offset
    variables = sums.variables(None)
    moments = [(a,) for a in variables], [(a, b) for a in variables for b in variables]
    for target, moment in enumerate([*moments[0], *moments[1]], first):
        sums.add(moment, target)
    return Jitter(
        _jitter,
        particles=particles,
        moments=SumsPass(run_sums_pass, particles=particles, sums=sums.finish()),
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
    worker, (start, stop) = particles.workers[part], share(part, parts, len(particles.x))
    kept, z = task.kept, worker.z[0]
    for tile in range(start, stop):
        focus(worker, particles, tile)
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
    call(task.moments.procedure, task.moments)
    task.mean = task.particles.scope.values[task.first :]
    _square_root(task.factor, task.mean[len(task.factor) :])
    spread(_jitter_tiles, task.particles.threads, (task,))
