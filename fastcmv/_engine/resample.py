"""Resample a run's tiles. `_kernels.resampling` has the methods, and says what *ends* are."""

import functools
import math
from collections.abc import Callable

import numpy as np

from fastcmv._kernels.resampling import METHODS, find_ancestors
from fastcmv._kernels.rows import copy, fill
from fastcmv._kernels.weights import exponentiate
from fastcmv._measure.particles import Particles, Worker, select_tile
from fastcmv._numba.arrays import Floats, Floats1, Integers
from fastcmv._numba.jit import inlined, kernel, viewing
from fastcmv._numba.structs import Struct
from fastcmv._numba.threads import chunk_range, parallel_for

BY_STRATA = ("systematic", "stratified")  # the methods that gain from an ordered cloud


class _Resampler(Struct):
    particles: Particles
    weights_to_ends: Callable[[Floats1, int, int, int, int], None]


def resampler(particles: Particles, method: str) -> Callable[[], None]:
    """The procedure that replaces the particles by N children of equal weight."""
    state = _Resampler(particles=particles, weights_to_ends=METHODS[method])
    return functools.partial(_resample, state)


@kernel
def _resample(resampler: _Resampler) -> None:
    particles = resampler.particles
    scope = particles.scope
    to_weights(particles)
    weights = particles.log_weights
    resampler.weights_to_ends(weights, particles.n, scope.key, scope.row, particles.threads)
    take_children(particles)


@inlined
def to_weights(particles: Particles) -> None:
    """Turn the log-weights into normalised weights: in place, since they are about to be zeroed."""
    parallel_for(_exponentiate_tiles, particles.threads, (particles,))


@kernel
def _exponentiate_tiles(part: int, parts: int, particles: Particles) -> None:
    worker = particles.workers[part]
    for tile in range(*chunk_range(part, parts, len(particles.x))):
        select_tile(worker, particles, tile)
        weights = worker.weights[: worker.lanes]
        exponentiate(weights, worker.log_weights, particles.log_total)
        copy(worker.log_weights, weights)


@inlined
def take_children(particles: Particles) -> None:
    """Replace the particles, once their log-weights have been turned into ends."""
    parallel_for(_copy_children, particles.threads, (particles,))
    parallel_for(_zero_log_weights, particles.threads, (particles,))
    swap_in_children(particles)


@inlined
def swap_in_children(particles: Particles) -> None:
    """Make the spare tiles the cloud, whose log-weights must now be zero."""
    particles.x, particles.spare = particles.spare, particles.x
    particles.attached, particles.spare_attached = particles.spare_attached, particles.attached
    particles.swapped = not particles.swapped
    particles.equal = True
    particles.log_total = math.log(particles.whole)


@kernel
def _copy_children(part: int, parts: int, particles: Particles) -> None:
    """Fill the spare tiles with each child's parent."""
    worker = particles.workers[part]
    for tile in range(*chunk_range(part, parts, len(particles.x))):
        select_tile(worker, particles, tile)
        parents = parents_row(particles, worker)
        find_ancestors(particles.log_weights, worker.first, parents)
        copy_parents(particles, worker, parents)


@viewing
def parents_row(particles: Particles, worker: Worker) -> Integers:
    """Where to write the parents of a tile: among the ancestors, if those are kept."""
    if particles.ancestors.size:
        return particles.ancestors[worker.first : worker.first + worker.lanes]
    return worker.noise.view(np.int64)[: worker.lanes]


@inlined
def copy_parents(particles: Particles, worker: Worker, parents: Integers) -> None:
    """Fill the worker's spare tile with all that its children inherit."""
    _gather(particles.spare[worker.tile], particles.x, parents, worker)
    if particles.attached.size:
        _gather(particles.spare_attached[worker.tile], particles.attached, parents, worker)


@kernel
def _gather(children: Floats, tiles: Floats, parents: Integers, worker: Worker) -> None:
    _, rows, size = tiles.shape
    flat = tiles.reshape(tiles.size)
    places = worker.temporary.view(np.int64)
    for i in range(parents.size):  # the size of a tile is a power of two
        places[i] = (parents[i] & -size) * rows + (parents[i] & (size - 1))
    for row in range(rows):
        target = children[row]
        source = flat[row * size :]
        for i in range(parents.size):
            target[i] = source[np.uint64(places[i])]


@kernel
def _zero_log_weights(part: int, parts: int, particles: Particles) -> None:
    start, stop = chunk_range(part, parts, particles.n)
    fill(particles.log_weights[start:stop], 0.0)
