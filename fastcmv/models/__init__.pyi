from ._benes import Benes as Benes
from ._default_contagion import DefaultContagion as DefaultContagion
from ._explicit import Explicit as Explicit
from ._kuramoto import Kuramoto as Kuramoto
from ._kyle_back import KyleBack as KyleBack
from ._linear_gaussian import Exact as Exact, LinearGaussian as LinearGaussian
from ._local_stochastic_volatility import LocalStochasticVolatility as LocalStochasticVolatility
from ._rank_based import RankBased as RankBased
from ._systemic_risk import SystemicRisk as SystemicRisk
