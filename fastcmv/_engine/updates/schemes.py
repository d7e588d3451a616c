"""Updates that see the sensor only at the ends of each gap: Picard's (1984), and higher orders.

Over a gap of length Δ, let h be the mean of the sensor at the two ends, δ its change,
J = dz − ΔY/2, and R the noise's covariance in unit time. Up to terms that no particle affects:

- The log-weight is that of the residual ΔY − h Δ, of covariance R Δ. Picard's has the sensor at
  the gap's start for h, and the trapezoid has the mean.
- Order 1.5 adds that of the residual (δ Δ − 12 J) / √12.
- Order 2 adds ½ tr(q R⁻¹ (s − R Δ²/6) R⁻¹), where q = ∇hᵀ σ σᵀ ∇h is averaged over the ends.

dz and s are the integrals of Y that a coarsened path keeps (see `Integrals`).
"""

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from fastcmv._compiler.binding import Bound
from fastcmv._compiler.frame import Scope, Slot, TileLoop
from fastcmv._data.schedule import Schedule
from fastcmv._engine.bound_model import redirected
from fastcmv._engine.coefficients import Coefficient, add_column
from fastcmv._engine.euler import add_log_weights, assign_residuals, known_increment, residual
from fastcmv._engine.parts import RunParts, has_substeps
from fastcmv._engine.path_noise import gap_length, noise_factor, prepare_path
from fastcmv._engine.run import Path, Run
from fastcmv._errors import ModelError
from fastcmv._kernels.matrices import multiply
from fastcmv._kernels.rows import add_product, add_scaled, any_number, copy_rows, fill
from fastcmv._measure.particles import Worker
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats, Floats1, Floats2, Floats3
from fastcmv._numba.jit import inlined, kernel, viewing
from fastcmv._numba.structs import Struct

_ORDERS = {"picard": 0.0, "trapezoid": 1.0, "order1.5": 1.5, "order2": 2.0}
_TIME, _SHORT_DT, _Z = range(3)  # in a worker's point, where the loops below read them
_INVERSE, _EXCESS, _PRODUCT = range(3)  # in `_SecondOrder.matrices`
# The step of the finite differences, as a part of the state's noise over the gap, so that it suits
# a state of any scale. Larger adds truncation error, and smaller adds rounding error.
_NUDGE = 2.0**-12


class _Scheme(Struct):
    order: float  # 0 for Picard's weight, and 1 for the trapezoid
    prepare_noise: Callable[[Run], None]
    sensor: TileLoop
    # Scratch for the sensor at the two ends, and for the log-weight gained at the first. While
    # gaps have more than one step, `Path.carry` and `Path.gained` stand for `start` and `gained`.
    start: Floats3
    end: Floats3
    gained: Floats3
    gap_order: float  # at most 1 beside a hole in Y, where the integrals are not known
    length: float  # of the gap
    seen: bool  # any of its channels

    areas: Floats2  # J, for each row of the schedule; NaN where it is not known
    prepare_second_order: Callable[[Run, float], None] | None
    add_second_order: Callable[[Worker, Floats2, Floats1], None] | None


class _SecondOrder(Struct):
    """The sensor's own noise between the ends of a gap, by finite differences."""

    seen_s: Floats3  # for each row of the schedule
    unseen_s: Floats2
    matrices: Floats3  # R⁻¹, the matrix that multiplies q, and one to work in
    nudge: float
    sensor: TileLoop
    sources: int  # of the state's own noise
    diffusion: Coefficient  # its `loop` fills scratch
    transition: TileLoop | None  # stands for the diffusion
    nudged: Floats3  # scratch for a state moved a little
    changes: Floats3  # and for the sensor's change
    ones: Floats1


def require_assumptions(model: Model, scheme: str, kind: str) -> None:
    """Refuse a model, or a kind of data, that a scheme other than "euler" does not cover."""
    if not isinstance(scheme, str) or scheme not in _ORDERS:
        raise ValueError(f"scheme must be one of euler, {', '.join(_ORDERS)}, not {scheme!r}")
    for reason in _objections(model, scheme, kind):
        raise ModelError(f'scheme="{scheme}" {reason}')


