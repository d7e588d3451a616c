"""How many particles, and what step, for a given accuracy."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastcmv._data.numbers import as_float, as_floats
from fastcmv._data.observations import Observations
from fastcmv._engine.options import whole_number
from fastcmv._engine.progress import Progress
from fastcmv._errors import FilterError
from fastcmv._inference.standard_errors import replicate
from fastcmv._kernels.seeds import settle_seed
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats
from fastcmv._result import Result
from fastcmv.studies._convergence import spawn_seeds
from fastcmv.studies._grids import plan_steps

_MIN_PARTICLES = 100  # below this, the variance may not fall as 1 / N
_FIRST_PILOT = 1000  # particles: quick to run, and enough to size the next pilot
_STEP_RATIO = 3  # of one pilot's step to the next; more shows the bias more clearly, and costs more
_MAX_LEVELS = 9  # steps that are tried, the last being 3⁸ to a gap
_FASTEST_QMC_RATE = 2.0  # the tails keep a quasi-random variance from falling faster than 1 / N²
_RATE_SPAN = (
    16  # the ratio of the sizes that a rate is measured from; more is surer, but less local
)
_QUANTITIES = ("mean", "var", "log_likelihood", "log_mass")


@dataclasses.dataclass(frozen=True)
class Advice:
    """``n_particles`` and ``dt`` for `run_filter`, and cautious estimates of the errors there."""

    n_particles: int
    dt: float | None
    noise: float  # the standard deviation between seeds
    bias: float  # from the step
    seed: int
    rate: float = 1.0  # with more particles, the variance falls as 1 / N to this power or faster

    @property
    def error(self) -> float:
        """The root of the mean squared error."""
        return math.hypot(self.noise, self.bias)

    def __str__(self) -> str:
        said = (
            f"n_particles={self.n_particles}, dt={self.dt}: the noise is {self.noise:.2g}, and the "
            f"step's bias {self.bias:.2g}."
        )
        if self.bias > 2 * self.noise:
            said += " The bias is what is left: only a shorter dt will bring the error down."
        return said


class _VarianceLaw(NamedTuple):
    """The variance at any size, from that at ``n``. It errs upwards on both sides."""

    n: int
    variance: float
    rate: float  # the power of 1 / N for larger clouds
    fastest: float  # and for smaller ones

    def at(self, n: int) -> float:
        return self.variance * (self.n / n) ** (self.rate if n > self.n else self.fastest)

    def particles_for(self, variance: float) -> int:
        excess = self.variance / variance
        return math.ceil(self.n * excess ** (1 / (self.rate if excess > 1 else self.fastest)))


@dataclasses.dataclass
class _Pilot:
    """The quantity in repeated runs of one size."""

    n: int
    dt: float | None
    values: Floats  # a row for each repeat

    def variance(self) -> float:
        """The largest variance, at the upper end of its one-sided 95% interval."""
        from scipy import special

        freedom = len(self.values) - 1
        largest = self.values.var(axis=0, ddof=1).max()
        return float(largest * freedom / special.chdtri(freedom, 0.95))

    def distance(self, other: "_Pilot") -> float:
        """The largest difference of the two means, with a standard error added."""
        variance = self.values.var(axis=0, ddof=1) + other.values.var(axis=0, ddof=1)
        apart = np.abs(self.values.mean(axis=0) - other.values.mean(axis=0))
        return float(np.max(apart + np.sqrt(variance / len(self.values))))


def advise(
    model: Model,
    observations: Observations,
    accuracy: float,
    *,
    of: str | Callable[[Result], Any] = "mean",
    dt: float | None = None,
    repeats: int = 32,
    largest_pilot: int = 50_000,
    seed: int | None = None,
    progress: Progress = "auto",
    **options: Any,
) -> Advice:
    """The particles and the step that bring the root mean squared error below ``accuracy``.

    The error is that of the worst number in ``of``, against infinitely many particles and
    infinitely short steps on the same data. Pilot runs measure the variance, which is taken to
    fall as 1 / N, and the bias, which is taken to fall as dt. With ``qmc`` they also measure how
    fast the variance falls, and the bias of a given ``dt``, which is then often the larger error.

    Args:
        of: "mean", "var", "log_likelihood", "log_mass", or a function of a `Result`.
        dt: keep this step, and advise on the particles alone. A map in discrete time always does.
        repeats: runs in each pilot.
        largest_pilot: the most particles in a pilot run. Fewer give a more cautious step.
        options: `run_filter`'s, such as ``resample``, ``record`` and ``inputs``.

    ``model``, ``observations``, ``seed`` and ``progress`` are as in `run_filter`.
    """
    accuracy = as_float(accuracy, "accuracy")
    seed = settle_seed(seed)
    if not 0 < accuracy < math.inf:
        raise ValueError(f"accuracy must be a positive number, not {accuracy}")
    if "n_particles" in options:
        raise ValueError("n_particles is what advise finds, so leave it out")
    run = {"model": model, "observations": observations, "method": "bootstrap", **options}
    repeats = whole_number(repeats, "repeats", 4)
    largest_pilot = whole_number(largest_pilot, "largest_pilot", _MIN_PARTICLES)
    runner = _PilotRunner(run, _reader(of), repeats, largest_pilot, seed, progress)
    fixed = dt is not None or getattr(model, "discrete", False)
    plan_steps(model, observations, dt if fixed else math.inf, options.get("inputs"))
    gaps = np.diff(np.unique(np.append(observations.times, observations.t0)))
    noise_share = 2 / (2 + runner.fastest)  # of the squared error: it makes N / dt least
    max_variance = noise_share * accuracy**2
    if fixed or not gaps.size:
        dt = dt if fixed else math.inf
        pilots = [runner.pilot(dt, accuracy**2)]
        bias = 0.0
        if options.get("qmc") and dt and gaps.size and _may_shorten_steps(model, options):
            bias = runner.bias_of(pilots[0], min(dt, float(np.median(gaps))))
        max_variance = max(max_variance, accuracy**2 - bias**2)
    else:
        dt, bias, pilots = runner.choose_step(
            float(np.median(gaps)), accuracy**2 - max_variance, max_variance
        )
    laws = [runner.variance_law(pilot) for pilot in pilots]
    n = max(_MIN_PARTICLES, *(law.particles_for(max_variance) for law in laws))
    noise = math.sqrt(max(law.at(n) for law in laws))
    return Advice(n, dt, noise, bias, seed, min(law.rate for law in laws))


def _may_shorten_steps(model: Model, options: dict[str, Any]) -> bool:
    """Cells and the other schemes are tied to the gaps of the data."""
    return not model.discrete and model.cells is None and options.get("scheme", "euler") == "euler"


def _reader(of: Any) -> Callable[[Result], Any]:
    if callable(of):
        return of
    if of not in _QUANTITIES:
        raise ValueError(f"of must be one of {', '.join(_QUANTITIES)}, or a function: {of!r}")
    return operator.attrgetter(of)


class _PilotRunner:
    """Makes pilots of one job, each with new seeds, and remembers the size that they need."""

    def __init__(
        self,
        run: dict[str, Any],
        read: Any,
        repeats: int,
        largest: int,
        seed: int,
        progress: Progress,
    ) -> None:
        self._largest = largest
        self._run = run
        self._read = read
        self._repeats = repeats
        self._progress = progress
        self._seeds = itertools.count(spawn_seeds(seed, 1)[0])
        self._n = _FIRST_PILOT
        self.fastest = _FASTEST_QMC_RATE if run.get("qmc") else 1.0

    def _sample(self, n: int, dt: float | None) -> _Pilot:
        run = self._run | {"n_particles": n, "dt": dt}
        seeds = list(itertools.islice(self._seeds, self._repeats))
        results = replicate(run, seeds, self._progress)
        values = [as_floats(self._read(result), "of").ravel() for result in results]
        if not (values[0].size and np.isfinite(values).all()):
            raise ValueError("of must give one or more finite numbers")
        return _Pilot(n, dt, np.array(values))

    def pilot(self, dt: float | None, max_variance: float) -> _Pilot:
        """Of about the size that will be advised, since small clouds may not follow 1 / N."""
        while True:
            pilot = self._sample(min(self._n, self._largest), dt)
            hopeful = _VarianceLaw(pilot.n, pilot.variance(), self.fastest, self.fastest)
            wanted = min(hopeful.particles_for(max_variance), self._largest)
            self._n = max(wanted, _FIRST_PILOT)
            if wanted <= 2 * pilot.n:
                return pilot

    def variance_law(self, pilot: _Pilot) -> _VarianceLaw:
        """With qmc, a smaller pilot gives the rate, at the lower end of its 95% interval."""
        variance = pilot.variance()
        rate = 1.0
        if self.fastest > 1 and variance:
            smaller = self._sample(pilot.n // _RATE_SPAN, pilot.dt).variance()
            margin = 1.645 * math.sqrt(
                4 / (self._repeats - 1)
            )  # of the log of two variances' ratio
            fall = math.log(max(smaller / variance, 1)) - margin
            rate = min(max(fall / math.log(_RATE_SPAN), 1), self.fastest)
        return _VarianceLaw(pilot.n, variance, rate, self.fastest)

    def bias_of(self, pilot: _Pilot, dt: float) -> float:
        """Of a pilot whose steps were ``dt`` long, from one with shorter steps."""
        finer = self._sample(pilot.n, dt / _STEP_RATIO)
        return pilot.distance(finer) * _STEP_RATIO / (_STEP_RATIO - 1)

    def choose_step(
        self, gap: float, squared_bias: float, max_variance: float
    ) -> tuple[float, float, list[_Pilot]]:
        """The step and its bias, from the last three pilots, and those of them that are near it.

        Two would not do: at long steps the bias may turn, and be much the same in both.
        """
        pilots: list[_Pilot] = []
        for level in range(_MAX_LEVELS):
            finest = _STEP_RATIO**level  # steps in a gap
            try:
                pilots = [*pilots[-2:], self.pilot(gap / finest, max_variance)]
            except FilterError:  # a long step may be unstable
                if level == _MAX_LEVELS - 1:
                    raise
                pilots = []
            if len(pilots) < 3:
                continue
            coarse, middle, fine = pilots
            change = max(coarse.distance(middle) / _STEP_RATIO, middle.distance(fine))
            gap_bias = change * finest / (_STEP_RATIO - 1)  # the bias is this over the steps
            steps = max(math.ceil(gap_bias / math.sqrt(squared_bias)), finest // _STEP_RATIO**2)
            if steps <= finest * _STEP_RATIO**2:  # never extrapolate far
                near = pilots[steps >= finest // _STEP_RATIO :]
                return gap / steps, gap_bias / steps, near
        raise ValueError(
            f"the bias has not settled at dt = {gap / finest:.3g}; ask for less accuracy, raise "
            "largest_pilot, or give dt"
        )
