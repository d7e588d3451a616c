"""Where a tile loop finds the arguments of users' functions."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from fastcmv._kernels.draws.batch import Batch
from fastcmv._numba.arrays import Floats1, Floats2, Integers1
from fastcmv._numba.structs import Struct

Shape = tuple[int, ...]


class Scope(Struct):
    """What all the particles of a step share."""

    key: int
    origin: int  # the index of this process's first particle, among those of all MPI ranks
    step: int
    row: int  # of results, counted over the whole run
    start: float  # the step runs from `start` to `now`
    dt: float
    now: float
    params: Floats1
    values: Floats1  # of the terms that give one value for the whole cloud
    inputs: Floats1  # in force at `start`
    inputs_now: Floats1
    latest: Floats1  # the last sample, or Y, already seen
    sample: Floats1  # the one being weighed
    explains: bool  # pass on a function's own exception, for Python to put in words


class Frame(Struct):
    """One thread's view of one tile. Arrays of two dimensions have a column for each particle."""

    scope: Scope
    first: int  # the index of the tile's first particle, counted from the scope's origin
    lanes: int  # how many of its columns are live
    x: Floats2
    local: Floats2  # the terms that give each particle a value
    attached: Floats2  # what a particle carries beside its state, such as its own parameters
    z: Floats2
    previous: Floats2
    point: Floats1  # what a caller's own loop varies, such as a cell or another particle
    # The loop and the function that failed, a length that was wrong, and a `Batch.refusal`.
    failure: Integers1
    quasi_uniforms: Callable[[Batch], None] | None  # with qmc: see `Batch`
    moves_members: bool  # of a population, whose noise is never quasi-random


TileLoop = Callable[[Frame, Floats2], None]
"""Evaluates users' functions for the frame's particles, into consecutive rows of its array."""


class Slot(NamedTuple):
    """An argument: numbers from ``offset`` on in a field of the Frame or its Scope."""

    field: str
    shape: Shape = ()
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + self.size)

    @property
    def varies(self) -> bool:
        """Whether each particle has its own value."""
        return getattr(Frame._numba_type_.fields.get(self.field), "ndim", 0) == 2


class Bundle(NamedTuple):
    """An argument that holds several slots by name."""

    names: tuple[str, ...]
    slots: tuple[Slot, ...]

    @classmethod
    def of(cls, slots: Mapping[str, Slot]) -> "Bundle":
        return cls(tuple(slots), tuple(slots.values()))

    @classmethod
    def packed(cls, field: str, shapes: Mapping[str, Shape]) -> "Bundle":
        """Values of these shapes, one after another in ``field``."""
        slots = {}
        offset = 0
        for name, shape in shapes.items():
            slots[name] = Slot(field, shape, offset)
            offset += math.prod(shape)
        return cls.of(slots)

    def slots_of(self, names: Iterable[str]) -> tuple[Slot, ...]:
        slots = dict(zip(self.names, self.slots, strict=True))
        return tuple(slots[name] for name in names)

    @property
    def varies(self) -> bool:
        return any(slot.varies for slot in self.slots)


class Generator(NamedTuple):
    """The argument ``rng``. ``counter`` is the field of the Scope that makes each use differ."""

    purpose: int
    counter: str = "step"
    varies: bool = True


Argument = Slot | Bundle | Generator
