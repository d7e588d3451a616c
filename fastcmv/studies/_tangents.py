"""A Picard filter whose particles carry tangents (V, Λ), and the sums that make errors of those.

Each tangent is kept as a twin of the particle, which stands at x + ε V and carries ε Λ. A twin
takes the engine's own move with its particle's noise, so their difference follows the linearised
flow, and no derivative of a coefficient is needed.
"""

import functools
import math

import numpy as np

from fastcmv._compiler.binding import Bound
from fastcmv._compiler.frame import Scope, TileLoop
from fastcmv._compiler.loops import tile_loop
from fastcmv._engine.coefficients import add_column
from fastcmv._engine.engine import Engine, ScheduledData
from fastcmv._engine.euler import add_drift, evaluate_coefficients
from fastcmv._engine.options import Options
from fastcmv._engine.parts import RunParts
from fastcmv._engine.path_noise import gap_length, noise_factor
from fastcmv._engine.progress import Progress
from fastcmv._engine.run import Path, Run
from fastcmv._kernels.moments import centred_product
from fastcmv._kernels.qmc.lattice import normal_quantile, open_unit_interval
from fastcmv._kernels.random import random_words
from fastcmv._kernels.rows import add_product, add_scaled, copy_rows, fill
from fastcmv._kernels.weights import exponentiate
from fastcmv._measure.moments import Mean
from fastcmv._measure.particles import Worker, select_tile
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats, Floats1, Floats2, Floats3
from fastcmv._numba.jit import inlined, kernel, viewing
from fastcmv._numba.structs import Struct
from fastcmv._numba.threads import chunk_range, parallel_for

# Both are small enough for a difference to be linear, and large enough to keep it from rounding.
_EPSILON = 2.0**-10  # ε, in steps: a twin shows this part of the error
_MOMENT = 2.0**-10  # of a gap: the time over which the sensor's change is measured


class _Tangents(Struct):
    n_twins: int
    first_row: int  # of the attached rows: each twin's components, and then its ε Λ
    sensor: TileLoop
    later: Scope  # a moment after the step's start
    dz: Floats2  # for each row of the schedule; NaN is unknown
    twin_dz: Floats2  # for each twin, in this gap
    dz_key: int
    # Scratch for a state a moment later, and for four values of the sensor.
    ahead: Floats3
    h: Floats3
    change: Floats3
    slope: Floats3
    behind: Floats3


class _Errors(Struct):
    tangents: _Tangents
    f: TileLoop | None  # None for the state itself
    mean_at: int  # of f, among the scope's values
    ones: Floats1
    at_particle: Floats3  # scratch for f
    at_twin: Floats3
    by_tile: Floats3
    table: Floats3  # (rows, twins, ε times the error of the log-mass and then of each mean)


class TangentCloud:
    """Compiles and allocates once, for many runs. ``options`` record the test function as "f"."""

    def __init__(self, model: Model, data: ScheduledData, options: Options, twins: int) -> None:
        if data.clock.has_holes:
            raise ValueError(
                "the leading error is that of gaps with Y at both ends, but some Y is missing; "
                "drop those rows, or give the increments"
            )
        self._schedule = data.schedule
        self._n_twins = twins
        self.engine = Engine(model, options, data.layout, 0, plugins=[self._add_tangents])
        self.shape = self.engine.bound.records["f"].shape

    def _add_tangents(self, parts: RunParts) -> None:
        bound = parts.bound
        particles = bound.particles
        parts.keep_the_schedule()
        sensor = bound.sensor()
        assert isinstance(sensor, Bound)
        integrals = self._schedule.integrals
        twins = bound.attach("twins", (self._n_twins, particles.components + 1))
        self._tangents = _Tangents(
            n_twins=self._n_twins,
            first_row=twins.offset,
            sensor=tile_loop((sensor,), particles.tile_size),
            later=Scope(params=particles.scope.params, explains=True),
            dz=np.array(integrals.dz if integrals else self._schedule.data * np.nan),
            twin_dz=np.zeros((self._n_twins, bound.channels)),
            ahead=particles.new_scratch(particles.components),
            h=particles.new_scratch(bound.channels),
            change=particles.new_scratch(bound.channels),
            slope=particles.new_scratch(bound.channels),
            behind=particles.new_scratch(bound.channels),
        )
        term = parts.options.record["f"]
        assert isinstance(term, Mean)
        mean = bound.records["f"]
        self._errors = _Errors(
            tangents=self._tangents,
            f=tile_loop((bound.terms.bind(term.f),) if term.f else (), particles.tile_size),
            mean_at=mean.offset,
            ones=np.ones(particles.tile_size),
            at_particle=particles.new_scratch(mean.size),
            at_twin=particles.new_scratch(mean.size),
            by_tile=np.zeros((particles.tiles, self._n_twins, 1 + mean.size)),
            table=np.zeros((len(self._schedule.times), self._n_twins, 1 + mean.size)),
        )
        parts.before_step.append(functools.partial(_prepare_gap, self._tangents))
        parts.before_move.append(functools.partial(_move_twins, self._tangents))
        parts.at_row.append(functools.partial(_sum_errors, self._errors))

    def errors(self, seed: int, dz_key: int, progress: Progress) -> Floats:
        """Exact − Picard to leading order: (rows, twins, the log-mass and then each mean)."""
        engine = self.engine
        engine.restart(engine.model, seed)
        engine.load(self._schedule)
        for twin in np.split(engine.attached("twins"), self._n_twins, axis=1):
            twin[:, :-1] = engine.particles.current()
            twin[:, -1] = 0.0
        self._tangents.dz_key = dz_key
        engine.walk(progress)
        return self._errors.table / _EPSILON


