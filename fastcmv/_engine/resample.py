"""Resample a run's tiles."""

import math

import numpy as np

from fastcmv._engine.run import Run
from fastcmv._kernels.resampling import find_ancestors
from fastcmv._kernels.rows import copy, fill
from fastcmv._kernels.weights import exponentiate
from fastcmv._measure.particles import Particles, select_tile
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import call
from fastcmv._numba.threads import chunk_range, parallel_for


@kernel
def to_weights(part: int, parts: int, particles: Particles) -> None:
    """In place, since the log-weights are about to be zeroed."""
    worker, (start, stop) = particles.workers[part], chunk_range(part, parts, len(particles.x))
    for tile in range(start, stop):
        select_tile(worker, particles, tile)
        weights = worker.z[0, : worker.lanes]
        exponentiate(weights, worker.log_weights, particles.log_total)
        copy(worker.log_weights, weights)


@kernel
def _gather(part: int, parts: int, run: Run) -> None:
    particles = run.particles
    worker, (start, stop) = particles.workers[part], chunk_range(part, parts, len(particles.x))
    _, components, size = particles.x.shape
    places, flat = worker.z[0].view(np.int64), particles.x.reshape(particles.x.size)
    for tile in range(start, stop):
        select_tile(worker, particles, tile)
        first, lanes = worker.first, worker.lanes
        parents = run.ancestors[first : first + lanes] if run.ancestors.size else places[:lanes]
        find_ancestors(particles.log_weights, first, parents)
        for i in range(lanes):  # the size of a tile is a power of two
            places[i] = (parents[i] & -size) * components + (parents[i] & (size - 1))
        for component in range(components):
            row, source = particles.spare[tile, component], flat[component * size :]
            for i in range(lanes):
                row[i] = source[np.uint64(places[i])]


@kernel
def _level(part: int, parts: int, particles: Particles) -> None:
    start, stop = chunk_range(part, parts, particles.n)
    fill(particles.log_weights[start:stop], 0.0)


@kernel
def resample_tiles(run: Run) -> None:
    particles, scope = run.particles, run.particles.scope
    threads = particles.threads
    parallel_for(to_weights, threads, (particles,))
    call(run.method, particles.log_weights, particles.n, scope.key, scope.row, threads)
    take_children(run)


@inlined
def take_children(run: Run) -> None:
    """Replace the particles, once their log-weights have been turned into ends."""
    particles = run.particles
    parallel_for(_gather, particles.threads, (run,))
    parallel_for(_level, particles.threads, (particles,))
    particles.x, particles.spare = particles.spare, particles.x
    particles.swapped = not particles.swapped
    particles.equal, particles.log_total = True, math.log(particles.whole)
