"""Put into words why a run cannot start, has failed, or should not be trusted."""

import os
import sys
import warnings
from collections.abc import Mapping

import numpy as np

from fastcmv._compiler.frame import Slot
from fastcmv._data.observations import Observations
from fastcmv._engine.options import Options
from fastcmv._errors import DegeneracyWarning, ModelError
from fastcmv._measure.particles import Particles
from fastcmv._model import MOVERS, Model
from fastcmv._result import Result

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def require_pairing(model: Model, observations: Observations) -> None:
    """Refuse data that the model cannot use."""
    on_samples = observations.kind == "samples"
    if on_samples:
        require_model_of_samples(model)
    if not on_samples and (model.has("log_density") or model.reset):
        raise ModelError(
            f"{'log_density' if model.has('log_density') else 'reset'} needs samples, but the "
            "observations are a path: use fc.Observations.from_samples, or give the model a sensor"
        )
    if model.reset and not observations.explicit_t0:
        raise ModelError("reset needs an explicit t0 in the observations: when counting begins")


def require_model_of_samples(model: Model) -> None:
    cure = "needs a path: use fc.Observations.from_path or from_increments"
    if model.cells is not None:
        raise ModelError(f"cells {cure}")
    if not model.has("log_density", "sensor"):
        raise ModelError(f"samples need a model with a log_density or a sensor. One without {cure}")


def kind_of_data(model: Model, kind: str | None) -> str:
    """Whether a run that is given no observations takes "samples" or a "path"."""
    only_samples = model.has("log_density", "sample") or bool(model.reset)
    if kind not in (None, "path", "samples"):
        raise ValueError(f'kind must be "path" or "samples", not {kind!r}')
    if kind == "path" and only_samples:
        raise ModelError('a model with log_density, sample or reset needs kind="samples"')
    if kind != "samples" and not only_samples:
        return "path"
    if not model.has("sample"):
        require_model_of_samples(model)
    return "samples"


def explain_failure(particles: Particles, model: Model, measure: Mapping[str, Slot]) -> str:
    """The likely cause of a FilterError, from the cloud as the failing step left it."""
    x = particles.states(copy=False)
    log_weights = particles.log_weights
    scorer = "log_density" if model.has("log_density") else "sensor"
    movers = (*MOVERS, "sensor") if model.has("common_diffusion") else MOVERS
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
            law = "measure" if name in model.measure else "population"
            return f"{law}[{name!r}] turned NaN or infinite. Check the domain of its function"
    return ""


def degenerate_ess(n_particles: int) -> float:
    """Below this effective sample size, the mean is off by about half a standard deviation."""
    return min(5.0, n_particles ** (1 / 3))


def warn_of_collapse(result: Result, options: Options, whose: str = "") -> None:
    """Say where the run first lost the law, and what to try."""
    if not result.degenerate.any():
        return
    row = int(result.degenerate.argmax())
    n = options.n_particles
    where = f"at t = {result.times[row]:.6g}"
    if options.method == "kalman":
        fault = f"{where} the {n} members no longer spanned the state, or had strayed from the data"
    elif result.ess[row] < degenerate_ess(n):
        fault = (
            f"the weights collapsed {where}: an effective sample size of {result.ess[row]:.3g} "
            f"out of {n} particles"
        )
    else:
        fault = f"resampling had drained the cloud {where}: its {n} particles are copies of a few"
    if options.method == "kalman":
        cure = "Use more members, or check the model and its noises"
    elif options.resample is None:
        cure = "Turn resampling on"
    elif options.method != "auto" or options.jitter is not None:
        cure = 'Try the defaults method="auto" and jitter=None, or more particles'
    else:
        cure = 'Check the data and the noises there, or try more particles or method="kalman"'
    message = f"{whose}{fault}. The run has lost the law there. {cure}"
    warnings.warn(message, DegeneracyWarning, stacklevel=_level_of_the_user())


def _level_of_the_user() -> int:
    """The ``stacklevel`` at which the caller's warning names a line outside the package."""
    level = 1
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        level += 1
        frame = frame.f_back
    return level
