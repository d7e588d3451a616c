"""Draw events from a cluster model. Waiting times come from inverting the model's own totals."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastcmv._compiler.names import by_name
from fastcmv._data.numbers import as_float, as_floats, read_only
from fastcmv._engine.options import whole_number
from fastcmv._errors import ModelError
from fastcmv._kernels.seeds import Stream, generator, settle_seed, stream_key
from fastcmv._numba.arrays import Floats, Integers
from fastcmv.clusters._evaluation import (
    NEARLY_NO_EVENTS,
    ClusterFunction,
    Evaluator,
    exposure,
    require_intensity,
)
from fastcmv.clusters._events import Events
from fastcmv.clusters._models import AnchorModel, ClusterModel, PointProcess

Member = tuple[float, Floats, int, int]  # time, mark, label, and the parent's number among members


@dataclasses.dataclass(frozen=True, eq=False)
class SimulatedEvents:
    """Events in time order, with the true ``labels`` and ``parent`` that `detect` estimates."""

    events: Events
    labels: Integers
    parent: Integers
    seed: int


class _Simulator:
    """Draws the members of clusters, in time order."""

    def __init__(self, model: Any, start: float, end: float, seed: int) -> None:
        self._model = model
        self._start = start
        self._end = end
        self.rng = generator(stream_key(seed, Stream.TRUTH), 0)
        self._shared = {"rng": self.rng, "p": by_name(model.params)}
        self.shape = np.shape(model.draw("draw_noise", **self._shared))
        features = model.features(self.draw("draw_noise")[None])
        self._evaluator = Evaluator(model, features.shape[1:])
        self.constants = self._evaluator.constants(features)

    def draw(self, name: str, **given: Any) -> Floats:
        """One mark from the model's function ``name``, checked."""
        mark = as_floats(self._model.draw(name, **self._shared, **given), name).copy()
        if mark.shape != self.shape or mark.ndim > 1 or not np.isfinite(mark).all():
            raise ModelError(f"{name} must draw a finite number or point like the others: {mark}")
        return read_only(mark)

    def _wait(self, total: Callable[[float], float], now: float) -> float:
        """The time until ``total`` reaches an exponential draw; infinite if not by the end."""
        from scipy.optimize import brentq

        level = self.rng.exponential()
        low = 0.0
        high = self._end - now
        if total(high) <= level:
            return math.inf
        if total(low) > NEARLY_NO_EVENTS:
            raise ModelError(f"a total over no time must be 0, but is {total(low)}")
        # Only the relative tolerance counts, since a wait may be of any scale.
        return float(brentq(lambda wait: total(wait) - level, low, high, xtol=1e-300, maxiter=2000))

    def _wait_for_follower(self, parent: Floats, born: float, now: float) -> float:
        features = self._model.features(parent[None])

        def total(age: float) -> float:
            value = self._evaluator(features, np.array([age]))["follow_total"]
            require_intensity("follow_total", value, lambda _: f" for the parent {parent}")
            return float(value[0])

        if self._model.cumulative:
            spent = total(now - born)
            return self._wait(lambda wait: total(now - born + wait) - spent, now)
        return self._wait_at_rate(total(0.0))

    def _wait_at_rate(self, rate: float) -> float:
        return float(self.rng.exponential() / rate) if rate else math.inf

    def anchored(self) -> Iterator[Member]:
        """The members, for a model with one anchor."""
        kind = self._model.kind
        now = self._start
        count = 0
        anchor = -1  # its number among the members, or -1 while there is none
        born = now  # the anchor's time
        parent = np.zeros(0)  # and its mark
        while True:
            starts = follows = math.inf
            if anchor < 0 or kind == "latest":
                starts = now + self._wait_at_rate(self.constants["start_total"])
            if anchor >= 0:
                follows = now + self._wait_for_follower(parent, born, now)
            if (now := min(starts, follows)) > self._end:
                return
            if starts <= follows:
                mark = self.draw("draw_start")
                source = -1
                ends = False
            else:
                mark = self.draw("draw_follow", parent=parent[()], age=now - born)
                source = anchor
                ends = self.rng.random() < self.constants["end"]
            yield now, mark, 1 + ends, source
            if ends:
                anchor = -1
            elif source < 0 or kind != "mother":
                anchor = count
                born = now
                parent = mark
            count += 1

    def general(self) -> Iterator[Member]:
        """The members, for an intensity of the whole cluster."""
        total = ClusterFunction(self._model, "intensity_total", self.shape)
        times = np.zeros(0)
        marks = np.zeros((0, *self.shape))
        now = self._start

        def so_far(dt: float) -> float:
            everyone = np.ones((1, len(times)), np.uint8)
            return float(exposure(total, everyone, times, marks, now, dt=dt)[0])

        while True:
            now += self._wait(so_far, now)
            if now > self._end:
                return
            mark = self.draw("draw_member", cluster=marks.copy(), ages=now - times)
            yield now, mark, 1, -1
            times = np.append(times, now)
            marks = np.concatenate([marks, mark[None]])


def simulate(
    model: PointProcess,
    t_end: float,
    *,
    t_start: float = 0.0,
    seed: int | None = None,
    max_events: int = 1_000_000,
) -> SimulatedEvents:
    """Draw the events from ``t_start`` to ``t_end``, exactly, with the model's ``draw_`` functions.

    A cluster can grow without limit, so more than ``max_events`` is an error.

    ``seed`` is as in `run_filter`.
    """
    if not isinstance(model, AnchorModel | ClusterModel):
        raise ValueError(f"model must be a model of fc.clusters, not a {type(model).__name__}")
    start = as_float(t_start, "t_start")
    end = as_float(t_end, "t_end")
    if not -math.inf < start <= end < math.inf:
        raise ValueError(f"t_start and t_end must be finite and in order, not {start} and {end}")
    limit = whole_number(max_events, "max_events")
    seed = settle_seed(seed)
    too_many = ValueError(
        f"there are more than max_events = {limit} events; raise it or end sooner"
    )
    simulator = _Simulator(model, start, end, seed)
    expected = min(simulator.constants["noise_total"] * (end - start), 1e18)  # NumPy's limit
    if (noise := simulator.rng.poisson(expected)) > limit:
        raise too_many
    rows: list[Member] = []
    for member in simulator.anchored() if isinstance(model, AnchorModel) else simulator.general():
        rows.append(member)
        if len(rows) + noise > limit:
            raise too_many
    for time in simulator.rng.uniform(start, end, noise):
        rows.append((time, simulator.draw("draw_noise"), 0, -1))

    times, marks, labels, parent = (np.array([row[k] for row in rows]) for k in range(4))
    order = np.argsort(times, kind="stable")
    row_of = np.append(np.argsort(order), -1)  # the last entry keeps a parent of -1 as it is
    events = Events(times[order], marks.reshape(-1, *simulator.shape)[order])
    events._known_start = start
    return SimulatedEvents(
        events, labels[order].astype(int), row_of[parent[order].astype(int)], seed
    )
