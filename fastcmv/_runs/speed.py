"""Why is this model slow?"""

from typing import Any

from fastcmv._compiler.report import Verdict, verdict
from fastcmv._data.observations import Observations
from fastcmv._engine.engine import Engine, schedule_data
from fastcmv._engine.options import Options
from fastcmv._model import Model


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
    checked = Options.checked(model, 1, **options)
    engine = Engine(model, checked, schedule_data(model, observations, checked, inputs).layout, 0)
    tile = engine.particles.tile_size
    return SpeedReport(
        {each.function.name: verdict(each, tile) for each in engine.bound.functions()}
    )
