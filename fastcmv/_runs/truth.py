"""The compiled part of a simulation: one true particle that makes the data, beside its filter.

The truth is a run of its own that sees no data, so it moves under the real-world measure.
"""

import functools
import math

from fastcmv._compiler.frame import TileLoop
from fastcmv._engine.cells import GROUP, CellGroups, clear_shift, evaluate_group, noise_variance
from fastcmv._engine.coefficients import assign_value
from fastcmv._engine.methods.sensor import sample_loop
from fastcmv._engine.noise import draw_normals
from fastcmv._engine.parts import RunParts
from fastcmv._engine.path_noise import noise_factor
from fastcmv._engine.run import Run
from fastcmv._engine.step import refresh_terms, run_tasks, step
from fastcmv._kernels.random import Purpose, fill_normals, whole_blocks
from fastcmv._kernels.rows import copy
from fastcmv._measure.particles import Worker, select_tile
from fastcmv._numba.arrays import Floats1, Floats2, aligned_zeros
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Struct


class Emitter(Struct):
    """Makes a run the truth: it writes observations where a filter would read them."""

    data: Floats2  # a row for each of the schedule's
    sample: TileLoop | None
    cells: CellGroups
    normals: Floats1  # for the cells
    work: Floats1

    def plug_in(self, parts: RunParts) -> None:
        bound = parts.bound
        finish_rows_apart(parts)
        if bound.kind == "samples":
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
    """The truth and its filter both do, so that they stay in step."""
    parts.finishes_rows_apart = True


@kernel
def _emit_increment(emitter: Emitter, truth: Run, worker: Worker) -> None:
    """ΔY = sensor Δ + D ΔB, with the very normals that drive the truth's common noise."""
    path = truth.path
    scope = worker.scope
    increment = emitter.data[truth.row]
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
        truth.levels[truth.row, channel] = scope.latest[channel] + increment[channel]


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
        emitter.data[truth.row, cell] = total
        truth.levels[truth.row, cell] = scope.latest[cell] + total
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
            truth.levels[truth.row, channel] = worker.scratch[channel, 0]


@inlined
def lend_terms(lender: Run, borrower: Run) -> None:
    """Give another cloud the measure terms of this one."""
    run_tasks(lender.before_terms, lender)
    run_tasks(borrower.before_terms, borrower)
    refresh_terms(lender)
    copy(borrower.particles.scope.values[: lender.n_measured], lender.particles.scope.values)
    for i in range(len(lender.each_step.probes)):
        lender.each_step.probes[i](borrower.particles)


class TruthAndFilter(Struct):
    """For a model that reads the measure, so that neither can run ahead of the other."""

    truth: Run
    filter: Run
    in_truth: bool  # whose step is running


@kernel
def advance_together(both: TruthAndFilter, steps: int) -> int:
    """As `advance`."""
    truth = both.truth
    for _ in range(steps):
        if truth.row == len(truth.data):
            break
        lend_terms(both.filter, truth)
        both.in_truth = True
        step(truth)
        both.in_truth = False
        step(both.filter)
    return len(truth.data) - truth.row
