"""The engine's step, for users' own ``@njit`` loops."""

import contextlib
import types
import weakref
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from fastcmv._data.numbers import as_float, as_floats
from fastcmv._data.schedule import Schedule
from fastcmv._data.steps import longest_step
from fastcmv._engine.build import Builder
from fastcmv._engine.cloud import draw_particles
from fastcmv._engine.engine import Engine
from fastcmv._engine.options import Options, whole_number
from fastcmv._errors import ModelError
from fastcmv._kernels.seeds import settle_seed
from fastcmv._model import Model
from fastcmv._numba.structs import address_of
from fastcmv._runs import embedded_step as by_hand
from fastcmv._runs.embedded_step import Handled
from fastcmv._runs.state_view import State, move_into_record

_SESSIONS: weakref.WeakValueDictionary[int, "_Session"] = weakref.WeakValueDictionary()


class _Session:
    """An engine with a schedule of one row, which each step rewrites."""

    def __init__(self, compiled: "CompiledModel", n_particles: int, t0: float) -> None:
        model, inputs, self._t0 = compiled.model, compiled.inputs, t0
        options = Options.checked(model, n_particles, **compiled.options)
        kind = "samples" if model.has("log_density") else "path"
        dt = longest_step(options.dt, kind, model.discrete)
        particles = draw_particles(model, options.n_particles, 0)
        builder = Builder(model, particles, options, {k: v.shape for k, v in inputs.items()})
        observed = (compiled.channels,) if compiled.channels else builder.observed_shape()
        self.engine = Engine(builder, kind, observed, 0, 0, Handled)
        self.run = run = cast(Handled, self.engine.run)
        run.longest, run.discrete, run.on_path = dt, model.discrete, kind == "path"
        run.step_to = address_of(by_hand.step_to, Handled._numba_type_)
        missing = np.full((1, self.engine.scope.latest.size), np.nan)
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
        _SESSIONS[run._address] = self

    def restart(self, seed: int | None) -> None:
        """Draw the initial cloud, with the parameters as they now are, and take its row."""
        engine, run, params = self.engine, self.run, self.engine.scope.params
        slots = zip(*engine.builder.params, strict=True)
        values = {k: params[s.offset :][: s.size].reshape(s.shape) for k, s in slots}
        engine.restart(engine.builder.model.with_params(**values), settle_seed(seed))
        run.data[:], run.segments[1], run.inputs[:] = np.nan, 0, run.given_inputs
        run.levels[:], run.row, run.segment, run.substep, run.broken = np.nan, 0, 0, 0, False
        engine.scope.now = run.head[by_hand.TIME] = self._t0
        least_ess, reset = run.least_ess, run.reset
        if not run.on_path:  # the first sample's row is still to come
            run.least_ess, run.reset = 0.0, reset[:0]
        engine.walk(False)
        run.least_ess, run.reset, engine.scope.row = least_ess, reset, run.on_path


def restart_at(address: int, seed: int | None) -> None:
    _SESSIONS[address].restart(seed)


class CompiledModel(types.ModuleType):
    """What ``model.compile()`` gives. Numba takes it for a module, so it may be a global.

    `start` makes a state. ``step``, ``particles``, ``weights`` and ``restart`` are callable from
    Python and from ``@njit`` code.
    """

    def __init__(
        self, model: Model, *, inputs: Any = None, channels: int | None = None, **options: Any
    ) -> None:
        super().__init__("fastcmv.compiled")
        if model.reset and not model.has("log_density"):
            raise ModelError("reset needs samples, and so a log_density")
        Options.checked(model, 1, **options)
        self.model, self.options = model, options
        self.inputs = {k: as_floats(v, f"inputs[{k!r}]") for k, v in dict(inputs or {}).items()}
        self.channels = channels and whole_number(channels, "channels")
        self.step, self.restart = by_hand.step, by_hand.restart
        self.particles, self.weights = by_hand.particles, by_hand.weights

    def start(self, n_particles: int, *, seed: int | None = None, t0: float = 0.0) -> State:
        """A state that holds the initial law at ``t0``."""
        session = _Session(self, n_particles, as_float(t0, "t0"))
        state = move_into_record(session.run, session.engine.builder, session)
        session.restart(seed)
        return state

    @contextlib.contextmanager
    def threads(self, state: State) -> Iterator[None]:
        """Within this block the state's steps use all the cores. Not for use around a prange."""
        engine = _SESSIONS[int(state["_run"])].engine
        with engine.threads():
            yield

    def __repr__(self) -> str:
        return f"compiled {self.model!r}"
