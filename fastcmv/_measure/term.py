"""What every measure term has in common: its base class, its pass, and its check for NaN."""

import abc
import math
from typing import TYPE_CHECKING, Any

from fastcmv._compiler.frame import Slot
from fastcmv._compiler.function import UserFunction
from fastcmv._errors import FilterError, ModelError
from fastcmv._kernels.rows import all_finite
from fastcmv._measure.particles import Particles, Worker
from fastcmv._numba.arrays import Floats, Integers, Integers1
from fastcmv._numba.jit import kernel
from fastcmv._numba.structs import Struct

if TYPE_CHECKING:
    from fastcmv._measure.planner import TermPlanner

TERM_ARGUMENTS = ("t", "x", "m", "p", "c", "y")

unfused_kernel = kernel(fastmath=False)
"""A kernel that rounds every product, so that all its copies give the same bits.

Each caller holds its own copy of a kernel, and which copy runs depends on what the disk cache held.
Left free to fuse, LLVM may take either product of ``a * b - c * d``, and copies then differ.
"""


class Term(abc.ABC):
    """A functional of the cloud, for ``measure=``, ``population=`` or ``record=``."""

    per_particle = False  # whether each particle gets its own value
    weighted = True  # else every particle counts alike

    @property
    def state_axes(self) -> int:
        """How many of its value's last axes run over the components of x."""
        return 0

    @abc.abstractmethod
    def build(self, planner: "TermPlanner") -> Slot:
        """Arrange with ``planner`` for the term to be computed, and say where its value will be."""

    def names(self, *arguments: str) -> bool:
        """Whether any of its functions names any of these arguments."""
        functions = [each for each in vars(self).values() if isinstance(each, UserFunction)]
        return any(function.names(*arguments) for function in functions)

    def _function(self, given: Any, allowed: tuple[str, ...] = TERM_ARGUMENTS) -> Any:
        """Wrap an optional function that may name the ``allowed`` arguments. None stands for x."""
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
    """Work on the whole cloud, done in the order of the terms once every tile has been moved.

    A per-particle term also has a procedure ``probe(task, others)``, which gives its value to the
    particles of another cloud, such as the true state of a simulation.
    """

    particles: Particles
    label: Integers1  # the characters of the term's name, for messages


class NotFinite(FilterError):
    """A term's function gave NaN or an infinity. Compiled code raises it with a pass's label."""

    def __init__(self, label: Integers | str) -> None:
        if not isinstance(label, str):
            name = "".join(map(chr, label))
            label = f"{name} turned NaN or infinite. Check the domain of its function"
        super().__init__(label)


@kernel(allocates=True)
def raise_not_finite(label: Integers) -> None:
    raise NotFinite(label)


@kernel
def require_finite(rows: Floats, worker: Worker, label: Integers) -> None:
    """Check the live lanes of ``rows``, which are a function's results for the worker's tile.

    NaN or an infinity is an error, unless its particle has no weight: then it is replaced by 0.
    """
    for i in range(len(rows)):
        row = rows[i, : worker.lanes]
        if not all_finite(row):
            for lane in range(row.size):
                if not math.isfinite(row[lane]):
                    if worker.log_weights[lane] > -math.inf:
                        raise_not_finite(label)
                    row[lane] = 0.0
