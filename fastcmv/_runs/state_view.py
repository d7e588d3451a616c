"""The state that users' own loops hold: a NumPy record over a run's own memory.

Numba reads and writes a record's fields natively, whatever their names.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastcmv._compiler.frame import Bundle, Slot
from fastcmv._engine.bound_model import BoundModel
from fastcmv._engine.run import ESS, LOG_LIKELIHOOD, LOG_MASS, RESAMPLED, VALUES
from fastcmv._numba.arrays import Floats
from fastcmv._runs.embedded_step import HEAD, TIME, EmbeddedRun

_LINES = {
    "ess": ESS,
    "resampled": RESAMPLED,
    "log_mass": LOG_MASS,
    "log_likelihood": LOG_LIKELIHOOD,
}


class State(np.void):  # type: ignore[misc]
    """Write ``params`` and ``inputs``. Read ``t``, ``mean``, ``var``, ``ess``, ``resampled``,
    ``log_mass``, ``log_likelihood``, ``m`` and ``records``.
    """

    def __getattribute__(self, name: str) -> Any:
        if name in (np.void.__getattribute__(self, "dtype").names or ()):
            return self[name]  # before NumPy's methods, two of which are `mean` and `var`
        return np.void.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


class _Memory(np.ndarray):
    owner: Any


Field = tuple[str, Any, int]  # a name, a format and the first word


@functools.cache  # Numba remembers every dtype object that it meets
def _record(fields: tuple[Field, ...]) -> np.dtype:
    names, formats, words = zip(*sorted(fields, key=lambda field: field[2]), strict=True)
    layout: Any = {"names": names, "formats": formats, "offsets": [8 * word for word in words]}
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


def state_view(embedded: EmbeddedRun, bound: BoundModel, owner: Any) -> State:
    """Point the run's arrays into one record, which keeps ``owner`` alive."""
    run = embedded.run
    scope = run.particles.scope
    sizes = [HEAD, len(run.table), scope.params.size, run.inputs.shape[1], scope.values.size]
    # Where each part begins.
    table, params, inputs, values, end = np.cumsum(np.maximum(sizes, 1)).tolist()
    words = np.zeros(end)
    words[:TIME].view(np.int64)[:] = embedded._address, words.ctypes.data
    embedded.head = words[:table]
    run.table = words[table:params].reshape(-1, 1)
    scope.params = _moved(scope.params, words[params:])
    embedded.given_inputs = _moved(run.inputs[0], words[inputs:])
    embedded.seen_params = np.zeros(scope.params.size)
    scope.values = words[values:]

    in_table = table + VALUES - bound.n_measured
    fields = (
        ("_run", "i8", 0),
        ("_home", "i8", 1),
        ("t", "f8", TIME),
        *((name, "f8", table + line) for name, line in _LINES.items()),
        _field("mean", bound.mean, in_table),
        _field("var", bound.var, in_table),
        *_group("records", bound.records, in_table),
        *_group("params", bound.params, params),
        *_group("inputs", bound.inputs, inputs),
        *_group("m", bound.terms.measure, values),
    )
    memory = _Memory((1,), _record(fields), words)
    memory.owner = owner
    return memory[0]
