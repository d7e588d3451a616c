"""A population that all the particles share: one more cloud, which is never weighed or resampled.

It serves a filter whose model has no common noise, and the true state of a simulation, which has
one known draw of it.

A term with a value for each particle is needed at the run's own particles too. They then join the
cloud as *guests* of zero weight, so the term's usual algorithm serves both, at its usual cost.
"""

import copy as copying
import functools
import math
from collections.abc import Callable

import numpy as np

from fastcmv._compiler.names import by_name
from fastcmv._engine.bound_model import BoundModel
from fastcmv._engine.engine import Engine
from fastcmv._engine.noise import draw_normals
from fastcmv._engine.parts import RunParts
from fastcmv._engine.population.choice import MEMBERS, Population
from fastcmv._engine.population.members import (
    CloudTerms,
    leaves_a_row,
    move_members,
    reads_terms_of_each_particle,
    require_finite_sources,
    take_terms,
)
from fastcmv._engine.run import Run
from fastcmv._errors import FilterError
from fastcmv._kernels.memory import room_for
from fastcmv._kernels.random import Purpose
from fastcmv._kernels.rows import all_finite, copy, fill
from fastcmv._measure.particles import Particles, select_tile
from fastcmv._measure.term import Term
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats, Floats2, Floats3
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Struct
from fastcmv._numba.threads import chunk_range, parallel_for

_FIRST_ADDRESS = 2**40  # of the members' noise: beyond that of any particle


class _Members(Struct):
    particles: Particles  # the run's
    terms: CloudTerms  # its cloud has the members, and then any guests
    states: Floats2  # (components, members), in `Run.memory`; the cloud has a working copy
    has_guests: bool
    first_guest: int
    first_row: int  # the population's rows of `local`
    stop_row: int
    probes: list[Callable[[Particles], None]]  # give the filter's terms to the members
    shocks: Floats3  # scratch


class SharedCloud(Population):
    """With ``includes_x``, the run's one particle is the first member."""

    def __init__(self, n_members: int, *, includes_x: bool) -> None:
        self.n_members = n_members
        self._includes_x = includes_x

    def plan(self, bound: BoundModel) -> None:
        model = bound.model
        require_finite_sources(model)
        particles = bound.particles
        terms = bound.terms
        n = self.n_members
        has_guests = self._includes_x or any(t.per_particle for t in model.population.values())
        first_guest = 0 if self._includes_x else n
        size = first_guest + particles.n if has_guests and first_guest else n
        with room_for(size * (4.0 * particles.components + 1), f"n_members = {n}"):
            cloud = Particles(size, particles.shape)
        cloud.write(0, np.broadcast_to(particles.current()[0, :, 0], (size, cloud.components)))
        if size > n:
            cloud.log_weights[n:] = -math.inf
            cloud.equal = False

        # The cloud's terms take their places among the run's own.
        self._planner = planner = terms.for_cloud(cloud)
        planner.sources = n
        planner.values = terms.values
        planner.local_rows = terms.local_rows
        planner.add_measure({k: _weighted(v) for k, v in model.population.items()}, "population")
        self._members = _Members(
            particles=particles,
            has_guests=has_guests,
            first_guest=first_guest,
            first_row=terms.local_rows,
            stop_row=planner.local_rows,
        )
        terms.values = planner.values
        terms.local_rows = planner.local_rows
        terms.measure |= planner.measure
        terms.bound += planner.bound
        terms.add_pass(functools.partial(_take_terms, self._members))
        terms.work_per_particle += (
            size * (planner.work_per_particle + cloud.components) / particles.n
        )
        particles.n_workers = max(particles.n_workers, cloud.n_workers)
        self._slot = bound.remember(MEMBERS, (cloud.components, n))

    def plug_in(self, parts: RunParts) -> None:
        bound = parts.bound
        members = self._members
        members.terms = CloudTerms(self._planner, bound.particles.scope, bound.terms.local_rows)
        common = parts.path.common
        members.shocks = bound.particles.new_scratch(common.columns if common.rows else 0)
        if reads_terms_of_each_particle(bound.model):
            members.probes = bound.measure_probes
        parts.before_step.append(functools.partial(_move, members))
        if bound.model.reset:
            parts.before_terms.append(functools.partial(_zero_accumulators, members))

    def connect(self, engine: Engine) -> None:
        self._members.states = engine.run.memory[self._slot.span].reshape(self._slot.shape)
        for own, worker in zip(self._planner.particles.workers, engine.particles.workers):  # noqa: B905
            own.failure = worker.failure

    def draw(self, model: Model, key: int) -> Floats:
        n = self.n_members
        params = by_name(model.params)
        if model.initial.log_weights(n) is None:
            blocks = model.initial.blocks(n, ~key, params)
        else:
            blocks = model.initial.independent_blocks(n, ~key, params, range(n), n)
        return np.concatenate(list(blocks)).T.ravel()

    def start(self, engine: Engine) -> None:
        engine.run.memory[self._slot.span] = self.draw(engine.model, engine.scope.key)


