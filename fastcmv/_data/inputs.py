"""Known inputs, such as controls and covariates, each held until its next time, or interpolated.

`Inputs` reads the user's ``inputs=``. For each piece of data, `update_inputs` puts them on the
filter's clock, and `break_at_inputs` ends the segments of steps where an input changes.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastcmv._data.clock import Clock, HeldInput
from fastcmv._data.containers import is_columnar, split_labels
from fastcmv._data.numbers import as_floats, first_row, read_only
from fastcmv._data.pieces import Placement
from fastcmv._data.steps import count_steps
from fastcmv._data.times import DOUBLE, DRIFT, Times, numbers_rows, require_sorted
from fastcmv._numba.arrays import Floats, Integers
from fastcmv._numba.jit import kernel


@dataclass(frozen=True)
class Interpolated:
    """An input, or a whole table or dict of them, that runs in straight lines between its times.

    Its times add no steps: each step reads the value at its start, and a sample that at its time.

    >>> run_filter(model, data, 1000, dt=0.1, inputs={"births": Interpolated((years, births))})

    Args:
        values: anything that ``inputs=``, or one of its entries, can be.
    """

    values: Any


class Input(NamedTuple):
    """One input: a constant, rows with their own times, or rows that follow the observations."""

    values: Floats
    times: Times | None = None
    columnar: bool = False  # from polars or Arrow, so its row numbers are not the user's own
    linear: bool = False


@dataclass(frozen=True, eq=False)
class Inputs:
    """Private copies of the inputs, by name."""

    by_name: dict[str, Input]

    @classmethod
    def of(cls, value: Any) -> "Inputs | None":
        """Read ``inputs=``. No inputs give None, and Inputs are returned as they are."""
        if value is None or isinstance(value, Inputs):
            return value
        if isinstance(value, Interpolated):
            table = cls.of(value.values)
            return table and cls({k: v._replace(linear=True) for k, v in table.by_name.items()})
        columnar = is_columnar(value)
        if not isinstance(value, Mapping):  # an xarray Dataset is a Mapping of its variables
            value = _by_name(value)
        by_name: dict[str, Input] = {}
        for name, column in value.items():
            if not isinstance(name, str) or name in by_name:
                raise ValueError(f"each of the inputs needs a name of its own, as text: {name!r}")
            by_name[name] = _read(column, f"inputs[{name!r}]", columnar or is_columnar(column))
        return cls(by_name) if by_name else None

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each input at one time, in the order of their columns in a schedule."""
        return {name: given.values.shape[1:] for name, given in self.by_name.items()}


def update_inputs(inputs: Inputs | None, clock: Clock, rows: Placement) -> tuple[HeldInput, ...]:
    """The clock's inputs, each replaced from the first time that ``inputs`` gives for it."""
    known = {held.name: _place_waiting(held, clock, rows) for held in clock.inputs}
    for name, given in inputs.by_name.items() if inputs else ():
        shape = given.values.shape[1:]
        if clock.last and clock.input_shapes.get(name) != shape:
            raise ValueError(
                f"inputs[{name!r}] has rows of shape {shape}, but this Filter began with the "
                f"inputs {clock.input_shapes}; later pieces must keep their names and shapes"
            )
        earlier = known.get(name)
        per_gap = earlier is not None and earlier.per_gap
        later = _place_waiting(_on_clock(name, given, clock, rows, per_gap), clock, rows)
        joined = later if earlier is None else _joined(earlier, later)
        first = earlier or later
        varies = first.varies or bool((later.values != first.values[0]).any())
        known[name] = joined._replace(varies=varies, linear=given.linear and given.values.ndim > 0)
    for held in known.values():
        if len(held.waiting_dates) and rows.dates is None:
            raise ValueError(
                f"inputs[{held.name!r}] has later dates, but these rows have none to match them "
                "with; give the rows their dates"
            )
    return tuple(known.values())


