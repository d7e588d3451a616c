"""The errors and warnings that fastcmv raises beside ``ValueError``."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fastcmv._result import Result


class ModelError(ValueError):
    """A function of the model does not compile, raises, or returns the wrong shape."""


class FilterError(RuntimeError):
    """A state or weight turned NaN or infinite, or no particle can explain an observation.

    ``time`` says when, and ``partial`` holds the rows that were finished before it.
    """

    time: float | None = None
    partial: "Result | None" = None


class DegeneracyWarning(RuntimeWarning):
    """A few particles, or the copies of a few, carry nearly all the weight: the answer is off."""
