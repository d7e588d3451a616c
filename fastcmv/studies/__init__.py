"""How a filter's error depends on the number of particles and on the step."""

from typing import TYPE_CHECKING

from fastcmv.kernels.lazy import lazy_exports

if TYPE_CHECKING:
    from fastcmv.studies.advice import Advice, advise
    from fastcmv.studies.convergence import (
        convergence_in_both,
        convergence_in_particles,
        convergence_in_step,
    )
    from fastcmv.studies.picard_error import Extrapolated, LeadingError, leading_error, richardson
    from fastcmv.studies.table import Convergence, Slope, fit_slope

__getattr__, __dir__, __all__ = lazy_exports(__name__)
