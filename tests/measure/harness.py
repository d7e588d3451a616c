"""Read any term's values on a given cloud, and at points away from it."""

import numpy as np

import fastcmv as fc
from fastcmv._engine.engine import Engine, schedule_data
from fastcmv._engine.options import Options
from fastcmv._measure.particles import Particles
from fastcmv._numba.jit import kernel

NO_DATA = fc.Observations.from_increments([0.0], dt=1.0)


@kernel
def _probe(stage, others):
    for i in range(len(stage.probes)):
        stage.probes[i](others)


def _read(particles, slot, scope):
    if not slot.varies:
        return scope.values[slot.offset :][: slot.size].reshape(slot.shape).copy()
    rows = particles.local[:, slot.offset : slot.offset + slot.size].swapaxes(1, 2)
    return rows.reshape(-1, *slot.shape)[: particles.n].copy()


def measured(terms, x, weights=None, *, at=None, params=None):
    """The terms by name, for a cloud that stands still; with ``at``, at those points."""
    model = fc.Model(initial=fc.Cloud(x, weights), measure=terms, params=params)
    options = Options.checked(model, len(x), None, None, 0.5, None)
    data = schedule_data(model, NO_DATA, options, None)
    engine = Engine(model, options, data.layout, 0)
    engine.load(data.schedule)
    engine.walk(False)
    particles, planner = engine.particles, engine.bound.terms
    if at is not None:
        particles = Particles(len(at), particles.shape)
        particles.write(0, np.asarray(at, float))
        particles.local = particles.new_rows(planner.local_rows)
        _probe(engine.run.each_step, particles)
    return {name: _read(particles, slot, engine.scope) for name, slot in planner.measure.items()}
