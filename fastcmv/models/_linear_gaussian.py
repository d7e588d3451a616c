"""The conditional linear-Gaussian model, whose filter is a Kalman recursion."""

from typing import Any, NamedTuple

import numpy as np

from fastcmv._data.numbers import as_floats
from fastcmv._data.observations import Observations
from fastcmv._errors import ModelError
from fastcmv._measure.moments import Mean
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats

_MATRICES = ("a", "abar", "s1", "s2", "c", "cbar", "p0")


class Exact(NamedTuple):
    """An exact filter, under the names that `Result` gives its estimates."""

    mean: Floats
    var: Floats
    log_mass: Floats
    log_likelihood: float


def _affine(own: Floats, x: Floats, shared: Floats, mean: Floats, out: Floats) -> None:
    for i in range(len(out)):
        for j in range(len(x)):
            out[i] += own[i, j] * x[j] + shared[i, j] * mean[j]


def _initial(rng: Any, n: int, p: Any) -> Floats:
    if np.ndim(p.m0):
        return rng.multivariate_normal(p.m0, p.p0, n, check_valid="raise")
    return rng.normal(p.m0, np.sqrt(p.p0), n) if p.p0 else np.full(n, p.m0)


class LinearGaussian(Model):
    """dX = (a X + abar m) dt + s1 dW + s2 dB, seen through dY = (c X + cbar m) dt + dB.

    m is the filter's mean, and X starts from N(m0, p0). If ``m0`` is a vector, the others are
    matrices, and a number stands for that multiple of the identity.
    """

    def __init__(
        self,
        *,
        a: Any = 0.0,
        abar: Any = 0.0,
        s1: Any = 1.0,
        s2: Any = 0.0,
        c: Any = 1.0,
        cbar: Any = 0.0,
        m0: Any = 0.0,
        p0: Any = 0.0,
    ) -> None:
        params = dict(zip(_MATRICES, (a, abar, s1, s2, c, cbar, p0), strict=True), m0=m0)
        vector = np.ndim(m0) > 0
        matrices = _as_matrices(params)
        super().__init__(
            drift=(lambda x, m, p, out: _affine(p.a, x, p.abar, m.mean, out))
            if vector
            else (lambda x, m, p: p.a * x + p.abar * m.mean),
            diffusion=lambda p: p.s1,
            common_diffusion=lambda p: p.s2,
            sensor=(lambda x, m, p, out: _affine(p.c, x, p.cbar, m.mean, out))
            if vector
            else (lambda x, m, p: p.c * x + p.cbar * m.mean),
            initial=_initial,
            measure={"mean": Mean()},
            params=matrices if vector else params,
        )

    def exact(self, observations: Observations) -> Exact:
        """The filter of the Euler scheme with one step a gap: what N = ∞ would give."""
        return kalman(dict(self.params), observations)


def _as_matrices(params: dict[str, Any]) -> dict[str, Floats]:
    given = {name: as_floats(value, name) for name, value in params.items()}
    d, k = given["m0"].size, len(given["c"]) if given["c"].ndim else given["m0"].size
    width = given["s1"].shape[-1] if given["s1"].ndim else d
    shapes = {"s1": (d, width), "s2": (d, k), "c": (k, d), "cbar": (k, d)}
    for name in _MATRICES:
        shape = shapes.get(name, (d, d))
        if given[name].ndim and (given[name].shape != shape or not given["m0"].ndim):
            wanted = f"a number or have shape {shape}" if given["m0"].ndim else "a number, as m0 is"
            raise ModelError(f"{name} must be {wanted}, but has shape {given[name].shape}")
        given[name] = given[name] if given[name].ndim else given[name] * np.eye(*shape)
    p0, rounding = given["p0"], 1e-10 * np.abs(given["p0"]).max()
    if np.abs(p0 - p0.T).max() > rounding or np.linalg.eigvalsh(p0)[0] < -rounding:
        raise ModelError("p0 must be a variance: symmetric, and negative in no direction")
    return given


def kalman(params: dict[str, Any], observations: Observations) -> Exact:
    """Condition the old state on the increment, then move it with the noise that this reveals."""
    given = _as_matrices(params)
    a, abar, s1, s2, c, cbar, cov = (given[name] for name in _MATRICES)
    mean, increments = np.atleast_1d(given["m0"]), observations.increments
    if increments is None or observations.n_channels != len(c):
        raise ValueError(f"observations must be a path of {len(c)} channel(s)")
    rows, log_mass, log_noise = [(mean, np.diag(cov), 0.0)], 0.0, 0.0
    for dy, dt in zip(increments.reshape(-1, len(c)), np.diff(observations.times), strict=True):
        seen = ~np.isnan(dy)
        y, h, common, hidden = dy[seen], c[seen], s2[:, seen], s2[:, ~seen]
        surprise = y - (h + cbar[seen]) @ mean * dt
        scale = np.eye(y.size) + h @ cov @ h.T * dt
        solved = np.linalg.solve(scale, np.column_stack([surprise, h @ cov]))
        log_mass += (y @ y - surprise @ solved[:, 0]) / (2 * dt) - np.linalg.slogdet(scale)[1] / 2
        log_noise -= (y @ y / dt + y.size * np.log(2 * np.pi * dt)) / 2
        flow = np.eye(mean.size) + (a - common @ h) * dt
        shift = (abar - common @ cbar[seen]) @ mean * dt + common @ y
        mean = flow @ (mean + cov @ h.T @ solved[:, 0]) + shift
        cov = flow @ (cov - cov @ h.T @ solved[:, 1:] * dt) @ flow.T
        cov += (s1 @ s1.T + hidden @ hidden.T) * dt
        rows.append((mean, np.diag(cov), log_mass))
    means, variances, masses = map(np.array, zip(*rows, strict=True))
    shape = (-1, *given["m0"].shape)
    return Exact(
        means.reshape(shape), variances.reshape(shape), masses, float(log_mass + log_noise)
    )
