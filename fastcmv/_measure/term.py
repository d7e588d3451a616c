"""What every measure term has in common."""

import abc
from typing import TYPE_CHECKING, Any

from fastcmv._compiler.frame import Slot
from fastcmv._compiler.function import UserFunction
from fastcmv._errors import ModelError
from fastcmv._measure.particles import Particles
from fastcmv._numba.arrays import Integers1
from fastcmv._numba.structs import Struct

if TYPE_CHECKING:
    from fastcmv._measure.planner import TermPlanner

TERM_ARGUMENTS = ("t", "x", "m", "p")


class Term(abc.ABC):
    """A functional of the cloud, for ``measure=`` or ``record=``."""

    per_particle = False  # whether each particle gets its own value

    @abc.abstractmethod
    def build(self, planner: "TermPlanner") -> Slot:
        """Arrange for the term to be computed, and say where its value will be."""

    def _function(self, given: Any, allowed: tuple[str, ...] = TERM_ARGUMENTS) -> Any:
        if given is None:
            return None
        return UserFunction(f"the function of {type(self).__name__}", given, allowed)

    def _required(self, argument: str, given: Any, allowed: tuple[str, ...]) -> UserFunction:
        if not callable(given):
            raise ModelError(f"{argument} of {type(self).__name__} must be a function: {given!r}")
        return self._function(given, allowed)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class Pass(Struct):
    """Work on the whole cloud that follows a sweep, in the order of the terms.

    A per-particle term also has a procedure ``probe(task, others)``, which gives its value to the
    particles of another cloud.
    """

    particles: Particles
    label: Integers1  # the characters of the term's name, for messages
