"""Holding each known input until its next time, and breaking the steps there."""

import numpy as np

from fastcmv._data.clock import Clock, Held
from fastcmv._data.inputs import Input, Inputs
from fastcmv._data.numbers import first_row
from fastcmv._data.steps import count_steps
from fastcmv._data.times import DOUBLE, DRIFT, Times, numbers_rows, require_sorted
from fastcmv._data.timing import Grid
from fastcmv._numba.arrays import Floats, Integers
from fastcmv._numba.jit import kernel


def gather(
    inputs: Inputs | None, clock: Clock, times: Floats, grid: Grid | None
) -> tuple[Held, ...]:
    """The clock's inputs, each replaced from the first time that ``inputs`` gives for it.

    ``times`` are those of the piece's rows, and ``grid`` is theirs if they came without times.
    """
    known = {held.name: held for held in clock.inputs}
    for name, given in inputs.by_name.items() if inputs else ():
        shape, earlier = given.values.shape[1:], known.get(name)
        if clock.last and clock.input_shapes.get(name) != shape:
            raise ValueError(
                f"inputs[{name!r}] has rows of shape {shape}, but this Filter began with the "
                f"inputs {clock.input_shapes}; later pieces must keep their names and shapes"
            )
        held = _timed(name, given, clock, times, grid, bool(earlier and earlier.per_gap))
        known[name] = _joined(earlier, held) if earlier else held
    return tuple(known.values())


def hold(
    inputs: tuple[Held, ...], clock: Clock, edges: Floats, steps: Integers, map_dt: float | None
) -> tuple[Floats, Floats, tuple[Held, ...]]:
    """The edges with the inputs' times among them, the values there, and what is left to hold."""
    changes, left, row_edges = [], [], edges
    drift = 0.0 if clock.calendar else DRIFT  # dates are exact
    for held in inputs:
        # Only the times near this piece, so that a stream does not pay for a long future.
        first, last = np.searchsorted(held.times, (edges[0], edges[-1]), "right")
        first = max(first - 1, 0)
        times = held.times[first : last + 1].copy()
        precision = max(held.precision, clock.precision)
        between = np.zeros(len(times), np.bool_)
        _snap(times, edges, precision, drift, clock.start, between)
        if times[0] > edges[0]:
            raise ValueError(
                f"inputs[{held.name!r}] has no value at the start, t = {edges[0]}: its first is "
                f"at t = {times[0]}; give it with its own times, from the start on"
            )
        if between.any():
            if map_dt is not None:
                times[between] = _next_step(times[between], row_edges, steps, map_dt, precision)
            edges = _merged(edges, times[between])
        changes.append((times, held.values[first : last + 1].reshape(len(times), -1)))
        left.append(_from_row(held, max(last - 1, 0)))
    columns = [values[np.searchsorted(times, edges, "right") - 1] for times, values in changes]
    return edges, np.concatenate(columns, axis=1), tuple(left)


def _timed(
    name: str, given: Input, clock: Clock, times: Floats, grid: Grid | None, per_gap: bool
) -> Held:
    """An input with its times on the clock."""
    label, values = f"inputs[{name!r}]", given.values
    if values.ndim == 0:
        return Held(name, np.array([clock.time]), values.reshape(1), DOUBLE, False)
    # A later piece of a path that does not overlap has a gap before each of its rows.
    starts = np.append(clock.time, times[:-1]) if per_gap and times[0] > clock.time else times[:-1]
    fits_gaps = clock.kind == "path" and len(values) == len(starts)
    fits = fits_gaps or len(values) == len(times)
    if given.times is not None and _are_times(given.times, label, clock, times, grid, fits):
        own = given.times.on(clock.calendar, label)
        require_sorted(own, given.times.labels, f"the times of {label}", ties=True)
        held = Held(name, own, values, given.times.precision, False)
    elif fits:
        held = Held(name, (starts if fits_gaps else times).copy(), values, DOUBLE, fits_gaps)
    else:
        raise ValueError(
            f"{label} has {len(values)} rows, but the observations have {len(times)} times; "
            "give a row for each, or a pair (times, values)"
        )
    ties = np.flatnonzero(held.times[1:] == held.times[:-1])
    if (differ := values[ties] != values[ties + 1]).any():
        raise ValueError(
            f"{label} has two values at one time, in row {ties[first_row(differ)]} and the next; "
            "give one value for each time, with simultaneous samples as channels of one row"
        )
    return held


def _are_times(
    own: Times, label: str, clock: Clock, times: Floats, grid: Grid | None, fits: bool
) -> bool:
    """Whether an input's index gives its times, which pandas' own row numbers may not."""
    if not numbers_rows(own.labels):
        return True
    if fits and (grid or clock.calendar):
        return False
    if fits:
        clear = np.array_equal(own.labels, times[: len(own.labels)])
    else:
        clear = not clock.calendar and (grid is None or grid[:2] == (0, 1))
    if not clear:
        raise ValueError(
            f"the index of {label} only numbers its rows; give an array (to_numpy) with a row for "
            'each observation, or name the index (rename_axis("t")) if it holds times'
        )
    return True


def _joined(earlier: Held, later: Held) -> Held:
    kept = np.searchsorted(earlier.times, later.times[0])
    if not kept:
        return later
    return later._replace(
        times=np.concatenate([earlier.times[:kept], later.times]),
        values=np.concatenate([earlier.values[:kept], later.values]),
    )


def _from_row(held: Held, row: int) -> Held:
    return held._replace(times=held.times[row:], values=held.values[row:])


def _merged(edges: Floats, times: Floats) -> Floats:
    """The union of two sorted arrays; a stable sort merges them in one pass."""
    both = np.sort(np.concatenate([edges, times]), kind="stable")
    return both[np.append(True, both[1:] != both[:-1])]


def _next_step(
    times: Floats, edges: Floats, steps: Integers, dt: float, precision: float
) -> Floats:
    """The start of a map's first step at or after each time."""
    gaps = np.searchsorted(edges, times) - 1
    done = count_steps(edges[gaps], times, dt, precision, limited=False)
    return np.where(done < steps[gaps], edges[gaps] + done * dt, edges[gaps + 1])


@kernel
def _snap(
    times: Floats, edges: Floats, precision: float, drift: float, start: float, between: Floats
) -> None:
    """Move each time that is a rounding away from an edge onto it; flag those between edges."""
    nearest, previous = 0, -np.inf
    for i in range(len(times)):
        time = times[i]
        while nearest + 1 < len(edges) and edges[nearest + 1] - time <= time - edges[nearest]:
            nearest += 1
        edge = edges[nearest]
        distance = abs(time - edge)
        # Where times are as dense as their rounding, only the nearest one means this edge.
        rival = abs(previous - edge) < distance or (
            i + 1 < len(times) and abs(times[i + 1] - edge) < distance
        )
        if distance <= precision * abs(edge) + drift * (edge - start) and not rival:
            times[i] = edge
        else:
            between[i] = edges[0] < time < edges[-1]
        previous = time
