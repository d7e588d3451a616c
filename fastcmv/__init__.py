"""Conditional McKean-Vlasov SDEs and nonlinear filters with millions of weighted particles."""

from typing import TYPE_CHECKING

from fastcmv.kernels.lazy import lazy_exports

if TYPE_CHECKING:
    from fastcmv import clusters, kernels, logpdf, models, plot, studies
    from fastcmv.cells import Cells
    from fastcmv.cloud import Cloud
    from fastcmv.errors import DegeneracyWarning, FilterError, ModelError
    from fastcmv.filtering.ensemble import run_many
    from fastcmv.filtering.filter import Filter, run_filter
    from fastcmv.filtering.simulation import Simulation, simulate
    from fastcmv.filtering.speed import explain_speed
    from fastcmv.inference.checks import innovations, standard_errors
    from fastcmv.inference.fitting import Fit, fit
    from fastcmv.inference.posterior import Posterior, sample_posterior
    from fastcmv.inference.smoothing import Smoothed, smooth
    from fastcmv.kernels import sliced_wasserstein, wasserstein_1d, wasserstein_to_distribution
    from fastcmv.measure.conditional import ConditionalMean
    from fastcmv.measure.convolution import Convolution
    from fastcmv.measure.functional import Functional
    from fastcmv.measure.interaction import Interaction
    from fastcmv.measure.moments import Covariance, Mean, Variance
    from fastcmv.measure.order import Quantile, Rank, Wasserstein
    from fastcmv.model import Model
    from fastcmv.observations import Observations
    from fastcmv.result import Result

__getattr__, __dir__, __all__ = lazy_exports(__name__)