@viewing
def _twin_state(tangents: _Tangents, worker: Worker, twin: int) -> Floats:
    d = tangents.ahead.shape[1]
    first = tangents.first_row + twin * (d + 1)
    return worker.attached[first : first + d]


@viewing
def _twin_log_weight(tangents: _Tangents, worker: Worker, twin: int) -> Floats:
    """ε Λ"""
    d = tangents.ahead.shape[1]
    return worker.attached[tangents.first_row + twin * (d + 1) + d, : worker.lanes]


@kernel
def _prepare_gap(tangents: _Tangents, run: Run) -> None:
    if run.moves and run.opens_gap:
        later = tangents.later
        later.dt = _MOMENT * gap_length(run) / max(run.motion.diffusion.columns, 1)
        later.start = run.particles.scope.start + later.dt
        later.inputs = run.particles.scope.inputs
        _choose_dz(tangents, run)


@inlined
def _choose_dz(tangents: _Tangents, run: Run) -> None:
    """Where ΔZ is unknown, the first twin takes its mean and each other one a draw."""
    path = run.path
    sd = math.sqrt(gap_length(run) / 12)
    blocks, height, width = path.gain.shape
    for twin in range(tangents.n_twins):
        dz = tangents.twin_dz[twin]
        for channel in range(dz.size):
            known = tangents.dz[run.row, channel]
            dz[channel] = path.increment[channel] / 2 if math.isnan(known) else known
        for source in range(blocks * width if twin else 0):
            block, j = divmod(source, width)
            word = random_words(tangents.dz_key, 0, run.row, twin, source)[0]
            z = sd * normal_quantile(open_unit_interval(word))
            for i in range(height):
                dz[block * height + i] += noise_factor(path, block)[i, j] * z


@kernel
def _move_twins(tangents: _Tangents, run: Run, worker: Worker) -> None:
    x = worker.x
    if run.opens_gap:
        _add_weight_change(tangents, run, worker)
        _add_holding_error(tangents, run, worker)
    for twin in range(tangents.n_twins):
        worker.x = _twin_state(tangents, worker, twin)
        run.move(run, worker)
    worker.x = x


@inlined
def _add_weight_change(tangents: _Tangents, run: Run, worker: Worker) -> None:
    """Λ += (∇h·V)(ΔY − h Δ). It leaves the particles' own sensor in ``h``."""
    x = worker.x
    gap = gap_length(run)
    h = tangents.h[worker.number]
    change = tangents.change[worker.number]
    tangents.sensor(worker, h)
    for twin in range(tangents.n_twins):
        worker.x = _twin_state(tangents, worker, twin)
        tangents.sensor(worker, change)
        for channel in range(len(h)):
            add_scaled(change[channel, : worker.lanes], -1.0, h[channel])
        log_weight = _twin_log_weight(tangents, worker, twin)
        _add_inner(log_weight, gap, run.path, change, run.path.increment, gap, h)
    worker.x = x


