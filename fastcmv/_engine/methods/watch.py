"""Notice when the bootstrap filter fails, at almost no cost while it does not.

It fails in two ways. The weights *collapse* at a row whose data few of the moves have come near.
Resampling *drains* a component whose copies the dynamics do not part: the weights then look
healthy, but the cloud is a few large families. `remedies` has the cures. They are written in
Python, and a run loads them when it first needs one.
"""

import functools
import math
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from fastcmv._engine.methods.restart import RestartPoint, save
from fastcmv._engine.parts import RunParts
from fastcmv._engine.population.choice import MEMBERS
from fastcmv._engine.run import DEGENERATE, GUIDED, JITTERED, Run
from fastcmv._engine.step import is_at_start_of_gap, record_row, was_resampled
from fastcmv._errors import ModelError
from fastcmv._kernels.rows import fill
from fastcmv._measure.particles import Particles
from fastcmv._numba.arrays import Floats, Floats1
from fastcmv._numba.callbacks import in_python
from fastcmv._numba.jit import inlined, kernel, viewing
from fastcmv._numba.structs import Struct

if TYPE_CHECKING:
    from fastcmv._engine.engine import Engine
    from fastcmv._engine.methods.remedies import Remedies

# A healthy run copies its cloud once in so many steps. Fewer would slow it, and more would lengthen
# the replay that finds the parents of a collapsed row.
_STEPS_BETWEEN_COPIES = 128
# Guiding a row costs as much as thousands of plain ones, and a lone outlier leaves an error that
# the next rows forget. So poor weights are mended only if they are degenerate, or keep coming: the
# count of poor rows fades by this factor at each row, and must pass what two in a row give.
_FADING = 0.85
_PERSISTENT = 2.0
# After a row that guiding helped, so many more are guided unless their weights are good.
_EAGER_ROWS = 10
# A density with clutter is a sharp peak on a floor. If no particle hits the peak the weights look
# healthy, so it is searched for: in the rows after a sharp one, and where particles weigh the same.
_MOST_VAIN_SEARCHES = 3  # for the second reason, in a row
# Relatives stay side by side in memory, so a component is draining if neighbours are alike. For the
# next two, more would jitter healthy runs, and less would act when too few families are left.
_ALMOST_EQUAL = 0.03  # standard deviations
_ORDERED_PARTING = 0.03
_TIED = 0.35  # the share of neighbours that are almost equal in a draining component
# A cloud that is clearly healthy is next judged when resampling has thinned it so much again.
_LOG_THINNING_UNWATCHED = math.log(6)
_LOG_THINNING_JITTERED = 6.0  # jitter hides the signs of draining, so it goes on for so long
_FEWEST_FAMILIES = 12  # with fewer, a cloud is degenerate
_FEWEST_TO_JUDGE = 64  # particles
_TILES_TO_JUDGE = 8

# What `Run.memory` holds, and then for each component the log-thinning left to jitter for.
_ESS_BEFORE, _EAGER, _SEARCHING, _VAIN_SEARCHES, _POOR_ROWS = range(5)
_RESAMPLINGS, _LOG_THINNING, _JUDGED_AT, _FAMILY_SIZE, JITTERING = range(5, 10)
_DOUBTFUL, _FEW = -2, -1  # the last of `Watch.verdicts`
GUIDE, JITTER, AGREE = range(3)  # the requests to `remedies`


class Watch(Struct):
    guides: bool
    guides_every_row: bool
    jitters: bool
    counts_parents: bool  # for want of the remedies
    may_have_clutter: bool
    ordered: bool  # resampling sorts the cloud, so neighbours are alike without being relatives
    shared: bool  # with other MPI ranks
    children_ess: float  # after resampling; below N where qmc gives the tails lighter particles
    poor_ess: float  # below it, weights have collapsed
    good_ess: float  # what a remedy aims for
    memory_at: int
    point: RestartPoint
    steps_between_copies: int
    copy_at_row: int  # a row whose gap must begin with a copy
    remedies: Callable[[], None] | None
    request: int
    # The answers.
    guided: bool
    jittered: bool
    helped: bool
    was_sharp: bool
    verdicts: Floats1  # whether each component is draining, and two for the whole cloud

    def connect(self, engine: "Engine", parts: RunParts) -> None:
        """Take what exists only once the run is built."""
        if self.guides:
            self.point.allocate(engine.run)
        if self.guides or self.jitters or self.shared:
            self.remedies = in_python(_LazyRemedies(engine), parts.errors)


