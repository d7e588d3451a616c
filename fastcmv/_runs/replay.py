"""The same data, filtered many times with other seeds and parameters."""

from typing import Any, NamedTuple

from fastcmv._data.clock import Clock
from fastcmv._data.inputs import Inputs
from fastcmv._data.observations import Observations
from fastcmv._data.schedule import Schedule, plan
from fastcmv._engine.cloud import draw_particles
from fastcmv._engine.engine import Engine, require_pairing
from fastcmv._engine.options import Options
from fastcmv._model import Model


class Plan(NamedTuple):
    schedule: Schedule
    clock: Clock

    @property
    def layout(self) -> Any:
        """All that an engine assumes of its data."""
        clock, inputs = self.clock, tuple(self.clock.input_shapes.items())
        return clock.kind, clock.flat, clock.n_channels, clock.columns, inputs


def plan_run(model: Model, observations: Observations, options: Options, inputs: Any) -> Plan:
    """For a whole run on data that the model can use."""
    if isinstance(observations, Observations):
        require_pairing(model, observations)
    parsed = Inputs.of(inputs)
    return Plan(*plan(observations, None, dt=options.dt, discrete=model.discrete, inputs=parsed))


class Replay:
    """Plans, compiles and allocates once. Each run has the bits that `run_filter` would give.

    Compiled code holds no GIL, so Python threads can each drive a Replay of their own.
    """

    def __init__(
        self, model: Model, observations: Observations, options: Options, inputs: Any = None
    ) -> None:
        self.schedule, self.clock = plan_run(model, observations, options, inputs)
        particles = draw_particles(model, options.n_particles, 0)
        self.engine = Engine.of(model, particles, options, self.clock, 0, 0)

    def start(self, model: Model, seed: int) -> Engine:
        """The engine at the first row, ready to `walk`. ``model`` may differ in its values only."""
        self.engine.restart(model, seed)
        self.engine.load(self.schedule)
        return self.engine
