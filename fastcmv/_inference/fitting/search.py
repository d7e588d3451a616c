"""Find the neighbourhood of the maximum from a poor start."""

import math

import numpy as np

from fastcmv._inference.fitting.likelihood import Likelihood
from fastcmv._inference.fitting.parameters import Box
from fastcmv._numba.arrays import Floats

_GENERATIONS = 200
_WIDENINGS = 6  # generations that may fail entirely before the model counts as broken
_BOLDEST = 3.0  # step of a coordinate: a factor of 20 in a scale


def search(likelihood: Likelihood, box: Box, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """A good point at which the filter works, and the covariance of the steps around it.

    This is an evolution strategy with covariance adaptation (CMA-ES). It uses only the ranks of
    the values, so failures, cliffs and the huge noise far from the maximum do it no harm.
    """
    centre, steps = box.first_guess()
    strategy, d = _Strategy(centre, steps), len(centre)
    levels: list[float] = []
    best, window = None, 3 + d // 2
    for generation in range(_GENERATIONS):
        normals, tried = strategy.propose(rng)
        values = likelihood.at_each(box.point(tried), rng)
        order = np.argsort(-values, kind="stable")[: np.isfinite(values).sum()]
        if not order.size:
            if best is None and generation >= _WIDENINGS:
                raise likelihood.give_up()
            strategy.step *= 1.6 if best is None else 0.5
            continue
        best = tried[order[0]]
        strategy.learn(normals[order])
        levels.append(np.median(values[order[: len(values) // 2]]))
        recent, earlier = levels[-window:], levels[-2 * window : -window]
        if len(earlier) == window and abs(np.median(recent) - np.median(earlier)) < 0.5:
            break
        if len(levels) > 4 * window and max(levels[-3 * window :]) < max(levels[: -3 * window]):
            break  # only noise is left
    assert best is not None
    root = box.slope(best)[:, None] * strategy.step * strategy.root
    return box.point(best), root @ root.T + np.diag((1e-5 * box.size) ** 2)


class _Strategy:
    """A normal law, centre + step · root · z, that follows its best draws."""

    def __init__(self, centre: Floats, steps: Floats) -> None:
        self.centre, self.root, self.step = centre, np.diag(steps), 1.0
        self._size = 12 + 4 * len(centre)
        self._path = np.zeros(len(centre))

    def propose(self, rng: np.random.Generator) -> tuple[Floats, Floats]:
        normals = rng.standard_normal((self._size, len(self.centre)))
        return normals, self.centre + self.step * normals @ self.root.T

    def learn(self, ranked: Floats) -> None:
        """From the normals of the draws that worked, the best first."""
        chosen, d = ranked[: self._size // 2], len(self.centre)
        weights = np.log((len(chosen) + 0.5) / np.arange(1, len(chosen) + 1))
        weights /= weights.sum()
        count, shift = 1 / (weights @ weights), weights @ chosen
        self.centre = self.centre + self.step * self.root @ shift
        rate = min(0.5, 2 * count / ((d + 2) ** 2 + count))
        shape = (1 - rate) * np.eye(d) + rate * (chosen.T * weights) @ chosen
        values, vectors = np.linalg.eigh(shape)
        self.root = self.root @ (vectors * np.sqrt(values)) @ vectors.T
        # Shifts that keep to one direction lengthen the step; shifts that cancel shorten it.
        memory = (count + 2) / (d + count + 5)
        self._path = (1 - memory) * self._path + math.sqrt(memory * (2 - memory) * count) * shift
        self.step *= math.exp(min(0.7, memory / 3 * (self._path @ self._path / d - 1)))
        self.root /= np.maximum(1, self.step * np.linalg.norm(self.root, axis=1) / _BOLDEST)[
            :, None
        ]