def _objections(model: Model, scheme: str, kind: str) -> Iterator[str]:
    if kind == "samples":
        yield 'weighs a path, but the observations are samples; use scheme="euler"'
    if model.has("common_diffusion"):
        yield "moves the particles without the data, but common_diffusion needs it in each step"
    if scheme == "picard":
        return
    if model.cells is not None:
        yield 'would keep a number for each particle and cell; with cells, use scheme="picard"'
    if model.names("sensor", "m", "y"):
        yield "needs the sensor at the end of a gap, where its m or y is not known yet"
    if model.has("after_step"):
        yield "needs a diffusion, but after_step may make the state jump"
    if model.discrete:
        yield "needs a state in continuous time, but the transition does not name dt"
    if scheme == "trapezoid":
        return
    for part in ("drift", "diffusion", "transition"):
        if model.names(part, "m", "y"):
            yield f"gains nothing where {part} names m or y, which are held over each gap"
    if model.names("sensor_noise", "t", "c"):
        yield "needs a sensor_noise that does not change in time"
    if scheme == "order2" and model.names("transition", "rng"):
        yield "finds the diffusion from the transition's response to z, so it must not name rng"


def add_scheme(parts: RunParts, sensor: Bound) -> None:
    particles = parts.bound.particles
    channels = sensor.size
    name = parts.options.scheme
    scheme = _Scheme(
        order=_ORDERS[name],
        prepare_noise=prepare_path,
        sensor=parts.loop(_at_given_time(sensor)),
        start=particles.new_scratch(channels),
        end=particles.new_scratch(channels),
        gained=particles.new_scratch(1),
    )
    parts.path = parts.noisy_path(Coefficient(rows=channels))
    parts.point_size = _Z + particles.components
    parts.prepare_update = functools.partial(_prepare, scheme)
    parts.update_before_move = functools.partial(_open_gap, scheme)
    parts.update_weights = functools.partial(_close_gap, scheme)
    parts.carry_between_steps(channels, gained=scheme.order == 2)
    if scheme.order > 1:
        parts.on_load.append(functools.partial(_load_areas, scheme, name, parts.bound.has_holes))
        if any(parts.bound.model.names(part, "x", "t") for part in ("drift", "diffusion")):
            parts.on_load.append(functools.partial(_require_substeps, particles.scope, name))
    if scheme.order == 2:
        _plug_in_second_order(parts, scheme)


def _at_given_time(function: Bound, **others: Slot) -> Bound:
    return redirected(function, t=Slot("point", (), _TIME), **others)


def _load_areas(scheme: _Scheme, name: str, has_holes: bool, schedule: Schedule) -> None:
    dz = schedule.integrals.dz if schedule.integrals else np.full_like(schedule.data, np.nan)
    lacking = (np.isnan(dz) & ~np.isnan(schedule.data)).any(axis=1)
    if lacking.any() and not (has_holes and schedule.integrals):
        raise ValueError(
            f'scheme="{name}" needs the integrals of Y over the gap that ends at '
            f"t = {schedule.times[lacking][0]:.9g}; give a finer record, from that gap's "
            'start on, as observations.coarsen(k), or use scheme="trapezoid"'
        )
    scheme.areas = np.ascontiguousarray(dz - schedule.data / 2)


def _require_substeps(scope: Scope, name: str, schedule: Schedule) -> None:
    if schedule.steps.size and not has_substeps(schedule) and not scope.step:
        raise ValueError(
            f'scheme="{name}" needs moves finer than the gaps, since one Euler step has '
            "an error of order 1; give a much shorter dt, or an exact transition"
        )


