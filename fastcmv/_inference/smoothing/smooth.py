"""The law of the state at each time, given later data too."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from fastcmv._data.observations import Observations
from fastcmv._engine.cloud import state_size
from fastcmv._engine.engine import Engine, schedule_data
from fastcmv._engine.options import Options, whole_number
from fastcmv._engine.progress import Progress, check_progress
from fastcmv._errors import ModelError
from fastcmv._inference.smoothing.backward import BackwardPass, retreat
from fastcmv._inference.smoothing.fixed_lag import LagHistory
from fastcmv._inference.smoothing.forward import WholeHistory
from fastcmv._inference.smoothing.history import History
from fastcmv._initial import BLOCK
from fastcmv._kernels.memory import require_room
from fastcmv._kernels.seeds import settle_seed
from fastcmv._model import Model
from fastcmv._numba.arrays import Floats
from fastcmv._result import Result
from fastcmv.plot import estimate

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_PATHS = 100
_SINGULAR = "the noise is singular (some direction of the state has none)"


@dataclasses.dataclass(eq=False, repr=False)
class Smoothed:
    """A row for each time, conditioned on all the data, or on ``lag`` more rows of it."""

    times: Floats
    mean: Floats  # (rows,) for a scalar state, else (rows, d)
    var: Floats
    paths: Floats | None  # (n_paths, rows) or (n_paths, rows, d); None with a lag
    filtered: Result  # the forward pass
    lag: int | None

    @property
    def index(self) -> Any:
        """The user's own labels for the times."""
        return self.filtered.index

    def to_pandas(self) -> "pd.DataFrame":
        """``mean`` and ``var``, indexed by the user's own times."""
        rows = dataclasses.replace(self.filtered, mean=self.mean, var=self.var, records={})
        return rows.to_pandas().filter(regex="^(mean|var)")

    def plot(self, ax: "Axes | None" = None, **options: Any) -> "Axes":
        """The estimate with its band, and the truth or the data; see `plot.estimate`."""
        return estimate(self, ax, **options)

    def __repr__(self) -> str:
        how = f"lag {self.lag}" if self.paths is None else f"{len(self.paths)} paths"
        return f"Smoothed({len(self.times)} rows to t = {self.times[-1]:.6g}, {how})"


def smooth(
    model: Model,
    observations: Observations,
    n_particles: int,
    *,
    lag: int | None = None,
    n_paths: int | None = None,
    seed: int | None = None,
    inputs: Any = None,
    progress: Progress = "auto",
    **options: Any,
) -> Smoothed:
    """The law of the state at each of ``observations.times``, given later data too.

    Measure terms keep their filtered values. The other options are `run_filter`'s.

    Args:
        lag: condition each row on so many later rows, in memory N lag, for any model. By default
            whole trajectories are sampled backwards, in memory N rows, which needs a density.
        n_paths: how many trajectories to return; by default 100, or N if that is less. ``mean``
            and ``var`` always use N.
    """
    check_progress(progress)
    checked = Options.checked(model, n_particles, **options)
    n = checked.n_particles
    if lag is None:
        n_paths = min(n, _PATHS) if n_paths is None else whole_number(n_paths, "n_paths", 0)
        if n_paths > n:
            raise ValueError(f"n_paths must be at most n_particles, {n}, but is {n_paths}")
        _require_density(model, checked)
    else:
        lag = whole_number(lag, "lag (a number of rows)", 0)
        if n_paths is not None:
            raise ValueError("smoothing with a lag gives no paths: leave out lag or n_paths")
    data = schedule_data(model, observations, checked, inputs)
    rows = len(data.schedule.times)
    _require_room(model, n, rows, lag)
    history: History
    if lag is None:
        history = WholeHistory()
        plugin = functools.partial(history.plug_in, data.schedule, n_paths or 0)
    else:
        history = LagHistory()
        plugin = functools.partial(history.plug_in, rows, lag)
    engine = Engine(model, checked, data.layout, settle_seed(seed), plugins=[plugin])
    engine.load(data.schedule)
    engine.walk(progress)
    filtered = engine.checked_result(engine.snapshot(copy=True).cloud())

    shape = (rows, *engine.particles.shape)
    paths = None
    if isinstance(history, WholeHistory):
        _sample_backwards(engine, history, progress)
        paths = np.moveaxis(history.paths, 2, 0).reshape(n_paths or 0, *shape)
    mean, var = (history.moments[:, i::2].reshape(shape).copy() for i in (0, 1))
    return Smoothed(filtered.times, mean, var, paths, filtered, lag)


def _require_room(model: Model, n: int, rows: int, lag: int | None) -> None:
    """Look ahead, since a history is counted in full only once the particles are drawn."""
    d = state_size(model, n) if n > BLOCK else 1  # a small cloud is drawn in a moment anyway
    cloud = 3 * d + 2  # with its spare tiles, and the copy in the result
    if lag is None:
        what = f"without lag=, the history of {n} particles over {rows} rows"
        require_room(n * (cloud + rows * (d + 0.5)), what)
    else:
        kept = min(lag + 1, rows)
        require_room(n * (cloud + kept * (d + 1.0)), f"lag = {lag} with {n} particles")


def _sample_backwards(engine: Engine, history: WholeHistory, progress: Progress) -> None:
    backward = BackwardPass(engine, history)
    engine.walk(progress, functools.partial(retreat, backward))
    if backward.mostly_singular():
        own = "transition_log_density is not finite at most of the moves that transition made"
        raise _no_density(own if engine.model.has("transition") else _SINGULAR)


def _require_density(model: Model, options: Options) -> None:
    is_hidden = options.n_members or model.has("sensor", "log_density")
    if model.population and model.has("common_diffusion") and is_hidden:
        raise _no_density("a particle is a whole crowd, which no other crowd can have led to")
    if model.has("after_step"):
        raise _no_density("after_step changes it in an unknown way")
    if model.cells is not None or options.scheme != "euler":
        raise _no_density('that is known only for scheme="euler" without cells')
    if model.has("transition") and not model.has("transition_log_density"):
        raise _no_density("transition has none. Give the model a transition_log_density")
    diffusion = model.parts.get("diffusion", np.zeros(()))
    if isinstance(diffusion, np.ndarray) and not model.has("transition", "common_diffusion"):
        matrix = diffusion.ndim == 2
        if np.linalg.matrix_rank(diffusion) < len(diffusion) if matrix else not diffusion.all():
            raise _no_density(_SINGULAR)


def _no_density(reason: str) -> ModelError:
    return ModelError(
        f"backward sampling needs the density of a move, but {reason}. "
        "Smoothing with lag= (a number of rows) works for any model"
    )
