"""Several runs on one engine and one schedule, with no return to Python between them."""

import numpy as np

from fastcmv._cloud import Cloud
from fastcmv._compiler.names import by_name
from fastcmv._engine.bound_model import flat_params
from fastcmv._engine.cloud import require_shape
from fastcmv._engine.engine import Engine
from fastcmv._engine.population.choice import MEMBERS
from fastcmv._engine.run import Run
from fastcmv._engine.step import reset, step
from fastcmv._kernels.rows import copy, copy_rows
from fastcmv._kernels.seeds import Stream, stream_key
from fastcmv._measure.particles import copy_from_tiles, copy_into_tiles
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats1, Floats2, Floats3, Integers1
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Struct
from fastcmv._result import Result


class Batch(Struct):
    """Arrays have a leading axis of runs. They hold each run's start, and then its end."""

    run: Run
    keys: Integers1
    params: Floats2
    x: Floats3
    log_weights: Floats2
    equal: Integers1
    log_total: float  # at the start
    # The states of a population's members at the start: a row for each particle if they are
    # attached to it, and else one row. A population takes the first of the rows or of the memory.
    members: Floats3
    members_attached: bool
    # Where the runs continue a filter: its last observation, and the number of its rows.
    latest: Floats1
    first_row: int
    tables: Floats3
    done: int

    def __init__(self, engine: Engine, count: int) -> None:
        """``engine`` stands at the start of the first run. `add` gives the others."""
        particles = engine.particles
        super().__init__(
            run=engine.run,
            keys=np.empty(count, np.int64),
            params=np.tile(engine.scope.params, (count, 1)),
            x=np.empty((count, particles.n, particles.components)),
            log_weights=np.tile(particles.log_weights, (count, 1)),
            equal=np.full(count, particles.equal, np.int64),
            log_total=particles.log_total,
            tables=np.empty((count, *engine.run.table.shape)),
        )
        self.members_attached = MEMBERS in engine.bound.attached
        slot = (engine.bound.attached | engine.bound.remembered).get(MEMBERS)
        rows = particles.n if self.members_attached else 1
        self.members = np.empty((count, rows, slot.size if slot else 0))
        self._engine = engine
        self._seeds = [engine.seed]
        self._states = self.x.reshape(count, particles.n, *particles.shape)

    def add(self, model: Model, seed: int) -> None:
        """A run whose model differs from the first one's in its values only."""
        at = len(self._seeds)
        key = self.keys[at] = stream_key(seed, Stream.FILTER)
        if model is not self._engine.model:
            self.params[at] = flat_params(model)
        states = self._states[at]
        first = 0
        qmc = self._engine.options.qmc
        for block in model.initial.blocks(len(states), key, by_name(model.params), qmc=qmc):
            require_shape(block, self._engine.particles)
            states[first : first + len(block)] = block
            first += len(block)
        if self.members.size:
            self.members[at] = self._engine.population.draw(model, key)
        self._seeds.append(seed)

    def results(self) -> list[Result]:
        engine = self._engine
        results = []
        for at, seed in enumerate(self._seeds):
            engine.seed = seed
            engine.run.table = self.tables[at]
            log_weights = None if self.equal[at] else self.log_weights[at]
            result = engine.result(Cloud._adopt(self._states[at], log_weights))
            result.times = result.times.copy()  # no two results share what can be changed
            results.append(result)
        return results


@kernel
def advance_batch(batch: Batch, steps: int) -> int:
    """Take at most so many steps, and return the number of runs that are left."""
    run = batch.run
    for _ in range(steps):
        step(run)
        if run.row == len(run.data):
            _keep_run(batch, batch.done)
            batch.done += 1
            if batch.done == len(batch.keys):
                break
            start_run(batch, batch.done)
    return len(batch.keys) - batch.done


@kernel
def start_run(batch: Batch, at: int) -> None:
    particles = batch.run.particles
    copy_into_tiles(particles.x, np.int64(0), batch.x[at])
    copy(particles.log_weights, batch.log_weights[at])
    particles.equal = batch.equal[at] != 0
    particles.log_total = batch.log_total
    copy(particles.scope.params, batch.params[at])
    reset(batch.run, batch.keys[at])
    if batch.members_attached:
        copy_into_tiles(particles.attached, np.int64(0), batch.members[at])
    else:
        copy(batch.run.memory[: batch.members.shape[2]], batch.members[at, 0])
    copy(particles.scope.latest[: batch.latest.size], batch.latest)
    particles.scope.row = batch.first_row


@inlined
def _keep_run(batch: Batch, at: int) -> None:
    particles = batch.run.particles
    copy_from_tiles(particles.x, np.int64(0), batch.x[at])
    copy(batch.log_weights[at], particles.log_weights)
    batch.equal[at] = particles.equal
    copy_rows(batch.tables[at], batch.run.table, len(batch.run.data))
