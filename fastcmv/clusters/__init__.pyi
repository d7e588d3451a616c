from ._detection import Detection as Detection, detect as detect, log_likelihood as log_likelihood
from ._earthquakes import EarthquakeModel as EarthquakeModel
from ._events import Events as Events
from ._fitting import ClusterFit as ClusterFit, fit as fit
from ._models import (
    ClusterModel as ClusterModel,
    DominoModel as DominoModel,
    LatestPointModel as LatestPointModel,
    MotherQuakeModel as MotherQuakeModel,
)
from ._particles import ParticleDetection as ParticleDetection, particle_filter as particle_filter
from ._simulation import SimulatedEvents as SimulatedEvents, simulate as simulate
from ._sphere import Region as Region, distance as distance
