"""Read the runs that `run_many` is given, and group those that can share work."""

import contextlib
import dataclasses
import inspect
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from fastcmv._data.observations import Observations
from fastcmv._engine.cloud import state_size
from fastcmv._engine.engine import ScheduledData, schedule_data
from fastcmv._engine.options import Options
from fastcmv._engine.run import VALUES
from fastcmv._errors import FilterError
from fastcmv._kernels.memory import require_room
from fastcmv._kernels.seeds import settle_seed
from fastcmv._model import Model
from fastcmv._numba.threads import MAX_THREADS, WORK_PER_THREAD
from fastcmv._runs.filter import run_filter

_PARAMETERS = {k: v for k, v in inspect.signature(run_filter).parameters.items() if k != "comm"}
_DEFAULTS = {name: each.default for name, each in _PARAMETERS.items() if each.default != each.empty}
_POSITIONAL = tuple(name for name in _PARAMETERS if name not in _DEFAULTS)
_OPTIONS = [field.name for field in dataclasses.fields(Options)]
_options_of = operator.itemgetter(*_OPTIONS)

LARGE_RUN = 8 * MAX_THREADS  # threads' worth of work in a step, from which a run wastes none
_RESULT_DOUBLES = 300
_MANY_PARTICLES = 2**16  # in all: below this, it is not worth a draw to learn the state's size


class Request(NamedTuple):
    number: int
    model: Model
    seed: int


class Group(NamedTuple):
    """Runs that differ only in their seeds and in the values of their parameters."""

    structure: Any  # equal for groups that differ only in their data
    options: Options
    arguments: dict[str, Any]  # of the first run
    requests: list[Request]
    given_seeds: list[int | None]  # None where a request's seed was drawn

    def scheduled(self) -> ScheduledData:
        given = self.arguments
        with naming_the_run(self.requests[0].number):
            return schedule_data(
                given["model"], given["observations"], self.options, given["inputs"]
            )


def name_the_run(error: BaseException, number: int) -> None:
    if isinstance(error, ValueError | FilterError):
        error.args = (f"runs[{number}]: {error}",)
    elif isinstance(error, Exception):
        error.add_note(f"in runs[{number}]")


@contextlib.contextmanager
def naming_the_run(number: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        name_the_run(error, number)
        raise


def read_groups(runs: Iterable[Any]) -> list[Group]:
    """All the runs, checked. Groups of one structure are neighbours."""
    if isinstance(runs, Mapping | str) or not isinstance(runs, Iterable):
        raise ValueError(f"runs must be a list of dicts or tuples, not a {type(runs).__name__}")
    structures: dict[Any, tuple[Options, dict[Any, Group]]] = {}
    for number, run in enumerate(runs):
        try:
            given = _arguments(run)
            structure = _structure(given)
            if structure not in structures:
                named = {name: given[name] for name in _OPTIONS}
                structures[structure] = Options.checked(given["model"], **named), {}
            options, groups = structures[structure]
            data = id(given["observations"]), id(given["inputs"])
            if data not in groups:  # a group keeps alive all that its keys identify
                groups[data] = Group(structure, options, given, [], [])
            seed = settle_seed(given["seed"])
            groups[data].requests.append(Request(number, given["model"], seed))
            groups[data].given_seeds.append(None if given["seed"] is None else seed)
        except ValueError as error:
            name_the_run(error, number)
            raise
    _require_room([list(groups.values()) for _, groups in structures.values()])
    return [group for _, groups in structures.values() for group in groups.values()]


def result_doubles(n_particles: int, components: int, observations: Any) -> float:
    """About what one run's `Result` holds: its last cloud, its rows and its Python objects."""
    rows = len(observations) if isinstance(observations, Observations) else 0
    return n_particles * (components + 1.0) + rows * (VALUES + 1 + 4 * components) + _RESULT_DOUBLES


def _require_room(structures: list[list[Group]]) -> None:
    """For all the results, and the engines that make them."""
    results = 0.0
    engines = 0.0
    count = 0
    for groups in structures:
        first = groups[0].requests[0]
        n = groups[0].options.n_particles
        runs = sum(len(group.requests) for group in groups)
        with naming_the_run(first.number):
            is_sized = n * runs >= _MANY_PARTICLES and not first.model.initial.awaits_inputs
            d = state_size(first.model, n) if is_sized else 1
        for group in groups:
            results += len(group.requests) * result_doubles(n, d, group.arguments["observations"])
        side_by_side = 1 if n >= LARGE_RUN * WORK_PER_THREAD else min(runs, MAX_THREADS)
        engines = max(engines, side_by_side * n * (2.0 * d + 1))
        count += runs
    require_room(results + engines, f"a set of {count} runs, with their results,")


def _arguments(run: Any) -> dict[str, Any]:
    if isinstance(run, tuple | list):
        *first, named = run if run and isinstance(run[-1], Mapping) else (*run, {})
        if len(first) > len(_POSITIONAL) or any(
            name in named for name in _POSITIONAL[: len(first)]
        ):
            raise ValueError(f"a tuple is ({', '.join(_POSITIONAL)}) and a dict of other options")
        run = dict(zip(_POSITIONAL, first, strict=False), **named)
    elif not isinstance(run, dict | Mapping):
        raise ValueError(
            f"a run must be a dict or a tuple of run_filter's arguments, not a {type(run).__name__}"
        )
    given = {**_DEFAULTS, **run}
    if given.keys() != _PARAMETERS.keys():
        if unknown := [name for name in given if name not in _PARAMETERS]:
            raise ValueError(f"{unknown[0]!r} is not one of {', '.join(_PARAMETERS)}")
        raise ValueError(f"{next(name for name in _POSITIONAL if name not in given)} is missing")
    return given


def _structure(given: dict[str, Any]) -> Any:
    """What an engine is built for."""
    model = given["model"]
    if not isinstance(model, Model):
        return None
    return model.structure, *map(_as_key, _options_of(given))


def _as_key(option: Any) -> Any:
    kind = type(option)
    if hasattr(option, "items"):
        return tuple((name, id(term)) for name, term in option.items())
    return (kind, option) if kind.__hash__ is not None and kind is not tuple else id(option)
