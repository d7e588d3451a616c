"""Sequential quasi-Monte Carlo (Gerber and Chopin, 2015), as a plugin.

The particles take their ancestors and their normals from evenly spread points, in the order in
which they stand along a line or a space-filling curve. So each small region of the cloud gets a
fair share of each, and neighbours get opposite normals. One particle's draws have the same law as
without it, which keeps the likelihood unbiased.

Resampling leaves the cloud in order. At other steps the particles stay where they are in memory,
with all that they carry, and each looks up its place in the order.
"""

import functools

import numpy as np

from fastcmv._engine.coefficients import Coefficient
from fastcmv._engine.noise import draw_independent_normals
from fastcmv._engine.parts import RunParts
from fastcmv._engine.qmc.ordering import Ordering, find_places, resample
from fastcmv._engine.resample import BY_STRATA
from fastcmv._engine.run import JITTERED, Motion, Run
from fastcmv._kernels.draws.batch import Batch, address, first_index, words_at
from fastcmv._kernels.draws.continuous import NORMALS, UNIFORMS
from fastcmv._kernels.qmc.lattice import (
    MULTIPLIERS,
    fill_paired_points,
    fill_points,
    mirror,
    open_unit_interval,
    paired_word,
    to_normals,
)
from fastcmv._kernels.random import Purpose, fill_normals, random_words, whole_blocks
from fastcmv._measure.particles import Worker
from fastcmv._numba.arrays import Floats, Integers, Integers2
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Struct

# With more components than this, finding places between resamplings costs more than it gains.
_MOST_PLACED = 3
# A smaller cloud cannot spare particles from its centre for its tails.
_LEAST_FOR_TAILS = 64
# How many of a function's draws from ``rng`` may take dimensions that the normals leave over.
_RNG_DRAWS = {"transition": 8, "after_step": 4}
# What a step knows of the order.
_UNORDERED, _IN_ORDER, _PLACED = range(3)


class _QuasiNoise(Struct):
    ordering: Ordering
    # By purpose and draw: the lattice's dimension, or else one of the two values below.
    dimensions: Integers2
    finds_places: bool
    order: int
    memory_at: int  # holds one more than the step that began with the cloud in order, if any did


_PAIRED = -1
_INDEPENDENT = -2


def add_qmc(parts: RunParts, motion: Motion) -> None:
    bound = parts.bound
    particles = bound.particles
    d = particles.components
    # Accumulators are about to be zeroed, so they say nothing of a particle's future.
    axes = sorted(set(range(d)) - {component % d for component in bound.model.reset}) or range(d)
    ordering = parts.ordering = Ordering(particles, np.array(axes, np.int64))
    if parts.resample and parts.options.resample in BY_STRATA:
        parts.resample = functools.partial(resample, ordering)
        if _gains_from_tails(parts):
            ordering.favour_tails()
            parts.at_row.append(functools.partial(_foresee_jitter, ordering))
    if not parts.options.jitter:  # which blurs the law at every resampling
        parts.ess_threshold = _ess_threshold(len(axes), particles.whole)
    dimensions = _dimensions(parts, motion)
    noise = _QuasiNoise(
        ordering=ordering,
        dimensions=dimensions,
        finds_places=len(axes) <= _MOST_PLACED and dimensions.max() >= 0,
        memory_at=bound.remember("qmc.in_order", ()).offset,
    )
    parts.quasi_normals = functools.partial(_quasi_normals, noise)
    if any(bound.model.names(name, "rng") for name in _RNG_DRAWS):
        parts.quasi_uniforms = functools.partial(_quasi_uniforms, noise)
    parts.before_step.append(functools.partial(_find_order, noise))
    parts.after_step.append(functools.partial(_remember_order, noise))


def _gains_from_tails(parts: RunParts) -> bool:
    """Whether the steps are short and on a line, and nothing needs children of equal weight."""
    model = parts.bound.model
    particles = parts.bound.particles
    options = parts.options
    diffuses_on_line = particles.components == 1 and model.has("diffusion")
    terms = (*model.measure.values(), *options.record.values())
    reads_weights = all(getattr(term, "weighted", True) for term in terms)
    return (
        diffuses_on_line
        and parts.bound.kind == "path"
        and particles.n >= _LEAST_FOR_TAILS
        and options.ess_threshold is None
        and options.method != "kalman"
        and reads_weights
        and not (options.jitter or model.population)
    )


def _ess_threshold(axes: int, n: int) -> float:
    """Uneven weights undo the evenness of the points, but resampling adds noise of its own.

    That noise is less where neighbours in the order are close: in few dimensions, and at large N.
    In many dimensions, frequent resampling would also take too much of the time.
    """
    if axes == 1:
        return 1.0
    return min(max(1 - 0.8 * n**-0.25, 0.5), 1.0 if axes <= _MOST_PLACED else 0.9)


