"""Why is this model slow?"""

from typing import Any

from fastcmv._compiler.report import Verdict, verdict
from fastcmv._data.observations import Observations
from fastcmv._engine.options import Options
from fastcmv._model import Model
from fastcmv._runs.replay import Replay


class SpeedReport(dict[str, Verdict]):
    """For each function by name: ``vectorised``, and the ``reason``."""

    def __repr__(self) -> str:
        width = max(map(len, self), default=0)
        return "\n".join(
            f"{name:{width}}  {'fast' if each.vectorised else 'SLOW'}: {each.reason}"
            for name, each in self.items()
        )


def explain_speed(
    model: Model, observations: Observations, *, inputs: Any = None, **options: Any
) -> SpeedReport:
    """Whether each function's loop over particles vectorised and, if not, what stopped it.

    It compiles the model for these observations and `run_filter` options, and runs nothing. One
    slow coefficient slows the others, since they share a loop.
    """
    engine = Replay(model, observations, Options.checked(model, 1, **options), inputs).engine
    functions, tile = engine.builder.functions(), engine.particles.tile_size
    return SpeedReport({bound.function.name: verdict(bound, tile) for bound in functions})
