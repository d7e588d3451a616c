from ._advice import Advice as Advice, advise as advise
from ._convergence import (
    Convergence as Convergence,
    Slope as Slope,
    convergence_in_both as convergence_in_both,
    convergence_in_particles as convergence_in_particles,
    convergence_in_step as convergence_in_step,
    fit_slope as fit_slope,
)
from ._picard_error import (
    Extrapolated as Extrapolated,
    LeadingError as LeadingError,
    leading_error as leading_error,
    richardson as richardson,
)