@kernel
def _prepare(scheme: _Scheme, run: Run) -> None:
    """Once a gap: the precision, and the part of the likelihood that the areas add."""
    path = run.path
    if not run.opens_gap:
        return
    scheme.prepare_noise(run)
    scheme.length = gap_length(run)
    scheme.seen = path.in_hole or any_number(path.increment)
    scheme.gap_order = min(scheme.order, 1.0) if path.in_hole else scheme.order
    if scheme.gap_order <= 1 or not scheme.seen:
        return
    for channel in range(path.increment.size):
        if math.isnan(path.increment[channel]):
            scheme.areas[run.row, channel] = 0.0
        elif math.isnan(scheme.areas[run.row, channel]):
            raise ModelError("this scheme needs the integrals of observations.coarsen(k)")
    height = path.precision.shape[1]
    for block in range(len(path.precision)):  # what completing the square in δ leaves over
        areas = scheme.areas[run.row, block * height :]
        for i in range(height):
            for j in range(height):
                square = 6 * areas[i] * path.precision[block, i, j] * areas[j]
                run.log_mass += square
                run.log_likelihood += square
    if scheme.prepare_second_order:
        scheme.prepare_second_order(run, scheme.length)


@viewing
def _sensor_at_start(scheme: _Scheme, path: Path, worker: Worker) -> Floats:
    return path.carry[worker.tile] if len(path.carry) else scheme.start[worker.number]


@viewing
def _gained_at_start(scheme: _Scheme, path: Path, worker: Worker) -> Floats:
    rows = path.gained[worker.tile] if path.gained.size else scheme.gained[worker.number]
    return rows[0, : worker.lanes]


@inlined
def _sense(scheme: _Scheme, worker: Worker, time: float, sensor: Floats, gained: Floats) -> None:
    worker.point[_TIME] = time
    scheme.sensor(worker, sensor)
    if scheme.gap_order == 2 and scheme.add_second_order:
        scheme.add_second_order(worker, sensor, gained)


@kernel
def _open_gap(scheme: _Scheme, run: Run, worker: Worker) -> None:
    """Before a gap's first move: keep the sensor there."""
    if run.opens_gap and scheme.seen:
        gained = _gained_at_start(scheme, run.path, worker)
        if scheme.gap_order == 2:
            fill(gained, 0.0)
        start = _sensor_at_start(scheme, run.path, worker)
        _sense(scheme, worker, worker.scope.start, start, gained)


@kernel
def _close_gap(scheme: _Scheme, run: Run, worker: Worker) -> None:
    """After a gap's last move: turn the sensor at its two ends into residuals, and weigh."""
    path = run.path
    if not (run.closes_gap and scheme.seen):
        return
    start = _sensor_at_start(scheme, path, worker)
    end = scheme.end[worker.number]
    if scheme.order:
        _sense(scheme, worker, worker.scope.now, end, worker.log_weights)
    for channel in range(path.sensor.rows):
        row = start[channel, : worker.lanes]
        increment = known_increment(path, channel)
        if scheme.order:
            area = scheme.areas[run.row, channel] if scheme.gap_order > 1 else 0.0
            _to_residuals(row, end[channel], increment, area, scheme.length)
        else:
            assign_residuals(row, increment, scheme.length, row)
    if path.in_hole and run.settle_owed:
        run.settle_owed(run, worker, start)
    add_log_weights(worker.log_weights, path, start)
    if scheme.gap_order > 1:
        add_log_weights(worker.log_weights, path, end)
    if scheme.gap_order == 2:
        add_scaled(worker.log_weights, 1.0, _gained_at_start(scheme, path, worker))


@kernel
def _to_residuals(start: Floats, end: Floats, increment: float, area: float, length: float) -> None:
    """The sensor at the two ends becomes the residuals of its mean and of its change."""
    for i in range(start.size):
        mean = 0.5 * (start[i] + end[i])
        change = end[i] - start[i]
        start[i] = residual(increment, length, mean)
        end[i] = (length * change - 12 * area) * math.sqrt(1 / 12)


# The term of order 2


