"""Once a step on a path: the matrices that all the particles share.

With noise factor D, a step of length δ has noise of covariance R = δ D Dᵀ. The residual
r = δY - sensor δ has precision R⁻¹, and given r the driving noise is
δB = δ Dᵀ R⁻¹ r + √δ (I - δ Dᵀ R⁻¹ D) ζ, with ζ private to the particle. That covers missing
channels too, whose rows of R⁻¹ are zero.
"""

import math

from fastcmv._engine.coefficients import refresh
from fastcmv._engine.path import Path
from fastcmv._engine.run import Run
from fastcmv._errors import ModelError
from fastcmv._kernels.matrices import add_gram, cholesky, clear, invert, multiply
from fastcmv._numba.arrays import Floats
from fastcmv._numba.jit import inlined, kernel, viewing


@viewing
def noise_factor(path: Path, block: int) -> Floats:
    """D for a block of channels. One number may serve all the blocks."""
    return path.factors[min(block, len(path.factors) - 1)]


@viewing
def _increment(path: Path, block: int) -> Floats:
    height = path.gain.shape[1]
    return path.increment[block * height : (block + 1) * height]


@kernel
def _set_precision(path: Path, block: int, covariance: Floats) -> float:
    """Returns the log-determinant over the channels that are seen."""
    log_determinant = cholesky(path.matrices[0], covariance, _increment(path, block))
    if not math.isfinite(log_determinant):
        raise ModelError("sensor_noise must be finite, and leave no channel without its own noise")
    invert(path.precision[block], path.matrices[0])
    return log_determinant


@kernel
def _add_noise(run: Run, length: float) -> None:
    path = run.path
    refresh(path.noise, run.particles.workers[0])
    for block in range(len(path.rest)):
        add_gram(path.rest[block], length, noise_factor(path, block))


@inlined
def gap_length(run: Run) -> float:
    return run.edges[run.segments[run.row + 1]] - run.edges[run.segments[run.row]]


@inlined
def sum_noise_over_gap(run: Run) -> None:
    scope, stop = run.particles.scope, run.segments[run.row + 1]
    start, inputs = scope.start, scope.inputs
    for block in range(len(run.path.rest)):
        clear(run.path.rest[block])
    for segment in range(run.segment, stop):
        steps = run.steps[segment] if run.path.noise.loop else 1
        length = (run.edges[segment + 1] - run.edges[segment]) / steps
        for step in range(steps):
            scope.start, scope.inputs = run.edges[segment] + step * length, run.inputs[segment]
            _add_noise(run, length)
    scope.start, scope.inputs = start, inputs


@inlined
def _open_gap(run: Run) -> None:
    """Add the parts of the likelihood that no particle affects."""
    path = run.path
    sum_noise_over_gap(run)
    for block in range(len(path.rest)):
        log_scale, square = _set_precision(path, block, path.rest[block]), 0.0
        increment, precision = _increment(path, block), path.precision[block]
        for i in range(increment.size):
            log_scale += math.log(2 * math.pi) if precision[i, i] else 0.0
            for j in range(increment.size):
                square += precision[i, j] * increment[i] * increment[j] if precision[i, j] else 0.0
        # The weights take the residuals' density, which loses nothing to a large offset in x.
        run.log_mass += square / 2 if path.sensor.rows else 0.0
        run.log_likelihood -= (log_scale + (0.0 if path.sensor.rows else square)) / 2


@inlined
def _prepare_bridge(path: Path, block: int, covariance: Floats, dt: float) -> None:
    """The law of this step's δY given the rest of the increment, whose covariance is S.

    Its mean is R S⁻¹ rest, and its covariance R - R S⁻¹ R, which is R S⁻¹ (S - R).
    """
    rest, spread = path.rest[block], path.matrices[2]
    _set_precision(path, block, rest)
    multiply(path.pull[block], 1.0, covariance, path.precision[block])
    add_gram(rest, -dt, noise_factor(path, block))
    multiply(spread, 1.0, path.pull[block], rest)
    cholesky(path.jitter[block], spread, _increment(path, block))


@inlined
def _prepare_common_noise(path: Path, block: int, dt: float) -> None:
    factor, gain, hidden = noise_factor(path, block), path.gain[block], path.hidden[block]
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
    path, worker, dt = run.path, run.particles.workers[0], run.particles.scope.dt
    if run.opens_gap:
        _open_gap(run)
        path.bridges = path.common.rows > 0 and not run.closes_gap
    refresh(path.sensor, worker)
    refresh(path.common, worker)
    if path.bridges:
        refresh(path.noise, worker)
    for block in range(len(path.rest) if path.common.rows else 0):
        if path.bridges:
            covariance = path.matrices[1]
            clear(covariance)
            add_gram(covariance, dt, noise_factor(path, block))
            if not run.closes_gap:
                _prepare_bridge(path, block, covariance, dt)
            _set_precision(path, block, covariance)
        _prepare_common_noise(path, block, dt)
