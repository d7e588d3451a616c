"""The cloud as flat arrays, which terms share: its weights, and the values of a function of it."""

import math
from typing import Any

from numba import types
from numba.extending import intrinsic

from fastcmv._compiler.frame import Frame, Shape, Slot, TileLoop
from fastcmv._compiler.function import UserFunction
from fastcmv._compiler.loops import tile_loop
from fastcmv._errors import ModelError
from fastcmv._kernels.order.masses import add_up
from fastcmv._kernels.rows import copy, fill
from fastcmv._kernels.weights import exponentiate, total_and_squares
from fastcmv._measure.particles import Particles, Worker, select_tile
from fastcmv._measure.planner import TermPlanner
from fastcmv._measure.term import Pass, require_finite
from fastcmv._numba.arrays import Floats, Floats1, Floats2
from fastcmv._numba.jit import inlined, kernel, viewing
from fastcmv._numba.structs import WORD, borrow_array
from fastcmv._numba.threads import chunk_range, parallel_for

_ROUNDING = 1e-13  # weights whose sum is this close to one are not worth a pass to rescale


class Weights(Pass):
    """The normalised weights, as one flat array."""

    values: Floats1  # they sum to one
    totals: Floats1  # by tile
    equal: bool


class Columns(Pass):
    """A function's results at every particle, or the state itself. All are finite."""

    loop: TileLoop | None
    values: Floats2  # (numbers, particles)


def flat_weights(planner: TermPlanner) -> Weights:
    """The run's one `Weights` pass, which is scheduled when a term first asks for it."""

    def make() -> Weights:
        values = planner.zeros(planner.particles.n)
        totals = planner.zeros(planner.particles.tiles)
        return planner.schedule(Weights, _run_weights, values=values, totals=totals)

    return planner.once(Weights, make)


def flat_columns(planner: TermPlanner, function: UserFunction | None) -> tuple[Columns, Shape]:
    """The columns of ``function``, and the shape of its result."""
    particles = planner.particles

    def make() -> tuple[Columns, Shape]:
        if function is None and particles.components == 1:
            view = planner.schedule(Columns, _view_state, values=planner.zeros(1, 0))
            return view, particles.shape
        # A Convolution's weight may call the particle `other`.
        bound = function and planner.bind(function, other=Slot("x", particles.shape))
        shape = bound.shape if bound else particles.shape
        loop = tile_loop((bound,), particles.tile_size) if bound else None
        planner.need_scratch(math.prod(shape))
        values = planner.zeros(math.prod(shape), particles.n)
        return planner.schedule(Columns, _run_columns, loop=loop, values=values), shape

    # Without its name, a function is equal in all the terms that were given it.
    return planner.once((Columns, function and function.renamed("")), make)


def one_column(planner: TermPlanner, function: UserFunction | None, argument: str) -> Columns:
    """As `flat_columns`, for a function that must give one number. ``argument`` is its name."""
    columns, shape = flat_columns(planner, function)
    if math.prod(shape) != 1:
        raise ModelError(
            f"{planner.label} needs one number for each particle, but has shape {shape}: "
            f"choose one, as in {argument}=lambda x: x[0]"
        )
    return columns


@intrinsic
def as_row(_: Any, tiles: Any, n: Any) -> Any:
    """Tiles of one row each lie end to end: view them with the shape (1, n)."""
    kind = types.Array(types.float64, 2, "C")

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(tiles)(context, builder, arguments[0]).data
        return borrow_array(context, builder, kind, data, [WORD(1), arguments[1]])

    return kind(tiles, types.int64), generate


@viewing
def unequal_weights(weights: Weights) -> Floats:
    """The weights as the order statistics take them: empty if they are equal."""
    return weights.values[: 0 if weights.equal else weights.values.size]


@inlined
def share_scope(frame: Frame, particles: Particles) -> None:
    """Let a pass's own frame read the run's scope, and report a failure as a worker does."""
    frame.scope = particles.scope
    frame.failure = particles.workers[0].failure


@viewing
def evaluate(columns: Columns, worker: Worker) -> Floats:
    """The function's results for the worker's tile, which may be another cloud's.

    They are a view of the worker's scratch or, if there is no function, of the state.
    """
    if not columns.loop:
        return worker.x
    rows = worker.scratch[: len(columns.values)]
    columns.loop(worker, rows)
    require_finite(rows, worker, columns.label)
    return rows


@kernel
def _view_state(task: Columns) -> None:
    """A scalar state is already one flat row, so point ``task.values`` at it and copy nothing."""
    task.values = as_row(task.particles.x, task.particles.n)


@kernel
def _fill_columns(part: int, parts: int, task: Columns) -> None:
    """Evaluate the function on this part's tiles, into ``task.values``."""
    particles = task.particles
    worker = particles.workers[part]
    for tile in range(*chunk_range(part, parts, len(particles.x))):
        select_tile(worker, particles, tile)
        rows = evaluate(task, worker)
        for i in range(len(rows)):
            copy(task.values[i, worker.first : worker.first + worker.lanes], rows[i])


@kernel
def _run_columns(task: Columns) -> None:
    parallel_for(_fill_columns, task.particles.threads, (task,))


@kernel
def fill_weights(part: int, parts: int, task: Weights) -> None:
    """Read this part's log-weights. Write ``task.values``, and each tile's sum of them."""
    particles = task.particles
    size = task.particles.x.shape[2]
    for tile in range(*chunk_range(part, parts, len(particles.x))):
        weights = task.values[tile * size : (tile + 1) * size]
        exponentiate(weights, particles.log_weights[tile * size :], particles.log_total)
        task.totals[tile] = total_and_squares(weights)[0]


@kernel
def _run_weights(task: Weights) -> None:
    """Bring ``task.values`` up to date. Equal weights are written only when they become equal."""
    particles = task.particles
    weights = task.values
    if not particles.equal:
        parallel_for(fill_weights, particles.threads, (task,))
        total = add_up(task.totals)
        if abs(total - 1) > _ROUNDING:  # a huge log_total has few digits after the point
            for i in range(weights.size):
                weights[i] /= total
    elif not task.equal:
        fill(weights, 1 / weights.size)
    task.equal = particles.equal
