"""The models whose exact filter comes from Kalman's recursion."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from fastcmv._data.numbers import as_floats
from fastcmv._data.observations import Observations
from fastcmv._data.pieces import last_seen
from fastcmv._errors import ModelError
from fastcmv._measure.moments import Mean
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats
from fastcmv.models._ready import ReadyModel, require_correlation

_MATRICES = ("a", "abar", "s1", "s2", "c", "cbar", "p0")
# For these a vector is the diagonal. For the others it could as well be one row or one column.
_SQUARE = ("a", "abar", "s1", "p0")


class Exact(NamedTuple):
    """An exact filter, under the names that `Result` gives its estimates."""

    mean: Floats
    var: Floats
    log_mass: Floats
    log_likelihood: float


def _scalar_drift(x: float, m: Any, p: Any) -> float:
    return p.a * x + p.abar * m.mean


def _scalar_sensor(x: float, m: Any, p: Any) -> float:
    return p.c * x + p.cbar * m.mean


def _vector_drift(x: Floats, m: Any, p: Any) -> Floats:
    return p.a @ x + p.abar @ m.mean


def _vector_sensor(x: Floats, m: Any, p: Any) -> Floats:
    return p.c @ x + p.cbar @ m.mean


def _gaussian_start(rng: Any, n: int, p: Any) -> Floats:
    if np.ndim(p.m0):
        return rng.multivariate_normal(p.m0, p.p0, n, check_valid="raise")
    return rng.normal(p.m0, np.sqrt(p.p0), n) if p.p0 else np.full(n, p.m0)


class LinearGaussian(Model):
    """dX = (a X + abar m) dt + s1 dW + s2 dB, seen through dY = (c X + cbar m) dt + dB.

    m is the filter's mean, and X starts from N(m0, p0). If ``m0`` is a vector, the others are
    matrices, and a number stands for that multiple of the identity. For ``a``, ``abar``, ``s1`` and
    ``p0``, a vector is the diagonal.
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
        matrices = _as_matrices(params)
        super().__init__(
            drift=_vector_drift if np.ndim(m0) else _scalar_drift,
            diffusion=lambda p: p.s1,
            common_diffusion=lambda p: p.s2,
            sensor=_vector_sensor if np.ndim(m0) else _scalar_sensor,
            initial=_gaussian_start,
            measure={"mean": Mean()},
            params=matrices if np.ndim(m0) else params,
        )

    def with_params(self, /, **params: Any) -> Self:
        """A model with other values for some parameters, read as the constructor reads them."""
        model = super().with_params(**params)
        shape = np.shape(self.params["m0"])
        if np.shape(model.params["m0"]) != shape:
            raise ModelError(f"m0 must keep its shape {shape}; build a new model for another")
        matrices = _as_matrices(model.params)
        return super().with_params(**matrices) if shape else model

    def exact(self, observations: Observations) -> Exact:
        """The filter of the Euler scheme with one step a gap: what N = ∞ would give.

        It has a row for each time of ``observations``, a path.
        """
        return _kalman(self.params, observations)


class SystemicRisk(ReadyModel):
    """A bank's log-reserves: dX = rate (m - X) dt + sigma (√(1 - rho²) dW + rho dB), from x0.

    The observations are the common shock B itself, and m is the mean given it. The model is that
    of Carmona, Fouque and Sun (2015), without control.
    """

    def __init__(
        self, *, rate: float = 1.0, sigma: float = 1.0, rho: float = 0.5, x0: float = 0.0
    ) -> None:
        super().__init__(
            drift=lambda x, m, p: p.rate * (m.mean - x),
            diffusion=lambda p: p.sigma * np.sqrt(1 - p.rho**2),
            common_diffusion=lambda p: p.sigma * p.rho,
            initial=lambda p: p.x0,
            population={"mean": Mean()},
            params={"rate": rate, "sigma": sigma, "rho": rho, "x0": x0},
        )

    def _check_params(self) -> None:
        super()._check_params()
        require_correlation(self.params["rho"])

    def exact(self, observations: Observations) -> Exact:
        """The Gaussian law of the Euler scheme with one step a gap, around x0 + sigma rho B.

        It has a row for each time of ``observations``, the path of B.
        """
        rate, sigma, rho, x0 = self.params.values()
        noise = {"s1": sigma * np.sqrt(1 - rho**2), "s2": sigma * rho}
        zeros = dict.fromkeys(("c", "cbar", "p0"), 0.0)
        return _kalman({"a": -rate, "abar": rate, "m0": x0, **noise, **zeros}, observations)


def _benes_move(x: float, dt: float, z: float, rng: Any, p: Any) -> float:
    """Exact: the law after a step is a mixture of two normals."""
    sign = 1.0 if 2 * rng.random() < 1 + np.tanh(p.kappa * x) else -1.0
    return x + sign * p.kappa * p.sigma**2 * dt + p.sigma * np.sqrt(dt) * z


def _log_cosh(x: Any) -> Any:
    return np.logaddexp(x, -x) - np.log(2)


