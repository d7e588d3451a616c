"""Put a run together from a bound model, its options and its plugins, and allocate its memory."""

import math
from collections.abc import Iterable

import numpy as np

from fastcmv._compiler.binding import Bound
from fastcmv._compiler.frame import Scope
from fastcmv._compiler.function import UserFunction
from fastcmv._compiler.loops import tile_loop
from fastcmv._compiler.reading import components_read
from fastcmv._engine import euler
from fastcmv._engine.accumulators import add_accumulators
from fastcmv._engine.bound_model import BoundModel, flat_params, size_of
from fastcmv._engine.coefficients import Coefficient
from fastcmv._engine.diagnosis import degenerate_ess
from fastcmv._engine.jitter import jitter_passes, mark_jittered
from fastcmv._engine.methods.watch import add_watch
from fastcmv._engine.options import Options
from fastcmv._engine.parts import UNSTABLE, Plugin, RunParts
from fastcmv._engine.path_noise import prepare_path
from fastcmv._engine.resample import resampler
from fastcmv._engine.run import Motion, Path, Run
from fastcmv._errors import ModelError
from fastcmv._kernels.memory import room_for
from fastcmv._measure.sums import merge, sum_tile
from fastcmv._numba.arrays import Integers, aligned_zeros


def build_run(
    bound: BoundModel, options: Options, plugins: Iterable[Plugin]
) -> tuple[Run, RunParts]:
    """The run, and the parts that it was made of."""
    model = bound.model
    particles = bound.particles
    if model.state_names and len(model.state_names) != particles.components:
        raise ModelError(
            f"names is {model.state_names}, but the state has {particles.components} components"
        )
    parts = RunParts(bound, options)
    if options.resample and (
        model.has("sensor", "log_density") or bound.has_holes or not particles.equal
    ):
        parts.resample = resampler(particles, options.resample)
    if options.jitter:
        parts.after_resampling += jitter_passes(bound.terms, options.jitter)
        parts.at_row.append(mark_jittered)
    particles.scope = Scope(
        params=flat_params(model),
        values=aligned_zeros(bound.terms.values),
        latest=np.zeros(bound.channels),
        explains=True,
    )
    motion = _motion(parts)
    _allow_shorter_steps(parts)
    _add_update(parts)
    accumulators = add_accumulators(parts)
    if options.qmc:
        from fastcmv._engine.qmc.plugin import add_qmc

        add_qmc(parts, motion)
    for plugin in plugins:
        plugin(parts)
    if options.method == "kalman":
        from fastcmv._engine.methods.kalman import add_kalman

        add_kalman(parts)
    _add_laws(parts)
    _add_shorter_steps(parts)
    if options.method == "guided" or (parts.resample and options.method in ("auto", "bootstrap")):
        add_watch(parts, has_plugins=bool(plugins))

    if parts.update_before_move:
        parts.before_move.append(parts.update_before_move)
    motion.normals = parts.normals
    motion.coefficients = tile_loop(tuple(parts.varying), particles.tile_size, True)
    run = Run(
        particles=particles,
        motion=motion,
        path=parts.path,
        prepare_update=parts.prepare_update,
        sweep=parts.sweep,
        choose_steps=parts.choose_steps,
        move=parts.move,
        settle_owed=parts.settle_owed,
        update_weights=parts.update_weights,
        finish_move=euler.apply_after_step if model.has("after_step") else None,
        log_density=parts.log_density,
        sum_tile=sum_tile,
        merge=merge,
        resample=parts.resample,
        each_step=bound.each_step,
        each_row=bound.each_row,
        has_measure=bound.has_measure,
        n_measured=bound.n_measured,
        sums_whole_state=bound.sums_whole_state,
        finishes_rows_apart=parts.finishes_rows_apart,
        least_ess=options.least_ess(parts.ess_threshold),
        degenerate_ess=degenerate_ess(particles.whole),
        memory=np.zeros(size_of(bound.remembered)),
        accumulators=accumulators,
        **{name: tasks for name in _TASK_LISTS if (tasks := getattr(parts, name))},
    )
    _allocate(parts, motion)
    return run, parts


_STEPPED = ("drift", "diffusion", "common_diffusion", "sensor")  # Euler's step holds them
_TASK_LISTS = (
    "before_terms",
    "before_step",
    "before_move",
    "after_move",
    "before_weighing",
    "after_merge",
    "at_row",
    "after_resampling",
    "after_step",
)


def _normals_read(bound: BoundModel, name: str) -> Integers:
    """The components of ``z`` that a function reads. No others are drawn."""
    function = bound.model.parts.get(name)
    size = bound.particles.components
    read = components_read(function, "z", size) if isinstance(function, UserFunction) else []
    return np.array(read, np.int64)


def _motion(parts: RunParts) -> Motion:
    bound = parts.bound
    model = bound.model
    d = bound.particles.components
    diffusion = bound.diffusion()
    is_matrix = diffusion is not None and len(diffusion.shape) == 2
    sources = diffusion.size // d if diffusion is not None and is_matrix else d
    motion = Motion(
        drift=parts.coefficient(bound.like_state("drift"), d),
        diffusion=parts.coefficient(diffusion, d, sources),
        transition=parts.coefficient(bound.like_state("transition"), d, by_particle=True),
        transition_normals=_normals_read(bound, "transition"),
        after_step=parts.loop(bound.like_state("after_step")),
        after_step_normals=_normals_read(bound, "after_step"),
        normals=parts.normals,
    )
    motion.diffusion.diagonal = not is_matrix
    if model.has("transition"):
        sources = int(max(motion.transition_normals, default=-1)) + 1
    parts.noise_sources = sources
    parts.move = euler.transition_move if model.has("transition") else euler.euler_move
    if model.names("after_step", "previous"):
        parts.before_move.append(euler.keep_previous)
    return motion