class _LazyRemedies:
    """It must not keep the engine alive, whose run holds it."""

    def __init__(self, engine: "Engine") -> None:
        self._engine: Any = weakref.proxy(engine)
        self._remedies: Remedies | None = None

    def __call__(self) -> None:
        from fastcmv._engine.methods.remedies import Remedies

        self._remedies = self._remedies or Remedies(self._engine)
        with np.errstate(all="ignore"):  # a trial move may leave the model's domain
            self._remedies.serve()


def add_watch(parts: RunParts, *, has_plugins: bool) -> None:
    """Plugins may keep a history that a replay of earlier rows would spoil."""
    options = parts.options
    particles = parts.bound.particles
    n = particles.whole
    poor_ess = min(0.05 * n, 2.2 * math.sqrt(n))  # so that remedies vanish as N grows
    has_own_terms = _has_terms_of_its_own(parts)
    if has_own_terms and options.method == "guided":
        raise ModelError(
            'method="guided" needs the terms of population at states other than the particles\' '
            "own, which crowds and terms for each particle do not give"
        )
    copies_weigh_alike = options.scheme in ("euler", "picard") and not options.jitter
    watch = parts.watch = Watch(
        guides=options.method != "bootstrap" and not has_own_terms,
        guides_every_row=options.method == "guided",
        jitters=options.method == "auto" and options.jitter is None and not has_own_terms,
        counts_parents=options.method == "auto" and has_own_terms and copies_weigh_alike,
        may_have_clutter=parts.bound.model.has("log_density") and n >= _FEWEST_TO_JUDGE,
        ordered=options.qmc,
        shared=particles.n < n,
        children_ess=n * (parts.ordering.children_ess if parts.ordering else 1.0),
        poor_ess=poor_ess,
        good_ess=5 * poor_ess,
        memory_at=parts.bound.remember("watch", (JITTERING + particles.components,)).offset,
        point=RestartPoint(),
        steps_between_copies=0 if has_plugins else _STEPS_BETWEEN_COPIES,
        verdicts=np.zeros(particles.components + 2),
    )
    parts.at_row.insert(0, functools.partial(_judge_row, watch))  # others see the mended cloud
    if watch.guides:
        parts.before_terms.append(functools.partial(_keep_restart_point, watch))
    if watch.jitters:
        parts.after_step.insert(0, functools.partial(_jitter_if_draining, watch))


def _has_terms_of_its_own(parts: RunParts) -> bool:
    """Whether a particle's terms of the population cannot be lent to one at another state."""
    bound = parts.bound
    has_crowds = MEMBERS in bound.attached
    return has_crowds or any(term.per_particle for term in bound.model.population.values())


@viewing
def _memory(watch: Watch, run: Run) -> Floats:
    return run.memory[watch.memory_at :]


@inlined
def _ask(watch: Watch, request: int) -> None:
    watch.request = request
    if watch.remedies:
        watch.remedies()


@kernel
def _keep_restart_point(watch: Watch, run: Run) -> None:
    """No replay may pass over a remedy, or go back to an earlier piece of data."""
    if is_at_start_of_gap(run):
        is_old = run.particles.scope.step - watch.point.step >= watch.steps_between_copies
        if is_old or run.row in (0, watch.copy_at_row) or _memory(watch, run)[_EAGER]:
            save(watch.point, run)


@kernel
def _judge_row(watch: Watch, run: Run) -> None:
    """Mend the row if its weights have collapsed, and before it is resampled look for draining."""
    if watch.guides and run.weights_change:
        _guide_if_collapsed(watch, run)
    resampled = was_resampled(run, run.row)
    if watch.counts_parents:
        _count_parents(watch, run, resampled)
    if resampled and run.particles.whole >= _FEWEST_TO_JUDGE:
        _judge_families(watch, run)
    _memory(watch, run)[_ESS_BEFORE] = 0.0 if resampled else run.particles.ess


