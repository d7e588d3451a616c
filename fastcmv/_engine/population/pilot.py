"""Let the pilot that chooses a gap's steps see how the population's moments follow the states.

The pilot's particles stand for a crowd: each moment changes by as much as theirs does.
"""

import functools
from typing import Any

import numpy as np

from fastcmv._engine.parts import RunParts
from fastcmv._engine.run import Run
from fastcmv._kernels.rows import add
from fastcmv._measure.moments import Covariance, Mean, Variance
from fastcmv._measure.particles import Worker
from fastcmv._measure.sums import Sums
from fastcmv._numba.arrays import Floats1, Integers2
from fastcmv._numba.jit import kernel
from fastcmv._numba.structs import Struct

_IN_SUMMARY, _IS_LOCAL, _OFFSET = range(3)


class _Follower(Struct):
    sums: Sums
    moments: Integers2  # for each, its place in the pilot's summary, and where the model reads it
    first: Floats1  # the pilot's moments at its true states
    last: Floats1  # and at the states tried last


def moment_follower(parts: RunParts) -> Any:
    bound = parts.bound
    planner = bound.terms.for_cloud(bound.particles)
    places = []
    for name, term in bound.model.population.items():
        if (
            isinstance(term, Mean | Variance | Covariance)
            and term.weighted
            and not term.names("m", "c", "y")
        ):
            planner.add_measure({name: term}, "population")
            slot = bound.terms.measure[name]
            places += [(slot.varies, slot.offset + i) for i in range(slot.size)]
    if not places:
        return None
    sums = planner.stage().sums.for_tiles(1)
    parts.need_scratch(planner.scratch_rows)
    moments = np.array([(source, *places[target]) for source, target in sums.targets], np.int64)
    sums.weighted = False
    sums.targets = sums.targets[:0]
    first, last = np.zeros((2, len(moments)))
    return functools.partial(_follow, _Follower(sums=sums, moments=moments, first=first, last=last))


@kernel
def _follow(follower: _Follower, run: Run, worker: Worker, calibrated: bool) -> None:
    """The scope's values have just been put back as they were. The pilot's own rows have not."""
    run.sum_tile(follower.sums, run.particles, worker)
    run.merge(follower.sums, run.particles)
    moments = follower.moments
    for i in range(len(moments)):
        moment = follower.sums.summary[moments[i, _IN_SUMMARY]]
        if not calibrated:
            follower.first[i] = follower.last[i] = moment
        if not moments[i, _IS_LOCAL]:
            worker.scope.values[moments[i, _OFFSET]] += moment - follower.first[i]
        elif abs(moment) < np.inf:
            add(worker.local[moments[i, _OFFSET], : worker.lanes], moment - follower.last[i])
            follower.last[i] = moment
