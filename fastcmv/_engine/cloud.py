"""Draw a model's initial cloud into tiles."""

import itertools
import math

from fastcmv._compiler.names import by_name
from fastcmv._errors import ModelError
from fastcmv._kernels.memory import room_for
from fastcmv._measure.particles import Particles
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats


def draw_particles(
    model: Model, n: int, key: int, into: Particles | None = None, span: range | None = None
) -> Particles:
    """``n`` particles from the initial law, in new memory or in that of an earlier run.

    With a ``span``, only those of them.
    """
    span = span or range(n)
    blocks = model.initial.blocks(n, key, by_name(model.params), span)
    first_block = next(blocks)
    shape, first = first_block.shape[1:], 0
    count = span.stop - span.start
    with room_for(count * (2.0 * math.prod(shape) + 1), f"n_particles = {n}"):
        particles = into or Particles(count, shape)
    particles.whole = n
    for block in itertools.chain([first_block], blocks):
        if block.shape[1:] != particles.shape:
            raise ModelError(
                f"initial changed its shape: {particles.shape}, then {block.shape[1:]}"
            )
        particles.write(first, block)
        first += len(block)
    logs = model.initial.log_weights(n)
    set_log_weights(particles, None if logs is None else logs[span.start : span.stop], 0.0)
    return particles


def set_log_weights(particles: Particles, log_weights: Floats | None, log_total: float) -> None:
    """None stands for equal weights."""
    if log_weights is not None:
        particles.log_weights[:] = log_weights
    elif not particles.equal:
        particles.log_weights[:] = 0.0
    particles.equal = log_weights is None
    particles.log_total = math.log(particles.whole) if particles.equal else log_total