@inlined
def _count_parents(watch: Watch, run: Run, resampled: bool) -> None:
    """Mark the row if few distinct parents carry its weight.

    A path's gap of one step weighs the state at its start, which a family of copies shares. The
    effective sample size then stays near √N, even if a single parent is left.
    """
    memory = _memory(watch, run)
    ess = run.particles.ess
    weighs_parents = run.weights_change and run.path.weighs and run.opens_gap
    if weighs_parents and ess < run.degenerate_ess * memory[_FAMILY_SIZE]:
        run.table[DEGENERATE, run.row] = True
    memory[_FAMILY_SIZE] = run.particles.whole / ess if resampled else 1.0


@inlined
def _guide_if_collapsed(watch: Watch, run: Run) -> None:
    memory = _memory(watch, run)
    ess = run.particles.ess
    ess_before = memory[_ESS_BEFORE] or float(run.particles.whole)
    is_poor = ess < min(watch.good_ess if memory[_EAGER] else watch.poor_ess, ess_before / 2)
    poor_rows = _FADING * memory[_POOR_ROWS] + is_poor
    is_first = run.particles.scope.row < 3  # nothing is known yet of how often rows are poor
    persists = is_first or poor_rows > _PERSISTENT
    least = watch.poor_ess if persists else run.degenerate_ess
    least = watch.good_ess if memory[_EAGER] else least
    on_floor = watch.may_have_clutter and memory[_VAIN_SEARCHES] < _MOST_VAIN_SEARCHES
    on_floor &= ess > ess_before / 2  # else some particles have found the peak
    on_floor = on_floor and not watch.shared and _weigh_the_same(run.particles)
    watch.helped = watch.was_sharp = False
    if watch.guides_every_row or ess < min(least, ess_before / 2) or on_floor or memory[_SEARCHING]:
        _ask(watch, GUIDE)
        watch.copy_at_row = run.row + 1
        if watch.guided:
            record_row(run)
            run.table[GUIDED, run.row] = True
            run.table[JITTERED, run.row] = watch.jittered
            run.plain_step = False
    memory[_POOR_ROWS] = poor_rows  # only now, since a remedy puts back the memory of its copy
    stays_eager = watch.helped and is_poor and persists
    memory[_EAGER] = _EAGER_ROWS if stays_eager else max(memory[_EAGER] - 1, 0.0)
    goes_on_searching = watch.was_sharp and (persists or on_floor or memory[_SEARCHING] > 0)
    memory[_SEARCHING] = _EAGER_ROWS if goes_on_searching else max(memory[_SEARCHING] - 1, 0.0)
    memory[_VAIN_SEARCHES] = 0.0 if watch.was_sharp else memory[_VAIN_SEARCHES] + on_floor


