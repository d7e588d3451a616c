"""The initial law as a function of normals, so that the first data can guide its draws too."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from fastcmv._compiler.names import Names
from fastcmv._engine.methods.proposal import Start
from fastcmv._kernels.qmc.generator import InversionGenerator
from fastcmv._numba.arrays import Floats

if TYPE_CHECKING:
    from fastcmv._engine.engine import Engine

_FEWEST = 67  # particles in a call: few enough to be quick, and unlikely to be a state's length
_MOST_NORMALS = 256  # for one particle. Newton's method takes the square of it in trial points


class _GivenNormals(InversionGenerator):
    """Draws from the rows of ``normals``, which have a column for each particle."""

    def __init__(self, normals: Floats) -> None:
        super().__init__(np.random.PCG64(0))
        self._all = self._normals = normals
        self._is_one = False
        self.used = 0  # rows

    def one_by_one(self) -> Iterator[int]:
        self._is_one = True
        for index in range(self._all.shape[1]):
            self._normals = self._all[:, index, None]
            self.used = 0
            yield index

    def _standard_normals(self, shape: tuple[int, ...]) -> Floats | None:
        n = self._normals.shape[1]
        if not self._is_one and (shape.count(n) != 1 or n not in (shape[0], shape[-1])):
            return None
        first = self.used
        self.used += math.prod(shape) // n
        if self.used > len(self._normals):
            return None
        rows = self._normals[first : self.used]
        return np.array(rows.T if shape[:1] == (n,) else rows, order="C").reshape(shape)

    def _uniforms(self, shape: tuple[int, ...]) -> Floats | None:
        normals = self._standard_normals(shape)
        return None if normals is None else np.array(special.ndtr(normals)).clip(1e-300, 1 - 2**-53)


def initial_start(engine: "Engine", params: Names, x: Floats) -> Start | None:
    """None unless the cloud ``x`` is a draw of the initial law, which is a function of normals."""
    initial = engine.model.initial
    if initial.awaits_inputs:
        return None
    scope = engine.scope
    span = range(scope.origin, scope.origin + min(x.shape[1], _FEWEST))
    whole = engine.particles.whole
    again = next(initial.blocks(whole, scope.key, params, span, qmc=engine.options.qmc))
    if not np.array_equal(again.reshape(len(again), -1).T, x[:, : len(again)]):
        return None

    def draw(normals: Floats) -> tuple[Any, int]:
        n = normals.shape[1]
        rng = _GivenNormals(np.pad(normals, [(0, 0), (0, max(_FEWEST - n, 0))]))
        states = initial.draw(rng, max(n, _FEWEST), params)
        return None if states is None else states[:n].reshape(n, -1).T, rng.used

    # A particle's state must depend on its own normals, and on nothing else.
    normals = np.random.default_rng(0).standard_normal((_MOST_NORMALS, 2 * _FEWEST))
    states, size = draw(normals)
    if states is None or not 0 < size <= _MOST_NORMALS:
        return None
    fewer = draw(normals[:, : _FEWEST - 1 : -1])[0]
    if not np.allclose(fewer, states[:, : _FEWEST - 1 : -1], rtol=1e-12, atol=0):
        return None
    return Start(size, lambda parents, z: np.r_[draw(z)[0], parents[len(x) :]])
