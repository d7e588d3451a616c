"""The engine's step, for users' own ``@njit`` loops."""

import contextlib
import types
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastcmv._data.numbers import as_float, as_floats
from fastcmv._data.schedule import Schedule
from fastcmv._data.steps import longest_step
from fastcmv._engine.bound_model import DataLayout
from fastcmv._engine.diagnosis import kind_of_data
from fastcmv._engine.engine import Engine
from fastcmv._engine.options import Options, whole_number
from fastcmv._errors import ModelError
from fastcmv._kernels.seeds import settle_seed
from fastcmv._model import Model
from fastcmv._runs import embedded_step
from fastcmv._runs.embedded_step import EmbeddedRun
from fastcmv._runs.state_view import State, state_view

_OWNERS: weakref.WeakValueDictionary[int, "_StateOwner"] = weakref.WeakValueDictionary()


class _StateOwner:
    """The Python side of a state, which `_OWNERS` finds by the address of its `EmbeddedRun`."""

    def __init__(self, compiled: "CompiledModel", n_particles: int, t0: float) -> None:
        model = compiled.model
        inputs = compiled.inputs
        options = Options.checked(model, n_particles, **compiled.options)
        kind = compiled.kind
        longest = longest_step(options.dt, kind, model.discrete)
        observed = (compiled.channels,) if compiled.channels else None
        layout = DataLayout(kind, observed, {name: value.shape for name, value in inputs.items()})
        self._t0 = t0
        self.engine = Engine(model, options, layout, 0)
        self.embedded = EmbeddedRun(
            run=self.engine.run,
            step_to=embedded_step.step_to,
            longest_step=longest,
            discrete=model.discrete,
            on_path=kind == "path",
        )
        missing = np.full((1, self.engine.bound.channels), np.nan)
        schedule = Schedule(
            times=np.zeros(1),
            index=None,
            data=missing,
            levels=missing.copy(),
            edges=np.zeros(2),
            steps=np.array([1 if options.dt is None else 2]),  # 2 makes room for substeps
            segments=np.array([0, 1]),
            inputs=np.tile(np.concatenate([(), *map(np.ravel, inputs.values())]), (2, 1)),
        )
        self.engine.load(schedule)
        _OWNERS[self.embedded._address] = self

    def restart(self, seed: int | None) -> None:
        """Draw the initial cloud, with the parameters as they now are, and take its row."""
        engine = self.engine
        run = engine.run
        run.data[:] = run.levels[:] = np.nan
        run.segments[1] = 0
        run.inputs[:] = self.embedded.given_inputs
        run.edges[0] = self.embedded.head[embedded_step.TIME] = self._t0
        engine.restart(engine.model.with_params(**self._params()), settle_seed(seed))
        self.embedded.broken = False
        if self.embedded.on_path:
            engine.walk(False)
        else:
            self._look_before_the_first_sample()

    def _params(self) -> dict[str, Any]:
        values = self.engine.scope.params
        slots = zip(*self.engine.bound.params, strict=True)
        return {
            name: values[slot.offset :][: slot.size].reshape(slot.shape) for name, slot in slots
        }

    def _look_before_the_first_sample(self) -> None:
        """Take a row that changes nothing, since the run's real first row is still to come."""
        run = self.engine.run
        least_ess = run.least_ess
        accumulators = run.accumulators
        run.least_ess = 0.0
        run.accumulators = accumulators[:0]
        self.engine.walk(False)
        run.least_ess = least_ess
        run.accumulators = accumulators
        self.engine.scope.row = 0


def restart_at(address: int, seed: int | None) -> None:
    _OWNERS[address].restart(seed)


class CompiledModel(types.ModuleType):
    """What ``model.compile()`` gives. Numba takes it for a module, so it may be a global.

    `start` makes a state. ``step``, ``particles``, ``weights`` and ``restart`` are callable from
    Python and from ``@njit`` code.
    """

    def __init__(
        self,
        model: Model,
        *,
        inputs: Any = None,
        channels: int | None = None,
        kind: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__("fastcmv.compiled")
        if model.reset and not model.has("log_density", "sensor"):
            raise ModelError("reset needs samples, and so a log_density or a sensor")
        self.kind = kind_of_data(model, kind)
        Options.checked(model, 1, **options)
        self.model = model
        self.options = options
        self.inputs = {k: as_floats(v, f"inputs[{k!r}]") for k, v in dict(inputs or {}).items()}
        self.channels = channels and whole_number(channels, "channels")
        self.step = embedded_step.step
        self.restart = embedded_step.restart
        self.particles = embedded_step.particles
        self.weights = embedded_step.weights

    def start(self, n_particles: int, *, seed: int | None = None, t0: float = 0.0) -> State:
        """A state that holds the initial law at ``t0``."""
        owner = _StateOwner(self, n_particles, as_float(t0, "t0"))
        state = state_view(owner.embedded, owner.engine.bound, owner)
        owner.restart(seed)
        return state

    @contextlib.contextmanager
    def threads(self, state: State) -> Iterator[None]:
        """Within this block the state's steps use all the cores. Not for use around a prange."""
        engine = _OWNERS[int(state["_run"])].engine
        with engine.threads():
            yield

    def __repr__(self) -> str:
        return f"compiled {self.model!r}"
