"""The noise of a path: the matrices that all the particles share in a step, and Y's bridge.

With the noise factor D, a step of length δ has noise of covariance R = δ D Dᵀ. The residual
r = δY − sensor δ has precision R⁻¹, and given r the driving noise is

    δB = δ Dᵀ R⁻¹ r + √δ (I − δ Dᵀ R⁻¹ D) ζ,

with ζ private to the particle. That covers missing channels too, whose rows of R⁻¹ are zero.
"""

import math

from fastcmv._engine.coefficients import refresh
from fastcmv._engine.noise import draw_normals
from fastcmv._engine.run import Path, Run
from fastcmv._errors import ModelError
from fastcmv._kernels.matrices import add_gram, cholesky, clear, invert, multiply
from fastcmv._kernels.random import Purpose
from fastcmv._kernels.rows import add_product, add_scaled, copy, fill
from fastcmv._measure.particles import Worker
from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import inlined, kernel, viewing

# A pivot this small beside its diagonal entry is rounding error, which nearly dependent channels
# before it magnify far beyond the machine's precision.
_SINGULAR = 1e-11
_FACTOR, _STEP_COVARIANCE, _BRIDGE_COVARIANCE = range(3)  # in `Path.matrices`


@viewing
def noise_factor(path: Path, block: int) -> Floats:
    """D for a block of channels. One number may serve all the blocks."""
    return path.factors[min(block, len(path.factors) - 1)]


@viewing
def _increment(path: Path, block: int) -> Floats:
    height = path.gain.shape[1]
    return path.increment[block * height : (block + 1) * height]


@inlined
def gap_length(run: Run) -> float:
    return run.edges[run.segments[run.row + 1]] - run.edges[run.segments[run.row]]


@kernel
def factor_seen(factor: Floats, covariance: Floats, increment: Floats) -> None:
    """Cholesky's factor of the channels that are seen, with zeros for the others."""
    for i in range(len(factor)):
        for j in range(len(factor)):
            missing = math.isnan(increment[i]) or math.isnan(increment[j])
            factor[i, j] = 0.0 if missing else covariance[i, j]
    cholesky(factor, factor, _SINGULAR)


@kernel
def invert_seen(inverse: Floats, covariance: Floats, increment: Floats, factor: Floats) -> float:
    """Invert the covariance of the channels that are seen, and return its log-determinant."""
    factor_seen(factor, covariance, increment)
    log_determinant = 0.0
    for i in range(len(factor)):
        if not math.isnan(increment[i]):
            log_determinant += 2 * math.log(factor[i, i])
    if not math.isfinite(log_determinant):
        raise ModelError("sensor_noise must be finite, and leave no channel without its own noise")
    invert(inverse, factor)
    return log_determinant


@inlined
def _set_precision(path: Path, block: int, covariance: Floats) -> float:
    increment = _increment(path, block)
    return invert_seen(path.precision[block], covariance, increment, path.matrices[_FACTOR])


@kernel
def _add_noise(run: Run, length: float) -> None:
    path = run.path
    refresh(path.noise, run.particles.workers[0])
    for block in range(len(path.rest)):
        add_gram(path.rest[block], length, noise_factor(path, block))


@inlined
def sum_noise_over_gap(run: Run) -> None:
    """Set ``path.rest`` to the covariance of the whole gap's noise, which may change in time."""
    scope = run.particles.scope
    start = scope.start
    inputs = scope.inputs
    for block in range(len(run.path.rest)):
        clear(run.path.rest[block])
    for segment in range(run.segment, run.segments[run.row + 1]):
        steps = run.steps[segment] if run.path.noise.loop else 1
        length = (run.edges[segment + 1] - run.edges[segment]) / steps
        scope.inputs = run.inputs[segment]
        for step in range(steps):
            scope.start = run.edges[segment] + step * length
            _add_noise(run, length)
    scope.start = start
    scope.inputs = inputs


@inlined
def add_shared_likelihood(run: Run, log_scale: float, square: float) -> None:
    """The parts of a gap's likelihood that no particle affects.

    For the gap's covariance R, ``log_scale`` is log det 2πR and ``square`` is ΔYᵀ R⁻¹ ΔY. The
    weights take the residuals' own density, which loses no digits to a large offset in x.
    """
    if run.path.weighs:
        run.log_mass += square / 2
        run.log_likelihood -= log_scale / 2
    else:
        run.log_likelihood -= (log_scale + square) / 2


