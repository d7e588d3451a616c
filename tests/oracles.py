"""Slow reference answers, in plain NumPy and SciPy.

``dy`` holds observation increments, one per step of length ``dt``; a path has one entry more than
``dy`` and starts at time 0.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import linalg, special, stats

Array = NDArray[np.float64]
Coefficient = Callable[[float, Array, float], ArrayLike]


class Filtered(NamedTuple):
    """Paths of the conditional mean, the conditional variance and log rho(1)."""

    mean: Array
    var: Array
    loglik: Array


class Smoothed(NamedTuple):
    """Filtered and smoothed moments, and the log-density of the observed entries."""

    mean: Array
    cov: Array
    smooth_mean: Array
    smooth_cov: Array
    loglik: float


def _path(increments: Array) -> Array:
    """Cumulative sum along axis 0, starting from zero."""
    zero = np.zeros((1, *increments.shape[1:]))
    return np.concatenate([zero, np.cumsum(increments, axis=0)])


def _growth(rate: float, t: ArrayLike) -> Array:
    """Integral of exp(rate * s) over [0, t], valid at rate 0."""
    return np.asarray(t) * special.exprel(rate * np.asarray(t))


def _logcosh(x: ArrayLike) -> Array:
    """Overflow-free log(cosh(x))."""
    return np.logaddexp(x, np.negative(x)) - np.log(2.0)


def explicit_solution(
    dw: Array,
    dy: Array,
    dt: float,
    *,
    b0: float = 1.0,
    c0: float = 1.0,
    d0: float = 1.0,
    x0: float = 1.0,
) -> tuple[Array, Array]:
    """The explicit example: paths (steps + 1, N) from dw (steps, N), and the mean path."""
    t = dt * np.arange(len(dy) + 1)
    i = _path(np.exp(b0 * t[:-1]) * dy)
    f = x0 * np.exp(b0 * t + c0 * x0 * i - (c0 * x0) ** 2 * _growth(2 * b0, t) / 2)
    g = x0 * np.exp((b0 - d0**2 / 2) * t[:, None] + d0 * _path(dw))
    return g + f[:, None], x0 * np.exp(b0 * t) + f


def linear_gaussian(
    dy: Array,
    dt: float,
    *,
    a: ArrayLike = 0.0,
    abar: ArrayLike = 0.0,
    s1: ArrayLike = 1.0,
    s2: ArrayLike = 0.0,
    c: ArrayLike = 1.0,
    cbar: ArrayLike = 0.0,
    m0: float = 0.0,
    p0: float = 0.0,
) -> Filtered:
    """Exact filter of the Euler scheme; per-step coefficients and NaN allowed."""
    rows = np.column_stack(np.broadcast_arrays(dy, a, abar, s1, s2, c, cbar)).tolist()
    m, p, ll = m0, p0, 0.0
    out = [(m, p, ll)]
    for y, ak, abark, s1k, s2k, ck, cbark in rows:
        if np.isnan(y):
            m += (ak + abark) * m * dt
            p = (1 + ak * dt) ** 2 * p + (s1k**2 + s2k**2) * dt
        else:
            s = 1 + ck**2 * p * dt
            e = y - (ck + cbark) * m * dt
            f = 1 + (ak - s2k * ck) * dt
            ll += (y**2 - e**2 / s) / (2 * dt) - np.log(s) / 2
            m = f * (m + ck * p * e / s) + (abark - s2k * cbark) * m * dt + s2k * y
            p = f**2 * p / s + s1k**2 * dt
        out.append((m, p, ll))
    return Filtered(*np.array(out, dtype=float).T)


def kalman_rts(y: Array, f: Array, q: Array, h: Array, r: Array, m0: Array, p0: Array) -> Smoothed:
    """Kalman and RTS for x' = f x + N(0, q), y = h x + N(0, r); y[0] sees N(m0, p0)."""
    means, covs, ll = [], [], 0.0
    m, p = np.asarray(m0, dtype=float), np.asarray(p0, dtype=float)
    for row in y:
        seen = ~np.isnan(row)
        if seen.any():
            s = h[seen] @ p @ h[seen].T + r[np.ix_(seen, seen)]
            e = row[seen] - h[seen] @ m
            gain = np.linalg.solve(s, h[seen] @ p).T
            ll += float(stats.multivariate_normal.logpdf(e, cov=s))
            m, p = m + gain @ e, p - gain @ s @ gain.T
        means.append(m)
        covs.append(p)
        m, p = f @ m, f @ p @ f.T + q
    mean, cov = np.array(means), np.array(covs)
    sm, sc = mean.copy(), cov.copy()
    for k in reversed(range(len(y) - 1)):
        ahead = f @ cov[k] @ f.T + q
        gain = cov[k] @ f.T @ np.linalg.pinv(ahead)
        sm[k] += gain @ (sm[k + 1] - f @ mean[k])
        sc[k] += gain @ (sc[k + 1] - ahead) @ gain.T
    return Smoothed(mean, cov, sm, sc, ll)


