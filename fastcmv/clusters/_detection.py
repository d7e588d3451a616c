"""Exact cluster detection for models with one anchor."""

import dataclasses
from typing import Any

import numpy as np

from fastcmv._engine.progress import Progress
from fastcmv._numba.arrays import Floats, Integers
from fastcmv.clusters._events import Events, Window
from fastcmv.clusters._forward import Ledger
from fastcmv.clusters._models import AnchorModel
from fastcmv.clusters._recursion import Recursion
from fastcmv.clusters._results import Memberships


@dataclasses.dataclass(frozen=True, eq=False)
class Detection(Memberships):
    """``membership``, ``filtered`` and these, for each event in the order given.

    Attributes:
        labels: the most likely labelling: 0 for noise, 1 for a member, 2 for one that ends its
            cluster. It need not agree with ``membership > 0.5``.
        parent: the row of the event that most likely produced this one, or -1 if none can have.
        parent_probability: the probability that it did.
    """

    labels: Integers
    parent: Integers
    parent_probability: Floats


def detect(
    model: AnchorModel,
    events: Events,
    *,
    t_start: Any = None,
    t_end: Any = None,
    progress: Progress = "auto",
) -> Detection:
    """The exact posterior of which events are in a cluster, in O(n) memory and at most O(n²) time.

    The events are all those seen from ``t_start`` to ``t_end``. By default that is from 0, or the
    first of the dates, to the last event. Give ``t_end`` if you watched longer: a quiet end is
    evidence against a cluster.
    """
    window = Window.of(events, t_start, t_end)
    recursion, maxima = Recursion(model, window, progress), Ledger.empty(len(events), best=True)
    likelihood = recursion.log_likelihood(maxima)
    posterior = recursion.smooth(maxima)
    in_time_order = {
        "membership": np.minimum(posterior.membership, 1.0),
        "filtered": recursion.sums.filtered,
        "labels": posterior.labels,
        "parent": np.where(posterior.parent < 0, -1, window.order[posterior.parent]),
        "parent_probability": np.minimum(posterior.parent_probability, 1.0),
    }
    columns = {name: window.as_given(values) for name, values in in_time_order.items()}
    return Detection(events, likelihood, **columns)


def log_likelihood(
    model: AnchorModel, events: Events, *, t_start: Any = None, t_end: Any = None
) -> float:
    """The log-density of the events, as `detect` gives it, from the forward pass alone."""
    return Recursion(model, Window.of(events, t_start, t_end)).log_likelihood()
