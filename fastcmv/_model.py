"""A model: the user's functions, terms and parameters, checked and frozen."""

import functools
import io
import operator
import types
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import cloudpickle
import numpy as np

from fastcmv._compiler.function import UserFunction
from fastcmv._data.cells import Cells
from fastcmv._data.numbers import as_floats, read_only
from fastcmv._errors import ModelError
from fastcmv._initial import Initial
from fastcmv._measure.term import Term
from fastcmv._numba.arrays import Floats

if TYPE_CHECKING:
    import fastcmv._runs.embed as embedding

_KNOWN = ("t", "x", "m", "p", "c", "y")
_COEFFICIENTS = ("drift", "diffusion", "common_diffusion", "sensor", "sensor_noise")
MOVERS = ("drift", "diffusion", "common_diffusion", "transition", "after_step")
_ALLOWED = {
    **dict.fromkeys(_COEFFICIENTS, (*_KNOWN, "out")),
    "sensor_noise": ("t", "p", "c"),
    "log_density": _KNOWN,
    "sample": (*_KNOWN, "rng", "out"),
    "transition": (*_KNOWN, "dt", "z", "rng", "out"),
    "transition_log_density": (*_KNOWN, "dt", "previous"),
    "after_step": (*_KNOWN, "dt", "z", "rng", "previous", "out"),
}


class Model:
    """dX = drift dt + diffusion dW + common_diffusion dB, seen through dY = sensor dt + s dB.

    Each function names the arguments that it needs, in any order: ``t``, ``x`` (one particle),
    ``m`` (the terms of ``measure`` and ``population``), ``p`` (``params``), ``c`` (inputs), ``y``
    or ``out``. A constant may stand for a function.

    >>> model = Model(
    ...     drift=lambda x, m, p: -p.theta * x + 0.5 * m.mean,
    ...     diffusion=0.6,
    ...     sensor=lambda x: x,
    ...     initial=1.0,
    ...     measure={"mean": fc.Mean()},
    ...     params={"theta": 1.0},
    ... )

    Args:
        initial: a point, a SciPy distribution, a Cloud, or a function of ``rng``, ``n``, ``p``
            and ``c``.
        drift, diffusion, common_diffusion, sensor: the coefficients under the real-world measure.
        sensor_noise: s, as a number, one for each channel, or a matrix. The default is 1.
            On samples, y = sensor + s ε with ε standard normal.
        log_density: log p(y | x), for samples of any other law.
        sample: draws y given x, for `simulate`.
        transition: the next state, in place of the Euler step. It may name ``dt``, ``z``, ``rng``.
        transition_log_density: log p(x | previous) of that transition, for smoothing.
        after_step: the state after each move. It may also name ``previous``.
        reset: the components that are zeroed after each sample time.
        measure: names to terms such as `Mean`, of the law of X given the data so far: the filter.
        population: names to terms of the law of X given the common noise B, seen or not: the crowd
            of which X is one member.
        params: names to numbers or arrays, read at run time.
        cells: for observations in spatial white noise. ``sensor`` and ``common_diffusion`` then
            give their value at one point ``u``.
        names: of the state's components, for tables and plots.

    The globals and closures that the functions read are copied when the model is built.
    """

    def __init__(
        self,
        *,
        initial: Any,
        drift: Any = None,
        diffusion: Any = None,
        common_diffusion: Any = None,
        sensor: Any = None,
        sensor_noise: Any = None,
        log_density: Any = None,
        sample: Any = None,
        transition: Any = None,
        transition_log_density: Any = None,
        after_step: Any = None,
        reset: int | Sequence[int] = (),
        measure: Mapping[str, Term] | None = None,
        population: Mapping[str, Term] | None = None,
        params: Mapping[str, Any] | None = None,
        cells: Cells | None = None,
        names: Sequence[str] | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name in _ALLOWED}
        if not isinstance(cells, Cells | None):
            raise ModelError(f"cells must be fc.Cells, not a {type(cells).__name__}")
        self.cells = cells
        self.parts: dict[str, UserFunction | Floats] = {
            name: _part(name, given[name], cells) for name in _ALLOWED if given[name] is not None
        }
        self.initial = Initial(initial)
        self.reset = _components(reset)
        self.state_names = None if names is None else _state_names(names)
        self._measure = checked_terms("measure", measure)
        self._population = checked_terms("population", population)
        self._params = _checked_params(_by_name("params", params))
        self._refuse_clashes()

    @property
    def params(self) -> Mapping[str, Any]:
        return types.MappingProxyType(self._params)

    @property
    def measure(self) -> Mapping[str, Term]:
        return types.MappingProxyType(self._measure)

    @property
    def population(self) -> Mapping[str, Term]:
        return types.MappingProxyType(self._population)

    @property
    def terms(self) -> Mapping[str, Term]:
        """All that ``m`` holds, in the order in which they are taken."""
        return self._population | self._measure

    def with_params(self, /, **params: Any) -> Self:
        """A model with other values for some parameters. Nothing is compiled again."""
        if unknown := [name for name in params if name not in self._params]:
            known = ", ".join(self._params) or "none"
            raise ModelError(f"the model has no parameter {unknown[0]!r}; it has: {known}")
        return _restore(
            type(self), vars(self) | {"_params": self._params | _checked_params(params)}
        )

    def starting_with(self, inputs: Mapping[str, Any]) -> Self:
        """A model whose ``initial`` reads these ``inputs`` as ``c``."""
        if not self.initial.reads_inputs:
            return self
        return _restore(type(self), vars(self) | {"initial": self.initial.given(inputs)})

    def compile(self, **options: Any) -> "embedding.CompiledModel":
        """The step, for your own ``@njit`` loops.

        The options are `run_filter`'s, and `simulate`'s ``channels`` and ``kind``.
        """
        from fastcmv._runs.embed import CompiledModel

        return CompiledModel(self, **options)

    @property
    def structure(self) -> Any:
        """Equal for the models that `with_params` makes of one, if it keeps the shapes."""
        shapes = [() if type(value) is float else value.shape for value in self._params.values()]
        return id(self.parts), *shapes

    def has(self, *parts: str) -> bool:
        """Whether any of these was given."""
        return any(part in self.parts for part in parts)

    def names(self, part: str, *arguments: str) -> bool:
        """Whether ``part`` is a function that names any of these arguments."""
        function = self.parts.get(part)
        return isinstance(function, UserFunction) and function.names(*arguments)

    @functools.cached_property
    def discrete(self) -> bool:
        """Whether the model is a map in discrete time."""
        return self.has("transition") and not self.names("transition", "dt")

    def _refuse_clashes(self) -> None:
        if self.has("transition") and self.has("drift", "diffusion", "common_diffusion"):
            raise ModelError("transition replaces the Euler step: leave out drift and diffusions")
        if self.has("transition_log_density") and not self.has("transition"):
            raise ModelError("transition_log_density is the density of a transition: give both")
        sensor = [name for name in ("sensor", "sensor_noise") if self.has(name)]
        samples = [name for name in ("log_density", "sample") if self.has(name)]
        if sensor and samples:
            raise ModelError(
                f"{sensor[0]} and {samples[0]} both say how the state is observed: give either a "
                "sensor with its normal noise, or log_density and sample"
            )
        if self.cells is not None and (samples or self.reset):
            raise ModelError(
                f"cells needs a path of observations and {[*samples, 'reset'][0]} needs "
                "samples, so one model cannot have both"
            )
        for name in self._population.keys() & self._measure.keys():
            raise ModelError(f"m.{name} is in both measure and population: rename one of them")

    def __reduce__(self) -> tuple[Any, ...]:
        file = io.BytesIO()
        _Pickler(file).dump((type(self), vars(self)))
        return _unpickle, (file.getvalue(),)

    def __repr__(self) -> str:
        shown = {k: v if np.ndim(v) == 0 else f"<array {v.shape}>" for k, v in self._params.items()}
        terms = {"measure": self._measure, "population": self._population}
        extras = terms | {"params": shown, "cells": self.cells}
        return f"Model({', '.join([*self.parts, *(f'{k}={v}' for k, v in extras.items() if v)])})"


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """SciPy's ``Normal`` would come back as a standard normal, whatever its parameters."""
        kind = type(value)
        if kind.__name__ == "Normal" and kind.__module__.startswith("scipy.stats"):
            return object.__new__, (kind,), vars(value)
        return super().reducer_override(value)


