"""Several runs on one engine and one schedule, with no return to Python between them."""

import numpy as np

from fastcmv._cloud import Cloud
from fastcmv._compiler.names import by_name
from fastcmv._engine.build import flat_params
from fastcmv._engine.engine import Engine
from fastcmv._engine.run import Run
from fastcmv._errors import ModelError
from fastcmv._kernels.rows import copy, fill
from fastcmv._kernels.seeds import Stream, stream_key
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats2, Floats3, Integers1
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Struct, call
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
    tables: Floats3
    done: int

    def __init__(self, engine: Engine, count: int) -> None:
        """``engine`` stands at the start of the first run. `add` gives the others."""
        particles, self._engine, self.seeds = engine.particles, engine, [engine.seed]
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
        self._states = self.x.reshape(count, particles.n, *particles.shape)

    def add(self, model: Model, seed: int) -> None:
        """A run whose model differs from the first one's in its values only."""
        at, key, first = len(self.seeds), stream_key(seed, Stream.FILTER), 0
        self.keys[at], states = key, self._states[at]
        if model is not self._engine.builder.model:
            self.params[at] = flat_params(model)
        for block in model.initial.blocks(len(states), key, by_name(model.params)):
            if block.shape[1:] != states.shape[1:]:
                raise ModelError(f"initial changed its shape: {states.shape}, then {block.shape}")
            states[first : first + len(block)] = block
            first += len(block)
        self.seeds.append(seed)

    def results(self) -> list[Result]:
        engine, results = self._engine, []
        ends = zip(self.seeds, self.tables, self._states, self.log_weights, self.equal, strict=True)
        for engine.seed, engine.run.table, x, log_weights, equal in ends:
            result = engine.result(Cloud._adopt(x, None if equal else log_weights))
            result.times = result.times.copy()  # no two results share what can be changed
            results.append(result)
        return results


@inlined
def _begin(batch: Batch) -> None:
    """What `Replay.start` does, for the next run."""
    run, at = batch.run, batch.done
    particles, scope, x = run.particles, run.particles.scope, batch.x[at]
    size = particles.x.shape[2]
    for tile in range(len(particles.x)):
        states = x[tile * size : (tile + 1) * size]
        for component in range(x.shape[1]):
            for lane in range(len(states)):
                particles.x[tile, component, lane] = states[lane, component]
    copy(particles.log_weights, batch.log_weights[at])
    particles.equal, particles.log_total = batch.equal[at] != 0, batch.log_total
    copy(scope.params, batch.params[at])
    fill(scope.latest, 0.0)
    scope.key, scope.now, run.stale = batch.keys[at], run.edges[0], True
    run.log_mass = run.log_likelihood = scope.dt = 0.0
    run.row = run.segment = run.substep = scope.step = scope.row = 0


@inlined
def _end(batch: Batch) -> None:
    run, at = batch.run, batch.done
    particles, x = run.particles, batch.x[at]
    size = particles.x.shape[2]
    for tile in range(len(particles.x)):
        states = x[tile * size : (tile + 1) * size]
        for component in range(x.shape[1]):
            for lane in range(len(states)):
                states[lane, component] = particles.x[tile, component, lane]
    copy(batch.log_weights[at], particles.log_weights)
    batch.equal[at] = particles.equal
    for line in range(len(run.table)):
        copy(batch.tables[at, line], run.table[line])


@kernel
def advance_batch(batch: Batch, steps: int) -> int:
    """Take at most so many steps, and return the number of runs that are left."""
    run = batch.run
    for _ in range(steps):
        call(run.step, run)
        if run.row == len(run.data):
            _end(batch)
            batch.done += 1
            if batch.done == len(batch.keys):
                break
            _begin(batch)
    return len(batch.keys) - batch.done
