"""A particle for which the step is unstable takes shorter steps of its own, with t and m held.

All other particles keep their bits. A tile looks at its particles' rates only if its drift, times
the step, differs between them by more than their spread.
"""

import functools
import math
from collections.abc import Callable

from fastcmv._engine.coefficients import add_column
from fastcmv._engine.euler import evaluate_coefficients, take_euler_step
from fastcmv._engine.noise import draw_normals
from fastcmv._engine.parts import UNSTABLE, RunParts
from fastcmv._engine.run import Motion, Run
from fastcmv._engine.stepping.rate import (
    ACCURATE,
    RateProbe,
    add_diffusion,
    evaluate_drift,
    rate_times_step,
)
from fastcmv._errors import FilterError
from fastcmv._kernels.random import Purpose
from fastcmv._kernels.rows import assign_affine, copy_rows, fill
from fastcmv._measure.particles import Worker
from fastcmv._numba.arrays import Floats, Floats3
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Struct

_SPREAD_SAMPLE = 8  # particles that give a tile's spread; fewer would raise more false alarms
_MOST_STEPS = 2**14  # of a particle's own, in one step of the run; more would delay Ctrl-C
_PATIENCE = 8  # shortest steps in a row that are unstable; a jump in the drift makes a single one
_RATE, _TIME_LEFT, _LENGTH, _IS_CUT, _UNSTABLE_RUN = range(5)  # in `_OwnSteps.by_particle`


class _OwnSteps(Struct):
    limit: float  # the rate × step above which a particle's step is cut
    take: Callable[["_OwnSteps", Run, Worker], None]  # apart, to keep the usual move small
    probe: RateProbe
    # Scratch.
    coefficients: Floats3  # in place of the worker's, which the update still needs
    x: Floats3
    by_particle: Floats3


def add_own_steps(parts: RunParts) -> None:
    particles = parts.bound.particles
    own = _OwnSteps(
        limit=parts.largest_rate_step,
        take=_take_own_steps,
        probe=RateProbe(particles, particles.n_workers),
        coefficients=particles.new_scratch(parts.scratch_rows),
        x=particles.new_scratch(particles.components),
        by_particle=particles.new_scratch(5),
    )
    parts.move = functools.partial(_move, own)


@kernel
def _move(own: _OwnSteps, run: Run, worker: Worker) -> None:
    """`euler_move`, but for the particles whose step is cut."""
    evaluate_coefficients(run.motion, worker)
    looks_closer = _may_be_unstable(run.motion, worker, own.limit)
    if looks_closer:
        own.take(own, run, worker)
    take_euler_step(run.motion, worker)
    if looks_closer:
        is_cut = own.by_particle[worker.number, _IS_CUT]
        for i in range(worker.lanes):
            if is_cut[i]:
                run.plain_step = False
                for component in range(len(worker.x)):
                    worker.x[component, i] = own.x[worker.number, component, i]


@inlined
def _may_be_unstable(motion: Motion, worker: Worker, limit: float) -> bool:
    """For a linear drift this holds from half the limit on, at the latest."""
    stride = max(worker.lanes // _SPREAD_SAMPLE, 1)
    is_one_point = True
    for component in range(len(worker.x)):
        x = worker.x[component]
        spread = 0.0
        for i in range(stride, worker.lanes, stride):
            spread = max(spread, abs(x[i] - x[0]))
        is_one_point &= spread == 0
        drift = worker.scratch[motion.drift.first + component, : worker.lanes]
        if _any_further(drift, drift[0], 0.5 * limit * spread / worker.scope.dt):
            return True
    return is_one_point


@kernel(interleave=4)
def _any_further(row: Floats, centre: float, distance: float) -> bool:
    found = False
    for i in range(row.size):
        found |= abs(row[i] - centre) > distance
    return found


@kernel
def _take_own_steps(own: _OwnSteps, run: Run, worker: Worker) -> None:
    """Mark the particles whose step is cut, and write their new states to ``own.x``."""
    dt = worker.scope.dt
    x = own.x[worker.number]
    rows = own.by_particle[worker.number]
    tile = worker.x
    scratch = worker.scratch
    worker.scratch = own.coefficients[worker.number]
    copy_rows(x, tile, worker.lanes)

    _measure_rates(own, run, worker)
    unfinished = False
    for i in range(worker.lanes):
        is_cut = rows[_RATE, i] > own.limit
        rows[_IS_CUT, i] = is_cut
        rows[_UNSTABLE_RUN, i] = 0
        rows[_TIME_LEFT, i] = dt if is_cut else 0.0
        unfinished |= is_cut
    taken = 0
    while unfinished:
        if taken:
            _measure_rates(own, run, worker)
        unfinished = _choose_lengths(rows, worker.lanes, dt)
        _step_each(own, run, worker, taken)
        taken += 1
    worker.x = tile
    worker.scratch = scratch


@kernel
def _measure_rates(own: _OwnSteps, run: Run, worker: Worker) -> None:
    """Write each particle's rate times the run's step."""
    probe = own.probe
    dt = worker.scope.dt
    x = own.x[worker.number]
    rows = own.by_particle[worker.number]
    drift = probe.drift[worker.number]
    direction = probe.direction[worker.number]
    evaluate_drift(drift, x, probe, run, worker)
    for component in range(len(x)):
        assign_affine(direction[component, : worker.lanes], 0.0, dt, drift[component])
    ones = rows[_RATE : _RATE + 1]
    fill(ones[0, : worker.lanes], 1.0)
    add_diffusion(direction, math.sqrt(dt), run.motion, ones, worker)
    rate_times_step(rows[_RATE], x, dt, probe, run, worker)


@inlined
def _choose_lengths(rows: Floats, lanes: int, dt: float) -> bool:
    """Take each particle's next step from its time left. Returns whether any has more to go."""
    unfinished = False
    for i in range(lanes):
        rate = rows[_RATE, i]
        unstable = rows[_TIME_LEFT, i] > 0 and rate > UNSTABLE * _MOST_STEPS
        rows[_UNSTABLE_RUN, i] = rows[_UNSTABLE_RUN, i] + 1 if unstable else 0
        if rows[_UNSTABLE_RUN, i] == _PATIENCE:
            raise FilterError(
                "the drift is too stiff for this step: its rate times dt is above 32768. Give a "
                "much shorter dt, or an exact transition"
            )
        rows[_LENGTH, i] = min(rows[_TIME_LEFT, i], dt * max(ACCURATE / rate, 1 / _MOST_STEPS))
        rows[_TIME_LEFT, i] -= rows[_LENGTH, i]
        unfinished |= rows[_TIME_LEFT, i] > 0
    return unfinished


@inlined
def _step_each(own: _OwnSteps, run: Run, worker: Worker, taken: int) -> None:
    """One Euler step of each particle's own length, which is 0 for most."""
    diffusion = run.motion.diffusion
    x = own.x[worker.number]
    drift = own.probe.drift[worker.number]
    lengths = own.by_particle[worker.number, _LENGTH]
    if diffusion.varies:  # the probe has left it at other states
        evaluate_drift(drift, x, own.probe, run, worker)
    for component in range(len(x)):
        for i in range(worker.lanes):
            x[component, i] += lengths[i] * drift[component, i]
    noise = worker.noise
    for source in range(diffusion.columns):
        draw = taken * diffusion.columns + source
        draw_normals(noise, worker, Purpose.OWN_STEP.value, worker.scope.step, draw)
        for i in range(worker.lanes):
            noise[i] *= math.sqrt(lengths[i])
        add_column(x, 1.0, diffusion, source, noise, worker)
