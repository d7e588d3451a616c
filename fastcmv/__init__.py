"""Conditional McKean-Vlasov SDEs and nonlinear filters with millions of weighted particles."""

from fastcmv.cloud import Cloud
from fastcmv.errors import DegeneracyWarning, FilterError, ModelError

__all__ = ["Cloud", "DegeneracyWarning", "FilterError", "ModelError"]
