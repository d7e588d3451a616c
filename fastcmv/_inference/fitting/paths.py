"""Trajectories of the state for draws of the parameters.

The run that a chain accepted is made again from its seed. One of its last particles, drawn by
weight and traced back through its ancestors, then has the posterior's exact law for any number of
particles (Andrieu, Doucet and Holenstein, 2010).
"""

import functools

import numpy as np
from scipy import special

from fastcmv._engine.engine import Engine
from fastcmv._engine.options import Options
from fastcmv._engine.parts import RunParts
from fastcmv._engine.run import Run
from fastcmv._inference.fitting.likelihood import Problem, series_seed
from fastcmv._kernels.memory import room_for
from fastcmv._kernels.rows import copy
from fastcmv._numba.arrays import Floats, Floats1, Floats2, Floats3
from fastcmv._numba.jit import kernel
from fastcmv._numba.structs import Struct


class _Genealogy(Struct):
    states: Floats3  # (rows, components, particles)
    parents: Floats2  # each particle's ancestor in the row before
    log_weights: Floats1  # of the last row
    place_row: int  # the attached row in which a particle hands its place to its children

    def plug_in(self, rows: int, parts: RunParts) -> None:
        particles = parts.bound.particles
        n = particles.n
        with room_for(rows * n * (particles.components + 1.0), f"paths from {n} particles"):
            self.states = np.empty((rows, particles.components, n))
            self.parents = np.empty((rows, n))
        self.log_weights = np.empty(n)
        self.place_row = parts.bound.attach("place", ()).offset
        parts.at_row.append(functools.partial(_keep_row, self))


@kernel
def _keep_row(genealogy: _Genealogy, run: Run) -> None:
    """Write this row of the genealogy, and give each particle its own place."""
    particles = run.particles
    _, components, size = particles.x.shape
    for i in range(particles.n):
        tile, lane = divmod(i, size)
        for component in range(components):
            genealogy.states[run.row, component, i] = particles.x[tile, component, lane]
        genealogy.parents[run.row, i] = particles.attached[tile, genealogy.place_row, lane]
        particles.attached[tile, genealogy.place_row, lane] = i
    copy(genealogy.log_weights, particles.log_weights)


def draw_paths(
    problem: Problem, options: Options, number: int, states: Floats, seeds: np.ndarray
) -> Floats:
    """For one series of the panel, a path from the run at each of the chains' ``states``."""
    data = problem.panel[number]
    rows = len(data.schedule.times)
    genealogy = _Genealogy()
    plugin = functools.partial(genealogy.plug_in, rows)
    engine = Engine(data.start(problem.model), options, data.layout, 0, plugins=[plugin])
    paths = np.empty((len(states), rows, engine.particles.components))
    for draw, (u, seed) in enumerate(zip(states, seeds, strict=True)):
        engine.restart(data.start(problem.model_at(u)), series_seed(seed, number))
        engine.load(data.schedule)
        engine.walk(False)
        rng = np.random.default_rng([seed, number, draw])
        particle = rng.choice(options.n_particles, p=special.softmax(genealogy.log_weights))
        for row in reversed(range(rows)):
            paths[draw, row] = genealogy.states[row, :, particle]
            particle = int(genealogy.parents[row, particle])
    return paths.reshape(len(states), rows, *engine.particles.shape)
