"""The options that every kind of run takes, checked."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastcmv._data.numbers import as_float
from fastcmv._data.steps import longest_step
from fastcmv._errors import ModelError
from fastcmv._kernels.resampling import METHODS
from fastcmv._measure.term import Term
from fastcmv._model import Model, checked_terms

_METHODS = ("auto", "bootstrap", "guided", "kalman")
ESS_THRESHOLD = 0.5  # for independent particles


@dataclasses.dataclass(frozen=True)
class Options:
    n_particles: int
    dt: float | None
    resample: str | None
    ess_threshold: float | None  # None leaves it to the library
    record: Mapping[str, Term]
    scheme: str = "euler"
    jitter: float | bool | None = None  # None leaves it to the method
    method: str = "auto"
    qmc: bool = False
    n_members: int | None = None  # None stands for an infinite population
    inflation: float | None = None  # None adapts it

    @classmethod
    def checked(
        cls,
        model: Any,
        n_particles: Any,
        dt: Any = None,
        resample: Any = "systematic",
        ess_threshold: Any = None,
        record: Any = None,
        scheme: Any = "euler",
        jitter: Any = None,
        method: Any = "auto",
        qmc: Any = False,
        n_members: Any = None,
        inflation: Any = None,
        comm: Any = None,
    ) -> "Options":
        if comm is not None:  # those that take it keep it for themselves
            raise ValueError(
                "comm= is for run_filter, Filter and run_many: this needs all the particles in one "
                "process. Give each rank a call of its own"
            )
        if not isinstance(model, Model):
            raise ValueError(f"model must be an fc.Model, not a {type(model).__name__}")
        if resample is not None and resample not in tuple(METHODS):
            raise ValueError(f"resample must be one of {', '.join(METHODS)} or None: {resample!r}")
        threshold = None if ess_threshold is None else as_float(ess_threshold, "ess_threshold")
        if threshold is not None and not 0 <= threshold <= 1:
            raise ValueError(f"ess_threshold is a share of the particles, 0 to 1, not {threshold}")
        if dt is not None:
            dt = longest_step(dt, "path", model.discrete)
        if method not in _METHODS:
            raise ValueError(f"method must be one of {', '.join(_METHODS)}, not {method!r}")
        if method == "auto" and resample is None:
            method = "bootstrap"
        if not isinstance(jitter, bool | None):
            jitter = as_float(jitter, "jitter")
            if not 0 <= jitter <= 1:
                raise ValueError(f"jitter must be True, or a bandwidth from 0 to 1, not {jitter}")
        if jitter and resample is None:
            raise ValueError("jitter follows resampling, so it needs a resample method")
        if not isinstance(qmc, bool | np.bool_):
            raise ValueError(f"qmc must be True or False, not {qmc!r}")
        if method == "kalman":
            _require_kalman(model, scheme, jitter)
        if inflation is not None:
            if method != "kalman":
                raise ValueError(f'inflation is for method="kalman", not for {method!r}')
            inflation = as_float(inflation, "inflation")
            if not 1 <= inflation < math.inf:
                raise ValueError(f"inflation must be 1 or more, or None to adapt it: {inflation}")
        n = whole_number(n_particles, "n_particles")
        record = checked_terms("record", record)
        if n_members is not None:
            n_members = whole_number(n_members, "n_members")
            if not model.population:
                raise ValueError("n_members is the size of a population, but the model has none")
        follows_data = method == "kalman" or (resample and threshold != 0)
        if follows_data and model.has("sensor", "log_density"):
            _refuse_unweighted(model)
        return cls(
            n,
            dt,
            resample,
            threshold,
            record,
            scheme,
            jitter,
            method,
            qmc=bool(qmc),
            n_members=n_members,
            inflation=inflation,
        )

    def least_ess(self, default: float = ESS_THRESHOLD) -> float:
        """The effective sample size below which to resample."""
        return self.n_particles * (default if self.ess_threshold is None else self.ess_threshold)


def _refuse_unweighted(model: Model) -> None:
    for name, term in model.measure.items():
        if not term.weighted:
            raise ModelError(
                f"measure[{name!r}] is unweighted, but resampling or Kalman's update would turn it "
                "into the filter's weighted value. For the law of the crowd, whatever the data, "
                "put the term in population=. Else give resample=None"
            )


def _require_kalman(model: Model, scheme: Any, jitter: Any) -> None:
    if model.has("log_density"):
        raise ValueError(
            'method="kalman" needs a sensor in place of the log_density, since it assumes that '
            "y = sensor + sensor_noise × standard normals"
        )
    if jitter:
        raise ValueError('jitter follows resampling, and method="kalman" never resamples')
    if scheme != "euler":
        raise ValueError(f'scheme={scheme!r} weighs particles, and method="kalman" weighs none')


def whole_number(value: Any, name: str, least: int = 1) -> int:
    """A count, which may be written as a float such as 1e6."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value % 1 or value < least:
        raise ValueError(f"{name} must be a whole number of {least} or more, not {value!r}")
    return int(value)  # type: ignore[call-overload]
