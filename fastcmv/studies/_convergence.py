"""Convergence in the number of particles, in the step, and in both, on shared noise."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from fastcmv._data.numbers import as_float, as_floats
from fastcmv._data.observations import Observations
from fastcmv._engine.engine import ScheduledData
from fastcmv._engine.options import whole_number
from fastcmv._engine.progress import Progress, check_progress
from fastcmv._kernels.seeds import settle_seed
from fastcmv._model import Model
from fastcmv.studies._coupling import Coupling, Design, Settings
from fastcmv.studies._grids import (
    StepGrid,
    coarse_grid,
    longest_step_of,
    plan_steps,
    require_refinable,
)
from fastcmv.studies._table import Convergence

Data = Observations | Iterable[Observations]
Exact = Callable[[Observations], Mapping[str, Any]]

_REPEATS = 20
_REFERENCE = 50  # times the largest size
_FINER = 8  # than the shortest step


def convergence_in_particles(
    model: Model,
    observations: Data,
    n_particles: Iterable[int],
    *,
    exact: Exact | None = None,
    reference: int | None = None,
    dt: float | None = None,
    inputs: Any = None,
    **options: Any,
) -> Convergence:
    """How far N particles stray from twins that have the same noise but see the true measure.

    The error is e_N = max over time of (1/N) Σ |X - X̄|², averaged over the repeats.

    Args:
        observations: one data set, or a list of them on the same times.
        n_particles: the sizes to try.
        exact: from observations to a dict of the model's measure terms, a row for each time.
        reference: otherwise the true measure is that of an independent cloud of this size, by
            default 50 times the largest.

    Other options, beside ``seed`` and ``progress``:
        repeats: runs on each data set: by default 20 on a single one, else 1.
        alpha, beta: of the multiplier Ψ = exp(-alpha A) and the stopping time, when A passes beta.
        n_times: at how many times to take the ``history``, at most; by default 11.
        component: of the state, for W1.
    """
    sizes = _sizes(n_particles)

    def design(data: Observations) -> Design:
        fine = plan_steps(model, data, dt, inputs)
        if not model.measure:
            raise ValueError(
                "the model has no measure terms, so each particle equals its twin; for the error "
                "of its estimates use fc.studies.advise"
            )
        families = [(n, [StepGrid(fine)]) for n in sizes]
        return _with_true_measure(Design(fine, families), data, exact, reference)

    return run_study("n_particles", model, observations, design, **options)


def convergence_in_step(
    model: Model,
    observations: Data,
    n_particles: int,
    dt: Iterable[float],
    *,
    finest: float | None = None,
    inputs: Any = None,
    **options: Any,
) -> Convergence:
    """How far particles with steps of ``dt`` stray from a finer run on the same Brownian path.

    On a path, the fine run takes one step a gap, and the others see the coarsened path. On
    samples it takes steps of ``finest``, by default an eighth of the shortest ``dt``. The other
    arguments are those of `convergence_in_particles`.
    """
    n, steps = whole_number(n_particles, "n_particles"), as_floats(_several(dt, "dt"), "dt")
    if steps.ndim != 1 or not ((steps > 0) & (steps < math.inf)).all():
        raise ValueError(f"dt must be a list of positive, finite steps, not {dt!r}")

    def design(data: Observations) -> Design:
        fine = _fine_plan(model, data, finest, steps.min(), inputs)
        grids = [coarse_grid(model, data, fine, step, inputs, "dt") for step in steps.tolist()]
        return Design(fine, [(n, grids)])

    return run_study("dt", model, observations, design, **options)


def convergence_in_both(
    model: Model,
    observations: Data,
    n_particles: Iterable[int],
    *,
    exact: Exact | None = None,
    reference: int | None = None,
    finest: float | None = None,
    inputs: Any = None,
    **options: Any,
) -> Convergence:
    """N particles with steps of T / N, against twins with the true measure and the finest step.

    T is the length of the data. The arguments are those of the other two studies.
    """
    sizes = _sizes(n_particles)

    def design(data: Observations) -> Design:
        span = data.times[-1] - data.t0
        fine = _fine_plan(model, data, finest, span / max(sizes), inputs)
        families = [
            (n, [coarse_grid(model, data, fine, span / n, inputs, f"n_particles = {n}")])
            for n in sizes
        ]
        if not model.measure:
            return Design(fine, families)
        return _with_true_measure(Design(fine, families), data, exact, reference)

    return run_study("n_particles", model, observations, design, **options)


def run_study(
    varied: str,
    model: Model,
    observations: Data,
    design: Callable[[Observations], Design],
    *,
    repeats: int | None = None,
    seed: int | None = None,
    alpha: float = 1.0,
    beta: float = math.inf,
    n_times: int = 11,
    component: int = 0,
    progress: Progress = "auto",
) -> Convergence:
    """What the three studies share. `convergence_in_particles` explains the options."""
    check_progress(progress)
    sets, seed = _data_sets(observations), settle_seed(seed)
    least = 2 if len(sets) == 1 else 1
    default = _REPEATS if len(sets) == 1 else 1
    count = default if repeats is None else whole_number(repeats, "repeats", least)
    alpha, beta = as_float(alpha, "alpha"), as_float(beta, "beta")
    if not (0 <= alpha < math.inf and beta >= 0):
        raise ValueError(f"alpha (finite) and beta must be 0 or more, not {alpha} and {beta}")
    looks = whole_number(n_times, "n_times"), whole_number(component, "component", 0)
    settings = Settings(model, alpha, beta, *looks, progress)
    seeds, outcomes = spawn_seeds(seed, len(sets) * count), []
    for at, data in enumerate(sets):
        made = design(data)
        outcomes.append(Coupling(settings, made, seeds[at * count : (at + 1) * count]).run())
    totals = {name: np.array([each.totals[name] for each in outcomes]) for name in outcomes[0][0]}
    stopping_times = np.concatenate(totals.pop("stopping_time"))
    clouds = [(n, grid) for n, grids in made.families for grid in grids]
    return Convergence(
        varied,
        n_particles=np.array([n for n, _ in clouds]),
        dt=np.array([longest_step_of(grid.plan.schedule) for _, grid in clouds]),
        # Runs on one of several data sets are not independent of each other.
        samples={k: v[0] if len(sets) == 1 else v.mean(axis=1) for k, v in totals.items()},
        stopping_times=stopping_times,
        times=outcomes[0].times,
        history={
            name: np.mean([each.history[name] for each in outcomes], axis=(0, 1))
            for name in outcomes[0].history
        },
        seed=seed,
        seeds=seeds,
    )


def spawn_seeds(seed: int, count: int) -> list[int]:
    """Seeds for repeats. Studies with neighbouring seeds share none of them."""
    return np.random.SeedSequence(seed).generate_state(count, np.uint64).tolist()


def _several(given: Any, name: str) -> list[Any]:
    values = list(given) if np.iterable(given) else []
    if np.unique(as_floats(values, name)).size < 2:
        raise ValueError(f"{name} must list two or more different values to try, not {given!r}")
    return values


def _sizes(given: Any) -> list[int]:
    return [whole_number(n, "n_particles") for n in _several(given, "n_particles")]


def _data_sets(given: Any) -> list[Observations]:
    sets = list(given) if np.iterable(given) else [given]
    if not sets or not all(isinstance(each, Observations) for each in sets):
        raise ValueError("observations must be fc.Observations, or a list of them")
    for at, each in enumerate(sets):
        if not np.array_equal(each.times, sets[0].times, equal_nan=True):
            raise ValueError(f"observations[{at}] must have the same times as observations[0]")
    if sets[0].times[-1] == sets[0].t0:
        raise ValueError("observations must go beyond their starting time")
    return sets


def _fine_plan(
    model: Model, data: Observations, finest: Any, shortest: float, inputs: Any
) -> ScheduledData:
    if data.kind == "path" and finest is not None:
        raise ValueError("finest is for samples: on a path the finest step is the data's own")
    if isinstance(model, Model):
        require_refinable(model, data)
    default = None if data.kind == "path" else shortest / _FINER
    return plan_steps(model, data, default if finest is None else finest, inputs)


def _with_true_measure(design: Design, data: Observations, exact: Any, reference: Any) -> Design:
    largest = max(n for n, _ in design.families)
    if exact is None:
        size = _REFERENCE * largest if reference is None else reference
        return design._replace(reference=whole_number(size, "reference", largest + 1))
    if reference is not None or not callable(exact):
        raise ValueError("exact must be a function of the observations, given without reference")
    if data.kind != "path" or design.fine.schedule.steps.sum() != len(data) - 1:
        raise ValueError(
            "exact gives the measure only at the data's times, so it needs a path with one step a "
            "gap; leave it out, and a reference cloud will give the measure at every step"
        )
    return design._replace(known=exact(data) or {})
