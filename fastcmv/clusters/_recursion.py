"""Sets up the exact recursions for a model and its events, and runs them in slices."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastcmv._compiler.frame import Slot
from fastcmv._compiler.loops import naming_the_function, tile_loop
from fastcmv._engine.progress import Progress, check_progress, in_slices
from fastcmv._errors import ModelError
from fastcmv._numba.arrays import Floats, aligned_zeros
from fastcmv.clusters._backward import NO_ANCHOR, Posterior, backward
from fastcmv.clusters._evaluation import TILE, Evaluator, bind_number, new_frame, require_intensity
from fastcmv.clusters._events import Window, as_rows
from fastcmv.clusters._forward import Ledger, Ledgers, forward
from fastcmv.clusters._models import AnchorModel
from fastcmv.clusters._pairs import InvalidValue, Pairs


def require_anchor_model(model: Any) -> None:
    if not isinstance(model, AnchorModel):
        raise ValueError(
            "model must be a LatestPointModel, MotherQuakeModel, DominoModel or EarthquakeModel, "
            f"not a {type(model).__name__}; a ClusterModel needs particle_filter"
        )


class Recursion:
    def __init__(self, model: AnchorModel, window: Window, progress: Progress = False) -> None:
        require_anchor_model(model)
        check_progress(progress)
        self._window, self._progress = window, progress
        features, times = model.features(window.events.marks)[window.order], window.times
        evaluator = Evaluator(model, features.shape[1:])
        values, constants = evaluator.at_events(features, window), evaluator.constants(features)
        self._last_exposure = values["follow_total"]
        if model.cumulative:
            _require_no_head_start(evaluator, features[:TILE])
        else:
            self._last_exposure = self._last_exposure * (window.end - times)

        latest = model.kind == "latest"
        shared_rate = constants["noise_total"] + latest * constants["start_total"]
        self._shared = np.log(values["noise"]).sum() - shared_rate * (window.end - window.start)
        self._pairs = _new_pairs(
            model,
            features,
            times=times,
            noise=values["noise"],
            start=values["start"],
            boost=latest * values["start"],
            rates=np.zeros(0) if model.cumulative else values["follow_total"],
            t_start=window.start,
            idle_rate=0.0 if latest else constants["start_total"],
            end=constants["end"],
        )
        self.sums = Ledger.empty(len(times), best=False)

    def log_likelihood(self, *others: Ledger) -> float:
        """Run forward, once."""
        ledgers = Ledgers(each=[self.sums, *others])
        self._run(lambda budget: forward(self._pairs, ledgers, budget), lambda event: event)
        weights = self._final_weights(self.sums)
        peak = weights.max()
        return float(peak + np.log(np.exp(weights - peak).sum()) + self._shared)

    def smooth(self, maxima: Ledger) -> Posterior:
        """Run back, after running forward with ``maxima``."""
        n, weights = len(self._last_exposure), self._final_weights(self.sums)
        law = np.exp(weights - weights.max())
        law /= law.sum()
        posterior = Posterior(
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

    def _final_weights(self, ledger: Ledger) -> Floats:
        """At the window's end: first that of no anchor, then each anchor's."""
        gap = self._window.end - self._pairs.times.max(initial=self._window.start)
        idle = ledger.idle - self._pairs.idle_rate * gap
        return np.append(idle, ledger.anchors - self._last_exposure)

    def _run(self, advance: Callable[[int], int], done: Callable[[int], int]) -> None:
        pairs, rows = self._pairs, self._window.order
        try:
            with naming_the_function([pairs.frame]):
                in_slices(advance, lambda: (done(pairs.event), len(rows)), self._progress)
        except InvalidValue:
            parents = rows[pairs.tile * TILE :]
        else:
            return
        for name, values in zip(("follow", "follow_total"), pairs.out, strict=True):
            require_intensity(
                name,
                values[: pairs.frame.lanes],
                lambda j: f" in row {rows[pairs.event]} with the parent in row {parents[j]}",
            )


def _require_no_head_start(evaluator: Evaluator, features: Floats) -> None:
    totals = evaluator(features, np.zeros(len(features)))["follow_total"]
    if (wrong := totals[~(np.abs(totals) < 1e-9)]).size:
        raise ModelError(
            f"follow_total is the integral from 0 to age, so it must be 0 at age 0, not {wrong[0]}"
        )


def _new_pairs(model: AnchorModel, features: Floats, **fields: Any) -> Pairs:
    shape, marks = features.shape[1:], np.ascontiguousarray(as_rows(features))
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
        keeps=model.kind == "mother",
        out=aligned_zeros(2, TILE),
        weights=aligned_zeros(TILE),
        terms=aligned_zeros(TILE),
        **fields,
    )
