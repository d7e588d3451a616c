"""The compiled part of a simulation: one true particle that makes the data, beside its filter.

The truth is a run of its own that sees no data, so it moves under the real-world measure. On a path
it has a row for every step, and several of those may make one row of the data.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from fastcmv._compiler.frame import TileLoop
from fastcmv._engine.coefficients import assign_value
from fastcmv._engine.methods.sensor import sample_loop
from fastcmv._engine.noise import draw_normals
from fastcmv._engine.parts import RunParts
from fastcmv._engine.path_noise import noise_factor
from fastcmv._engine.run import Run
from fastcmv._engine.step import lend_terms
from fastcmv._engine.updates.cells import (
    GROUP,
    CellGroups,
    clear_shift,
    evaluate_group,
    noise_variance,
)
from fastcmv._kernels.random import Purpose, fill_normals, whole_blocks
from fastcmv._kernels.rows import copy, copy_rows, fill
from fastcmv._measure.particles import Worker, select_tile
from fastcmv._numba.arrays import Floats, Floats1, Floats2, Floats3, Integers1, aligned_zeros
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Struct
from fastcmv._runs.batch import Batch, start_run


class Emitter(Struct):
    """Makes a run the truth: it writes observations where a filter would read them."""

    data: Floats2  # as in the filter's schedule
    levels: Floats2
    data_rows: Integers1  # for each of the truth's rows, that of the data to which it adds
    totals: Floats1  # the change of Y since the data's last row
    increment: Floats1  # scratch
    sample: TileLoop | None
    cells: CellGroups
    normals: Floats1  # for the cells
    work: Floats1

    def plug_in(self, parts: RunParts) -> None:
        bound = parts.bound
        self.totals, self.increment = np.zeros((2, bound.channels))
        if bound.kind == "samples":
            finish_rows_apart(parts)
            self.sample = sample_loop(parts)
            parts.before_step.append(functools.partial(_emit_sample, self))
        elif parts.cells:
            self.cells = parts.cells
            self.normals = aligned_zeros(whole_blocks(bound.channels))
            self.work = aligned_zeros(self.normals.size // 2)
            parts.update_before_move = functools.partial(_emit_totals, self)
        else:
            parts.after_move.append(functools.partial(_emit_increment, self))


def finish_rows_apart(parts: RunParts) -> None:
    """On samples the truth and its filter both do, so that they stay in step."""
    parts.finishes_rows_apart = True


@kernel
def _emit_increment(emitter: Emitter, truth: Run, worker: Worker) -> None:
    """ΔY = sensor Δ + D ΔB, with the very normals that drive the truth's common noise."""
    path = truth.path
    scope = worker.scope
    increment = emitter.increment
    blocks, height, width = path.gain.shape
    for channel in range(increment.size):
        assign_value(increment[channel : channel + 1], 0.0, scope.dt, path.sensor, channel, worker)
    for source in range(blocks * width):
        block, j = divmod(source, width)
        draw_normals(worker.noise, worker, Purpose.UNSEEN.value, scope.step, source)
        for i in range(height):
            scale = noise_factor(path, block)[i, j] * math.sqrt(scope.dt)
            increment[block * height + i] += scale * worker.noise[0]
    for channel in range(increment.size):
        _add_to_data(emitter, truth, channel, increment[channel])


@inlined
def _ends_data_row(emitter: Emitter, row: int) -> bool:
    rows = emitter.data_rows
    return row + 1 == rows.size or rows[row + 1] != rows[row]


@inlined
def _add_to_data(emitter: Emitter, truth: Run, channel: int, increment: float) -> None:
    """The truth's ``y`` changes only at the rows of the data, as a filter's does."""
    emitter.totals[channel] += increment
    if _ends_data_row(emitter, truth.row):
        row = emitter.data_rows[truth.row]
        level = truth.particles.scope.latest[channel] + emitter.totals[channel]
        emitter.data[row, channel] = emitter.totals[channel]
        emitter.levels[row, channel] = level
        truth.levels[truth.row, channel] = level
        emitter.totals[channel] = 0.0


@kernel
def _emit_totals(emitter: Emitter, truth: Run, worker: Worker) -> None:
    """The total of each cell. The truth sees no data, so each cell's place is its number."""
    cells = emitter.cells
    scope = worker.scope
    values = cells.values[worker.number]
    shift = cells.shift[worker.number]
    d = len(shift)
    fill_normals(emitter.normals, emitter.work, scope.key, Purpose.UNSEEN.value, scope.step, 0, 0)
    clear_shift(cells, worker)
    for cell in range(cells.masses.size):
        i = cell % GROUP
        if i == 0:
            evaluate_group(cells, worker, cell)
        z = emitter.normals[cell]
        variance = noise_variance(cells, truth.path, cell)
        total = values[i, 0] * cells.masses[cell] * scope.dt + math.sqrt(variance) * z
        _add_to_data(emitter, truth, cell, total)
        for component in range(d):
            shift[component, 0] += values[GROUP + i * d + component, 0] * cells.root[cell] * z


