"""A proposal for the normals that lead to a row, found from the model's values alone.

Let u be the few combinations of the gap's normals that the row's data can see, and ℓ what the row
adds to a particle's log-weight. Given the parent and the other normals, the best proposal has the
log-density f(u) = ℓ(u) − |u|²/2. This one is a mixture of normal laws at the modes of f, and of the
plain law of u, which bounds the weights. Whatever it is, the weights correct for it exactly.

A few of the plain cloud's best particles find the modes by Newton's method, with derivatives by
differences. Each mode moves with the parent, linearly to first order. If f is quadratic that is
exact, and gives the optimal proposal (Doucet, Godsill and Andrieu, 2000). If not, every particle
goes on by Newton steps of its own along the mode's axes.

Arrays have a column for each particle, and those of the pilot particles may have an axis of trial
points before that.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from fastcmv._engine.methods.columns import Stack, product
from fastcmv._engine.methods.local_jitter import balanced
from fastcmv._engine.methods.replay import NUDGE, Replay
from fastcmv._numba.arrays import Floats

_MOST_MODES = 4  # each costs passes over the cloud. Others are left to the plain part
_MOST_NEWTON_STEPS = 25  # of the pilots
_MOST_OWN_STEPS = 8  # of each particle
_AIMING_STEPS = 4
_STEP_LENGTHS = np.array([0, 1, 4, 2, 0.5, 0.25, 0.1, 0.03, 0.01, 0.001])  # tried at once
_SEARCHED = 2**16  # points. More would find a narrower peak, and take longer
_FOUND = 16  # of those, that become pilots
_MOST_SEARCHED = 6  # dimensions, past which a search would find nothing
_LEAST_PRECISION = 0.5  # of a mode, where the plain law has 1
# The shares of the mixture that are plain, and that are modes `_WIDE` times as wide. Both cost
# effective particles, and guard against modes that were missed and against heavy tails.
_PLAIN_IF_QUADRATIC = 0.02
_PLAIN = 0.12
_WIDE_SHARE = 0.12
_WIDE = 4.0


class Start(NamedTuple):
    """A random change of the parents before the gap, whose ``size`` normals are guided too."""

    size: int = 0
    apply: Callable[[Floats, Floats], Floats] = lambda parents, normals: parents
    is_exact: bool = True  # it keeps the parents' law


class _Mode(NamedTuple):
    parent: Floats  # of the pilot that found it
    u: Floats
    slope: Floats  # how u moves with the parent
    axes: Floats  # a column for each: the covariance is axes axesᵀ
    end: Floats  # the state at which the pilot arrives
    end_slope: Floats  # how that moves with the parent, while u follows
    to_u: Floats  # from a change of the end state to the least change of u that makes it

    def of(self, parents: Floats, threads: int = 1) -> Floats:
        u = product(self.slope, parents, threads)
        u += (self.u - self.slope @ self.parent)[:, None]
        return u


class _Component(NamedTuple):
    """A mode as each particle has it."""

    u: Floats
    axes: Floats
    scales: Floats  # of the axes
    log_mass: Floats


class Proposal:
    """For the gap that ``replay`` has open.

    Args:
        pilots: the parents of the plain cloud's best particles, best first,
        pilot_ends: and the states at which those arrived.
        steps: for each row of a parent, a small change; zero if it must not be changed.
        doubts: whether the plain cloud may have missed a peak altogether.
    """

    def __init__(
        self,
        replay: Replay,
        start: Start,
        pilots: Floats,
        pilot_ends: Floats,
        steps: Floats,
        *,
        doubts: bool,
    ) -> None:
        self._replay = replay
        self._start = start
        self._steps = steps
        self._basis = self._find_basis(pilots[:, :1])
        self.size = start.size + self._basis.shape[1]
        self._sees_all = self._basis.shape[0] == self._basis.shape[1]
        self._modes: list[_Mode] = []
        self._is_quadratic = False
        if self.size:
            self._find_modes(pilots, pilot_ends, doubts)

    def _cross(self, parents: Floats, u: Floats, index: int | None = None) -> Floats:
        """ℓ. Given the first particle's ``index``, ``u`` is added to the particles' own noise."""
        first = self._start.size
        starts = self._start.apply(parents, u[:first])
        has_noise = index is not None and not self._sees_all
        return self._replay.log_likelihoods(
            starts, self._basis, u[first:], index=index or 0, has_noise=has_noise
        )

    def _try(self, parents: Floats, u: Floats) -> tuple[Floats, Floats]:
        """f and the end states of trial points, with the other normals zero."""
        _, points, pilots = u.shape
        parents = np.broadcast_to(parents, (len(parents), points, pilots))
        # Differences need the same noise at all of a pilot's points, and so the same place.
        at_once = 1 if self._replay.has_other_noise else self._replay.capacity // pilots
        values = []
        ends = []
        for first in range(0, points, at_once):
            some = slice(first, first + at_once)
            values.append(self._cross(_flat(parents[:, some]), _flat(u[:, some])))
            ends.append(self._replay.ends())
        f = _objective(np.concatenate(values).reshape(points, pilots), u)
        return f, np.concatenate(ends, axis=1).reshape(-1, points, pilots)

    def _find_basis(self, parent: Floats) -> Floats:
        """Orthonormal directions of the gap's normals that move its end state or its residuals."""
        replay = self._replay
        count = replay.n_normals
        if replay.n_steps < 2:
            return np.eye(count)
        start = self._start.apply(parent, np.zeros((self._start.size, 1)))
        at_once = 1 if replay.has_other_noise else replay.capacity
        outcomes = []
        for first in range(-1, count, at_once):  # the normal −1 is none
            nudged = np.arange(first, min(first + at_once, count))
            starts = start.repeat(nudged.size, axis=1)
            replay.log_likelihoods(starts, np.zeros((count, 0)), starts[:0], nudged=nudged)
            outcomes.append(np.concatenate([replay.ends(), replay.residuals()]))
        outcome = np.concatenate(outcomes, axis=1)
        jacobian = _finite((outcome[:, 1:] - outcome[:, :1]) / NUDGE)
        jacobian = jacobian[jacobian.any(axis=1)]
        if not jacobian.size:
            return np.zeros((count, 0))
        jacobian /= np.linalg.norm(jacobian, axis=1)[:, None]
        basis, triangle, _ = linalg.qr(jacobian.T, mode="economic", pivoting=True)
        return _sparse(basis[:, np.abs(triangle.diagonal()) > 1e-6], 1e-14)

    # The modes, from the pilots

    def _find_modes(self, pilots: Floats, pilot_ends: Floats, doubts: bool) -> None:
        pilots = pilots[:, : max(8, 128 // self.size)]  # Newton's cost grows as the size squared
        origin = np.zeros(self.size)
        mode = self._linearise(pilots[:, 0], origin, 0.03 * np.eye(self.size))
        u = np.zeros((self.size, pilots.shape[1]))
        for _ in range(3 if self._replay.n_steps > 1 else 1):  # start where the best ones arrived
            ends = self._try(pilots[:, None], u[:, None])[1][:, 0]
            u += _finite(mode.to_u @ (pilot_ends[:, : u.shape[1]] - ends))
        u = u.clip(-6, 6)
        can_search = self._replay.on_samples and self.size <= _MOST_SEARCHED
        self._is_quadratic = self._fits(mode, pilots, u)
        if can_search and (doubts or not self._is_quadratic):
            pilots = np.c_[pilots, pilots[:, :1].repeat(_FOUND, axis=1)]
            u = np.c_[u, self._search(pilots[:, :1])]
            self._is_quadratic = self._is_quadratic and self._fits(mode, pilots, u)
        if self._is_quadratic:
            self._modes = [mode]
            return

        pilots = np.c_[pilots, pilots[:, 0]]
        u, axes, f = self._climb(pilots, np.c_[u, origin])
        log_masses = f + np.linalg.slogdet(axes)[1]
        is_new = log_masses > log_masses.max() - 20

        def objective(u: Floats) -> Floats:
            return _objective(self._cross(pilots, u), u)

        while is_new.any() and len(self._modes) < _MOST_MODES:
            best = np.where(is_new, log_masses, -math.inf).argmax()
            mode = self._linearise(pilots[:, best], u[:, best], axes[best])
            self._modes.append(mode._replace(u=u[:, best]))
            # Another pilot has the same mode if it gets to its own from this one.
            guesses = self._aim(self._modes[-1], pilots, objective, 1)
            reached = self._climb(pilots, guesses, mode.axes)[0]
            distances = np.linalg.solve(axes, (reached - u).T[:, :, None])
            is_new &= np.square(distances).sum(axis=(1, 2)) > 4 * self.size
            is_new[best] = False

    def _search(self, parent: Floats) -> Floats:
        """The values of u with the largest ℓ, among many from a widened plain law."""
        u = _search_points(self.size)[:, : max(_SEARCHED // (self._replay.n_steps or 1), 4096)]
        batches = np.array_split(u, -(-u.shape[1] // self._replay.capacity), axis=1)
        values = [self._cross(parent.repeat(each.shape[1], axis=1), each) for each in batches]
        return u[:, np.argpartition(-np.concatenate(values), range(_FOUND))[:_FOUND]]

    def _linearise(self, parent: Floats, u: Floats, axes: Floats) -> _Mode:
        """The mode of f's quadratic expansion about ``u``."""
        k = self.size
        changed = np.flatnonzero(self._steps)
        stencil = _stencil(k, changed.size)
        parents = parent[:, None].repeat(stencil.shape[1], axis=1)
        parents[changed] += self._steps[changed, None] * stencil[k:]
        spacing = 0.3 * axes
        points = u[:, None] + product(spacing, stencil[:k], 1)
        f, ends = self._try(parents[:, :, None], points[:, :, None])
        to_u = np.linalg.inv(spacing)
        gradient, hessian, cross = (each[0] for each in _derivatives(f, k, changed.size))
        axes = _axes_of(-to_u.T @ hessian @ to_u)
        newton = axes @ axes.T @ to_u.T
        slope = np.zeros((k, len(parent)))
        slope[:, changed] = (
            _sparse(newton @ cross, 1e-6 * np.abs(axes).max()) / self._steps[changed]
        )
        jacobian = _finite(ends[:, 1 : 1 + k, 0] - ends[:, :1, 0]) @ to_u
        end_slope = jacobian @ slope
        by_parent = _finite(ends[:, 1 + k : 1 + k + changed.size, 0] - ends[:, :1, 0])
        end_slope[:, changed] += by_parent / self._steps[changed]
        inverse = np.linalg.pinv(jacobian, 1e-8)
        return _Mode(parent, u + newton @ gradient, slope, axes, ends[:, 0, 0], end_slope, inverse)

    def _aim(
        self, mode: _Mode, parents: Floats, objective: Callable[[Floats], Floats], threads: int
    ) -> Floats:
        """Each parent's first guess of a mode of f that is not quadratic.

        A move that is not linear would miss a narrow peak, and over clutter no slope leads to it.
        So u is corrected until the particle arrives where the mode's expansion says it should.
        """
        u = best = mode.of(parents, threads)
        if not self._replay.on_samples:
            return u
        target = product(mode.end_slope, parents - mode.parent[:, None], threads)
        target += mode.end[:, None]
        f = objective(u)
        step = miss = _finite(product(mode.to_u, target - self._replay.ends(), threads))
        for _ in range(_AIMING_STEPS):
            u = u + step
            value = objective(u)
            # The secant method, since a particle's noise may be of another size than the pilot's.
            left = _finite(product(mode.to_u, target - self._replay.ends(), threads))
            gained = miss - left
            length = _finite((step * gained).sum(axis=0) / np.square(gained).sum(axis=0))
            miss = left
            step = length.clip(0.05, 20) * miss
            best = np.where(value > f, u, best)
            f = np.maximum(value, f)
        return best

    def _fits(self, mode: _Mode, pilots: Floats, u: Floats) -> bool:
        """Whether this one mode predicts f for all the pilots: at ``u``, and near their modes."""
        if self._replay.has_other_noise:
            return False
        peaks = mode.of(pilots)
        near = peaks + mode.axes @ np.cos(np.arange(u.size) ** 2).reshape(u.shape)
        points = np.stack([peaks, near, u], axis=1)
        whitened = np.linalg.solve(mode.axes, _flat(points - peaks[:, None]))
        expected = 0.5 * np.square(whitened).sum(axis=0).reshape(3, -1)
        shifts = _flat(points) - self._noise(3 * u.shape[1], 0)  # the other normals must not matter
        f = _objective(self._cross(np.tile(pilots, 3), shifts, 0).reshape(3, -1), points)
        return bool((np.abs(f[0] - f - expected) < 0.2 + 0.002 * expected).all())

    def _climb(
        self, pilots: Floats, u: Floats, first_axes: Floats | None = None
    ) -> tuple[Floats, Floats, Floats]:
        """Newton's method for each pilot. Gives the modes, their axes, and f there."""
        k, count = u.shape
        stencil = _stencil(k, 0)
        axes = np.tile(0.003 * np.eye(k) if first_axes is None else first_axes, (count, 1, 1))
        for _ in range(_MOST_NEWTON_STEPS):
            spacing = 0.3 * axes
            f = self._try(pilots[:, None], u[:, None] + (spacing @ stencil).transpose(1, 2, 0))[0]
            gradient, hessian, _ = _derivatives(f, k, 0)
            to_u = np.linalg.inv(spacing)
            axes = _axes_of(-to_u.mT @ hessian @ to_u)
            step = (axes @ axes.mT @ to_u.mT @ gradient[:, :, None])[:, :, 0].T
            trials = u[:, None] + _STEP_LENGTHS[:, None] * step[:, None]
            f = self._try(pilots[:, None], trials)[0]
            u = trials[:, f.argmax(axis=0), np.arange(count)]
            if not (f.max(axis=0) - f[0] > 0.02).any():
                break
        return u, axes, f.max(axis=0)

    # The whole cloud

    def _noise(self, n: int, first: int) -> Floats:
        """The part of u that the particles' own noise gives, which a shift must undo."""
        noise = np.zeros((self.size, n))
        if not self._sees_all:
            noise[self._start.size :] = self._replay.noise_along(self._basis, n, first)
        return noise

    def draw(
        self, parents: Floats, first: int, threads: int, stack: Stack
    ) -> tuple[Floats, Floats]:
        """Cross the gap with the cloud, whose first particle has the index ``first``.

        Gives what each log-weight gains, and u. The states are the replay's ``ends``.
        """
        k = self.size
        n = parents.shape[1]
        noise = self._noise(n, first)

        def objective(u: Floats) -> Floats:
            return _objective(self._cross(parents, u - noise, first), u)

        components = []
        for mode in self._modes:
            if self._is_quadratic:
                u = mode.of(parents, threads)
                components.append(_Component(u, mode.axes, np.ones((k, 1)), np.zeros(1)))
            else:
                u = self._aim(mode, parents, objective, threads)
                components.append(_refine(u, mode.axes, objective, threads, stack))
        normals = self._replay.fresh_normals(k + 1, n, first)
        if not self._start.is_exact:
            # Chance in the cloud's moments is most of the next row's error in the likelihood.
            # Removing it adds a bias of order 1 / N, which an exact row must not have.
            normals[:k] = balanced(normals[:k], normals[:0], stack)
        u, log_ratio = _draw_mixture(self._mixture(components), normals, threads)
        return self._cross(parents, u - noise, first) + log_ratio, u

    def _mixture(self, components: list[_Component]) -> list[_Component]:
        """The same with the log of each one's share as its mass. The rest is plain."""
        if self._is_quadratic:
            return [components[0]._replace(log_mass=np.log([1 - _PLAIN_IF_QUADRATIC]))]
        if not components:
            return []
        masses = np.array([each.log_mass for each in components]).clip(-1e300)
        mixture = []
        for each, share in zip(components, special.log_softmax(masses, axis=0), strict=True):
            mixture.append(each._replace(log_mass=share + math.log(1 - _PLAIN - _WIDE_SHARE)))
            wide = _WIDE * each.scales
            mixture.append(each._replace(log_mass=share + math.log(_WIDE_SHARE), scales=wide))
        return mixture


def _refine(
    u: Floats, axes: Floats, objective: Callable[[Floats], Floats], threads: int, stack: Stack
) -> _Component:
    """Newton steps for every particle, with its own slope and curvature along each shared axis."""
    lengths = np.linalg.norm(axes, axis=0)
    scales = np.ones_like(u)
    f = objective(u)
    for _ in range(_MOST_OWN_STEPS):
        steps = np.zeros_like(u)
        for j in np.flatnonzero(np.abs(lengths - 1) > 0.01):  # the data see nothing of the others
            # Differences as wide as the mode give the spread of a shape that is not normal.
            change = axes[:, j, None] * (1.5 * scales[j])
            above = objective(u + change)
            below = objective(u - change)
            curvature = np.nan_to_num((2 * f - above - below) / 1.5**2, nan=1.0).clip(1 / 16, 16)
            steps[j] = scales[j] * _finite((above - below) / 3) / curvature
            scales[j] = np.minimum(scales[j] / np.sqrt(curvature), 1.5 / lengths[j])
        step = product(axes, steps, threads)
        before = f
        best = u
        for length in (1.0, 0.3):
            trial = u + length * step
            value = objective(trial)
            best = np.where(value > f, trial, best)
            f = np.maximum(value, f)
        u = best
        if stack(np.array([np.mean(f - before > 0.2)])).mean() < 0.03:
            break
    return _Component(u, axes, scales, f + np.log(scales).sum(axis=0) + np.linalg.slogdet(axes)[1])


def _draw_mixture(
    mixture: list[_Component], normals: Floats, threads: int
) -> tuple[Floats, Floats]:
    """u, and the log of its plain density over the mixture's. The last normal picks the part."""
    z = normals[:-1]
    pick = special.ndtr(normals[-1])
    u = z
    level = np.zeros(1)
    for part in mixture:
        is_picked = pick >= level
        level = level + np.exp(part.log_mass)
        is_picked &= pick < level
        u = np.where(is_picked, part.u + product(part.axes, part.scales * z, threads), u)
    log_plain = -0.5 * np.einsum("in,in->n", u, u)
    log_density = log_plain + np.log1p(-level)
    for part in mixture:
        whitened = product(linalg.inv(part.axes), u - part.u, threads)
        whitened /= part.scales
        log_volume = np.linalg.slogdet(part.axes)[1] + np.log(part.scales).sum(axis=0)
        log_part = part.log_mass - log_volume - 0.5 * np.einsum("in,in->n", whitened, whitened)
        log_density = np.logaddexp(log_density, log_part)
    return u, log_plain - log_density


def _objective(log_likelihoods: Floats, u: Floats) -> Floats:
    """f, which is minus infinity where the model fails."""
    f = log_likelihoods - 0.5 * np.square(u).sum(axis=0)
    return np.where(np.isfinite(f), f, -math.inf)


@functools.cache
def _search_points(size: int) -> Floats:
    return 1.6 * np.random.default_rng(0).standard_normal((size, _SEARCHED))


@functools.cache
def _stencil(k: int, others: int) -> Floats:
    """Offsets of k variables and of some others: none, each up, the k down, and pairs up."""
    units = np.eye(k + others)
    i, j = _pairs(k, others)
    return np.c_[np.zeros(k + others), units, -units[:, :k], units[:, i] + units[:, j]]


@functools.cache
def _pairs(k: int, others: int) -> tuple[np.ndarray, ...]:
    return np.triu_indices(k, 1, k + others)


def _derivatives(f: Floats, k: int, others: int) -> tuple[Floats, Floats, Floats]:
    """From f at a `_stencil`: each pilot's gradient, Hessian, and derivatives with the others."""
    changes = (f[1:] - f[0]).T
    up = changes[:, : k + others]
    down = changes[:, k + others : 2 * k + others]
    i, j = _pairs(k, others)
    second = np.zeros((len(changes), k + others, k + others))
    second[:, i, j] = second[:, j, i] = changes[:, 2 * k + others :] - up[:, i] - up[:, j]
    second[:, np.arange(k), np.arange(k)] = up[:, :k] + down
    rounding = 1e-14 * np.abs(f[0])[:, None, None]
    second = _sparse(_finite(second), rounding)
    return _finite(up[:, :k] - down) / 2, second[:, :k, :k], second[:, :k, k:]


def _axes_of(precision: Floats) -> Floats:
    """Where f is not concave, its curvature still gives the scale on which it changes."""
    values, vectors = np.linalg.eigh(precision)
    return vectors / np.sqrt(np.abs(values).clip(_LEAST_PRECISION, 1e20))[..., None, :]


def _finite(values: Floats) -> Floats:
    return np.where(np.isfinite(values), values, 0.0)


def _sparse(matrix: Floats, rounding: float | Floats) -> Floats:
    """Zeros in place of rounding errors, since `product` skips zeros."""
    return np.where(np.abs(matrix) > rounding, matrix, 0.0)


def _flat(points: Floats) -> Floats:
    return points.reshape(len(points), points.shape[1] * points.shape[2])
