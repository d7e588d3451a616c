"""The initial law, in every form that it may be given."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from fastcmv._cloud import Cloud
from fastcmv._compiler.binding import raised_by
from fastcmv._compiler.copying import frozen_for_python
from fastcmv._compiler.function import read_signature
from fastcmv._compiler.names import Names, by_name
from fastcmv._data.numbers import as_floats
from fastcmv._errors import ModelError
from fastcmv._kernels.memory import Budget, room_for
from fastcmv._kernels.seeds import generator
from fastcmv._numba.arrays import Floats

BLOCK = 2**16  # particles drawn at a time; a multiple of every tile size
_ARGUMENTS = ("rng", "n", "p", "c")

Sampler = Callable[[Any, int, Names], Floats]  # of rng, n and p


class Initial:
    """A point, a SciPy distribution, a sequence of those, a function, or a `Cloud`."""

    def __init__(self, given: Any) -> None:
        self._cloud = given if isinstance(given, Cloud) else None
        self._sampler: Any = _sampler(frozen_for_python(given)) if self._cloud is None else None
        is_function = callable(given) and not _is_distribution(given)
        self._unproven = is_function  # not yet seen to follow the seed
        # A design such as np.linspace(0, 1, n) must not start again in each block.
        self._whole = is_function and "rng" not in _named_by(given)
        self.reads_inputs = is_function and "c" in _named_by(given)
        self.awaits_inputs = self.reads_inputs

    def given(self, inputs: Mapping[str, Any]) -> "Initial":
        """The law with these values as ``c``."""
        values = {k: np.array(v, float) if np.ndim(v) else float(v) for k, v in inputs.items()}
        law = copy.copy(self)
        law._sampler = functools.partial(self._sampler, inputs=values)
        law.awaits_inputs = False
        return law

    def log_weights(self, n: int) -> Floats | None:
        """Those of a cloud that is used as it is, unless they are equal."""
        if self._cloud is None or len(self._cloud) != n or not np.ptp(self._cloud.weights):
            return None
        return self._cloud.log_weights

    def blocks(
        self, n: int, key: int, params: Names, span: range | None = None, *, qmc: bool = False
    ) -> Iterator[Floats]:
        """``n`` states, or those of them in ``span``, in blocks of shape (size,) or (size, d)."""
        span = span or range(n)
        if self._cloud is not None:
            yield from self._from_cloud(self._cloud, n, key, span)
            return
        size = n if self._whole else BLOCK
        for first in range(span.start - span.start % size, span.stop, size):
            indexes = range(first, min(first + size, n))
            rng = functools.partial(_generator, key, first // size, indexes, n, qmc)
            # In a budget of its own, since each block takes the place of the last.
            with Budget(Budget.current()), room_for(3.0 * size, f"n_particles = {n}"):
                block = self._sampler(functools.cache(rng), len(indexes), params)
            if self._unproven:
                self._require_repeat(block, self._sampler(functools.cache(rng), len(block), params))
            yield block[max(span.start - first, 0) : span.stop - first]

    @property
    def is_independent(self) -> bool:
        """Whether `blocks` gives independent draws, and not a cloud or a design of its own."""
        return self._cloud is None and not self._whole

    def independent_blocks(
        self, n: int, key: int, params: Names, span: range, design_size: int
    ) -> Iterator[Floats]:
        """As `blocks`, but a cloud, or a design of ``design_size`` points, is drawn from."""
        if self.is_independent:
            yield from self.blocks(n, key, params, span)
            return
        cloud = self._cloud or Cloud(next(self.blocks(design_size, key, params)))
        levels = np.cumsum(cloud.weights)
        for first in range(span.start - span.start % BLOCK, span.stop, BLOCK):
            points = generator(key, first // BLOCK).random(min(BLOCK, n - first)) * levels[-1]
            points = points[max(span.start - first, 0) : span.stop - first]
            yield cloud.x[np.searchsorted(levels[:-1], points, "right")]

    def draw(self, rng: "np.random.Generator", n: int, params: Names) -> Floats | None:
        """``n`` states from this very generator; None for a cloud."""
        return self._sampler and self._sampler(lambda: rng, n, params)

    def _require_repeat(self, block: Floats, again: Floats) -> None:
        if not np.array_equal(block, again):
            raise ModelError(
                "initial gives other states each time, so its draws escape the seed. Draw from "
                "its argument rng, as in lambda rng, n: rng.normal(size=n)"
            )
        self._unproven = False

    @staticmethod
    def _from_cloud(cloud: Cloud, n: int, key: int, span: range) -> Iterator[Floats]:
        """Systematic resampling from a random order, so that sorted or paired points do no harm."""
        if len(cloud) == n:
            yield cloud.x[span.start : span.stop]
            return
        rng = generator(key, 0)
        order = rng.permutation(len(cloud))
        offset = rng.random()
        order = order[cloud.weights[order] > 0]
        levels = np.cumsum(cloud.weights[order])
        for first in span[::BLOCK]:
            points = (np.arange(first, min(first + BLOCK, span.stop)) + offset) * (levels[-1] / n)
            yield cloud.x[order[np.searchsorted(levels[:-1], points, "right")]]


def _generator(key: int, block: int, indexes: range, n: int, qmc: bool) -> "np.random.Generator":
    if not qmc:
        return generator(key, block)
    from fastcmv._kernels.qmc.generator import LatticeGenerator  # only such runs load its kernels

    return LatticeGenerator(key, block, indexes, n)


def _is_distribution(given: Any) -> bool:
    return hasattr(given, "rvs") or (hasattr(given, "sample") and hasattr(given, "icdf"))


def _sampler(given: Any) -> Sampler:
    """Samplers get ``rng`` as a function, because a point should not pay to make one."""
    if _is_distribution(given):
        return functools.partial(_from_distribution, given)
    if callable(given):
        return functools.partial(_from_function, given, _named_by(given))
    if isinstance(given, list | tuple) and any(map(_is_distribution, given)):
        return functools.partial(_from_components, [_sampler(each) for each in given])
    return functools.partial(_from_point, _point(given))


def _named_by(function: Any) -> dict[str, bool]:
    """Those of rng, n, p and c that a function takes, and for each whether it has a default."""
    names, defaults = read_signature("initial", function, _ARGUMENTS)
    fixed = {*function.keywords} if isinstance(function, functools.partial) else set()
    fixed |= {"c"} & {*defaults}  # `c=0.5` is the user's own
    return {name: name in defaults for name in names if name in _ARGUMENTS and name not in fixed}


def _point(given: Any) -> Floats:
    point = as_floats(given, "initial")
    if point.ndim > 1 or not point.size:
        raise ModelError(
            f"initial must be a number or d numbers, but has shape {point.shape}. For given "
            "particles use fc.Cloud"
        )
    return _checked(point[None], 1)[0].copy()


def _from_point(point: Floats, rng: Any, n: int, params: Names) -> Floats:
    return np.broadcast_to(point, (n, *point.shape))


def _from_components(samplers: list[Sampler], rng: Any, n: int, params: Names) -> Floats:
    return np.column_stack([sampler(rng, n, params) for sampler in samplers])


def _from_distribution(law: Any, rng: Any, n: int, params: Names) -> Floats:
    size = max(n, 2)  # SciPy squeezes a single draw of a vector
    try:
        draws = _rvs(law, size, rng()) if hasattr(law, "rvs") else law.sample(size, rng=rng())
    except Exception as error:
        raise raised_by("initial", error) from error
    return _checked(draws, size)[:n]


def _rvs(law: Any, size: int, rng: np.random.Generator) -> Any:
    # A univariate law with vectors of parameters has independent components.
    shape = (size, *np.shape(law.support()[0])) if hasattr(law, "support") else (size,)
    if hasattr(law, "pmf"):
        # Here, so that only a discrete law loads the kernels' checks.
        from fastcmv._kernels.checks import split_location

        unshifted, location = split_location(law)
        if np.any(np.mod(location, 1)):
            return unshifted.rvs(size=shape, random_state=rng) + location  # rvs would truncate it
    draws = law.rvs(size=shape, random_state=rng)
    return np.stack(draws, axis=-1) if isinstance(draws, tuple) else draws  # one for each component


def _from_function(
    function: Any,
    names: dict[str, bool],
    rng: Any,
    n: int,
    params: Names,
    inputs: Mapping[str, Any] | None = None,
) -> Floats:
    if "c" in names and not inputs:
        raise ModelError("initial reads c, but there are no inputs at the start: give inputs=")
    given = {"rng": rng() if "rng" in names else None, "n": n, "p": params}
    given["c"] = inputs and by_name(inputs)
    arguments = {name: given[name] for name in names}
    if names.get("p") and not params:  # in a model without parameters, `p=0.5` is the user's own
        del arguments["p"]
    draw = functools.partial(function, **arguments)
    count = n if "n" in names or "rng" in names else 1  # else it gives a point
    one_by_one = getattr(given["rng"], "one_by_one", None)
    calls = one_by_one() if one_by_one else range(count)
    try:
        draws = draw() if "n" in names else [draw() for _ in calls]
    except Exception as error:
        raise raised_by("initial", error) from error
    states = _checked(draws, count)
    return np.broadcast_to(states, (n, *states.shape[1:]))


def _checked(draws: Any, n: int) -> Floats:
    states = as_floats(draws, "initial")
    if states.ndim not in (1, 2) or len(states) != n or not states.size:
        raise ModelError(
            f"initial must give a number or d numbers for each particle: shape ({n},) or ({n}, d) "
            f"for n = {n}, but found {states.shape}. For given particles use fc.Cloud"
        )
    if not np.isfinite(states).all():
        raise ModelError("initial gives a state that is NaN or infinite")
    return states
