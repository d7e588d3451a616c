"""Backward sampling by independent Metropolis steps that start from the true ancestor.

A proposal is any particle of the earlier cloud, each as likely, and its weight enters the ratio.
So a step costs O(1) a path, with no table to search and no bound on the density.
"""

import math

import numpy as np

from fastcmv._engine.coefficients import Coefficient
from fastcmv._engine.engine import Engine
from fastcmv._engine.run import RESAMPLED, Run
from fastcmv._engine.step import begin_move
from fastcmv._inference.smoothing.forward import Record
from fastcmv._inference.smoothing.history import (
    Indices,
    Indices2,
    finish_moments,
    take,
    take_rows,
    was_resampled,
)
from fastcmv._inference.smoothing.move_density import (
    Move,
    add_correlated,
    add_log_density,
    add_path,
)
from fastcmv._kernels.maths.exponential import exp_weight
from fastcmv._kernels.memory import room_for
from fastcmv._kernels.random import random_words, unit_interval
from fastcmv._kernels.rows import copy, fill
from fastcmv._kernels.seeds import generator
from fastcmv._measure.particles import Worker, select_tile
from fastcmv._numba.arrays import Floats, Floats1, Floats3, aligned_zeros
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Struct, address_of, call
from fastcmv._numba.threads import chunk_range, parallel_for

_PURPOSE = 64  # of its random numbers: apart from all of the filter's


class Chains(Struct):
    """One thread's memory."""

    move: Move
    indices: Indices2  # the proposals, and a line to work in
    current: Floats1  # the log-densities of the parents held
    uniforms: Floats1
    tried: int
    singular: int  # of the true steps tried, those that had no density


class Backward(Struct):
    """It takes over the run's tiles, and follows as many paths as there are particles."""

    record: Record
    log_density: int
    chains: list[Chains]
    chosen: Indices2  # one line: each path's place in the cloud that the current row leaves
    paths: Floats3
    left: int  # rows

    def __init__(self, engine: Engine, record: Record, density_loop: int) -> None:
        run, n = engine.run, engine.particles.n
        super().__init__(record=record, paths=record.paths, left=len(run.data))
        if not run.path.prepare:  # samples
            run.path.common = Coefficient()
        self.log_density = address_of(add_log_density, *_MOVE_TYPES)
        self.chains = [_chains(run, density_loop) for _ in engine.particles.workers]
        rng = generator(engine.scope.key, 2**62)
        if run.table[RESAMPLED, -1]:
            chosen = rng.integers(n, size=n)
        else:
            weights = np.exp(record.links[-1].view(np.float32), dtype=float)
            chosen = rng.choice(n, n, p=weights / weights.sum())
        self.chosen = chosen.astype(np.int32)[None]


_MOVE_TYPES = Move._numba_type_, Run._numba_type_, Worker._numba_type_


def _chains(run: Run, density_loop: int) -> Chains:
    d, size = run.particles.components, run.particles.tile_size
    channels = run.data.shape[1] if run.path.take_in else 0
    move = Move(loop=density_loop, out=aligned_zeros(size))
    move.new, move.column = aligned_zeros(2, d, size)
    move.increments, move.residuals = aligned_zeros(2, channels, size)
    if channels:
        move.add_path = address_of(add_path, *_MOVE_TYPES)
    if run.path.common.rows or not run.motion.diffusion.diagonal:
        move.add_correlated = address_of(add_correlated, *_MOVE_TYPES)
        with room_for(d * d * size * len(run.particles.workers), "without lag=, the covariance"):
            move.covariance = aligned_zeros(d + 1, d, size)
    chains = Chains(move=move, indices=np.zeros((2, size), np.int32))
    chains.current, chains.uniforms = aligned_zeros(2, size)
    return chains