def break_at_inputs(
    inputs: tuple[HeldInput, ...],
    clock: Clock,
    row_edges: Floats,
    steps: Integers,
    map_dt: float | None,
) -> tuple[Floats, Floats, tuple[HeldInput, ...]]:
    """The edges with the inputs' times among them, the values there, and what is left to hold.

    ``row_edges`` and ``steps`` are those of the rows alone. ``map_dt`` is the step of a map in
    discrete time, which is never broken.
    """
    edges = row_edges
    changes = []
    left = []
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
        if held.linear:
            _require_value_at_end(held.name, times, edges[-1])
        elif between.any():
            if map_dt is not None:
                times[between] = _next_step(times[between], row_edges, steps, map_dt, precision)
            edges = _merged(edges, times[between])
        changes.append((times, held.values[first : last + 1].reshape(len(times), -1)))
        in_force = max(last - 1, 0)
        left.append(held._replace(times=held.times[in_force:], values=held.values[in_force:]))
    columns = [values[np.searchsorted(times, edges, "right") - 1] for times, values in changes]
    return edges, np.concatenate(columns, axis=1), tuple(left)


def interpolate_inputs(
    inputs: tuple[HeldInput, ...], edges: Floats, steps: Integers, values: Floats
) -> tuple[Floats, Floats]:
    """An edge for every step, and the inputs there. ``values`` are the held ones at ``edges``.

    ``inputs`` are those that `break_at_inputs` was given.
    """
    counts = np.append(steps, 1)
    lengths = np.append(np.diff(edges) / np.maximum(steps, 1), 0.0)
    places = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    fine = np.repeat(edges, counts) + places * np.repeat(lengths, counts)
    values = np.repeat(values, counts, axis=0)
    first = 0
    for held in inputs:
        columns = held.values.reshape(len(held.times), -1).T
        for offset, column in enumerate(columns if held.linear else (), first):
            values[:, offset] = np.interp(fine, held.times, column)
        first += len(columns)
    return fine, values


def _require_value_at_end(name: str, times: Floats, end: float) -> None:
    last = times[np.isfinite(times)][-1]
    if last < end:
        raise ValueError(
            f"inputs[{name!r}] is interpolated, so it needs a value at or after the last row, "
            f"t = {end}; the last that can be placed among these rows is at t = {last}"
        )


def _by_name(table: Any) -> Any:
    """A table or a named column, as something whose ``items`` are the inputs."""
    values, index, names = split_labels(table)
    if names is None:
        raise ValueError(
            "inputs must be a DataFrame, a named Series or a dict such as {'u': values}, "
            f"not a {type(table).__name__} without names"
        )
    values = values.set_axis(index)
    return values if values.ndim == 2 else {names[0]: values}


def _read(column: Any, name: str, columnar: bool) -> Input:
    if isinstance(column, Interpolated):
        inner = column.values
        return _read(inner, name, columnar or is_columnar(inner))._replace(linear=True)
    times: Times | None
    if isinstance(column, tuple) and len(column) == 2 and np.iterable(column[0]):
        times = Times.of(column[0], f"the times of {name}")
        column = split_labels(column[1]).values
    else:
        column, index, _ = split_labels(column)
        times = None if index is None else Times.of(index, f"the index of {name}")
    values = read_only(as_floats(column, name).copy())
    if not values.size:
        raise ValueError(f"{name} is empty; give at least one value")
    if times is not None and values.shape[:1] != (times.size,):
        raise ValueError(
            f"{name} has {times.size} times but values of shape {values.shape}; "
            "give one row for each time"
        )
    if (unknown := ~np.isfinite(np.atleast_1d(values))).any():
        raise ValueError(
            f"{name} is missing or infinite in row {first_row(unknown)}; an input must be known, "
            "so fill it (ffill) or drop the row"
        )
    return Input(values, times, columnar)


def _on_clock(name: str, given: Input, clock: Clock, rows: Placement, per_gap: bool) -> HeldInput:
    """An input with its times as ``t``. ``per_gap`` is how the piece before gave it."""
    label = f"inputs[{name!r}]"
    values = given.values
    if values.ndim == 0:
        return HeldInput(name, np.array([clock.time]), values.reshape(1), DOUBLE, False)
    gap_starts = rows.times[:-1]
    if per_gap and rows.times[0] > clock.time:  # with no overlap, each row has a gap before it
        gap_starts = np.append(clock.time, gap_starts)
    fits_gaps = clock.kind == "path" and len(values) == len(gap_starts)
    fits = fits_gaps or len(values) == len(rows.times)
    own = given.times
    if own is None or not _index_gives_times(own, given.columnar, label, clock, rows, fits):
        if not fits:
            raise ValueError(
                f"{label} has {len(values)} rows, but the observations have {len(rows.times)} "
                "times; give a row for each, or a pair (times, values)"
            )
        times = (gap_starts if fits_gaps else rows.times).copy()
        _require_one_value_a_time(times, values, label)
        return HeldInput(name, times, values, DOUBLE, fits_gaps)
    times = own.on(clock.calendar, label)
    # Dates are compared as dates, since those of a weekend share one business time.
    moments = own.labels if own.numbers is None else times
    require_sorted(moments, own.labels, f"the times of {label}", ties=True)
    _require_one_value_a_time(moments, values, label)
    if own.numbers is None and clock.calendar and (clock.calendar.by_row or rows.dates is not None):
        return HeldInput(name, np.full(len(times), np.inf), values, own.precision, False, times)
    return HeldInput(name, times, values, own.precision, False)


