"""The analysis of a square-root ensemble Kalman filter: condition the members by moving them.

Each member has a whitened residual r, whose likelihood is exp(−½ |r|²). With bars for means over
the members, C = cov(x, r) and L Lᵀ = I + cov(r):

    the likelihood    log p = −½ |L⁻¹ r̄|² − log det L
    the mean          x̄ −= C a                              a = (L Lᵀ)⁻¹ r̄
    the anomalies     x − x̄ −= C L⁻ᵀ (L + I)⁻¹ (r − r̄)

The members then have Kalman's covariance, with no noise drawn (Andrews, 1968; Whitaker and Hamill,
2002). Their attached rows are conditioned like their states.

Sampling error in C takes away too much variance, so the anomalies are then multiplied by an
*inflation*. By default its square is 1 + M² / N, about, where M² = aᵀ cov(r) a is the squared
length of the mean's move in the members' own standard deviations. That is the leading term of the
finite-size filter of Bocquet (2011), and it vanishes as N grows.
"""

import math
from collections.abc import Callable

import numpy as np

from fastcmv._engine.bound_model import size_of
from fastcmv._engine.parts import RunParts
from fastcmv._errors import FilterError
from fastcmv._kernels.matrices import cholesky
from fastcmv._kernels.memory import room_for
from fastcmv._kernels.products import add_combination, add_dot_products, sum_of
from fastcmv._kernels.rows import add, add_scaled, assign_affine, copy, fill
from fastcmv._measure.particles import Particles, Worker, select_tile
from fastcmv._numba.arrays import Floats, Floats1, Floats2, Floats3, aligned_zeros
from fastcmv._numba.jit import inlined, kernel, viewing
from fastcmv._numba.structs import Struct
from fastcmv._numba.threads import chunk_range, parallel_for

# The tiles are summed in this many groups, whatever the threads. More would serve more threads,
# and each holds a copy of the covariances.
_GROUPS = 32
# The part of M² / N that the default inflation takes. More recovers sooner from a bad start, and
# less tracks more closely.
_ADAPTATION = 0.85


class Analysis(Struct):
    """A *variable* is a row of the state, an attached row, or, after those, a row of residuals."""

    particles: Particles
    residuals: Floats3  # tiled
    rows: int  # of residuals that are in use
    fixed_inflation: float  # or 0 for the default
    gathered: Floats2  # (rows, N): room for `_compress`, if there can be more rows than members

    # With a leading axis for the groups of tiles, whose first ends up with the whole cloud's.
    means: Floats2  # of each variable
    covariances: Floats3  # of each variable with the residuals; among those, the lower triangle
    # Over MPI, these add up the ranks' arrays.
    pool_gathered: Callable[[], None] | None
    pool_means: Callable[[], None] | None
    pool_covariances: Callable[[], None] | None

    root: Floats2  # L
    transposed_root: Floats2
    solution: Floats1  # a
    inflation: float
    surprise: float  # |L⁻¹ r̄|², which is on average the number of channels seen
    informed: float  # the number of directions that the data has pinned down, about
    log_likelihood: float

    def __init__(self, parts: RunParts, rows: int) -> None:
        """For residuals of at most so many ``rows``."""
        particles = parts.bound.particles
        n = particles.whole
        rank = min(rows, n)
        variables = particles.components + size_of(parts.bound.attached) + rank
        groups = min(_GROUPS, particles.tiles)
        size = (groups * variables + 2.0 * rank) * rank + rows * (particles.n + n * (rows > n))
        with room_for(size, f'method="kalman" with {n} members and {rows} channels'):
            super().__init__(
                particles=particles,
                residuals=particles.new_rows(rows),
                fixed_inflation=parts.options.inflation or 0.0,
                gathered=aligned_zeros(rows * (rows > n), n),
                means=np.zeros((groups, variables)),
                covariances=np.zeros((groups, variables, rank)),
                root=np.zeros((rank, rank)),
                transposed_root=np.zeros((rank, rank)),
                solution=np.zeros(rank),
            )
        if parts.pooled_sum:
            self.pool_gathered = parts.pooled_sum(self.gathered)
            self.pool_means = parts.pooled_sum(self.means[0])
            self.pool_covariances = parts.pooled_sum(self.covariances[0])