@inlined
def _weigh_the_same(particles: Particles) -> bool:
    """Whether three particles do, whose states differ."""
    log_weights = particles.log_weights
    lanes = min(particles.n, particles.x.shape[2])
    if not -math.inf < log_weights[0] == log_weights[lanes // 2] == log_weights[lanes - 1]:
        return False
    first = particles.x[0, 0]
    return first[0] != first[lanes - 1] and not _is_whole(first[:lanes])


@kernel
def _judge_families(watch: Watch, run: Run) -> None:
    """Write which components are to be jittered, and mark the row if few families are left."""
    particles = run.particles
    memory = _memory(watch, run)
    verdicts = watch.verdicts
    # No family is larger than the product of N / ESS. This tells a drained cloud from a sorted one.
    log_largest = memory[_LOG_THINNING]
    memory[_LOG_THINNING] += max(math.log(watch.children_ess / particles.ess), 0.0)
    memory[_RESAMPLINGS] += 1
    fill(verdicts, 0.0)
    if memory[_LOG_THINNING] > memory[_JUDGED_AT] + _LOG_THINNING_UNWATCHED and log_largest > 0:
        may_be_few = log_largest > math.log(particles.whole / _FEWEST_FAMILIES)
        for component in range(verdicts.size - 2):
            kinship = _kinship(watch, run, component)
            verdicts[component] = kinship > 1
            verdicts[_DOUBTFUL] = verdicts[_DOUBTFUL] or kinship > 0.4
            if kinship > 1 and may_be_few and _has_few_families(watch, particles, component):
                verdicts[_FEW] = True
        if watch.shared:
            _ask(watch, AGREE)
        if not (verdicts[_DOUBTFUL] or watch.ordered):
            memory[_JUDGED_AT] = memory[_LOG_THINNING]
    if verdicts[_FEW]:
        run.table[DEGENERATE, run.row] = True
    for component in range(verdicts.size - 2 if watch.jitters else 0):
        left = max(memory[JITTERING + component] - memory[_LOG_THINNING] + log_largest, 0.0)
        memory[JITTERING + component] = _LOG_THINNING_JITTERED if verdicts[component] else left
        if memory[JITTERING + component]:
            run.table[JITTERED, run.row] = True


@inlined
def _kinship(watch: Watch, run: Run, component: int) -> float:
    """How large the families are in a component, on a scale where it is draining above 1.

    It is draining if near relatives are almost equal, or if far ones are still correlated.
    """
    particles = run.particles
    d = particles.x.shape[1]
    size = min(particles.x.shape[2], particles.n)
    if _is_whole(particles.x[0, component, :size]):
        return 0.0
    variance = particles.scope.values[run.n_measured + d + component]
    tolerance = _ALMOST_EQUAL * math.sqrt(variance)
    if watch.ordered:
        # Compare how far the dynamics part neighbours with how fast the weights thin them.
        memory = _memory(watch, run)
        thinning = min(1.0, memory[_LOG_THINNING] / memory[_RESAMPLINGS])
        ties, _, parting = _alikeness(particles, component, 1, 1, tolerance / 30)
        # Against the whole cloud's variance, since sorted tiles are no fair sample of it.
        return max(ties / _TIED, _ORDERED_PARTING * thinning * variance / max(parting, 1e-300))
    far = min(max(16, particles.whole // 100), size // 2)
    near = min(max(2, int(math.sqrt(particles.whole) / 25)), far)
    ties, correlation, _ = _alikeness(particles, component, near, far, tolerance)
    return max(ties / _TIED, correlation / (0.5 + 2 / math.sqrt(particles.n)))


@kernel(sums=True)
def _alikeness(
    particles: Particles, component: int, near: int, far: int, tolerance: float
) -> tuple[float, float, float]:
    """Over a few tiles: the share of ties ``near`` apart, and two measures of those ``far`` apart.

    These are their correlation, and half their mean square difference.
    """
    tiles, _, size = particles.x.shape
    pivot = particles.x[0, component, 0]
    pairs = 0
    ties = total = squares = differences = 0.0
    for tile in range(0, tiles, -(-tiles // _TILES_TO_JUDGE)):
        row = particles.x[tile, component, : min(size, particles.n - tile * size)]
        near_ones = row[near:]
        far_ones = row[far:]
        for i in range(far_ones.size):
            ties += 1.0 if abs(row[i] - near_ones[i]) < tolerance else 0.0
            total += row[i] - pivot
            squares += (row[i] - pivot) ** 2
            differences += (row[i] - far_ones[i]) ** 2
        pairs += far_ones.size
    spread = squares - total * total / pairs
    if not spread > 0:
        return 0.0, 0.0, math.inf
    return ties / pairs, 1 - differences / (2 * spread), differences / (2 * pairs)


@inlined
def _is_whole(row: Floats) -> bool:
    whole = True
    for i in range(row.size):
        whole &= row[i] == np.floor(row[i])
    return whole


@kernel
def _has_few_families(watch: Watch, particles: Particles, component: int) -> bool:
    """Whether particles are still alike at half the size that so few families would have."""
    distance = particles.whole // (2 * _FEWEST_FAMILIES)
    size = particles.x.shape[2]
    pivot = particles.x[0, component, 0]
    pairs = ties = 0
    total = squares = differences = 0.0
    for i in range(0, particles.n - distance, 1 + particles.n // 256):
        one = particles.x[i // size, component, i % size] - pivot
        other = particles.x[(i + distance) // size, component, (i + distance) % size] - pivot
        pairs += 1
        ties += one == other
        total += one
        squares += one * one
        differences += (one - other) ** 2
    if watch.ordered:
        return 2 * ties > pairs
    return differences < 0.8 * (squares - total * total / max(pairs, 1))


@kernel
def _jitter_if_draining(watch: Watch, run: Run) -> None:
    """After the resampling that ends a row."""
    row = run.row - 1
    if run.ends_row and run.table[JITTERED, row] and was_resampled(run, row):
        _ask(watch, JITTER)
        watch.copy_at_row = run.row
        run.stale = True
