"""Work that the ranks of a communicator share: one filter's particles, or many whole runs."""

import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from fastcmv._cloud import Cloud
from fastcmv._compiler.names import by_name
from fastcmv._data.numbers import read_only
from fastcmv._data.schedule import Schedule
from fastcmv._engine.cloud import Snapshot, draw_particles
from fastcmv._engine.engine import Engine
from fastcmv._engine.options import Options
from fastcmv._engine.progress import Progress, check_progress
from fastcmv._kernels.random import NORMAL_BLOCK
from fastcmv._measure.particles import Particles
from fastcmv._model import Model
from fastcmv._mpi import storage
from fastcmv._mpi.engine import RankEngine, require_poolable, require_poolable_population
from fastcmv._mpi.ranks import Ranks
from fastcmv._mpi.share import CloudShare
from fastcmv._numba.arrays import Integers
from fastcmv._result import Result
from fastcmv._runs import identity
from fastcmv._runs.backend import Backend
from fastcmv._runs.checkpoint import Checkpoint
from fastcmv._runs.requests import Group, read_groups


class MpiBackend(Backend):
    """Each rank holds a share of the cloud."""

    def __init__(self, comm: Any) -> None:
        self._ranks = Ranks(comm)

    def together(self) -> AbstractContextManager[None]:
        return self._ranks.together()

    def agree_on(self, model: Model, options: Options, schedule: Schedule) -> None:
        self._ranks.require_same(
            options=options,
            model=_definition(model),
            params=dict(model.params),
            data=schedule._replace(index=None),
        )

    def settle_seed(self, seed: int | None) -> int:
        drawn = super().settle_seed(seed)
        self._ranks.require_same(seed=None if seed is None else drawn)
        return self._ranks.collect(drawn)[0]

    def admit(self, model: Model, options: Options) -> None:
        require_poolable("measure", model.measure, options.n_particles)
        require_poolable_population(model, options)
        require_poolable("record", options.record, options.n_particles)
        self._edges = self._cut(options.n_particles)
        rank = self._ranks.rank
        self._span = range(self._edges[rank], self._edges[rank + 1])

    def _cut(self, n: int) -> Integers:
        """Shares begin with a block of normals, so a particle has the noise of one process."""
        blocks = -(-n // NORMAL_BLOCK)
        size = self._ranks.size
        if blocks < size:
            raise ValueError(
                f"n_particles = {n} is too few for {size} ranks: give each {NORMAL_BLOCK} or more"
            )
        return np.array([min(n, rank * blocks // size * NORMAL_BLOCK) for rank in range(size + 1)])

    def progress(self, wanted: Progress) -> Progress:
        return wanted if self._ranks.rank == 0 else False

    def draw(
        self, model: Model, options: Options, key: int, admit: Callable[[Particles], None]
    ) -> Particles:
        n = options.n_particles
        self._ranks.require_same(options=n, params=model.params, initial=_initial(model, n))
        return draw_particles(model, n, key, span=self._span, admit=admit, qmc=options.qmc)

    def engine(self, *arguments: Any, **options: Any) -> Engine:
        return RankEngine(self._ranks, self._edges, *arguments, **options)

    def gathered(self, snapshot: Snapshot) -> Snapshot:
        def whole(share: Any) -> Any:
            return None if share is None else np.concatenate(self._ranks.collect(share))

        attached = {name: whole(share) for name, share in snapshot.attached.items()}
        x = whole(snapshot.x)
        return snapshot._replace(x=x, log_weights=whole(snapshot.log_weights), attached=attached)

    def cloud(self, snapshot: Snapshot) -> Any:
        x = read_only(snapshot.x)
        whole = int(self._edges[-1])
        return CloudShare(x, self._span.start, whole, snapshot.log_weights, snapshot.log_total)

    def write(self, path: str | os.PathLike[str], saved: Checkpoint) -> None:
        storage.write(self._ranks, self._edges, path, saved)

    def read(self, path: str | os.PathLike[str]) -> Checkpoint:
        return storage.read(self._ranks, self._cut, path)


def _definition(model: Model) -> Any:
    """With the code of its functions and all that they read, and the order of its terms."""
    return identity.ingredients(model), list(model.terms)


def _initial(model: Model, n: int) -> Any:
    """What tells two initial laws apart: the cloud that was given, or a block of draws."""
    if model.initial.awaits_inputs:
        return None
    clouds = [value for value in vars(model.initial).values() if isinstance(value, Cloud)]
    return clouds or next(model.initial.blocks(n, 0, by_name(model.params)))


def _require_same_runs(ranks: Ranks, groups: list[Group]) -> None:
    requests = [request for group in groups for request in group.requests]
    distinct = {group.structure: group for group in groups}.values()
    models = [(group.requests[0].model, group.options.n_particles) for group in distinct]
    ranks.require_same(
        runs=[[request.number for request in group.requests] for group in groups],
        options=[group.options for group in groups],
        seeds=[group.given_seeds for group in groups],
        params=[request.model.params for request in requests],
        models=[(_definition(model), _initial(model, n)) for model, n in models],
        data=[group.scheduled().schedule._replace(index=None) for group in groups],
    )


def deal_out(
    comm: Any,
    runs: Iterable[Any],
    progress: Progress,
    run_groups: Callable[[list[Group], Progress], dict[int, Result]],
) -> dict[int, Result]:
    """All the results, by the run's number. Each group is dealt in turn, so the work is even."""
    with (ranks := Ranks(comm)).together():
        check_progress(progress)
        groups = read_groups(runs)
        _require_same_runs(ranks, groups)
        own = []
        dealt = 0
        for group in groups:
            if requests := group.requests[(ranks.rank - dealt) % ranks.size :: ranks.size]:
                own.append(group._replace(requests=requests))
            dealt += len(group.requests)
        parts = ranks.collect(run_groups(own, progress if ranks.rank == 0 else False))
        return {number: result for part in parts for number, result in part.items()}
