"""The terms of each crowd in a tile. They go to `Particles.local`, since they differ by particle.

Moments are summed over the members for all the tile's crowds at once. For any other term, one crowd
after another is copied to a small cloud, on which the term runs as it does on any cloud.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fastcmv._compiler.binding import Bound
from fastcmv._compiler.frame import Bundle, Scope, Shape, Slot, TileLoop
from fastcmv._compiler.loops import tile_loop
from fastcmv._engine.bound_model import BoundModel, flat_params
from fastcmv._engine.population.members import CloudTerms, take_terms
from fastcmv._errors import FilterError
from fastcmv._kernels.rows import all_finite, copy, copy_rows, fill
from fastcmv._measure.moments import Covariance, Mean, Variance
from fastcmv._measure.particles import Particles, Worker
from fastcmv._measure.planner import TermPlanner
from fastcmv._numba.arrays import Floats, Floats3, Integers1, Integers2, aligned_zeros
from fastcmv._numba.jit import inlined, kernel, viewing
from fastcmv._numba.structs import Struct

_COPY_WORK = 4  # of copying a member to its small cloud and back, in moves of one component
_NOT_FINITE = (
    "a term of population turned NaN or infinite in a crowd. Check the domain of its function, "
    "and that dt is short enough for the members not to blow up"
)


class Layout(Struct):
    """Where the members of a tile's crowds are."""

    members: int
    first_row: int  # among the attached rows, of the second member's state
    own_rows: Integers1  # the rows of `local` that differ between the members of a crowd
    own: Floats3  # those rows, for one member after another


@viewing
def states_of(layout: Layout, worker: Worker, x: Floats, member: int) -> Floats:
    """One member of each of the tile's crowds. ``x`` is the first."""
    if member == 0:
        return x
    first = layout.first_row + (member - 1) * len(x)
    return worker.attached[first : first + len(x)]


class CrowdTerms(NamedTuple):
    procedure: Callable[[Worker], None]  # writes the terms of the worker's tile
    member_rows: list[int]  # of `local`, for the terms that have a value for each member
    work_per_member: float
    clouds: list[Particles]

    def connect(self, particles: Particles) -> None:
        """Let a small cloud report a failure as its thread's worker does."""
        for cloud, worker in zip(self.clouds, particles.workers):  # noqa: B905
            cloud.workers[0].failure = worker.failure


def plan_crowd_terms(bound: BoundModel, layout: Layout) -> CrowdTerms:
    terms = bound.model.population.values()
    if all(type(term) in (Mean, Variance, Covariance) for term in terms):
        return _plan_moments(bound, layout)
    return _plan_small_clouds(bound, layout)


# Moments, across the members


class _Moments(Struct):
    """Those of one term's function."""

    loop: TileLoop | None
    variables: int  # the numbers that it gives
    means: Integers2  # a variable, and the row of `local` for its mean
    products: Integers2  # two variables, and the row for their covariance
    rows: Floats3  # scratch: the first member's variables, and then the sums about those


class _AllMoments(Struct):
    layout: Layout
    terms: list[_Moments]


class _MomentPlanner:
    """Stands for both the planner and the sums while a moment is built."""

    def __init__(self, planner: TermPlanner) -> None:
        self.particles = planner.particles
        self.bind = planner.bind
        self._planner = planner
        self._moments: list[tuple[int, ...]] = []

    def reserve(self, shape: Shape) -> Slot:
        return self._planner.reserve_local(shape)

    @contextlib.contextmanager
    def sums(self, function: Bound | None, weighted: bool) -> Iterator["_MomentPlanner"]:
        self._function = function
        yield self

    def variables(self, function: Bound | None) -> list[int]:
        return list(range(function.size if function else self.particles.components))

    def add(self, moment: tuple[int, ...], target: int) -> None:
        self._moments.append((*moment, target))

    def finish(self) -> _Moments:
        function = self._function
        variables = len(self.variables(function))
        self._planner.need_scratch(variables)
        return _Moments(
            loop=function and tile_loop((function,), self.particles.tile_size, True),
            variables=variables,
            means=_table([each for each in self._moments if len(each) == 2], 2),
            products=_table([each for each in self._moments if len(each) == 3], 3),
            rows=self.particles.new_scratch(2 * variables),
        )


