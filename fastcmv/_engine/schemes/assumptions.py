"""What each scheme assumes of the model."""

from collections.abc import Iterator

from fastcmv._errors import ModelError
from fastcmv._model import Model

SCHEMES = ("euler", "picard", "trapezoid", "order1.5", "order2")


def require_assumptions(model: Model, scheme: str, kind: str) -> None:
    """Refuse a model, or a kind of data, that a scheme other than "euler" does not cover."""
    if not isinstance(scheme, str) or scheme not in SCHEMES:
        raise ValueError(f"scheme must be one of {', '.join(SCHEMES)}, not {scheme!r}")
    for reason in _objections(model, scheme, kind):
        raise ModelError(f'scheme="{scheme}" {reason}')


def _objections(model: Model, scheme: str, kind: str) -> Iterator[str]:
    if kind == "samples":
        yield 'weighs a path, but the observations are samples; use scheme="euler"'
    if model.has("common_diffusion"):
        yield "moves the particles without the data, but common_diffusion needs it in each step"
    if scheme == "picard":
        return
    if model.cells is not None:
        yield 'would keep a number for each particle and cell; with cells, use scheme="picard"'
    if model.names("sensor", "m", "y"):
        yield "needs the sensor at the end of a gap, where its m or y is not known yet"
    if model.has("after_step"):
        yield "needs a diffusion, but after_step may make the state jump"
    if model.discrete:
        yield "needs a state in continuous time, but the transition does not name dt"
    if scheme == "trapezoid":
        return
    for part in ("drift", "diffusion", "transition"):
        if model.names(part, "m", "y"):
            yield f"gains nothing where {part} names m or y, which are held over each gap"
    if model.names("sensor_noise", "t", "c"):
        yield "needs a sensor_noise that does not change in time"
    if scheme == "order2" and model.names("transition", "rng"):
        yield "finds the diffusion from the transition's response to z, so it must not name rng"
