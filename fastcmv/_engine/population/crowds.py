"""Where the common noise is hidden, each particle is the first member of a crowd of its own.

A crowd shares its particle's draw of B, weight and ancestors, so the filter is one of whole crowds.
The other members are rows attached to the particle: a tile's *lanes* are crowds, and one member of
all those crowds moves as a tile of particles does. Nothing is done once a crowd, whatever its size,
and resampling, checkpoints and MPI carry the members as they carry any attached row.

The crowds that stand for an infinite population move in pairs with opposite normals (antithetic
variates). That halves the draws, and takes nearly all of the members' own noise out of the mean.
"""

import functools
from collections.abc import Callable

import numpy as np

from fastcmv._cloud import Cloud
from fastcmv._compiler.names import by_name
from fastcmv._engine.bound_model import BoundModel
from fastcmv._engine.cloud import Snapshot
from fastcmv._engine.coefficients import Coefficient
from fastcmv._engine.engine import Engine
from fastcmv._engine.options import Options
from fastcmv._engine.parts import RunParts
from fastcmv._engine.population.choice import DEFAULT_MEMBERS, MEMBERS, Population
from fastcmv._engine.population.crowd_terms import Layout, plan_crowd_terms, states_of
from fastcmv._engine.population.members import (
    leaves_a_row,
    move_members,
    reads_terms_of_each_particle,
    require_finite_sources,
)
from fastcmv._engine.run import Normals, Run
from fastcmv._initial import Initial
from fastcmv._kernels.memory import require_room, room_for
from fastcmv._kernels.random import NORMAL_BLOCK
from fastcmv._kernels.rows import assign_affine, copy, copy_rows, fill
from fastcmv._measure.particles import Particles, Worker, select_tile, write_tiles
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats, Floats1, Floats3
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Struct
from fastcmv._numba.threads import chunk_range, parallel_for

_COPIES = 3  # of the members: the tiles, those that resampling fills, and a snapshot
# Crowds in a tile. Longer rows spread the fixed cost of a member's move, and shorter ones keep a
# whole tile in the second-level cache and give a small filter tiles for several threads.
_TILE = 256


class _Crowds(Struct):
    layout: Layout
    take_terms: Callable[[Worker], None] | None  # unless they wait for a `_TermsPass`
    shocks: Floats3  # scratch: ΔB, as the particle's own move left it
    addresses: int  # of noise, from one member of a crowd to the next
    normals: Normals  # the run's own source
    pair_normals: Floats3  # scratch: those of a pair's first member. Empty if there are no pairs
    # To give the members the filter's terms that have a value for each particle.
    probes: list[Callable[[Particles], None]]
    probed: Particles


class _TermsPass(Struct):
    """For terms that read the data, which are in place only once the sweep is over."""

    particles: Particles
    take_terms: Callable[[Worker], None]