def _table(rows: list[Any], width: int) -> np.ndarray:
    return np.array(rows, np.int64).reshape(-1, width)


def _plan_moments(bound: BoundModel, layout: Layout) -> CrowdTerms:
    planner = bound.terms
    moments = []
    for name, term in bound.model.population.items():
        planner.label = f"population[{name!r}]"
        own: Any = _MomentPlanner(planner)
        planner.measure[name] = term.build(own)
        moments.append(own.finish())
    task = _AllMoments(layout=layout, terms=moments)
    return CrowdTerms(functools.partial(_take_moments, task), [], 0.0, [])


@kernel
def _take_moments(task: _AllMoments, worker: Worker) -> None:
    for i in range(len(task.terms)):
        _sum_members(task.terms[i], task.layout, worker)
        _finish_moments(task.terms[i], 1 / task.layout.members, worker)


@inlined
def _sum_members(moments: _Moments, layout: Layout, worker: Worker) -> None:
    """Sum about the first member's values, so that a large offset costs no digits."""
    x = worker.x
    lanes = worker.lanes
    anchors = moments.rows[worker.number, : moments.variables]
    sums = moments.rows[worker.number, moments.variables :]
    products = moments.products
    for a in range(len(sums)):
        fill(sums[a], 0.0)
    for i in range(len(products)):
        fill(worker.local[products[i, 2]], 0.0)
    for member in range(layout.members):
        values = worker.x = states_of(layout, worker, x, member)
        if moments.loop:
            moments.loop(worker, worker.scratch)
            values = worker.scratch
        if member == 0:
            copy_rows(anchors, values, lanes)
        for a in range(len(sums)):
            _add_offsets(sums[a, :lanes], values[a], anchors[a])
        for i in range(len(products)):
            a = products[i, 0]
            b = products[i, 1]
            total = worker.local[products[i, 2], :lanes]
            _add_products(total, values[a], anchors[a], values[b], anchors[b])
    worker.x = x


@kernel
def _add_offsets(total: Floats, values: Floats, anchors: Floats) -> None:
    for i in range(total.size):
        total[i] += values[i] - anchors[i]


@kernel
def _add_products(total: Floats, a: Floats, anchor_a: Floats, b: Floats, anchor_b: Floats) -> None:
    for i in range(total.size):
        total[i] += (a[i] - anchor_a[i]) * (b[i] - anchor_b[i])


@inlined
def _finish_moments(moments: _Moments, share: float, worker: Worker) -> None:
    """From the sums to the moments. ``share`` is the weight of one member."""
    anchors = moments.rows[worker.number]
    sums = anchors[moments.variables :]
    finite = True
    for k in range(len(moments.means)):
        a = moments.means[k, 0]
        out = worker.local[moments.means[k, 1], : worker.lanes]
        for i in range(out.size):
            out[i] = anchors[a, i] + share * sums[a, i]
        finite &= all_finite(out)
    for k in range(len(moments.products)):
        a = moments.products[k, 0]
        b = moments.products[k, 1]
        out = worker.local[moments.products[k, 2], : worker.lanes]
        for i in range(out.size):
            out[i] = share * (out[i] - share * sums[a, i] * sums[b, i])
        finite &= all_finite(out)
    if not finite:
        raise FilterError(_NOT_FINITE)


# Any term, a crowd at a time


class _SmallClouds(Struct):
    layout: Layout
    terms: list[CloudTerms]  # for each worker
    of_crowd: Integers2  # a place among the small cloud's values, and its row of `local`
    of_members: Integers1  # for each of the first `Layout.own_rows`, the small cloud's row
    y_at: int  # where the run's values hold the terms' y,
    c_at: int  # and their inputs
    own_params: Integers2  # a place among the parameters, and the attached row that overrides it


