from ._distances import (
    sliced_wasserstein as sliced_wasserstein,
    wasserstein_1d as wasserstein_1d,
    wasserstein_1d_sorted as wasserstein_1d_sorted,
)
from ._moments import (
    effective_sample_size as effective_sample_size,
    normalize_log_weights as normalize_log_weights,
    weighted_covariance as weighted_covariance,
    weighted_mean as weighted_mean,
    weighted_variance as weighted_variance,
)
from ._order_statistics import (
    weighted_quantile as weighted_quantile,
    weighted_rank as weighted_rank,
)
from ._sampling import (
    multinomial_resample as multinomial_resample,
    residual_resample as residual_resample,
    standard_normals as standard_normals,
    stratified_resample as stratified_resample,
    systematic_resample as systematic_resample,
)
from ._to_distribution import wasserstein_to_distribution as wasserstein_to_distribution
