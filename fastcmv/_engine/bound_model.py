"""A model's terms and functions, compiled for one cloud and held to their shapes."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from fastcmv._compiler.binding import Bound, bind, fills_any_length
from fastcmv._compiler.frame import Argument, Bundle, Generator, Shape, Slot
from fastcmv._compiler.function import UserFunction
from fastcmv._data.clock import Clock
from fastcmv._engine.population.choice import Population
from fastcmv._errors import ModelError
from fastcmv._kernels.random import Purpose
from fastcmv._measure.moments import Mean, Variance
from fastcmv._measure.particles import Particles
from fastcmv._measure.planner import TermPlanner
from fastcmv._measure.term import Term
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats

Part = Bound | Floats  # a function, or a constant
_MOST_CHANNELS = 256  # that are tried where nothing says how long `out` or `y` is
_AT_SAMPLE_TIME = ("log_density", "sample", "sensor", "sensor_noise")
_GENERATORS = {
    "transition": Generator(Purpose.MOVE_RNG),
    "after_step": Generator(Purpose.AFTER_STEP_RNG),
    "sample": Generator(Purpose.SAMPLE, "row"),
}


class DataLayout(NamedTuple):
    """All that an engine assumes of its data."""

    kind: str  # "path" or "samples"
    observed: Shape | None  # the shape of one observation; None leaves it to the model
    inputs: Mapping[str, Shape]
    columns: tuple[str, ...] | None = None
    has_holes: bool = False  # Y is missing somewhere in a path
    hides_noise: bool = False  # a path is known not to reveal every step of the common noise

    @classmethod
    def of(cls, clock: Clock) -> Self:
        observed = () if clock.flat else (clock.n_channels,)
        return cls(clock.kind, observed, clock.input_shapes, clock.columns, clock.has_holes)


def size_of(slots: Mapping[str, Slot]) -> int:
    return sum(slot.size for slot in slots.values())


def flat_params(model: Model) -> Floats:
    return np.concatenate([(), *map(np.ravel, model.params.values())])


class BoundModel:
    """Plans the terms when it is made, and compiles each function when it is asked for.

    Args:
        lender: a model on another cloud, whose terms this one reads in place of its own.
        varying_params: the parameters of which each particle has its own value.
        population: takes the model's terms of that name, unless they are the lender's too.
    """

    def __init__(
        self,
        model: Model,
        particles: Particles,
        data: DataLayout,
        record: Mapping[str, Term],
        lender: "BoundModel | None" = None,
        varying_params: Collection[str] = (),
        population: Population | None = None,
    ) -> None:
        self.model = model
        self.particles = particles
        self.population = population
        self.kind = data.kind
        self.has_holes = data.has_holes
        self.attached: dict[str, Slot] = {}
        self.remembered: dict[str, Slot] = {}
        self.inputs = Bundle.packed("inputs", data.inputs)
        self.params = self._place_params(varying_params)
        # A method would close a cycle, and the particles would outlive their filter.
        self._example = functools.partial(_example, model, particles)
        self._functions: list[Bound] = []
        observed = data.observed
        terms_read_data = any(t.names("y", "c") for t in [*model.terms.values(), *record.values()])
        if observed is None and terms_read_data:
            observed = lender.observed if lender else self._infer_observed_before_terms()
        self._plan_terms(record, lender, observed if terms_read_data else None)
        self.observed: Shape = self._infer_observed() if observed is None else observed
        self.channels = math.prod(self.observed)

    def attach(self, name: str, shape: Shape) -> Slot:
        """Rows for a value that each particle carries, and hands to its children.

        Like what is remembered, it starts as zero, and checkpoints hold it under its name.
        """
        self.attached[name] = Slot("attached", shape, size_of(self.attached))
        return self.attached[name]

    def remember(self, name: str, shape: Shape) -> Slot:
        """Room in `Run.memory` for a value that a plugin keeps from one row to the next."""
        self.remembered[name] = Slot("memory", shape, size_of(self.remembered))
        return self.remembered[name]

    def _place_params(self, varying: Collection[str]) -> Bundle:
        shapes = {name: np.shape(value) for name, value in self.model.params.items()}
        shared = dict(zip(*Bundle.packed("params", shapes), strict=True))
        own = {name: self.attach(f"params.{name}", shapes[name]) for name in varying}
        return Bundle.of(shared | own)

    def _plan_terms(
        self, record: Mapping[str, Term], lender: "BoundModel | None", y: Shape | None
    ) -> None:
        """``y`` is the shape of an observation, if any term reads the data."""
        terms = self.terms = TermPlanner(self.particles, self.params, self._example)
        if lender is not None:
            if lender.population and not self.population:
                lender.population.require_lendable(lender)
            terms.measure = dict(lender.terms.measure)
            terms.reserve((lender.n_measured,))
            terms.reserve_local((lender.terms.local_rows,))
        self.term_data = None if y is None else self._reserve_term_data(y)
        if self.population is not None:
            self.population.plan(self)
        if lender is None:
            terms.add_measure(self.model.measure)
        self.has_measure = bool(self.model.terms) and (not lender or bool(self.population))
        self.n_measured: int = terms.values
        self.each_step = terms.stage()
        self.measure_probes = (lender or self).each_step.probes
        self.sums_whole_state = terms.sums_whole_state() and not self.each_step.passes

        self.mean = terms.add_term("", Mean())
        self.var = terms.add_term("", Variance())
        self.records = {k: terms.add_term(f"record[{k!r}]", term) for k, term in record.items()}
        self.each_row = terms.stage()
        self.n_reported: int = terms.values - self.n_measured

    def _reserve_term_data(self, y: Shape) -> int:
        """Room for the terms' own ``y`` and ``c``, and where it begins."""
        terms = self.terms
        first = terms.values
        terms.data["y"] = terms.reserve(y)
        slots = tuple(terms.reserve(slot.shape) for slot in self.inputs.slots)
        terms.data["c"] = self.inputs._replace(slots=slots)
        return first

    def data_in_scope(self, y: Shape) -> dict[str, Argument]:
        """``y`` and ``c`` at the scope's present time."""
        slots = tuple(slot._replace(field="inputs_now") for slot in self.inputs.slots)
        return {"y": Slot("latest", y), "c": self.inputs._replace(slots=slots)}

    def _infer_observed_before_terms(self) -> Shape:
        """The terms need the shape of y, and the functions that tell it need the terms' shapes."""
        failures = []
        for guess in dict.fromkeys([(), self.particles.shape, (_MOST_CHANNELS,)]):
            self.terms = TermPlanner(self.particles, self.params, self._example)
            self._reserve_term_data(guess)
            try:
                self.terms.add_measure(self.model.terms)
                return self._infer_observed()
            except ModelError as error:
                failures.append(error)
        raise failures[0]

    def functions(self) -> list[Bound]:
        """All that have been compiled, with those of the terms."""
        return [*self.terms.bound, *self._functions]

    def _bind(self, name: str, out_shapes: Sequence[Shape] = ()) -> Part | None:
        given = self.model.parts.get(name)
        if self.model.cells is not None and name == "sensor" and given is None:
            given = UserFunction(name, 0.0, ())
        if not isinstance(given, UserFunction):
            return given
        self._functions.append(bind(given, self._arguments(name), self._example, out_shapes))
        return self._functions[-1]

    def _arguments(self, name: str) -> dict[str, Argument]:
        """Where the part ``name`` finds each argument that it may ask for."""
        state = self.particles.shape
        arguments: dict[str, Argument] = {
            "t": Slot("start"),
            "x": Slot("x", state),
            "m": Bundle.of(self.terms.measure),
            "p": self.params,
            "c": self.inputs,
            "y": Slot("sample" if name == "log_density" else "latest", self.observed),
            "dt": Slot("dt"),
            "z": Slot("z", state),
            "previous": Slot("previous", state),
        }
        if self.model.cells is not None:
            arguments["u"] = Slot("point", self.model.cells.points.shape[1:])
        if name in _GENERATORS:
            arguments["rng"] = _GENERATORS[name]
        if name in _AT_SAMPLE_TIME and self.kind == "samples":
            arguments |= {"t": Slot("now"), "c": self.data_in_scope(self.observed)["c"]}
        return arguments

    def _shaped(self, name: str, shapes: Sequence[Shape], wanted: str, out: Any = None) -> Any:
        """A part that must have one of these shapes. Nothing broadcasts."""
        part = self._bind(name, out or shapes[:1])
        if part is not None and part.shape not in shapes:
            raise _wrong_shape(name, wanted, part)
        return part

    def like_state(self, name: str) -> Any:
        """The drift, ``transition`` or ``after_step``."""
        state = self.particles.shape
        shapes = [state, *_vector(self.particles.components)]
        return self._shaped(name, shapes, f"shape {state}, that of the state")

    def number(self, name: str) -> Bound | None:
        """``log_density`` or ``transition_log_density``."""
        return self._shaped(name, _vector(1), "one number, shape ()")

    def diffusion(self) -> Part | None:
        state = self.particles.shape
        d = self.particles.components
        widths = [d, *range(1, _MOST_CHANNELS)] if self.model.names("diffusion", "out") else []
        part = self._bind("diffusion", [state, *((d, width) for width in widths)])
        if part is None or part.shape in _vector(d) or part.shape[:-1] == (d,):
            return part
        wanted = f"shape {state} for independent noises, or ({d}, m) for a matrix"
        raise _wrong_shape("diffusion", wanted, part)

    def sensor(self) -> Part | None:
        shapes = _vector(self.channels)
        wanted = f"a number for each channel of the observations, shape {shapes[0]}"
        return self._shaped("sensor", shapes, wanted)

    def sensor_noise(self) -> Part:
        k = self.channels
        part = self._bind("sensor_noise")
        if part is None:
            return np.ones(())
        is_matrix = len(part.shape) == 2 and part.shape[1] >= part.shape[0] == k
        if is_matrix or part.shape in ((), (k,)):
            return part
        raise _wrong_shape("sensor_noise", f"shape (), ({k},), or ({k}, r) with r >= {k}", part)

    def common_diffusion(self, sources: int) -> Part | None:
        d = self.particles.components
        shapes = [*(_vector(d * sources) if 1 in (d, sources) else ()), (d, sources)]
        wanted = (
            f"shape {(d, sources) if sources > 1 else self.particles.shape}: a row for each "
            "component of the state, and a column for each channel's noise"
        )
        return self._shaped("common_diffusion", shapes, wanted, shapes)

    def free_common_diffusion(self) -> Part:
        """Beside samples, where no channel says how many sources there are."""
        d = self.particles.components
        matrices = [(d, sources) for sources in range(1, _MOST_CHANNELS)]
        wanted = f"shape {self.particles.shape} for one source of noise, or ({d}, r) for r of them"
        shapes = [self.particles.shape, *matrices]
        rows = [(), *(matrix[1:] for matrix in matrices)] if d == 1 else []
        return self._shaped("common_diffusion", shapes + rows, wanted, shapes)

    def on_cells(self) -> tuple[Bound, Bound | None, Part]:
        """The sensor, which may be zero, the common diffusion and the noise."""
        k = self.channels
        sensor = self._shaped("sensor", _vector(1), "one number at the point u, shape ()")
        common = self.like_state("common_diffusion")
        noise = self._shaped("sensor_noise", [(), (k,)], f"shape () or ({k},)")
        return sensor, common, np.ones(()) if noise is None else noise

    def sample(self) -> Bound | None:
        shapes = _vector(self.channels)
        return self._shaped("sample", shapes, f"shape {shapes[0]}")

    def _infer_observed(self) -> Shape:
        """The shape of one observation, as far as the model alone tells it."""
        try:
            self.observed = ()
            return self._observed_by_parts()
        except ModelError:
            if not any(self.model.names(part, "y") for part in ("sensor", "sample")):
                raise
            self.observed = (_MOST_CHANNELS,)  # it reads y as a vector
            return self._observed_by_parts()
        finally:
            self._functions.clear()  # they were bound to a guess

    def _observed_by_parts(self) -> Shape:
        if self.model.cells is not None:
            return (len(self.model.cells),)
        noise = self._bind("sensor_noise")
        if noise is not None and noise.shape:
            return noise.shape[:1]
        lengths = range(1, _MOST_CHANNELS)
        for name in ("sensor", "sample"):
            part = self._bind(name, [(length,) for length in lengths])
            if part is None:
                continue
            if len(part.shape) > 1:
                raise _wrong_shape(name, "one number or k", part)
            fills_out = isinstance(part, Bound) and self.model.names(name, "out")
            if fills_out and fills_any_length(part, self._example):  # type: ignore[arg-type]
                raise ModelError(f"{name} fills an out of any length; give simulate channels=")
            return part.shape
        d = self.particles.components
        shapes = [self.particles.shape, *((d, length) for length in lengths)]
        part = self._bind("common_diffusion", shapes)
        return () if part is None or part.size == d else part.shape[-1:]


def redirected(bound: Bound, **slots: Slot) -> Bound:
    """The same compiled function, with some arguments read from elsewhere."""
    return bound._replace(arguments=tuple((k, slots.get(k, v)) for k, v in bound.arguments))


def _example(model: Model, particles: Particles, slot: Slot) -> Any:
    """Plausible values for the one call that finds the shape of an array."""
    if slot.field == "params":
        return flat_params(model)[slot.offset :][: slot.size].reshape(slot.shape)
    if slot.field in ("x", "previous"):
        return particles.x[0, :, 0].reshape(slot.shape)
    return 1.0 if slot.field in ("dt", "values", "attached") else 0.0


def _vector(length: int) -> list[Shape]:
    return [(), (1,)] if length == 1 else [(length,)]


def _wrong_shape(name: str, wanted: str, part: Part) -> ModelError:
    return ModelError(f"{name} must give {wanted}, but gives shape {part.shape}")