def _plan_small_clouds(bound: BoundModel, layout: Layout) -> CrowdTerms:
    particles = bound.particles
    model = bound.model
    shared = Bundle.packed("params", {k: np.shape(v) for k, v in model.params.items()})
    y: Any = bound.terms.data.get("y", Slot("values", (0,)))
    planners = []
    for _ in range(particles.n_workers):
        cloud = Particles(layout.members, particles.shape)
        cloud.write(0, np.broadcast_to(particles.current()[0, :, 0], (cloud.n, cloud.components)))
        planners.append(bound.terms.for_cloud(cloud, shared))
        planners[-1].data = bound.data_in_scope(y.shape)
        planners[-1].add_measure(model.population, "population")
    planner = planners[0]
    bound.terms.bound += planner.bound

    places: dict[bool, list[tuple[int, int]]] = {True: [], False: []}  # by whether they vary
    for name, slot in planner.measure.items():
        own = bound.terms.measure[name] = bound.terms.reserve_local(slot.shape)
        places[slot.varies] += _side_by_side(slot, own)
    own_params = [
        pair
        for slot, own in zip(shared.slots, bound.params.slots, strict=True)
        if own.varies
        for pair in _side_by_side(slot, own)
    ]
    task = _SmallClouds(
        layout=layout,
        terms=[
            CloudTerms(
                each,
                Scope(params=flat_params(model), values=aligned_zeros(each.values)),
                each.local_rows,
            )
            for each in planners
        ],
        of_crowd=_table(places[False], 2),
        of_members=np.array([row for row, _ in places[True]], np.int64),
        y_at=y.offset,
        c_at=y.offset + y.size,
        own_params=_table(own_params, 2),
    )
    return CrowdTerms(
        procedure=functools.partial(_take_crowd_by_crowd, task),
        member_rows=[row for _, row in places[True]],
        work_per_member=planner.work_per_particle + _COPY_WORK,
        clouds=[each.particles for each in planners],
    )


def _side_by_side(first: Slot, second: Slot) -> list[tuple[int, int]]:
    return [(first.offset + i, second.offset + i) for i in range(first.size)]


@kernel
def _take_crowd_by_crowd(task: _SmallClouds, worker: Worker) -> None:
    layout = task.layout
    terms = task.terms[worker.number]
    cloud = terms.particles
    scope = cloud.scope
    scope.now = worker.scope.now
    scope.latest = worker.scope.values[task.y_at :]
    scope.inputs_now = worker.scope.values[task.c_at :]
    scope.explains = worker.scope.explains
    copy(scope.params, worker.scope.params)
    for lane in range(worker.lanes):
        for i in range(len(task.own_params)):
            scope.params[task.own_params[i, 0]] = worker.attached[task.own_params[i, 1], lane]
        _copy_crowd(cloud, layout, worker, lane)
        take_terms(terms)
        if not all_finite(scope.values):
            raise FilterError(_NOT_FINITE)
        for i in range(len(task.of_crowd)):
            worker.local[task.of_crowd[i, 1], lane] = scope.values[task.of_crowd[i, 0]]
        _copy_members_terms(task, cloud, worker, lane)
    for i in range(task.of_members.size):
        copy(worker.local[layout.own_rows[i]], layout.own[worker.tile, i])


@inlined
def _copy_crowd(cloud: Particles, layout: Layout, worker: Worker, lane: int) -> None:
    _, components, size = cloud.x.shape
    for tile in range(len(cloud.x)):
        for component in range(components):
            row = cloud.x[tile, component, : min(size, cloud.n - tile * size)]
            for place in range(row.size):
                row[place] = states_of(layout, worker, worker.x, tile * size + place)[
                    component, lane
                ]
            if not all_finite(row):
                raise FilterError("the state of a member of a crowd turned NaN or infinite")


@inlined
def _copy_members_terms(task: _SmallClouds, cloud: Particles, worker: Worker, lane: int) -> None:
    own = task.layout.own[worker.tile]
    rows = task.layout.own_rows.size
    size = cloud.x.shape[2]
    for tile in range(len(cloud.x)):
        for i in range(task.of_members.size):
            values = cloud.local[tile, task.of_members[i], : min(size, cloud.n - tile * size)]
            for place in range(values.size):
                own[(tile * size + place) * rows + i, lane] = values[place]
