"""Where a run's particles come from: the initial law, or a snapshot of an earlier run."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastcmv._cloud import Cloud
from fastcmv._compiler.names import by_name
from fastcmv._errors import ModelError
from fastcmv._kernels.memory import room_for
from fastcmv._measure.particles import Particles
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats


def draw_particles(
    model: Model,
    n: int,
    key: int,
    into: Particles | None = None,
    span: range | None = None,
    admit: Callable[[Particles], None] | None = None,
    *,
    qmc: bool = False,
) -> Particles:
    """``n`` particles from the initial law, in new memory or in that of an earlier run.

    With a ``span``, only those of them. ``admit`` sees the first block, and may refuse the rest.
    """
    span = span or range(n)
    count = span.stop - span.start
    blocks = model.initial.blocks(n, key, by_name(model.params), span, qmc=qmc)
    first_block = next(blocks)
    shape = first_block.shape[1:]
    with room_for(0 if into else count * (math.prod(shape) + 1.0), f"n_particles = {n}"):
        particles = into or Particles(count, shape)
    particles.whole = n
    require_shape(first_block, particles)
    particles.write(0, first_block)
    if admit:
        admit(particles)
    first = len(first_block)
    for block in blocks:
        require_shape(block, particles)
        particles.write(first, block)
        first += len(block)
    logs = model.initial.log_weights(n)
    logs = None if logs is None else logs[span.start : span.stop]
    _set_log_weights(particles, logs, 0.0, used=into is not None)
    return particles


def state_size(model: Model, n: int) -> int:
    """The components of a state, from the first block of a cloud of ``n``."""
    return next(model.initial.blocks(n, 0, by_name(model.params)))[0].size


def require_shape(block: Floats, particles: Particles) -> None:
    if block.shape[1:] != particles.shape:
        raise ModelError(f"initial changed its shape: {particles.shape}, then {block.shape[1:]}")


def _set_log_weights(
    particles: Particles, log_weights: Floats | None, log_total: float, *, used: bool
) -> None:
    """None stands for equal weights. Memory that was never ``used`` is zero, and stays unmapped."""
    if log_weights is not None:
        particles.log_weights[:] = log_weights
    elif used:
        particles.log_weights[:] = 0.0
    particles.equal = log_weights is None
    particles.log_total = math.log(particles.whole) if particles.equal else log_total


class Snapshot(NamedTuple):
    """All that a run carries from one row to the next, apart from its `Clock`."""

    x: Floats
    log_weights: Floats | None  # not normalised; None if they are equal
    log_total: float
    log_mass: float = 0.0
    log_likelihood: float = 0.0
    step: int = 0
    row: int = 0
    latest: Floats | None = None
    dt: float = 0.0  # of the last step
    # By the names that `BoundModel.attach` and `remember` were given. What is absent is zero.
    attached: Mapping[str, Floats] = {}  # of shape (particles, numbers)
    memory: Mapping[str, Floats | list[float]] = {}

    @classmethod
    def of(cls, particles: Particles, *, copy: bool, **counters: Any) -> "Snapshot":
        log_weights = None if particles.equal else np.array(particles.log_weights, copy=copy)
        return cls(particles.states(copy=copy), log_weights, particles.log_total, **counters)

    def cloud(self) -> Cloud:
        return Cloud._adopt(self.x, self.log_weights)

    def particles(self, whole: int) -> Particles:
        """In new memory, as all or part of a cloud of so many."""
        with room_for(self.x.size + len(self.x), f"n_particles = {whole}"):
            particles = Particles(len(self.x), self.x.shape[1:])
        particles.whole = whole
        self.put_into(particles)
        return particles

    def put_into(self, particles: Particles) -> None:
        particles.write(0, self.x)
        _set_log_weights(particles, self.log_weights, self.log_total, used=True)
