"""Backward sampling by independent Metropolis steps that start from the true ancestor.

The method is that of Bunch and Godsill (2013). A proposal is any particle of the earlier cloud,
each as likely, and its weight enters the ratio. So a step costs O(1) a path, with no table to
search and no bound on the density. Where a step has no density, a path keeps its true ancestor.

A density that is narrow beside the spacing of the particles accepts few proposals, and the paths
then merge. So the pass counts their lineages, and stops where too few would be left.
"""

import math
from collections.abc import Callable

import numpy as np

from fastcmv._compiler.loops import tile_loop
from fastcmv._engine.engine import Engine
from fastcmv._engine.run import JITTERED, RESAMPLED, Run
from fastcmv._engine.step import begin_move, was_resampled
from fastcmv._inference.smoothing.forward import WholeHistory, has_own_starts
from fastcmv._inference.smoothing.history import Indices, Indices2, finish_moments, take, take_rows
from fastcmv._inference.smoothing.move_density import Move, add_log_density
from fastcmv._kernels.maths.exponential import exp_weight
from fastcmv._kernels.random import random_words, unit_interval
from fastcmv._kernels.rows import copy, fill
from fastcmv._measure.particles import Worker, select_tile
from fastcmv._numba.arrays import Floats, Floats1, Floats2, aligned_zeros
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Struct
from fastcmv._numba.threads import chunk_range, parallel_for

_PURPOSE = 64  # of its random numbers: apart from all of the filter's
# The paths are drained below so many times √N lineages, or this part of N if that is less. Higher
# values hand over to regression sooner, which has less noise but may have a bias.
_LINEAGES_PER_ROOT = 20.0
_LINEAGES_PER_PARTICLE = 0.25
_COUNTED = 2048  # paths, whose meetings tell the number of lineages


class _Chains(Struct):
    """One thread's memory, for a tile of Metropolis chains."""

    states: Floats2
    move: Move  # unset if the model has no density
    indices: Indices2  # the proposals, and a line for their parents
    current: Floats1  # the log-densities of the parents held
    uniforms: Floats1
    tried: int
    singular: int  # of the true steps tried, those that had no density


class BackwardPass(Struct):
    """It takes over the run's tiles, and follows as many paths as there are particles."""

    run: Run
    history: WholeHistory
    add_log_density: Callable[[Move, Run, Worker], None] | None
    chains: list[_Chains]
    chosen: Indices2  # one line: each path's place in the cloud that the current row leaves
    held: Indices2  # one line: its place among the states of the row that was last written
    visits: Indices2  # one line of zeros, to count in
    row: int
    least_lineages: float
    drained: bool  # ``chosen`` is not to be used

    def __init__(self, engine: Engine, history: WholeHistory, rng: np.random.Generator) -> None:
        run = engine.run
        n = engine.particles.n
        size = engine.particles.tile_size
        super().__init__(run=run, history=history)
        self.held, self.visits = np.zeros((2, 1, n), np.int32)
        self.least_lineages = min(_LINEAGES_PER_ROOT * math.sqrt(n), _LINEAGES_PER_PARTICLE * n)
        self.row = len(run.data)
        run.memory[:] = 0.0  # the gaps to be retraced start with nothing owed
        self.chains = [
            _Chains(
                states=aligned_zeros(engine.particles.components, size),
                indices=np.zeros((2, size), np.int32),
                current=aligned_zeros(size),
                uniforms=aligned_zeros(size),
            )
            for _ in engine.particles.workers
        ]
        if history.has_density:
            density = engine.bound.number("transition_log_density")
            loop = tile_loop((density,) if density else (), size)
            self.add_log_density = add_log_density
            for chains in self.chains:
                chains.move = Move(engine, loop)
                chains.states = chains.move.new
        if run.table[RESAMPLED, -1]:
            chosen = rng.integers(n, size=n)
        else:
            weights = np.exp(history.links[-1].view(np.float32), dtype=float)
            chosen = rng.choice(n, n, p=weights / weights.sum())
        self.chosen = chosen.astype(np.int32)[None]

    def mostly_singular(self) -> bool:
        """Whether most of the filter's own moves had no density."""
        return sum(2 * chains.singular - chains.tried for chains in self.chains) > 0


@kernel
def retreat(backward: BackwardPass, rows: int) -> None:
    """Go back by so many rows, or until the paths are ``drained``."""
    history = backward.history
    run = backward.run
    scope = run.particles.scope
    for _ in range(rows):
        backward.row -= 1
        row = backward.row
        if row and history.is_plain[row]:  # all that the particles shared in the gap's first step
            run.row = row
            run.segment = run.segments[row]
            run.substep = 0
            scope.now = run.edges[run.segment]
            copy(scope.values[: run.n_measured], history.values[row])
            copy(scope.latest, history.latest[row])
            begin_move(run)
        parallel_for(_retreat_tiles, run.particles.threads, (backward,))
        finish_moments(history, row)
        scope.step += history.gap_steps[row]
        # Jitter is no move of the model, so a jittered particle has no true ancestor.
        backward.drained = row > 0 and (
            run.table[JITTERED, row - 1] != 0
            or history.moved_starts[row] != 0
            or count_lineages(backward) < backward.least_lineages
        )
        if backward.drained:
            break