@kernel
def _emit_sample(emitter: Emitter, truth: Run) -> None:
    if truth.ends_row and emitter.sample:
        worker = truth.particles.workers[0]
        select_tile(worker, truth.particles, 0)
        emitter.sample(worker, worker.scratch)
        for channel in range(emitter.data.shape[1]):
            emitter.data[truth.row, channel] = worker.scratch[channel, 0]
            emitter.levels[truth.row, channel] = worker.scratch[channel, 0]
            truth.levels[truth.row, channel] = worker.scratch[channel, 0]


class GapStart(Struct):
    """A filter as it stood at the start of a gap, which it first crosses without the gap's data."""

    x: Floats3
    attached: Floats3
    memory: Floats1
    segment: int
    step: int
    now: float


@inlined
def _copy_tiles(tiles: Floats, source: Floats) -> None:
    copy(tiles.reshape(tiles.size), source.reshape(source.size))


@inlined
def _remember_gap_start(start: GapStart, run: Run) -> None:
    _copy_tiles(start.x, run.particles.x)
    _copy_tiles(start.attached, run.particles.attached)
    copy(start.memory, run.memory)
    start.segment = run.segment
    start.step = run.particles.scope.step
    start.now = run.particles.scope.now


@inlined
def _return_to_gap_start(start: GapStart, run: Run) -> None:
    """The weights have not changed, since the filter never took the gap's last step."""
    _copy_tiles(run.particles.x, start.x)
    _copy_tiles(run.particles.attached, start.attached)
    copy(run.memory, start.memory)
    run.segment = start.segment
    run.substep = 0
    run.particles.scope.step = start.step
    run.particles.scope.now = start.now
    run.stale = True


class Paths(Struct):
    """Truths that are simulated one after another. Arrays have a leading axis of them."""

    emitter: Emitter
    truths: Batch
    filters: Batch
    step: Callable[[Run], None]  # a field, so that the loops here do not compile it again
    step_with_filter: Callable[["Paths"], None] | None  # for a model that reads the filter
    data: Floats3
    count: int
    done: int

    on_samples: bool
    in_truth: bool  # whose step is running
    rows_due: int  # those of the data that are complete, which the filter must catch up with
    is_blind: bool  # the filter is inside a gap whose data are still being made
    gap_start: GapStart


@kernel
def step_with_filter(paths: Paths) -> None:
    """One step of the truth, with the terms that a filter of its data has at that time."""
    truth = paths.truths.run
    lender = paths.filters.run
    if lender.row < paths.rows_due:
        paths.step(lender)
        return
    lend_terms(lender, truth)
    paths.in_truth = True
    paths.step(truth)
    paths.in_truth = False
    if paths.on_samples:
        paths.step(lender)
    elif truth.ends_row and _ends_data_row(paths.emitter, truth.row - 1):
        if paths.is_blind:
            _return_to_gap_start(paths.gap_start, lender)
        paths.is_blind = False
        paths.rows_due += 1
    elif truth.ends_row:
        if not paths.is_blind:
            _remember_gap_start(paths.gap_start, lender)
        paths.is_blind = True
        paths.step(lender)


@kernel
def start_path(paths: Paths) -> None:
    """Begin the next path, from the states and the key that the batches hold for it."""
    start_run(paths.truths, paths.done)
    if paths.step_with_filter:
        start_run(paths.filters, paths.done)
    data = paths.emitter.data
    fill(data.reshape(data.size), math.nan)
    paths.rows_due = 0


@kernel
def advance_paths(paths: Paths, steps: int) -> int:
    """Take at most so many steps, and return the number of paths that are left."""
    truth = paths.truths.run
    lender = paths.filters.run
    truth.particles.threads = min(lender.particles.threads, len(truth.particles.workers))
    for _ in range(steps):
        if paths.step_with_filter:
            paths.step_with_filter(paths)
        else:
            paths.step(truth)
        if truth.row == len(truth.data) and lender.row == len(lender.data):
            _keep_path(paths)
            paths.done += 1
            if paths.done == paths.count:
                break
            start_path(paths)
    return paths.count - paths.done


@inlined
def _keep_path(paths: Paths) -> None:
    for batch in (paths.truths, paths.filters):
        copy_rows(batch.tables[paths.done], batch.run.table, len(batch.run.data))
    copy_rows(paths.data[paths.done], paths.emitter.data, paths.data.shape[2])
