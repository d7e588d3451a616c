"""Conditional McKean-Vlasov SDEs and nonlinear filters with millions of weighted particles."""

from typing import TYPE_CHECKING

from fastcmv import kernels, logpdf
from fastcmv.cloud import Cloud
from fastcmv.errors import DegeneracyWarning, FilterError, ModelError
from fastcmv.kernels.lazy import lazy_exports
from fastcmv.observations import Observations

if TYPE_CHECKING:
    from fastcmv.kernels import sliced_wasserstein, wasserstein_1d, wasserstein_to_distribution

__all__ = [
    "Cloud",
    "DegeneracyWarning",
    "FilterError",
    "ModelError",
    "Observations",
    "kernels",
    "logpdf",
    "sliced_wasserstein",
    "wasserstein_1d",
    "wasserstein_to_distribution",
]

__getattr__, __dir__ = lazy_exports(
    __name__,
    {"fastcmv.kernels": ["sliced_wasserstein", "wasserstein_1d", "wasserstein_to_distribution"]},
)
