"""Compiled, model-free building blocks.

The functions exported here check their arguments. Each is callable from Python, where it uses
Numba's threads, and from ``@njit`` code, where it is serial. They are imported on first use.
"""

from typing import TYPE_CHECKING

# A user's function that is loaded from Numba's cache looks up no name here, but its machine code
# needs the symbol that this module registers.
import fastcmv.kernels.threads
from fastcmv.kernels.lazy import lazy_exports

if TYPE_CHECKING:
    from fastcmv.kernels.public.distances import wasserstein_1d, wasserstein_1d_sorted
    from fastcmv.kernels.public.moments import weighted_covariance, weighted_mean, weighted_variance
    from fastcmv.kernels.public.normalizing import effective_sample_size, normalize_log_weights
    from fastcmv.kernels.public.order_statistics import weighted_quantile, weighted_rank
    from fastcmv.kernels.public.sampling import (
        multinomial_resample,
        residual_resample,
        standard_normals,
        stratified_resample,
        systematic_resample,
    )
    from fastcmv.kernels.public.sliced import sliced_wasserstein
    from fastcmv.kernels.public.to_distribution import wasserstein_to_distribution

__getattr__, __dir__, __all__ = lazy_exports(__name__)