def benes(
    dy: Array,
    dt: float,
    *,
    kappa: float = 1.0,
    sigma: float = 1.0,
    c: float = 1.0,
    x0: float = 0.0,
) -> Filtered:
    """Benes filter for left-point weights and the exact move."""
    m, p, ll = linear_gaussian(dy, dt, s1=sigma, c=c, m0=x0)
    t = dt * np.arange(len(m))
    tanh = np.tanh(kappa * m)
    tilt = _logcosh(kappa * m) - _logcosh(kappa * x0)
    return Filtered(
        m + kappa * p * tanh,
        p + (kappa * p) ** 2 * (1 - tanh**2),
        ll + tilt + kappa**2 * (p - sigma**2 * t) / 2,
    )


def grid_filter(
    dy: Array,
    dt: float,
    *,
    drift: Coefficient,
    sigma1: Coefficient,
    h: Coefficient,
    grid: Array,
    sigma2: Coefficient = lambda t, x, m: 0.0,
    statistic: Callable[[Array], Array] = lambda x: x,
    m0: float = 0.0,
    p0: float = 0.0,
) -> tuple[Filtered, Array]:
    """N = infinity Euler filter for f(t, x, pi(statistic)); also the last grid masses."""
    dx = grid[1] - grid[0]

    def spread(centre: Array, sd: Array, w: Array) -> Array:
        if np.any(sd[w > 1e-12] < dx):
            raise ValueError("grid spacing exceeds sigma1 * sqrt(dt) or sqrt(p0)")
        sd = np.maximum(sd, dx)
        mass = np.exp(-(((grid[:, None] - centre) / sd) ** 2) / 2) @ (w / sd)
        mass *= dx / np.sqrt(2 * np.pi)
        if abs(mass.sum() - 1) > 1e-7:
            raise ValueError("probability leaves the grid: widen it")
        return mass / mass.sum()

    x, w, ll = np.array([m0], dtype=float), np.ones(1), 0.0
    if p0 > 0:
        x, w = grid, spread(x, np.sqrt([p0]), w)
    out = [(m0, p0, ll)]
    for k, y in enumerate(dy):
        m = float(w @ statistic(x))
        b, s1, s2, hx = (
            np.broadcast_to(f(k * dt, x, m), x.shape) for f in (drift, sigma1, sigma2, h)
        )
        if np.isnan(y):
            centre, sd = x + b * dt, np.hypot(s1, s2)
        else:
            w = w * np.exp(hx * y - hx**2 * dt / 2)
            ll += np.log(w.sum())
            centre, sd = x + b * dt + s2 * (y - hx * dt), np.abs(s1)
        x, w = grid, spread(centre, sd * np.sqrt(dt), w / w.sum())
        out.append((w @ x, w @ (x - w @ x) ** 2, ll))
    return Filtered(*np.array(out, dtype=float).T), w


def kalman_of_increments(dy, times, substeps, *, a, s1, s2, c, noise, m0, p0):
    """Filter dX = a X dt + s1 dW + s2 dB from the increments of dY = c X dt + noise(t) dB.

    X takes ``substeps`` Euler steps a gap, jointly with Y's increment so far, and is then
    conditioned on the channels seen. ``loglik`` is the log-density of the data up to each time.
    """
    (k, d), mean, cov = c.shape, m0, p0
    rows = [(mean, np.diag(cov), 0.0)]
    for y, start, dt in zip(dy, times[:-1], np.diff(times) / substeps, strict=True):
        mean, cov = np.r_[mean, np.zeros(k)], linalg.block_diag(cov, np.zeros((k, k)))
        flow = np.eye(d + k) + dt * np.block([[a, np.zeros((d, k))], [c, np.zeros((k, k))]])
        for t in start + dt * np.arange(substeps):
            shocks = np.block([[s1, s2], [np.zeros((k, s1.shape[1])), noise(t)]])
            mean, cov = flow @ mean, flow @ cov @ flow.T + dt * shocks @ shocks.T
        seen, loglik = d + np.flatnonzero(~np.isnan(y)), rows[-1][2]
        if seen.size:
            surprise, scale = y[seen - d] - mean[seen], cov[np.ix_(seen, seen)]
            loglik += stats.multivariate_normal.logpdf(surprise, cov=scale)
            gain = np.linalg.solve(scale, cov[seen]).T
            mean, cov = mean + gain @ surprise, cov - gain @ scale @ gain.T
        mean, cov = mean[:d], cov[:d, :d]
        rows.append((mean, np.diag(cov), loglik))
    return Filtered(*map(np.array, zip(*rows, strict=True)))


def assert_within_error(estimates, exact, errors=6.0):
    """The average of independent estimates is within so many standard errors of the truth.

    Use 16 or more: the standard error is itself estimated. It must also be small, or any answer
    would pass.
    """
    estimates = np.asarray(estimates)
    standard_error = estimates.std(axis=0, ddof=1) / np.sqrt(len(estimates))
    assert np.shape(exact) == estimates.shape[1:]
    assert np.all(standard_error < 0.02 * (1 + np.abs(exact)))
    np.testing.assert_array_less(
        np.abs(estimates.mean(axis=0) - exact), errors * standard_error + 1e-9
    )
