from . import (
    clusters as clusters,
    kernels as kernels,
    logpdf as logpdf,
    models as models,
    plot as plot,
    studies as studies,
)
from ._cloud import Cloud as Cloud
from ._data.cells import Cells as Cells
from ._data.inputs import Interpolated as Interpolated
from ._data.observations import Observations as Observations
from ._errors import (
    DegeneracyWarning as DegeneracyWarning,
    FilterError as FilterError,
    ModelError as ModelError,
)
from ._inference.fitting.fit import Fit as Fit, fit as fit
from ._inference.fitting.posterior import (
    Posterior as Posterior,
    sample_posterior as sample_posterior,
)
from ._inference.innovations import innovations as innovations
from ._inference.smoothing.smooth import Smoothed as Smoothed, smooth as smooth
from ._inference.standard_errors import standard_errors as standard_errors
from ._measure.conditional import ConditionalMean as ConditionalMean
from ._measure.convolution import Convolution as Convolution
from ._measure.general import Functional as Functional, Interaction as Interaction
from ._measure.moments import Covariance as Covariance, Mean as Mean, Variance as Variance
from ._measure.order import Quantile as Quantile, Rank as Rank, Wasserstein as Wasserstein
from ._model import Model as Model
from ._result import Result as Result
from ._runs.filter import Filter as Filter, run_filter as run_filter
from ._runs.forecast import Forecast as Forecast
from ._runs.many import run_many as run_many
from ._runs.simulate import (
    Simulation as Simulation,
    Simulations as Simulations,
    simulate as simulate,
)
from ._runs.speed import explain_speed as explain_speed
from .kernels import (
    sliced_wasserstein as sliced_wasserstein,
    wasserstein_1d as wasserstein_1d,
    wasserstein_to_distribution as wasserstein_to_distribution,
)
