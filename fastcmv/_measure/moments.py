"""Means, variances and covariances. They are summed in the same pass as the move."""

from collections.abc import Callable
from typing import Any

from fastcmv._compiler.frame import Slot
from fastcmv._kernels.memory import require_room
from fastcmv._measure.planner import TermPlanner
from fastcmv._measure.term import Term

_DOUBLES_AN_ENTRY = 50  # about: the Python objects that plan one entry of a covariance


class _Moment(Term):
    def __init__(self, f: Callable[..., Any] | None = None, *, weighted: bool = True) -> None:
        self.f = self._function(f)
        self.weighted = weighted

    @property
    def state_axes(self) -> int:
        return 0 if self.f else len(self._shape((1,)))

    def build(self, planner: TermPlanner) -> Slot:
        function = self.f and planner.bind(self.f)
        with planner.sums(function, self.weighted) as sums:
            shape = function.shape if function else planner.particles.shape
            slot = planner.reserve(self._shape(shape))
            for target, moment in enumerate(self._moments(sums.variables(function)), slot.offset):
                sums.add(moment, target)
        return slot

    def _shape(self, of_f: tuple[int, ...]) -> tuple[int, ...]:
        return of_f

    def _moments(self, variables: list[int]) -> list[Any]:
        """For each number of the result: one variable for its mean, or two for their covariance."""
        raise NotImplementedError


class Mean(_Moment):
    """The weighted average Σ w f(x), or of x itself. ``f`` may return a tuple.

    ``fc.Mean(lambda x: (np.cos(x), np.sin(x)))`` gives an array of two. With ``weighted=False``
    every particle counts alike.
    """

    def _moments(self, variables: list[int]) -> list[Any]:
        return [(a,) for a in variables]


class Variance(_Moment):
    """The weighted variance Σ w (f(x) - mean)² of each number that ``f`` returns, or of x."""

    def _moments(self, variables: list[int]) -> list[Any]:
        return [(a, a) for a in variables]


class Covariance(_Moment):
    """The weighted covariance matrix of the numbers that ``f`` returns, or of x.

    Of a single number it is the variance, a number too.
    """

    def _shape(self, of_f: tuple[int, ...]) -> tuple[int, ...]:
        return of_f + of_f

    def _moments(self, variables: list[int]) -> list[Any]:
        size = len(variables)
        require_room(_DOUBLES_AN_ENTRY * size**2, f"the Covariance of {size} numbers")
        return [(a, b) for a in variables for b in variables]
