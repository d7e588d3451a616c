"""The compiled functions of ``model.compile()``.

They reach the engine by address, so a user's loop compiles quickly, may be cached, and runs the
very machine code that `run_filter` does.
"""

import math
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic, overload

from fastcmv._data.steps import DOUBLE, MAX_STEPS, steps_in
from fastcmv._engine.run import Run
from fastcmv._kernels.rows import copy
from fastcmv._numba.arrays import Floats, Floats1
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import WORD, call

TIME, HEAD = 2, 3  # a state begins with the address of its run, its own address, and its time


class Handled(Run):
    step_to: int
    longest: float
    discrete: bool
    on_path: bool
    broken: bool
    head: Floats1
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
        return types.Tuple([Handled._numba_type_, types.int64])(state), generate
    return None


@inlined
def _run_of(state: Any) -> Handled:
    run, here = _addresses(state)
    if here != state["_home"]:
        raise ValueError("this is a copy of a state; pass the state itself as an argument")
    return run


@inlined
def _take_changes(run: Handled) -> None:
    params = run.particles.scope.params
    for i in range(params.size):
        if params[i] != run.seen_params[i]:
            if math.isnan(params[i]):
                raise ValueError("a parameter of the state is NaN")
            run.seen_params[i], run.stale = params[i], True
    for i in range(run.given_inputs.size):
        if math.isnan(run.given_inputs[i]):
            raise ValueError("an input of the state is NaN")
    copy(run.inputs[0], run.given_inputs)
    copy(run.inputs[1], run.given_inputs)


@kernel
def step_to(run: Handled) -> None:
    """Write a schedule of one row, which ends at ``edges[1]``, and walk it."""
    scope, end, data = run.particles.scope, run.edges[1], run.data[0]
    if run.broken:
        raise ValueError("an earlier step of this state failed; restart it")
    if not (scope.now < end < math.inf or (end == scope.now and not run.on_path)):
        raise ValueError("t must be finite and lie after the state's time")
    steps, whole = steps_in(scope.now, end, run.longest, DOUBLE)
    if run.discrete and not whole and end > scope.now:
        raise ValueError("a transition that does not name dt needs a whole number of steps")
    if scope.step + steps > MAX_STEPS:
        raise ValueError("a run can take at most 2^32 steps")
    for channel in range(data.size):
        if math.isinf(data[channel]):
            raise ValueError("y is infinite; NaN means missing")
        run.levels[0, channel] = data[channel] + (scope.latest[channel] if run.on_path else 0.0)
    _take_changes(run)
    run.edges[0], run.steps[0], run.segments[1] = scope.now, steps, end > scope.now
    run.row, run.segment, run.broken, scope.explains = 0, 0, True, False
    while run.row == 0:
        call(run.step, run)
    run.head[TIME], run.broken, scope.explains = end, False, True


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
    run, channels = _run_of(state), _as_channels(y)
    if len(channels) != run.data.shape[1]:
        raise ValueError("y must have one number for each channel; see compile(channels=)")
    for channel in range(len(channels)):
        run.data[0, channel] = channels[channel]
    run.edges[1] = t
    call(run.step_to, run)


@kernel(allocates=True)
def _states(run: Handled) -> Floats:
    tiles, size = run.particles.x, run.particles.x.shape[2]
    x = np.empty((run.particles.n, tiles.shape[1]))
    for i in range(len(x)):
        for component in range(x.shape[1]):
            x[i, component] = tiles[i // size, component, i % size]
    return x


def _shaped_like(x: Floats, mean: Any) -> Floats:
    raise NotImplementedError("only for compiled code")


@overload(_shaped_like, strict=False)
def _choose_shape(x: Any, mean: Any) -> Any:
    return (lambda x, mean: x.reshape(x.size)) if mean == types.float64 else (lambda x, mean: x)


@kernel(allocates=True)
def particles(state: Any) -> Floats:
    """A copy of the states, of shape (N,) or (N, d)."""
    return _shaped_like(_states(_run_of(state)), state["mean"])


@kernel(allocates=True)
def weights(state: Any) -> Floats:
    """A copy of the normalised weights."""
    cloud = _run_of(state).particles
    return np.exp(cloud.log_weights - cloud.log_total)


def _restart_in_python(address: int, seed: int) -> None:
    from fastcmv._runs.embed import restart_at

    restart_at(address, seed)


@numba.njit
def restart(state: Any, seed: int) -> None:
    """Go back to the start with a new initial cloud. This takes the GIL: `initial` is Python."""
    _run_of(state)
    address = state["_run"]
    with numba.objmode():
        _restart_in_python(address, seed)
