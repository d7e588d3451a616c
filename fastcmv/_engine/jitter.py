"""Spread the copies that resampling makes, for dynamics with too little noise to do so.

With mean μ, covariance L Lᵀ and bandwidth h, x becomes μ + √(1 − h²) (x − μ) + h L z, which keeps
both moments (Liu and West, 2001). The default has no shrinking, and widens its kernel as fewer
particles survive: a cloud that has grown too narrow never finds the truth again.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from fastcmv._engine.noise import draw_normals
from fastcmv._engine.run import JITTERED, RESAMPLED, Run
from fastcmv._kernels.matrices import cholesky
from fastcmv._kernels.random import Purpose
from fastcmv._kernels.rows import add_scaled, assign_affine
from fastcmv._measure.particles import Particles, select_tile
from fastcmv._measure.planner import TermPlanner
from fastcmv._measure.sums import SumsBuilder, SumsPass, run_sums_pass
from fastcmv._numba.arrays import Floats1, Floats2
from fastcmv._numba.jit import kernel
from fastcmv._numba.structs import Struct
from fastcmv._numba.threads import chunk_range, parallel_for

_FLAT = 1e-12  # the cloud is flat in a direction that has so small a part of a component's variance


class _Jitter(Struct):
    particles: Particles
    moments_at: int  # where the mean, and then the covariance, are among the scope's values
    by_rule: bool
    bandwidth: float
    shrinking: float  # the part of its distance from the mean that a particle keeps
    mean: Floats1
    factor: Floats2  # L


def jitter_passes(terms: TermPlanner, bandwidth: float | bool) -> list[Callable[[], None]]:
    """What follows resampling: a pass for the cloud's moments, and one that jitters."""
    particles = terms.particles
    d = particles.components
    moments_at = terms.reserve((d + 1, d)).offset
    sums = SumsBuilder(particles, weighted=False)
    variables = sums.variables(None)
    means = [(a,) for a in variables]
    covariances = [(a, b) for a in variables for b in variables]
    for target, moment in enumerate([*means, *covariances], moments_at):
        sums.add(moment, target)
    jitter = _Jitter(
        particles=particles,
        moments_at=moments_at,
        by_rule=bandwidth is True,
        bandwidth=bandwidth,
        shrinking=1.0 if bandwidth is True else math.sqrt(1 - bandwidth**2),
        factor=np.zeros((d, d)),
    )
    moments = SumsPass(particles=particles, sums=sums.finish())
    return [functools.partial(run_sums_pass, moments), functools.partial(_jitter, jitter)]


@kernel
def mark_jittered(run: Run) -> None:
    run.table[JITTERED, run.row] = run.table[RESAMPLED, run.row]


@kernel
def _jitter(jitter: _Jitter) -> None:
    d = len(jitter.factor)
    if jitter.by_rule:  # Silverman's, for a Gaussian density known from ESS points
        jitter.bandwidth = (4 / (jitter.particles.ess * (d + 2))) ** (1 / (d + 4))
    moments = jitter.particles.scope.values[jitter.moments_at :]
    jitter.mean = moments[:d]
    cholesky(jitter.factor, moments[d : d + d * d].reshape(d, d), _FLAT)
    parallel_for(_jitter_tiles, jitter.particles.threads, (jitter,))


@kernel
def _jitter_tiles(part: int, parts: int, jitter: _Jitter) -> None:
    particles = jitter.particles
    worker = particles.workers[part]
    for tile in range(*chunk_range(part, parts, len(particles.x))):
        select_tile(worker, particles, tile)
        centred = worker.temporary[: worker.lanes]
        for j in range(len(worker.x) - 1, -1, -1):  # a row shrinks before any noise reaches it
            row = worker.x[j, : worker.lanes]
            assign_affine(centred, -jitter.mean[j], 1.0, row)
            add_scaled(row, jitter.shrinking - 1, centred)
            draw_normals(worker.noise, worker, Purpose.JITTER.value, worker.scope.row, j)
            for i in range(j, len(worker.x)):
                scale = jitter.bandwidth * jitter.factor[i, j]
                add_scaled(worker.x[i, : worker.lanes], scale, worker.noise)
