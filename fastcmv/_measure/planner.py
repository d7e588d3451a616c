"""Turns a model's terms into sums and passes, and finds a place for each value."""

import contextlib
import functools
import math
import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from fastcmv._compiler.binding import Bound, Example, bind
from fastcmv._compiler.frame import Argument, Bundle, Shape, Slot
from fastcmv._compiler.function import UserFunction
from fastcmv._kernels.memory import room_for
from fastcmv._measure.particles import Particles
from fastcmv._measure.sums import Sums, SumsBuilder, SumsPass, run_sums_pass
from fastcmv._measure.term import Pass, Term
from fastcmv._numba.arrays import Integers, aligned_zeros
from fastcmv._numba.structs import Struct

T = TypeVar("T")
P = TypeVar("P", bound=Pass)


class Stage(Struct):
    """What to compute of a cloud: sums during a sweep, and passes after it."""

    sums: Sums
    passes: list[Callable[[], None]]
    probes: list[Callable[[Particles], None]]  # give the per-particle terms to another cloud


class TermPlanner:
    """What a term's ``build`` works with.

    Memory is allocated once all the terms are built, so a pass reaches ``scope.values``,
    ``particles.local`` and the workers through ``particles`` when it runs.
    """

    def __init__(self, particles: Particles, params: Bundle, example: Example) -> None:
        self.particles = particles
        self.sources = particles.n  # the first so many are the cloud; the rest only read its terms
        self._params = params
        self.example = example
        self.data: dict[str, Argument] = {}  # where the functions find ``y`` and ``c``
        self.measure: dict[str, Slot] = {}
        self.bound: list[Bound] = []  # the functions of all the terms
        self.label = ""  # of the term being built, for messages
        self.shared: dict[Any, Any] = {}  # work that several terms can use, by a key of theirs
        self.values = 0  # the size of `scope.values`
        self.local_rows = 0  # of `particles.local`
        self.scratch_rows = 0  # of each worker
        self.point_size = 0  # of each worker's `point`
        self.work_per_particle = 1.0  # in plain particle-steps, for choosing the threads
        self._fused = SumsBuilder(particles)  # summed in the same sweep as the move
        self._passes: list[Callable[[], None]] = []
        self._probes: list[Callable[[Particles], None]] = []

    def for_cloud(self, particles: Particles, params: Bundle | None = None) -> "TermPlanner":
        """A planner with no terms yet, for another cloud of the same model."""
        planner = TermPlanner(particles, params or self._params, self.example)
        planner.data = dict(self.data)
        return planner

    def add_measure(self, terms: Mapping[str, Term], argument: str = "measure") -> None:
        """Add the model's own terms. Later functions can read each as ``m.name``."""
        for name, term in terms.items():
            self.measure[name] = self.add_term(f"{argument}[{name!r}]", term)

    def add_term(self, label: str, term: Term) -> Slot:
        """Add a term, and say where its value will be. ``label`` names it in messages."""
        self.label = label
        return term.build(self)

    def stage(self) -> Stage:
        """All that has been added so far."""
        self.need_scratch(self._fused.scratch_rows)
        return Stage(sums=self._fused.finish(), passes=self._passes, probes=self._probes)

    def sums_whole_state(self) -> bool:
        """Whether the sweep's own sums read every component of x."""
        return self._fused.reads_whole_state()

    def bind(
        self,
        function: UserFunction,
        out_shapes: Sequence[Shape] = (),
        example: Example | None = None,
        **others: Argument,
    ) -> Bound:
        """Compile a term's function. It may read the measure terms before it."""
        available: dict[str, Argument] = {
            "t": Slot("now"),
            "x": Slot("x", self.particles.shape),
            "m": Bundle.of(self.measure),
            "p": self._params,
        }
        named = function.renamed(f"the function of {self.label}")
        self.bound.append(
            bind(named, available | self.data | others, example or self.example, out_shapes)
        )
        return self.bound[-1]

    def whole_cloud_terms(self) -> Bundle:
        """The ``m`` of a function that belongs to no one particle."""
        return Bundle.of({name: slot for name, slot in self.measure.items() if not slot.varies})

    def once(self, key: Any, make: Callable[[], T]) -> T:
        """Work that several terms can use: the first to ask for it makes it."""
        if key not in self.shared:
            self.shared[key] = make()
        return self.shared[key]

    def zeros(self, *shape: int, dtype: type = float) -> Any:
        """Memory for a term, of 8 bytes an item. The run is refused if it all cannot fit."""
        with self._room_for(shape):
            return aligned_zeros(*shape).view(dtype)

    def lazy_zeros(self, *shape: int, dtype: type = float) -> Any:
        """As `zeros`, for room that most runs hardly use: a page costs nothing until it is used."""
        with self._room_for(shape):
            try:
                pages = mmap.mmap(-1, 8 * math.prod(shape), access=mmap.ACCESS_COPY)
            except OSError as error:
                raise MemoryError from error
        return np.frombuffer(pages, dtype).reshape(shape)

    def _room_for(self, shape: Shape) -> room_for:
        return room_for(math.prod(shape), f"{self.label} with n_particles = {self.particles.n}")

    def label_codes(self) -> Integers:
        """The label as compiled code can hold it."""
        return np.array([*map(ord, self.label)], np.int64)

    def schedule(self, kind: type[P], procedure: Any, **fields: Any) -> P:
        """Add a pass that runs ``procedure(task)``, on a new task with these fields."""
        task = kind(particles=self.particles, label=self.label_codes(), **fields)
        self._passes.append(functools.partial(procedure, task))
        if "probe" in fields:
            self._probes.append(functools.partial(fields["probe"], task))
        return task

    def add_pass(self, procedure: Callable[[], None]) -> None:
        """Add a pass that reads no other rank's particles, and whose task is its own affair."""
        self._passes.append(procedure)

    def reserve(self, shape: Shape) -> Slot:
        """Room for one value for the whole cloud."""
        slot = Slot("values", shape, self.values)
        self.values += slot.size
        return slot

    def reserve_local(self, shape: Shape) -> Slot:
        """Room for a value for each particle."""
        slot = Slot("local", shape, self.local_rows)
        self.local_rows += slot.size
        return slot

    def need_scratch(self, rows: int) -> None:
        """Ask that each worker have at least so many rows of scratch, which all passes share."""
        self.scratch_rows = max(self.scratch_rows, rows)

    @contextlib.contextmanager
    def sums(self, function: Bound | None, weighted: bool) -> Iterator[SumsBuilder]:
        """Where to add moments of ``function``: the sweep's own sums, if they can take them."""
        if weighted and not (function and function.function.names("m", "c", "y")):
            yield self._fused
            return
        own = SumsBuilder(self.particles, weighted)
        yield own
        self.need_scratch(own.scratch_rows)
        self.schedule(SumsPass, run_sums_pass, sums=own.finish())