def _weighted(term: Term) -> Term:
    """The members all count alike as it is, and the guests must not count."""
    term = copying.copy(term)
    term.weighted = True
    return term


@kernel
def _move(members: _Members, run: Run) -> None:
    """Before the run's own sweep, while the terms are still those of the old states."""
    if not run.moves:
        return
    for i in range(len(members.probes)):
        members.probes[i](members.terms.particles)
    worker = run.particles.workers[0]
    select_tile(worker, run.particles, 0)
    for source in range(members.shocks.shape[1]):  # the very ΔB that the true state will get
        draw_normals(worker.noise, worker, Purpose.UNSEEN.value, worker.scope.step, source)
        for number in range(len(members.shocks)):
            fill(members.shocks[number, source], math.sqrt(worker.scope.dt) * worker.noise[0])
    parallel_for(_move_tiles, run.particles.threads, (members, run))


@kernel
def _move_tiles(part: int, parts: int, members: _Members, run: Run) -> None:
    """Move the cloud's copy of the members, and write it back to ``states``."""
    cloud = members.terms.particles
    worker = run.particles.workers[part]
    n = members.states.shape[1]
    size = cloud.x.shape[2]
    for tile in range(*chunk_range(part, parts, -(-n // size))):
        select_tile(worker, cloud, tile)
        first = worker.first
        worker.lanes = min(size, n - first)
        worker.first += _FIRST_ADDRESS - worker.scope.origin  # alike on every MPI rank
        move_members(run, worker, members.shocks[part])
        for component in range(len(worker.x)):
            states = members.states[component, first : first + worker.lanes]
            copy(states, worker.x[component])
            if not all_finite(states):
                raise FilterError("the state of a member of the population turned NaN or infinite")


@kernel
def _take_terms(members: _Members) -> None:
    threads = members.particles.threads
    cloud = members.terms.particles
    cloud.threads = min(threads, len(cloud.workers))
    parallel_for(_load_members, threads, (members,))
    if members.has_guests:
        parallel_for(_exchange_with_guests, threads, (members, np.bool_(True)))
    take_terms(members.terms)
    if members.stop_row > members.first_row:
        parallel_for(_exchange_with_guests, threads, (members, np.bool_(False)))


@kernel
def _load_members(part: int, parts: int, members: _Members) -> None:
    x = members.terms.particles.x
    size = x.shape[2]
    for tile in range(*chunk_range(part, parts, -(-members.states.shape[1] // size))):
        for component in range(x.shape[1]):
            states = members.states[component, tile * size : (tile + 1) * size]
            copy(x[tile, component, : states.size], states)


@kernel
def _exchange_with_guests(part: int, parts: int, members: _Members, arriving: bool) -> None:
    """Copy the particles' states to their guests in the cloud, or else the guests' terms back."""
    particles = members.particles
    cloud = members.terms.particles
    size = particles.x.shape[2]
    for tile in range(*chunk_range(part, parts, len(particles.x))):
        lanes = min(size, particles.n - tile * size)
        lane = 0
        while lane < lanes:  # a tile of particles lies across two of the cloud's
            there, place = divmod(members.first_guest + tile * size + lane, size)
            count = min(lanes - lane, size - place)
            if arriving:
                _copy_lanes(cloud.x[there], place, particles.x[tile], lane, count)
            else:
                own = particles.local[tile, members.first_row : members.stop_row]
                _copy_lanes(own, lane, cloud.local[there, members.first_row :], place, count)
            lane += count


@inlined
def _copy_lanes(rows: Floats, first: int, source: Floats, source_first: int, count: int) -> None:
    for row in range(len(rows)):
        copy(rows[row, first : first + count], source[row, source_first:])


@kernel
def _zero_accumulators(members: _Members, run: Run) -> None:
    if leaves_a_row(run):
        for i in range(run.accumulators.size):
            fill(members.states[run.accumulators[i]], 0.0)
        run.stale = True
