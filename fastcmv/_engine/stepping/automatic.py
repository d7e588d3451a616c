"""On a path without ``dt``, give each gap the steps that the model needs.

A *pilot*, a few particles from across the cloud, tries the gap in one step. Its *stiffness* is the
drift's rate times the step, or whichever of the measures below is larger: each says, on the same
scale, how much a coefficient changes within the step. The choice depends on nothing but the run's
state and the gap, so pieces and threads give the same bits.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from fastcmv._data.steps import MAX_STEPS
from fastcmv._engine.bound_model import size_of
from fastcmv._engine.coefficients import add_column, refresh
from fastcmv._engine.parts import ONE_STEP, RunParts
from fastcmv._engine.path_noise import noise_factor
from fastcmv._engine.run import Run
from fastcmv._engine.stepping.rate import (
    ACCURATE,
    RateProbe,
    add_diffusion,
    rate_times_step,
    try_drift,
)
from fastcmv._errors import FilterError
from fastcmv._kernels.rows import add_scaled, assign_affine, copy, copy_rows, fill
from fastcmv._measure.particles import Worker, select_tile
from fastcmv._measure.sums import Sums
from fastcmv._numba.arrays import Floats, Floats1, Floats2, aligned_zeros
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Struct

_PILOT = 64  # particles; more would cost every gap time, and fewer would miss a part of the cloud
_HALVINGS = 8  # of a trial step that is too long to tell the rate where the particles are
_HOLE = 2.0  # the stiffness that a hole counts as; see `_is_hole`
# A small cloud's step costs little more than the pilot. So it trusts the last pilot for some rows,
# for as long as the gaps, parameters and inputs are alike, and the state has had no time to move.
_SMALL_CLOUD = 2**16
_TRUSTED_ROWS = 16
_RATE, _LENGTH, _SETTINGS, _ROWS_LEFT = range(4)  # what is remembered of the last pilot
_GOLDEN = (math.sqrt(5) - 1) / 2  # a part of the step at which no periodic forcing repeats itself


class _PilotTerms(Struct):
    """The moments in ``m`` change as much as those of the pilot do."""

    sums: Sums
    values: Floats1  # of the whole cloud
    offsets: Floats1  # of those from the pilot's
    calibrated: bool
    follow_population: Callable[[Run, Worker, bool], None] | None  # does the same for its moments


class _Pilot(Struct):
    probe: RateProbe
    terms: _PilotTerms
    agree: Callable[[], None] | None
    memory_at: int
    reads_time: bool
    reads_local_terms: bool
    normals: Floats2  # fixed, with a row for each source of noise
    rate: Floats1  # one number, for `agree`
    # The pilot's own tile.
    x: Floats2
    local: Floats2
    attached: Floats2
    # At the start of the trial step: the drift, σ ξ and the sensor. And at its end.
    drift: Floats2
    noise: Floats2
    sensor: Floats2
    end: Floats2
    end_noise: Floats2
    stiffness: Floats1
    is_hole: bool


def add_automatic_steps(parts: RunParts) -> None:
    bound = parts.bound
    model = bound.model
    particles = bound.particles
    d = particles.components

    def rows(count: int) -> Floats:
        return aligned_zeros(count, particles.tile_size)

    terms = _PilotTerms()
    follow_terms = None
    if model.names("drift", "m"):
        terms.sums = bound.each_step.sums.for_tiles(1)
        terms.sums.weighted = False
        terms.values, terms.offsets = np.zeros((2, bound.n_measured))
        if bound.population:
            terms.follow_population = bound.population.follower(parts)
        follow_terms = functools.partial(_follow_terms, terms)
    pilot = _Pilot(
        probe=RateProbe(particles, 1, follow_terms),
        terms=terms,
        agree=parts.agree_on_largest,
        memory_at=bound.remember("pilot", (4,)).offset,
        reads_time=model.names("drift", "t"),
        reads_local_terms=model.names("drift", "m") and bound.terms.local_rows > 0,
        normals=_fixed_normals(),
        rate=parts.largest_of_ranks,
        x=rows(d),
        local=rows(bound.terms.local_rows),
        attached=rows(size_of(bound.attached)),
        drift=rows(d),
        noise=rows(d),
        sensor=rows(bound.channels * parts.path.sensor.varies),
        end=rows(d),
        end_noise=rows(d),
        stiffness=np.zeros(_PILOT),
    )
    parts.choose_steps = functools.partial(_choose_steps, pilot)


@functools.cache
def _fixed_normals() -> Floats:
    return np.random.default_rng(0).standard_normal((16, _PILOT))


@kernel
def _choose_steps(pilot: _Pilot, run: Run) -> None:
    """When a gap opens, write the number of steps of each of its segments."""
    scope = run.particles.scope
    for segment in range(run.segment, run.segments[run.row + 1]):
        length = run.edges[segment + 1] - run.edges[segment]
        scope.start = run.edges[segment]
        scope.inputs = run.inputs[segment]
        stiffness = length * _rate(pilot, run, length)
        steps = np.ceil(stiffness / ACCURATE) if stiffness > ONE_STEP * (1 + 1e-6) else 1.0
        if scope.step + steps > MAX_STEPS:
            raise FilterError(
                "the drift is so stiff that this gap needs more than the 2^32 steps that a run "
                "can take. Give the model an exact transition"
            )
        run.steps[segment] = steps


@inlined
def _rate(pilot: _Pilot, run: Run, length: float) -> float:
    """The stiffness for each unit of time: from a new pilot, unless the last one is trusted."""
    particles = run.particles
    last = run.memory[pilot.memory_at :]
    settings = _checksum(particles.scope.params) + _checksum(particles.scope.inputs)
    if last[_ROWS_LEFT] >= 1 and length < 1.25 * last[_LENGTH] and settings == last[_SETTINGS]:
        last[_ROWS_LEFT] -= 1
        return last[_RATE]
    pilot.rate[0] = _run_pilot(pilot, run, length)
    if pilot.agree:
        pilot.agree()
    stiffness = pilot.rate[0] * length
    trusts = particles.whole < _SMALL_CLOUD and not pilot.reads_time and stiffness < 0.75 * ONE_STEP
    last[_ROWS_LEFT] = min(_TRUSTED_ROWS, 0.5 / stiffness) if trusts else 0.0
    last[_RATE] = pilot.rate[0]
    last[_LENGTH] = length
    last[_SETTINGS] = settings
    return pilot.rate[0]


@kernel
def _checksum(values: Floats) -> float:
    total = 0.0
    for i in range(values.size):
        total = _GOLDEN * total + math.atan(values[i])
    return total


@kernel
def _run_pilot(pilot: _Pilot, run: Run, length: float) -> float:
    """The stiffness for each unit of time, on the first worker, whose scratch is free."""
    worker = run.particles.workers[0]
    values = worker.scope.values[: pilot.terms.values.size]
    copy(pilot.terms.values, values)
    pilot.terms.calibrated = pilot.is_hole = False
    _gather_pilot(pilot, run, worker)
    rate = 0.0
    if _evaluate_start(pilot, run, worker):
        h = length
        for halvings in range(_HALVINGS + 1):
            stiffness = _try_step(pilot, run, worker, h, halvings == 0)
            if stiffness <= 0.5 or halvings == _HALVINGS:
                break
            h /= 2
        rate = stiffness / h if stiffness < math.inf else 0.0
        if pilot.is_hole:
            rate = max(rate, _HOLE / length)
    copy(values, pilot.terms.values)
    return rate


@inlined
def _gather_pilot(pilot: _Pilot, run: Run, worker: Worker) -> None:
    """Copy evenly spaced particles into the pilot's tile, and point the worker at that."""
    particles = run.particles
    size = particles.x.shape[2]
    for lane in range(_PILOT):
        tile, place = divmod((2 * lane + 1) * particles.n // (2 * _PILOT), size)
        for row in range(len(pilot.x)):
            pilot.x[row, lane] = particles.x[tile, row, place]
        for row in range(len(pilot.local)):
            pilot.local[row, lane] = particles.local[tile, row, place]
        for row in range(len(pilot.attached)):
            pilot.attached[row, lane] = particles.attached[tile, row, place]
    select_tile(worker, particles, 0)
    worker.lanes = _PILOT
    worker.local = pilot.local
    worker.attached = pilot.attached


@kernel
def _follow_terms(terms: _PilotTerms, run: Run, worker: Worker) -> None:
    """Set the moments in ``m`` for the states being tried. The first call is at the true ones."""
    values = worker.scope.values[: terms.values.size]
    copy(values, terms.values)
    run.sum_tile(terms.sums, run.particles, worker)
    run.merge(terms.sums, run.particles)
    for i in range(values.size):
        if not terms.calibrated:
            terms.offsets[i] = terms.values[i] - values[i]
        values[i] += terms.offsets[i]
    if terms.follow_population:
        terms.follow_population(run, worker, terms.calibrated)
    terms.calibrated = True
    refresh(run.motion.drift, worker)


@inlined
def _evaluate_start(pilot: _Pilot, run: Run, worker: Worker) -> bool:
    """Keep the coefficients at the pilot. If they raise, the real step will say so."""
    refresh(run.motion.drift, worker)
    refresh(run.motion.diffusion, worker)
    refresh(run.path.common, worker)
    if not try_drift(pilot.drift, pilot.x, pilot.probe, run, worker):
        return False
    _keep_noise(pilot.noise, pilot, run, worker)
    copy_rows(pilot.sensor, worker.scratch[run.path.sensor.first :], _PILOT)
    return True


@kernel
def _keep_noise(out: Floats, pilot: _Pilot, run: Run, worker: Worker) -> None:
    """σ1 ξ + σ2 ζ, from the coefficients in scratch."""
    common = run.path.common
    for component in range(len(out)):
        fill(out[component, :_PILOT], 0.0)
    add_diffusion(out, 1.0, run.motion, pilot.normals, worker)
    for source in range(common.columns):
        noise = pilot.normals[len(pilot.normals) - 1 - source % len(pilot.normals)]
        add_column(out, 1.0, common, source, noise, worker)


@kernel
def _try_step(pilot: _Pilot, run: Run, worker: Worker, h: float, whole_gap: bool) -> float:
    """The stiffness of a step of length ``h``; infinity if it leaves the functions' domain."""
    probe = pilot.probe
    displacement = probe.direction[0]
    for component in range(len(pilot.x)):
        row = displacement[component, :_PILOT]
        assign_affine(row, 0.0, h, pilot.drift[component])
        add_scaled(row, math.sqrt(h), pilot.noise[component])
        copy(pilot.end[component, :_PILOT], pilot.x[component])
        add_scaled(pilot.end[component, :_PILOT], 1.0, row)
    stiffness = _change_in_time(pilot, run, worker, h) if pilot.reads_time else 0.0
    if pilot.reads_local_terms:
        stiffness = max(stiffness, _change_across_cloud(pilot, h))
    if not try_drift(probe.drift[0], pilot.end, probe, run, worker):
        return math.inf
    if whole_gap:
        pilot.is_hole = _is_hole(pilot, run, worker, h)
    if run.motion.diffusion.varies or run.path.common.varies:
        _keep_noise(pilot.end_noise, pilot, run, worker)
        stiffness = max(stiffness, _change_of_noise(pilot))
    rate_times_step(pilot.stiffness, pilot.end, h, probe, run, worker)
    return max(stiffness, _upper_quartile(pilot.stiffness))


@kernel
def _upper_quartile(values: Floats) -> float:
    """A few particles at a singularity should not set everyone's step."""
    quartile = math.inf
    for i in range(values.size):
        larger = 0
        for j in range(values.size):
            larger += values[j] > values[i]
        if 4 * larger <= values.size:
            quartile = min(quartile, values[i])
    return quartile


@kernel
def _variance(row: Floats) -> float:
    """Of the pilot's values."""
    total = squares = 0.0
    for i in range(_PILOT):
        total += row[i] - row[0]
        squares += (row[i] - row[0]) ** 2
    return max(squares / _PILOT - (total / _PILOT) ** 2, 0.0)


@kernel
def _mean_square(row: Floats, other: Floats, scale: float) -> float:
    """Of row − scale other over the pilot. A value that is not finite counts as zero."""
    total = 0.0
    for i in range(_PILOT):
        square = (row[i] - scale * other[i]) ** 2
        total += square if square < math.inf else 0.0
    return total / _PILOT


@inlined
def _change_in_time(pilot: _Pilot, run: Run, worker: Worker, h: float) -> float:
    """How far holding t displaces a component, beside its spread and the step itself."""
    scope = worker.scope
    later = pilot.probe.nudged_drift[0]
    start = scope.start
    scope.start += _GOLDEN * h
    refresh(run.motion.drift, worker)
    defined = try_drift(later, pilot.x, pilot.probe, run, worker)
    scope.start = start
    refresh(run.motion.drift, worker)
    stiffness = 0.0
    for component in range(len(later) if defined else 0):
        error = h * math.sqrt(_mean_square(later[component], pilot.drift[component], 1.0))
        moved = _mean_square(pilot.end[component], pilot.x[component], 1.0)
        if error:
            size = math.sqrt(moved + _variance(pilot.x[component]))
            stiffness = max(stiffness, error / (error + size))
    return stiffness


@inlined
def _change_across_cloud(pilot: _Pilot, h: float) -> float:
    """A term with a value for each particle hides its rate from a nudge, but not from this."""
    of_drift = of_state = 0.0
    for component in range(len(pilot.x)):
        of_drift += _variance(pilot.drift[component])
        of_state += max(_variance(pilot.x[component]), _variance(pilot.end[component]))
    return h * math.sqrt(of_drift / of_state) if of_state else 0.0


@inlined
def _change_of_noise(pilot: _Pilot) -> float:
    """The square of the relative change of σ. For dX = σ X dW that is σ² h."""
    stiffness = 0.0
    for component in range(len(pilot.x)):
        start = pilot.noise[component]
        end = pilot.end_noise[component]
        size = _mean_square(start, start, 0.0) + _mean_square(end, end, 0.0)
        if size:
            stiffness = max(stiffness, 2 * _mean_square(end, start, 1.0) / size)
    return stiffness


@inlined
def _is_hole(pilot: _Pilot, run: Run, worker: Worker, h: float) -> bool:
    """Whether the sensor moves far more in the gap than the cloud's spread, and the data can tell.

    One step would then credit the whole increment to the state at the gap's start. On regular data
    this does not happen, since the cloud is as wide as at least one gap makes it.
    """
    path = run.path
    for channel in range(len(pilot.sensor)):
        start = pilot.sensor[channel]
        change = _mean_square(worker.scratch[path.sensor.first + channel], start, 1.0)
        if change > 3 * _variance(start) > 0:
            refresh(path.noise, worker)
            block, i = divmod(channel, path.gain.shape[1])
            factor = noise_factor(path, block)[i]
            noise_variance = 0.0
            for source in range(factor.size):
                noise_variance += factor[source] ** 2
            if change * h > noise_variance:
                return True
    return False
