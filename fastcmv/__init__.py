"""Conditional McKean-Vlasov SDEs and nonlinear filters with millions of weighted particles."""

from fastcmv import logpdf
from fastcmv.cloud import Cloud
from fastcmv.errors import DegeneracyWarning, FilterError, ModelError
from fastcmv.observations import Observations

__all__ = ["Cloud", "DegeneracyWarning", "FilterError", "ModelError", "Observations", "logpdf"]
