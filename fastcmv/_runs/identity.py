"""Recognise the model that a checkpoint came from.

Functions are known by what they return at a few fixed points. Unlike their code, that stays the
same under another Python, and when a function is tidied.
"""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fastcmv._compiler.binding import Bound, evaluate_at
from fastcmv._compiler.frame import Slot
from fastcmv._errors import ModelError
from fastcmv._model import Model

_SCALES = (0.7, -0.4, 3.1, 23.0)
_KEPT = 64  # numbers of each result


def describe(model: Model, functions: Iterable[Bound]) -> dict[str, Any]:
    """For each aspect of the model, by the name that a message would give it: text, or numbers."""
    description: dict[str, Any] = {
        "the parts": sorted(model.parts),
        "reset": list(model.reset),
        "the parameters": sorted(f"{k} {np.shape(v)}" for k, v in model.params.items()),
        "the measure terms": sorted(f"{k} {type(v).__name__}" for k, v in model.measure.items()),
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
        old, new = np.array(saved[aspect]), np.array(given[aspect])
        if old.shape != new.shape or not (
            np.allclose(old, new, rtol=1e-9, atol=0, equal_nan=True)
            if old.dtype == new.dtype == float
            else np.array_equal(old, new)
        ):
            raise ValueError(
                f"{path} was saved from a different model: they differ in {aspect}. Load it with "
                "the model that made it"
            )


def require_params(given: Mapping[str, Any], accepted: list[dict[str, Any]], path: Any) -> None:
    for name, value in given.items():
        if not any(np.array_equal(value, params[name]) for params in accepted):
            raise ValueError(
                f"{path} was saved from a different model: params[{name!r}] was "
                f"{accepted[0][name]}. Load it with that value, and then call set_params"
            )
