"""How many particles, and what step, for a given accuracy."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fastcmv._data.numbers import as_float, as_floats
from fastcmv._data.observations import Observations
from fastcmv._engine.options import whole_number
from fastcmv._engine.progress import Progress
from fastcmv._errors import FilterError
from fastcmv._kernels.seeds import settle_seed
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats
from fastcmv._result import Result
from fastcmv._runs.many import run_many
from fastcmv.studies._convergence import spawn_seeds
from fastcmv.studies._grids import plan_steps

_NOISE_SHARE = 2 / 3  # of the squared error: the split that makes N / dt least
_MIN_PARTICLES = 100  # below this, the variance may not fall as 1 / N
_FIRST_PILOT = 1000  # particles: quick to run, and enough to size the next pilot
_STEP_RATIO = 3  # of one pilot's step to the next; more shows the bias more clearly, and costs more
_MAX_LEVELS = 9  # steps that are tried, the last being 3⁸ to a gap
_MAX_KEPT_PARTICLES = (
    2**22
)  # particles in the results of one call of run_many; more fills the memory
_QUANTITIES = ("mean", "var", "log_likelihood", "log_mass")


@dataclasses.dataclass(frozen=True)
class Advice:
    """``n_particles`` and ``dt`` for `run_filter`, and cautious estimates of the errors there."""

    n_particles: int
    dt: float | None
    noise: float  # the standard deviation between seeds
    bias: float  # from the step
    seed: int

    @property
    def error(self) -> float:
        """The root of the mean squared error."""
        return math.hypot(self.noise, self.bias)


@dataclasses.dataclass
class _Pilot:
    """The quantity in repeated runs of one size."""

    n: int
    values: Floats  # a row for each repeat

    def unit_variance(self) -> float:
        """N times the largest variance, at the upper end of its one-sided 95% interval."""
        from scipy import special

        freedom = len(self.values) - 1
        largest = self.values.var(axis=0, ddof=1).max()
        return float(self.n * largest * freedom / special.chdtri(freedom, 0.95))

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
    fall as 1 / N, and the bias, which is taken to fall as dt.

    Args:
        of: "mean", "var", "log_likelihood", "log_mass", or a function of a `Result`.
        dt: keep this step, and advise on the particles alone. A map in discrete time always does.
        repeats: runs in each pilot.
        largest_pilot: the most particles in a pilot run. Fewer give a more cautious step.
        options: `run_filter`'s, such as ``resample``, ``record`` and ``inputs``.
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
    if fixed or not gaps.size:
        dt = dt if fixed else math.inf
        variance = runner.pilot(dt, accuracy**2).unit_variance()
        bias = 0.0
        max_variance = accuracy**2
    else:
        max_variance = _NOISE_SHARE * accuracy**2
        dt, bias, variance = runner.choose_step(
            float(np.median(gaps)), accuracy**2 - max_variance, max_variance
        )
    n = max(_MIN_PARTICLES, math.ceil(variance / max_variance))
    return Advice(n, dt, math.sqrt(variance / n), bias, seed)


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

    def _sample(self, n: int, dt: float | None) -> _Pilot:
        run = self._run | {"n_particles": n, "dt": dt}
        values = []
        at_once = max(1, _MAX_KEPT_PARTICLES // n)
        for first in range(0, self._repeats, at_once):
            seeds = itertools.islice(self._seeds, min(at_once, self._repeats - first))
            results = run_many([run | {"seed": seed} for seed in seeds], progress=self._progress)
            values += [as_floats(self._read(result), "of").ravel() for result in results]
        if not (values[0].size and np.isfinite(values).all()):
            raise ValueError("of must give one or more finite numbers")
        return _Pilot(n, np.array(values))

    def pilot(self, dt: float | None, max_variance: float) -> _Pilot:
        """Of about the size that will be advised, since small clouds may not follow 1 / N."""
        while True:
            pilot = self._sample(min(self._n, self._largest), dt)
            wanted = math.ceil(min(pilot.unit_variance() / max_variance, self._largest))
            self._n = max(wanted, _FIRST_PILOT)
            if wanted <= 2 * pilot.n:
                return pilot

    def choose_step(
        self, gap: float, squared_bias: float, max_variance: float
    ) -> tuple[float, float, float]:
        """The step, its bias and the unit variance, from the last three pilots.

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
                return gap / steps, gap_bias / steps, max(each.unit_variance() for each in near)
        raise ValueError(
            f"the bias has not settled at dt = {gap / finest:.3g}; ask for less accuracy, raise "
            "largest_pilot, or give dt"
        )
