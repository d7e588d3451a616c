"""The law of the state at each time, given later data too."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from fastcmv._data.observations import Observations
from fastcmv._engine.cloud import state_size
from fastcmv._engine.engine import Engine, ScheduledData, schedule_data
from fastcmv._engine.options import Options, whole_number
from fastcmv._engine.parts import Plugin
from fastcmv._engine.progress import Progress, check_progress
from fastcmv._inference.smoothing.fixed_lag import LagHistory
from fastcmv._inference.smoothing.forward import WholeHistory
from fastcmv._inference.smoothing.history import History
from fastcmv._inference.smoothing.lag_regression import mend_lagged_rows
from fastcmv._inference.smoothing.trajectories import trace_paths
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

    @property
    def names(self) -> tuple[str, ...] | None:
        """Of the state's components."""
        return self.filtered.names

    def to_pandas(self) -> "pd.DataFrame":
        """``mean`` and ``var``, indexed by the user's own times."""
        rows = dataclasses.replace(self.filtered, mean=self.mean, var=self.var, records={})
        return rows.to_pandas().filter(regex="^(mean|var)")

    def plot(self, ax: "Axes | None" = None, **options: Any) -> "Axes":
        """Draw on ``ax`` the estimate with its band, and the truth or data; see `plot.estimate`."""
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

    Measure terms keep their filtered values.

    Args:
        lag: condition each row on so many later rows, in memory N lag. By default whole
            trajectories are drawn backwards, in memory N rows.
        n_paths: how many trajectories to return; by default 100, or N if that is less. ``mean``
            and ``var`` always use N.

    ``model``, ``n_particles``, ``seed``, ``inputs``, ``progress`` and the other options are as in
    `run_filter`.
    """
    check_progress(progress)
    checked = Options.checked(model, n_particles, **options)
    n = checked.n_particles
    if lag is None:
        n_paths = min(n, _PATHS) if n_paths is None else whole_number(n_paths, "n_paths", 0)
        if n_paths > n:
            raise ValueError(f"n_paths must be at most n_particles, {n}, but is {n_paths}")
    else:
        lag = whole_number(lag, "lag (a number of rows)", 0)
        if n_paths is not None:
            raise ValueError("smoothing with a lag gives no paths: leave out lag or n_paths")
    data = schedule_data(model, observations, checked, inputs)
    model = data.start(model)
    rows = len(data.schedule.times)
    _require_room(model, n, rows, lag)
    history: History
    if lag is None:
        history = WholeHistory()
        plugin = functools.partial(history.plug_in, data.schedule, n_paths or 0)
    else:
        history = LagHistory()
        plugin = functools.partial(history.plug_in, rows, lag)
    start = functools.partial(_start, model, checked, data, settle_seed(seed))
    engine = start(plugin)
    engine.walk(progress)
    filtered = engine.checked_result(engine.snapshot(copy=True).cloud())

    shape = (rows, *engine.particles.shape)
    paths = None
    if isinstance(history, WholeHistory):
        trace_paths(engine, history, progress)
        paths = np.moveaxis(history.paths, 2, 0).reshape(n_paths or 0, *shape)
    elif lag and isinstance(history, LagHistory):
        mend_lagged_rows(history, lag, filtered, checked, start, progress)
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


def _start(
    model: Model, options: Options, data: ScheduledData, seed: int, plugin: Plugin
) -> Engine:
    engine = Engine(model, options, data.layout, seed, plugins=[plugin])
    engine.load(data.schedule)
    return engine
