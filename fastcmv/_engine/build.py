"""Compile a model for one cloud and one kind of data, and allocate all that its steps use."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numba import types

from fastcmv._compiler.binding import Bound
from fastcmv._compiler.frame import Bundle, Scope, Shape, Slot
from fastcmv._engine.assembly import Assembly
from fastcmv._engine.bound_model import Parts
from fastcmv._engine.coefficients import loop_address
from fastcmv._engine.euler import move_tile
from fastcmv._engine.jitter import plan_jitter
from fastcmv._engine.options import Options
from fastcmv._engine.resample import resample_tiles
from fastcmv._engine.run import Run
from fastcmv._engine.step import step, sweep
from fastcmv._errors import ModelError
from fastcmv._kernels.memory import room_for
from fastcmv._kernels.resampling import METHODS
from fastcmv._measure.moments import Mean, Variance
from fastcmv._measure.particles import Particles, Worker
from fastcmv._measure.planner import TermPlanner
from fastcmv._measure.sums import Sums, merge, sum_tile
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats, aligned_zeros
from fastcmv._numba.structs import address_of

_RUN, _WORKER = Run._numba_type_, Worker._numba_type_
_SUMMING = Sums._numba_type_, Particles._numba_type_
_MANY_CHANNELS = 256
_RESAMPLER = types.float64[::1], *(types.int64,) * 4


def flat_params(model: Model) -> Floats:
    return np.concatenate([(), *map(np.ravel, model.params.values())])


def _example(model: Model, particles: Particles, slot: Slot) -> Any:
    """Plausible values for the one call that finds the shape of an array."""
    if slot.field == "params":
        return flat_params(model)[slot.offset :][: slot.size].reshape(slot.shape)
    if slot.field in ("x", "previous"):
        return particles.x[0, :, 0].reshape(slot.shape)
    return 1.0 if slot.field in ("dt", "values") else 0.0


class Builder:
    """Plans the terms when it is made; `run` then fits the rest of the model to the data.

    A cloud with a ``leader`` computes no terms, and is lent that one's.
    """

    def __init__(
        self,
        model: Model,
        particles: Particles,
        options: Options,
        inputs: Mapping[str, Shape],
        leader: "Builder | None" = None,
    ) -> None:
        self.model, self.particles, self.options = model, particles, options
        self.inputs = Bundle.packed("inputs", inputs)
        self.params = Bundle.packed("params", {k: np.shape(v) for k, v in model.params.items()})
        # A method would close a cycle, and the particles would outlive their filter.
        self._example = functools.partial(_example, model, particles)
        self.planner = planner = TermPlanner(particles, self.params, self._example)
        if leader is None:
            planner.add_measure(model.measure)
        else:
            planner.measure = leader.planner.measure
            planner.reserve((leader.measured,))
            planner.reserve_local((leader.planner.local_rows,))
        self._has_measure = bool(model.measure) and leader is None
        self.measured: int = planner.values
        self._each_step, self._sums_state = planner.stage(), planner.sums_whole_state()
        self.mean, self.var = (planner.add_term("", term) for term in (Mean(), Variance()))
        self.records = {k: planner.add_term(f"record[{k!r}]", v) for k, v in options.record.items()}
        self._each_row, self.reported = planner.stage(), planner.values - self.measured
        self._jitter = [plan_jitter(planner, options.jitter)] if options.jitter else []

    def parts(self, observed: Shape) -> Parts:
        known = {
            "x": Slot("x", self.particles.shape),
            "m": Bundle.of(self.planner.measure),
            "p": self.params,
            "c": self.inputs,
            "y": Slot("latest", observed),
        }
        return Parts(self.model, known, self._example)

    def observed_shape(self) -> Shape:
        """The shape of one observation, as far as the model alone tells it."""
        try:
            return self.parts(()).observed_shape()
        except ModelError:
            if not any(self.model.names(part, "y") for part in ("sensor", "sample")):
                raise
            return self.parts((_MANY_CHANNELS,)).observed_shape()  # it reads y as a vector

    def sample_loop(self, observed: Shape) -> int:
        sample = self.parts(observed).sample(math.prod(observed))
        return loop_address((sample,), self.particles.tile_size)

    def run(self, kind: str, observed: Shape, run_class: type[Run]) -> Run:
        """For data of this kind, in which one observation has the shape ``observed``."""
        model, particles, parts = self.model, self.particles, self.parts(observed)
        channels, self._parts = math.prod(observed), parts
        assembly = Assembly(model, parts, particles.tile_size, self.options.scheme)
        run = run_class(
            step=address_of(step, _RUN),
            sweep=address_of(sweep, _RUN),
            move_tile=address_of(move_tile, _RUN, _WORKER),
            sum_tile=address_of(sum_tile, *_SUMMING, _WORKER),
            merge=address_of(merge, *_SUMMING),
            particles=particles,
            motion=assembly.motion(),
            path=assembly.path(kind, channels),
            log_density=assembly.loop(parts.log_density()),
            each_step=self._each_step,
            each_row=self._each_row,
            has_measure=self._has_measure,
            measured=self.measured,
            sums_state=self._sums_state and len(self._each_step.passes) == 0,
            separate=model.names("log_density", "m"),
            reset=self._reset(),
            after_resampling=self._jitter,
        )
        run.motion.coefficients = assembly.coefficients_loop()
        self._allocate(run, assembly, channels)
        return run

    def functions(self) -> list[Bound]:
        """All that `run` and the terms have compiled."""
        return [*self.planner.bound, *self._parts.bound]

    def _reset(self) -> Any:
        d, reset = self.particles.components, np.array(self.model.reset, np.int64)
        if reset.size and not -d <= reset.min() <= reset.max() < d:
            raise ModelError(f"reset is {self.model.reset}, but the state has {d} components")
        return reset % d

    def _allocate(self, run: Run, assembly: Assembly, channels: int) -> None:
        model, particles, planner = self.model, self.particles, self.planner
        n, d, method = particles.n, particles.components, self.options.resample
        weighted = model.has("sensor", "log_density") or not particles.equal
        particles.scope = Scope(
            params=flat_params(model),
            values=aligned_zeros(planner.values),
            latest=np.zeros(channels),
            explains=True,
        )
        with room_for(n * (2.0 * d + 1 + planner.local_rows), f"n_particles = {n}"):
            particles.local = particles.new_rows(planner.local_rows)
            if method and weighted:
                particles.spare = particles.new_rows(d)
                run.resample = address_of(resample_tiles, _RUN)
                run.method = address_of(METHODS[method], *_RESAMPLER)
                run.least_ess = self.options.ess_threshold * particles.whole
        particles.hire_workers(
            scratch=max(assembly.scratch_rows, planner.scratch_rows, d)
            + 1,  # the last row is anyone's
            z=d if run.motion.transition_z or run.motion.after_step_z else 1,
            previous=d if model.names("after_step", "previous") else 0,
            point=max(assembly.point_size, planner.point_size),
        )
