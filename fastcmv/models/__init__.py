"""Ready models. Each is an `fc.Model` that also knows its exact answer."""

from typing import TYPE_CHECKING

from fastcmv.kernels.lazy import lazy_exports

if TYPE_CHECKING:
    from fastcmv.models.benes import Benes
    from fastcmv.models.default_contagion import DefaultContagion
    from fastcmv.models.explicit import Explicit
    from fastcmv.models.kuramoto import Kuramoto
    from fastcmv.models.kyle_back import KyleBack
    from fastcmv.models.linear_gaussian import Exact, LinearGaussian
    from fastcmv.models.local_stochastic_volatility import LocalStochasticVolatility
    from fastcmv.models.rank_based import RankBased
    from fastcmv.models.systemic_risk import SystemicRisk

__getattr__, __dir__, __all__ = lazy_exports(__name__)
