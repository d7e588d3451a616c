"""The engine's step, for users' own ``@njit`` loops.

The state that such a loop holds is a NumPy record over a run's own memory.
"""

import contextlib
import functools
import types
import weakref
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from fastcmv._compiler.frame import Bundle, Slot
from fastcmv._data.numbers import as_float, as_floats
from fastcmv._data.schedule import Schedule
from fastcmv._data.steps import longest_step
from fastcmv._engine.bound_model import DataLayout
from fastcmv._engine.diagnosis import kind_of_data
from fastcmv._engine.engine import Engine
from fastcmv._engine.options import Options, whole_number
from fastcmv._engine.run import (
    DEGENERATE,
    ESS,
    GUIDED,
    JITTERED,
    LOG_LIKELIHOOD,
    LOG_MASS,
    RESAMPLED,
    VALUES,
)
from fastcmv._errors import ModelError
from fastcmv._kernels.memory import Budget, require_room
from fastcmv._kernels.seeds import settle_seed
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats, aligned_zeros
from fastcmv._runs import embedded_step
from fastcmv._runs.embedded_step import HEAD, TIME, EmbeddedRun

_OWNERS: weakref.WeakValueDictionary[int, "_StateOwner"] = weakref.WeakValueDictionary()


_LINE = 8  # doubles in a cache line
_TABLE_LINES = {
    "ess": ESS,
    "resampled": RESAMPLED,
    "guided": GUIDED,
    "jittered": JITTERED,
    "degenerate": DEGENERATE,
    "log_mass": LOG_MASS,
    "log_likelihood": LOG_LIKELIHOOD,
}


class _StateOwner:
    """The Python side of a state, which `_OWNERS` finds by the address of its `EmbeddedRun`."""

    def __init__(self, compiled: "CompiledModel", n_particles: int, t0: float) -> None:
        inputs = compiled.inputs
        model = compiled.model.starting_with(inputs)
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
        run.data[:] = np.nan
        run.levels[:] = np.nan
        run.segments[1] = 0
        run.inputs[:] = self.embedded.given_inputs
        run.edges[0] = self._t0
        self.embedded.head[TIME] = self._t0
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


class State(np.void):  # type: ignore[misc]
    """Write ``params`` and ``inputs``. Read ``t``, ``mean``, ``var``, ``ess``, ``resampled``,
    ``guided``, ``jittered``, ``degenerate``, ``log_mass``, ``log_likelihood``, ``m`` and
    ``records``.
    """

    def __getattribute__(self, name: str) -> Any:
        if name in (np.void.__getattribute__(self, "dtype").names or ()):
            return self[name]  # before NumPy's methods, two of which are `mean` and `var`
        return np.void.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


class _OwnedMemory:
    """The base of every view of some states, and so what keeps their runs alive."""

    def __init__(self, memory: Floats, owners: list[_StateOwner]) -> None:
        self.__array_interface__ = memory.__array_interface__
        self._kept = memory, owners


Field = tuple[str, Any, int]  # a name, a format and the first word


@functools.cache  # Numba remembers every dtype object that it meets
def _record(fields: tuple[Field, ...], length: int | None = None) -> np.dtype:
    """Numba reads and writes such fields natively, whatever their names. ``length`` is in words."""
    names, formats, words = zip(*sorted(fields, key=lambda field: field[2]), strict=True)
    layout: Any = {"names": names, "formats": formats, "offsets": [8 * word for word in words]}
    if length:
        layout["itemsize"] = 8 * length
    return np.dtype((State, np.dtype(layout, align=True)))


def _field(name: str, slot: Slot, shift: int) -> Field:
    return name, ("f8", slot.shape) if slot.shape else "f8", slot.offset + shift


