"""NumPy's generator with evenly spread draws, for the initial law."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastcmv._kernels.qmc.lattice import MULTIPLIERS, fill_points, to_normals
from fastcmv._kernels.seeds import generator
from fastcmv._numba.arrays import Floats

_SHIFTS = 2**40  # the number of a block that no cloud has


class InversionGenerator(np.random.Generator):
    """Its usual draws are functions of the uniforms or normals that a subclass gives."""

    def _uniforms(self, shape: tuple[int, ...]) -> Floats | None:
        raise NotImplementedError

    def _standard_normals(self, shape: tuple[int, ...]) -> Floats | None:
        u = self._uniforms(shape)
        if u is not None:
            to_normals(u.reshape(-1))
        return u


class LatticeGenerator(InversionGenerator):
    """Draws for one block of particles, whose numbers in a cloud of ``whole`` are ``indexes``.

    A draw of shape (n,), (n, d) or (d, n) for n particles takes the lattice's next dimensions,
    through its law's quantile function. Other draws are independent, as are all those that follow
    the last dimension. SciPy's distributions draw by these methods too.
    """

    def __init__(self, key: int, block: int, indexes: range, whole: int) -> None:
        super().__init__(generator(key, block).bit_generator)
        self._indexes = indexes
        self._whole = whole
        self._shifts = generator(key, _SHIFTS).bit_generator.random_raw(len(MULTIPLIERS))
        self._used = 0  # dimensions
        self._one_particle: int | None = None

    def one_by_one(self) -> Iterator[int]:
        """Go through the particles, for a function that draws a single state at each call."""
        for index in self._indexes:
            self._one_particle = index
            self._used = 0
            yield index

    def _uniforms(self, shape: tuple[int, ...]) -> Floats | None:
        """None unless it is clear which of the draws belong to which particle."""
        n = len(self._indexes)
        first = self._indexes.start
        if self._one_particle is not None:
            n = 1
            first = self._one_particle
        elif shape.count(n) != 1 or n not in (shape[0], shape[-1]):
            return None
        if self._used >= len(MULTIPLIERS):
            return None
        rows = np.empty((math.prod(shape) // n, n))
        for row in rows:
            if self._used == 0:
                self._fill_strata(row, first)
            elif self._used < len(MULTIPLIERS):
                fill_points(row, MULTIPLIERS[self._used], self._shifts[self._used], first)
            else:
                row[:] = np.random.Generator.random(self, n).clip(2.0**-53)
            self._used += 1
        return np.ascontiguousarray(rows.T if shape[:1] == (n,) else rows).reshape(shape)

    def _fill_strata(self, row: Floats, first: int) -> None:
        """The first dimension has exactly one point in each of N strata.

        On a line that is ten times as accurate as the plain lattice. The strata are visited in the
        lattice's order, so that any stretch of particles is evenly spread too.
        """
        whole = self._whole
        nearest = int(MULTIPLIERS[0]) * whole >> 64
        stride = next(each for each in itertools.count(nearest) if math.gcd(each, whole) == 1)
        start = (int(self._shifts[0]) + first * stride) % whole
        strata = (start + stride * np.arange(row.size)) % whole
        row[:] = np.clip(
            (strata + np.random.Generator.random(self, row.size)) / whole, 2.0**-53, 1 - 2.0**-53
        )


def _special() -> Any:
    from scipy import special  # here, since it is slow to import and most laws do without it

    return special


# Each takes normals, and then the arguments of NumPy's method. Generator.multivariate_normal calls
# standard_normal.
_OF_NORMALS: dict[str, Callable[..., Any]] = {
    "standard_normal": lambda z, *_, **__: z,
    "normal": lambda z, loc=0.0, scale=1.0, size=None: loc + scale * z,
    "lognormal": lambda z, mean=0.0, sigma=1.0, size=None: np.exp(mean + sigma * z),
}
# These take uniforms.
_QUANTILES: dict[str, Callable[..., Any]] = {
    "random": lambda u, *_, **__: u,
    "uniform": lambda u, low=0.0, high=1.0, size=None: low + np.subtract(high, low) * u,
    "standard_exponential": lambda u, *_, **__: -np.log(u),
    "exponential": lambda u, scale=1.0, size=None: scale * -np.log(u),
    "laplace": lambda u, loc=0.0, scale=1.0, size=None: (
        loc + scale * np.copysign(np.log(2 * np.minimum(u, 1 - u)), u - 0.5)
    ),
    "logistic": lambda u, loc=0.0, scale=1.0, size=None: loc + scale * np.log(u / (1 - u)),
    "standard_cauchy": lambda u, size=None: np.tan(np.pi * (u - 0.5)),
    "standard_t": lambda u, df, size=None: _special().stdtrit(df, u),
    "standard_gamma": lambda u, shape, *_, **__: _special().gammaincinv(shape, u),
    "gamma": lambda u, shape, scale=1.0, size=None: scale * _special().gammaincinv(shape, u),
    "chisquare": lambda u, df, size=None: _special().chdtri(df, u),
    "beta": lambda u, a, b, size=None: _special().betaincinv(a, b, u),
    "poisson": lambda u, lam=1.0, size=None: np.ceil(_special().pdtrik(u, lam)),
    "binomial": lambda u, n, p, size=None: np.ceil(_special().bdtrik(u, n, p)),
}


def _by_inversion(name: str, quantile: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: InversionGenerator, *arguments: Any, **named: Any) -> Any:
        # NumPy's own draws check the arguments, and settle the shape and the type.
        independent = getattr(np.random.Generator, name)(self, *arguments, **named)
        draws = np.asarray(independent)
        source = self._standard_normals if name in _OF_NORMALS else self._uniforms
        u = None if draws.dtype == np.float32 else source(draws.shape)
        if u is None:
            return independent
        spread = quantile(u, *arguments, **named)
        # A quantile function may fail at the edge of its parameters, as for a gamma of shape 0.
        np.copyto(draws, spread, "unsafe", np.isfinite(spread))
        return draws if isinstance(independent, np.ndarray) else draws.item()

    return method


for _name, _quantile in (_OF_NORMALS | _QUANTILES).items():
    setattr(InversionGenerator, _name, _by_inversion(_name, _quantile))