class Crowds(Population):
    def __init__(self, options: Options) -> None:
        self.n_members = options.n_members or DEFAULT_MEMBERS
        self._in_pairs = options.n_members is None

    def retiled(self, particles: Particles) -> Particles:
        if particles.tile_size <= _TILE:
            return particles
        retiled = Particles(particles.n, particles.shape, _TILE)
        retiled.whole = particles.whole
        Snapshot.of(particles, copy=False).put_into(retiled)
        return retiled

    def plan(self, bound: BoundModel) -> None:
        require_finite_sources(bound.model)
        self._particles = particles = bound.particles
        others = bound.attach(MEMBERS, (self.n_members - 1, particles.components))
        self._layout = Layout(members=self.n_members, first_row=others.offset)
        lanes = float(particles.tiles * particles.tile_size)
        self._what = f"n_particles = {particles.whole} with crowds of n_members = {self.n_members}"
        require_room(_COPIES * lanes * others.size, self._what)
        self._terms = plan_crowd_terms(bound, self._layout)
        self._waits = any(term.names("y", "c") for term in bound.model.population.values())
        if self._waits:
            task = _TermsPass(particles=particles, take_terms=self._terms.procedure)
            bound.terms.add_pass(functools.partial(_run_terms_pass, task))
        work = particles.components + self._terms.work_per_member
        bound.terms.work_per_particle += self.n_members * work

    def plug_in(self, parts: RunParts) -> None:
        bound = parts.bound
        particles = bound.particles
        path = parts.path
        sources = path.common.columns if path.common.rows else 0
        path.shocks = particles.new_scratch(sources)
        path.identity = Coefficient(diagonal=True, uniform=np.ones((sources, 1)))
        crowds = _Crowds(
            layout=self._layout,
            take_terms=None if self._waits else self._terms.procedure,
            shocks=path.shocks,
            addresses=-(-particles.whole // NORMAL_BLOCK) * NORMAL_BLOCK,
            normals=parts.normals,
            pair_normals=particles.new_scratch(parts.noise_sources * self._in_pairs),
        )
        own_rows = list(self._terms.member_rows)
        if reads_terms_of_each_particle(bound.model):
            slots = [bound.terms.measure[name] for name in bound.model.measure]
            own_rows += [s.offset + i for s in slots if s.varies for i in range(s.size)]
            crowds.probes = bound.measure_probes
            crowds.probed = probed = Particles(particles.n, particles.shape, particles.tile_size)
            probed.local = probed.new_rows(bound.terms.local_rows)
            probed.attached = probed.new_rows(0)
            parts.before_step.append(functools.partial(_probe_members, crowds))
        self._layout.own_rows = np.array(own_rows, np.int64)
        with room_for(particles.n * self.n_members * len(own_rows), self._what):
            self._layout.own = particles.new_rows(self.n_members * len(own_rows))
        parts.normals = functools.partial(_normals, crowds)
        parts.before_weighing.append(functools.partial(_advance, crowds))
        if bound.model.reset:
            parts.before_terms.append(functools.partial(_zero_accumulators, crowds))

    def connect(self, engine: Engine) -> None:
        self._terms.connect(engine.particles)

    def draw(self, model: Model, key: int, law: Cloud | None = None) -> Floats:
        """From ``law``, which is by default the initial one."""
        particles = self._particles
        others = self.n_members - 1
        first = particles.scope.origin * others
        blocks = (model.initial if law is None else Initial(law)).independent_blocks(
            particles.whole * others,
            ~key,
            by_name(model.params),
            range(first, first + particles.n * others),
            particles.whole,
        )
        states = np.concatenate([(), *(block.ravel() for block in blocks)])
        return states.reshape(particles.n, others * particles.components)

    def start(self, engine: Engine, law: Cloud | None = None) -> None:
        write_tiles(engine.attached(MEMBERS), 0, self.draw(engine.model, engine.scope.key, law))


def take_over(engine: Engine, stopped: Engine, population: Cloud) -> None:
    """Stand where an engine without crowds stopped: at the start of a gap that hides some noise.

    Its ``population`` is its whole cloud. What it had begun to work out for that gap is dropped.
    """
    row = stopped.run.row
    done = stopped.result(None)
    log_mass = done.log_mass[-1] if row else stopped.log_mass_before
    snapshot = stopped.snapshot(copy=False)._replace(
        log_mass=log_mass, log_likelihood=done.log_likelihood, attached={}, memory={}
    )
    engine.restore(snapshot)
    if snapshot.step:
        engine.population.start(engine, population)
    engine.load(stopped.schedule)
    run = engine.run
    run.table[:, :row] = stopped.run.table[:, :row]
    run.row = row
    run.segment = run.segments[row]
    engine.scope.now = run.edges[run.segment]


@kernel
def _advance(crowds: _Crowds, run: Run, worker: Worker) -> None:
    """Once the tile's particles have moved: move the rest of their crowds, and take the terms."""
    if run.moves:
        x = worker.x
        first = worker.first
        layout = crowds.layout
        _keep_own_terms(layout, worker, np.int64(0))
        for member in range(1, layout.members):
            worker.x = states_of(layout, worker, x, member)
            worker.first = first + member * crowds.addresses
            _load_own_terms(layout, worker, member)
            move_members(run, worker, crowds.shocks[worker.number])
        worker.x = x
        worker.first = first
        _load_own_terms(layout, worker, np.int64(0))
    if crowds.take_terms and (run.moves or run.stale):
        crowds.take_terms(worker)


@kernel
def _run_terms_pass(task: _TermsPass) -> None:
    parallel_for(_take_terms_of_tiles, task.particles.threads, (task,))


@kernel
def _take_terms_of_tiles(part: int, parts: int, task: _TermsPass) -> None:
    worker = task.particles.workers[part]
    for tile in range(*chunk_range(part, parts, len(task.particles.x))):
        select_tile(worker, task.particles, tile)
        task.take_terms(worker)


@inlined
def _load_own_terms(layout: Layout, worker: Worker, member: int) -> None:
    """Put one member's terms where the model's functions read them."""
    rows = layout.own_rows
    for i in range(rows.size):
        copy(worker.local[rows[i]], layout.own[worker.tile, member * rows.size + i])


@inlined
def _keep_own_terms(layout: Layout, worker: Worker, member: int) -> None:
    rows = layout.own_rows
    for i in range(rows.size):
        copy(layout.own[worker.tile, member * rows.size + i], worker.local[rows[i]])


@kernel
def _normals(crowds: _Crowds, row: Floats1, worker: Worker, source: int) -> None:
    """The address of the noise tells which member is moving."""
    member = worker.first // crowds.addresses
    pair = crowds.pair_normals[worker.number]
    is_paired = member > 0 and len(pair) > 0
    if is_paired and member % 2 == 0:
        assign_affine(row[: worker.lanes], 0.0, -1.0, pair[source])
        return
    crowds.normals(row, worker, source)
    if is_paired:
        copy(pair[source, : worker.lanes], row)


@kernel
def _probe_members(crowds: _Crowds, run: Run) -> None:
    """Before a move, write the filter's terms at each member into ``layout.own``."""
    particles = run.particles
    probed = crowds.probed
    layout = crowds.layout
    worker = particles.workers[0]
    for member in range(1, layout.members if run.moves else 0):
        for tile in range(len(particles.x)):
            select_tile(worker, particles, tile)
            copy_rows(probed.x[tile], states_of(layout, worker, worker.x, member), worker.lanes)
            copy_rows(probed.local[tile], worker.local, worker.lanes)
            select_tile(worker, probed, tile)
            _load_own_terms(layout, worker, member)
        for i in range(len(crowds.probes)):
            crowds.probes[i](probed)
        for tile in range(len(particles.x)):
            select_tile(worker, probed, tile)
            _keep_own_terms(layout, worker, member)


@kernel
def _zero_accumulators(crowds: _Crowds, run: Run) -> None:
    if not leaves_a_row(run):
        return
    run.stale = True
    worker = run.particles.workers[0]
    for tile in range(len(run.particles.x)):
        select_tile(worker, run.particles, tile)
        for member in range(1, crowds.layout.members):
            states = states_of(crowds.layout, worker, worker.x, member)
            for i in range(run.accumulators.size):
                fill(states[run.accumulators[i]], 0.0)
