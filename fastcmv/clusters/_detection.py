"""Exact cluster detection for models with one anchor: sets up the recursions, and runs them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastcmv._compiler.frame import Slot
from fastcmv._compiler.loops import naming_the_function, tile_loop
from fastcmv._engine.progress import Progress, check_progress, in_slices
from fastcmv._errors import ModelError
from fastcmv._numba.arrays import Floats, Integers, aligned_zeros
from fastcmv.clusters._evaluation import (
    NEARLY_NO_EVENTS,
    TILE,
    Evaluator,
    bind_number,
    new_frame,
    require_intensity,
)
from fastcmv.clusters._events import Events, EventWindow, as_rows
from fastcmv.clusters._models import AnchorModel
from fastcmv.clusters._recursion import (
    NO_ANCHOR,
    BackwardPass,
    InvalidValue,
    Pairs,
    Trellis,
    Trellises,
    backward,
    forward,
)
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
    first of the dates, to the last event. Times that begin far from 0 need ``t_start``. Give
    ``t_end`` if you watched longer: a quiet end is evidence against a cluster.

    ``model`` is one with an anchor, and ``progress`` is as in `run_filter`.
    """
    window = EventWindow.of(events, t_start, t_end)
    recursion = Recursion(model, window, progress)
    maxima = Trellis.empty(len(events), maximises=True)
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
    """The log-density of the events, as `detect` gives it, from the forward pass alone.

    ``model``, ``t_start`` and ``t_end`` are as there.
    """
    return Recursion(model, EventWindow.of(events, t_start, t_end)).log_likelihood()


def require_anchor_model(model: Any) -> None:
    """Refuse a model for which there is no exact recursion."""
    if not isinstance(model, AnchorModel):
        raise ValueError(
            "model must be a LatestPointModel, MotherQuakeModel, DominoModel or EarthquakeModel, "
            f"not a {type(model).__name__}; a ClusterModel needs particle_filter"
        )


class Recursion:
    """The recursions for one model and window, run in slices so that Ctrl-C is answered."""

    def __init__(self, model: AnchorModel, window: EventWindow, progress: Progress = False) -> None:
        require_anchor_model(model)
        check_progress(progress)
        self._window = window
        self._progress = progress
        features = model.features(window.events.marks)[window.order]
        times = window.times
        evaluator = Evaluator(model, features.shape[1:])
        values = evaluator.at_events(features, window)
        constants = evaluator.constants(features)
        # Each anchor's hazard, integrated up to the end of the window.
        self._last_exposure = values["follow_total"]
        if model.cumulative:
            _require_zero_at_age_zero(evaluator, features[:TILE])
        else:
            self._last_exposure = self._last_exposure * (window.end - times)

        latest = model.kind == "latest"
        shared_rate = constants["noise_total"] + latest * constants["start_total"]
        # The factor of the likelihood that all states share, which the recursions leave out.
        self._shared = np.log(values["noise"]).sum() - shared_rate * (window.end - window.start)
        self._pairs = _new_pairs(
            model,
            features,
            times=times,
            noise=values["noise"],
            start=values["start"],
            added_start=latest * values["start"],
            rates=np.zeros(0) if model.cumulative else values["follow_total"],
            t_start=window.start,
            idle_rate=0.0 if latest else constants["start_total"],
            end=constants["end"],
        )
        self.sums = Trellis.empty(len(times), maximises=False)

    def log_likelihood(self, *others: Trellis) -> float:
        """Run forward, once, filling ``sums`` and any ``others``."""
        trellises = Trellises(each=[self.sums, *others])
        self._run(lambda budget: forward(self._pairs, trellises, budget), lambda event: event)
        weights = self._final_weights(self.sums)
        peak = weights.max()
        return float(peak + np.log(np.exp(weights - peak).sum()) + self._shared)

    def smooth(self, maxima: Trellis) -> BackwardPass:
        """Run back, after running forward with ``maxima``."""
        n = len(self._last_exposure)
        weights = self._final_weights(self.sums)
        law = np.exp(weights - weights.max())
        law /= law.sum()
        posterior = BackwardPass(
            sums=self.sums,
            maxima=maxima,
            anchors=law[1:],
            idle=law[0],
            state=NO_ANCHOR + self._final_weights(maxima).argmax(),
            chances=aligned_zeros(TILE),
            membership=np.zeros(n),
            labels=np.zeros(n, np.int64),
            parent=np.full(n, NO_ANCHOR),
            parent_probability=np.zeros(n),
        )
        self._run(lambda budget: backward(self._pairs, posterior, budget), lambda event: n - event)
        return posterior

    def _final_weights(self, trellis: Trellis) -> Floats:
        """At the window's end: first that of no anchor, then each anchor's."""
        gap = self._window.end - self._pairs.times.max(initial=self._window.start)
        idle = trellis.idle - self._pairs.idle_rate * gap
        return np.append(idle, trellis.anchors - self._last_exposure)

    def _run(self, advance: Callable[[int], int], done: Callable[[int], int]) -> None:
        """Call ``advance`` to the end. ``done`` turns the current event into progress."""
        pairs = self._pairs
        rows = self._window.order
        try:
            with naming_the_function([pairs.frame]):
                in_slices(advance, lambda: (done(pairs.event), len(rows)), self._progress)
        except InvalidValue:  # compiled code cannot word the error, so find the value here
            parents = rows[pairs.tile * TILE :]
        else:
            return
        for name, values in zip(("follow", "follow_total"), pairs.out, strict=True):
            require_intensity(
                name,
                values[: pairs.frame.lanes],
                lambda j: f" in row {rows[pairs.event]} with the parent in row {parents[j]}",
            )


def _require_zero_at_age_zero(evaluator: Evaluator, features: Floats) -> None:
    totals = evaluator(features, np.zeros(len(features)))["follow_total"]
    if (wrong := totals[~(np.abs(totals) < NEARLY_NO_EVENTS)]).size:
        raise ModelError(
            f"follow_total is the integral from 0 to age, so it must be 0 at age 0, not {wrong[0]}"
        )


def _new_pairs(model: AnchorModel, features: Floats, **fields: Any) -> Pairs:
    """Compile the model's functions of two events, and lay the marks out in tiles."""
    shape = features.shape[1:]
    marks = np.ascontiguousarray(as_rows(features))
    slots = {"u": Slot("point", shape), "parent": Slot("x", shape), "age": Slot("z")}
    names = ("follow", "follow_total") if model.cumulative else ("follow",)
    tiles = aligned_zeros(math.ceil(len(marks) / TILE), marks.shape[1], TILE)
    tile, lane = np.divmod(np.arange(len(marks)), TILE)
    tiles[tile, :, lane] = marks
    return Pairs(
        loop=tile_loop(tuple(bind_number(model, name, slots) for name in names), TILE),
        frame=new_frame(model, marks.shape[1]),
        marks=marks,
        tiles=tiles,
        anchor_stays=model.kind == "mother",
        out=aligned_zeros(2, TILE),
        weights=aligned_zeros(TILE),
        terms=aligned_zeros(TILE),
        **fields,
    )
