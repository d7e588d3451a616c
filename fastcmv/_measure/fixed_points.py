"""``at=``: a term that has a value at each particle, taken at fixed points instead.

It is the term's exact sum over the cloud, by the probe that also serves a simulation's true state.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fastcmv._compiler.frame import Shape, Slot
from fastcmv._compiler.function import UserFunction
from fastcmv._data.numbers import as_floats
from fastcmv._errors import ModelError
from fastcmv._kernels.rows import copy
from fastcmv._measure.columns import Columns
from fastcmv._measure.particles import Particles, copy_from_tiles
from fastcmv._measure.planner import TermPlanner
from fastcmv._measure.term import Pass, Term
from fastcmv._numba.arrays import Floats, Floats2
from fastcmv._numba.jit import kernel


class TermOfEachParticle(Term):
    """With fixed points ``at``, it gives one array for the whole cloud, which can be recorded."""

    at: Floats | None = None

    @property
    def per_particle(self) -> bool:  # type: ignore[override]
        return self.at is None

    def _set_points(self, at: Any) -> None:
        if at is not None:
            self.at = as_floats(at, "at").copy()
            if not self.at.size or not np.isfinite(self.at).all():
                raise ModelError(f"at must be one or more finite points, not {at!r}")


class FixedPoints(Pass):
    evaluate: Callable[[Particles], None]  # the term's probe
    points: Particles
    columns: Columns  # of the cloud
    of_points: Columns  # the same, as the probe is to see them
    results: Floats2  # a row for each point
    target: int  # the first of `scope.values`


@kernel
def _run_probe(task: FixedPoints) -> None:
    task.of_points.values = task.columns.values
    task.evaluate(task.points)
    copy_from_tiles(task.points.local, np.int64(0), task.results)
    values = task.particles.scope.values[task.target :]
    copy(values[: task.results.size], task.results.reshape(task.results.size))


class Points:
    """The points of one term. ``columns`` are those of its ``function``, of this ``shape``.

    The points are values of that function or, if only that fits their shape, states.
    """

    def __init__(
        self,
        planner: TermPlanner,
        at: Floats,
        shape: Shape,
        columns: Columns | None = None,
        function: UserFunction | None = None,
    ) -> None:
        self._planner = planner
        self._columns = columns or Columns()
        self.columns = Columns()  # with no loop, so a probe takes the points as they are
        state = planner.particles.shape
        are_states = state and state != shape and at.shape[1:] == state
        if are_states and not (function and function.names("m")):
            self.columns = self._columns
            shape = state
        self._count = at.shape[: at.ndim - len(shape)]
        if len(self._count) > 1 or (*self._count, *shape) != at.shape:
            raise ModelError(
                f"at of {planner.label} must be a point of shape {shape}, or a sequence of them, "
                f"but has shape {at.shape}"
            )
        rows = at.reshape(-1, *shape)
        self._points = Particles(len(rows), shape, planner.particles.tile_size)
        self._points.write(0, rows)

    def schedule(self, kind: type[Pass], probe: Any, result: Shape, **fields: Any) -> Slot:
        """Add the pass that runs ``probe`` on a task with these fields. It writes from row 0 on."""
        planner = self._planner
        points = self._points
        task = kind(particles=planner.particles, label=planner.label_codes(), probe=probe, **fields)
        slot = planner.reserve((*self._count, *result))
        points.local = points.new_rows(slot.size // points.n)
        points.attached = points.new_rows(0)
        planner.work_per_particle += points.n
        planner.schedule(
            FixedPoints,
            _run_probe,
            evaluate=functools.partial(probe, task),
            points=points,
            columns=self._columns,
            of_points=self.columns,
            results=np.zeros((points.n, slot.size // points.n)),
            target=slot.offset,
        )
        return slot
