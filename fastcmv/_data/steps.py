"""Cutting gaps into equal steps, none of which is owed to rounding."""

import math
from typing import Any

import numpy as np

from fastcmv._data.numbers import as_float, as_floats
from fastcmv._data.times import DOUBLE
from fastcmv._numba.arrays import Floats, Integers
from fastcmv._numba.jit import inlined, kernel

MAX_STEPS = 2**32  # the generator's counter has 32 bits for the step

# A dt that was once a float32 is off by up to this share of itself. Over a gap of many steps that
# error is forgiven only up to a small part of one step, so that no real remainder is dropped.
_ROUNDING_OF_DT = 2.0**-23
_MOST_FORGIVEN = 0.01


def longest_step(dt: Any, kind: str, discrete: bool) -> float:
    """The user's ``dt``, checked, or its default."""
    if dt is None:
        if kind == "samples" and not discrete:
            raise ValueError(
                "samples need dt=, the longest step that the model takes between them; "
                "give dt=math.inf if its transition is exact over any gap"
            )
        return 1.0 if discrete else math.inf
    longest = as_float(dt, "dt")
    if not longest > 0:
        raise ValueError(f"dt, the longest step, must be positive, not {dt}")
    if discrete and longest == math.inf:
        raise ValueError(
            "dt must be finite, because a transition that does not name dt runs once per dt; "
            "let it name dt if it is exact over any gap"
        )
    return longest


def count_steps(
    starts: Any, ends: Any, dt: float, precision: float = DOUBLE, *, limited: bool = True
) -> Integers:
    """The fewest equal steps no longer than ``dt`` from each start to its end; 0 for no gap.

    ``precision`` is the relative rounding error of the times. The result has their shape.
    If ``limited``, more steps in all than one run can take are refused.
    """
    longest = longest_step(dt, "path", discrete=False)
    starts, ends = np.broadcast_arrays(as_floats(starts, "starts"), as_floats(ends, "ends"))
    if not np.all(np.isfinite(starts) & np.isfinite(ends) & (starts <= ends)):
        raise ValueError("times must be finite, and no gap may end before it starts")
    steps = np.empty(starts.shape, np.int64)
    total = _count(starts.flatten(), ends.flatten(), longest, precision, steps.reshape(-1))
    if limited:
        _require_within_limit(total, longest)
    return steps


def cut(
    start: float, times: Floats, dt: float, precision: float, discrete: bool, taken: int
) -> tuple[Floats, Integers, Integers, int]:
    """A schedule's ``edges``, ``steps`` and ``segments`` for rows at ``times``, from ``start``.

    ``taken`` counts the steps of earlier pieces, and is returned with those of this piece added.
    """
    n = len(times)
    edges = np.empty(n + 1)
    steps = np.empty(n, np.int64)
    segments = np.empty(n + 1, np.int64)
    done, used, total = _cut(start, times, dt, precision, discrete, edges, steps, segments)
    _require_within_limit(taken + total, dt)
    if done < n:
        raise ValueError(
            f"the gap from t = {edges[used]} to {times[done]} (row {done}) is not a whole number "
            f"of steps of dt = {dt}. A transition that does not name dt runs once per dt: give "
            "the dt or time_unit that the times are multiples of, or let the transition name dt"
        )
    if used < n:  # a row at the time of the one before has no segment
        edges = edges[: used + 1]
        steps = steps[:used]
    return edges, steps, segments, taken + int(total)


def _require_within_limit(total: float, dt: float) -> None:
    if not total <= MAX_STEPS:
        raise ValueError(
            f"dt = {dt} makes {total:.3g} steps, more than the 2^32 that one run can take; "
            "give a longer dt"
        )


@inlined
def steps_in(start: float, end: float, dt: float, precision: float) -> tuple[float, bool]:
    """The steps in a gap, as a float so as not to overflow, and whether ``dt`` divides it."""
    ratio = (end - start) / dt
    nearest = np.rint(ratio)
    rounding_of_ends = precision * max(abs(start), abs(end)) / dt
    slack = rounding_of_ends + min(_ROUNDING_OF_DT * ratio, _MOST_FORGIVEN)
    whole = nearest >= 1.0 and abs(ratio - nearest) <= slack
    return (nearest if whole else max(np.ceil(ratio), 1.0)), whole


@kernel
def _count(starts: Floats, ends: Floats, dt: float, precision: float, steps: Integers) -> float:
    """Write into ``steps`` the count for each gap from ``starts`` to ``ends``; return their sum."""
    total = 0.0
    for i in range(len(steps)):
        count = steps_in(starts[i], ends[i], dt, precision)[0] if ends[i] > starts[i] else 0.0
        steps[i] = min(count, MAX_STEPS)
        total += count
    return total


@kernel
def _cut(
    start: float,
    times: Floats,
    dt: float,
    precision: float,
    discrete: bool,
    edges: Floats,
    steps: Integers,
    segments: Integers,
) -> tuple[int, int, float]:
    """Read ``times``, and write ``edges``, ``steps`` and ``segments`` as a Schedule has them.

    Returns the numbers of rows done, of segments and of steps. If ``discrete``, it stops at the
    first row whose gap is not a whole number of steps.
    """
    used = 0
    total = 0.0
    edges[0] = start
    segments[0] = 0
    for row in range(len(times)):
        if times[row] != start:
            count, whole = steps_in(start, times[row], dt, precision)
            total += count
            if discrete and not whole:
                return row, used, total
            start = times[row]
            edges[used + 1] = start
            steps[used] = min(count, MAX_STEPS)
            used += 1
        segments[row + 1] = used
    return len(times), used, total