@inlined
def _open_gap(run: Run) -> None:
    path = run.path
    sum_noise_over_gap(run)
    if path.in_hole:
        size = path.rest.size
        add_scaled(path.rest.reshape(size), 1.0, path.owed_noise.reshape(size))
    for block in range(len(path.rest)):
        log_scale = _set_precision(path, block, path.rest[block])
        increment = _increment(path, block)
        precision = path.precision[block]
        square = 0.0
        for i in range(increment.size):
            log_scale += math.log(2 * math.pi) if precision[i, i] else 0.0
            for j in range(increment.size):
                square += precision[i, j] * increment[i] * increment[j] if precision[i, j] else 0.0
        add_shared_likelihood(run, log_scale, square)


@inlined
def _prepare_bridge(path: Path, block: int, covariance: Floats, dt: float) -> None:
    """The law of this step's δY given the rest of the increment, whose covariance is S.

    Its mean is R S⁻¹ rest, and its covariance R − R S⁻¹ R, which is R S⁻¹ (S − R).
    """
    rest = path.rest[block]
    bridge_covariance = path.matrices[_BRIDGE_COVARIANCE]
    _set_precision(path, block, rest)
    multiply(path.bridge_pull[block], 1.0, covariance, path.precision[block])
    add_gram(rest, -dt, noise_factor(path, block))
    multiply(bridge_covariance, 1.0, path.bridge_pull[block], rest)
    factor_seen(path.bridge_noise[block], bridge_covariance, _increment(path, block))


@inlined
def _prepare_common_noise(path: Path, block: int, dt: float) -> None:
    """``gain`` and ``hidden``: the two matrices in the formula for δB."""
    factor = noise_factor(path, block)
    gain = path.gain[block]
    hidden = path.hidden[block]
    multiply(gain, dt, path.precision[block], factor)
    seen = 0
    for channel in range(len(factor)):
        seen += path.precision[block, channel, channel] != 0
    for i in range(len(hidden)):
        for j in range(len(hidden)):
            unexplained = 1.0 if i == j else 0.0
            for channel in range(len(factor)):
                unexplained -= gain[channel, i] * factor[channel, j]
            hidden[i, j] = math.sqrt(dt) * unexplained if seen < len(hidden) else 0.0


@kernel
def prepare_path(run: Run) -> None:
    """Once a step, before the sweep: write the path's matrices."""
    path = run.path
    worker = run.particles.workers[0]
    dt = run.particles.scope.dt
    if run.opens_gap:
        _open_gap(run)
        path.bridges = path.common.rows > 0 and not run.closes_gap
    refresh(path.sensor, worker)
    refresh(path.common, worker)
    if not path.common.rows:
        return
    if path.bridges:
        refresh(path.noise, worker)
    for block in range(len(path.rest)):
        if path.bridges:
            covariance = path.matrices[_STEP_COVARIANCE]
            clear(covariance)
            add_gram(covariance, dt, noise_factor(path, block))
            if not run.closes_gap:
                _prepare_bridge(path, block, covariance, dt)
            _set_precision(path, block, covariance)
        _prepare_common_noise(path, block, dt)


@kernel
def draw_bridge(run: Run, worker: Worker, increments: Floats, gained: Floats) -> None:
    """Draw each particle's δY into ``increments``, and divide its weight by that draw's density.

    ``path.carry`` holds what remains of the gap's increment. The last step takes all of it.
    """
    path = run.path
    lanes = worker.lanes
    rest = path.carry[worker.tile]
    height = path.bridge_pull.shape[1]
    if run.opens_gap:
        fill(gained, 0.0)
    for channel in range(path.increment.size):
        if run.opens_gap:
            fill(rest[channel, :lanes], path.increment[channel])
            if path.in_hole:
                add_scaled(rest[channel, :lanes], -1.0, worker.attached[path.owed_row + channel])
        if run.closes_gap:
            copy(increments[channel, :lanes], rest[channel])
        else:
            fill(increments[channel, :lanes], 0.0)
    if run.closes_gap:
        return
    z = worker.noise
    for channel in range(path.increment.size):
        if math.isnan(path.increment[channel]):
            continue
        block, j = divmod(channel, height)
        draw_normals(z, worker, Purpose.BRIDGE.value, worker.scope.step, channel)
        add_product(gained, 0.5, z, z)
        for i in range(height):
            row = increments[block * height + i, :lanes]
            add_scaled(row, path.bridge_pull[block, i, j], rest[channel])
            add_scaled(row, path.bridge_noise[block, i, j], z)
    for channel in range(path.increment.size):
        add_scaled(rest[channel, :lanes], -1.0, increments[channel])