def _plug_in_second_order(parts: RunParts, scheme: _Scheme) -> None:
    bound = parts.bound
    particles = bound.particles
    term = _SecondOrder(
        matrices=np.zeros((3, bound.channels, bound.channels)),
        sensor=scheme.sensor,
        diffusion=_diffusion_at_given_time(parts),
        nudged=particles.new_scratch(particles.components),
        changes=particles.new_scratch(bound.channels),
        ones=np.ones(particles.tile_size),
    )
    term.sources = term.diffusion.columns
    if bound.model.names("transition", "z"):
        short = {"dt": Slot("point", (), _SHORT_DT), "z": Slot("point", particles.shape, _Z)}
        term.transition = parts.loop(_at_given_time(bound.like_state("transition"), **short))
        term.sources = particles.components
    scheme.prepare_second_order = functools.partial(_prepare_second_order, term)
    scheme.add_second_order = functools.partial(_add_second_order, term)

    def load(schedule: Schedule) -> None:
        if schedule.integrals:
            term.seen_s = np.nan_to_num(schedule.integrals.seen)
            term.unseen_s = np.ascontiguousarray(np.nan_to_num(schedule.integrals.unseen))

    parts.on_load.append(load)


def _diffusion_at_given_time(parts: RunParts) -> Coefficient:
    """Apart from the move's own, which is not evaluated at the end of a gap."""
    part = parts.bound.diffusion()
    if part is None:
        return Coefficient()
    d = parts.bound.particles.components
    is_matrix = len(part.shape) == 2
    columns = part.shape[1] if is_matrix else d
    diffusion = Coefficient(rows=d, columns=columns, diagonal=not is_matrix)
    if isinstance(part, Bound):
        diffusion.varies = True
        parts.need_scratch(part.size)
        diffusion.loop = parts.loop(_at_given_time(part))
    else:
        diffusion.uniform = part.reshape(-1, 1).copy()
    return diffusion


@kernel
def _prepare_second_order(term: _SecondOrder, run: Run, length: float) -> None:
    """Write R⁻¹ (s − R Δ²/6) R⁻¹, the matrix that multiplies q."""
    path = run.path
    inverse = term.matrices[_INVERSE]
    excess = term.matrices[_EXCESS]
    unseen = term.unseen_s[run.row]
    height = path.precision.shape[1]
    term.nudge = _NUDGE * math.sqrt(length)
    for i in range(len(excess)):
        block = i // height
        factor = noise_factor(path, block)
        for j in range(len(excess)):
            excess[i, j] = term.seen_s[run.row, i, j]
            if j // height == block:
                inverse[i, j] = length * path.precision[block, i % height, j % height]
                scale = min(unseen[i], unseen[j]) - length**2 / 6
                for source in range(factor.shape[1]):
                    excess[i, j] += scale * factor[i % height, source] * factor[j % height, source]
    multiply(term.matrices[_PRODUCT], 1.0, inverse, excess)
    multiply(excess, 1.0, term.matrices[_PRODUCT], inverse)


@kernel
def _add_second_order(term: _SecondOrder, worker: Worker, sensor: Floats, gained: Floats) -> None:
    """Add this end's half of the term to ``gained``, given the sensor there."""
    excess = term.matrices[_EXCESS]
    changes = term.changes[worker.number]
    if term.diffusion.loop:
        term.diffusion.loop(worker, worker.scratch)
    for source in range(term.sources):
        _sense_nudged(term, worker, source, changes)
        for i in range(len(excess)):
            add_scaled(changes[i, : worker.lanes], -1.0, sensor[i])
            for j in range(i + 1):
                if excess[i, j]:
                    scale = excess[i, j] * (0.25 if i == j else 0.5) / term.nudge**2
                    add_product(gained, scale, changes[i], changes[j])


@inlined
def _sense_nudged(term: _SecondOrder, worker: Worker, source: int, out: Floats) -> None:
    """The sensor at x + nudge σ[:, source]."""
    x = worker.x
    nudged = term.nudged[worker.number]
    if term.transition:  # over a time of nudge², the drift is negligible beside the noise
        fill(worker.point[_Z:], 0.0)
        worker.point[_Z + source] = 1.0
        worker.point[_SHORT_DT] = term.nudge * term.nudge
        term.transition(worker, nudged)
    else:
        copy_rows(nudged, x, worker.lanes)
        add_column(nudged, term.nudge, term.diffusion, source, term.ones, worker)
    worker.x = nudged
    term.sensor(worker, out)
    worker.x = x