def _require_one_value_a_time(times: Any, values: Floats, label: str) -> None:
    ties = np.flatnonzero(times[1:] == times[:-1])
    if (differ := values[ties] != values[ties + 1]).any():
        raise ValueError(
            f"{label} has two values at one time, in row {ties[first_row(differ)]} and the next; "
            "give one value for each time, with simultaneous samples as channels of one row"
        )


def _index_gives_times(
    own: Times, columnar: bool, label: str, clock: Clock, rows: Placement, fits: bool
) -> bool:
    """Whether an input's index gives its times, which pandas' own row numbers may not.

    ``fits`` says that the input has a value for each row or gap of the observations.
    """
    if not numbers_rows(own.labels):
        return True
    if fits and (columnar or rows.grid or clock.calendar):
        return False
    if fits:
        clear = np.array_equal(own.labels, rows.times[: len(own.labels)])
    else:
        clear = not clock.calendar and (rows.grid.counts_rows if rows.grid else not columnar)
    if not clear and not columnar:
        raise ValueError(
            f"the index of {label} only numbers its rows; give an array (to_numpy) with a row for "
            'each observation, or name the index (rename_axis("t")) if it holds times'
        )
    return clear


def _place_waiting(held: HeldInput, clock: Clock, rows: Placement) -> HeldInput:
    """Give a ``t`` to each waiting value whose date the rows have reached.

    A value is in force at the first row on or after its date, and never at an earlier row.
    """
    if not len(held.waiting_dates):
        return held
    row_times = np.array([clock.time])
    row_dates = np.array([clock.time if clock.date is None else clock.date])
    if rows.dates is not None:
        row_times = np.append(row_times, rows.times)
        row_dates = np.maximum.accumulate(np.append(row_dates, rows.dates))
    reached = np.searchsorted(held.waiting_dates, row_dates[-1], "right")
    dates = held.waiting_dates[:reached]
    following = np.searchsorted(row_dates, dates)
    placed = row_times[following]
    if clock.calendar and clock.calendar.rounds_days:
        # A map may step between two rows: a date there moves by as much as the row before it.
        moved = dates + (row_times - row_dates)[following - 1]
        between = (following > 0) & (dates < row_dates[following])
        placed = np.where(between, np.minimum(moved, placed), placed)
    times = held.times.copy()
    first = len(times) - len(held.waiting_dates)
    times[first : first + reached] = placed
    # These values replace any that an earlier piece gave for later times.
    times[:first] = np.minimum(times[:first], times[first])
    return held._replace(times=times, waiting_dates=held.waiting_dates[reached:])


def _joined(earlier: HeldInput, later: HeldInput) -> HeldInput:
    """``earlier`` up to the first time of ``later``, and ``later`` from then on."""
    kept = np.searchsorted(earlier.times, later.times[0])
    waiting = later.waiting_dates
    if len(waiting) == len(later.times):
        sooner = earlier.waiting_dates[earlier.waiting_dates < waiting[0]]
        kept += len(sooner)
        waiting = np.concatenate([sooner, waiting])
    if not kept:
        return later
    return later._replace(
        times=np.concatenate([earlier.times[:kept], later.times]),
        values=np.concatenate([earlier.values[:kept], later.values]),
        waiting_dates=waiting,
    )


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
    """Move each of the sorted ``times`` that is a rounding away from one of ``edges`` onto it.

    Writes ``times``, and sets ``between`` for those left strictly inside a segment. A rounding is
    ``precision`` times the edge, plus ``drift`` times the edge's distance from ``start``.
    """
    nearest = 0
    previous = -np.inf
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
