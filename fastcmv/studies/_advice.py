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
_FEWEST, _FIRST_PILOT = 100, 1000  # particles
_FINER, _LEVELS = 3, 9  # each pilot's step is so many times shorter than the last one's
_HELD = 2**22  # particles in the results of one call of run_many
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
    accuracy, seed = as_float(accuracy, "accuracy"), settle_seed(seed)
    if not 0 < accuracy < math.inf:
        raise ValueError(f"accuracy must be a positive number, not {accuracy}")
    if "n_particles" in options:
        raise ValueError("n_particles is what advise finds, so leave it out")
    run = {"model": model, "observations": observations, **options}
    search = _Search(run, _reader(of), whole_number(repeats, "repeats", 4), seed, progress)
    search.largest = whole_number(largest_pilot, "largest_pilot", _FEWEST)
    fixed = dt is not None or getattr(model, "discrete", False)
    plan_steps(model, observations, dt if fixed else math.inf, options.get("inputs"))
    gaps = np.diff(np.unique(np.append(observations.times, observations.t0)))
    if fixed or not gaps.size:
        dt = dt if fixed else math.inf
        variance, bias, allowed = search.pilot(dt, accuracy**2).unit_variance(), 0.0, accuracy**2
    else:
        allowed = _NOISE_SHARE * accuracy**2
        dt, bias, variance = search.step(float(np.median(gaps)), accuracy**2 - allowed, allowed)
    n = max(_FEWEST, math.ceil(variance / allowed))
    return Advice(n, dt, math.sqrt(variance / n), bias, seed)


def _reader(of: Any) -> Callable[[Result], Any]:
    if callable(of):
        return of
    if of not in _QUANTITIES:
        raise ValueError(f"of must be one of {', '.join(_QUANTITIES)}, or a function: {of!r}")
    return operator.attrgetter(of)


class _Search:
    largest: int

    def __init__(
        self, run: dict[str, Any], read: Any, repeats: int, seed: int, progress: Progress
    ) -> None:
        self._run, self._read, self._repeats, self._progress = run, read, repeats, progress
        self._seeds = itertools.count(spawn_seeds(seed, 1)[0])
        self._n = _FIRST_PILOT

    def _sample(self, n: int, dt: float | None) -> _Pilot:
        run, values = self._run | {"n_particles": n, "dt": dt}, []
        for first in range(0, self._repeats, at_once := max(1, _HELD // n)):
            seeds = itertools.islice(self._seeds, min(at_once, self._repeats - first))
            results = run_many([run | {"seed": seed} for seed in seeds], progress=self._progress)
            values += [as_floats(self._read(result), "of").ravel() for result in results]
        if not (values[0].size and np.isfinite(values).all()):
            raise ValueError("of must give one or more finite numbers")
        return _Pilot(n, np.array(values))

    def pilot(self, dt: float | None, allowed: float) -> _Pilot:
        """Of about the size that will be advised, since small clouds may not follow 1 / N."""
        while True:
            pilot = self._sample(min(self._n, self.largest), dt)
            wanted = math.ceil(min(pilot.unit_variance() / allowed, self.largest))
            self._n = max(wanted, _FIRST_PILOT)
            if wanted <= 2 * pilot.n:
                return pilot

    def step(self, gap: float, squared_bias: float, allowed: float) -> tuple[float, float, float]:
        """The step, its bias and the unit variance, from the last three pilots.

        Two would not do: at long steps the bias may turn, and be much the same in both.
        """
        pilots: list[_Pilot] = []
        for level in range(_LEVELS):
            finest = _FINER**level  # steps in a gap
            try:
                pilots = [*pilots[-2:], self.pilot(gap / finest, allowed)]
            except FilterError:  # a long step may be unstable
                if level == _LEVELS - 1:
                    raise
                pilots = []
            if len(pilots) < 3:
                continue
            coarse, middle, fine = pilots
            change = max(coarse.distance(middle) / _FINER, middle.distance(fine))
            gap_bias = change * finest / (_FINER - 1)  # the bias is this over the steps
            steps = max(math.ceil(gap_bias / math.sqrt(squared_bias)), finest // _FINER**2)
            if steps <= finest * _FINER**2:  # never extrapolate far
                near = pilots[steps >= finest // _FINER :]
                return gap / steps, gap_bias / steps, max(each.unit_variance() for each in near)
        raise ValueError(
            f"the bias has not settled at dt = {gap / finest:.3g}; ask for less accuracy, raise "
            "largest_pilot, or give dt"
        )