def _restore(kind: type[Model], attributes: dict[str, Any]) -> Any:
    model = object.__new__(kind)
    vars(model).update(attributes)
    return model


def _unpickle(attributes: bytes) -> Model:
    return _restore(*cloudpickle.loads(attributes))


def _finite(name: str, value: Any) -> Floats:
    array = read_only(as_floats(value, name).copy())
    if not np.isfinite(array).all():
        raise ModelError(f"{name} must be finite, but is {value!r}")
    return array


def _part(name: str, value: Any, cells: Cells | None) -> UserFunction | Floats:
    spatial = cells is not None and name in ("sensor", "common_diffusion")
    if not callable(value):
        value = _finite(name, value)
        if name in _COEFFICIENTS and not spatial:
            return value
    return UserFunction(name, value, _ALLOWED[name] + ("u",) * spatial)


def _components(reset: Any) -> tuple[int, ...]:
    try:
        if np.asarray(reset).dtype != bool:
            return tuple(map(operator.index, np.atleast_1d(reset)))
    except TypeError:
        pass
    raise ModelError(f"reset must list components of the state by number, but is {reset!r}")


def _state_names(given: Any) -> tuple[str, ...]:
    is_ordered = np.iterable(given) and not isinstance(given, str | set | frozenset)
    names = tuple(given) if is_ordered else (given,)
    if not names or not all(isinstance(name, str) for name in names) or len({*names}) < len(names):
        raise ModelError(f"names must list a different name for each component, but is {given!r}")
    return tuple(map(str, names))


def _by_name(argument: str, given: Any) -> dict[str, Any]:
    if given is None:
        return {}
    if not hasattr(given, "items") or not all(isinstance(name, str) for name, _ in given.items()):
        raise ModelError(f"{argument} must be a dict whose keys are names, but is {given!r}")
    return dict(given.items())


def _checked_params(params: Mapping[str, Any]) -> dict[str, Any]:
    arrays = {name: as_floats(value, f"params[{name!r}]") for name, value in params.items()}
    for name, array in arrays.items():
        if np.isnan(array).any():
            raise ModelError(f"params[{name!r}] is NaN or missing")
    return {k: read_only(v.copy()) if v.ndim else float(v) for k, v in arrays.items()}


def checked_terms(argument: str, given: Any) -> dict[str, Term]:
    """``measure=``, ``population=`` or ``record=`` as a dict of terms."""
    terms = _by_name(argument, given)
    for name, term in terms.items():
        if not isinstance(term, Term):
            raise ModelError(f"{argument}[{name!r}] must be a term such as fc.Mean(f): {term!r}")
        if argument == "record" and term.per_particle:
            raise ModelError(
                f"record[{name!r}] gives each particle its own value, so it cannot be recorded; "
                "give it fixed points at=, or put it in measure and record an fc.Mean of it"
            )
    return terms
