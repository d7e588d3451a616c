"""Which events belong to a cluster, and which are noise."""

from typing import TYPE_CHECKING

from fastcmv.kernels.lazy import lazy_exports

if TYPE_CHECKING:
    from fastcmv.clusters.detection import Detection, detect, log_likelihood
    from fastcmv.clusters.earthquakes import EarthquakeModel
    from fastcmv.clusters.events import Events
    from fastcmv.clusters.fitting import ClusterFit, fit
    from fastcmv.clusters.models import (
        ClusterModel,
        DominoModel,
        LatestPointModel,
        MotherQuakeModel,
    )
    from fastcmv.clusters.particles import ParticleDetection, particle_filter
    from fastcmv.clusters.simulation import SimulatedEvents, simulate
    from fastcmv.clusters.sphere import Region, distance

__getattr__, __dir__, __all__ = lazy_exports(__name__)
