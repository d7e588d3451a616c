"""Recognise the model that a checkpoint came from.

A description maps each aspect of the model, by the name that a message would give it, to text or
numbers. Functions are known by what they do: see `probing`.
"""

import sys
import zlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from fastcmv._compiler.binding import Bound, evaluate_at
from fastcmv._compiler.frame import Bundle, Shape, Slot
from fastcmv._compiler.function import UserFunction
from fastcmv._errors import ModelError
from fastcmv._measure.term import Term
from fastcmv._model import Model
from fastcmv._runs.probing import Shapes, behaviour, checksum, code_digest

_UNUSED_BY_FILTERS = ("sample", "transition_log_density")
_LIKE_STATE = ("x", "z", "previous", "other", "r", "out")
_TOLERANCE = 1e-9  # relative: another machine may round a table or a grid otherwise

# As version 1 fixed them: the sizes of its four probes, and the numbers kept of each result.
_SCALES = (0.7, -0.4, 3.1, 23.0)
_KEPT = 64


def _terms(model: Model) -> dict[str, Term]:
    """By their labels, from every argument of the model that holds terms."""
    groups = {k.lstrip("_"): v for k, v in vars(model).items() if isinstance(v, Mapping)}
    return {
        f"{argument}[{name!r}]": term
        for argument, group in groups.items()
        for name, term in group.items()
        if isinstance(term, Term)
    }


def ingredients(model: Model) -> dict[str, Any]:
    """All the functions and settings of a model, but its parameters and its initial law."""
    found: dict[str, Any] = dict(model.parts)
    found["the terms"] = sorted(f"{k} {type(v).__name__}" for k, v in _terms(model).items())
    found["reset"] = model.reset
    if model.cells is not None:
        found["the cells' points"] = model.cells.points
        found["the cells' masses"] = model.cells.masses
    for label, term in _terms(model).items():
        found |= {f"{label}.{k}": v for k, v in vars(term).items() if not k.startswith("_")}
    return found


def outline(model: Model) -> dict[str, Any]:
    """The aspects that need no function to be called."""
    settings = {k: v for k, v in ingredients(model).items() if k not in _UNUSED_BY_FILTERS}
    values = {f"the value of {name}": _setting(value) for name, value in settings.items()}
    return _describe_as_version_1(model, ()) | values


def describe(model: Model, state: Shape, functions: Collection[Bound]) -> dict[str, Any]:
    """``functions`` are those that are compiled: none before a filter's first data."""
    description = outline(model) | _describe_as_version_1(model, functions)
    compiled = {bound.function.python: bound for bound in functions}
    for name, value in ingredients(model).items():
        if isinstance(value, UserFunction) and name not in _UNUSED_BY_FILTERS:
            if bound := compiled.get(value.python):
                description |= _describe_function(name, value, _shapes(bound))
            else:  # under another name, since other shapes give other answers
                shapes = _guessed_shapes(value, model, state)
                description |= _describe_function(f"the uncompiled {name}", value, shapes)
    return description


def _setting(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray | np.number | int | float):
        return [*np.shape(value), checksum(value)]
    return [repr(value) if isinstance(value, str | tuple | list | None) else type(value).__name__]


def _describe_function(name: str, function: UserFunction, shapes: Shapes) -> dict[str, Any]:
    found = behaviour(function, shapes)
    description: dict[str, Any] = {
        f"what {name} gives": {"answers": found.answers, "tolerances": found.tolerances},
        f"the thresholds of {name}, or the constants in its branches": found.hidden,
        f"the arrays that {name} reads": found.tables,
    }
    # If no probe got an answer, only its code can vouch for it.
    code = code_digest(function) if np.isnan(found.answers).all() else ""
    description[f"the code of {name} ({sys.implementation.cache_tag})"] = [code]
    return description


def _shapes(bound: Bound) -> Shapes:
    def shape(argument: Any) -> Any:
        if isinstance(argument, Bundle):
            return tuple(zip(argument.names, map(shape, argument.slots), strict=True))
        return getattr(argument, "shape", ())

    out = [("out", bound.out_shape)] if bound.function.names("out") else []
    return (*((name, shape(argument)) for name, argument in bound.arguments), *out)


