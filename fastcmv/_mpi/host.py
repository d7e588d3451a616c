"""A filter whose particles are shared among the ranks of a communicator."""

import os
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from fastcmv._data.clock import Clock
from fastcmv._data.numbers import read_only
from fastcmv._data.schedule import Schedule
from fastcmv._engine.cloud import draw_particles
from fastcmv._engine.engine import Engine, Snapshot
from fastcmv._engine.options import Options
from fastcmv._engine.progress import Progress
from fastcmv._kernels.random import NORMAL_BLOCK
from fastcmv._measure.particles import Particles
from fastcmv._model import Model
from fastcmv._mpi import storage
from fastcmv._mpi.engine import RankEngine, require_poolable
from fastcmv._mpi.ranks import Ranks
from fastcmv._mpi.share import CloudShare
from fastcmv._numba.arrays import Integers
from fastcmv._runs import identity
from fastcmv._runs.checkpoint import Checkpoint
from fastcmv._runs.host import Host


class RankHost(Host):
    def __init__(self, comm: Any) -> None:
        self._ranks = Ranks(comm)

    def together(self) -> AbstractContextManager[None]:
        return self._ranks.together()

    def agree_on(self, model: Model, options: Options, schedule: Schedule) -> None:
        record = [(name, type(term).__name__, vars(term)) for name, term in options.record.items()]
        self._ranks.require_same(
            options=vars(options) | {"record": record},
            model=[identity.describe(model, ()), list(model.measure)],
            params=dict(model.params),
            data=schedule._replace(index=None),
        )

    def settle_seed(self, seed: int | None) -> int:
        drawn = super().settle_seed(seed)
        self._ranks.require_same(seed=None if seed is None else drawn)
        return self._ranks.collect(drawn)[0]

    def admit(self, model: Model, options: Options) -> None:
        require_poolable("measure", model.measure, options.n_particles)
        require_poolable("record", options.record, options.n_particles)
        self._edges = self._cut(options.n_particles)
        self._span = range(*self._edges[self._ranks.rank :][:2])

    def _cut(self, n: int) -> Integers:
        """Shares begin with a block of normals, so a particle has the noise of one process."""
        blocks, size = -(-n // NORMAL_BLOCK), self._ranks.size
        if blocks < size:
            raise ValueError(
                f"n_particles = {n} is too few for {size} ranks: give each {NORMAL_BLOCK} or more"
            )
        return np.array([min(n, rank * blocks // size * NORMAL_BLOCK) for rank in range(size + 1)])

    def progress(self, wanted: Progress) -> Progress:
        return wanted if self._ranks.rank == 0 else False

    def draw(self, model: Model, n: int, key: int) -> Particles:
        return draw_particles(model, n, key, span=self._span)

    def engine(
        self,
        model: Model,
        particles: Particles,
        options: Options,
        clock: Clock,
        key: int,
        seed: int,
    ) -> Engine:
        engine = RankEngine.of(model, particles, options, clock, key, seed)
        engine.join(self._ranks, self._edges)
        return engine

    def cloud(self, snapshot: Snapshot) -> Any:
        x, log_weights, log_total = snapshot[:3]
        return CloudShare(
            read_only(x), self._span.start, int(self._edges[-1]), log_weights, log_total
        )

    def write(self, path: str | os.PathLike[str], saved: Checkpoint) -> None:
        storage.write(self._ranks, self._edges, path, saved)

    def read(self, path: str | os.PathLike[str]) -> Checkpoint:
        return storage.read(self._ranks, self._cut, path)