@kernel
def count_lineages(backward: BackwardPass) -> float:
    """One over the chance that two paths have chosen the same particle of the row before."""
    row = backward.row - 1
    visits = backward.visits[0]
    chosen = backward.chosen[0, :_COUNTED]
    links = backward.history.links[row]
    resampled = was_resampled(backward.run, row)
    meetings = 0
    for place in chosen:
        particle = links[place] if resampled else place
        meetings += visits[particle]
        visits[particle] += 1
    for place in chosen:
        visits[links[place] if resampled else place] = 0
    return chosen.size * (chosen.size - 1) / 2 / meetings if meetings else math.inf


@kernel
def _retreat_tiles(part: int, parts: int, backward: BackwardPass) -> None:
    """Write this row of the paths, sum it, and choose each path's place in the row before."""
    history = backward.history
    run = backward.run
    row = backward.row
    particles = run.particles
    worker = particles.workers[part]
    chains = backward.chains[part]
    states = chains.states
    for tile in range(*chunk_range(part, parts, len(particles.x))):
        select_tile(worker, particles, tile)
        stop = worker.first + worker.lanes
        chosen = backward.chosen[0, worker.first : stop]
        if was_resampled(run, row):
            take(chosen, history.links[row], chosen)
        held = backward.held[0, worker.first : stop]
        for i in range(chosen.size):
            held[i] = chosen[i]
        take_rows(states, history.states[row, : len(states)], chosen)
        for component in range(len(states)):
            copy(history.paths[row, component, worker.first : stop], states[component])
        worker.x = states
        run.sum_tile(history.sums, particles, worker)
        worker.x = particles.x[tile]
        if row and history.is_plain[row]:
            _choose_parents(backward, chains, worker, chosen)


@inlined
def _choose_parents(
    backward: BackwardPass, chains: _Chains, worker: Worker, chosen: Indices
) -> None:
    history = backward.history
    row = backward.row
    move = chains.move
    if history.gap_steps[row] > 1:
        take_rows(move.new, history.after_first_step[row], chosen)
        take_rows(move.increments, history.increments[row], chosen)
    else:
        for channel in range(len(move.increments)):
            fill(move.increments[channel], backward.run.data[row, channel])
    _score(backward, chains, worker, chosen)
    current = chains.current[: worker.lanes]
    copy(current, move.log_density)
    singular = 0
    for i in range(current.size):
        singular += not abs(current[i]) < math.inf
    chains.singular += singular
    chains.tried += current.size

    proposals = chains.indices[0, : worker.lanes]
    n = backward.run.particles.n
    for attempt in range(history.gap_steps[row]):  # a short first step accepts few proposals
        _propose(proposals, chains.uniforms, worker, n, worker.scope.step + attempt)
        _score(backward, chains, worker, proposals)
        _accept(chosen, current, proposals, move.log_density, chains.uniforms)


@kernel
def _score(backward: BackwardPass, chains: _Chains, worker: Worker, places: Indices) -> None:
    """Write the log of weight times density, for these particles of the gap's start."""
    history = backward.history
    row = backward.row
    parents = places
    if was_resampled(backward.run, row - 1):
        parents = chains.indices[1, : worker.lanes]
        take(parents, history.links[row - 1], places)
        fill(chains.move.log_density, 0.0)
    else:
        take(chains.move.log_density, history.links[row - 1].view(np.float32), places)
    if has_own_starts(backward.run, row):
        take_rows(worker.x, history.starts[row], places)
    else:
        take_rows(worker.x, history.states[row - 1, : len(worker.x)], parents)
    take_rows(worker.local, history.local[row], places)
    if backward.add_log_density:
        backward.add_log_density(chains.move, backward.run, worker)


@kernel
def _propose(proposals: Indices, uniforms: Floats, worker: Worker, n: int, step: int) -> None:
    key = worker.scope.key
    first = worker.first
    for i in range(proposals.size):
        for_place, for_uniform = random_words(key, _PURPOSE, step, first + i, 0)
        proposals[i] = min(unit_interval(for_place) * n, n - 1.0)
        uniforms[i] = unit_interval(for_uniform)


@kernel
def _accept(
    chosen: Indices, current: Floats, proposals: Indices, offered: Floats, uniforms: Floats
) -> None:
    """Metropolis's rule. A step with no density is neither left nor taken."""
    for i in range(chosen.size):
        # All are read before any is written, so that the loop has no branch.
        held = current[i]
        new = offered[i]
        place = chosen[i]
        proposal = proposals[i]
        accepted = (new >= held) | (uniforms[i] < exp_weight(new - held))
        accepted &= not math.isnan(new - held)
        chosen[i] = proposal if accepted else place
        current[i] = new if accepted else held