def _dimensions(parts: RunParts, motion: Motion) -> Integers:
    """Deal out the lattice's dimensions to a step's normals, the best to those of the move."""
    path = parts.path
    counts = {name: n * parts.bound.model.names(name, "rng") for name, n in _RNG_DRAWS.items()}
    draws = {
        Purpose.MOVE: _sources(motion.diffusion) or motion.transition_normals.tolist(),
        Purpose.BRIDGE: range(parts.bound.channels if path.common.columns else 0),
        Purpose.AFTER_STEP: motion.after_step_normals.tolist(),
        Purpose.UNSEEN: range(path.common.columns),
        Purpose.MOVE_RNG: range(counts["transition"]),
        Purpose.AFTER_STEP_RNG: range(counts["after_step"]),
    }
    widest = max(max(each, default=0) for each in draws.values()) + 1
    dimensions = np.full((max(draws) + 1, widest), _INDEPENDENT)
    unused = iter(range(len(MULTIPLIERS)))
    for purpose, numbers in draws.items():
        for draw in numbers:
            dimensions[purpose, draw] = next(unused, _PAIRED)
    return dimensions


def _sources(diffusion: Coefficient) -> list[int]:
    """The sources of noise, but for those that a constant zero turns off."""
    is_constant = diffusion.diagonal and not (diffusion.varies or diffusion.loop)
    return [j for j in range(diffusion.columns) if not is_constant or diffusion.uniform[j, 0]]


@kernel
def _foresee_jitter(ordering: Ordering, run: Run) -> None:
    ordering.jitter_follows = run.table[JITTERED, run.row] != 0


@kernel
def _find_order(noise: _QuasiNoise, run: Run) -> None:
    if run.memory[noise.memory_at] == run.particles.scope.step + 1:
        noise.order = _IN_ORDER
    elif run.moves and noise.finds_places:
        find_places(noise.ordering)
        noise.order = _PLACED
    else:
        noise.order = _UNORDERED


@kernel
def _remember_order(noise: _QuasiNoise, run: Run) -> None:
    """In the run's memory, so that a checkpoint knows it too."""
    if noise.ordering.resampled:
        run.memory[noise.memory_at] = run.particles.scope.step + 1
        noise.ordering.resampled = False


@inlined
def _dimension_of(noise: _QuasiNoise, purpose: int, draw: int) -> int:
    purposes, draws = noise.dimensions.shape
    return noise.dimensions[purpose, draw] if purpose < purposes and draw < draws else _INDEPENDENT


@kernel
def _quasi_normals(
    noise: _QuasiNoise, row: Floats, worker: Worker, purpose: int, step: int, draw: int
) -> None:
    """Fill a row of the tile. Overwrites ``worker.work``."""
    scope = worker.scope
    dimension = _dimension_of(noise, purpose, draw)
    # The order says nothing of a population's members, or of another step.
    if dimension == _INDEPENDENT or worker.moves_members or step != scope.step:
        draw_independent_normals(row, worker, purpose, step, draw)
        return
    live = whole_blocks(worker.lanes)
    halves = worker.work[: live // 2]
    if dimension == _PAIRED or noise.order == _UNORDERED:
        first = scope.origin + worker.first
        fill_normals(
            worker.work[: whole_blocks(live // 2)], row, scope.key, purpose, step, first, draw
        )
        mirror(row, halves)
        return
    multiplier = MULTIPLIERS[dimension]
    shift = random_words(scope.key, purpose, step, scope.origin, draw)[0]
    if noise.order == _IN_ORDER:
        fill_points(halves, multiplier, shift, worker.first // 2)
        to_normals(halves)
        mirror(row, halves)
    else:
        places = noise.ordering.cells[worker.first :]
        fill_paired_points(row[: worker.lanes], multiplier, shift, places)
        to_normals(row[: worker.lanes])


@kernel
def _quasi_uniforms(noise: _QuasiNoise, batch: Batch) -> None:
    """Fill ``batch.out`` with the uniforms behind a draw of ``rng`` that needs just one."""
    dimension = _dimension_of(noise, batch.purpose, batch.number)
    out = batch.out[: batch.size]
    if dimension < 0 or noise.order == _UNORDERED:  # then neighbours get mirror images
        shared = address(batch, UNIFORMS)
        first = first_index(batch)
        for i in range(out.size):
            word = words_at(shared, (first + i) >> 1)[0]
            out[i] = open_unit_interval(paired_word(np.uint64(0), word, first + i))
        return
    multiplier = MULTIPLIERS[dimension]
    shift = words_at(address(batch, NORMALS), batch.origin)[0]
    first = batch.tile_start + batch.first
    if noise.order == _IN_ORDER:
        for i in range(out.size):
            out[i] = open_unit_interval(paired_word(multiplier, shift, first + i))
    else:
        fill_paired_points(out, multiplier, shift, noise.ordering.cells[first:])
