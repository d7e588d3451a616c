from ._explicit import Explicit as Explicit
from ._finance import (
    DefaultContagion as DefaultContagion,
    KyleBack as KyleBack,
    LocalStochasticVolatility as LocalStochasticVolatility,
)
from ._interacting import Kuramoto as Kuramoto, RankBased as RankBased
from ._linear_gaussian import (
    Benes as Benes,
    Exact as Exact,
    LinearGaussian as LinearGaussian,
    SystemicRisk as SystemicRisk,
)
