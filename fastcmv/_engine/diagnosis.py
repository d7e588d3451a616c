"""Put a failed or collapsed run into words."""

import os
import sys
import warnings
from collections.abc import Mapping

import numpy as np

from fastcmv._compiler.frame import Slot
from fastcmv._engine.run import Run
from fastcmv._errors import DegeneracyWarning
from fastcmv._model import Model
from fastcmv._result import Result

_MOVERS = ("drift", "diffusion", "common_diffusion", "transition", "after_step")
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def explain(run: Run, model: Model, measure: Mapping[str, Slot]) -> str:
    """The likely cause of a FilterError, from the cloud as the failing step left it."""
    particles, scorer = run.particles, "log_density" if model.has("log_density") else "sensor"
    x, log_weights = particles.states(copy=False), particles.log_weights
    movers = (*_MOVERS, "sensor") if model.has("common_diffusion") else _MOVERS
    blown = (
        f"Likely causes: {' or '.join(name for name in movers if model.has(name))} left its "
        "domain (such as the root or log of a negative number), or dt is too long and the state "
        "blew up"
    )
    if not np.isfinite(x).all():
        return f"a state turned {'NaN' if np.isnan(x).any() else 'infinite'}. {blown}"
    if max(x.max(), -x.min()) > 1e150:
        return f"a state grew past 1e150, so its variance is infinite. {blown}"
    if not (log_weights < np.inf).all():
        found = "NaN" if np.isnan(log_weights).any() else "plus infinity"
        return (
            f"{scorer} made a log-weight {found}. Check its domain: a scale or a mean that is not "
            "positive, or a missing channel of y that it does not leave out"
        )
    if log_weights.max() == -np.inf:
        return (
            f"no particle can explain the observation: {scorer} gives every one a weight of zero. "
            "Check the data, or use more particles or a wider noise"
        )
    for name, slot in measure.items():
        values = particles.scope.values[slot.offset : slot.offset + slot.size]
        if not slot.varies and not np.isfinite(values).all():
            return f"measure[{name!r}] turned NaN or infinite. Check the domain of its function"
    return ""


def warn_of_collapse(result: Result, n: int, resamples: bool, whose: str = "") -> None:
    """The weights have collapsed where the effective sample size is below the cube root of N."""
    if len(result) and result.ess[result.ess.argmin()] < n ** (1 / 3):
        row = int(np.argmax(result.ess < n ** (1 / 3)))
        cure = "Check the data there, or use more particles" if resamples else "Turn resampling on"
        level, frame = 1, sys._getframe()
        while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
            level, frame = level + 1, frame.f_back
        warnings.warn(
            f"{whose}the weights collapsed at t = {result.times[row]:.6g}: an effective sample "
            f"size of {result.ess[row]:.3g} out of {n} particles. {cure}",
            DegeneracyWarning,
            stacklevel=level,
        )
