"""The compiled functions of ``model.compile()``.

They reach the engine by address, so a user's loop compiles quickly, may be cached, and runs the
very machine code that `run_filter` does.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic, overload

from fastcmv._data.steps import DOUBLE, MAX_STEPS, steps_in
from fastcmv._engine.run import LOG_LIKELIHOOD, VALUES, Run
from fastcmv._engine.step import rewind, step as engine_step
from fastcmv._kernels.rows import copy
from fastcmv._measure.particles import copy_from_tiles
from fastcmv._numba.arrays import Floats, Floats1
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.procedures import WORD
from fastcmv._numba.structs import Struct

# A state begins with a head of three words: the address of its run, its own address, and its time.
TIME = 2
HEAD = 3


class EmbeddedRun(Struct):
    """A run with a schedule of one row, which each step rewrites."""

    run: Run
    step_to: Callable[["EmbeddedRun"], None]
    longest_step: float
    discrete: bool
    on_path: bool
    broken: bool  # a step has failed
    head: Floats1  # of the state
    given_inputs: Floats1
    seen_params: Floats1  # as of the last step


@intrinsic
def _addresses(_: Any, state: Any) -> Any:
    """A state's run, and where the state itself lies."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = WORD.as_pointer()
        run = builder.load(builder.bitcast(arguments[0], pointer.as_pointer()))
        here = builder.ptrtoint(arguments[0], WORD)
        return context.make_tuple(builder, signature.return_type, [run, here])

    if isinstance(state, types.Record) and "_run" in state.fields:
        return types.Tuple([EmbeddedRun._numba_type_, types.int64])(state), generate
    return None


@inlined
def _embedded_run(state: Any) -> EmbeddedRun:
    embedded, here = _addresses(state)
    if here != state["_home"]:
        raise ValueError("this is a copy of a state; pass the original, or start_many's array")
    return embedded


@inlined
def _take_changes(embedded: EmbeddedRun) -> None:
    """Check the parameters and inputs that the user may have written since the last step."""
    run = embedded.run
    params = run.particles.scope.params
    for i in range(params.size):
        if params[i] != embedded.seen_params[i]:
            if math.isnan(params[i]):
                raise ValueError("a parameter of the state is NaN")
            embedded.seen_params[i] = params[i]
            run.stale = True
    for i in range(embedded.given_inputs.size):
        if math.isnan(embedded.given_inputs[i]):
            raise ValueError("an input of the state is NaN")
    copy(run.inputs[0], embedded.given_inputs)
    copy(run.inputs[1], embedded.given_inputs)


@kernel
def step_to(embedded: EmbeddedRun) -> None:
    """Finish the schedule of one row, which ends at ``edges[1]``, and walk it."""
    run = embedded.run
    scope = run.particles.scope
    end = run.edges[1]
    if embedded.broken:
        raise ValueError("an earlier step of this state failed; restart it")
    if not (scope.now < end < math.inf or (end == scope.now and not embedded.on_path)):
        raise ValueError("t must be finite and lie after the state's time")
    steps, whole = steps_in(scope.now, end, embedded.longest_step, DOUBLE)
    if embedded.discrete and not whole and end > scope.now:
        raise ValueError("a transition that does not name dt needs a whole number of steps")
    if scope.step + steps > MAX_STEPS:
        raise ValueError("a run can take at most 2^32 steps")
    for channel in range(run.data.shape[1]):
        if math.isinf(run.data[0, channel]):
            raise ValueError("y is infinite; NaN means missing")
        before = scope.latest[channel] if embedded.on_path else 0.0
        run.levels[0, channel] = run.data[0, channel] + before
    _take_changes(embedded)
    run.edges[0] = scope.now
    run.steps[0] = steps
    run.segments[1] = end > scope.now
    rewind(run)

    # Unless the steps get to their end. A prange may swallow the error, so it shows in the row too.
    embedded.broken = True
    run.table[LOG_LIKELIHOOD, 0] = math.nan
    for line in range(VALUES, len(run.table)):
        run.table[line, 0] = math.nan
    scope.explains = False  # no Python stands between this and the user's own loop
    while run.row == 0:
        engine_step(run)
    scope.explains = True
    embedded.broken = False
    embedded.head[TIME] = end


def _as_channels(y: Any) -> Any:
    raise NotImplementedError("only for compiled code")


@overload(_as_channels, strict=False)
def _choose_channels(y: Any) -> Any:
    return (lambda y: (y,)) if isinstance(y, types.Number | types.Boolean) else (lambda y: y)


@kernel(allocates=True)
def step(state: Any, t: float, y: Any) -> None:
    """Move to time ``t`` and take in ``y``: the increment of Y since the last step, or the sample.

    ``y`` is a number, or a tuple or array with one for each channel. NaN means missing.
    """
    embedded = _embedded_run(state)
    run = embedded.run
    channels = _as_channels(y)
    if len(channels) != run.data.shape[1]:
        raise ValueError("y must have one number for each channel; see compile(channels=)")
    for channel in range(len(channels)):
        run.data[0, channel] = channels[channel]
    run.edges[1] = t
    embedded.step_to(embedded)


def _shaped_like(x: Floats, mean: Any) -> Floats:
    raise NotImplementedError("only for compiled code")


@overload(_shaped_like, strict=False)
def _choose_shape(x: Any, mean: Any) -> Any:
    return (lambda x, mean: x.reshape(x.size)) if mean == types.float64 else (lambda x, mean: x)


@kernel(allocates=True)
def particles(state: Any) -> Floats:
    """A copy of the states, of shape (N,) or (N, d)."""
    cloud = _embedded_run(state).run.particles
    x = np.empty((cloud.n, cloud.x.shape[1]))
    copy_from_tiles(cloud.x, np.int64(0), x)
    return _shaped_like(x, state["mean"])


@kernel(allocates=True)
def weights(state: Any) -> Floats:
    """A copy of the normalised weights."""
    cloud = _embedded_run(state).run.particles
    return np.exp(cloud.log_weights - cloud.log_total)


def _restart_in_python(address: int, seed: int) -> None:
    from fastcmv._runs.embed import restart_at

    restart_at(address, seed)


@numba.njit
def restart(state: Any, seed: int) -> None:
    """Go back to the start with a new initial cloud. This takes the GIL: `initial` is Python."""
    _embedded_run(state)
    address = state["_run"]
    with numba.objmode():
        _restart_in_python(address, seed)
