"""Conditional McKean-Vlasov SDEs and nonlinear filters with millions of weighted particles."""

from fastcmv.errors import DegeneracyWarning, FilterError, ModelError

__all__ = ["DegeneracyWarning", "FilterError", "ModelError"]