def _add_update(parts: RunParts) -> None:
    """Cells, schemes and a sensor of samples are imported only by the runs that use them."""
    bound = parts.bound
    model = bound.model
    scheme = parts.options.scheme
    if scheme != "euler":
        from fastcmv._engine.updates import schemes

        schemes.require_assumptions(model, scheme, bound.kind)
    if bound.kind == "samples":
        absent = Coefficient()
        parts.path = Path(sensor=absent, common=absent, noise=absent)
        parts.log_density = parts.loop(bound.number("log_density"))
        # A sample is weighed with the terms of the cloud that has arrived at its time.
        parts.finishes_rows_apart = model.names("log_density", "m") or model.names("sensor", "m")
        if model.has("sensor"):
            from fastcmv._engine.methods.sensor import add_log_density

            add_log_density(parts)
        if model.has("common_diffusion"):
            from fastcmv._engine.population.hidden_noise import add_noise_beside_samples

            add_noise_beside_samples(parts)
    elif model.cells is not None:
        from fastcmv._engine.updates.cells import add_cells

        add_cells(parts, model.cells)
    elif scheme != "euler" and isinstance(sensor := bound.sensor(), Bound):
        schemes.add_scheme(parts, sensor)
    else:  # with a constant sensor, all the schemes agree with Euler's
        _add_euler_update(parts)
    parts.path.weighs = parts.path.sensor.rows > 0
    if bound.has_holes:
        from fastcmv._engine.updates.holes import add_holes

        add_holes(parts)


def _add_euler_update(parts: RunParts) -> None:
    bound = parts.bound
    parts.path = parts.noisy_path(parts.coefficient(bound.sensor(), bound.channels))
    parts.prepare_update = prepare_path
    if bound.model.has("sensor", "common_diffusion") or bound.has_holes:
        parts.update_weights = euler.update_weights
        parts.path.residuals = bound.particles.new_scratch(bound.channels)
        parts.carry_between_steps(bound.channels, gained=bound.model.has("common_diffusion"))


def _allow_shorter_steps(parts: RunParts) -> None:
    """With ``dt=math.inf`` a gap is one step, whatever comes of it."""
    model = parts.bound.model
    dt = parts.options.dt
    if not model.has("transition") and dt != math.inf:
        parts.automatic_steps = dt is None and any(
            model.names(part, "x", "m", "t") for part in _STEPPED
        )
        parts.largest_rate_step = UNSTABLE


def _add_laws(parts: RunParts) -> None:
    """What the terms in ``m`` need beside the cloud itself."""
    bound = parts.bound
    model = bound.model
    if bound.term_data is not None:
        from fastcmv._engine.term_data import add_term_data

        add_term_data(parts, bound.term_data)
    if bound.population:
        bound.population.plug_in(parts)
    may_bridge = bound.kind == "path" and model.has("common_diffusion") and model.cells is None
    may_bridge &= not (parts.options.method == "kalman" and model.has("sensor"))
    reads_measure = any(model.names(part, "m") for part in model.parts) and bound.has_measure
    if may_bridge and reads_measure and not all(t.per_particle for t in model.measure.values()):
        from fastcmv._engine.population.hidden_noise import add_prediction

        add_prediction(parts)


def _add_shorter_steps(parts: RunParts) -> None:
    if parts.automatic_steps:
        from fastcmv._engine.stepping.automatic import add_automatic_steps

        add_automatic_steps(parts)
    if parts.largest_rate_step < math.inf and parts.bound.model.names("drift", "x"):
        from fastcmv._engine.stepping.own_steps import add_own_steps

        add_own_steps(parts)


def _allocate(parts: RunParts, motion: Motion) -> None:
    bound = parts.bound
    particles = bound.particles
    terms = bound.terms
    d = particles.components
    n_attached = size_of(bound.attached)
    for_resampling = d + n_attached + parts.keeps_ancestors if parts.resample else 0
    rows = n_attached + terms.local_rows + for_resampling
    with room_for(particles.n * rows, f"n_particles = {particles.n}"):
        particles.attached = particles.new_rows(n_attached)
        particles.local = particles.new_rows(terms.local_rows)
        if parts.resample:
            particles.spare = particles.new_rows(d)
            particles.spare_attached = particles.new_rows(n_attached)
        if parts.keeps_ancestors:
            particles.ancestors = np.zeros(particles.n * bool(parts.resample), np.int64)
    particles.add_workers(
        scratch=max(parts.scratch_rows, terms.scratch_rows, d),
        z=d * (bound.model.names("transition", "z") or bound.model.names("after_step", "z")),
        previous=d * bound.model.names("after_step", "previous"),
        point=max(parts.point_size, terms.point_size),
    )
    for worker in particles.workers if parts.quasi_normals else ():
        worker.quasi_normals = parts.quasi_normals
        worker.quasi_uniforms = parts.quasi_uniforms
