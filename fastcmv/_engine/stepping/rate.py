"""How fast the drift changes around each particle: its *rate*.

The rate is the size of the largest eigenvalue of the drift's Jacobian J. Euler's step of length h
is accurate while rate × h is small, and unstable where that is above 2. It is found by a few steps
of the power method, with J v taken by a finite difference, so users write no derivative.
"""

import math
from collections.abc import Callable

from fastcmv._engine.coefficients import add_column
from fastcmv._engine.euler import add_drift, evaluate_coefficients
from fastcmv._engine.run import Motion, Run
from fastcmv._kernels.rows import fill
from fastcmv._measure.particles import Particles, Worker
from fastcmv._numba.arrays import Floats, Floats3
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Struct

# The rate × step to aim for where a step must be cut. It leaves a stationary variance 2.5% too
# large; half of it would halve that, at twice the work.
ACCURATE = 0.05
# The finite difference, as a part of one step's displacement. Larger would reach past the curvature
# of a stiff drift, and smaller would be lost to rounding.
_NUDGE = 2.0**-20


class RateProbe(Struct):
    """Scratch. All but `sizes` have a row for each component."""

    update_shared: Callable[[Run, Worker], None] | None  # lets `m` follow the states tried
    powers: int  # of J: one is exact for one component
    drift: Floats3  # at the state itself
    direction: Floats3  # v, which becomes h J v
    nudged: Floats3
    nudged_drift: Floats3
    scales: Floats3  # the inverse of each component's own size, so that its units do not matter
    sizes: Floats3  # two rows: of the direction after the first power, and after the last

    def __init__(
        self, particles: Particles, workers: int, update_shared: Callable[..., None] | None = None
    ) -> None:
        d = particles.components
        super().__init__(update_shared=update_shared, powers=3 if d > 1 or update_shared else 1)
        for name in ("drift", "direction", "nudged", "nudged_drift", "scales"):
            setattr(self, name, particles.new_scratch(d, workers))
        self.sizes = particles.new_scratch(2, workers)


@kernel
def evaluate_drift(out: Floats, x: Floats, probe: RateProbe, run: Run, worker: Worker) -> None:
    """The drift at the states ``x``. The other coefficients there are left in scratch."""
    worker.x = x
    if probe.update_shared:
        probe.update_shared(run, worker)
    evaluate_coefficients(run.motion, worker)
    for component in range(len(out)):
        fill(out[component, : worker.lanes], 0.0)
    add_drift(out, 1.0, run.motion, worker)


@inlined
def add_diffusion(out: Floats, scale: float, motion: Motion, noise: Floats, worker: Worker) -> None:
    """out += scale σ ξ, where each source of noise takes the next row of ``noise``, in a ring."""
    for source in range(motion.diffusion.columns):
        add_column(out, scale, motion.diffusion, source, noise[source % len(noise)], worker)


@kernel
def rate_times_step(
    out: Floats, x: Floats, h: float, probe: RateProbe, run: Run, worker: Worker
) -> None:
    """Write each particle's rate × h, or 0 where the drift is not defined around it.

    ``probe.drift`` must hold the drift at ``x``, and ``probe.direction`` a step's displacement.
    """
    first, last = probe.sizes[worker.number]
    direction = probe.direction[worker.number]
    scales = probe.scales[worker.number]
    lanes = worker.lanes
    for component in range(len(x)):
        for i in range(lanes):
            scales[component, i] = abs(direction[component, i])
    if not _multiply_by_jacobian(x, h, probe, run, worker):
        fill(out[:lanes], 0.0)
        return
    if probe.powers == 1:
        for i in range(lanes):
            out[i] = abs(direction[0, i]) / scales[0, i]
    else:
        for component in range(len(x)):
            for i in range(lanes):
                size = scales[component, i] + abs(direction[component, i])
                scales[component, i] = 1 / size if size > 0 else 0.0
        _scaled_size(first[:lanes], direction, scales)
        # Two more powers, since an oscillator's J only has its rate as the root of that of J².
        defined = _multiply_by_jacobian(x, h, probe, run, worker)
        defined = defined and _multiply_by_jacobian(x, h, probe, run, worker)
        _scaled_size(last[:lanes], direction, scales)
        for i in range(lanes):
            out[i] = math.sqrt(last[i] / first[i]) if defined else 0.0
    for i in range(lanes):
        out[i] = 0.0 if math.isnan(out[i]) else out[i]


@kernel
def _scaled_size(out: Floats, direction: Floats, scales: Floats) -> None:
    fill(out, 0.0)
    for component in range(len(direction)):
        for i in range(out.size):
            out[i] += abs(direction[component, i]) * scales[component, i]


@kernel
def _multiply_by_jacobian(x: Floats, h: float, probe: RateProbe, run: Run, worker: Worker) -> bool:
    """direction = h J direction. Returns whether the model's functions could be evaluated."""
    direction = probe.direction[worker.number]
    nudged = probe.nudged[worker.number]
    drift = probe.drift[worker.number]
    nudged_drift = probe.nudged_drift[worker.number]
    for component in range(len(x)):
        for i in range(worker.lanes):
            nudged[component, i] = x[component, i] + _NUDGE * direction[component, i]
    if not try_drift(nudged_drift, nudged, probe, run, worker):
        return False
    for component in range(len(x)):
        for i in range(worker.lanes):
            direction[component, i] = (nudged_drift[component, i] - drift[component, i]) * (
                h / _NUDGE
            )
    return True


@kernel
def try_drift(out: Floats, x: Floats, probe: RateProbe, run: Run, worker: Worker) -> bool:
    """`evaluate_drift` at states that no particle has, where a function may rightly raise."""
    try:
        evaluate_drift(out, x, probe, run, worker)
    except Exception:
        worker.failure[0] = 0
        return False
    return True