@kernel
def analyse(analysis: Analysis) -> None:
    """Move the members, and write the last four fields. Overwrites the residuals."""
    particles = analysis.particles
    if analysis.rows > particles.whole:
        _compress(analysis)
    for tile in range(len(particles.x)):
        for row in range(analysis.rows, len(analysis.root)):
            fill(analysis.residuals[tile, row], 0.0)

    parallel_for(_sum_variables, particles.threads, (analysis,))
    _merge(analysis.means, 1 / particles.whole)
    if analysis.pool_means:
        analysis.pool_means()
    parallel_for(_sum_products, particles.threads, (analysis,))
    groups, variables, rank = analysis.covariances.shape
    _merge(analysis.covariances.reshape(groups, variables * rank), 1 / (particles.whole - 1))
    if analysis.pool_covariances:
        analysis.pool_covariances()

    _solve(analysis)
    parallel_for(_move_members, particles.threads, (analysis,))


@kernel
def _compress(analysis: Analysis) -> None:
    """Replace more residuals than members by N rows with the same inner products between members.

    The analysis depends on nothing else, and its matrices are then N by N. The new rows are the
    triangle of a QR factorisation, by the modified Gram-Schmidt method.
    """
    particles = analysis.particles
    worker = particles.workers[0]
    origin = particles.scope.origin
    gathered = analysis.gathered[: analysis.rows]
    fill(gathered.reshape(gathered.size), 0.0)
    for tile in range(len(particles.x)):
        select_tile(worker, particles, tile)
        for row in range(len(gathered)):
            own = gathered[row, origin + worker.first :]
            copy(own[: worker.lanes], analysis.residuals[tile, row])
    if analysis.pool_gathered:
        analysis.pool_gathered()

    triangle = analysis.root
    for member in range(particles.whole):
        products = triangle[member]
        fill(products, 0.0)
        add_combination(products, 1.0, gathered[:, member], gathered)
        scale = 1 / math.sqrt(products[member]) if products[member] else 0.0
        assign_affine(products, 0.0, scale, products)
        for row in range(len(gathered)):
            add_scaled(gathered[row], -scale * gathered[row, member], products)
            gathered[row, member] = 0.0

    for tile in range(len(particles.x)):
        select_tile(worker, particles, tile)
        for row in range(len(triangle)):
            own = triangle[row, origin + worker.first :]
            copy(analysis.residuals[tile, row, : worker.lanes], own)


@inlined
def _conditioned(worker: Worker) -> int:
    """The number of variables that come before the residuals."""
    return len(worker.x) + len(worker.attached)


@viewing
def _variable(analysis: Analysis, worker: Worker, variable: int) -> Floats:
    if variable < len(worker.x):
        return worker.x[variable, : worker.lanes]
    if variable < _conditioned(worker):
        return worker.attached[variable - len(worker.x), : worker.lanes]
    return analysis.residuals[worker.tile, variable - _conditioned(worker), : worker.lanes]


@kernel
def _sum_variables(part: int, parts: int, analysis: Analysis) -> None:
    particles = analysis.particles
    worker = particles.workers[part]
    groups = len(analysis.means)
    for group in range(*chunk_range(part, parts, groups)):
        sums = analysis.means[group]
        fill(sums, 0.0)
        for tile in range(*chunk_range(group, groups, len(particles.x))):
            select_tile(worker, particles, tile)
            for variable in range(sums.size):
                sums[variable] += sum_of(_variable(analysis, worker, variable))


