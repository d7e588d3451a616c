"""Where the data are the common noise and nothing more, the filter's cloud is the population."""

import math

from fastcmv._engine.bound_model import BoundModel
from fastcmv._engine.parts import RunParts
from fastcmv._engine.population.choice import NoiseHidden, Population
from fastcmv._engine.run import Run
from fastcmv._numba.jit import kernel


class OwnCloud(Population):
    def plan(self, bound: BoundModel) -> None:
        bound.terms.add_measure(bound.model.population, "population")

    def plug_in(self, parts: RunParts) -> None:
        if parts.bound.model.has("common_diffusion"):
            parts.before_step.insert(0, _require_revealed)

    def require_lendable(self, bound: BoundModel) -> None:
        """The terms have probes, as those of ``measure`` do."""

    def follower(self, parts: RunParts) -> None:
        """The terms are among the run's own sums."""


@kernel
def _require_revealed(run: Run) -> None:
    """Before any particle has moved, so that a `Filter` can go on from here with crowds."""
    if not run.moves:
        return
    path = run.path
    hidden = not run.closes_gap
    for channel in range(run.data.shape[1]):
        hidden |= math.isnan(run.data[run.row, channel])
    if path.gain.size:
        hidden |= path.gain.shape[2] > path.gain.shape[1]  # more sources than channels
    if hidden:
        raise NoiseHidden(
            "a gap with missing data or several steps hides part of the common noise, so each "
            "particle needs a crowd of its own: give n_members, such as 128, or dt=math.inf"
        )