@inlined
def _add_holding_error(tangents: _Tangents, run: Run, worker: Worker) -> None:
    """What holding the sensor over this gap leaves out: Λ += (A h) ζ, and V += a ∇h ζ.

    A is the generator, a = σ σᵀ, and ζ = ΔZ − h Δ / 2.
    """
    diffusion = run.motion.diffusion
    gap = gap_length(run)
    scale = _EPSILON * gap * gap  # the precision holds 1 / Δ, and a gap's error grows as Δ
    moment = _MOMENT * gap
    h = tangents.h[worker.number]
    slope = tangents.slope[worker.number]
    behind = tangents.behind[worker.number]
    curvature = tangents.change[worker.number]
    evaluate_coefficients(run.motion, worker)
    for source in range(max(diffusion.columns, 1)):
        _sense_ahead(tangents, run, worker, source, np.float64(1.0), slope)
        _sense_ahead(tangents, run, worker, source, np.float64(-1.0), behind)
        for channel in range(len(h)):
            for i in range(worker.lanes):
                up = slope[channel, i] - h[channel, i]
                down = behind[channel, i] - h[channel, i]
                slope[channel, i] = up - down
                curvature[channel, i] = up + down
        for twin in range(tangents.n_twins):
            dz = tangents.twin_dz[twin]
            log_weight = _twin_log_weight(tangents, worker, twin)
            _add_inner(log_weight, scale / (2 * moment), run.path, curvature, dz, gap / 2, h)
            if diffusion.columns:
                kick = worker.noise[: worker.lanes]
                fill(kick, 0.0)
                _add_inner(kick, scale, run.path, slope, dz, gap / 2, h)
                state = _twin_state(tangents, worker, twin)
                add_column(state, 0.5 / math.sqrt(moment), diffusion, source, kick, worker)


@kernel
def _add_inner(
    out: Floats, scale: float, path: Path, left: Floats, seen: Floats, time: float, h: Floats
) -> None:
    """out += scale leftᵀ precision (seen − time h), which leaves out the missing channels."""
    blocks, height, _ = path.precision.shape
    for block in range(blocks):
        for i in range(height):
            row = left[block * height + i]
            for j in range(height):
                factor = scale * path.precision[block, i, j]
                if factor:
                    add_scaled(out, factor * seen[block * height + j], row)
                    add_product(out, -factor * time, row, h[block * height + j])


@kernel
def _sense_ahead(
    tangents: _Tangents, run: Run, worker: Worker, source: int, sign: float, out: Floats
) -> None:
    """The sensor a moment τ later, after one source of noise has given ±√τ.

    Each source takes an equal part of the drift and of the time, so that the second differences
    add up to the generator.
    """
    x = worker.x
    scope = worker.scope
    diffusion = run.motion.diffusion
    ahead = tangents.ahead[worker.number]
    copy_rows(ahead, x, worker.lanes)
    add_drift(ahead, tangents.later.dt, run.motion, worker)
    if diffusion.columns:
        fill(worker.noise[: worker.lanes], sign)
        root = math.sqrt(_MOMENT * gap_length(run))
        add_column(ahead, root, diffusion, source, worker.noise, worker)
    worker.x = ahead
    worker.scope = tangents.later
    tangents.sensor(worker, out)
    worker.x = x
    worker.scope = scope


@kernel
def _sum_errors(errors: _Errors, run: Run) -> None:
    """At a row: Σ w Λ, and Σ w ((f − π(f)) Λ + ∇f·V), into the table."""
    parallel_for(_sum_tiles, run.particles.threads, (errors, run))
    for twin in range(errors.tangents.n_twins):
        total = errors.table[run.row, twin]
        fill(total, 0.0)
        for tile in range(len(errors.by_tile)):
            add_scaled(total, 1.0, errors.by_tile[tile, twin])


@kernel
def _sum_tiles(part: int, parts: int, errors: _Errors, run: Run) -> None:
    particles = run.particles
    worker = particles.workers[part]
    own = errors.at_particle[part]
    change = errors.at_twin[part]
    means = particles.scope.values[errors.mean_at :]
    zero = np.float64(0.0)  # not a literal, for which Numba would compile the kernel again
    for tile in range(*chunk_range(part, parts, len(particles.x))):
        select_tile(worker, particles, tile)
        weights = worker.weights[: worker.lanes]
        exponentiate(weights, worker.log_weights, particles.log_total)
        _evaluate_f(errors, worker, own)
        for twin in range(errors.tangents.n_twins):
            log_weight = _twin_log_weight(errors.tangents, worker, twin)
            worker.x = _twin_state(errors.tangents, worker, twin)
            _evaluate_f(errors, worker, change)
            sums = errors.by_tile[tile, twin]
            sums[0] = centred_product(weights, log_weight, zero, errors.ones, zero)
            for i in range(len(own)):
                add_scaled(change[i, : worker.lanes], -1.0, own[i])
                sums[1 + i] = centred_product(weights, log_weight, zero, own[i], means[i])
                sums[1 + i] += centred_product(weights, change[i], zero, errors.ones, zero)


@kernel
def _evaluate_f(errors: _Errors, worker: Worker, out: Floats) -> None:
    if errors.f:
        errors.f(worker, out)
    else:
        copy_rows(out, worker.x, worker.lanes)
