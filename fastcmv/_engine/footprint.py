"""What a run will hold, worked out before its particles are drawn."""

import contextlib

from fastcmv._engine.bound_model import BoundModel, DataLayout
from fastcmv._engine.options import Options
from fastcmv._engine.population.choice import choose_population
from fastcmv._errors import ModelError
from fastcmv._kernels.memory import Budget, require_room
from fastcmv._measure.particles import Particles
from fastcmv._model import Model

# Numbers in a cloud. A smaller one is drawn in a moment, and checked when its run is built.
_LARGE = 2**20


def snapshot_doubles(particles: Particles, snapshots: int, attached: int = 0) -> float:
    """Of so many copies of a cloud. With none, a vector state is still copied out of its tiles."""
    d = particles.components
    return particles.n * (snapshots * (d + 1.0 + attached) or d * (d > 1) + attached)


def require_room_for_run(
    model: Model, options: Options, snapshots: int, particles: Particles
) -> None:
    """``particles`` are allocated, but hold only their first block."""
    if particles.n * particles.components < _LARGE:
        return
    what = f"n_particles = {particles.whole}"
    spare = particles.n * particles.components * bool(options.resample)
    spare += particles.n * (particles.components + 1) * (options.method in ("auto", "guided"))
    with Budget(Budget.current()) as trial:
        trial.add(spare + snapshot_doubles(particles, snapshots), what)
        # Planning the terms writes to none of their memory. A fault in one is the run's to report.
        with contextlib.suppress(ModelError):
            layout = DataLayout("path", (), {})
            population = choose_population(model, options, layout)
            planned = BoundModel(model, particles, layout, options.record, population=population)
            require_room(particles.n * planned.terms.local_rows, what)