@kernel
def _score(backward: Backward, chains: Chains, worker: Worker, places: Indices) -> None:
    """The log of weight times density, for these particles of the gap's start."""
    record, run, row = backward.record, backward.record.run, backward.left
    parents = places
    if was_resampled(run, row - 1):
        parents = chains.indices[1, : worker.lanes]
        take(parents, record.links[row - 1], places)
        fill(chains.move.out, 0.0)
    else:
        take(chains.move.out, record.links[row - 1].view(np.float32), places)
    if record.starts.size:
        take_rows(worker.x, record.starts[row], places)
    else:
        take_rows(worker.x, record.states[row - 1], parents)
    take_rows(worker.local, record.local[row], places)
    call(backward.log_density, chains.move, run, worker)


@kernel
def _propose(proposals: Indices, uniforms: Floats, worker: Worker, n: int, step: int) -> None:
    key, first = worker.scope.key, worker.first
    for i in range(proposals.size):
        place, level = random_words(key, _PURPOSE, step, first + i, 0)
        proposals[i], uniforms[i] = min(unit_interval(place) * n, n - 1.0), unit_interval(level)


@kernel
def _accept(
    chosen: Indices, current: Floats, proposals: Indices, new: Floats, levels: Floats
) -> None:
    """A step with no density is neither left nor taken."""
    for i in range(chosen.size):
        held, offered, mine, other = current[i], new[i], chosen[i], proposals[i]
        accepted = (offered >= held) | (levels[i] < exp_weight(offered - held))
        accepted &= not math.isnan(offered - held)
        chosen[i], current[i] = other if accepted else mine, offered if accepted else held


@inlined
def _choose_parents(backward: Backward, chains: Chains, worker: Worker, chosen: Indices) -> None:
    record, run, row, move = backward.record, backward.record.run, backward.left, chains.move
    tries, current, singular = record.gap_steps[row], chains.current[: worker.lanes], 0
    if tries > 1:
        take_rows(move.new, record.landings[row], chosen)
        take_rows(move.increments, record.increments[row], chosen)
    else:
        for channel in range(len(move.increments)):
            fill(move.increments[channel], run.data[row, channel])
    _score(backward, chains, worker, chosen)
    copy(current, move.out)
    for i in range(current.size):
        singular += not abs(current[i]) < math.inf
    chains.tried, chains.singular = chains.tried + current.size, chains.singular + singular
    proposals = chains.indices[0, : worker.lanes]
    for attempt in range(tries):  # a short first step accepts few proposals
        _propose(proposals, chains.uniforms, worker, run.particles.n, worker.scope.step + attempt)
        _score(backward, chains, worker, proposals)
        _accept(chosen, current, proposals, move.out, chains.uniforms)


@kernel
def _back_tiles(part: int, parts: int, backward: Backward) -> None:
    record, run, row = backward.record, backward.record.run, backward.left
    particles, chains = run.particles, backward.chains[part]
    worker, (start, stop) = particles.workers[part], chunk_range(part, parts, len(particles.x))
    for tile in range(start, stop):
        select_tile(worker, particles, tile)
        first, own, states = worker.first, worker.x, chains.move.new
        chosen = backward.chosen[0, first : first + worker.lanes]
        if was_resampled(run, row):
            take(chosen, record.links[row], chosen)
        take_rows(states, record.states[row], chosen)
        for i in range(len(states)):
            copy(backward.paths[row, i, first : first + worker.lanes], states[i])
        worker.x = states
        call(run.sum_tile, record.sums, particles, worker)
        worker.x = own
        if row and record.gap_steps[row]:
            _choose_parents(backward, chains, worker, chosen)


@kernel
def retreat(backward: Backward, rows: int) -> int:
    """Go back by at most so many rows, and return the number that are left."""
    record, run, scope = backward.record, backward.record.run, backward.record.run.particles.scope
    for _ in range(min(rows, backward.left)):
        row = backward.left = backward.left - 1
        if row and record.gap_steps[row]:  # all that the particles shared in the gap's first step
            run.row, run.segment, run.substep = row, run.segments[row], 0
            scope.now = run.edges[run.segment]
            copy(scope.values[: run.measured], record.values[row])
            copy(scope.latest, record.latest[row])
            begin_move(run)
        parallel_for(_back_tiles, run.particles.threads, (backward,))
        finish_moments(record.sums, record.moments[row])
        scope.step += record.gap_steps[row]
    return backward.left
