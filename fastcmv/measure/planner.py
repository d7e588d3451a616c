"""Turns a model's terms into sums and passes, and finds a place for each value."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fastcmv.compiler.binding import Bound, Example, bind
from fastcmv.compiler.frame import Argument, Bundle, Shape, Slot
from fastcmv.compiler.function import UserFunction
from fastcmv.kernels.structs import Struct
from fastcmv.measure.particles import Particles
from fastcmv.measure.sums import Sums, SumsBuilder, SumsPass, run_sums_pass
from fastcmv.measure.term import Pass, Term


class Stage(Struct):
    """What to compute of a cloud: sums during a sweep, and passes after it."""

    sums: Sums
    passes: list[Pass]


class Planner:
    """What a term's ``build`` works with.

    Memory is allocated once all the terms are built, so a pass reaches ``scope.values``,
    ``particles.local`` and the workers through ``particles`` when it runs.
    """

    def __init__(self, particles: Particles, params: Bundle, example: Example) -> None:
        self.particles, self._params, self._example = particles, params, example
        self.measure: dict[str, Slot] = {}
        self.label = ""  # of the term being built, for messages
        self.shared: dict[Any, Any] = {}  # work that several terms can use, by a key of theirs
        self.values = self.local_rows = self.scratch_rows = self.point_size = 0
        self._fused = SumsBuilder(particles)
        self._passes: list[Pass] = []

    def add_measure(self, terms: Mapping[str, Term]) -> None:
        for name, term in terms.items():
            self.measure[name] = self.add_term(f"measure[{name!r}]", term)

    def add_term(self, label: str, term: Term) -> Slot:
        self.label = label
        return term.build(self)

    def stage(self) -> Stage:
        """All that has been added so far."""
        self.need_scratch(self._fused.scratch_rows)
        return Stage(sums=self._fused.finish(), passes=list(self._passes))

    def sums_whole_state(self) -> bool:
        return self._fused.reads_whole_state()

    def bind(
        self, function: UserFunction, out_shapes: Sequence[Shape] = (), **others: Argument
    ) -> Bound:
        """Compile a term's function. It may read the measure terms before it."""
        available: dict[str, Argument] = {
            "t": Slot("now"),
            "x": Slot("x", self.particles.shape),
            "m": Bundle.of(self.measure),
            "p": self._params,
        }
        named = function.renamed(f"the function of {self.label}")
        return bind(named, available | others, self._example, out_shapes)

    def reserve(self, shape: Shape) -> Slot:
        """Room for one value for the whole cloud."""
        self.values += math.prod(shape)
        return Slot("values", shape, self.values - math.prod(shape))

    def reserve_local(self, shape: Shape) -> Slot:
        """Room for a value for each particle."""
        self.local_rows += math.prod(shape)
        return Slot("local", shape, self.local_rows - math.prod(shape))

    def need_scratch(self, rows: int) -> None:
        self.scratch_rows = max(self.scratch_rows, rows)

    def add_pass(self, task: Pass) -> None:
        self._passes.append(task)

    @contextlib.contextmanager
    def sums(self, function: Bound | None, weighted: bool) -> Iterator[SumsBuilder]:
        """Where to add moments of ``function``: the sweep's own sums, if they can take them."""
        if weighted and not (function and function.function.names("m")):
            yield self._fused
            return
        own = SumsBuilder(self.particles, weighted)
        yield own
        self.need_scratch(own.scratch_rows)
        self.add_pass(SumsPass(run_sums_pass, particles=self.particles, sums=own.finish()))