class Benes(ReadyModel):
    """dX = kappa sigma² tanh(kappa X) dt + sigma dW from x0, seen through dY = c X dt + dB.

    The filter is bimodal, and yet has a closed form (Beneš, 1981).
    """

    def __init__(
        self, *, kappa: float = 1.0, sigma: float = 1.0, c: float = 1.0, x0: float = 0.0
    ) -> None:
        super().__init__(
            transition=_benes_move,
            sensor=lambda x, p: p.c * x,
            initial=lambda p: p.x0,
            params={"kappa": kappa, "sigma": sigma, "c": c, "x0": x0},
        )

    def exact(self, observations: Observations) -> Exact:
        """The filter with one step a gap: that of Brownian motion, tilted by cosh(kappa x).

        It has a row for each time of ``observations``, a path.
        """
        kappa, sigma, c, x0 = self.params.values()
        zeros = dict.fromkeys(("a", "abar", "s2", "cbar", "p0"), 0.0)
        free = _kalman({**zeros, "s1": sigma, "c": c, "m0": x0}, observations)
        pull = np.tanh(kappa * free.mean)
        elapsed = observations.times - observations.times[0]
        tilt = _log_cosh(kappa * free.mean) - _log_cosh(kappa * x0)
        tilt += kappa**2 * (free.var - sigma**2 * elapsed) / 2
        return Exact(
            mean=free.mean + kappa * free.var * pull,
            var=free.var + (kappa * free.var) ** 2 * (1 - pull**2),
            log_mass=free.log_mass + tilt,
            log_likelihood=float(free.log_likelihood + tilt[-1]),
        )


def _as_matrices(params: Mapping[str, Any]) -> dict[str, Floats]:
    """`LinearGaussian`'s parameters, checked, with all but ``m0`` as full matrices."""
    given = {name: as_floats(value, name) for name, value in params.items()}
    m0, c, s1 = (given[name] for name in ("m0", "c", "s1"))
    if m0.ndim > 1 or not m0.size:
        raise ModelError(f"m0 must be a number or a vector, but has shape {m0.shape}")
    d = m0.size
    channels = len(c) if c.ndim == 2 else d
    noises = s1.shape[1] if s1.ndim == 2 else d
    shapes = {"s1": (d, noises), "s2": (d, channels), "c": (channels, d), "cbar": (channels, d)}
    for name in _MATRICES:
        value = given[name]
        shape = shapes.get(name, (d, d))
        if value.ndim and not m0.ndim:
            raise ModelError(f"{name} must be a number, as m0 is, but has shape {value.shape}")
        if not value.ndim or (name in _SQUARE and value.shape == (d,)):
            given[name] = value * np.eye(*shape)
        elif value.shape != shape:
            wanted = f"a number, {d} numbers for the diagonal," if name in _SQUARE else "a number"
            raise ModelError(
                f"{name} must be {wanted} or a matrix of shape {shape}, but has shape {value.shape}"
            )
    p0 = given["p0"]
    rounding = 1e-10 * np.abs(p0).max()
    if np.abs(p0 - p0.T).max() > rounding or np.linalg.eigvalsh(p0)[0] < -rounding:
        raise ModelError("p0 must be a variance: symmetric, and negative in no direction")
    return given


def _kalman(params: Mapping[str, Any], observations: Observations) -> Exact:
    """The filter of the Euler chain (Kalman, 1960), for the parameters of a `LinearGaussian`.

    Its state is X, and then each channel's change of Y since its last value. A row reveals the
    latter exactly, for the channels that are seen.
    """
    given = _as_matrices(params)
    a, abar, s1, s2, c, cbar, p0 = (given[name] for name in _MATRICES)
    k, d = c.shape
    if observations.kind != "path" or observations.n_channels != k:
        raise ValueError(f"observations must be a path of {k} channel(s)")
    levels = observations.values.reshape(-1, k)
    changes = observations.rows.reshape(-1, k)
    if observations.form == "path":
        changes = levels[1:] - last_seen(levels[0], levels[1:])[:-1]
    of_state = np.pad(np.vstack([a, c]), ((0, 0), (0, k)))
    of_mean = np.vstack([abar, cbar])
    noise = np.block([[s1, s2], [np.zeros((k, s1.shape[1])), np.eye(k)]])
    mean = np.pad(np.atleast_1d(given["m0"]), (0, k))
    cov = np.pad(p0, (0, k))
    elapsed = np.zeros(k)  # since each channel's last value
    rows = [(mean[:d], np.diag(p0), 0.0)]
    log_mass = 0.0
    log_noise = 0.0
    for change, level, dt in zip(changes, levels[1:], np.diff(observations.times), strict=True):
        flow = np.eye(d + k) + of_state * dt
        mean = flow @ mean + of_mean @ mean[:d] * dt
        cov = flow @ cov @ flow.T + noise @ noise.T * dt
        elapsed += dt

        seen = np.flatnonzero(~np.isnan(change))
        innovation = change[seen] - mean[d + seen]
        scale = cov[np.ix_(d + seen, d + seen)]
        gain = np.linalg.solve(scale, cov[d + seen]).T
        mean = mean + gain @ innovation
        cov = cov - gain @ cov[d + seen]
        square = innovation @ np.linalg.solve(scale, innovation)
        # `log_mass` is relative to the density of the data as pure noise.
        as_noise = (
            -np.sum(change[seen] ** 2 / elapsed[seen] + np.log(2 * np.pi * elapsed[seen])) / 2
        )
        log_mass -= (square + np.linalg.slogdet(2 * np.pi * scale)[1]) / 2 + as_noise
        log_noise += as_noise

        kept = np.r_[np.ones(d), np.isnan(level)]
        mean *= kept
        cov *= np.outer(kept, kept)
        elapsed *= kept[d:]
        rows.append((mean[:d], np.diag(cov)[:d], log_mass))
    means, variances, masses = map(np.array, zip(*rows, strict=True))
    shape = (-1, *given["m0"].shape)
    return Exact(
        means.reshape(shape), variances.reshape(shape), masses, float(log_mass + log_noise)
    )