@kernel
def _sum_products(part: int, parts: int, analysis: Analysis) -> None:
    """Centre the residuals, and sum their products with each centred variable."""
    particles = analysis.particles
    worker = particles.workers[part]
    means = analysis.means[0]
    groups = len(analysis.means)
    for group in range(*chunk_range(part, parts, groups)):
        sums = analysis.covariances[group]
        fill(sums.reshape(sums.size), 0.0)
        for tile in range(*chunk_range(group, groups, len(particles.x))):
            select_tile(worker, particles, tile)
            residuals = analysis.residuals[tile]
            first = _conditioned(worker)
            for i in range(len(analysis.root)):
                row = residuals[i, : worker.lanes]
                add(row, -means[first + i])
                add_dot_products(sums[first + i, : i + 1], row, residuals)
            centred = worker.temporary[: worker.lanes]
            for variable in range(first):
                assign_affine(centred, -means[variable], 1.0, _variable(analysis, worker, variable))
                add_dot_products(sums[variable], centred, residuals)


@kernel
def _merge(sums: Floats, scale: float) -> None:
    """Add the groups' sums to the first's, in order, and scale it."""
    for group in range(1, len(sums)):
        add_scaled(sums[0], 1.0, sums[group])
    assign_affine(sums[0], 0.0, scale, sums[0])


@kernel
def _solve(analysis: Analysis) -> None:
    """From the moments: L, a, the likelihood and the inflation."""
    root = analysis.root
    rank = len(root)
    covariance = analysis.covariances[0, -rank:]
    for i in range(rank):
        covariance[i, i] += 1.0
    cholesky(root, covariance, 0.0)

    solution = analysis.solution
    copy(solution, analysis.means[0, -rank:])
    surprise = log_determinant = informed = 0.0
    for i in range(rank):
        rest = solution[i]
        for j in range(i):
            rest -= root[i, j] * solution[j]
            analysis.transposed_root[j, i] = root[i, j]
        solution[i] = rest / root[i, i]
        surprise += solution[i] ** 2
        log_determinant += math.log(root[i, i])
        informed += 1 - 1 / root[i, i] ** 2
    squared_move = surprise
    for i in range(rank - 1, -1, -1):
        solution[i] /= root[i, i]
        add_scaled(solution[:i], -solution[i], root[i])
        squared_move -= solution[i] ** 2

    analysis.surprise = surprise
    analysis.informed = informed
    analysis.log_likelihood = -surprise / 2 - log_determinant
    if not math.isfinite(analysis.log_likelihood):
        raise FilterError("the sensor turned NaN or infinite")
    adaptive = math.sqrt(1 + _ADAPTATION * max(squared_move, 0.0) / analysis.particles.whole)
    analysis.inflation = analysis.fixed_inflation or adaptive


@kernel
def _move_members(part: int, parts: int, analysis: Analysis) -> None:
    particles = analysis.particles
    worker = particles.workers[part]
    excess = analysis.inflation - 1
    for tile in range(*chunk_range(part, parts, len(particles.x))):
        select_tile(worker, particles, tile)
        pulls = analysis.residuals[tile]
        _turn_into_pulls(analysis, pulls, worker.lanes)
        change = worker.temporary[: worker.lanes]
        for variable in range(_conditioned(worker)):
            row = _variable(analysis, worker, variable)
            assign_affine(change, -excess * analysis.means[0, variable], excess, row)
            add_combination(change, -1.0, analysis.covariances[0, variable], pulls)
            add_scaled(row, 1.0, change)


@inlined
def _turn_into_pulls(analysis: Analysis, rows: Floats, lanes: int) -> None:
    """From r − r̄ to what C multiplies: a + inflation L⁻ᵀ (L + I)⁻¹ (r − r̄)."""
    root = analysis.root
    for i in range(len(root)):
        row = rows[i, :lanes]
        add_combination(row, -1.0, root[i, :i], rows)
        assign_affine(row, 0.0, 1 / (root[i, i] + 1), row)
    for i in range(len(root) - 1, -1, -1):
        row = rows[i, :lanes]
        add_combination(row, -1.0, analysis.transposed_root[i, i + 1 :], rows[i + 1 :])
        assign_affine(row, 0.0, 1 / root[i, i], row)
    for i in range(len(root)):
        assign_affine(rows[i, :lanes], analysis.solution[i], analysis.inflation, rows[i])
