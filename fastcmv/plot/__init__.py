"""Pictures in one call. Each function draws on ``ax``, or on a new figure, and returns the Axes."""

from fastcmv.plot._pictures import axes, band, cloud, density, ess, estimate, simulation, styled
from fastcmv.plot._series import time_axis

__all__ = [
    "axes",
    "band",
    "cloud",
    "density",
    "ess",
    "estimate",
    "simulation",
    "styled",
    "time_axis",
]
