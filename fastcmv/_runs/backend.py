"""Where a filter's particles live: in this process, or on the ranks of an MPI communicator."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

from fastcmv._cloud import Cloud
from fastcmv._data.schedule import Schedule
from fastcmv._engine.cloud import Snapshot, draw_particles
from fastcmv._engine.engine import Engine
from fastcmv._engine.options import Options
from fastcmv._engine.progress import Progress
from fastcmv._kernels.seeds import settle_seed
from fastcmv._measure.particles import Particles
from fastcmv._model import Model
from fastcmv._runs import checkpoint
from fastcmv._runs.checkpoint import Checkpoint


class Backend:
    """One process, which holds the whole cloud. `MpiBackend` overrides each method."""

    def together(self) -> contextlib.AbstractContextManager[None]:
        """A block that fails on every process or on none."""
        return contextlib.nullcontext()

    def agree_on(self, model: Model, options: Options, schedule: Schedule) -> None:
        """Refuse a walk that differs between the processes."""

    def admit(self, model: Model, options: Options) -> None:
        """Take on a filter, or refuse one that cannot run here."""

    def settle_seed(self, seed: int | None) -> int:
        return settle_seed(seed)

    def progress(self, wanted: Progress) -> Progress:
        return wanted

    def draw(
        self, model: Model, options: Options, key: int, admit: Callable[[Particles], None]
    ) -> Particles:
        return draw_particles(model, options.n_particles, key, admit=admit, qmc=options.qmc)

    def engine(self, *arguments: Any, **options: Any) -> Engine:
        return Engine(*arguments, **options)

    def gathered(self, snapshot: Snapshot) -> Snapshot:
        """That of the whole cloud, on every process."""
        return snapshot

    def cloud(self, snapshot: Snapshot) -> Cloud:
        return snapshot.cloud()

    def write(self, path: str | os.PathLike[str], saved: Checkpoint) -> None:
        checkpoint.write(path, saved)

    def read(self, path: str | os.PathLike[str]) -> Checkpoint:
        return checkpoint.read(path)


def backend_for(comm: Any) -> Backend:
    if comm is None:
        return Backend()
    from fastcmv._mpi.backend import MpiBackend  # here, since importing mpi4py starts MPI

    return MpiBackend(comm)
