"""Where a filter's particles live: in this process, or on the ranks of an MPI communicator."""

import contextlib
import os
from typing import Any

from fastcmv.cloud import Cloud
from fastcmv.filtering import checkpoint
from fastcmv.filtering.checkpoint import Checkpoint
from fastcmv.filtering.clock import Clock
from fastcmv.filtering.engine import Engine, Snapshot
from fastcmv.filtering.options import Options
from fastcmv.filtering.progress import Progress
from fastcmv.filtering.schedule import Schedule
from fastcmv.filtering.start import draw_particles
from fastcmv.kernels.seeds import settle_seed
from fastcmv.measure.particles import Particles
from fastcmv.model import Model


class Host:
    """One process, which holds the whole cloud."""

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

    def draw(self, model: Model, n: int, key: int) -> Particles:
        return draw_particles(model, n, key)

    def engine(
        self,
        model: Model,
        particles: Particles,
        options: Options,
        clock: Clock,
        key: int,
        seed: int,
    ) -> Engine:
        return Engine.of(model, particles, options, clock, key, seed)

    def cloud(self, snapshot: Snapshot) -> Cloud:
        return snapshot.cloud()

    def write(self, path: str | os.PathLike[str], saved: Checkpoint) -> None:
        checkpoint.write(path, saved)

    def read(self, path: str | os.PathLike[str]) -> Checkpoint:
        return checkpoint.read(path)


def host_for(comm: Any) -> Host:
    if comm is None:
        return Host()
    from fastcmv.filtering.mpi.host import RankHost  # here, since importing mpi4py starts MPI

    return RankHost(comm)
