"""Which particles stand for the population. The kinds are imported only by runs that use them."""

from typing import TYPE_CHECKING, Any

import numpy as np

from fastcmv._errors import ModelError
from fastcmv._measure.particles import Particles
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats

if TYPE_CHECKING:
    from fastcmv._engine.bound_model import BoundModel, DataLayout
    from fastcmv._engine.engine import Engine
    from fastcmv._engine.options import Options
    from fastcmv._engine.parts import RunParts

MEMBERS = "members"  # the name of their states in a snapshot
DEFAULT_MEMBERS = 128  # of a crowd, whose terms err by about 1 / members and cost in proportion


class NoiseHidden(ModelError):
    """The filter's own cloud stood for the population, until a gap hid part of the common noise."""


class Population:
    """What an engine asks of each kind. Its members' states are held under the name `MEMBERS`."""

    def retiled(self, particles: Particles) -> Particles:
        """The run's particles, in tiles of the size that suits this kind."""
        return particles

    def plan(self, bound: "BoundModel") -> None:
        """Add the terms to ``bound.terms``, before those of ``measure``, which may read them."""
        raise NotImplementedError

    def plug_in(self, parts: "RunParts") -> None:
        """Add what moves the members. This comes after all other plugins."""

    def connect(self, engine: "Engine") -> None:
        """Take what exists only once the run is built."""

    def draw(self, model: Model, key: int) -> Floats | None:
        """The members' first states, as a snapshot would hold them."""
        return None

    def start(self, engine: "Engine") -> None:
        """Put the members' first states in their place."""

    def require_lendable(self, bound: "BoundModel") -> None:
        """Refuse to let another cloud read terms that only the particles' own rows hold."""
        if any(bound.terms.measure[name].varies for name in bound.model.population):
            raise ModelError(
                "twins share one law, but here each particle has its own values of the "
                "population's terms. For the Monte Carlo error use standard_errors"
            )

    def follower(self, parts: "RunParts") -> Any:
        """What lets the pilot of the automatic steps see the terms, unless it does by itself."""
        from fastcmv._engine.population.pilot import moment_follower

        return moment_follower(parts)


def own_cloud_serves(model: Model, options: "Options", data: "DataLayout") -> bool:
    """Whether the data can tell nothing but the common noise, so that the two laws are one."""
    noise = model.parts.get("sensor_noise")
    has_more_sources = (
        isinstance(noise, np.ndarray) and noise.ndim == 2 and noise.size > len(noise) ** 2
    )
    hidden = model.has("common_diffusion") and (has_more_sources or data.hides_noise)
    return data.kind == "path" and not (model.has("sensor") or hidden or options.n_members)


def most_states(model: Model, options: "Options") -> int:
    """How many states a filter may have to move in a step, the members' included."""
    n = options.n_particles
    if not model.population:
        return n
    if model.has("common_diffusion") and (options.n_members or model.has("sensor", "log_density")):
        return n * (options.n_members or DEFAULT_MEMBERS)
    return n + (options.n_members or n)


def choose_population(
    model: Model, options: "Options", data: "DataLayout", *, params_vary: bool = False
) -> Population | None:
    """For a filter. If its particles differ in their parameters, so do their populations."""
    if not model.population:
        return None
    if own_cloud_serves(model, options, data) and not params_vary:
        from fastcmv._engine.population.own_cloud import OwnCloud

        return OwnCloud()
    if model.has("common_diffusion") or params_vary:
        from fastcmv._engine.population.crowds import Crowds

        return Crowds(options)
    from fastcmv._engine.population.shared_cloud import SharedCloud

    return SharedCloud(options.n_members or options.n_particles, includes_x=False)
