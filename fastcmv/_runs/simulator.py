"""The engines of a simulation: the truth, and the filter that gives it its measure."""

import contextlib
import functools
import math
from typing import Any

import numpy as np

from fastcmv._compiler.frame import Shape
from fastcmv._data.schedule import Schedule
from fastcmv._engine.build import Builder
from fastcmv._engine.cloud import draw_particles
from fastcmv._engine.diagnosis import warn_of_collapse
from fastcmv._engine.engine import Engine
from fastcmv._engine.options import Options, whole_number
from fastcmv._engine.progress import Progress
from fastcmv._errors import FilterError, ModelError
from fastcmv._kernels.memory import room_for
from fastcmv._kernels.seeds import Stream, stream_key
from fastcmv._measure.particles import Worker
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats, Integers
from fastcmv._numba.structs import address_of
from fastcmv._result import Result
from fastcmv._runs.truth import Pair, Truth, advance_pair, emit_increment


class Simulator:
    def __init__(
        self, model: Model, options: Options, seed: int, inputs: dict[str, Shape], channels: Any
    ) -> None:
        self._model, self._options, self._seed, self._inputs = model, options, seed, inputs
        self._kind = "samples" if model.has("sample") else "path"
        self._leader = self._cloud_builder() if model.measure else None
        key = stream_key(seed, Stream.TRUTH)
        alone = Options(1, options.dt, None, 0.0, {})
        builder = Builder(model, draw_particles(model, 1, key), alone, inputs, self._leader)
        if channels is None:
            self._observed = builder.observed_shape()
        else:
            self._observed = (whole_number(channels, "channels"),)
        self._truth = Engine(builder, self._kind, self._observed, key, seed, Truth)

    def _cloud_builder(self) -> Builder:
        if self._kind == "samples" and not self._model.has("log_density"):
            raise ModelError("the law given the samples needs a log_density beside sample")
        key = stream_key(self._seed, Stream.LAW)
        particles = draw_particles(self._model, self._options.n_particles, key)
        return Builder(self._model, particles, self._options, self._inputs)

    def _cloud(self, schedule: Schedule) -> Engine:
        key = stream_key(self._seed, Stream.LAW)
        builder = self._leader or self._cloud_builder()
        cloud = Engine(builder, self._kind, self._observed, key, self._seed)
        cloud.load(schedule)
        return cloud

    def _law(self, cloud: Engine, kept: Integers) -> Result:
        result = cloud.result(cloud.snapshot(copy=False).cloud()).take(kept)
        warn_of_collapse(result, self._options.n_particles, self._options.resample is not None)
        return result

    def _filter(self, schedule: Schedule, kept: Integers, progress: Progress) -> Result:
        cloud = self._cloud(schedule)
        cloud.walk(progress)
        return self._law(cloud, kept)

    def run(
        self, blank: Schedule, kept: Integers, progress: Progress
    ) -> tuple[Floats, Floats, Any]:
        """The signal at the rows kept, the data of all rows, and the law or a way to get it."""
        shape = (len(blank.times), math.prod(self._observed))
        with room_for(3.0 * math.prod(shape), f"a simulation of {shape[0]} rows"):
            unseen, data, levels = (np.full(shape, np.nan) for _ in range(3))
        schedule = blank._replace(data=data, levels=levels)
        truth = self._truth
        truth.load(schedule._replace(data=unseen))
        cloud = self._cloud(schedule) if self._leader else truth
        self._walk(cloud, data, progress)
        made = data[self._kind == "path" :]
        if not np.isfinite(made).all():
            time = blank.times[-len(made) :][np.argmin(np.isfinite(made).all(axis=1))]
            raise FilterError(f"at t = {time:.9g}, sample or sensor gave NaN or an infinite value")
        later = functools.partial(self._filter, schedule, kept, progress)
        law = later if cloud is truth else self._law(cloud, kept)
        return truth.result(None).mean[kept], data.reshape(-1, *self._observed), law

    def _walk(self, cloud: Engine, data: Floats, progress: Progress) -> None:
        truth, run = self._truth, self._truth.run
        assert isinstance(run, Truth)
        run.made, run.separate, cloud.run.separate = data, True, True
        if self._kind == "samples":
            run.sample = truth.builder.sample_loop(self._observed)
        elif self._model.cells is not None:
            from fastcmv._engine.white_noise.truth import emit_totals

            emit_totals(run)
        else:
            run.take_in = run.path.take_in
            run.path.take_in = address_of(emit_increment, Truth._numba_type_, Worker._numba_type_)
        pair = Pair(truth=run, cloud=cloud.run, coupled=cloud is not truth)

        def loop(steps: int) -> int:
            try:
                return advance_pair(pair, steps)
            except Exception:
                with contextlib.nullcontext() if pair.in_cloud else truth.explaining():
                    raise

        cloud.walk(progress, loop)
