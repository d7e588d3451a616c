"""Silverman's rule for a weighted cloud."""

import math

import numpy as np

from fastcmv._kernels.order.quantiles import quantiles
from fastcmv._measure.columns import Columns, Weights, flat_weights, unequal
from fastcmv._measure.order import Work, shared_work
from fastcmv._measure.planner import TermPlanner
from fastcmv._measure.term import Pass
from fastcmv._numba.arrays import Floats, Floats1
from fastcmv._numba.jit import inlined, kernel
from fastcmv._numba.structs import Struct

NARROWEST, WIDEST = 1e-150, 1e150
_NORMAL_IQR = 1.349


class Bandwidth(Struct):
    value: float


class RulePass(Pass):
    given: Columns
    weights: Weights
    work: Work
    levels: Floats1
    quartiles: Floats1
    bandwidth: Bandwidth


@kernel(sums=True)
def sums_about(values: Floats, weights: Floats, centre: float) -> tuple[float, float]:
    first = second = 0.0
    for i in range(values.size):
        weighted = weights[i] * (values[i] - centre)
        first += weighted
        second += weighted * (values[i] - centre)
    return first, second


@inlined
def silverman(task: RulePass, first: float, second: float) -> None:
    """From the task's quartiles, and the cloud's first two moments about its median."""
    found = task.quartiles
    scale = math.sqrt(max(second - first * first, 0.0)) if second < math.inf else math.inf
    if found[2] > found[0]:
        scale = min(scale, (found[2] - found[0]) / _NORMAL_IQR)
    task.bandwidth.value = min(max(0.9 * scale * task.particles.ess**-0.2, NARROWEST), WIDEST)


@kernel
def _run_rule(task: RulePass) -> None:
    particles, values, found = task.particles, task.given.values[0], task.quartiles
    quantiles(
        values, unequal(task.weights), task.levels, found, task.work.memory, particles.threads
    )
    first, second = sums_about(values, task.weights.values, found[1])
    silverman(task, first, second)


def by_rule(planner: TermPlanner, given: Columns) -> Bandwidth:
    """0.9 min(sd, IQR / 1.349) ESS^(-1/5), at every step. An IQR of zero is left out."""

    def make() -> Bandwidth:
        return planner.schedule(
            RulePass,
            _run_rule,
            given=given,
            weights=flat_weights(planner),
            work=shared_work(planner, planner.particles.n),
            levels=np.array([0.25, 0.5, 0.75]),
            quartiles=np.zeros(3),
            bandwidth=Bandwidth(),
        ).bandwidth

    return planner.once((Bandwidth, given), make)