def _guessed_shapes(function: UserFunction, model: Model, state: Shape) -> Shapes:
    """Until there is data, take each term to be like the state, and the rest to be numbers."""
    shapes: dict[str, Any] = dict.fromkeys(_LIKE_STATE, state)
    shapes["m"] = tuple((name, state) for name in model.terms)
    shapes["p"] = tuple((name, np.shape(value)) for name, value in model.params.items())
    shapes["c"] = tuple((name, ()) for name in function.python.__code__.co_names)
    return tuple((k, shapes.get(k, ())) for k in function.arguments if function.names(k))


def _describe_as_version_1(model: Model, functions: Collection[Bound]) -> dict[str, Any]:
    """The coarser aspects, which are all that a file of version 1 has."""
    description: dict[str, Any] = {
        "the parts": sorted(model.parts),
        "reset": list(model.reset),
        "the parameters": sorted(f"{k} {np.shape(v)}" for k, v in model.params.items()),
        "the measure terms": sorted(f"{k} {type(v).__name__}" for k, v in model.terms.items()),
    }
    for name, part in model.parts.items():
        if isinstance(part, np.ndarray):
            description[name] = _condensed(part)
    if model.cells is not None:
        description["the cells"] = _condensed(model.cells.points) + _condensed(model.cells.masses)
    for name, term in model.measure.items():
        for setting, value in vars(term).items():
            if isinstance(value, int | float | np.ndarray) and not setting.startswith("_"):
                description[f"measure[{name!r}].{setting}"] = _condensed(value)
    for bound in functions:
        if "record[" not in bound.function.name:
            answers = [answer for scale in _SCALES for answer in _answer(bound, scale)]
            description.setdefault(bound.function.name, []).extend(answers)
    return description


def _condensed(value: Any) -> list[float]:
    flat = np.ravel(value).astype(float)
    return [float(part.sum()) for part in np.array_split(flat, min(flat.size, _KEPT) or 1)]


def _answer(bound: Bound, scale: float) -> list[float]:
    labels = {
        slot: f"{name}.{field}"
        for name, argument in bound.arguments
        for field, slot in zip(
            getattr(argument, "names", [""]), getattr(argument, "slots", [argument]), strict=True
        )
    }

    def example(slot: Slot) -> Any:
        """By name and not by place, so that the order of a dict does not matter."""
        phase = zlib.crc32(labels[slot].encode()) / 2**32
        numbers = 0.25 + 0.5 * ((phase + 0.618 * np.arange(slot.size)) % 1).reshape(slot.shape)
        if slot.field == "sample":
            return np.ceil(scale * numbers) if scale > 1 else scale * numbers  # it may be a count
        return numbers if slot.field in ("params", "dt") else scale * numbers

    try:
        return _condensed(evaluate_at(bound, example))
    except ModelError:
        return [np.nan]


def require_same(saved: dict[str, Any], given: dict[str, Any], path: Any) -> None:
    """An aspect that only one side knows of is passed over: a later version may add some."""
    for aspect in (name for name in saved if name in given):
        if not _agree(saved[aspect], given[aspect]):
            raise ValueError(
                f"{path} was saved from a different model: they differ in {aspect}. Load it with "
                "the model that made it"
            )


def _agree(saved: Any, given: Any) -> bool:
    if isinstance(saved, dict):
        return _answers_agree(saved, given)
    old = np.array(saved)
    new = np.array(given)
    if old.shape == new.shape and old.dtype == new.dtype == float:
        return np.allclose(old, new, rtol=_TOLERANCE, atol=0, equal_nan=True)
    return np.array_equal(old, new)


def _answers_agree(saved: dict[str, Any], given: dict[str, Any]) -> bool:
    """Only where both have an answer: two ways to write one formula may overflow differently."""
    if len(saved["answers"]) != len(given["answers"]):
        return False
    with np.errstate(all="ignore"):
        gaps = np.abs(np.subtract(saved["answers"], given["answers"]))
        return not np.any(gaps > np.add(saved["tolerances"], given["tolerances"]))


def require_params(given: Mapping[str, Any], accepted: list[dict[str, Any]], path: Any) -> None:
    for name, value in given.items():
        if not any(np.array_equal(value, params[name]) for params in accepted):
            raise ValueError(
                f"{path} was saved from a different model: params[{name!r}] was "
                f"{accepted[0][name]}. Load it with that value, and then call set_params"
            )