def _group(name: str, slots: Mapping[str, Slot] | Bundle, shift: int) -> list[Field]:
    """A record within the record, unless it would be empty."""
    named = zip(*slots, strict=True) if isinstance(slots, Bundle) else slots.items()
    shared = {key: slot for key, slot in named if not slot.varies}
    first = min((slot.offset for slot in shared.values()), default=0)
    fields = tuple(_field(key, slot, -first) for key, slot in shared.items())
    return [(name, _record(fields), first + shift)] if fields else []


def _moved(array: Floats, memory: Floats) -> Floats:
    memory[: array.size] = array
    return memory[: array.size]


def _state_array(owners: list[_StateOwner]) -> np.ndarray:
    """An array of records over the runs' own memory, which keeps their owners alive."""
    run = owners[0].engine.run
    bound = owners[0].engine.bound
    scope = run.particles.scope
    sizes = [HEAD, len(run.table), scope.params.size, run.inputs.shape[1], scope.values.size]
    table, params, inputs, values, end = np.cumsum(np.maximum(sizes, 1)).tolist()  # first words
    # Each on cache lines of its own, since threads write to neighbouring states.
    memory = aligned_zeros(len(owners), end + _LINE - end % _LINE)
    for owner, words in zip(owners, memory, strict=True):
        embedded = owner.embedded
        run = embedded.run
        scope = run.particles.scope
        words[:TIME].view(np.int64)[:] = embedded._address, words.ctypes.data
        embedded.head = words[:table]
        run.table = words[table:params].reshape(-1, 1)
        scope.params = _moved(scope.params, words[params:])
        embedded.given_inputs = _moved(run.inputs[0], words[inputs:])
        embedded.seen_params = np.zeros(scope.params.size)
        scope.values = words[values:end]

    in_table = table + VALUES - bound.n_measured
    fields = (
        ("_run", "i8", 0),
        ("_home", "i8", 1),
        ("t", "f8", TIME),
        *((name, "f8", table + line) for name, line in _TABLE_LINES.items()),
        _field("mean", bound.mean, in_table),
        _field("var", bound.var, in_table),
        *_group("records", bound.records, in_table),
        *_group("params", bound.params, params),
        *_group("inputs", bound.inputs, inputs),
        *_group("m", bound.terms.measure, values),
        # Else Numba would take a state for a subtype of one with fewer fields, and warn.
        ("_end", "i8", memory.shape[1] - 1),
    )
    owned = np.asarray(_OwnedMemory(memory, owners))
    return np.ndarray(len(owners), _record(fields, memory.shape[1]), owned)


class CompiledModel(types.ModuleType):
    """What ``model.compile()`` gives. Numba takes it for a module, so it may be a global.

    `start` makes a state, and `start_many` an array of them. ``step``, ``particles``, ``weights``
    and ``restart`` are callable from Python and from ``@njit`` code.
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
        return self.start_many(n_particles, [seed], t0=t0)[0]

    def start_many(self, n_particles: int, seeds: Any, *, t0: float = 0.0) -> np.ndarray:
        """An array with a state for each of ``seeds``, which a ``prange`` may step side by side."""
        if not isinstance(seeds, Collection) or not len(seeds):
            raise ValueError(f"seeds must be a list or range with one for each state: {seeds!r}")
        t0 = as_float(t0, "t0")
        budget = Budget()
        with budget:
            owners = [_StateOwner(self, n_particles, t0)]
            require_room((len(seeds) - 1) * budget.bytes / 8, f"a set of {len(seeds)} states")
            owners += [_StateOwner(self, n_particles, t0) for _ in range(len(seeds) - 1)]
        states = _state_array(owners)
        for owner, seed in zip(owners, seeds, strict=True):
            owner.restart(seed)
        return states

    @contextlib.contextmanager
    def threads(self, state: State) -> Iterator[None]:
        """Within this block the state's steps use all the cores. Not for use around a prange."""
        engine = _OWNERS[int(state["_run"])].engine
        with engine.threads():
            yield

    def __repr__(self) -> str:
        return f"compiled {self.model!r}"
